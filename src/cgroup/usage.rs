//! What a cgroup has used. Whatever the host cannot tell is `None`, never zero.

use std::{io, time::Duration};

use futures_util::future::{join, join3};

use super::{
    Cgroup,
    Controller::{Cpuacct, Memory, Pids},
    directory::OWN,
    file,
};
use crate::spec::Oom;

/// Those of a pod include its children.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct Counters {
    pub cpu_time: Option<Duration>,
    pub peak_memory_bytes: Option<u64>,
    /// A limit on processes refused a fork.
    pub hit_pids_limit: bool,
}

impl Cgroup {
    /// What the outcome depends on. It fails only of a shortage.
    pub async fn final_usage(&self) -> io::Result<(Counters, Option<Oom>)> {
        self.unless_short(join(self.usage(), self.oom())).await
    }

    /// Read it before the release.
    pub async fn usage(&self) -> Counters {
        let all = join3(
            self.cpu_time(),
            self.peak_memory_bytes(),
            self.count_refused_forks(),
        );
        let (cpu_time, peak_memory_bytes, refused_forks) = all.await;
        Counters {
            cpu_time,
            peak_memory_bytes,
            hit_pids_limit: refused_forks > 0,
        }
    }

    /// One read.
    pub async fn cpu_time(&self) -> Option<Duration> {
        if !self.is_v2(Cpuacct) {
            return self
                .number(Cpuacct, "cpuacct.usage")
                .await
                .map(Duration::from_nanos);
        }
        let total = self.field(Cpuacct, "cpu.stat", "usage_usec").await?;
        let before = self.reuse.cpu_before_us.get().unwrap_or(0);
        Some(Duration::from_micros(total.saturating_sub(before)))
    }

    /// In use now, page cache included.
    pub async fn memory_bytes(&self) -> Option<u64> {
        let name = if self.is_v2(Memory) {
            "memory.current"
        } else {
            "memory.usage_in_bytes"
        };
        self.number(Memory, name).await
    }

    /// Processes and threads now, as the limit counts them.
    pub async fn task_count(&self) -> Option<u64> {
        self.number(Pids, "pids.current").await
    }

    pub(super) async fn peak_memory_bytes(&self) -> Option<u64> {
        if !self.is_v2(Memory) {
            return self.number(Memory, "memory.max_usage_in_bytes").await;
        }
        if self.reuse.cpu_before_us.get().is_none() {
            return self.number(Memory, "memory.peak").await;
        }
        // A reset holds only for the descriptor that made it, so it dies with the engine.
        let peak = self.reuse.peak.borrow().clone()?;
        file::number(&peak.read_control().await.ok()?)
    }

    pub(super) async fn count_refused_forks(&self) -> u64 {
        if let Some(count) = self.refused_forks.get() {
            return count;
        }
        let here = self.field(Pids, "pids.events", "max");
        if self.joined.get().is_some() || !self.is_v2(Pids) {
            return here.await.unwrap_or(0);
        }
        // Before Linux 6.11 a refusal counts in the cgroup of the process that forked. From then
        // on it counts in the cgroup that has the limit, and `pids.events` adds it up the tree.
        let at_own_limit = match self.field(Pids, "pids.events.local", "max").await {
            None => here.await,
            local => local,
        };
        let in_leaf = self.field(Pids, &format!("{OWN}/pids.events"), "max").await;
        let pod_refusals = self.count_pod_refusals().await;
        let at_pod_limit = (pod_refusals.zip(self.pod_refusals_before.get()))
            .map(|(now, before)| now.saturating_sub(before));
        at_own_limit.max(in_leaf).max(at_pod_limit).unwrap_or(0)
    }

    /// The forks that the limits of the pods around it have refused, to whichever member. `None`
    /// outside a pod, and where the kernel counts them for the process that forked.
    pub(super) async fn count_pod_refusals(&self) -> Option<u64> {
        let hierarchy = self
            .parent
            .hierarchy(Pids)
            .filter(|hierarchy| hierarchy.unified)?;
        let mut total = None;
        for (end, _) in self.name.match_indices('/') {
            let events = hierarchy.path.join(&self.name[..end]);
            let events = file::read(&events.join("pids.events.local")).await;
            *total.get_or_insert(0) += file::field(&self.recording_shortage(events)?, "max")?;
        }
        total
    }
}
