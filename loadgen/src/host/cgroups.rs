//! Finds, counts and makes cgroups, on either version.

use std::{
    fs,
    path::{Path, PathBuf},
};

use anyhow::{Context, Result};

use super::{field, numbers, read};

pub const MOUNT: &str = "/sys/fs/cgroup";

pub fn is_v2() -> bool {
    Path::new(MOUNT).join("cgroup.controllers").exists()
}

pub fn mode() -> &'static str {
    match Path::new(MOUNT).join("unified/cgroup.procs").exists() {
        _ if is_v2() => "v2",
        true => "hybrid",
        false => "v1",
    }
}

/// The directory of the cgroup that governs `controller` for a process, given by pid or as `self`.
pub fn of(process: &str, controller: &str) -> Result<PathBuf> {
    let wanted = if is_v2() { "" } else { controller };
    let memberships = read(format!("/proc/{process}/cgroup"));
    let found = memberships.lines().find_map(|line| {
        let (controllers, path) = line.split_once(':')?.1.split_once(':')?;
        let governs = controllers.split(',').any(|name| name == wanted);
        governs.then(|| {
            Path::new(MOUNT)
                .join(controllers)
                .join(path.trim_start_matches('/'))
        })
    });
    found.with_context(|| format!("process {process} has no {controller} cgroup"))
}

/// Where loadgen may make cgroups with `controller`: under its own on v1. On v2 a cgroup with
/// processes gives its children no controllers, so it is the nearest ancestor that does.
pub fn parent_for(controller: &str) -> Result<PathBuf> {
    let own = of("self", controller)?;
    if !is_v2() {
        return Ok(own);
    }
    let delegates = |dir: &&Path| {
        let given = read(dir.join("cgroup.subtree_control"));
        given.split_whitespace().any(|name| name == controller)
    };
    let parent = own.ancestors().find(delegates).map(Path::to_owned);
    parent.with_context(|| format!("no cgroup above loadgen delegates the {controller} controller"))
}

pub fn write(dir: &Path, file: &str, value: &str) -> Result<()> {
    fs::write(dir.join(file), value)
        .with_context(|| format!("cannot write {value} to {}/{file}", dir.display()))
}

/// A cgroup that is removed when dropped.
pub struct Owned(PathBuf);

impl Owned {
    pub fn create(dir: PathBuf) -> Result<Self> {
        fs::create_dir(&dir).with_context(|| format!("cannot create {}", dir.display()))?;
        Ok(Self(dir))
    }

    pub fn path(&self) -> &Path {
        &self.0
    }
}

impl Drop for Owned {
    fn drop(&mut self) {
        // If it stays, the check for leaks names it.
        let _ = fs::remove_dir(&self.0);
    }
}

/// Every cgroup that can be seen, in all hierarchies.
pub fn all() -> Vec<PathBuf> {
    let mut found = vec![PathBuf::from(MOUNT)];
    let mut next = 0;
    while let Some(dir) = found.get(next) {
        let entries = fs::read_dir(dir).into_iter().flatten().flatten();
        let children = entries.filter(|entry| entry.file_type().is_ok_and(|kind| kind.is_dir()));
        found.extend(children.map(|entry| entry.path()));
        next += 1;
    }
    found
}

/// How many memory cgroups the kernel holds, those that are removed but still dying included.
pub fn held() -> u64 {
    if is_v2() {
        let stat = read(Path::new(MOUNT).join("cgroup.stat"));
        return field(&stat, "nr_descendants") + field(&stat, "nr_dying_descendants");
    }
    numbers(&read("/proc/cgroups"), "memory")
        .nth(1)
        .unwrap_or(0)
}
