//! Hands a run to an engine on a connection that is its alone, and passes the answer on at the pace of
//! the client. When the client goes, that connection closes, which ends the run.

mod request;

use std::{io, sync::Arc, time::Duration};

use bytes::Bytes;
use tokio::{
    io::{AsyncBufReadExt, AsyncReadExt, AsyncWriteExt, BufReader},
    net::UnixStream,
    time::{sleep, timeout},
};

use self::request::Request;
use super::{
    ANSWER_DEADLINE, ApiError, Code, Permit, Phase, Service,
    fleet::{self, Engine, LoadShare, Starting},
};
use crate::{
    engine::{
        Expiry, greet,
        protocol::{Greeting, Reason},
        run::{Notice, Summary},
    },
    spec::{Outcome, cause},
    sys::socket_queue::has_unread_output,
};

/// For each engine.
const MAX_IDLE_CONNECTIONS: usize = 64;
/// Lets the fleet learn of the death of an engine that could not be reached.
const PAUSE_AFTER_DEATH: Duration = Duration::from_millis(20);

pub struct Connection(BufReader<UnixStream>);

impl Connection {
    async fn notice(&mut self) -> io::Result<Notice> {
        let mut line = Vec::new();
        match self.0.read_until(b'\n', &mut line).await? {
            0 => Err(io::ErrorKind::UnexpectedEof.into()),
            _ => Ok(serde_json::from_slice(&line)?),
        }
    }

    fn keep(self, engine: &Engine) {
        let mut idle = engine.idle_connections.lock();
        if idle.len() < MAX_IDLE_CONNECTIONS {
            idle.push(self);
        }
    }
}

/// The JSON that answers a run which has ended. It is read from the engine a part at a time.
pub struct Answer {
    service: Arc<Service>,
    engine: Arc<Engine>,
    connection: Connection,
}

impl Answer {
    /// Gives the next part, and the rest of the answer if there is any.
    pub async fn next_part(mut self) -> Result<(Bytes, Option<Self>), ApiError> {
        let read = async {
            let Notice::Part { bytes, is_last } = self.connection.notice().await? else {
                return Err(io::ErrorKind::InvalidData.into());
            };
            let mut part = vec![0; bytes];
            self.connection.0.read_exact(&mut part).await?;
            Ok((part.into(), is_last))
        };
        let (part, is_last) = unless_hung(&self.service, &self.engine, read).await?;
        if is_last {
            self.connection.keep(&self.engine);
            return Ok((part, None));
        }
        Ok((part, Some(self)))
    }
}

/// Waits for something from an engine that may have begun a run. The error is not a transient one,
/// since the job may have had effects outside its container.
async fn unless_hung<T>(
    service: &Service,
    engine: &Engine,
    read: impl Future<Output = io::Result<T>>,
) -> Result<T, ApiError> {
    let reason = tokio::select! {
        biased;
        read = read => match read {
            Ok(value) => return Ok(value),
            Err(error) => cause(&error),
        },
        () = service.fleet.until_hung(engine) => engine.silent().message,
    };
    Err(Code::Internal.because(format!("lost the engine, and the job with it: {reason}")))
}

impl Service {
    /// Runs what `json` asks for, and returns when it has ended. `memory` accounts for `json`.
    pub async fn run_job(
        self: &Arc<Self>,
        json: Vec<u8>,
        memory: Option<Permit>,
    ) -> Result<Answer, ApiError> {
        let mut request = Request::parse(self, json, memory).await?;
        self.reached(Phase::Serving).await;
        for time_to_begin in fleet::attempts() {
            self.check_blobs(request.blobs.clone()).await?;
            self.fleet.check_open()?;
            let slot = self.admission.enter().await?;
            let (engine, _) = self.fleet.choose().await?;
            self.check_room(request.containers)?;
            let attempt = Attempt::new(self, &engine, request.containers, slot);
            let expiry = Expiry::after(time_to_begin);
            let Some((connection, ended)) = attempt.see_through(&mut request, expiry).await? else {
                continue;
            };
            if ended
                .iter()
                .any(|summary| summary.outcome == Some(Outcome::StartFailed))
            {
                // A blob may have been evicted since it was checked.
                self.check_blobs(request.blobs.clone()).await?;
            }
            let service = self.clone();
            return Ok(Answer {
                service,
                engine,
                connection,
            });
        }
        Err(self.fleet.none_serving())
    }
}

