//! The isolation of every container that is not a bundle.

use std::{fs, io, path::PathBuf};

use super::{
    Request, failure,
    ids::Owner,
    mounts::{NOATIME, NODEV, NOEXEC, NOSUID, READ_ONLY, filesystem},
};
use crate::spec::{
    Failure, Network,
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

/// The entries of `/proc` that all processes on the host share. The kernel lists them first.
fn host_wide_files() -> io::Result<Vec<PathBuf>> {
    let mut paths = Vec::new();
    for entry in fs::read_dir("/proc")? {
        let entry = entry?;
        if entry.file_name().as_encoded_bytes()[0].is_ascii_digit() {
            break;
        }
        paths.extend((!entry.file_type()?.is_symlink()).then(|| entry.path()));
    }
    Ok(paths)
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
pub fn isolate(
    blueprint: &mut Blueprint,
    request: &Request,
    launcher: Owner,
    cgroup2: bool,
) -> Result<(), Failure> {
    use Namespace::{Cgroup, Ipc, Mount, Pid, User, Uts};
    let host_network = request.network == Network::Host;
    let network = (!host_network).then_some(Namespace::Network);
    let own = [Pid, Mount, Uts, Ipc, Cgroup].into_iter().chain(network);
    (blueprint.namespaces).extend(own.map(|kind| (kind, Membership::New)));
    for &shared in &request.spec.host_namespaces {
        blueprint.namespaces.remove(&shared.into());
    }
    blueprint
        .hostname
        .take_if(|_| !blueprint.namespaces.contains_key(&Uts));
    blueprint.sysctls = request.spec.sysctls.clone();
    // The settings of a shared network are for its owner to choose.
    blueprint.open_network = !host_network && request.network.container().is_none();
    blueprint.masked_paths = MASKED.map(PathBuf::from).into();
    let owns_namespaces = blueprint.namespaces.contains_key(&User);
    if launcher.is_root() && blueprint.can_be_hosts_root() {
        blueprint
            .masked_paths
            .extend(MASKED_FOR_ROOT.map(PathBuf::from));
        // As their owner it could change their modes, for every process on the host.
        blueprint.read_only_paths =
            host_wide_files().map_err(|error| failure("cannot list /proc", error))?;
    } else if owns_namespaces {
        blueprint.read_only_paths = vec![SETTINGS.into()];
    }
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
        filesystem("sysfs", "/sys", INERT | READ_ONLY, &[]),
    ];
    // In a network namespace that is not its own it is lent the host's `/sys`, mounts and all.
    if owns_namespaces && (host_network || request.spec.engine_mate().is_some()) {
        blueprint.masked_paths.push(CGROUPS.into());
    } else if cgroup2 || (launcher.is_root() && is_limited(request)) {
        // Runtimes size their heaps and pools by it. On v1 it takes a mount for each hierarchy.
        let (kind, shown): (_, &[_]) = match cgroup2 {
            true => ("cgroup2", &[]),
            false => (
                "cgroup",
                &[
                    "blkio", "cpu", "cpuacct", "cpuset", "hugetlb", "memory", "pids",
                ],
            ),
        };
        blueprint
            .mounts
            .push(filesystem(kind, CGROUPS, INERT | READ_ONLY, shown));
    }
    Ok(())
}
