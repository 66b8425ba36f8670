//! An engine's scratch folders, and the [bases](super::base) that are mounted over them.

use std::{
    cell::{Cell, OnceCell, RefCell},
    collections::HashMap,
    fs, io,
    os::unix::fs::DirBuilderExt,
    path::{Path, PathBuf},
    rc::Rc,
    sync::Arc,
    time::Duration,
};

use tokio::{
    sync::Notify,
    task::{JoinHandle, spawn_local},
    time::{Instant, sleep, timeout},
};

use super::{KeptLayer, Layout, RootPin, base::Base, failure, scratch};
use crate::{
    spawn::{self, PreparedBase},
    spec::{Failure, Stage},
};

const MAX_BASES: u64 = 128;
/// So many bases are made at once.
const MAX_BUILDING: usize = 4;
/// A base is let go when it has been idle, or with one container, for this long.
const LIFETIME: Duration = Duration::from_secs(2);
const BUILD_TIMEOUT: Duration = Duration::from_secs(10);
/// A result waits so long for the removal of its container's files, which then goes on alone.
const REMOVAL_PATIENCE: Duration = Duration::from_millis(100);

struct Pooled {
    number: u64,
    base: Base,
    since: Instant,
    is_used: bool,
    /// Its container is done with it, and has yet to be finished.
    is_returned: bool,
}

/// What a container has from the pool.
pub struct Reservation {
    /// That of its scratch folder.
    pub number: u64,
    pub base: Option<PreparedBase>,
    /// That of the base, if its overlay is durable.
    pub pin: Option<Arc<RootPin>>,
    /// An earlier container has had it.
    pub recycled: bool,
}

#[derive(Clone)]
pub struct Pool(Rc<State>);

struct State {
    folder: PathBuf,
    capacity: usize,
    next_number: Cell<u64>,
    /// The latest last.
    idle: RefCell<Vec<Pooled>>,
    lent: RefCell<HashMap<u64, Pooled>>,
    building: Cell<usize>,
    /// Tasks that build, renew or remove.
    tasks: Cell<usize>,
    task_ended: Notify,
    has_janitor: Cell<bool>,
    /// A scratch folder without a record holds a kept layer that could not be taken out.
    holds_lost_layer: Cell<bool>,
    /// See [`scratch::reorders_changes`].
    reorders_changes: OnceCell<bool>,
}

impl Pool {
    pub const DESCRIPTORS_EACH: u64 = Base::DESCRIPTORS;

    /// How many bases a process with so many descriptors keeps.
    pub fn capacity(descriptors: u64) -> u64 {
        MAX_BASES.min(descriptors / 192)
    }

    /// Touches nothing until it is used.
    pub fn new(folder: PathBuf, capacity: u64) -> Self {
        Self(Rc::new(State {
            folder,
            capacity: capacity as usize,
            next_number: Cell::new(1),
            idle: RefCell::default(),
            lent: RefCell::default(),
            building: Cell::new(0),
            tasks: Cell::new(0),
            task_ended: Notify::new(),
            has_janitor: Cell::new(false),
            holds_lost_layer: Cell::new(false),
            reorders_changes: OnceCell::new(),
        }))
    }

    pub fn path(&self, number: u64) -> PathBuf {
        self.0.folder.join(number.to_string())
    }

    fn fresh(&self) -> u64 {
        self.0.next_number.replace(self.0.next_number.get() + 1)
    }

