//! The folders that a container writes to, from the step `provision` to their release.

use std::{cell::Cell, io, path::PathBuf, sync::Arc, time::Duration};

use super::{Launcher, Resources, bundle::Extras, transfer::View};
use crate::{
    rootfs::{self, Footprint, KeptLayer, RootPin, VolumeGrowth, Writer},
    spawn,
    spec::{Failure, Signal, blueprint::UPPER},
    sys::claim::Claim,
};

pub(super) struct Storage {
    /// The number of its scratch folder.
    pub scratch: u64,
    /// See [`rootfs::Layout::is_shifted`].
    pub is_shifted: bool,
    pub layer: Option<KeptLayer>,
    /// Keeps `layer` from other containers until it is back in its place.
    pub claim: Cell<Option<Claim>>,
    /// On the overlay that writes to `layer`, from when that is mounted.
    pub pin: Cell<Option<Arc<RootPin>>>,
    pub has_quota: Cell<bool>,
    /// The stop signal of the image that the root is made of.
    pub stop_signal: Option<Signal>,
    /// What the bundle that the root comes from needs after its start.
    pub extras: Option<Arc<Extras>>,
}

impl Storage {
    /// It may be repeated.
    pub async fn release(&self, bases: &rootfs::Pool, reusable: bool) -> Result<(), Failure> {
        if let Some(layer) = &self.layer {
            bases.keep_layer(self.scratch, layer, self.is_shifted)?;
            if layer.is_durable {
                bases.order_entries(&layer.store()).await?;
            }
            RootPin::limit_backlog().await;
            self.pin.take();
        }
        bases.release(self.scratch, reusable).await?;
        self.claim.take();
        Ok(())
    }
}

/// Where a container's bytes are on disk.
struct Locations {
    folder: PathBuf,
    scratch: PathBuf,
    /// Its first process, if that is alive.
    pid: Option<i32>,
}

impl Resources {
    pub(super) fn is_shifted(&self) -> bool {
        self.storage.get().is_some_and(|storage| storage.is_shifted)
    }

    /// Pins its root, if that is a durable overlay.
    pub(super) fn pin_root(&self, view: &View) {
        if let Some(storage) = self
            .storage
            .get()
            .filter(|storage| storage.layer.as_ref().is_some_and(|it| it.is_durable))
        {
            storage.pin.set(Some(RootPin::of(&view.root).into()));
        }
    }

    /// The stop signal of its image.
    pub fn stop_signal(&self) -> Option<Signal> {
        self.storage.get()?.stop_signal
    }

    /// `None` unless it runs, as `pid`, with a volume that it may write to.
    async fn as_writer(&self, pid: Option<i32>) -> Option<Writer> {
        let writable = self.spec.mounts.iter().filter(|mount| !mount.read_only);
        let volumes = Vec::from_iter(writable.map(|mount| mount.target.clone()));
        let root = format!("/proc/{}/root", pid.filter(|_| !volumes.is_empty())?).into();
        Some(Writer {
            root,
            volumes,
            cpu_time: self.cgroup()?.cpu_time().await,
        })
    }

    /// Follows a change of `limits.disk`.
    pub fn limit_disk(&self, bytes: u64) {
        if let Some(storage) = self.storage.get() {
            storage.has_quota.set(true);
            rootfs::quota::limit(&self.folder, Some(bytes));
        }
    }
}

impl Launcher {
    /// The container's own folder stands in for a scratch folder that it does not have.
    pub(super) fn scratch_of(&self, resources: &Resources) -> PathBuf {
        match resources.storage.get() {
            Some(storage) => self.bases.path(storage.scratch),
            None => resources.folder.clone(),
        }
    }

    /// The upper directory of its overlay, if the host can reach that.
    pub fn writable_layer(&self, resources: &Resources) -> Option<PathBuf> {
        let scratch = self.scratch_of(resources);
        rootfs::holds_upper(&scratch).then(|| scratch.join(UPPER))
    }

    fn locations(&self, resources: &Resources) -> Locations {
        let alive = resources
            .running()
            .filter(|running| !running.child().has_ended());
        Locations {
            folder: resources.folder.clone(),
            scratch: self.scratch_of(resources),
            pid: alive.map(|running| running.child().pid()),
        }
    }

    /// What counts towards `limits.disk`. It fails only of a shortage.
    pub async fn disk_usage(&self, resources: &Resources) -> io::Result<u64> {
        let Locations {
            folder,
            scratch,
            pid,
        } = self.locations(resources);
        spawn::off_thread(move || rootfs::disk_usage(&folder, &scratch, pid)).await?
    }

    /// What each container has on the directory's file system, and has added there to its volumes.
    /// Each comes with what the last call has returned for it. Files that were made `since` are new.
    pub async fn footprints(
        &self,
        all: Vec<(&Resources, Option<VolumeGrowth>)>,
        since: Duration,
    ) -> io::Result<Vec<(Footprint, Option<VolumeGrowth>)>> {
        let mut measures = Vec::new();
        for (resources, mut growth) in all {
            let at = self.locations(resources);
            let writer = resources.as_writer(at.pid).await;
            let spooled_bytes = resources.streams.spooled_bytes();
            measures.push(move || {
                let mut footprint = rootfs::footprint(&at.folder, &at.scratch, at.pid, since);
                // A spool has no name, and a run does not last.
                footprint.add(Footprint {
                    used: [spooled_bytes, 0],
                    new: [0; 2],
                    changed: if spooled_bytes > 0 {
                        Duration::MAX
                    } else {
                        Duration::ZERO
                    },
                });
                if let Some(writer) = writer {
                    let begin = || VolumeGrowth::begin(&writer, &at.folder, since);
                    footprint.add(
                        growth
                            .get_or_insert_with(begin)
                            .measure(&writer, &at.folder),
                    );
                }
                (footprint, growth)
            });
        }
        spawn::off_thread(move || measures.into_iter().map(|measure| measure()).collect()).await
    }

    pub async fn release_files(&self, resources: &Resources) -> Result<(), Failure> {
        self.files
            .settled(&resources.folder.join(rootfs::SANDBOX))
            .await;
        self.release_leases(&resources.id)?;
        let Some(storage) = resources.storage.get() else {
            return Ok(());
        };
        if storage.has_quota.get() {
            rootfs::quota::limit(&resources.folder, None);
        }
        storage
            .release(&self.bases, resources.leaves_reusable())
            .await?;
        if let Some(extras) = &storage.extras {
            for failure in extras.run_poststop().await {
                tracing::warn!("{}: {}", resources.id, failure.message);
            }
        }
        Ok(())
    }

    /// Only once no record names them may its cgroup and its base go to another container.
    pub fn recycle(&self, resources: &Resources) {
        resources.isolation.take();
        if let Some(storage) = resources.storage.take() {
            self.bases.offer(storage.scratch);
        }
    }
}
