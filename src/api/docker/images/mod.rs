//! Images as Docker has them, in sortie's store.
//!
//! The store keeps an image for as long as it has a name. So an image that a container uses, or that
//! has no tag, has a name in a repository of its own, which Docker's clients are not shown.

mod changes;
mod routes;
mod transfer;

use std::{
    collections::{BTreeMap, HashSet},
    fs, io,
    os::unix::fs::{MetadataExt, chown},
    path::{Path, PathBuf},
    sync::Arc,
    time::Duration,
};

use serde_json::{Value, json};
use tokio::sync::{Mutex, RwLock, RwLockReadGuard};

pub use self::{
    changes::{CONFIG_FIELDS, apply_changes},
    routes::{inspect, list, prune, remove, tag},
    transfer::{create, load, log_in, save},
};
use super::{
    App, Docker, Error, Result, blocking,
    http::{self, Call, Object},
};
use crate::{
    files::{archive, digest::Digest},
    image::{Description, Listing, Reference, Settings, Store},
    rootfs,
    spec::{Id, Timestamp},
};

const HELD: &str = "localhost/sortie-held:";
/// How often the names of images that no container uses any more are removed.
const RELEASE_INTERVAL: Duration = Duration::from_secs(60);

pub fn holding_name(id: Digest) -> String {
    format!("{HELD}{}", id.hex())
}

fn held(tag: impl std::fmt::Display) -> Reference {
    format!("{HELD}{tag}")
        .parse()
        .expect("hexadecimal digits are a tag")
}

/// For an image whose id is not known yet.
pub fn draft_name() -> Reference {
    held(Id::generate())
}

/// Without what Docker Hub's names leave out.
fn familiar(name: &str) -> &str {
    let name = name.strip_prefix("docker.io/").unwrap_or(name);
    name.strip_prefix("library/")
        .filter(|rest| !rest.contains('/'))
        .unwrap_or(name)
}

fn repository(name: &str) -> &str {
    name.split_once('@')
        .or(name.rsplit_once(':'))
        .map_or(name, |(repository, _)| repository)
}

fn reference(name: &str, tag: Option<&str>) -> Result<Reference> {
    let invalid = |error| Error::invalid(format_args!("invalid reference format: {error}"));
    let named: Reference = name.parse().map_err(invalid)?;
    let with = |tag: &str| {
        format!(
            "{}/{}{}{tag}",
            named.registry,
            named.repository,
            if tag.contains(':') { '@' } else { ':' }
        )
        .parse()
        .map_err(invalid)
    };
    tag.map_or(Ok(named.clone()), with)
}

/// From the parameters `repo` and `tag`.
pub fn new_name(call: &Call) -> Result<Option<Reference>> {
    let name = call
        .text("repo")
        .map(|name| reference(name, call.text("tag")))
        .transpose()?;
    name.iter()
        .try_for_each(|name| name.as_new_name().map(drop))
        .map_err(|failure| Error::invalid(failure.message))?;
    Ok(name)
}

pub fn check_platform(platform: Option<&str>) -> Result<()> {
    match platform {
        None | Some("linux" | "amd64" | "linux/amd64" | "linux/amd64/v1" | "linux/x86_64") => {
            Ok(())
        }
        Some(other) => Err(Error::invalid(format_args!(
            "invalid platform {other:?}: sortie runs only linux/amd64"
        ))),
    }
}

/// An image with all its names.
pub struct Image {
    pub description: Description,
    names: Vec<Listing>,
}

impl Image {
    fn shown_names(&self) -> impl Iterator<Item = &Listing> {
        self.names.iter().filter(|it| !it.name.starts_with(HELD))
    }

    fn tags(&self) -> Vec<&str> {
        self.shown_names()
            .filter(|it| !it.name.contains('@'))
            .map(|it| familiar(&it.name))
            .collect()
    }

    fn digests(&self) -> Vec<String> {
        let pulled = self.shown_names().filter(|it| it.digest != it.id);
        let mut digests: Vec<_> = pulled
            .map(|it| format!("{}@{}", repository(familiar(&it.name)), it.digest))
            .collect();
        digests.dedup();
        digests
    }

