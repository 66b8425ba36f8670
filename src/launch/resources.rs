//! What one container holds, by the step that has acquired it.

use std::{
    cell::{Cell, OnceCell, RefCell},
    fs::File,
    io::{self, Read},
    path::{Path, PathBuf},
    rc::Rc,
    sync::Arc,
};

use super::{
    Route,
    bundle::Extras,
    cgroups::{Isolation, Whereabouts},
    network::Wiring,
    spawned::Spawned,
    storage::Storage,
    streams::Streams,
};
use crate::{
    cgroup::{Handle, Lease},
    network::{Attachment, Bridged},
    rootfs::Privilege,
    spawn::Identity,
    spec::{Id, Network, Signal, Spec},
};

/// What a container has, in the form in which it can be found again after a crash.
#[derive(Clone, Default)]
pub struct Inventory {
    pub cgroup: Option<Lease>,
    /// The cgroup that a bundle's `cgroupsPath` names, in place of `cgroup`.
    pub cgroup_at: Option<Handle>,
    pub attachment: Option<Box<Attachment>>,
    pub bridged: Option<Box<Bridged>>,
    pub process: Option<Identity>,
    /// The stop signal of its image.
    pub stop_signal: Option<Signal>,
    /// The number of its scratch folder.
    pub scratch: Option<u64>,
    /// See [`crate::rootfs::Layout::is_shifted`].
    pub is_shifted: bool,
    pub extras: Option<Arc<Extras>>,
    /// It has no init, and its command cannot run before the exit status file has a
    /// [start note](crate::spawn::Options::start_note). Engines of release 0.2 wrote none.
    pub writes_start_note: bool,
}

/// A place for a resource that async steps share. It is empty before the acquisition and after the release.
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
    /// As at the launch or the recovery. An update changes only `limits`, `ports` and `endpoints`.
    pub(super) spec: Arc<Spec>,
    pub(super) parent: OnceCell<Rc<Resources>>,
    /// It is the only container of its engine, or shares what it has with others.
    pub(super) is_unrecyclable: Cell<bool>,
    /// Known once its spec is resolved.
    pub(super) privilege: Cell<Privilege>,
    pub(super) streams: Streams,
    pub(super) storage: Held<Storage>,
    pub(super) isolation: Held<Isolation>,
    pub(super) wiring: Held<Wiring>,
    pub(super) spawned: Held<Spawned>,
}

impl Resources {
    /// `folder` is the container's own, and exists.
    pub fn new(id: Id, folder: PathBuf, spec: Arc<Spec>, route: Route) -> Self {
        Self {
            id,
            folder,
            parent: OnceCell::new(),
            is_unrecyclable: (spec.pod || matches!(route, Route::Caller(_))).into(),
            spec,
            privilege: Cell::default(),
            streams: Streams::new(route),
            storage: Held::default(),
            isolation: Held::default(),
            wiring: Held::default(),
            spawned: Held::default(),
        }
    }

    pub fn join(&self, parent: &Rc<Self>) {
        self.parent.get_or_init(|| parent.clone());
    }

    fn ancestors(&self) -> impl Iterator<Item = &Self> {
        std::iter::successors(self.parent.get(), |above| above.parent.get()).map(Rc::as_ref)
    }

    /// A bundle can set `memory.oom.group`, whose kill reaches all who share the victim's memory.
    pub fn is_in_bundle(&self) -> bool {
        self.ancestors().any(|above| above.spec.bundle.is_some())
    }

    /// The top of its pod, whose network it uses.
    pub(super) fn top(&self) -> &Self {
        self.ancestors().last().unwrap_or(self)
    }

    pub fn uses_host_network(&self) -> bool {
        self.top().spec.network == Network::Host
    }

    pub fn folder(&self) -> &Path {
        &self.folder
    }

    /// For a container that another process is about to enter.
    pub fn keep_from_recycling(&self) {
        self.is_unrecyclable.set(true);
    }

    /// Whether no process can still reach what the container had.
    pub fn leaves_reusable(&self) -> bool {
        self.is_contained() && !self.is_unrecyclable.get()
    }

    pub fn leaves_sandbox_reusable(&self) -> bool {
        self.leaves_reusable() && self.privilege.get().spares_sandbox
    }

    /// The name that its `/etc/hostname` was written with, if it has a network.
    pub(super) fn hostname(&self) -> Option<String> {
        // The kernel's limit. The job may have written anything to the file.
        const MAX_BYTES: u64 = 64;
        self.spec.hostname.clone().or_else(|| {
            let file = File::open(self.folder.join("hostname")).ok()?;
            let text = io::read_to_string(file.take(MAX_BYTES)).ok()?;
            text.split_whitespace().next().map(String::from)
        })
    }

    pub fn inventory(&self) -> Inventory {
        let mut inventory = Inventory {
            process: self.identity(),
            ..Inventory::default()
        };
        if let Some(storage) = self.storage.get() {
            inventory.scratch = Some(storage.scratch);
            inventory.is_shifted = storage.is_shifted;
            inventory.stop_signal = storage.stop_signal;
            inventory.extras = storage.extras.clone();
        }
        if let Some(isolation) = self.isolation.get() {
            inventory.writes_start_note = isolation.writes_start_note;
            match &isolation.whereabouts {
                Whereabouts::Unrecorded => {}
                Whereabouts::Leased(lease) => inventory.cgroup = Some(lease.clone()),
                Whereabouts::At(handle) => inventory.cgroup_at = Some(handle.clone()),
            }
        }
        match self.wiring.get().as_deref() {
            Some(Wiring::Bridges(bridges)) => inventory.bridged = Some(bridges.links().into()),
            Some(Wiring::Cni(cni)) => inventory.attachment = Some(cni.attachment().into()),
            _ => {}
        }
        inventory
    }
}
