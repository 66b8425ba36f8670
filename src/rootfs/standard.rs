//! The isolation of every container that is not a bundle.

use std::path::PathBuf;

use super::{
    ids,
    mounts::{NODEV, NOEXEC, NOSUID, READ_ONLY, filesystem},
};
use crate::spec::{
    Network, Spec,
    blueprint::{Blueprint, Membership, Namespace, Node},
};

const MASKED: [&str; 12] = [
    "/proc/acpi",
    "/proc/asound",
    "/proc/interrupts",
    "/proc/kcore",
    "/proc/keys",
    "/proc/latency_stats",
    "/proc/sched_debug",
    "/proc/scsi",
    "/proc/timer_list",
    "/proc/timer_stats",
    "/sys/devices/virtual/powercap",
    "/sys/firmware",
];
const READ_ONLY_PATHS: [&str; 5] = [
    "/proc/bus",
    "/proc/fs",
    "/proc/irq",
    "/proc/sys",
    "/proc/sysrq-trigger",
];
const CGROUPS: &str = "/sys/fs/cgroup";
const INERT: u64 = NOSUID | NODEV | NOEXEC;
const TTY_GID: u32 = 5;

pub fn host_has_only_cgroup2() -> bool {
    rustix::fs::statfs(CGROUPS).is_ok_and(|fs| fs.f_type == libc::CGROUP2_SUPER_MAGIC)
}

/// Adds the namespaces, `/proc`, `/dev` and `/sys` to a blueprint that has its id maps.
pub fn isolate(blueprint: &mut Blueprint, spec: &Spec, cgroup2: bool) {
    use Namespace::{Cgroup, Ipc, Mount, Pid, User, Uts};
    let host_network = spec.network == Network::Host;
    let network = (!host_network).then_some(Namespace::Network);
    let own = [Pid, Mount, Uts, Ipc, Cgroup].into_iter().chain(network);
    (blueprint.namespaces).extend(own.map(|kind| (kind, Membership::New)));
    blueprint.nodes = Node::standard().collect();
    blueprint.masked_paths = MASKED.map(PathBuf::from).into();
    blueprint.read_only_paths = READ_ONLY_PATHS.map(PathBuf::from).into();

    let mut terminals = vec!["newinstance", "ptmxmode=0666", "mode=0620"];
    terminals.extend(ids::to_host(&blueprint.gid_map, TTY_GID).map(|_| "gid=5"));
    blueprint.mounts.extend([
        filesystem("proc", "/proc", INERT, &[]),
        filesystem("tmpfs", "/dev", NOSUID, &["mode=755", "size=64m"]),
        filesystem("devpts", "/dev/pts", NOSUID | NOEXEC, &terminals),
        filesystem("tmpfs", "/dev/shm", INERT, &["mode=1777", "size=64m"]),
        filesystem("mqueue", "/dev/mqueue", INERT, &[]),
    ]);
    blueprint
        .mounts
        .push(filesystem("sysfs", "/sys", INERT | READ_ONLY, &[]));
    // In a network namespace that is not its own it is lent the host's `/sys`, mounts and all.
    if blueprint.namespaces.contains_key(&User) && (host_network || spec.parent.is_some()) {
        blueprint.masked_paths.push(CGROUPS.into());
    } else if cgroup2 {
        // Runtimes size their heaps and pools by it. On cgroup v1 it would take a dozen mounts.
        let own = filesystem("cgroup2", CGROUPS, INERT | READ_ONLY, &[]);
        blueprint.mounts.push(own);
    }
}
