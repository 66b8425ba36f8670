//! Sweeps up after dead `run` and `batch` processes, and reaps the front's children that nothing else
//! waits for: the reapers of engines, and every orphan where the front is PID 1.

use std::{fs, io, sync::Arc, thread, time::Duration};

use rustix::process::{Pid, WaitId, WaitIdOptions};
use tokio::{
    signal::unix::{SignalKind, signal},
    sync::{Notify, oneshot},
    time::sleep,
};

use super::Service;
use crate::{engine, journal::Directory, ring, spec::cause};

/// Between two sweeps.
const PAUSE: Duration = Duration::from_millis(50);
/// For which a zombie is left to whatever has started it, such as `top` its `ps`.
const GRACE: Duration = Duration::from_secs(1);
/// A sweep runs an engine, which otherwise has a main thread.
const SWEEP_STACK_BYTES: usize = 8 << 20;

#[derive(Default)]
pub struct Sweeper {
    wanted: Notify,
}

impl Sweeper {
    pub fn request(&self) {
        self.wanted.notify_one();
    }
}

/// Returns the task that does the work.
pub fn start(service: Arc<Service>) -> io::Result<impl Future<Output = ()>> {
    let mut child_ended = signal(SignalKind::child())?;
    Ok(async move {
        // In one task, so that nothing takes the status of a plugin that a sweep runs.
        loop {
            tokio::select! {
                _ = child_ended.recv() => reap(&service).await,
                () = service.sweeper.wanted.notified() => {
                    sweep(service.directory().clone()).await;
                    sleep(PAUSE).await;
                }
            }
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
    let children = service.on_disk(|_| zombies()).await;
    if !children.is_empty() {
        sleep(GRACE).await;
    }
    for child in children {
        wait(WaitId::Pid(child), WaitIdOptions::empty());
    }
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
