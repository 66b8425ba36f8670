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
    time::Duration,
};

use rustix::process::{Pid, WaitId, WaitIdOptions};
use tokio::{
    signal::unix::{SignalKind, signal},
    sync::Notify,
    time::{sleep, timeout},
};

use super::{RECOVERY_TIMEOUT, Service};
use crate::{
    engine::{
        self,
        protocol::{Command, Reason},
    },
    spec::Id,
};

const PAUSE: Duration = Duration::from_millis(50);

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
    service.reaper.request_sweep();
    Ok(async move {
        loop {
            tokio::select! {
                _ = child_ended.recv() => {}
                () = service.reaper.wake.notified() => {}
            }
            // In this task, so that no round takes the status of a plugin that the sweep runs.
            if service.reaper.sweep.swap(false, Relaxed) {
                for warning in engine::sweep(service.directory()).await {
                    tracing::warn!("{warning}");
                }
            }
            reap(&service).await;
            sleep(PAUSE).await;
        }
    })
}

fn wait(child: WaitId, options: WaitIdOptions) -> bool {
    let options = options | WaitIdOptions::EXITED | WaitIdOptions::NOHANG;
    matches!(rustix::process::waitid(child, options), Ok(Some(_)))
}

async fn reap(service: &Service) {
    service.reaper.sparing.store(false, Relaxed);
    if !wait(WaitId::All, WaitIdOptions::NOWAIT) {
        return;
    }
    service.reaper.sparing.store(true, Relaxed);
    let children = service.on_disk(|_| zombies()).await;
    // An engine that answers now was alive when the children were listed, so each of those is
    // either known as a container or is none. The next attachment starts another round.
    match timeout(RECOVERY_TIMEOUT, all_engines_answer(service)).await {
        Ok(true) => {}
        Ok(false) => return,
        Err(_) => return service.reaper.wake(),
    }
    let live: HashSet<i32> = {
        let index = service.index.lock();
        index
            .views()
            .filter_map(|view| view.outline().pid)
            .collect()
    };
    for pid in children.into_iter().filter(|pid| !live.contains(pid)) {
        if let Some(pid) = Pid::from_raw(pid) {
            wait(WaitId::Pid(pid), WaitIdOptions::empty());
        }
    }
}

async fn all_engines_answer(service: &Service) -> bool {
    for engine in service.fleet.engines() {
        let Some(client) = engine.client() else {
            return false;
        };
        let reply = client.call(Command::Inspect { id: Id::generate() }).await;
        if reply.is_err_and(|refusal| refusal.reason == Reason::Disconnected) {
            return false;
        }
    }
    true
}

/// The children that have ended. Every process is tried, since the list of a task's children needs
/// a kernel option and may skip some while they change.
fn zombies() -> Vec<i32> {
    let entries = fs::read_dir("/proc").into_iter().flatten();
    let pids = entries.filter_map(|entry| entry.ok()?.file_name().to_str()?.parse().ok());
    let is_dead_child = |pid: &i32| {
        Pid::from_raw(*pid).is_some_and(|pid| wait(WaitId::Pid(pid), WaitIdOptions::NOWAIT))
    };
    pids.filter(is_dead_child).collect()
}
