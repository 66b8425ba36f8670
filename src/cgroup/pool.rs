//! Emptied cgroups, kept for the next container that asks for the same kinds of limit. That launch
//! makes no directory and writes only the limits that differ, and the last one removed none.
//!
//! A cgroup is kept only if nothing happened to it that the next container could notice, and is
//! handed out only if next to nothing is still charged to it.

use std::{
    cell::{Cell, RefCell},
    collections::VecDeque,
    io,
    os::unix::fs::MetadataExt,
    rc::{Rc, Weak},
    time::Duration,
};

use futures_util::future::{join, join_all, join3, join4};
use rustix::fs::OFlags;
use tokio::{
    sync::Notify,
    task::JoinHandle,
    time::{Instant, sleep_until},
};

use super::{
    Cgroup,
    Controller::{Cpuacct, Memory, Pids},
    alarm::Alarm,
    file,
    group::{Joined, Purpose},
    held::{Held, HolderLimit},
    settings,
    tree::Shared,
    update::Age,
};
use crate::{
    ring::Fd,
    spec::{
        Failure, Stage,
        resources::{Bound, Resources},
    },
};

const CAPACITY: usize = 10_000;
/// More spares than this mean that many containers are ending. Removing a memory cgroup visits every
/// mounted file system on the host, so it is far cheaper once they are all gone.
const DEFER_ABOVE: usize = 256;
const LONGEST_DEFERRAL: Duration = Duration::from_secs(120);
/// The kernel frees a container's namespaces and tasks a few RCU periods after its end.
pub(super) const REST: Duration = Duration::from_millis(50);
/// A spare that nobody took for this long is removed.
const LIFETIME: Duration = Duration::from_secs(2);
/// What may still be charged: page cache, directory entries, and the 256 KiB that each CPU
/// charges ahead.
const MAX_LEFTOVER_BYTES: u64 = 1 << 20;
/// And no more than this part of the memory limit.
const LEFTOVER_PARTS: u64 = 16;
/// So many spares are searched for the very same limits, before one with others will do.
const SEARCHED_FOR_EQUAL: usize = 32;

#[derive(Clone, Copy, Debug, Default, PartialEq)]
enum Fate {
    #[default]
    Remove,
    /// May be kept, if its container leaves it clean.
    Eligible,
    /// Released, and a spare once it is dropped.
    Retired,
}

/// A cgroup's part in recycling.
#[derive(Debug, Default)]
pub(super) struct Reuse {
    fate: Cell<Fate>,
    is_recycled: Cell<bool>,
    /// The limits of its last container, until its own are written.
    earlier: RefCell<Option<Rc<Resources>>>,
    /// All its limits are written.
    pub is_complete: Cell<bool>,
    pub cpu_before_us: Cell<Option<u64>>,
    /// On v2, the `memory.peak` that was reset.
    pub peak: RefCell<Option<Rc<Fd>>>,
    pub held: RefCell<Option<Box<Held>>>,
}

impl Reuse {
    pub fn allow(&self) {
        self.fate.set(Fate::Eligible);
    }

    pub fn spoil(&self) {
        self.fate.set(Fate::Remove);
        self.held.take();
    }
}

#[derive(Debug)]
struct Spare {
    name: String,
    /// `None` if it could not be removed, and only waits for another try.
    resources: Option<Rc<Resources>>,
    joined: Option<Joined>,
    alarm: Option<Rc<Alarm>>,
    held: Option<Box<Held>>,
    since: Instant,
}

#[derive(Debug, Default)]
pub(super) struct Pool {
    /// Oldest first.
    spares: RefCell<VecDeque<Spare>>,
    holder_limit: HolderLimit,
    filled: Rc<Notify>,
    janitor: RefCell<Option<JoinHandle<()>>>,
}

impl Drop for Pool {
    fn drop(&mut self) {
        self.janitor.take().inspect(JoinHandle::abort);
    }
}

impl Pool {
    pub fn take(tree: &Rc<Shared>, resources: &Resources) -> Option<Cgroup> {
        let mut spares = tree.pool.spares.borrow_mut();
        let now = Instant::now();
        let rested = || {
            let rested = spares.iter().take_while(|spare| spare.since + REST <= now);
            rested.map(|spare| spare.resources.as_deref())
        };
        let index = (rested().take(SEARCHED_FOR_EQUAL))
            .position(|had| had == Some(resources))
            .or_else(|| {
                let wanted = without_amounts(resources);
                rested().position(|had| had.is_some_and(|had| without_amounts(had) == wanted))
            })?;
        let mut spare = spares.remove(index)?;
        spare.held = spare.held.or_else(|| tree.pool.holder_limit.grant());
        let mut cgroup = spare.into_cgroup(tree);
        if *cgroup.resources != *resources {
            let earlier = std::mem::replace(&mut cgroup.resources, resources.clone().into());
            cgroup.reuse.earlier.replace(Some(earlier));
        }
        cgroup.reuse.is_recycled.set(true);
        Some(cgroup)
    }

