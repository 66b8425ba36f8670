//! Removes the oldest finished containers when there are too many.
//!
//! Retention covers what the server launched without `keep`. The results of `run` and `batch` are
//! their owners' to remove.

use std::{
    collections::BTreeMap,
    path::PathBuf,
    sync::Arc,
    time::{Duration, Instant},
};

use futures_util::future::join_all;
use tokio::{
    sync::Notify,
    time::{sleep, timeout},
};

use super::{Config, Phase, Service, Shared, logs::LogLease, removal::Removal, workload::Request};
use crate::{
    engine::Outline,
    journal::Directory,
    ring::shortage::is_shortage,
    rootfs,
    spec::{Id, State, Timestamp},
};

/// How many are measured or removed in one go.
const BATCH: usize = 64;
/// Threads for a batch. Where freeing a block waits for the disk, one falls behind the launches.
const REMOVERS: usize = 4;
/// Lets a batch gather, so that the task is not woken for every container.
const GATHER: Duration = Duration::from_millis(30);
/// Between batches, so that a backlog does not take a whole core.
const MAX_REST: Duration = Duration::from_millis(10);

/// Between two attempts to empty the trash, at first and at most.
const TRASH_PAUSES: (Duration, Duration) = (Duration::from_millis(200), Duration::from_secs(600));

/// Orders results by age, and tells two containers of one id apart.
#[derive(Clone, PartialEq, Eq, PartialOrd, Ord)]
pub struct Key {
    finished: Timestamp,
    pub id: Id,
}

impl Key {
    pub fn new(finished: Timestamp, id: Id) -> Self {
        Self { finished, id }
    }

    /// None if retention does not apply.
    pub fn of(outline: &Outline) -> Option<Self> {
        let finished = *outline.times.get(&State::Finished)?;
        let id = outline.id.clone();
        (!outline.is_kept).then_some(Self { finished, id })
    }
}

pub struct Retention {
    max_age: Duration,
    max_count: usize,
    max_bytes: Option<u64>,
    results: Shared<Results>,
    wake: Notify,
    /// A removal has failed, perhaps half way.
    littered: Notify,
}

#[derive(Default)]
struct Results {
    /// With the bytes that each takes, or zero until it is measured.
    sizes: BTreeMap<Key, u64>,
    bytes: u64,
    /// Only filled if there is a limit on bytes.
    unmeasured: Vec<Key>,
}

impl Results {
    fn remove(&mut self, key: &Key) {
        self.bytes -= self.sizes.remove(key).unwrap_or(0);
    }
}

impl Retention {
    pub fn new(config: &Config) -> Self {
        Self {
            max_age: config.retain_age(),
            max_count: config.retain_count(),
            max_bytes: config.retain_bytes.map(|size| size.0),
            results: Shared::default(),
            wake: Notify::new(),
            littered: Notify::new(),
        }
    }

    pub fn count(&self) -> usize {
        self.results.lock().sizes.len()
    }

    pub fn add(&self, outline: &Outline) {
        self.add_all(Key::of(outline));
    }

    pub fn forget(&self, key: Option<Key>) {
        if let Some(key) = key {
            self.results.lock().remove(&key);
        }
    }

    /// A removal has failed, and may have left something in the trash.
    pub fn note_litter(&self) {
        self.littered.notify_one();
    }

    pub fn add_all(&self, keys: impl IntoIterator<Item = Key>) {
        let results = &mut *self.results.lock();
        let was_empty = results.sizes.is_empty();
        for key in keys {
            if self.max_bytes.is_some() {
                results.unmeasured.push(key.clone());
            }
            results.sizes.entry(key).or_insert(0);
        }
        let has_first = was_empty && !results.sizes.is_empty();
        if has_first || !results.unmeasured.is_empty() || results.sizes.len() > self.max_count {
            self.wake.notify_one();
        }
    }

    /// Takes the oldest result if it is past a bound. Its size alone never removes the newest.
    fn take_due(&self) -> Option<Key> {
        let mut results = self.results.lock();
        let count = results.sizes.len();
        let oldest = results.sizes.keys().next()?.clone();
        let due = count > self.max_count
            || Timestamp::now().since(oldest.finished) >= self.max_age
            || (count > 1 && self.max_bytes.is_some_and(|most| results.bytes > most));
        due.then(|| results.remove(&oldest)).map(|()| oldest)
    }

    fn until_next_expiry(&self) -> Duration {
        let results = self.results.lock();
        let age = |key: &Key| Timestamp::now().since(key.finished);
        let oldest = results.sizes.keys().next();
        oldest.map_or(Duration::MAX, |key| self.max_age.saturating_sub(age(key)))
    }
}

