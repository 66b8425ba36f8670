//! One container's cgroup: its name, the hierarchies that it has joined, and its creation.

use std::{
    cell::{Cell, RefCell},
    collections::BTreeSet,
    io::{self, ErrorKind},
    path::{Path, PathBuf},
    rc::Rc,
    sync::{Arc, OnceLock},
};

use rustix::fs::OFlags;
use serde::{Deserialize, Serialize};

use super::{
    Controller, Parent, devices,
    directory::{self, OWN},
    file,
    oom::Watch,
    parent::Hierarchy,
    pool::Reuse,
    settings::{self, Setting},
    tree::Shared,
    update::Age,
};
use crate::{
    ring::{Fd, shortage},
    spawn::Placement,
    spec::{Failure, Stage, resources::Resources},
};

/// What an engine records to find a cgroup again after a crash.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Lease {
    /// Relative to the tree.
    pub name: String,
    /// Of a recycled v2 cgroup, whose counter cannot be reset: what earlier containers used.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub(super) cpu_before_us: Option<u64>,
    /// Of a pod's child on v2: the forks that the limits of its pods had refused before it began.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub(super) pod_refusals_before: Option<u64>,
}

/// Hierarchies by their index in the parent.
#[derive(Clone, Copy, Debug, Default)]
pub(super) struct Joined(u64);

#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) enum Purpose {
    Container,
    /// Only keeps track of processes.
    Helper,
    /// Outside any tree. Its callers expect it in every hierarchy.
    Standalone,
}

/// Dropping it removes nothing: [`Cgroup::release`] does.
#[derive(Debug)]
pub struct Cgroup {
    pub(super) parent: Parent,
    pub(super) name: String,
    pub(super) purpose: Purpose,
    /// As first asked for.
    pub(super) resources: Rc<Resources>,
    /// `None` where others may add to it, as a pod's members do, so only the kernel knows.
    pub(super) joined: Cell<Option<Joined>>,
    pub(super) tree: Option<Rc<Shared>>,
    pub(super) reuse: Reuse,
    pub(super) watch: RefCell<Watch>,
    /// Forks refused before [`Cgroup::kill`] began to refuse all of them.
    pub(super) refused_forks: Cell<Option<u64>>,
    pub(super) pod_refusals_before: Cell<Option<u64>>,
    /// Its directory was there before [`Cgroup::create`], with a past that nothing tells.
    was_found: Cell<bool>,
    /// How many reads have failed of a shortage, and the errno of the last.
    shortages: Cell<(u64, Option<i32>)>,
}

impl Cgroup {
    pub(super) fn new(parent: Parent, name: String, purpose: Purpose) -> Self {
        Self {
            parent,
            name,
            purpose,
            resources: Rc::default(),
            joined: Cell::new(None),
            tree: None,
            reuse: Reuse::default(),
            watch: RefCell::default(),
            refused_forks: Cell::new(None),
            pod_refusals_before: Cell::new(None),
            was_found: Cell::new(false),
            shortages: Cell::default(),
        }
    }

    /// Record it before [`create`](Self::create), and again before the first process starts.
    pub fn lease(&self) -> Lease {
        Lease {
            name: self.name.clone(),
            cpu_before_us: self.reuse.cpu_before_us.get(),
            pod_refusals_before: self.pod_refusals_before.get(),
        }
    }

    pub fn mode(&self) -> super::Mode {
        self.parent.mode()
    }

    pub(super) fn is_nested(&self) -> bool {
        self.name.contains('/')
    }

    pub(super) fn directory(&self, hierarchy: &Hierarchy) -> PathBuf {
        hierarchy.path.join(&self.name)
    }

    pub(super) fn path(&self, controller: Controller, file: &str) -> Option<PathBuf> {
        let mut path = self.directory(self.parent.hierarchy(controller)?);
        path.push(file);
        Some(path)
    }

    pub(super) fn is_v2(&self, controller: Controller) -> bool {
        self.parent.hierarchy(controller).is_some_and(|h| h.unified)
    }

    fn held(&self, controller: Controller, file: &str) -> Option<io::Result<Rc<Fd>>> {
        let held = self.reuse.held.borrow();
        held.as_ref()?.file(file, || self.path(controller, file))
    }

    pub(super) async fn read(&self, controller: Controller, file: &str) -> Option<String> {
        self.recording_shortage(match self.held(controller, file) {
            Some(Ok(held)) => held.read_control().await,
            Some(Err(error)) => Err(error),
            None => file::read(&self.path(controller, file)?).await,
        })
    }

    /// Keeps a file that cannot be read just now apart from one that this host does not have.
    pub(super) fn recording_shortage<T>(&self, result: io::Result<T>) -> Option<T> {
        let result = shortage::apart(result).inspect_err(|error| {
            let (count, _) = self.shortages.get();
            self.shortages.set((count + 1, error.raw_os_error()));
        });
        result.ok()?.ok()
    }

