//! Carries out the stages of a plan, side by side as far as they do not need each other.
//!
//! A step's key in the cache is a digest of the layers below it, of the steps before it, and of all that
//! it is given. The steps count too, since one may have written only to a cache mount.

use std::{
    collections::{BTreeMap, BTreeSet},
    fs::{self, Permissions},
    os::unix::fs::PermissionsExt,
    path::Path,
    time::{Duration, SystemTime},
};

use futures_util::future::try_join_all;
use tokio::sync::SetOnce;

use super::{
    context::{Contexts, Files, download},
    copy::{Copying, Fingerprint, Writer, owner_in, split_at_missing},
    error::{Fault, Result},
    pattern::cleaned,
    plan::{Action, Base, Copy, CopySource, MountKind, Origin, Run, Stage, Step},
    process::Builder,
    run,
};
use crate::{
    files::{
        archive::Tree,
        error::{Context, failure},
        job::Job,
        layers::Layers,
    },
    image::{Content, Outcome, StoredLayer, Workshop},
    spec::{Digest, Failure, Timestamp},
};

/// Between two looks at whether another build has finished a step, or has let go of a cache mount.
pub const PAUSE: Duration = Duration::from_millis(10);

struct Execution<'a> {
    builder: &'a Builder,
    contexts: BTreeMap<Option<String>, Files>,
    /// One for each stage.
    results: Vec<SetOnce<Built>>,
    /// In place of the time of every step.
    epoch: Option<Timestamp>,
}

/// A stage as far as it has come.
#[derive(Clone)]
struct Built {
    content: Content,
    /// The last step that was made or found. Its time tells it from any other run of that step.
    last_time: Option<Timestamp>,
}

/// What a step lies on.
#[derive(Clone, Copy)]
struct Ground<'a> {
    layers: &'a [StoredLayer],
    last_time: Option<Timestamp>,
    uses_cache: bool,
}

/// Gives the image of the last stage.
pub async fn execute(builder: &Builder, stages: &[Stage], contexts: Contexts) -> Result<Content> {
    let epoch = builder
        .request
        .args
        .get("SOURCE_DATE_EPOCH")
        .filter(|text| !text.is_empty());
    let epoch = epoch.map(|text| text.parse::<u32>()).transpose();
    let epoch =
        epoch.map_err(|_| Fault::invalid("SOURCE_DATE_EPOCH is not a number of seconds"))?;
    let execution = Execution {
        builder,
        contexts: contexts.provide(wanted_paths(stages), builder).await?,
        results: stages.iter().map(|_| SetOnce::new()).collect(),
        epoch: epoch
            .map(|seconds| Timestamp(SystemTime::UNIX_EPOCH + Duration::from_secs(seconds.into()))),
    };
    let all = stages
        .iter()
        .zip(&execution.results)
        .map(async |(stage, result)| {
            execution
                .stage(stage)
                .await
                .map(|built| drop(result.set(built)))
        });
    try_join_all(all).await?;
    let mut content = execution.results[stages.len() - 1]
        .wait()
        .await
        .content
        .clone();
    // Sortie runs no image without a layer.
    if content.layers.is_empty() {
        content.add("", Some(execution.empty_layer().await?), None);
    }
    Ok(content)
}

/// The patterns that the steps read, for each context.
fn wanted_paths(stages: &[Stage]) -> BTreeMap<Option<String>, BTreeSet<String>> {
    let mut wanted = BTreeMap::<_, BTreeSet<_>>::new();
    for step in stages.iter().flat_map(|stage| &stage.steps) {
        let copies = match &step.action {
            Action::Copy(copy) => vec![copy],
            Action::Run(run) => binds_of(run).collect(),
            _ => Vec::new(),
        };
        for copy in copies {
            for source in &copy.sources {
                if let (Origin::Context(name), CopySource::Path(path)) = (&copy.origin, source) {
                    let start = path.split_once("**").map_or(&**path, |(start, _)| {
                        start.rsplit_once('/').unwrap_or_default().0
                    });
                    wanted
                        .entry(name.clone())
                        .or_default()
                        .insert(cleaned(start).to_string_lossy().into());
                }
            }
        }
    }
    wanted
}

fn binds_of(run: &Run) -> impl Iterator<Item = &Copy> {
    run.mounts.iter().filter_map(|mount| match &mount.kind {
        MountKind::Bind(copy) => Some(copy),
        _ => None,
    })
}

fn fingerprint(copying: &Copying, job: &Job) -> Result<Digest> {
    let mut fingerprint = Fingerprint::new(job);
    copying
        .write(&mut fingerprint, job)
        .map(|()| fingerprint.digest())
}

