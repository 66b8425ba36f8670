//! The `mounts` of a bundle, whose options are those of mount(8).

use std::path::{Component, Path, PathBuf};

use libc::{
    MOUNT_ATTR__ATIME, MOUNT_ATTR_NOATIME, MOUNT_ATTR_NODEV, MOUNT_ATTR_NODIRATIME,
    MOUNT_ATTR_NOEXEC, MOUNT_ATTR_NOSUID, MOUNT_ATTR_NOSYMFOLLOW, MOUNT_ATTR_RDONLY,
    MOUNT_ATTR_RELATIME, MOUNT_ATTR_STRICTATIME,
};

use super::{config::MountConfig, invalid, linux};
use crate::spec::{
    SpecError,
    blueprint::{
        Attributes, Blueprint, COPY_UP, Mapping, Mount, Namespace, Propagation,
        PropagationKind::{self, Private, Shared, Slave, Unbindable},
        Source,
    },
};

const fn propagation(kind: PropagationKind, recursive: bool) -> Propagation {
    Propagation { kind, recursive }
}

pub(super) const PROPAGATIONS: [(&str, Propagation); 8] = [
    ("private", propagation(Private, false)),
    ("rprivate", propagation(Private, true)),
    ("slave", propagation(Slave, false)),
    ("rslave", propagation(Slave, true)),
    ("shared", propagation(Shared, false)),
    ("rshared", propagation(Shared, true)),
    ("unbindable", propagation(Unbindable, false)),
    ("runbindable", propagation(Unbindable, true)),
];

/// The option that sets an attribute, and the one that clears it. An `r` before either makes it
/// recursive.
const SWITCHES: [(&str, &str, u64); 6] = [
    ("ro", "rw", MOUNT_ATTR_RDONLY),
    ("nosuid", "suid", MOUNT_ATTR_NOSUID),
    ("nodev", "dev", MOUNT_ATTR_NODEV),
    ("noexec", "exec", MOUNT_ATTR_NOEXEC),
    ("nodiratime", "diratime", MOUNT_ATTR_NODIRATIME),
    ("nosymfollow", "symfollow", MOUNT_ATTR_NOSYMFOLLOW),
];
/// A mount has one of these three. Negating any gives the kernel's default.
const ACCESS_TIMES: [(&str, &str, u64); 3] = [
    ("noatime", "atime", MOUNT_ATTR_NOATIME),
    ("relatime", "norelatime", MOUNT_ATTR_RELATIME),
    ("strictatime", "nostrictatime", MOUNT_ATTR_STRICTATIME),
];
/// They change nothing on the kernels that sortie supports.
const NO_EFFECT: [&str; 5] = ["defaults", "iversion", "noiversion", "loud", "silent"];
/// The kernel takes these among any file system's own options.
const PASSED_ON: [&str; 7] = [
    "async",
    "dirsync",
    "lazytime",
    "mand",
    "nolazytime",
    "nomand",
    "sync",
];

/// Every option that is not one file system's own.
pub fn option_names() -> Vec<String> {
    let pairs = SWITCHES.iter().chain(&ACCESS_TIMES);
    let attributes = pairs.flat_map(|(on, off, _)| [*on, *off]);
    let recursive = attributes.clone().map(|name| format!("r{name}"));
    let plain = (attributes.chain(PROPAGATIONS.map(|(name, _)| name)))
        .chain(NO_EFFECT)
        .chain(PASSED_ON)
        .chain(["bind", "rbind", "idmap", "ridmap", "remount", COPY_UP]);
    let mut names: Vec<_> = plain.map(String::from).chain(recursive).collect();
    names.sort();
    names
}

/// Applies `option` if it is an attribute.
fn apply(attributes: &mut Attributes, option: &str) -> bool {
    let named = |(on, off, _): &&(&str, &str, u64)| option == *on || option == *off;
    if let Some(&(on, _, bit)) = SWITCHES.iter().find(named) {
        let (set, clear) = if option == on { (bit, 0) } else { (0, bit) };
        attributes.set = attributes.set & !bit | set;
        attributes.clear = attributes.clear & !bit | clear;
    } else if let Some(&(on, _, mode)) = ACCESS_TIMES.iter().find(named) {
        attributes.set = attributes.set & !MOUNT_ATTR__ATIME | if option == on { mode } else { 0 };
        attributes.clear |= MOUNT_ATTR__ATIME;
    } else {
        return false;
    }
    true
}

