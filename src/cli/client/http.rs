//! Requests to the server, which outlast its restart.

use std::{
    io::{self, ErrorKind},
    os::fd::AsRawFd,
    path::PathBuf,
    sync::atomic::{AtomicBool, Ordering::Relaxed},
    time::{Duration, Instant},
};

use bytes::Bytes;
use http_body_util::{BodyExt, Full};
use hyper::{
    Method, Request, Response, StatusCode,
    body::{Body, Incoming},
    header,
};
use hyper_util::rt::TokioIo;
use rustix::fs::{Mode, OFlags};
use serde::{Serialize, de::DeserializeOwned};
use tokio::net::UnixStream;

use crate::{
    cli::Error,
    server::SOCKET,
    service::{ApiError, ErrorBody},
    spec::cause,
};

/// How long a server may be away or busy before a command gives up.
const RETRY_TIMEOUT: Duration = Duration::from_secs(30);
const PAUSE: Duration = Duration::from_millis(50);

pub struct Server {
    directory: PathBuf,
    /// Only a server that has been there is waited for.
    reached: AtomicBool,
}

#[derive(Debug, thiserror::Error)]
pub enum Trouble {
    #[error(
        "no server is listening on {0:?} (`sortie serve` starts one, and adopts any containers that still run)"
    )]
    Absent(PathBuf),
    #[error("the connection to the server broke: {0}")]
    Broken(#[from] hyper::Error),
    #[error(transparent)]
    Refused(ApiError),
    /// A refusal that gives no reason.
    #[error("the server answered {0}")]
    Status(StatusCode),
    #[error("{0}")]
    Other(String),
}

impl From<Trouble> for Error {
    fn from(trouble: Trouble) -> Self {
        trouble.to_string().into()
    }
}

/// Decides whether to try again, and waits before that.
#[derive(Default)]
pub struct Retry {
    /// When the present run of failures began, and when the last of them was.
    failing: Option<(Instant, Instant)>,
}

impl Retry {
    pub async fn after(&mut self, server: &Server, trouble: Trouble) -> Result<(), Trouble> {
        let passes = match &trouble {
            Trouble::Absent(_) => server.reached.load(Relaxed),
            Trouble::Broken(_) => true,
            Trouble::Refused(error) => error.code.is_transient(),
            Trouble::Status(_) | Trouble::Other(_) => false,
        };
        // A wait or a stream that lasted a while before it broke was no failure until then.
        let lasted = |last: Instant| last.elapsed() > 4 * PAUSE;
        let since = match (self.failing, &trouble) {
            (Some((_, last)), Trouble::Broken(_)) if lasted(last) => Instant::now(),
            (failing, _) => failing.map_or_else(Instant::now, |(since, _)| since),
        };
        self.failing = Some((since, Instant::now()));
        if !passes || since.elapsed() > RETRY_TIMEOUT {
            return Err(trouble);
        }
        tokio::time::sleep(PAUSE).await;
        Ok(())
    }
}

impl Server {
    pub fn new(directory: impl Into<PathBuf>) -> Self {
        Self {
            directory: directory.into(),
            reached: AtomicBool::new(false),
        }
    }

    pub async fn connect(&self) -> Result<UnixStream, Trouble> {
        let connect = async {
            let flags = OFlags::PATH | OFlags::CLOEXEC;
            let folder = rustix::fs::open(&self.directory, flags, Mode::empty())?;
            // Fits a socket address, however deep the directory is.
            let path = format!("/proc/self/fd/{}/{SOCKET}", folder.as_raw_fd());
            loop {
                match UnixStream::connect(&path).await {
                    // Its backlog is full.
                    Err(error) if error.kind() == ErrorKind::WouldBlock => {}
                    connected => return connected,
                }
                tokio::time::sleep(PAUSE).await;
            }
        };
        let stream = connect.await.map_err(|error| self.unreachable(&error))?;
        self.reached.store(true, Relaxed);
        Ok(stream)
    }

