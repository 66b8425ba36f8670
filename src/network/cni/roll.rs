//! The host's roll of who is attached to each network.
//!
//! GC removes whatever is not named as valid, so it needs the attachments of every sortie process,
//! whatever its directory. The roll is under `/run`, because no attachment outlives a reboot.

use std::{
    fs::{self, DirBuilder, File, TryLockError},
    io::{self, ErrorKind},
    os::unix::fs::DirBuilderExt,
    path::{Path, PathBuf},
    time::Duration,
};

/// What all sortie processes of the host share.
pub const HOST_STATE: &str = "/run/sortie-cni";
/// Marks the last GC. No container's name starts with a dot.
const COLLECTED: &str = ".collected";
const GC_INTERVAL: Duration = Duration::from_secs(600);
const LOCK_RETRY: Duration = Duration::from_millis(20);

/// Holds a lock: shared for ADD and DEL, and exclusive for GC, which must not overlap them.
pub struct Roll {
    path: PathBuf,
    _locked: File,
}

pub fn open_folder(path: &Path) -> io::Result<File> {
    DirBuilder::new().recursive(true).mode(0o700).create(path)?;
    File::open(path)
}

/// Waits for a lock without blocking the thread.
pub async fn lock(file: &File, attempt: fn(&File) -> Result<(), TryLockError>) -> io::Result<()> {
    loop {
        match attempt(file) {
            Err(TryLockError::WouldBlock) => tokio::time::sleep(LOCK_RETRY).await,
            locked => return Ok(locked?),
        }
    }
}

fn folder(network: &str) -> PathBuf {
    Path::new(HOST_STATE).join("networks").join(network)
}

impl Roll {
    pub async fn share(network: &str) -> io::Result<Self> {
        let path = folder(network);
        let _locked = open_folder(&path)?;
        lock(&_locked, File::try_lock_shared).await?;
        Ok(Self { path, _locked })
    }

    /// The roll, if a GC is due and no plugin is running on the network.
    pub fn for_gc(network: &str) -> Option<Self> {
        let path = folder(network);
        let last = fs::metadata(path.join(COLLECTED)).and_then(|file| file.modified());
        if last.is_ok_and(|last| last.elapsed().is_ok_and(|age| age < GC_INTERVAL)) {
            return None;
        }
        let _locked = File::open(&path).ok()?;
        _locked.try_lock().ok()?;
        fs::write(path.join(COLLECTED), "\n").ok()?;
        Some(Self { path, _locked })
    }

    pub fn enter(&self, container: &str) -> io::Result<()> {
        File::create(self.path.join(container)).map(drop)
    }

    pub fn strike(&self, container: &str) -> io::Result<()> {
        match fs::remove_file(self.path.join(container)) {
            Err(error) if error.kind() == ErrorKind::NotFound => Ok(()),
            removed => removed,
        }
    }

    pub fn containers(&self) -> io::Result<Vec<String>> {
        let name = |entry: fs::DirEntry| entry.file_name().to_string_lossy().into_owned();
        let names = fs::read_dir(&self.path)?.map(|entry| entry.map(name));
        let mut names: Vec<_> = names.collect::<io::Result<_>>()?;
        names.retain(|name| name != COLLECTED);
        Ok(names)
    }
}
