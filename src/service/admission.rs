//! Bounds what launches may cost before an engine has them.
//!
//! Launches wait here, in order, rather than in an engine's socket, so that a stop or an inspect
//! never has more than a few of them before it.

use std::sync::{
    Arc,
    atomic::{AtomicUsize, Ordering::Relaxed},
};

use tokio::sync::{OwnedSemaphorePermit, Semaphore};

use super::{ApiError, Code};
use crate::spec::Run;

const SLOTS_PER_ENGINE: usize = 32;
/// For all large request bodies together, from their first byte until they are dealt with.
const BODY_BYTES: usize = 128 << 20;
/// The same for those of runs, which wait for their turn.
const RUN_BODY_BYTES: usize = 2 * Run::MAX_BYTES;
/// Of blobs and archives at once. Each takes a thread.
const TRANSFERS: usize = 64;

pub struct Admission {
    slots: Arc<Semaphore>,
    queued: AtomicUsize,
    max_queued: usize,
    body_bytes: Arc<Semaphore>,
    run_body_bytes: Arc<Semaphore>,
    transfers: Arc<Semaphore>,
}

/// Given back when it is dropped.
pub type Permit = OwnedSemaphorePermit;

/// A place in the queue, which a client that goes away gives up.
struct Place<'a>(&'a AtomicUsize);

impl Drop for Place<'_> {
    fn drop(&mut self) {
        self.0.fetch_sub(1, Relaxed);
    }
}

impl Admission {
    pub fn new(engines: usize, max_queued: usize) -> Self {
        Self {
            slots: Arc::new(Semaphore::new(engines * SLOTS_PER_ENGINE)),
            queued: AtomicUsize::new(0),
            max_queued,
            body_bytes: Arc::new(Semaphore::new(BODY_BYTES)),
            run_body_bytes: Arc::new(Semaphore::new(RUN_BODY_BYTES)),
            transfers: Arc::new(Semaphore::new(TRANSFERS)),
        }
    }

    pub fn queued(&self) -> usize {
        self.queued.load(Relaxed)
    }

    /// Waits for a launch's turn.
    pub async fn enter(&self) -> Result<Permit, ApiError> {
        if let Ok(slot) = self.slots.clone().try_acquire_owned() {
            return Ok(slot);
        }
        let full = || {
            let most = self.max_queued;
            Code::QueueFull.because(format!(
                "{most} launches are already waiting; try again, or raise --max-queued"
            ))
        };
        let ahead = self.queued.fetch_add(1, Relaxed);
        let _place = Place(&self.queued);
        if ahead >= self.max_queued {
            return Err(full());
        }
        self.slots.clone().acquire_owned().await.map_err(|_| full())
    }

    pub async fn transfer(&self) -> Option<Permit> {
        self.transfers.clone().acquire_owned().await.ok()
    }

    pub async fn await_room_for_run(&self, bytes: u32) -> Result<Permit, ApiError> {
        let reserved = self.run_body_bytes.clone().acquire_many_owned(bytes).await;
        reserved.map_err(|error| Code::Internal.because(error.to_string()))
    }

    pub fn reserve_body(&self, bytes: u32) -> Result<Permit, ApiError> {
        let reserved = self.body_bytes.clone().try_acquire_many_owned(bytes);
        reserved.map_err(|_| Code::QueueFull.because("too many large requests at once; try again"))
    }
}
