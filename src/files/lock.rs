//! Locks between processes, which a killed holder lets go of.

use std::{
    fs::{self, File, TryLockError},
    os::unix::fs::MetadataExt,
    path::{Path, PathBuf},
    time::Duration,
};

use super::{
    error::{Context, Result},
    job::Job,
};

/// A blocked `flock` cannot be cancelled, so locks are polled.
const POLL_EVERY: Duration = Duration::from_millis(20);

pub fn open(path: &Path) -> Result<File> {
    let mut options = File::options();
    options.read(true).write(true).create(true).truncate(false);
    options.open(path).cannot("open", path)
}

/// Whether an attempt to lock `path` succeeded.
pub fn taken(attempt: Result<(), TryLockError>, path: &Path) -> Result<bool> {
    match attempt {
        Ok(()) => Ok(true),
        Err(TryLockError::WouldBlock) => Ok(false),
        Err(TryLockError::Error(error)) => Err(error).cannot("lock", path),
    }
}

/// Repeats `attempt` until it gives something.
pub fn wait<T>(job: &Job, mut attempt: impl FnMut() -> Result<Option<T>>) -> Result<T> {
    loop {
        match attempt()? {
            Some(lock) => return Ok(lock),
            None => job.sleep(POLL_EVERY)?,
        }
    }
}

/// A file that one process holds at a time, and that is removed when it lets go.
pub struct Claim {
    pub file: File,
    pub path: PathBuf,
}

impl Claim {
    pub fn try_take(path: &Path) -> Result<Option<Self>> {
        let file = open(path)?;
        let held = taken(file.try_lock(), path)? && is_at(&file, path);
        let path = path.to_owned();
        Ok(held.then(|| Self { file, path }))
    }
}

impl Drop for Claim {
    fn drop(&mut self) {
        if is_at(&self.file, &self.path) {
            drop(fs::remove_file(&self.path));
        }
    }
}

/// The holder before may have removed or renamed the file after it was opened here.
pub fn is_at(file: &File, path: &Path) -> bool {
    matches!((file.metadata(), fs::metadata(path)), (Ok(a), Ok(b)) if a.ino() == b.ino())
}
