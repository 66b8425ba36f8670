//! `features` and `spec`.

use std::{
    fs::File,
    io::{ErrorKind, Write},
    path::Path,
};

use rustix::process::{getegid, geteuid};
use serde_json::{Value, json};

use super::{OCI_VERSION, Result, cannot, print, refuse};
use crate::{
    spawn::seccomp,
    spec::{
        bundle::{Hooks, linux, mounts},
        capability,
    },
};

fn names<T, const N: usize>(table: [(&'static str, T); N]) -> Vec<&'static str> {
    table.map(|(name, _)| name).into()
}

pub fn features() -> Result {
    let enabled = |enabled: bool| json!({"enabled": enabled});
    let features = json!({
        "ociVersionMin": "1.0.0",
        "ociVersionMax": OCI_VERSION,
        "hooks": names(Hooks::default().by_name()),
        "mountOptions": mounts::option_names(),
        "linux": {
            "namespaces": names(linux::NAMESPACES),
            "capabilities": Vec::from_iter(capability::names(capability::ALL)),
            "cgroup": {"v1": true, "v2": true, "systemd": true, "systemdUser": true, "rdma": true},
            "seccomp": {
                "enabled": true,
                "actions": names(seccomp::ACTIONS),
                "operators": names(seccomp::OPERATORS),
                "archs": seccomp::architectures(),
                "knownFlags": names(seccomp::FLAGS),
                "supportedFlags": names(seccomp::FLAGS),
            },
            "apparmor": enabled(true),
            "selinux": enabled(true),
            "intelRdt": enabled(false),
            "memoryPolicy": {"modes": names(linux::MEMORY_MODES), "flags": names(linux::MEMORY_FLAGS)},
            "mountExtensions": {"idmap": enabled(true)},
            "netDevices": enabled(true),
        },
        "annotations": {
            "org.opencontainers.runc.checkpoint.enabled": "false",
            "sortie.version": env!("CARGO_PKG_VERSION"),
            "sortie.unsupported": "checkpoint, restore, vm, linux.intelRdt, linux.personality.flags, \
                linux.resources.blockIO.leafWeight, SCHED_ISO",
        },
    });
    print(format_args!("{features:#}"))
}

pub fn spec(bundle: &Path, rootless: bool) -> Result {
    let path = bundle.join("config.json");
    let text = format!("{:#}\n", config(rootless));
    match File::create_new(&path).and_then(|mut file| file.write_all(text.as_bytes())) {
        Err(error) if error.kind() == ErrorKind::AlreadyExists => {
            refuse(format!("File {} exists. Remove it first", path.display()))
        }
        written => written.map_err(cannot(format_args!("write {path:?}"))),
    }
}

fn words(text: &str) -> Vec<&str> {
    text.split_whitespace().collect()
}

fn mounts(rootless: bool) -> Value {
    let mount = |kind: &str, destination: &str, options: &str| json!({"destination": destination, "type": kind, "source": kind, "options": words(options)});
    let terminals = "nosuid noexec newinstance ptmxmode=0666 mode=0620";
    let mut sys = mount("sysfs", "/sys", "nosuid noexec nodev ro");
    if rootless {
        sys = mount("none", "/sys", "rbind nosuid noexec nodev ro");
        sys["source"] = "/sys".into();
    }
    json!([
        mount("proc", "/proc", ""),
        mount("tmpfs", "/dev", "nosuid strictatime mode=755 size=65536k"),
        mount(
            "devpts",
            "/dev/pts",
            &format!("{terminals} {}", if rootless { "" } else { "gid=5" })
        ),
        mount(
            "tmpfs",
            "/dev/shm",
            "nosuid noexec nodev mode=1777 size=65536k"
        ),
        mount("mqueue", "/dev/mqueue", "nosuid noexec nodev"),
        sys,
        mount(
            "cgroup",
            "/sys/fs/cgroup",
            "nosuid noexec nodev relatime ro"
        ),
    ])
}

fn config(rootless: bool) -> Value {
    let capabilities = words("CAP_AUDIT_WRITE CAP_KILL CAP_NET_BIND_SERVICE");
    let namespaces = [
        "pid",
        "ipc",
        "uts",
        "mount",
        "cgroup",
        if rootless { "user" } else { "network" },
    ];
    let mut linux = json!({
        "namespaces": namespaces.map(|kind| json!({"type": kind})),
        "maskedPaths": words("/proc/acpi /proc/asound /proc/kcore /proc/keys /proc/latency_stats \
            /proc/sched_debug /proc/scsi /proc/timer_list /proc/timer_stats /sys/firmware"),
        "readonlyPaths": words("/proc/bus /proc/fs /proc/irq /proc/sys /proc/sysrq-trigger"),
    });
    if rootless {
        let root_is = |id: u32| json!([{"containerID": 0, "hostID": id, "size": 1}]);
        linux["uidMappings"] = root_is(geteuid().as_raw());
        linux["gidMappings"] = root_is(getegid().as_raw());
    } else {
        linux["resources"] = json!({"devices": [{"allow": false, "access": "rwm"}]});
    }
    json!({
        "ociVersion": OCI_VERSION,
        "hostname": "sortie",
        "root": {"path": "rootfs", "readonly": true},
        "process": {
            "terminal": true,
            "user": {"uid": 0, "gid": 0},
            "args": ["sh"],
            "env": ["PATH=/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin", "TERM=xterm"],
            "cwd": "/",
            "capabilities": {"bounding": capabilities, "effective": capabilities, "permitted": capabilities},
            "rlimits": [{"type": "RLIMIT_NOFILE", "hard": 1024, "soft": 1024}],
            "noNewPrivileges": true,
        },
        "mounts": mounts(rootless),
        "linux": linux,
    })
}
