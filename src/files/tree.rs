//! Walks and removes trees that a job has built, and may still be changing.
//!
//! Every step is relative to an open directory, and crosses no link and no mount. Neither the
//! stack, the number of descriptors nor the length of a path grows with the depth.

use std::{
    ffi::{CStr, CString},
    io,
    mem::MaybeUninit,
    os::{
        fd::{AsFd, AsRawFd, BorrowedFd, OwnedFd},
        unix::ffi::OsStrExt,
    },
    path::{Path, PathBuf},
};

use rustix::{
    fs::{self, AtFlags, FileType, Mode, OFlags, RawDir, ResolveFlags, Stat},
    io::{Errno, Result},
};

/// So many levels keep their descriptors. Deeper ones are found again through `..`.
const HELD_LEVELS: usize = 16;
const DIRECTORY: OFlags = OFlags::DIRECTORY.union(OFlags::CLOEXEC);
const STAY: ResolveFlags = ResolveFlags::NO_XDEV.union(ResolveFlags::NO_SYMLINKS);

pub trait Visitor {
    /// The permissions that it needs on a directory. One that lacks them is given them.
    const NEEDS: Mode;
    /// Whether a directory then gets its own back.
    const RESTORES: bool;

    /// Sees what is not known to be a directory. `ISDIR` has it entered after all.
    fn file(&mut self, parent: BorrowedFd, name: &CStr) -> Result<()>;

    /// Sees a directory after all that is in it.
    fn directory(&mut self, parent: BorrowedFd, name: &CStr) -> Result<()>;

    /// Ends the walk early. Only for a visitor that [needs](Self::NEEDS) no permissions.
    fn has_seen_enough(&self) -> bool {
        false
    }
}

struct Level {
    name: CString,
    fd: Option<OwnedFd>,
    identity: (u64, u64),
    /// The mode to put back.
    mode: Option<Mode>,
    /// Subdirectories not yet entered.
    pending: Vec<CString>,
}

struct Walk<'a, V> {
    visitor: &'a mut V,
    top: BorrowedFd<'a>,
    levels: Vec<Level>,
    error: Option<Errno>,
}

/// The path by which procfs reaches what `fd` is open on.
pub fn by_descriptor(fd: impl AsFd) -> PathBuf {
    format!("/proc/self/fd/{}", fd.as_fd().as_raw_fd()).into()
}

/// Opens a directory for reading, which leaves its times alone. The last part of `path` must be no
/// link.
pub fn open_folder(parent: impl AsFd, path: &CStr) -> Result<OwnedFd> {
    let flags = DIRECTORY | OFlags::NOFOLLOW | OFlags::NOATIME;
    fs::openat(parent, path, flags, Mode::empty())
}

/// The entries of `folder` from its position on. More than `most` are an error.
pub fn names(folder: impl AsFd, most: usize) -> Result<Vec<CString>> {
    let mut buffer = [MaybeUninit::uninit(); 16 << 10];
    let mut entries = RawDir::new(folder, &mut buffer);
    let mut names = Vec::new();
    while let Some(entry) = entries.next().transpose()? {
        if ![c".", c".."].contains(&entry.file_name()) {
            names.push(entry.file_name().to_owned());
        }
        if names.len() > most {
            return Err(Errno::TOOBIG);
        }
    }
    Ok(names)
}

/// Visits all that it can of `path`, and returns the first error. What is missing is no error.
pub fn walk<V: Visitor>(path: &Path, visitor: &mut V) -> Result<()> {
    let (parent, name) = path.parent().zip(path.file_name()).ok_or(Errno::INVAL)?;
    let name = CString::new(name.as_bytes()).map_err(|_| Errno::INVAL)?;
    let top = match fs::open(parent.join("."), DIRECTORY | OFlags::PATH, Mode::empty()) {
        Err(Errno::NOENT) => return Ok(()),
        other => other?,
    };
    walk_at(top.as_fd(), name, visitor)
}

/// As [`walk`], for the entry `name` of `top`.
pub fn walk_at<V: Visitor>(top: BorrowedFd, name: CString, visitor: &mut V) -> Result<()> {
    let mut walk = Walk {
        visitor,
        top,
        levels: Vec::new(),
        error: None,
    };
    let mut step = walk.enter(name);
    loop {
        keep_first(&mut walk.error, step);
        step = match walk.levels.last_mut().map(|level| level.pending.pop()) {
            _ if walk.visitor.has_seen_enough() => return Ok(()),
            Some(Some(name)) => walk.enter(name),
            Some(None) => walk.leave(),
            None => return walk.error.map_or(Ok(()), Err),
        };
    }
}

fn keep_first(first: &mut Option<Errno>, step: Result<()>) {
    *first = first.or(step.err().filter(|&error| error != Errno::NOENT));
}

fn identity(stat: &Stat) -> (u64, u64) {
    (stat.st_dev, stat.st_ino)
}

