//! A head start for a process that will launch only one container.
//!
//! Such a process has no pools or caches to draw on. What they would hold is made on another core
//! while the launch writes its records and folders.

use std::thread;

use super::Launcher;
use crate::{
    network::NetnsAhead,
    rootfs,
    spawn::{self, seccomp},
    spec::{Network, Spec},
};

/// Whether the container is sure to make no user namespace. One that does also makes its other
/// namespaces itself, and has no use for those that the host's root has made.
fn takes_hosts_namespaces(spec: &Spec) -> bool {
    spec.bundle.is_none() && spec.userns.is_none() && rustix::process::geteuid().is_root()
}

/// Begins to fill the caches of this process, in the order in which the launch of `spec` reads
/// them. Whatever fails here is left to the launch, which reports it.
pub fn warm_caches(spec: &Spec) {
    if !takes_hosts_namespaces(spec) {
        return;
    }
    let warm = || {
        let ids = rootfs::shifted_ids();
        let _ = spawn::user_namespace(&ids, &ids);
        let _ = seccomp::default_filter();
        spawn::template_namespace();
    };
    let _ = thread::Builder::new().spawn(warm);
}

impl Launcher {
    /// Call it before the launch of `spec`, and launch nothing else.
    pub fn expect_only(&self, spec: &Spec) {
        // A CNI plugin needs a cgroup beside the container's.
        if !spec.network.gives_interface() {
            self.cgroups.give_whole_to_next();
        }
        if spec.network == Network::None && takes_hosts_namespaces(spec) {
            self.netns_ahead.set(Some(NetnsAhead::begin()));
        }
    }
}
