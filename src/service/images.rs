//! The image store as the APIs use it. Nothing here blocks the calling thread, except `migrate`.

use std::{
    collections::{BTreeSet, HashMap},
    fs::File,
    io::{self, Read},
    path::PathBuf,
    sync::Arc,
    thread,
};

use super::{ApiError, Code};
use crate::{
    files::{
        error::{Context, failure},
        http::{Client, Download, url},
        job::{DOWNLOADS, Job},
        reserve::Guarded,
    },
    image::{
        CacheEntry, Change, Content, Description, Entry, ImageError, Import, Listing, Name,
        Reference, Scratch, Settings, Store,
    },
    journal::Directory,
    lease::Leases,
    spawn,
    spec::{Digest, Failure, Id, Timestamp},
};

type Result<T, E = ImageError> = std::result::Result<T, E>;

pub struct Images {
    store: Arc<Store>,
}

impl Images {
    pub fn new(directory: &Directory, settings: &Settings) -> Self {
        let settings = Settings {
            keeps_displaced: true,
            ..settings.clone()
        };
        Self {
            store: Store::new(directory.path(), settings).into(),
        }
    }

    /// Only its `async` functions may be called on the front's thread.
    pub fn store(&self) -> &Arc<Store> {
        &self.store
    }

    /// Takes up the store of an earlier release, and begins to remove the uploads and drafts of a
    /// killed front. Every container must have its lease by now. Blocks.
    pub fn migrate(&self) {
        if !self.store.exists() {
            return;
        }
        if let Err(error) = self.store.migrate() {
            tracing::warn!("cannot take up the images of an earlier release: {error}");
        }
        prune_later(self.store.clone(), None);
    }

