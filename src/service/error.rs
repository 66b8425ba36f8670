//! The errors of the API.

use std::fmt;

use hyper::StatusCode;
use serde::{Deserialize, Serialize};

use crate::{
    engine::protocol::{Reason, Refusal},
    spec::{Failure, FailureKind, Id, SpecError},
};

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Code {
    InvalidSpec,
    InvalidRequest,
    NotFound,
    MethodNotAllowed,
    RequestTimeout,
    SpecConflict,
    ParentNotRunning,
    WrongState,
    BlobMissing,
    CursorExpired,
    TooLarge,
    QueueFull,
    HostFull,
    Recovering,
    ShuttingDown,
    StorageFull,
    /// A client also reads the codes of a newer server as this.
    #[serde(other)]
    Internal,
}

impl Code {
    pub fn status(self) -> StatusCode {
        match self {
            Self::InvalidSpec | Self::InvalidRequest => StatusCode::BAD_REQUEST,
            Self::NotFound => StatusCode::NOT_FOUND,
            Self::MethodNotAllowed => StatusCode::METHOD_NOT_ALLOWED,
            Self::RequestTimeout => StatusCode::REQUEST_TIMEOUT,
            Self::SpecConflict | Self::ParentNotRunning | Self::WrongState | Self::BlobMissing => {
                StatusCode::CONFLICT
            }
            Self::CursorExpired => StatusCode::GONE,
            Self::TooLarge => StatusCode::PAYLOAD_TOO_LARGE,
            Self::QueueFull | Self::HostFull => StatusCode::TOO_MANY_REQUESTS,
            Self::Internal => StatusCode::INTERNAL_SERVER_ERROR,
            Self::Recovering | Self::ShuttingDown => StatusCode::SERVICE_UNAVAILABLE,
            Self::StorageFull => StatusCode::INSUFFICIENT_STORAGE,
        }
    }

    /// Whether the same request is likely to succeed in a moment.
    pub fn is_transient(self) -> bool {
        matches!(self, Self::QueueFull | Self::Recovering)
    }

    pub fn because(self, message: impl Into<String>) -> ApiError {
        ApiError::new(self, message)
    }
}

impl fmt::Display for Code {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        self.serialize(f)
    }
}

#[derive(Clone, Debug, Serialize, Deserialize, thiserror::Error)]
#[error("{message}")]
pub struct ApiError {
    pub code: Code,
    pub message: String,
}

/// An error as it is sent.
#[derive(Debug, Serialize, Deserialize)]
pub struct ErrorBody {
    pub error: ApiError,
}

impl ApiError {
    pub fn new(code: Code, message: impl Into<String>) -> Self {
        let message = message.into();
        Self { code, message }
    }

    /// For a transfer of files that has failed. A failure without an errno is the input's fault.
    pub fn of_transfer(failure: Failure) -> Self {
        let code = match failure.errno {
            _ if failure.kind == FailureKind::Missing => Code::NotFound,
            _ if failure.kind == FailureKind::TooLarge => Code::TooLarge,
            _ if failure.kind == FailureKind::Stalled => Code::RequestTimeout,
            Some(libc::ENOENT) => Code::NotFound,
            Some(libc::EFBIG) => Code::TooLarge,

            _ if failure.is_storage_full() => Code::StorageFull,
            Some(libc::EROFS | libc::EBUSY | libc::EISDIR | libc::EPERM | libc::EACCES) => {
                Code::WrongState
            }
            None
            | Some(libc::ENOTDIR | libc::ELOOP | libc::EXDEV | libc::ENAMETOOLONG | libc::EINVAL) => {
                Code::InvalidRequest
            }
            Some(_) => Code::Internal,
        };
        code.because(failure.message)
    }

    pub fn no_container(id: &Id) -> Self {
        Code::NotFound.because(format!("there is no container {id}"))
    }
}

impl From<Refusal> for ApiError {
    fn from(refusal: Refusal) -> Self {
        let code = match refusal.reason {
            Reason::NotFound => Code::NotFound,
            Reason::IdTaken => Code::SpecConflict,
            Reason::ParentNotRunning => Code::ParentNotRunning,
            Reason::WrongState => Code::WrongState,
            Reason::Invalid => Code::InvalidSpec,
            Reason::EngineFull | Reason::Ceiling => Code::HostFull,
            Reason::StorageFull => Code::StorageFull,
            Reason::Disconnected | Reason::Expired => Code::Recovering,
            Reason::Failed => Code::Internal,
        };
        code.because(refusal.message)
    }
}

impl From<SpecError> for ApiError {
    fn from(error: SpecError) -> Self {
        Code::InvalidSpec.because(error.0)
    }
}
