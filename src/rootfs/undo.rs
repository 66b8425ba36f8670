//! Takes the folders that a job has added to back to what they were before any job had them.
//!
//! An overlay's upper folder tells what has changed: a name in it that the folder did not have is an
//! addition, and any other is a change to the image. Additions are removed through the overlay, since
//! it must not be changed from below while it is mounted.
//!
//! Only the folders of the [top layer](super::scratch) can be restored. They are merged from the start,
//! whereas any other shows, by its number of links, that it was once written to.

use std::{
    collections::HashSet,
    ffi::{CStr, CString},
    io,
    os::{
        fd::{AsFd, OwnedFd},
        unix::ffi::OsStrExt,
    },
    path::{Path, PathBuf},
};

use rustix::{
    fs::{self, AtFlags, CWD, FileType, Mode, SeekFrom, Stat},
    io::Errno,
};

use super::{
    attributes::{Basic, Rare},
    stamp::Stamp,
    tree,
};

/// More files in a folder than this, or a larger one, are not removed on an engine's thread.
const QUICK_FILES: usize = 8;
const QUICK_FILE_BYTES: i64 = 256 << 10;
/// A folder with more entries has grown for good on most file systems.
const MAX_ADDITIONS: usize = 256;
const MAX_NAMES: usize = 1 << 14;

/// Why a job's changes cannot be undone.
#[derive(Debug, thiserror::Error)]
pub enum Lasting {
    #[error("it has changed what was there before it")]
    Changed,
    #[error(transparent)]
    Io(#[from] Errno),
}

/// The places where a job may write, and leave no trace.
pub struct Writable {
    /// The top first, and each after its parent.
    folders: Vec<Folder>,
    /// Absent without an overlay.
    upper: Option<PathBuf>,
}

struct Folder {
    /// From the top, which is `.`.
    path: CString,
    /// As the job sees it.
    view: OwnedFd,
    /// Its part in the upper folder, from when it has one.
    upper: Option<OwnedFd>,
    /// What it has from the layers, but for the folders that are watched themselves.
    names: HashSet<CString>,
    watched: Vec<CString>,
    first: Stat,
    rare: Rare,
    /// While the folder has this stamp it is known to be clean.
    clean: Option<Stamp>,
}

/// What a job has done to the folders that it has touched.
pub struct Additions {
    folders: Vec<Touched>,
    are_small: bool,
}

struct Touched {
    index: usize,
    found: Stat,
    names: Vec<CString>,
}

impl Additions {
    /// Whether they are few, small, and no folders.
    pub fn are_small(&self) -> bool {
        self.are_small
    }
}

fn c_path(path: &Path) -> rustix::io::Result<CString> {
    CString::new(path.as_os_str().as_bytes()).map_err(|_| Errno::INVAL)
}

fn as_path(path: &CStr) -> &Path {
    std::ffi::OsStr::from_bytes(path.to_bytes()).as_ref()
}

impl Folder {
    /// `all` are the watched folders below the top.
    fn open(top: &OwnedFd, path: &Path, all: &[PathBuf]) -> rustix::io::Result<Self> {
        let is_top = path == Path::new(".");
        let is_child = |other: &&PathBuf| match other.parent() {
            Some(parent) if is_top => parent.as_os_str().is_empty(),
            parent => parent == Some(path),
        };
        let children = all.iter().filter(is_child);
        let watched = children.flat_map(|child| c_path(child.file_name()?.as_ref()).ok());
        let path = c_path(path)?;
        let view = tree::open_folder(top, &path)?;
        let names = tree::names(&view, MAX_NAMES)?;
        let first = fs::fstat(&view)?;
        Ok(Self {
            path,
            names: names.into_iter().collect(),
            watched: watched.collect(),
            rare: Rare::of(view.as_fd())?,
            clean: Some(Stamp::of(&first)).filter(Stamp::is_past),
            upper: None,
            first,
            view,
        })
    }

    /// The names that jobs have written to.
    fn written(&mut self, upper: Option<&Path>) -> rustix::io::Result<Vec<CString>> {
        if let (Some(upper), None) = (upper, &self.upper) {
            match tree::open_folder(CWD, &c_path(&upper.join(as_path(&self.path)))?) {
                Err(Errno::NOENT) => return Ok(Vec::new()),
                opened => self.upper = Some(opened?),
            }
        }
        let folder = self.upper.as_ref().unwrap_or(&self.view);
        fs::seek(folder, SeekFrom::Start(0))?;
        let mut names = tree::names(folder, MAX_ADDITIONS)?;
        names.retain(|name| !self.watched.contains(name));
        Ok(names)
    }

    /// Ext4 never takes a block back from a folder. A size of less than a block is on a file system
    /// that counts the entries, and so tells nothing of those that have gone.
    fn has_grown(&self, found: &Stat) -> bool {
        found.st_size != self.first.st_size && found.st_size as u64 >= found.st_blksize as u64
    }

