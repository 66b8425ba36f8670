//! The parts of `HostConfig` that are about privileges, namespaces and logs.

use std::collections::BTreeMap;

use serde_json::Value;

use super::{Draft, limits};
use crate::{
    api::docker::{Error, Result, http::Fields},
    spec::{
        Device, HostNamespace, LogRotate, Restart, Size, Spec, Ulimit, blueprint::TerminalSize,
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
    policy.finish().map(|()| restart)
}

pub fn read(draft: &mut Draft, host: &mut Fields) -> Result<()> {
    let spec = &mut draft.definition.spec;
    spec.limits = limits(host, &spec.limits)?;
    spec.init = Some(host.take("Init")?);
    spec.read_only = host.take("ReadonlyRootfs")?;
    (spec.cap_add, spec.cap_drop) = (host.take("CapAdd")?, host.take("CapDrop")?);
    (spec.groups, spec.sysctls) = (host.take("GroupAdd")?, host.take("Sysctls")?);
    spec.oom_score_adj = host.given("OomScoreAdj")?;
    let [rows, columns] = host.take("ConsoleSize")?;
    spec.terminal_size =
        (spec.tty && rows > 0 && columns > 0).then_some(TerminalSize { rows, columns });
    spec.ulimits = host
        .list("Ulimits")?
        .into_iter()
        .map(ulimit)
        .collect::<Result<_>>()?;
    spec.devices = host
        .list("Devices")?
        .into_iter()
        .map(device)
        .collect::<Result<_>>()?;
    spec.device_rules = host.take("DeviceCgroupRules")?;
    for (field, namespace) in [
        ("PidMode", HostNamespace::Pid),
        ("IpcMode", HostNamespace::Ipc),
        ("UTSMode", HostNamespace::Uts),
    ] {
        match &*host.take::<String>(field)? {
            "" | "private" | "shareable" => {}
            "host" => spec.host_namespaces.push(namespace),
            other => return Err(host.refuse(field, other)),
        }
    }
    if spec.host_namespaces.contains(&HostNamespace::Uts) {
        spec.hostname = None;
    }
    if spec.host_namespaces.contains(&HostNamespace::Ipc) {
        draft.mounts.push(super::mounts::hosts_shared_memory());
    }
    draft.details.hides_logs = !logs(spec, host.nested("LogConfig")?)?;
    for option in host.take::<Vec<String>>("SecurityOpt")? {
        match option.split_once(['=', ':']).unwrap_or((&option, "true")) {
            ("seccomp", Spec::UNCONFINED) => spec.seccomp = Some(Spec::UNCONFINED.into()),
            ("seccomp", profile) if profile.trim_start().starts_with('{') => {
                draft.profile = Some(profile.into())
            }
            ("seccomp", "builtin")
            | ("no-new-privileges", "true")
            | ("apparmor", "unconfined")
            | ("label", "disable") => {}
            _ => return Err(host.refuse("SecurityOpt", &option)),
        }
    }
    // An empty list is not the default here: it lifts the protection.
    for field in ["MaskedPaths", "ReadonlyPaths"] {
        if host.take::<Option<Value>>(field)?.is_some() {
            return Err(Error::unsupported(host.name(field)));
        }
    }
    host.allow("CgroupnsMode", &["private"])?;
    host.allow("Isolation", &["default"])?;
    host.allow("Runtime", &["runc", "sortie"])?;
    host.allow("VolumeDriver", &["local"])?;
    // The client writes the file, and the annotations are only shown again.
    host.pass(&["ContainerIDFile", "Annotations"]);
    Ok(())
}

fn ulimit(mut fields: Fields) -> Result<(String, Ulimit)> {
    let read = (
        fields.take("Name")?,
        Ulimit {
            soft: fields.take("Soft")?,
            hard: fields.take("Hard")?,
        },
    );
    fields.finish().map(|()| read)
}

fn device(mut fields: Fields) -> Result<Device> {
    let read = Device {
        source: fields.take("PathOnHost")?,
        target: fields.given("PathInContainer")?,
        permissions: fields.given("CgroupPermissions")?,
    };
    fields.finish().map(|()| read)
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
            ("max-size", "-1") | ("mode", "blocking") => {}
            ("max-size", _) => size = Some(value.parse::<Size>()?),
            ("max-file", _) => {
                files = value
                    .parse()
                    .map_err(|_| Error::invalid("the log option max-file is not a number"))?
            }
            _ => return Err(config.refuse("Config", name)),
        }
    }
    // A rotation leaves the current file empty, so one more keeps what Docker would.
    spec.log_rotate = size.map(|size| LogRotate {
        size,
        files: u32::max(files, 2),
    });
    config.finish().map(|()| driver != "none")
}
