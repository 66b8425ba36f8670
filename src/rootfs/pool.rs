//! An engine's scratch folders, and the bases that are mounted over them before they are asked for.
//!
//! A prepared base is a mount namespace with a root and its `/dev`. A container gets a copy of that
//! namespace, and so shares its file systems. If the container leaves them as it found them, the
//! next one of the same template gets them too.

use std::{
    cell::{Cell, RefCell},
    collections::HashMap,
    fs, io,
    os::{
        fd::OwnedFd,
        unix::{fs::DirBuilderExt, net::UnixStream},
    },
    path::PathBuf,
    rc::Rc,
    sync::Arc,
    time::Duration,
};

use tokio::{
    task::spawn_local,
    time::{Instant, sleep, timeout},
};

use super::{Layout, failure, scratch, witness::Witness};
use crate::{
    spawn::{self, Options, Plan, Shared},
    spec::{
        Failure, Stage,
        blueprint::{Root, UPPER},
    },
};

const MAX_BASES: u64 = 128;
/// So many bases are made at once.
const MAX_UNDER_WAY: usize = 4;
/// A base is let go when it has been idle, or with one container, for this long.
const LIFETIME: Duration = Duration::from_secs(2);
const BUILD_TIMEOUT: Duration = Duration::from_secs(10);

struct Base {
    number: u64,
    /// That of the launch which it was made after.
    template: Rc<Layout>,
    kernel: (Shared, Witness),
    /// What the files of its scratch folder hold now.
    files: Vec<(PathBuf, String)>,
    since: Instant,
    is_used: bool,
    /// Its container has left it clean, and has yet to be finished.
    is_returned: bool,
}

/// What a container has from the pool.
pub struct Lease {
    pub number: u64,
    /// For [`Options::base`].
    pub base: Option<Shared>,
    /// An earlier container has had it.
    pub recycled: bool,
    /// Its files are already those of this container.
    is_filled: bool,
}

impl Lease {
    fn without_base(number: u64) -> Self {
        Self {
            number,
            base: None,
            recycled: false,
            is_filled: false,
        }
    }
}

fn scratch_files(layout: &Layout) -> Vec<(PathBuf, String)> {
    (layout.scratch.as_ref()).map_or_else(Vec::new, |scratch| scratch.files.clone())
}

#[derive(Clone)]
pub struct Pool(Rc<State>);

struct State {
    folder: PathBuf,
    capacity: usize,
    next_number: Cell<u64>,
    /// The latest last.
    idle: RefCell<Vec<Base>>,
    lent: RefCell<HashMap<u64, Base>>,
    under_way: Cell<usize>,
    has_janitor: Cell<bool>,
}

impl Pool {
    /// A namespace and two directories.
    pub const DESCRIPTORS_EACH: u64 = 3;

    /// How many bases a process with so many descriptors keeps.
    pub fn capacity(descriptors: u64) -> u64 {
        MAX_BASES.min(descriptors / 128)
    }

    /// Touches nothing until it is used.
    pub fn new(folder: PathBuf, capacity: u64) -> Self {
        Self(Rc::new(State {
            folder,
            capacity: capacity as usize,
            next_number: Cell::new(1),
            idle: RefCell::default(),
            lent: RefCell::default(),
            under_way: Cell::new(0),
            has_janitor: Cell::new(false),
        }))
    }

    pub fn path(&self, number: u64) -> PathBuf {
        self.0.folder.join(number.to_string())
    }

    fn fresh(&self) -> u64 {
        self.0.next_number.replace(self.0.next_number.get() + 1)
    }

