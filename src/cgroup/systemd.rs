//! Asks systemd for a transient scope whose cgroup is delegated to the caller.

use std::{
    path::{Path, PathBuf},
    time::Duration,
};

use tokio::time::{Instant, sleep};

use super::{discover::is_host_root, file, mounts};
use crate::{
    spawn::{Helper, HelperError},
    spec::{Exit, Failure, Stage},
};

const DEADLINE: Duration = Duration::from_secs(30);
const BUS_VARIABLES: [&str; 3] = [
    "DBUS_SYSTEM_BUS_ADDRESS",
    "DBUS_SESSION_BUS_ADDRESS",
    "XDG_RUNTIME_DIR",
];

#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error("busctl: {0}")]
    Helper(#[from] HelperError),
    /// What busctl said. It does not tell the error's name.
    #[error("busctl: {0}")]
    Refused(String),
    #[error("its process has ended")]
    ProcessEnded,
    #[error("the process was not moved in {DEADLINE:?}; see journalctl")]
    NotMoved,
    #[error("systemd did not stop it in {DEADLINE:?}; see journalctl")]
    NotStopped,
}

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
    pub async fn start(&self, pid: i32) -> Result<PathBuf, Error> {
        let process = pid.to_string();
        let mut properties = vec![
            vec!["PIDs", "au", "1", &process],
            vec!["Delegate", "b", "true"],
            // The default is a share of `pid_max`, which thousands of containers would exceed.
            vec!["TasksMax", "t", "18446744073709551615"],
            // Else a shutdown stops the scope at once, before whoever manages its containers.
            vec!["DefaultDependencies", "b", "false"],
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
        let start = [&head[..], &properties.concat(), &["0"]].concat();
        match call(&start).await {
            // A unit that has failed keeps its name until it is reset.
            Err(Error::Refused(_)) if reset(&self.unit).await.is_ok() => call(&start).await?,
            started => started?,
        };
        self.await_arrival(pid).await
    }

    /// The call only queues a job.
    async fn await_arrival(&self, pid: i32) -> Result<PathBuf, Error> {
        let listing = PathBuf::from(format!("/proc/{pid}/cgroup"));
        let deadline = Instant::now() + DEADLINE;
        while Instant::now() < deadline {
            let cgroups = file::read(&listing)
                .await
                .map_err(|_| Error::ProcessEnded)?;
            let mut paths = mounts::lines(&cgroups).map(|(_, path)| path);
            if let Some(path) = paths.find(|path| path.ends_with(&self.unit)) {
                return Ok(path.to_owned());
            }
            sleep(Duration::from_millis(1)).await;
        }
        Err(Error::NotMoved)
    }
}

/// Moves this process into a scope of its own and returns that directory. The scope is in the
/// slice of `own`, so the slice's limits still hold.
pub async fn delegate(own: &Path, mount: &Path) -> Result<PathBuf, Error> {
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

/// Returns once the unit's name is free again.
pub async fn stop(unit: &str) -> Result<(), Error> {
    // systemd ends an empty scope by itself, and then does not know it.
    let Ok(reply) = call(&["StopUnit", "ss", unit, "replace"]).await else {
        return Ok(());
    };
    // The reply is the path of a job: `o "/org/freedesktop/systemd1/job/7"`.
    let job = reply.rsplit('/').next().unwrap_or_default();
    let job = job.trim_end().trim_end_matches('"');
    let deadline = Instant::now() + DEADLINE;
    while call(&["GetJob", "u", job]).await.is_ok() {
        if Instant::now() > deadline {
            return Err(Error::NotStopped);
        }
        sleep(Duration::from_millis(10)).await;
    }
    Ok(())
}

async fn reset(unit: &str) -> Result<(), Error> {
    call(&["ResetFailedUnit", "s", unit]).await.map(drop)
}

/// Returns the reply as busctl prints it.
async fn call(method: &[&str]) -> Result<String, Error> {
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
    let output = helper.run().await?;
    if output.exit == Exit::Code(0) {
        return Ok(String::from_utf8_lossy(&output.stdout).into_owned());
    }
    let complaint = String::from_utf8_lossy(&output.stderr);
    let first_line = complaint.lines().next().unwrap_or("it failed");
    Err(Error::Refused(first_line.to_owned()))
}
