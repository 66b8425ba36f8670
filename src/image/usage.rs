//! Which images are in use, and the removal of those that are not.
//!
//! A container holds its image with a hard link, in its own directory, to the file of the image's
//! name. That needs no new inode, outlasts the engine, and goes with the directory. Where no such
//! link can be made, the hold is a symbolic link whose text is the image's id.
//!
//! A launch makes the hold and then checks that the name is still there; a removal reads the names
//! and then the holds. So one of the two always sees the other, and a launch takes no lock.

use std::{
    collections::{HashMap, HashSet},
    fs,
    io::ErrorKind,
    os::unix::fs::symlink,
    path::Path,
};

use serde::{Deserialize, Serialize};

use super::layout::{self, Layout, Name, Record, entries, existing, names};
use crate::{
    files::{
        digest::Digest,
        error::{Context, Result},
        lock,
    },
    spec::Timestamp,
};

const HOLD: &str = "image";
/// In an engine's directory: the directories of the containers that are on no record.
pub const RUNS: &str = "runs";

/// `name` is the file of a name of the image `id`. The hold counts only if it still is afterwards.
pub fn hold(container: &Path, name: &Path, id: Digest) -> Result<()> {
    let path = container.join(HOLD);
    // A file can have only so many links, and none in a directory with another disk quota.
    let make = || fs::hard_link(name, &path).or_else(|_| symlink(id.hex(), &path));
    match make() {
        Err(error) if error.kind() == ErrorKind::AlreadyExists => {
            fs::remove_file(&path).and_then(|()| make())
        }
        made => made,
    }
    .cannot("create", &path)
}

/// Lets go of the image of the container with this directory, if it holds one.
pub fn release(container: &Path) -> Result<()> {
    let path = container.join(HOLD);
    existing(fs::remove_file(&path))
        .cannot("remove", &path)
        .map(drop)
}

/// How many containers hold each image.
fn holds(layout: &Layout) -> Result<HashMap<Digest, u64>> {
    let mut holds = HashMap::new();
    let mut containers = entries(&layout.containers)?;
    for engine in entries(&layout.engines)?
        .iter()
        .filter(|path| path.is_dir())
    {
        containers.extend(entries(&engine.join(RUNS))?);
    }
    for container in containers {
        if let Some(id) = held_by(&container)? {
            *holds.entry(id).or_default() += 1;
        }
    }
    Ok(holds)
}

pub fn held_by(container: &Path) -> Result<Option<Digest>> {
    let hold = &container.join(HOLD);
    match fs::read_link(hold) {
        Err(e) if matches!(e.kind(), ErrorKind::NotFound | ErrorKind::NotADirectory) => Ok(None),
        Err(e) if e.kind() == ErrorKind::InvalidInput => {
            Ok(layout::read::<Name>(hold)?.map(|(name, _)| name.id))
        }
        text => Ok(text.cannot("read", hold)?.to_string_lossy().parse().ok()),
    }
}

/// A line of `sortie image ls`.
#[derive(Debug, Serialize, Deserialize)]
pub struct Listing {
    pub name: String,
    pub id: Digest,
    pub digest: Digest,
    pub layers: usize,
    /// Unpacked, shared layers included.
    pub size_bytes: u64,
    pub added: Timestamp,
    /// How many containers hold it.
    pub containers: u64,
}

impl Listing {
    pub(super) fn of(name: Name, record: &Record, containers: u64) -> Self {
        Self {
            name: name.name,
            id: name.id,
            digest: name.digest,
            layers: record.layers.len(),
            size_bytes: record.size_bytes,
            added: name.added,
            containers,
        }
    }
}

pub fn list(layout: &Layout) -> Result<Vec<Listing>> {
    let holds = holds(layout)?;
    let mut list = Vec::new();
    for name in names(layout)? {
        if let Some((record, _)) = layout::read::<Record>(&layout.record(name.id))? {
            let containers = holds.get(&name.id).copied().unwrap_or(0);
            list.push(Listing::of(name, &record, containers));
        }
    }
    list.sort_by(|a, b| a.name.cmp(&b.name));
    Ok(list)
}

/// Removes the images that have neither a name nor a container, and the layers of no image.
/// Gives the bytes freed, or nothing if an addition is under way, which then does this at its end.
pub fn prune(layout: &Layout) -> Result<Option<u64>> {
    layout.create()?;
    layout.sweep()?;
    // Dropped last: files are moved here under the lock, and deleted after it.
    let trash = layout.scratch()?;
    let store = lock::open(&layout.lock)?;
    if !lock::taken(store.try_lock(), &layout.lock)? {
        return Ok(None);
    }
    let mut freed = 0;
    let needed = prune_records(layout)?;
    for path in entries(&layout.layers)? {
        let directory = path.with_extension("");
        if needed.contains(&directory) {
            continue;
        }
        let thrown = trash.path.join(directory.file_name().unwrap_or_default());
        existing(fs::rename(&directory, thrown)).cannot("remove", &directory)?;
        if path != directory {
            let layer = layout::read::<layout::Layer>(&path).ok().flatten();
            freed += layer.map_or(0, |(layer, _)| layer.size_bytes);
            fs::remove_file(&path).cannot("remove", &path)?;
        }
    }
    layout::sync_directory(&layout.layers).cannot("sync", &layout.layers)?;
    Ok(Some(freed))
}

/// Gives the layers of the images that stay.
fn prune_records(layout: &Layout) -> Result<HashSet<std::path::PathBuf>> {
    let records = entries(&layout.records)?;
    let names = names(layout)?;
    let mut kept: HashSet<_> = names.iter().map(|name| layout.record(name.id)).collect();
    if records.iter().any(|record| !kept.contains(record)) {
        kept.extend(holds(layout)?.into_keys().map(|id| layout.record(id)));
    }
    let mut needed = HashSet::new();
    for path in records {
        if !kept.contains(&path) {
            fs::remove_file(&path).cannot("remove", &path)?;
        } else if let Some((record, _)) = layout::read::<Record>(&path)? {
            needed.extend(record.layers.iter().map(|layer| layout.layer(*layer)));
        }
    }
    Ok(needed)
}
