//! The hooks of a bundle. Each gets the container's state on its stdin.

use std::{
    ffi::OsString,
    fs::File,
    io::{self, Seek, Write},
    os::unix::fs::FileExt,
    sync::Arc,
    time::Duration,
};

use rustix::fs::{MemfdFlags, memfd_create};

use super::{
    Error, Result, cannot,
    container::{Container, Status},
    exec, refuse,
};
use crate::{
    spawn::{self, Options, Plan},
    spec::{
        Exit, Signal,
        blueprint::{Blueprint, Capabilities, Membership, Namespace, Process},
        bundle::{Bundle, Hook, Hooks},
        capability,
    },
};

/// How much of the end of a failed hook's output goes into the error.
const QUOTED_BYTES: u64 = 2048;

/// In the order of [`Hooks::by_name`].
#[derive(Clone, Copy, PartialEq)]
pub enum Phase {
    Prestart,
    CreateRuntime,
    CreateContainer,
    StartContainer,
    Poststart,
    Poststop,
}

/// Runs them in order, up to the first that fails.
pub async fn run(container: &Container, bundle: &Bundle, phase: Phase) -> Result {
    let inside = matches!(phase, Phase::CreateContainer | Phase::StartContainer);
    run_each(container, &bundle.hooks, phase, inside.then_some(bundle)).await
}

pub async fn run_poststop(container: &Container, hooks: &Hooks) -> Result {
    run_each(container, hooks, Phase::Poststop, None).await
}

/// `inside` is given for hooks that run in the container's namespaces.
async fn run_each(
    container: &Container,
    hooks: &Hooks,
    phase: Phase,
    inside: Option<&Bundle>,
) -> Result {
    let (name, hooks) = hooks.by_name()[phase as usize];
    for (index, hook) in hooks.iter().enumerate() {
        let ran = run_one(container, hook, phase, inside).await;
        ran.map_err(|error| Error(format!("error running {name} hook #{index}: {error}")))?;
    }
    Ok(())
}

async fn run_one(
    container: &Container,
    hook: &Hook,
    phase: Phase,
    inside: Option<&Bundle>,
) -> Result {
    let mut state = container.state(match phase {
        Phase::StartContainer => Status::Created,
        Phase::Poststart => Status::Running,
        Phase::Poststop => Status::Stopped,
        _ => Status::Creating,
    });
    let pids = inside.and_then(|bundle| bundle.blueprint.namespaces.get(&Namespace::Pid));
    if pids == Some(&Membership::New) {
        state["pid"] = 1.into();
    }
    let streams = || io::Result::Ok([in_memory(&state.to_string())?, in_memory("")?]);
    let streams = streams().map_err(cannot("create its streams"))?;
    let [input, output] = streams.map(|file| Arc::new(file.into()));
    let options = Options {
        stdio: [input, Arc::clone(&output), Arc::clone(&output)].map(Some),
        die_with_parent: true,
        ..Options::default()
    };
    let plan = match inside {
        Some(bundle) => plan_inside(container, bundle, hook, phase, options).await?,
        None => Plan::host_program(
            hook.path.as_ref(),
            &arguments(hook),
            &host_environment(hook),
            &options,
        )?,
    };
    let child = spawn::spawn(plan).await?;
    let limit = hook
        .timeout
        .map_or(Duration::MAX, |seconds| Duration::from_secs(seconds.into()));
    let Ok(exit) = tokio::time::timeout(limit, child.wait()).await else {
        let _ = child.signal(Signal::KILL);
        return refuse(format!(
            "hook ran past specified timeout of {}s",
            limit.as_secs()
        ));
    };
    let end = match exit.map_err(cannot("wait for it"))? {
        Exit::Code(0) => return Ok(()),
        Exit::Code(code) => format!("exit status {code}"),
        Exit::Signal(signal) => format!("signal {signal}"),
    };
    let output = output.try_clone().and_then(|output| tail(output.into()));
    refuse(format!(
        "{end}, output: {}",
        output.unwrap_or_default().trim()
    ))
}

fn in_memory(content: &str) -> io::Result<File> {
    let mut file = File::from(memfd_create("hook", MemfdFlags::CLOEXEC)?);
    file.write_all(content.as_bytes())?;
    file.rewind().map(|()| file)
}

fn tail(file: File) -> io::Result<String> {
    let mut bytes = [0; QUOTED_BYTES as usize];
    let count = file.read_at(
        &mut bytes,
        file.metadata()?.len().saturating_sub(QUOTED_BYTES),
    )?;
    Ok(String::from_utf8_lossy(&bytes[..count]).into_owned())
}

fn arguments(hook: &Hook) -> Vec<String> {
    if hook.args.is_empty() {
        return vec![hook.path.to_string_lossy().into_owned()];
    }
    hook.args.clone()
}

/// As under runc, a hook with no environment of its own has the runtime's.
fn host_environment(hook: &Hook) -> Vec<OsString> {
    if !hook.env.is_empty() {
        return hook.env.iter().map(OsString::from).collect();
    }
    std::env::vars_os()
        .map(|(key, value)| [key, value].join("=".as_ref()))
        .collect()
}

async fn plan_inside(
    container: &Container,
    bundle: &Bundle,
    hook: &Hook,
    phase: Phase,
    mut options: Options,
) -> Result<Plan> {
    let mut blueprint = exec::join(container, bundle, &mut options).await?;
    options.program = Some(hook.path.clone());
    options.placement = container.cgroup()?.placement()?;
    blueprint.process = match phase {
        Phase::StartContainer => restricted(bundle, hook)?,
        _ => privileged(container, hook),
    };
    if phase == Phase::CreateContainer {
        blueprint = Blueprint {
            process: blueprint.process,
            ..Blueprint::default()
        };
    }
    Ok(Plan::compile(&blueprint, &options)?)
}

/// It sees the host's files and the container's mounts, and starts in the root.
fn privileged(container: &Container, hook: &Hook) -> Process {
    let all = capability::ALL;
    let environment = host_environment(hook).into_iter();
    Process {
        args: arguments(hook),
        env: environment
            .filter_map(|entry| entry.into_string().ok())
            .collect(),
        cwd: container.record.rootfs.clone(),
        capabilities: Capabilities {
            bounding: all,
            effective: all,
            permitted: all,
            ..Capabilities::default()
        },
        ..Process::default()
    }
}

/// It is the container's own program, so it may do no more than the container.
fn restricted(bundle: &Bundle, hook: &Hook) -> Result<Process> {
    let mut process = Process {
        args: arguments(hook),
        terminal: None,
        ..bundle.blueprint.process.clone()
    };
    super::process::complete(&mut process, bundle)?;
    if !hook.env.is_empty() {
        process.env = hook.env.clone();
    }
    Ok(process)
}
