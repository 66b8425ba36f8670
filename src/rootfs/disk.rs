//! How much a container keeps on disk.

use std::{
    collections::HashSet,
    ffi::CStr,
    io,
    os::fd::BorrowedFd,
    path::{Path, PathBuf},
    time::Duration,
};

use rustix::{
    fs::{self, AtFlags, CWD, FileType, Mode, Statx, StatxFlags, StatxTimestamp},
    io::{Errno, Result},
};

use super::{
    quota,
    scratch::{SANDBOX, TMP, holds_upper},
    tree::{self, Visitor},
};
use crate::{
    ring::shortage,
    spec::blueprint::{UPPER, WORK},
};

pub(super) const BLOCK_BYTES: u64 = 512;

/// Amounts are bytes and then files. Times count from the epoch.
#[derive(Clone, Copy, Debug, Default)]
pub struct Footprint {
    pub used: [u64; 2],
    /// The part of that in files which were made after the time that was asked about.
    pub new: [u64; 2],
    /// When any of it was last changed.
    pub changed: Duration,
}

impl Footprint {
    /// Of a `file` that has `amounts`.
    pub(super) fn of(file: &Statx, amounts: [u64; 2], since: Duration) -> Self {
        Self {
            used: amounts,
            new: if birth(file) >= since {
                amounts
            } else {
                [0; 2]
            },
            changed: time(file.stx_ctime),
        }
    }

    pub fn add(&mut self, other: Self) {
        for kind in 0..2 {
            self.used[kind] += other.used[kind];
            self.new[kind] += other.new[kind];
        }
        self.changed = self.changed.max(other.changed);
    }
}

fn time(stamp: StatxTimestamp) -> Duration {
    Duration::new(stamp.tv_sec.max(0) as u64, stamp.tv_nsec)
}

/// Some file systems know only the last change.
pub(super) fn birth(file: &Statx) -> Duration {
    match file.stx_mask & StatxFlags::BTIME.bits() {
        0 => time(file.stx_ctime),
        _ => time(file.stx_btime),
    }
}

#[derive(Default)]
struct Counter {
    found: Footprint,
    /// See [`Footprint::new`].
    since: Duration,
    /// Inodes that may be met again: by another hard link, or through another descriptor.
    seen: HashSet<u64>,
}

impl Counter {
    fn count(&mut self, file: &Statx, blocks: u64) {
        let amounts = [blocks * BLOCK_BYTES, 1];
        self.found.add(Footprint::of(file, amounts, self.since));
    }

    /// An empty file counts as a block, or a job could use up the inodes for free.
    fn add(&mut self, file: &Statx) {
        if file.stx_nlink == 1 || self.seen.insert(file.stx_ino) {
            self.count(file, file.stx_blocks.max(1));
        }
    }

    /// Adds the files without a name that the processes below `root` hold open at its own `places`.
    fn add_open(&mut self, root: &Path, places: impl Iterator<Item = &'static str>) {
        let mounts = places.flat_map(|place| stat(CWD, root.join(place), AtFlags::empty()));
        let mounts: Vec<u64> = mounts.map(|place| place.stx_mnt_id).collect();
        for (_, file) in open_files(root) {
            if file.stx_nlink == 0 && mounts.contains(&file.stx_mnt_id) {
                self.add(&file);
            }
        }
    }
}

pub(super) fn stat(
    parent: BorrowedFd,
    name: impl rustix::path::Arg,
    flags: AtFlags,
) -> Result<Statx> {
    let wanted = StatxFlags::BASIC_STATS | StatxFlags::MNT_ID | StatxFlags::BTIME;
    fs::statx(parent, name, flags | AtFlags::STATX_DONT_SYNC, wanted)
}

impl Visitor for Counter {
    const NEEDS: Mode = Mode::RUSR.union(Mode::XUSR);
    const RESTORES: bool = true;

