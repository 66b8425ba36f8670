//! Network namespaces, the built-in bridges, CNI networks and the ports isolator.

mod bridge;
mod cni;
mod deferred;
mod modes;
mod names;
mod netlink;
mod netns;
mod pool;
mod ports;
mod reservation;
mod settings;
#[cfg(test)]
mod tests;

pub use bridge::{
    Bridged, Bridges, Definition, Error as BridgeError, Ipv6, MTUS, Networks, Options,
    PortsAndNames, Source, Traffic, first_host, parse_subnet, probe_bridges,
};
#[cfg(any(test, feature = "internals"))]
pub use cni::fuzz::fuzz;
pub use cni::{Attachment, Cni};
pub use deferred::DeferredTeardown;
pub use names::{Reach, write_names};
pub use netlink::{Route, unix::unix_listeners};
pub use netns::{Netns, NetnsAhead};
pub use pool::Pool;
pub use ports::{Ports, Watch};
pub use reservation::has_ipv6;
pub use settings::Settings;
