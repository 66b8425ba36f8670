//! Which images are in use, and the removal of those that are not.
//!
//! A container pins its image with a symbolic link in its own directory, whose text is the image's
//! id. That outlasts its engine, and goes with the directory. A launch makes the pin and then
//! checks that the name is still there; a removal reads the names and then the pins. So one of
//! the two always sees the other, and a launch takes no lock.

use std::{
    collections::{HashMap, HashSet},
    fs,
    io::ErrorKind,
    os::unix::fs::symlink,
    path::Path,
};

use serde::Serialize;

use super::layout::{self, Layout, Name, Record, entries, existing};
use crate::{
    files::{
        digest::Digest,
        error::{Context, Result},
        lock,
    },
    spec::Timestamp,
};

const PIN: &str = "image";

pub fn pin(container: &Path, id: Digest) -> Result<()> {
    let path = container.join(PIN);
    match symlink(id.hex(), &path) {
        Err(error) if error.kind() == ErrorKind::AlreadyExists => {
            fs::remove_file(&path).and_then(|()| symlink(id.hex(), &path))
        }
        made => made,
    }
    .cannot("create", &path)
}

/// Lets go of the image of the container with this directory, if it holds one.
pub fn release(container: &Path) -> Result<()> {
    let path = container.join(PIN);
    existing(fs::remove_file(&path))
        .cannot("remove", &path)
        .map(drop)
}

/// How many containers hold each image.
fn pins(layout: &Layout) -> Result<HashMap<Digest, u64>> {
    let mut pins = HashMap::new();
    for container in entries(&layout.containers)? {
        let id = match fs::read_link(container.join(PIN)) {
            Err(e) if matches!(e.kind(), ErrorKind::NotFound | ErrorKind::NotADirectory) => {
                continue;
            }
            id => id.cannot("read", container.join(PIN))?,
        };
        if let Ok(id) = id.to_string_lossy().parse() {
            *pins.entry(id).or_default() += 1;
        }
    }
    Ok(pins)
}

fn names(layout: &Layout) -> Result<Vec<Name>> {
    let mut names = Vec::new();
    for path in entries(&layout.names)? {
        names.extend(layout::read(&path)?.map(|(name, _)| name));
    }
    Ok(names)
}

/// A line of `sortie image ls`.
#[derive(Debug, Serialize)]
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

pub fn list(layout: &Layout) -> Result<Vec<Listing>> {
    let pins = pins(layout)?;
    let mut list = Vec::new();
    for name in names(layout)? {
        if let Some((record, _)) = layout::read::<Record>(&layout.record(name.id))? {
            list.push(Listing {
                name: name.name,
                id: name.id,
                digest: name.digest,
                layers: record.layers.len(),
                size_bytes: record.size_bytes,
                added: name.added,
                containers: pins.get(&name.id).copied().unwrap_or(0),
            });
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
        kept.extend(pins(layout)?.into_keys().map(|id| layout.record(id)));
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
