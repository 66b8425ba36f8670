//! `start`, `kill`, `pause`, `resume` and `delete`.

use std::{path::Path, time::Duration};

use super::{
    Result, cannot,
    container::{Container, Status},
    foreground::ENDING_SIGNALS,
    log, refuse,
};
use crate::{
    launch::{Created, bundle::Extras},
    spec::{Signal, blueprint::Namespace, bundle::Bundle},
};

/// How long killed processes may take to die.
const KILL_TIMEOUT: Duration = Duration::from_secs(10);
const NOT_RUNNING: &str = "container not running";

pub async fn start(container: &Container) -> Result {
    match container.status().await? {
        Status::Created => {}
        Status::Stopped => return refuse("cannot start a container that has stopped"),
        Status::Running => return refuse("cannot start an already running container"),
        status => return refuse(format!("cannot start a container in the {status} state")),
    }
    let mut bundle = container.bundle()?;
    if !bundle.hooks.start_container.is_empty() {
        bundle = container.complete_bundle()?;
    }
    let Some(waiting) = container.running(&bundle).await? else {
        return refuse("cannot start a container that has stopped");
    };
    let mut has_fifo = false;
    let take_fifo = || Ok(container.take_fifo().inspect(|_| has_fifo = true)?);
    let started = Created::new(waiting)
        .start(&bundle, &container.cgroup()?, take_fifo)
        .await;
    // Without the FIFO, the start was another command's.
    if started.is_err() && has_fifo {
        kill_all(container).await?;
    }
    Ok(started.map(drop)?)
}

pub async fn kill(container: &Container, signal: Signal, all: bool) -> Result {
    let status = container.status().await?;
    // A process that waits for `start` has every signal blocked.
    let fatal = status == Status::Created && ENDING_SIGNALS.contains(&signal.number());
    let signal = if fatal { Signal::KILL } else { signal };
    let Some(process) = container.process().await? else {
        let has_survivors = signal == Signal::KILL && !has_own_pids(&container.bundle()?);
        return match (has_survivors, all) {
            (true, true) => send_kill(container).await,
            (true, false) => send_kill(container).await.and(refuse(NOT_RUNNING)),
            (false, true) => Ok(()),
            (false, false) => refuse(NOT_RUNNING),
        };
    };
    let cgroup = container.cgroup()?;
    match rustix::process::Signal::from_named_raw(signal.number()) {
        _ if signal == Signal::KILL => send_kill(container).await,
        Some(named) if all && !cgroup.directories().is_empty() => Ok(cgroup.signal(named).await?),
        _ => process
            .signal(signal)
            .map_err(cannot("signal the container")),
    }
}

/// If so, none of its processes outlives the first.
fn has_own_pids(bundle: &Bundle) -> bool {
    bundle.blueprint.makes(Namespace::Pid)
}

/// Reaches every process, also without a PID namespace and while they are frozen.
async fn send_kill(container: &Container) -> Result {
    if let Some(process) = container.process().await? {
        process
            .signal(Signal::KILL)
            .map_err(cannot("kill the container"))?;
    }
    match container.cgroup() {
        Ok(cgroup) => Ok(cgroup.kill().await?),
        Err(_) => Ok(()),
    }
}

/// Also waits for the end of the first process.
async fn kill_all(container: &Container) -> Result {
    let Some(process) = container.process().await? else {
        return Ok(());
    };
    send_kill(container).await?;
    match tokio::time::timeout(KILL_TIMEOUT, process.wait()).await {
        Ok(_) => Ok(()),
        Err(_) => refuse("container init still running: it is stuck in the kernel; try again"),
    }
}

pub async fn pause(container: &Container) -> Result {
    match container.status().await? {
        Status::Running | Status::Created => Ok(container.cgroup()?.freeze().await?),
        _ => refuse(NOT_RUNNING),
    }
}

pub async fn resume(container: &Container) -> Result {
    match container.status().await? {
        Status::Paused => Ok(container.cgroup()?.thaw()?),
        _ => refuse("container not paused"),
    }
}

pub async fn delete(root: &Path, id: &str, force: bool) -> Result {
    let Some(mut container) = Container::find(root, id).await? else {
        Container::remove_remains(root, id)?;
        return if force {
            Ok(())
        } else {
            refuse("container does not exist")
        };
    };
    let bundle = container.bundle()?;
    match container.status().await? {
        // What is in its cgroup now belongs to a container that was given the same path since.
        Status::Stopped if has_own_pids(&bundle) && container.record.process.is_some() => {
            let pids = container.cgroup()?.pids().await;
            if !pids.map_err(cannot("list the processes"))?.is_empty() {
                container.record.cgroup = None;
            }
        }
        Status::Stopped | Status::Created => {}
        _ if force => {}
        status => {
            return refuse(format!(
                "cannot delete container {id} that is not stopped: {status}"
            ));
        }
    }
    destroy(&container, &bundle).await
}

/// The one way in which a container ends. After an error it stays, to be deleted again.
pub async fn destroy(container: &Container, bundle: &Bundle) -> Result {
    if !container.lock().await {
        return Ok(());
    }
    kill_all(container).await?;
    if let Some(handle) = &container.record.cgroup {
        handle.destroy(KILL_TIMEOUT).await?;
    }
    container.remove()?;
    if let Some(extras) = Extras::of(&container.id, bundle) {
        extras
            .run_poststop()
            .await
            .into_iter()
            .for_each(|failure| log::warn(failure.message));
    }
    Ok(())
}
