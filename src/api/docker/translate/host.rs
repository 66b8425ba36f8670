//! The parts of `HostConfig` that are about the process, its namespaces and its logs.

use std::collections::BTreeMap;

use super::{Defaults, Draft, limits};
use crate::{
    api::docker::{Error, Result, http::Fields},
    spec::{
        HostNamespace, LogRotate, Pids, Restart, Size, Spec, Tmpfs, Ulimit, blueprint::TerminalSize,
    },
};

pub fn restart_policy(host: &mut Fields) -> Result<Option<Restart>> {
    let mut policy = host.nested("RestartPolicy")?;
    let (name, most): (String, u32) = (policy.take("Name")?, policy.take("MaximumRetryCount")?);
    let restart = match (&*name, most) {
        ("", 0) => None,
        ("no", 0) => Some(Restart::No),
        ("always", 0) => Some(Restart::Always),
        ("unless-stopped", 0) => Some(Restart::UnlessStopped),
        ("on-failure", _) => Some(Restart::OnFailure(most)),
        (_, 0) => {
            return Err(Error::invalid(format_args!(
                "invalid restart policy: unknown policy '{name}'"
            )));
        }
        _ => {
            return Err(Error::invalid(
                "invalid restart policy: maximum retry count can only be used with 'on-failure'",
            ));
        }
    };
    Ok(restart)
}

/// Docker has them for Windows.
const OF_WINDOWS: [&str; 4] = [
    "CpuCount",
    "CpuPercent",
    "IOMaximumIOps",
    "IOMaximumBandwidth",
];

pub fn read(draft: &mut Draft, host: &mut Fields, defaults: Defaults) -> Result<()> {
    let spec = &mut draft.definition.spec;
    spec.limits = limits(host, &spec.limits, defaults)?;
    if defaults == Defaults::Dockers {
        spec.limits.pids.get_or_insert(Pids::UNLIMITED);
    }
    spec.init = Some(host.take("Init")?);
    spec.read_only = host.take("ReadonlyRootfs")?;
    spec.groups = host.take("GroupAdd")?;
    spec.sysctls = host.take("Sysctls")?;
    spec.oom_score_adj = host.given("OomScoreAdj")?;
    spec.cgroup_parent = host.given("CgroupParent")?;
    let [rows, columns] = host.take("ConsoleSize")?;
    spec.terminal_size =
        (spec.tty && rows > 0 && columns > 0).then_some(TerminalSize { rows, columns });
    let ulimits = host.list("Ulimits")?.into_iter().map(ulimit);
    spec.ulimits = ulimits.collect::<Result<_>>()?;
    draft.details.hides_logs = !logs(spec, host.nested("LogConfig")?)?;
    namespaces(draft, host)?;
    host.allow("Isolation", &["default"])?;
    host.allow("Runtime", &["runc", "sortie"])?;
    host.allow("VolumeDriver", &["local"])?;
    host.forbid(&OF_WINDOWS)?;
    // The client writes the file, the annotations are only shown again, and Docker ignores the rest.
    host.pass(&["ContainerIDFile", "Annotations", "Cgroup", "KernelMemory"]);
    Ok(())
}

pub fn ulimit(mut fields: Fields) -> Result<(String, Ulimit)> {
    let soft = fields.take("Soft")?;
    let hard = fields.take("Hard")?;
    Ok((fields.take("Name")?, Ulimit { soft, hard }))
}

fn namespaces(draft: &mut Draft, host: &mut Fields) -> Result<()> {
    let spec = &mut draft.definition.spec;
    for (field, namespace) in [
        ("PidMode", HostNamespace::Pid),
        ("IpcMode", HostNamespace::Ipc),
        ("UTSMode", HostNamespace::Uts),
        ("CgroupnsMode", HostNamespace::Cgroup),
        ("UsernsMode", HostNamespace::User),
    ] {
        let mode: String = host.take(field)?;
        match (namespace, mode.split_once(':').unwrap_or((&mode, ""))) {
            (_, ("" | "private" | "shareable", "")) | (HostNamespace::Ipc, ("none", "")) => {}
            (_, ("host", "")) => spec.host_namespaces.push(namespace),
            (HostNamespace::Pid, ("container", name)) => draft.pid_of = Some(name.into()),
            (HostNamespace::Ipc, ("container", name)) => draft.ipc_of = Some(name.into()),
            _ => return Err(Error::invalid(format_args!("invalid {field}: {mode:?}"))),
        }
    }
    // The namespace has an init already, and the command is not PID 1.
    if spec.shares_pid_namespace() || draft.pid_of.is_some() {
        spec.init = Some(false);
    }
    if spec.host_namespaces.contains(&HostNamespace::Uts) {
        spec.hostname = None;
        spec.domainname = None;
    }
    if spec.host_namespaces.contains(&HostNamespace::Ipc) {
        draft.mounts.push(super::mounts::hosts_shared_memory());
    }
    // As in Docker, a size is for a `/dev/shm` of the container's own.
    let has_own = draft.ipc_of.is_none() && !spec.host_namespaces.contains(&HostNamespace::Ipc);
    let size = host.given("ShmSize")?.filter(|_| has_own);
    spec.tmpfs.extend(size.map(Tmpfs::shared_memory));
    Ok(())
}

/// Says whether they may be read.
fn logs(spec: &mut Spec, mut config: Fields) -> Result<bool> {
    let (driver, options): (String, BTreeMap<String, String>) =
        (config.take("Type")?, config.take("Config")?);
    if !["", "json-file", "local", "none"].contains(&&*driver) {
        return Err(Error::invalid(format_args!(
            "logger: no log driver named '{driver}' is registered"
        )));
    }
    let (mut size, mut files) = (None, 1);
    for (name, value) in &options {
        match (&**name, &**value) {
            // No reader of the logs holds a container up, and the others only change Docker's files.
            ("max-size", "-1") | ("mode" | "max-buffer-size" | "compress" | "tag", _) => {}
            ("env" | "env-regex" | "labels" | "labels-regex", _) => {}
            ("max-size", _) => size = Some(value.parse::<Size>()?),
            ("max-file", _) => {
                files = value
                    .parse()
                    .map_err(|_| Error::invalid("the log option max-file is not a number"))?
            }
            _ => {
                return Err(Error::invalid(format_args!(
                    "unknown log opt '{name}' for {driver} log driver"
                )));
            }
        }
    }
    // A rotation leaves the current file empty, so one more keeps what Docker would.
    spec.log_rotate = size.map(|size| LogRotate {
        size,
        files: u32::max(files, 2),
    });
    Ok(driver != "none")
}
