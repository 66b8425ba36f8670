//! A cgroup at a place that the caller names, as an OCI runtime is asked for.

use std::{
    path::{Path, PathBuf},
    rc::Rc,
    time::Duration,
};

use serde::{Deserialize, Serialize};

use super::{
    Cgroup, Parent, discover, file,
    group::Purpose,
    mounts::Membership,
    systemd::{self, Scope},
};
use crate::spec::{Failure, Stage, resources::Resources};

/// The container's cgroup inside a scope. systemd resets the limits of the scope's own at will.
const IN_SCOPE: &str = "container";

/// Stored in a container's state, to open its cgroup from another process.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Handle {
    parent: Parent,
    name: String,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    scope: Option<String>,
}

impl Handle {
    /// For a `cgroupsPath`. Makes nothing. A relative one starts at the caller's own cgroup on v1,
    /// and beside it on v2, where that one has a process. A user who may not write there gets a
    /// handle that has no cgroups.
    pub async fn at(cgroups_path: &Path) -> Result<Self, Failure> {
        let mut memberships = discover::memberships().await?;
        if let [only] = &mut memberships[..]
            && only.names.is_empty()
            && only.own != only.mount
        {
            only.own.pop();
        }
        Self::below(&memberships, cgroups_path).await
    }

    /// For `--systemd-cgroup`: starts the scope that `slice:prefix:name` stands for, which systemd
    /// does only with a process. That one has to live until the container has started.
    pub async fn in_scope(cgroups_path: &str, pid: i32) -> Result<Self, Failure> {
        let scope = Scope::parse(cgroups_path)?;
        let path = scope.start(pid).await.map_err(|why| {
            Failure::new(
                Stage::Isolating,
                format!("cannot start {}: {why}", scope.unit),
            )
        })?;
        let handle = Self::below(&discover::memberships().await?, &path.join(IN_SCOPE)).await?;
        let handle = Self {
            scope: Some(scope.unit),
            ..handle
        };
        // The scope cannot pass on its controllers while it holds the process itself.
        for hierarchy in handle
            .parent
            .hierarchies
            .iter()
            .filter(|hierarchy| hierarchy.unified)
        {
            let inner = hierarchy.path.join(IN_SCOPE);
            file::mkdir(&inner)
                .and_then(|_| file::write(&inner.join("cgroup.procs"), &pid.to_string()))
                .map_err(|error| super::directory::creation_failure(&inner, error))?;
        }
        Ok(handle)
    }

    async fn below(memberships: &[Membership], path: &Path) -> Result<Self, Failure> {
        let name = path.file_name().and_then(|name| name.to_str());
        let (Some(above), Some(name)) = (path.parent(), name) else {
            let message = format!("cgroupsPath {path:?} names no cgroup: write one like /jobs/7");
            return Err(Failure::new(Stage::Validating, message));
        };
        let lacking = || Parent::lacking(&format!("this user may not make cgroup {path:?}"));
        Ok(Self {
            parent: Parent::below(memberships, above)
                .await?
                .unwrap_or_else(lacking),
            name: name.to_owned(),
            scope: None,
        })
    }

    /// What can be enforced there.
    pub fn parent(&self) -> &Parent {
        &self.parent
    }

    /// Refuses a cgroup that exists and is in use. Call it before recording the handle, since
    /// [`destroy`](Self::destroy) kills whatever it finds.
    pub async fn check_vacant(&self) -> Result<(), Failure> {
        let cgroup = self.open();
        let found = if self.scope.is_none() {
            let listing = Stage::Isolating.cannot("list the processes of the container's cgroup");
            cgroup.pids().await.map_err(listing)?.len()
        } else {
            0
        };
        let message = if found > 0 {
            format!("container's cgroup is not empty: {found} process(es) found")
        } else if cgroup.is_frozen().await {
            "container's cgroup unexpectedly frozen".to_owned()
        } else {
            return Ok(());
        };
        Err(Failure::new(Stage::Isolating, message))
    }

    /// Makes it in every hierarchy, with its limits.
    pub async fn create(&self, resources: &Resources) -> Result<Cgroup, Failure> {
        let mut cgroup = self.open();
        cgroup.resources = Rc::new(resources.clone());
        cgroup.create().await.map(|()| cgroup)
    }

    pub fn open(&self) -> Cgroup {
        Cgroup::new(self.parent.clone(), self.name.clone(), Purpose::Standalone)
    }

    /// Kills its processes, removes it and ends its scope.
    pub async fn destroy(&self, timeout: Duration) -> Result<(), Failure> {
        self.open().destroy(timeout).await?;
        if let Some(unit) = &self.scope {
            systemd::stop(unit).await.map_err(|why| {
                Failure::new(Stage::Destroying, format!("cannot stop {unit}: {why}"))
            })?;
            // On v1 systemd leaves alone the hierarchies that it does not manage.
            let scopes: Vec<PathBuf> = self.parent.paths().map(Path::to_owned).collect();
            scopes.iter().for_each(|scope| _ = file::rmdir(scope));
        }
        Ok(())
    }
}
