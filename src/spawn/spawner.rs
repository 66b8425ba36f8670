//! The threads that clone. A vfork suspends its caller, so the ring's thread must not make it.
//!
//! They never end, because a child's parent-death signal follows the thread that made it.

use std::{
    collections::BTreeMap,
    io,
    pin::pin,
    sync::{Arc, Mutex, MutexGuard, PoisonError, mpsc},
    thread,
    time::Duration,
};

use rustix::process::{Signal, WaitId, WaitIdOptions, pidfd_send_signal, waitid};
use tokio::sync::{Semaphore, oneshot};

use super::{
    clone::{Abort, Cloned, Stack, clone},
    plan::{Script, Start},
    raw,
    steps::process::drop_bounding,
};

/// More children on their way at once would only take turns on the cores.
static TURNS: Semaphore = Semaphore::const_new(4);
/// A child that takes longer is throttled or stuck, and gives up its turn.
const TURN: Duration = Duration::from_millis(200);
static THREADS: Semaphore = Semaphore::const_new(512);
/// Dropping a bounding set takes a call for each capability, so for the first few sets there are
/// threads that have done so once.
const MAX_KINDS: usize = 4;
static IDLE: Mutex<Idle> = Mutex::new(BTreeMap::new());

/// By the bounding set that they pass on, if not the process's own.
type Idle = BTreeMap<Option<u64>, Vec<mpsc::Sender<Job>>>;

struct Job {
    script: Arc<Script>,
    start: Start,
    abort: Abort,
    done: oneshot::Sender<io::Result<Cloned>>,
    _thread: tokio::sync::SemaphorePermit<'static>,
}

/// Kills the child of a caller that goes away.
struct Watch<'a> {
    abort: &'a Abort,
    done: oneshot::Receiver<io::Result<Cloned>>,
}

impl Drop for Watch<'_> {
    fn drop(&mut self) {
        if !self.done.is_terminated() {
            self.abort.abort();
            self.done.close();
            if let Ok(Ok(cloned)) = self.done.try_recv() {
                let _ = thread::Builder::new().spawn(|| bury(cloned));
            }
        }
    }
}

fn idle() -> MutexGuard<'static, Idle> {
    IDLE.lock().unwrap_or_else(PoisonError::into_inner)
}

pub async fn run(script: Arc<Script>, start: Start, abort: &Abort) -> io::Result<Cloned> {
    // A thread without a ring has nothing else to attend to.
    if !crate::ring::is_present() {
        let mask = raw::set_signal_mask(u64::MAX)?;
        let cloned = clone(&script, &start, abort, &mut Stack::default());
        raw::set_signal_mask(mask)?;
        return Ok(cloned?);
    }
    let turn = TURNS.acquire().await.map_err(io::Error::other)?;
    let (sender, done) = oneshot::channel();
    let bounding = start.bounding;
    let job = Job {
        script,
        start,
        abort: abort.clone(),
        done: sender,
        _thread: THREADS.acquire().await.map_err(io::Error::other)?,
    };
    if abort.is_withdrawn() {
        return Err(io::Error::from_raw_os_error(libc::ECANCELED));
    }
    let thread = take_thread(bounding)?;
    let gone = || io::Error::other("the spawner thread has ended");
    thread.send(job).map_err(|_| gone())?;
    let mut watch = Watch { abort, done };
    let mut done = pin!(&mut watch.done);
    let cloned = match tokio::time::timeout(TURN, &mut done).await {
        Ok(cloned) => cloned,
        Err(_) => {
            drop(turn);
            done.await
        }
    };
    cloned.map_err(|_| gone())?
}

fn take_thread(bounding: Option<u64>) -> io::Result<mpsc::Sender<Job>> {
    let mut idle = idle();
    let kind = bounding.filter(|_| idle.len() < MAX_KINDS || idle.contains_key(&bounding));
    let thread = idle.entry(kind).or_default().pop();
    drop(idle);
    thread.map_or_else(|| start_thread(kind), Ok)
}

fn start_thread(bounding: Option<u64>) -> io::Result<mpsc::Sender<Job>> {
    let (sender, jobs) = mpsc::channel::<Job>();
    let own = sender.clone();
    let builder = thread::Builder::new().name("spawner".into());
    builder.stack_size(256 << 10).spawn(move || {
        // Children inherit it, so no signal interrupts a plan. Its last step sets their own.
        let _ = raw::set_signal_mask(u64::MAX);
        let mut stack = Stack::default();
        let is_bounded = bounding.is_some_and(|kept| drop_bounding(kept).is_ok());
        for mut job in jobs {
            job.start.is_bounded = is_bounded;
            let cloned = clone(&job.script, &job.start, &job.abort, &mut stack);
            drop(job.start);
            idle().entry(bounding).or_default().push(own.clone());
            if let Err(Ok(cloned)) = job.done.send(cloned.map_err(Into::into)) {
                bury(cloned);
            }
        }
    })?;
    Ok(sender)
}

fn bury(cloned: Cloned) {
    use std::os::fd::AsFd;
    let _ = pidfd_send_signal(&cloned.pidfd, Signal::KILL);
    let _ = waitid(WaitId::PidFd(cloned.pidfd.as_fd()), WaitIdOptions::EXITED);
}
