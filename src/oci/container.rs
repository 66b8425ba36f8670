//! A container as its folder records it, and its status as the kernel tells it.

use std::{
    collections::BTreeMap,
    fs::{DirBuilder, File},
    io::{self, ErrorKind},
    os::unix::fs::{DirBuilderExt, MetadataExt},
    path::{Path, PathBuf},
};

use rustix::{
    fs::{AtFlags, FlockOperation, OFlags, flock, mkfifoat, renameat, unlinkat},
    io::Errno,
};
use serde::{Deserialize, Serialize};
use serde_json::Value;

use super::{
    Error, Result, cannot,
    folder::{CONFIG, DRAFT, FIFO, Folder, STATE, path_of},
    refuse,
};
pub use crate::launch::bundle::Status;
use crate::{
    cgroup::{Cgroup, Handle},
    launch::{Running, bundle::Extras},
    rootfs,
    spawn::{self, Child, Identity},
    spec::{Timestamp, bundle::Bundle},
};

const VERSION: u32 = 1;
const MISSING: &str = "container does not exist";

#[derive(Serialize, Deserialize)]
pub struct Record {
    version: u32,
    boot_id: String,
    pub bundle: PathBuf,
    pub rootfs: PathBuf,
    pub created: Timestamp,
    pub annotations: BTreeMap<String, String>,
    /// Recorded before the cgroup is made.
    pub cgroup: Option<Handle>,
    pub process: Option<Identity>,
    pub creating: bool,
}

pub struct Container {
    pub id: String,
    pub record: Record,
    folder: Folder,
}

async fn boot_id() -> Result<String> {
    spawn::boot_id()
        .await
        .map_err(cannot("read the boot id (is /proc mounted?)"))
}

impl Record {
    fn read(folder: &Folder) -> Result<Self> {
        let path = folder.path.join(STATE);
        let text = match folder.read(STATE) {
            Err(error) if error.kind() == ErrorKind::NotFound => return refuse(MISSING),
            text => text.map_err(cannot(format!("read {path:?}")))?,
        };
        let damaged = |error| Error(format!("{path:?} is damaged: {error}; remove its folder"));
        let value: Value = serde_json::from_str(&text).map_err(damaged)?;
        if value["version"] != VERSION {
            return refuse(format!(
                "{path:?} is from another runtime or a later sortie-oci: use that one"
            ));
        }
        serde_json::from_value(value).map_err(damaged)
    }
}

impl Container {
    /// Takes the id, and keeps the folder locked until [`created`](Self::created).
    pub async fn claim(root: &Path, id: &str, bundle: &Bundle, config: &str) -> Result<Self> {
        let path = path_of(root, id)?;
        let record = Record {
            version: VERSION,
            boot_id: boot_id().await?,
            bundle: bundle.directory.clone(),
            rootfs: bundle.root().into(),
            created: Timestamp::now(),
            annotations: bundle.annotations.clone(),
            cgroup: None,
            process: None,
            creating: true,
        };
        let made = DirBuilder::new().mode(0o700).recursive(true).create(root);
        made.map_err(cannot(format!(
            "create {root:?} (name another folder with --root)"
        )))?;
        let folder = match DirBuilder::new()
            .mode(0o700)
            .create(&path)
            .and_then(|()| Folder::open(path))
        {
            Err(error) if error.kind() == ErrorKind::AlreadyExists => {
                return refuse("container with given ID already exists");
            }
            folder => folder.map_err(cannot(format!("create a folder in {root:?}")))?,
        };
        folder.lock().await;
        if let Err(error) = folder.write(CONFIG, config.as_bytes()) {
            folder.remove()?;
            return Err(cannot(format!("write to {root:?}"))(error));
        }
        Ok(Self {
            id: id.into(),
            record,
            folder,
        })
    }

    pub async fn open(root: &Path, id: &str) -> Result<Self> {
        Self::find(root, id)
            .await?
            .map_or_else(|| refuse(MISSING), Ok)
    }

    pub async fn find(root: &Path, id: &str) -> Result<Option<Self>> {
        let Some(folder) = Self::folder(root, id)? else {
            return Ok(None);
        };
        // `run` records its command a moment after that has started.
        let has_process =
            |it: &Folder| Record::read(it).is_ok_and(|record| record.process.is_some());
        folder
            .wait_until(|it| !it.is_locked() || has_process(it))
            .await;
        if !folder.has(STATE) {
            return Ok(None);
        }
        let mut record = Record::read(&folder)?;
        if record.boot_id != boot_id().await? {
            (record.process, record.cgroup) = (None, None);
        }
        Ok(Some(Self {
            id: id.into(),
            record,
            folder,
        }))
    }