fn innermost<'a>(levels: &'a [Level], top: BorrowedFd<'a>) -> BorrowedFd<'a> {
    let fd = levels
        .last()
        .map_or(Some(top), |level| level.fd.as_ref().map(AsFd::as_fd));
    fd.expect("the innermost level is always open")
}

impl<V: Visitor> Walk<'_, V> {
    fn enter(&mut self, name: CString) -> Result<()> {
        let parent = innermost(&self.levels, self.top);
        let (fd, stat, changed) = match open_directory(parent, &name, V::NEEDS) {
            Err(Errno::NOTDIR | Errno::LOOP) => return self.visitor.file(parent, &name),
            other => other?,
        };
        let mut pending = Vec::new();
        let listed = self.list(&fd, &mut pending);
        if let Some(parent) = self.levels.iter_mut().skip(HELD_LEVELS).next_back() {
            parent.fd = None;
        }
        self.levels.push(Level {
            name,
            fd: Some(fd),
            identity: identity(&stat),
            mode: (changed && V::RESTORES).then(|| Mode::from_raw_mode(stat.st_mode)),
            pending,
        });
        listed
    }

    fn list(&mut self, fd: &OwnedFd, pending: &mut Vec<CString>) -> Result<()> {
        let mut buffer = [MaybeUninit::uninit(); 16 << 10];
        let mut entries = RawDir::new(fd, &mut buffer);
        while let Some(entry) = entries.next().transpose()? {
            let name = entry.file_name();
            let seen = match entry.file_type() {
                _ if name == c"." || name == c".." => continue,
                FileType::Directory => Err(Errno::ISDIR),
                _ => self.visitor.file(fd.as_fd(), name),
            };
            match seen {
                Err(Errno::ISDIR) => pending.push(name.to_owned()),
                other => keep_first(&mut self.error, other),
            }
        }
        Ok(())
    }

    fn leave(&mut self) -> Result<()> {
        let level = self.levels.pop().expect("a level was entered");
        let fd = level.fd.expect("the innermost level is always open");
        let mut found = Ok(());
        if let Some(parent) = self.levels.last_mut().filter(|level| level.fd.is_none()) {
            found = open_parent(&fd, parent.identity).map(|fd| parent.fd = Some(fd));
        }
        if let Some(mode) = level.mode {
            keep_first(&mut self.error, fs::fchmod(&fd, mode));
        }
        // Where the way back was moved, the walk goes on from the last directory that it holds.
        found.inspect_err(|_| self.levels.truncate(HELD_LEVELS))?;
        let parent = innermost(&self.levels, self.top);
        self.visitor.directory(parent, &level.name)
    }
}

fn open_parent(child: &OwnedFd, expected: (u64, u64)) -> Result<OwnedFd> {
    let parent = fs::openat2(child, c"..", DIRECTORY, Mode::empty(), STAY)?;
    match identity(&fs::fstat(&parent)?) == expected {
        true => Ok(parent),
        false => Err(Errno::STALE),
    }
}

/// Also returns the directory as it was found, and whether its mode had to be changed since.
fn open_directory(parent: BorrowedFd, name: &CStr, needs: Mode) -> Result<(OwnedFd, Stat, bool)> {
    let open = |flags| fs::openat2(parent, name, flags, Mode::empty(), STAY);
    let (fd, readable) = match open(DIRECTORY) {
        Err(Errno::ACCESS) => (open(DIRECTORY | OFlags::PATH)?, false),
        other => (other?, true),
    };
    let stat = fs::fstat(&fd)?;
    let mode = Mode::from_raw_mode(stat.st_mode);
    if readable && (mode.contains(needs) || rustix::process::geteuid().is_root()) {
        return Ok((fd, stat, false));
    }
    // By way of the descriptor, since the name may have become a link.
    fs::chmod(by_descriptor(&fd), mode | needs)?;
    Ok((fs::openat(&fd, c".", DIRECTORY, Mode::empty())?, stat, true))
}

struct Remover;

impl Visitor for Remover {
    const NEEDS: Mode = Mode::RWXU;
    const RESTORES: bool = false;

    fn file(&mut self, parent: BorrowedFd, name: &CStr) -> Result<()> {
        fs::unlinkat(parent, name, AtFlags::empty())
    }

    fn directory(&mut self, parent: BorrowedFd, name: &CStr) -> Result<()> {
        fs::unlinkat(parent, name, AtFlags::REMOVEDIR)
    }
}

/// Removes `path` and all below it; gone already is done. A mount is left as it is and gives
/// `EBUSY`, after all else has gone. It may take long, so an engine runs it on a blocking thread.
pub fn remove_tree(path: &Path) -> io::Result<()> {
    match walk(path, &mut Remover) {
        Err(Errno::XDEV) => Err(Errno::BUSY.into()),
        other => Ok(other?),
    }
}

/// As [`remove_tree`], for an entry of `parent`.
pub fn remove_at(parent: BorrowedFd, name: &CStr) -> Result<()> {
    walk_at(parent, name.into(), &mut Remover)
}