    /// Makes nothing: [`fill`](Self::fill) does. With `prepared`, the container gets a base if one
    /// is ready, and the next of its kind finds one.
    pub fn reserve(&self, layout: &Layout, prepared: bool) -> Lease {
        let mut idle = self.0.idle.borrow_mut();
        let fits = |base: &Base| prepared && base.template.shares_base_with(layout);
        let base = idle.iter().rposition(fits).map(|index| idle.remove(index));
        let count = idle.len() + self.0.lent.borrow().len() + self.0.under_way.get();
        // A base that has come back unchanged is likely to do so again.
        if prepared
            && !base.as_ref().is_some_and(|base| base.is_used)
            && !idle.iter().any(fits)
            && count < self.0.capacity
            && self.0.under_way.get() < MAX_UNDER_WAY
        {
            self.0.under_way.update(|count| count + 1);
            spawn_local(self.clone().prepare(layout.clone().into()));
        }
        let Some(base) = base else {
            return Lease::without_base(self.fresh());
        };
        let files = scratch_files(layout);
        let lease = Lease {
            number: base.number,
            base: Some(base.kernel.0.clone()),
            recycled: base.is_used,
            is_filled: base.files == files,
        };
        let base = Base {
            since: Instant::now(),
            is_used: true,
            files,
            ..base
        };
        self.0.lent.borrow_mut().insert(base.number, base);
        lease
    }

    /// Gives the scratch folder what the container needs in it.
    pub fn fill(&self, lease: &Lease, layout: &Layout) -> Result<(), Failure> {
        match (&layout.scratch, &lease.base) {
            (None, _) => Ok(()),
            _ if lease.is_filled => Ok(()),
            (Some(scratch), Some(_)) => scratch.refill(&self.path(lease.number)),
            (Some(scratch), None) => {
                self.make_folder().map_err(|error| {
                    failure(format!("cannot create {:?}", self.0.folder), error)
                })?;
                scratch.make(&self.path(lease.number))
            }
        }
    }

    fn make_folder(&self) -> io::Result<()> {
        match fs::DirBuilder::new().mode(0o700).create(&self.0.folder) {
            Err(error) if error.kind() == io::ErrorKind::AlreadyExists => Ok(()),
            made => made.map(|()| crate::sys::spread::spread_subdirectories(&self.0.folder)),
        }
    }

    /// If it fails, each launch makes its own base, and says why that fails.
    async fn prepare(self, template: Rc<Layout>) {
        let number = self.fresh();
        match timeout(BUILD_TIMEOUT, self.build(number, &template)).await {
            Ok(Ok(kernel)) => {
                let since = Instant::now();
                let base = Base {
                    number,
                    files: scratch_files(&template),
                    template,
                    kernel,
                    since,
                    is_used: false,
                    is_returned: false,
                };
                self.0.idle.borrow_mut().push(base);
                if !self.0.has_janitor.replace(true) {
                    spawn_local(self.clone().expire());
                }
            }
            _ => drop(self.discard(vec![number], Vec::new()).await),
        }
        self.0.under_way.update(|count| count - 1);
    }

    async fn build(&self, number: u64, template: &Layout) -> io::Result<(Shared, Witness)> {
        self.fill(&Lease::without_base(number), template)
            .map_err(io::Error::other)?;
        if template.scratch.is_none() {
            // Its containers keep their FIFOs there.
            self.make_folder()
                .and_then(|()| fs::create_dir(self.path(number)))?;
        }
        let (ours, theirs) = UnixStream::pair()?;
        let root = &template.blueprint.base.root;
        // The root of a bundle is the host's own directory, which is meant to be shared.
        let watched: &[_] = if matches!(root, Root::Directory(_)) {
            &[c"/dev"]
        } else {
            &[c"/dev", c"/"]
        };
        let options = Options {
            user_namespace: template.user_namespace.clone(),
            scratch: self.path(number),
            expose: Some((Arc::new(theirs.into()), watched)),
            ..Options::default()
        };
        let plan = Plan::base(&template.blueprint, &options).map_err(io::Error::other)?;
        spawn::spawn(plan)
            .await
            .map_err(io::Error::other)?
            .wait()
            .await?;
        let receive = || spawn::receive_descriptor(&ours);
        let (namespace, dev): (OwnedFd, _) = (receive()?, receive()?);
        let own_root = (watched.len() > 1).then(receive).transpose()?;
        // Only in an empty writable layer does every change reach the top directory.
        if matches!(root, Root::Overlay(_))
            && fs::read_dir(options.scratch.join(UPPER))?.next().is_some()
        {
            return Err(io::ErrorKind::DirectoryNotEmpty.into());
        }
        Ok((namespace.into(), Witness::new(dev, own_root).await?))
    }

