//! What a workload was created as. Every name here is on disk.

use std::{collections::BTreeMap, path::PathBuf};

use serde::{Deserialize, Serialize};
use serde_json::value::RawValue;

use super::ATTEMPTS_KEPT;
use crate::{
    lease::Subject,
    spec::{Digest, Endpoint, Id, Name, Network, Spec, Timestamp},
    volume::Backing,
};

#[derive(Clone, Serialize, Deserialize)]
pub struct Definition {
    pub id: Id,
    pub name: Name,
    pub created: Timestamp,
    /// What the ids of its later attempts begin with, and the name of its own writable layer.
    pub prefix: Id,
    /// The image that `spec.image` has stood for, from when that is known.
    pub image: Option<Digest>,
    /// Docker's labels can be larger than a spec's, so they stand apart.
    pub labels: BTreeMap<String, String>,
    pub spec: Spec,
    /// The spec before its first change, which a repeated launch is compared with.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub submitted: Option<Box<Spec>>,
    /// Its files pass from one attempt to the next in a layer that goes with it.
    pub has_own_layer: bool,
    /// The volumes that are made when it is created.
    pub new_volumes: Vec<NewVolume>,
    /// Workloads on the default network, by the names that it knows them under.
    pub links: BTreeMap<String, Id>,
    /// Names for the host.
    pub gateway_names: Vec<String>,
    /// Each as `PORT/PROTOCOL`. Those who link to it are told of them.
    pub exposed_ports: Vec<String>,
    /// It is removed when it has ended.
    pub auto_remove: bool,
    /// What the API that has created it wants to show again. The service never reads it.
    pub api_data: Option<Box<RawValue>>,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct NewVolume {
    pub name: Name,
    pub labels: BTreeMap<String, String>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub backing: Option<Backing>,
    /// If the volume is empty, it gets what the image has at this path.
    pub fill_from: Option<PathBuf>,
    /// It is removed with the workload, if that is asked for.
    pub is_anonymous: bool,
}

impl Definition {
    /// With nothing that a spec cannot say.
    pub fn new(id: Id, spec: Spec) -> Self {
        Self {
            name: id.clone().into(),
            id,
            created: Timestamp::now(),
            prefix: Id::generate_long(),
            image: None,
            labels: spec.labels.clone(),
            spec,
            submitted: None,
            has_own_layer: false,
            new_volumes: Vec::new(),
            links: BTreeMap::new(),
            gateway_names: Vec::new(),
            exposed_ports: Vec::new(),
            auto_remove: false,
            api_data: None,
        }
    }

    /// The id under which the engines know an attempt. They are counted from 1.
    pub fn attempt_id(&self, attempt: u32) -> Id {
        if attempt <= 1 {
            return self.id.clone();
        }
        let id = format!("{}-{attempt}", self.prefix).parse();
        id.expect("a generated id has room for a number")
    }

    /// The ids of the attempts that are kept once the attempt `last` has begun, the oldest first.
    pub fn kept_attempts(&self, last: u32) -> impl Iterator<Item = Id> {
        (last.saturating_sub(ATTEMPTS_KEPT) + 1..=last).map(|attempt| self.attempt_id(attempt))
    }

    /// The writable layer that its attempts share, if there is one.
    pub fn layer(&self) -> Option<&Id> {
        let own = self.has_own_layer.then_some(&self.prefix);
        self.spec.layer.as_ref().or(own)
    }

    /// The names of the volumes that it mounts.
    pub fn volumes(&self) -> impl Iterator<Item = Name> {
        (self.spec.mounts.iter()).filter_map(|mount| Some(mount.volume()?.0))
    }

    /// All that must not be deleted while it exists.
    pub fn leased(&self) -> impl Iterator<Item = Subject> {
        (self.image.map(Subject::Image).into_iter())
            .chain(self.layer().map(Subject::layer))
            .chain(self.volumes().map(|name| Subject::volume(&name)))
    }

    /// Its places on bridge networks, each with all the names that it has there.
    pub fn endpoints(&self) -> Vec<Endpoint> {
        let mut endpoints = self.spec.endpoints();
        for endpoint in &mut endpoints {
            if endpoint.network.as_str() != Network::BRIDGE {
                // The first is the name of its address.
                endpoint.aliases.insert(0, self.name.to_string());
                let others = [self.id.short()]
                    .into_iter()
                    .chain(self.spec.hostname.as_deref());
                endpoint.aliases.extend(others.map(String::from));
                let mut seen = std::collections::HashSet::new();
                endpoint.aliases.retain(|name| seen.insert(name.clone()));
            }
        }
        endpoints
    }

    /// The spec for an attempt. The caller adds its id, and what depends on other containers.
    pub fn attempt_spec(&self) -> Spec {
        let mut spec = Spec {
            image: self.image.map(String::from).or(self.spec.image.clone()),
            layer: self.layer().cloned(),
            keep: true,
            restart: Default::default(),
            health: None,
            ..self.spec.clone()
        };
        if let Some(listed) = &mut spec.endpoints {
            *listed = self.endpoints();
            if let Some(endpoint) = listed.first() {
                spec.network = Network::called(endpoint.network.clone());
            }
        }
        spec
    }
}