    fn file(&mut self, parent: BorrowedFd, name: &CStr) -> Result<()> {
        let file = stat(parent, name, AtFlags::SYMLINK_NOFOLLOW)?;
        if FileType::from_raw_mode(file.stx_mode.into()) == FileType::Directory {
            return Err(Errno::ISDIR);
        }
        self.add(&file);
        Ok(())
    }

    fn directory(&mut self, parent: BorrowedFd, name: &CStr) -> Result<()> {
        let folder = stat(parent, name, AtFlags::SYMLINK_NOFOLLOW)?;
        self.count(&folder, folder.stx_blocks);
        Ok(())
    }
}

/// The bytes of all that is in `path`, mounts aside. For a blocking thread.
pub fn tree_usage(path: &Path) -> u64 {
    let mut counter = Counter::default();
    let _ = tree::walk(path, &mut counter);
    counter.found.used[0]
}

/// The bytes in the sandbox of the container in `dir`, and in its `/tmp` and its writable layer. With
/// the `pid` of its first process, also those that have no name on the host. For a blocking thread.
/// It fails only of a shortage.
pub fn disk_usage(dir: &Path, scratch: &Path, pid: Option<i32>) -> io::Result<u64> {
    let mut counter = Counter::default();
    for path in [dir.join(SANDBOX), scratch.join(TMP), scratch.join(UPPER)] {
        // The tree changes under the walk. What one check misses, the next one sees.
        let walked = tree::walk(&path, &mut counter);
        let _ = shortage::apart(walked.map_err(io::Error::from))?;
    }
    if let Some(pid) = pid {
        let root = PathBuf::from(format!("/proc/{pid}/root/"));
        let layer = scratch.join(WORK).exists();
        let in_memory = layer && !holds_upper(dir);
        if in_memory && let Ok(tmpfs) = fs::statvfs(&root) {
            counter.found.used[0] += tmpfs.f_blocks.saturating_sub(tmpfs.f_bfree) * tmpfs.f_frsize;
        }
        let own = (!in_memory).then_some(TMP).into_iter();
        let places = own
            .chain([SANDBOX])
            .chain((layer && !in_memory).then_some("."));
        counter.add_open(&root, places);
    }
    Ok(counter.found.used[0].max(quota::usage(dir)))
}

/// All that a container has in `dir` and `scratch`, its logs included. For a blocking thread.
pub fn footprint(dir: &Path, scratch: &Path, pid: Option<i32>, since: Duration) -> Footprint {
    let mut counter = Counter {
        since,
        ..Counter::default()
    };
    for path in [dir].into_iter().chain((scratch != dir).then_some(scratch)) {
        let _ = tree::walk(path, &mut counter);
    }
    if let Some(pid) = pid {
        let own: &[_] = if scratch.join(WORK).exists() && !holds_upper(dir) {
            &[SANDBOX]
        } else {
            &[SANDBOX, TMP, "."]
        };
        counter.add_open(format!("/proc/{pid}/root/").as_ref(), own.iter().copied());
    }
    counter.found
}

fn entries(path: PathBuf) -> impl Iterator<Item = PathBuf> {
    let entries = std::fs::read_dir(path).into_iter().flatten().flatten();
    entries.map(|entry| entry.path())
}

/// The folders of a container's processes. Its own procfs lists them and no others.
pub(super) fn processes(root: &Path) -> impl Iterator<Item = PathBuf> + use<> {
    let is_number = |name: &std::ffi::OsStr| name.as_encoded_bytes()[0].is_ascii_digit();
    entries(root.join("proc")).filter(move |path| path.file_name().is_some_and(is_number))
}

/// What the processes of a container hold open, each with the link of its descriptor.
pub(super) fn open_files(root: &Path) -> impl Iterator<Item = (PathBuf, Statx)> + use<> {
    let descriptors = processes(root).flat_map(|process| entries(process.join("fd")));
    descriptors.filter_map(|link| {
        let file = stat(CWD, &link, AtFlags::empty()).ok()?;
        Some((link, file))
    })
}
