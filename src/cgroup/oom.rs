//! Whether the kernel killed for memory, and whose limit it was.
//!
//! The verdict rests on the kill counter, which is raised before the victim dies and needs no
//! watcher. Watching only adds a `memory.stat` from the moment itself.
//!
//! v1 does not record whose limit it was. There the alarms tell: one that sounds in a cgroup and not
//! in the cgroup above is for its own limit.

use std::{future::pending, io, path::Path, rc::Rc, time::Duration};

use super::{Cgroup, Controller::Memory, alarm::Alarm, directory::OWN, file, parent::Hierarchy};
use crate::{
    ring::shortage,
    spec::{Oom, OomScope, resources::Bound},
};

/// The kernel charges up to 64 pages at once, so a peak this close to a limit has met it.
const CHARGE_BATCH_BYTES: u64 = 256 << 10;
/// v1 shows no limit as the largest number of pages.
const NO_LIMIT: u64 = 1 << 62;
/// The alarm comes before the kill is counted, and also when the victim is somebody else.
const RECOUNT_AFTER_MS: [u64; 3] = [0, 10, 200];

#[derive(Debug, Default)]
pub(super) struct Watch {
    pub alarm: Option<Rc<Alarm>>,
    /// On v1, if it has listened since before its first process.
    listening: Option<Listening>,
    /// `memory.stat` at the latest alarm.
    snapshot: Option<String>,
    kills_reported: u64,
}

#[derive(Clone, Debug)]
struct Listening {
    /// That of the cgroup directly above.
    above: Rc<Alarm>,
    /// Its count when the container began.
    above_at_start: u64,
    /// The counts of the cgroup's own alarm and of the one above, when it first had both.
    both_at_start: Option<[u64; 2]>,
}

impl Cgroup {
    /// Call it before the first process starts. Without it, v1 has only the peaks to go by.
    pub async fn listen_for_oom(&self) -> io::Result<()> {
        let Some(hierarchy) = self.parent.hierarchy(Memory).filter(|it| !it.unified) else {
            return Ok(());
        };
        let shared = self.tree.as_ref().filter(|_| !self.is_nested());
        let above = match shared.and_then(|tree| tree.oom_alarm.borrow().clone()) {
            Some(above) => above,
            None => {
                let own = self.directory(hierarchy);
                Rc::new(Alarm::on_v1(own.parent().unwrap_or(&own))?)
            }
        };
        if let Some(tree) = shared {
            tree.oom_alarm.replace(Some(above.clone()));
        }
        let above_at_start = above.count().await;
        self.watch.borrow_mut().listening = Some(Listening {
            above_at_start,
            above,
            both_at_start: None,
        });
        if matches!(self.resources.memory, Some(Bound::At(_))) {
            self.alarm().await?;
        }
        Ok(())
    }

    /// Whose limit the alarms have sounded for, if it has listened.
    async fn scope_by_alarms(&self) -> Option<OomScope> {
        let listening = self.watch.borrow().listening.clone()?;
        let alarm = self.watch.borrow().alarm.clone();
        // The one above sounds first, so it is read last.
        let own = match alarm {
            Some(alarm) => Some(alarm.count().await),
            None => None,
        };
        let above = listening.above.count().await;
        Some(match own.zip(listening.both_at_start) {
            Some((own, start)) if own - start[0] > above - start[1] => OomScope::Container,
            _ if above > listening.above_at_start => OomScope::Parent,
            _ => OomScope::Host,
        })
    }

    /// The report, if any of its own processes was killed for memory. Read it before the release.
    pub async fn oom(&self) -> Option<Oom> {
        let kills = self.count_oom_kills().await.filter(|&kills| kills > 0)?;
        let snapshot = self.watch.borrow().snapshot.clone();
        let stat = match snapshot {
            Some(stat) => stat,
            None => self.read(Memory, "memory.stat").await.unwrap_or_default(),
        };
        let (scope, limit_bytes) = self.blame(self.parent.hierarchy(Memory)?, &stat).await;
        let memory_stat = file::fields(&stat).map(|(key, value)| (key.to_owned(), value));
        Some(Oom {
            scope,
            limit_bytes,
            peak_bytes: self.peak_memory_bytes().await,
            kills,
            memory_stat: memory_stat.collect(),
        })
    }

    /// Kills count in the victim's cgroup. v2 adds them up the tree, which a pod has to undo.
    pub async fn count_oom_kills(&self) -> Option<u64> {
        let count = async |name: &str| self.field(Memory, name, "oom_kill").await;
        if !self.is_v2(Memory) {
            return count("memory.oom_control").await;
        }
        if self.joined.get().is_none()
            && let Some(in_leaf) = count(&format!("{OWN}/memory.events")).await
        {
            return Some(in_leaf + count("memory.events.local").await?);
        }
        count("memory.events").await
    }

