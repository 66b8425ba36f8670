//! The one way in which a container comes to be, for an engine and for `sortie-oci` alike.
//!
//! ```text
//! Spec ─resolve─► Resolved ─provision─► Provisioned ─isolate─► Sandbox ─create─► Created ─start─► Running
//!                                                                 └──────────────run──────────────┘
//! ```
//!
//! Each step takes the value before it. What can simply be dropped travels in those values. What needs a
//! release has a type of its own, which the step puts into the container's [`Resources`] before it
//! waits for anything:
//!
//! | step | type | holds |
//! |---|---|---|
//! | provision | `Storage` | the scratch folder, the kept layer and the quota |
//! | isolate | `Isolation`, `Wiring` | the cgroup; the network |
//! | start | `Spawned` | the first process, its exit status file and its mounts |
//!
//! So a step can be dropped at any point, and one set of release steps serves an exit, a failed start,
//! a stop half way and a recovery. Nothing here knows a journal, a socket or a command line.

mod bridge;
pub mod bundle;
mod cgroups;
mod cni;
mod descendants;
mod input;
mod launcher;
mod namespaces;
mod neighbours;
mod network;
mod open_root;
mod provision;
mod recovery;
mod resources;
mod running;
mod sandbox;
mod shared_network;
mod sole;
mod spawned;
mod storage;
mod streams;
mod transfer;
mod volumes;

pub use cgroups::create_at;
pub use descendants::Descendants;
pub use launcher::{Acquired, Launcher, Observer, Places};
pub use neighbours::{NamespaceOwner, Neighbours};
pub use network::Isolated;
pub use open_root::OpenRoot;
pub use provision::Provisioned;
pub use resources::{Inventory, Resources};
pub use running::{Created, Running};
pub use sandbox::Sandbox;
pub use shared_network::SharedNetwork;
pub use sole::warm_caches;
pub use spawned::EXIT_FILE;
pub use streams::{Attached, AttachedTerminal, GivenRoot, Route, RunOutput};
