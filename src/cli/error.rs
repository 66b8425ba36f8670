//! Sortie's own failures: one line on stderr, and exit code 125.

use std::{
    fmt::{self, Display},
    io::{self, Write},
    process::ExitCode,
};

use clap::error::ErrorKind;

use super::{hints, outcome::OWN_FAILURE};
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

    pub fn thread(error: io::Error) -> Self {
        Self::io("cannot start a thread", error)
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

from_display!(
    &str,
    String,
    crate::image::ImageError,
    Refusal,
    SpecError,
    Unavailable
);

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
pub fn usage(error: clap::Error) -> Result<ExitCode> {
    let code = match error.kind() {
        ErrorKind::DisplayHelp | ErrorKind::DisplayVersion => ExitCode::SUCCESS,
        ErrorKind::DisplayHelpOnMissingArgumentOrSubcommand => OWN_FAILURE.into(),
        _ => return Err(Mistake(error).to_string().into()),
    };
    error.print().map_err(Error::output)?;
    Ok(code)
}

/// A mistake in the flags, as one line.
#[derive(Debug, thiserror::Error)]
pub struct Mistake(#[from] clap::Error);

impl Display for Mistake {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        // The paragraphs after the first are clap's tips and the usage.
        let text = self.0.to_string();
        let first = text.trim_start_matches("error: ").split("\n\n").next();
        let lines = Vec::from_iter(first.unwrap_or_default().lines().map(str::trim));
        write!(f, "{:.600}", lines.join(" "))?;
        if let Some(hint) = hints::for_mistake(&self.0) {
            write!(f, "; {hint}")?;
        }
        f.write_str(" (see --help)")
    }
}
