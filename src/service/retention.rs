//! Removes finished containers: on request, and the oldest when there are too many.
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

use super::{
    ApiError, Code, Config, Phase, Service, Shared, events::Kind, index::Watch, view::View,
};
use crate::{
    engine::{self, Outline},
    journal::{Directory, Lookup},
    ring::shortage::is_shortage,
    rootfs,
    spec::{Failure, Id, Stage, State, Timestamp},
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

    pub fn add_all(&self, keys: impl IntoIterator<Item = Key>) {
        let results = &mut *self.results.lock();
        let was_empty = results.sizes.is_empty();
        for key in keys {
            if self.max_bytes.is_some() {
                results.unmeasured.push(key.clone());
            }
            results.sizes.entry(key).or_insert(0);
        }
        if was_empty || self.max_bytes.is_some() || results.sizes.len() > self.max_count {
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
        if service.on_disk(empty_trash).await {
            littered.await;
            pause = TRASH_PAUSES.0;
        }
        sleep(pause).await;
        pause = TRASH_PAUSES.1.min(2 * pause);
    }
}

/// Completes the removals that a shortage or a kill has broken off. False if some are left.
pub fn empty_trash(directory: &Directory) -> bool {
    let Ok(discarded) = directory.discarded() else {
        return false;
    };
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
    let (mut keys, mut holds) = (Vec::new(), Vec::new());
    for key in due {
        let mut index = service.index.lock();
        match index.hold(&key.id, None) {
            Some(hold) => {
                holds.push(hold);
                keys.push(key);
            }
            // A launch of the id is being repeated, unless the id is live again.
            None if !index.awaits(&key.id, None) => service.retention.add_all([key]),
            None => {}
        }
    }
    if keys.is_empty() {
        return false;
    }
    // Once a result is gone, the next front cannot make up for an end that the log lacks.
    service.events.flush().await;
    let shares = keys.chunks(BATCH / REMOVERS).map(<[Key]>::to_vec);
    let removed = join_all(shares.map(|keys| {
        service.on_disk(move |directory| {
            let remove = |key: Key| (forget(directory, &key.id, Some(&key)), key);
            keys.into_iter().map(remove).collect::<Vec<_>>()
        })
    }));
    for ((removed, key), hold) in removed.await.into_iter().flatten().zip(holds) {
        match service.conclude_removal(&key.id, &hold, removed) {
            Ok(()) => {}
            Err(failure) if is_shortage(failure.errno) => service.retention.add_all([key]),
            Err(failure) => tracing::warn!("{}: {}", key.id, failure.message),
        }
    }
    more
}

/// Removes a container if it is the one that `only` names, and returns its readable result.
fn forget(
    directory: &Directory,
    id: &Id,
    only: Option<&Key>,
) -> Result<Option<Arc<View>>, Failure> {
    let view = match directory.read(id)? {
        Lookup::Finished(record) => Some(View::new(*record)),
        Lookup::Absent => return Ok(None),
        Lookup::Live(Some(owner)) if only.is_none() && directory.engine(&owner).exists() => {
            let message = format!("{id} is live, in engine {owner}");
            return Err(Failure::new(Stage::Destroying, message));
        }
        Lookup::Live(_) | Lookup::Damaged(_) => None,
    };
    if only.is_some() && only != view.as_ref().and_then(|it| Key::of(it.outline())).as_ref() {
        return Ok(None);
    }
    engine::forget(directory, id).map(|()| view)
}

impl Service {
    /// Removes a finished container. `false` if the id is busy or live again.
    pub async fn remove(self: &Arc<Self>, id: &Id) -> Result<bool, ApiError> {
        // Otherwise its end might never reach the event log.
        self.reached(Phase::Reconciled).await;
        let Some(hold) = self.index.lock().hold(id, None) else {
            return Ok(false);
        };
        let (service, id) = (self.clone(), id.clone());
        // A task of its own, because the hold must end even if the client goes away.
        let removal = tokio::spawn(async move {
            let doomed = id.clone();
            service.events.flush().await;
            let removed = service.in_bulk(move |it| forget(it, &doomed, None)).await;
            let concluded = service.conclude_removal(&id, &hold, removed);
            service.events.flush().await;
            concluded.map_err(|failure| failure.message)
        });
        let removed = removal.await.unwrap_or_else(|error| Err(error.to_string()));
        removed
            .map(|()| true)
            .map_err(|it| Code::Internal.because(it))
    }

    fn conclude_removal(
        &self,
        id: &Id,
        hold: &Watch,
        removed: Result<Option<Arc<View>>, Failure>,
    ) -> Result<(), Failure> {
        self.index.lock().release(id, hold);
        if let Some(view) = removed.inspect_err(|_| self.retention.littered.notify_one())? {
            self.index.lock().touch(id);
            if let Some(key) = Key::of(view.outline()) {
                self.retention.results.lock().remove(&key);
            }
            self.events.append(Kind::Removed, &view);
        }
        Ok(())
    }
}
