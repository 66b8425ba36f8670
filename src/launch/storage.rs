//! The folders that a container writes to, from the step `provision` to their release.

use std::{cell::Cell, io, path::PathBuf, sync::Arc};

use super::{Launcher, Resources, bundle::Extras};
use crate::{
    rootfs::{self, KeptLayer},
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

    /// The stop signal of its image.
    pub fn stop_signal(&self) -> Option<Signal> {
        self.storage.get()?.stop_signal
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

    pub async fn footprints(
        &self,
        all: impl Iterator<Item = &Resources>,
    ) -> io::Result<Vec<rootfs::Footprint>> {
        let all = Vec::from_iter(all.map(|one| (self.locations(one), one.streams.spooled_bytes())));
        let measure = |(
            Locations {
                folder,
                scratch,
                pid,
            },
            output_bytes,
        ): (_, u64)| {
            let mut footprint = rootfs::footprint(&folder, &scratch, pid);
            footprint.bytes += output_bytes;
            footprint
        };
        spawn::off_thread(move || all.into_iter().map(measure).collect()).await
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