    /// What `reads` gives, unless a shortage may have made a counter pass for zero or absent.
    pub(super) async fn unless_short<T>(&self, reads: impl Future<Output = T>) -> io::Result<T> {
        let (before, _) = self.shortages.get();
        let read = reads.await;
        match self.shortages.get() {
            (count, Some(errno)) if count != before => Err(io::Error::from_raw_os_error(errno)),
            _ => Ok(read),
        }
    }

    pub(super) async fn number(&self, controller: Controller, file: &str) -> Option<u64> {
        file::number(&self.read(controller, file).await?)
    }

    pub(super) async fn field(&self, controller: Controller, file: &str, key: &str) -> Option<u64> {
        file::field(&self.read(controller, file).await?, key)
    }

    pub(super) fn write(&self, controller: Controller, file: &str, value: &str) -> io::Result<()> {
        if let Some(held) = self.held(controller, file) {
            return file::write_to(&*held?, value);
        }
        file::write(
            &self.path(controller, file).ok_or(ErrorKind::NotFound)?,
            value,
        )
    }

    /// The hierarchies in which it has a directory now, whoever made that.
    pub(super) fn present(&self) -> impl Iterator<Item = &Hierarchy> {
        let all = self.parent.hierarchies.iter();
        all.filter(|hierarchy| self.directory(hierarchy).exists())
    }

    pub(super) fn members(&self) -> impl Iterator<Item = &Hierarchy> {
        let joined = self.joined.get();
        let is_member = move |index: usize, hierarchy| match joined {
            Some(Joined(bits)) => bits >> index & 1 == 1,
            None => self.directory(hierarchy).exists(),
        };
        let all = self.parent.hierarchies.iter().enumerate();
        all.filter_map(move |(index, hierarchy)| is_member(index, hierarchy).then_some(hierarchy))
    }

    pub(super) fn mark_joined(&self, index: usize) {
        let add = |Joined(bits)| Joined(bits | 1 << index);
        self.joined.set(self.joined.get().map(add));
    }

    /// The hierarchy that every process is put in, whatever its limits.
    pub(super) fn tracker(&self) -> Option<&Hierarchy> {
        let preferred = [Controller::Pids].into_iter().chain(Controller::BASE);
        let mut preferred = preferred.filter_map(|controller| self.parent.hierarchy(controller));
        preferred.next().or(self.parent.hierarchies.first())
    }

    /// Its directory in each hierarchy that it has joined, after where that hierarchy is mounted.
    pub fn directories(&self) -> Vec<(&Path, PathBuf)> {
        let members = self.members();
        members
            .map(|h| (h.mount.as_path(), self.directory(h)))
            .collect()
    }

    /// The v1 cpuset that its processes are in if it has none of its own: that of this process.
    pub async fn inherited_cpuset(&self) -> Option<PathBuf> {
        static OWN_CPUSET: OnceLock<Option<PathBuf>> = OnceLock::new();
        if self
            .members()
            .any(|hierarchy| hierarchy.controllers.contains(&Controller::Cpuset))
        {
            return None;
        }
        if OWN_CPUSET.get().is_none() {
            let mut all = super::mounts::of_this_process().await.ok()?.into_iter();
            let own = all.find(|mount| mount.names.split(',').any(|name| name == "cpuset"));
            OWN_CPUSET.get_or_init(|| own.map(|mount| mount.own));
        }
        OWN_CPUSET.get()?.clone()
    }

    /// Makes it and sets its limits. After a failure, release it as usual.
    pub async fn create(&self) -> Result<(), Failure> {
        if self.renew().await? {
            return Ok(());
        }
        let settings = settings::of(&self.parent, &self.resources)?;
        let wanted = self.wanted(&settings);
        let mut age = Age::New;
        for (index, hierarchy) in self.parent.hierarchies.iter().enumerate() {
            if self.needs(hierarchy, &wanted) {
                self.mark_joined(index);
                if !self.make(hierarchy, &wanted).await? {
                    age = Age::Used;
                    self.was_found.set(true);
                }
            }
        }
        self.write_settings(&settings, age, Stage::Isolating)
            .await?;
        if let Some(rules) = &self.resources.devices {
            let hierarchy = self.parent.enforcer(Controller::Devices, devices::LIMIT)?;
            devices::restrict(&self.directory(hierarchy), hierarchy.unified, rules)?;
        }
        (self.pod_refusals_before).set(self.count_pod_refusals().await);
        self.reuse.is_complete.set(true);
        Ok(())
    }

    fn wanted(&self, settings: &[Setting]) -> BTreeSet<Controller> {
        let mut wanted = match self.purpose {
            Purpose::Standalone => self.parent.controllers(),
            _ if self.resources.is_delegated => self.parent.controllers(),
            _ => Controller::BASE.into(),
        };
        wanted.extend(settings.iter().map(|setting| setting.controller));
        wanted.extend(self.resources.devices.as_ref().map(|_| Controller::Devices));
        wanted
    }

