//! `POST /v1/run`: hands a run to an engine on a connection that is its alone, and passes the answer
//! on at the pace of the client. When the client goes, that connection closes, which ends the run.

use std::{
    io,
    sync::{Arc, atomic::Ordering::Relaxed},
};

use axum::{body::Body, extract::State, response::Response};
use bytes::Bytes;
use futures_util::{StreamExt, stream};
use tokio::{
    io::{AsyncBufReadExt, AsyncReadExt, AsyncWriteExt, BufReader},
    net::UnixStream,
    time::timeout,
};

use super::{
    ANSWER_DEADLINE, ApiError, Code, Phase, Service,
    admission::Permit,
    fleet::{Engine, Tenancy},
};
use crate::{
    api::{
        body,
        native::extract::{Nothing, Params},
        reply,
    },
    engine::{
        greet,
        protocol::{Greeting, Reason},
        run::{Notice, Summary},
    },
    files::Blobs,
    spec::{Content, Digest, Outcome, Run, Size, Spec, Stdin, cause},
};

/// A larger request is read on another thread, and its contents reach the engine as files.
const INLINE_BYTES: usize = 256 << 10;
/// In such a request, contents up to this size stay where they are.
const TINY_BYTES: usize = 256;
/// For each engine.
const MAX_IDLE_CONNECTIONS: usize = 64;
/// Each follows a refusal that another engine may not repeat.
const ATTEMPTS: usize = 8;

pub struct Connection(BufReader<UnixStream>);

impl Connection {
    async fn notice(&mut self) -> io::Result<Notice> {
        let mut line = Vec::new();
        match self.0.read_until(b'\n', &mut line).await? {
            0 => Err(io::ErrorKind::UnexpectedEof.into()),
            _ => Ok(serde_json::from_slice(&line)?),
        }
    }

    /// The next part of an answer, and whether it is the last.
    async fn part(&mut self) -> io::Result<(Bytes, bool)> {
        let Notice::Part { bytes, is_last } = self.notice().await? else {
            return Err(io::ErrorKind::InvalidData.into());
        };
        let mut part = vec![0; bytes];
        self.0.read_exact(&mut part).await?;
        Ok((part.into(), is_last))
    }

    fn keep(self, engine: &Engine) {
        let mut idle = engine.idle_connections.lock();
        if idle.len() < MAX_IDLE_CONNECTIONS {
            idle.push(self);
        }
    }
}

/// A checked run, as a line for an engine.
struct Prepared {
    line: Vec<u8>,
    containers: usize,
    /// The blobs that it names, with their fields.
    blobs: Vec<(&'static str, Digest)>,
    _temporary: Temporary,
    _memory: Option<Permit>,
}

/// Blobs that are removed when it is dropped.
struct Temporary(Blobs, Vec<Digest>);

impl Drop for Temporary {
    fn drop(&mut self) {
        if !self.1.is_empty() {
            let (blobs, digests) = (self.0.clone(), std::mem::take(&mut self.1));
            tokio::task::spawn_blocking(move || {
                digests.into_iter().for_each(|it| drop(blobs.remove(it)))
            });
        }
    }
}

impl Prepared {
    /// Blocks if the body is large.
    fn new(body: Vec<u8>, memory: Option<Permit>, store: Blobs) -> Result<Self, ApiError> {
        let (mut run, is_large) = (Run::from_json(&body)?, body.len() > INLINE_BYTES);
        drop(body);
        let blobs = run.containers.values().flat_map(Spec::blobs).collect();
        let mut temporary = Temporary(store, Vec::new());
        for spec in run.containers.values_mut().filter(|_| is_large) {
            temporary.take_contents(spec)?;
        }
        let mut line =
            serde_json::to_vec(&run).map_err(|error| Code::Internal.because(error.to_string()))?;
        line.push(b'\n');
        Ok(Self {
            line,
            containers: run.containers.len(),
            blobs,
            _temporary: temporary,
            _memory: memory,
        })
    }
}

impl Temporary {
    fn take_contents(&mut self, spec: &mut Spec) -> Result<(), ApiError> {
        let stdin = spec.stdin.iter_mut().filter_map(|stdin| match stdin {
            Stdin::Content(content) => Some(content),
            Stdin::Path(_) => None,
        });
        for content in stdin.chain(spec.files.iter_mut().map(|file| &mut file.content)) {
            if let Some(bytes) = content
                .inline()
                .ok()
                .filter(|bytes| bytes.len() > TINY_BYTES)
            {
                let digest = self.0.add_temporary(bytes).map_err(ApiError::of_transfer)?;
                self.1.push(digest);
                *content = Content::Blob(digest);
            }
        }
        if serde_json::to_vec(spec).is_ok_and(|json| json.len() > Spec::MAX_BYTES) {
            let limit = Size(Spec::MAX_BYTES as u64);
            return Err(Code::TooLarge.because(format!(
                "without its files and stdin, a spec has the limit of {limit}"
            )));
        }
        Ok(())
    }
}

/// A run's place in the admission, until it no longer keeps its engine busy.
struct Starting<'a>(
    &'a Engine,
    #[expect(dead_code, reason = "held for its drop")] Permit,
);

impl Drop for Starting<'_> {
    fn drop(&mut self) {
        self.0.starting.fetch_sub(1, Relaxed);
    }
}

