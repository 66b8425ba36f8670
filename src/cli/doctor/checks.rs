//! What the host supports. A message that is not good news ends with the remedy.

use std::{fmt, sync::Arc, time::Duration};

use serde::Serialize;

use super::{leaks::is_dead, sysctl};
use crate::{
    cgroup::{Controller, Parent},
    cli::{Result, print, run},
    engine::{self, Setup},
    journal::{Directory, EngineName, Lookup, Role},
    network,
    ring::Unavailable,
    spec::{Failure, Id, Limits, Span, Spec, Stdin},
};

const OLDEST_KERNEL: [u32; 2] = [6, 1];
const LITTLE_SPACE: u64 = 256 << 20;

#[derive(Clone, Copy, PartialEq, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum Level {
    Ok,
    /// Some feature is missing.
    Warning,
    /// No container can run.
    Failed,
}

impl fmt::Display for Level {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        self.serialize(f)
    }
}

#[derive(Serialize)]
pub struct Check {
    pub name: &'static str,
    pub level: Level,
    pub message: String,
}

impl Level {
    fn of(self, name: &'static str, message: impl ToString) -> Check {
        let level = self;
        let message = message.to_string();
        Check {
            name,
            level,
            message,
        }
    }
}

fn is_root() -> bool {
    rustix::process::geteuid().is_root()
}

pub fn kernel() -> Check {
    let system = rustix::system::uname();
    let release = system.release().to_string_lossy();
    let version = release
        .split(['.', '-'])
        .map_while(|part| part.parse::<u32>().ok());
    match version.ge(OLDEST_KERNEL) {
        true => Level::Ok.of("kernel", format!("Linux {release}")),
        false => Level::Failed.of(
            "kernel",
            format!("Linux {release}: upgrade to 6.1 or later"),
        ),
    }
}

pub fn io_uring(used: std::result::Result<(), Unavailable>) -> Check {
    match used {
        Ok(()) => Level::Ok.of("io_uring", "has every operation that sortie uses"),
        Err(error) => Level::Failed.of("io_uring", error),
    }
}

pub fn directory(opened: &Result<Directory>) -> Check {
    let path = match opened {
        Ok(directory) => directory.path(),
        Err(error) => return Level::Failed.of("directory", error),
    };
    let free = rustix::fs::statvfs(path).map_or(0, |found| found.f_bavail * found.f_frsize);
    let message = format!("{}, with {} free", path.display(), print::bytes(free));
    match free {
        LITTLE_SPACE.. => Level::Ok.of("directory", message),
        _ => Level::Warning.of(
            "directory",
            message + ": make room, as with sortie rm --all",
        ),
    }
}

pub fn cgroups(found: &std::result::Result<Parent, Failure>) -> Check {
    let parent = match found {
        Ok(parent) => parent,
        Err(failure) => return Level::Failed.of("cgroups", &failure.message),
    };
    let limits = [
        (Controller::Memory, "--memory"),
        (Controller::Cpu, "--cpus"),
        (Controller::Pids, "--pids-limit"),
    ];
    let mut refusals = limits
        .iter()
        .filter_map(|(needed, flag)| parent.require(*needed, flag).err());
    let names: Vec<_> = parent
        .controllers()
        .iter()
        .map(ToString::to_string)
        .collect();
    match refusals.next() {
        Some(refusal) => Level::Warning.of("cgroups", refusal.message),
        None => Level::Ok.of("cgroups", format!("{}: {}", parent.mode(), names.join(" "))),
    }
}

pub fn user_namespaces() -> Check {
    const NAME: &str = "user namespaces";
    let level = if is_root() {
        Level::Warning
    } else {
        Level::Failed
    };
    if sysctl("user.max_user_namespaces").unwrap_or(0) == 0 {
        return level.of(NAME, "off: raise the sysctl user.max_user_namespaces");
    }
    let switches = [
        ("kernel.unprivileged_userns_clone", 1),
        ("kernel.apparmor_restrict_unprivileged_userns", 0),
    ];
    match switches
        .iter()
        .find(|(name, open)| sysctl(name).is_some_and(|value| value != *open))
    {
        Some((name, open)) => level.of(
            NAME,
            format!("only for root: for other users run sysctl {name}={open}"),
        ),
        None => Level::Ok.of(NAME, "open to every user"),
    }
}

pub fn bridge(directory: &Directory, settings: &network::Settings) -> Check {
    const NAME: &str = "bridge networks";
    match network::probe_bridges() {
        _ if !is_root() => Level::Warning.of(NAME, "they need root: use --network none or host"),
        Ok(()) => match network::Networks::new(directory.path(), settings).troubles() {
            Ok(troubles) if troubles.is_empty() => {
                Level::Ok.of(NAME, "the kernel has bridges, veth and nftables")
            }
            Ok(troubles) => Level::Warning.of(NAME, troubles.join("; ")),
            Err(error) => Level::Warning.of(NAME, error),
        },
        Err(failure) => Level::Warning.of(
            NAME,
            failure.message
                + ": load the modules bridge, veth and nf_tables, or use --network none or host",
        ),
    }
}

/// What needs the operator, and is not for `--repair` to throw away.
pub fn records(directory: &Directory) -> Vec<Check> {
    let engines = directory.engines().unwrap_or_default();
    let dead = engines
        .iter()
        .filter(|name| name.role() == Role::Server && is_dead(directory, name));
    let dead = dead.map(|name| {
        format!("engine {name} is not running: start sortie serve, which adopts its containers")
    });
    let stored = directory.scan().into_iter().flatten();
    let damaged = stored.filter_map(|(id, found)| match found {
        Ok(Lookup::Damaged(reason)) => Some(format!("{reason}; sortie rm {id} removes it")),
        _ => None,
    });
    dead.chain(damaged)
        .map(|message| Level::Warning.of("records", message))
        .collect()
}

/// The proof of all the rest: a default container.
pub async fn launch(directory: Directory, settings: engine::Settings, cgroups: Parent) -> Check {
    let spec = Arc::new(Spec {
        command: vec!["true".into()],
        stdin: Some(Stdin::Content(crate::spec::Content::Text(String::new()))),
        limits: Limits {
            time: Some(Span(Duration::from_secs(60))),
            ..Limits::default()
        },
        ..Spec::default()
    });
    let name = EngineName::generate(Role::Foreground);
    let setup = Setup {
        directory,
        name,
        settings,
        cgroups,
    };
    match run::embedded(setup, &Id::generate(), &spec).await {
        Ok(status) if status.exit_code == Some(0) => Level::Ok.of("launch", "a container ran"),
        Ok(status) => match status.error {
            Some(failure) => Level::Failed.of("launch", failure),
            None => Level::Failed.of(
                "launch",
                "`true` did not exit 0: try sortie run --json true",
            ),
        },
        Err(error) => Level::Failed.of("launch", error),
    }
}
