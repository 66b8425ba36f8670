//! The store as one process uses it. Dropping one of its futures cancels the work, and its other
//! functions block.

use std::{
    collections::BTreeSet,
    io::Write,
    path::{Path, PathBuf},
    sync::Arc,
};

use super::{
    CacheEntry, Change, Changes, Content, Description, Entry, Image, ImageError, Import, Listing,
    Login, Match, Name, Pushed, Reference, Search, Settings, Workshop,
    commit::Snapshot,
    describe, discovery,
    error::Result,
    holds,
    layout::{Layout, Scratch},
    leasing::{PRUNE_PAUSE, Remembered},
    lookup::{self, Meaning, stored},
    pull::pull,
    push::push,
    registry::Registry,
    save::save,
    settings::Pull,
    usage,
};
use crate::{
    files::{
        Progress,
        job::{COPIES, Job, PULLS, SharedJobs},
    },
    lease::Leases,
    spec::{Digest, Failure, Id, Timestamp},
};

/// How often a launch pulls an image that somebody else keeps removing.
const MAX_PULLS: usize = 8;

pub struct Store {
    layout: Arc<Layout>,
    settings: Arc<Settings>,
    remembered: Remembered,
    pulls: SharedJobs<Reference, Result<()>>,
}

impl Store {
    /// For sortie's directory `dir`. Touches nothing until it is used.
    pub fn new(dir: &Path, settings: Settings) -> Self {
        Self {
            layout: Arc::new(Layout {
                keeps_displaced: settings.keeps_displaced,
                ..Layout::new(dir)
            }),
            settings: Arc::new(settings),
            remembered: Remembered::default(),
            pulls: SharedJobs::default(),
        }
    }

    /// The same store, for a caller who brings a login for the registry.
    pub fn with_login(&self, login: Option<Login>) -> Self {
        let settings = Settings {
            login,
            ..(*self.settings).clone()
        };
        Self::new(&self.layout.directory, settings)
    }

    pub fn settings(&self) -> &Settings {
        &self.settings
    }

    /// Gives an image by its name or id, pulled if it is missing. It stays in the store until
    /// the lease that `holder` gets among `leases` is released.
    /// `report` is called a few times a second while a pull goes on.
    pub async fn acquire(
        &self,
        image: &str,
        holder: &Id,
        leases: &Leases,
        mut report: impl FnMut(&Progress),
    ) -> Result<Arc<Image>, Failure> {
        let mut pulls = 0;
        while pulls < MAX_PULLS {
            match (self.remembered).try_lease(&self.layout, image, holder, leases) {
                Ok(Some(known)) => return Ok(known.image.clone()),
                Ok(None) => tokio::time::sleep(PRUNE_PAUSE).await,
                Err(ImageError::UnknownName(name)) => {
                    self.pull_missing(name, &mut report).await?;
                    pulls += 1;
                }
                Err(error) => return Err(error.into()),
            }
        }
        Err(ImageError::Vanishing(image.into()).into())
    }

    /// As [`Self::acquire`], but it never pulls.
    pub fn lease(&self, image: &str, holder: &Id, leases: &Leases) -> Result<Arc<Description>> {
        loop {
            match (self.remembered).try_lease(&self.layout, image, holder, leases)? {
                Some(known) => return Ok(known.description.clone()),
                None => std::thread::sleep(PRUNE_PAUSE),
            }
        }
    }

    /// Whether `image` is a name or an id in the store.
    pub fn contains(&self, image: &str) -> bool {
        stored(&self.layout, image).is_ok()
    }

    /// The name in the store that `image` is. `None` if it is an id.
    pub fn as_name(&self, image: &str) -> Result<Option<Reference>> {
        Ok(match lookup::meaning(&self.layout, image)? {
            Meaning::Name(name) => Some(name),
            // A digest does not stand for the image's other names, as an id does.
            Meaning::Match(_) if image.contains('@') => Some(image.parse()?),
            Meaning::Id(_) | Meaning::Match(_) => None,
        })
    }

