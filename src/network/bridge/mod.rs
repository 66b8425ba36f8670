//! The built-in networks: Linux bridges that sortie sets up itself, with no plugin.

mod allowance;
mod blocks;
mod bridged;
mod bridges;
mod claims;
mod definition;
mod dns;
mod error;
mod host;
mod ipv6;
mod link;
mod members;
mod networks;
mod ports;
mod probe;
mod segment;
mod spares;
mod subnet;

use tokio::task::{JoinHandle, spawn_local};

use self::error::{Result, cannot};
pub use self::{
    bridged::Bridged,
    bridges::{Bridges, PortsAndNames},
    definition::{Definition, Options},
    error::Error,
    ipv6::Ipv6,
    link::Link,
    networks::Networks,
    probe::probe_bridges,
    segment::{Source, Traffic},
    subnet::{MTUS, first_host, parse_subnet},
};
use crate::spawn;

async fn blocking<T: Send + 'static>(
    work: impl FnOnce() -> Result<T> + Send + 'static,
) -> Result<T> {
    spawn::off_thread(work)
        .await
        .map_err(cannot("start a thread"))?
}

/// A task that ends when this is dropped.
struct Background(JoinHandle<()>);

impl Background {
    fn start(task: impl Future<Output = ()> + 'static) -> Self {
        Self(spawn_local(task))
    }

    /// Returns when the task has closed its sockets.
    async fn end(mut self) {
        self.0.abort();
        let _ = (&mut self.0).await;
    }
}

impl Drop for Background {
    fn drop(&mut self) {
        self.0.abort();
    }
}
