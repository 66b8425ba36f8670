//! Makes an image of a container's writable layer and what lies below that.

use std::{
    fs::File,
    path::{Path, PathBuf},
    sync::Arc,
};

use rustix::fs::{AtFlags, FileType, OFlags, StatxAttributes, StatxFlags, statx};

use super::{
    Listing, Reference, Settings, install,
    layout::{self, Addition, Layer, Layout, Record},
    manifest::MAX_LAYERS,
};
use crate::files::{
    archive::{Budget, Tree, Walk, by_descriptor},
    digest::Digest,
    error::{Context, Result, failure},
    job::Job,
    root::{Root, open_in_root},
};
use crate::spec::{Spec, Timestamp, in_sandbox};

/// What a container has written.
pub struct Changes {
    /// The upper directory of its overlay.
    pub upper: PathBuf,
    pub base: Base,
    /// As the container sees it, with the ids that the files in `upper` have as the host sees them.
    pub root: Root,
    pub spec: Arc<Spec>,
}

impl Changes {
    /// The writable layer has only the mount point of a large blob.
    fn add_mounted_blobs(&self, tree: &mut Tree) -> Result<()> {
        let spec = &self.spec;
        let mounts = (spec.mounts.iter().map(|mount| &mount.target))
            .chain(spec.tmpfs.iter().map(|tmpfs| &tmpfs.target));
        let is_in_root = |path: &Path| {
            in_sandbox(path).is_none() && !mounts.clone().any(|target| path.starts_with(target))
        };
        for file in spec
            .files
            .iter()
            .filter(|file| file.content.inline().is_err() && is_in_root(&file.path))
        {
            let path = &file.path;
            let Ok(found) = open_in_root(&self.root.fd, path, OFlags::PATH) else {
                continue;
            };
            let stat = statx(&found, "", AtFlags::EMPTY_PATH, StatxFlags::BASIC_STATS)
                .cannot("see", path)?;
            if stat.stx_attributes.contains(StatxAttributes::MOUNT_ROOT)
                && FileType::from_raw_mode(stat.stx_mode.into()).is_file()
            {
                let blob = File::open(by_descriptor(&found)).cannot("open", path)?;
                let mode = if file.executable { 0o755 } else { 0o644 };
                tree.add_file(path, mode, |tree, to| {
                    tree.copy(&blob, to, stat.stx_size, path)
                })?;
            }
        }
        Ok(())
    }
}

pub enum Base {
    /// The image on which the container has a lease.
    Image(Digest),
    /// A plain root, which goes into the new image whole.
    Directory(PathBuf),
}

/// A copy of the changes that is not yet in the store. The container may go on.
pub struct Snapshot {
    addition: Addition,
    directory: PathBuf,
    size_bytes: u64,
    /// What the copy lies on.
    below: Record,
}

impl Snapshot {
    pub(super) fn take(
        changes: &Changes,
        addition: Addition,
        layout: &Layout,
        settings: &Settings,
        job: &Job,
    ) -> Result<Self> {
        let (mut below, lower) = match &changes.base {
            Base::Image(id) => {
                let (record, _) = layout::read::<Record>(&layout.record(*id))?
                    .ok_or_else(|| failure("the container no longer holds its image"))?;
                let lower = layout.lower(&record);
                (record, lower)
            }
            Base::Directory(root) => (Record::default(), vec![root.clone()]),
        };
        // An image that has no room for another layer starts again from one.
        let flatten = !(1..MAX_LAYERS).contains(&below.layers.len());
        if flatten {
            (below.layers, below.size_bytes) = (Vec::new(), 0);
        }
        let mut budget = Budget::new(settings.size_bound());
        budget.spend(below.size_bytes)?;
        let directory = addition.scratch.directory()?;
        let mut tree = Tree::layer(&directory, &layout.lower(&below), &mut budget, job)?;
        Walk::new(&mut tree, &changes.root.ids, job).layer(&changes.upper, &lower, flatten)?;
        changes.add_mounted_blobs(&mut tree)?;
        tree.finish()?;
        Ok(Self {
            addition,
            directory,
            size_bytes: budget.spent_bytes - below.size_bytes,
            below,
        })
    }

    /// The layer never was an archive, so it has no digest. A random id takes its place, which
    /// saves reading it all again.
    pub(super) fn publish(self, name: &Reference, layout: &Layout) -> Result<Listing> {
        let mut record = self.below;
        let scratch = &self.addition.scratch;
        let layer = Layer {
            chain_id: install::chain(
                record.layers.last().copied(),
                Digest::random().cannot("name", &self.directory)?,
            ),
            size_bytes: self.size_bytes,
        };
        install::commit(&layer, &self.directory, layout, scratch)?;
        record.layers.push(layer.chain_id);
        record.size_bytes += layer.size_bytes;
        let now = Timestamp::now();
        record.created = Some(now);
        record.parent = None;
        record.saved_as = None;
        let id = Digest::of(format!("commit {}", layer.chain_id));
        scratch.publish(&layout.record(id), &record)?;
        layout.keep(scratch, Some(name), id, id)?;
        Ok(Listing {
            name: name.to_string(),
            id,
            digest: id,
            layers: record.layers.len(),
            size_bytes: record.size_bytes,
            added: now,
            containers: 0,
        })
    }
}
