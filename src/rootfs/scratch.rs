//! The directories that a container writes to: its sandbox, which stays with its record, and its
//! scratch folder, which goes when it ends.

use std::{
    ffi::OsStr,
    fs::File,
    io::{self, Write},
    os::unix::fs::{lchown, symlink},
    path::{Path, PathBuf},
};

use rustix::fs::{self, AtFlags, CWD, Gid, Mode, Timespec, Timestamps, Uid};

use super::{failure, ids::Owner, image::MOUNT_POINTS, remove_tree};
use crate::spec::{
    Failure, Stage,
    blueprint::{TOP, UPPER, WORK},
};

pub const SANDBOX: &str = "sandbox";
pub const TMP: &str = "tmp";

const EXT4: i64 = 0xef53;
const XFS: i64 = 0x5846_5342;
const BTRFS: i64 = 0x9123_683e;
const TMPFS: i64 = 0x0102_1994;
const F2FS: i64 = 0xf2f5_2010;

/// Whether the file system of `dir` takes an overlay's upper directory. Another overlay, FUSE and
/// the network file systems do not.
pub fn holds_upper(dir: &Path) -> bool {
    fs::statfs(dir).is_ok_and(|fs| matches!(fs.f_type, EXT4 | XFS | BTRFS | TMPFS | F2FS))
}

pub fn is_tmpfs(dir: &Path) -> bool {
    fs::statfs(dir).is_ok_and(|fs| fs.f_type == TMPFS)
}

/// Whether a sync of one file there can reach the disk ahead of earlier changes to other folders.
/// The journals of ext4 and XFS keep their order.
pub fn reorders_changes(dir: &Path) -> bool {
    fs::statfs(dir).is_ok_and(|fs| matches!(fs.f_type, BTRFS | F2FS))
}

/// A directory that is made for a container.
#[derive(Clone, Debug, PartialEq)]
pub struct Directory {
    pub path: PathBuf,
    pub mode: u32,
    pub owner: Owner,
    /// The time of the image's directory that it covers.
    pub modified: Option<Timespec>,
}

/// What a container needs in its scratch folder.
#[derive(Clone, Debug)]
pub struct Scratch {
    /// Of the files.
    pub owner: Owner,
    /// Each after its parent.
    pub directories: Vec<Directory>,
    pub files: Vec<(PathBuf, String)>,
    /// What is the same for every container: empty files, and links with their targets.
    constants: Vec<(PathBuf, Option<&'static str>)>,
}

impl Directory {
    pub fn new(path: impl Into<PathBuf>, mode: u32, owner: Owner) -> Self {
        Self {
            path: path.into(),
            mode,
            owner,
            modified: None,
        }
    }
}

impl Scratch {
    /// For a root that has no writable layer.
    pub fn tmp(owner: Owner) -> Self {
        Self {
            owner,
            directories: vec![Directory::new(TMP, 0o1777, owner)],
            files: Vec::new(),
            constants: Vec::new(),
        }
    }

    /// For an overlay. The top layer has what the other layers lack, so that the writable one stays
    /// empty until the job writes. Without `has_top`, that has it.
    pub fn layer(
        owner: Owner,
        has_top: bool,
        root_mode: u32,
        top: Vec<Directory>,
        etc: Vec<(&str, String)>,
    ) -> Self {
        let own = [(UPPER, root_mode), (WORK, 0o700), (TOP, 0o755)]
            .map(|(name, mode)| Directory::new(name, mode, owner));
        let has_etc = top.iter().any(|folder| folder.path == Path::new("etc"));
        let layer = Path::new(if has_top { TOP } else { UPPER });
        let top = top.into_iter().map(|folder| Directory {
            path: layer.join(&folder.path),
            ..folder
        });
        let files = etc.into_iter().filter(|_| has_etc);
        Self {
            owner,
            directories: own.into_iter().chain(top).collect(),
            files: files
                .map(|(name, content)| (layer.join("etc").join(name), content))
                .collect(),
            constants: Vec::new(),
        }
    }

    /// For a [layer](Self::layer). Programs look for `/.dockerenv` to learn that they are in a container.
    pub fn add_dockers_files(&mut self, has_top: bool) {
        let layer = Path::new(if has_top { TOP } else { UPPER });
        self.constants.push((layer.join(".dockerenv"), None));
        let etc = layer.join("etc");
        if self.directories.iter().any(|folder| folder.path == etc) {
            self.constants
                .push((etc.join("mtab"), Some("/proc/mounts")));
        }
    }

    /// The top layer's folders that a job can write to, from the root, each after its parent.
    pub fn top_folders(&self) -> Vec<PathBuf> {
        let paths = self.directories.iter();
        let paths = paths.filter_map(|folder| folder.path.strip_prefix(TOP).ok());
        let is_writable = |path: &&Path| {
            !path.as_os_str().is_empty() && !MOUNT_POINTS.iter().any(|name| path.starts_with(name))
        };
        paths.filter(is_writable).map(PathBuf::from).collect()
    }

