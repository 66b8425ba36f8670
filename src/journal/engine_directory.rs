//! An engine's place in the directory. Only the holder of its lock may touch its journal, its
//! cgroups and its containers.

use std::{
    fs::{self, File, TryLockError},
    io::{self, ErrorKind},
    os::{
        fd::{AsFd, BorrowedFd},
        unix::fs::{FileExt, MetadataExt},
    },
    path::{Path, PathBuf},
    thread,
    time::{Duration, Instant},
};

use rustix::{
    fs::{AtFlags, Mode, OFlags, RenameFlags, renameat_with},
    io::Errno,
};

use super::{
    Directory, EngineName, Lookup, Record, Role,
    ballast::Ballast,
    directory::{OWNER, RESULT},
    log,
    nursery::Nursery,
};
use crate::spec::Id;

/// Another command may lock or clear a directory that was made but not yet locked, since it looks
/// like that of a dead engine. It lets go at once, unless it is itself stopped.
const SWEEP_PATIENCE: Duration = Duration::from_secs(10);
const SWEEP_PAUSE: Duration = Duration::from_millis(1);

#[derive(Debug)]
pub struct EngineDirectory {
    directory: Directory,
    name: EngineName,
    folder: File,
    lock: File,
    ballast: Ballast,
    nursery: Nursery,
}

#[derive(Debug, PartialEq, Eq)]
pub enum Claim {
    Won,
    Taken,
}

impl EngineDirectory {
    /// Takes the directory, making it if it is new. `None` if a live process holds it.
    pub fn take(directory: &Directory, name: &EngineName) -> io::Result<Option<Self>> {
        let deadline = Instant::now() + SWEEP_PATIENCE;
        loop {
            match fs::create_dir(directory.engine(name)) {
                Err(error) if error.kind() != ErrorKind::AlreadyExists => return Err(error),
                _ => {}
            }
            let taken = Self::take_existing(directory, name);
            let met_a_sweep = match &taken {
                Err(error) => error.kind() == ErrorKind::NotFound,
                // The name of a foreground engine is new, so no engine can be its holder.
                Ok(home) => home.is_none() && name.role() == Role::Foreground,
            };
            if !met_a_sweep || Instant::now() > deadline {
                return taken;
            }
            thread::sleep(SWEEP_PAUSE);
        }
    }

    /// As [`take`](Self::take), but `NotFound` if there is no such directory.
    pub fn take_existing(directory: &Directory, name: &EngineName) -> io::Result<Option<Self>> {
        let path = directory.engine(name);
        let mut options = File::options();
        let lock = (options.write(true).create(true).truncate(false)).open(path.join(OWNER))?;
        match lock.try_lock() {
            Err(TryLockError::WouldBlock) => return Ok(None),
            locked => locked?,
        }
        let held = lock.metadata()?;
        if fs::metadata(path.join(OWNER))?.ino() != held.ino() {
            return Err(ErrorKind::NotFound.into());
        }
        if held.len() == 0 {
            lock.write_all_at(name.as_str().as_bytes(), 0)?;
        }
        let nursery = Nursery::within(path.clone());
        if held.len() > 0 {
            nursery.clear()?;
        }
        Ok(Some(Self {
            directory: directory.clone(),
            name: name.clone(),
            folder: File::open(&path)?,
            lock,
            ballast: Ballast::within(path),
            nursery,
        }))
    }

    pub fn name(&self) -> &EngineName {
        &self.name
    }

    pub fn directory(&self) -> &Directory {
        &self.directory
    }

    pub fn path(&self) -> PathBuf {
        self.directory.engine(&self.name)
    }