    /// The pool is not removed before `task` has ended.
    fn start<T: 'static>(&self, task: impl AsyncFnOnce(Self) -> T + 'static) -> JoinHandle<T> {
        let pool = self.clone();
        pool.0.tasks.update(|count| count + 1);
        spawn_local(async move {
            let output = task(pool.clone()).await;
            pool.0.tasks.update(|count| count - 1);
            pool.0.task_ended.notify_waiters();
            output
        })
    }

    /// Makes nothing: [`fill`](Self::fill) does. With `prepared`, the container gets a base if one
    /// is ready, and the next of its kind finds one.
    pub fn reserve(&self, layout: &Layout, prepared: bool) -> Reservation {
        let mut idle = self.0.idle.borrow_mut();
        let fits = |pooled: &Pooled| prepared && pooled.base.fits(layout);
        let taken = idle.iter().rposition(fits).map(|index| idle.remove(index));
        let count = idle.len() + self.0.lent.borrow().len() + self.0.tasks.get();
        // A base that has come back once is likely to do so again.
        if prepared
            && !taken.as_ref().is_some_and(|pooled| pooled.is_used)
            && !idle.iter().any(fits)
            && count < self.0.capacity
            && self.0.building.get() < MAX_BUILDING
        {
            let template = Rc::new(layout.clone());
            self.0.building.update(|count| count + 1);
            self.start(async move |pool| pool.prepare(template).await);
        }
        let Some(mut pooled) = taken else {
            return Reservation {
                number: self.fresh(),
                base: None,
                pin: None,
                recycled: false,
            };
        };
        let reservation = Reservation {
            number: pooled.number,
            base: Some(pooled.base.prepared().clone()),
            pin: pooled.base.pin(),
            recycled: pooled.is_used,
        };
        pooled.since = Instant::now();
        pooled.is_used = true;
        self.0.lent.borrow_mut().insert(pooled.number, pooled);
        reservation
    }

    /// Gives the scratch folder what the container needs in it.
    pub fn fill(&self, number: u64, layout: &Layout) -> Result<(), Failure> {
        if let Some(pooled) = self.0.lent.borrow_mut().get_mut(&number) {
            return pooled.base.fill(layout);
        }
        let Some(scratch) = &layout.scratch else {
            return Ok(());
        };
        let made = self.make_folder();
        made.map_err(|error| failure(format!("cannot create {:?}", self.0.folder), error))?;
        scratch.make(&self.path(number))
    }

    fn make_folder(&self) -> io::Result<()> {
        match fs::DirBuilder::new().mode(0o700).create(&self.0.folder) {
            Err(error) if error.kind() == io::ErrorKind::AlreadyExists => Ok(()),
            made => made.map(|()| crate::sys::spread::spread_subdirectories(&self.0.folder)),
        }
    }

    /// If it fails, each launch makes its own base, and says why that fails.
    async fn prepare(&self, template: Rc<Layout>) {
        let number = self.fresh();
        let build = async {
            self.fill(number, &template).map_err(io::Error::other)?;
            if template.scratch.is_none() {
                // Its containers keep their FIFOs there.
                self.make_folder()?;
                fs::create_dir(self.path(number))?;
            }
            Base::build(template, self.path(number)).await
        };
        let built = timeout(BUILD_TIMEOUT, build).await;
        self.0.building.update(|count| count - 1);
        match built {
            Ok(Ok(base)) => self.make_idle(Pooled {
                number,
                base,
                since: Instant::now(),
                is_used: false,
                is_returned: false,
            }),
            _ => self.discard_later(vec![number], Vec::new()),
        }
    }

    fn make_idle(&self, mut pooled: Pooled) {
        pooled.since = Instant::now();
        pooled.is_returned = false;
        self.0.idle.borrow_mut().push(pooled);
        if !self.0.has_janitor.replace(true) {
            spawn_local(self.clone().expire());
        }
    }

    /// Unmounts `bases`, and removes the scratch folders `numbers`.
    async fn discard(&self, numbers: Vec<u64>, bases: Vec<Pooled>) -> Result<(), Failure> {
        let paths = Vec::from_iter(numbers.into_iter().map(|number| self.path(number)));
        let mounts = Vec::from_iter(bases.into_iter().map(|pooled| pooled.base.into_mounts()));
        let removed = spawn::off_thread(move || {
            drop(mounts);
            Vec::from_iter(paths.iter().map(|path| scratch::remove(path)))
        });
        let removed = removed
            .await
            .map_err(Stage::Destroying.cannot("remove temporary files"))?;
        removed.into_iter().collect()
    }

    /// What this cannot remove is met again when the pool is removed.
    fn discard_later(&self, numbers: Vec<u64>, bases: Vec<Pooled>) {
        self.start(async move |pool| drop(pool.discard(numbers, bases).await));
    }

    /// With no base left it needs no timer.
    async fn expire(self) {
        while !self.0.idle.borrow().is_empty() || !self.0.lent.borrow().is_empty() {
            sleep(LIFETIME / 4).await;
            let is_old = |pooled: &Pooled| !pooled.is_returned && pooled.since.elapsed() > LIFETIME;
            let mut idle = self.0.idle.borrow_mut();
            let mut bases = Vec::from_iter(idle.extract_if(.., |pooled| is_old(pooled)));
            let numbers = bases.iter().map(|pooled| pooled.number).collect();
            // A container that lives on has its own copy of the namespace.
            let mut lent = self.0.lent.borrow_mut();
            let outlived = lent.extract_if(|_, pooled| is_old(pooled));
            bases.extend(outlived.map(|(_, pooled)| pooled));
            if !bases.is_empty() {
                self.discard_later(numbers, bases);
            }
        }
        self.0.has_janitor.set(false);
    }

    /// Keeps what a container has written as `layer`, once its processes have all ended. It may be
    /// repeated.
    pub fn keep_layer(
        &self,
        number: u64,
        layer: &KeptLayer,
        is_shifted: bool,
    ) -> Result<(), Failure> {
        match self.0.lent.borrow_mut().get_mut(&number) {
            Some(pooled) => pooled.base.keep_layer(layer, is_shifted),
            None => layer.take_back(&self.path(number), is_shifted),
        }?;
        layer.unmark(&self.path(number))
    }

    /// Sees to it that the entries of `folder` reach the disk before any file that is synced later.
    /// So a power cut cannot part a kept layer from what says where it is.
    pub async fn order_entries(&self, folder: &Path) -> Result<(), Failure> {
        let reorders = || scratch::reorders_changes(&self.0.folder);
        if !self.0.reorders_changes.get_or_init(reorders) {
            return Ok(());
        }
        let path = folder.to_owned();
        let synced = spawn::off_thread(move || fs::File::open(path)?.sync_all()).await;
        match synced.flatten() {
            Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(()),
            synced => synced.map_err(|error| failure(format!("cannot sync {folder:?}"), error)),
        }
    }

    /// For a container whose processes have all ended. With `reusable`, its base is kept. It may be
    /// repeated.
    pub async fn release(&self, number: u64, reusable: bool) -> Result<(), Failure> {
        let mut pooled = self.0.lent.borrow_mut().remove(&number);
        if let Some(kept) = pooled.as_mut().filter(|_| reusable)
            // The layer's next container must not find it under this overlay as well.
            && (!kept.base.is_spent() || kept.base.renew().await.is_ok())
        {
            kept.is_returned = true;
            self.0
                .lent
                .borrow_mut()
                .extend(pooled.map(|kept| (number, kept)));
            return Ok(());
        }
        if pooled.is_none() && !self.path(number).exists() {
            return Ok(());
        }
        let mounts = pooled.map(|pooled| pooled.base.into_mounts());
        if let Some(mounts) = mounts {
            let unmounted = spawn::off_thread(move || drop(mounts)).await;
            unmounted.map_err(Stage::Destroying.cannot("start a thread"))?;
        }
        let removal = self.start(async move |pool| pool.discard(vec![number], Vec::new()).await);
        match timeout(REMOVAL_PATIENCE, removal).await {
            Ok(Ok(removed)) => removed,
            _ => Ok(()),
        }
    }

    /// Renews a base that was kept, and lets the next container have it. No record may name it any
    /// more.
    pub fn offer(&self, number: u64) {
        let Some(mut pooled) = self.0.lent.borrow_mut().remove(&number) else {
            return;
        };
        if pooled.base.renew_quickly() {
            return self.make_idle(pooled);
        }
        self.start(async move |pool| match pooled.base.renew().await {
            Ok(()) => pool.make_idle(pooled),
            Err(_) => pool.discard_later(vec![number], vec![pooled]),
        });
    }

    /// Removes what a dead engine has left, but for kept layers and the folders that its records name.
    pub fn recover(&self, recorded: &[u64]) -> Result<(), Failure> {
        let entries = match fs::read_dir(&self.0.folder) {
            Err(error) if error.kind() == io::ErrorKind::NotFound => None,
            entries => Some(entries.map_err(Stage::Recovering.cannot("list the scratch folders"))?),
        };
        let number = |entry: fs::DirEntry| entry.file_name().to_str()?.parse().ok();
        let mut found: Vec<u64> = entries
            .into_iter()
            .flatten()
            .flatten()
            .filter_map(number)
            .collect();
        let highest = found.iter().chain(recorded).max();
        self.0
            .next_number
            .set(highest.map_or(1, |number| number + 1));
        found.retain(|number| !recorded.contains(number));
        let mut rescued = Ok(());
        found.retain(|&number| {
            let failure = self
                .rescue_layer(number)
                .map_err(|failure| rescued = Err(failure));
            failure.is_ok()
        });
        self.0.holds_lost_layer.set(rescued.is_err());
        if !found.is_empty() {
            self.discard_later(found, Vec::new());
        }
        rescued
    }

    /// Takes a kept layer out of a scratch folder that no record names.
    fn rescue_layer(&self, number: u64) -> Result<(), Failure> {
        match KeptLayer::marked_in(&self.path(number))? {
            Some((layer, is_shifted)) => self.keep_layer(number, &layer, is_shifted),
            None => Ok(()),
        }
    }

    /// For an engine that has no container left.
    pub async fn remove(&self) -> Result<(), Failure> {
        while self.0.tasks.get() > 0 {
            self.0.task_ended.notified().await;
        }
        let bases = self.0.idle.take();
        if !bases.is_empty() {
            self.discard(Vec::new(), bases).await?;
        }
        if self.0.holds_lost_layer.get() {
            let message = format!(
                "{:?} still has a kept layer; the next engine takes it out",
                self.0.folder
            );
            return Err(Failure::new(Stage::Destroying, message));
        }
        scratch::remove(&self.0.folder)
    }
}
