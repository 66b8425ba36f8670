//! The store as one build uses it. Its functions block.
//!
//! A build takes long, so it does not keep prunes out. It pins each layer that it uses instead, by a
//! line in the file `pins` of its scratch folder.

use std::{
    fs::{self, File},
    io::Write,
    path::PathBuf,
    sync::Arc,
};

use super::{
    Reference, Settings,
    build_cache::{Outcome, mark_used},
    content::{Content, StoredLayer},
    error::{BadImage, Result},
    layers::NewLayer,
    layout::{Layout, Scratch, entries, existing},
    lookup::stored,
    manifest::MAX_LAYERS,
    usage,
};
use crate::{
    files::{
        archive::{Attributes, Budget, Tree},
        error::Context,
        job::Job,
        lock::{self, Claim},
    },
    spec::{Digest, Failure},
};

const PINS: &str = "pins";

pub struct Workshop {
    layout: Arc<Layout>,
    settings: Arc<Settings>,
    pub scratch: Scratch,
}

/// The folder of a cache mount, which no prune takes while this lasts.
pub struct CacheMount {
    pub path: PathBuf,
    _lock: File,
}

impl Layout {
    /// The directories of the layers that builds have pinned.
    pub fn pinned_layers(&self) -> Result<Vec<PathBuf>, Failure> {
        let mut layers = Vec::new();
        for pins in entries(&self.tmp)?
            .iter()
            .filter(|path| path.is_dir())
            .map(|path| path.join(PINS))
        {
            let text = existing(fs::read_to_string(&pins))
                .cannot("read", &pins)?
                .unwrap_or_default();
            layers.extend(text.lines().flat_map(str::parse).map(|id| self.layer(id)));
        }
        Ok(layers)
    }
}

impl Workshop {
    pub(super) fn new(layout: Arc<Layout>, settings: Arc<Settings>) -> Result<Self> {
        layout.create()?;
        layout.sweep()?;
        Ok(Self {
            scratch: layout.scratch()?,
            layout,
            settings,
        })
    }

    /// Keeps prunes out until the result is dropped.
    fn hold(&self, job: &Job) -> Result<File> {
        Ok(lock::wait(job, || self.layout.try_share())?)
    }

    fn pin(&self, layers: &[StoredLayer]) -> Result<()> {
        let path = self.scratch.path.join(PINS);
        let lines = String::from_iter(layers.iter().map(|layer| format!("{}\n", layer.chain_id)));
        let file = File::options().create(true).append(true).open(&path);
        Ok((file.and_then(|mut file| file.write_all(lines.as_bytes()))).cannot("write", &path)?)
    }

    pub fn budget(&self) -> Budget {
        Budget::new(self.settings.size_bound())
    }

    /// The directories of these layers, topmost first.
    pub fn directories(&self, layers: &[StoredLayer]) -> Vec<PathBuf> {
        self.layout.directories(layers)
    }

    /// A stored image, by a name or an id.
    pub fn open(&self, image: &str, job: &Job) -> Result<Content> {
        let _held = self.hold(job)?;
        let record = stored(&self.layout, image)?.record;
        let content = Content::of(&record, &self.layout, &self.scratch, job)?;
        self.pin(&content.layers).map(|()| content)
    }

    /// Keeps other builds from the step `key`. `None` while one of them is at it.
    pub fn try_claim(&self, key: Digest) -> Result<Option<Claim>> {
        Ok(Claim::try_take(&self.layout.tmp.join(key.hex()))?)
    }

    pub fn find_step(
        &self,
        key: Digest,
        below: &[StoredLayer],
        job: &Job,
    ) -> Result<Option<Outcome>> {
        let _held = self.hold(job)?;
        let found = self
            .layout
            .find_step(key, below.last().map(|it| it.chain_id))?;
        self.pin(found.and_then(|it| it.layer).as_slice())
            .map(|()| found)
    }

    pub fn add_step(&self, key: Digest, outcome: Outcome) -> Result<()> {
        Ok(self.layout.add_step(key, outcome)?)
    }

    /// Makes a layer on top of `below`. `fill` gets a tree that lies on `lower`.
    pub fn add_layer(
        &self,
        below: &[StoredLayer],
        lower: &[PathBuf],
        job: &Job,
        fill: impl FnOnce(&mut Tree) -> Result<(), Failure>,
    ) -> Result<StoredLayer> {
        if below.len() >= MAX_LAYERS {
            return Err(BadImage::LayerCount(below.len() + 1).into());
        }
        usage::relieve(&self.layout);
        let below_bytes = below.iter().map(|layer| layer.size_bytes).sum();
        let mut budget = self.budget();
        budget.spend(below_bytes)?;
        let directory = self.scratch.directory()?;
        let mut tree = Tree::layer(&directory, lower, &mut budget, job)?;
        fill(&mut tree)?;
        tree.finish()?;
        let new = NewLayer::pack(
            directory,
            budget.spent_bytes - below_bytes,
            &self.scratch,
            job,
        )?;
        let (diff_id, below) = (new.diff_id, below.last().map(|it| it.chain_id));
        let _held = self.hold(job)?;
        let layer = StoredLayer::new(
            self.layout.add_layer(new, below, &self.scratch, job)?,
            diff_id,
        );
        self.pin(&[layer]).map(|()| layer)
    }

    /// `None` while it is in use, and either that use or this one `is_exclusive`. A new folder gets
    /// these `attributes`.
    pub fn try_cache_mount(
        &self,
        key: Digest,
        is_exclusive: bool,
        attributes: &Attributes,
    ) -> Result<Option<CacheMount>> {
        let path = self.layout.caches.join(key.hex());
        if !path.exists() {
            let new = self.scratch.directory()?;
            let folder = File::open(&new).cannot("open", &new)?;
            attributes
                .apply(&folder, 0o700)
                .cannot("set the attributes of", &new)?;
            let (here, flags) = (rustix::fs::CWD, rustix::fs::RenameFlags::NOREPLACE);
            match rustix::fs::renameat_with(here, &new, here, &path, flags) {
                Err(rustix::io::Errno::EXIST) => {}
                moved => moved.cannot("create", &path)?,
            }
        }
        let Some(folder) = existing(File::open(&path)).cannot("open", &path)? else {
            return Ok(None);
        };
        let attempt = if is_exclusive {
            folder.try_lock()
        } else {
            folder.try_lock_shared()
        };
        let is_held = lock::taken(attempt, &path)? && lock::is_at(&folder, &path);
        mark_used(&path);
        Ok(is_held.then_some(CacheMount {
            path,
            _lock: folder,
        }))
    }

    /// Stores an image under these names, or else untagged, and gives its id.
    pub fn publish(&self, content: &Content, names: &[Reference], job: &Job) -> Result<Digest> {
        let _held = self.hold(job)?;
        content.publish(names, None, &self.layout, &self.scratch)
    }

    /// Does the prune that had to wait for this build, or that it has made necessary.
    pub fn close(self) {
        drop(self.scratch);
        if self.layout.prune_wanted.exists() {
            let _ = usage::prune(&self.layout);
        }
    }
}
