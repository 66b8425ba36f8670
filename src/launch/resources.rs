//! All that one container has acquired so far.

use std::{
    cell::{Cell, OnceCell, Ref, RefCell},
    io,
    path::{Path, PathBuf},
    rc::Rc,
    sync::Arc,
};

use super::{Attached, Gathered, Launcher, Running, bundle::Extras, transfer::View};
use crate::{
    cgroup::{Cgroup, Handle, Lease},
    files::{Owner, Remainder},
    network::{Attachment, Bridged, Netns, Tenant, Watch},
    output::Capture,
    rootfs,
    spawn::{self, Child, Identity},
    spec::{Failure, Id, Signal, Spec, blueprint::Process},
};

/// In a container's folder: where its init leaves the command's status.
pub const EXIT_FILE: &str = "exit";

/// What a container has, in the form in which it can be found again after a crash.
#[derive(Clone, Default)]
pub struct Inventory {
    pub cgroup: Option<Lease>,
    /// In place of that, where a bundle's `cgroupsPath` has put it.
    pub cgroup_at: Option<Handle>,
    pub attachment: Option<Box<Attachment>>,
    pub bridged: Option<Box<Bridged>>,
    pub process: Option<Identity>,
    /// The image's.
    pub stop_signal: Option<Signal>,
    /// The number of its scratch folder.
    pub scratch: Option<u64>,
    /// See [`rootfs::Layout::is_shifted`].
    pub is_shifted: bool,
    pub extras: Option<Arc<Extras>>,
    /// It has no init, and its command cannot run before the exit status file has a
    /// [start note](spawn::Options::start_note). Engines of release 0.2 wrote none.
    pub writes_start_note: bool,
}

impl Inventory {
    /// Whether it is on a bridge or CNI network, or about to be.
    pub(super) fn is_networked(&self) -> bool {
        self.attachment.is_some() || self.bridged.is_some()
    }
}

/// A resource that async steps borrow.
pub(super) struct Held<T>(RefCell<Option<Rc<T>>>);

impl<T> Default for Held<T> {
    fn default() -> Self {
        Self(RefCell::new(None))
    }
}

impl<T> Held<T> {
    pub fn get(&self) -> Option<Rc<T>> {
        self.0.borrow().clone()
    }

    pub fn set(&self, value: T) -> Rc<T> {
        self.0.borrow_mut().insert(Rc::new(value)).clone()
    }

    pub fn take(&self) -> Option<Rc<T>> {
        self.0.take()
    }
}

/// Only the steps of the pipeline change it.
pub struct Resources {
    pub(super) id: Id,
    pub(super) folder: PathBuf,
    /// As at the launch or the recovery. An update changes only `limits` and `ports`.
    pub(super) spec: Arc<Spec>,
    pub(super) parent: OnceCell<Rc<Resources>>,
    pub(super) inventory: RefCell<Inventory>,
    /// The caller's streams, until they are connected.
    pub(super) attached: RefCell<Option<Box<Attached>>>,
    pub(super) capture: Held<Capture>,
    /// The engine's end of its stdin, or the master side of its terminal.
    pub(super) input: Held<crate::ring::Fd>,
    /// Keeps the writes to that in order.
    pub(super) typing: tokio::sync::Mutex<()>,
    pub(super) cgroup: Held<Cgroup>,
    pub(super) plugin_cgroup: Held<Cgroup>,
    /// With whether it is from the pool.
    pub(super) netns: RefCell<Option<(Netns, bool)>>,
    pub(super) tenant: Tenant,
    pub(super) ports: Held<Watch>,
    pub(super) layer: Held<crate::sys::claim::Claim>,
    pub(super) process: Held<Process>,
    pub(super) running: Held<Running>,
    /// For `collect`.
    pub(super) view: RefCell<Option<View>>,
    /// The files that wait for its root, and whose they will be.
    pub(super) unplaced: RefCell<Option<Box<(Remainder, Owner)>>>,
    /// Where its output goes, if it belongs to a run.
    pub(super) gathered: OnceCell<Rc<Gathered>>,
    pub(super) exit_file: OnceCell<spawn::Shared>,
    pub(super) has_quota: Cell<bool>,
    /// It is the only container of its engine, or shares what it has with others.
    pub(super) is_unrecyclable: Cell<bool>,
    /// The end of its first process is known to be the end of all.
    pub(super) is_contained: Cell<bool>,
}

