//! Adds an image to the store, layer by layer, wherever its layers come from.

use std::{fs::File, path::PathBuf};

use super::{
    Settings,
    content::StoredLayer,
    error::{BadImage, Result},
    layers::{NewLayer, chain},
    layout::{Layer, Layout, Record, Scratch},
    manifest::{Configuration, MAX_LAYERS},
    reference::Reference,
};
use crate::files::{
    archive::Budget,
    digest::Digest,
    http::verify,
    job::{Job, Meter},
    progress::Action,
};

pub struct Step {
    pub meter: Meter,
    /// If the store has it already.
    pub stored: Option<Layer>,
    pub diff_id: Digest,
    pub chain_id: Digest,
}

pub struct Installer<'a> {
    /// One for each layer, lowest first.
    pub steps: Vec<Step>,
    configuration: &'a [u8],
    layout: &'a Layout,
    scratch: &'a Scratch,
}

impl<'a> Installer<'a> {
    /// For the image with this `configuration`, whose manifest lists `layers` layers.
    pub fn new(
        configuration: &'a [u8],
        layers: usize,
        layout: &'a Layout,
        scratch: &'a Scratch,
        job: &Job,
    ) -> Result<Self> {
        let diff_ids = Configuration::parse(configuration)?
            .rootfs
            .diff_ids
            .unwrap_or_default();
        if diff_ids.len() != layers {
            return Err(BadImage::LayersDiffer.into());
        }
        if !(1..=MAX_LAYERS).contains(&layers) {
            return Err(BadImage::LayerCount(layers).into());
        }
        // An image that was built on the layers of an earlier release has them under other ids.
        let known = layout.exact_record(Digest::of(configuration));
        let mut steps: Vec<Step> = Vec::new();
        for diff_id in diff_ids {
            let chain_id = match &known {
                Some(record) => record.layers[steps.len()],
                None => chain(steps.last().map(|below| below.chain_id), diff_id),
            };
            steps.push(Step {
                meter: job.meter(format!("layer {}", diff_id.short())),
                stored: (layout.find_layer(chain_id)?)
                    .filter(|_| layout.has_outline(chain_id, diff_id)),
                diff_id,
                chain_id,
            });
        }
        Ok(Self {
            steps,
            configuration,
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
        let mut layers = Vec::new();
        for (index, step) in self.steps.iter().enumerate() {
            let added = match step.stored {
                Some(layer) => budget
                    .spend(layer.size_bytes)
                    .map(|()| layer)
                    .map_err(Into::into),
                None => open(index).and_then(|blob| self.unpack(step, blob, &layers, &mut budget)),
            };
            let layer = added.map_err(|error| error.within(format!("layer {}", index + 1)))?;
            step.meter.begin(Action::Done, None);
            layers.push(StoredLayer::new(layer, step.diff_id));
        }
        let record = Record::new(self.configuration.into(), &layers)?;
        let id = self.layout.add_record(&record, self.scratch)?;
        Ok(self
            .layout
            .keep(self.scratch, reference, id, digest.unwrap_or(id))?)
    }

    fn unpack(
        &self,
        step: &Step,
        blob: File,
        below: &[StoredLayer],
        budget: &mut Budget,
    ) -> Result<Layer> {
        let size = blob.metadata().ok().map(|metadata| metadata.len());
        step.meter.begin(Action::Unpacking, size);
        let lower: Vec<PathBuf> = self.layout.directories(below);
        let (blob, job) = (step.meter.reader(blob), &step.meter.job);
        let new = NewLayer::unpack(blob, true, &lower, budget, self.scratch, job)?;
        verify(step.diff_id, new.diff_id)?;
        let below = below.last().map(|layer| layer.chain_id);
        Ok(self.layout.add_layer(new, below, self.scratch, job)?)
    }
}
