//! Why a container cannot be attached to a network, short of a plugin's own failure.

use std::{io, path::PathBuf};

use super::config::MAX_PLUGINS;
use crate::spec::{SpecError, cause};

#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error("no CNI network is named {name:?} in {folders:?} ({hint})")]
    Unknown {
        name: String,
        folders: Vec<PathBuf>,
        hint: Hint,
    },
    #[error("cannot use the CNI network {name:?}: {reason}")]
    Unusable { name: String, reason: FileError },
    #[error(
        "no plugin of the CNI network {network:?} takes the argument {name:?} \
         (add it to the \"capabilities\" of one)"
    )]
    UnusedArgument { network: String, name: String },
    #[error("every CNI plugin needs a \"type\"")]
    NoType,
    #[error("the CNI plugin type {0:?} is not a file name")]
    BadType(String),
    #[error(
        "CNI plugin {kind} is not in {search:?} \
         (install it, as with the package containernetworking-plugins, or set --cni-bin-dir)"
    )]
    NotInstalled { kind: String, search: Vec<PathBuf> },
    #[error("only a bridge network chooses a port of the host (give one in place of 0)")]
    AnyPort,
}

/// Where to look for a network that was not found.
#[derive(Debug, thiserror::Error)]
pub enum Hint {
    #[error("one file was skipped: {0}")]
    Skipped(FileError),
    #[error("there are: {}", .0.join(", "))]
    Others(Vec<String>),
    #[error("add one, or set --cni-conf-dir")]
    NoFiles,
}

/// What is wrong with a network's file.
#[derive(Debug, thiserror::Error)]
pub enum FileError {
    /// Says nothing about the file, which therefore may not be passed over.
    #[error("cannot read {:?}: {}", .0, cause(.1))]
    Shortage(PathBuf, io::Error),
    #[error(transparent)]
    Unreadable(#[from] SpecError),
    #[error("{0:?}: {1}")]
    In(PathBuf, Box<FileError>),
    #[error(transparent)]
    Syntax(serde_json::Error),
    #[error("set \"cniVersion\" to 0.3.0, 0.3.1, 0.4.0, 1.0.0 or 1.1.0")]
    Version,
    #[error("\"plugins\": {0}")]
    Plugins(serde_json::Error),
    #[error("list 1 to {MAX_PLUGINS} \"plugins\"")]
    PluginCount,
}
