//! The store on disk, under `DIR/images/v1`:
//!
//! | | |
//! |---|---|
//! | `names/HASH` | a [`Name`], under the hash of its reference |
//! | `records/ID` | a [`Record`], under the digest of the image's configuration |
//! | `untagged/ID` | an empty file, which keeps an image that has no name |
//! | `by-id/ID/HASH` | an empty file for each name of an image, so that its names are found quickly |
//! | `layers/KEY`, `layers/KEY.json` | an unpacked layer, and its [`Layer`] |
//! | `layers/KEY.DIFF_ID` | the outline that gives the layer's archive with that digest |
//! | `layers/KEY.packed` | for a layer that came without an outline: a link to the digest that it packs to |
//! | `layers/KEY.unsynced` | a link to the id of the boot in which the layer was added, until it is synced |
//! | `layers/KEY.blobs` | where registries have the layer |
//! | `steps/KEY`, `caches/KEY` | the [build cache](super::build_cache) |
//! | `tmp/` | work in progress, each directory locked by its writer |
//! | `lock` | shared by those who add, and held alone to remove |
//! | `prune-wanted` | there while something may be left to remove |
//!
//! Each file appears whole, by a rename, and only after all that it refers to is on disk.

use std::{
    fs::{self, DirBuilder, File, Metadata},
    io::{self, BufReader, Write},
    os::unix::fs::{DirBuilderExt, MetadataExt, PermissionsExt},
    path::{Path, PathBuf},
};

use serde::{Deserialize, Serialize, de::DeserializeOwned};

use super::{content::StoredLayer, manifest::Defaults, reference::Reference};
use crate::{
    files::{
        digest::Digest,
        error::{Context, Result, failure},
        job::Job,
        lock,
    },
    spec::Timestamp,
};

const FORMAT: &str = "v1";
/// Short, since all of an image's layers are named in one page of mount options.
const KEY_DIGITS: usize = 20;

#[derive(Default, Serialize, Deserialize)]
pub struct Record {
    /// Chain ids, lowest first.
    pub layers: Vec<Digest>,
    pub size_bytes: u64,
    pub defaults: Defaults,
    pub created: Option<Timestamp>,
    /// The image of the container that it was committed from.
    pub parent: Option<Digest>,
    /// Without a `configuration`: the id that it has in the archive that it was last saved to.
    pub saved_as: Option<Digest>,
    /// The text whose digest is its id. Releases before 0.3 did not keep it.
    pub configuration: Option<String>,
}

#[derive(Clone, Copy, Serialize, Deserialize)]
pub struct Layer {
    /// Stands for this layer and all below it, since what is unpacked depends on those.
    pub chain_id: Digest,
    pub size_bytes: u64,
}

/// Tells a file from any that replaces it.
#[derive(Clone, Copy, PartialEq)]
pub struct Stamp {
    inode: u64,
    pub written: Timestamp,
    /// See [`Layout::set_condemned`].
    pub is_condemned: bool,
}

impl From<Metadata> for Stamp {
    fn from(metadata: Metadata) -> Self {
        Self {
            inode: metadata.ino(),
            written: Timestamp(metadata.modified().unwrap_or(std::time::UNIX_EPOCH)),
            is_condemned: metadata.permissions().readonly(),
        }
    }
}

pub struct Layout {
    pub names: PathBuf,
    pub records: PathBuf,
    pub untagged: PathBuf,
    pub by_id: PathBuf,
    pub prune_wanted: PathBuf,
    pub layers: PathBuf,
    pub steps: PathBuf,
    pub caches: PathBuf,
    pub tmp: PathBuf,
    pub lock: PathBuf,
    /// Sortie's own.
    pub directory: PathBuf,
    pub containers: PathBuf,
    pub engines: PathBuf,
    /// See [`Settings::keeps_displaced`](super::Settings::keeps_displaced).
    pub keeps_displaced: bool,
}

impl Layout {
    pub fn new(dir: &Path) -> Self {
        let dir = std::path::absolute(dir).unwrap_or_else(|_| dir.to_owned());
        let root = dir.join("images").join(FORMAT);
        Self {
            names: root.join("names"),
            records: root.join("records"),
            untagged: root.join("untagged"),
            by_id: root.join("by-id"),
            prune_wanted: root.join("prune-wanted"),
            layers: root.join("layers"),
            steps: root.join("steps"),
            caches: root.join("caches"),
            tmp: root.join("tmp"),
            lock: root.join("lock"),
            containers: dir.join("containers"),
            engines: dir.join("engines"),
            directory: dir,
            keeps_displaced: false,
        }
    }

    /// Makes a record read-only, or writable again. A launch by id does not trust a read-only
    /// record, because a prune may be about to remove it.
    pub fn set_condemned(&self, id: Digest, is_condemned: bool) -> Result<()> {
        let path = self.record(id);
        let mode = fs::Permissions::from_mode(if is_condemned { 0o400 } else { 0o600 });
        existing(fs::set_permissions(&path, mode)).cannot("change", &path)?;
        Ok(())
    }

    /// The ids of all records, also of those that only wait for a prune.
    pub fn ids(&self) -> Result<Vec<Digest>> {
        let paths = entries(&self.records)?.into_iter();
        Ok(paths
            .filter_map(|path| path.file_name()?.to_str()?.parse().ok())
            .collect())
    }

    /// Asks the addition that ends last to prune. On a full disk the request may be lost.
    pub fn want_prune(&self) {
        let _ = File::create(&self.prune_wanted);
    }

    /// Keeps a prune from beginning while the result lasts. `None` if one is under way.
    pub fn try_share(&self) -> Result<Option<File>> {
        let store = lock::open(&self.lock)?;
        Ok(lock::taken(store.try_lock_shared(), &self.lock)?.then_some(store))
    }

