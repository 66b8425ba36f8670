//! A process, held by its pidfd: a child of this one, or one that was adopted from a record.

use std::{
    cell::Cell,
    io,
    os::fd::{AsFd, AsRawFd, BorrowedFd, OwnedFd},
    time::Duration,
};

use rustix::{
    event::PollFlags,
    io::Errno,
    process::{Pid, PidfdFlags, WaitId, WaitIdOptions, pidfd_open, waitid},
};

use super::{Identity, Reach, raw};
use crate::{
    ring::Fd,
    spec::{Exit, Signal},
};

/// Dropping it neither kills nor reaps the process.
#[derive(Debug)]
pub struct Child {
    pidfd: Fd,
    identity: Identity,
    exit: Cell<Option<Exit>>,
}

/// A stream that a process writes to, up to its end. A child that it leaves behind may hold the
/// stream open, so the end of the process ends it too, once it is empty.
pub struct Output<'a> {
    child: &'a Child,
    stream: &'a Fd,
    /// How much more is taken after the end of the process.
    leftover: usize,
}

impl Output<'_> {
    const CHUNK_BYTES: usize = 64 << 10;
    /// The most that a pipe holds.
    const LEFTOVER_BYTES: usize = 1 << 20;

    pub async fn next(&mut self) -> io::Result<Option<bytes::Bytes>> {
        let ended = tokio::select! {
            biased;
            _ = self.child.wait() => true,
            ready = self.stream.poll(PollFlags::IN) => ready.map(|_| false)?,
        };
        if ended && (self.leftover == 0 || !is_readable(self.stream)) {
            return Ok(None);
        }
        // A terminal reports its end as an error.
        let bytes = self
            .stream
            .read(Self::CHUNK_BYTES)
            .await
            .unwrap_or_default();
        if ended {
            self.leftover = self.leftover.saturating_sub(bytes.len());
        }
        Ok(Some(bytes).filter(|bytes| !bytes.is_empty()))
    }
}

fn is_readable(fd: &impl AsFd) -> bool {
    let mut entry = [rustix::event::PollFd::new(fd, PollFlags::IN)];
    rustix::event::poll(&mut entry, Some(&Default::default())) == Ok(1)
}

impl AsFd for Child {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.pidfd.as_fd()
    }
}

pub(super) fn open_pidfd(pid: i32) -> rustix::io::Result<OwnedFd> {
    pidfd_open(
        Pid::from_raw(pid.max(0)).ok_or(Errno::SRCH)?,
        PidfdFlags::empty(),
    )
}

/// For an unreaped child, whose number cannot be another's, when there is no descriptor to spare.
/// As a zombie it would keep its PID namespace from ending.
pub(super) fn kill_and_reap(pid: i32) {
    if let Some(pid) = Pid::from_raw(pid.max(0)) {
        let _ = rustix::process::kill_process(pid, rustix::process::Signal::KILL);
        let reap = move || waitid(WaitId::Pid(pid), WaitIdOptions::EXITED).map(drop);
        let _ = std::thread::Builder::new().spawn(reap);
    }
}

impl Child {
    pub(super) fn new(pidfd: OwnedFd, identity: Identity) -> Self {
        Self {
            pidfd: pidfd.into(),
            identity,
            exit: Cell::new(None),
        }
    }

    /// `None` if the process is gone, whoever has its pid now. A zombie is not yet gone.
    pub async fn adopt(identity: Identity) -> io::Result<Option<Self>> {
        let pidfd = match open_pidfd(identity.pid) {
            // The last two mean that the number now names a thread.
            Err(Errno::SRCH | Errno::INVAL | Errno::NOENT) => return Ok(None),
            pidfd => pidfd?,
        };
        // If it still has the pid, it also had it when the pidfd was opened.
        Ok(identity.stat().await?.map(|stat| {
            let child = Self::new(pidfd, identity);
            child.exit.set(stat.exit.filter(|_| child.has_ended()));
            child
        }))
    }

    pub fn pid(&self) -> i32 {
        self.identity.pid
    }

    pub fn identity(&self) -> Identity {
        self.identity
    }

    pub fn has_ended(&self) -> bool {
        is_readable(self)
    }

    /// Whether it has got as far as its exec. A zombie still tells, and `None` means that it is gone.
    pub async fn has_executed(&self) -> io::Result<Option<bool>> {
        Ok(self.identity.stat().await?.map(|stat| stat.has_executed))
    }

