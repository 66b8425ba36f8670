//! Named volumes. Each is `DIR/volumes/NAME`, with its record in `volume.json` and its files in `_data`.
//!
//! A user takes its [lease](crate::lease) and then calls [`Volumes::create`]. A removal reads the
//! leases and takes the volume away under one lock, for which `create` waits. So either the removal
//! sees the lease, or the user makes the volume anew.

mod backing;
mod fill;

use std::{
    collections::BTreeMap,
    fs::{self, DirBuilder, File, Permissions},
    io::{self, ErrorKind},
    os::unix::fs::{DirBuilderExt, PermissionsExt},
    path::PathBuf,
    time::UNIX_EPOCH,
};

use rustix::mount::{UnmountFlags, unmount};
use serde::{Deserialize, Serialize};

pub use self::backing::{Backing, OptionError};
use crate::{
    journal::Directory,
    lease::{self, Subject},
    rootfs::{self, VolumeFolder},
    spec::{Failure, Id, Name, Stage, Timestamp, cause},
};

/// The label of a volume whose name nobody has chosen.
pub const ANONYMOUS: &str = "com.docker.volume.anonymous";
const RECORD: &str = "volume.json";
const DATA: &str = "_data";
const VERSION: u32 = 1;

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Volume {
    pub name: Name,
    pub created: Timestamp,
    pub labels: BTreeMap<String, String>,
    #[serde(default, rename = "options", skip_serializing_if = "Option::is_none")]
    pub backing: Option<Backing>,
}

/// The stored form of a volume.
#[derive(Serialize, Deserialize)]
struct Record {
    version: u32,
    #[serde(flatten)]
    volume: Volume,
}

#[derive(Debug, thiserror::Error)]
pub enum VolumeError {
    #[error("there is no volume {0} (sortie volume ls lists them)")]
    Missing(Name),
    /// With the containers that use the volume.
    #[error("the volume {} is in use by {}", .0, Vec::from_iter(.1.iter().map(Id::as_str)).join(", "))]
    InUse(Name, Vec<Id>),
    #[error("the record of the volume {0} is damaged, or needs a newer sortie")]
    Damaged(Name),
    #[error("cannot list the volumes: {}", cause(.0))]
    List(io::Error),
    #[error("cannot read the volume {}: {}", .0, cause(.1))]
    Read(Name, io::Error),
    #[error("cannot create the volume {}: {}", .0, cause(.1))]
    Create(Name, io::Error),
    #[error("cannot remove the volume {}: {}", .0, cause(.1))]
    Remove(Name, io::Error),
    #[error("cannot mount the volume {}: {}", .0, cause(.1))]
    Mount(Name, io::Error),
    #[error("cannot fill the volume {}: {}", .0, .1.message)]
    Fill(Name, Failure),
}

impl From<VolumeError> for Failure {
    fn from(error: VolumeError) -> Self {
        use VolumeError::{Create, Fill, List, Mount, Read, Remove};
        let errno = match &error {
            List(cause)
            | Read(_, cause)
            | Create(_, cause)
            | Remove(_, cause)
            | Mount(_, cause) => cause.raw_os_error(),
            Fill(_, failure) => failure.errno,
            _ => None,
        };
        Self {
            errno,
            ..Self::new(Stage::Provisioning, error.to_string())
        }
    }
}

/// The volumes of one directory. Every method but [`data`](Self::data) and [`fill`](Self::fill) blocks.
#[derive(Clone)]
pub struct Volumes {
    directory: Directory,
}

impl Volumes {
    /// Touches nothing.
    pub fn new(directory: &Directory) -> Self {
        Self {
            directory: directory.clone(),
        }
    }

    fn top(&self) -> PathBuf {
        self.directory.path().join("volumes")
    }

    fn folder(&self, name: &Name) -> PathBuf {
        self.top().join(name.as_str())
    }

    /// Where the files of the volume are, or would be.
    pub fn data(&self, name: &Name) -> PathBuf {
        self.folder(name).join(DATA)
    }

    pub fn get(&self, name: &Name) -> Result<Volume, VolumeError> {
        let json =
            fs::read(self.folder(name).join(RECORD)).map_err(|error| match error.kind() {
                ErrorKind::NotFound => VolumeError::Missing(name.clone()),
                _ => VolumeError::Read(name.clone(), error),
            })?;
        match serde_json::from_slice(&json) {
            Ok(Record {
                version: VERSION,
                volume,
            }) => Ok(volume),
            // The record of an anonymous volume is not synced, so a power cut can leave it empty.
            _ if json.is_empty() => Ok(Volume {
                name: name.clone(),
                created: Timestamp(UNIX_EPOCH),
                labels: [(ANONYMOUS.into(), String::new())].into(),
                backing: None,
            }),
            _ => Err(VolumeError::Damaged(name.clone())),
        }
    }