    fn created(&self) -> Timestamp {
        self.description
            .created
            .or(self.names.iter().map(|it| it.added).min())
            .unwrap_or_else(Timestamp::now)
    }

    fn labels(&self) -> BTreeMap<String, String> {
        let labels = self.description.config.get("Labels").cloned();
        labels
            .and_then(|it| serde_json::from_value(it).ok())
            .unwrap_or_default()
    }

    fn users(&self, docker: &Docker) -> Vec<Id> {
        docker
            .registry
            .lock()
            .users(|it| it.image == self.description.id)
    }

    pub fn summary(&self, docker: &Docker) -> Value {
        let it = &self.description;
        json!({
            "Id": it.id, "ParentId": it.parent.map(String::from).unwrap_or_default(), "RepoTags": self.tags(), "RepoDigests": self.digests(),
            "Created": http::unix(self.created()).as_secs(), "Size": it.size_bytes, "VirtualSize": it.size_bytes, "SharedSize": -1,
            "Labels": self.labels(), "Containers": self.users(docker).len(),
        })
    }
}

pub struct Images {
    store: Arc<Store>,
    settings: Settings,
    /// Shared while a container is created, and held alone to remove a name.
    in_use: RwLock<()>,
    holding: Mutex<()>,
    filling: Mutex<()>,
}

impl Images {
    pub fn new(directory: &Path, settings: &Settings) -> Self {
        let settings = Settings {
            displaced: Some(draft_name()),
            ..settings.clone()
        };
        Self {
            store: Store::new(directory, settings.clone()).into(),
            settings,
            in_use: RwLock::default(),
            holding: Mutex::default(),
            filling: Mutex::default(),
        }
    }

    /// By a name, an id or the start of one.
    pub fn describe(&self, image: &str) -> Result<Description> {
        let name = reference(image, None)?.to_string();
        self.store
            .describe(image)
            .map_err(|failure| match failure.errno {
                Some(libc::ENOENT) if image.starts_with("sha256:") => {
                    Error::not_found(format_args!("No such image: {image}"))
                }
                Some(libc::ENOENT) => {
                    Error::not_found(format_args!("No such image: {}", familiar(&name)))
                }
                _ => failure.into(),
            })
    }

    /// Keeps the image for a container that is registered before the guard is dropped.
    pub async fn hold(&self, image: &str) -> Result<(Description, RwLockReadGuard<'_, ()>)> {
        let (in_use, _alone) = (self.in_use.read().await, self.holding.lock().await);
        let description = self.describe(image)?;
        if !self.store.contains(&holding_name(description.id)) {
            self.store
                .tag(&description.id.to_string(), &held(description.id.hex()))
                .await?;
        }
        Ok((description, in_use))
    }

    pub fn descends(&self, id: Digest, ancestor: Digest) -> bool {
        let parent = |id: &Digest| {
            self.describe(&holding_name(*id))
                .or_else(|_| self.describe(&id.to_string()))
                .ok()?
                .parent
        };
        std::iter::successors(Some(id), parent).any(|id| id == ancestor)
    }

    /// The newest first.
    pub async fn all(&self) -> Result<Vec<Image>> {
        let store = self.store.clone();
        blocking(move || {
            let mut by_id = BTreeMap::<String, Vec<Listing>>::new();
            store
                .list()?
                .into_iter()
                .for_each(|it| by_id.entry(it.id.hex()).or_default().push(it));
            let mut all = Vec::from_iter(by_id.into_values().filter_map(|names| {
                Some(Image {
                    description: store.describe(&names[0].name).ok()?,
                    names,
                })
            }));
            all.sort_by_key(|it| std::cmp::Reverse(it.created()));
            Result::Ok(all)
        })
        .await
    }

    async fn find(&self, image: &str) -> Result<Image> {
        let id = self.describe(image)?.id;
        let found = self
            .all()
            .await?
            .into_iter()
            .find(|it| it.description.id == id);
        found.ok_or_else(|| Error::not_found(format_args!("No such image: {image}")))
    }

