//! Reaps the orphans that fall to the front when an engine dies, and sweeps up after dead `run`
//! and `batch` processes.
//!
//! An orphaned container's zombie is the only place where its status may still be, so it is left
//! until the engine that adopts the container has finished it.

use std::{
    collections::HashSet,
    fs, io,
    sync::{
        Arc,
        atomic::{AtomicBool, Ordering::Relaxed},
    },
    thread,
    time::Duration,
};

use rustix::process::{Pid, WaitId, WaitIdOptions};
use tokio::{
    signal::unix::{SignalKind, signal},
    sync::{Notify, oneshot},
    time::{sleep, timeout},
};

use super::{RECOVERY_TIMEOUT, Service, heartbeat::Pulse};
use crate::{engine, journal::Directory, ring, spec::cause};

const PAUSE: Duration = Duration::from_millis(50);
/// A sweep runs an engine, which otherwise has a main thread.
const SWEEP_STACK_BYTES: usize = 8 << 20;

#[derive(Default)]
pub struct Reaper {
    wake: Notify,
    /// The last round left a child because it was a live container.
    sparing: AtomicBool,
    sweep: AtomicBool,
}

impl Reaper {
    pub fn wake(&self) {
        self.wake.notify_one();
    }

    pub fn container_finished(&self) {
        if self.sparing.load(Relaxed) {
            self.wake();
        }
    }

    pub fn request_sweep(&self) {
        self.sweep.store(true, Relaxed);
        self.wake();
    }
}

/// Makes this process a subreaper, and returns the task that does the work.
pub fn start(service: Arc<Service>) -> io::Result<impl Future<Output = ()>> {
    let mut child_ended = signal(SignalKind::child())?;
    rustix::process::set_child_subreaper(Some(rustix::process::getpid()))?;
    Ok(async move {
        loop {
            tokio::select! {
                _ = child_ended.recv() => {}
                () = service.reaper.wake.notified() => {}
            }
            // In this task, so that no round takes the status of a plugin that the sweep runs.
            if service.reaper.sweep.swap(false, Relaxed) {
                sweep(service.directory().clone()).await;
            }
            reap(&service).await;
            sleep(PAUSE).await;
        }
    })
}

/// A sweep is the recovery of whole engines, so it has a thread and a ring of its own.
async fn sweep(directory: Directory) {
    let (done, swept) = oneshot::channel();
    let sweep = move || done.send(ring::block_on(engine::sweep(&directory))).is_ok();
    let started = thread::Builder::new()
        .stack_size(SWEEP_STACK_BYTES)
        .spawn(sweep);
    let warnings = match (started, swept.await) {
        (_, Ok(Ok(warnings))) => warnings,
        (_, Ok(Err(no_ring))) => vec![format!("cannot sweep: {no_ring}")],
        (Err(no_thread), _) => vec![format!("cannot sweep: {}", cause(&no_thread))],
        (Ok(_), Err(_)) => Vec::new(),
    };
    for warning in warnings {
        tracing::warn!("{warning}");
    }
}

fn wait(child: WaitId, options: WaitIdOptions) -> bool {
    let options = options | WaitIdOptions::EXITED | WaitIdOptions::NOHANG;
    matches!(rustix::process::waitid(child, options), Ok(Some(_)))
}

async fn reap(service: &Service) {
    service.reaper.sparing.store(true, Relaxed);
    let mut children = service.on_disk(|_| zombies()).await;
    if children.is_empty() {
        return service.reaper.sparing.store(false, Relaxed);
    }
    // An engine that answers now was alive when the children were listed, so each of those is
    // either known as a container or is none. The next attachment starts another round.
    match timeout(RECOVERY_TIMEOUT, all_engines_answer(service)).await {
        Ok(true) => {}
        Ok(false) => return,
        Err(_) => return service.reaper.wake(),
    }
    let live = HashSet::<i32>::from_iter(
        service
            .index
            .lock()
            .views()
            .filter_map(|view| view.outline().pid),
    );
    children.retain(|child| !live.contains(&child.as_raw_pid()));
    let reap_all = move |_: &_| {
        for child in children {
            wait(WaitId::Pid(child), WaitIdOptions::empty());
        }
    };
    service.on_disk(reap_all).await;
}

async fn all_engines_answer(service: &Service) -> bool {
    for engine in service.fleet.engines() {
        // The pings of one round after another would pile up before a silent engine.
        let answers = || (engine.pulse() == Pulse::Answering).then(|| engine.client());
        match service.fleet.until(answers).await {
            Some(client) if client.ping().await => {}
            _ => return false,
        }
    }
    true
}

/// The children that have ended. Every process is tried, since the list of a task's children needs
/// a kernel option and may skip some while they change.
fn zombies() -> Vec<Pid> {
    if !wait(WaitId::All, WaitIdOptions::NOWAIT) {
        return Vec::new();
    }
    let entries = fs::read_dir("/proc").into_iter().flatten();
    let numbers = entries.filter_map(|entry| entry.ok()?.file_name().to_str()?.parse().ok());
    let pids = numbers.filter_map(Pid::from_raw);
    pids.filter(|pid| wait(WaitId::Pid(*pid), WaitIdOptions::NOWAIT))
        .collect()
}