    /// The folder to mount in a container.
    pub fn open(&self, name: &Name) -> Result<VolumeFolder, VolumeError> {
        let path = self.data(name);
        match self.get(name)?.backing {
            Some(backing) => {
                (backing.open(path)).map_err(|error| VolumeError::Mount(name.clone(), error))
            }
            None => Ok(VolumeFolder {
                path,
                is_read_only: false,
            }),
        }
    }

    /// Ordered by name. A volume whose record is damaged is left out.
    pub fn list(&self) -> Result<Vec<Volume>, VolumeError> {
        let entries = match fs::read_dir(self.top()) {
            Err(error) if error.kind() == ErrorKind::NotFound => return Ok(Vec::new()),
            entries => entries.map_err(VolumeError::List)?,
        };
        let mut volumes = Vec::new();
        for entry in entries {
            let name = entry.map_err(VolumeError::List)?.file_name();
            match name.to_string_lossy().parse().map(|name| self.get(&name)) {
                Ok(Ok(volume)) => volumes.push(volume),
                Ok(Err(error @ VolumeError::Read(..))) => return Err(error),
                _ => {}
            }
        }
        volumes.sort_by(|a, b| a.name.cmp(&b.name));
        Ok(volumes)
    }

    /// Makes the volume whole or not at all. False if it exists, and then its labels stay as they are.
    pub fn create(
        &self,
        name: &Name,
        labels: BTreeMap<String, String>,
        backing: Option<Backing>,
    ) -> Result<bool, VolumeError> {
        let volume = Volume {
            name: name.clone(),
            created: Timestamp::now(),
            labels,
            backing,
        };
        self.make(volume)
            .map_err(|error| VolumeError::Create(name.clone(), error))
    }

    fn make(&self, volume: Volume) -> io::Result<bool> {
        DirBuilder::new()
            .recursive(true)
            .mode(0o700)
            .create(self.top())?;
        let folder = self.folder(&volume.name);
        let lock = File::open(self.top())?;
        lock.lock_shared()?;
        if folder.try_exists()? {
            return Ok(false);
        }
        drop(lock);

        let draft = tempfile::tempdir_in(self.top())?;
        let record = draft.path().join(RECORD);
        let is_plain = volume.labels.contains_key(ANONYMOUS) && volume.backing.is_none();
        fs::write(
            &record,
            serde_json::to_vec(&Record {
                version: VERSION,
                volume,
            })?,
        )?;
        if !is_plain {
            File::open(&record)?.sync_data()?;
        }
        let data = draft.path().join(DATA);
        fs::create_dir(&data)?;
        fs::set_permissions(&data, Permissions::from_mode(0o755))?;
        match fs::rename(&draft, folder) {
            Err(error) if error.kind() == ErrorKind::DirectoryNotEmpty => Ok(false),
            renamed => renamed.map(|()| true),
        }
    }

    /// Removes a volume that has no lease, with its files unless those are [elsewhere](Backing).
    pub fn remove(&self, name: &Name) -> Result<(), VolumeError> {
        let failed = |error: io::Error| match error.kind() {
            ErrorKind::NotFound => VolumeError::Missing(name.clone()),
            _ => VolumeError::Remove(name.clone(), error),
        };
        let lock = File::open(self.top()).map_err(failed)?;
        lock.lock().map_err(failed)?;
        // A volume that is made after this check may have a lease that the next line misses.
        self.folder(name).symlink_metadata().map_err(failed)?;
        let users =
            lease::holders(self.directory.path(), &Subject::volume(name)).map_err(failed)?;
        if !users.is_empty() {
            return Err(VolumeError::InUse(
                name.clone(),
                users.into_iter().collect(),
            ));
        }
        // Most volumes are no mount point. The removal below enters no mount in any case.
        let _ = unmount(
            self.data(name),
            UnmountFlags::DETACH | UnmountFlags::NOFOLLOW,
        );
        let discarded = self
            .directory
            .throw_away(&self.folder(name))
            .map_err(failed)?;
        drop(lock);
        rootfs::remove_tree(&discarded).map_err(failed)
    }

    /// The bytes that its files take on disk.
    pub fn size(&self, name: &Name) -> u64 {
        rootfs::tree_usage(&self.data(name))
    }
}
