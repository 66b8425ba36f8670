//! Makes a container's definition, and the volumes and folders that it names. No engine is asked.

use std::{
    collections::BTreeSet,
    fs,
    path::{Path, PathBuf},
    sync::Arc,
};

use serde_json::json;

use crate::{
    api::docker::{
        App, Docker, Error, Result, blocking,
        http::{self, Call},
        images,
        records::{Connection, Definition, Entry, MountPoint, Progress},
        registry::{Container, Held, SHORT_ID},
        translate::{self, Draft, Wanted},
    },
    files::digest::Digest,
    spec::{Id, Network},
};

/// A container that is given one of these is meant to reach the server that it runs under.
const DOCKERS_SOCKETS: [&str; 2] = ["/var/run/docker.sock", "/run/docker.sock"];

/// Unless it is one that no container can have, such as `(none)`.
fn hosts_name() -> Option<String> {
    let name = rustix::system::uname().nodename().to_str().ok()?.to_owned();
    name.parse::<Id>().is_ok().then_some(name)
}

pub fn valid_name(text: &str) -> Result<String> {
    let name = text.strip_prefix('/').unwrap_or(text);
    let rule = || {
        Error::invalid(format_args!(
            "Invalid container name ({text}), only [a-zA-Z0-9][a-zA-Z0-9_.-] are allowed, and at most {} of them",
            Id::MAX_LENGTH
        ))
    };
    name.parse::<Id>().map(|_| name.into()).map_err(|_| rule())
}

pub async fn create(call: Call) -> Result {
    let (mut config, docker) = (call.fields().await?, &call.docker);
    images::check_platform(call.text("platform"))?;
    let name = call.text("name").map(valid_name).transpose()?;
    let image_name: String = config.given("Image")?.ok_or_else(|| {
        Error::invalid("config cannot be empty in order to create a container: give an Image")
    })?;
    let (image, in_use) = docker.images.hold(&image_name).await?;
    let mut draft = translate::draft(config, name, (&image_name, &image))?;
    draft.definition.spec.image = Some(images::holding_name(image.id));
    docker.find_neighbours(&mut draft).await?;
    let wanted = docker.settle_mounts(&mut draft)?;
    if let Some(profile) = draft.profile {
        draft.definition.spec.seccomp = Some(store_profile(docker, profile).await?);
    }
    let definition = Arc::new(draft.definition);
    definition.to_spec().validate()?;
    let it = Container::new(definition.clone(), Progress::default());
    let turn = it.turn().await?;
    {
        let mut registry = docker.registry.lock();
        registry.check_free(&definition.name)?;
        docker.records.append(Entry::Defined(definition.clone()))?;
        registry.insert(it.clone());
    }
    drop(in_use);
    if let Err(error) = prepare_mounts(docker, &it, wanted).await {
        let _ = docker.discard(&it, true).await;
        return Err(error);
    }
    drop(turn);
    docker.announce(&it, "create");
    Ok(http::created(&json!({"Id": it.id, "Warnings": []})))
}

async fn store_profile(docker: &Docker, profile: String) -> Result<PathBuf> {
    let folder = docker.core.directory().path().join("docker/profiles");
    let path = folder.join(Digest::of(&profile).hex());
    blocking(move || {
        fs::create_dir_all(&folder)?;
        let draft = tempfile::NamedTempFile::new_in(folder)?;
        fs::write(&draft, profile)?;
        draft
            .persist(&path)
            .map(|_| path)
            .map_err(|error| error.error)
    })
    .await
}

impl Docker {
    /// Looks up the networks and containers that it names.
    async fn find_neighbours(&self, draft: &mut Draft) -> Result<()> {
        let definition = &mut draft.definition;
        for (name, mut endpoint) in draft.endpoints.drain(..) {
            let network = self.network(&name).await?;
            // Links mean what they do on the container's first network.
            if definition.connections.is_empty() && name != Network::BRIDGE {
                endpoint.links.append(&mut draft.links);
            }
            let connection: Connection = network.connection(endpoint)?;
            definition.connections.push(connection);
        }
        let id_of = |name: &String| self.registry.lock().find(name).map(|it| it.id.clone());
        definition.network_of = draft.network_of.as_ref().map(id_of).transpose()?;
        let hostname = match &definition.network_of {
            Some(id) => self
                .registry
                .lock()
                .find(id.as_str())?
                .definition()
                .spec
                .hostname
                .clone(),
            None => (definition.spec.network == Network::Host)
                .then(hosts_name)
                .flatten(),
        };
        hostname
            .into_iter()
            .for_each(|name| definition.inherit_hostname(name));
        for (alias, name) in &draft.links {
            definition.links.insert(alias.clone(), id_of(name)?);
        }
        Ok(())
    }

