//! The one way in which a container comes to be, for an engine and for `sortie-oci` alike.
//!
//! ```text
//! Spec ─resolve─► Resolved ─provision─► Provisioned ─isolate─► Sandbox ─create─► Created ─start─► Running
//!                                                                 └──────────────run──────────────┘
//! ```
//!
//! Each step takes the value before it. Whatever a step acquires goes into the container's
//! [`Resources`] at once, so a step can be dropped at any point, and one set of release steps serves
//! an exit, a failed start, a stop half way and a recovery. Nothing here knows a journal, a socket or
//! a command line.

mod bridge;
pub mod bundle;
mod cgroups;
mod descendants;
mod exit_file;
mod input;
mod launcher;
mod namespaces;
mod network;
mod open_root;
mod provision;
mod release;
mod resources;
mod running;
mod sandbox;
mod shared_network;
mod sole;
mod transfer;
mod volumes;

pub use cgroups::create_at;
pub use descendants::Descendants;
pub use launcher::{Acquired, Launcher, Observer, Places};
pub use open_root::OpenRoot;
pub use provision::{Attached, AttachedTerminal, Provisioned};
pub use resources::{EXIT_FILE, Inventory, Resources};
pub use running::{Created, Running};
pub use sandbox::Sandbox;
pub use shared_network::SharedNetwork;
pub use sole::warm_caches;
pub use transfer::Gathered;
