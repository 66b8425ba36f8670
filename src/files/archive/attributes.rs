//! An entry's owner, mode, time and extended attributes, and which of them are kept.

use std::{
    ffi::{OsStr, OsString},
    fs::Metadata,
    os::{
        fd::AsFd,
        unix::{ffi::OsStrExt, fs::MetadataExt},
    },
    path::Path,
    sync::LazyLock,
};

use rustix::{
    fs::{self, AtFlags, Gid, Mode, Timespec, Timestamps, Uid, XattrFlags},
    io::{Errno, Result},
};

/// The kernel's limit for one value, and for the list of names.
const XATTR_MAX_BYTES: usize = 64 << 10;

/// Whether this process can give files away, and get at them afterwards whatever their mode.
pub(super) static PRIVILEGED: LazyLock<bool> = LazyLock::new(|| {
    let map = std::fs::read_to_string("/proc/self/uid_map").unwrap_or_default();
    let single_id = matches!(map.split_whitespace().collect::<Vec<_>>()[..], [_, _, "1"]);
    rustix::process::geteuid().is_root() && !single_id
});

/// Ids as the host sees them.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Owner {
    pub uid: u32,
    pub gid: u32,
}

#[derive(Clone, Debug, Default)]
pub struct Attributes {
    pub owner: Owner,
    pub mode: u32,
    /// The present unless given.
    pub modified: Option<Timespec>,
    pub xattrs: Vec<(OsString, Vec<u8>)>,
}

impl Attributes {
    pub fn with_mode(mode: u32) -> Self {
        Self {
            mode,
            ..Self::default()
        }
    }

    pub fn of(path: &Path, metadata: &Metadata) -> Self {
        // Asking for the length first spares most files the buffers.
        let has_any =
            !metadata.is_symlink() && fs::listxattr_query(path).is_ok_and(|length| length > 0);
        let mut names = vec![0; if has_any { XATTR_MAX_BYTES } else { 0 }];
        let length = has_any
            .then(|| fs::listxattr(path, &mut names[..]).ok())
            .flatten();
        let names = names[..length.unwrap_or(0)].split(|byte| *byte == 0);
        let names = names.filter(|name| !name.is_empty());
        let xattrs = names.map(OsStr::from_bytes).filter_map(|name| {
            let mut value = vec![0; XATTR_MAX_BYTES];
            let length = fs::getxattr(path, name, &mut value[..]).ok()?;
            Some((name.to_owned(), value[..length].to_vec()))
        });
        Self {
            owner: Owner {
                uid: metadata.uid(),
                gid: metadata.gid(),
            },
            mode: metadata.mode(),
            modified: Some(Timespec {
                tv_sec: metadata.mtime(),
                tv_nsec: metadata.mtime_nsec(),
            }),
            xattrs: xattrs.collect(),
        }
    }

    /// For an open file or directory. `owner_bits` are added where the mode could lock sortie out.
    pub fn apply(&self, fd: impl AsFd, owner_bits: u32) -> Result<()> {
        // A change of owner clears the set-id bits and capabilities, so it comes first.
        self.chown(&fd, OsStr::new(""))?;
        for (name, value) in self.xattrs.iter().filter(|(name, _)| is_kept(name)) {
            match fs::fsetxattr(&fd, name, value, XattrFlags::empty()) {
                Ok(()) | Err(Errno::NOTSUP) => {}
                Err(Errno::PERM | Errno::INVAL) if !*PRIVILEGED => {}
                Err(error) => return Err(error),
            }
        }
        let mode = self.mode | if *PRIVILEGED { 0 } else { owner_bits };
        fs::fchmod(&fd, Mode::from_raw_mode(mode & 0o7777))?;
        (self.modified).map_or(Ok(()), |time| fs::futimens(&fd, &both(time)))
    }

    /// For a link or FIFO, which cannot be opened: the owner and the time.
    pub(super) fn apply_at(&self, directory: impl AsFd, name: &OsStr) -> Result<()> {
        self.chown(&directory, name)?;
        let set = |time| fs::utimensat(&directory, name, &both(time), AtFlags::SYMLINK_NOFOLLOW);
        self.modified.map_or(Ok(()), set)
    }

    fn chown(&self, fd: impl AsFd, name: &OsStr) -> Result<()> {
        if !*PRIVILEGED {
            return Ok(());
        }
        let uid = Some(Uid::from_raw_unchecked(self.owner.uid));
        let gid = Some(Gid::from_raw_unchecked(self.owner.gid));
        let flags = AtFlags::SYMLINK_NOFOLLOW | AtFlags::EMPTY_PATH;
        match fs::chownat(fd, name, uid, gid, flags) {
            // sortie's own user namespace does not map the id.
            Err(Errno::INVAL) => Ok(()),
            result => result,
        }
    }
}

pub(super) fn both(time: Timespec) -> Timestamps {
    Timestamps {
        last_access: time,
        last_modification: time,
    }
}

/// An image may not instruct overlayfs or the host's security modules.
pub(super) fn is_kept(name: &OsStr) -> bool {
    let name = name.as_bytes();
    (name.starts_with(b"user.") && !name.starts_with(b"user.overlay."))
        || name.starts_with(b"system.posix_acl_")
        || name == b"security.capability"
}
