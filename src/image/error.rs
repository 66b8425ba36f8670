//! Why the store could not do what it was asked.

use std::{io, path::PathBuf};

use super::{
    Reference,
    manifest::{MAX_DOCUMENT, MAX_LAYERS},
    reference::NotAName,
};
use crate::{
    files::{error::failure, http::HttpError},
    spec::{Failure, Platform, Size, Stage},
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
    UploadTooLarge(Size),
    #[error(transparent)]
    Registry(#[from] HttpError),
    #[error(transparent)]
    BadImage(#[from] BadImage),
    /// The first field says what was being done, or which part of an image is meant.
    #[error("{0}: {1}")]
    Within(String, Box<Self>),
    #[error("{}", .0.message)]
    Failed(#[from] Failure),
}

/// What is wrong with an image, or with the archive that holds it.
#[derive(Clone, Debug, PartialEq, thiserror::Error)]
pub enum BadImage {
    #[error("its {0} is not valid: {1}")]
    InvalidDocument(&'static str, String),
    #[error("it is built for [{0}], not {host} (build it for this platform)", host = Platform::HOST)]
    WrongPlatform(String),
    #[error("its indexes are nested too deeply")]
    DeepIndexes,
    #[error("its manifest is neither OCI nor Docker schema 2 (push it with a current tool)")]
    OldManifest,
    #[error("it holds {0}, which is no plain layer")]
    UnknownMediaType(String),
    #[error("its manifest and configuration list different layers")]
    LayersDiffer,
    #[error("it has {0} layers (build it with 1 to {MAX_LAYERS})")]
    LayerCount(usize),
    #[error("it holds the images [{0}] (choose one with --select)")]
    SeveralImages(String),
    #[error("the directory is not an OCI layout (run a plain root with --rootfs)")]
    NotALayout,
    #[error("the archive holds no files")]
    NoFiles,
    #[error("the archive holds no image (import a plain root instead)")]
    NoImage,
    #[error("its {0:?} is not a regular file")]
    NotAFile(PathBuf),
    #[error("its {0:?} is over {MAX_DOCUMENT}")]
    LargeDocument(PathBuf),
}

impl ImageError {
    pub fn within(self, what: impl ToString) -> Self {
        Self::Within(what.to_string(), self.into())
    }

    /// The error without what [`Self::within`] has put around it.
    pub fn innermost(&self) -> &Self {
        match self {
            Self::Within(_, inner) => inner.innermost(),
            error => error,
        }
    }

    /// The HTTP status with which a registry has refused.
    pub fn registry_status(&self) -> Option<u16> {
        match self.innermost() {
            Self::Registry(HttpError::Status { status, .. }) => Some(status.as_u16()),
            _ => None,
        }
    }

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
            ImageError::Registry(error) => error.into(),
            ImageError::Within(what, inner) => Self::from(*inner).within(what),
            error => failure(error.to_string()),
        }
    }
}
