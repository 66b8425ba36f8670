//! What Docker's clients want to read back, and the service has no use for. It is a workload's
//! `api_data`, so every name here is on disk.

use std::{collections::BTreeMap, path::PathBuf};

use serde::{Deserialize, Serialize};
use serde_json::{
    Value, json,
    value::{RawValue, to_raw_value},
};

use super::http::Object;
use crate::{
    service::workload::Definition,
    spec::{Network, OpenStdin, Restart},
};

#[derive(Default, Serialize, Deserialize)]
#[serde(default)]
pub struct Details {
    /// With the image's configuration wherever the client's has said nothing.
    pub config: Object,
    pub host_config: Object,
    /// Its output is only for those who attach.
    pub hides_logs: bool,
    /// The options of each mount as they were written, by its target.
    pub mount_modes: BTreeMap<PathBuf, String>,
}

fn object(value: Value) -> Object {
    serde_json::from_value(value).unwrap_or_default()
}

impl Details {
    pub fn of(definition: &Definition) -> Self {
        match &definition.api_data {
            Some(stored) => serde_json::from_str(stored.get()).unwrap_or_default(),
            None => Self::of_spec(definition),
        }
    }

    /// For a container that sortie's own API has made.
    fn of_spec(definition: &Definition) -> Self {
        let spec = &definition.spec;
        let variables = spec
            .env
            .iter()
            .map(|(name, value)| format!("{name}={value}"));
        let config = json!({
            "Hostname": spec.hostname.as_deref().unwrap_or(definition.id.as_str()),
            "User": spec.user.as_deref().unwrap_or_default(),
            "Tty": spec.tty,
            "OpenStdin": spec.open_stdin.is_some(),
            "StdinOnce": spec.open_stdin == Some(OpenStdin::Once),
            "Env": Vec::from_iter(variables),
            "Cmd": spec.command,
            "Entrypoint": spec.entrypoint,
            "Image": spec.image.as_deref().unwrap_or_default(),
            "WorkingDir": spec.cwd.clone().unwrap_or_default(),
            "Labels": definition.labels,
        });
        let (policy, most) = match spec.restart {
            Restart::OnFailure(most) => ("on-failure".into(), most),
            other => (other.to_string(), 0),
        };
        let network = match &spec.parent {
            Some(parent) => Network::Container(parent.clone()),
            None => spec.network.clone(),
        };
        let host_config = json!({
            "NetworkMode": network,
            "RestartPolicy": {"Name": policy, "MaximumRetryCount": most},
            "ReadonlyRootfs": spec.read_only,
            "Privileged": spec.privileged,
            "Memory": spec.limits.memory.map_or(0, |size| size.0),
            "NanoCpus": spec.limits.cpus.map_or(0, |cpus| (cpus.cores() * 1e9) as u64),
        });
        Self {
            config: object(config),
            host_config: object(host_config),
            ..Self::default()
        }
    }

    pub fn to_api_data(&self) -> Option<Box<RawValue>> {
        to_raw_value(self).ok()
    }
}
