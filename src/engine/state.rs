//! An engine: what its containers share, and its own beginning and end.

use std::{
    cell::{Cell, RefCell},
    collections::HashMap,
    ops::Deref,
    rc::Rc,
    time::Duration,
};

use tokio::sync::{Notify, Semaphore};

use super::{
    Settings,
    container::Container,
    journal::{Journal, Recovered},
    protocol::{self, Hello},
    recovery,
    run::Folders,
};
use crate::{
    cgroup::Parent,
    journal::{Directory, EngineDirectory, EngineName, Record, Role},
    launch::{Launcher, Places, warm_caches},
    lease::Leases,
    spawn,
    spec::{Failure, Id, Spec, Stage},
};

/// In an engine's directory.
pub(super) const SCRATCH: &str = "scratch";
/// The hard links that mark a container's owner are bounded too.
const MAX_CONTAINERS: usize = 10_000;
/// How many may hold the further descriptors of a spawn at once.
const STARTING: usize = 16;
const CLOSING_TIMEOUT: Duration = Duration::from_secs(10);

#[derive(Clone)]
pub struct Setup {
    pub directory: Directory,
    pub name: EngineName,
    pub settings: Settings,
    pub cgroups: Parent,
}

#[derive(Clone)]
pub struct Engine(Rc<Shared>);

pub struct Shared {
    pub(super) home: EngineDirectory,
    pub(super) journal: Journal,
    pub(super) launcher: Launcher,
    pub(super) starting: Semaphore,
    pub(super) containers: RefCell<HashMap<Id, Rc<Container>>>,
    pub(super) capacity: usize,
    pub(super) execs: super::exec::Table,
    pub(super) run_folders: Folders,
    /// How many runs are under way, or wait for their answer to be read.
    pub(super) runs: Cell<usize>,
    pub(super) retiring: Cell<bool>,
    /// Its [disk guard](super::disk_guard) runs.
    pub(super) is_guarded: Cell<bool>,
    /// It ends once its containers are settled, without waiting for overdue cleanups.
    pub(super) shutting_down: Cell<bool>,
    /// A container has settled, or one of the two flags was set.
    pub(super) settling: Notify,
    pub(super) warnings: RefCell<Vec<String>>,
    /// As in its hello.
    pub(super) binary: RefCell<String>,
    pub(super) on_change: Box<dyn Fn(Record)>,
}

impl Deref for Engine {
    type Target = Shared;

    fn deref(&self) -> &Shared {
        &self.0
    }
}

impl Engine {
    /// Takes the named engine directory, and recovers whatever a dead engine left there.
    pub async fn open(setup: Setup, on_change: impl Fn(Record) + 'static) -> Result<Self, Failure> {
        let path = setup.directory.engine(&setup.name);
        let unusable = |error| Failure::io(Stage::Queued, format!("cannot use {path:?}"), error);
        let home = EngineDirectory::take(&setup.directory, &setup.name).map_err(unusable)?;
        let taken = || Failure::new(Stage::Recovering, format!("engine {} is alive", setup.name));
        Self::in_directory(
            home.ok_or_else(taken)?,
            setup.settings,
            Some(setup.cgroups),
            on_change,
        )
        .await
    }

    /// As [`open`](Self::open), for an engine that will launch `spec` and nothing else.
    pub async fn open_for_one(
        setup: Setup,
        spec: &Spec,
        on_change: impl Fn(Record) + 'static,
    ) -> Result<Self, Failure> {
        warm_caches(spec);
        let engine = Self::open(setup, on_change).await?;
        engine.launcher.expect_only(spec);
        Ok(engine)
    }

