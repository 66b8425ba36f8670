//! Lists the kernel objects that a launcher could leave behind.

use std::{
    collections::BTreeSet,
    fs,
    path::{Path, PathBuf},
    process::Command,
};

use super::{
    cgroups, mounts,
    processes::{self, Process, STALE_PIDFD},
    read,
};

/// Processes, mounts, namespaces, cgroups and interfaces, each as a line that names it.
pub struct Inventory(BTreeSet<String>);

impl Inventory {
    /// Only a process, a descriptor or a mount keeps a namespace alive, so none can hide.
    pub fn take() -> Self {
        let processes = processes::descendants().into_iter();
        let mut all: BTreeSet<_> = processes
            .map(|it| format!("process {}", it.name()))
            .collect();
        all.extend(
            mounts()
                .into_iter()
                .map(|(point, kind)| match kind.as_str() {
                    "nsfs" => format!("namespace {point}"),
                    _ => format!("mount {point}"),
                }),
        );
        all.extend(
            cgroups::all()
                .iter()
                .map(|dir| format!("cgroup {}", dir.display())),
        );
        let devices = read("/proc/self/net/dev");
        let names = devices.lines().filter_map(|line| line.split_once(':'));
        all.extend(names.map(|(name, _)| format!("interface {}", name.trim())));
        Self(all)
    }

    /// Counts an interface that is meant to stay as having been there all along.
    pub fn allow_interface(&mut self, name: &str) {
        self.0.insert(format!("interface {name}"));
    }

    pub fn added_since(&self) -> Vec<String> {
        Self::take().0.difference(&self.0).cloned().collect()
    }
}

/// The descriptors of an idle launcher that still belong to a container of the sortie directory.
/// Pooled cgroups and namespaces belong to none.
pub fn container_descriptors(launcher: &[Process], dir: &Path) -> Vec<String> {
    let containers = format!("{}/containers/", dir.display());
    let of = |process: &Process| {
        let (pid, mut targets) = (process.0, process.descriptors());
        targets.retain(|target| target.starts_with(&containers) || target == STALE_PIDFD);
        targets
            .into_iter()
            .map(move |target| format!("descriptor of {pid}: {target}"))
    };
    launcher.iter().flat_map(of).collect()
}

/// What is in a folder, if it exists.
pub fn entries(folder: &Path) -> Vec<PathBuf> {
    let entries = fs::read_dir(folder).into_iter().flatten().flatten();
    entries.map(|entry| entry.path()).collect()
}

/// The leases in a sortie directory. It has none once every container is removed or only a result.
pub fn leases(dir: &Path) -> Vec<String> {
    let holders = entries(&dir.join("engines"))
        .into_iter()
        .chain([dir.join("service")]);
    let is_lease = |path: &PathBuf| {
        path.file_name()
            .is_some_and(|name| name.as_encoded_bytes().starts_with(b"lease="))
    };
    let leases = holders.flat_map(|holder| entries(&holder)).filter(is_lease);
    leases
        .map(|path| format!("lease {}", path.display()))
        .collect()
}

/// What a sortie that has ended should have deleted from its directory.
pub fn undeleted(dir: &Path) -> Vec<String> {
    let folders = ["engines", "trash", "layers", "volumes"].into_iter();
    let left = folders.flat_map(|folder| entries(&dir.join(folder)));
    left.map(|path| format!("folder {}", path.display()))
        .collect()
}

/// The firewall rules and chains that contain any of `marks`.
pub async fn firewall_rules(marks: &[&str]) -> Vec<String> {
    let rules = match processes::output_of(Command::new("iptables-save")).await {
        Ok(rules) => rules,
        Err(error) => return vec![format!("firewall rules, possibly: {error:#}")],
    };
    let marked = rules
        .lines()
        .filter(|rule| marks.iter().any(|mark| rule.contains(mark)));
    marked.map(|rule| format!("firewall rule {rule}")).collect()
}
