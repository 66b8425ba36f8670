//! A container's view of the world: turns a spec into a blueprint, makes and removes the files
//! behind it, and keeps bases ready that are mounted ahead.

mod account;
mod attributes;
mod base;
mod bundles;
mod cdi;
mod dev;
mod devices;
mod disk;
mod etc;
mod host;
mod ids;
mod image;
mod kept;

mod layout;
mod mounts;
mod pin;
mod pool;
mod privilege;
mod process;
pub mod quota;
mod rlimits;
mod roots;
mod scratch;
mod stamp;
mod standard;
mod stdin;
#[cfg(test)]
mod tests;

mod undo;
mod users;
mod volume_growth;

use std::{fmt::Display, io};

pub use account::{Accounts, owner_in};
pub use bundles::{complete_bundle, confine};
pub use cdi::FOLDERS as CDI_FOLDERS;
pub use disk::{Footprint, disk_usage, footprint, tree_usage};
pub use ids::{DEFAULT_MAP, SHIFTED_ROOT, shifted as shifted_ids};
pub use image::ImageRoot;
pub use kept::KeptLayer;

pub use layout::Layout;
pub use pin::RootPin;
pub use pool::Pool;
pub use privilege::Privilege;
pub use process::{add_home, exec_process};
pub use roots::{NAME_FILES, Parent, Request, Roots, VolumeFolder, hostname};
pub use scratch::{SANDBOX, holds_upper, make_sandbox, remove};
pub use stdin::stdin;

pub use undo::Writable;
pub use volume_growth::{VolumeGrowth, Writer};

pub use crate::files::tree::remove_tree;
use crate::{
    files::{job::locked, tree},
    spec::{Failure, Stage},
};

fn refusal(message: impl Display) -> Failure {
    Failure::new(Stage::Provisioning, message.to_string())
}

fn failure(what: impl Display, error: impl Into<io::Error>) -> Failure {
    Failure::io(Stage::Provisioning, what, error)
}
