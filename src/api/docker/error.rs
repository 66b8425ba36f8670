//! Errors as Docker sends them. Clients match on the status, and on some of the phrases.

use std::{fmt::Display, io};

use axum::response::{IntoResponse, Response};
use hyper::StatusCode;
use serde_json::json;

use crate::{
    network::BridgeError,
    service::{ApiError, Code, workload::Trouble},
    spec::{Failure, Id, SpecError, Stage, ValueError, cause},
    volume::VolumeError,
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
        let Trouble::Failed(failure) = trouble else {
            return ApiError::from(trouble).into();
        };
        let words = start_error(&failure);
        match failure.stage {
            Stage::Exec => Self::invalid(words),
            _ => Self::internal(words),
        }
    }
}

/// A failure of a container, with the phrases that clients look for.
pub fn start_error(failure: &Failure) -> String {
    let phrase = match (failure.stage, failure.errno) {
        (Stage::Exec, Some(libc::ENOENT)) => {
            "unable to start container process: executable file not found: "
        }
        (Stage::Exec, _) => "unable to start container process: ",
        (Stage::Isolating, Some(libc::EADDRINUSE)) => "port is already allocated: ",
        _ => "",
    };
    format!("{phrase}{}", failure.message)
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
