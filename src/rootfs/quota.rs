//! A hard stop for `limits.disk`, where the file system has project quotas.
//!
//! It ends a fast writer between two checks, and sees files that have no name. It does not replace
//! the walk, because the owner of a file may move it to another project.

use std::{
    fs::File,
    io,
    os::{fd::AsFd, unix::fs::MetadataExt},
    path::Path,
};

use super::scratch::{SANDBOX, TMP};
use crate::{
    spec::blueprint::{UPPER, WORK},
    sys::quota,
};

/// Above the projects that people number by hand.
const FIRST_PROJECT: u32 = 1 << 31;
/// Lets a job get past its limit, which is what gives it the verdict.
const MARGIN_BYTES: u64 = 1 << 20;

/// The inode of a container's directory is a number that no other container has, in any engine.
fn project_of(dir: &Path) -> io::Result<(File, u32)> {
    let dir = File::open(dir)?;
    let inode = u32::try_from(dir.metadata()?.ino()).ok();
    let project = inode.and_then(|inode| inode.checked_add(FIRST_PROJECT));
    let project = project.filter(|&project| project != u32::MAX);
    Ok((dir, project.ok_or(io::ErrorKind::Unsupported)?))
}

fn set(dir: &Path, limit: Option<u64>) -> io::Result<u32> {
    let (dir, project) = project_of(dir)?;
    let bytes = limit.map_or(0, |limit| limit.saturating_add(MARGIN_BYTES));
    quota::set_limit(dir.as_fd(), project, bytes).map(|()| project)
}

/// Sets the limit of the container in `dir`, or lifts it. Returns its project, if it can have one.
pub fn limit(dir: &Path, limit: Option<u64>) -> Option<u32> {
    set(dir, limit).ok()
}

/// Puts a new container's directories in its project, before anything is mounted over them.
pub fn assign(dir: &Path, scratch: &Path, project: u32) {
    for path in [TMP, UPPER, WORK]
        .map(|name| scratch.join(name))
        .into_iter()
        .chain([dir.join(SANDBOX)])
    {
        let _ = File::open(path).and_then(|file| quota::assign(file.as_fd(), project));
    }
}

/// 0 without a quota.
pub fn usage(dir: &Path) -> u64 {
    let usage = project_of(dir).and_then(|(dir, project)| quota::usage(dir.as_fd(), project));
    usage.unwrap_or(0)
}
