//! Named and anonymous volumes: each is `DIR/volumes/NAME`, with its files in `_data`.

use std::{
    collections::BTreeMap,
    fs::{self, DirBuilder, Permissions},
    io::{self, ErrorKind},
    os::unix::fs::{DirBuilderExt, PermissionsExt},
    path::{Path, PathBuf},
    time::UNIX_EPOCH,
};

use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

use super::{
    Docker, Error, Result, blocking,
    http::{self, Call},
};
use crate::{
    rootfs,
    spec::{Id, Timestamp},
};

const RECORD: &str = "volume.json";
const DATA: &str = "_data";
const VERSION: u32 = 1;
const ANONYMOUS: &str = "com.docker.volume.anonymous";

#[derive(Serialize, Deserialize)]
struct Volume {
    version: u32,
    name: String,
    created: Timestamp,
    labels: BTreeMap<String, String>,
}

#[derive(Clone)]
pub struct Volumes(PathBuf);

impl Volumes {
    pub fn new(directory: &Path) -> Self {
        Self(directory.join("volumes"))
    }

    fn folder(&self, name: &str) -> Result<PathBuf> {
        let rule = |_| {
            Error::invalid(format_args!(
                "{name:?} includes invalid characters for a local volume name, only \"[a-zA-Z0-9][a-zA-Z0-9_.-]\" are allowed. If you intended to pass a host directory, use absolute path"
            ))
        };
        name.parse::<Id>().map(|_| self.0.join(name)).map_err(rule)
    }

    pub fn data(&self, name: &str) -> Result<PathBuf> {
        Ok(self.folder(name)?.join(DATA))
    }

    fn get(&self, name: &str) -> Result<Volume> {
        let missing = || Error::not_found(format_args!("get {name}: no such volume"));
        let json = match fs::read(self.folder(name).map_err(|_| missing())?.join(RECORD)) {
            Err(error) if error.kind() == ErrorKind::NotFound => return Err(missing()),
            json => json?,
        };
        match serde_json::from_slice(&json) {
            // A power cut has taken the record of an anonymous one, which is not synced.
            _ if json.is_empty() => Ok(Volume {
                version: VERSION,
                name: name.into(),
                created: Timestamp(UNIX_EPOCH),
                labels: [(ANONYMOUS.into(), String::new())].into(),
            }),
            Ok(
                volume @ Volume {
                    version: VERSION, ..
                },
            ) => Ok(volume),
            _ => Err(Error::internal(format_args!(
                "the record of the volume {name} is damaged, or needs a newer sortie"
            ))),
        }
    }

    async fn all(&self) -> Result<Vec<Volume>> {
        let volumes = self.clone();
        blocking(move || {
            let entries = match fs::read_dir(&volumes.0) {
                Err(error) if error.kind() == ErrorKind::NotFound => None,
                entries => Some(entries?),
            };
            let mut all = Vec::from_iter(
                entries
                    .into_iter()
                    .flatten()
                    .flatten()
                    .filter_map(|it| volumes.get(it.file_name().to_str()?).ok()),
            );
            all.sort_by(|a, b| a.name.cmp(&b.name));
            io::Result::Ok(all)
        })
        .await
    }

    /// Whole or not at all. False if there is one of that name.
    fn make(&self, volume: &Volume) -> io::Result<bool> {
        DirBuilder::new()
            .recursive(true)
            .mode(0o700)
            .create(&self.0)?;
        let draft = tempfile::tempdir_in(&self.0)?;
        fs::write(draft.path().join(RECORD), serde_json::to_vec(volume)?)?;
        if !volume.labels.contains_key(ANONYMOUS) {
            fs::File::open(draft.path().join(RECORD))?.sync_data()?;
        }
        fs::create_dir(draft.path().join(DATA))?;
        fs::set_permissions(draft.path().join(DATA), Permissions::from_mode(0o755))?;
        match fs::rename(&draft, self.0.join(&volume.name)) {
            Err(error) if error.kind() == ErrorKind::DirectoryNotEmpty => Ok(false),
            renamed => renamed.map(|()| true),
        }
    }

    fn show(&self, volume: &Volume) -> Value {
        let (created, place) = (
            humantime::format_rfc3339_seconds(volume.created.0).to_string(),
            self.0.join(&volume.name).join(DATA),
        );
        json!({"Name": volume.name, "Driver": "local", "Mountpoint": place, "CreatedAt": created, "Labels": Some(&volume.labels).filter(|it| !it.is_empty()), "Options": null, "Scope": "local"})
    }

    async fn size(&self, name: &str) -> Result<u64> {
        let data = self.data(name)?;
        blocking(move || io::Result::Ok(rootfs::tree_usage(&data))).await
    }
}

