//! Kills all that is in a cgroup, and removes it.

use std::{
    collections::BTreeSet,
    io,
    path::{Path, PathBuf},
    time::Duration,
};

use rustix::{
    io::Errno,
    process::{Pid, PidfdFlags, Signal, getpid, pidfd_open, pidfd_send_signal},
};
use tokio::time::{Instant, sleep};

use super::{Cgroup, Controller, file, parent::Hierarchy};
use crate::{
    ring::shortage,
    spec::{Failure, Stage},
};

/// How many pidfds are open at once.
const BATCH: usize = 128;
/// Each round kills what was forked during the last one.
const KILL_ROUNDS: usize = 8;

impl Cgroup {
    /// Its processes and those of nested cgroups, in order.
    pub async fn pids(&self) -> io::Result<Vec<i32>> {
        let mut all = BTreeSet::new();
        for cgroup in self.tracked()? {
            all.extend(visible_pids(&cgroup).await?);
        }
        Ok(all.into_iter().collect())
    }

    /// It and its nested cgroups, in the hierarchy that has all its processes.
    fn tracked(&self) -> io::Result<Vec<PathBuf>> {
        self.tracker()
            .map_or(Ok(Vec::new()), |hierarchy| self.subtree(hierarchy))
    }

    fn subtree(&self, hierarchy: &Hierarchy) -> io::Result<Vec<PathBuf>> {
        file::subtree(self.directory(hierarchy))
    }

    /// Sends a signal to every process, nested ones included. For SIGKILL use `kill`.
    pub async fn signal(&self, signal: Signal) -> Result<(), Failure> {
        let sent = async { signal_new(&self.tracked()?, signal, &mut BTreeSet::new()).await };
        sent.await.map_err(|error| self.kill_failure(error))
    }

    /// One round of SIGKILL, for every process but `spared`.
    pub async fn kill_all_but(&self, spared: i32) -> io::Result<()> {
        signal_new(&self.tracked()?, Signal::KILL, &mut [spared].into()).await
    }

    /// Sends SIGKILL to every process, also in nested and frozen cgroups, and waits for none. On
    /// an empty cgroup it costs one read.
    pub async fn kill(&self) -> Result<(), Failure> {
        if self.task_count().await == Some(0) {
            return Ok(());
        }
        self.sweep().await.map_err(|error| self.kill_failure(error))
    }

    fn kill_failure(&self, error: io::Error) -> Failure {
        let what = format!("cannot signal the processes of cgroup {}", self.name);
        Failure::io(Stage::Destroying, what, error)
    }

    /// Looks in every hierarchy, since others may have made cgroups and put processes there.
    async fn sweep(&self) -> io::Result<()> {
        self.reuse.spoil();
        let mut listed = Vec::new();
        let mut frozen = Vec::new();
        for hierarchy in self.present() {
            let switch = self.directory(hierarchy).join("cgroup.kill");
            if hierarchy.unified && file::write(&switch, "1").is_ok() {
                continue;
            }
            let cgroups = self.subtree(hierarchy)?;
            if hierarchy.controllers.contains(&Controller::Freezer) {
                frozen.clone_from(&cgroups);
            }
            listed.extend(cgroups);
        }
        let killed = self.kill_listed(&listed).await;
        // A v1 task that is frozen dies only once it is thawed.
        for cgroup in &frozen {
            let _ = file::write(&cgroup.join("freezer.state"), "THAWED");
        }
        if killed.is_ok() && self.is_nested() {
            self.free_from_paused_pod(&frozen).await;
        }
        killed
    }

    /// Moves killed processes up into the tree, where they can die. While they are frozen, their
    /// numbers stay theirs.
    async fn free_from_paused_pod(&self, cgroups: &[PathBuf]) {
        let from_above = self.number(Controller::Freezer, "freezer.parent_freezing");
        let (Some(1), Some(tree)) = (from_above.await, self.parent.hierarchy(Controller::Freezer))
        else {
            return;
        };
        for cgroup in cgroups {
            for pid in visible_pids(cgroup).await.unwrap_or_default() {
                let _ = file::write(&tree.path.join("cgroup.procs"), &pid.to_string());
            }
        }
    }

    async fn kill_listed(&self, cgroups: &[PathBuf]) -> io::Result<()> {
        let mut killed = BTreeSet::new();
        for round in 0..KILL_ROUNDS {
            let before = killed.len();
            signal_new(cgroups, Signal::KILL, &mut killed).await?;
            if killed.len() == before {
                break;
            }
            if round == 1 {
                // They fork as fast as they are killed.
                self.refused_forks
                    .set(Some(self.count_refused_forks().await));
                let _ = self.write(Controller::Pids, "pids.max", "0");
            }
        }
        Ok(())
    }

