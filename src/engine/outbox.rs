//! What an engine has yet to send on its control connection.
//!
//! Each write wakes the front, which costs it more than the messages do. So a message that nobody
//! waits for stays here for a moment, and usually leaves with a later one. The order never changes.

use std::{
    cell::{Cell, RefCell},
    collections::HashMap,
    io,
    time::Duration,
};

use tokio::{
    io::{AsyncWrite, AsyncWriteExt},
    sync::Notify,
    time::timeout,
};

use super::{
    Report,
    protocol::{Message, Reply},
    wire,
};
use crate::{
    journal::Record,
    spec::{Id, State},
};

/// The longest that a message waits for another.
const LINGER: Duration = Duration::from_millis(10);

#[derive(Default)]
pub struct Outbox {
    lines: RefCell<Vec<u8>>,
    /// Somebody waits for one of the lines.
    is_urgent: Cell<bool>,
    is_closed: Cell<bool>,
    /// The containers that have not yet reached the state that their launch awaits.
    awaited: RefCell<HashMap<Id, State>>,
    wake: Notify,
}

impl Outbox {
    /// See [`Request::awaits`](super::protocol::Request::awaits).
    pub fn hold_back_until(&self, id: Id, state: State) {
        self.awaited.borrow_mut().insert(id, state);
    }

    pub fn report(&self, record: &Record) {
        let status = &record.status;
        let mut awaited = self.awaited.borrow_mut();
        let is_early = |state: &State| status.state < *state && status.blocked_on.is_none();
        let can_wait = awaited.get(&status.id).is_some_and(is_early);
        if !can_wait {
            awaited.remove(&status.id);
        }
        self.push(can_wait, |lines| Report::push_line(lines, record));
    }

    /// `launched` is the container that the request has asked for, if it was a launch.
    pub fn reply(&self, number: u64, reply: Reply, launched: Option<&Id>) {
        let mut awaited = self.awaited.borrow_mut();
        if let (Err(_), Some(id)) = (&reply, launched) {
            awaited.remove(id);
        }
        let can_wait = launched.is_some_and(|id| awaited.contains_key(id));
        self.push_message(can_wait, &Message::Reply { number, reply });
    }

    pub fn send(&self, message: &Message) {
        self.push_message(false, message);
    }

    fn push_message(&self, can_wait: bool, message: &Message) {
        self.push(can_wait, |lines| {
            if let Err(error) = wire::push_line(lines, message) {
                tracing::error!("cannot write a message: {error}");
                self.close();
            }
        });
    }

    fn push(&self, can_wait: bool, write: impl FnOnce(&mut Vec<u8>)) {
        if self.is_closed.get() {
            return;
        }
        let mut lines = self.lines.borrow_mut();
        if lines.is_empty() || !can_wait {
            self.wake.notify_one();
        }
        if !can_wait {
            self.is_urgent.set(true);
        }
        write(&mut lines);
    }

    /// Takes no more messages. Those that it has are still written.
    pub fn close(&self) {
        self.is_closed.set(true);
        self.is_urgent.set(true);
        self.wake.notify_one();
    }

    async fn until(&self, holds: impl Fn() -> bool) {
        while !holds() {
            self.wake.notified().await;
        }
    }

    /// Returns when it is closed and empty, or the peer has gone.
    pub async fn write_to(&self, mut socket: impl AsyncWrite + Unpin) -> io::Result<()> {
        let mut batch = Vec::new();
        loop {
            let has_lines = || !self.lines.borrow().is_empty();
            self.until(|| has_lines() || self.is_closed.get()).await;
            if !has_lines() {
                return Ok(());
            }
            let _ = timeout(LINGER, self.until(|| self.is_urgent.get())).await;
            self.is_urgent.set(self.is_closed.get());
            std::mem::swap(&mut batch, &mut *self.lines.borrow_mut());
            socket
                .write_all(&batch)
                .await
                .inspect_err(|_| self.close())?;
            batch.clear();
            batch.shrink_to(wire::BATCH_BYTES);
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::{
        engine::protocol::{Answer, Reason},
        spec::{Status, Timestamp},
    };

    fn record(id: &Id, state: State) -> Record {
        let queued = Status::queued(id.clone(), Default::default(), Timestamp::now());
        Record {
            status: Status { state, ..queued },
            submitted: None,
            served: true,
        }
    }

    #[test]
    fn only_what_comes_before_the_awaited_state_is_held_back() {
        let outbox = Outbox::default();
        let id = Id::generate();
        outbox.hold_back_until(id.clone(), State::Running);
        outbox.report(&record(&id, State::Queued));
        outbox.reply(0, Ok(Answer::Done), Some(&id));
        assert!(!outbox.is_urgent.get());
        outbox.report(&record(&id, State::Running));
        assert!(outbox.is_urgent.take());
        outbox.reply(0, Ok(Answer::Done), Some(&id));
        assert!(outbox.is_urgent.take());

        outbox.hold_back_until(id.clone(), State::Finished);
        outbox.reply(1, Err(Reason::IdTaken.because("")), Some(&id));
        assert!(outbox.is_urgent.get() && outbox.awaited.borrow().is_empty());
    }
}
