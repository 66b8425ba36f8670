//! The store as one process uses it. Dropping one of its futures cancels the work.

use std::{
    collections::HashMap,
    fs,
    io::Write,
    path::{Path, PathBuf},
    sync::{Arc, Mutex},
};

use super::{
    Changes, Description, Image, Import, Listing, Reference, Settings,
    commit::Snapshot,
    describe, holds,
    layout::{self, Layout, Name, Record, Stamp},
    lookup::{self, Found},
    pull::pull,
    reference::canonical_registry,
    registry::Registry,
    save::save,
    settings::Pull,
    usage,
};
use crate::files::{
    Progress,
    error::{Context, Result, failure, within},
    job::{COPIES, Job, PULLS, SharedJobs, locked},
};
use crate::{
    lease::{Lease, Leases, Subject},
    spec::{Digest, Failure, Id},
};

const MAX_REMEMBERED: usize = 256;
/// A name can be removed or moved between being read and being held.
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
            layout: Arc::new(Layout {
                displaced: settings.displaced.clone(),
                ..Layout::new(dir)
            }),
            settings: Arc::new(settings),
            known: Mutex::default(),
            pulls: SharedJobs::default(),
        }
    }

    /// Gives an image by its name or id, pulled if it is missing. It stays in the store until
    /// the lease that `holder` gets among `leases` is released.
    /// `report` is called a few times a second while a pull goes on.
    pub async fn acquire(
        &self,
        reference: &str,
        holder: &Id,
        leases: &Leases,
        mut report: impl FnMut(&Progress),
    ) -> Result<Arc<Image>> {
        for _ in 0..ATTEMPTS {
            let remembered = locked(&self.known).get(reference).cloned();
            let known = match remembered {
                None => self.obtain(reference, &mut report).await?,
                known => known,
            };
            let Some(known) = known else { continue };
            let lease = Lease {
                subject: Subject::Image(known.image.id),
                holder: holder.clone(),
            };
            leases.take(lease.clone()).cannot("lease", reference)?;
            if fs::metadata(&known.name).is_ok_and(|now| known.stamp == now.into()) {
                return Ok(known.image.clone());
            }
            leases.release(&lease).cannot("release", reference)?;
            locked(&self.known).remove(reference);
        }
        Err(failure(format!(
            "the image {reference} keeps vanishing (run sortie image pull, and try again)"
        )))
    }

    /// Whether [`Self::acquire`] would find `image` without a pull. It changes nothing.
    pub fn contains(&self, image: &str) -> bool {
        let found = lookup::find(&self.layout, image);
        matches!(found, Ok(Found::Name(_) | Found::Id(_)))
    }

    /// The name that `image` is, or all the names of the image whose id it is or starts. Blocks.
    pub fn names_of(&self, image: &str) -> Result<Vec<Reference>> {
        Ok(match lookup::find(&self.layout, image)? {
            Found::Name(name) | Found::Missing(name) => vec![name],
            Found::Id(names) => names,
        })
    }

    /// Gives nothing after a pull, or if the name has just changed.
    async fn obtain(
        &self,
        image: &str,
        report: impl FnMut(&Progress),
    ) -> Result<Option<Arc<Known>>> {
        let (found, lasting) = match lookup::find(&self.layout, image)? {
            Found::Missing(name) => return self.pull_missing(name, report).await.map(|()| None),
            Found::Name(name) => (self.read(&name)?, true),
            Found::Id(names) => {
                let has_id = |it: &Arc<Known>| lookup::has_id(it.image.id, image);
                // The start of an id can come to be a name, or the start of two.
                (
                    self.read(&names[0])?.filter(has_id),
                    lookup::is_whole_id(image),
                )
            }
        };
        if let Some(found) = found.as_ref().filter(|_| lasting) {
            let mut known = locked(&self.known);
            if known.len() == MAX_REMEMBERED {
                known.clear();
            }
            known.insert(image.to_owned(), found.clone());
        }
        Ok(found)
    }

    fn read(&self, reference: &Reference) -> Result<Option<Arc<Known>>> {
        let name = self.layout.name(reference);
        let Some((Name { id, .. }, stamp)) = layout::read(&name)? else {
            return Ok(None);
        };
        let Some((record, _)) = layout::read::<Record>(&self.layout.record(id))? else {
            return Ok(None);
        };
        holds::show_to_old_engines(&self.layout, id)?;
        let image = Arc::new(Image::new(id, self.layout.lower(&record), record.defaults));
        Ok(Some(Arc::new(Known { image, name, stamp })))
    }

    async fn pull_missing(
        &self,
        reference: Reference,
        report: impl FnMut(&Progress),
    ) -> Result<()> {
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

    /// Asks `registry` whether it takes the login of the settings. A refusal has `EKEYREJECTED`.
    pub async fn check_login(&self, registry: &str) -> Result<()> {
        let (registry, settings) = (canonical_registry(registry), self.settings.clone());
        let any = format!("{registry}/any")
            .parse::<Reference>()
            .ok()
            .filter(|it| it.registry == registry);
        let any =
            any.ok_or_else(|| failure(format!("{registry:?} is not the address of a registry")))?;
        let top = Reference {
            repository: String::new(),
            ..any
        };
        PULLS
            .run(
                move |job: &Job| Registry::new(&top, &settings, job).ping(),
                |_| {},
            )
            .await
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
        let name = name.as_new_name()?.clone();
        let work = self.adding(move |layout, settings, job| {
            let imported = import.run(&name, layout, settings, job);
            imported.map_err(|error| within(format!("cannot import {:?}", import.path), error))
        });
        PULLS.run(work, report).await
    }

    /// Adds all the images of an archive under the names that they have in it, and gives those.
    pub async fn load(&self, path: PathBuf, unnamed: fn() -> Reference) -> Result<Vec<Reference>> {
        let work = self.adding(move |layout, settings, job| {
            Import { path, select: None }.load(unnamed, layout, settings, job)
        });
        PULLS.run(work, |_| {}).await
    }

    /// By a name or an id. A missing one fails with `ENOENT`. It reads two small files.
    pub fn describe(&self, image: &str) -> Result<Description> {
        describe::describe(&self.layout, image)
    }

    /// An image that the caller has a lease on, by a name or an id. Blocks.
    pub fn read_image(&self, image: &str) -> Result<Image> {
        let (_, name, record) = stored(&self.layout, image)?;
        Ok(Image::new(
            name.id,
            self.layout.lower(&record),
            record.defaults,
        ))
    }

    /// Makes an image of the files of `image` with another configuration, and gives its id.
    pub async fn reconfigure(
        &self,
        image: &Reference,
        config: serde_json::Map<String, serde_json::Value>,
        parent: Option<Digest>,
        name: impl FnOnce(Digest) -> Reference + Send + 'static,
    ) -> Result<Digest> {
        let image = image.clone();
        let work = self.adding(move |layout, _, job| {
            describe::reconfigure(&image, config, parent, name, layout, job)
        });
        COPIES.run(work, |_| {}).await
    }

    /// Gives `image`, a name or an id, the further name `name`. A missing one fails with `ENOENT`.
    pub async fn tag(&self, image: &str, name: &Reference) -> Result<()> {
        let (image, name) = (image.to_owned(), name.as_new_name()?.clone());
        let work = self.adding(move |layout, _, job| {
            let addition = layout.begin(job)?;
            let (_, known, _) = stored(layout, &image)?;
            let named = Name::new(&name, known.id, known.digest);
            layout.give_name(&addition.scratch, &name, &named)
        });
        COPIES.run(work, |_| {}).await
    }

    /// Writes `images`, each a name or an id, as an OCI archive that Docker and Podman load. If one
    /// is missing it fails with `ENOENT`, before it writes anything.
    pub async fn save(
        &self,
        images: Vec<String>,
        output: impl Write + Send + 'static,
        report: impl FnMut(&Progress),
    ) -> Result<()> {
        let work = self.adding(move |layout, _, job| {
            let addition = layout.begin(job)?;
            let find = |image: &String| {
                stored(layout, image).map(|(name, known, record)| (name, known.id, record))
            };
            let images = images.iter().map(find).collect::<Result<Vec<_>>>()?;
            save(images, output, layout, &addition.scratch, job)
        });
        COPIES.run(work, report).await
    }

    /// Copies what a container has written, which must not change meanwhile. Nothing is synced.
    pub async fn snapshot(&self, changes: Changes) -> Result<Snapshot> {
        let (layout, settings) = (self.layout.clone(), self.settings.clone());
        let work =
            move |job: &Job| Snapshot::take(&changes, layout.begin(job)?, &layout, &settings, job);
        COPIES.run(work, |_| {}).await
    }

    /// Makes an image of a snapshot.
    pub async fn commit(&self, snapshot: Snapshot, name: &Reference) -> Result<Listing> {
        let name = name.as_new_name()?.clone();
        let work = self.adding(move |layout, _, _| snapshot.publish(&name, layout));
        COPIES.run(work, |_| {}).await
    }

    /// Whatever comes of `add`, it is followed by removing what nothing needs: the layers of an
    /// image that failed, or the image that had the name before.
    fn adding<T, F>(&self, add: F) -> impl FnOnce(&Job) -> Result<T> + use<T, F>
    where
        F: FnOnce(&Layout, &Settings, &Job) -> Result<T>,
    {
        let (layout, settings) = (self.layout.clone(), self.settings.clone());
        move |job| {
            let added = add(&layout, &settings, job);
            if let (Err(error), Ok(_)) = (usage::prune(&layout), &added) {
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
            None => Err(no_image(reference)),
        }
    }

    /// Removes what has neither a name nor a container, and gives the bytes freed. During a pull
    /// or import it gives none, and the last of those to end does the removing. Blocks.
    pub fn prune(&self) -> Result<Option<u64>> {
        usage::prune(&self.layout)
    }
}

pub(super) fn no_image(name: impl std::fmt::Display) -> Failure {
    let mut error = failure(format!(
        "there is no image {name} (sortie image ls lists them)"
    ));
    error.errno = Some(libc::ENOENT);
    error
}

/// What the store has under a name or an id.
pub(super) fn stored(layout: &Layout, image: &str) -> Result<(Reference, Name, Record)> {
    let reference = match lookup::find(layout, image)? {
        Found::Name(name) | Found::Missing(name) => name,
        Found::Id(mut names) => names.swap_remove(0),
    };
    let missing = || no_image(&reference);
    let (name, _) = layout::read::<Name>(&layout.name(&reference))?.ok_or_else(missing)?;
    let (record, _) = layout::read(&layout.record(name.id))?.ok_or_else(missing)?;
    Ok((reference, name, record))
}