    pub fn output<'a>(&'a self, stream: &'a Fd) -> Output<'a> {
        Output {
            child: self,
            stream,
            leftover: Output::LEFTOVER_BYTES,
        }
    }

    /// A process that has ended takes any signal.
    pub fn signal(&self, signal: Signal) -> io::Result<()> {
        let arguments = [self.as_fd().as_raw_fd() as usize, signal.number() as usize];
        // SAFETY: takes numbers.
        let sent = unsafe { raw::call(libc::SYS_pidfd_send_signal, arguments) };
        Ok(raw::allowing(Errno::SRCH, sent)?)
    }

    /// For an init. One of an earlier release passes the signal on to the command alone.
    pub fn signal_through(&self, signal: Signal, reach: Reach) -> io::Result<()> {
        if reach == Reach::Command || (signal == Signal::KILL && reach != Reach::All) {
            return self.signal(signal);
        }
        let carrier = if matches!(signal.number(), libc::SIGSTOP | libc::SIGKILL) {
            libc::SIGTSTP
        } else {
            signal.number()
        };
        // A `siginfo_t`, with its number, its code and its value.
        let mut info = [0; 32];
        (info[0], info[2], info[6]) =
            (carrier, libc::SI_QUEUE, signal.number() << 8 | reach as i32);
        let arguments = [
            self.as_fd().as_raw_fd() as usize,
            carrier as usize,
            raw::address(&info),
        ];
        // SAFETY: reads `info`.
        match unsafe { raw::call(libc::SYS_pidfd_send_signal, arguments) } {
            // The job has used up its user's queue of signals.
            Err(Errno::AGAIN) => self.signal(signal),
            sent => Ok(raw::allowing(Errno::SRCH, sent)?),
        }
    }

    /// Waits for the end, and reaps a child. It can be cancelled and repeated. The error is
    /// `NotFound` for an adopted process that ended and whose status nothing can tell.
    pub async fn wait(&self) -> io::Result<Exit> {
        self.peek().await.inspect(|_| self.reap())
    }

    /// Does nothing unless it is a child that has ended.
    pub fn reap(&self) {
        let options = WaitIdOptions::EXITED | WaitIdOptions::NOHANG;
        let _ = waitid(WaitId::PidFd(self.as_fd()), options);
    }

    /// As [`wait`](Self::wait), but leaves the zombie.
    pub async fn peek(&self) -> io::Result<Exit> {
        loop {
            if let Some(exit) = self.exit.get() {
                return Ok(exit);
            }
            self.pidfd.poll(PollFlags::IN).await?;
            let options = WaitIdOptions::EXITED | WaitIdOptions::NOHANG | WaitIdOptions::NOWAIT;
            let exit = match waitid(WaitId::PidFd(self.as_fd()), options) {
                Ok(Some(status)) => (status.exit_status().map(Exit::Code))
                    .or(status.terminating_signal().map(Exit::Signal)),
                Ok(None) => None,
                Err(Errno::CHILD) if self.exit.get().is_some() => continue,
                Err(Errno::CHILD) => Some(self.exit_of_stranger().await?),
                Err(error) => return Err(error.into()),
            };
            match exit {
                Some(_) => self.exit.set(exit),
                // A tracer sees the end first, and nothing says when it lets go.
                None => tokio::time::sleep(Duration::from_millis(20)).await,
            }
        }
    }

    async fn exit_of_stranger(&self) -> io::Result<Exit> {
        let zombie = self.identity.stat().await?.and_then(|stat| stat.exit);
        (zombie.or_else(|| self.exit_after_reaping())).ok_or(io::ErrorKind::NotFound.into())
    }

    /// From Linux 6.15 the kernel keeps the status for a pidfd that was opened in time.
    fn exit_after_reaping(&self) -> Option<Exit> {
        const PIDFD_GET_INFO: usize = 0xC040_FF0B;
        const PIDFD_INFO_EXIT: u32 = 1 << 3;
        // The first 64 bytes of `struct pidfd_info`: the mask comes first, and the status last.
        let mut info = [0u32; 16];
        info[0] = PIDFD_INFO_EXIT;
        let fd = self.as_fd().as_raw_fd() as usize;
        // SAFETY: the request's size is that of `info`.
        unsafe {
            raw::call(
                libc::SYS_ioctl,
                [fd, PIDFD_GET_INFO, &raw mut info as usize],
            )
        }
        .ok()?;
        (info[0] & PIDFD_INFO_EXIT != 0).then(|| Exit::from_wait_status(info[15] as i32))
    }
}
