//! `tmpcopyup`: fills a new tmpfs with what it covers. No link is followed.

use std::{ffi::CStr, mem::MaybeUninit, os::fd::OwnedFd};

use rustix::{
    fs::{
        AtFlags, FileType, Gid, Mode, OFlags, RawDir, Stat, Uid, chmodat, chownat, fstat, mkdirat,
        mknodat, openat, readlinkat_raw, sendfile, statat, symlinkat,
    },
    io::{Errno, Result},
};

/// Each level takes a buffer of the child's stack.
const MAX_DEPTH: usize = 48;

/// The directory `name` in `above`, for reading.
pub fn open_directory(above: &OwnedFd, name: &CStr) -> Result<OwnedFd> {
    let flags = OFlags::DIRECTORY | OFlags::NOFOLLOW | OFlags::CLOEXEC;
    openat(above, name, flags, Mode::empty())
}

pub fn copy(from: &OwnedFd, to: &OwnedFd) -> Result<()> {
    copy_directory(from, to, MAX_DEPTH)
}

fn copy_directory(from: &OwnedFd, to: &OwnedFd, depth: usize) -> Result<()> {
    let depth = depth.checked_sub(1).ok_or(Errno::LOOP)?;
    let mut buffer = [MaybeUninit::uninit(); 1024];
    let mut entries = RawDir::new(from, &mut buffer);
    while let Some(entry) = entries.next() {
        let entry = entry?;
        let name = entry.file_name();
        if name == c"." || name == c".." {
            continue;
        }
        let stat = statat(from, name, AtFlags::SYMLINK_NOFOLLOW)?;
        let kind = FileType::from_raw_mode(stat.st_mode);
        match kind {
            FileType::Directory => {
                mkdirat(to, name, Mode::RWXU)?;
                copy_directory(
                    &open_directory(from, name)?,
                    &open_directory(to, name)?,
                    depth,
                )?;
            }
            FileType::RegularFile => copy_file(from, to, name)?,
            FileType::Symlink => copy_link(from, to, name)?,
            FileType::Fifo => mknodat(to, name, kind, Mode::empty(), 0)?,
            _ => continue,
        }
        copy_owner_and_mode(&stat, to, name)?;
    }
    Ok(())
}

fn copy_file(from: &OwnedFd, to: &OwnedFd, name: &CStr) -> Result<()> {
    let flags = OFlags::NOFOLLOW | OFlags::NONBLOCK | OFlags::NOCTTY | OFlags::CLOEXEC;
    let source = openat(from, name, flags, Mode::empty())?;
    if FileType::from_raw_mode(fstat(&source)?.st_mode) != FileType::RegularFile {
        return Err(Errno::STALE);
    }
    let flags = OFlags::WRONLY | OFlags::CREATE | OFlags::EXCL | OFlags::CLOEXEC;
    let target = openat(to, name, flags, Mode::empty())?;
    while sendfile(&target, &source, None, 1 << 30)? > 0 {}
    Ok(())
}

/// Not inlined, to keep its buffer out of the recursion.
#[inline(never)]
fn copy_link(from: &OwnedFd, to: &OwnedFd, name: &CStr) -> Result<()> {
    let mut target = [0; 4097];
    readlinkat_raw(from, name, &mut target[..4096])?;
    symlinkat(
        CStr::from_bytes_until_nul(&target).map_err(|_| Errno::INVAL)?,
        to,
        name,
    )
}

fn copy_owner_and_mode(stat: &Stat, to: &OwnedFd, name: &CStr) -> Result<()> {
    let uid = Uid::from_raw_unchecked(stat.st_uid);
    let gid = Gid::from_raw_unchecked(stat.st_gid);
    // An owner that the user namespace does not map cannot be given.
    let changed = chownat(to, name, Some(uid), Some(gid), AtFlags::SYMLINK_NOFOLLOW);
    crate::spawn::raw::allowing(Errno::INVAL, changed)?;
    if FileType::from_raw_mode(stat.st_mode) == FileType::Symlink {
        return Ok(());
    }
    chmodat(
        to,
        name,
        Mode::from_raw_mode(stat.st_mode),
        AtFlags::empty(),
    )
}
