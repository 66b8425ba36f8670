//! What the launches of one engine share: stores, caches and pools.

use std::{
    cell::{Cell, RefCell},
    path::PathBuf,
    rc::Rc,
    sync::Arc,
    time::Duration,
};

use crate::{
    cgroup::{Parent, Tree},
    files::{self, Files, http::Bound},
    image::{self, Image},
    journal::Directory,
    lease::Leases,
    network::{self, Bridges, Cni, DeferredTeardown, NetnsAhead, Ports},
    rootfs::{self, ImageRoot, Roots},
    spec::{Failure, Id, Publish, Recycled, Size, Stage},
    volume::Volumes,
};

/// Two FIFOs, two logs, the pidfd, the OOM alarm, the network namespace, the exit status file and the
/// pin on a durable root.
const DESCRIPTORS_EACH: u64 = 9;

/// The owner of a container, as a step of its launch sees it.
pub trait Observer {
    /// Says what the step waits for.
    fn blocked_on(&self, what: &str);
    fn acquired(&self, what: Acquired);
    /// How long work may be put off so that more is done at once. Zero unless the owner is busy.
    fn pace(&self) -> Duration;
    /// Returns when the container's [inventory](super::Inventory) would survive a crash of the host.
    async fn record(&self) -> Result<(), Failure>;
}

/// What shows in a container's status.
pub enum Acquired {
    Sandbox(PathBuf),
    Recycled(Recycled),
    Addresses(Vec<String>),
    Published(Vec<Publish>),
}

/// Where a launcher keeps things.
pub struct Places<'a> {
    pub directory: &'a Directory,
    /// For scratch folders, and its alone. It is in its engine's folder.
    pub scratch: PathBuf,
    pub cgroups: &'a Parent,
    /// The name of its subtree below those.
    pub subtree: String,
    /// Where its containers lease what they use.
    pub leases: Leases,
}

pub struct Launcher {
    pub(super) cgroups: Tree,
    pub(super) recycles: bool,
    pub(super) roots: Arc<Roots>,
    pub(super) bases: rootfs::Pool,
    pub(super) images: image::Store,
    pub(super) leases: Leases,
    pub(super) volumes: Volumes,
    /// The most that an image may copy into a volume.
    pub(super) image_bound: Bound<Size>,
    /// What has been read from the images that were launched last.
    pub(super) surveyed: RefCell<Vec<(Arc<Image>, Arc<ImageRoot>)>>,
    pub(super) files: Files,
    /// Those of bundles stay apart, because they have the kernel's default settings.
    pub(super) namespaces: Rc<[network::Pool; 2]>,
    /// For the container that it [expects](Self::expect_only).
    pub(super) netns_ahead: Cell<Option<NetnsAhead>>,
    pub(super) deferred: DeferredTeardown,
    pub(super) bridges: Bridges,
    pub(super) cni: Cni,
    pub(super) ports: Ports,
    capacity: usize,
}

impl Launcher {
    /// For a process that may have so many descriptors. Makes nothing yet.
    pub fn new(
        places: Places,
        (network, images, files): (network::Settings, image::Settings, files::Settings),
        recycles: bool,
        descriptors: u64,
    ) -> Self {
        let directory = places.directory.path();
        let bases = rootfs::Pool::capacity(descriptors);
        let home = places.scratch.parent().unwrap_or(directory);
        let bridges = Bridges::new(&network, directory, &places.subtree, home);
        let namespaces = Rc::<[network::Pool; 2]>::default();
        Self {
            cgroups: Tree::new(places.cgroups, &places.subtree, recycles),
            recycles,
            roots: Arc::new(Roots::new(directory)),
            bases: rootfs::Pool::new(places.scratch, bases),
            volumes: Volumes::new(places.directory),
            image_bound: images.size_bound(),
            images: image::Store::new(directory, images),
            leases: places.leases,
            surveyed: RefCell::default(),
            files: Files::new(directory, files),
            namespaces: namespaces.clone(),
            netns_ahead: Cell::default(),
            deferred: DeferredTeardown::new(namespaces),
            bridges,
            cni: Cni::new(&network, directory),
            ports: Ports::new(&network),
            capacity: capacity(descriptors - bases * rootfs::Pool::DESCRIPTORS_EACH),
        }
    }

    /// How many live containers its descriptors allow.
    pub fn capacity(&self) -> usize {
        self.capacity
    }

    pub fn images(&self) -> &image::Store {
        &self.images
    }

    pub fn leases(&self) -> &Leases {
        &self.leases
    }

    pub fn release_leases(&self, holder: &Id) -> Result<(), Failure> {
        let released = self.leases.release_all(holder);
        released.map_err(Stage::Destroying.cannot("release a lease"))
    }

    pub fn cgroups(&self) -> &Parent {
        self.cgroups.parent()
    }

    /// Whether a listener outside its `ports` ends a container.
    pub fn enforces_ports(&self) -> bool {
        self.ports.enforces()
    }

    /// Removes all that it keeps for containers to come. None may be left.
    pub async fn close(&self, timeout: Duration) -> Result<(), Failure> {
        let ((), bases, cgroups) = tokio::join!(
            self.bridges.close(),
            self.bases.remove(),
            self.cgroups.remove(timeout)
        );
        bases.and(cgroups)
    }
}

fn capacity(descriptors: u64) -> usize {
    let free = descriptors - (descriptors / 3).min(500);
    let beside_full_pools =
        free.saturating_sub(3 * network::Pool::DESCRIPTORS as u64) / DESCRIPTORS_EACH;
    // A pool grows only with the containers, so a small engine never has a full one.
    let all_pooled = free / (DESCRIPTORS_EACH + network::Pool::DESCRIPTORS_EACH as u64);
    beside_full_pools.max(all_pooled).max(1) as usize
}