/// For work that the store does, which knows only failures.
pub fn as_failure(fault: Fault) -> Failure {
    match fault {
        Fault::Failed(failure) => failure,
        other => failure(other.to_string()),
    }
}

impl Execution<'_> {
    async fn stage(&self, stage: &Stage) -> Result<Built> {
        let Built {
            mut content,
            mut last_time,
        } = match &stage.base {
            Base::Image(content) => {
                return Ok(Built {
                    content: content.clone(),
                    last_time: None,
                });
            }
            Base::Stage(index) => self.results[*index].wait().await.clone(),
        };
        for step in &stage.steps {
            let ground = Ground {
                layers: &content.layers,
                last_time,
                uses_cache: stage.uses_cache,
            };
            let work = async |number| self.step(step, number, ground).await;
            let outcome = self.builder.caller.step(step.name.clone(), work).await;
            let outcome = outcome.map_err(|fault| fault.at(step.line))?;
            last_time = outcome.map(|it| it.time).or(last_time);
            if let Some(created_by) = &step.created_by {
                let time = self.epoch.or(outcome.map(|it| it.time));
                content.add(created_by, outcome.and_then(|it| it.layer), time);
            }
        }
        if content.settings() != stage.settings.fields {
            content.set_settings(stage.settings.fields.clone());
        }
        (content.document).extend(
            stage
                .author
                .clone()
                .map(|name| ("author".into(), name.into())),
        );
        Ok(Built { content, last_time })
    }

    /// Also says whether it was cached.
    async fn step(
        &self,
        step: &Step,
        number: u32,
        ground: Ground<'_>,
    ) -> Result<(Option<Outcome>, bool)> {
        let (outcome, is_cached) = match &step.action {
            Action::Nothing => return Ok((None, false)),
            Action::MakeDirectory { path, user } => {
                let lower = Layers(self.builder.workshop.directories(ground.layers));
                let (there, missing) = split_at_missing(&lower, path.as_ref())?;
                if missing == Path::new("")
                    && (there == Path::new("") || !lower.descend(&there).0.is_empty())
                {
                    return Ok((None, false));
                }
                self.make_directory(path, user, ground).await?
            }
            Action::Copy(copy) => self.copy(copy, ground).await?,
            Action::Run(run) => self.run(run, number, ground).await?,
        };
        Ok((Some(outcome), is_cached))
    }

    /// The outcome from the cache, or else that of `make`, which also says whether it may be cached.
    /// Of all builds, only one is at a step at a time.
    async fn cached(
        &self,
        given: String,
        ground: Ground<'_>,
        make: impl AsyncFnOnce() -> Result<(Option<StoredLayer>, bool)>,
    ) -> Result<(Outcome, bool)> {
        let below = ground.layers.last().map(|it| it.chain_id);
        let key = Digest::of(format!("{below:?} {:?} {given}", ground.last_time));
        let workshop = &self.builder.workshop;
        let claim = loop {
            match workshop.try_claim(key)? {
                Some(claim) => break Some(claim),
                // Without the cache there is nothing to wait for.
                None if !ground.uses_cache => break None,
                None => tokio::time::sleep(PAUSE).await,
            }
        };
        if ground.uses_cache {
            let below = ground.layers.to_vec();
            let find =
                move |workshop: &Workshop, job: &Job| Ok(workshop.find_step(key, &below, job)?);
            if let Some(outcome) = self.builder.on_disk(find).await? {
                return Ok((outcome, true));
            }
        }
        let (layer, may_be_cached) = make().await?;
        let outcome = Outcome {
            layer,
            time: Timestamp::now(),
        };
        if may_be_cached && claim.is_some() {
            workshop.add_step(key, outcome)?;
        }
        Ok((outcome, false))
    }

    async fn empty_layer(&self) -> Result<StoredLayer> {
        self.builder
            .on_disk(|workshop, job| Ok(workshop.add_layer(&[], &[], job, |_| Ok(()))?))
            .await
    }

    async fn make_directory(
        &self,
        path: &str,
        user: &str,
        ground: Ground<'_>,
    ) -> Result<(Outcome, bool)> {
        let given = format!("directory {path:?} {user:?}");
        let (path, user, below) = (path.to_owned(), user.to_owned(), ground.layers.to_vec());
        let make = move |workshop: &Workshop, job: &Job| {
            let lower = workshop.directories(&below);
            let owner = (!user.is_empty())
                .then(|| owner_in(&lower, &user))
                .transpose()?;
            let fill = |tree: &mut Tree| {
                Writer::new(tree, &lower, owner)
                    .make_directory(path.as_ref())
                    .map_err(as_failure)?;
                tree.within(path.as_ref(), None, |_| Ok(()))
            };
            Ok((Some(workshop.add_layer(&below, &lower, job, fill)?), true))
        };
        self.cached(given, ground, async || self.builder.on_disk(make).await)
            .await
    }

    /// With the files that it reads, and for which it may have to wait.
    async fn copying(&self, copy: &Copy, onto: &[StoredLayer]) -> Result<Copying> {
        let workshop = &self.builder.workshop;
        let of_layers = |layers| Files {
            layers: Layers(workshop.directories(layers)),
            ignore: Default::default(),
            is_context: matches!(copy.origin, Origin::Context(_)),
            is_live: false,
        };
        let from = match &copy.origin {
            Origin::Context(name) => self
                .contexts
                .get(name)
                .cloned()
                .unwrap_or_else(|| of_layers(&[])),
            Origin::Stage(index) => of_layers(&self.results[*index].wait().await.content.layers),
        };
        let mut written = Vec::new();
        for source in &copy.sources {
            let (path, mode) = match source {
                CopySource::Path(_) => continue,
                CopySource::Url { url, checksum } => {
                    (download(url, *checksum, self.builder).await?, 0o600)
                }
                CopySource::Text { text, .. } => {
                    let path = workshop.scratch.directory()?.join("text");
                    fs::write(&path, text).cannot("write", &path)?;
                    (path, 0o644)
                }
            };
            fs::set_permissions(&path, Permissions::from_mode(mode)).cannot("write", &path)?;
            written.push(path);
        }
        Ok(Copying {
            copy: copy.clone(),
            from,
            written,
            onto: workshop.directories(onto),
        })
    }

    async fn fingerprint(&self, copying: &Copying) -> Result<Digest> {
        let copying = copying.clone();
        self.builder
            .on_disk(move |_, job| fingerprint(&copying, job))
            .await
    }

    /// Whether the files are still those that gave this digest. If not, what was made of them is not cached.
    async fn is_unchanged(&self, copying: &Copying, digest: Digest) -> Result<bool> {
        Ok(!copying.from.is_live || self.fingerprint(copying).await? == digest)
    }

    async fn copy(&self, copy: &Copy, ground: Ground<'_>) -> Result<(Outcome, bool)> {
        let write = async |copying: Copying| {
            let below = ground.layers.to_vec();
            let work = move |workshop: &Workshop, job: &Job| {
                let fill = |tree: &mut Tree| copying.write(tree, job).map_err(as_failure);
                Ok(Some(workshop.add_layer(
                    &below,
                    copying.lower(),
                    job,
                    fill,
                )?))
            };
            self.builder.on_disk(work).await
        };
        // A checksum stands for the content, so a cached step needs no download.
        if let [
            CopySource::Url {
                checksum: Some(_), ..
            },
        ] = copy.sources[..]
        {
            let make = async || Ok((write(self.copying(copy, ground.layers).await?).await?, true));
            return self.cached(format!("{copy:?}"), ground, make).await;
        }
        let copying = self.copying(copy, ground.layers).await?;
        let digest = self.fingerprint(&copying).await?;
        let make = async || {
            Ok((
                write(copying.clone()).await?,
                self.is_unchanged(&copying, digest).await?,
            ))
        };
        self.cached(format!("copy {} {digest}", copy.is_linked), ground, make)
            .await
    }

    async fn run(&self, run: &Run, number: u32, ground: Ground<'_>) -> Result<(Outcome, bool)> {
        let mut binds = Vec::new();
        for copy in binds_of(run) {
            let copying = self.copying(copy, &[]).await?;
            binds.push((self.fingerprint(&copying).await?, copying));
        }
        let mut digests = binds.iter().map(|(digest, _)| digest);
        let mounts = Vec::from_iter(run.mounts.iter().map(|mount| {
            let what = match &mount.kind {
                MountKind::Bind(_) => format!("{:?}", digests.next()),
                other => format!("{other:?}"),
            };
            (&mount.target, mount.is_read_only, what)
        }));
        let given = format!(
            "run {:?}",
            (
                &run.command,
                &run.env,
                &run.cwd,
                &run.user,
                &run.network,
                mounts
            )
        );
        let make = async || {
            let lower = match ground.layers {
                [] => vec![self.empty_layer().await?],
                layers => layers.to_vec(),
            };
            let copies = Vec::from_iter(binds.iter().map(|(_, copying)| copying.clone()));
            let layer = run::run(self.builder, run, number, copies, &lower, ground.layers).await?;
            let mut is_unchanged = true;
            for (digest, copying) in &binds {
                is_unchanged &= self.is_unchanged(copying, *digest).await?;
            }
            Ok((layer, is_unchanged))
        };
        self.cached(given, ground, make).await
    }
}