    async fn on_disk<T: Send + 'static>(
        &self,
        work: impl FnOnce(&Store) -> Result<T> + Send + 'static,
    ) -> Result<T> {
        let store = self.store.clone();
        let done = spawn::off_thread(move || work(&store)).await;
        done.map_err(ImageError::no_thread)?
    }

    /// By a name, an id or the start of an id.
    pub async fn describe(&self, image: &str) -> Result<Arc<Description>> {
        let image = image.to_owned();
        self.on_disk(move |store| store.describe(&image).map(Arc::new))
            .await
    }

    /// As [`Self::describe`], with the names of the image.
    pub async fn entry(&self, image: &str) -> Result<Entry> {
        let image = image.to_owned();
        self.on_disk(move |store| store.entry(&image)).await
    }

    /// Keeps a stored image until the lease of `holder` is released. The lease may be taken even if
    /// the future is dropped.
    pub async fn lease(
        &self,
        image: &str,
        holder: &Id,
        leases: &Arc<Leases>,
    ) -> Result<Arc<Description>> {
        let image = image.to_owned();
        let holder = holder.clone();
        let leases = leases.clone();
        self.on_disk(move |store| store.lease(&image, &holder, &leases))
            .await
    }

    /// As [`Self::lease`], after a pull if the image is missing and the settings allow one.
    pub async fn pull_and_lease(
        &self,
        image: &str,
        holder: &Id,
        leases: &Arc<Leases>,
    ) -> Result<Arc<Description>, ApiError> {
        match self.lease(image, holder, leases).await {
            Err(ImageError::UnknownName(name)) => self.store.pull_missing(name, |_| {}).await?,
            leased => return Ok(leased?),
        }
        Ok(self.lease(image, holder, leases).await?)
    }

    /// Whether `id` is `ancestor`, or was committed from a container of one of its descendants.
    pub async fn descends(&self, id: Digest, ancestor: Digest) -> bool {
        let search = move |store: &Store| {
            let parent = |id: &Digest| store.describe(&id.to_string()).ok()?.parent;
            Ok(std::iter::successors(Some(id), parent).any(|id| id == ancestor))
        };
        id == ancestor || self.on_disk(search).await.unwrap_or(false)
    }

    /// Every image, with the holders of its leases.
    pub async fn catalog(&self) -> Result<Vec<(Entry, BTreeSet<Id>)>> {
        self.on_disk(Store::catalog).await
    }

    /// The bytes that each of these layers takes.
    pub async fn layer_sizes(&self, layers: Vec<Digest>) -> Result<HashMap<Digest, u64>> {
        self.on_disk(move |store| {
            let sized = |layer| Ok((layer, store.layer_size(layer)?));
            layers.into_iter().map(sized).collect()
        })
        .await
    }

    pub async fn history(&self, image: &str) -> Result<Vec<Change>> {
        let image = image.to_owned();
        self.on_disk(move |store| store.history(&image)).await
    }

    pub async fn build_cache(&self) -> Result<Vec<CacheEntry>> {
        self.on_disk(Store::build_cache).await
    }

    /// Removes what no build has used since `until`. Gives that, and the bytes freed.
    pub async fn prune_build_cache(&self, until: Timestamp) -> Result<(Vec<CacheEntry>, u64)> {
        self.on_disk(move |store| store.prune_build_cache(until))
            .await
    }

    pub async fn count(&self) -> Result<usize> {
        Ok(self.catalog().await?.len())
    }

    pub async fn holders(&self, id: Digest) -> Result<BTreeSet<Id>> {
        self.on_disk(move |store| store.holders(id)).await
    }

    /// Removes names of the image `id`. If it has no other, it stays as an untagged image.
    pub async fn untag(&self, entry: &Entry, names: Vec<Name>) -> Result<()> {
        let id = entry.description.id;
        let loses_all = names.len() == entry.names.len();
        self.on_disk(move |store| {
            if loses_all {
                store.keep_untagged(id)?;
            }
            names.iter().try_for_each(|name| store.untag(name))
        })
        .await
    }

    /// Removes an image from view. Its files stay until a prune, and for as long as it has a lease.
    pub async fn discard(&self, id: Digest) -> Result<()> {
        self.on_disk(move |store| store.discard(id)).await
    }

    /// Gives the bytes that are freed.
    pub async fn prune(&self) -> Result<u64> {
        Ok(self.on_disk(Store::prune).await?.unwrap_or(0))
    }

    /// A prune reads the whole store, so a call about one image does not wait for it.
    pub fn prune_later(&self) {
        prune_later(self.store.clone(), None);
    }

    async fn workspace(&self) -> Result<Workspace> {
        let store = self.store.clone();
        self.on_disk(move |_| {
            let scratch = store.scratch()?;
            Ok(Workspace {
                draft: scratch.draft_name(),
                archive: scratch.path.join("archive"),
                scratch: Some(scratch),
                store,
            })
        })
        .await
    }

    /// Makes an image with `config`, and gives its id. `commit` is to store a container's files
    /// under the temporary name that it is given.
    pub async fn commit_as<F: Future<Output = Result<Listing, ApiError>>>(
        &self,
        commit: impl FnOnce(String) -> F,
        name: Option<Reference>,
        config: impl FnOnce(&mut Content) + Send + 'static,
        parent: Option<Digest>,
    ) -> Result<Digest, ApiError> {
        let workspace = self.workspace().await?;
        commit(workspace.draft.to_string()).await?;
        Ok((self
            .store
            .reconfigure(&workspace.draft, config, parent, name))
        .await?)
    }

    /// Stores an archive for [`Self::import`] or [`Self::load`].
    pub async fn receive(&self, archive: impl Read + Send + 'static) -> Result<Workspace> {
        let workspace = self.workspace().await?;
        let most = self.store.settings().max_image_size;
        let copy = move || {
            let path = &workspace.archive;
            let mut file = Guarded(File::create(path).cannot("create", path)?);
            let copied = io::copy(&mut archive.take(most.0.saturating_add(1)), &mut file);
            match copied.cannot("receive", "the archive")? > most.0 {
                true => Err(ImageError::UploadTooLarge(most)),
                false => Ok(workspace),
            }
        };
        // Not one of the shared threads, which a slow client would keep.
        let received = spawn::on_own_thread("upload", copy).await;
        received.map_err(ImageError::no_thread)?
    }

    /// As [`Self::receive`], from a URL.
    pub async fn download(&self, address: &str) -> Result<Workspace> {
        let shown = url::shown(address);
        let failed = move |error| failure(format!("cannot download {shown}: {error}"));
        let url = url::parse(address)?;
        let workspace = self.workspace().await?;
        let settings = self.store.settings().clone();
        let work = move |job: &Job| {
            let path = &workspace.archive;
            let download = Download {
                file: &File::create(path).cannot("create", path)?,
                digest: None,
                max_bytes: settings.max_image_size.0,
                too_large: settings.size_bound().exceeded(),
                meter: &job.meter("archive"),
            };
            let is_secure = url.scheme_str() == Some("https");
            let client = Client::new(is_secure, settings.stall_bound(), job);
            client.download_url(&url, &download).map_err(failed)?;
            Ok::<_, Failure>(workspace)
        };
        Ok(DOWNLOADS.run(work, |_| {}).await?)
    }

    /// Makes an image with `config` of an uploaded root, and gives its id.
    pub async fn import(
        &self,
        upload: Workspace,
        name: Option<Reference>,
        config: impl FnOnce(&mut Content) + Send + 'static,
    ) -> Result<Digest> {
        let import = Import {
            path: upload.archive.clone(),
            select: None,
        };
        self.store.import(import, &upload.draft, |_| {}).await?;
        self.store
            .reconfigure(&upload.draft, config, None, name)
            .await
    }

    /// Adds the images of an uploaded archive. Gives their ids, with the names that they have in it.
    pub async fn load(&self, upload: Workspace) -> Result<Vec<(Digest, Option<Reference>)>> {
        self.store.load(upload.archive.clone()).await
    }
}

/// A locked folder for one upload or commit. It goes when it is dropped, and so does its draft.
pub struct Workspace {
    /// The temporary name of the image that is being made.
    draft: Reference,
    /// Where an upload is stored.
    pub archive: PathBuf,
    scratch: Option<Scratch>,
    store: Arc<Store>,
}

impl Drop for Workspace {
    fn drop(&mut self) {
        prune_later(self.store.clone(), self.scratch.take());
    }
}

/// Removes `scratch` and then prunes, on another thread. Without a thread, the next prune makes up.
fn prune_later(store: Arc<Store>, scratch: Option<Scratch>) {
    let _ = thread::Builder::new().name("prune".into()).spawn(move || {
        drop(scratch);
        if let Err(error) = store.prune() {
            tracing::warn!("cannot remove unused images: {error}");
        }
    });
}

impl From<ImageError> for ApiError {
    fn from(error: ImageError) -> Self {
        let code = match error.innermost() {
            ImageError::NotAName(_) | ImageError::AmbiguousId(_) | ImageError::BadImage(_) => {
                Code::InvalidRequest
            }
            ImageError::UnknownName(_) | ImageError::UnknownId(_) => Code::NotFound,
            ImageError::UploadTooLarge(_) => Code::TooLarge,
            ImageError::Failed(failure) if failure.is_storage_full() => Code::StorageFull,
            _ => Code::Internal,
        };
        code.because(error.to_string())
    }
}