/// A run in one engine, with its share of that engine's load.
struct Attempt<'a> {
    service: &'a Service,
    engine: &'a Engine,
    starting: Option<Starting>,
    shares: Vec<LoadShare>,
    /// The engine has the run, and has neither refused it nor answered.
    is_open: bool,
}

impl Drop for Attempt<'_> {
    fn drop(&mut self) {
        let metrics = &self.service.metrics;
        for _ in self.shares.iter().filter(|_| self.is_open) {
            metrics.observe_run(Some(Outcome::Stopped), &Default::default());
        }
        metrics.count_live_runs(-(self.shares.len() as i64));
        self.shares.clear();
        self.service.fleet.container_finished(self.engine);
    }
}

impl<'a> Attempt<'a> {
    fn new(service: &'a Service, engine: &'a Arc<Engine>, containers: usize, slot: Permit) -> Self {
        let shares = (0..containers).map(|_| LoadShare::new(engine)).collect();
        service.metrics.count_live_runs(containers as i64);
        service.fleet.container_sent(engine);
        Self {
            service,
            engine,
            starting: Some(Starting::new(engine, slot)),
            shares,
            is_open: false,
        }
    }

    /// Returns when the run has ended, or with nothing if it never began and is to be sent again.
    async fn see_through(
        mut self,
        request: &mut Request,
        expiry: Expiry,
    ) -> Result<Option<(Connection, Vec<Summary>)>, ApiError> {
        let Self {
            service, engine, ..
        } = self;
        let fleet = &service.fleet;
        let sent = tokio::select! {
            biased;
            sent = timeout(ANSWER_DEADLINE, self.send(request.lines(expiry))) => {
                sent.map_err(|_| engine.silent())?
            }
            () = fleet.until_overdue(engine, expiry) => return Ok(None),
            () = fleet.until_hung(engine) => return Ok(None),
        };
        let Ok(mut connection) = sent else {
            sleep(PAUSE_AFTER_DEATH).await;
            return Ok(None);
        };
        self.is_open = true;
        if !self.may_begin(&mut connection, expiry).await {
            self.is_open = false;
            return Ok(None);
        }
        loop {
            match unless_hung(service, engine, connection.notice()).await? {
                Notice::Started => {
                    self.starting = None;
                    request.free_memory();
                }
                Notice::Ended(ended) => {
                    self.is_open = false;
                    for summary in &ended {
                        service.metrics.observe_run(summary.outcome, &summary.times);
                    }
                    return Ok(Some((connection, ended)));
                }
                Notice::Refused(refusal) => {
                    self.is_open = false;
                    drop(self);
                    connection.keep(engine);
                    match refusal.reason {
                        Reason::EngineFull => {
                            fleet.change(engine, |link| link.full = engine.load() > 0)
                        }
                        Reason::Expired => {}
                        _ => return Err(refusal.into()),
                    }
                    return Ok(None);
                }
                Notice::Ready | Notice::Part { .. } => {
                    return Err(Code::Internal.because("the engine answered a run out of turn"));
                }
            }
        }
    }

    /// Waits for the engine's first word. False if it is certain that the run will never begin.
    async fn may_begin(&self, connection: &mut Connection, expiry: Expiry) -> bool {
        let fleet = &self.service.fleet;
        let hung_past_expiry = async {
            fleet.until_hung(self.engine).await;
            expiry.passed().await;
        };
        tokio::select! {
            biased;
            read = connection.0.fill_buf() => {
                // The kernel reports a reset only if the engine has died with bytes unread.
                return !read.is_err_and(|error| error.kind() == io::ErrorKind::ConnectionReset);
            }
            () = fleet.until_overdue(self.engine, expiry) => {}
            () = hung_past_expiry => {}
        }
        !has_unread_output(connection.0.get_ref())
    }

    /// Unless this succeeds, the engine does not have the whole request, so nothing runs.
    async fn send(&self, lines: &[u8]) -> io::Result<Connection> {
        let idle = || self.engine.idle_connections.lock().pop();
        while let Some(mut connection) = idle() {
            if connection.0.write_all(lines).await.is_ok() {
                return Ok(connection);
            }
        }
        let socket = greet(self.service.directory(), &self.engine.name, &Greeting::Run).await?;
        let mut connection = Connection(BufReader::new(socket));
        connection.notice().await?;
        connection.0.write_all(lines).await.map(|()| connection)
    }
}
