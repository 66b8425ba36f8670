//! The front: the HTTP API, admission, the way from an id to its engine, and the event stream.
//!
//! It owns nothing that it cannot rebuild from the engines and the directory, so it may be killed
//! at any moment. All of it runs on one thread; what touches many files runs beside it.
//!
//! The tasks that a launch wakes come from `tokio::spawn`. Waking one from `spawn_local` costs a
//! write to an eventfd and one more `epoll_wait`.

mod admission;
mod api;
mod config;
mod error;
mod events;
mod exec;
mod find;
mod fleet;
mod handle;
mod history;
mod index;
mod launch;
mod list;
mod metrics;
mod reaper;
mod retention;
mod run;
mod shared;
mod snapshot;
mod socket;
mod supervise;
mod systemd;
mod transfer;
mod view;

use std::{io, sync::Arc, time::Duration};

use tokio::{
    signal::unix::{SignalKind, signal},
    sync::{Semaphore, watch},
    task::spawn_local,
    time::timeout,
};

use self::{
    admission::Admission,
    events::{Events, Kind},
    fleet::{Engine, Fleet},
    index::Index,
    metrics::Metrics,
    reaper::Reaper,
    retention::Retention,
    socket::Socket,
    view::View,
};
pub use self::{
    api::reply,
    config::Config,
    error::{ApiError, Code, ErrorBody},
    handle::{Followed, Handle},
    shared::Shared,
    snapshot::PathStat,
    socket::SOCKET,
    transfer::{BodyReader, written_by},
};
use crate::{
    engine::Setup,
    files::Blobs,
    journal::Directory,
    ring::shortage,
    spawn,
    spec::{Failure, Stage, State},
};

/// How long a request waits for a recovery before it is answered with `recovering`.
const RECOVERY_TIMEOUT: Duration = Duration::from_secs(5);
/// How long it waits for an engine that is connected, and may be stopped or stuck on its disk.
const ANSWER_DEADLINE: Duration = Duration::from_secs(60);
/// Listings and removals at once, so that they leave threads for single lookups.
const BULK_JOBS: usize = 4;

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
enum Phase {
    /// The engines that were found have not all said what they hold.
    Recovering,
    Serving,
    /// The event log and retention have also caught up with what ended while no front ran.
    Reconciled,
}

struct Front {
    config: Config,
    /// What every new engine is given, under a name of its own.
    setup: Setup,
    phase: watch::Sender<Phase>,
    index: Shared<Index>,
    fleet: Fleet,
    admission: Admission,
    events: Events,
    retention: Retention,
    blobs: Blobs,
    reaper: Reaper,
    metrics: Metrics,
    bulk: Arc<Semaphore>,
}

impl Front {
    fn directory(&self) -> &Directory {
        &self.setup.directory
    }

    async fn reached(&self, phase: Phase) {
        if *self.phase.borrow() < phase {
            let _ = self.phase.subscribe().wait_for(|now| *now >= phase).await;
        }
    }

    /// Makes a change that an engine reported known to everybody.
    fn publish(&self, engine: &Arc<Engine>, view: Arc<View>) {
        let before = self.index.lock().update(engine, &view);
        let outline = view.outline();
        if before
            .as_ref()
            .is_some_and(|before| before.line() == view.line())
        {
            return;
        }
        let before = before.map(|view| view.outline().state);
        self.events.append(Kind::of(before, outline.state), &view);
        self.metrics.observe(before, outline);
        if outline.state == State::Finished {
            self.retention.add(outline);
            self.reaper.container_finished();
            self.fleet.container_finished(engine);
        }
    }

