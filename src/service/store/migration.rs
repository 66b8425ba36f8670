//! Reads `DIR/docker/containers`, in which release 0.2 kept Docker's containers, as entries of the
//! service's journal. The file goes once those are on disk.

use std::{
    collections::BTreeMap,
    fs,
    io::{self, ErrorKind},
    path::{Path, PathBuf},
    time::Duration,
};

use serde::Deserialize;
use serde_json::{Map, Value, json, value::to_raw_value};

use super::Entry;
use crate::{
    journal::{self, Directory},
    service::workload::{Definition, NewVolume, Phase, Progress, Stop},
    spec::{
        Digest, Endpoint, Failure, HealthCheck, Id, Mount, MountFrom, Name, Network, Propagation,
        Restart, Span, Spec, Stage, Timestamp,
    },
};

const FILE: &str = "docker/containers";

#[derive(Deserialize)]
#[serde(rename_all = "snake_case")]
enum OldEntry {
    Version(u32),
    Defined(Box<OldDefinition>),
    Progressed(Id, OldProgress),
    Removed(Id),
}

#[derive(Deserialize)]
struct OldDefinition {
    id: Id,
    name: Id,
    created: Timestamp,
    image: Digest,
    config: Map<String, Value>,
    host_config: Map<String, Value>,
    labels: BTreeMap<String, String>,
    spec: Spec,
    mounts: Vec<OldMount>,
    connections: Vec<OldConnection>,
    network_of: Option<Id>,
    links: BTreeMap<String, Id>,
    gateway_names: Vec<String>,
    #[serde(with = "OldRestart")]
    restart: Restart,
    auto_remove: bool,
    #[serde(default)]
    hides_logs: bool,
    health: Option<OldHealthCheck>,
}

#[derive(Deserialize)]
struct OldMount {
    volume: Option<Name>,
    source: PathBuf,
    target: PathBuf,
    read_only: bool,
    mode: String,
    propagation: Option<Propagation>,
    subpath: Option<PathBuf>,
    anonymous: bool,
    #[serde(default)]
    makes_source: bool,
}

#[derive(Deserialize)]
struct OldConnection {
    endpoint: Endpoint,
}

#[derive(Deserialize)]
#[serde(remote = "Restart", rename_all = "snake_case")]
enum OldRestart {
    No,
    Always,
    UnlessStopped,
    OnFailure(u32),
}

#[derive(Deserialize)]
struct OldHealthCheck {
    command: Vec<String>,
    interval: Duration,
    timeout: Duration,
    retries: u32,
    start_period: Duration,
    start_interval: Duration,
}

#[derive(Deserialize)]
struct OldProgress {
    phase: Phase,
    run: u32,
    is_starting: bool,
    started: Option<Timestamp>,
    finished: Option<Timestamp>,
    exit_code: i32,
    oom_killed: bool,
    error: String,
    restarts: u32,
    is_stopped: bool,
    is_removing: bool,
    removes_volumes: bool,
}

/// `None` if there is no such file.
pub fn read(directory: &Directory) -> io::Result<Option<Vec<Entry>>> {
    let path = directory.path().join(FILE);
    let bytes = match fs::read(&path) {
        Err(error) if error.kind() == ErrorKind::NotFound => return Ok(None),
        bytes => bytes?,
    };
    let mut entries = Vec::new();
    // The last line may be torn.
    let lines = bytes.split_inclusive(|byte| *byte == b'\n');
    for line in lines.filter(|line| line.ends_with(b"\n")) {
        match journal::decode(line) {
            Ok(OldEntry::Version(1)) => {}
            Ok(OldEntry::Version(other)) => {
                return Err(io::Error::other(format!(
                    "{path:?} has the unknown format {other}"
                )));
            }
            Ok(OldEntry::Defined(old)) => entries.push(Entry::Defined(old.convert()?.into())),
            Ok(OldEntry::Progressed(id, old)) => entries.push(Entry::Progressed(id, old.convert())),
            Ok(OldEntry::Removed(id)) => entries.push(Entry::Removed(id)),
            Err(error) => {
                let copy = path.with_extension("damaged");
                tracing::warn!("{path:?} has an unreadable line ({error}); a copy is in {copy:?}");
                fs::write(copy, &bytes)?;
            }
        }
    }
    Ok(Some(entries))
}

