//! The place below which cgroups are made, and what can be enforced there.

use std::{
    collections::BTreeSet,
    fmt,
    path::{Path, PathBuf},
    sync::Arc,
};

use serde::{Deserialize, Serialize};

use super::{Controller, file};
use crate::spec::{
    Failure, Stage,
    resources::{Bound, DeviceRule, Resources},
};

const DEFAULT_PIDS: u64 = 4096;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Mode {
    V1,
    /// v1 controllers beside a unified hierarchy.
    Hybrid,
    V2,
    /// This user may make no cgroups: containers run without limits or usage.
    None,
}

impl fmt::Display for Mode {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        self.serialize(f)
    }
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub(super) struct Hierarchy {
    pub unified: bool,
    /// No controller is listed in two hierarchies.
    pub controllers: BTreeSet<Controller>,
    pub mount: PathBuf,
    /// The highest cgroup that sortie may change.
    pub top: PathBuf,
    /// At or below `top`, and made when first needed.
    pub path: PathBuf,
    /// Somebody made `path` for sortie and may have put limits on it, so it is always joined.
    pub pinned: bool,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Parent {
    pub(super) hierarchies: Arc<[Hierarchy]>,
    /// Why there are no hierarchies, with the remedy.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub(super) lack: Option<Arc<str>>,
}

impl Parent {
    pub(super) fn new(hierarchies: Vec<Hierarchy>) -> Self {
        Self {
            hierarchies: hierarchies.into(),
            lack: None,
        }
    }

    pub(super) fn lacking(reason: &str) -> Self {
        Self {
            hierarchies: Arc::new([]),
            lack: Some(reason.into()),
        }
    }

    pub fn mode(&self) -> Mode {
        let any = |unified| self.hierarchies.iter().any(|h| h.unified == unified);
        match (any(false), any(true)) {
            (true, false) => Mode::V1,
            (true, true) => Mode::Hybrid,
            (false, true) => Mode::V2,
            (false, false) => Mode::None,
        }
    }

    pub fn controllers(&self) -> BTreeSet<Controller> {
        let all = self.hierarchies.iter().flat_map(|h| &h.controllers);
        all.copied().collect()
    }

    /// Its directory in each hierarchy.
    pub fn paths(&self) -> impl Iterator<Item = &Path> {
        self.hierarchies.iter().map(|h| h.path.as_path())
    }

    pub fn has(&self, controller: Controller) -> bool {
        self.hierarchy(controller).is_some()
    }

    pub(super) fn hierarchy(&self, controller: Controller) -> Option<&Hierarchy> {
        let mut all = self.hierarchies.iter();
        all.find(|h| h.controllers.contains(&controller))
    }

    /// The names of the cgroups directly below, in any hierarchy, that start with `prefix`.
    pub fn children(&self, prefix: &str) -> BTreeSet<String> {
        let all = self.paths().flat_map(file::children).flatten();
        all.filter_map(|path| Some(path.file_name()?.to_str()?.to_owned()))
            .filter(|name| name.starts_with(prefix))
            .collect()
    }

    pub(super) fn join(&self, name: &str) -> Self {
        let below = |hierarchy: &Hierarchy| Hierarchy {
            path: hierarchy.path.join(name),
            ..hierarchy.clone()
        };
        Self {
            hierarchies: self.hierarchies.iter().map(below).collect(),
            lack: self.lack.clone(),
        }
    }

    /// Adds what a container gets without asking, where it can be enforced: a limit on processes,
    /// and access to no devices but the standard ones and `granted`.
    pub fn add_defaults(
        &self,
        resources: &mut Resources,
        granted: impl IntoIterator<Item = DeviceRule>,
    ) {
        if self.has(Controller::Pids) {
            resources.pids.get_or_insert(Bound::At(DEFAULT_PIDS));
        }
        if self.has(Controller::Devices) {
            let standard = || DeviceRule::standard().collect();
            resources
                .devices
                .get_or_insert_with(standard)
                .extend(granted);
        }
    }

    /// Refuses `limit` if `controller` is missing, as `Cpuacct` may be for `limits.cpu_time`.
    pub fn require(&self, controller: Controller, limit: &str) -> Result<(), Failure> {
        self.enforcer(controller, limit).map(drop)
    }

    pub(super) fn enforcer(
        &self,
        controller: Controller,
        limit: &str,
    ) -> Result<&Hierarchy, Failure> {
        self.hierarchy(controller).ok_or_else(|| {
            let reason = match (&self.lack, &*self.hierarchies) {
                (Some(reason), _) => reason.to_string(),
                _ if controller == Controller::Devices => {
                    "only the host's root may set device rules, with cgroup v2 or the devices \
                     controller"
                        .to_owned()
                }
                (_, [only]) if only.unified => format!(
                    "{} has no {controller} controller (delegate it, as with systemd's \
                     Delegate=, or name a cgroup that has it with --cgroup-parent)",
                    only.top.display()
                ),
                _ => format!(
                    "no writable cgroup hierarchy has the {controller} controller (mount it, or \
                     leave the limit out)"
                ),
            };
            refusal(limit, reason)
        })
    }
}

pub(super) fn refusal(limit: &str, reason: impl fmt::Display) -> Failure {
    Failure::new(
        Stage::Validating,
        format!("cannot enforce {limit}: {reason}"),
    )
}
