//! `exec`: a further process in the namespaces and the cgroup of a container.

use std::path::{Path, PathBuf};

use clap::Args;
use rustix::thread::{CpuSet, sched_getaffinity, sched_setaffinity};

use super::{
    Error, Result,
    arguments::Connections,
    cannot, cgroups,
    container::{Container, Status},
    foreground, log, refuse,
    streams::Streams,
};
use crate::{
    rootfs,
    spawn::{Abort, Signals},
    spec::{
        Signal,
        blueprint::{Process, TerminalSize},
        bundle::{self, Bundle, ExecAffinity, ProcessConfig},
        capability, from_json, text,
    },
};

const STOPPED: &str = "cannot exec in a stopped container";

#[derive(Args)]
pub struct Exec {
    #[command(flatten)]
    connections: Connections,
    /// A process.json, in place of the command and the flags that describe it
    #[arg(short, long, value_name = "PATH")]
    process: Option<PathBuf>,
    /// Exit once the command runs
    #[arg(short, long)]
    detach: bool,
    /// The working directory in the container
    #[arg(long, value_name = "DIR")]
    cwd: Option<PathBuf>,
    /// Set a variable
    #[arg(short, long, value_name = "KEY=VALUE")]
    env: Vec<String>,
    /// Give the command a terminal
    #[arg(short, long)]
    tty: bool,
    /// Run as this user
    #[arg(short, long, value_name = "UID[:GID]")]
    user: Option<String>,
    /// Add a supplementary group
    #[arg(short = 'g', long, value_name = "GID")]
    additional_gids: Vec<u32>,
    /// The SELinux label
    #[arg(long, value_name = "LABEL")]
    process_label: Option<String>,
    /// The AppArmor profile
    #[arg(long, value_name = "PROFILE")]
    apparmor: Option<String>,
    /// Set no_new_privs
    #[arg(long)]
    no_new_privs: bool,
    /// Add a capability
    #[arg(short, long, value_name = "NAME", value_parser = capability::parse)]
    cap: Vec<u64>,
    /// Start in a cgroup below the container's
    #[arg(long, value_name = "[CONTROLLERS:]PATH")]
    cgroup: Vec<String>,
    /// In a paused container, wait for `resume`
    #[arg(long)]
    ignore_paused: bool,
    /// The container, then the command
    #[arg(required = true, trailing_var_arg = true, value_name = "ID [COMMAND]")]
    pub words: Vec<String>,
}

pub async fn run(container: &Container, exec: Exec, signals: &Signals) -> Result<u8> {
    match container.status().await? {
        Status::Paused if !exec.ignore_paused => {
            return refuse("cannot exec in a paused container (use --ignore-paused to override)");
        }
        Status::Stopped => return refuse(STOPPED),
        _ => {}
    }
    let bundle = container.bundle()?;
    let (mut command, affinity) = match &exec.process {
        Some(path) => from_file(path, &bundle)?,
        None => (
            exec.process(&bundle.blueprint.process)?,
            bundle.exec_affinity.clone(),
        ),
    };
    command.cpu_affinity = Some(affinity.last).filter(|cpus| !cpus.is_empty());
    rootfs::confine(&mut command, &bundle)?.inspect(|it| log::warn(it));
    rootfs::add_home(&mut command, bundle.root());
    let mut streams = Streams::open(&exec.connections, &mut command, exec.detach)?;
    streams.hand_pipes_to(&bundle.blueprint, command.uid);
    let mut options = streams.options();
    let Some(running) = container.running(&bundle).await? else {
        return refuse(STOPPED);
    };
    let first = running.child().pid();
    options.placement =
        cgroups::placement_for_exec(&container.cgroup()?, &exec.cgroup, first).await?;
    set_own_affinity(&affinity.initial)?;
    let abort = Abort::default();
    let start = async { Ok(running.exec(command, options, false, &abort).await?) };
    let child = foreground::unless_interrupted(start, &abort, signals).await?;
    streams
        .announce(&child)
        .inspect_err(|_| drop(child.signal(Signal::KILL)))?;
    if exec.detach {
        return Ok(0);
    }
    foreground::attend(&child, &streams, signals).await
}

