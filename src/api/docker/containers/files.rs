//! A container's files: archives into and out of it, its changes, and an image of it.
//!
//! All of it works on a run. While a container has none, a **stand-in** takes its place: a pod with
//! the container's writable layer and mounts, and no command.

use std::{
    io,
    path::{Path, PathBuf},
};

use axum::body::Body;
use hyper::StatusCode;
use serde_json::json;
use tokio::sync::oneshot;

use crate::{
    api::docker::{
        App, Docker, Error, Result, blocking,
        http::{self, Call, Fields},
        images,
        registry::{Container, Held},
        translate,
    },
    api::{PathStat, reply},
    engine::protocol::{Answer, Command},
    files::root::Found,
    rootfs,
    service::{ApiError, Code},
    spec::{HostNamespace, Id, Limits, Network, Spec, State},
};

/// A run or a stand-in. The latter lasts as long as this does.
struct Root {
    id: Id,
    _release: Option<oneshot::Sender<()>>,
}

impl Docker {
    pub(super) async fn dismiss_stand_in(&self, it: &Container) -> Result<()> {
        let id = it.id_with("files");
        match self.core.directory().container(&id).exists() {
            true => Ok(self.core.remove(&id).await?),
            false => Ok(()),
        }
    }

    async fn launch_stand_in(&self, it: &Container, with_mounts: bool) -> Result<Id> {
        self.require_layer(it).await?;
        let (definition, id) = (it.definition(), it.id_with("files"));
        let (mut own, _held) = definition.to_held_spec().await?;
        let top = definition
            .network_of
            .as_ref()
            .and_then(|id| self.registry.lock().find(id.as_str()).ok());
        let top = top.map_or(definition, |top| top.definition());
        let on_host = top.spec.network == Network::Host;
        own.cap_add.extend(top.spec.cap_add.iter().cloned());
        own.host_namespaces
            .extend(top.spec.host_namespaces.iter().copied());
        let ulimits = top.spec.ulimits.iter().chain(&own.ulimits);
        own.ulimits = ulimits
            .map(|(name, limit)| (name.clone(), *limit))
            .collect();
        // With all that decides who its root is on the host, so that the layer suits both.
        let mut spec = Spec {
            id: Some(id.clone()),
            pod: true,
            image: own.image,
            layer: own.layer,
            cwd: own.cwd,
            mounts: own.mounts,
            read_only: own.read_only,
            network: if on_host {
                Network::Host
            } else {
                Network::None
            },
            // Any of them decides that, and a pod can share only this one.
            host_namespaces: Vec::from_iter(
                own.host_namespaces.first().and(Some(HostNamespace::Uts)),
            ),
            cap_add: own.cap_add,
            cap_drop: own.cap_drop,
            ulimits: own.ulimits,
            limits: Limits {
                disk: own.limits.disk,
                ..Limits::default()
            },
            ..Spec::default()
        };
        // It must add no mount to the host.
        spec.mounts
            .iter_mut()
            .for_each(|mount| mount.propagation = None);
        if !with_mounts {
            let mut mounts = std::mem::take(&mut spec.mounts);
            spec.mounts = blocking(move || {
                mounts.retain(|it| it.source.exists());
                Result::Ok(mounts)
            })
            .await?;
            spec.mounts
                .iter_mut()
                .enumerate()
                .for_each(|(index, mount)| mount.target = format!("/dev/.mounts/{index}").into());
        }
        let mut run = self.core.launch(spec).await?;
        run.until(|status| status.state == State::Running).await?;
        match &run.status().error {
            Some(failure) => Err(failure.clone().into()),
            None => Ok(id),
        }
    }
}

async fn open_root(docker: &App, it: &Held, with_mounts: bool) -> Result<Root> {
    let (docker, it, (sender, opened)) = (docker.clone(), it.clone(), oneshot::channel());
    // A task of its own, so that a stand-in is removed whatever the client does.
    tokio::spawn(async move {
        let _turn = match it.turn().await {
            Ok(turn) => turn,
            Err(error) => return drop(sender.send(Err(error))),
        };
        if let Ok(id) = it.running() {
            return drop(sender.send(Ok(Root { id, _release: None })));
        }
        let (release, released) = oneshot::channel();
        let launched = docker.launch_stand_in(&it, with_mounts).await;
        drop(sender.send(launched.map(|id| Root {
            id,
            _release: Some(release),
        })));
        let _ = released.await;
        if let Err(error) = docker.dismiss_stand_in(&it).await {
            tracing::warn!("{error}");
        }
    });
    opened.await.map_err(Error::internal)?
}

