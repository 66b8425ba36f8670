//! `sortie run`: one container in the foreground, on an engine inside this process.

use std::{
    convert::Infallible,
    fs::File,
    io::{self, Write},
    os::fd::{AsFd, OwnedFd},
    path::PathBuf,
    process::ExitCode,
    sync::Arc,
    time::Duration,
};

use clap::Args;
use tokio::sync::{mpsc, oneshot};

use super::{Error, Global, Result, flags::SpecFlags, outcome, signals::Signals, sweep, terminal};
use crate::{
    cgroup,
    engine::{self, Engine, Setup, protocol::Command},
    journal::{EngineName, Record, Role},
    launch::{Attached, AttachedTerminal},
    ring, spawn,
    spec::{Failure, Id, Span, Spec, Stage, Status},
};

const CAUGHT: [i32; 8] = [
    libc::SIGTSTP,
    libc::SIGHUP,
    libc::SIGINT,
    libc::SIGQUIT,
    libc::SIGTERM,
    libc::SIGUSR1,
    libc::SIGUSR2,
    libc::SIGALRM,
];

#[derive(Args)]
#[command(after_help = "\
Signals are passed on to the command, a second Ctrl-C kills it, and Ctrl-Z suspends it with sortie.
The exit code is the command's,
128+N for signal N, 124 for a time limit, 125 for sortie's own failure, 126 for a command that
cannot run and 127 for one that is not found.

Examples:
  sortie run echo hello
  sortie run -m 64m --cpus 0.5 --timeout 30s -v ./data:/data:ro wc -l /data/input
  sortie run -it --image alpine --network bridge sh
  sortie run --status-file status.json --collect out.txt:./out.txt sh -c 'date > out.txt'")]
pub struct Run {
    /// Write the final status here, as JSON
    #[arg(long, value_name = "FILE")]
    status_file: Option<PathBuf>,
    /// Hand it to the server and print its id, as `sortie launch` does
    #[arg(short, long, conflicts_with_all = ["status_file", "engine_settings"])]
    detach: bool,
    /// Accepted for Docker's sake: nothing is kept without --keep
    #[arg(long, conflicts_with = "keep")]
    rm: bool,
    #[command(flatten)]
    spec: SpecFlags,
    #[command(flatten)]
    settings: engine::Settings,
}

impl Run {
    pub fn run(self, global: &Global) -> Result<ExitCode> {
        if self.detach {
            return super::client::Command::Launch(self.spec.into()).run(global);
        }
        let cannot_write = |error| {
            let path = self.status_file.clone().unwrap_or_default();
            Error::io(format_args!("cannot write {path:?}"), error)
        };
        // Opened first, so that a wrong path costs no run and no older status is left in it.
        let file = self.status_file.as_ref().map(File::create).transpose();
        let file = file.map_err(cannot_write)?;
        let status = status_of(self.spec, self.settings, global);
        if file.is_some() || global.json {
            let line = serde_json::to_string(&status.redacted())
                .map_err(|error| error.to_string())?
                + "\n";
            if let Some(mut file) = file {
                file.write_all(line.as_bytes()).map_err(cannot_write)?;
            }
            if global.json {
                let _ = io::stderr().write_all(line.as_bytes());
                return Ok(outcome::exit_code(&status).into());
            }
        }
        Ok(outcome::conclude(&status))
    }
}

/// Also what never got as far as an engine has a status.
fn status_of(flags: SpecFlags, settings: engine::Settings, global: &Global) -> Status {
    let id = flags.id().cloned().unwrap_or_else(Id::generate);
    let refused = |spec, stage, error: Error| {
        Status::refused(id.clone(), spec, Failure::new(stage, error.to_string()))
    };
    let spec = match flags.into_spec().and_then(check_alone) {
        Ok(spec) => Arc::new(spec),
        Err(error) => return refused(Arc::default(), Stage::Validating, error),
    };
    // With an init, the program that a container could get hold of is the init's.
    if let Some(Err(error)) = (!spec.has_init()).then(|| spawn::protect_executable(c"sortie")) {
        return refused(
            spec,
            Stage::Queued,
            Error::io("cannot protect sortie's own file", error),
        );
    }
    match ring::block_on(with_engine(&id, &spec, settings, global)) {
        Ok(Ok(status)) => status,
        Ok(Err(error)) => refused(spec, Stage::Queued, error),
        Err(error) => refused(spec, Stage::Queued, error.into()),
    }
}

