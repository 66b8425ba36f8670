//! Plans, clone3, the child that runs a plan, and the init.
//!
//! A [`Plan`] is a list of steps that the parent prepares. The child only runs them, with raw
//! system calls, no allocation and no lock: in the fast mode it shares its parent's memory, and in
//! the gated mode it is a fork of a process with threads.
#![allow(unsafe_code)]

mod arch;
mod caller;
mod child;
mod clone;
mod context;
mod descriptors;
mod helper;
mod host_path;
mod id_maps;
mod identity;
mod idmapped;
mod init;
mod keeper;
mod oom_score;
mod options;
mod orphans;
mod parked;
mod placement;
mod plan;
mod protect;
mod raw;
mod sealed;
pub mod seccomp;
mod spawner;
mod stack;
mod starting;
mod steps;
mod template;
#[cfg(test)]
mod tests;
mod threads;

pub use caller::{Signals, inherited};
pub use child::Child;
pub use clone::Abort;
pub use descriptors::prepare;
pub use helper::{Helper, HelperError, Leashed, Output};
pub use host_path::{on_host_path, on_host_paths};
pub use identity::{Identity, boot_id};
pub use idmapped::{can_idmap, idmap, mapped_trees, tree_in, user_namespace};
pub use init::{InitStatus, InitUsage, Reach};
pub use keeper::Keeper;
pub use oom_score::{expose_jobs_to_oom, shield_from_oom};
pub use options::{Gate, Keyring, Options, PreparedBase, Shared, Trees};
pub use orphans::{Orphans, Remains};
pub use parked::Parked;
pub use placement::Placement;
pub use plan::Plan;
pub use protect::protect_executable;
pub use starting::{Starting, exec_failure, spawn};
pub use steps::{
    process::grantable,
    terminal::{receive_descriptor, send_descriptor},
};
pub use template::namespace as template_namespace;
pub use threads::{keep_a_thread, off_thread, on_own_thread};
