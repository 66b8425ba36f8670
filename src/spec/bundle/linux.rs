//! The `linux` section, less resources and seccomp.

use std::{collections::BTreeMap, fs, os::unix::fs::MetadataExt, path::Path};

use super::{
    absolute,
    config::{Device, IdMapping, Linux, MemoryPolicyConfig, Personality},
    invalid, look_up,
    mounts::PROPAGATIONS,
    number_list, unsupported,
};
use crate::spec::{
    SpecError,
    blueprint::{Blueprint, IdMap, Membership, MemoryPolicy, Namespace, Node, Source},
};

pub const NAMESPACES: [(&str, Namespace); 8] = [
    ("cgroup", Namespace::Cgroup),
    ("ipc", Namespace::Ipc),
    ("mount", Namespace::Mount),
    ("network", Namespace::Network),
    ("pid", Namespace::Pid),
    ("time", Namespace::Time),
    ("user", Namespace::User),
    ("uts", Namespace::Uts),
];
pub const MEMORY_MODES: [(&str, u32); 7] = [
    ("MPOL_DEFAULT", 0),
    ("MPOL_PREFERRED", 1),
    ("MPOL_BIND", 2),
    ("MPOL_INTERLEAVE", 3),
    ("MPOL_LOCAL", 4),
    ("MPOL_PREFERRED_MANY", 5),
    ("MPOL_WEIGHTED_INTERLEAVE", 6),
];
pub const MEMORY_FLAGS: [(&str, u32); 3] = [
    ("MPOL_F_NUMA_BALANCING", 1 << 13),
    ("MPOL_F_RELATIVE_NODES", 1 << 14),
    ("MPOL_F_STATIC_NODES", 1 << 15),
];
const DEVICE_TYPES: [(&str, u32); 4] = [
    ("c", libc::S_IFCHR),
    ("u", libc::S_IFCHR),
    ("b", libc::S_IFBLK),
    ("p", libc::S_IFIFO),
];

