//! Copies a caller's input to a foreground container.

use std::{
    io,
    os::fd::{AsFd, OwnedFd},
    rc::Rc,
    time::Duration,
};

use bytes::{Buf, Bytes};
use rustix::{
    event::PollFlags,
    fs::{FileType, SeekFrom},
    io::Errno,
    pipe::PipeFlags,
    termios::{self, SpecialCodeIndex},
};

use super::{fifo::REOPENABLE, meter::Meter, relay::CHUNK_BYTES};
use crate::ring::Fd;

/// How often a background job looks whether the terminal has become its own.
const BACKGROUND_PAUSE: Duration = Duration::from_millis(100);

/// A pipe that a job of any uid can reopen as `/dev/stdin` or `/dev/stdout`.
pub fn pipe() -> io::Result<(OwnedFd, OwnedFd)> {
    let (reader, writer) = rustix::pipe::pipe_with(PipeFlags::CLOEXEC)?;
    rustix::fs::fchmod(&reader, REOPENABLE)?;
    Ok((reader, writer))
}

struct Input {
    fd: Fd,
    /// The position in a regular file. The file's own is left alone until the job has ended.
    position: Option<u64>,
}

impl Input {
    fn new(fd: OwnedFd) -> Self {
        let kind = rustix::fs::fstat(&fd).map(|stat| FileType::from_raw_mode(stat.st_mode));
        let position = rustix::fs::tell(&fd).ok();
        Self {
            position: position.filter(|_| kind == Ok(FileType::RegularFile)),
            fd: fd.into(),
        }
    }

    /// None means the end, which a failing input is too.
    async fn next(&self) -> Option<Bytes> {
        let bytes = match self.position {
            Some(position) => self.fd.read_at(position, CHUNK_BYTES).await,
            None => {
                self.fd.poll(PollFlags::IN).await.ok()?;
                // What is typed belongs to the shell then, and a read would stop this process.
                while self.is_in_background() {
                    tokio::time::sleep(BACKGROUND_PAUSE).await;
                    self.fd.poll(PollFlags::IN).await.ok()?;
                }
                self.fd.read(CHUNK_BYTES).await
            }
        };
        bytes.ok().filter(|bytes| !bytes.is_empty())
    }

    fn is_in_background(&self) -> bool {
        termios::tcgetpgrp(&self.fd).is_ok_and(|group| group != rustix::process::getpgrp())
    }

    async fn copy_to(&mut self, sink: &Fd) -> io::Result<()> {
        while let Some(mut bytes) = self.next().await {
            // Plain writes that never wait: one cancelled in the ring would leave the count unknown.
            while !bytes.is_empty() {
                match rustix::io::write(sink, &bytes) {
                    Ok(count) => {
                        bytes.advance(count);
                        self.position = self.position.map(|position| position + count as u64);
                    }
                    Err(Errno::AGAIN | Errno::INTR) => {
                        if !sink.poll(PollFlags::OUT).await?.contains(PollFlags::OUT) {
                            return Err(Errno::PIPE.into());
                        }
                    }
                    Err(error) => return Err(error.into()),
                }
            }
        }
        Ok(())
    }
}

/// Returns the job's end, and the copier to run.
pub fn through_pipe(
    input: OwnedFd,
    meter: Rc<Meter>,
) -> io::Result<(OwnedFd, impl Future<Output = ()>)> {
    let (theirs, ours) = pipe()?;
    rustix::io::ioctl_fionbio(&ours, true)?;
    let unread = theirs.try_clone()?;
    let copier = async move {
        let mut input = Input::new(input);
        let copy = async {
            let _ = input.copy_to(&ours.into()).await;
            std::future::pending().await
        };
        tokio::select! {
            () = copy => {}
            () = meter.until_ended() => {}
        }
        // As after a plain command, the next reader of a file goes on where the job stopped.
        if let (Some(position), Ok(unread)) = (input.position, rustix::io::ioctl_fionread(unread)) {
            let _ = rustix::fs::seek(&input.fd, SeekFrom::Start(position.saturating_sub(unread)));
        }
    };
    Ok((theirs, copier))
}

/// Types `input` into a terminal, and then its end-of-file character.
pub async fn into_terminal(input: OwnedFd, master: Fd, meter: Rc<Meter>) {
    let copy = async {
        Input::new(input).copy_to(&master).await?;
        let end = termios::tcgetattr(master.as_fd())?.special_codes[SpecialCodeIndex::VEOF];
        // The first only ends a line that has no newline.
        master.write_all(vec![end, end].into()).await
    };
    tokio::select! {
        _ = copy => {}
        () = meter.until_ended() => {}
    }
}
