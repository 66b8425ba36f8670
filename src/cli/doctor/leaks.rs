//! What belongs to this directory and to no engine any more. Each thing is seen first and its
//! owner looked up second, since an owner comes before what it owns and goes after it.
//!
//! Namespaces are not listed by themselves: sortie pins none, so they go with the processes of a
//! leaked cgroup.

use std::{
    fmt, fs,
    os::unix::fs::MetadataExt,
    path::{Path, PathBuf},
    time::{Duration, SystemTime},
};

use rustix::mount::{UnmountFlags, unmount};
use serde::Serialize;

use super::kernel_file;
use crate::{
    cgroup::{Parent, Tree},
    cli::{Error, Result, sweep},
    journal::{Directory, EngineDirectory, EngineName, Lookup, Role},
    rootfs::remove_tree,
    spec::Id,
};

const CGROUP_TIMEOUT: Duration = Duration::from_secs(10);
/// A folder that has no owner for this long is not in the middle of being claimed or removed.
const SETTLED: Duration = Duration::from_secs(60);

/// In the order of repair.
#[derive(Clone, Copy, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum Kind {
    /// Of a `run` or `batch` that was killed, with all that its journal names.
    Engine,
    Cgroup,
    Mount,
    Sandbox,
}

impl fmt::Display for Kind {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        self.serialize(f)
    }
}

#[derive(Serialize)]
pub struct Leak {
    pub kind: Kind,
    pub path: PathBuf,
    pub repaired: bool,
    /// Why the repair failed.
    pub error: Option<String>,
}

pub fn is_dead(directory: &Directory, name: &EngineName) -> bool {
    matches!(EngineDirectory::take_existing(directory, name), Ok(Some(_)))
}

pub fn find(directory: &Directory, parent: &Parent) -> Vec<Leak> {
    let of = |kind, paths: Vec<PathBuf>| {
        let repaired = false;
        let error = None;
        paths.into_iter().map(move |path| Leak {
            kind,
            path,
            repaired,
            error: error.clone(),
        })
    };
    of(Kind::Engine, engines(directory))
        .chain(of(Kind::Cgroup, cgroups(directory, parent)))
        .chain(of(Kind::Mount, mounts(directory)))
        .chain(of(Kind::Sandbox, sandboxes(directory)))
        .collect()
}

fn engines(directory: &Directory) -> Vec<PathBuf> {
    let mut names = directory.engines().unwrap_or_default();
    names.retain(|name| name.role() == Role::Foreground && is_dead(directory, name));
    names.iter().map(|name| directory.engine(name)).collect()
}

fn cgroups(directory: &Directory, parent: &Parent) -> Vec<PathBuf> {
    let prefix = directory.cgroup_prefix();
    let has_no_seat = |tree: &String| {
        let name = tree[prefix.len()..].parse();
        name.is_ok_and(|name| !directory.engine(&name).exists())
    };
    let somewhere = |tree: String| {
        parent
            .paths()
            .map(|top| top.join(&tree))
            .find(|folder| folder.exists())
    };
    let trees = parent.children(&prefix).into_iter();
    trees.filter(has_no_seat).filter_map(somewhere).collect()
}

/// Whether an engine, alive or yet to be recovered, answers for the container.
fn is_owned(directory: &Directory, id: &Id) -> bool {
    match directory.lookup(id) {
        Ok(Lookup::Live(Some(owner))) => directory.engine(&owner).exists(),
        Ok(Lookup::Live(None)) => !is_abandoned(directory, &directory.container(id)),
        Ok(_) => false,
        // A repair must spare what it cannot judge.
        Err(_) => true,
    }
}

fn is_abandoned(directory: &Directory, folder: &Path) -> bool {
    let changed = fs::symlink_metadata(folder).map(|folder| folder.ctime().unsigned_abs());
    let changed = changed.map(|seconds| SystemTime::UNIX_EPOCH + Duration::from_secs(seconds));
    changed.is_ok_and(|time| {
        time.elapsed().is_ok_and(|age| age > SETTLED)
            || directory.engines().is_ok_and(|all| all.is_empty())
    })
}

/// Containers mount in namespaces of their own, so any mount in a dead one's folder is left over.
fn mounts(directory: &Directory) -> Vec<PathBuf> {
    let is_leaked = |target: &PathBuf| {
        let inside = target
            .strip_prefix(directory.path())
            .unwrap_or(Path::new(""));
        let mut parts = inside.iter().filter_map(|part| part.to_str());
        match (parts.next(), parts.next().map(str::parse)) {
            (Some("containers"), Some(Ok(id))) => !is_owned(directory, &id),
            (Some("trash"), Some(_)) => true,
            _ => false,
        }
    };
    let table = kernel_file("/proc/self/mountinfo").unwrap_or_default();
    let targets = table
        .lines()
        .rev()
        .filter_map(|line| line.split(' ').nth(4));
    targets
        .map(crate::cgroup::unescape)
        .filter(is_leaked)
        .collect()
}

fn sandboxes(directory: &Directory) -> Vec<PathBuf> {
    let is_live = |id: &Id| matches!(directory.lookup(id), Ok(Lookup::Live(_)));
    let stored = directory.scan().into_iter().flatten();
    let live = stored.filter_map(|(id, found)| matches!(found, Ok(Lookup::Live(_))).then_some(id));
    let orphans = live.filter(|id| !is_owned(directory, id) && is_live(id));
    let mut folders = directory.discarded().unwrap_or_default();
    folders.retain(|folder| is_abandoned(directory, folder));
    folders.extend(orphans.map(|id| directory.container(&id)));
    folders
}

pub async fn repair(leaks: &mut [Leak], directory: &Directory, parent: &Parent) {
    sweep(directory).await;
    for leak in leaks {
        leak.error = remove(leak, parent)
            .await
            .err()
            .map(|error| error.to_string());
        leak.repaired = leak.error.is_none();
    }
}

async fn remove(Leak { kind, path, .. }: &Leak, parent: &Parent) -> Result {
    let removed = match kind {
        _ if !path.exists() => Ok(()),
        Kind::Engine => return Err("its cleanup is blocked, and sortie ls says on what".into()),
        Kind::Cgroup => {
            let name = path.file_name().unwrap_or_default().to_string_lossy();
            return Ok(Tree::new(parent, &name, false)
                .remove(CGROUP_TIMEOUT)
                .await?);
        }
        Kind::Mount => {
            unmount(path, UnmountFlags::DETACH | UnmountFlags::NOFOLLOW).map_err(Into::into)
        }

        Kind::Sandbox => remove_tree(path),
    };
    removed.map_err(|error| Error::io("cannot remove it", error))
}
