//! The directories that a container writes to.

use std::{
    fs::File,
    io::{self, Write},
    os::fd::OwnedFd,
    path::{Path, PathBuf},
};

use rustix::{
    fs::{self, AtFlags, CWD, FileType, Gid, Mode, OFlags, Uid},
    io::Errno,
};

use super::{failure, ids::Owner, remove_tree};
use crate::spec::{
    Failure, Stage,
    blueprint::{Root, Upper},
};

pub const SANDBOX: &str = "sandbox";
pub const TMP: &str = "tmp";
pub const UPPER: &str = "upper";
pub const WORK: &str = "work";
/// What goes when the container ends.
const SCRATCH: [&str; 3] = [TMP, UPPER, WORK];

/// Whether the file system of `dir` takes an overlay's upper directory. Another overlay, FUSE and
/// the network file systems do not.
pub fn holds_upper(dir: &Path) -> bool {
    const EXT4: i64 = 0xef53;
    const XFS: i64 = 0x5846_5342;
    const BTRFS: i64 = 0x9123_683e;
    const TMPFS: i64 = 0x0102_1994;
    const F2FS: i64 = 0xf2f5_2010;
    fs::statfs(dir).is_ok_and(|fs| matches!(fs.f_type, EXT4 | XFS | BTRFS | TMPFS | F2FS))
}

/// A container's directory.
pub struct Folder<'a> {
    path: &'a Path,
    fd: OwnedFd,
    /// Whose a new file is.
    creator: Owner,
}

impl<'a> Folder<'a> {
    pub fn open(path: &'a Path, creator: Owner) -> Result<Self, Failure> {
        let flags = OFlags::PATH | OFlags::DIRECTORY | OFlags::CLOEXEC;
        let fd = fs::open(path, flags, Mode::empty());
        let fd = fd.map_err(|error| failure(format!("cannot open {path:?}"), error))?;
        Ok(Self { path, fd, creator })
    }

    pub fn directory(&self, name: &str, mode: u32, owner: Owner) -> Result<PathBuf, Failure> {
        let made = fs::mkdirat(&self.fd, name, Mode::from_raw_mode(mode));
        self.settle(name, mode, owner, made.map_err(Into::into))
    }

    fn file(&self, name: &str, content: &str, owner: Owner) -> Result<PathBuf, Failure> {
        let flags = OFlags::WRONLY | OFlags::CREATE | OFlags::EXCL | OFlags::CLOEXEC;
        let file = fs::openat(&self.fd, name, flags, Mode::empty()).map_err(io::Error::from);
        let made = file.and_then(|file| File::from(file).write_all(content.as_bytes()));
        self.settle(name, 0o644, owner, made)
    }

    /// Gives what was just made its owner, and its mode whatever the umask.
    fn settle(
        &self,
        name: &str,
        mode: u32,
        owner: Owner,
        made: io::Result<()>,
    ) -> Result<PathBuf, Failure> {
        let path = self.path.join(name);
        let settled = made.and_then(|()| {
            if owner != self.creator {
                let (uid, gid) = (Uid::from_raw(owner.uid), Gid::from_raw(owner.gid));
                fs::chownat(&self.fd, name, Some(uid), Some(gid), AtFlags::empty())?;
            }
            let mode = Mode::from_raw_mode(mode);
            Ok(fs::chmodat(&self.fd, name, mode, AtFlags::empty())?)
        });
        settled.map_err(|error| failure(format!("cannot create {path:?}"), error))?;
        Ok(path)
    }

    /// Makes the writable layer over `lower`, with the files `etc` in its `/etc`. They are written
    /// from outside because an overlay cannot copy up what belongs to an id that is not mapped.
    pub fn overlay(
        &self,
        mut lower: Vec<PathBuf>,
        etc: &[(&str, String)],
        root: Owner,
        on_disk: bool,
    ) -> Result<Root, Failure> {
        let top = lower.iter().find_map(|layer| fs::stat(layer).ok());
        let upper = self.directory(UPPER, top.map_or(0o755, |top| top.st_mode & 0o1777), root)?;
        let work = self.directory(WORK, 0o700, root)?;
        let mut etcs = lower.iter().map(|layer| fs::lstat(layer.join("etc")));
        let mode = etcs.find_map(Result::ok).map(|etc| etc.st_mode);
        // A directory would hide an `/etc` that is a link.
        if mode.is_none_or(|mode| FileType::from_raw_mode(mode) != FileType::Symlink) {
            let kept = mode.filter(|&mode| FileType::from_raw_mode(mode) == FileType::Directory);
            self.directory("upper/etc", kept.map_or(0o755, |mode| mode & 0o1777), root)?;
            for (name, content) in etc {
                self.file(&format!("upper/etc/{name}"), content, root)?;
            }
        }
        let upper = match on_disk {
            true => Upper::Disk(self.path.into()),
            false => {
                lower.insert(0, upper);
                Upper::Memory(work)
            }
        };
        Ok(Root::Overlay { lower, upper })
    }
}

/// Does all of [`release`] if that takes no walk, and says whether it did.
pub fn release_quickly(dir: &Path) -> bool {
    SCRATCH.into_iter().all(|name| {
        let removed = fs::unlinkat(CWD, dir.join(name), AtFlags::REMOVEDIR);
        matches!(removed, Ok(()) | Err(Errno::NOENT))
    })
}

/// Removes `/tmp` and the writable layer, and keeps the sandbox. For a blocking thread.
pub fn release(dir: &Path) -> Result<(), Failure> {
    let remove = |name| {
        let path = dir.join(name);
        remove_tree(&path).map_err(|error| {
            Failure::io(Stage::Destroying, format!("cannot remove {path:?}"), error)
        })
    };
    SCRATCH.map(remove).into_iter().collect()
}
