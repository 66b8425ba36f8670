//! Works out where this process may make cgroups.

use std::{
    collections::BTreeSet,
    os::unix::fs::MetadataExt,
    path::{Component, Path, PathBuf},
};

use super::{
    Controller, Parent, file,
    leaf::make_room,
    mounts::{self, Membership, USUAL_ROOT},
    parent::Hierarchy,
};
use crate::spec::{Failure, Stage};

/// The fixed inode number of the host's user namespace.
const HOST_USER_NAMESPACE: u64 = 0xEFFF_FFFD;

impl Parent {
    /// The caller's own cgroups, or `cgroup_parent`: from the root of each hierarchy if it is
    /// absolute, else from the caller's own. On v2 this may move the process, so call it before
    /// starting any other.
    pub async fn discover(cgroup_parent: Option<&Path>) -> Result<Self, Failure> {
        if let Some(path) = cgroup_parent {
            return Self::named(path).await;
        }
        match Self::own().await {
            Err(failure) if !is_host_root() => Ok(Self::lacking(&failure.message)),
            found => found,
        }
    }

    async fn own() -> Result<Self, Failure> {
        let memberships = memberships().await?;
        let own = match &memberships[..] {
            [only] if only.names.is_empty() => vec![make_room(only).await?],
            _ => memberships,
        };
        let mut hierarchies = Vec::new();
        for found in own.iter().filter(|found| file::is_writable(&found.own)) {
            hierarchies.push(describe(found, found.own.clone(), found.own.clone()).await);
        }
        Self::from_hierarchies(hierarchies).ok_or_else(|| {
            failure(
                "this user may not make cgroups below its own (run as root with /sys/fs/cgroup \
                 mounted writable, or name a cgroup that is delegated to it with --cgroup-parent)",
            )
        })
    }

    async fn named(path: &Path) -> Result<Self, Failure> {
        let mut memberships = memberships().await?;
        if let [only] = &mut memberships[..]
            && only.names.is_empty()
            && path.is_relative()
        {
            *only = make_room(only).await?;
        }
        Self::below(&memberships, path).await?.ok_or_else(|| {
            failure(format!(
                "this user may not make cgroups in {path:?} (give --cgroup-parent a cgroup that \
                 is delegated to it, or run as root)"
            ))
        })
    }

    /// `None` if this user may write to no hierarchy there.
    pub(super) async fn below(
        memberships: &[Membership],
        path: &Path,
    ) -> Result<Option<Self>, Failure> {
        let steps = steps(path)?;
        let mut hierarchies = Vec::new();
        for found in memberships {
            let start = if path.is_absolute() {
                &found.mount
            } else {
                &found.own
            };
            let path: PathBuf = start.components().chain(steps.iter().copied()).collect();
            let existing = path.ancestors().skip_while(|above| !above.exists());
            let ours = existing
                .take_while(|folder| folder.starts_with(start) && file::is_writable(folder));
            if let Some(top) = ours.last().map(Path::to_owned) {
                let pinned = path.exists() && path != found.own;
                let hierarchy = describe(found, top, path).await;
                hierarchies.push(Hierarchy {
                    pinned,
                    ..hierarchy
                });
            }
        }
        Ok(Self::from_hierarchies(hierarchies))
    }

    fn from_hierarchies(mut hierarchies: Vec<Hierarchy>) -> Option<Self> {
        // What both versions offer is taken from v1, which a hybrid host has to join anyway.
        hierarchies.sort_by_key(|hierarchy| hierarchy.unified);
        let mut taken = BTreeSet::new();
        if !is_host_root() {
            taken.insert(Controller::Devices);
        }
        for hierarchy in &mut hierarchies {
            hierarchy
                .controllers
                .retain(|&controller| taken.insert(controller));
        }
        let useful = hierarchies.iter().any(|h| !h.controllers.is_empty());
        useful.then(|| Self::new(hierarchies))
    }
}

pub(super) async fn memberships() -> Result<Vec<Membership>, Failure> {
    let what = "cannot find this process's cgroups (is /proc mounted?)";
    let found = mounts::of_this_process().await;
    found.map_err(|error| Failure::io(Stage::Isolating, what, error))
}

pub(super) fn is_host_root() -> bool {
    let namespace = std::fs::metadata("/proc/self/ns/user").ok();
    rustix::process::geteuid().is_root()
        && namespace.is_none_or(|namespace| namespace.ino() == HOST_USER_NAMESPACE)
}

pub(super) fn failure(message: impl Into<String>) -> Failure {
    Failure::new(Stage::Isolating, message)
}

/// The names along a cgroup's path, which may be spelled with its mount point.
fn steps(path: &Path) -> Result<Vec<Component<'_>>, Failure> {
    let parts = path.strip_prefix(USUAL_ROOT).unwrap_or(path).components();
    let is_plain = path
        .to_str()
        .is_some_and(|text| !text.contains(char::is_control));
    if !is_plain || parts.clone().any(|part| part == Component::ParentDir) {
        let message = format!("{path:?} is not a cgroup path: write one like /jobs, without `..`");
        return Err(Failure::new(Stage::Validating, message));
    }
    Ok(parts
        .filter(|part| matches!(part, Component::Normal(_)))
        .collect())
}

async fn describe(found: &Membership, top: PathBuf, path: PathBuf) -> Hierarchy {
    let unified = found.names.is_empty();
    let controllers = if unified {
        let offered = file::read(&top.join("cgroup.controllers"))
            .await
            .unwrap_or_default();
        let offered = offered.split_whitespace().filter_map(Controller::named);
        offered.chain(Controller::BUILT_IN).collect()
    } else {
        found
            .names
            .split(',')
            .filter_map(Controller::named)
            .collect()
    };
    Hierarchy {
        unified,
        controllers,
        mount: found.mount.clone(),
        top,
        path,
        pinned: false,
    }
}
