//! `sortie-oci`: the command line of runc, on the same `launch` code as an engine.
//!
//! There is no server. Each command is one short process, and what it must know of
//! a container is in that container's folder below `--root`. Callers match on the wording of some
//! errors, which is therefore that of runc.

mod arguments;
mod cgroups;
mod container;
mod control;
mod describe;
mod exec;
mod folder;
mod foreground;

mod launch;
mod log;

mod report;
mod streams;
mod update;

use std::{fmt::Display, io, process::ExitCode};

use arguments::{Arguments, Command};
use clap::Parser;
use container::Container;

use crate::{
    launch::bundle::OCI_VERSION,
    ring, spawn,
    spec::{Failure, SpecError, cause},
};

/// One line for the user.
#[derive(Debug, thiserror::Error)]
#[error("{0}")]
struct Error(String);

type Result<T = ()> = std::result::Result<T, Error>;

impl From<Failure> for Error {
    fn from(failure: Failure) -> Self {
        Self(failure.message)
    }
}

impl From<Error> for Failure {
    fn from(error: Error) -> Self {
        Self::new(crate::spec::Stage::Starting, error.0)
    }
}

impl From<SpecError> for Error {
    fn from(error: SpecError) -> Self {
        Self(error.0)
    }
}

fn refuse<T>(message: impl Into<String>) -> Result<T> {
    Err(Error(message.into()))
}

fn cannot<E: Into<io::Error>>(what: impl Display) -> impl FnOnce(E) -> Error {
    move |error| Error(format!("cannot {what}: {}", cause(&error.into())))
}

fn print(text: impl Display) -> Result {
    use io::Write;
    writeln!(io::stdout(), "{text}").map_err(cannot("write the output"))
}

pub fn main() -> ExitCode {
    // Before the arguments are parsed, since this starts the program again.
    let starts_a_process = |word| ["create", "run", "exec"].iter().any(|verb| word == **verb);
    let protected = if std::env::args_os().any(starts_a_process) {
        spawn::protect_executable(c"sortie-oci").map_err(cannot("protect the runtime's own file"))
    } else {
        Ok(())
    };
    let arguments = match Arguments::try_parse() {
        Ok(arguments) => arguments,
        Err(error) => {
            let _ = error.print();
            return ExitCode::from(u8::from(error.use_stderr()));
        }
    };
    let (verb, failed) = match arguments.command {
        Command::Create(_) => ("sortie-oci create failed: ", 1),
        Command::Run(_) => ("sortie-oci run failed: ", 1),
        Command::Exec(_) => ("exec failed: ", 255),
        _ => ("", 1),
    };
    let result = log::open(&arguments.log).and(protected).and_then(|()| {
        ring::block_on(dispatch(arguments)).map_err(|error| Error(error.to_string()))?
    });
    ExitCode::from(result.unwrap_or_else(|error| {
        log::error(format_args!("{verb}{error}"));
        failed
    }))
}

/// Gives the exit code.
async fn dispatch(arguments: Arguments) -> Result<u8> {
    let root = arguments.root()?;
    let open = async |id: &str| Container::open(&root, id).await;
    let systemd = arguments.systemd_cgroup;
    let signals = || spawn::Signals::catch().map_err(cannot("catch signals"));
    match arguments.command {
        Command::Create(create) => launch::create(&root, create, systemd, &signals()?).await?,
        Command::Run(run) => return launch::run(&root, run, systemd, &signals()?).await,
        Command::Exec(exec) => {
            return exec::run(&open(&exec.words[0]).await?, exec, &signals()?).await;
        }
        Command::Start { id } => control::start(&open(&id).await?).await?,
        Command::Kill { id, signal, all } => control::kill(&open(&id).await?, signal, all).await?,
        Command::Delete { id, force } => control::delete(&root, &id, force).await?,
        Command::Pause { id } => control::pause(&open(&id).await?).await?,
        Command::Resume { id } => control::resume(&open(&id).await?).await?,
        Command::Update(update) => update::run(&open(&update.id).await?, update).await?,
        Command::State { id } => report::state(&open(&id).await?).await?,
        Command::List { format, quiet } => report::list(&root, format, quiet).await?,
        Command::Ps { format, words } => {
            report::ps(&open(&words[0]).await?, format, &words[1..]).await?
        }
        Command::Events {
            id,
            interval,
            stats,
        } => report::events(&open(&id).await?, interval, stats).await?,
        Command::Features => describe::features()?,
        Command::Spec { bundle, rootless } => describe::spec(&bundle, rootless)?,
        Command::Checkpoint { .. } => refuse("checkpoint and restore are not supported")?,
    }
    Ok(0)
}
