//! Changes to a running container: its limits, its ports, its networks, and whether it is paused.

use std::{sync::Arc, time::Duration};

use super::{
    Engine,
    commands::failed,
    container::{Container, Owner},
    format::Entry,
    launch::unwritable,
    protocol::{Reason, Refusal},
    steps,
};
use crate::{
    lifecycle::{Event, Pause},
    spec::{Failure, Limits, Spec, Update, resources::Resources},
};

const ARRIVAL_CHECKS: u32 = 200;
const ARRIVAL_PAUSE: Duration = Duration::from_millis(10);

fn invalid(failure: Failure) -> Refusal {
    Reason::Invalid.because(failure.message)
}

async fn apply(container: &Container, limits: &Limits) -> Result<(), Failure> {
    let mut resources = Resources::from_limits(limits)?;
    if container.spec().has_init() {
        resources.allow_for_init();
    }
    match container
        .resources()
        .cgroup()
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
    let (before, resources) = (container.spec(), container.resources());
    let after = Arc::new(Spec {
        limits: before.limits.merged(&update.limits),
        ports: update.ports.clone().or(before.ports.clone()),
        endpoints: update.endpoints.clone().or(before.endpoints.clone()),
        ..Spec::clone(&before)
    });
    if update.ports.is_some() && !resources.uses_host_network() {
        return Err(Reason::Invalid.because("`ports` needs the host network"));
    }
    engine
        .launcher
        .check_watched_limits(&after)
        .map_err(invalid)?;
    let mut limits = update.limits.clone();
    // One file of the kernel has their sum.
    if limits.memory.is_some() || limits.swap.is_some() {
        (limits.memory, limits.swap) = (after.limits.memory, after.limits.swap);
    }
    if limits.memory.is_none() && limits.swap.is_some() {
        return Err(
            Reason::Invalid.because("limits.swap: it adds to limits.memory, so set that too")
        );
    }
    apply(container, &limits).await.map_err(invalid)?;
    container.require_running().await?;
    let reconnect = async |spec| match update.endpoints {
        Some(_) => {
            engine
                .launcher
                .reconnect(resources, spec, &Owner(engine, container))
                .await
        }
        None => Ok(()),
    };
    let undo = async || {
        let _ = apply(container, &before.limits).await;
        let _ = reconnect(&before).await;
    };
    if let Err(failure) = reconnect(&after).await {
        undo().await;
        return Err(invalid(failure));
    }
    let submitted = container
        .machine()
        .submitted()
        .cloned()
        .or(Some(before.clone()));
    let entry = Entry::Spec {
        id: container.id().clone(),
        spec: after.clone(),
        submitted,
    };
    if let Err(error) = engine.journal.append([entry]) {
        undo().await;
        return Err(unwritable(engine, &error));
    }
    container.send(engine, Event::Updated(after.clone()));
    engine
        .launcher
        .watch_ports(resources, after.ports.as_deref())
        .map_err(failed)?;
    if let Some(disk) = update.limits.disk {
        resources.limit_disk(disk.0);
    }
    if let Some(capture) = resources.capture() {
        capture.set_limit(after.limits.output.map(|size| size.0));
    }
    engine.sync().await
}

pub async fn pause(engine: &Engine, container: &Container, by: Pause) -> Result<(), Refusal> {
    let Some(cgroup) = container.resources().cgroup() else {
        return Err(Reason::Invalid.because("pausing needs a cgroup; see sortie doctor"));
    };
    let frozen = async {
        (container.try_send(engine, Event::Pause(by)))
            .map_err(|error| unwritable(engine, &error))?;
        await_arrivals(container).await?;
        cgroup.freeze().await.map_err(failed)?;
        container.require_running().await
    };
    frozen.await.inspect_err(|_| {
        let _ = cgroup.thaw();
        container.send(engine, Event::Resume);
    })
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
        container.id()
    );
    Err(Reason::WrongState.because(message))
}

pub async fn resume(engine: &Engine, container: &Container) -> Result<(), Refusal> {
    steps::thaw(engine, container).map_err(failed)
}
