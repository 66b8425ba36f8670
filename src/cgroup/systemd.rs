//! Asks systemd for a transient scope whose cgroup is delegated to the caller.

use std::{
    path::{Path, PathBuf},
    time::Duration,
};

use tokio::time::{Instant, sleep};

use super::{discover::is_host_root, file, mounts};
use crate::{
    spawn::Helper,
    spec::{Exit, Failure, Stage},
};

const DEADLINE: Duration = Duration::from_secs(30);
const BUS_VARIABLES: [&str; 3] = [
    "DBUS_SYSTEM_BUS_ADDRESS",
    "DBUS_SESSION_BUS_ADDRESS",
    "XDG_RUNTIME_DIR",
];

#[derive(Debug, PartialEq)]
pub struct Scope {
    pub unit: String,
    /// The manager's default if `None`.
    pub slice: Option<String>,
}

impl Scope {
    /// From `slice:prefix:name`.
    pub fn parse(text: &str) -> Result<Self, Failure> {
        let is_plain = |c: char| c.is_ascii_alphanumeric() || ":-_.\\@".contains(c);
        match text.split(':').collect::<Vec<_>>()[..] {
            [slice, prefix, name] if text.chars().all(is_plain) && !name.is_empty() => Ok(Self {
                unit: match prefix {
                    "" => format!("{name}.scope"),
                    _ => format!("{prefix}-{name}.scope"),
                },
                slice: (!slice.is_empty()).then(|| slice.to_owned()),
            }),
            _ => Err(Failure::new(
                Stage::Validating,
                format!(
                    "expected cgroupsPath to be of format \"slice:prefix:name\" for systemd \
                     cgroups, got {text:?} instead"
                ),
            )),
        }
    }

    /// Starts it around `pid`, and returns its cgroup's path from the root of the hierarchy.
    pub async fn start(&self, pid: i32) -> Result<PathBuf, String> {
        let process = pid.to_string();
        let mut properties = vec![
            vec!["PIDs", "au", "1", &process],
            vec!["Delegate", "b", "true"],
            // The default is a share of `pid_max`, which thousands of containers would exceed.
            vec!["TasksMax", "t", "18446744073709551615"],
            vec!["CollectMode", "s", "inactive-or-failed"],
            vec!["Description", "s", "sortie containers"],
        ];
        properties.extend(self.slice.iter().map(|slice| vec!["Slice", "s", slice]));
        let count = properties.len().to_string();
        let head = [
            "StartTransientUnit",
            "ssa(sv)a(sa(sv))",
            &self.unit,
            "fail",
            &count,
        ];
        call(&[&head[..], &properties.concat(), &["0"]].concat()).await?;
        self.await_arrival(pid).await
    }

    /// The call only queues a job.
    async fn await_arrival(&self, pid: i32) -> Result<PathBuf, String> {
        let listing = PathBuf::from(format!("/proc/{pid}/cgroup"));
        let deadline = Instant::now() + DEADLINE;
        while Instant::now() < deadline {
            let cgroups = file::read(&listing)
                .await
                .map_err(|_| "its process has ended")?;
            let mut paths = mounts::lines(&cgroups).map(|(_, path)| path);
            if let Some(path) = paths.find(|path| path.ends_with(&self.unit)) {
                return Ok(path.to_owned());
            }
            sleep(Duration::from_millis(1)).await;
        }
        Err(format!(
            "the process was not moved in {DEADLINE:?}; see journalctl"
        ))
    }
}

/// Moves this process into a scope of its own and returns that directory. The scope is in the
/// slice of `own`, so the slice's limits still hold.
pub async fn delegate(own: &Path, mount: &Path) -> Result<PathBuf, String> {
    let pid = rustix::process::getpid().as_raw_pid();
    let scope = Scope {
        unit: format!("sortie-{pid}-{:08x}.scope", fastrand::u32(..)),
        slice: slice_of(own, !is_host_root()),
    };
    let path = scope.start(pid).await?;
    Ok(mount.join(path.strip_prefix("/").unwrap_or(&path)))
}

/// The innermost slice that the system's manager, or the user's, has around `cgroup`.
pub fn slice_of(cgroup: &Path, of_user: bool) -> Option<String> {
    let names: Vec<_> = cgroup.iter().filter_map(|name| name.to_str()).collect();
    let manager = names.iter().position(|name| name.starts_with("user@"));
    let (system, user) = names.split_at(manager.unwrap_or(names.len()));
    let names = if of_user { user } else { system };
    let slice = names.iter().rfind(|name| name.ends_with(".slice"))?;
    Some((*slice).to_owned())
}

/// systemd ends an empty scope by itself, so a failure means nothing.
pub async fn stop(unit: &str) {
    let _ = call(&["StopUnit", "ss", unit, "replace"]).await;
}

async fn call(method: &[&str]) -> Result<(), String> {
    let bus = if is_host_root() { "--system" } else { "--user" };
    let manager = [
        "org.freedesktop.systemd1",
        "/org/freedesktop/systemd1",
        "org.freedesktop.systemd1.Manager",
    ];
    let args = [&[bus, "--", "call"], &manager, method].concat();
    let inherit = |key: &str| Some((key.into(), std::env::var_os(key)?));
    let helper = Helper {
        program: "busctl".into(),
        args: args.into_iter().map(Into::into).collect(),
        env: BUS_VARIABLES.into_iter().filter_map(inherit).collect(),
        deadline: DEADLINE,
        max_output: 64 << 10,
        ..Helper::default()
    };
    let output = helper
        .run()
        .await
        .map_err(|error| format!("busctl: {error}"))?;
    if output.exit == Exit::Code(0) {
        return Ok(());
    }
    let complaint = String::from_utf8_lossy(&output.stderr);
    Err(format!(
        "busctl: {}",
        complaint.lines().next().unwrap_or("it failed")
    ))
}