impl Resources {
    /// `folder` is the container's own, and exists.
    pub fn new(id: Id, folder: PathBuf, spec: Arc<Spec>, attached: Option<Attached>) -> Self {
        Self {
            id,
            folder,
            has_quota: spec.limits.disk.is_some().into(),
            is_unrecyclable: (spec.pod || attached.is_some()).into(),
            spec,
            parent: OnceCell::new(),
            inventory: RefCell::default(),
            attached: attached.map(Box::new).into(),
            capture: Held::default(),
            input: Held::default(),
            typing: Default::default(),
            cgroup: Held::default(),
            plugin_cgroup: Held::default(),
            netns: RefCell::default(),
            tenant: Tenant::default(),
            ports: Held::default(),
            layer: Held::default(),
            process: Held::default(),
            running: Held::default(),
            view: RefCell::default(),
            unplaced: RefCell::default(),
            gathered: OnceCell::new(),
            exit_file: OnceCell::new(),
            is_contained: Cell::new(false),
        }
    }

    pub fn join(&self, parent: &Rc<Self>) {
        self.parent.get_or_init(|| parent.clone());
    }

    pub(super) fn ancestors(&self) -> impl Iterator<Item = &Self> {
        std::iter::successors(self.parent.get(), |above| above.parent.get()).map(Rc::as_ref)
    }

    /// A bundle can set `memory.oom.group`, whose kill reaches all who share the victim's memory.
    pub fn is_in_bundle(&self) -> bool {
        self.ancestors().any(|it| it.spec.bundle.is_some())
    }

    /// The container whose network it uses.
    pub(super) fn top(&self) -> &Self {
        self.ancestors().last().unwrap_or(self)
    }

    pub fn uses_host_network(&self) -> bool {
        self.top().spec.network == crate::spec::Network::Host
    }

    pub fn folder(&self) -> &Path {
        &self.folder
    }

    pub fn inventory(&self) -> Ref<'_, Inventory> {
        self.inventory.borrow()
    }

    pub fn capture(&self) -> Option<Rc<Capture>> {
        self.capture.get()
    }

    pub fn cgroup(&self) -> Option<Rc<Cgroup>> {
        self.cgroup.get()
    }

    pub fn ports(&self) -> Option<Rc<Watch>> {
        self.ports.get()
    }

    /// Its first process as it was described, from when that is known until it has ended.
    pub fn process(&self) -> Option<Rc<Process>> {
        self.process.get()
    }

    pub fn running(&self) -> Option<Rc<Running>> {
        self.running.get()
    }

    /// For a container that another process is about to enter.
    pub fn keep_from_recycling(&self) {
        self.is_unrecyclable.set(true);
    }

    /// Follows a change of `limits.disk`.
    pub fn limit_disk(&self, bytes: u64) {
        self.has_quota.set(true);
        rootfs::quota::limit(&self.folder, Some(bytes));
    }
}

impl Launcher {
    pub(super) fn scratch_of(&self, it: &Resources) -> PathBuf {
        it.inventory()
            .scratch
            .map_or_else(|| it.folder.clone(), |number| self.bases.path(number))
    }

    /// The upper directory of its overlay, if the host can reach that.
    pub fn writable_layer(&self, it: &Resources) -> Option<PathBuf> {
        let scratch = self.scratch_of(it);
        rootfs::holds_upper(&scratch).then(|| scratch.join(crate::spec::blueprint::UPPER))
    }

    /// Its folder, its scratch folder, and its first process if that is alive.
    fn places_of(&self, it: &Resources) -> (PathBuf, PathBuf, Option<i32>) {
        let running = it.running().filter(|it| !it.child().has_ended());
        (
            it.folder.clone(),
            self.scratch_of(it),
            running.map(|it| it.child().pid()),
        )
    }

