//! The namespaces that a container takes from other running containers.

use std::{
    collections::BTreeMap,
    ffi::{CStr, OsStr},
    os::unix::ffi::OsStrExt,
    path::Path,
};

use serde::{Deserialize, Serialize};

use super::{Resources, SharedNetwork, namespaces};
use crate::{
    rootfs::Layout,
    spawn::{self, Child, Identity, Options, Shared},
    spec::{Failure, Id, Spec, Stage, blueprint::Namespace},
};

const SHARED_MEMORY: &CStr = c"/dev/shm";

/// A running container, as another engine can find it. It is on the wire under these names.
#[derive(Debug, Serialize, Deserialize)]
pub struct NamespaceOwner {
    process: Identity,
    /// See [`Layout::is_shifted`].
    is_shifted: bool,
}

impl Resources {
    /// `None` unless it runs. Nothing that it has goes to a later container.
    pub fn offer_namespaces(&self) -> Option<NamespaceOwner> {
        let process = self.running()?.child().identity();
        self.keep_from_recycling();
        Some(NamespaceOwner {
            process,
            is_shifted: self.is_shifted(),
        })
    }
}

/// All of it stays usable after the owners have ended, but for a PID namespace.
#[derive(Default)]
pub struct Neighbours {
    pub network: Option<SharedNetwork>,
    joins: BTreeMap<Namespace, Shared>,
    /// A copy of the `/dev/shm` of the container whose IPC namespace is joined.
    shared_memory: Option<Shared>,
    /// See [`Request::joins_hosts_root`](crate::rootfs::Request::joins_hosts_root).
    pub(super) has_hosts_root: bool,
}

impl Neighbours {
    /// Opens the PID or the IPC namespace of the container `id`.
    pub async fn add(
        &mut self,
        kind: Namespace,
        id: &Id,
        owner: NamespaceOwner,
    ) -> Result<(), Failure> {
        let unopened = |error| Failure::io(Stage::Queued, format!("cannot join {id}"), error);
        let ended = || Failure::new(Stage::Queued, format!("cannot join {id}: it has ended"));
        let first = Child::adopt(owner.process).await.map_err(unopened)?;
        let first = first.ok_or_else(ended)?;
        let opened = namespaces::to_join(first.pid());
        // Only if the process still lives was the pid its own when the namespaces were opened.
        if first.has_ended() {
            return Err(ended());
        }
        let mut opened = opened.map_err(unopened)?;
        // One that is missing is the host's.
        self.joins.extend(opened.remove_entry(&kind));
        if let (Namespace::Ipc, Some(mounts)) = (kind, opened.remove(&Namespace::Mount)) {
            let copy = spawn::tree_in(mounts, SHARED_MEMORY).await;
            self.shared_memory = Some(copy.map_err(unopened)?);
        }
        self.has_hosts_root |= !owner.is_shifted;
        Ok(())
    }

    /// Gives the network, which is joined in a later step.
    pub(super) fn apply(
        self,
        spec: &Spec,
        layout: &mut Layout,
        options: &mut Options,
    ) -> Option<SharedNetwork> {
        options.joins.extend(self.joins);
        let place = Path::new(OsStr::from_bytes(SHARED_MEMORY.to_bytes()));
        let is_free = spec.mount_targets().all(|target| target != place);
        if let Some(tree) = self.shared_memory.filter(|_| is_free) {
            options.trees.mounts.insert(layout.mount_tree(place), tree);
        }
        self.network
    }
}
