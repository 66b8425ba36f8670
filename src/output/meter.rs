//! What the copiers of one container share: the count against its limit, and how things stand.

use std::{
    cell::{Cell, OnceCell},
    fmt::Display,
    io,
};

use rustix::event::{PollFd, PollFlags, Timespec};
use tokio::sync::{Mutex, Notify};

use super::{log::Log, times::Times};
use crate::{
    ring::Fd,
    spec::{Failure, Stage},
};

/// More than any pipe holds. What comes after the end beyond this is from a writer that got away.
const MAX_DRAIN_BYTES: u64 = 64 << 20;

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Report {
    /// Every byte that the container wrote reached its destination.
    pub complete: bool,
    /// It wrote more than its limit.
    pub exceeded: bool,
    pub error: Option<Failure>,
}

#[derive(Default)]
pub struct Meter {
    bytes: Cell<u64>,
    limit: Cell<Option<u64>>,
    exceeded: Cell<bool>,
    incomplete: Cell<bool>,
    error: OnceCell<Failure>,
    /// The count at the moment when the writers were declared dead.
    ended_at: Cell<Option<u64>>,
    changed: Notify,
    /// How often a log has grown.
    growths: Cell<u64>,
    grown: Notify,
    /// Held during a splice, so that two streams cannot both spend the last of the limit.
    pub turn: Mutex<()>,
    pub times: OnceCell<Box<Mutex<Times>>>,
}

impl Meter {
    /// `log` has just grown.
    pub async fn note(&self, log: &Log) {
        if let Some(times) = self.times.get() {
            times.lock().await.note(log).await;
        }
        self.growths.set(self.growths.get() + 1);
        self.grown.notify_waiters();
    }

    pub async fn until_grown(&self, seen: Option<u64>) -> u64 {
        while seen == Some(self.growths.get()) {
            self.grown.notified().await;
        }
        self.growths.get()
    }

    pub fn bytes(&self) -> u64 {
        self.bytes.get()
    }

    pub fn count(&self, bytes: u64) {
        self.bytes.set(self.bytes.get() + bytes);
    }

    /// How many more bytes the limit allows.
    pub fn room(&self) -> u64 {
        let limit = self.limit.get().unwrap_or(u64::MAX);
        limit.saturating_sub(self.bytes.get())
    }

    pub fn set_limit(&self, limit: Option<u64>) {
        self.limit.set(limit);
        if limit.is_some_and(|limit| self.bytes.get() > limit) {
            self.exceed();
        }
    }

    pub fn exceed(&self) {
        self.exceeded.set(true);
        self.lose();
        self.changed.notify_waiters();
    }

    /// Notes that bytes may be missing.
    pub fn lose(&self) {
        self.incomplete.set(true);
    }

    /// Notes that a FIFO has had no holder for a while, so whatever was in it is gone.
    pub fn lose_unwatched(&self) {
        let message = "its last output may be missing: it ended while no sortie process was alive";
        let _ = self.error.set(Failure::new(Stage::Output, message));
        self.lose();
    }

    /// Notes that bytes are missing, and why. The first cause is the one reported.
    pub fn fail(&self, what: impl Display, error: io::Error) {
        let full = matches!(error.raw_os_error(), Some(libc::ENOSPC | libc::EDQUOT));
        let failure = Failure::io(Stage::Output, what, error);
        let remedy = match full {
            true => "later output was discarded; free some space, or set limits.output",
            false => "later output was discarded",
        };
        let _ = self.error.set(failure.with_remedy(remedy));
        self.lose();
    }

    /// From now on the copiers take only what is already there.
    pub fn end(&self) {
        if self.ended_at.get().is_none() {
            self.ended_at.set(Some(self.bytes.get()));
            self.changed.notify_waiters();
        }
    }

    pub fn has_ended(&self) -> bool {
        self.ended_at.get().is_some()
    }

    pub fn report(&self) -> Report {
        Report {
            complete: !self.incomplete.get(),
            exceeded: self.exceeded.get(),
            error: self.error.get().cloned(),
        }
    }

    pub async fn until_exceeded(&self) {
        while !self.exceeded.get() {
            self.changed.notified().await;
        }
    }

    pub async fn until_ended(&self) {
        while self.ended_at.get().is_none() {
            self.changed.notified().await;
        }
    }

    /// Waits until `source` has bytes. False means that it never will.
    pub async fn await_bytes(&self, source: &Fd) -> bool {
        let ready = tokio::select! {
            biased;
            () = self.until_ended() => poll_now(source),
            ready = source.poll(PollFlags::IN) => ready,
        };
        let drained = self.ended_at.get().map_or(0, |end| self.bytes() - end);
        match ready {
            Ok(ready) if !ready.contains(PollFlags::IN) => return false,
            Ok(_) if drained <= MAX_DRAIN_BYTES => return true,
            Ok(_) => self.lose(),
            Err(error) => self.fail("cannot wait for output", error),
        }
        false
    }
}

/// Unlike `FIONREAD`, a poll takes no lock that a job can hold, and it flushes a terminal's queue.
fn poll_now(source: &Fd) -> io::Result<PollFlags> {
    let mut fds = [PollFd::new(source, PollFlags::IN)];
    rustix::io::retry_on_intr(|| rustix::event::poll(&mut fds, Some(&Timespec::default())))?;
    Ok(fds[0].revents())
}
