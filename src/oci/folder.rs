//! A container's folder: `state.json`, a copy of its `config.json`, and until the start a FIFO.
//! It is locked while the container is being created or deleted.

use std::{
    fs::{self, File},
    io::{self, Write},
    os::unix::fs::MetadataExt,
    path::{Path, PathBuf},
    time::{Duration, Instant},
};

use rustix::fs::{AtFlags, FlockOperation, Mode, OFlags, flock, openat, statat, unlinkat};

use super::{Result, cannot, refuse};

pub const STATE: &str = "state.json";
pub const DRAFT: &str = "state.json.new";
pub const CONFIG: &str = "config.json";
pub const FIFO: &str = "exec.fifo";
/// How long to wait for another command that has the folder locked.
const LOCK_TIMEOUT: Duration = Duration::from_secs(5);

/// Held by descriptor, so that it is never mistaken for a later one of the same name.
pub struct Folder {
    pub path: PathBuf,
    pub file: File,
}

pub fn path_of(root: &Path, id: &str) -> Result<PathBuf> {
    let allowed = |c: char| c.is_ascii_alphanumeric() || "_+-.".contains(c);
    if ["", ".", ".."].contains(&id) || id.len() > 255 || !id.chars().all(allowed) {
        return refuse("invalid container ID format: use 1 to 255 of A-Za-z0-9_+-.");
    }
    Ok(root.join(id))
}

impl Folder {
    pub fn open(path: PathBuf) -> io::Result<Self> {
        let flags = OFlags::DIRECTORY | OFlags::NOFOLLOW | OFlags::CLOEXEC;
        let file = rustix::fs::open(&path, flags, Mode::empty())?.into();
        Ok(Self { path, file })
    }

    pub fn open_file(&self, name: &str, flags: OFlags) -> rustix::io::Result<File> {
        openat(&self.file, name, flags | OFlags::CLOEXEC, 0o600.into()).map(File::from)
    }

    pub fn read(&self, name: &str) -> io::Result<String> {
        io::read_to_string(self.open_file(name, OFlags::RDONLY)?)
    }

    pub fn write(&self, name: &str, content: &[u8]) -> io::Result<()> {
        self.open_file(name, OFlags::WRONLY | OFlags::CREATE | OFlags::TRUNC)?
            .write_all(content)
    }

    pub fn has(&self, name: &str) -> bool {
        statat(&self.file, name, AtFlags::empty()).is_ok()
    }

    pub fn is_locked(&self) -> bool {
        let free = flock(&self.file, FlockOperation::NonBlockingLockShared).is_ok();
        !(free && flock(&self.file, FlockOperation::Unlock).is_ok())
    }

    /// Returns when `done` holds, or when a command that hangs has been given enough time.
    pub async fn wait_until(&self, done: impl Fn(&Self) -> bool) {
        let start = Instant::now();
        while !done(self) && start.elapsed() < LOCK_TIMEOUT {
            tokio::time::sleep(Duration::from_millis(2)).await;
        }
    }

    pub async fn lock(&self) {
        self.wait_until(|it| flock(&it.file, FlockOperation::NonBlockingLockExclusive).is_ok())
            .await;
    }

    pub fn exists(&self) -> bool {
        self.file.metadata().is_ok_and(|folder| folder.nlink() > 0)
    }

    pub fn remove(&self) -> Result {
        for name in [STATE, DRAFT, CONFIG, FIFO] {
            let _ = unlinkat(&self.file, name, AtFlags::empty());
        }
        if !self.exists() {
            return Ok(());
        }
        fs::remove_dir(&self.path).map_err(cannot(format!("remove {:?}", self.path)))
    }
}
