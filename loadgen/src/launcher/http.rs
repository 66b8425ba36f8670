//! HTTP/1.1 on a Unix socket, over connections that are kept for the next request.

use std::{cell::RefCell, path::PathBuf};

use anyhow::{Context, Result, anyhow, ensure};
use bytes::Bytes;
use http_body_util::{BodyExt, Full};
use hyper::{
    Method, Request, StatusCode,
    body::Incoming,
    client::conn::http1::{SendRequest, handshake},
    header,
    upgrade::Upgraded,
};
use hyper_util::rt::TokioIo;
use tokio::{io::AsyncReadExt, net::UnixStream};

pub struct Client {
    socket: PathBuf,
    idle: RefCell<Vec<SendRequest<Full<Bytes>>>>,
}

pub struct Reply {
    pub code: StatusCode,
    pub body: Bytes,
}

impl Reply {
    pub fn refusal(&self) -> anyhow::Error {
        let body = String::from_utf8_lossy(&self.body);
        anyhow!("the server answered {}: {}", self.code, body.trim())
    }
}

/// A connection after its upgrade.
pub struct Hijacked(Upgraded);

impl Hijacked {
    pub async fn read_to_end(self) -> Result<Vec<u8>> {
        let mut bytes = Vec::new();
        TokioIo::new(self.0).read_to_end(&mut bytes).await?;
        Ok(bytes)
    }
}

fn request(method: &Method, path: &str) -> hyper::http::request::Builder {
    Request::builder()
        .method(method)
        .uri(path)
        .header(header::HOST, "sortie")
        .header(header::CONTENT_TYPE, "application/json")
}

impl Client {
    pub fn new(socket: PathBuf) -> Self {
        let idle = RefCell::default();
        Self { socket, idle }
    }

    pub async fn connect(&self) -> Result<UnixStream> {
        loop {
            match UnixStream::connect(&self.socket).await {
                // The listener's backlog is full.
                Err(error) if error.kind() == std::io::ErrorKind::WouldBlock => {
                    tokio::time::sleep(std::time::Duration::from_millis(5)).await;
                }
                other => {
                    let socket = self.socket.display();
                    return other.with_context(|| format!("cannot connect to {socket}"));
                }
            }
        }
    }

    async fn connection(&self) -> Result<SendRequest<Full<Bytes>>> {
        while let Some(mut kept) = self.take_idle() {
            if kept.ready().await.is_ok() {
                return Ok(kept);
            }
        }
        let (sender, connection) = handshake(TokioIo::new(self.connect().await?)).await?;
        tokio::spawn(connection.with_upgrades());
        Ok(sender)
    }

    fn take_idle(&self) -> Option<SendRequest<Full<Bytes>>> {
        self.idle.borrow_mut().pop()
    }

    pub fn close_idle(&self) {
        self.idle.borrow_mut().clear();
    }

    /// The body of a successful GET, which has its connection to itself.
    pub async fn stream(&self, path: &str) -> Result<Incoming> {
        let request = request(&Method::GET, path).body(Full::default())?;
        let response = self.connection().await?.send_request(request).await?;
        ensure!(
            response.status().is_success(),
            "GET {path} was answered {}",
            response.status()
        );
        Ok(response.into_body())
    }

    /// Upgrades a connection, as Docker's clients do.
    pub async fn hijack(&self, path: &str, body: Bytes) -> Result<Hijacked> {
        let request = request(&Method::POST, path)
            .header(header::CONNECTION, "Upgrade")
            .header(header::UPGRADE, "tcp");
        let response = self
            .connection()
            .await?
            .send_request(request.body(Full::new(body))?)
            .await?;
        let code = response.status();
        let upgraded = hyper::upgrade::on(response)
            .await
            .with_context(|| format!("POST {path} was answered {code}"))?;
        Ok(Hijacked(upgraded))
    }

    pub async fn send(&self, method: &Method, path: &str, body: Bytes) -> Result<Reply> {
        let request = request(method, path).body(Full::new(body))?;
        let mut connection = self.connection().await?;
        let response = connection.send_request(request).await?;
        let code = response.status();
        let body = response.into_body().collect().await?.to_bytes();
        self.idle.borrow_mut().push(connection);
        Ok(Reply { code, body })
    }
}