/// Repeats `work` on a stand-in if the run ends under it.
async fn in_root<T, F>(
    docker: &App,
    it: &Held,
    with_mounts: bool,
    work: impl Fn(Id) -> F,
) -> Result<(std::result::Result<T, ApiError>, Root)>
where
    F: Future<Output = std::result::Result<T, ApiError>>,
{
    loop {
        let root = open_root(docker, it, with_mounts).await?;
        let (run, done) = (it.progress().run, work(root.id.clone()).await);
        if done.is_ok() || root.id != it.run_id(run) || docker.core.is_running(&root.id).await {
            return Ok((done, root));
        }
        it.until(|state| !state.is_in(run)).await;
    }
}

async fn find(docker: &App, it: &Held, path: &Path, with_mounts: bool) -> Result<(Found, Root)> {
    match in_root(docker, it, with_mounts, |id| async move {
        docker.core.find_file(&id, path).await
    })
    .await?
    {
        (Ok(found), root) => Ok((found, root)),
        (
            Err(ApiError {
                code: Code::NotFound,
                ..
            }),
            _,
        ) => Err(Error::not_found(format_args!(
            "Could not find the file {} in container {}",
            path.display(),
            it.definition().name
        ))),
        (Err(error), _) => Err(error.into()),
    }
}

pub async fn get_archive(call: Call, it: Held, with_body: bool) -> Result {
    let (docker, path) = (call.docker.clone(), PathBuf::from(call.required("path")?));
    let (found, root) = find(&docker, &it, &path, true).await?;
    let stat = PathStat::of(&found).to_header();
    let mut response = reply::typed(
        reply::TAR,
        if with_body {
            docker.core.pack(found, root).await
        } else {
            Body::empty()
        },
    );
    response
        .headers_mut()
        .extend(stat.map(|stat| (PathStat::HEADER, stat)));
    docker.announce(&it, "archive-path");
    Ok(response)
}

pub async fn put_archive(call: Call, it: Held) -> Result {
    if call.flag("copyUIDGID") && it.definition().spec.user.is_some() {
        return Err(Error::unsupported("copyUIDGID for a container with a User"));
    }
    let path = PathBuf::from(call.required("path")?);
    let (_, root) = find(&call.docker, &it, &path, true).await?;
    call.docker
        .core
        .unpack(&root.id, &path, call.take_body())
        .await?;
    call.docker.announce(&it, "extract-to-dir");
    http::status(StatusCode::OK)
}

pub async fn export(call: Call, it: Held) -> Result {
    let docker = call.docker;
    let (found, root) = find(&docker, &it, "/.".as_ref(), false).await?;
    docker.announce(&it, "export");
    Ok(reply::typed(
        reply::TAR,
        docker.core.pack(found, root).await,
    ))
}

impl Docker {
    /// `None` while it has written nothing.
    async fn writable_layer(&self, it: &Container) -> Option<PathBuf> {
        let run = it.progress().run;
        match self.order(it, |id| Command::Layer { id }).await {
            Ok(Answer::Path(path)) => path,
            _ => {
                it.until(|state| !state.is_in(run) || state.progress.is_starting)
                    .await;
                self.layer(it).find()
            }
        }
    }

    pub(super) async fn written_bytes(&self, it: &Container) -> Result<u64> {
        let layer = self.writable_layer(it).await;
        blocking(move || io::Result::Ok(layer.map_or(0, |path| rootfs::tree_usage(&path)))).await
    }
}

pub async fn changes(call: Call, it: Held) -> Result {
    let docker = call.docker;
    let Some(upper) = docker.writable_layer(&it).await else {
        return Ok(http::json(&json!([])));
    };
    let lower = docker
        .images
        .describe(&images::holding_name(it.definition().image))?
        .lower;
    let changes = crate::files::archive::differences(upper, lower)
        .await?
        .into_iter();
    Ok(http::json(
        &changes
            .map(|(path, change)| json!({"Path": path.to_string_lossy(), "Kind": change as u8}))
            .collect(),
    ))
}

pub async fn commit(call: Call) -> Result {
    let (given, docker) = (call.fields().await?, &call.docker);
    let it = docker.registry.lock().find(call.required("container")?)?;
    let (definition, name, draft) = (
        it.definition(),
        images::new_name(&call)?,
        &images::draft_name(),
    );
    let mut config = translate::with_image(
        Fields::of("", given.to_object().into())?,
        &definition.config,
    )?;
    config.retain(|field, _| images::CONFIG_FIELDS.contains(&field.as_str()));
    images::apply_changes(&mut config, &call.all("changes"))?;
    let text = &draft.to_string();
    in_root(docker, &it, true, |id| async move {
        docker.core.commit(&id, text).await
    })
    .await?
    .0?;
    let id = docker
        .images
        .publish(draft, name, config, Some(definition.image))
        .await?;
    docker.announce(&it, "commit");
    Ok(http::created(&json!({"Id": id})))
}
