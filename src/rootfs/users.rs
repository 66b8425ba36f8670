//! Whether a job's root is the host's root, or another user of the host.

use std::{
    fs,
    os::unix::fs::FileTypeExt,
    path::{Path, PathBuf},
};

use super::{Layout, Request, Roots, failure, host::HostRoot, ids};
use crate::{
    network,
    spawn::{self, Shared},
    spec::{Failure, Mount, MountFrom, Network, Spec, blueprint::Namespace, capability},
};

/// Where the host's servers make their sockets, also after a container has started.
const RUNTIME_FOLDER: &str = "/run";

impl Roots {
    /// The user namespace of default containers, if this host can have one.
    pub(super) fn shifted(&self) -> Option<&Shared> {
        let make = || {
            let namespace = spawn::user_namespace(&ids::shifted(), &ids::shifted()).ok()?;
            spawn::can_idmap(&self.directory, &namespace).then_some(namespace)
        };
        let made = || self.launcher.is_root().then(make).flatten();
        self.shifted.get_or_init(made).as_ref()
    }

    /// Keeps the job from being the host's root, wherever that changes nothing else for it.
    pub(super) fn choose_users(
        &self,
        layout: &mut Layout,
        request: &Request,
        host: Option<&HostRoot>,
    ) -> Result<(), Failure> {
        let spec = &*request.spec;
        let blueprint = &mut layout.blueprint;
        let shifted = self.shifted();
        ids::map(blueprint, spec, self.launcher)?;
        let parent = request.parent.as_ref();
        if spec.userns.is_some() && self.launcher.is_root() {
            if !adds_capabilities(spec)
                || parent.is_some_and(|parent| !adds_capabilities(&parent.spec))
            {
                blueprint.namespaces.remove(&Namespace::User);
                let made = spawn::user_namespace(&blueprint.uid_map, &blueprint.gid_map);
                layout.user_namespace =
                    Some(made.map_err(|error| failure("cannot create a user namespace", error))?);
            }
            return Ok(());
        }
        let process = &blueprint.process;
        let binds = || (spec.mounts.iter()).filter(|mount| mount.from == MountFrom::Host);
        let mut paths = binds()
            .map(|mount| &mount.source)
            .chain(&spec.rootfs)
            .chain(request.volumes.values().map(|folder| &folder.path));
        // A layer stays with the root that has written it.
        let was_shifted = self.layer(spec).and_then(|layer| layer.is_shifted());
        let shifted = shifted.filter(|&namespace| {
            !adds_capabilities(spec)
                // Only the host's root may listen on the host's low ports, or go past `nproc`.
                && request.network != Network::Host
                && !spec.ulimits.keys().any(|name| name.eq_ignore_ascii_case("nproc"))
                && spec.host_namespaces.is_empty()
                && !request.joins_hosts_root
                // Their hooks make files in the root as the host's root.
                && spec.devices.iter().all(|device| device.cdi_name().is_none())
                && parent.is_none_or(|parent| parent.is_shifted)
                && ![process.uid, process.gid].contains(&ids::SHIFTED_ROOT)
                && host.is_none_or(HostRoot::can_idmap)
                && paths.all(|path| !is_socket(path) && spawn::can_idmap(path, namespace))
                && was_shifted.unwrap_or_else(|| {
                    // A mount that arrives from the host after the start is not id-mapped.
                    binds().all(|bind| bind.propagation.is_none()) && !lead_to_servers(binds())
                })
        });
        if let Some(namespace) = shifted {
            blueprint.uid_map = ids::shifted();
            blueprint.gid_map = ids::shifted();
            layout.user_namespace = Some(namespace.clone());
            layout.is_shifted = true;
        }
        Ok(())
    }
}

/// Added capabilities would be void in a user namespace that owns no other namespace.
fn adds_capabilities(spec: &Spec) -> bool {
    spec.capabilities()
        .is_ok_and(|set| set & !capability::DEFAULT != 0)
}

/// A socket's server may ask the kernel who its peer is, and no mount maps that answer.
fn is_socket(path: &Path) -> bool {
    fs::metadata(path).is_ok_and(|file| file.file_type().is_socket())
}

/// Whether a bound folder has the [socket](is_socket) of a server on the host. A socket that an
/// earlier job has left there does not count, so no job can make the next one the host's root.
fn lead_to_servers<'a>(binds: impl Iterator<Item = &'a Mount>) -> bool {
    let folders: Vec<PathBuf> = binds
        .filter(|bind| bind.source.is_dir())
        .filter_map(|bind| bind.source.canonicalize().ok())
        .collect();
    if folders.is_empty() {
        return false;
    }
    let is_bound = |socket: &PathBuf| folders.iter().any(|folder| socket.starts_with(folder));
    (folders.iter()).any(|folder| folder.starts_with(RUNTIME_FOLDER))
        // A kernel without `unix_diag` cannot tell.
        || network::unix_listeners().is_ok_and(|sockets| sockets.iter().any(is_bound))
}
