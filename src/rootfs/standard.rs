//! The isolation of every container that is not a bundle.

use std::path::PathBuf;

use super::{
    Request,
    ids::Owner,
    mounts::{NOATIME, NODEV, NOEXEC, NOSUID, READ_ONLY, filesystem},
};
use crate::spec::{
    Network, Spec,
    blueprint::{Blueprint, IdMap, Membership, Namespace, Node},
    resources::DeviceRule,
};

/// Only the host's root can open these.
const MASKED_FOR_ROOT: [&str; 2] = ["/proc/kcore", "/proc/timer_list"];
const MASKED: [&str; 10] = [
    "/proc/acpi",
    "/proc/asound",
    "/proc/interrupts",
    "/proc/keys",
    "/proc/latency_stats",
    "/proc/sched_debug",
    "/proc/scsi",
    "/proc/timer_stats",
    "/sys/devices/virtual/powercap",
    "/sys/firmware",
];
/// Where the owner of its other namespaces could change their settings.
const SETTINGS: &str = "/proc/sys";
const CGROUPS: &str = "/sys/fs/cgroup";
const INERT: u64 = NOSUID | NODEV | NOEXEC;
const TTY_GID: u32 = 5;

pub fn host_has_only_cgroup2() -> bool {
    rustix::fs::statfs(CGROUPS).is_ok_and(|fs| fs.f_type == libc::CGROUP2_SUPER_MAGIC)
}

pub fn device_rules() -> Vec<DeviceRule> {
    DeviceRule::standard().collect()
}

/// Hides and write-protects the kernel's files.
fn protect(blueprint: &mut Blueprint, spec: &Spec, launcher: Owner) {
    if spec.privileged {
        return;
    }
    let is_hosts_root = launcher.is_root() && blueprint.can_be_hosts_root();
    let for_root = MASKED_FOR_ROOT.into_iter().filter(|_| is_hosts_root);
    let default = || {
        MASKED
            .into_iter()
            .chain(for_root)
            .map(PathBuf::from)
            .collect()
    };
    blueprint.masked_paths = spec.masked_paths.clone().unwrap_or_else(default);
    blueprint.read_only_paths = spec.read_only_paths.clone().unwrap_or_default();
    if spec.read_only_paths.as_ref().is_some_and(Vec::is_empty) {
        return;
    }
    if is_hosts_root {
        blueprint.guards_proc = true;
    } else if blueprint.namespaces.contains_key(&Namespace::User) {
        blueprint.read_only_paths.push(SETTINGS.into());
    }
}

/// Whether it has, or may have from its pod, a limit that a runtime looks for.
fn is_limited(request: &Request) -> bool {
    let limits = &request.spec.limits;
    request.parent.is_some()
        || limits.memory.is_some()
        || limits.memory_reservation.is_some()
        || limits.cpus.is_some()
        || limits.cpu_shares.is_some()
        || limits.cpuset_cpus.is_some()
}

/// Adds the namespaces, `/proc`, `/dev` and `/sys` to a blueprint that has its id maps.
pub fn isolate(blueprint: &mut Blueprint, request: &Request, launcher: Owner, cgroup2: bool) {
    let spec = &request.spec;
    use Namespace::{Cgroup, Ipc, Mount, Pid, User, Uts};
    let host_network = request.network == Network::Host;
    let network = (!host_network).then_some(Namespace::Network);
    let own = [Pid, Mount, Uts, Ipc, Cgroup].into_iter().chain(network);
    (blueprint.namespaces).extend(own.map(|kind| (kind, Membership::New)));
    let of_host = spec.host_namespaces.iter().map(|&kind| kind.into());
    let of_others = [(Pid, &spec.pid_of), (Ipc, &spec.ipc_of)];
    let of_others =
        (of_others.into_iter()).filter_map(|(kind, owner)| owner.as_ref().map(|_| kind));
    // Without root, the user namespace is what makes the others possible.
    for shared in of_host.chain(of_others).filter(|kind| *kind != User) {
        blueprint.namespaces.remove(&shared);
    }
    blueprint
        .hostname
        .take_if(|_| !blueprint.namespaces.contains_key(&Uts));
    blueprint.sysctls = spec.sysctls.clone();
    // The settings of a shared network are for its owner to choose.
    blueprint.open_network = !host_network && request.network.container().is_none();
    protect(blueprint, spec, launcher);
    let owns_namespaces = blueprint.namespaces.contains_key(&User);
    let kernel_files = if spec.privileged {
        INERT
    } else {
        INERT | READ_ONLY
    };
    let mut terminals = vec!["newinstance", "ptmxmode=0666", "mode=0620"];
    terminals.extend(IdMap::to_host(&blueprint.gid_map, TTY_GID).map(|_| "gid=5"));
    blueprint.base.nodes = Node::standard()
        .chain([Node::directory("/dev/mqueue")])
        .collect();
    blueprint.base.mounts = vec![
        filesystem("tmpfs", "/dev", NOSUID | NOATIME, &["mode=755", "size=64m"]),
        filesystem("devpts", "/dev/pts", NOSUID | NOEXEC | NOATIME, &terminals),
        filesystem(
            "tmpfs",
            "/dev/shm",
            INERT | NOATIME,
            &["mode=1777", "size=64m"],
        ),
    ];
    blueprint.mounts = vec![
        filesystem("proc", "/proc", INERT, &[]),
        filesystem("mqueue", "/dev/mqueue", INERT, &[]),
        filesystem("sysfs", "/sys", kernel_files, &[]),
    ];
    // In a network namespace that is not its own it is lent the host's `/sys`, mounts and all.
    if owns_namespaces && (host_network || request.spec.engine_mate().is_some()) {
        blueprint.masked_paths.push(CGROUPS.into());
    } else if cgroup2 || (launcher.is_root() && (is_limited(request) || spec.privileged)) {
        // Runtimes size their heaps and pools by it. On v1 it takes a mount for each hierarchy.
        let (kind, shown): (_, &[_]) = match cgroup2 {
            true => ("cgroup2", &[]),
            false if spec.privileged => ("cgroup", &[]),
            false => (
                "cgroup",
                &[
                    "blkio", "cpu", "cpuacct", "cpuset", "hugetlb", "memory", "pids",
                ],
            ),
        };
        blueprint
            .mounts
            .push(filesystem(kind, CGROUPS, kernel_files, shown));
    }
}
