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
use serde_json::Value;

use super::{Extras, Status};
use crate::{
    cgroup::Cgroup,
    launch::running::enter,
    spawn::{self, Child, Leashed, Options, Plan},
    spec::{
        Exit, Failure, Stage,
        blueprint::{Capabilities, Namespace, Process},
        bundle::{Bundle, Hook},
        capability,
    },
};

/// How much of the end of a failed hook's output goes into the error.
const QUOTED_BYTES: u64 = 2048;

/// In the order of [`Hooks::by_name`](crate::spec::bundle::Hooks::by_name).
#[derive(Clone, Copy, PartialEq)]
pub enum Phase {
    Prestart,
    CreateRuntime,
    CreateContainer,
    StartContainer,
    Poststart,
}

impl Extras {
    /// Runs them in order, up to the first that fails. `first` is the container's process.
    pub async fn run_hooks(
        &self,
        phase: Phase,
        bundle: &Bundle,
        first: &Child,
        cgroup: &Cgroup,
    ) -> Result<(), Failure> {
        let (name, hooks) = bundle.hooks.by_name()[phase as usize];
        let inside = matches!(phase, Phase::CreateContainer | Phase::StartContainer);
        let pid = if inside && bundle.blueprint.makes(Namespace::Pid) {
            1
        } else {
            first.pid()
        };
        let status = match phase {
            Phase::StartContainer => Status::Created,
            Phase::Poststart => Status::Running,
            _ => Status::Creating,
        };
        for (index, hook) in hooks.iter().enumerate() {
            let plan = |mut options: Options| {
                let (extras, process) = match phase {
                    Phase::StartContainer => (Some(self), restricted(bundle, hook)),
                    Phase::CreateContainer => (None, privileged(bundle, hook)),
                    _ => return self.on_host(hook, options),
                };
                options.program = Some(hook.path.clone());
                options.placement = cgroup.placement()?;
                Plan::compile(&enter(first, extras, process, &mut options)?, &options)
            };
            run(hook, self.state(status, Some(pid)), plan)
                .await
                .map_err(named(name, index))?;
        }
        Ok(())
    }

    /// Runs them all. One that fails is only worth a warning.
    pub async fn run_poststop(&self) -> Vec<Failure> {
        let mut failures = Vec::new();
        for (index, hook) in self.poststop.iter().enumerate() {
            let ran = run(hook, self.state(Status::Stopped, None), |options| {
                self.on_host(hook, options)
            });
            failures.extend(ran.await.map_err(named("poststop", index)).err());
        }
        failures
    }

    fn on_host(&self, hook: &Hook, options: Options) -> Result<Plan, Failure> {
        let options = Options {
            directory: Some(self.bundle.clone()),
            ..options
        };
        Plan::host_program(
            hook.path.as_ref(),
            &arguments(hook),
            &host_environment(hook),
            &options,
        )
    }
}

/// The wording is that of runc.
fn named(name: &str, index: usize) -> impl FnOnce(Failure) -> Failure {
    move |failure| {
        Failure::new(
            Stage::Starting,
            format!("error running {name} hook #{index}: {}", failure.message),
        )
    }
}

async fn run(
    hook: &Hook,
    state: Value,
    plan: impl FnOnce(Options) -> Result<Plan, Failure>,
) -> Result<(), Failure> {
    let streams = || io::Result::Ok([in_memory(&state.to_string())?, in_memory("")?]);
    let streams = streams().map_err(Stage::Starting.cannot("create its streams"))?;
    let [input, output] = streams.map(|file| Arc::new(file.into()));
    let plan = plan(Options {
        stdio: [input, Arc::clone(&output), Arc::clone(&output)].map(Some),
        die_with_parent: true,
        ..Options::default()
    })?;
    let child = Leashed::new(spawn::spawn(plan).await?);
    let limit = (hook.timeout).map_or(Duration::MAX, |seconds| Duration::from_secs(seconds.into()));
    let failed = |message| Err(Failure::new(Stage::Starting, message));
    let Ok(exit) = tokio::time::timeout(limit, child.wait()).await else {
        return failed(format!(
            "hook ran past specified timeout of {}s",
            limit.as_secs()
        ));
    };
    let end = match exit.map_err(Stage::Starting.cannot("wait for it"))? {
        Exit::Code(0) => return Ok(()),
        Exit::Code(code) => format!("exit status {code}"),
        Exit::Signal(signal) => format!("signal {signal}"),
    };
    let output = output.try_clone().and_then(|output| tail(output.into()));
    failed(format!(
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

/// It sees the host's files and the container's mounts, and starts in the root.
fn privileged(bundle: &Bundle, hook: &Hook) -> Process {
    let all = capability::ALL;
    Process {
        args: arguments(hook),
        env: host_environment(hook)
            .into_iter()
            .filter_map(|entry| entry.into_string().ok())
            .collect(),
        cwd: bundle.root().into(),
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
fn restricted(bundle: &Bundle, hook: &Hook) -> Process {
    let own = bundle.blueprint.process.clone();
    let env = if hook.env.is_empty() {
        own.env
    } else {
        hook.env.clone()
    };
    Process {
        args: arguments(hook),
        terminal: None,
        env,
        ..own
    }
}
