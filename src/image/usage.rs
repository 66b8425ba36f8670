//! Which images are in use, and the removal of those that are not.
//!
//! An image stays for as long as it has a name, the mark of an untagged image, or a
//! [lease](crate::lease). A launch takes the lease, and then checks the file by which it found the
//! image: a name, or for an id the record. A prune reads the names and marks, condemns the records of
//! all other images, and then reads the leases.

use std::{
    collections::{BTreeSet, HashMap, HashSet},
    fs,
    path::PathBuf,
};

use super::{
    Name,
    build_cache::CacheEntry,
    holds,
    layout::{self, Layout, Record, Scratch, entries, existing},
};
use crate::{
    files::{
        error::{Context, Result},
        lock, reserve,
    },
    lease::{self, Lease, Subject},
    spec::{Digest, Id, Timestamp},
};

/// The containers that use each image.
pub fn users(layout: &Layout) -> Result<HashMap<Digest, BTreeSet<Id>>> {
    // The holds come first, since a recovery takes the lease before it removes the hold.
    let mut leases = holds::as_leases(layout)?;
    leases.extend(lease::all(&layout.directory).cannot("list the leases in", &layout.directory)?);
    let mut users = HashMap::<Digest, BTreeSet<Id>>::new();
    for Lease { subject, holder } in leases {
        if let Subject::Image(image) = subject {
            users.entry(image).or_default().insert(holder);
        }
    }
    Ok(users)
}

/// The containers that use one image. If there are none, it costs the same on any host.
pub fn users_of(layout: &Layout, id: Digest) -> Result<BTreeSet<Id>> {
    let image = Subject::Image(id);
    let mut holds = holds::as_leases(layout)?;
    holds.retain(|hold| hold.subject == image);
    let mut users = lease::holders(&layout.directory, &image)
        .cannot("list the leases in", &layout.directory)?;
    users.extend(holds.into_iter().map(|hold| hold.holder));
    Ok(users)
}

/// False for an image that only waits for a prune. The usual answer costs the same in any store.
pub fn is_kept(layout: &Layout, id: Digest) -> Result<bool> {
    let keeps = |name: &Name| name.id == id && !name.is_draft();
    Ok(layout.names_of(id)?.iter().any(keeps)
        || layout.is_marked(id)?
        || !users_of(layout, id)?.is_empty()
        || layout.all_names()?.iter().any(keeps))
}

/// Removes the images that nothing keeps, and the layers that no image or build has. Gives the bytes freed, or
/// nothing if the store is busy. Then the addition or prune that ends last does the removing.
pub fn prune(layout: &Layout) -> Result<Option<u64>> {
    layout.create()?;
    layout.sweep()?;
    // Files are moved here under the lock, and deleted after it.
    let trash = layout.scratch()?;
    layout.want_prune();
    let mut freed = None;
    loop {
        let store = lock::open(&layout.lock)?;
        if !lock::taken(store.try_lock(), &layout.lock)? {
            return Ok(freed);
        }
        layout::remove_file(&layout.prune_wanted)?;
        let mut needed = prune_records(layout)?;
        needed.extend(layout.cached_layers()?);
        needed.extend(layout.pinned_layers()?);
        *freed.get_or_insert(0) += prune_layers(layout, &needed, &trash)?;
        drop(store);
        if !layout.prune_wanted.exists() {
            return Ok(freed);
        }
    }
}

/// Removes the build cache that was last used before `until`. Gives its entries and the bytes freed.
pub fn prune_build_cache(layout: &Layout, until: Timestamp) -> Result<(Vec<CacheEntry>, u64)> {
    layout.create()?;
    let dropped = layout.drop_build_cache(until, &layout.scratch()?)?;
    let of_mounts: u64 = dropped
        .iter()
        .filter(|it| it.is_mount)
        .map(|it| it.size_bytes)
        .sum();
    Ok((dropped, of_mounts + prune(layout)?.unwrap_or(0)))
}

/// Gives up the build cache if the disk is nearly full.
pub fn relieve(layout: &Layout) {
    if reserve::is_near(&layout.directory)
        && layout.has_build_cache()
        && let Err(failure) = prune_build_cache(layout, Timestamp::now())
    {
        tracing::warn!("cannot remove the build cache: {}", failure.message);
    }
}

/// Gives the layers of the images that stay.
fn prune_records(layout: &Layout) -> Result<HashSet<PathBuf>> {
    let mut kept = HashSet::new();
    for name in layout.all_names()? {
        if layout.is_abandoned(&name) {
            layout.remove_name(&name)?;
        } else {
            kept.insert(name.id);
        }
    }
    let ids = layout.ids()?;
    let mut condemned = HashSet::new();
    for &id in &ids {
        if !kept.contains(&id) && !layout.is_marked(id)? {
            layout.set_condemned(id, true)?;
            condemned.insert(id);
        }
    }
    if !condemned.is_empty() {
        for id in users(layout)?.keys() {
            if condemned.remove(id) {
                layout.set_condemned(*id, false)?;
            }
        }
    }
    let mut needed = HashSet::new();
    for id in ids {
        if condemned.contains(&id) {
            let index = layout.by_id.join(id.hex());
            existing(fs::remove_dir_all(&index)).cannot("remove", &index)?;
            layout::remove_file(&layout.record(id))?;
        } else if let Some((record, _)) = layout::read::<Record>(&layout.record(id))? {
            needed.extend(layout.lower(&record));
        }
    }
    Ok(needed)
}

/// Gives the bytes of the layers that it has moved to `trash`.
fn prune_layers(layout: &Layout, needed: &HashSet<PathBuf>, trash: &Scratch) -> Result<u64> {
    let mut freed = 0;
    for path in entries(&layout.layers)? {
        let directory = path.with_extension("");
        if needed.contains(&directory) {
            continue;
        }
        let thrown = trash.path.join(format!("{:016x}", fastrand::u64(..)));
        existing(fs::rename(&directory, thrown)).cannot("remove", &directory)?;
        if path != directory {
            if path
                .extension()
                .is_some_and(|extension| extension == "json")
            {
                let layer = layout::read::<layout::Layer>(&path).ok().flatten();
                freed += layer.map_or(0, |(layer, _)| layer.size_bytes);
            }
            fs::remove_file(&path).cannot("remove", &path)?;
        }
    }
    layout::sync_directory(&layout.layers).cannot("sync", &layout.layers)?;
    Ok(freed)
}
