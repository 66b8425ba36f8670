//! Changes to a running container: its limits, its ports, and whether it is paused.

use std::{sync::Arc, time::Duration};

use super::{
    Engine,
    commands::failed,
    container::Container,
    ending, isolate,
    launch::unwritable,
    protocol::{Reason, Refusal},
    provision::output_limit,
};
use crate::{
    cgroup::Controller,
    lifecycle::Step,
    rootfs,
    spec::{Failure, Limits, Network, Spec, Update, resources::Resources},
};

const ARRIVAL_CHECKS: u32 = 200;
const ARRIVAL_PAUSE: Duration = Duration::from_millis(10);

fn invalid(failure: Failure) -> Refusal {
    Reason::Invalid.because(failure.message)
}

/// Refuses a limit that the engine enforces itself, if it cannot see what it limits.
pub fn check_watched_limits(engine: &Engine, spec: &Spec) -> Result<(), Failure> {
    match spec.limits.cpu_time {
        Some(_) => (engine.cgroups.parent()).require(Controller::Cpuacct, "limits.cpu_time"),
        None => Ok(()),
    }
}

async fn apply(container: &Container, limits: &Limits) -> Result<(), Failure> {
    let mut resources = Resources::from_limits(limits)?;
    if container.spec().has_init() {
        resources.allow_for_init();
    }
    match container
        .cgroup
        .get()
        .filter(|_| resources != Resources::default())
    {
        Some(cgroup) => cgroup.apply(&resources).await,
        None => Ok(()),
    }
}

pub async fn update(
    engine: &Engine,
    container: &Container,
    update: &Update,
) -> Result<(), Refusal> {
    let before = container.spec();
    let after = Arc::new(Spec {
        limits: before.limits.merged(&update.limits),
        ports: update.ports.clone().or(before.ports.clone()),
        ..Spec::clone(&before)
    });
    if update.ports.is_some() && container.top().spec().network != Network::Host {
        return Err(Reason::Invalid.because("`ports` needs the host network"));
    }
    check_watched_limits(engine, &after).map_err(invalid)?;
    apply(container, &update.limits).await.map_err(invalid)?;
    container.require_running().await?;

    let submitted = container.submitted.borrow().clone();
    container
        .submitted
        .replace(submitted.clone().or(Some(before.clone())));
    container.machine.borrow_mut().status.spec = after.clone();
    if let Err(error) = engine.ledger.append([container.spec_entry()]) {
        container.submitted.replace(submitted);
        container.machine.borrow_mut().status.spec = before.clone();
        let _ = apply(container, &before.limits).await;
        return Err(unwritable(engine, &error));
    }
    isolate::watch_ports(engine, container).map_err(failed)?;
    if let Some(disk) = update.limits.disk {
        rootfs::set_disk_quota(&container.folder, Some(disk.0));
    }
    if let Some(capture) = container.capture.get() {
        capture.set_limit(output_limit(&after));
    }
    // Its task starts to watch anew.
    container.begun.set(Some(Step::Run));
    container.wake.notify_one();
    engine.sync().await
}

pub async fn pause(engine: &Engine, container: &Container) -> Result<(), Refusal> {
    let Some(cgroup) = container.cgroup.get() else {
        return Err(Reason::Invalid.because("pausing needs a cgroup; see sortie doctor"));
    };
    // Recorded first, so that whoever has to kill it knows to thaw it.
    container.machine.borrow_mut().status.paused = true;
    let frozen = async {
        container
            .save(engine)
            .map_err(|error| unwritable(engine, &error))?;
        await_arrivals(container).await?;
        cgroup.freeze().await.map_err(failed)?;
        container.require_running().await
    };
    let frozen = frozen.await;
    if frozen.is_err() {
        let _ = cgroup.thaw();
        container.machine.borrow_mut().status.paused = false;
    }
    frozen
}

async fn await_arrivals(container: &Container) -> Result<(), Refusal> {
    for _ in 0..ARRIVAL_CHECKS {
        if !container.has_arrivals() {
            return Ok(());
        }
        tokio::time::sleep(ARRIVAL_PAUSE).await;
    }
    let message = format!(
        "a child of {} is still starting (try again later)",
        container.id
    );
    Err(Reason::WrongState.because(message))
}

pub async fn resume(engine: &Engine, container: &Container) -> Result<(), Refusal> {
    ending::thaw(container).map_err(failed)?;
    let _ = container.save_anyhow(engine);
    Ok(())
}
