//! Looks up what a new container's configuration names, and has the service define it.

use std::{collections::BTreeSet, path::Path};

use serde_json::json;

use crate::{
    api::docker::{
        Error, Result,
        details::Details,
        http::{self, Call, Fields},
        images, networks,
        translate::{self, Defaults, Draft},
    },
    image::Description,
    spec::{Id, Mount, MountFrom, Name, Network},
};

/// A container that is given one of these is meant to reach the server that it runs under.
const DOCKERS_SOCKETS: [&str; 2] = ["/var/run/docker.sock", "/run/docker.sock"];

/// `None` if it is one that no container can have, such as `(none)`.
fn hosts_name() -> Option<String> {
    let name = rustix::system::uname().nodename().to_str().ok()?.to_owned();
    name.parse::<Id>().is_ok().then_some(name)
}

pub fn valid_name(text: &str) -> Result<Name> {
    text.strip_prefix('/').unwrap_or(text).parse().map_err(|_| {
        Error::invalid(format_args!(
            "Invalid container name ({text}), only [a-zA-Z0-9][a-zA-Z0-9_.-] are allowed, and at \
             most {} of them",
            Name::MAX_LENGTH
        ))
    })
}

pub async fn create(call: Call) -> Result {
    let mut config = call.fields().await?;
    images::check_platform(call.text("platform"))?;
    let image_name: String = config.given("Image")?.ok_or_else(|| {
        Error::invalid("config cannot be empty in order to create a container: give an Image")
    })?;
    let service = &call.service;
    let id = Id::generate_long();
    let image = service
        .images
        .lease(&image_name, &id, &service.store.leases()?)
        .await?;
    match define(&call, id.clone(), config, &image_name, &image).await {
        Ok(warnings) => Ok(http::created(&json!({"Id": id, "Warnings": warnings}))),
        Err(refusal) => {
            service.release_unless_defined(&id).await;
            Err(refusal)
        }
    }
}

/// Gives the warnings for the client.
async fn define(
    call: &Call,
    id: Id,
    config: Fields,
    image_name: &str,
    image: &Description,
) -> Result<Vec<String>> {
    let service = &call.service;
    let name = call.text("name").map(valid_name).transpose()?;
    let defaults = Defaults::of(&service.config);
    let mut draft = translate::draft(id, name, config, image_name, image, defaults)?;
    find_neighbours(call, &mut draft).await?;
    settle_mounts(call, &mut draft).await?;
    let mut definition = draft.definition;
    if let Some(profile) = draft.profile {
        definition.spec.seccomp = Some(service.keep_profile(profile).await?);
    }
    definition.attempt_spec().validate()?;
    if let Some(source) = service.missing_bind(&definition.spec).await {
        return Err(Error::invalid(format_args!(
            "invalid mount config for type \"bind\": bind source path does not exist: {}",
            source.display()
        )));
    }
    definition.api_data = draft.details.to_api_data();
    service.define(definition, false).await?;
    Ok(draft.warnings)
}

/// Looks up the networks and containers that the draft names.
async fn find_neighbours(call: &Call, draft: &mut Draft) -> Result<()> {
    let mut endpoints = Vec::new();
    for (name, mut endpoint) in std::mem::take(&mut draft.endpoints) {
        // Links mean what they do on the container's first network.
        if endpoints.is_empty() && name != Network::BRIDGE {
            endpoint.links.append(&mut draft.links);
        }
        let network = networks::find(&call.service, &name).await?;
        if let Some(address) = network
            .default_host_address()
            .filter(|_| endpoints.is_empty())
        {
            for publish in &mut draft.definition.spec.publish {
                publish.host_ip.get_or_insert(address.into());
            }
        }
        endpoints.push(network.endpoint(endpoint)?);
    }
    let spec = &mut draft.definition.spec;
    if let Some(first) = endpoints.first() {
        spec.network = Network::called(first.network.clone());
        spec.endpoints = Some(endpoints);
    }
    for (name, owner) in [
        (&draft.pid_of, &mut spec.pid_of),
        (&draft.ipc_of, &mut spec.ipc_of),
    ] {
        if let Some(name) = name {
            *owner = Some(call.container(name).await?.id.clone());
        }
    }
    let mut hostname = (spec.network == Network::Host).then(hosts_name).flatten();
    if let Some(name) = &draft.network_of {
        let other = call.container(name).await?;
        spec.network = Network::Container(other.id.clone());
        hostname = other.definition().spec.hostname.clone();
    }
    if let Some(name) = hostname {
        inherit_hostname(draft, name);
    }
    for (alias, name) in &draft.links {
        let linked = call.container(name).await?;
        draft
            .definition
            .links
            .insert(alias.clone(), linked.id.clone());
    }
    Ok(())
}

/// Puts `name` in place of the default, which is the short id.
fn inherit_hostname(draft: &mut Draft, name: String) {
    let default = draft.definition.id.short();
    let spec = &mut draft.definition.spec;
    if spec.hostname.as_deref() == Some(default) {
        draft
            .details
            .config
            .insert("Hostname".into(), name.clone().into());
        if let Some(variable) = spec
            .env
            .get_mut("HOSTNAME")
            .filter(|value| *value == default)
        {
            variable.clone_from(&name);
        }
        spec.hostname = Some(name);
    }
}

/// Decides what is mounted where. The container's own mounts go before those of other containers,
/// and those before the defaults.
async fn settle_mounts(call: &Call, draft: &mut Draft) -> Result<()> {
    let definition = &mut draft.definition;
    let tmpfs = definition.spec.tmpfs.iter();
    let mut taken = BTreeSet::from_iter(tmpfs.map(|tmpfs| tmpfs.target.clone()));
    let (defaults, mut own): (Vec<_>, Vec<_>) =
        draft.mounts.drain(..).partition(|wanted| wanted.yields);
    if let Some(twice) = own
        .iter()
        .find(|wanted| !taken.insert(wanted.mount.target.clone()))
    {
        let target = twice.mount.target.display();
        return Err(Error::invalid(format_args!(
            "Duplicate mount point: {target}"
        )));
    }
    for (name, read_only) in &draft.volumes_from {
        let theirs = call.container(name).await?.definition();
        let modes = Details::of(&theirs).mount_modes;
        for mount in theirs
            .spec
            .mounts
            .iter()
            .filter(|mount| taken.insert(mount.target.clone()))
        {
            let mode = modes.get_key_value(&mount.target);
            (draft.details.mount_modes).extend(mode.map(|(at, mode)| (at.clone(), mode.clone())));
            definition.spec.mounts.push(Mount {
                read_only: mount.read_only || *read_only,
                ..mount.clone()
            });
        }
    }
    own.extend(
        defaults
            .into_iter()
            .filter(|wanted| taken.insert(wanted.mount.target.clone())),
    );
    for mut wanted in own {
        let mount = &mut wanted.mount;
        if mount.from == MountFrom::Host && DOCKERS_SOCKETS.map(Path::new).contains(&&*mount.source)
        {
            mount.source = call.service.directory().path().join("docker.sock");
            mount.create = false;
        }
        draft
            .details
            .mount_modes
            .insert(mount.target.clone(), wanted.mode);
        definition.new_volumes.extend(wanted.volume);
        definition.spec.mounts.push(wanted.mount);
    }
    Ok(())
}