/// A run's share of its engine's load.
struct Live<'a> {
    service: &'a Service,
    engine: &'a Engine,
    tenancies: Vec<Tenancy>,
    /// The engine has neither refused it nor answered.
    is_open: bool,
}

impl Drop for Live<'_> {
    fn drop(&mut self) {
        for _ in self.tenancies.iter().filter(|_| self.is_open) {
            self.service
                .metrics
                .observe_run(Some(Outcome::Stopped), &Default::default());
        }
        self.service
            .metrics
            .count_live_runs(-(self.tenancies.len() as i64));
        self.tenancies.clear();
        self.service.fleet.container_finished(self.engine);
    }
}

pub async fn run(
    State(service): State<Arc<Service>>,
    _: Params<Nothing>,
    body: Body,
) -> Result<Response, ApiError> {
    let (body, memory) = body::read_run(body, &service).await?;
    let blobs = service.blobs.clone();
    let mut prepared = match body.len() > INLINE_BYTES {
        true => {
            service
                .in_bulk(move |_| Prepared::new(body, memory, blobs))
                .await?
        }
        false => Prepared::new(body, memory, blobs)?,
    };
    service.reached(Phase::Serving).await;
    for _ in 0..ATTEMPTS {
        service.check_blobs(prepared.blobs.iter().copied())?;
        service.fleet.check_open()?;
        let slot = service.admission.enter().await?;
        let (engine, _) = service.fleet.choose().await?;
        service.check_room(prepared.containers)?;
        let Some((connection, ended)) = attempt(&service, &engine, &mut prepared, slot).await?
        else {
            continue;
        };
        if ended
            .iter()
            .any(|it| it.outcome == Some(Outcome::StartFailed))
        {
            // A blob may have been evicted since it was checked.
            service.check_blobs(prepared.blobs.iter().copied())?;
        }
        return relay(connection, engine).await.map_err(lost);
    }
    Err(service.fleet.none_serving())
}

/// Not a transient code, since the job may have had effects outside its container.
fn lost(error: io::Error) -> ApiError {
    Code::Internal.because(format!(
        "lost the engine, and the job with it: {}",
        cause(&error)
    ))
}

/// Returns when the run has ended, or with nothing if another engine is to be tried.
async fn attempt(
    service: &Service,
    engine: &Arc<Engine>,
    run: &mut Prepared,
    slot: Permit,
) -> Result<Option<(Connection, Vec<Summary>)>, ApiError> {
    engine.starting.fetch_add(1, Relaxed);
    let mut starting = Some(Starting(engine, slot));
    let tenancies = (0..run.containers).map(|_| Tenancy::new(engine)).collect();
    service.metrics.count_live_runs(run.containers as i64);
    let mut live = Live {
        service,
        engine,
        tenancies,
        is_open: false,
    };
    service.fleet.container_sent(engine);
    let sent = timeout(ANSWER_DEADLINE, send(service, engine, &run.line)).await;
    let Ok(mut connection) = sent.map_err(|_| engine.silent())? else {
        // It has died, which the fleet is about to learn.
        tokio::time::sleep(std::time::Duration::from_millis(20)).await;
        return Ok(None);
    };
    live.is_open = true;
    loop {
        match connection.notice().await.map_err(lost)? {
            Notice::Started => (_, run.line, run._memory) = (starting.take(), Vec::new(), None),
            Notice::Ended(ended) => {
                live.is_open = false;
                ended
                    .iter()
                    .for_each(|it| service.metrics.observe_run(it.outcome, &it.times));
                return Ok(Some((connection, ended)));
            }
            Notice::Refused(refusal) => {
                live.is_open = false;
                drop(live);
                connection.keep(engine);
                if refusal.reason != Reason::EngineFull {
                    return Err(refusal.into());
                }
                service
                    .fleet
                    .change(engine, |link| link.full = engine.load() > 0);
                return Ok(None);
            }
            Notice::Ready | Notice::Part { .. } => {
                return Err(lost(io::ErrorKind::InvalidData.into()));
            }
        }
    }
}

/// After an error the engine does not have the whole line, so nothing runs.
async fn send(service: &Service, engine: &Engine, line: &[u8]) -> io::Result<Connection> {
    let idle = || engine.idle_connections.lock().pop();
    while let Some(mut connection) = idle() {
        if connection.0.write_all(line).await.is_ok() {
            return Ok(connection);
        }
    }
    let socket = greet(service.directory(), &engine.name, &Greeting::Run).await?;
    let mut connection = Connection(BufReader::new(socket));
    connection.notice().await?;
    connection.0.write_all(line).await.map(|()| connection)
}

async fn relay(mut connection: Connection, engine: Arc<Engine>) -> io::Result<Response> {
    let (first, is_all) = connection.part().await?;
    if is_all {
        connection.keep(&engine);
        return Ok(reply::typed(reply::JSON, first));
    }
    let rest = stream::try_unfold(Some((connection, engine)), async |state| {
        let Some((mut connection, engine)) = state else {
            return io::Result::Ok(None);
        };
        let (part, is_last) = connection.part().await?;
        if is_last {
            connection.keep(&engine);
            return Ok(Some((part, None)));
        }
        Ok(Some((part, Some((connection, engine)))))
    });
    Ok(reply::typed(
        reply::JSON,
        Body::from_stream(stream::iter([Ok(first)]).chain(rest)),
    ))
}
