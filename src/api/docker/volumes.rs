//! The routes of volumes.

use serde_json::{Value, json};

use super::{
    Error, Result,
    http::{self, Call},
};
use crate::{
    service::{Service, workload::Use},
    spec::Name,
    volume::{ANONYMOUS, Backing, Volume, VolumeError},
};

pub fn valid_name(name: &str) -> Result<Name> {
    if name.len() > Name::MAX_LENGTH {
        let most = Name::MAX_LENGTH;
        return Err(Error::invalid(format_args!(
            "the name of a volume has at most {most} bytes"
        )));
    }
    name.parse().map_err(|_| {
        Error::invalid(format_args!(
            "{name:?} includes invalid characters for a local volume name, only \
             \"[a-zA-Z0-9][a-zA-Z0-9_.-]\" are allowed. If you intended to pass a host directory, \
             use absolute path"
        ))
    })
}

/// For a name in a path, where one that is not valid is one that does not exist.
fn known_name(name: &str) -> Result<Name> {
    name.parse()
        .map_err(|_| Error::not_found(format_args!("get {name}: no such volume")))
}

fn show(service: &Service, volume: &Volume) -> Value {
    json!({
        "Name": volume.name,
        "Driver": "local",
        "Mountpoint": service.volumes.data(&volume.name),
        "CreatedAt": humantime::format_rfc3339_seconds(volume.created.0).to_string(),
        "Labels": Some(&volume.labels).filter(|labels| !labels.is_empty()),
        "Options": volume.backing,
        "Scope": "local",
    })
}

fn count_users(service: &Service, volume: &Volume) -> usize {
    service
        .workloads
        .users(&Use::Volume(volume.name.clone()))
        .len()
}

/// For `system df`.
pub async fn usage(service: &Service) -> Result<Vec<Value>> {
    let mut all = Vec::new();
    for volume in service.list_volumes().await? {
        let size = service.volume_bytes(&volume.name).await;
        let mut shown = show(service, &volume);
        shown["UsageData"] = json!({"Size": size, "RefCount": count_users(service, &volume)});
        all.push(shown);
    }
    Ok(all)
}

pub async fn create(call: Call) -> Result {
    let mut fields = call.fields().await?;
    let given = fields.given::<String>("Name")?;
    let name = given
        .as_deref()
        .map_or_else(|| Ok(Name::generate_long()), valid_name)?;
    let labels = fields.take("Labels")?;
    fields.allow("Driver", &["local"])?;
    fields.forbid(&["ClusterVolumeSpec"])?;
    let backing = Backing::of(fields.take("DriverOpts")?)?;
    let service = &call.service;
    service
        .create_volume(&name, labels, backing, given.is_none())
        .await?;
    Ok(http::created(&show(service, &service.volume(&name).await?)))
}

pub async fn inspect(call: Call, name: &str) -> Result {
    let volume = call.service.volume(&known_name(name)?).await?;
    Ok(http::json(&show(&call.service, &volume)))
}

pub async fn list(call: Call) -> Result {
    let service = &call.service;
    let filters = call.filters(&["dangling", "driver", "label", "name"])?;
    let dangling = filters.switch("dangling")?;
    let is_named = filters.pattern("name")?;
    let mut volumes = service.list_volumes().await?;
    volumes.retain(|volume| {
        is_named(volume.name.as_str())
            && filters.labels(&volume.labels)
            && filters.is("driver", "local")
            && dangling.is_none_or(|unused| unused == (count_users(service, volume) == 0))
    });
    let shown = Vec::from_iter(volumes.iter().map(|volume| show(service, volume)));
    Ok(http::json(&json!({"Volumes": shown, "Warnings": null})))
}

pub async fn remove(call: Call, name: &str) -> Result {
    match call.service.remove_volume(&known_name(name)?).await {
        Err(VolumeError::Missing(_)) if call.flag("force") => {}
        removed => removed?,
    }
    http::no_content()
}

pub async fn prune(call: Call) -> Result {
    let service = &call.service;
    let filters = call.filters(&["all", "label", "label!"])?;
    let named_too = filters.switch("all")?.unwrap_or(call.version < 42);
    let mut removed = Vec::new();
    let mut freed = 0;
    for volume in service.list_volumes().await? {
        if filters.labels(&volume.labels)
            && (named_too || volume.labels.contains_key(ANONYMOUS))
            && count_users(service, &volume) == 0
        {
            let size = service.volume_bytes(&volume.name).await;
            if service.remove_volume(&volume.name).await.is_ok() {
                freed += size;
                removed.push(volume.name);
            }
        }
    }
    Ok(http::json(
        &json!({"VolumesDeleted": removed, "SpaceReclaimed": freed}),
    ))
}