    pub fn holds(&self, name: &str) -> bool {
        self.spares.borrow().iter().any(|spare| spare.name == name)
    }

    pub fn clear(&self) {
        self.spares.borrow_mut().clear();
    }

    fn next_expiry(&self) -> Option<Instant> {
        let spares = self.spares.borrow();
        let oldest = spares.front()?.since;
        let newest = spares.back()?.since;
        let deferred = (newest + LIFETIME).min(oldest + LONGEST_DEFERRAL);
        Some(if spares.len() > DEFER_ABOVE {
            deferred
        } else {
            oldest + LIFETIME
        })
    }

    fn put(&self, mut spare: Spare) {
        if self.spares.borrow().len() > DEFER_ABOVE {
            // So many must hold no descriptors.
            (spare.alarm, spare.held) = (None, None);
        }
        self.spares.borrow_mut().push_back(spare);
        self.filled.notify_one();
    }
}

/// The same for two sets of limits of which one can be written over the other.
fn without_amounts(resources: &Resources) -> Resources {
    let mut kinds = resources.clone();
    let bounds = [
        &mut kinds.memory,
        &mut kinds.memory_and_swap,
        &mut kinds.cpu_quota_us,
        &mut kinds.pids,
    ];
    for bound in bounds {
        if let Some(Bound::At(amount)) = bound {
            *amount = 0;
        }
    }
    kinds
}

impl Spare {
    fn into_cgroup(self, tree: &Rc<Shared>) -> Cgroup {
        let mut cgroup = Shared::cgroup(tree, self.name, Purpose::Container);
        cgroup.resources = self.resources.unwrap_or_default();
        cgroup.joined.set(self.joined);
        cgroup.watch.get_mut().alarm = self.alarm;
        cgroup.reuse.held.replace(self.held);
        cgroup
    }
}

/// Removes spares as they expire. With none left it needs no timer.
async fn expire(tree: Weak<Shared>, filled: Rc<Notify>) -> Option<()> {
    loop {
        let due = tree.upgrade()?.pool.next_expiry();
        match due {
            None => filled.notified().await,
            Some(due) if Instant::now() < due => sleep_until(due).await,
            Some(_) => {
                let tree = tree.upgrade()?;
                let spare = tree.pool.spares.borrow_mut().pop_front()?;
                let cgroup = spare.into_cgroup(&tree);
                if cgroup.remove().await.is_err() {
                    tree.pool.put(cgroup.to_spare(None));
                }
                tokio::task::yield_now().await;
            }
        }
    }
}

impl Cgroup {
    /// Whether an earlier container used it. Final once it is created.
    pub fn recycled(&self) -> bool {
        self.reuse.is_recycled.get()
    }

    fn to_spare(&self, resources: Option<Rc<Resources>>) -> Spare {
        Spare {
            name: self.name.clone(),
            resources,
            joined: self.joined.get(),
            alarm: self.watch.borrow_mut().alarm.take(),
            held: self.reuse.held.take(),
            since: Instant::now(),
        }
    }

    /// Whether it is kept instead of removed.
    pub(super) async fn retire(&self) -> bool {
        let Some(tree) = &self.tree else {
            return false;
        };
        if self.reuse.fate.get() == Fate::Eligible
            && self.reuse.is_complete.get()
            && tree.pool.spares.borrow().len() < CAPACITY
            && matches!(self.unless_short(self.is_untouched()).await, Ok(true))
            && self.reuse.fate.get() == Fate::Eligible
        {
            self.reuse.fate.set(Fate::Retired);
            tree.pool.janitor.borrow_mut().get_or_insert_with(|| {
                let janitor = expire(Rc::downgrade(tree), tree.pool.filled.clone());
                tokio::task::spawn_local(async { _ = janitor.await })
            });
        }
        self.reuse.fate.get() == Fate::Retired
    }