    /// Their files stay until a [`sweep`](Self::sweep).
    async fn forget(&self, names: Vec<String>) -> Result<()> {
        let store = self.store.clone();
        blocking(move || {
            for name in names {
                store.remove(&reference(&name, None)?)?;
            }
            Result::Ok(())
        })
        .await
    }

    /// Gives the bytes that are freed. It can take long, so the caller must not hold `in_use`.
    async fn sweep(&self) -> Result<u64> {
        let store = self.store.clone();
        Ok(blocking(move || store.prune()).await?.unwrap_or(0))
    }

    /// Turns a draft into an image with `config`, and gives its id.
    pub async fn publish(
        &self,
        draft: &Reference,
        name: Option<Reference>,
        config: Object,
        parent: Option<Digest>,
    ) -> Result<Digest> {
        let published = self
            .store
            .reconfigure(draft, config, parent, |id| {
                name.unwrap_or_else(|| held(id.hex()))
            })
            .await;
        self.forget(vec![draft.to_string()]).await?;
        self.sweep().await?;
        Ok(published?)
    }

    /// Copies what the image has at `path` into `volume`, if that is empty.
    pub async fn fill(&self, image: Digest, path: PathBuf, volume: PathBuf) -> Result<()> {
        let (lower, _alone) = (
            self.describe(&holding_name(image))?.lower,
            self.filling.lock().await,
        );
        let (layers, folder) = (lower.clone(), volume.clone());
        let found = blocking(move || match fs::read_dir(folder)?.next() {
            Some(_) => Ok(None),
            None => crate::files::layers::Layers(layers)
                .follow(&path)
                .map(|found| found.filter(|it| it.metadata.is_dir()).map(|it| it.path)),
        });
        let Some(path) = found.await? else {
            return Ok(());
        };
        // Half a copy in the volume itself would pass for its content.
        let draft = volume.with_file_name("filling");
        let fresh = draft.clone();
        blocking(move || {
            rootfs::remove(&fresh)?;
            Result::Ok(fs::create_dir(fresh)?)
        })
        .await?;
        let copied = {
            let to = draft.clone();
            let bound = self.settings.size_bound();
            crate::files::job::COPIES
                .run(
                    move |job| archive::copy_merged(&lower, &path, &to, bound, job),
                    |_| {},
                )
                .await
        };
        blocking(move || {
            let moved = copied
                .map_err(Error::from)
                .and_then(|()| Ok(move_contents(&draft, &volume)?));
            rootfs::remove(&draft)?;
            moved
        })
        .await
    }
}

/// `to` may be mounted in a container already, so it cannot be replaced.
fn move_contents(from: &Path, to: &Path) -> io::Result<()> {
    let top = from.metadata()?;
    chown(to, Some(top.uid()), Some(top.gid()))?;
    fs::set_permissions(to, top.permissions())?;
    fs::read_dir(from)?.try_for_each(|entry| {
        let name = entry?.file_name();
        fs::rename(from.join(&name), to.join(name))
    })
}

/// Lets go of the images that have a tag and no container, so that they go with their last tag.
pub async fn release_unused(docker: App) {
    loop {
        tokio::time::sleep(RELEASE_INTERVAL).await;
        let Ok(all) = docker.images.all().await else {
            continue;
        };
        let alone = docker.images.in_use.write().await;
        let used: HashSet<_> = docker
            .registry
            .lock()
            .all()
            .iter()
            .map(|it| it.definition().image)
            .collect();
        let unused = all
            .iter()
            .filter(|it| !used.contains(&it.description.id) && it.shown_names().next().is_some());
        let names = Vec::from_iter(
            unused
                .flat_map(|it| &it.names)
                .filter(|it| it.name == holding_name(it.id))
                .map(|it| it.name.clone()),
        );
        if !names.is_empty() {
            // A client may have removed one meanwhile.
            let _ = docker.images.forget(names).await;
            drop(alone);
            let _ = docker.images.sweep().await;
        }
    }
}