pub(super) fn apply(linux: &Linux, blueprint: &mut Blueprint) -> Result<(), SpecError> {
    for namespace in &linux.namespaces {
        let (name, path) = (&namespace.r#type, &namespace.path);
        let kind = look_up("linux.namespaces", &NAMESPACES, name)?;
        let membership = if path.as_os_str().is_empty() {
            Membership::New
        } else {
            absolute("linux.namespaces", path)?;
            Membership::Join(path.clone())
        };
        if blueprint.namespaces.insert(kind, membership).is_some() {
            return Err(invalid(
                "linux.namespaces",
                format!("{name} is given twice"),
            ));
        }
    }
    blueprint.uid_map = id_maps(&linux.uid_mappings);
    blueprint.gid_map = id_maps(&linux.gid_mappings);
    for (clock, offset) in &linux.time_offsets {
        look_up(
            "linux.timeOffsets",
            &[("monotonic", ()), ("boottime", ())],
            clock,
        )?;
        blueprint
            .time_offsets
            .insert(clock.clone(), (offset.secs, offset.nanosecs));
    }
    if !linux.rootfs_propagation.is_empty() {
        let name = &linux.rootfs_propagation;
        blueprint.root_propagation = Some(look_up("linux.rootfsPropagation", &PROPAGATIONS, name)?);
    }
    for path in &linux.masked_paths {
        absolute("linux.maskedPaths", path)?;
    }
    blueprint.masked_paths = linux.masked_paths.clone();
    // runc takes relative ones too.
    blueprint.read_only_paths = (linux.readonly_paths.iter())
        .map(|path| Path::new("/").join(path))
        .collect();
    blueprint.base.nodes = nodes(&linux.devices, blueprint)?;
    blueprint.sysctls = (linux.sysctl.iter())
        .map(|(name, value)| (dotted(name), value.clone()))
        .collect();
    let process = &mut blueprint.process;
    process.personality = linux.personality.as_ref().map(personality).transpose()?;
    process.memory_policy = linux
        .memory_policy
        .as_ref()
        .map(memory_policy)
        .transpose()?;
    check_namespaces(blueprint)?;
    check_ids(blueprint)
}

pub(super) fn id_maps(mappings: &[IdMapping]) -> Vec<IdMap> {
    let convert = |map: &IdMapping| IdMap {
        container: map.container,
        host: map.host,
        size: map.size,
    };
    mappings.iter().map(convert).collect()
}

/// As in sysctl.d, a name whose first separator is a slash has dots and slashes the other way round.
fn dotted(name: &str) -> String {
    if name.matches(['.', '/']).next() != Some("/") {
        return name.into();
    }
    let swap = |c| match c {
        '.' => '/',
        '/' => '.',
        c => c,
    };
    name.chars().map(swap).collect()
}

/// The namespace that keeps a sysctl from reaching the host.
pub fn namespace_of(sysctl: &str) -> Result<Namespace, SpecError> {
    let climbs = sysctl
        .split('.')
        .any(|part| ["", "/", "//"].contains(&part));
    let ipc = [
        "msgmax",
        "msgmnb",
        "msgmni",
        "sem",
        "shmall",
        "shmmax",
        "shmmni",
        "shm_rmid_forced",
    ];
    match sysctl.split_once('.') {
        _ if climbs => Err(invalid("linux.sysctl", format!("{sysctl:?} is not a name"))),
        Some(("net", _)) => Ok(Namespace::Network),
        Some(("user", _)) => Ok(Namespace::User),
        Some(("kernel", "domainname")) => Ok(Namespace::Uts),
        Some(("kernel", name)) if ipc.contains(&name) => Ok(Namespace::Ipc),
        Some(("fs", name)) if name.starts_with("mqueue.") => Ok(Namespace::Ipc),
        _ => {
            let problem =
                format!("{sysctl:?} is not in a separate kernel namespace: set it on the host");
            Err(invalid("linux.sysctl", problem))
        }
    }
}

fn require(blueprint: &Blueprint, kind: Namespace, field: &str) -> Result<(), SpecError> {
    if blueprint.namespaces.contains_key(&kind) {
        return Ok(());
    }
    let name = format!("{kind:?}").to_lowercase();
    Err(invalid(
        field,
        format!("needs its own {name} namespace: add it to linux.namespaces"),
    ))
}

fn check_namespaces(blueprint: &Blueprint) -> Result<(), SpecError> {
    let needs = [
        (blueprint.hostname.is_some(), Namespace::Uts, "hostname"),
        (blueprint.domainname.is_some(), Namespace::Uts, "domainname"),
        (
            !blueprint.masked_paths.is_empty(),
            Namespace::Mount,
            "linux.maskedPaths",
        ),
        (
            !blueprint.read_only_paths.is_empty(),
            Namespace::Mount,
            "linux.readonlyPaths",
        ),
        (
            !blueprint.uid_map.is_empty(),
            Namespace::User,
            "linux.uidMappings",
        ),
        (
            !blueprint.gid_map.is_empty(),
            Namespace::User,
            "linux.gidMappings",
        ),
    ];
    for (_, kind, field) in needs.into_iter().filter(|(used, ..)| *used) {
        require(blueprint, kind, field)?;
    }
    for name in blueprint.sysctls.keys() {
        require(
            blueprint,
            namespace_of(name)?,
            &format!("linux.sysctl {name:?}"),
        )?;
    }
    for mount in &blueprint.mounts {
        if matches!(&mount.source, Source::Mapped { mapping, .. } if mapping.uid_map.is_empty()) {
            require(
                blueprint,
                Namespace::User,
                "mounts: idmap without uidMappings",
            )?;
        }
    }
    let new_time = blueprint.namespaces.get(&Namespace::Time) == Some(&Membership::New);
    if !blueprint.time_offsets.is_empty() && !new_time {
        return Err(invalid(
            "linux.timeOffsets",
            "needs a new time namespace in linux.namespaces",
        ));
    }
    Ok(())
}

fn check_ids(blueprint: &Blueprint) -> Result<(), SpecError> {
    if blueprint.namespaces.get(&Namespace::User) != Some(&Membership::New) {
        return Ok(());
    }
    let maps = [
        (
            "linux.uidMappings",
            &blueprint.uid_map,
            blueprint.process.uid,
        ),
        (
            "linux.gidMappings",
            &blueprint.gid_map,
            blueprint.process.gid,
        ),
    ];
    for (field, map, id) in maps {
        let covers = |map: &IdMap| {
            id.checked_sub(map.container)
                .is_some_and(|at| at < map.size)
        };
        if !map.iter().any(covers) {
            return Err(invalid(
                field,
                format!("must map {id}, the id of process.user"),
            ));
        }
    }
    Ok(())
}

/// Checks what depends on this host.
pub(super) fn check_host(blueprint: &Blueprint) -> Result<(), SpecError> {
    let identity = |path: &Path| fs::metadata(path).map(|file| (file.dev(), file.ino())).ok();
    let sets_network = blueprint
        .sysctls
        .keys()
        .any(|name| name.starts_with("net."));
    if let Some(Membership::Join(path)) = blueprint.namespaces.get(&Namespace::Network)
        && sets_network
        && identity(path) == identity(Path::new("/proc/self/ns/net"))
    {
        return Err(invalid(
            "linux.sysctl",
            "net.* is not allowed in the host's network namespace",
        ));
    }
    if blueprint.process.selinux_label.is_some() && !selinux_enabled() {
        return Err(invalid(
            "process.selinuxLabel",
            "this host has no SELinux: remove it",
        ));
    }
    Ok(())
}

pub(super) fn selinux_enabled() -> bool {
    Path::new("/sys/fs/selinux/enforce").exists()
}

fn nodes(devices: &[Device], blueprint: &Blueprint) -> Result<Vec<Node>, SpecError> {
    let mounts = blueprint.mounts.iter();
    let mut mounts = mounts.filter(|mount| !matches!(mount.source, Source::Remount { .. }));
    let dev = mounts.rfind(|mount| mount.target == Path::new("/dev"));
    if dev.is_some_and(|mount| !matches!(mount.source, Source::Filesystem { .. })) {
        return Ok(Vec::new());
    }
    let replaced = |node: &Node| devices.iter().any(|device| device.path == node.path);
    let mut nodes: Vec<_> = Node::standard().filter(|node| !replaced(node)).collect();
    // `/dev/ptmx` is always the link to the container's own devpts.
    for device in devices
        .iter()
        .filter(|device| device.path != Path::new("/dev/ptmx"))
    {
        absolute("linux.devices", &device.path)?;
        let kind = look_up("linux.devices", &DEVICE_TYPES, &device.r#type)?;
        nodes.push(Node {
            path: device.path.clone(),
            host_path: device.path.clone(),
            mode: kind | device.file_mode.unwrap_or(0o666) & 0o7777,
            major: device.major,
            minor: device.minor,
            uid: device.uid,
            gid: device.gid,
        });
    }
    Ok(nodes)
}

pub(super) fn net_devices(
    linux: &Linux,
    blueprint: &Blueprint,
) -> Result<BTreeMap<String, String>, SpecError> {
    const FIELD: &str = "linux.netDevices";
    let mut names = BTreeMap::new();
    for (outside, device) in &linux.net_devices {
        require(blueprint, Namespace::Network, FIELD)?;
        let inside = if device.name.is_empty() {
            outside
        } else {
            &device.name
        };
        for name in [outside, inside] {
            if !(1..libc::IFNAMSIZ).contains(&name.len()) || name.contains(['/', ':', ' ', '\0']) {
                return Err(invalid(
                    FIELD,
                    format!("{name:?} is not the name of an interface"),
                ));
            }
        }
        names.insert(outside.clone(), inside.clone());
    }
    Ok(names)
}

fn personality(config: &Personality) -> Result<u32, SpecError> {
    if !config.flags.is_empty() {
        return Err(unsupported("linux.personality.flags"));
    }
    look_up(
        "linux.personality.domain",
        &[("LINUX", 0), ("LINUX32", 8)],
        &config.domain,
    )
}

fn memory_policy(config: &MemoryPolicyConfig) -> Result<MemoryPolicy, SpecError> {
    let mut mode = look_up("linux.memoryPolicy.mode", &MEMORY_MODES, &config.mode)?;
    for flag in &config.flags {
        mode |= look_up("linux.memoryPolicy.flags", &MEMORY_FLAGS, flag)?;
    }
    Ok(MemoryPolicy {
        mode,
        nodes: number_list("linux.memoryPolicy.nodes", &config.nodes)?,
    })
}