    /// It is empty, and no counter that cannot be reset tells of its container.
    async fn is_untouched(&self) -> bool {
        // A stranger in any other hierarchy is harmless, and dies with the spare.
        let mut counting: Vec<_> = self.tracker().into_iter().collect();
        counting.extend(self.parent.hierarchy(Memory));
        counting.dedup();
        let is_empty = counting.into_iter().map(async |hierarchy| {
            let directory = self.directory(hierarchy);
            let has_no_children = directory.metadata().is_ok_and(|found| found.nlink() == 2);
            let is_counted = hierarchy.controllers.contains(&Pids);
            has_no_children
                && (is_counted
                    || file::read_pids(&directory)
                        .await
                        .is_ok_and(|pids| pids.is_empty()))
        });
        // What it used of the present period would throttle the next container.
        let left_quota = async {
            let Some(Bound::At(quota_us)) = self.resources.cpu_quota_us else {
                return true;
            };
            let used = self.cpu_time().await;
            used.is_some_and(|used| used < Duration::from_micros(quota_us / 2))
        };
        let events = join(self.count_oom_kills(), self.count_refused_forks());
        let all = join4(join_all(is_empty), left_quota, events, self.task_count());
        let (is_empty, left_quota, (kills, refused_forks), tasks) = all.await;
        // A zombie is in no list, but still counts against the limit.
        let counts = [kills.unwrap_or(0), refused_forks, tasks.unwrap_or(0)];
        !is_empty.contains(&false) && left_quota && counts == [0; 3]
    }

    /// Readies a spare for its new container. One that will not do is removed, to be made anew.
    pub(super) async fn renew(&self) -> Result<bool, Failure> {
        if !self.recycled() {
            return Ok(false);
        }
        if self.is_discharged().await
            && self.rewrite_limits().await.is_ok()
            && self.reset_counters().await.is_ok()
        {
            self.reuse.is_complete.set(true);
            return Ok(true);
        }
        self.reuse.is_recycled.set(false);
        self.reuse.cpu_before_us.set(None);
        let fate = self.reuse.fate.get();
        self.destroy(Duration::from_secs(1)).await?;
        self.reuse.fate.set(fate);
        self.joined.set(Some(Joined::default()));
        Ok(false)
    }

    async fn rewrite_limits(&self) -> Result<(), Failure> {
        let Some(earlier) = self.reuse.earlier.take() else {
            return Ok(());
        };
        let written = settings::of(&self.parent, &earlier)?;
        let mut settings = settings::of(&self.parent, &self.resources)?;
        settings.retain(|setting| !written.contains(setting));
        // None is an initial value, and after a failure the cgroup is removed.
        self.write_settings(&settings, Age::New, Stage::Isolating)
            .await
    }

    /// Little is charged to it, and nothing of a kind that reclaim could not take back.
    pub(super) async fn is_discharged(&self) -> bool {
        if !self.parent.has(Memory) {
            return true;
        }
        let allowed = match self.resources.memory {
            Some(Bound::At(limit)) => MAX_LEFTOVER_BYTES.min(limit / LEFTOVER_PARTS),
            _ => MAX_LEFTOVER_BYTES,
        };
        // v1 has swap in `memory.stat`. A kernel without swap accounting has neither.
        let swap = async {
            match self.is_v2(Memory) {
                true => self.number(Memory, "memory.swap.current").await,
                false => None,
            }
        };
        let all = join3(self.memory_bytes(), self.read(Memory, "memory.stat"), swap);
        let Ok((used, stat, swap)) = self.unless_short(all).await else {
            return false;
        };
        let is_stuck = |(key, bytes): (&str, u64)| {
            matches!(key, "shmem" | "unevictable" | "swap") && bytes > 0
        };
        used.is_some_and(|used| used <= allowed)
            && swap.unwrap_or(0) == 0
            && stat.is_some_and(|stat| !file::fields(&stat).any(is_stuck))
    }

    async fn reset_counters(&self) -> io::Result<()> {
        if self.is_v2(Cpuacct) {
            let used = self.field(Cpuacct, "cpu.stat", "usage_usec").await;
            self.reuse
                .cpu_before_us
                .set(Some(used.ok_or(io::ErrorKind::NotFound)?));
        } else if self.parent.has(Cpuacct) {
            self.write(Cpuacct, "cpuacct.usage", "0")?;
        }
        let Some(peak) = self.path(Memory, "memory.peak") else {
            return Ok(());
        };
        if !self.is_v2(Memory) {
            self.write(Memory, "memory.max_usage_in_bytes", "0")?;
            return match self.write(Memory, "memory.memsw.max_usage_in_bytes", "0") {
                Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(()),
                written => written,
            };
        }
        let peak = file::open(&peak, OFlags::RDWR)?;
        file::write_to(&peak, "reset")?;
        self.reuse.peak.replace(Some(Rc::new(peak.into())));
        Ok(())
    }
}

impl Drop for Cgroup {
    fn drop(&mut self) {
        if let (Fate::Retired, Some(tree)) = (self.reuse.fate.get(), &self.tree) {
            tree.pool.put(self.to_spare(Some(self.resources.clone())));
        }
    }
}
