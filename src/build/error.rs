//! Why a build has failed.

use serde::{Deserialize, Serialize};

use super::dockerfile::WordError;
use crate::{image::ImageError, spec::Failure};

pub type Result<T, E = Fault> = std::result::Result<T, E>;

#[derive(Debug, thiserror::Error)]
pub enum Fault {
    /// The Dockerfile breaks a rule.
    #[error("{0}")]
    Invalid(String),
    #[error("sortie does not build {0}")]
    Unsupported(String),
    #[error(transparent)]
    Word(#[from] WordError),
    #[error("{0:?}: not found in {1}")]
    NotFound(String, &'static str),
    /// In BuildKit's words, which tools match on.
    #[error("process {command:?} did not complete successfully: {how}")]
    Unsuccessful { command: String, how: String },
    #[error(transparent)]
    Image(#[from] ImageError),
    #[error("{}", .0.message)]
    Failed(#[from] Failure),
    #[error("line {0}: {1}")]
    At(usize, Box<Self>),
}

impl Fault {
    pub fn invalid(message: impl ToString) -> Self {
        Self::Invalid(message.to_string())
    }

    pub fn unsupported(what: impl ToString) -> Self {
        Self::Unsupported(what.to_string())
    }

    /// A fault keeps the first line that it is given.
    pub fn at(self, line: usize) -> Self {
        match self {
            Self::At(..) => self,
            fault => Self::At(line, fault.into()),
        }
    }
}

/// A fault as the caller learns of it.
#[derive(Debug, Serialize, Deserialize, thiserror::Error)]
#[error("{message}")]
pub struct BuildError {
    pub message: String,
}

impl From<Fault> for BuildError {
    fn from(fault: Fault) -> Self {
        let message = match fault {
            Fault::At(..) => format!("Dockerfile {fault}"),
            _ => fault.to_string(),
        };
        let message = crate::spec::text::printable(&format!("{message:.1500}")).into();
        Self { message }
    }
}
