//! From the stop signal to the measurements that decide the outcome.

use std::{io, time::Duration};

use super::{Engine, container::Container, pods, watch};
use crate::{
    lifecycle::{Event, Measured},
    ring::shortage,
    spec::{Failure, Limit, Signal, Stage},
};

/// The death of a PID namespace is the usual kill. After this long, the cgroup is swept.
const BACKSTOP: Duration = Duration::from_millis(500);

pub fn thaw(container: &Container) -> Result<(), Failure> {
    let paused = container.machine.borrow().status.paused;
    if let Some(cgroup) = container.cgroup.get().filter(|_| paused) {
        cgroup.thaw()?;
        container.machine.borrow_mut().status.paused = false;
    }
    Ok(())
}

pub fn signal(container: &Container, signal: Signal) -> Result<(), Failure> {
    let sent = container
        .child
        .get()
        .map_or(Ok(()), |child| child.signal(signal));
    sent.map_err(|error| Failure::io(Stage::Destroying, "cannot send a signal", error))
}

pub async fn terminate(container: &Container) -> Result<(), Failure> {
    let chosen = container.machine.borrow().stop_signal();
    let chosen = chosen.or(container.holdings.borrow().stop_signal);
    signal(container, chosen.unwrap_or(Signal::TERM))
}

pub async fn kill(engine: &Engine, container: &Container) -> Result<(), Failure> {
    pods::stop_children(engine, container, Some(Duration::ZERO));
    let at_once = signal(container, Signal::KILL).and_then(|()| thaw(container));
    if at_once.is_ok() {
        tokio::time::sleep(BACKSTOP).await;
    }
    kill_the_rest(container).await
}

async fn kill_the_rest(container: &Container) -> Result<(), Failure> {
    match container.cgroup.get() {
        Some(cgroup) => cgroup.kill().await,
        None => Ok(()),
    }
}

pub async fn drain(container: &Container) -> Result<(), Failure> {
    container.draft.take();
    container.attached.take();
    container.ports.take();
    container.process.take();

    if !container.contained.get() {
        // Whatever survives this is met again when the cgroup is removed.
        let _ = kill_the_rest(container).await;
    }
    let Some(capture) = container.capture.get() else {
        return Ok(());
    };
    let report = capture.finish().await;
    let mut machine = container.machine.borrow_mut();
    machine.status.output_complete &= report.complete;
    machine.status.error = machine.status.error.take().or(report.error);
    if report.exceeded {
        machine.note_limit(Limit::Output);
    }
    Ok(())
}

pub async fn measure(container: &Container) -> Result<Event, Failure> {
    container.capture.take();
    // In a shortage, what could not be read would pass for a limit that was not hit. The step has
    // the deadline.
    let measured = shortage::outwait(Duration::MAX, || read_usage(container)).await;
    let measured = measured.map_err(Stage::Destroying.cannot("read the usage"))?;
    Ok(Event::Measured(measured.into()))
}

async fn read_usage(container: &Container) -> io::Result<Measured> {
    let mut measured = Measured::default();
    if let Some(cgroup) = container.cgroup.get() {
        let (counters, oom) = cgroup.final_usage().await?;
        measured.cpu = counters.cpu_time;
        measured.peak_memory_bytes = counters.peak_memory_bytes;
        measured
            .limits_hit
            .extend(counters.hit_pids_limit.then_some(Limit::Pids));
        measured.oom = oom;
    }
    if let Some(limit) = container.spec().limits.disk
        && watch::disk_usage(container).await? > limit.0
    {
        measured.limits_hit.push(Limit::Disk);
    }
    Ok(measured)
}
