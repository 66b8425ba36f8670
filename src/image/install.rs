//! Adds an image to the store, layer by layer, wherever its layers come from.

use std::{
    fs::{self, File},
    io::ErrorKind,
    path::{Path, PathBuf},
};

use super::{
    Settings,
    error::{BadImage, Result},
    layout::{Layer, Layout, Record, Scratch, sync_directory},
    manifest::{Configuration, Defaults, MAX_LAYERS},
    reference::Reference,
};
use crate::files::{
    archive::{self, Budget, Ending, Tree},
    digest::{Digest, Hashing},
    error::Context,
    http::verify,
    job::{Job, Meter},
    progress::Action,
};

pub struct Step {
    pub meter: Meter,
    /// Its size, if the store has it already.
    pub stored_bytes: Option<u64>,
    diff_id: Digest,
    chain_id: Digest,
}

pub struct Installer<'a> {
    /// One for each layer, lowest first.
    pub steps: Vec<Step>,
    id: Digest,
    defaults: Defaults,
    created: Option<crate::spec::Timestamp>,
    layout: &'a Layout,
    scratch: &'a Scratch,
}

impl<'a> Installer<'a> {
    /// For the image with this `configuration`, whose manifest lists `layers` layers.
    pub fn new(
        configuration: &[u8],
        layers: usize,
        layout: &'a Layout,
        scratch: &'a Scratch,
        job: &Job,
    ) -> Result<Self> {
        let Configuration {
            config,
            rootfs,
            created,
            ..
        } = Configuration::parse(configuration)?;
        let diff_ids = rootfs.diff_ids.unwrap_or_default();
        if diff_ids.len() != layers {
            return Err(BadImage::LayersDiffer.into());
        }
        if !(1..=MAX_LAYERS).contains(&layers) {
            return Err(BadImage::LayerCount(layers).into());
        }
        let mut steps: Vec<Step> = Vec::new();
        for diff_id in diff_ids {
            let chain_id = chain(steps.last().map(|below| below.chain_id), diff_id);
            steps.push(Step {
                meter: job.meter(format!("layer {}", diff_id.short())),
                stored_bytes: layout.find_layer(chain_id)?.map(|layer| layer.size_bytes),
                diff_id,
                chain_id,
            });
        }
        Ok(Self {
            steps,
            id: Digest::of(configuration),
            defaults: config.unwrap_or_default(),
            created: created.and_then(|text| text.parse().ok()),
            layout,
            scratch,
        })
    }

    /// Unpacks each missing layer from the file that `open` gives for its index, and then names
    /// the image. `digest` is that of its manifest.
    pub fn install(
        &self,
        reference: Option<&Reference>,
        digest: Option<Digest>,
        settings: &Settings,
        mut open: impl FnMut(usize) -> Result<File>,
    ) -> Result<()> {
        let mut budget = Budget::new(settings.size_bound());
        let mut lower = Vec::new();
        for (index, step) in self.steps.iter().enumerate() {
            let added = match step.stored_bytes {
                Some(bytes) => budget.spend(bytes).map_err(Into::into),
                None => open(index).and_then(|blob| self.unpack(step, blob, &lower, &mut budget)),
            };
            added.map_err(|error| error.within(format!("layer {}", index + 1)))?;
            step.meter.begin(Action::Done, None);
            lower.insert(0, self.layout.layer(step.chain_id));
        }
        let record = Record {
            layers: self.steps.iter().map(|step| step.chain_id).collect(),
            size_bytes: budget.spent_bytes,
            defaults: self.defaults.clone(),
            created: self.created,
            ..Record::default()
        };

        self.scratch
            .publish(&self.layout.record(self.id), &record)?;
        let digest = digest.unwrap_or(self.id);
        Ok(self.layout.keep(self.scratch, reference, self.id, digest)?)
    }

    fn unpack(
        &self,
        step: &Step,
        blob: File,
        lower: &[PathBuf],
        budget: &mut Budget,
    ) -> Result<()> {
        let size = blob.metadata().ok().map(|metadata| metadata.len());
        step.meter.begin(Action::Unpacking, size);
        let directory = self.scratch.directory()?;
        let before = budget.spent_bytes;
        let mut content = Hashing::new(archive::decompress(step.meter.reader(blob))?.0);
        let tree = Tree::layer(&directory, lower, budget, &step.meter.job)?;
        archive::unpack_tar(&mut content, Ending::Checked, tree)?;
        verify(step.diff_id, content.digest())?;
        let layer = Layer {
            chain_id: step.chain_id,
            size_bytes: budget.spent_bytes - before,
        };
        Ok(commit(&layer, &directory, self.layout, self.scratch)?)
    }
}

/// Like OCI's chain id, but the lowest layer's is hashed too. In OCI's, a layer whose content is
/// the text `BELOW DIFF_ID` has the id of those two layers.
pub fn chain(below: Option<Digest>, diff_id: Digest) -> Digest {
    let below = below.map(String::from).unwrap_or_default();
    Digest::of(format!("{below} {diff_id}"))
}

/// Moves an unpacked layer into the store.
pub fn commit(
    layer: &Layer,
    directory: &Path,
    layout: &Layout,
    scratch: &Scratch,
) -> Result<(), crate::spec::Failure> {
    if layout.find_layer(layer.chain_id)?.is_some() {
        return Ok(());
    }
    let path = layout.layer(layer.chain_id);
    scratch.sync()?;
    scratch.publish(&path.with_extension("json"), layer)?;
    // A plain rename would replace an empty layer that is mounted.
    let here = rustix::fs::CWD;
    let flags = rustix::fs::RenameFlags::NOREPLACE;
    let moved = match rustix::fs::renameat_with(here, directory, here, &path, flags) {
        Err(rustix::io::Errno::INVAL) => fs::rename(directory, &path),
        moved => moved.map_err(Into::into),
    };
    match moved {
        // Another image with this layer was quicker.
        Err(e)
            if matches!(
                e.kind(),
                ErrorKind::AlreadyExists | ErrorKind::DirectoryNotEmpty
            ) =>
        {
            Ok(())
        }
        moved => moved
            .and_then(|()| sync_directory(&layout.layers))
            .cannot("create", &path),
    }
}