pub(super) fn convert(
    mounts: Vec<MountConfig>,
    bundle: &Path,
    label: &str,
) -> Result<Vec<Mount>, SpecError> {
    let label = Some(label).filter(|label| !label.is_empty() && linux::selinux_enabled());
    let convert = |(index, mount)| {
        convert_one(mount, bundle, label)
            .map_err(|error| SpecError(format!("mounts[{index}].{error}")))
    };
    mounts.into_iter().enumerate().map(convert).collect()
}

/// A mount in the terms of `mount(8)`, which is a bind unless it has a `kind`.
pub fn of_options(
    source: &str,
    target: &Path,
    kind: Option<&str>,
    options: &[String],
) -> Result<Mount, SpecError> {
    let config = MountConfig {
        destination: target.into(),
        r#type: kind.unwrap_or("bind").into(),
        source: source.into(),
        options: options.into(),
        ..MountConfig::default()
    };
    convert_one(config, "/".as_ref(), None)
}

fn convert_one(
    config: MountConfig,
    bundle: &Path,
    label: Option<&str>,
) -> Result<Mount, SpecError> {
    if config.destination.as_os_str().is_empty() {
        return Err(invalid("destination", "is required"));
    }
    let mapping = mapping(&config)?;
    let (mut attributes, mut recursive_attributes) = Default::default();
    let mut bind = (config.r#type == "bind").then_some(false);
    let (mut propagation, mut options, mut remount) = (None, Vec::new(), false);
    for option in config.options {
        match option.as_str() {
            "bind" => bind = bind.or(Some(false)),
            "rbind" => bind = Some(true),
            "remount" => remount = true,
            "idmap" | "ridmap" => {}
            COPY_UP if config.r#type != "tmpfs" => {
                return Err(invalid("options", "tmpcopyup is for a tmpfs"));
            }
            name if name.is_empty()
                || NO_EFFECT.contains(&name)
                || apply(&mut attributes, name) => {}
            name if (name.strip_prefix('r'))
                .is_some_and(|name| apply(&mut recursive_attributes, name)) => {}
            name => match PROPAGATIONS.iter().find(|(known, _)| *known == name) {
                Some((_, kind)) => propagation = Some(*kind),
                None => options.push(option),
            },
        }
    }
    let source = match bind {
        _ if remount => Source::Remount {
            options: bind.is_none().then_some(options),
        },
        Some(_) if config.source.is_empty() => return Err(invalid("source", "is required")),
        // As in mount(2), a bind ignores the options of a file system.
        Some(recursive) => match (bundle.join(config.source), mapping) {
            (path, Some(mapping)) => Source::Mapped {
                path,
                recursive,
                mapping,
            },
            (path, None) => Source::Bind { path, recursive },
        },
        None if mapping.is_some() => {
            return Err(invalid("uidMappings", "only a bind can be mapped"));
        }
        None if config.r#type.is_empty() => {
            return Err(invalid(
                "type",
                "is required, unless the options have bind or rbind",
            ));
        }
        None => {
            let labelled = matches!(config.r#type.as_str(), "tmpfs" | "devpts" | "overlay");
            if let Some(label) = label.filter(|_| labelled)
                && !options.iter().any(|option| option.starts_with("context="))
            {
                options.push(format!("context=\"{label}\""));
            }
            Source::Filesystem {
                kind: config.r#type,
                device: config.source,
                options,
            }
        }
    };
    let target = clean(&config.destination);
    check_target(&target, &source)?;
    Ok(Mount {
        target,
        source,
        attributes,
        recursive_attributes,
        propagation,
    })
}

fn mapping(config: &MountConfig) -> Result<Option<Mapping>, SpecError> {
    if config.uid_mappings.is_empty() != config.gid_mappings.is_empty() {
        return Err(invalid("uidMappings", "goes together with gidMappings"));
    }
    let has = |name| config.options.iter().any(|option| option == name);
    let wanted = has("idmap") || has("ridmap") || !config.uid_mappings.is_empty();
    Ok(wanted.then(|| Mapping {
        uid_map: linux::id_maps(&config.uid_mappings),
        gid_map: linux::id_maps(&config.gid_mappings),
        recursive: has("ridmap"),
    }))
}

/// Absolute, and without `.` and `..`.
fn clean(path: &Path) -> PathBuf {
    let mut cleaned = PathBuf::from("/");
    for part in path.components() {
        match part {
            Component::Normal(name) => cleaned.push(name),
            Component::ParentDir => drop(cleaned.pop()),
            _ => {}
        }
    }
    cleaned
}

