//! A container as the kernel will see it, with no default left to fill in. A spec or a bundle
//! becomes a blueprint, and `spawn` compiles that into a plan.

use std::{collections::BTreeMap, path::PathBuf, sync::Arc};

use serde::{Deserialize, Serialize};

#[derive(Clone, Debug, Default, PartialEq)]
pub struct Blueprint {
    /// A kind that is not listed is shared with the launcher.
    pub namespaces: BTreeMap<Namespace, Membership>,
    /// With maps and no user namespace among the others, the child enters one last. It makes its
    /// mounts as the launcher, and that user namespace has no power over the other namespaces.
    pub uid_map: Vec<IdMap>,
    pub gid_map: Vec<IdMap>,
    /// Seconds and nanoseconds by clock (`monotonic`, `boottime`), for a new time namespace.
    pub time_offsets: BTreeMap<String, (i64, u32)>,
    pub base: Base,
    pub root_read_only: bool,
    pub root_propagation: Option<Propagation>,
    /// Written into a root that is a tmpfs.
    pub files: Vec<(PathBuf, String)>,
    /// In order, after those of the base.
    pub mounts: Vec<Mount>,
    pub masked_paths: Vec<PathBuf>,
    pub read_only_paths: Vec<PathBuf>,
    /// All in `/proc` that is not a process's own is read-only. The host's root owns those files,
    /// and a change of their modes would hold for every process on the host.
    pub guards_proc: bool,
    pub hostname: Option<String>,
    pub domainname: Option<String>,
    /// By dotted name.
    pub sysctls: BTreeMap<String, String>,
    /// Any user may listen on a low port and send a ping, where the host lets that be set.
    pub open_network: bool,
    /// A working directory that has to be made belongs to the process's user.
    pub owns_cwd: bool,
    pub process: Process,
}

/// The part of a container's tree of mounts that is tied to none of its other namespaces, and so
/// can be made before the container is asked for.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Base {
    pub root: Root,
    /// Made in the root before anything is mounted there.
    pub skeleton: Vec<Entry>,
    /// In order.
    pub mounts: Vec<Mount>,
    /// Made after the mounts, with the usual links in `/dev`. Empty if `/dev` is a bind mount.
    pub nodes: Vec<Node>,
}

impl Blueprint {
    pub fn makes(&self, kind: Namespace) -> bool {
        self.namespaces.get(&kind) == Some(&Membership::New)
    }

    /// See [`uid_map`](Self::uid_map).
    pub fn enters_user_namespace_last(&self) -> bool {
        !self.uid_map.is_empty() && !self.namespaces.contains_key(&Namespace::User)
    }

    /// Whether one of its users is uid 0 of the launcher's user namespace.
    pub fn can_be_hosts_root(&self) -> bool {
        self.uid_map.is_empty() || self.uid_map.iter().any(|range| range.host == 0)
    }

    /// The ids that the child must use for these while it makes its mounts.
    pub fn ids_while_mounting(&self, uid: u32, gid: u32) -> (u32, u32) {
        match self.enters_user_namespace_last() {
            true => (
                IdMap::to_host(&self.uid_map, uid).unwrap_or(uid),
                IdMap::to_host(&self.gid_map, gid).unwrap_or(gid),
            ),
            false => (uid, gid),
        }
    }

