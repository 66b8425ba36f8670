//! What resolving a spec comes to: its blueprint, and the files that have to exist behind it.

use std::{
    any::Any,
    path::{Path, PathBuf},
    sync::Arc,
};

use super::{
    Privilege,
    ids::Owner,
    mounts::{IDMAP, NODEV, NOEXEC, NOSUID, READ_ONLY, bind},
    scratch::Scratch,
};
use crate::{
    spawn::Shared,
    spec::{
        blueprint::Blueprint,
        bundle::{Bundle, Hooks},
        resources::DeviceRule,
    },
};

#[derive(Clone, Debug, Default)]
pub struct Layout {
    pub blueprint: Blueprint,
    /// For a blueprint that enters its user namespace last.
    pub user_namespace: Option<Shared>,
    pub bundle: Option<Arc<Bundle>>,
    /// Those of its CDI devices.
    pub hooks: Hooks,
    pub privilege: Privilege,
    /// The standard devices and the spec's. For a bundle only the spec's, to follow its own rules.
    pub device_rules: Vec<DeviceRule>,
    /// Whose the sandbox is on the host. A bundle has none, unless the spec fetches or collects.
    pub sandbox: Option<Owner>,
    pub scratch: Option<Scratch>,
    /// Its root user is [another id](super::ids::shifted) on the host, and its files do not show that.
    pub is_shifted: bool,
    /// What its base is made of, if that base may serve several containers in turn.
    pub(super) origin: Option<Origin>,
}

/// A root in one state. It is never equal to what the same path or name stands for after a change.
#[derive(Clone, Debug)]
pub(super) struct Origin {
    /// Held, so that its address is not used again.
    pub source: Arc<dyn Any + Send + Sync>,
    /// For a root of host directories: how often the host's mounts had changed, and its device and inode.
    pub state: [u64; 3],
}

impl Layout {
    /// Shows a file of sortie's own directory in the container, read-only.
    pub fn mount_file(&mut self, source: PathBuf, target: PathBuf, executable: bool) {
        let idmap = u64::from(self.is_shifted) * IDMAP;
        let noexec = u64::from(!executable) * NOEXEC;
        (self.blueprint.mounts).push(bind(
            source,
            target,
            READ_ONLY | NOSUID | NODEV | idmap | noexec,
        ));
    }

    /// Adds a mount whose [tree](crate::spawn::Trees) the caller has, and gives its index.
    pub fn mount_tree(&mut self, target: &Path) -> usize {
        self.blueprint.mounts.push(bind(target.into(), target, 0));
        self.blueprint.mounts.len() - 1
    }

    /// The files of its scratch folder, with their contents.
    pub(super) fn files(&self) -> &[(PathBuf, String)] {
        self.scratch.as_ref().map_or(&[], |scratch| &scratch.files)
    }

    pub fn may_share_base(&self) -> bool {
        self.origin.is_some()
    }

    pub(super) fn shares_base_with(&self, other: &Self) -> bool {
        let ours = &self.blueprint;
        let theirs = &other.blueprint;
        let same_origin = |(ours, theirs): (&Origin, &Origin)| {
            Arc::ptr_eq(&ours.source, &theirs.source) && ours.state == theirs.state
        };
        self.origin
            .as_ref()
            .zip(other.origin.as_ref())
            .is_some_and(same_origin)
            && (&ours.uid_map, &ours.gid_map, ours.owner())
                == (&theirs.uid_map, &theirs.gid_map, theirs.owner())
            && ours.base == theirs.base
            && (self.scratch.as_ref().zip(other.scratch.as_ref()))
                .is_none_or(|(ours, theirs)| ours.fits(theirs))
    }
}
