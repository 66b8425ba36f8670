//! Threads for what may block: a clone, which suspends its caller, and slow work on
//! files. A job that hangs keeps its thread, and the next job gets another.
//!
//! They never end, because a child's parent-death signal follows the thread that made it.

use std::{
    io,
    pin::pin,
    sync::{
        Arc, Mutex, MutexGuard, PoisonError,
        atomic::{AtomicBool, Ordering::Relaxed},
        mpsc,
    },
    thread,
    time::{Duration, Instant},
};

use tokio::{
    sync::{Semaphore, oneshot},
    time::sleep,
};

use super::{raw, seccomp, steps::process};
use crate::spec::blueprint::Filter;

/// Beyond so many kinds of thread, a child does for itself what it might have inherited.
const MAX_KINDS: usize = 8;
const THREAD_TIMEOUT: Duration = Duration::from_secs(5);

static HAS_THREADS: AtomicBool = AtomicBool::new(false);

/// What costs a child nothing if the thread that clones it has done it once.
#[derive(Clone, Default, PartialEq)]
pub struct Inheritance {
    pub bounding: Option<u64>,
    pub empty_keyring: bool,
    pub filter: Option<Arc<Filter>>,
}

impl Inheritance {
    fn take_on(&self) -> rustix::io::Result<()> {
        self.bounding.map_or(Ok(()), process::drop_bounding)?;
        if self.empty_keyring {
            process::join_new_keyring()?;
        }
        match &self.filter {
            Some(filter) => process::load(&seccomp::with_key(filter)?, None),
            None => Ok(()),
        }
    }
}

/// One kind of work, so that another kind never waits for it.
pub struct Queue {
    /// More jobs at once would only take turns on the cores.
    turns: Semaphore,
    /// A job that takes longer is throttled or stuck, and gives up its turn.
    turn: Duration,
    threads: Semaphore,
}

/// Gets its thread's inheritance, if that could be taken on, and a way to say that it is free again.
type Job = Box<dyn FnOnce(Option<&Inheritance>, &dyn Fn()) + Send>;
type Idle = Vec<(Inheritance, Vec<mpsc::Sender<Job>>)>;

fn idle() -> MutexGuard<'static, Idle> {
    static IDLE: Mutex<Idle> = Mutex::new(Vec::new());
    IDLE.lock().unwrap_or_else(PoisonError::into_inner)
}

/// Runs `work` on another thread. Once begun it runs to its end, also if the future is dropped, and
/// its result is then dropped on that thread. The error says that there is no thread for it.
pub async fn off_thread<T: Send + 'static>(
    work: impl FnOnce() -> T + Send + 'static,
) -> io::Result<T> {
    static BLOCKING: Queue = Queue::new(Duration::from_millis(50));
    BLOCKING
        .run(Inheritance::default(), |_| work(), async {})
        .await
}

/// Runs `work` on a new thread that ends with it, for work that may take hours. It must start no
/// child that is to outlive it.
pub async fn on_own_thread<T: Send + 'static>(
    name: &str,
    work: impl FnOnce() -> T + Send + 'static,
) -> io::Result<T> {
    let (sender, done) = oneshot::channel();
    let builder = thread::Builder::new().name(name.into());
    builder.spawn(move || drop(sender.send(work())))?;
    let panicked = |_| io::Error::other("it has panicked (this is a bug in sortie)");
    done.await.map_err(panicked)
}

/// Starts the first thread, so that a lack of pids is told at once and later jobs can wait their turn.
pub fn keep_a_thread() -> io::Result<()> {
    let thread = take_thread(&Inheritance::default())?;
    HAS_THREADS.store(true, Relaxed);
    idle()[0].1.push(thread);
    Ok(())
}

impl Queue {
    pub const fn new(turn: Duration) -> Self {
        Self {
            turns: Semaphore::const_new(4),
            turn,
            threads: Semaphore::const_new(512),
        }
    }

    /// `work` is told whether its thread has `wanted`. Its result is not looked for before `sign`,
    /// which spares the caller a wake-up if that follows the work anyway.
    pub async fn run<T: Send + 'static>(
        &'static self,
        wanted: Inheritance,
        work: impl FnOnce(bool) -> T + Send + 'static,
        sign: impl Future<Output = ()>,
    ) -> io::Result<T> {
        let turn = self.turns.acquire().await.map_err(io::Error::other)?;
        let place = self.threads.acquire().await.map_err(io::Error::other)?;
        let (sender, done) = oneshot::channel();
        // When the host is out of pids, a thread that is busy may still come free.
        let began = Instant::now();
        let thread = loop {
            match take_thread(&wanted) {
                Err(_) if HAS_THREADS.load(Relaxed) && began.elapsed() < THREAD_TIMEOUT => {
                    sleep(THREAD_TIMEOUT / 500).await
                }
                thread => break thread?,
            }
        };
        HAS_THREADS.store(true, Relaxed);
        let job: Job = Box::new(move |inherited, set_free| {
            let result = work(inherited == Some(&wanted));
            // Dropping a result that nobody takes may block too.
            if sender.is_closed() {
                drop(result);
                set_free();
            } else {
                set_free();
                let _ = sender.send(result);
            }
            drop(place);
        });
        let gone = || io::Error::other("a worker thread has ended");
        thread.send(job).map_err(|_| gone())?;
        let mut done = pin!(done);
        let after_sign = async {
            sign.await;
            (&mut done).await
        };
        let result = match tokio::time::timeout(self.turn, after_sign).await {
            Ok(result) => result,
            Err(_) => {
                drop(turn);
                done.await
            }
        };
        result.map_err(|_| gone())
    }
}

fn take_thread(wanted: &Inheritance) -> io::Result<mpsc::Sender<Job>> {
    let mut idle = idle();
    if idle.is_empty() {
        idle.push(Default::default());
    }
    let kind = match idle.iter().position(|(kind, _)| kind == wanted) {
        Some(kind) => kind,
        None if idle.len() == MAX_KINDS => 0,
        None => {
            idle.push((wanted.clone(), Vec::new()));
            idle.len() - 1
        }
    };
    match idle[kind].1.pop() {
        Some(thread) => Ok(thread),
        None => start_thread(kind, idle[kind].0.clone()),
    }
}

fn start_thread(kind: usize, inheritance: Inheritance) -> io::Result<mpsc::Sender<Job>> {
    let (sender, jobs) = mpsc::channel::<Job>();
    let own = sender.clone();
    let builder = thread::Builder::new().name("worker".into());
    builder.stack_size(1 << 20).spawn(move || {
        // Children inherit it, so no signal interrupts a plan. Its last step sets their own.
        let _ = raw::set_signal_mask(u64::MAX);
        let taken = inheritance.take_on().ok().map(|()| &inheritance);
        let set_free = || idle()[kind].1.push(own.clone());
        jobs.into_iter().for_each(|job| job(taken, &set_free));
    })?;
    Ok(sender)
}
