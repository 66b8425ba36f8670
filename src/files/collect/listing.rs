//! What lies at and below one path of a container.

use std::{
    ffi::{CString, OsStr},
    fs::{File, Metadata},
    os::{fd::OwnedFd, unix::ffi::OsStrExt},
    path::{Path, PathBuf},
};

use rustix::{
    fs::{self, Mode, OFlags, ResolveFlags},
    io::Errno,
};

use crate::files::{
    archive::{Budget, MAX_DEPTH},
    error::{Context, Result, failure},
    job::Job,
    tree,
};

/// Of one collect.
const MAX_ENTRIES: usize = 100_000;
const NO_LINKS: ResolveFlags = ResolveFlags::BENEATH.union(ResolveFlags::NO_SYMLINKS);

pub struct Listing<'a> {
    directory: &'a OwnedFd,
    pub top: Entry,
    /// A directory comes before what it holds.
    pub below: Vec<Entry>,
}

pub struct Entry {
    /// From the directory that is listed.
    pub path: PathBuf,
    pub kind: Kind,
    pub metadata: Metadata,
}

pub enum Kind {
    File,
    Directory,
    Link(CString),
    /// A FIFO, socket or device, which holds nothing to copy.
    Special,
}

impl<'a> Listing<'a> {
    /// One for each of `paths`, which together stay within the limits.
    pub fn of_all(
        directory: &'a OwnedFd,
        paths: &[PathBuf],
        budget: &mut Budget,
        job: &Job,
    ) -> Result<Vec<Self>> {
        let mut walk = Walk {
            directory,
            budget,
            entries: Vec::new(),
            count: 0,
            job,
        };
        let list = |path| {
            walk.add(Path::new(".").join(path), 0)?;
            let top = walk.entries.remove(0);
            let below = std::mem::take(&mut walk.entries);
            match top.kind {
                Kind::File | Kind::Directory | Kind::Link(_) => Ok(Self {
                    directory,
                    top,
                    below,
                }),
                Kind::Special => Err(not_regular()),
            }
        };
        paths.iter().map(list).collect()
    }

    /// For reading. Whoever shares a volume with the job may have put something else there since.
    pub fn open(&self, file: &Entry) -> Result<File> {
        let flags = OFlags::NONBLOCK | OFlags::NOCTTY;
        let (opened, metadata) = open(self.directory, &file.path, flags)?;
        if !metadata.is_file() {
            return Err(not_regular());
        }
        fs::fcntl_setfl(&opened, OFlags::empty()).cannot("open", &file.path)?;
        Ok(opened)
    }
}

/// Opens a directory below `top`, by a way without links.
pub fn enter(top: &OwnedFd, path: &Path) -> rustix::io::Result<OwnedFd> {
    let flags = OFlags::PATH | OFlags::DIRECTORY | OFlags::CLOEXEC;
    fs::openat2(
        top,
        Path::new(".").join(path),
        flags,
        Mode::empty(),
        NO_LINKS,
    )
}

pub fn not_regular() -> crate::spec::Failure {
    failure("it is not a regular file or directory, and no link is followed")
}

fn open(directory: &OwnedFd, path: &Path, flags: OFlags) -> Result<(File, Metadata)> {
    let flags = flags | OFlags::NOFOLLOW | OFlags::CLOEXEC;
    let file = match fs::openat2(directory, path, flags, Mode::empty(), NO_LINKS) {
        Err(Errno::LOOP) => return Err(not_regular()),
        opened => File::from(opened.cannot("open", path)?),
    };
    let metadata = file.metadata().cannot("measure", path)?;
    Ok((file, metadata))
}

struct Walk<'a> {
    directory: &'a OwnedFd,
    budget: &'a mut Budget,
    entries: Vec<Entry>,
    count: usize,
    job: &'a Job,
}

impl Walk<'_> {
    fn add(&mut self, path: PathBuf, depth: usize) -> Result<()> {
        self.job.check()?;
        self.count += 1;
        if self.count > MAX_ENTRIES || depth > MAX_DEPTH {
            return Err(failure(format!(
                "it has over {MAX_ENTRIES} entries or {MAX_DEPTH} levels (pack it in the job)"
            )));
        }
        let (found, metadata) = open(self.directory, &path, OFlags::PATH)?;
        let kind = if metadata.is_file() {
            self.budget.spend(metadata.len())?;
            Kind::File
        } else if metadata.is_dir() {
            Kind::Directory
        } else if metadata.is_symlink() {
            Kind::Link(fs::readlinkat(&found, "", []).cannot("read", &path)?)
        } else {
            Kind::Special
        };
        drop(found);
        let inner = metadata.is_dir().then(|| path.clone());
        self.entries.push(Entry {
            path,
            kind,
            metadata,
        });
        inner.map_or(Ok(()), |path| self.add_contents(&path, depth + 1))
    }

    fn add_contents(&mut self, path: &Path, depth: usize) -> Result<()> {
        let (directory, _) = open(self.directory, path, OFlags::DIRECTORY)?;
        for name in tree::names(directory, usize::MAX).cannot("list", path)? {
            self.add(path.join(OsStr::from_bytes(name.to_bytes())), depth)?;
        }
        Ok(())
    }
}