    /// By a name or an id.
    pub fn describe(&self, image: &str) -> Result<Description> {
        let found = stored(&self.layout, image)?;
        Ok(Description::of(&self.layout, found.id, &found.record))
    }

    /// An image that the caller has a lease on, by a name or an id.
    pub fn read_image(&self, image: &str) -> Result<Image> {
        let found = stored(&self.layout, image)?;
        Ok(Image::new(
            found.id,
            self.layout.lower(&found.record),
            found.record.defaults,
        ))
    }

    /// As [`Self::describe`], with all the names of the image.
    pub fn entry(&self, image: &str) -> Result<Entry> {
        describe::entry(&self.layout, image)
    }

    /// Every image, with the holders of its leases.
    pub fn catalog(&self) -> Result<Vec<(Entry, BTreeSet<Id>)>> {
        describe::catalog(&self.layout)
    }

    /// The holders of an image's leases.
    pub fn holders(&self, id: Digest) -> Result<BTreeSet<Id>> {
        Ok(usage::users_of(&self.layout, id)?)
    }

    /// Pulls an image that the store lacks, if the settings allow that. Callers share one pull.
    pub async fn pull_missing(&self, name: Reference, report: impl FnMut(&Progress)) -> Result<()> {
        if self.settings.pull == Pull::Never {
            return Err(ImageError::MayNotPull(name));
        }
        let work = self.pulling(name.clone(), false);
        self.pulls.run(&PULLS, name, work, report).await?
    }

    /// Asks the registry what `reference` is now, and downloads the layers that are missing.
    pub async fn pull(&self, reference: &Reference, report: impl FnMut(&Progress)) -> Result<()> {
        let work = self.pulling(reference.clone(), true);
        PULLS.run(work, report).await?
    }

    /// Asks `registry` whether it takes the login of the settings.
    pub async fn check_login(&self, registry: &str) -> Result<()> {
        let top = Reference::of_registry(registry)?;
        self.ask_registry(move |settings, job| Registry::new(&top, settings, job).ping())
            .await
    }

