//! A way in: Docker's Engine API, on the front's thread.
//!
//! A Docker container is a definition that lasts until it is removed. Each start of it is a **run**:
//! an ordinary container of the engines, with the writable layer that the run before has left.

mod containers;
mod error;
mod events;
mod exec;
mod http;
mod images;
mod networks;
mod records;
mod registry;
mod routes;
mod system;
mod translate;
mod volumes;

use std::sync::Arc;

use axum::Router;
use tokio::sync::watch;

use self::{
    error::{Error, Result},
    events::Events,
    exec::Execs,
    images::Images,
    records::Records,
    registry::Registry,
    volumes::Volumes,
};
use crate::{
    network::Networks,
    service::{Handle, Shared},
    spawn,
    spec::{Failure, Stage, Timestamp},
};

struct Docker {
    core: Handle,
    registry: Shared<Registry>,
    records: Records,
    events: Events,
    execs: Execs,
    images: Images,
    volumes: Volumes,
    networks: Arc<Networks>,
    started: Timestamp,
    /// Every container's state agrees with its run, as far as the engines have answered.
    recovered: watch::Sender<bool>,
}

type App = Arc<Docker>;

/// Takes up the directory's containers, and gives what serves its socket.
pub fn open(core: Handle) -> std::result::Result<Router, Failure> {
    let (directory, settings) = (core.directory().path(), core.settings());
    let (records, stored) = Records::open(directory)
        .map_err(Stage::Recovering.cannot("read the records of Docker's containers"))?;
    let docker = Arc::new(Docker {
        registry: Shared::new(Registry::of(stored)),
        records,
        events: Events::default(),
        execs: Execs::default(),
        images: Images::new(directory, &settings.image),
        volumes: Volumes::new(directory),
        networks: Networks::new(directory, &settings.network).into(),
        started: Timestamp::now(),
        recovered: watch::Sender::new(false),
        core,
    });
    tokio::spawn(containers::recover(docker.clone()));
    tokio::spawn(records::maintain(docker.clone()));
    Ok(Router::new().fallback(routes::serve).with_state(docker))
}

/// Runs `work`, which may wait for the disk or the kernel, beside the front's thread.
async fn blocking<T: Send + 'static, E: Into<Error> + Send + 'static>(
    work: impl FnOnce() -> std::result::Result<T, E> + Send + 'static,
) -> Result<T> {
    spawn::off_thread(work).await?.map_err(Into::into)
}
