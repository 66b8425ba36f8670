//! How many more containers each of the host's ceilings allows.

use std::{collections::HashSet, fs, path::Path};

use serde::Serialize;

use super::{kernel_file, sysctl};
use crate::{cgroup::Parent, ring};

/// What a sleeping container costs, its init and the kernel's objects included.
const BYTES_EACH: u64 = 1200 << 10;
const TASKS_EACH: u64 = 2;
const FILES_EACH: u64 = 12;
const MEMORY_CGROUPS: u64 = 65_535;
const NAMESPACES: [&str; 6] = ["cgroup", "ipc", "mnt", "net", "pid", "uts"];
/// "No limit" is spelled as a number near 2^63.
const UNLIMITED: u64 = 1 << 60;

#[derive(Serialize)]
pub struct Ceiling {
    pub name: String,
    /// In containers.
    pub room: u64,
    pub limit: u64,
    pub used: u64,
    pub remedy: &'static str,
}

fn ceiling(name: &str, limit: u64, used: u64, each: u64, remedy: &'static str) -> Option<Ceiling> {
    (limit < UNLIMITED).then(|| Ceiling {
        name: name.into(),
        room: limit.saturating_sub(used) / each,
        limit,
        used,
        remedy,
    })
}

fn setting(name: &str, used: Option<u64>, each: u64) -> Option<Ceiling> {
    ceiling(name, sysctl(name)?, used?, each, "raise this sysctl")
}

/// The nearest first. One that cannot be read is left out.
pub async fn ceilings(cgroups: Option<&Parent>) -> Vec<Ceiling> {
    let tasks =
        word("/proc/loadavg", "", 3).and_then(|counts| counts.split_once('/')?.1.parse().ok());
    let files = number("/proc/sys/fs/file-nr", "", 0);
    let namespaces = NAMESPACES.iter().filter_map(|kind| {
        setting(
            &format!("user.max_{kind}_namespaces"),
            count_namespaces(kind),
            1,
        )
    });
    let mut all = Vec::from_iter(namespaces.min_by_key(|ceiling| ceiling.room));
    let of_the_host = [
        memory(),
        memory_cgroups().await,
        setting("kernel.pid_max", tasks, TASKS_EACH),
        setting("kernel.threads-max", tasks, TASKS_EACH),
        setting("fs.file-max", files, FILES_EACH),
    ];
    all.extend(of_the_host.into_iter().flatten());
    for cgroup in cgroups
        .into_iter()
        .flat_map(Parent::paths)
        .flat_map(Path::ancestors)
    {
        all.extend(limits_of(cgroup).await);
    }
    all.sort_by_key(|ceiling| ceiling.room);
    all
}

/// A word of the first line that begins with `start`.
fn word(path: &str, start: &str, index: usize) -> Option<String> {
    let text = kernel_file(path)?;
    let line = text.lines().find(|line| line.starts_with(start))?;
    line.split_whitespace().nth(index).map(String::from)
}

fn number(path: &str, start: &str, index: usize) -> Option<u64> {
    word(path, start, index)?.parse().ok()
}

fn memory() -> Option<Ceiling> {
    let [total, available] =
        ["MemTotal:", "MemAvailable:"].map(|name| number("/proc/meminfo", name, 1));
    let (total, used) = (total? << 10, total?.saturating_sub(available?) << 10);
    ceiling("memory", total, used, BYTES_EACH, "free or add memory")
}

async fn control(cgroup: &Path, file: &str) -> Option<String> {
    ring::read_file(rustix::fs::CWD, cgroup.join(file))
        .await
        .ok()
}

/// The sum of these fields of a control file.
fn sum(text: &str, fields: &[&str]) -> u64 {
    let pairs = text.lines().filter_map(|line| line.split_once(' '));
    let wanted = pairs.filter(|(name, _)| fields.contains(name));
    wanted
        .filter_map(|(_, value)| value.parse::<u64>().ok())
        .sum()
}

async fn memory_cgroups() -> Option<Ceiling> {
    let used = match control(Path::new("/sys/fs/cgroup"), "cgroup.stat").await {
        Some(stat) => sum(&stat, &["nr_descendants", "nr_dying_descendants"]),
        None => number("/proc/cgroups", "memory", 2)?,
    };
    let remedy = "dying ones count until their cache goes: sysctl vm.drop_caches=3";
    ceiling("memory cgroups", MEMORY_CGROUPS, used, 1, remedy)
}

/// What the cgroup of whoever started sortie allows.
async fn limits_of(cgroup: &Path) -> Vec<Ceiling> {
    let read = async |file| control(cgroup, file).await?.trim().parse::<u64>().ok();
    let mut found = Vec::new();
    for (limit, usage, each, cache) in [
        ("pids.max", "pids.current", TASKS_EACH, None),
        (
            "memory.max",
            "memory.current",
            BYTES_EACH,
            Some(["active_file", "inactive_file"]),
        ),
        (
            "memory.limit_in_bytes",
            "memory.usage_in_bytes",
            BYTES_EACH,
            Some(["total_active_file", "total_inactive_file"]),
        ),
    ] {
        let (Some(most), Some(mut used)) = (read(limit).await, read(usage).await) else {
            continue;
        };
        if let (Some(fields), Some(stat)) = (cache, control(cgroup, "memory.stat").await) {
            used = used.saturating_sub(sum(&stat, &fields));
        }
        let name = cgroup.join(limit).display().to_string();
        found.extend(ceiling(
            &name,
            most,
            used,
            each,
            "raise it, or choose another --cgroup-parent",
        ));
    }
    found
}

/// Those that have a process in them; the kernel does not tell its own count.
fn count_namespaces(kind: &str) -> Option<u64> {
    let processes = fs::read_dir("/proc").ok()?.flatten();
    let links =
        processes.filter_map(|process| fs::read_link(process.path().join("ns").join(kind)).ok());
    Some(links.collect::<HashSet<_>>().len() as u64)
}
