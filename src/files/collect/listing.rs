//! What lies at and below one path of a sandbox.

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
};

/// Of one collected directory.
const MAX_ENTRIES: usize = 100_000;

pub struct Listing<'a> {
    sandbox: &'a OwnedFd,
    pub top: Entry,
    /// A directory comes before what it holds.
    pub below: Vec<Entry>,
}

pub struct Entry {
    /// From the sandbox.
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
    pub fn of(sandbox: &'a OwnedFd, path: &Path, budget: Budget, job: &Job) -> Result<Self> {
        let mut walk = Walk {
            sandbox,
            budget,
            entries: Vec::new(),
            job,
        };
        walk.add(Path::new(".").join(path), 0)?;
        let (top, below) = (walk.entries.remove(0), walk.entries);
        match top.kind {
            Kind::File | Kind::Directory => Ok(Self {
                sandbox,
                top,
                below,
            }),
            Kind::Link(_) | Kind::Special => Err(not_regular()),
        }
    }

    /// For reading. Whoever shares a volume with the job may have put something else there since.
    pub fn open(&self, file: &Entry) -> Result<File> {
        let flags = OFlags::NONBLOCK | OFlags::NOCTTY;
        let (opened, metadata) = open(self.sandbox, &file.path, flags)?;
        if !metadata.is_file() {
            return Err(not_regular());
        }
        fs::fcntl_setfl(&opened, OFlags::empty()).cannot("open", &file.path)?;
        Ok(opened)
    }
}

fn not_regular() -> crate::spec::Failure {
    failure("it is not a regular file or directory, and no link is followed")
}

fn open(sandbox: &OwnedFd, path: &Path, flags: OFlags) -> Result<(File, Metadata)> {
    let flags = flags | OFlags::NOFOLLOW | OFlags::CLOEXEC;
    let how = ResolveFlags::BENEATH | ResolveFlags::NO_SYMLINKS;
    let file = match fs::openat2(sandbox, path, flags, Mode::empty(), how) {
        Err(Errno::LOOP) => return Err(not_regular()),
        Err(Errno::NOENT) => return Err(failure("the job left no such file in /sandbox")),
        opened => File::from(opened.cannot("open", path)?),
    };
    let metadata = file.metadata().cannot("measure", path)?;
    Ok((file, metadata))
}

struct Walk<'a> {
    sandbox: &'a OwnedFd,
    budget: Budget,
    entries: Vec<Entry>,
    job: &'a Job,
}

impl Walk<'_> {
    fn add(&mut self, path: PathBuf, depth: usize) -> Result<()> {
        self.job.check()?;
        if self.entries.len() == MAX_ENTRIES || depth > MAX_DEPTH {
            return Err(failure(format!(
                "it has over {MAX_ENTRIES} entries or {MAX_DEPTH} levels (pack it in the job)"
            )));
        }
        let (found, metadata) = open(self.sandbox, &path, OFlags::PATH)?;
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
        let directory = metadata.is_dir().then(|| path.clone());
        self.entries.push(Entry {
            path,
            kind,
            metadata,
        });
        directory.map_or(Ok(()), |path| self.add_contents(&path, depth + 1))
    }

    fn add_contents(&mut self, path: &Path, depth: usize) -> Result<()> {
        let (directory, _) = open(self.sandbox, path, OFlags::DIRECTORY)?;
        for entry in fs::Dir::new(directory).cannot("list", path)? {
            let entry = entry.cannot("list", path)?;
            let name = OsStr::from_bytes(entry.file_name().to_bytes());
            if name != "." && name != ".." {
                self.add(path.join(name), depth)?;
            }
        }
        Ok(())
    }
}
