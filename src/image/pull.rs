//! Pulls one image: a few layers download at a time while the lower ones are unpacked.

use std::{
    fs::File,
    sync::{Mutex, mpsc},
    thread,
};

use super::{
    ImageError, Name, Settings,
    error::Result,
    install::Installer,
    layout::{self, Layout, Record},
    manifest::{self, Descriptor, Document},
    reference::{Reference, Version},
    registry::Registry,
};
use crate::files::{
    digest::Digest,
    error::{Context, failure},
    job::{Job, Meter, locked},
    lock::{self, Claim},
    progress::Action,
};

const DOWNLOADS_AT_ONCE: usize = 3;

/// Without `again`, a name that another process has pulled meanwhile is left as it is.
pub fn pull(
    reference: &Reference,
    again: bool,
    layout: &Layout,
    settings: &Settings,
    job: &Job,
) -> Result<()> {
    let meter = job.meter(reference.to_string());
    let addition = layout.begin(job)?;
    let name = layout.name(reference);
    let claim = layout.tmp.join(name.file_name().unwrap_or_default());
    let _claim = lock::wait(job, || Claim::try_take(&claim))?;
    if !again && name.exists() {
        return Ok(());
    }
    meter.begin(Action::Downloading, None);
    let registry = Registry::new(reference, settings, job);
    if let Some(stored) = digest_if_whole(reference, layout)
        && registry.manifest_digest(&reference.version) == Some(stored)
    {
        meter.begin(Action::Done, None);
        return Ok(());
    }
    let top = registry.manifest(&reference.version)?;
    let document: Document = manifest::parse("manifest", &top)?;
    let manifest = document.resolve(|digest| registry.manifest(&Version::Digest(digest)))?;
    let sizes = manifest.layers.iter().map(|layer| layer.size);
    if sizes.fold(0, u64::saturating_add) > settings.max_image_size.0 {
        return Err(settings.size_bound().exceeded().into());
    }
    let configuration = registry.configuration(manifest.config.digest)?;
    let count = manifest.layers.len();
    let scratch = &addition.scratch;
    let installer = Installer::new(&configuration, count, layout, scratch, job)?;
    meter.begin(Action::Done, None);

    let download = |layer: &Descriptor, meter: &Meter| -> Result<File> {
        let file = tempfile::tempfile_in(&scratch.path).cannot("write in", &scratch.path)?;
        registry.layer(layer, &file, meter).map(|()| file)
    };
    let (senders, blobs): (Vec<_>, Vec<_>) = (0..count).map(|_| mpsc::channel()).unzip();
    let layers = (installer.steps.iter().zip(&manifest.layers)).zip(senders);
    let missing = Mutex::new(layers.filter(|((step, _), _)| step.stored_bytes.is_none()));
    let next = || locked(&missing).next();
    thread::scope(|scope| {
        for earlier in 0..DOWNLOADS_AT_ONCE.min(count) {
            let started = thread::Builder::new().spawn_scoped(scope, || {
                while let Some(((step, layer), blob)) = next() {
                    drop(blob.send(download(layer, &step.meter)));
                }
            });
            if let (0, Err(error)) = (earlier, started) {
                return Err(ImageError::no_thread(error));
            }
        }
        let open = |index: usize| (blobs[index].recv()).unwrap_or(Err(failure("cancelled").into()));
        let installed = installer.install(Some(reference), Some(Digest::of(&top)), settings, open);
        // After a failure, the other downloads are of no use.
        job.cancel();
        installed
    })
}

/// The digest of the manifest that a stored name was pulled from. A pull mends an image that has
/// lost a part, so such an image has none.
fn digest_if_whole(reference: &Reference, layout: &Layout) -> Option<Digest> {
    let (name, _) = layout::read::<Name>(&layout.name(reference)).ok()??;
    let (record, _) = layout::read::<Record>(&layout.record(name.id)).ok()??;
    let is_stored = |layer: &Digest| matches!(layout.find_layer(*layer), Ok(Some(_)));
    record.layers.iter().all(is_stored).then_some(name.digest)
}
