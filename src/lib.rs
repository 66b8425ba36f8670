//! A Linux container launcher. The stable interfaces are the command lines, the HTTP API and the
//! stored formats; this library only carries the two programs.

mod api;
mod batch;
mod build;
mod cgroup;
mod cli;
mod engine;
mod files;
#[cfg(any(test, feature = "internals"))]
#[doc(hidden)]
pub mod fuzz;
mod image;
mod journal;
mod launch;
mod lease;
mod lifecycle;
mod network;
mod oci;
mod output;
mod ring;
mod rootfs;
mod server;
mod service;
mod spawn;
mod spec;
mod sys;
mod volume;

pub use cli::main;
pub use oci::main as oci_main;

/// For the benchmarks. Not a stable interface.
#[cfg(feature = "internals")]
#[doc(hidden)]
pub mod internals {
    pub use crate::{
        ring::{Fd, block_on, read_file},
        spawn::{Options, Plan, spawn},
        spec::{Exit, blueprint::Blueprint, bundle::Bundle},
    };
}
