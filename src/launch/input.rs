//! The stdin and the terminal of a container whose client is not there at its launch.

use std::{io, os::fd::OwnedFd, rc::Rc};

use bytes::Bytes;
use rustix::{
    fs::{self, CWD, FileType, Mode, OFlags},
    pipe::{PipeFlags, pipe_with},
};

use super::Resources;
use crate::{ring::Fd, spec::OpenStdin};

/// In a container's folder. The container holds it open for writing too, so its input does not
/// end with its engine.
const FIFO: &str = "stdin.fifo";

impl Resources {
    fn has_fifo(&self) -> bool {
        self.spec.open_stdin == Some(OpenStdin::Always) && !self.spec.tty
    }

    /// The container's end, for a spec with `open_stdin` and no terminal.
    pub(super) fn open_input(&self) -> io::Result<OwnedFd> {
        let theirs = if self.has_fifo() {
            let path = self.folder.join(FIFO);
            fs::mknodat(CWD, &path, FileType::Fifo, Mode::RWXU, 0)?;
            fs::open(path, OFlags::RDWR | OFlags::CLOEXEC, Mode::empty())?
        } else {
            let (theirs, ours) = pipe_with(PipeFlags::CLOEXEC)?;
            rustix::io::ioctl_fionbio(&ours, true)?;
            self.streams.input.set(ours.into());
            theirs
        };
        // So that any user can open it again as `/dev/stdin`.
        fs::fchmod(&theirs, Mode::from_raw_mode(0o666))?;
        Ok(theirs)
    }

    pub(super) fn close_input(&self) {
        self.streams.input.take();
        if self.has_fifo() {
            let _ = fs::unlink(self.folder.join(FIFO));
        }
    }

    /// The master side of its terminal.
    pub fn terminal(&self) -> Option<Rc<Fd>> {
        self.streams.input.get().filter(|_| self.spec.tty)
    }

    /// Returns when all is taken. No bytes end an input that is open once, unless it is a terminal.
    pub async fn write_input(&self, bytes: Bytes) -> io::Result<()> {
        let _in_order = self.streams.typing.lock().await;
        if bytes.is_empty() {
            (!self.spec.tty).then(|| self.streams.input.take());
            return Ok(());
        }
        let flags = OFlags::WRONLY | OFlags::NONBLOCK | OFlags::CLOEXEC;
        let sink = match self.streams.input.get() {
            Some(sink) => sink,
            None if self.has_fifo() => {
                Rc::new(fs::open(self.folder.join(FIFO), flags, Mode::empty())?.into())
            }
            None => return Err(rustix::io::Errno::PIPE.into()),
        };
        sink.write_all(bytes).await
    }
}
