//! The event log: every change of a container, replayable from a cursor.
//!
//! It is a row of files of checksummed lines, each named by the moment at which it was begun, and
//! every front begins a new one. A cursor is a file and an offset. The log is written a little late
//! and never synced: a cursor past the end of a file goes on with the next, where the next front
//! has repeated whatever was lost (see `history`).

mod cursor;
mod log;
mod read;
#[cfg(test)]
mod tests;

use std::{path::Path, time::Duration};

use serde::Deserialize;
use tokio::{
    sync::{Notify, watch},
    time::sleep,
};

use self::log::Log;
pub use self::{
    cursor::Cursor,
    read::{Logged, Past},
};
use super::{Shared, view::View};
use crate::spec::State;

/// One write takes all the events of this long.
const FLUSH_DELAY: Duration = Duration::from_millis(100);
const RETRY_DELAY: Duration = Duration::from_secs(1);

#[derive(Clone, Copy, Debug, PartialEq, Eq, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Kind {
    Created,
    Started,
    Changed,
    Finished,
    Removed,
}

impl Kind {
    pub fn of(before: Option<State>, now: State) -> Self {
        match now {
            State::Finished => Self::Finished,
            State::Running if before < Some(State::Running) => Self::Started,
            _ if before.is_none() => Self::Created,
            _ => Self::Changed,
        }
    }

    fn name(self) -> &'static str {
        match self {
            Self::Created => "created",
            Self::Started => "started",
            Self::Changed => "changed",
            Self::Finished => "finished",
            Self::Removed => "removed",
        }
    }
}

/// As it is stored. The cursor is added when it is read.
#[derive(Deserialize)]
struct Event {
    #[serde(rename = "type")]
    kind: Kind,
    status: Box<serde_json::value::RawValue>,
}

pub struct Events {
    log: Shared<Log>,
    appended: watch::Sender<()>,
    dirty: Notify,
}

impl Events {
    /// Never fails: without a disk, the events are served from memory for a while.
    pub fn open(directory: &Path, max_bytes: u64) -> Self {
        let events = Self {
            log: Shared::new(Log::open(directory.join("events"), max_bytes)),
            appended: watch::Sender::new(()),
            dirty: Notify::new(),
        };
        events.flush();
        events
    }

    pub fn append(&self, kind: Kind, view: &View) {
        let kind = kind.name().as_bytes();
        let status = view.redacted_json();
        let event = [br#"{"type":""#, kind, br#"","status":"#, status, b"}"];
        self.log.lock().append(&event);
        self.appended.send_replace(());
        self.dirty.notify_one();
    }

    /// Before the oldest event that is kept.
    pub fn start(&self) -> Cursor {
        self.log.lock().start()
    }

    /// After the newest event.
    pub fn end(&self) -> Cursor {
        self.log.lock().end()
    }

    /// Changes with every event.
    pub fn subscribe(&self) -> watch::Receiver<()> {
        self.appended.subscribe()
    }

    /// Whether every event has reached its file.
    pub fn flush(&self) -> bool {
        self.log.lock().flush()
    }

    pub async fn keep_flushed(&self) {
        loop {
            self.dirty.notified().await;
            sleep(FLUSH_DELAY).await;
            while !self.flush() {
                sleep(RETRY_DELAY).await;
            }
        }
    }
}
