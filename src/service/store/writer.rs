//! The thread that writes the service's journal.

use std::{
    cell::Cell,
    fs::DirBuilder,
    io::{self, ErrorKind},
    os::unix::fs::DirBuilderExt,
    rc::Rc,
    sync::Arc,
    time::Duration,
};

use tokio::{
    sync::oneshot,
    task::spawn_local,
    time::{Instant, sleep, timeout_at},
};

use super::{Entry, Store, Stored, migration};
use crate::{
    journal::{Directory, Journal},
    lease::{Lease, Leases, SERVICE_FOLDER},
    ring,
    service::{ApiError, Code},
    spec::cause,
};

/// An entry is written and synced after at most this long.
const DELAY: Duration = Duration::from_millis(200);
const PAUSE_AFTER_FAILED_COMPACTION: Duration = Duration::from_secs(10);

struct Writer<'a> {
    store: &'a Store,
    directory: Directory,
    /// Missing while a full disk has no room for it.
    journal: Option<Rc<Journal>>,
    /// With the entries that are not written yet.
    stored: Stored,
    unwritten: Vec<Entry>,
    /// The file of release 0.2 is still there.
    is_migrating: bool,
    is_compacting: Rc<Cell<bool>>,
}

pub fn run(store: &Store, directory: Directory, opened: oneshot::Sender<io::Result<Stored>>) {
    let mut opened = Some(opened);
    let serve = async {
        let mut writer = Writer::open(store, directory).await?;
        if let Some(opened) = opened.take() {
            let _ = opened.send(Ok(writer.stored.clone()));
        }
        loop {
            store.has_entries.notified().await;
            writer.write_for_a_while().await;
        }
    };
    let failed: io::Result<()> = ring::block_on(serve).map_err(io::Error::other).flatten();
    if let (Some(opened), Err(error)) = (opened, failed) {
        let _ = opened.send(Err(error));
    }
}

fn is_full(error: &io::Error) -> bool {
    matches!(
        error.kind(),
        ErrorKind::StorageFull | ErrorKind::QuotaExceeded
    )
}

impl<'a> Writer<'a> {
    async fn open(store: &'a Store, directory: Directory) -> io::Result<Self> {
        let migrated = migration::read(&directory)?;
        let mut writer = Self {
            store,
            directory,
            journal: None,
            stored: Stored::default(),
            unwritten: Vec::new(),
            is_migrating: migrated.is_some(),
            is_compacting: Rc::default(),
        };
        let (entries, is_whole) = match writer.open_journal() {
            // A server starts on a full disk.
            Err(error) if is_full(&error) && !writer.folder().join("journal").exists() => {
                (Vec::new(), true)
            }
            opened => opened?,
        };
        let entries = migrated.into_iter().flatten().chain(entries);
        writer.stored = Stored::of(entries, &writer.directory);
        if writer.is_migrating {
            writer.unwritten = writer.stored.entries();
        }
        if let Some(leases) = store.leases.get() {
            let stored = &writer.stored;
            stored
                .entries()
                .iter()
                .try_for_each(|entry| follow(leases, entry))?;
            // These are of a creation that was cut short, unless their workload's line is damaged.
            for holder in leases.holders().iter().filter(|_| is_whole) {
                if !stored.workloads.contains_key(holder) {
                    leases.release_all(holder)?;
                }
            }
        }
        if writer.is_migrating && writer.write().is_ok() {
            writer.end_migration().await;
        }
        Ok(writer)
    }

    fn folder(&self) -> std::path::PathBuf {
        self.directory.path().join(SERVICE_FOLDER)
    }

