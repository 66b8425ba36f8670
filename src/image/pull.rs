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
    manifest::{self, Descriptor, Document, Manifest},
    push::Blob,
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
    let stored = digest_if_whole(reference, layout);
    // A login that came with the request is for the registry alone.
    let without_login = Settings {
        login: None,
        ..settings.clone()
    };
    let mirrors = Vec::from_iter(settings.mirrors.iter().filter_map(|it| it.of(reference)));
    let ask = |source, settings| {
        let registry = Registry::new(source, settings, job);
        Offer::of(&registry, stored).map(|offer| (registry, offer))
    };
    let mut offers = mirrors.iter().filter_map(|mirror| {
        let passed_over = |error: &_| tracing::warn!("cannot pull {mirror}: {error}");
        ask(mirror, &without_login).inspect_err(passed_over).ok()
    });
    let (registry, offer) = offers.next().map_or_else(|| ask(reference, settings), Ok)?;
    let Some(Offer {
        digest,
        manifest,
        configuration,
    }) = offer
    else {
        meter.begin(Action::Done, None);
        return Ok(());
    };
    let sizes = manifest.layers.iter().map(|layer| layer.size);
    if sizes.fold(0, u64::saturating_add) > settings.max_image_size.0 {
        return Err(settings.size_bound().exceeded().into());
    }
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
    let missing = Mutex::new(layers.filter(|((step, _), _)| step.stored.is_none()));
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
        let installed = installer.install(Some(reference), Some(digest), settings, open);
        // After a failure, the other downloads are of no use.
        job.cancel();
        installed
    })?;
    for (step, layer) in installer.steps.iter().zip(&manifest.layers) {
        if layer.is_gzip() {
            let blob = Blob::new(reference, step.diff_id, layer.digest, layer.size);
            layout.note_blob(step.chain_id, blob);
        }
    }
    Ok(())
}

/// What a registry has under a name.
struct Offer {
    /// Of its manifest or index.
    digest: Digest,
    manifest: Manifest,
    configuration: Vec<u8>,
}

impl Offer {
    /// `None` if it is what the store has, whose digest is `stored`.
    fn of(registry: &Registry, stored: Option<Digest>) -> Result<Option<Self>> {
        let version = &registry.reference.version;
        if stored.is_some() && registry.manifest_digest(version) == stored {
            return Ok(None);
        }
        let top = registry.manifest(version)?;
        let document: Document = manifest::parse("manifest", &top)?;
        let manifest = document.resolve(|digest| registry.manifest(&Version::Digest(digest)))?;
        Ok(Some(Self {
            digest: Digest::of(&top),
            configuration: registry.configuration(manifest.config.digest)?,
            manifest,
        }))
    }
}

/// The digest of the manifest that a stored name was pulled from. A pull mends an image that has
/// lost a part, so such an image has none.
fn digest_if_whole(reference: &Reference, layout: &Layout) -> Option<Digest> {
    let (name, _) = layout::read::<Name>(&layout.name(reference)).ok()??;
    let (record, _) = layout::read::<Record>(&layout.record(name.id)).ok()??;
    let is_stored = |layer: &Digest| matches!(layout.find_layer(*layer), Ok(Some(_)));
    record.layers.iter().all(is_stored).then_some(name.digest)
}