/// A false `/proc` could make a label or sysctl that is written there go elsewhere. The exceptions
/// are what LXCFS replaces.
fn check_target(target: &Path, source: &Source) -> Result<(), SpecError> {
    const REPLACEABLE: [&str; 11] = [
        "cpuinfo",
        "diskstats",
        "loadavg",
        "meminfo",
        "net/dev",
        "slabinfo",
        "stat",
        "swaps",
        "sys/crypto/fips_enabled",
        "sys/kernel/ns_last_pid",
        "uptime",
    ];
    let Ok(inside) = target.strip_prefix("/proc") else {
        return Ok(());
    };
    let allowed = match source {
        Source::Remount { .. } => true,
        _ if inside != Path::new("") => REPLACEABLE.iter().any(|name| inside == Path::new(name)),
        Source::Filesystem { kind, .. } => kind == "proc",
        Source::Bind { path, .. } => {
            rustix::fs::statfs(path).is_ok_and(|found| found.f_type == rustix::fs::PROC_SUPER_MAGIC)
        }
        _ => false,
    };
    if allowed {
        return Ok(());
    }
    Err(invalid(
        "destination",
        format!("{target:?} cannot be mounted because it is inside /proc"),
    ))
}

/// Where cgroups are usually mounted.
pub const CGROUP_HOME: &str = "/sys/fs/cgroup";

/// The host directories of a container's cgroups.
#[derive(Clone, Debug, Default)]
pub enum CgroupView {
    /// It has none of its own.
    #[default]
    Host,
    Unified(PathBuf),
    Hierarchies {
        /// By the name of each hierarchy's mount point, such as `cpu,cpuacct`.
        own: Vec<(String, PathBuf)>,
        /// The launcher's, for a container that has none. Java heeds no limit unless a cpuset is
        /// mounted. It is covered, since it has the cgroups of others below it.
        cpuset: Option<PathBuf>,
        /// All are mounted directly in [`CGROUP_HOME`].
        are_at_home: bool,
    },
}

/// Whether it stands for the container's own cgroups.
pub fn is_cgroup(mount: &Mount) -> bool {
    matches!(&mount.source, Source::Filesystem { kind, .. } if kind == "cgroup")
}

impl CgroupView {
    /// The mounts that a mount of type `cgroup` stands for.
    pub fn mounts(&self, mount: &Mount, blueprint: &Blueprint) -> Vec<Mount> {
        let own_namespace = blueprint.makes(Namespace::Cgroup);
        // There a mount cannot be parted from those on it.
        let own_users = blueprint.namespaces.contains_key(&Namespace::User);
        let filesystem = |kind: &str, options: &[&str]| Source::Filesystem {
            kind: kind.into(),
            device: kind.into(),
            options: options.iter().map(|option| option.to_string()).collect(),
        };
        let bind = |path: &Path| Source::Bind {
            path: path.into(),
            recursive: true,
        };
        let like = |target, source| Mount {
            target,
            source,
            ..mount.clone()
        };
        let top = mount.target.clone();
        match self {
            Self::Host => vec![Mount {
                recursive_attributes: Attributes {
                    set: mount.attributes.set & MOUNT_ATTR_RDONLY,
                    clear: 0,
                },
                attributes: Attributes::default(),
                ..like(top, bind(Path::new(CGROUP_HOME)))
            }],
            Self::Unified(_) if own_namespace => vec![like(top, filesystem("cgroup2", &[]))],
            Self::Unified(path) => vec![like(top, bind(path))],
            Self::Hierarchies {
                own,
                cpuset,
                are_at_home,
            } => {
                let alone = |path: &Path| Source::Bind {
                    path: path.into(),
                    recursive: false,
                };
                let mut all =
                    Vec::from_iter(cpuset.iter().map(|path| like(top.clone(), alone(path))));
                // The host's own folder has the mount points and their aliases already. A tmpfs
                // becomes read-only last, when they are made in it.
                let borrows =
                    *are_at_home && !own_users && mount.attributes.set & MOUNT_ATTR_RDONLY != 0;
                all.push(match borrows {
                    true => like(top.clone(), alone(Path::new(CGROUP_HOME))),
                    false => like(top.clone(), filesystem("tmpfs", &["mode=755"])),
                });
                // Options that name controllers pick among them.
                let is_named = |name: &str| match &mount.source {
                    Source::Filesystem { options, .. } => name
                        .split(',')
                        .any(|it| options.iter().any(|option| option == it)),
                    _ => false,
                };
                let shows_all = !own.iter().any(|(name, _)| is_named(name));
                for (name, path) in own.iter().filter(|(name, _)| shows_all || is_named(name)) {
                    let aliases = name.split(',').filter(|alias| alias != name && !borrows);
                    let names = aliases.chain([name.as_str()]);
                    all.extend(names.map(|name| like(top.join(name), alone(path))));
                }
                all
            }
        }
    }
}