/// What the file leaves out of the container's restrictions still holds.
fn from_file(path: &Path, bundle: &Bundle) -> Result<(Process, ExecAffinity)> {
    let json = text::read_file(path, bundle::MAX_BYTES)?;
    let named = |error| Error(format!("{}: {error}", path.display()));
    let config: ProcessConfig = from_json(json.as_bytes()).map_err(named)?;
    let affinity =
        Some(config.exec_affinity().map_err(named)?).filter(|it| *it != ExecAffinity::default());
    let has_capabilities = config.capabilities.is_some();
    let mut warnings = Vec::new();
    let (given, first) = (
        config.convert(&mut warnings).map_err(named)?,
        bundle.blueprint.process.clone(),
    );
    warnings.iter().for_each(log::warn);
    let process = Process {
        capabilities: if has_capabilities {
            given.capabilities
        } else {
            first.capabilities
        },
        rlimits: if given.rlimits.is_empty() {
            first.rlimits
        } else {
            given.rlimits
        },
        umask: given.umask.or(first.umask),
        oom_score_adj: given.oom_score_adj.or(first.oom_score_adj),
        apparmor_profile: given.apparmor_profile.or(first.apparmor_profile),
        selinux_label: given.selinux_label.or(first.selinux_label),
        scheduler: given.scheduler.or(first.scheduler),
        io_priority: given.io_priority.or(first.io_priority),
        personality: first.personality,
        memory_policy: first.memory_policy,
        ..given
    };
    Ok((
        process,
        affinity.unwrap_or_else(|| bundle.exec_affinity.clone()),
    ))
}

impl Exec {
    /// The container's own process, changed by the flags.
    fn process(&self, first: &Process) -> Result<Process> {
        let mut process = first.clone();
        process.args = match &self.words[1..] {
            [dashes, command @ ..] if dashes == "--" => command.to_vec(),
            command => command.to_vec(),
        };
        if process.args.is_empty() {
            return refuse("exec args cannot be empty: give a command or --process");
        }
        process.env = ProcessConfig::environment([&first.env[..], &self.env].concat())?;
        process.cwd = self.cwd.clone().unwrap_or(process.cwd);
        if !process.cwd.is_absolute() {
            return refuse("--cwd must be an absolute path");
        }
        process.terminal = self.tty.then(TerminalSize::default);
        if let Some(user) = &self.user {
            let number = |text: &str| {
                text.parse().map_err(|_| {
                    Error(format!(
                        "--user {user:?} must be UID or UID:GID, in numbers"
                    ))
                })
            };
            (process.uid, process.gid) = match user.split_once(':') {
                Some((uid, gid)) => (number(uid)?, number(gid)?),
                None => (number(user)?, process.gid),
            };
        }
        process.groups.extend(&self.additional_gids);
        process.selinux_label = self.process_label.clone().or(process.selinux_label);
        process.apparmor_profile = self.apparmor.clone().or(process.apparmor_profile);
        process.no_new_privileges |= self.no_new_privs;
        let (added, sets) = (
            self.cap.iter().fold(0, |all, one| all | one),
            &mut process.capabilities,
        );
        sets.bounding |= added;
        sets.effective |= added;
        sets.permitted |= added;
        sets.ambient |= added & sets.inheritable;
        Ok(process)
    }
}

/// The new process inherits it, and has it until it joins the cgroup.
fn set_own_affinity(cpus: &[u32]) -> Result {
    if cpus.is_empty() {
        return Ok(());
    }
    let mut set = CpuSet::new();
    for cpu in cpus
        .iter()
        .map(|cpu| *cpu as usize)
        .filter(|cpu| *cpu < CpuSet::MAX_CPU)
    {
        set.set(cpu);
    }
    let set = sched_setaffinity(None, &set).and_then(|()| sched_getaffinity(None));
    let set = set.map_err(cannot("set process.execCPUAffinity.initial"))?;
    let mask = (0..128)
        .filter(|cpu| set.is_set(*cpu))
        .fold(0u128, |mask, cpu| mask | 1 << cpu);
    log::debug(format_args!("affinity: {mask:#x}"));
    Ok(())
}