    /// The container's root user, or its process's where root is not mapped.
    pub fn owner(&self) -> (u32, u32) {
        match IdMap::to_host(&self.uid_map, 0).zip(IdMap::to_host(&self.gid_map, 0)) {
            Some(_) => (0, 0),
            None => (self.process.uid, self.process.gid),
        }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Namespace {
    User,
    Pid,
    Network,
    Ipc,
    Uts,
    Cgroup,
    Time,
    Mount,
}

impl Namespace {
    /// Each kind with its name in `/proc/PID/ns`.
    pub const FILES: [(Self, &str); 8] = [
        (Self::User, "user"),
        (Self::Pid, "pid"),
        (Self::Network, "net"),
        (Self::Ipc, "ipc"),
        (Self::Uts, "uts"),
        (Self::Cgroup, "cgroup"),
        (Self::Time, "time"),
        (Self::Mount, "mnt"),
    ];
}

#[derive(Clone, Debug, PartialEq)]
pub enum Membership {
    New,
    /// The namespace behind a file such as `/proc/7/ns/net`.
    Join(PathBuf),
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct IdMap {
    pub container: u32,
    pub host: u32,
    pub size: u32,
}

impl IdMap {
    /// An empty map is that of a container without a user namespace.
    pub fn to_host(map: &[Self], id: u32) -> Option<u32> {
        let through = |range: &Self| {
            let offset = id.checked_sub(range.container)?;
            (range.host.checked_add(offset)).filter(|_| offset < range.size)
        };
        (map.iter().find_map(through)).or(map.is_empty().then_some(id))
    }
}

#[derive(Clone, Debug, Default, PartialEq)]
pub enum Root {
    /// An empty tmpfs, for the skeleton and the mounts to fill.
    #[default]
    Empty,
    /// A host directory as it is, with what is mounted below it.
    Directory(PathBuf),
    Overlay(Overlay),
}

/// Read-only layers under a writable one. That one is in the container's scratch folder, as
/// [`UPPER`] and [`WORK`], beside the topmost read-only layer, [`TOP`].
#[derive(Clone, Debug, PartialEq)]
pub struct Overlay {
    /// The host directory that holds the layers.
    pub store: PathBuf,
    /// Relative to the store, topmost first.
    pub layers: Arc<[PathBuf]>,
    /// The layers show their files' owners through the container's id maps.
    pub idmapped: bool,
    /// The scratch folder cannot hold the writable layer, so a tmpfs does.
    pub in_memory: bool,
    /// One layer cannot lie within another, so a root that holds the scratch folder has no [`TOP`].
    pub has_top: bool,
    /// `fsync` reaches the disk. The kernel then also syncs the whole file system at the unmount.
    pub is_durable: bool,
}

pub const UPPER: &str = "upper";
pub const WORK: &str = "work";
pub const TOP: &str = "top";

/// A path inside the root, whose parent an earlier entry made.
#[derive(Clone, Debug, PartialEq)]
pub enum Entry {
    Directory(PathBuf),
    Symlink { path: PathBuf, to: PathBuf },
    File { path: PathBuf, content: Arc<[u8]> },
}

#[derive(Clone, Debug, PartialEq)]
pub struct Mount {
    pub target: PathBuf,
    pub source: Source,
    /// `MOUNT_ATTR_*` bits for this mount alone.
    pub attributes: Attributes,
    /// `MOUNT_ATTR_*` bits for this mount and all below it. `MOUNT_ATTR_IDMAP` is for a bind, and
    /// stands for the maps of a user namespace that is entered last.
    pub recursive_attributes: Attributes,
    /// Private and recursive unless given.
    pub propagation: Option<Propagation>,
}

#[derive(Clone, Debug, PartialEq)]
pub enum Source {
    Bind {
        path: PathBuf,
        recursive: bool,
    },
    /// A bind that shows its files under other ids.
    Mapped {
        path: PathBuf,
        recursive: bool,
        mapping: Mapping,
    },
    /// A bind of `path`, resolved as if `base` were the root: for a tree that a job can write to.
    Beneath {
        base: PathBuf,
        path: PathBuf,
    },
    /// A bind of this directory in the container's scratch folder.
    Scratch(&'static str),
    /// A bind of the target onto itself, which stays writable in a read-only root.
    Itself,
    /// Changes the mount that is at the target. With `options`, also its file system.
    Remount {
        options: Option<Vec<String>>,
    },
    /// A new file system. `options` are its own, as `key` or `key=value`, or [`COPY_UP`].
    Filesystem {
        kind: String,
        device: String,
        options: Vec<String>,
    },
}

/// The option that fills a tmpfs with what it covers.
pub const COPY_UP: &str = "tmpcopyup";

/// Without maps of its own, it has those of the container.
#[derive(Clone, Debug, PartialEq)]
pub struct Mapping {
    pub uid_map: Vec<IdMap>,
    pub gid_map: Vec<IdMap>,
    /// Also for the mounts below.
    pub recursive: bool,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Attributes {
    pub set: u64,
    pub clear: u64,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Propagation {
    pub kind: PropagationKind,
    pub recursive: bool,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum PropagationKind {
    Private,
    Slave,
    Shared,
    Unbindable,
}

/// A device node, a FIFO, or a directory to mount on.
#[derive(Clone, Debug, PartialEq)]
pub struct Node {
    pub path: PathBuf,
    /// What is bound instead inside a user namespace, where nodes cannot be made.
    pub host_path: PathBuf,
    /// The `S_IF*` type and the permissions.
    pub mode: u32,
    pub major: u32,
    pub minor: u32,
    pub uid: u32,
    pub gid: u32,
}

impl Node {
    pub fn directory(path: impl Into<PathBuf>) -> Self {
        let (path, host_path, mode) = (path.into(), PathBuf::new(), libc::S_IFDIR | 0o755);
        Self {
            path,
            host_path,
            mode,
            major: 0,
            minor: 0,
            uid: 0,
            gid: 0,
        }
    }
    /// The nodes that every container gets.
    pub fn standard() -> impl Iterator<Item = Self> {
        let nodes = [
            ("/dev/null", 1, 3),
            ("/dev/zero", 1, 5),
            ("/dev/full", 1, 7),
            ("/dev/random", 1, 8),
            ("/dev/urandom", 1, 9),
            ("/dev/tty", 5, 0),
        ];
        nodes.into_iter().map(|(path, major, minor)| Self {
            path: path.into(),
            host_path: path.into(),
            mode: libc::S_IFCHR | 0o666,
            major,
            minor,
            uid: 0,
            gid: 0,
        })
    }
}

/// A command and all that restricts it.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Process {
    /// The first is looked up in the `PATH` of `env` unless it has a slash.
    pub args: Vec<String>,
    /// As `KEY=VALUE`.
    pub env: Vec<String>,
    pub cwd: PathBuf,
    pub uid: u32,
    pub gid: u32,
    pub groups: Vec<u32>,
    /// 0o022 unless given.
    pub umask: Option<u32>,
    pub capabilities: Capabilities,
    pub rlimits: Vec<Rlimit>,
    pub no_new_privileges: bool,
    pub terminal: Option<TerminalSize>,
    pub seccomp: Option<Arc<Filter>>,
    pub oom_score_adj: Option<i32>,
    pub apparmor_profile: Option<String>,
    pub selinux_label: Option<String>,
    pub scheduler: Option<Scheduler>,
    /// As `ioprio_set` takes it.
    pub io_priority: Option<u32>,
    pub personality: Option<u32>,
    /// The CPUs to run on, once in the cgroup.
    pub cpu_affinity: Option<Vec<u32>>,
    pub memory_policy: Option<MemoryPolicy>,
}

impl Process {
    /// The capabilities that it has, or can get by executing a program.
    pub fn attainable_capabilities(&self) -> u64 {
        let sets = self.capabilities;
        let by_exec = if self.no_new_privileges {
            0
        } else {
            sets.bounding | sets.inheritable
        };
        sets.permitted | sets.ambient | by_exec
    }
}

/// A bit for each capability's number.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Capabilities {
    pub bounding: u64,
    pub effective: u64,
    pub permitted: u64,
    pub inheritable: u64,
    pub ambient: u64,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Rlimit {
    /// An `RLIMIT_*` number.
    pub resource: u32,
    pub soft: u64,
    pub hard: u64,
}

/// Zeroes leave the size unset.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct TerminalSize {
    pub rows: u16,
    pub columns: u16,
}

/// A compiled seccomp program.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Filter {
    /// Each is a `sock_filter`, read as one little-endian word.
    pub instructions: Vec<u64>,
    /// `SECCOMP_FILTER_FLAG_*` bits.
    pub flags: u32,
}

/// The fields of `sched_attr`.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Scheduler {
    pub policy: u32,
    pub flags: u64,
    pub nice: i32,
    pub priority: u32,
    pub runtime: u64,
    pub deadline: u64,
    pub period: u64,
}

/// The arguments of `set_mempolicy`.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct MemoryPolicy {
    /// The mode with its flags.
    pub mode: u32,
    pub nodes: Vec<u32>,
}