    /// The nearest cgroup that has met its limit.
    async fn blame(&self, hierarchy: &Hierarchy, stat: &str) -> (OomScope, Option<u64>) {
        let own = self.directory(hierarchy);
        let heard = self.scope_by_alarms().await;
        if heard == Some(OomScope::Host) {
            return (OomScope::Host, None);
        }
        let mut lowest = NO_LIMIT;
        for cgroup in own
            .ancestors()
            .take_while(|folder| folder.starts_with(&hierarchy.mount))
        {
            let Some((limit, was_met)) = limit_of(self, cgroup, hierarchy.unified).await else {
                continue;
            };
            let is_own = cgroup == own;
            if is_own && heard.map_or(was_met, |scope| scope == OomScope::Container) {
                return (OomScope::Container, Some(limit));
            } else if !is_own && was_met {
                return (OomScope::Parent, Some(limit));
            }
            lowest = lowest.min(limit);
        }
        // v1 also tells of a limit above the root of this cgroup namespace.
        match file::field(stat, "hierarchical_memory_limit") {
            Some(hidden) if hidden < lowest => (OomScope::Parent, Some(hidden)),
            _ => (heard.unwrap_or(OomScope::Host), None),
        }
    }

    /// Returns after each new kill among its own processes, and otherwise never. It holds one
    /// descriptor from the first poll until the release, and no timer. Drop it to cancel.
    pub async fn watch_oom(&self) -> Oom {
        let mut may_have_missed = false;
        let watch = || self.await_kill(std::mem::replace(&mut may_have_missed, true));
        match shortage::retry(Duration::MAX, watch).await {
            Ok(report) => report,
            Err(_) => pending().await,
        }
    }

    /// The report, if there was a kill since the last one.
    async fn new_kill(&self) -> io::Result<Option<Oom>> {
        let reported = self.watch.borrow().kills_reported;
        let report = self.unless_short(self.oom()).await?;
        let report = report.filter(|report| report.kills > reported);
        Ok(report.inspect(|report| self.watch.borrow_mut().kills_reported = report.kills))
    }

    async fn await_kill(&self, recount: bool) -> io::Result<Oom> {
        let alarm = self.alarm().await?;
        if recount && let Some(report) = self.new_kill().await? {
            return Ok(report);
        }
        loop {
            alarm.next().await?;
            // Removing a v1 cgroup sounds the alarm too, and then this read fails.
            let stat = self.unless_short(self.read(Memory, "memory.stat")).await?;
            let stat = stat.ok_or(io::ErrorKind::NotFound)?;
            for pause in RECOUNT_AFTER_MS.map(Duration::from_millis) {
                let earlier = self.watch.borrow_mut().snapshot.replace(stat.clone());
                if !pause.is_zero() {
                    tokio::time::sleep(pause).await;
                }
                if let Some(report) = self.new_kill().await? {
                    return Ok(report);
                }
                self.watch.borrow_mut().snapshot = earlier;
            }
        }
    }

    async fn alarm(&self) -> io::Result<Rc<Alarm>> {
        let hierarchy = self
            .parent
            .hierarchy(Memory)
            .ok_or(io::ErrorKind::NotFound)?;
        let known = self.watch.borrow().alarm.clone();
        let alarm = match (known, hierarchy.unified) {
            (Some(alarm), _) => alarm,
            (None, true) => Rc::new(Alarm::on_v2(&self.directory(hierarchy))?),
            (None, false) => Rc::new(Alarm::on_v1(&self.directory(hierarchy))?),
        };
        self.watch.borrow_mut().alarm = Some(alarm.clone());
        let listening = self.watch.borrow().listening.clone();
        if let Some(mut listening) = listening.filter(|it| it.both_at_start.is_none()) {
            listening.both_at_start = Some([alarm.count().await, listening.above.count().await]);
            self.watch.borrow_mut().listening = Some(listening);
        }
        Ok(alarm)
    }
}

/// A cgroup's memory limit, and whether it was ever met.
async fn limit_of(reader: &Cgroup, cgroup: &Path, unified: bool) -> Option<(u64, bool)> {
    let read = async |name: &str| reader.recording_shortage(file::read(&cgroup.join(name)).await);
    let number = async |name: &str| file::number(&read(name).await?);
    if unified {
        let limit = number("memory.max").await?;
        let events = read("memory.events.local").await?;
        return Some((limit, file::field(&events, "oom")? > 0));
    }
    // `failcnt` would be the natural witness, but a charge that fails on `memsw` does not raise it.
    let limit = number("memory.limit_in_bytes")
        .await
        .filter(|&limit| limit < NO_LIMIT)?;
    let peak = number("memory.max_usage_in_bytes").await;
    let peak = peak.max(number("memory.memsw.max_usage_in_bytes").await)?;
    Some((limit, peak + CHARGE_BATCH_BYTES >= limit))
}