pub async fn run(service: Arc<Service>) {
    let retention = &service.retention;
    service.reached(Phase::Reconciled).await;
    tokio::task::spawn_local(keep_trash_empty(service.clone()));
    loop {
        let began = Instant::now();
        if measure_some(&service).await | remove_some(&service).await {
            sleep(began.elapsed().min(MAX_REST)).await;
        } else {
            let _ = timeout(retention.until_next_expiry(), retention.wake.notified()).await;
            sleep(GATHER).await;
        }
    }
}

async fn keep_trash_empty(service: Arc<Service>) {
    let mut pause = TRASH_PAUSES.0;
    loop {
        let littered = service.retention.littered.notified();
        let discarded = service.on_disk(Directory::discarded).await;
        // Asked afterwards, since a lease is doomed before its folder moves.
        let leased = service.logs.leases.doomed();
        let emptying =
            service.on_disk(move |_| discarded.is_ok_and(|all| remove_all(all, &leased)));
        if emptying.await {
            littered.await;
            pause = TRASH_PAUSES.0;
        }
        sleep(pause).await;
        pause = TRASH_PAUSES.1.min(2 * pause);
    }
}

/// For a front that is about to end, with all its readers.
pub fn empty_trash(directory: &Directory) {
    remove_all(directory.discarded().unwrap_or_default(), &[]);
}

/// Completes the removals that a shortage or a kill has broken off. False if some are left.
fn remove_all(mut discarded: Vec<PathBuf>, leased: &[LogLease]) -> bool {
    discarded.retain(|path| !leased.iter().any(|lease| lease.is_at(path)));
    let stays = |path: &PathBuf| match rootfs::remove_tree(path) {
        Err(error) if path.try_exists().unwrap_or(true) => {
            if !is_shortage(error.raw_os_error()) {
                tracing::warn!("cannot remove {path:?}: {error}");
            }
            true
        }
        _ => false,
    };
    discarded.into_iter().filter(stays).count() == 0
}

/// Whether more may be left.
async fn measure_some(service: &Service) -> bool {
    let keys = {
        let unmeasured = &mut service.retention.results.lock().unmeasured;
        unmeasured.split_off(unmeasured.len().saturating_sub(BATCH))
    };
    if keys.is_empty() {
        return false;
    }
    let measured = service.on_disk(move |directory| {
        let measure = |key: Key| (rootfs::tree_usage(&directory.container(&key.id)), key);
        keys.into_iter().map(measure).collect::<Vec<_>>()
    });
    let measured = measured.await;
    let results = &mut *service.retention.results.lock();
    for (bytes, key) in measured {
        if let Some(size) = results.sizes.get_mut(&key) {
            results.bytes = results.bytes - std::mem::replace(size, bytes) + bytes;
        }
    }
    !results.unmeasured.is_empty()
}

/// Whether more may be left.
async fn remove_some(service: &Service) -> bool {
    let due = std::iter::from_fn(|| service.retention.take_due());
    let due: Vec<_> = due.take(BATCH).collect();
    let more = due.len() == BATCH;
    let mut shares: [Vec<_>; REMOVERS] = Default::default();
    for (index, key) in due.into_iter().enumerate() {
        if let Some(workload) = service.workloads.owner_of(&key.id) {
            if workload.is_retained_as(&key) {
                drop(workload.request(Request::Remove {
                    force: false,
                    with_volumes: false,
                }));
            }
            continue;
        }
        match service.begin_removal(&key.id, Some(key.clone())) {
            Some(removal) => shares[index % REMOVERS].push((removal, key)),
            // A launch of the id is being repeated, unless the id is live again.
            None if !service.index.lock().awaits(&key.id, None) => service.retention.add_all([key]),
            None => {}
        }
    }
    if shares.iter().all(Vec::is_empty) {
        return false;
    }
    // Once a result is gone, the next front cannot make up for an end that the log lacks.
    service.events.flush().await;
    let shares = shares.into_iter().filter(|share| !share.is_empty());
    let removed = join_all(shares.map(|share| {
        service.on_disk(move |directory| {
            let remove =
                |(mut removal, key): (Removal, Key)| (removal.carry_out(directory), removal, key);
            share.into_iter().map(remove).collect::<Vec<_>>()
        })
    }));
    for (removed, removal, key) in removed.await.into_iter().flatten() {
        match service.conclude_removal(&removal, removed) {
            Ok(()) => {}
            Err(failure) if is_shortage(failure.errno) => service.retention.add_all([key]),
            Err(failure) => tracing::warn!("{}: {}", key.id, failure.message),
        }
    }
    more
}