    /// Unmounts `bases`, and removes the scratch folders `numbers`.
    async fn discard(&self, numbers: Vec<u64>, bases: Vec<Base>) -> Result<(), Failure> {
        let paths: Vec<_> = numbers
            .into_iter()
            .map(|number| self.path(number))
            .collect();
        let mounted: Vec<_> = bases.into_iter().map(|base| base.kernel).collect();
        let removed = spawn::off_thread(move || {
            drop(mounted);
            Vec::from_iter(paths.iter().map(|path| scratch::remove(path)))
        });
        let removed = removed
            .await
            .map_err(Stage::Destroying.cannot("remove temporary files"))?;
        removed.into_iter().collect()
    }

    /// What this cannot remove is met again when the pool is removed.
    fn discard_later(&self, numbers: Vec<u64>, bases: Vec<Base>) {
        let pool = self.clone();
        pool.0.under_way.update(|count| count + 1);
        spawn_local(async move {
            let _ = pool.discard(numbers, bases).await;
            pool.0.under_way.update(|count| count - 1);
        });
    }

    /// With no base left it needs no timer.
    async fn expire(self) {
        while !self.0.idle.borrow().is_empty() || !self.0.lent.borrow().is_empty() {
            sleep(LIFETIME / 4).await;
            let is_old = |base: &Base| !base.is_returned && base.since.elapsed() > LIFETIME;
            let mut bases: Vec<_> = self
                .0
                .idle
                .borrow_mut()
                .extract_if(.., |base| is_old(base))
                .collect();
            let numbers = bases.iter().map(|base| base.number).collect();
            // A container that lives on has its own copy of the namespace.
            bases.extend(
                self.0
                    .lent
                    .borrow_mut()
                    .extract_if(|_, base| is_old(base))
                    .map(|(_, base)| base),
            );
            if !bases.is_empty() {
                self.discard_later(numbers, bases);
            }
        }
        self.0.has_janitor.set(false);
    }

    /// For a container whose processes have all ended. With `reusable`, a base that it has not
    /// changed is kept. It may be repeated.
    pub async fn release(&self, number: u64, reusable: bool) -> Result<(), Failure> {
        if let Some(base) = self
            .0
            .lent
            .borrow_mut()
            .get_mut(&number)
            .filter(|_| reusable)
        {
            base.is_returned = base.kernel.1.saw_no_change();
            if base.is_returned {
                return Ok(());
            }
        }
        let base = self.0.lent.borrow_mut().remove(&number);
        match base.is_some() || self.path(number).exists() {
            true => self.discard(vec![number], base.into_iter().collect()).await,
            false => Ok(()),
        }
    }

    /// Lets the next container have a base that was kept. No record may name it any more.
    pub fn offer(&self, number: u64) {
        if let Some(base) = self.0.lent.borrow_mut().remove(&number) {
            let base = Base {
                since: Instant::now(),
                is_returned: false,
                ..base
            };
            self.0.idle.borrow_mut().push(base);
        }
    }

    /// Removes what a dead engine has left, but for the folders that its records name.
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
        if !found.is_empty() {
            self.discard_later(found, Vec::new());
        }
        Ok(())
    }

    /// For an engine that has no container left.
    pub async fn remove(&self) -> Result<(), Failure> {
        while self.0.under_way.get() > 0 {
            sleep(Duration::from_millis(1)).await;
        }
        let bases = self.0.idle.take();
        if !bases.is_empty() {
            self.discard(Vec::new(), bases).await?;
        }
        scratch::remove(&self.0.folder)
    }
}