pub fn finish(directory: &Directory) -> io::Result<()> {
    let path = directory.path().join(FILE);
    fs::remove_file(&path)?;
    fs::File::open(path.with_file_name(""))?.sync_all()
}

impl OldMount {
    fn convert(&self) -> Mount {
        let (source, from) = match &self.volume {
            Some(name) => {
                let parts = [Path::new(name.as_str())].into_iter();
                (
                    parts.chain(self.subpath.as_deref()).collect(),
                    MountFrom::Volume,
                )
            }
            None => (self.source.clone(), MountFrom::Host),
        };
        Mount {
            submounts: Default::default(),
            source,
            target: self.target.clone(),
            read_only: self.read_only,
            from,
            propagation: self.propagation,
            create: self.makes_source,
            no_copy: self.volume.is_some(),
        }
    }
}

impl OldDefinition {
    fn convert(self) -> serde_json::Result<Definition> {
        let mut spec = self.spec;
        spec.image = (self.config.get("Image").and_then(Value::as_str)).map(String::from);
        spec.layer = None;
        spec.mounts = self.mounts.iter().map(OldMount::convert).collect();
        spec.restart = self.restart;
        spec.health = self.health.map(|old| HealthCheck {
            command: old.command,
            interval: Span(old.interval.min(Span::MAX)),
            timeout: Span(old.timeout.min(Span::MAX)),
            retries: old.retries,
            start_period: Span(old.start_period.min(Span::MAX)),
            start_interval: Span(old.start_interval.min(Span::MAX)),
        });
        if let Some(id) = self.network_of {
            spec.network = Network::Container(id);
            // These come with the network.
            spec.extra_hosts.clear();
            spec.dns = Default::default();
        } else if spec.network.gives_interface() {
            let connections = self.connections.into_iter();
            spec.endpoints = Some(connections.map(|old| old.endpoint).collect());
        }
        let anonymous = self.mounts.iter().filter(|mount| mount.anonymous);
        let new_volumes = anonymous.filter_map(|mount| {
            Some(NewVolume {
                backing: None,
                name: mount.volume.clone()?,
                labels: BTreeMap::new(),
                fill_from: None,
                is_anonymous: true,
            })
        });
        let exposed = self.config.get("ExposedPorts").and_then(Value::as_object);
        let with_protocol = |port: &String| match port.contains('/') {
            true => port.clone(),
            false => format!("{port}/tcp"),
        };
        let modes = self.mounts.iter().map(|mount| (&mount.target, &mount.mode));
        let api_data = json!({
            "config": self.config,
            "host_config": self.host_config,
            "hides_logs": self.hides_logs,
            "mount_modes": BTreeMap::from_iter(modes),
        });
        Ok(Definition {
            name: self.name.into(),
            created: self.created,
            prefix: self.id.clone(),
            image: Some(self.image),
            labels: self.labels,
            has_own_layer: true,
            new_volumes: new_volumes.collect(),
            links: self.links,
            gateway_names: self.gateway_names,
            exposed_ports: exposed
                .into_iter()
                .flat_map(Map::keys)
                .map(with_protocol)
                .collect(),
            auto_remove: self.auto_remove,
            api_data: Some(to_raw_value(&api_data)?),
            ..Definition::new(self.id, spec)
        })
    }
}

impl OldProgress {
    fn convert(self) -> Progress {
        let is_live = self.is_starting || self.phase == Phase::Running;
        Progress {
            phase: self.phase,
            attempt: self.run,
            is_starting: self.is_starting,
            stop: (is_live && self.is_removing).then_some(Stop::KILL),
            started: self.started,
            finished: self.finished,
            exit_code: self.exit_code,
            oom_killed: self.oom_killed,
            error: (!self.error.is_empty()).then(|| Failure::new(Stage::Starting, self.error)),
            restarts: self.restarts,
            is_stopped: self.is_stopped && !self.is_starting,
            is_removing: self.is_removing,
            removes_volumes: self.removes_volumes,
            ..Progress::default()
        }
    }
}
