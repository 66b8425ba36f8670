//! The event log: every change of a container, replayable from a cursor.
//!
//! It is a row of files of checksummed lines, each named by the moment at which it was begun, and
//! every front begins a new one. A cursor is a file and an offset. The log is written a little late
//! and never synced: a cursor past the end of a file goes on with the next, where the next front
//! has repeated whatever was lost (see `history`).

mod cursor;
mod files;
mod log;
mod read;
#[cfg(test)]
mod tests;

use std::{path::Path, sync::Arc, time::Duration};

use serde::Deserialize;
use tokio::{
    sync::{Mutex, Notify, watch},
    time::sleep,
};

use self::log::Log;
pub use self::{
    cursor::Cursor,
    read::{Logged, Past},
};
use super::{
    Shared,
    view::{View, to_json},
};
use crate::{
    spawn::off_thread,
    spec::{State, Status, cause},
};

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
    /// Locked while a worker changes the files. It says whether the last change failed.
    is_failing: Arc<Mutex<bool>>,
}

impl Events {
    /// Never fails: without a disk, the events are served from memory for a while. Blocks.
    pub fn open(directory: &Path, max_bytes: u64) -> Self {
        let folder = directory.join("events");
        let log = Log::new(folder.clone(), max_bytes, files::list(&folder));
        // Even an empty file keeps the cursors of this front valid for the next.
        let _ = files::open(&folder, log.end().segment);
        Self {
            log: Shared::new(log),
            appended: watch::Sender::new(()),
            dirty: Notify::new(),
            is_failing: Arc::default(),
        }
    }

    pub fn append(&self, kind: Kind, view: &View) {
        self.append_json(kind, view.redacted_json());
    }

    /// For a status that nobody else needs as JSON.
    pub fn append_status(&self, kind: Kind, status: &Status) {
        self.append_json(kind, &to_json(&status.redacted()));
    }

    fn append_json(&self, kind: Kind, status: &[u8]) {
        let kind = kind.name().as_bytes();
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

    /// Writes the events so far to their files, and says whether that has worked.
    pub async fn flush(&self) -> bool {
        let mut is_failing = self.is_failing.clone().lock_owned().await;
        let Some(changes) = self.log.lock().take_changes() else {
            return true;
        };
        let end = self.end();
        // The worker has the lock, since it goes on if this future is dropped.
        let apply = move || {
            let applied = changes.apply();
            if let (Err(error), false) = (&applied, *is_failing) {
                tracing::warn!(
                    "cannot write events to {:?}: {}",
                    changes.folder,
                    cause(error)
                );
            }
            *is_failing = applied.is_err();
            is_failing
        };
        let applied = off_thread(apply).await;
        applied.is_ok_and(|is_failing| {
            if !*is_failing {
                self.log.lock().mark_written(end);
            }
            !*is_failing
        })
    }

    pub async fn keep_flushed(&self) {
        loop {
            self.dirty.notified().await;
            sleep(FLUSH_DELAY).await;
            while !self.flush().await {
                sleep(RETRY_DELAY).await;
            }
        }
    }
}
