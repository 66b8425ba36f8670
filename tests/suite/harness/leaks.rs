//! Finds what a test has left behind, and clears it away.

use std::{fs, path::PathBuf, time::Duration};

use rustix::{
    mount::{UnmountFlags, unmount},
    process::{Pid, Signal, kill_process},
};

use super::{Rig, cgroups, patience, poll};

impl Rig {
    /// One line for each process, mount, cgroup and engine folder that exists now.
    pub fn leaks(&self) -> Vec<String> {
        let processes = self.processes().into_iter().map(|pid| {
            let words = fs::read_to_string(format!("/proc/{pid}/cmdline")).unwrap_or_default();
            format!("process {pid}: {}", words.replace('\0', " "))
        });
        let mounts = mounts_below(&self.dir).into_iter();
        let engines = cgroups::folders(&PathBuf::from(&self.dir).join("engines"));
        processes
            .chain(mounts.map(|path| format!("mount {path}")))
            .chain(self.cgroups().iter().map(|path| format!("cgroup {path:?}")))
            .chain(engines.iter().map(|path| format!("engine {path:?}")))
            .collect()
    }

    /// Waits until nothing is left. It is called when the rig is dropped.
    #[track_caller]
    pub fn assert_no_leaks(&self) {
        if poll(patience() / 4, || self.leaks().is_empty().then_some(())).is_none() {
            panic!("leaked:\n{:.8000}", self.leaks().join("\n"));
        }
    }

    /// Every cgroup below this rig's parent, the deepest first within each hierarchy.
    pub fn cgroups(&self) -> Vec<PathBuf> {
        let parents = self.cgroup_folders();
        parents
            .iter()
            .flat_map(|it| cgroups::descendants(it))
            .collect()
    }

    /// The live processes that this test started, however indirectly: those in its cgroups, and
    /// those in its namespaces.
    pub fn processes(&self) -> Vec<i32> {
        let ours = |pid: &i32| {
            let Ok(namespace) = fs::read_link(format!("/proc/{pid}/ns/uts")) else {
                return false;
            };
            let cgroups = fs::read_to_string(format!("/proc/{pid}/cgroup")).unwrap_or_default();
            Some(&namespace) == self.namespace.as_ref() || cgroups.contains(&self.cgroup_parent)
        };
        let names = fs::read_dir("/proc").unwrap().flatten();
        let pids = names.filter_map(|entry| entry.file_name().to_str()?.parse().ok());
        let this = std::process::id() as i32;
        pids.filter(|pid| *pid != this).filter(ours).collect()
    }

    /// So that one failed test does not disturb the others.
    pub(super) fn clear(&self) {
        poll(Duration::from_secs(10), || {
            for pid in self.processes() {
                let _ = kill_process(Pid::from_raw(pid)?, Signal::KILL);
            }
            let mut left = self.cgroup_folders();
            left.retain(|folder| !cgroups::remove(folder));
            left.is_empty().then_some(())
        });
        for mount in mounts_below(&self.root).iter().rev() {
            let _ = unmount(mount, UnmountFlags::DETACH);
        }
        if mounts_below(&self.root).is_empty() {
            let _ = fs::remove_dir_all(&self.root);
        }
    }
}

fn mounts_below(folder: &str) -> Vec<String> {
    let table = fs::read_to_string("/proc/thread-self/mountinfo").unwrap();
    let targets = table.lines().filter_map(|line| line.split(' ').nth(4));
    let prefix = format!("{folder}/");
    let below = targets.filter(|target| target.starts_with(&prefix));
    below.map(String::from).collect()
}
