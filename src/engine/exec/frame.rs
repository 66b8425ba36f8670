//! What passes between a client and a command that it runs in a container.
//!
//! A frame is a byte for its kind, the length of its payload in four bytes, big-endian, and the
//! payload. The API hands these to its clients as they are, so they can never change.

use std::io;

use bytes::Bytes;
use serde::{Deserialize, Serialize};
use tokio::io::{AsyncRead, AsyncReadExt, AsyncWrite, AsyncWriteExt};

use crate::{
    engine::protocol::Refusal,
    spec::{Exit, Failure, Signal, blueprint::TerminalSize},
};

/// The protocol's name in an HTTP `Upgrade` header.
pub const UPGRADE: &str = "sortie-exec";
/// The header that has the id of the exec, in the answer to such an upgrade.
pub const EXEC_ID: &str = "sortie-exec-id";
const MAX_PAYLOAD_BYTES: u32 = 1 << 20;
/// What is read from a stream for one frame.
pub const CHUNK_BYTES: usize = 64 << 10;

#[derive(Debug)]
pub enum Frame {
    /// An empty one ends the input.
    Stdin(Bytes),
    Stdout(Bytes),
    Stderr(Bytes),
    Control(Control),
}

/// The payload of a control frame, as JSON.
#[derive(Debug, Serialize, Deserialize)]
#[serde(tag = "type", rename_all = "snake_case")]
pub enum Control {
    /// The first from the engine, unless it is `Refused`.
    Accepted,
    Refused(Refusal),
    /// The command has been given one frame of input. A client that waits for this before it sends
    /// the next one never has a signal stuck behind its input.
    Taken,
    /// The last from the engine, after all output.
    Ended(Ending),
    Resize(TerminalSize),
    Signal {
        signal: Signal,
    },
    #[serde(other)]
    Unknown,
}

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Ending {
    pub exit_code: Option<i32>,
    pub signal: Option<i32>,
    /// The kernel killed it for memory.
    #[serde(default)]
    pub out_of_memory: bool,
    /// It was killed at its timeout.
    #[serde(default)]
    pub timed_out: bool,
    /// Why the command did not run.
    pub error: Option<Failure>,
}

impl Ending {
    /// Of a command that did not run, or whose end is unknown.
    pub fn failed(failure: Failure) -> Self {
        Self {
            error: Some(failure),
            ..Self::default()
        }
    }

    /// As a shell would give it in `$?`.
    pub fn shell_code(&self) -> i32 {
        let exit = (self.exit_code.map(Exit::Code)).or(self.signal.map(Exit::Signal));
        let errno = self.error.as_ref().and_then(|failure| failure.errno);
        match exit {
            Some(exit) => exit.shell_code(),
            None if errno == Some(libc::ENOENT) => 127,
            None => 126,
        }
    }
}

impl Frame {
    /// It cannot be cancelled and then repeated.
    pub async fn read(from: &mut (impl AsyncRead + Unpin)) -> io::Result<Self> {
        let mut header = [0; 5];
        from.read_exact(&mut header).await?;
        let [kind, length @ ..] = header;
        let length = u32::from_be_bytes(length);
        if kind > 3 || length > MAX_PAYLOAD_BYTES {
            let message = "a frame has a kind from 0 to 3, and at most 1 MiB";
            return Err(io::Error::new(io::ErrorKind::InvalidData, message));
        }
        let mut payload = vec![0; length as usize];
        from.read_exact(&mut payload).await?;
        Ok(match kind {
            0 => Self::Stdin(payload.into()),
            1 => Self::Stdout(payload.into()),
            2 => Self::Stderr(payload.into()),
            _ => Self::Control(serde_json::from_slice(&payload)?),
        })
    }

    pub async fn write(self, to: &mut (impl AsyncWrite + Unpin)) -> io::Result<()> {
        let (kind, payload) = match self {
            Self::Stdin(bytes) => (0, bytes),
            Self::Stdout(bytes) => (1, bytes),
            Self::Stderr(bytes) => (2, bytes),
            Self::Control(control) => (3, serde_json::to_vec(&control)?.into()),
        };
        let length = (payload.len() as u32).to_be_bytes();
        to.write_all(&[&[kind][..], &length, &payload].concat())
            .await?;
        to.flush().await
    }
}

#[cfg(test)]
mod tests {
    use futures_util::FutureExt;

    use super::*;

    fn read(mut bytes: &[u8]) -> io::Result<Frame> {
        Frame::read(&mut bytes).now_or_never().unwrap()
    }

    #[test]
    fn the_released_form_is_kept() {
        let mut bytes = Vec::new();
        let frame = Frame::Stderr("ab".into()).write(&mut bytes);
        frame.now_or_never().unwrap().unwrap();
        assert_eq!(bytes, b"\x02\0\0\0\x02ab");
        let signal = read(b"\x03\0\0\0\x1f{\"type\":\"signal\",\"signal\":\"15\"}").unwrap();
        assert!(matches!(
            signal,
            Frame::Control(Control::Signal {
                signal: Signal::TERM
            })
        ));
        let newer = read(b"\x03\0\0\0\x0c{\"type\":\"x\"}").unwrap();
        assert!(matches!(newer, Frame::Control(Control::Unknown)));
    }

    #[test]
    fn any_bytes_give_a_frame_or_an_error() {
        assert!(read(b"\0\xff\xff\xff\xff").is_err());
        let mut random = fastrand::Rng::with_seed(1);
        for _ in 0..2000 {
            let (kind, length, present) = (random.u8(..5), random.u8(..9), random.u8(..9));
            let mut bytes = vec![kind, 0, 0, 0, length];
            bytes.extend((0..present).map(|_| random.u8(..)));
            assert_eq!(read(&bytes).is_ok(), kind < 3 && length <= present);
        }
    }
}