    /// Runs `job`, which may wait for the disk, on another thread.
    async fn on_disk<T: Send + 'static>(
        &self,
        job: impl FnOnce(&Directory) -> T + Send + 'static,
    ) -> T {
        let directory = self.directory().clone();
        let job = Arc::new(std::sync::Mutex::new(Some(move || job(&directory))));
        loop {
            let job = job.clone();
            let take = move || job.lock().ok().and_then(|mut job| job.take());
            match spawn::off_thread(move || take().map(|job| job())).await {
                Ok(output) => return output.expect("a job that panicked is not tried again"),
                // The host is out of pids, for now.
                Err(_) => tokio::time::sleep(std::time::Duration::from_millis(100)).await,
            }
        }
    }

    /// As [`on_disk`](Self::on_disk), for a job that no client would repeat after a shortage.
    async fn on_disk_retrying<T: Send + 'static>(
        &self,
        job: impl FnOnce(&Directory) -> io::Result<T> + Clone + Send + 'static,
    ) -> io::Result<T> {
        shortage::retry(RECOVERY_TIMEOUT, || self.on_disk(job.clone())).await
    }

    /// As [`on_disk`](Self::on_disk), for a job that may take long.
    async fn in_bulk<T: Send + 'static>(
        &self,
        job: impl FnOnce(&Directory) -> T + Send + 'static,
    ) -> T {
        let turn = self.bulk.clone().acquire_owned().await;
        self.on_disk(move |directory| (job(directory), turn).0)
            .await
    }
}

/// Serves the directory of `setup` until a signal ends the front, or a shutdown ends everything.
/// It runs inside `ring::block_on`. `docker` gives what serves the second socket.
pub async fn serve(
    config: Config,
    setup: Setup,
    docker: fn(Handle) -> Result<axum::Router, Failure>,
) -> Result<(), Failure> {
    let mut terminate =
        signal(SignalKind::terminate()).map_err(Stage::Recovering.cannot("catch signals"))?;
    let mut interrupt =
        signal(SignalKind::interrupt()).map_err(Stage::Recovering.cannot("catch signals"))?;
    // Every waiting client is a descriptor.
    let descriptors = spawn::prepare().min(1 << 20) as usize;
    let socket = Socket::bind(&setup.directory, &config).await?;
    let engines = config.engines();
    let front = Arc::new(Front {
        phase: watch::Sender::new(Phase::Recovering),
        index: Shared::default(),
        fleet: Fleet::new(engines),
        admission: Admission::new(engines, config.max_queued(descriptors)),
        events: Events::open(setup.directory.path(), config.event_bytes()),
        retention: Retention::new(&config),
        blobs: Blobs::new(setup.directory.path(), &setup.settings.files),
        reaper: Reaper::default(),
        metrics: Metrics::new(),
        bulk: Arc::new(Semaphore::new(BULK_JOBS)),
        config,
        setup,
    });
    spawn_local(
        reaper::start(front.clone()).map_err(Stage::Recovering.cannot("become a subreaper"))?,
    );
    supervise::adopt_all(&front).map_err(Stage::Recovering.cannot("list the engines"))?;
    front.blobs.remove_temporary();
    spawn_local(recover(front.clone()));
    spawn_local(retention::run(front.clone()));
    tokio::spawn({
        let front = front.clone();
        async move { front.events.keep_flushed().await }
    });
    let routers = [api::router(front.clone()), docker(Handle(front.clone()))?];
    let ended = tokio::select! {
        ended = supervise::run(&front) => ended,
        never = socket.accept(&front, routers, descriptors) => match never {},
        _ = terminate.recv() => Ok(()),
        _ = interrupt.recv() => Ok(()),
    };
    systemd::notify("STOPPING=1");
    front.events.flush();
    if front.fleet.has_ended() {
        front.on_disk(retention::empty_trash).await;
    }
    socket.close(front.fleet.has_ended()).await;
    ended
}

async fn recover(front: Arc<Front>) {
    let recovered = || front.fleet.recovering().is_none().then_some(());
    // An engine that does not answer holds up only the requests about its own containers.
    let _ = timeout(RECOVERY_TIMEOUT, front.fleet.until(recovered)).await;
    front.fleet.give_up_on_the_silent();
    front.phase.send_replace(Phase::Serving);
    spawn_local(announce(front.clone()));
    loop {
        let complete = recovered().is_some();
        history::reconcile(&front).await;
        front.phase.send_replace(Phase::Reconciled);
        if complete {
            return;
        }
        front.fleet.until(recovered).await;
    }
}

async fn announce(front: Arc<Front>) {
    let fleet = &front.fleet;
    fleet.until(|| fleet.is_serving().then_some(())).await;
    systemd::notify("READY=1");
    tracing::info!("serving on {:?}", front.directory().path().join(SOCKET));
}
