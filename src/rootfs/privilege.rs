//! What a job can get hold of, and so what is still fit for another container after it.

use std::path::Path;

use super::{Layout, Request, mounts::READ_ONLY};
use crate::spec::{
    Network,
    blueprint::{Blueprint, Mount, Namespace, Source},
    bundle::mounts::CGROUP_HOME,
    capability::{DEFAULT, DOCKERS_OWN, known},
};

/// With any of these, a job can get around a read-only mount.
const OVER_MOUNTS: u64 = known(&["DAC_READ_SEARCH", "SYS_ADMIN"]);
const OVER_CGROUPS: u64 = OVER_MOUNTS | known(&["BPF"]);
/// `NET_RAW` is not among them: all that it sets up goes with its socket, and what it sends is counted.
const OVER_NETWORKS: u64 = known(&["BPF", "NET_ADMIN", "SYS_ADMIN", "SYS_MODULE", "SYS_RAWIO"]);

/// It is worked out once, from the finished blueprint. The default trusts the job with nothing.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct Privilege {
    /// The job can neither reconfigure a mount, nor pass a descriptor of one to a process that outlives it.
    pub spares_root: bool,
    /// Nor can it pass on its sandbox.
    pub spares_sandbox: bool,
    /// It cannot write to a file that is mounted read-only.
    pub spares_read_only_files: bool,
    pub spares_cgroup: bool,
    /// It cannot change a setting of its network namespace.
    pub spares_network: bool,
    /// Nor can it change the modes of that namespace's files in `/proc/net`.
    pub spares_network_files: bool,
}

impl Privilege {
    pub(super) fn of(layout: &Layout, request: &Request) -> Self {
        let blueprint = &layout.blueprint;
        let spec = &request.spec;
        let held = blueprint.process.attainable_capabilities();
        let mounts = || blueprint.mounts.iter();
        let has_company = spec.pod
            || spec.engine_mate().is_some()
            || spec.ipc_of.is_some()
            || blueprint.process.terminal.is_some()
            || !layout.hooks.is_empty();
        let spares_root = held & !(DEFAULT | DOCKERS_OWN) == 0
            && blueprint.makes(Namespace::Pid)
            && blueprint.makes(Namespace::Network)
            && !has_company
            && mounts().all(|mount| is_closed(mount, &request.folder));
        Self {
            spares_root,
            spares_sandbox: spares_root
                && spec.network == Network::None
                && spec.mounts.is_empty()
                && spec.rootfs.is_none(),
            spares_read_only_files: held & OVER_MOUNTS == 0,
            spares_cgroup: held & OVER_CGROUPS == 0 && !mounts().any(opens_cgroups),
            spares_network: held & OVER_NETWORKS == 0
                && blueprint.sysctls.is_empty()
                && layout.hooks.is_empty()
                && !mounts().any(|mount| opens_network_settings(mount, blueprint)),
            spares_network_files: !blueprint.can_be_hosts_root(),
        }
    }
}

fn is_writable(mount: &Mount) -> bool {
    (mount.attributes.set | mount.recursive_attributes.set) & READ_ONLY == 0
}

/// Whether no other process can have a socket in it. `folder` is the container's own.
fn is_closed(mount: &Mount, folder: &Path) -> bool {
    match &mount.source {
        Source::Bind { path, .. } => path.starts_with(folder) || path.is_file(),
        Source::Filesystem { .. } | Source::Itself => true,
        _ => false,
    }
}

fn opens_cgroups(mount: &Mount) -> bool {
    let shows_them = match &mount.source {
        Source::Filesystem { kind, .. } => kind.starts_with("cgroup"),
        Source::Bind { path, .. } => {
            path.starts_with(CGROUP_HOME) || Path::new(CGROUP_HOME).starts_with(path)
        }
        _ => false,
    };
    shows_them && is_writable(mount)
}

/// The host's root needs no capability to write to `/proc/sys/net` or `/sys`.
fn opens_network_settings(mount: &Mount, blueprint: &Blueprint) -> bool {
    let is_guarded = || {
        !blueprint.can_be_hosts_root()
            || blueprint.guards_proc && mount.target == Path::new("/proc")
            || (blueprint.read_only_paths).contains(&mount.target.join("sys"))
    };
    match &mount.source {
        Source::Filesystem { kind, .. } if kind == "sysfs" => is_writable(mount),
        Source::Filesystem { kind, .. } if kind == "proc" => is_writable(mount) && !is_guarded(),
        Source::Bind { path, .. } => path == Path::new("/") || path.starts_with("/proc"),
        _ => false,
    }
}