    fn unreachable(&self, error: &io::Error) -> Trouble {
        let socket = self.directory.join(SOCKET);
        let remedy = match error.kind() {
            ErrorKind::NotFound | ErrorKind::ConnectionRefused => return Trouble::Absent(socket),
            // The server has died with this connection in its backlog.
            ErrorKind::ConnectionReset => return Trouble::Absent(socket),
            ErrorKind::PermissionDenied => " (be the server's user, or in its --socket-group)",
            _ => "",
        };
        let cause = cause(error);
        Trouble::Other(format!("cannot connect to {socket:?}: {cause}{remedy}"))
    }

    /// Sends it once, on a connection of its own that can be upgraded.
    pub async fn send(
        &self,
        mut request: Request<
            impl Body<Data = Bytes, Error: std::error::Error + Send + Sync> + Send + 'static,
        >,
    ) -> Result<Response<Incoming>, Trouble> {
        let host = header::HeaderValue::from_static("sortie");
        request.headers_mut().insert(header::HOST, host);
        let stream = TokioIo::new(self.connect().await?);
        let (mut sender, connection) = hyper::client::conn::http1::handshake(stream).await?;
        tokio::spawn(connection.with_upgrades());
        let response = sender.send_request(request).await?;
        let status = response.status();
        if !status.is_client_error() && !status.is_server_error() {
            return Ok(response);
        }
        let body = response.into_body().collect().await?.to_bytes();
        Err(match serde_json::from_slice(&body) {
            Ok(ErrorBody { error }) => Trouble::Refused(error),
            Err(_) => Trouble::Status(status),
        })
    }

    pub async fn open(
        &self,
        method: Method,
        path: &str,
        body: Bytes,
    ) -> Result<Response<Incoming>, Trouble> {
        let request = Request::builder().method(method).uri(path);
        let request = request.body(Full::new(body));
        self.send(request.map_err(|error| Trouble::Other(error.to_string()))?)
            .await
    }

    /// Sends it once.
    pub async fn ask<T: DeserializeOwned>(
        &self,
        method: Method,
        path: &str,
        body: &impl Serialize,
    ) -> Result<T, Trouble> {
        Ok(self.exchange(method, path, body).await?.1)
    }

    /// As [`ask`](Self::ask), with the status code.
    pub async fn exchange<T: DeserializeOwned>(
        &self,
        method: Method,
        path: &str,
        body: &impl Serialize,
    ) -> Result<(StatusCode, T), Trouble> {
        let other = |error: serde_json::Error| Trouble::Other(error.to_string());
        let body = match method {
            Method::GET | Method::DELETE => Bytes::new(),
            _ => serde_json::to_vec(body).map_err(other)?.into(),
        };
        let (head, body) = self.open(method, path, body).await?.into_parts();
        let answer = match &body.collect().await?.to_bytes()[..] {
            [] => serde_json::from_str("null"),
            json => serde_json::from_slice(json),
        };
        Ok((head.status, answer.map_err(other)?))
    }

    /// For a request that can safely be repeated.
    pub async fn insist<T: DeserializeOwned>(
        &self,
        method: Method,
        path: &str,
        body: &impl Serialize,
    ) -> Result<T, Trouble> {
        let mut retry = Retry::default();
        loop {
            match self.ask(method.clone(), path, body).await {
                Ok(answer) => return Ok(answer),
                Err(trouble) => retry.after(self, trouble).await?,
            }
        }
    }

    pub async fn get<T: DeserializeOwned>(&self, path: &str) -> Result<T, Trouble> {
        self.insist(Method::GET, path, &()).await
    }
}

/// The next bytes of a streamed answer, or `None` at its end.
pub async fn next_piece(body: &mut Incoming) -> Result<Option<Bytes>, Trouble> {
    let frame = body.frame().await.transpose()?;
    Ok(frame.map(|frame| frame.into_data().unwrap_or_default()))
}

/// Makes any text a value in a query.
pub fn escape(text: &str) -> String {
    text.bytes().map(|byte| format!("%{byte:02X}")).collect()
}