    fn needs(&self, hierarchy: &Hierarchy, wanted: &BTreeSet<Controller>) -> bool {
        let is_tracker = self
            .tracker()
            .is_some_and(|tracker| std::ptr::eq(tracker, hierarchy));
        let holds_pod = || match self.name.split_once('/') {
            Some((pod, _)) => hierarchy.path.join(pod).exists(),
            None => false,
        };
        match self.purpose {
            Purpose::Standalone => true,
            Purpose::Helper => is_tracker,
            Purpose::Container => {
                let is_wanted = !hierarchy.controllers.is_disjoint(wanted);
                let is_pinned = hierarchy.pinned && !hierarchy.controllers.is_empty();
                is_wanted || is_tracker || is_pinned || holds_pod()
            }
        }
    }

    /// One `mkdir` where all above is known to be ready, else the walk from the top. Tells whether
    /// the directory is new.
    async fn make(
        &self,
        hierarchy: &Hierarchy,
        wanted: &BTreeSet<Controller>,
    ) -> Result<bool, Failure> {
        let path = self.directory(hierarchy);
        let enabled = self.tree.as_ref().map(|tree| &tree.enabled);
        let is_ready = if hierarchy.unified {
            !self.is_nested() && enabled.is_some_and(|enabled| enabled.borrow().is_superset(wanted))
        } else {
            !hierarchy.controllers.contains(&Controller::Cpuset)
        };
        if is_ready {
            match file::mkdir(&path) {
                Ok(is_new) => return Ok(is_new),
                Err(error) if error.kind() == ErrorKind::NotFound => {}
                Err(error) => return Err(directory::creation_failure(&path, error)),
            }
        }
        // The tree may have been deleted, and then comes back with only what is wanted now.
        let mut all = wanted.clone();
        if let Some(enabled) = enabled.filter(|_| is_ready) {
            all.extend(enabled.borrow().iter());
        }
        if let Some(tree) = &self.tree
            && hierarchy.controllers.contains(&Controller::Memory)
        {
            tree.oom_alarm.take();
        }
        let is_new = directory::make_all(hierarchy, &path, &all).await?;
        if let Some(enabled) = enabled.filter(|_| hierarchy.unified) {
            enabled.borrow_mut().extend(wanted);
        }
        Ok(is_new)
    }

    /// Where its own processes belong in a hierarchy.
    pub(super) fn home(&self, hierarchy: &Hierarchy) -> PathBuf {
        let directory = self.directory(hierarchy);
        let may_be_pod = self.purpose == Purpose::Container && self.joined.get().is_none();
        if hierarchy.unified && may_be_pod && directory.join(OWN).exists() {
            return directory.join(OWN);
        }
        directory
    }

    /// Descriptors that put a new process in it. Drop them once that has started.
    pub fn placement(&self) -> Result<Placement, Failure> {
        let Some(held) = &*self.reuse.held.borrow() else {
            return self.open_placement();
        };
        if let Some(placement) = held.placement.get() {
            return Ok(placement.clone());
        }
        let placement = self.open_placement()?;
        Ok(held.placement.get_or_init(|| placement).clone())
    }

    /// As [`placement`](Self::placement), for a job that manages the cgroups below its own. On v2 a
    /// cgroup that hands controllers down takes no process, so the new one goes where `pid` is.
    pub async fn placement_beside(&self, pid: i32) -> Result<Placement, Failure> {
        let mut placement = self.open_placement()?;
        for hierarchy in self.members().filter(|hierarchy| hierarchy.unified) {
            let unread = Stage::Starting.cannot("open the job's cgroups");
            for folder in file::subtree(self.directory(hierarchy)).map_err(unread)? {
                if (file::read_pids(&folder).await).is_ok_and(|pids| pids.contains(&pid)) {
                    let opened = file::open(&folder, OFlags::DIRECTORY).map_err(unread)?;
                    placement.unified = placement.unified.map(|_| opened.into());
                    break;
                }
            }
        }
        Ok(placement)
    }

    /// For a cgroup that a process has entered which could change it.
    pub fn keep_from_recycling(&self) {
        self.reuse.spoil();
    }

    fn open_placement(&self) -> Result<Placement, Failure> {
        let mut placement = Placement::default();
        for hierarchy in self.members() {
            let home = self.home(hierarchy);
            let open = |path: &Path, flags| {
                file::open(path, flags).map(Arc::new).map_err(|error| {
                    let what = format!("cannot open cgroup {}", home.display());
                    Failure::io(Stage::Starting, what, error)
                })
            };
            let mut join = |file| {
                open(&home.join(file), OFlags::WRONLY).map(|file| placement.tasks.push(file))
            };
            match (hierarchy.unified, self.was_found.get()) {
                (true, false) => placement.unified = Some(open(&home, OFlags::DIRECTORY)?),
                // Some kernels from 6.14 kill a child that is cloned into a cgroup whose
                // `cgroup.kill` was ever written. One that moves itself in is safe.
                (true, true) => join("cgroup.procs")?,
                (false, _) => join("tasks")?,
            }
        }
        if placement.unified.is_none() && placement.tasks.is_empty() && self.tracker().is_some() {
            let message = format!("cgroup {} was removed from outside", self.name);
            return Err(Failure::new(Stage::Starting, message));
        }
        Ok(placement)
    }
}
