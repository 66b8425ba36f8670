//! Bounds the sockets that an engine opens at the request of a container, or of its clients.

use std::sync::{Arc, LazyLock};

use rustix::process::{Resource, getrlimit};
use tokio::sync::{OwnedSemaphorePermit, Semaphore, SemaphorePermit};

/// A permit stands for up to two descriptors, so all of them take a quarter of the engine's at most.
static PERMITS: LazyLock<usize> = LazyLock::new(|| {
    getrlimit(Resource::Nofile)
        .current
        .map_or(1 << 20, |limit| limit as usize)
        / 8
});
static ENGINE: LazyLock<Semaphore> = LazyLock::new(|| Semaphore::new(*PERMITS));

pub type Permit = (OwnedSemaphorePermit, SemaphorePermit<'static>);

/// One container's, for one purpose.
pub struct Allowance(Arc<Semaphore>);

impl Allowance {
    /// It is less than `most` where that would be over half of the engine's permits.
    pub fn new(most: usize) -> Self {
        Self(Semaphore::new(most.min(*PERMITS / 2)).into())
    }

    pub fn take(&self) -> Option<Permit> {
        Some((
            self.0.clone().try_acquire_owned().ok()?,
            ENGINE.try_acquire().ok()?,
        ))
    }
}
