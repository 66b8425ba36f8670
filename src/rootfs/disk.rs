//! How much a container keeps on disk.

use std::{
    collections::HashSet,
    ffi::CStr,
    io,
    os::fd::BorrowedFd,
    path::{Path, PathBuf},
};

use rustix::{
    fs::{self, AtFlags, CWD, FileType, Mode, Statx, StatxFlags},
    io::{Errno, Result},
    time::{ClockId, clock_gettime},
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

const BLOCK_BYTES: u64 = 512;
/// A file that was changed so recently is being written.
const WRITING_SECONDS: i64 = 2;

#[derive(Clone, Copy, Debug, Default)]
pub struct Footprint {
    pub bytes: u64,
    pub files: u64,
}

#[derive(Default)]
struct Counter {
    bytes: u64,
    files: u64,
    /// Inodes that may be met again: by another hard link, or through another descriptor.
    seen: HashSet<u64>,
}

impl Counter {
    /// An empty file counts as a block, or a job could use up the inodes for free.
    fn add(&mut self, file: &Statx) {
        if file.stx_nlink == 1 || self.seen.insert(file.stx_ino) {
            self.bytes += file.stx_blocks.max(1) * BLOCK_BYTES;
            self.files += 1;
        }
    }

    /// Adds files that the processes below `root` hold open: those at its own `places` that have no
    /// name, and those in volumes on `device` that they are writing to.
    fn add_open(
        &mut self,
        root: &Path,
        places: impl Iterator<Item = &'static str>,
        device: Option<(u32, u32)>,
    ) {
        let mounts = places.flat_map(|place| stat(CWD, root.join(place), AtFlags::empty()));
        let mounts: Vec<u64> = mounts.map(|place| place.stx_mnt_id).collect();
        let lately = clock_gettime(ClockId::Realtime).tv_sec - WRITING_SECONDS;
        for (descriptor, mut file) in open_files(root) {
            let is_written = || {
                Some((file.stx_dev_major, file.stx_dev_minor)) == device
&& FileType::from_raw_mode(file.stx_mode.into()) == FileType::RegularFile
&& file.stx_mtime.tv_sec >= lately
// The mode of the link is that of the descriptor.
&& descriptor.symlink_metadata().is_ok_and(|link| !link.permissions().readonly())
            };
            let counts = match mounts.contains(&file.stx_mnt_id) {
                true => file.stx_nlink == 0,
                false => is_written(),
            };
            if counts {
                // So that it counts once, however many descriptors it has.
                file.stx_nlink = 0;
                self.add(&file);
            }
        }
    }
}

fn stat(parent: BorrowedFd, name: impl rustix::path::Arg, flags: AtFlags) -> Result<Statx> {
    let wanted = StatxFlags::BASIC_STATS | StatxFlags::MNT_ID;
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
        self.bytes += stat(parent, name, AtFlags::SYMLINK_NOFOLLOW)?.stx_blocks * BLOCK_BYTES;
        self.files += 1;
        Ok(())
    }
}

/// The bytes of all that is in `path`, mounts aside. For a blocking thread.
pub fn tree_usage(path: &Path) -> u64 {
    let mut counter = Counter::default();
    let _ = tree::walk(path, &mut counter);
    counter.bytes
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
            counter.bytes += tmpfs.f_blocks.saturating_sub(tmpfs.f_bfree) * tmpfs.f_frsize;
        }
        let own = (!in_memory).then_some(TMP).into_iter();
        let places = own
            .chain([SANDBOX])
            .chain((layer && !in_memory).then_some("."));
        counter.add_open(&root, places, None);
    }
    Ok(counter.bytes.max(quota::usage(dir)))
}

/// All that a container has on the file system of `dir`, its logs included. For a blocking thread.
pub fn footprint(dir: &Path, scratch: &Path, pid: Option<i32>) -> Footprint {
    let mut counter = Counter::default();
    for path in [dir].into_iter().chain((scratch != dir).then_some(scratch)) {
        let _ = tree::walk(path, &mut counter);
    }
    if let Some(pid) = pid {
        let own: &[_] = if scratch.join(WORK).exists() && !holds_upper(dir) {
            &[SANDBOX]
        } else {
            &[SANDBOX, TMP, "."]
        };
        let device = stat(CWD, dir, AtFlags::empty())
            .ok()
            .map(|folder| (folder.stx_dev_major, folder.stx_dev_minor));
        counter.add_open(
            format!("/proc/{pid}/root/").as_ref(),
            own.iter().copied(),
            device,
        );
    }
    Footprint {
        bytes: counter.bytes,
        files: counter.files,
    }
}

/// What the processes of a container hold open. Its own procfs lists them and no others.
fn open_files(root: &Path) -> impl Iterator<Item = (PathBuf, Statx)> {
    let entries = |path: PathBuf| std::fs::read_dir(path).into_iter().flatten().flatten();
    entries(root.join("proc"))
        .filter(|entry| entry.file_name().as_encoded_bytes()[0].is_ascii_digit())
        .flat_map(move |process| entries(process.path().join("fd")))
        .map(|descriptor| descriptor.path())
        .filter_map(|path| {
            stat(CWD, &path, AtFlags::empty())
                .ok()
                .map(|file| (path, file))
        })
}