    pub fn name(&self, reference: &Reference) -> PathBuf {
        self.names.join(Digest::of(reference.to_string()).hex())
    }

    pub fn record(&self, id: Digest) -> PathBuf {
        self.records.join(id.hex())
    }

    pub fn layer(&self, chain_id: Digest) -> PathBuf {
        self.layers.join(&chain_id.hex()[..KEY_DIGITS])
    }

    /// The directories of an image's layers, topmost first.
    pub fn lower(&self, record: &Record) -> Vec<PathBuf> {
        let layers = record.layers.iter().rev();
        layers.map(|id| self.layer(*id)).collect()
    }

    /// The same for these layers, which are lowest first.
    pub fn directories(&self, layers: &[StoredLayer]) -> Vec<PathBuf> {
        layers
            .iter()
            .rev()
            .map(|layer| self.layer(layer.chain_id))
            .collect()
    }

    /// Begins an addition. Nothing is removed from the store while it lasts.
    pub fn begin(&self, job: &Job) -> Result<Addition> {
        self.create()?;
        let store = lock::wait(job, || self.try_share())?;
        Ok(Addition {
            scratch: self.scratch()?,
            _store: store,
        })
    }

    /// Layers hold set-uid programs from strangers, so no other user may reach them.
    pub fn create(&self) -> Result<()> {
        if let Some(dir) = self.containers.parent() {
            fs::create_dir_all(dir).cannot("create", dir)?;
        }
        let mut builder = DirBuilder::new();
        builder.recursive(true).mode(0o700);
        [
            &self.names,
            &self.records,
            &self.untagged,
            &self.by_id,
            &self.layers,
            &self.steps,
            &self.caches,
            &self.tmp,
        ]
        .iter()
        .try_for_each(|path| builder.create(path).cannot("create", path))
    }

    pub fn scratch(&self) -> Result<Scratch> {
        loop {
            let path = self.tmp.join(format!("{:016x}", fastrand::u64(..)));
            fs::create_dir(&path).cannot("create", &path)?;
            // Until it is locked, a sweep can take it for abandoned.
            if let Some(scratch) = Scratch::try_take(path)? {
                return Ok(scratch);
            }
        }
    }

    /// Removes what killed processes had begun.
    pub fn sweep(&self) -> Result<()> {
        for path in entries(&self.tmp)? {
            match path.is_dir() {
                true => drop(Scratch::try_take(path)?),
                false => drop(lock::Claim::try_take(&path)?),
            }
        }
        Ok(())
    }
}

pub struct Addition {
    pub scratch: Scratch,
    _store: File,
}

/// A locked directory that is removed when dropped.
pub struct Scratch {
    pub path: PathBuf,
    directory: File,
}

impl Scratch {
    fn try_take(path: PathBuf) -> Result<Option<Self>> {
        let Some(directory) = existing(File::open(&path)).cannot("open", &path)? else {
            return Ok(None);
        };
        let held = lock::taken(directory.try_lock(), &path)? && path.exists();
        Ok(held.then(|| Self { path, directory }))
    }

    /// A new empty directory in this one.
    pub fn directory(&self) -> Result<PathBuf> {
        let path = self.path.join(format!("{:08x}", fastrand::u32(..)));
        let made = DirBuilder::new().mode(0o755).create(&path);
        made.cannot("create", &path).map(|()| path)
    }

    /// One call is far quicker than syncing every file of a layer.
    pub fn sync(&self) -> Result<()> {
        rustix::fs::syncfs(&self.directory).cannot("sync", &self.path)
    }

    /// Replaces the file `path` in one step that outlasts a power cut.
    pub fn publish(&self, path: &Path, value: &impl Serialize) -> Result<()> {
        let write = || {
            let mut file = tempfile::NamedTempFile::new_in(&self.path)?;
            file.write_all(&serde_json::to_vec(value)?)?;
            file.as_file().sync_all()?;
            file.persist(path)?;
            sync_directory(path.parent().unwrap_or(path))
        };
        write().cannot("write", path)
    }
}

impl Drop for Scratch {
    fn drop(&mut self) {
        if let Err(error) = fs::remove_dir_all(&self.path) {
            tracing::warn!("cannot remove {:?}: {error}", self.path);
        }
    }
}

pub fn sync_directory(path: &Path) -> io::Result<()> {
    File::open(path)?.sync_all()
}

pub fn existing<T>(result: io::Result<T>) -> io::Result<Option<T>> {
    match result {
        Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(None),
        result => result.map(Some),
    }
}

pub fn read<T: DeserializeOwned>(path: &Path) -> Result<Option<(T, Stamp)>> {
    let Some(file) = existing(File::open(path)).cannot("open", path)? else {
        return Ok(None);
    };
    let stamp = file.metadata().cannot("open", path)?.into();
    match serde_json::from_reader(BufReader::new(file)) {
        Ok(value) => Ok(Some((value, stamp))),
        Err(error) => Err(failure(format!(
            "cannot read {path:?}: {error} (delete it, and pull the image again)"
        ))),
    }
}

/// Gives whether the file was there.
pub fn remove_file(path: &Path) -> Result<bool> {
    Ok(existing(fs::remove_file(path))
        .cannot("remove", path)?
        .is_some())
}

/// Empty if the directory does not exist.
pub fn entries(directory: &Path) -> Result<Vec<PathBuf>> {
    let list = existing(fs::read_dir(directory)).cannot("list", directory)?;
    let paths = list.into_iter().flatten().map(|entry| Ok(entry?.path()));
    paths.collect::<io::Result<_>>().cannot("list", directory)
}
