//! Blocking work on a bounded number of threads, cancelled by dropping its future.

use std::{
    collections::HashMap,
    hash::Hash,
    io,
    pin::pin,
    sync::{Arc, Condvar, Mutex, MutexGuard, PoisonError},
    time::Duration,
};

use futures_util::future::{BoxFuture, FutureExt, WeakShared};
use tokio::sync::Semaphore;

use super::{
    error::{Result, failure},
    progress::{Action, Part, Progress},
};
use crate::{spawn::on_own_thread, spec::Stage};

const REPORT_EVERY: Duration = Duration::from_millis(200);
/// Of one pool, those that hang in a call to a file system included.
const MAX_THREADS: u32 = 1024;

/// Separate pools, so that slow servers hold up no work of another kind.
pub static PULLS: Pool = Pool::new("pull", 8, None);
pub static DOWNLOADS: Pool = Pool::new("download", 16, None);
pub static COPIES: Pool = Pool::new("copy", 8, Some(Duration::from_millis(250)));

/// Waits until no job runs. Cancelled jobs have then removed what they had begun.
pub async fn idle() {
    for pool in [&PULLS, &DOWNLOADS, &COPIES] {
        drop(pool.threads.acquire_many(MAX_THREADS).await);
    }
}

pub fn locked<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

pub struct Pool {
    name: &'static str,
    /// A job holds one until it ends, is cancelled or stalls, so one that hangs holds up no other.
    turns: Semaphore,
    /// After so long without a [`Job::check`], a job has stalled.
    stall: Option<Duration>,
    threads: Semaphore,
}

impl Pool {
    const fn new(name: &'static str, turns: usize, stall: Option<Duration>) -> Self {
        Self {
            name,
            turns: Semaphore::const_new(turns),
            stall,
            threads: Semaphore::const_new(MAX_THREADS as usize),
        }
    }

    /// Runs `work` on a thread that lasts as long as it does.
    pub async fn run<T: Send + 'static>(
        &'static self,
        work: impl FnOnce(&Job) -> Result<T> + Send + 'static,
        report: impl FnMut(&Progress),
    ) -> Result<T> {
        let job = Job::default();
        job.watch(self.start(job.clone(), work), report).await
    }

    async fn start<T: Send + 'static>(
        &'static self,
        job: Job,
        work: impl FnOnce(&Job) -> Result<T> + Send + 'static,
    ) -> Result<T> {
        let turn = self.turns.acquire().await;
        let counted = self.threads.try_acquire().map_err(|_| {
            failure(format!(
                "{MAX_THREADS} transfers hang (look for a file system that does not answer)"
            ))
        })?;
        let _cancel = CancelOnDrop(job.clone());
        let working = job.clone();
        let mut answer = pin!(on_own_thread(self.name, move || {
            let _counted = counted;
            work(&working)
        }));
        let answer = tokio::select! {
            answer = &mut answer => answer,
            () = self.stalled(&job) => {
                drop(turn);
                answer.await
            }
        };
        answer.map_err(Stage::Provisioning.cannot("start a thread"))?
    }

    async fn stalled(&self, job: &Job) {
        let Some(stall) = self.stall else {
            return std::future::pending().await;
        };
        loop {
            tokio::time::sleep(stall).await;
            if !std::mem::take(&mut job.state().checked) {
                return;
            }
        }
    }
}

type Flight<T> = (WeakShared<BoxFuture<'static, Result<T>>>, Job);

/// Jobs by key. All who ask for a key share one job, which is cancelled when the last one leaves.
pub struct SharedJobs<K, T>(Mutex<HashMap<K, Flight<T>>>);

impl<K, T> Default for SharedJobs<K, T> {
    fn default() -> Self {
        Self(Mutex::default())
    }
}

impl<K: Eq + Hash, T: Clone + Send + 'static> SharedJobs<K, T> {
    pub async fn run(
        &self,
        pool: &'static Pool,
        key: K,
        work: impl FnOnce(&Job) -> Result<T> + Send + 'static,
        report: impl FnMut(&Progress),
    ) -> Result<T> {
        let under_way = |(future, job): &Flight<T>| {
            let future = future.upgrade().filter(|future| future.peek().is_none())?;
            Some((future, job.clone()))
        };
        let (future, job) = {
            let mut jobs = locked(&self.0);
            jobs.get(&key).and_then(under_way).unwrap_or_else(|| {
                jobs.retain(|_, flight| under_way(flight).is_some());
                let job = Job::default();
                let future = pool.start(job.clone(), work).boxed().shared();
                jobs.extend(future.downgrade().map(|weak| (key, (weak, job.clone()))));
                (future, job)
            })
        };
        job.watch(future, report).await
    }
}

