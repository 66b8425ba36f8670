//! Sortie's own failures: one line on stderr, and exit code 125.

use std::{
    fmt::Display,
    io::{self, Write},
    process::ExitCode,
};

use clap::error::ErrorKind;

use super::outcome::OWN_FAILURE;
use crate::{
    engine::protocol::Refusal,
    ring::Unavailable,
    spec::{Failure, SpecError, cause, text::printable},
};

pub type Result<T = ()> = std::result::Result<T, Error>;

#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error("{0}")]
    Message(String),
    /// Whoever read the output has gone, as `head` does, which is no news to anybody.
    #[error("the output was closed")]
    ReaderGone,
}

impl Error {
    /// `what` reads like `cannot open "x"`; the cause follows it.
    pub fn io(what: impl Display, error: impl Into<io::Error>) -> Self {
        Self::Message(format!("{what}: {}", cause(&error.into())))
    }

    /// For a failed write to stdout.
    pub fn output(error: io::Error) -> Self {
        match error.kind() {
            io::ErrorKind::BrokenPipe => Self::ReaderGone,
            _ => Self::io("cannot write the output", error),
        }
    }

    pub fn report(self) -> ExitCode {
        match self {
            Self::Message(message) => {
                warn(message);
                ExitCode::from(OWN_FAILURE)
            }
            Self::ReaderGone => ExitCode::from(128 + libc::SIGPIPE as u8),
        }
    }
}

macro_rules! from_display {
    ($($type:ty),*) => {$(
        impl From<$type> for Error {
            fn from(error: $type) -> Self {
                Self::Message(error.to_string())
            }
        }
    )*};
}

from_display!(&str, String, Refusal, SpecError, Unavailable);

impl From<Failure> for Error {
    fn from(failure: Failure) -> Self {
        Self::Message(failure.message)
    }
}

/// One line on stderr, in one write. Unlike `eprintln!` it does not panic if nobody reads it.
pub fn warn(message: impl Display) {
    let line = format!("sortie: {}\n", printable(&message.to_string()));
    let _ = io::stderr().write_all(line.as_bytes());
}

/// Shows help as clap has it, and makes one line of a mistake.
pub fn usage(error: &clap::Error) -> Result<ExitCode> {
    match error.kind() {
        ErrorKind::DisplayHelp | ErrorKind::DisplayVersion => {
            error.print().map_err(Error::output)?;
            Ok(ExitCode::SUCCESS)
        }
        ErrorKind::DisplayHelpOnMissingArgumentOrSubcommand => {
            error.print().map_err(Error::output)?;
            Ok(ExitCode::from(OWN_FAILURE))
        }
        _ => {
            let text = error.to_string();
            let boilerplate = ["Usage:", "For more information", "  tip: to pass"];
            let parts = (text.trim_start_matches("error: ").split("\n\n"))
                .filter(|part| !boilerplate.iter().any(|start| part.starts_with(start)))
                .map(|part| {
                    let lines = part
                        .lines()
                        .filter(|line| !line.starts_with(boilerplate[2]));
                    let lines = lines.map(|line| line.trim().trim_start_matches("tip: "));
                    lines.collect::<Vec<_>>().join(" ")
                });
            Err(format!("{:.600} (see --help)", parts.collect::<Vec<_>>().join("; ")).into())
        }
    }
}
