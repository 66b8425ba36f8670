//! Joins an HTTP body to file work on another thread, a piece at a time.

use std::{
    io::{self, Read, Write},
    time::Duration,
};

use axum::{body::Body, response::Response};
use bytes::{Buf, Bytes};
use futures_util::stream::unfold;
use http_body_util::BodyExt;
use tokio::{runtime::Handle, sync::mpsc, time::timeout};

use super::{PathStat, reply};
use crate::{
    files::root::Found,
    service::{Service, files::Files},
};

/// A peer that sends or takes nothing for this long is given up.
pub const STALL: Duration = Duration::from_secs(30);
const PIECE_BYTES: usize = 128 << 10;

fn stalled() -> io::Error {
    io::Error::new(io::ErrorKind::TimedOut, "connection timed out")
}

/// To be read on a thread other than the one that has made it.
pub struct BodyReader {
    body: Body,
    piece: Bytes,
    runtime: Handle,
}

impl BodyReader {
    pub fn new(body: Body) -> Self {
        Self {
            body,
            piece: Bytes::new(),
            runtime: Handle::current(),
        }
    }
}

impl Read for BodyReader {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        while self.piece.is_empty() {
            let frame = self
                .runtime
                .block_on(async { timeout(STALL, self.body.frame()).await });
            let Some(frame) = frame.map_err(|_| stalled())? else {
                return Ok(0);
            };
            let frame = frame.map_err(|_| io::Error::from(io::ErrorKind::ConnectionReset))?;
            self.piece = frame.into_data().unwrap_or_default();
        }
        (&mut self.piece).reader().read(buffer)
    }
}

/// To be written on a thread other than the one that has made it.
pub struct BodyWriter {
    pieces: mpsc::Sender<Bytes>,
    runtime: Handle,
}

impl Write for BodyWriter {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        let piece = Bytes::copy_from_slice(&bytes[..bytes.len().min(PIECE_BYTES)]);
        let length = piece.len();
        match self
            .runtime
            .block_on(async { timeout(STALL, self.pieces.send(piece)).await })
        {
            Ok(Ok(())) => Ok(length),
            Ok(Err(_)) => Err(io::ErrorKind::BrokenPipe.into()),
            Err(_) => Err(stalled()),
        }
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

/// A body of what `work` writes. If that fails the body breaks off, so it cannot pass for whole.
pub fn written_by<F, E>(work: impl FnOnce(BodyWriter) -> F) -> Body
where
    F: Future<Output = Result<(), E>> + Send + 'static,
    E: std::error::Error + Send + Sync + 'static,
{
    let (pieces, written) = mpsc::channel(1);
    let runtime = Handle::current();
    // A task of its own, so that what it holds is let go also if nobody reads the body any more.
    let work = tokio::spawn(work(BodyWriter { pieces, runtime }));
    Body::from_stream(unfold(Some((written, work)), async |state| {
        let (mut written, work) = state?;
        if let Some(piece) = written.recv().await {
            return Some((Ok(piece), Some((written, work))));
        }
        let error = match work.await {
            Ok(done) => io::Error::other(done.err()?),
            Err(panic) => panic.into(),
        };
        Some((Err(error), None))
    }))
}

/// The answer that describes a file of a container, and has it as a tar archive if it comes
/// `with_body`. The container's `files` are let go when they are no longer read.
pub async fn archive(service: &Service, files: Files, found: Found, with_body: bool) -> Response {
    let stat = PathStat::of(&found).to_header();
    let body = match with_body {
        true => {
            let turn = service.admission.transfer().await;
            written_by(async move |to| (found.pack(to).await, turn, files).0)
        }
        false => Body::empty(),
    };
    let mut response = reply::typed(reply::TAR, body);
    (response.headers_mut()).extend(stat.map(|stat| (PathStat::HEADER, stat)));
    response
}
