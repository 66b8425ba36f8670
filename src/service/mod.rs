//! What the server does with containers, whichever API asks.
//!
//! It spreads launches over the engines, finds a container by its id or name, and keeps the
//! [workloads](workload), the execs, the event log and the finished results. All that it owns is in
//! the engines or the directory too, so the front may be killed at any moment. It runs on the front's
//! one thread, and whatever can block runs beside that.
//!
//! The tasks that a launch wakes come from `tokio::spawn`. Waking one from `spawn_local` costs a
//! write to an eventfd and one more `epoll_wait`.

mod admission;
mod builds;
mod config;
mod error;
pub mod events;
pub mod execs;
pub mod files;
pub mod find;
pub mod fleet;

pub mod heartbeat;
mod history;
pub mod images;
mod index;
pub mod launch;
pub mod list;
pub mod logs;
pub mod lookup;
mod metrics;
pub mod networks;
pub mod notices;
mod processes;
mod removal;
mod retention;
pub mod run;
mod shared;
mod store;
mod supervise;
mod sweeper;
pub mod view;
mod volumes;
pub mod workload;

use std::{collections::HashMap, io, sync::Arc, time::Duration};

use tokio::{
    sync::{Semaphore, watch},
    task::spawn_local,
    time::timeout,
};

use self::{
    admission::Admission,
    events::{Events, Kind},
    execs::Execs,
    fleet::{Engine, Fleet},
    images::Images,
    index::Index,
    logs::Logs,
    metrics::Metrics,
    networks::Networks,
    notices::Notices,
    retention::Retention,
    store::Store,
    sweeper::Sweeper,
    view::View,
    workload::Workloads,
};
pub use self::{
    admission::Permit,
    config::Config,
    error::{ApiError, Code, ErrorBody},
    shared::Shared,
    store::Stored,
};
use crate::{
    engine::Setup,
    files::Blobs,
    journal::Directory,
    launch::OpenRoot,
    network,
    ring::shortage,
    spawn,
    spec::{Failure, Id, Stage, State, Timestamp},
    volume::Volumes,
};

/// How long a request waits for a recovery before it is answered with `recovering`.
pub const RECOVERY_TIMEOUT: Duration = Duration::from_secs(5);
/// How long it waits for an engine that is connected, and may be stopped or stuck on its disk.
const ANSWER_DEADLINE: Duration = Duration::from_secs(60);
/// Listings and removals at once, so that they leave threads for single lookups.
const BULK_JOBS: usize = 4;

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Phase {
    /// The engines that were found have not all said what they hold.
    Recovering,
    Serving,
    /// The event log and retention have also caught up with what ended while no front ran.
    Reconciled,
}

pub struct Service {
    pub config: Config,
    /// What every new engine is given, under a name of its own.
    pub setup: Setup,
    pub phase: watch::Sender<Phase>,
    pub index: Shared<Index>,
    pub fleet: Fleet,
    pub admission: Admission,
    pub events: Events,
    pub retention: Retention,
    pub blobs: Blobs,
    pub images: Images,
    pub volumes: Volumes,
    pub networks: Networks,
    pub workloads: Workloads,
    pub execs: Execs,
    pub notices: Notices,
    pub store: Arc<Store>,
    pub started: Timestamp,
    /// How many the front may use.
    pub cores: usize,
    logs: Logs,
    sweeper: Sweeper,
    pub metrics: Metrics,
    bulk: Arc<Semaphore>,
}

