//! The cgroup under which one test's containers live, in every hierarchy.

use std::{
    fs,
    path::{Path, PathBuf},
};

const ROOT: &str = "/sys/fs/cgroup";

/// Whether the controllers are on cgroup v2. A hybrid host counts as v1.
pub fn cgroup_v2() -> bool {
    Path::new(ROOT).join("cgroup.controllers").exists()
}

/// The mount point of each hierarchy.
pub fn hierarchies() -> Vec<PathBuf> {
    match cgroup_v2() {
        true => vec![ROOT.into()],
        false => folders(Path::new(ROOT)),
    }
}

pub(super) fn folders(parent: &Path) -> Vec<PathBuf> {
    let entries = fs::read_dir(parent).into_iter().flatten().flatten();
    let folders = entries.filter(|entry| entry.file_type().is_ok_and(|kind| kind.is_dir()));
    folders.map(|entry| entry.path()).collect()
}

/// Every cgroup below `parent`, the deepest first.
pub(super) fn descendants(parent: &Path) -> Vec<PathBuf> {
    let with_children = |child: PathBuf| descendants(&child).into_iter().chain([child]);
    folders(parent)
        .into_iter()
        .flat_map(with_children)
        .collect()
}

pub(super) fn create(cgroup: &Path) {
    fs::create_dir(cgroup).unwrap_or_else(|error| panic!("cannot make {cgroup:?}: {error}"));
    // On v1 a new cpuset is empty, and takes no process.
    for file in ["cpuset.cpus", "cpuset.mems"] {
        if let (false, Ok(value)) = (cgroup_v2(), fs::read(cgroup.with_file_name(file))) {
            fs::write(cgroup.join(file), value).unwrap();
        }
    }
}

/// One attempt; true if all of it is gone.
pub(super) fn remove(cgroup: &Path) -> bool {
    for each in descendants(cgroup).into_iter().chain([cgroup.into()]) {
        if each.join("freezer.state").exists() {
            let _ = fs::write(each.join("freezer.state"), "THAWED");
        }
        let _ = fs::remove_dir(each);
    }
    !cgroup.exists()
}
