//! The one directory that all sortie processes of a host share.

use std::{
    fs::{self, DirBuilder, File, Permissions},
    io::{self, ErrorKind},
    os::{
        fd::{AsFd, BorrowedFd},
        unix::{
            ffi::OsStrExt,
            fs::{DirBuilderExt, PermissionsExt},
        },
    },
    path::{Path, PathBuf},
    str::FromStr,
    sync::Arc,
};

use super::EngineName;
use crate::spec::{Failure, Id, Stage};

/// In a live container's folder: holds the name of its engine.
pub(super) const OWNER: &str = "owner";
/// In a finished container's folder.
pub(super) const RESULT: &str = "status.json";
const CONTAINERS: &str = "containers";
const ENGINES: &str = "engines";
const TRASH: &str = "trash";
/// Its name carries the version of the layout, so that it can be made on a full disk.
const MARKER: &str = "sortie-directory-v1";
/// All the folders in which sortie deletes what it does not know.
const FOLDERS: [&str; 14] = [
    CONTAINERS, ENGINES, TRASH, "blobs", "cache", "etc", "events", "images", "leases", "networks",
    "docker", "layers", "service", "volumes",
];

#[derive(Clone, Debug)]
pub struct Directory {
    path: Arc<Path>,
    containers: Arc<File>,
}

impl Directory {
    /// Makes what is missing. Others may pass through the top to reach the socket, and no further.
    pub fn open(path: &Path) -> Result<Self, Failure> {
        let open = || {
            DirBuilder::new().recursive(true).mode(0o711).create(path)?;
            let path = path.canonicalize()?;
            if path.to_str().is_none() {
                return Err(io::Error::other("its path is not UTF-8"));
            }
            adopt(&path)?;
            for folder in [CONTAINERS, ENGINES, TRASH] {
                let mut builder = DirBuilder::new();
                (builder.recursive(true).mode(0o700)).create(path.join(folder))?;
            }
            crate::sys::spread::spread_subdirectories(&path.join(ENGINES));
            Self::at(path)
        };
        open().map_err(|error| unusable(path, error))
    }

    /// For a reader: makes and changes nothing. `None` if no sortie has used `path` yet.
    pub fn open_existing(path: &Path) -> Result<Option<Self>, Failure> {
        let open = || {
            for name in [MARKER, ENGINES, TRASH] {
                path.join(name).symlink_metadata()?;
            }
            Self::at(path.canonicalize()?)
        };
        match open() {
            Err(error) if error.kind() == ErrorKind::NotFound => Ok(None),
            opened => opened.map(Some).map_err(|error| unusable(path, error)),
        }
    }

    fn at(path: PathBuf) -> io::Result<Self> {
        Ok(Self {
            containers: File::open(path.join(CONTAINERS))?.into(),
            path: path.into(),
        })
    }

    /// Absolute, and free of symbolic links.
    pub fn path(&self) -> &Path {
        &self.path
    }

    /// How the names of this directory's cgroup subtrees begin; an engine's name follows.
    pub fn cgroup_prefix(&self) -> String {
        let sum = crc32fast::hash(self.path.as_os_str().as_bytes());
        format!("sortie-{sum:08x}-")
    }

    pub fn container(&self, id: &Id) -> PathBuf {
        self.path.join(CONTAINERS).join(id.as_str())
    }

    pub(super) fn containers(&self) -> BorrowedFd<'_> {
        self.containers.as_fd()
    }

    pub fn engine(&self, name: &EngineName) -> PathBuf {
        self.path.join(ENGINES).join(name.as_str())
    }

    /// Every id that is taken, in no order.
    pub(super) fn ids(&self) -> io::Result<impl Iterator<Item = Id> + use<>> {
        names(self.path.join(CONTAINERS))
    }

    /// Every engine, dead or alive.
    pub fn engines(&self) -> io::Result<Vec<EngineName>> {
        Ok(names(self.path.join(ENGINES))?.collect())
    }

    /// Frees an id in one step, and returns where its files now wait to be removed.
    pub fn discard(&self, id: &Id) -> io::Result<PathBuf> {
        self.throw_away(&self.container(id))
    }

    /// The same for any folder of the directory.
    pub fn throw_away(&self, folder: &Path) -> io::Result<PathBuf> {
        let discarded = self.trash().join(Id::generate().as_str());
        fs::rename(folder, &discarded)?;
        Ok(discarded)
    }

    /// What is left in it is removed by the next server.
    pub fn trash(&self) -> PathBuf {
        self.path.join(TRASH)
    }

    /// What was discarded and is not yet removed.
    pub fn discarded(&self) -> io::Result<Vec<PathBuf>> {
        let entries = fs::read_dir(self.path.join(TRASH))?;
        entries.map(|entry| Ok(entry?.path())).collect()
    }
}

fn unusable(path: &Path, error: io::Error) -> Failure {
    Failure::io(Stage::Queued, format!("cannot use {path:?}"), error)
        .with_remedy("choose another directory with --dir or SORTIE_DIR")
}

/// Marks a directory as sortie's, unless somebody else's files are where sortie would delete them.
fn adopt(path: &Path) -> io::Result<()> {
    let marker = path.join(MARKER);
    if marker.exists() {
        return Ok(());
    }
    for name in FOLDERS {
        let folder = path.join(name);
        match fs::read_dir(&folder).map(|mut entries| entries.next().is_some()) {
            // Another sortie marks it before it makes anything.
            Ok(true) if marker.exists() => return Ok(()),
            Ok(true) => {
                let message =
                    format!("it is not a sortie directory, and {name}/ in it is not empty");
                return Err(io::Error::other(message));
            }
            Ok(false) => fs::set_permissions(folder, Permissions::from_mode(0o700))?,
            Err(_) => {}
        }
    }
    File::create(marker).map(drop)
}

/// The entries of a folder whose names are a `T`.
fn names<T: FromStr>(folder: PathBuf) -> io::Result<impl Iterator<Item = T>> {
    let entries = fs::read_dir(folder)?;
    Ok(entries.filter_map(|entry| entry.ok()?.file_name().to_str()?.parse().ok()))
}
