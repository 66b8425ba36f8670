//! Failures of provisioning, with text from outside made safe to print.

use std::{fmt::Display, io, path::Path};

use crate::spec::{Failure, Stage};

pub type Result<T, E = Failure> = std::result::Result<T, E>;

pub fn failure(message: impl Into<String>) -> Failure {
    Failure::new(Stage::Provisioning, message)
}

/// For an error that says all there is to say.
pub fn failure_of(error: impl std::error::Error) -> Failure {
    failure(error.to_string())
}

/// Puts `what` in front of a failure's message.
pub fn within(what: impl Display, failure: Failure) -> Failure {
    failure.within(what)
}

pub trait Context<T> {
    /// Fails as `cannot VERB "PATH": CAUSE`.
    fn cannot(self, verb: &str, path: impl AsRef<Path>) -> Result<T>;
}

impl<T, E: Into<io::Error>> Context<T> for Result<T, E> {
    fn cannot(self, verb: &str, path: impl AsRef<Path>) -> Result<T> {
        self.map_err(|error| {
            let what = format!("cannot {verb} {:?}", path.as_ref());
            let failure = Failure::io(Stage::Provisioning, what, error);
            match failure.is_storage_full() {
                true => failure.with_remedy("free some space on that file system"),
                false => failure,
            }
        })
    }
}

/// A server's or an image's words as one short line without control characters.
pub fn printable(text: &str) -> String {
    let start: String = text.trim().chars().take(200).collect();
    crate::spec::text::printable(&start).into_owned()
}
