//! Network namespaces, CNI networks and the ports isolator.

mod cni;
mod deferred;
mod names;
mod netns;
mod pool;
mod ports;
mod settings;
#[cfg(test)]
mod tests;

#[cfg(any(test, feature = "internals"))]
pub use cni::fuzz::fuzz;
pub use cni::{Attachment, Cni, bridge_leases};
pub use deferred::DeferredTeardown;
pub use names::{Reach, write_names};
pub use netns::Netns;
pub use pool::Pool;
pub use ports::{Ports, Watch};
pub use settings::Settings;
