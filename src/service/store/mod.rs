//! The service's journal, in `DIR/service`: workloads, and the execs that have started.
//!
//! One thread writes it, and keeps the leases of the workloads in step with it. An entry waits a
//! moment for others unless somebody flushes, and is synced a moment after it is written.

mod entries;
mod migration;
mod writer;

use std::{
    io,
    sync::{Arc, OnceLock},
};

use tokio::sync::{Notify, oneshot};

pub use self::entries::{Entry, Stored};
use super::{ApiError, Code, Shared};
use crate::{journal::Directory, lease::Leases};

#[derive(Default)]
pub struct Store {
    queue: Shared<Queue>,
    has_entries: Notify,
    is_urgent: Notify,
    /// Missing while a full disk has no room for the folder.
    leases: OnceLock<Arc<Leases>>,
}

#[derive(Default)]
struct Queue {
    entries: Vec<Entry>,
    flushes: Vec<oneshot::Sender<Result<(), ApiError>>>,
}

impl Store {
    /// Starts the writer, and gives what earlier fronts have left.
    pub async fn open(directory: &Directory) -> io::Result<(Arc<Self>, Stored)> {
        let store = Arc::<Self>::default();
        let (opened, stored) = oneshot::channel();
        let run = {
            let store = store.clone();
            let directory = directory.clone();
            move || writer::run(&store, directory, opened)
        };
        std::thread::Builder::new()
            .name("store".into())
            .spawn(run)?;
        Ok((store, stored.await.map_err(io::Error::other)??))
    }

    pub fn note(&self, entry: Entry) {
        self.queue.lock().entries.push(entry);
        self.has_entries.notify_one();
    }

    /// Returns when every entry so far survives the death of the front. Entries that cannot be
    /// written are tried again later.
    pub async fn flush(&self) -> Result<(), ApiError> {
        let (sender, flushed) = oneshot::channel();
        self.queue.lock().flushes.push(sender);
        self.is_urgent.notify_one();
        self.has_entries.notify_one();
        let ended = |_| Code::Internal.because("the writer of the service's journal has ended");
        flushed.await.map_err(ended)?
    }

    pub fn leases(&self) -> Result<Arc<Leases>, ApiError> {
        self.leases.get().cloned().ok_or_else(|| {
            self.has_entries.notify_one();
            Code::StorageFull.because("the disk has had no room for the service's journal")
        })
    }
}
