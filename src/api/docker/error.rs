//! Errors as Docker sends them. Clients match on the status, and on some of the phrases.

use std::{fmt::Display, io};

use axum::response::{IntoResponse, Response};
use hyper::StatusCode;
use serde_json::json;

use crate::{
    network::BridgeError,
    service::{ApiError, Code, workload::Trouble},
    spec::{Failure, Id, Spec, SpecError, Stage, ValueError, cause},
    volume::{OptionError, VolumeError},
};

#[derive(Clone, Debug, thiserror::Error)]
#[error("{message}")]
pub struct Error {
    pub status: StatusCode,
    pub message: String,
}

pub type Result<T = Response> = std::result::Result<T, Error>;

impl Error {
    pub fn new(status: StatusCode, message: impl Display) -> Self {
        Self {
            status,
            message: format!("{:.2000}", message.to_string()),
        }
    }

    pub fn invalid(message: impl Display) -> Self {
        Self::new(StatusCode::BAD_REQUEST, message)
    }

    pub fn forbidden(message: impl Display) -> Self {
        Self::new(StatusCode::FORBIDDEN, message)
    }

    pub fn not_found(message: impl Display) -> Self {
        Self::new(StatusCode::NOT_FOUND, message)
    }

    pub fn conflict(message: impl Display) -> Self {
        Self::new(StatusCode::CONFLICT, message)
    }

    pub fn internal(message: impl Display) -> Self {
        Self::new(StatusCode::INTERNAL_SERVER_ERROR, message)
    }

    pub fn unimplemented(what: &str, instead: &str) -> Self {
        Self::new(
            StatusCode::NOT_IMPLEMENTED,
            format_args!("sortie does not implement {what}: {instead}"),
        )
    }

    /// `what` names a field or parameter, perhaps with its value.
    pub fn unsupported(what: impl Display) -> Self {
        Self::invalid(format_args!(
            "sortie does not support {what}: leave it out (docs/docker.md lists the differences)"
        ))
    }
}

impl IntoResponse for Error {
    fn into_response(self) -> Response {
        (
            self.status,
            super::http::json(&json!({"message": self.message})),
        )
            .into_response()
    }
}

impl From<ApiError> for Error {
    fn from(error: ApiError) -> Self {
        match error.code {
            Code::StorageFull => Self::internal(error),
            code => Self::new(code.status(), error),
        }
    }
}

impl From<Trouble> for Error {
    fn from(trouble: Trouble) -> Self {
        match trouble {
            Trouble::Failed(failure) => failure.into(),
            other => ApiError::from(other).into(),
        }
    }
}

impl Error {
    /// For a request that starts a container with this spec.
    pub fn of_start(trouble: Trouble, spec: &Spec) -> Self {
        match trouble {
            Trouble::Failed(failure) if failure.stage == Stage::Exec => {
                Self::invalid(start_error(&failure, spec))
            }
            Trouble::Failed(failure) => Self::internal(start_error(&failure, spec)),
            other => other.into(),
        }
    }
}

/// Why `program` did not run, in the words of runc.
fn process_error(failure: &Failure, program: &str) -> String {
    let reason = match (failure.stage, failure.errno) {
        (Stage::Exec, Some(libc::ENOENT)) if program.contains('/') => {
            format!("stat {program}: no such file or directory")
        }
        (Stage::Exec, Some(libc::ENOENT)) => "executable file not found in $PATH".into(),
        (Stage::Exec, Some(libc::EACCES)) => "permission denied".into(),
        _ => return format!("unable to start container process: {}", failure.message),
    };
    format!("unable to start container process: exec: {program:?}: {reason}: unknown")
}

/// A failure of a container, with the phrases that clients look for.
pub fn start_error(failure: &Failure, spec: &Spec) -> String {
    let mut words = spec.entrypoint.iter().flatten().chain(&spec.command);
    match (failure.stage, failure.errno) {
        (Stage::Exec, _) => {
            let error = process_error(failure, words.next().map_or("", String::as_str));
            format!("failed to create task for container: OCI runtime create failed: {error}")
        }
        (Stage::Isolating, Some(libc::EADDRINUSE)) => {
            format!("port is already allocated: {}", failure.message)
        }
        _ => failure.message.clone(),
    }
}

/// The same for an exec. Docker itself looks up the user, and its runtime does the rest.
pub fn exec_error(failure: &Failure, program: &str) -> String {
    match failure.stage {
        Stage::Starting | Stage::Exec => {
            format!(
                "OCI runtime exec failed: exec failed: {}",
                process_error(failure, program)
            )
        }
        _ => failure.message.clone(),
    }
}

impl From<OptionError> for Error {
    fn from(error: OptionError) -> Self {
        Self::invalid(error)
    }
}

impl From<VolumeError> for Error {
    fn from(error: VolumeError) -> Self {
        match error {
            VolumeError::Missing(name) => {
                Self::not_found(format_args!("get {name}: no such volume"))
            }
            VolumeError::InUse(name, users) => {
                let users = Vec::from_iter(users.iter().map(Id::as_str)).join(", ");
                Self::conflict(format_args!("remove {name}: volume is in use - [{users}]"))
            }
            _ => Self::internal(error),
        }
    }
}

impl From<BridgeError> for Error {
    fn from(error: BridgeError) -> Self {
        match error {
            BridgeError::Unknown(_) => Self::not_found(error),
            BridgeError::Exists(_) => Self::conflict(error),
            BridgeError::InUse(_) | BridgeError::Overlap(..) => Self::forbidden(error),
            BridgeError::Outside(..) | BridgeError::Size(_) | BridgeError::Mtu(_) => {
                Self::invalid(error)
            }
            _ => Self::internal(error),
        }
    }
}

impl From<Failure> for Error {
    fn from(failure: Failure) -> Self {
        Self::internal(failure.message)
    }
}

impl From<io::Error> for Error {
    fn from(error: io::Error) -> Self {
        Self::internal(cause(&error))
    }
}

impl From<SpecError> for Error {
    fn from(error: SpecError) -> Self {
        Self::invalid(error)
    }
}

impl From<ValueError> for Error {
    fn from(error: ValueError) -> Self {
        Self::invalid(error)
    }
}