    /// Whether a folder that was made for `other` can serve this, once its files are written again.
    /// A mounted overlay remembers the sizes of its layers' files, so those have to stay.
    pub fn fits(&self, other: &Self) -> bool {
        fn shape((path, content): &(PathBuf, String)) -> (&OsStr, usize) {
            (path.as_os_str(), content.len())
        }
        self.owner == other.owner
            && self.directories == other.directories
            && self.constants == other.constants
            && (self.files.iter().map(shape)).eq(other.files.iter().map(shape))
    }

    pub fn make(&self, path: &Path) -> Result<(), Failure> {
        // In a user namespace the child reaches the layers from here, with other ids.
        Directory::new("", 0o755, Owner::of_this_process()).make(path)?;
        for directory in &self.directories {
            directory.make(&path.join(&directory.path))?;
        }
        for (name, content) in &self.files {
            make_file(&path.join(name), content, self.owner)?;
        }
        for (name, target) in &self.constants {
            match target {
                Some(target) => make_link(&path.join(name), target, self.owner)?,
                None => make_file(&path.join(name), "", self.owner)?,
            }
        }
        // Last, since each entry that is made moves the time of its parent.
        (self.directories.iter()).try_for_each(|directory| directory.date(path))
    }

    /// Readies the folders in `path` for another overlay. If the earlier one `is_pinned`, it still
    /// has its work folder.
    pub fn empty_layer(&self, path: &Path, is_pinned: bool) -> Result<(), Failure> {
        // A volatile overlay leaves a mark there, which bars the next mount.
        remove(&path.join(WORK).join("work"))?;
        let is_replaced = |directory: &&Directory| {
            directory.path == Path::new(UPPER) || is_pinned && directory.path == Path::new(WORK)
        };
        for directory in self.directories.iter().filter(is_replaced) {
            let path = path.join(&directory.path);
            remove(&path)?;
            directory.make(&path)?;
        }
        Ok(())
    }
}

impl Directory {
    fn make(&self, path: &Path) -> Result<(), Failure> {
        let made = fs::mkdir(path, Mode::from_raw_mode(self.mode));
        settle(path, self.mode, self.owner, made.map_err(Into::into))
    }

    fn date(&self, scratch: &Path) -> Result<(), Failure> {
        let Some(modified) = self.modified else {
            return Ok(());
        };
        let path = scratch.join(&self.path);
        let times = Timestamps {
            last_access: modified,
            last_modification: modified,
        };
        fs::utimensat(CWD, &path, &times, AtFlags::empty())
            .map_err(|error| failure(format!("cannot create {path:?}"), error))
    }
}

/// Makes the sandbox in a container's folder, unless an earlier run has left an empty one there.
pub fn make_sandbox(folder: &Path, owner: Owner) -> Result<(), Failure> {
    let path = folder.join(SANDBOX);
    let made = match fs::mkdir(&path, Mode::from_raw_mode(0o755)) {
        Err(rustix::io::Errno::EXIST) => Ok(()),
        made => made.map_err(Into::into),
    };
    settle(&path, 0o755, owner, made)
}

fn make_file(path: &Path, content: &str, owner: Owner) -> Result<(), Failure> {
    let made = File::create_new(path).and_then(|mut file| file.write_all(content.as_bytes()));
    settle(path, 0o644, owner, made)
}

fn make_link(path: &Path, target: &str, owner: Owner) -> Result<(), Failure> {
    let made = symlink(target, path).and_then(|()| lchown(path, Some(owner.uid), Some(owner.gid)));
    made.map_err(|error| failure(format!("cannot create {path:?}"), error))
}

/// Gives what was just made its owner, and its mode whatever the umask.
fn settle(path: &Path, mode: u32, owner: Owner, made: io::Result<()>) -> Result<(), Failure> {
    let settled = made.and_then(|()| {
        let found = fs::stat(path)?;
        if (found.st_uid, found.st_gid) != (owner.uid, owner.gid) {
            let uid = Uid::from_raw(owner.uid);
            let gid = Gid::from_raw(owner.gid);
            fs::chown(path, Some(uid), Some(gid))?;
        }
        if found.st_mode & 0o7777 != mode {
            fs::chmod(path, Mode::from_raw_mode(mode))?;
        }
        Ok(())
    });
    settled.map_err(|error| failure(format!("cannot create {path:?}"), error))
}

pub fn remove(path: &Path) -> Result<(), Failure> {
    remove_tree(path)
        .map_err(|error| Failure::io(Stage::Destroying, format!("cannot remove {path:?}"), error))
}
