//! What a bundle can ask for beyond its blueprint: hooks, a seccomp agent and interfaces of the host.

mod hooks;
mod interfaces;
mod listener;

use std::{collections::BTreeMap, path::PathBuf, sync::Arc};

pub use hooks::Phase;
pub use interfaces::move_interfaces;
pub use listener::{Listener, send_descriptor};
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

use crate::{
    spawn::Gate,
    spec::{
        blueprint::Namespace,
        bundle::{Bundle, Hook},
    },
};

pub const OCI_VERSION: &str = "1.3.0";

/// Of the runtime specification.
#[derive(Clone, Copy, Debug, PartialEq, Serialize)]
#[serde(rename_all = "lowercase")]
pub enum Status {
    Creating,
    Created,
    Running,
    Paused,
    Stopped,
}

impl std::fmt::Display for Status {
    fn fmt(&self, f: &mut std::fmt::Formatter) -> std::fmt::Result {
        self.serialize(f)
    }
}

/// The part of a bundle that is needed after its start. A journal stores it under these names.
#[derive(Debug, Serialize, Deserialize)]
pub struct Extras {
    id: String,
    bundle: PathBuf,
    annotations: BTreeMap<String, String>,
    poststop: Vec<Hook>,
    /// The socket that gets the listener of a filter with `SCMP_ACT_NOTIFY`, and what it is told.
    agent: Option<(PathBuf, String)>,
    /// The root of a container that shares its mount namespace.
    pub(super) chroot: Option<PathBuf>,
}

impl Extras {
    /// `None` for a bundle that has none.
    pub fn of(id: &str, bundle: &Bundle) -> Option<Arc<Self>> {
        let profile = bundle.seccomp.as_ref().filter(|profile| profile.notifies());
        let agent = profile.map(|profile| {
            (
                profile.listener_path.clone(),
                profile.listener_metadata.clone(),
            )
        });
        let chroot = (!bundle.blueprint.makes(Namespace::Mount)).then(|| bundle.root().into());
        let has_hooks = !bundle.hooks.is_empty();
        (has_hooks || agent.is_some() || chroot.is_some() || !bundle.net_devices.is_empty()).then(
            || {
                Arc::new(Self {
                    id: id.into(),
                    bundle: bundle.directory.clone(),
                    annotations: bundle.annotations.clone(),
                    poststop: bundle.hooks.poststop.clone(),
                    agent,
                    chroot,
                })
            },
        )
    }

    /// The state of the runtime specification, as hooks and seccomp agents get it.
    fn state(&self, status: Status, pid: Option<i32>) -> Value {
        let mut state = json!({"ociVersion": OCI_VERSION, "id": self.id, "status": status, "bundle": self.bundle.to_string_lossy()});
        if let Some(pid) = pid {
            state["pid"] = pid.into();
        }
        if !self.annotations.is_empty() {
            state["annotations"] = json!(self.annotations);
        }
        state
    }
}

/// Where its process has to wait. Without a gate, that is made in the fast mode.
pub(super) fn gates(bundle: &Bundle) -> Vec<Gate> {
    let hooks = &bundle.hooks;
    let while_mounting = [
        &hooks.prestart,
        &hooks.create_runtime,
        &hooks.create_container,
    ];
    let wanted = [
        (Gate::Namespaces, !bundle.net_devices.is_empty()),
        (
            Gate::Mounted,
            while_mounting.iter().any(|hooks| !hooks.is_empty()),
        ),
        (Gate::Ready, !hooks.start_container.is_empty()),
    ];
    wanted
        .into_iter()
        .filter_map(|(gate, wanted)| wanted.then_some(gate))
        .collect()
}
