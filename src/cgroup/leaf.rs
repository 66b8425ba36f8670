//! A v2 cgroup with processes cannot give controllers to its children. So its processes move into a
//! leaf while sortie needs it, and back afterwards.

use std::{
    io,
    os::fd::OwnedFd,
    path::{Path, PathBuf},
    sync::OnceLock,
    time::Duration,
};

use rustix::{
    fs::{FlockOperation, OFlags, flock},
    io::retry_on_intr,
};

use tokio::time::{Instant, sleep};

use super::{
    Parent,
    directory::{self, move_processes},
    discover::failure,
    file,
    mounts::Membership,
    parent::Hierarchy,
    systemd,
};
use crate::spec::{Failure, Stage};

/// It is beside the trees. A process that starts in a cgroup of this name takes the one above as
/// its own.
const LEAF: &str = "sortie.launcher";

/// A process that is exiting cannot be moved, and keeps the leaf busy until it has gone.
const EXIT_TIMEOUT: Duration = Duration::from_secs(5);

/// Each sortie that may move other processes holds a shared lock on its cgroup. So one that gets the
/// exclusive lock knows that no other is about to make a tree there.
static LOCK: OnceLock<OwnedFd> = OnceLock::new();

/// Finds or makes a cgroup without processes, that this process is inside of.
pub(super) async fn make_room(found: &Membership) -> Result<Membership, Failure> {
    Ok(Membership {
        names: String::new(),
        mount: found.mount.clone(),
        own: vacate(&found.own, &found.mount).await?,
    })
}

async fn vacate(own: &Path, mount: &Path) -> Result<PathBuf, Failure> {
    let above_leaf = (own.parent()).filter(|above| own.ends_with(LEAF) && file::is_writable(above));
    let top = above_leaf.unwrap_or(own);
    let obstacle = if !file::is_writable(top) {
        "is not writable for this user"
    } else if directory::is_root(top) {
        return Ok(top.into());
    } else if may_move_others() {
        // Without the lock, this process only loses the right to move the others back.
        let _ = share_lock(top);
        return move_into_leaf(top).await;
    } else if above_leaf.is_some() {
        return Ok(top.into());
    } else if is_alone_in(top).await {
        return move_into_leaf(top).await;
    } else {
        "has other processes, so it cannot limit cgroups below it"
    };
    let scope = systemd::delegate(own, mount).await.map_err(|why| {
        failure(format!(
            "cgroup {} {obstacle}, and systemd gave no scope ({why}); name a writable cgroup \
             without processes with --cgroup-parent",
            own.display()
        ))
    })?;
    move_into_leaf(&scope).await
}

/// Where systemd runs, it decides which cgroup a process is in.
fn may_move_others() -> bool {
    rustix::process::geteuid().is_root() && !Path::new("/run/systemd/system").exists()
}

/// It waits only while another sortie moves the processes back.
fn share_lock(cgroup: &Path) -> io::Result<()> {
    // Only the cgroup's owner can open this file, so no job can hold the lock. Nothing is written.
    let lock = file::open(&cgroup.join("cgroup.kill"), OFlags::WRONLY)?;
    retry_on_intr(|| flock(&lock, FlockOperation::LockShared))?;
    LOCK.get_or_init(|| lock);
    Ok(())
}

async fn is_alone_in(cgroup: &Path) -> bool {
    let this = rustix::process::getpid().as_raw_pid();
    file::read_pids(cgroup)
        .await
        .is_ok_and(|pids| pids == [this])
}

/// Returns `cgroup`, which then has no process.
async fn move_into_leaf(cgroup: &Path) -> Result<PathBuf, Failure> {
    let leaf = cgroup.join(LEAF);
    let moved = async {
        file::mkdir(&leaf)?;
        move_processes(&[cgroup.into()], &leaf).await
    };
    moved.await.map(|()| cgroup.into()).map_err(|error| {
        let what = format!("cannot move into cgroup {}", leaf.display());
        let failure = Failure::io(Stage::Isolating, what, error);
        failure.with_remedy("name another cgroup with --cgroup-parent")
    })
}

impl Parent {
    /// Undoes the move into a leaf if nothing else needs it, so that the cgroup in which this
    /// process was started can take processes again.
    pub async fn leave(&self) {
        let [
            Hierarchy {
                unified: true, top, ..
            },
        ] = &*self.hierarchies
        else {
            return;
        };
        let leaf = top.join(LEAF);
        let is_last = match LOCK.get() {
            Some(lock) => flock(lock, FlockOperation::NonBlockingLockExclusive).is_ok(),
            None => is_alone_in(&leaf).await,
        };
        if is_last && file::children(top).is_ok_and(|all| all == [leaf.as_path()]) {
            let _ = move_back(top, leaf).await;
        }
        if let Some(lock) = LOCK.get() {
            let _ = flock(lock, FlockOperation::Unlock);
        }
    }
}

async fn move_back(top: &Path, leaf: PathBuf) -> io::Result<()> {
    let control = top.join("cgroup.subtree_control");
    let enabled = file::read(&control).await?;
    let disable: String = enabled
        .split_whitespace()
        .map(|name| format!("-{name} "))
        .collect();
    file::write(&control, &disable)?;
    let deadline = Instant::now() + EXIT_TIMEOUT;
    loop {
        move_processes(std::slice::from_ref(&leaf), top).await?;
        match file::rmdir(&leaf) {
            Err(error)
                if error.kind() == io::ErrorKind::ResourceBusy && Instant::now() < deadline =>
            {
                sleep(EXIT_TIMEOUT / 500).await
            }
            removed => return removed,
        }
    }
}
