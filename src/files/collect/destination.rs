//! Writes the copies. At and below its destination it follows no link: a job may have put it there.
//!
//! The calls are plain ones. On a ring, those to a file system that hangs would use up the worker
//! threads that all other files share.

use std::{
    ffi::OsStr,
    fs::File,
    io,
    os::{fd::OwnedFd, unix::fs::MetadataExt},
    path::Path,
};

use close_err::Closable;
use rustix::{
    fs::{self, AtFlags, FileType, Mode, OFlags, Timespec, Timestamps},
    io::Errno,
};

use super::listing::{Entry, Kind, Listing};
use crate::files::{
    archive::{copy_extents, open_directory},
    error::{Context, Result},
    job::Job,
    names_directory, refuse_special, reserve,
};
use crate::spec::{Collect, CollectInto};

pub struct Destination<'a> {
    to: &'a Path,
    parent: OwnedFd,
    name: &'a OsStr,
}

impl<'a> Destination<'a> {
    /// Makes and opens the directory that will hold the collect's `to`, if it has one.
    pub fn of(collect: &'a Collect) -> Result<Option<Self>> {
        let CollectInto::Host(to) = &collect.into else {
            return Ok(None);
        };
        let name = to.file_name().unwrap_or(OsStr::new("."));
        let parent = Path::new(".").join(to.file_name().and(to.parent()).unwrap_or(to));
        std::fs::create_dir_all(&parent).cannot("create", &parent)?;
        let parent = File::open(&parent).cannot("open", &parent)?.into();
        refuse_special(to)?;
        Ok(Some(Self { to, parent, name }))
    }

    /// The place of `path` in this one, which is taken for a directory.
    pub fn below<'b>(&self, path: &'b Path) -> Result<Destination<'b>> {
        let above = Path::new(self.name).join(path.parent().unwrap_or(path));
        Ok(Destination {
            to: path,
            parent: descend(&self.parent, &above)?,
            name: path.file_name().unwrap_or_default(),
        })
    }

    pub fn fill(&self, listing: &Listing, job: &Job) -> Result<()> {
        let (Listing { top, below, .. }, here) = (listing, Path::new(self.name));
        if let Kind::File | Kind::Link(_) = top.kind {
            let found = fs::statat(&self.parent, here, AtFlags::SYMLINK_NOFOLLOW);
            let exists = found.is_ok_and(|file| FileType::from_raw_mode(file.st_mode).is_dir());
            if !exists && !names_directory(self.to) {
                return place(listing, top, &self.parent, self.name, job);
            }
            let name = top.path.file_name().unwrap_or_default();
            return place(listing, top, &descend(&self.parent, here)?, name, job);
        }
        let root = descend(&self.parent, here)?;
        // Backwards, so that a directory gets its time after all that it holds is there.
        for entry in below.iter().rev().chain([top]) {
            job.check()?;
            let inside = entry.path.strip_prefix(&top.path).unwrap_or(&entry.path);
            match (&entry.kind, inside.parent().zip(inside.file_name())) {
                (Kind::File | Kind::Link(_), Some((parent, name))) => {
                    place(listing, entry, &descend(&root, parent)?, name, job)?;
                }
                (Kind::Directory, _) => {
                    let dated = fs::futimens(descend(&root, inside)?, &times(entry));
                    unless_forbidden(dated).cannot("date", inside)?;
                }
                _ => {}
            }
        }
        Ok(())
    }
}

/// Makes and opens directories.
fn descend(top: &OwnedFd, path: &Path) -> Result<OwnedFd> {
    let top = top.try_clone().cannot("open", path)?;
    path.iter().try_fold(top, |parent, name| {
        match fs::mkdirat(&parent, name, Mode::from_raw_mode(0o777)) {
            Ok(()) | Err(Errno::EXIST) => open_directory(&parent, name),
            Err(error) => Err(error),
        }
        .cannot("create the directory", path)
    })
}

/// The copy gets its name only when whole, which replaces a link and never writes through one.
fn place(
    listing: &Listing,
    entry: &Entry,
    parent: &OwnedFd,
    name: &OsStr,
    job: &Job,
) -> Result<()> {
    // A job that had the destination as a volume has put the file there itself.
    let found = fs::statat(parent, name, AtFlags::SYMLINK_NOFOLLOW);
    if found.is_ok_and(|file| {
        (file.st_dev, file.st_ino) == (entry.metadata.dev(), entry.metadata.ino())
    }) {
        return Ok(());
    }
    reserve::admit(parent, 0).cannot("write", name)?;
    let partial = format!(".sortie-{:016x}", fastrand::u64(..));
    let made = match &entry.kind {
        Kind::Link(target) => fs::symlinkat(target, parent, &partial).map_err(io::Error::from),
        _ => copy(&listing.open(entry)?, entry, parent, &partial, job),
    };
    let placed = made.and_then(|()| {
        let flags = AtFlags::SYMLINK_NOFOLLOW;
        unless_forbidden(fs::utimensat(parent, &partial, &times(entry), flags))?;
        job.check().map_err(io::Error::other)?;
        Ok(fs::renameat(parent, &partial, parent, name)?)
    });
    if placed.is_err() {
        let _ = fs::unlinkat(parent, &partial, AtFlags::empty());
    }
    placed.cannot("write", name)
}

fn copy(from: &File, entry: &Entry, parent: &OwnedFd, name: &str, job: &Job) -> io::Result<()> {
    let is_program = entry.metadata.mode() & 0o100 != 0;
    let mode = Mode::from_raw_mode(if is_program { 0o777 } else { 0o666 });
    let flags = OFlags::WRONLY | OFlags::CREATE | OFlags::EXCL | OFlags::CLOEXEC;
    let to = File::from(fs::openat(parent, name, flags, mode)?);
    copy_extents(from, &to, entry.metadata.len(), |_| job.check())
        .map_err(io::Error::other)
        .flatten()?;
    // A network file system tells only now that it could not write.
    to.close()
}

fn times(entry: &Entry) -> Timestamps {
    Timestamps {
        last_access: Timespec {
            tv_sec: 0,
            tv_nsec: fs::UTIME_OMIT,
        },
        last_modification: Timespec {
            tv_sec: entry.metadata.mtime(),
            tv_nsec: entry.metadata.mtime_nsec(),
        },
    }
}

/// Only its owner may date a file, and some file systems let nobody.
fn unless_forbidden(dated: rustix::io::Result<()>) -> rustix::io::Result<()> {
    match dated {
        Err(Errno::PERM | Errno::NOTSUP | Errno::NOSYS) => Ok(()),
        dated => dated,
    }
}