    /// What counts towards `limits.disk`. It fails only of a shortage.
    pub async fn disk_usage(&self, it: &Resources) -> io::Result<u64> {
        let (folder, scratch, pid) = self.places_of(it);
        spawn::off_thread(move || rootfs::disk_usage(&folder, &scratch, pid)).await?
    }

    pub async fn footprints(
        &self,
        all: impl Iterator<Item = &Resources>,
    ) -> io::Result<Vec<rootfs::Footprint>> {
        let all = Vec::from_iter(all.map(|it| (self.places_of(it), it.gathered_bytes())));
        let measure = |((folder, scratch, pid), output): ((PathBuf, PathBuf, _), u64)| {
            let mut footprint = rootfs::footprint(&folder, &scratch, pid);
            footprint.bytes += output;
            footprint
        };
        spawn::off_thread(move || all.into_iter().map(measure).collect()).await
    }

    /// The name of the kept layer that is written in a scratch folder.
    pub fn layer_in(&self, scratch: u64) -> Result<Option<Id>, Failure> {
        let marked = rootfs::KeptLayer::marked_in(&self.bases.path(scratch))?;
        Ok(marked.map(|(layer, _)| layer.name().clone()))
    }

    /// Takes up what a dead engine has recorded.
    pub fn reopen(&self, it: &Resources, inventory: Inventory, process: Option<Process>) {
        let leased = inventory
            .cgroup
            .as_ref()
            .map(|lease| self.cgroups.open(lease));
        leased
            .or(inventory.cgroup_at.as_ref().map(Handle::open))
            .map(|cgroup| it.cgroup.set(cgroup));
        process.map(|process| it.process.set(process));
        let layer = self
            .roots
            .layer(&it.spec)
            .filter(|_| inventory.scratch.is_some());
        layer
            .and_then(|layer| layer.claim().ok())
            .map(|claim| it.layer.set(claim));
        it.inventory.replace(inventory);
    }

    /// Takes up a first process that is still alive. One that has yet to execute its command is
    /// not entered in the inventory, so that it is looked for in the same way next time.
    pub fn adopt(&self, it: &Resources, child: Child, has_run: bool) {
        if has_run {
            it.inventory.borrow_mut().process = Some(child.identity());
        }
        if let Some(attachment) = &it.inventory().attachment {
            self.cni.adopt(attachment);
        }
        if it.inventory().is_networked() {
            let netns = Netns::of_process(child.pid())
                .ok()
                .filter(|_| !child.has_ended());
            it.netns.replace(netns.map(|netns| (netns, false)));
        }
        if View::is_needed(&it.spec) {
            it.view.replace(View::of(&child).ok());
        }
        it.running
            .set(Running::new(child, it.inventory().extras.clone()));
    }

    /// Goes on with the logs that a dead engine was writing.
    pub fn reopen_logs(&self, it: &Resources) {
        let limit = it.spec.limits.output.map(|size| size.0);
        it.note_times(
            &it.capture.set(Capture::reopen(
                &it.folder,
                &self.scratch_of(it),
                limit,
                it.spec.log_rotate,
            )),
            true,
        );
    }

    /// Removes the cgroups and scratch folders that none of `all` has. Among those are the cgroups
    /// of plugins, which must be dead before any DEL. Returns what could not be done.
    pub async fn remove_strays(
        &self,
        all: &[&Resources],
        timeout: std::time::Duration,
    ) -> Vec<Failure> {
        let leases: Vec<_> = all
            .iter()
            .filter_map(|it| it.inventory().cgroup.clone())
            .collect();
        let scratch: Vec<_> = all.iter().filter_map(|it| it.inventory().scratch).collect();
        let strays = self.cgroups.strays(&leases);
        let destroyed =
            futures_util::future::join_all(strays.iter().map(|stray| stray.destroy(timeout))).await;
        destroyed
            .into_iter()
            .chain([self.bases.recover(&scratch)])
            .filter_map(Result::err)
            .collect()
    }
}