    /// Decides what is mounted where, and gives those mounts that are the container's own.
    fn settle_mounts(&self, draft: &mut Draft) -> Result<Vec<Wanted>> {
        let mut taken: BTreeSet<_> = draft
            .definition
            .spec
            .tmpfs
            .iter()
            .map(|it| it.target.clone())
            .collect();
        let (defaults, mut own): (Vec<_>, Vec<_>) =
            draft.mounts.drain(..).partition(|it| it.yields);
        if let Some(twice) = own.iter().find(|it| !taken.insert(it.point.target.clone())) {
            return Err(Error::invalid(format_args!(
                "Duplicate mount point: {}",
                twice.point.target.display()
            )));
        }
        for (name, read_only) in &draft.volumes_from {
            let theirs = self.registry.lock().find(name)?.definition();
            let shared = theirs
                .mounts
                .iter()
                .filter(|it| taken.insert(it.target.clone()));
            draft.definition.mounts.extend(shared.map(|it| MountPoint {
                read_only: it.read_only || *read_only,
                ..it.clone()
            }));
        }
        own.extend(
            defaults
                .into_iter()
                .filter(|it| taken.insert(it.point.target.clone())),
        );
        for Wanted { point, .. } in &mut own {
            if let Some(name) = &point.volume {
                point.source = self.volumes.data(name)?;
            } else if DOCKERS_SOCKETS
                .iter()
                .any(|it| point.source == Path::new(it))
            {
                point.source = self.core.directory().path().join("docker.sock");
            }
            draft.definition.mounts.push(point.clone());
        }
        Ok(own)
    }
}

/// If the front dies meanwhile, the next one finds the container marked for removal.
async fn prepare_mounts(docker: &App, it: &Held, wanted: Vec<Wanted>) -> Result<()> {
    if wanted.is_empty() {
        return Ok(());
    }
    let mark = |is_removing| {
        let progress = Progress {
            is_removing,
            removes_volumes: is_removing,
            ..Progress::default()
        };
        docker
            .records
            .append(Entry::Progressed(it.id.clone(), progress))
    };
    mark(true)?;
    for Wanted {
        point,
        prepare,
        labels,
        ..
    } in wanted
    {
        let Some(name) = &point.volume else {
            blocking(move || match point.source.exists() {
                true => Ok(()),
                false if point.makes_source => Ok(fs::create_dir_all(&point.source)?),
                false => Err(Error::invalid(format_args!(
                    "invalid mount config for type \"bind\": bind source path does not exist: {}",
                    point.source.display()
                ))),
            })
            .await?;
            continue;
        };
        docker.make_volume(name, labels, point.anonymous).await?;
        if prepare {
            docker
                .images
                .fill(it.definition().image, point.target, point.source)
                .await?;
        }
    }
    mark(false)
}

impl Definition {
    /// In place of the default, which is the start of its id.
    fn inherit_hostname(&mut self, name: String) {
        let default = &self.id.as_str()[..SHORT_ID];
        if self.spec.hostname.as_deref() == Some(default) {
            self.config.insert("Hostname".into(), name.clone().into());
            if let Some(variable) = self
                .spec
                .env
                .get_mut("HOSTNAME")
                .filter(|it| *it == default)
            {
                variable.clone_from(&name);
            }
            self.spec.hostname = Some(name);
        }
    }
    /// As the client has written it.
    pub fn image_name(&self) -> &str {
        self.config
            .get("Image")
            .and_then(|it| it.as_str())
            .unwrap_or_default()
    }
}