/// What a working thread shares with those who wait for it.
#[derive(Clone, Default)]
pub struct Job(Arc<(Mutex<State>, Condvar)>);

#[derive(Default)]
struct State {
    cancelled: bool,
    /// A sign of life, since it was last cleared.
    checked: bool,
    on_cancel: Vec<Box<dyn FnOnce() + Send>>,
    progress: Progress,
}

struct CancelOnDrop(Job);

impl Drop for CancelOnDrop {
    fn drop(&mut self) {
        self.0.cancel();
    }
}

impl Job {
    fn state(&self) -> MutexGuard<'_, State> {
        locked(&self.0.0)
    }

    pub fn cancel(&self) {
        let mut state = self.state();
        state.cancelled = true;
        state.on_cancel.drain(..).for_each(|hook| hook());
        self.0.1.notify_all();
    }

    /// Registers a way to interrupt a blocking call. It must not block itself.
    pub fn on_cancel(&self, hook: impl FnOnce() + Send + 'static) {
        let mut state = self.state();
        match state.cancelled {
            true => hook(),
            false => state.on_cancel.push(Box::new(hook)),
        }
    }

    /// Fails once the job is cancelled.
    pub fn check(&self) -> Result<()> {
        let mut state = self.state();
        state.checked = true;
        match state.cancelled {
            true => Err(failure("cancelled")),
            false => Ok(()),
        }
    }

    pub fn sleep(&self, time: Duration) -> Result<()> {
        let wake = &self.0.1;
        drop(wake.wait_timeout_while(self.state(), time, |state| !state.cancelled));
        self.check()
    }

    /// Adds a part to the progress.
    pub fn meter(&self, name: impl Into<String>) -> Meter {
        let parts = &mut self.state().progress.parts;
        parts.push(Part {
            name: name.into(),
            action: Action::Waiting,
            done_bytes: 0,
            total_bytes: None,
        });
        Meter {
            job: self.clone(),
            index: parts.len() - 1,
        }
    }

    async fn watch<T>(
        &self,
        future: impl Future<Output = T>,
        mut report: impl FnMut(&Progress),
    ) -> T {
        let mut future = pin!(future);
        let mut reported = None;
        loop {
            if let Ok(output) = tokio::time::timeout(REPORT_EVERY, &mut future).await {
                return output;
            }
            let progress = self.state().progress.clone();
            if reported.as_ref() != Some(&progress) {
                report(reported.insert(progress));
            }
        }
    }
}

/// One part of a job's progress.
#[derive(Clone)]
pub struct Meter {
    pub job: Job,
    index: usize,
}

impl Meter {
    pub fn begin(&self, action: Action, total_bytes: Option<u64>) {
        let part = &mut self.job.state().progress.parts[self.index];
        (part.action, part.done_bytes, part.total_bytes) = (action, 0, total_bytes);
    }

    /// Fails once the job is cancelled.
    pub fn reach(&self, done_bytes: u64) -> io::Result<()> {
        self.job.state().progress.parts[self.index].done_bytes = done_bytes;
        self.job.check().map_err(io::Error::other)
    }

    /// Counts what is read from `input`, and fails once the job is cancelled.
    pub fn reader<R: io::Read>(&self, input: R) -> Metered<R> {
        Metered {
            inner: input,
            meter: self.clone(),
            done_bytes: 0,
        }
    }

    /// The same for what is written to `output`.
    pub fn writer<W: io::Write>(&self, output: W) -> Metered<W> {
        Metered {
            inner: output,
            meter: self.clone(),
            done_bytes: 0,
        }
    }
}

pub struct Metered<R> {
    inner: R,
    meter: Meter,
    done_bytes: u64,
}

impl<R> Metered<R> {
    /// For the rest of something of which so many bytes are done.
    pub fn after(self, done_bytes: u64) -> Self {
        Self { done_bytes, ..self }
    }
}

impl<R: io::Read> io::Read for Metered<R> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        let read = self.inner.read(buffer)?;
        self.done_bytes += read as u64;
        self.meter.reach(self.done_bytes).map(|()| read)
    }
}

impl<W: io::Write> io::Write for Metered<W> {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        let written = self.inner.write(bytes)?;
        self.done_bytes += written as u64;
        self.meter.reach(self.done_bytes).map(|()| written)
    }

    fn flush(&mut self) -> io::Result<()> {
        self.inner.flush()
    }
}