    fn is_small(&self, name: &CStr) -> bool {
        fs::statat(&self.view, name, AtFlags::SYMLINK_NOFOLLOW).is_ok_and(|file| {
            FileType::from_raw_mode(file.st_mode) != FileType::Directory
                && file.st_blocks * 512 <= QUICK_FILE_BYTES
        })
    }
}

impl Writable {
    /// An overlay whose root is `root`, and whose top layer has `folders`, each after its parent.
    pub fn overlay(root: &OwnedFd, folders: &[PathBuf], upper: PathBuf) -> io::Result<Self> {
        // Only in an empty upper folder does every change reach one of the folders.
        if std::fs::read_dir(&upper)?.next().is_some() {
            return Err(io::ErrorKind::DirectoryNotEmpty.into());
        }
        let paths = [Path::new(".")].into_iter();
        let paths = paths.chain(folders.iter().map(PathBuf::as_path));
        let open = |path| Folder::open(root, path, folders);
        Ok(Self {
            folders: paths.map(open).collect::<Result<_, _>>()?,
            upper: Some(upper),
        })
    }

    /// An empty folder that is mounted in the container as it is.
    pub fn empty_folder(path: &Path) -> io::Result<Self> {
        let top = tree::open_folder(CWD, &c_path(path)?)?;
        let folder = Folder::open(&top, ".".as_ref(), &[])?;
        if !folder.names.is_empty() {
            return Err(io::ErrorKind::DirectoryNotEmpty.into());
        }
        Ok(Self {
            folders: vec![folder],
            upper: None,
        })
    }

    /// For a job whose processes have all ended. It changes nothing.
    pub fn additions(&mut self) -> Result<Additions, Lasting> {
        let mut additions = Additions {
            folders: Vec::new(),
            are_small: true,
        };
        for index in 0..self.folders.len() {
            // By its path, since the job may have put another folder in its place.
            let top = &self.folders[0].view;
            let found = fs::statat(top, &self.folders[index].path, AtFlags::SYMLINK_NOFOLLOW)?;
            let folder = &mut self.folders[index];
            let stamp = Stamp::of(&found);
            if folder.clean == Some(stamp) {
                continue;
            }
            folder.clean = None;
            let is_same =
                (found.st_dev, found.st_ino) == (folder.first.st_dev, folder.first.st_ino);
            if !is_same || !folder.rare.are_still_on(folder.view.as_fd()) {
                return Err(Lasting::Changed);
            }
            let names = folder.written(self.upper.as_deref())?;
            if names.iter().any(|name| folder.names.contains(name)) {
                return Err(Lasting::Changed);
            }
            let is_as_first = Basic::of(&found).equals(&Basic::of(&folder.first))
                && stamp.accessed == Stamp::of(&folder.first).accessed
                && !folder.has_grown(&found);
            if names.is_empty() && is_as_first {
                folder.clean = Some(stamp).filter(Stamp::is_past);
                continue;
            }
            additions.are_small &=
                names.len() <= QUICK_FILES && names.iter().all(|name| folder.is_small(name));
            additions.folders.push(Touched {
                index,
                found,
                names,
            });
        }
        Ok(additions)
    }

    /// Undoes the additions only if they are small, and says whether it has.
    pub fn undo_quickly(&mut self) -> Result<bool, Lasting> {
        let additions = self.additions()?;
        match additions.are_small {
            true => self.undo(&additions).map(|()| true),
            false => Ok(false),
        }
    }

    /// It may take long, unless they [are small](Additions::are_small).
    pub fn undo(&mut self, additions: &Additions) -> Result<(), Lasting> {
        for touched in &additions.folders {
            let folder = &self.folders[touched.index];
            let view = folder.view.as_fd();
            let first = Basic::of(&folder.first);
            if !first.has_rights_of(&Basic::of(&touched.found)) {
                first.give_rights(view)?;
            }
            for name in &touched.names {
                match fs::unlinkat(view, name, AtFlags::empty()) {
                    Err(Errno::ISDIR) => tree::remove_at(view, name)?,
                    removed => removed?,
                }
            }
            if folder.has_grown(&touched.found) && folder.has_grown(&fs::fstat(view)?) {
                return Err(Lasting::Changed);
            }
            first.give_times(view)?;
        }
        Ok(())
    }

    /// Makes `layer`, an upper folder that has only these [small](Additions::are_small) additions, as
    /// further links to their files. Makes nothing, and says so, if the job has only read.
    pub fn link_into(&self, additions: &Additions, layer: &Path) -> rustix::io::Result<bool> {
        let is_written = |touched: &&Touched| {
            let first = Basic::of(&self.folders[touched.index].first);
            !touched.names.is_empty() || !first.equals(&Basic::of(&touched.found))
        };
        let written: Vec<_> = additions.folders.iter().filter(is_written).collect();
        let mut made = Vec::new();
        for (index, folder) in self.folders.iter().enumerate() {
            let path = as_path(&folder.path);
            let leads_to = |touched: &&Touched| {
                index == 0 || as_path(&self.folders[touched.index].path).starts_with(path)
            };
            if !written.iter().any(leads_to) {
                continue;
            }
            let target = match index {
                0 => c_path(layer)?,
                _ => c_path(&layer.join(path))?,
            };
            fs::mkdir(&target, Mode::RWXU)?;
            let target = tree::open_folder(CWD, &target)?;
            let touched = written.iter().find(|touched| touched.index == index);
            for name in touched.iter().flat_map(|touched| &touched.names) {
                let upper = folder.upper.as_ref().ok_or(Errno::NOENT)?;
                fs::linkat(upper, name, &target, name, AtFlags::empty())?;
            }
            let found = touched.map_or(&folder.first, |touched| &touched.found);
            made.push((target, Basic::of(found)));
        }
        for (folder, attributes) in &made {
            attributes.give_rights(folder.as_fd())?;
            attributes.give_times(folder.as_fd())?;
        }
        Ok(!made.is_empty())
    }
}
