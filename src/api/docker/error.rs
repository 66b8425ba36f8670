//! Errors as Docker sends them. Clients match on the status, and on some of the phrases.

use std::{fmt::Display, io};

use axum::response::{IntoResponse, Response};
use hyper::StatusCode;
use serde_json::json;

use crate::{
    network::BridgeError,
    service::{ApiError, Code},
    spec::{Failure, SpecError, ValueError, cause},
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

impl From<BridgeError> for Error {
    fn from(error: BridgeError) -> Self {
        match error {
            BridgeError::Unknown(_) => Self::not_found(error),
            BridgeError::Exists(_) => Self::conflict(error),
            BridgeError::InUse(_) | BridgeError::Overlap(_) => Self::forbidden(error),
            BridgeError::Outside(..) => Self::invalid(error),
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
