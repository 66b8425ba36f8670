//! Makes an image of a container's writable layer and what lies below that.

use std::{
    fs::File,
    path::{Path, PathBuf},
    sync::Arc,
};

use rustix::fs::{AtFlags, FileType, OFlags, StatxAttributes, StatxFlags, statx};

use super::{
    ImageError, Listing, Reference, Settings,
    content::{Content, StoredLayer},
    layers::NewLayer,
    layout::{self, Addition, Layout, Record},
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
    /// The image of the container.
    base: Record,
    /// The copy has all files of that image too.
    is_flat: bool,
}

impl Snapshot {
    pub(super) fn take(
        changes: &Changes,
        addition: Addition,
        layout: &Layout,
        settings: &Settings,
        job: &Job,
    ) -> Result<Self> {
        let (base, lower) = match &changes.base {
            Base::Image(id) => {
                let (record, _) = layout::read::<Record>(&layout.record(*id))?
                    .ok_or_else(|| failure("the container no longer holds its image"))?;
                let lower = layout.lower(&record);
                (record, lower)
            }
            Base::Directory(root) => (Record::default(), vec![root.clone()]),
        };
        // An image that has no room for another layer starts again from one.
        let is_flat = !(1..MAX_LAYERS).contains(&base.layers.len());
        let (below, below_bytes) = match is_flat {
            true => (&[][..], 0),
            false => (&lower[..], base.size_bytes),
        };
        let mut budget = Budget::new(settings.size_bound());
        budget.spend(below_bytes)?;
        let directory = addition.scratch.directory()?;
        let mut tree = Tree::layer(&directory, below, &mut budget, job)?;
        Walk::new(&mut tree, &changes.root.ids, job).layer(&changes.upper, &lower, is_flat)?;
        changes.add_mounted_blobs(&mut tree)?;
        tree.finish()?;
        Ok(Self {
            addition,
            directory,
            size_bytes: budget.spent_bytes - below_bytes,
            base,
            is_flat,
        })
    }

    pub(super) fn publish(
        self,
        name: &Reference,
        layout: &Layout,
        job: &Job,
    ) -> Result<Listing, ImageError> {
        let scratch = &self.addition.scratch;
        let mut content = match self.is_flat {
            true => Content::empty(),
            false => Content::of(&self.base, layout, scratch, job)?,
        };
        content.set_settings(Content::described(&self.base)?.settings());
        content
            .document
            .retain(|field, _| !["author", "comment"].contains(&&**field));
        let new = NewLayer::pack(self.directory, self.size_bytes, scratch, job)?;
        let (diff_id, below) = (new.diff_id, content.layers.last().map(|it| it.chain_id));
        let layer = StoredLayer::new(layout.add_layer(new, below, scratch, job)?, diff_id);
        let now = Timestamp::now();
        content.add("commit", Some(layer), Some(now));
        let id = content.publish(std::slice::from_ref(name), None, layout, scratch)?;
        Ok(Listing {
            name: name.to_string(),
            id,
            digest: id,
            layers: content.layers.len(),
            size_bytes: content.layers.iter().map(|layer| layer.size_bytes).sum(),
            added: now,
            containers: 0,
        })
    }
}