impl Service {
    /// Takes up what earlier fronts have left in the directory of `setup`. The process may have so
    /// many `descriptors`. It runs inside `ring::block_on`.
    pub async fn start(
        config: Config,
        setup: Setup,
        descriptors: usize,
    ) -> Result<Arc<Self>, Failure> {
        let engines = config.engines();
        let directory = &setup.directory;
        let opened = Store::open(directory).await;
        let (store, stored) =
            opened.map_err(Stage::Recovering.cannot("read the service's journal"))?;
        let service = Arc::new(Self {
            phase: watch::Sender::new(Phase::Recovering),
            index: Shared::default(),
            fleet: Fleet::new(engines),
            admission: Admission::new(engines, config.max_queued(descriptors)),
            events: Events::open(setup.directory.path(), config.event_bytes()),
            retention: Retention::new(&config),
            blobs: Blobs::new(setup.directory.path(), &setup.settings.files),
            images: Images::new(directory, &setup.settings.image),
            volumes: Volumes::new(directory),
            networks: Networks::new(network::Networks::new(
                directory.path(),
                &setup.settings.network,
            )),
            workloads: Workloads::default(),
            execs: Execs::new(store.clone()),
            notices: Notices::default(),
            store,
            started: Timestamp::now(),
            cores: std::thread::available_parallelism().map_or(1, Into::into),
            logs: Logs::default(),
            sweeper: Sweeper::default(),
            metrics: Metrics::new(),
            bulk: Arc::new(Semaphore::new(BULK_JOBS)),
            config,
            setup,
        });
        let sweeping = sweeper::start(service.clone());
        spawn_local(sweeping.map_err(Stage::Recovering.cannot("watch for the ends of children"))?);
        supervise::adopt_all(&service).map_err(Stage::Recovering.cannot("list the engines"))?;
        service.blobs.remove_temporary();
        let taken_up = service.clone();
        let taking_up = service.on_disk(move |directory| {
            taken_up.images.migrate();
            OpenRoot::remove_leftovers(directory)
        });
        if let Err(failure) = taking_up.await {
            tracing::warn!("{}", failure.message);
        }
        tokio::spawn(workload::recover(&service, &stored));
        service.recover_execs(&stored);
        spawn_local(recover(service.clone()));
        spawn_local(retention::run(service.clone()));
        let flushed = service.clone();
        tokio::spawn(async move { flushed.events.keep_flushed().await });
        Ok(service)
    }

    /// Keeps the engines running until a shutdown has ended them, or none can start at all.
    pub async fn run(self: &Arc<Self>) -> Result<(), Failure> {
        supervise::run(self).await
    }

    /// Returns once launches are taken.
    pub async fn until_ready(&self) {
        self.reached(Phase::Serving).await;
        self.fleet
            .until(|| self.fleet.is_serving().then_some(()))
            .await;
    }

    /// Writes out what is still in memory, before the front ends.
    pub async fn close(&self) {
        // A disk that does not answer must not keep the front from ending.
        let flushed = async { tokio::join!(self.events.flush(), self.store.flush()) };
        let _ = timeout(RECOVERY_TIMEOUT, flushed).await;
        if self.fleet.has_ended() {
            self.dismantle_networks().await;
            self.on_disk(retention::empty_trash).await;
        }
    }

    pub fn directory(&self) -> &Directory {
        &self.setup.directory
    }

    pub async fn reached(&self, phase: Phase) {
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
        match (
            self.workloads.owner_of(&outline.id),
            Kind::of(before, outline.state),
        ) {
            (None, kind) => self.events.append(kind, &view),
            (Some(workload), Kind::Changed) => workload.log_event(Kind::Changed),
            // A workload logs the start and the end of an attempt when its machine has taken them in.
            (Some(_), _) => {}
        }
        self.metrics.observe(before, outline);
        if outline.state == State::Finished {
            self.retention.add(outline);

            self.fleet.container_finished(engine);
        }
    }

    /// Runs `job`, which may wait for the disk, on another thread.
    pub async fn on_disk<T: Send + 'static>(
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
    pub async fn in_bulk<T: Send + 'static>(
        &self,
        job: impl FnOnce(&Directory) -> T + Send + 'static,
    ) -> T {
        let turn = self.bulk.clone().acquire_owned().await;
        self.on_disk(move |directory| (job(directory), turn).0)
            .await
    }
}

async fn recover(service: Arc<Service>) {
    let recovered = || service.fleet.recovering().is_none().then_some(());
    // An engine that does not answer holds up only the requests about its own containers.
    let _ = timeout(RECOVERY_TIMEOUT, service.fleet.until(recovered)).await;
    service.fleet.give_up_on_the_silent();
    service.phase.send_replace(Phase::Serving);
    loop {
        let complete = recovered().is_some();
        history::reconcile(&service).await;
        service.phase.send_replace(Phase::Reconciled);
        if complete {
            return;
        }
        service.fleet.until(recovered).await;
    }
}

/// The names of the workloads by their ids, and by the prefixes of their attempts' ids. It needs no
/// server, and blocks.
pub fn stored_names(directory: &Directory) -> HashMap<Id, String> {
    let mut names = HashMap::new();
    for (definition, _) in Stored::read(directory)
        .unwrap_or_default()
        .workloads
        .values()
    {
        for id in [&definition.id, &definition.prefix] {
            names.insert(id.clone(), definition.name.to_string());
        }
    }
    names
}
