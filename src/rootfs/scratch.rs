//! The directories that a container writes to: its sandbox, which stays with its record, and its
//! scratch folder, which goes when it ends.

use std::{
    fs::File,
    io::{self, Write},
    os::{fd::OwnedFd, unix::fs::FileExt},
    path::{Path, PathBuf},
};

use rustix::fs::{self, AtFlags, Gid, Mode, OFlags, Uid};

use super::{failure, ids::Owner, remove_tree};
use crate::spec::{
    Failure, Stage,
    blueprint::{TOP, UPPER, WORK},
};

pub const SANDBOX: &str = "sandbox";
pub const TMP: &str = "tmp";
/// What a scratch folder can hold.
const CONTENTS: [&str; 4] = [TMP, UPPER, WORK, TOP];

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

/// What a container needs in its scratch folder.
#[derive(Clone, Debug)]
pub struct Scratch {
    pub owner: Owner,
    /// With their modes, each after its parent.
    pub directories: Vec<(PathBuf, u32)>,
    pub files: Vec<(PathBuf, String)>,
}

impl Scratch {
    /// For a root that has no writable layer.
    pub fn tmp(owner: Owner) -> Self {
        Self {
            owner,
            directories: vec![(TMP.into(), 0o1777)],
            files: Vec::new(),
        }
    }

    /// For an overlay. The top layer has what the other layers lack, so that the writable one stays
    /// empty until the job writes. Without `has_top`, that has it.
    pub fn layer(
        owner: Owner,
        has_top: bool,
        root_mode: u32,
        top: &[(&str, u32)],
        etc: Vec<(&str, String)>,
    ) -> Self {
        let own = [(UPPER, root_mode), (WORK, 0o700), (TOP, 0o755)]
            .map(|(name, mode)| (name.into(), mode));
        let has_etc = top.iter().any(|(name, _)| *name == "etc");
        let layer = Path::new(if has_top { TOP } else { UPPER });
        let top = top.iter().map(|(name, mode)| (layer.join(name), *mode));
        let files = etc.into_iter().filter(|_| has_etc);
        Self {
            owner,
            directories: own.into_iter().chain(top).collect(),
            files: files
                .map(|(name, content)| (layer.join("etc").join(name), content))
                .collect(),
        }
    }

    /// Whether a folder that was made for `other` can be [refilled](Self::refill) for this. A
    /// mounted overlay remembers the sizes of its layers' files, so those have to stay.
    pub fn fits(&self, other: &Self) -> bool {
        let shape = |(path, content): &(PathBuf, String)| (path.clone(), content.len());
        self.owner == other.owner
            && self.directories == other.directories
            && self
                .files
                .iter()
                .map(shape)
                .eq(other.files.iter().map(shape))
    }

    pub fn make(&self, path: &Path) -> Result<(), Failure> {
        let above = path.parent().unwrap_or(path);
        // In a user namespace the child reaches the layers from here, with other ids.
        Folder::open(above)?.directory(path, 0o755, Owner::of_this_process())?;
        let folder = Folder::open(path)?;
        for (name, mode) in &self.directories {
            folder.directory(name, *mode, self.owner)?;
        }
        (self.files.iter()).try_for_each(|(name, content)| folder.file(name, content, self.owner))
    }

    pub fn refill(&self, folder: &Path) -> Result<(), Failure> {
        self.files.iter().try_for_each(|(name, content)| {
            let path = folder.join(name);
            let written = File::options()
                .write(true)
                .open(&path)
                .and_then(|file| file.write_all_at(content.as_bytes(), 0));
            written.map_err(|error| failure(format!("cannot write {path:?}"), error))
        })
    }
}

/// Makes the sandbox in a container's folder, unless an earlier run has left an empty one there.
pub fn make_sandbox(folder: &Path, owner: Owner) -> Result<(), Failure> {
    let folder = Folder::open(folder)?;
    let made = match fs::mkdirat(&folder.fd, SANDBOX, Mode::from_raw_mode(0o755)) {
        Err(rustix::io::Errno::EXIST) => Ok(()),
        made => made.map_err(Into::into),
    };
    folder.settle(SANDBOX.as_ref(), 0o755, owner, made)
}

struct Folder<'a> {
    path: &'a Path,
    fd: OwnedFd,
}

impl<'a> Folder<'a> {
    fn open(path: &'a Path) -> Result<Self, Failure> {
        let flags = OFlags::PATH | OFlags::DIRECTORY | OFlags::CLOEXEC;
        let fd = fs::open(path, flags, Mode::empty());
        let fd = fd.map_err(|error| failure(format!("cannot open {path:?}"), error))?;
        Ok(Self { path, fd })
    }

    fn directory(&self, name: &Path, mode: u32, owner: Owner) -> Result<(), Failure> {
        let made = fs::mkdirat(&self.fd, name, Mode::from_raw_mode(mode));
        self.settle(name, mode, owner, made.map_err(Into::into))
    }

    fn file(&self, name: &Path, content: &str, owner: Owner) -> Result<(), Failure> {
        let flags = OFlags::WRONLY | OFlags::CREATE | OFlags::EXCL | OFlags::CLOEXEC;
        let file = fs::openat(&self.fd, name, flags, Mode::empty()).map_err(io::Error::from);
        let made = file.and_then(|file| File::from(file).write_all(content.as_bytes()));
        self.settle(name, 0o644, owner, made)
    }

    /// Gives what was just made its owner, and its mode whatever the umask.
    fn settle(
        &self,
        name: &Path,
        mode: u32,
        owner: Owner,
        made: io::Result<()>,
    ) -> Result<(), Failure> {
        let settled = made.and_then(|()| {
            let found = fs::statat(&self.fd, name, AtFlags::empty())?;
            if (found.st_uid, found.st_gid) != (owner.uid, owner.gid) {
                let (uid, gid) = (Uid::from_raw(owner.uid), Gid::from_raw(owner.gid));
                fs::chownat(&self.fd, name, Some(uid), Some(gid), AtFlags::empty())?;
            }
            if found.st_mode & 0o7777 != mode {
                fs::chmodat(&self.fd, name, Mode::from_raw_mode(mode), AtFlags::empty())?;
            }
            Ok(())
        });
        settled.map_err(|error| failure(format!("cannot create {:?}", self.path.join(name)), error))
    }
}

pub fn remove(path: &Path) -> Result<(), Failure> {
    remove_tree(path)
        .map_err(|error| Failure::io(Stage::Destroying, format!("cannot remove {path:?}"), error))
}

/// For a container whose record names no scratch folder, and whose own folder has served as one.
pub fn clear(folder: &Path) -> Result<(), Failure> {
    CONTENTS
        .map(|name| remove(&folder.join(name)))
        .into_iter()
        .collect()
}
