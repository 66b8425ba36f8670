//! All that a job can set on a folder, apart from what is in it.

use std::{
    ffi::OsStr,
    os::{fd::BorrowedFd, unix::ffi::OsStrExt},
};

use rustix::{
    fs::{self, Gid, IFlags, Mode, Stat, Timestamps, Uid},
    io::{Errno, Result},
};

use super::stamp::Stamp;
use crate::sys::attributes::{Extended, generation};

/// A longer list of extended attributes, or a longer value, is an error.
const XATTR_BYTES: usize = 1024;

/// Those that `stat` shows, which can be put back.
#[derive(Clone, Copy)]
pub struct Basic {
    mode: Mode,
    owner: (Uid, Gid),
    stamp: Stamp,
}

impl Basic {
    pub fn of(folder: &Stat) -> Self {
        Self {
            mode: Mode::from_raw_mode(folder.st_mode),
            owner: (Uid::from_raw(folder.st_uid), Gid::from_raw(folder.st_gid)),
            stamp: Stamp::of(folder),
        }
    }

    /// Leaves out the time of the last read.
    pub fn equals(&self, other: &Self) -> bool {
        self.has_rights_of(other) && self.stamp.modified == other.stamp.modified
    }

    pub fn has_rights_of(&self, other: &Self) -> bool {
        self.mode == other.mode && self.owner == other.owner
    }

    pub fn give_rights(&self, folder: BorrowedFd) -> Result<()> {
        let (uid, gid) = self.owner;
        fs::fchown(folder, Some(uid), Some(gid))?;
        fs::fchmod(folder, self.mode)
    }

    pub fn give_times(&self, folder: BorrowedFd) -> Result<()> {
        let times = Timestamps {
            last_access: self.stamp.accessed,
            last_modification: self.stamp.modified,
        };
        fs::futimens(folder, &times)
    }
}

/// The others. Jobs seldom set them, so a folder on which one has changed is not reused. `None`
/// stands for one that the file system does not have.
#[derive(PartialEq)]
pub struct Rare {
    /// Access control lists are among them.
    xattrs: Vec<(Vec<u8>, Vec<u8>)>,
    flags: Option<IFlags>,
    extended: Option<Extended>,
    generation: Option<libc::c_long>,
}

fn if_supported<T>(result: Result<T>) -> Result<Option<T>> {
    match result {
        Err(Errno::NOTTY | Errno::OPNOTSUPP) => Ok(None),
        other => other.map(Some),
    }
}

fn xattrs(folder: BorrowedFd) -> Result<Vec<(Vec<u8>, Vec<u8>)>> {
    let mut names = [0; XATTR_BYTES];
    let length = if_supported(fs::flistxattr(folder, &mut names[..]))?.unwrap_or(0);
    let with_value = |name: &[u8]| {
        let mut value = [0; XATTR_BYTES];
        let length = fs::fgetxattr(folder, OsStr::from_bytes(name), &mut value[..])?;
        Ok((name.to_vec(), value[..length].to_vec()))
    };
    let names = names[..length].split(|&byte| byte == 0);
    names
        .filter(|name| !name.is_empty())
        .map(with_value)
        .collect()
}

impl Rare {
    pub fn of(folder: BorrowedFd) -> Result<Self> {
        Ok(Self {
            xattrs: xattrs(folder)?,
            flags: if_supported(fs::ioctl_getflags(folder))?,
            extended: if_supported(Extended::of(folder))?,
            generation: if_supported(generation(folder))?,
        })
    }

    pub fn are_still_on(&self, folder: BorrowedFd) -> bool {
        xattrs(folder).is_ok_and(|now| now == self.xattrs)
            && (self.flags).is_none_or(|before| fs::ioctl_getflags(folder) == Ok(before))
            && (self.extended).is_none_or(|before| Extended::of(folder) == Ok(before))
            && (self.generation).is_none_or(|before| generation(folder) == Ok(before))
    }
}
