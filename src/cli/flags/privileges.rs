//! The flags for what a container may do, and for what it shares with the host or with others.

use std::path::PathBuf;

use clap::{Args, ValueEnum};

use super::values::{self, FlagError, Parsed};
use crate::spec::{
    CdiName, Device, DeviceAccess, Gpus, HostNamespace, Id, Spec, Userns, blueprint::IdMap,
};

#[derive(Args)]
#[command(next_help_heading = "Privileges")]
pub struct PrivilegeFlags {
    /// Add capabilities, or ALL; repeatable
    #[arg(long, value_name = "NAME", value_delimiter = ',')]
    cap_add: Vec<String>,
    /// Drop capabilities, or ALL; repeatable
    #[arg(long, value_name = "NAME", value_delimiter = ',')]
    cap_drop: Vec<String>,
    /// Give it all capabilities and devices, and so the host
    #[arg(long)]
    privileged: bool,
    /// no-new-privileges=false lets sudo work; also systempaths=unconfined and apparmor=PROFILE;
    /// repeatable
    #[arg(long, value_name = "OPTION", value_parser = security_option)]
    security_opt: Vec<SecurityOption>,
    /// A seccomp profile in Docker's or OCI's format, or unconfined
    #[arg(long, value_name = "FILE")]
    seccomp: Option<PathBuf>,
    /// Pass in a host device, or a CDI device such as vendor.com/class=name; repeatable
    #[arg(long, value_name = "SOURCE[:TARGET][:rwm]", value_parser = values::device)]
    device: Vec<Device>,
    /// Pass in GPUs by CDI: all, a count, or device=0,2
    #[arg(long, value_name = "GPUS", value_parser = Gpus::parse)]
    gpus: Option<Gpus>,
    /// Let its cgroup allow devices, such as 'c 7:* rwm'; repeatable
    #[arg(long, value_name = "RULE")]
    device_cgroup_rule: Vec<DeviceAccess>,
    /// Make its cgroup in this one, and not among sortie's
    #[arg(long, value_name = "PATH")]
    in_cgroup: Option<PathBuf>,
    /// Set a kernel parameter of its own namespaces; repeatable
    #[arg(long, value_name = "NAME=VALUE", value_parser = values::label)]
    sysctl: Vec<(String, String)>,
    /// Share the PID namespace of the host or of container:ID, and so have no init
    #[arg(long, value_name = "OWNER", value_parser = owner)]
    pid: Option<Owner>,
    /// Share the IPC namespace of the host or of container:ID
    #[arg(long, value_name = "OWNER", value_parser = owner)]
    ipc: Option<Owner>,
    /// Share the host's name
    #[arg(long)]
    uts: Option<Host>,
    /// See the paths of cgroups as the host does
    #[arg(long)]
    cgroupns: Option<Host>,
    /// Run in a user namespace with this range of ids, such as 0:100000:65536, or with host in none;
    /// repeatable
    #[arg(long, alias = "uidmap", value_name = "CONTAINER:HOST:COUNT")]
    #[arg(value_delimiter = ',', value_parser = users)]
    userns: Vec<Users>,
    /// Map groups otherwise than users; repeatable
    #[arg(long, value_name = "CONTAINER:HOST:COUNT", requires = "userns")]
    #[arg(value_delimiter = ',', value_parser = values::id_map)]
    gidmap: Vec<IdMap>,
}

#[derive(Clone, ValueEnum)]
enum Host {
    Host,
}

/// Whose namespace is shared.
#[derive(Clone)]
enum Owner {
    Host,
    Container(Id),
}

fn owner(text: &str) -> Parsed<Owner> {
    match text.strip_prefix("container:") {
        Some(id) => values::part(id).map(Owner::Container),
        None if text == "host" => Ok(Owner::Host),
        None => Err(FlagError::Choice("host or container:ID")),
    }
}

#[derive(Clone)]
enum Users {
    Host,
    Mapped(IdMap),
}

fn users(text: &str) -> Parsed<Users> {
    match text {
        "host" => Ok(Users::Host),
        range => values::id_map(range).map(Users::Mapped),
    }
}

#[derive(Clone)]
enum SecurityOption {
    NewPrivileges(bool),
    SystemPathsUnconfined,
    AppArmor(String),
}

fn security_option(text: &str) -> Parsed<SecurityOption> {
    match text.split_once(['=', ':']).unwrap_or((text, "true")) {
        ("no-new-privileges", value) => {
            Ok(SecurityOption::NewPrivileges(!values::part::<bool>(value)?))
        }
        ("systempaths", "unconfined") => Ok(SecurityOption::SystemPathsUnconfined),
        ("apparmor", profile) => Ok(SecurityOption::AppArmor(profile.into())),
        _ => Err(FlagError::Choice(
            "no-new-privileges=false, systempaths=unconfined or apparmor=PROFILE (a profile of system calls goes in --seccomp)",
        )),
    }
}

impl PrivilegeFlags {
    /// A spec with only their fields.
    pub fn into_spec(self) -> Spec {
        let gpus = self
            .gpus
            .into_iter()
            .flat_map(|gpus| gpus.devices(CdiName::ANY_VENDOR));
        let mut spec = Spec {
            cap_add: self.cap_add,
            cap_drop: self.cap_drop,
            privileged: self.privileged,
            seccomp: self.seccomp,
            devices: self.device.into_iter().chain(gpus).collect(),
            device_rules: self.device_cgroup_rule,
            cgroup_parent: self.in_cgroup,
            sysctls: self.sysctl.into_iter().collect(),
            ..Spec::default()
        };
        for option in self.security_opt {
            match option {
                SecurityOption::NewPrivileges(allowed) => spec.new_privileges = allowed,
                SecurityOption::SystemPathsUnconfined => {
                    spec.masked_paths = Some(Vec::new());
                    spec.read_only_paths = Some(Vec::new());
                }
                SecurityOption::AppArmor(profile) => {
                    spec.apparmor = Some(profile).filter(|name| name != "unconfined")
                }
            }
        }
        for (owner, kind, container) in [
            (self.pid, HostNamespace::Pid, &mut spec.pid_of),
            (self.ipc, HostNamespace::Ipc, &mut spec.ipc_of),
        ] {
            match owner {
                Some(Owner::Host) => spec.host_namespaces.push(kind),
                Some(Owner::Container(id)) => *container = Some(id),
                None => {}
            }
        }
        let shared = &mut spec.host_namespaces;
        shared.extend(self.uts.map(|_| HostNamespace::Uts));
        shared.extend(self.cgroupns.map(|_| HostNamespace::Cgroup));
        let mut uid_map = Vec::new();
        for users in self.userns {
            match users {
                Users::Host => shared.push(HostNamespace::User),
                Users::Mapped(range) => uid_map.push(range),
            }
        }
        spec.userns = (!uid_map.is_empty()).then_some(Userns {
            uid_map,
            gid_map: self.gidmap,
        });
        spec
    }
}