    /// Without `cgroups` it can only recover.
    pub(super) async fn in_directory(
        home: EngineDirectory,
        settings: Settings,
        cgroups: Option<Parent>,
        on_change: impl Fn(Record) + 'static,
    ) -> Result<Self, Failure> {
        let descriptors = spawn::prepare();
        spawn::expose_jobs_to_oom();

        let (journal, recovered) = Journal::open(&home).await?;
        let (parent, moved) = choose_parent(&recovered, cgroups).await?;
        let directory = home.directory().clone();
        let places = Places {
            directory: &directory,
            scratch: home.path().join(SCRATCH),
            cgroups: &parent,
            subtree: format!("{}{}", directory.cgroup_prefix(), home.name()),
            leases: Leases::open(&home.path())
                .map_err(Stage::Recovering.cannot("read the leases"))?,
        };
        let Settings {
            network,
            image,
            files,
            no_recycle,
            ..
        } = settings;
        let launcher = Launcher::new(places, (network, image, files), !no_recycle, descriptors);
        let engine = Self(Rc::new(Shared {
            run_folders: Folders::new(&home.path()),
            execs: super::exec::Table::new(descriptors),
            runs: Cell::new(0),
            home,
            journal,
            capacity: launcher.capacity().min(MAX_CONTAINERS),
            launcher,
            starting: Semaphore::new(STARTING),
            containers: RefCell::default(),

            retiring: Cell::new(moved),
            is_guarded: Cell::new(false),
            shutting_down: Cell::new(false),
            settling: Notify::new(),
            warnings: RefCell::default(),
            binary: RefCell::default(),
            on_change: Box::new(on_change),
        }));
        recovery::recover(&engine, recovered).await?;
        Ok(engine)
    }

    pub(super) fn serves(&self) -> bool {
        self.home.name().role() == Role::Server
    }

    /// A foreground engine needs no reserve, since its containers die with it.
    pub(super) fn reserve_for(&self, containers: usize) {
        if self.serves() {
            self.journal.reserve_for(containers);
            self.home.reserve_for(containers);
        }
    }

    pub(super) fn all(&self) -> Vec<Rc<Container>> {
        self.containers.borrow().values().cloned().collect()
    }

    pub(super) fn hello(&self) -> Hello {
        Hello {
            protocol: protocol::VERSION,
            name: self.home.name().clone(),
            pid: std::process::id() as i32,
            version: env!("CARGO_PKG_VERSION").into(),
            binary: self.binary.borrow().clone(),
            capacity: self.capacity,
            retiring: self.retiring.get(),
            warnings: self.warnings.borrow().clone(),
            containers: self
                .all()
                .iter()
                .filter(|container| !container.is_run(self))
                .map(|container| container.record(self))
                .collect(),
        }
    }

    /// Returns when it is retiring and has nothing left to wait for.
    pub(super) async fn until_done(&self) {
        let patient = || self.serves() && !self.shutting_down.get();
        let is_over = |container: &Rc<Container>| !patient() && container.is_settled();
        while !(self.retiring.get()
            && self.runs.get() == 0
            && self.containers.borrow().values().all(is_over))
        {
            self.settling.notified().await;
        }
    }

    /// Leaves its directory for a later engine unless everything is released.
    pub async fn close(self) {
        if !self.containers.borrow().is_empty() {
            return;
        }
        let vacated = async {
            self.launcher.close(CLOSING_TIMEOUT).await?;
            self.run_folders.close().await?;
            let unvacated =
                |error| Failure::io(Stage::Destroying, "cannot remove a journal", error);
            if self.serves() {
                self.journal
                    .make_results_durable()
                    .await
                    .map_err(unvacated)?;
            }
            self.home.vacate().map_err(unvacated)
        };
        if let Err(failure) = vacated.await {
            tracing::warn!("engine {}: {}", self.home.name(), failure.message);
        }
    }
}

/// An engine stays with the cgroups of its journal. If new containers belong elsewhere, it takes
/// none, which the second value says.
async fn choose_parent(
    recovered: &Recovered,
    wanted: Option<Parent>,
) -> Result<(Parent, bool), Failure> {
    match (recovered.cgroups.clone(), wanted) {
        (Some(recorded), wanted) => {
            let same = wanted.is_some_and(|wanted| wanted.paths().eq(recorded.paths()));
            Ok((recorded, !same))
        }
        (None, Some(wanted)) => Ok((wanted, false)),
        (None, None) => Ok((Parent::discover(None).await?, true)),
    }
}