    pub fn folder(&self) -> BorrowedFd<'_> {
        self.folder.as_fd()
    }

    /// Claims an id by giving it a folder. The journal must name the id first.
    pub fn claim(&self, id: &Id) -> io::Result<Claim> {
        self.nursery.with_place(self.folder(), |place, name| {
            rustix::fs::mkdirat(place, name, Mode::from_raw_mode(0o755))?;
            let owner = format!("{name}/{OWNER}");
            // A hard link, because it costs no inode.
            let signed = rustix::fs::linkat(&self.folder, OWNER, place, &owner, AtFlags::empty());
            let containers = self.directory.containers();
            let rename = |flags| renameat_with(place, name, containers, id.as_str(), flags);
            let moved = signed.and_then(|()| match rename(RenameFlags::NOREPLACE) {
                // Without the flag, which NFS lacks, only an empty folder is replaced.
                Err(Errno::INVAL) => rename(RenameFlags::empty()),
                moved => moved,
            });
            if moved.is_err() {
                let _ = rustix::fs::unlinkat(place, &owner, AtFlags::empty());
                let _ = rustix::fs::unlinkat(place, name, AtFlags::REMOVEDIR);
            }
            match moved {
                Ok(()) => Ok(Claim::Won),
                Err(Errno::EXIST | Errno::NOTEMPTY) => Ok(Claim::Taken),
                Err(error) => Err(error.into()),
            }
        })
    }

    /// Removes the folder of a claim that was cut short. One with anything in it stays.
    pub fn withdraw_claim(&self, id: &Id) {
        let _ = rustix::fs::unlinkat(self.directory.containers(), id.as_str(), AtFlags::REMOVEDIR);
    }

    /// For a folder that has lost its owner in a crash of the host.
    fn sign(&self, id: &Id) -> io::Result<Claim> {
        let (to, path) = (self.directory.containers(), format!("{id}/{OWNER}"));
        match rustix::fs::linkat(&self.folder, OWNER, to, path, AtFlags::empty()) {
            Ok(()) => Ok(Claim::Won),
            Err(Errno::EXIST) => Ok(Claim::Taken),
            Err(error) => Err(error.into()),
        }
    }

    /// After a crash, for an id that it has held: makes up for a claim that was lost.
    pub fn reclaim(&self, id: &Id) -> io::Result<Claim> {
        match self.directory.lookup(id)? {
            Lookup::Absent => self.claim(id),
            Lookup::Live(Some(owner)) if owner == self.name => Ok(Claim::Won),
            Lookup::Live(None) => self.sign(id),
            _ => Ok(Claim::Taken),
        }
    }

    /// How many ids it has claimed and not yet given up.
    pub fn claims(&self) -> io::Result<usize> {
        Ok(self.lock.metadata()?.nlink().saturating_sub(1) as usize)
    }

    /// Whether nothing was ever written down in it.
    pub fn is_unused(&self) -> bool {
        self.claims().is_ok_and(|count| count == 0) && log::is_blank(&self.path())
    }

    /// All in a live container's folder but the claim.
    pub fn contents(folder: &Path) -> io::Result<Vec<PathBuf>> {
        let paths = fs::read_dir(folder)?.map(|entry| Ok(entry?.path()));
        let is_claim =
            |path: &io::Result<PathBuf>| path.as_ref().is_ok_and(|it| it.ends_with(OWNER));
        paths.filter(|path| !is_claim(path)).collect()
    }

    /// Keeps room for so many results.
    pub fn reserve_for(&self, results: usize) {
        self.ballast.grow_for(results);
    }

    /// Moves this file of the container to where [`store`](Self::store) writes, which spares an inode.
    /// Says whether it has.
    pub fn reuse_for_result(&self, id: &Id, name: &str) -> bool {
        let containers = self.directory.containers();
        let spent = format!("{id}/{name}");
        let renamed =
            rustix::fs::renameat(containers, &spent, containers, format!("{id}/{RESULT}"));
        if renamed.is_err_and(|error| error != Errno::NOENT) {
            let _ = rustix::fs::unlinkat(containers, spent, AtFlags::empty());
        }
        renamed.is_ok()
    }

    /// Stores a result and gives up the container, which anybody may then remove.
    pub fn store(&self, record: &Record) -> io::Result<()> {
        let path = format!("{}/{RESULT}", record.status.id);
        let flags = OFlags::WRONLY | OFlags::CREATE | OFlags::CLOEXEC;
        let mode = Mode::RUSR | Mode::WUSR;
        let file = rustix::fs::openat(self.directory.containers(), path, flags, mode)?;
        rustix::fs::fchmod(&file, mode)?;
        self.store_in(file.as_fd(), record)
    }

    /// As [`store`](Self::store), if the file is open already, and only this user can read it.
    pub fn store_in(&self, file: BorrowedFd, record: &Record) -> io::Result<()> {
        let containers = self.directory.containers();
        let id = &record.status.id;
        let bytes = record.to_stored()?;
        let write = || {
            let mut written = 0;
            while written < bytes.len() {
                written += rustix::io::pwrite(file, &bytes[written..], written as u64)?;
            }
            // Cut afterwards, since ext4 flushes a file that was first cut to nothing.
            io::Result::Ok(rustix::fs::ftruncate(file, written as u64)?)
        };
        write().or_else(|error| match error.kind() {
            ErrorKind::StorageFull | ErrorKind::QuotaExceeded
                if self.ballast.give_up(bytes.len()).is_ok() =>
            {
                write()
            }
            _ => Err(error),
        })?;
        match rustix::fs::unlinkat(containers, format!("{id}/{OWNER}"), AtFlags::empty()) {
            Ok(()) | Err(Errno::NOENT) => Ok(()),
            Err(error) => Err(error.into()),
        }
    }

    /// Removes the directory, once nothing is left that its journal would be needed for.
    pub fn vacate(&self) -> io::Result<()> {
        self.empty()?;
        // The reaper of a dead engine takes no lock, and may have left another note since.
        while fs::remove_dir(self.path())
            .is_err_and(|error| error.kind() == ErrorKind::DirectoryNotEmpty)
        {
            match Self::take_existing(&self.directory, &self.name) {
                Ok(Some(again)) if again.is_unused() => again.empty()?,
                // Whoever has taken the directory in between removes it in turn.
                _ => break,
            }
        }
        Ok(())
    }

    fn empty(&self) -> io::Result<()> {
        self.nursery.clear()?;
        // The lock goes last, or another could take the directory and find half a journal.
        Self::contents(&self.path())?
            .iter()
            .try_for_each(fs::remove_file)?;
        fs::remove_file(self.path().join(OWNER))
    }
}
