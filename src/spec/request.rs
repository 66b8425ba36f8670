//! The spec: the one type that flags, batch lines and API bodies all become.

use std::{
    collections::BTreeMap,
    path::{Path, PathBuf},
    time::Duration,
};

use serde::{Deserialize, Deserializer, Serialize};

use super::{
    Collect, Content, Device, DeviceAccess, Dns, Endpoint, File, HealthCheck, HostEntry,
    HostNamespace, Id, Limits, Name, Network, PortRange, Propagation, Publish, Restart, Signal,
    Size, Span, Timestamp, Ulimits, ValueError,
    blueprint::{IdMap, TerminalSize},
    capability,
};

fn is_default<T: Default + PartialEq>(value: &T) -> bool {
    *value == T::default()
}

/// Many languages write `null` for a list or flag that was never set.
pub(super) fn null_as_unset<'de, D: Deserializer<'de>, T: Deserialize<'de> + Default>(
    input: D,
) -> Result<T, D::Error> {
    Ok(Option::deserialize(input)?.unwrap_or_default())
}

/// Declares a struct whose fields are all optional, and left out of JSON when unset.
macro_rules! sparse {
    ($(#[$meta:meta])* $name:ident { $($(#[$doc:meta])* $field:ident: $type:ty,)* }) => {
        $(#[$meta])*
        #[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
        #[serde(default, deny_unknown_fields)]
        pub struct $name {
            $(
                $(#[$doc])*
                #[serde(skip_serializing_if = "is_default", deserialize_with = "null_as_unset")]
                pub $field: $type,
            )*
        }
    };
}

sparse! {
    Spec {
        id: Option<Id>,
        command: Vec<String>,
        /// An empty list clears the image's.
        entrypoint: Option<Vec<String>>,
        rootfs: Option<PathBuf>,
        image: Option<String>,
        bundle: Option<PathBuf>,
        env: BTreeMap<String, String>,
        cwd: Option<PathBuf>,
        /// `USER[:GROUP]`, each a number or a name from the root's own files.
        user: Option<String>,
        /// Further groups of that user.
        groups: Vec<String>,
        hostname: Option<String>,
        domainname: Option<String>,
        stdin: Option<Stdin>,
        /// In place of that, its stdin takes what is written to it while it runs.
        open_stdin: Option<OpenStdin>,
        /// Give the command a terminal. Both streams then go to stdout.
        tty: bool,
        /// The first size of that.
        terminal_size: Option<TerminalSize>,
        mounts: Vec<Mount>,
        tmpfs: Vec<Tmpfs>,
        devices: Vec<Device>,
        /// Further ones that its cgroup allows.
        device_rules: Vec<DeviceAccess>,
        /// The name under which what it writes over its image is kept for the next container.
        layer: Option<Id>,
        /// Make an image or `rootfs` read-only.
        read_only: bool,
        /// Add what Docker adds to an image or a `rootfs`: `/.dockerenv`, `/etc/mtab` and `/etc/resolv.conf`.
        docker_files: bool,
        /// The job may write to the `/etc/hosts`, `/etc/hostname` and `/etc/resolv.conf` of its network.
        writable_names: bool,
        files: Vec<File>,
        fetch: Vec<Fetch>,
        collect: Vec<Collect>,
        limits: Limits,
        /// By name without `RLIMIT_`, such as `nofile`.
        ulimits: Ulimits,
        log_rotate: Option<LogRotate>,
        /// Note the order and the times of its output.
        log_times: bool,
        network: Network,
        /// All the bridge networks that it is on, in place of the one that `network` names.
        endpoints: Option<Vec<Endpoint>>,
        extra_hosts: Vec<HostEntry>,
        dns: Dns,
        publish: Vec<Publish>,
        /// CNI capability arguments, by capability.
        network_args: BTreeMap<String, serde_json::Value>,
        ports: Option<Vec<PortRange>>,
        parent: Option<Id>,
        essential: bool,
        pod: bool,
        init: Option<bool>,
        cap_add: Vec<String>,
        cap_drop: Vec<String>,
        /// Set-uid programs and file capabilities take effect.
        new_privileges: bool,
        /// All capabilities and devices, no filter and no mask, and writable `/sys` and cgroups.
        privileged: bool,
        /// In place of the default ones.
        masked_paths: Option<Vec<PathBuf>>,
        /// An empty list also lifts the protection of what is host-wide in `/proc`.
        read_only_paths: Option<Vec<PathBuf>>,
        /// The name of a profile that the host has loaded.
        apparmor: Option<String>,
        /// `unconfined`, or the host path of a profile.
        seccomp: Option<PathBuf>,
        userns: Option<Userns>,
        host_namespaces: Vec<HostNamespace>,
        /// A running container whose PID namespace it joins.
        pid_of: Option<Id>,
        /// A running container whose IPC namespace and `/dev/shm` it shares.
        ipc_of: Option<Id>,
        /// The cgroup in which its own is made, from the root of each hierarchy.
        cgroup_parent: Option<PathBuf>,
        sysctls: BTreeMap<String, String>,
        oom_score_adj: Option<i32>,
        stop_signal: Option<Signal>,
        stop_grace: Option<Span>,
        restart: Restart,
        health: Option<HealthCheck>,
        keep: bool,
        start_by: Option<Timestamp>,
        labels: BTreeMap<String, String>,
    }
}

impl Spec {
    /// Of its JSON, and of any other request's.
    pub const MAX_BYTES: usize = 1 << 20;
    pub const DEFAULT_STOP_GRACE: Duration = Duration::from_secs(10);
    pub const UNCONFINED: &str = "unconfined";

    pub fn has_default_filter(&self) -> bool {
        self.bundle.is_none() && self.seccomp.is_none() && !self.privileged
    }

    /// Those of its root user, unless it is a bundle.
    pub fn capabilities(&self) -> Result<u64, ValueError> {
        match self.privileged {
            true => Ok(capability::ALL),
            false => capability::adjusted(&self.cap_add, &self.cap_drop),
        }
    }

    pub fn shares_pid_namespace(&self) -> bool {
        self.pid_of.is_some() || self.host_namespaces.contains(&HostNamespace::Pid)
    }

    /// The first field but `id` in which they differ as they are stored, where `64m` and
    /// `67108864` are the same.
    pub fn first_difference(&self, other: &Self) -> Option<String> {
        let fields = |spec: &Self| match serde_json::to_value(spec) {
            Ok(serde_json::Value::Object(fields)) => fields,
            _ => serde_json::Map::new(),
        };
        let (first, second) = (fields(self), fields(other));
        let mut names = first.keys().chain(second.keys());
        (names.find(|name| *name != "id" && first.get(*name) != second.get(*name))).cloned()
    }

    /// A bundle is followed exactly, so it gets an init only when asked.
    pub fn has_init(&self) -> bool {
        self.init
            .unwrap_or(self.bundle.is_none() && !self.shares_pid_namespace())
    }

    /// With a `layer` its files are kept there, wherever they are.
    pub fn has_sandbox(&self) -> bool {
        (self.bundle.is_none() && self.layer.is_none()) || self.moves_files()
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum OpenStdin {
    /// Until a client ends it, or its engine dies.
    Once,
    Always,
}

sparse! {
    /// A command to run in a running container. What is unset is as for the container's own.
    ExecSpec {
        command: Vec<String>,
        env: BTreeMap<String, String>,
        cwd: Option<PathBuf>,
        user: Option<String>,
        stdin: Option<Content>,
        tty: bool,
        /// The first size of the terminal.
        terminal_size: Option<TerminalSize>,
        /// After so long it is killed, with all that it has started.
        timeout: Option<Span>,
        /// It has no streams, and the answer comes as soon as it runs.
        detach: bool,
        /// It has all capabilities. The container's other restrictions hold.
        privileged: bool,
    }
}

impl ExecSpec {
    /// Of its JSON. The kernel takes 2 MiB of arguments and environment, and an escape takes 6 bytes.
    pub const MAX_BYTES: usize = 16 << 20;
}

sparse! {
    /// A change to a live container.
    Update {
        limits: Limits,
        endpoints: Option<Vec<Endpoint>>,
        ports: Option<Vec<PortRange>>,
    }
}

sparse! {
    /// A user namespace. Without `gid_map`, groups are mapped as users are.
    Userns {
        uid_map: Vec<IdMap>,
        gid_map: Vec<IdMap>,
    }
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase", from = "super::content::StdinFields")]
pub enum Stdin {
    Path(PathBuf),
    #[serde(untagged)]
    Content(Content),
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Mount {
    pub source: PathBuf,
    pub target: PathBuf,
    #[serde(default)]
    pub read_only: bool,
    #[serde(default, skip_serializing_if = "is_default")]
    pub from: MountFrom,
    /// None unless given.
    #[serde(default, skip_serializing_if = "is_default")]
    pub propagation: Option<Propagation>,
    /// Make a missing source on the host, as a directory.
    #[serde(default, skip_serializing_if = "is_default")]
    pub create: bool,
    /// Do not fill an empty volume with what the image has at the target.
    #[serde(default, skip_serializing_if = "is_default")]
    pub no_copy: bool,
    #[serde(default, skip_serializing_if = "is_default")]
    pub submounts: Submounts,
}

/// What becomes of the mounts below the source of a bind.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Submounts {
    /// They come along, and are read-only if the bind is.
    #[default]
    Included,
    /// They come along as they are.
    Writable,
    Excluded,
}

impl Mount {
    /// The name of the volume that it mounts, and the path below the volume's top, which may be empty.
    pub fn volume(&self) -> Option<(Name, &Path)> {
        let mut parts = (self.from == MountFrom::Volume).then(|| self.source.iter())?;
        let name = parts.next()?.to_str()?.parse().ok()?;
        Some((name, parts.as_path()))
    }
}

/// Where a mount's source is looked up.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum MountFrom {
    #[default]
    Host,
    /// In the parent's sandbox.
    Parent,
    /// In a named volume. The source is `NAME` or `NAME/sub/path`.
    Volume,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Tmpfs {
    pub target: PathBuf,
    /// Mount options such as `size=64m` or `exec`, on top of `nosuid,nodev,noexec`.
    #[serde(default, skip_serializing_if = "is_default")]
    pub options: Vec<String>,
}

impl Tmpfs {
    pub fn shared_memory(size: Size) -> Self {
        Self {
            target: "/dev/shm".into(),
            options: vec![format!("size={}", size.0)],
        }
    }
}

/// A download or a host file to put into the container before the start.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Fetch {
    /// `http://`, `https://`, `file://` or a host path.
    pub url: String,
    #[serde(default, skip_serializing_if = "is_default")]
    pub sha256: Option<String>,
    #[serde(default, skip_serializing_if = "is_default")]
    pub extract: bool,
    /// A relative path starts at the sandbox. The last part of the URL unless given.
    #[serde(default, skip_serializing_if = "is_default")]
    pub to: Option<PathBuf>,
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct LogRotate {
    pub size: Size,
    /// How many files of each stream are kept, the current one included.
    #[serde(default = "LogRotate::default_files")]
    pub files: u32,
}

impl LogRotate {
    pub fn default_files() -> u32 {
        2
    }
}