    fn folder(root: &Path, id: &str) -> Result<Option<Folder>> {
        match Folder::open(path_of(root, id)?) {
            Err(error) if error.kind() == ErrorKind::NotFound => Ok(None),
            folder => folder
                .map(Some)
                .map_err(cannot(format!("open {id} in {root:?}"))),
        }
    }

    /// Frees an id whose `create` was killed before it had recorded anything.
    pub fn remove_remains(root: &Path, id: &str) -> Result {
        match Self::folder(root, id)? {
            Some(folder) if !folder.is_locked() && !folder.has(STATE) => folder.remove(),
            _ => Ok(()),
        }
    }

    pub fn save(&self) -> Result {
        let folder = &self.folder;
        let save = || {
            folder.write(DRAFT, &serde_json::to_vec(&self.record)?)?;
            io::Result::Ok(renameat(&folder.file, DRAFT, &folder.file, STATE)?)
        };
        save().map_err(cannot(format_args!("save the state in {:?}", folder.path)))
    }

    pub fn created(&mut self) -> Result {
        self.record.creating = false;
        self.save()?;
        flock(&self.folder.file, FlockOperation::Unlock).map_err(cannot("unlock the state"))
    }

    /// Waits for any other command that is deleting it. False if that has done so.
    pub async fn lock(&self) -> bool {
        self.folder.lock().await;
        self.folder.exists()
    }

    pub fn remove(&self) -> Result {
        self.folder.remove()
    }

    pub fn owner(&self) -> u32 {
        self.folder.file.metadata().map_or(0, |folder| folder.uid())
    }

    /// As it was at the creation.
    pub fn bundle(&self) -> Result<Bundle> {
        let config = self
            .folder
            .read(CONFIG)
            .map_err(cannot("read the saved config.json"))?;
        Ok(Bundle::parse(self.record.bundle.clone(), &config)?)
    }

    /// For a further process, which gets the same restrictions as the first.
    pub fn complete_bundle(&self) -> Result<Bundle> {
        let mut bundle = rootfs::complete_bundle(self.bundle()?)?;
        rootfs::add_home(&mut bundle.blueprint.process, &self.record.rootfs);
        Ok(bundle)
    }

    /// `None` once its first process has ended.
    pub async fn running(&self, bundle: &Bundle) -> Result<Option<Running>> {
        let child = self.process().await?;
        Ok(child.map(|child| Running::new(child, Extras::of(&self.id, bundle))))
    }

    pub fn cgroup(&self) -> Result<Cgroup> {
        let handle = self.record.cgroup.as_ref();
        handle.map_or_else(
            || refuse("container not running"),
            |handle| Ok(handle.open()),
        )
    }

    /// Its first process, while that lives.
    pub async fn process(&self) -> Result<Option<Child>> {
        let Some(identity) = self.record.process else {
            return Ok(None);
        };
        let child = Child::adopt(identity)
            .await
            .map_err(cannot("find the container's process"))?;
        Ok(child.filter(|child| !child.has_ended()))
    }

    pub async fn status(&self) -> Result<Status> {
        Ok(if self.record.creating && self.folder.is_locked() {
            Status::Creating
        } else if self.process().await?.is_none() {
            Status::Stopped
        } else if self.cgroup()?.is_frozen().await {
            Status::Paused
        } else if self.folder.has(FIFO) {
            Status::Created
        } else {
            Status::Running
        })
    }

    /// The end on which the first process waits. It can also write, so it never sees an end.
    pub fn make_fifo(&self) -> Result<File> {
        mkfifoat(&self.folder.file, FIFO, 0o600.into())
            .and_then(|()| self.folder.open_file(FIFO, OFlags::RDWR))
            .map_err(cannot("create the FIFO for start"))
    }

    /// The other end, which only one `start` gets.
    pub fn take_fifo(&self) -> Result<File> {
        let opened = self
            .folder
            .open_file(FIFO, OFlags::WRONLY | OFlags::NONBLOCK);
        match opened
            .and_then(|end| unlinkat(&self.folder.file, FIFO, AtFlags::empty()).map(|()| end))
        {
            Err(Errno::NOENT) => refuse("cannot start an already running container"),
            Err(Errno::NXIO) => refuse("cannot start a container that has stopped"),
            end => end.map_err(cannot("open the FIFO for start")),
        }
    }
}