    /// Runs a `question` that changes nothing in the store. It takes its turn among the pulls.
    async fn ask_registry<T: Send + 'static>(
        &self,
        question: impl FnOnce(&Settings, &Job) -> Result<T> + Send + 'static,
    ) -> Result<T> {
        let settings = self.settings.clone();
        PULLS
            .run(move |job| Ok(question(&settings, job)), |_| {})
            .await?
    }

    fn pulling(&self, name: Reference, again: bool) -> impl Addition<()> + use<> {
        self.adding(move |layout, settings, job| {
            let pulled = pull(&name, again, layout, settings, job);
            layout.want_prune();
            pulled.map_err(|error| error.within(format!("cannot pull {name}")))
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
            layout.want_prune();
            imported.map_err(|error| error.within(format!("cannot import {:?}", import.path)))
        });
        PULLS.run(work, report).await?
    }

    /// 0 for a layer that has just been removed.
    pub fn layer_size(&self, id: Digest) -> Result<u64> {
        Ok((self.layout.find_layer(id)?).map_or(0, |layer| layer.size_bytes))
    }

    /// Adds all the images of an archive. Gives their ids, with the names that they have in it.
    pub async fn load(&self, path: PathBuf) -> Result<Vec<(Digest, Option<Reference>)>> {
        let import = Import { path, select: None };
        let work = self.adding(move |layout, settings, job| import.load(layout, settings, job));
        PULLS.run(work, |_| {}).await?
    }

    /// Makes an image of the files of `image` with the configuration that `change` leaves, and gives its id.
    pub async fn reconfigure(
        &self,
        image: &Reference,
        change: impl FnOnce(&mut Content) + Send + 'static,
        parent: Option<Digest>,
        name: Option<Reference>,
    ) -> Result<Digest> {
        let image = image.to_string();
        let work = self.adding(move |layout, _, job| {
            let scratch = &layout.begin(job)?.scratch;
            let mut content = Content::of(&stored(layout, &image)?.record, layout, scratch, job)?;
            change(&mut content);
            content.publish(name.as_slice(), parent, layout, scratch)
        });
        COPIES.run(work, |_| {}).await?
    }

    /// Sends the image with this name to the registry that the name has.
    pub async fn push(&self, name: &Reference, report: impl FnMut(&Progress)) -> Result<Pushed> {
        let name = name.as_new_name()?.clone();
        let work = self.adding(move |layout, settings, job| {
            push(&name, layout, settings, job).map_err(|error| match error.is_unknown_image() {
                true => error,
                false => error.within(format!("cannot push {name}")),
            })
        });
        PULLS.run(work, report).await?
    }

    /// The manifest or index that the registry has under `name`.
    pub async fn manifest_in_registry(&self, name: Reference) -> Result<Vec<u8>> {
        self.ask_registry(move |settings, job| {
            Registry::new(&name, settings, job).manifest(&name.version)
        })
        .await
    }

    /// The repository of `name` with each tag that its registry lists.
    pub async fn tags(&self, name: Reference) -> Result<Vec<Reference>> {
        let doing = format!(
            "cannot list the tags of {}/{}",
            name.registry, name.repository
        );
        let listed = self.ask_registry(move |settings, job| discovery::tags(&name, settings, job));
        listed.await.map_err(|error| error.within(doing))
    }

    pub async fn search(&self, search: Search) -> Result<Vec<Match>> {
        let found = self.ask_registry(move |settings, job| search.run(settings, job));
        found
            .await
            .map_err(|error| error.within("cannot search the registry"))
    }

    /// How an image was made, the newest change first.
    pub fn history(&self, image: &str) -> Result<Vec<Change>> {
        let record = stored(&self.layout, image)?.record;
        let sizes = record.layers.iter().map(|layer| self.layer_size(*layer));
        Ok(Content::described(&record)?.history(&sizes.collect::<Result<Vec<_>>>()?))
    }

    /// For one build.
    pub fn workshop(&self) -> Result<Workshop> {
        Workshop::new(self.layout.clone(), self.settings.clone())
    }

    pub fn build_cache(&self) -> Result<Vec<CacheEntry>> {
        Ok(self.layout.build_cache()?)
    }

    /// Removes what no build has used since `until`. Gives that, and the bytes freed.
    pub fn prune_build_cache(&self, until: Timestamp) -> Result<(Vec<CacheEntry>, u64)> {
        Ok(usage::prune_build_cache(&self.layout, until)?)
    }

    /// Gives up the build cache, on another thread, if the disk is nearly full.
    pub fn relieve(&self) -> impl Future<Output = ()> + use<> {
        let layout = self.layout.clone();
        async { drop(crate::spawn::off_thread(move || usage::relieve(&layout)).await) }
    }

    /// Gives `image`, a name or an id, the further name `name`. The result is its id.
    pub async fn tag(&self, image: &str, name: &Reference) -> Result<Digest> {
        let image = image.to_owned();
        let name = name.as_new_name()?.clone();
        let work = self.adding(move |layout, _, job| {
            let addition = layout.begin(job)?;
            let found = stored(layout, &image)?;
            let digest = found.some_name(layout)?.map_or(found.id, |old| old.digest);
            layout.keep(&addition.scratch, Some(&name), found.id, digest)?;
            Ok(found.id)
        });
        COPIES.run(work, |_| {}).await?
    }

    /// Writes `images`, each a name or an id, as an OCI archive that Docker and Podman load. If one
    /// is missing it fails before it writes anything.
    pub async fn save(
        &self,
        images: Vec<String>,
        output: impl Write + Send + 'static,
        report: impl FnMut(&Progress),
    ) -> Result<()> {
        let work = self.adding(move |layout, _, job| {
            let addition = layout.begin(job)?;
            let mut all = Vec::new();
            for image in &images {
                let found = stored(layout, image)?;
                let name = found.some_name(layout)?.map(|name| name.name.parse());
                all.push((name.transpose()?, found.id, found.record));
            }
            Ok(save(all, output, layout, &addition.scratch, job)?)
        });
        COPIES.run(work, report).await?
    }

    /// Copies what a container has written, which must not change meanwhile. Nothing is synced.
    pub async fn snapshot(&self, changes: Changes) -> Result<Snapshot, Failure> {
        let layout = self.layout.clone();
        let settings = self.settings.clone();
        let work =
            move |job: &Job| Snapshot::take(&changes, layout.begin(job)?, &layout, &settings, job);
        COPIES.run(work, |_| {}).await
    }

    /// Makes an image of a snapshot.
    pub async fn commit(&self, snapshot: Snapshot, name: &Reference) -> Result<Listing, Failure> {
        let name = name.as_new_name()?.clone();
        let work = self.adding(move |layout, _, job| snapshot.publish(&name, layout, job));
        Ok(COPIES.run(work, |_| {}).await??)
    }

    /// Runs `add`, and then a prune if that may find something: the layers of an image that has
    /// failed, an image that has lost its name, or what another prune had to leave.
    fn adding<T, F>(&self, add: F) -> impl Addition<T> + use<T, F>
    where
        F: FnOnce(&Layout, &Settings, &Job) -> Result<T> + Send + 'static,
    {
        let layout = self.layout.clone();
        let settings = self.settings.clone();
        move |job: &Job| {
            usage::relieve(&layout);
            let added = add(&layout, &settings, job);
            let has_failed = added.as_ref().is_err_and(|error| !error.is_unknown_image());
            if has_failed || layout.prune_wanted.exists() {
                match usage::prune(&layout) {
                    Err(error) if !has_failed => {
                        tracing::warn!("cannot remove unused images: {}", error.message)
                    }
                    _ => {}
                }
            }
            Ok(added)
        }
    }

    /// A locked folder in the store. If its process is killed, the next prune removes it.
    pub fn scratch(&self) -> Result<Scratch> {
        self.layout.create()?;
        Ok(self.layout.scratch()?)
    }

    /// Removes one name. The image's files stay until [`Self::prune`].
    pub fn untag(&self, name: &Name) -> Result<()> {
        match self.layout.remove_name(name)? {
            true => Ok(()),
            false => Err(ImageError::UnknownName(name.name.parse()?)),
        }
    }

    /// Keeps the image when its last name and its last lease have gone.
    pub fn keep_untagged(&self, id: Digest) -> Result<()> {
        Ok(self.layout.mark(id)?)
    }

    /// Leaves an untagged image to [`Self::prune`], which spares it only if it has a lease.
    pub fn let_go(&self, id: Digest) -> Result<()> {
        self.layout.unmark(id)?;
        Ok(self.layout.set_condemned(id, true)?)
    }

    /// Removes every name of an image, and [lets go](Self::let_go) of it.
    pub fn discard(&self, id: Digest) -> Result<()> {
        for name in self.layout.names_of(id)? {
            self.layout.remove_name(&name)?;
        }
        self.let_go(id)
    }

    /// Removes the images that nothing keeps, and gives the bytes freed. During a pull or an
    /// import it gives none, and the last of those to end does the removing.
    pub fn prune(&self) -> Result<Option<u64>> {
        Ok(usage::prune(&self.layout)?)
    }

    /// Whether anything was ever added.
    pub fn exists(&self) -> bool {
        self.layout.records.exists()
    }

    /// Makes [`Self::entry`] and [`Self::discard`] find the names that earlier releases gave.
    pub fn index_names(&self) -> Result<()> {
        Ok(self.layout.index_names()?)
    }

    /// Takes up a store of release 0.2. The service's containers must have their leases.
    pub fn migrate(&self) -> Result<()> {
        self.index_names()?;
        Ok(holds::retire_held_names(&self.layout)?)
    }
}

/// Work for a pool's thread. The outer error is the pool's, and the inner one the store's.
trait Addition<T>: FnOnce(&Job) -> Result<Result<T>, Failure> + Send + 'static {}

impl<T, F: FnOnce(&Job) -> Result<Result<T>, Failure> + Send + 'static> Addition<T> for F {}
