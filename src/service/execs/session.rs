//! The front's end of the connection on which an engine passes the frames of one exec.

use std::{future::pending, io, sync::Arc, time::Duration};

use bytes::Bytes;
use futures_util::{StreamExt, stream::BoxStream};
use tokio::{
    net::{
        UnixStream,
        unix::{OwnedReadHalf, OwnedWriteHalf},
    },
    time::timeout,
};

use super::Exec;
use crate::{
    engine::{
        exec::{CHUNK_BYTES, Control, Ending, Frame},
        greet,
        protocol::Greeting,
    },
    service::{ApiError, Code, Service},
    spec::{Id, cause},
};

const ACCEPT_DEADLINE: Duration = Duration::from_secs(30);

pub struct Session {
    pub input: ExecInput,
    pub output: ExecOutput,
}

pub struct ExecInput(OwnedWriteHalf);

pub struct ExecOutput {
    socket: OwnedReadHalf,
    owner: Option<Owner>,
}

/// Sees to it that an exec gets its ending, whatever becomes of its session.
pub(super) struct Owner {
    pub service: Arc<Service>,
    pub exec: Arc<Exec>,
    /// The engine ends the session as soon as the command runs.
    pub is_detached: bool,
}

impl Drop for Owner {
    fn drop(&mut self) {
        self.service.await_exec(self.exec.clone());
    }
}

/// All that came of an exec.
pub struct Collected {
    pub ending: Ending,
    /// The start of its stdout and of its stderr.
    pub output: [Vec<u8>; 2],
    pub is_complete: bool,
}

/// Not a transient code, since a client must not repeat a command that may have run.
fn broken(error: io::Error) -> ApiError {
    let cause = cause(&error);
    Code::Internal.because(format!(
        "lost the engine, and the command may still run: {cause}"
    ))
}

impl Service {
    pub(super) async fn connect_exec(
        &self,
        attempt: &Id,
        greeting: &Greeting,
    ) -> Result<UnixStream, ApiError> {
        let engine = self.engine_of(attempt).await?;
        let accepted = async {
            let mut socket = greet(self.directory(), &engine, greeting).await?;
            io::Result::Ok((Frame::read(&mut socket).await?, socket))
        };
        let accepted = timeout(ACCEPT_DEADLINE, accepted).await;
        match accepted
            .unwrap_or_else(|late| Err(late.into()))
            .map_err(broken)?
        {
            (Frame::Control(Control::Refused(refusal)), _) => Err(refusal.into()),
            (_, socket) => Ok(socket),
        }
    }
}

impl ExecInput {
    /// A command that has ended takes no frame, and its output is still there to read.
    pub async fn send(&mut self, frame: Frame) {
        let _ = frame.write(&mut self.0).await;
    }
}

impl ExecOutput {
    /// The engine's next frame. The last is [`Control::Ended`], and by then the exec has its ending.
    /// It cannot be cancelled and then repeated.
    pub async fn next(&mut self) -> Result<Frame, ApiError> {
        let frame = Frame::read(&mut self.socket).await.map_err(broken)?;
        if let (Frame::Control(Control::Ended(ending)), Some(owner)) = (&frame, &self.owner)
            && (!owner.is_detached || ending.error.is_some())
        {
            owner.service.end_exec(&owner.exec, ending.clone());
        }
        Ok(frame)
    }
}

impl Session {
    pub(super) fn new(socket: UnixStream, owner: Option<Owner>) -> Self {
        let (socket, writer) = socket.into_split();
        Self {
            input: ExecInput(writer),
            output: ExecOutput { socket, owner },
        }
    }

    /// Gives the command all of `input`, and keeps up to `most_bytes` of each of its streams.
    pub async fn collect(
        mut self,
        input: Option<BoxStream<'static, Result<Bytes, ApiError>>>,
        most_bytes: usize,
    ) -> Result<Collected, ApiError> {
        let feeding = async {
            let mut input = input.unwrap_or_else(|| futures_util::stream::empty().boxed());
            while let Some(piece) = input.next().await.transpose()? {
                for chunk in piece.chunks(CHUNK_BYTES) {
                    self.input.send(Frame::Stdin(piece.slice_ref(chunk))).await;
                }
            }
            self.input.send(Frame::Stdin(Bytes::new())).await;
            pending().await
        };
        let reading = async {
            let mut output = [Vec::new(), Vec::new()];
            let mut is_complete = true;
            loop {
                let (kept, bytes) = match self.output.next().await? {
                    Frame::Stdout(bytes) => (&mut output[0], bytes),
                    Frame::Stderr(bytes) => (&mut output[1], bytes),
                    Frame::Control(Control::Ended(ending)) => {
                        return Ok(Collected {
                            ending,
                            output,
                            is_complete,
                        });
                    }
                    _ => continue,
                };
                let room = most_bytes - kept.len();
                is_complete &= bytes.len() <= room;
                kept.extend_from_slice(&bytes[..bytes.len().min(room)]);
            }
        };
        tokio::select! {
            failed = feeding => failed,
            collected = reading => collected,
        }
    }
}