    /// Gives its entries, and whether none was damaged.
    fn open_journal(&mut self) -> io::Result<(Vec<Entry>, bool)> {
        (DirBuilder::new().recursive(true).mode(0o700)).create(self.folder())?;
        let leases = Leases::open(&self.folder())?;
        leases.mark_complete()?;
        let (journal, replay) = Journal::open(&self.directory, self.folder())?;
        for damage in &replay.damage {
            tracing::warn!("{damage}");
        }
        self.journal = Some(journal.into());
        self.store.leases.get_or_init(|| Arc::new(leases));
        Ok((replay.entries, replay.damage.is_empty()))
    }

    /// Writes whenever somebody flushes, and syncs once at the end.
    async fn write_for_a_while(&mut self) {
        let end = Instant::now() + DELAY;
        while timeout_at(end, self.store.is_urgent.notified())
            .await
            .is_ok()
        {
            self.take_queue();
            if Instant::now() > end {
                break;
            }
        }
        if !self.take_queue() {
            return self.store.has_entries.notify_one();
        }
        self.end_migration().await;
        if let Some(journal) = self.journal.clone() {
            if journal.wants_compaction() && !self.is_compacting.get() && !self.is_migrating {
                self.compact(journal.clone());
            }
            spawn_local(async move {
                if let Err(error) = journal.sync(Duration::ZERO).await {
                    tracing::warn!("cannot sync the service's journal: {}", cause(&error));
                }
            });
        }
    }

    /// Writes what has been noted, and answers the flushes. False if that has failed.
    fn take_queue(&mut self) -> bool {
        let queue = std::mem::take(&mut *self.store.queue.lock());
        for entry in queue.entries {
            self.stored.apply(entry.clone());
            self.unwritten.push(entry);
        }
        let written = self.write().map_err(|error| self.refusal(&error));
        for flush in queue.flushes {
            let _ = flush.send(written.clone());
        }
        written.is_ok()
    }

    fn write(&mut self) -> io::Result<()> {
        if self.journal.is_none() {
            self.open_journal()?;
        }
        if let (Some(journal), Some(leases)) = (&self.journal, self.store.leases.get())
            && !self.unwritten.is_empty()
        {
            self.unwritten
                .iter()
                .try_for_each(|entry| follow(leases, entry))?;
            journal.append(&self.unwritten)?;
            self.unwritten.clear();
        }
        Ok(())
    }

    fn refusal(&self, error: &io::Error) -> ApiError {
        let code = if is_full(error) {
            Code::StorageFull
        } else {
            Code::Internal
        };
        code.because(format!(
            "cannot write to {:?}: {}",
            self.folder(),
            cause(error)
        ))
    }

    /// Every entry has been written.
    async fn end_migration(&mut self) {
        if let Some(journal) = self.journal.as_ref().filter(|_| self.is_migrating) {
            let synced = journal.sync(Duration::ZERO).await;
            self.is_migrating = synced
                .and_then(|()| migration::finish(&self.directory))
                .is_err();
        }
    }

    fn compact(&self, journal: Rc<Journal>) {
        let is_compacting = self.is_compacting.clone();
        is_compacting.set(true);
        let entries = self.stored.entries();
        let mut compacting = Box::pin(async move {
            if let Err(error) = journal.compact(entries).await {
                tracing::warn!("cannot compact the service's journal: {}", cause(&error));
                sleep(PAUSE_AFTER_FAILED_COMPACTION).await;
            }
            is_compacting.set(false);
        });
        // The first poll writes the entries, which must come before any later one.
        if futures_util::FutureExt::now_or_never(&mut compacting).is_none() {
            spawn_local(compacting);
        }
    }
}

/// Takes or gives up the leases that `entry` calls for.
fn follow(leases: &Leases, entry: &Entry) -> io::Result<()> {
    match entry {
        Entry::Defined(definition) => {
            let held = leases.held_by(&definition.id);
            for subject in definition
                .leased()
                .filter(|subject| !held.contains(subject))
            {
                let holder = definition.id.clone();
                leases.take(Lease { subject, holder })?;
            }
            Ok(())
        }
        Entry::Removed(id) => leases.release_all(id),
        _ => Ok(()),
    }
}
