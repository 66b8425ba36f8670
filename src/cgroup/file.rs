//! Control files and their directories. Reads go through the ring; writes are short and inline.

use std::{
    io::{self, ErrorKind},
    os::fd::{AsFd, OwnedFd},
    path::{Path, PathBuf},
};

use rustix::{
    fs::{Access, AtFlags, CWD, Mode, OFlags},
    io::retry_on_intr,
};

use crate::ring::{self, shortage};

pub fn open(path: &Path, flags: OFlags) -> io::Result<OwnedFd> {
    let flags = flags | OFlags::CLOEXEC;
    Ok(rustix::fs::open(path, flags, Mode::empty())?)
}

pub async fn read(path: &Path) -> io::Result<String> {
    ring::read_file(CWD, path).await
}

/// `None` also for `max`.
pub async fn read_number(path: &Path) -> Option<u64> {
    number(&read(path).await.ok()?)
}

/// The processes directly in `directory`. Those of other PID namespaces read as 0 on v2.
pub async fn read_pids(directory: &Path) -> io::Result<Vec<i32>> {
    let text = read(&directory.join("cgroup.procs")).await?;
    Ok(text.lines().filter_map(|pid| pid.parse().ok()).collect())
}

pub fn write(path: &Path, value: &str) -> io::Result<()> {
    write_to(open(path, OFlags::WRONLY)?, value)
}

/// The kernel takes a value in one write or not at all.
pub fn write_to(file: impl AsFd, value: &str) -> io::Result<()> {
    retry_on_intr(|| rustix::io::write(&file, value.as_bytes()))?;
    Ok(())
}

/// Whether it was made, as opposed to being there already.
pub fn mkdir(path: &Path) -> io::Result<bool> {
    match retry_on_intr(|| rustix::fs::mkdir(path, Mode::from_raw_mode(0o755))) {
        Ok(()) => Ok(true),
        Err(rustix::io::Errno::EXIST) => Ok(false),
        Err(error) => Err(error.into()),
    }
}

/// Gone means done.
pub fn rmdir(path: &Path) -> io::Result<()> {
    match retry_on_intr(|| rustix::fs::rmdir(path)).map_err(io::Error::from) {
        Err(error) if is_gone(&error) => Ok(()),
        result => result,
    }
}

/// A file that was open when its cgroup was removed gives `ENODEV`.
pub fn is_gone(error: &io::Error) -> bool {
    error.kind() == ErrorKind::NotFound || error.raw_os_error() == Some(libc::ENODEV)
}

pub fn is_writable(path: &Path) -> bool {
    rustix::fs::accessat(CWD, path, Access::WRITE_OK, AtFlags::EACCESS).is_ok()
}

/// The cgroups directly below `directory`; none if it is gone. Only a shortage is an error.
pub fn children(directory: &Path) -> io::Result<Vec<PathBuf>> {
    let entries = shortage::apart(std::fs::read_dir(directory))?;
    let cgroups = (entries.into_iter().flatten().flatten())
        .filter(|entry| entry.file_type().is_ok_and(|kind| kind.is_dir()));
    Ok(cgroups.map(|entry| entry.path()).collect())
}

/// `directory` and every cgroup below it, each before its children.
pub fn subtree(directory: PathBuf) -> io::Result<Vec<PathBuf>> {
    let mut found = vec![directory];
    let mut next = 0;
    while let Some(directory) = found.get(next) {
        found.extend(children(directory)?);
        next += 1;
    }
    Ok(found)
}

pub fn number(text: &str) -> Option<u64> {
    text.trim().parse().ok()
}

/// The lines of a file such as `memory.stat`.
pub fn fields(text: &str) -> impl Iterator<Item = (&str, u64)> {
    text.lines().filter_map(|line| {
        let (key, value) = line.split_once(' ')?;
        Some((key, number(value)?))
    })
}

pub fn field(text: &str, key: &str) -> Option<u64> {
    fields(text).find_map(|(name, value)| (name == key).then_some(value))
}
