//! What an engine writes into its journal, and what a later one reads from it.

use std::{
    cell::{Cell, RefCell},
    collections::{HashMap, HashSet},
    hash::{BuildHasher, BuildHasherDefault, DefaultHasher},
    io,
    rc::Rc,
    sync::Arc,
    time::Duration,
};

use super::format::{Entry, State};
use crate::{
    cgroup::Parent,
    journal::{self, EngineDirectory, Record, Replay},
    ring::shortage,
    spawn,
    spec::{
        Failure, Id, Spec, Stage,
        blueprint::{Filter, Process},
    },
};

/// A launch whose sync fails is ended, which a passing shortage is not worth.
const SYNC_TIMEOUT: Duration = Duration::from_secs(60);
/// A sync costs a tenth of a launch's processor time. While other containers keep the processors
/// busy, syncs are spaced by this much for each of them, so that more share one.
const SYNC_INTERVAL_EACH: Duration = Duration::from_micros(1500);
const LONGEST_SYNC_INTERVAL: Duration = Duration::from_millis(10);
const RESERVE_BYTES: u64 = 128 << 10;
/// A stop, an outcome and a result take about six entries of a kibibyte.
const RESERVE_BYTES_EACH: u64 = 6 << 10;

/// A live container, as far as the journal has it.
#[derive(Default)]
pub struct Saved {
    pub specs: Option<(Arc<Spec>, Option<Arc<Spec>>)>,
    pub state: Option<Box<State>>,
    pub process: Option<Process>,
}

#[derive(Default)]
pub struct Recovered {
    /// Unless the host has restarted since.
    pub cgroups: Option<Parent>,
    pub rebooted: bool,
    pub live: HashMap<Id, Saved>,
    pub finished: HashMap<Id, Box<Record>>,
    pub damage: Vec<String>,
}

impl Recovered {
    /// Without `this_boot`, none is taken for a restart.
    pub fn from_replay(replay: Replay<Entry>, this_boot: Option<&str>) -> Self {
        let mut all = Self {
            damage: replay.damage,
            ..Self::default()
        };
        let mut filters = HashMap::new();
        for entry in replay.entries {
            match entry {
                Entry::Engine { boot, cgroups } => {
                    all.rebooted = this_boot.is_some_and(|this| this != boot);
                    all.cgroups = (!all.rebooted).then_some(cgroups);
                }
                Entry::Spec {
                    id,
                    spec,
                    submitted,
                } => all.of(id).specs = Some((spec, submitted)),
                Entry::State(state) => {
                    let saved = all.of(state.status.id.clone());
                    saved.state = Some(state);
                }
                Entry::Process {
                    id,
                    process,
                    filter,
                } => {
                    let mut process = Process::from(*process);
                    process.seccomp = filter.and_then(|key| filters.get(&key).cloned());
                    // One whose filter is lost must not be repeated without it.
                    let whole = process.seccomp.is_some() == filter.is_some();
                    all.of(id).process = whole.then_some(process);
                }
                Entry::Filter { key, filter } => {
                    drop(filters.insert(key, Arc::new(Filter::from(filter))))
                }
                Entry::Finished(record) => {
                    all.live.remove(&record.status.id);
                    all.finished.insert(record.status.id.clone(), record);
                }
                Entry::Dropped { id } => drop(all.live.remove(&id)),
            }
        }
        all
    }

    fn of(&mut self, id: Id) -> &mut Saved {
        self.live.entry(id).or_default()
    }
}

pub struct Journal {
    file: journal::Journal,
    boot: String,
    /// The keys of those in the journal.
    filters: RefCell<HashSet<u64>>,
    compacting: Cell<bool>,
    writers: Rc<()>,
}

/// Held for a container that is starting or ending, and so will soon want a sync.
pub struct Writer(#[expect(dead_code, reason = "only counted")] Rc<()>);

impl Journal {
    pub async fn open(home: &EngineDirectory) -> Result<(Self, Recovered), Failure> {
        let what = format!("cannot open the journal in {:?}", home.path());
        let failure = |error| Failure::io(Stage::Recovering, &what, error);
        let boot = spawn::boot_id().await.map_err(failure)?;
        let (journal, replay) =
            journal::Journal::open(home.directory(), home.path()).map_err(failure)?;
        let recovered = Recovered::from_replay(replay, Some(&boot));
        Ok((
            Self {
                file: journal,
                boot,
                filters: RefCell::default(),
                compacting: Cell::new(false),
                writers: Rc::default(),
            },
            recovered,
        ))
    }

    pub fn header(&self, cgroups: &Parent) -> Entry {
        let (boot, cgroups) = (self.boot.clone(), cgroups.clone());
        Entry::Engine { boot, cgroups }
    }

    /// The entries for a process, with its filter unless the journal has that.
    pub fn process(&self, id: &Id, process: &Process) -> impl Iterator<Item = Entry> + use<> {
        let hasher = BuildHasherDefault::<DefaultHasher>::new();
        let keyed = (process.seccomp.as_deref())
            .map(|it| (hasher.hash_one((&it.instructions, it.flags)), it));
        let (id, filter) = (id.clone(), keyed.map(|(key, _)| key));
        let new = keyed.filter(|(key, _)| self.filters.borrow_mut().insert(*key));
        let new = new.map(|(key, filter)| Entry::Filter {
            key,
            filter: filter.clone().into(),
        });
        let process = Box::new(process.clone().into());
        new.into_iter().chain([Entry::Process {
            id,
            process,
            filter,
        }])
    }

    pub fn append(&self, entries: impl IntoIterator<Item = Entry>) -> io::Result<()> {
        let appended = self.file.append(entries);
        appended.inspect_err(|_| self.filters.borrow_mut().clear())
    }

    /// For what happens whether or not the disk has room for its entry.
    pub fn append_from_reserve(&self, entry: Entry) -> io::Result<()> {
        self.file.append_from_reserve(entry)
    }

    /// Keeps room for the ends of so many containers.
    pub fn reserve_for(&self, containers: usize) {
        (self.file).set_reserve(RESERVE_BYTES + containers as u64 * RESERVE_BYTES_EACH);
    }

    /// A recovery can do without this entry, since it finds the id unclaimed.
    pub fn drop_id(&self, id: Id) {
        let _ = self.append_from_reserve(Entry::Dropped { id });
    }

    pub fn writer(&self) -> Writer {
        Writer(self.writers.clone())
    }

    /// The time between two syncs.
    pub fn pace(&self) -> Duration {
        // Not counted are this share, the caller's, and one container that only overlaps with it.
        let others = Rc::strong_count(&self.writers).saturating_sub(3) as u32;
        LONGEST_SYNC_INTERVAL.min(SYNC_INTERVAL_EACH * others)
    }

    pub async fn sync(&self) -> io::Result<()> {
        let interval = self.pace();
        shortage::retry(SYNC_TIMEOUT, || self.file.sync(interval)).await
    }

    pub async fn make_results_durable(&self) -> io::Result<()> {
        self.file.sync_file_system().await
    }

    /// Whether the caller is now to [`compact`](Self::compact).
    pub fn take_compaction(&self) -> bool {
        self.file.wants_compaction() && !self.compacting.replace(true)
    }

    pub async fn compact(&self, live: impl FnOnce() -> Vec<Entry>) {
        self.filters.borrow_mut().clear();
        if let Err(error) = self.file.compact(live()).await {
            tracing::warn!("cannot compact the journal: {error}");
            self.filters.borrow_mut().clear();
            tokio::time::sleep(Duration::from_secs(10)).await;
        }
        self.compacting.set(false);
    }
}
