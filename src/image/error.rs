//! Why the store could not do what it was asked.

use std::io;

use super::{Reference, reference::NotAName};
use crate::{
    files::error::failure,
    spec::{Failure, Stage},
};

pub type Result<T, E = ImageError> = std::result::Result<T, E>;

#[derive(Clone, Debug, PartialEq, thiserror::Error)]
pub enum ImageError {
    #[error(transparent)]
    NotAName(#[from] NotAName),
    #[error("there is no image {0} (sortie image ls lists them)")]
    UnknownName(Reference),
    /// No id starts with these digits.
    #[error("there is no image with the id {0} (sortie image ls lists them)")]
    UnknownId(String),
    #[error("the ids of several images start with {0} (give more digits)")]
    AmbiguousId(String),
    #[error("{0} is not in the store, and --pull is never (run sortie image pull)")]
    MayNotPull(Reference),
    #[error("the image {0} keeps vanishing (run sortie image pull, and try again)")]
    Vanishing(String),
    #[error("the archive is over {0} (raise --max-image-size)")]
    UploadTooLarge(crate::spec::Size),
    #[error("{}", .0.message)]
    Failed(#[from] Failure),
}

impl ImageError {
    pub fn is_unknown_image(&self) -> bool {
        matches!(self, Self::UnknownName(_) | Self::UnknownId(_))
    }

    pub fn no_thread(error: io::Error) -> Self {
        Failure::io(Stage::Provisioning, "cannot start a thread", error).into()
    }
}

/// The form in which a container's status has the error.
impl From<ImageError> for Failure {
    fn from(error: ImageError) -> Self {
        match error {
            ImageError::Failed(failure) => failure,
            error => Failure {
                errno: error.is_unknown_image().then_some(libc::ENOENT),
                ..failure(error.to_string())
            },
        }
    }
}