impl Docker {
    fn users_of_volume(&self, name: &str) -> Vec<Id> {
        self.registry.lock().users(|it| {
            it.mounts
                .iter()
                .any(|mount| mount.volume.as_deref() == Some(name))
        })
    }

    /// Leaves one of that name as it is.
    pub async fn make_volume(
        &self,
        name: &str,
        mut labels: BTreeMap<String, String>,
        anonymous: bool,
    ) -> Result<()> {
        if self.volumes.folder(name)?.exists() {
            return Ok(());
        }
        labels.extend(anonymous.then(|| (ANONYMOUS.into(), String::new())));
        let (volumes, volume) = (
            self.volumes.clone(),
            Volume {
                version: VERSION,
                name: name.into(),
                created: Timestamp::now(),
                labels,
            },
        );
        if blocking(move || volumes.make(&volume)).await? {
            self.events
                .add("volume", "create", name, vec![("driver", "local".into())]);
        }
        Ok(())
    }

    /// `leaving` does not count as a user.
    pub async fn remove_volume(&self, name: &str, leaving: Option<&Id>) -> Result<()> {
        self.volumes.get(name)?;
        let users = self
            .users_of_volume(name)
            .into_iter()
            .filter(|id| Some(id) != leaving);
        let users = Vec::from_iter(users.map(|id| id.to_string()));
        if !users.is_empty() {
            return Err(Error::conflict(format_args!(
                "remove {name}: volume is in use - [{}]",
                users.join(", ")
            )));
        }
        // With nothing awaited since the check, so that no container has come to use it.
        let discarded = self
            .core
            .directory()
            .throw_away(&self.volumes.folder(name)?)?;
        self.events
            .add("volume", "destroy", name, vec![("driver", "local".into())]);
        blocking(move || rootfs::remove(&discarded)).await
    }

    pub async fn volume_usage(&self) -> Result<Vec<Value>> {
        let mut shown = Vec::new();
        for volume in self.volumes.all().await? {
            let mut one = self.volumes.show(&volume);
            one["UsageData"] = json!({"Size": self.volumes.size(&volume.name).await?, "RefCount": self.users_of_volume(&volume.name).len()});
            shown.push(one);
        }
        Ok(shown)
    }
}

pub async fn create(call: Call) -> Result {
    let (mut fields, docker) = (call.fields().await?, &call.docker);
    let (name, labels) = (fields.given::<String>("Name")?, fields.take("Labels")?);
    fields
        .allow("Driver", &["local"])
        .and_then(|()| fields.finish())?;
    let chosen = name
        .clone()
        .unwrap_or_else(|| Id::generate_long().to_string());
    docker.make_volume(&chosen, labels, name.is_none()).await?;
    Ok(http::created(
        &docker.volumes.show(&docker.volumes.get(&chosen)?),
    ))
}

pub fn inspect(call: Call, name: &str) -> Result {
    let volumes = &call.docker.volumes;
    Ok(http::json(&volumes.show(&volumes.get(name)?)))
}

pub async fn list(call: Call) -> Result {
    let (docker, filters) = (
        &call.docker,
        call.filters(&["dangling", "driver", "label", "name"])?,
    );
    let (dangling, is_named, all) = (
        filters.switch("dangling")?,
        filters.pattern("name")?,
        docker.volumes.all().await?,
    );
    let wanted = all.iter().filter(|it| {
        is_named(&it.name)
            && filters.labels(&it.labels)
            && filters.is("driver", "local")
            && dangling.is_none_or(|unused| docker.users_of_volume(&it.name).is_empty() == unused)
    });
    Ok(http::json(
        &json!({"Volumes": Vec::from_iter(wanted.map(|it| docker.volumes.show(it))), "Warnings": null}),
    ))
}

pub async fn remove(call: Call, name: &str) -> Result {
    match call.docker.remove_volume(name, None).await {
        Err(error) if !(error.status == hyper::StatusCode::NOT_FOUND && call.flag("force")) => {
            Err(error)
        }
        _ => http::no_content(),
    }
}

pub async fn prune(call: Call) -> Result {
    let (docker, filters) = (&call.docker, call.filters(&["all", "label", "label!"])?);
    let (named_too, mut removed, mut freed) = (
        filters.switch("all")?.unwrap_or(call.version < 42),
        Vec::new(),
        0,
    );
    for Volume { name, labels, .. } in docker.volumes.all().await? {
        if filters.labels(&labels)
            && (named_too || labels.contains_key(ANONYMOUS))
            && docker.users_of_volume(&name).is_empty()
        {
            let size = docker.volumes.size(&name).await?;
            if docker.remove_volume(&name, None).await.is_ok() {
                freed += size;
                removed.push(name);
            }
        }
    }
    Ok(http::json(
        &json!({"VolumesDeleted": removed, "SpaceReclaimed": freed}),
    ))
}
