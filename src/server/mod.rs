//! The front: the process that has the [service](crate::service), and serves both APIs on their sockets.

mod log;
mod socket;
mod systemd;

use tokio::signal::unix::{SignalKind, signal};

use self::socket::Socket;
pub use self::{log::Log, socket::SOCKET};
use crate::{
    api,
    engine::Setup,
    service::{Config, Service},
    spawn,
    spec::{Failure, Stage},
};

/// Serves the directory of `setup` until a signal ends the front, or a shutdown ends everything.
/// It runs inside `ring::block_on`.
pub async fn serve(config: Config, setup: Setup) -> Result<(), Failure> {
    let catch = |kind| signal(kind).map_err(Stage::Recovering.cannot("catch signals"));
    let mut terminate = catch(SignalKind::terminate())?;
    let mut interrupt = catch(SignalKind::interrupt())?;
    // Every waiting client is a descriptor.
    let descriptors = spawn::prepare().min(1 << 20) as usize;
    let socket = Socket::bind(&setup.directory, &config).await?;
    let service = Service::start(config, setup, descriptors).await?;

    let announced = service.clone();
    tokio::spawn(async move {
        announced.until_ready().await;
        systemd::notify("READY=1");
        tracing::info!("serving on {:?}", announced.directory().path().join(SOCKET));
    });
    let routers = [
        api::native::router(service.clone()),
        api::docker::router(service.clone()),
    ];
    let ended = tokio::select! {
        ended = service.run() => ended,
        never = socket.accept(&service, routers, descriptors) => match never {},
        _ = terminate.recv() => Ok(()),
        _ = interrupt.recv() => Ok(()),
    };
    systemd::notify("STOPPING=1");
    service.close().await;
    socket.close(service.fleet.has_ended()).await;
    ended
}
