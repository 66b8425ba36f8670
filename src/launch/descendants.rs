//! All the processes that a further command in a container has started.
//!
//! A process can leave its group, its session and its parent, but without privilege no namespace. So
//! such a command gets a cgroup namespace of its own, which shows the same as the container's.

use std::{fs, os::unix::fs::MetadataExt, sync::Arc};

use rustix::process::{Pid, PidfdFlags, kill_process_group, pidfd_open, pidfd_send_signal};

use super::namespaces;
use crate::{
    spawn::{self, Child},
    spec::{Signal, blueprint::Namespace},
};

/// Each round kills what was forked during the last one.
const ROUNDS: usize = 32;

pub struct Descendants {
    /// Held, so that no other namespace gets its number.
    namespace: Option<Arc<fs::File>>,
}

fn namespace_of(pid: i32) -> String {
    format!("/proc/{pid}/ns/cgroup")
}

fn inode(pid: i32) -> Option<u64> {
    fs::metadata(namespace_of(pid)).ok().map(|file| file.ino())
}

impl Descendants {
    /// `command` is an unreaped child beside `first`, the container's own process.
    pub fn of(command: &Child, first: &Child) -> Self {
        let launcher = namespaces::own().ok();
        let launcher = launcher.and_then(|all| all.get(&Namespace::Cgroup).copied());
        let others = [inode(first.pid()), launcher];
        let is_own = |file: &fs::File| {
            file.metadata()
                .is_ok_and(|found| !others.contains(&Some(found.ino())) && !others.contains(&None))
        };
        let namespace = fs::File::open(namespace_of(command.pid()))
            .ok()
            .filter(is_own);
        Self {
            namespace: namespace.map(Arc::new),
        }
    }

    /// Kills them, and `command` last. In a bundle that has no cgroup namespace, it reaches those
    /// that are still in the command's process group.
    pub async fn kill(&self, command: &Child) {
        let leader = command.pid();
        if let Some(stop) = Signal::from_number(libc::SIGSTOP) {
            let _ = command.signal(stop);
        }
        match self.namespace.clone() {
            Some(namespace) => {
                drop(spawn::off_thread(move || kill_members(&namespace, leader)).await)
            }
            None if command.has_ended() => {}
            None => {
                _ = Pid::from_raw(leader)
                    .map(|group| kill_process_group(group, rustix::process::Signal::KILL))
            }
        }
        let _ = command.signal(Signal::KILL);
    }
}

fn kill_members(namespace: &fs::File, spared: i32) -> std::io::Result<()> {
    let wanted = Some(namespace.metadata()?.ino());
    let mut killed = std::collections::HashSet::from([spared]);
    for _ in 0..ROUNDS {
        let before = killed.len();
        let pids = fs::read_dir("/proc")?
            .filter_map(|entry| entry.ok()?.file_name().to_str()?.parse().ok());
        for pid in pids.filter(|&pid| inode(pid) == wanted) {
            let pidfd =
                Pid::from_raw(pid).and_then(|pid| pidfd_open(pid, PidfdFlags::empty()).ok());
            // The number could have gone to another process before the pidfd was opened.
            if let Some(pidfd) = pidfd.filter(|_| inode(pid) == wanted && killed.insert(pid)) {
                let _ = pidfd_send_signal(pidfd, rustix::process::Signal::KILL);
            }
        }
        if killed.len() == before {
            break;
        }
    }
    Ok(())
}
