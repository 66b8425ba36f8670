//! Says which sortie directory each bridge of the host belongs to.

use std::{
    fs::{self, File},
    io,
    path::{Path, PathBuf},
};

use super::error::{Result, cannot};
use crate::network::cni::{HOST_STATE, open_folder};

/// A claim is a link to this folder of the directory, so it lapses when the directory is deleted.
const TARGET: &str = "engines";

/// Waits for the lock on a folder, which is made if it is missing.
pub fn lock_folder(path: &Path) -> io::Result<File> {
    let folder = open_folder(path)?;
    folder.lock().map(|()| folder)
}

/// While it lives, no other process adds or removes a bridge, a bridge's port or a rule.
pub struct Claims {
    _locked: File,
}

fn folder() -> PathBuf {
    Path::new(HOST_STATE).join("bridges")
}

impl Claims {
    /// False if sortie has made no bridge since the host started, or the caller is not root.
    pub fn exist() -> bool {
        folder().exists()
    }

    pub fn lock() -> Result<Self> {
        let _locked = lock_folder(&folder()).map_err(cannot("lock the host's list of bridges"))?;
        Ok(Self { _locked })
    }

    /// The directory that has `bridge`.
    pub fn owner(bridge: &str) -> Option<PathBuf> {
        let target = fs::read_link(folder().join(bridge)).ok()?;
        target.parent().filter(|_| target.exists()).map(Into::into)
    }

    /// Whether `directory` has `bridge` or can take it.
    pub fn allow(bridge: &str, directory: &Path) -> bool {
        Self::owner(bridge).is_none_or(|owner| owner == directory)
    }

    /// False if another directory has it.
    pub fn take(&self, bridge: &str, directory: &Path) -> Result<bool> {
        if let Some(owner) = Self::owner(bridge) {
            return Ok(owner == directory);
        }
        self.give_up(bridge);
        std::os::unix::fs::symlink(directory.join(TARGET), folder().join(bridge))
            .map_err(cannot("claim a bridge"))?;
        Ok(true)
    }

    pub fn give_up(&self, bridge: &str) {
        let _ = fs::remove_file(folder().join(bridge));
    }
}