fn check_alone(spec: Spec) -> Result<Spec> {
    spec.require_no_policy()?;
    match spec.parent {
        Some(_) => Err("parent: run has only one container; use launch or batch".into()),
        // It gets this process's own stdin.
        None => Ok(Spec {
            open_stdin: None,
            ..spec
        }),
    }
}

async fn with_engine(
    id: &Id,
    spec: &Arc<Spec>,
    settings: engine::Settings,
    global: &Global,
) -> Result<Status> {
    let directory = global.directory()?;
    let cgroups = cgroup::Parent::discover(settings.cgroup_parent.as_deref()).await?;
    sweep(&directory).await;
    let setup = Setup {
        directory,
        name: EngineName::generate(Role::Foreground),
        settings,
        cgroups: cgroups.clone(),
    };
    let status = embedded(setup, id, spec).await;
    cgroups.leave().await;
    status
}

/// Runs a container to its end, on this process's streams and with its signals.
pub async fn embedded(setup: Setup, id: &Id, spec: &Arc<Spec>) -> Result<Status> {
    let signals = Signals::catch(&CAUGHT)?;
    let (master, terminal) = oneshot::channel();
    let size = spec.tty.then(|| terminal::size().unwrap_or_default());
    let caller = caller(
        size.map(|size| AttachedTerminal { size, master }),
        spec.keep,
    )
    .map_err(|error| Error::io("cannot pass on the standard streams", error))?;
    let (sender, mut settled) = mpsc::unbounded_channel();
    let on_change = move |record: Record| {
        if record.status.is_settled() {
            let _ = sender.send(record.status);
        }
    };
    let engine = Engine::open_for_one(setup, spec, on_change).await?;
    let status = match engine.launch_attached(id.clone(), spec.clone(), caller) {
        Ok(()) => tokio::select! {
            status = settled.recv() => status.ok_or("the engine gave no result".into()),
            never = forward(signals, &engine, id) => match never {},
            never = attend(terminal) => match never {},
        },
        Err(refusal) => Err(refusal.into()),
    };
    engine.close().await;
    status
}

fn caller(terminal: Option<AttachedTerminal>, keeps_logs: bool) -> io::Result<Attached> {
    Ok(Attached {
        stdin: Some(io::stdin().as_fd().try_clone_to_owned()?),
        stdout: io::stdout().as_fd().try_clone_to_owned()?,
        stderr: io::stderr().as_fd().try_clone_to_owned()?,
        terminal,
        keeps_logs,
        root: None,
    })
}

async fn attend(master: oneshot::Receiver<OwnedFd>) -> Infallible {
    if let Ok(master) = master.await {
        terminal::attend(master).await;
    }
    std::future::pending().await
}

async fn forward(mut signals: Signals, engine: &Engine, id: &Id) -> Infallible {
    let mut interrupted = false;
    loop {
        let (signal, id) = (signals.next().await, id.clone());
        let again = signal.number() == libc::SIGINT && std::mem::replace(&mut interrupted, true);
        let command = match again {
            _ if signal.number() == libc::SIGTSTP => {
                let stop = || {
                    _ = rustix::process::kill_process(
                        rustix::process::getpid(),
                        rustix::process::Signal::STOP,
                    )
                };
                engine.suspend(&id, stop).await;
                continue;
            }
            false if [libc::SIGINT, libc::SIGQUIT].contains(&signal.number()) => {
                engine.press(&id, signal);
                continue;
            }
            false => Command::Kill { id, signal },
            true => Command::Stop {
                id,
                signal: None,
                grace: Some(Span(Duration::ZERO)),
            },
        };
        // It needs no awaiting, and is refused only if the container has just ended.
        drop(engine.call(command));
    }
}
