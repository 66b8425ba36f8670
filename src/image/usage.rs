//! Which images are in use, and the removal of those that are not.
//!
//! An image stays for as long as it has a name or a [lease](crate::lease). A launch takes the lease
//! and then checks that the name is still there; a removal reads the names and then the leases.

use std::{
    collections::{HashMap, HashSet},
    fs,
};

use serde::{Deserialize, Serialize};

use super::{
    holds,
    layout::{self, Layout, Name, Record, entries, existing, names},
};
use crate::{
    files::{
        digest::Digest,
        error::{Context, Result},
        lock,
    },
    lease::{self, Lease, Subject},
    spec::{Id, Timestamp},
};

/// The containers that use each image.
fn users(layout: &Layout) -> Result<HashMap<Digest, HashSet<Id>>> {
    // The holds come first, since a recovery takes the lease before it removes the hold.
    let mut leases = holds::as_leases(layout)?;
    leases.extend(lease::all(&layout.directory).cannot("list the leases in", &layout.directory)?);
    let mut users = HashMap::<Digest, HashSet<Id>>::new();
    for Lease { subject, holder } in leases {
        if let Subject::Image(image) = subject {
            users.entry(image).or_default().insert(holder);
        }
    }
    Ok(users)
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
    let users = users(layout)?;
    let mut list = Vec::new();
    for name in names(layout)? {
        if let Some((record, _)) = layout::read::<Record>(&layout.record(name.id))? {
            let containers = users.get(&name.id).map_or(0, HashSet::len) as u64;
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
        kept.extend(users(layout)?.into_keys().map(|id| layout.record(id)));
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