    /// One attempt to be rid of it and all in it; what is gone already counts as done. After an
    /// error, which says what is in the way, try again later.
    ///
    /// A cgroup that can be recycled is offered to the next container only when this value is
    /// dropped. Keep it for as long as a record names it, or recovery would find two owners.
    pub async fn release(&self) -> Result<(), Failure> {
        if self.retire().await {
            return Ok(());
        }
        self.remove().await
    }

    pub(super) async fn remove(&self) -> Result<(), Failure> {
        self.reuse.spoil();
        self.watch.borrow_mut().alarm = None;
        if self
            .members()
            .all(|hierarchy| file::rmdir(&self.directory(hierarchy)).is_ok())
        {
            return Ok(());
        }
        self.joined.set(None);
        let killed = self.sweep().await.map_err(|error| self.kill_failure(error));
        let mut obstacle = None;
        let subtrees: io::Result<Vec<_>> = self
            .present()
            .map(|hierarchy| self.subtree(hierarchy))
            .collect();
        let listing = Stage::Destroying.cannot("list the nested cgroups");
        for cgroup in subtrees
            .map_err(listing)?
            .into_iter()
            .flat_map(|folders| folders.into_iter().rev())
        {
            if let Err(error) = file::rmdir(&cgroup) {
                obstacle.get_or_insert((cgroup, error));
            }
        }
        match obstacle {
            None => Ok(()),
            Some((cgroup, error)) => killed.and(Err(removal_failure(&cgroup, error).await)),
        }
    }

    /// Releases it, trying again for at most `timeout`.
    pub async fn destroy(&self, timeout: Duration) -> Result<(), Failure> {
        let deadline = Instant::now() + timeout;
        let mut pause = Duration::from_millis(1);
        loop {
            match self.release().await {
                Err(_) if Instant::now() < deadline => sleep(pause).await,
                result => return result,
            }
            pause = (pause * 2).min(Duration::from_millis(100));
        }
    }
}

/// Without this process, which nothing here may signal, and those of other PID namespaces.
async fn visible_pids(cgroup: &Path) -> io::Result<BTreeSet<i32>> {
    let this = getpid().as_raw_pid();
    let pids = shortage::apart(file::read_pids(cgroup).await)?.unwrap_or_default();
    Ok(pids
        .into_iter()
        .filter(|&pid| pid > 0 && pid != this)
        .collect())
}

/// Signals the processes that are not yet in `done`. A pid may be reused between the listing and
/// the signal, so each is pinned with a pidfd and then has to be listed again.
async fn signal_new(
    cgroups: &[PathBuf],
    signal: Signal,
    done: &mut BTreeSet<i32>,
) -> io::Result<()> {
    for cgroup in cgroups {
        let new: Vec<i32> = visible_pids(cgroup)
            .await?
            .difference(done)
            .copied()
            .collect();
        for batch in new.chunks(BATCH) {
            let mut pinned = Vec::new();
            for pid in batch.iter().copied().filter_map(Pid::from_raw) {
                match pidfd_open(pid, PidfdFlags::empty()) {
                    Ok(pidfd) => pinned.push((pid.as_raw_pid(), pidfd)),
                    // It has ended, and its number may be a thread's by now.
                    Err(Errno::SRCH | Errno::INVAL | Errno::NOENT) => {}
                    Err(error) => return Err(error.into()),
                }
            }
            let members = visible_pids(cgroup).await?;
            for (_, pidfd) in pinned.iter().filter(|(pid, _)| members.contains(pid)) {
                match pidfd_send_signal(pidfd, signal) {
                    Ok(()) | Err(Errno::SRCH) => {}
                    Err(error) => return Err(error.into()),
                }
            }
        }
        done.extend(new);
    }
    Ok(())
}

async fn removal_failure(cgroup: &Path, error: io::Error) -> Failure {
    let what = format!("cannot remove cgroup {}", cgroup.display());
    let failure = Failure::io(Stage::Destroying, what, error);
    if failure.errno != Some(libc::EBUSY) {
        return failure;
    }
    let reason = match &file::read_pids(cgroup).await.unwrap_or_default()[..] {
        [] => "the kernel still holds it, or something is mounted on it".to_owned(),
        [pid] => format!("process {pid} was killed and has not died yet"),
        [pid, more @ ..] => {
            format!(
                "process {pid} and {} more were killed and have not died yet",
                more.len()
            )
        }
    };
    failure.with_remedy(reason)
}
