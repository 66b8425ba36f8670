//! The store as one process uses it. Dropping one of its futures cancels the work.

use std::{
    collections::HashMap,
    fs,
    path::{Path, PathBuf},
    sync::{Arc, Mutex},
};

use super::{
    Image, Import, Listing, Reference, Settings,
    layout::{self, Layout, Name, Record, Stamp},
    pull::pull,
    settings::Pull,
    usage,
};
use crate::files::{
    Progress,
    error::{Context, Result, failure, within},
    job::{Job, PULLS, SharedJobs, locked},
};

const MAX_REMEMBERED: usize = 256;
/// A name can be removed or moved between being read and being pinned.
const ATTEMPTS: usize = 8;

/// An image, for as long as the file of its name stays the same.
struct Known {
    image: Arc<Image>,
    name: PathBuf,
    stamp: Stamp,
}

pub struct Store {
    layout: Arc<Layout>,
    settings: Arc<Settings>,
    /// By the reference as it was written.
    known: Mutex<HashMap<String, Arc<Known>>>,
    pulls: SharedJobs<Reference, ()>,
}

impl Store {
    /// For sortie's directory `dir`. Touches nothing until it is used.
    pub fn new(dir: &Path, settings: Settings) -> Self {
        Self {
            layout: Arc::new(Layout::new(dir)),
            settings: Arc::new(settings),
            known: Mutex::default(),
            pulls: SharedJobs::default(),
        }
    }

    /// Gives an image, pulled if it is missing. It stays in the store until [`super::release`] of
    /// `container`, an existing directory in `DIR/containers`, or until that is removed.
    /// `report` is called a few times a second while a pull goes on.
    pub async fn acquire(
        &self,
        reference: &str,
        container: &Path,
        mut report: impl FnMut(&Progress),
    ) -> Result<Arc<Image>> {
        for _ in 0..ATTEMPTS {
            let Some(known) = self.find(reference)? else {
                self.pull_missing(reference, &mut report).await?;
                continue;
            };
            usage::pin(container, known.image.id)?;
            if fs::metadata(&known.name).is_ok_and(|now| known.stamp == now.into()) {
                return Ok(known.image.clone());
            }
            usage::release(container)?;
            locked(&self.known).remove(reference);
        }
        Err(failure(format!(
            "the image {reference} keeps vanishing (run sortie image pull, and try again)"
        )))
    }

    fn find(&self, reference: &str) -> Result<Option<Arc<Known>>> {
        if let Some(known) = locked(&self.known).get(reference) {
            return Ok(Some(known.clone()));
        }
        let name = self.layout.name(&reference.parse().map_err(failure)?);
        let Some((Name { id, .. }, stamp)) = layout::read(&name)? else {
            return Ok(None);
        };
        let Some((record, _)) = layout::read::<Record>(&self.layout.record(id))? else {
            return Ok(None);
        };
        let lower = record.layers.iter().rev().map(|id| self.layout.layer(*id));
        let image = Arc::new(Image::new(id, lower.collect(), record.defaults));
        let found = Arc::new(Known { image, name, stamp });
        let mut known = locked(&self.known);
        if known.len() == MAX_REMEMBERED {
            known.clear();
        }
        known.insert(reference.to_owned(), found.clone());
        Ok(Some(found))
    }

    async fn pull_missing(&self, reference: &str, report: impl FnMut(&Progress)) -> Result<()> {
        let reference: Reference = reference.parse().map_err(failure)?;
        if self.settings.pull == Pull::Never {
            return Err(failure(format!(
                "{reference} is not in the store, and --pull is never (run sortie image pull)"
            )));
        }
        let work = self.pulling(reference.clone(), false);
        self.pulls.run(&PULLS, reference, work, report).await
    }

    /// Asks the registry what `reference` is now, and downloads the layers that are missing.
    pub async fn pull(&self, reference: &Reference, report: impl FnMut(&Progress)) -> Result<()> {
        let work = self.pulling(reference.clone(), true);
        PULLS.run(work, report).await
    }

    fn pulling(&self, name: Reference, again: bool) -> impl FnOnce(&Job) -> Result<()> + use<> {
        self.adding(move |layout, settings, job| {
            let pulled = pull(&name, again, layout, settings, job);
            pulled.map_err(|error| within(format!("cannot pull {name}"), error))
        })
    }

    pub async fn import(
        &self,
        import: Import,
        name: &Reference,
        report: impl FnMut(&Progress),
    ) -> Result<()> {
        let name = name.clone();
        if let super::reference::Version::Digest(_) = name.version {
            return Err(failure(
                "a digest names what a registry has (import under a tag)",
            ));
        }
        let work = self.adding(move |layout, settings, job| {
            let imported = import.run(&name, layout, settings, job);
            imported.map_err(|error| within(format!("cannot import {:?}", import.path), error))
        });
        PULLS.run(work, report).await
    }

    /// Whatever comes of `add`, it is followed by removing what nothing needs: the layers of an
    /// image that failed, or the image that had the name before.
    fn adding<F>(&self, add: F) -> impl FnOnce(&Job) -> Result<()> + use<F>
    where
        F: FnOnce(&Layout, &Settings, &Job) -> Result<()>,
    {
        let (layout, settings) = (self.layout.clone(), self.settings.clone());
        move |job| {
            let added = add(&layout, &settings, job);
            if let (Err(error), Ok(())) = (usage::prune(&layout), &added) {
                tracing::warn!("cannot remove unused images: {}", error.message);
            }
            added
        }
    }

    /// Blocks.
    pub fn list(&self) -> Result<Vec<Listing>> {
        usage::list(&self.layout)
    }

    /// Forgets a name. Its files stay until [`Self::prune`]. Blocks.
    pub fn remove(&self, reference: &Reference) -> Result<()> {
        let name = self.layout.name(reference);
        match layout::existing(fs::remove_file(&name)).cannot("remove", &name)? {
            Some(()) => layout::sync_directory(&self.layout.names).cannot("remove", &name),
            None => Err(failure(format!(
                "there is no image {reference} (sortie image ls lists them)"
            ))),
        }
    }

    /// Removes what has neither a name nor a container, and gives the bytes freed. During a pull
    /// or import it gives none, and the last of those to end does the removing. Blocks.
    pub fn prune(&self) -> Result<Option<u64>> {
        usage::prune(&self.layout)
    }
}
