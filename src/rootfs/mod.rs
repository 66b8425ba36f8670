//! A container's view of the world: turns a spec into a blueprint, and makes and removes the files
//! behind it. Nothing is mounted here; the child does that in its own namespace.

mod account;
mod bundles;
mod disk;
mod etc;
mod files;
mod host;
mod ids;
mod mounts;
mod process;
mod quota;
mod roots;
mod standard;
mod stdin;
#[cfg(test)]
mod tests;
mod tree;

use std::{fmt::Display, io};

pub use account::Accounts;
pub use disk::{disk_usage, tree_usage};
pub use files::{release, release_quickly};
pub use process::exec_process;
pub use quota::set_disk_quota;
pub use roots::{ImageRoot, Prepared, Request, Roots};
pub use stdin::stdin;
pub use tree::remove_tree;

use crate::spec::{Failure, Stage};

fn refusal(message: impl Into<String>) -> Failure {
    Failure::new(Stage::Provisioning, message)
}

fn failure(what: impl Display, error: impl Into<io::Error>) -> Failure {
    Failure::io(Stage::Provisioning, what, error)
}
