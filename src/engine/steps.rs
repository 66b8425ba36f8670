//! The work of each step: a call into the pipeline, and what the machine is told of it.

use std::{cell::Cell, io, os::fd::AsFd, pin::pin, time::Duration};

use futures_util::future::{FutureExt, LocalBoxFuture};

use super::{
    Engine,
    container::{Container, Keeps, Owner, unrecorded},
    neighbours, pods, usage,
};
use crate::{
    journal::{Directory, EngineDirectory},
    launch::{EXIT_FILE, Isolated, Neighbours, Provisioned},
    lifecycle::{Cause, Event, Fact, Measured, Step},
    ring::shortage,
    rootfs,
    spawn::{self, Reach},
    spec::{Failure, Id, Limit, Signal, Stage, State},
};

/// A spawn that takes longer is stuck, and lets another begin.
const TURN: Duration = Duration::from_secs(1);
/// The death of a PID namespace is the usual kill. After this long, the cgroup is swept.
const BACKSTOP: Duration = Duration::from_millis(500);

/// What one step of a launch has made for the next.
#[derive(Default)]
pub struct Progress(Cell<Option<Made>>);

enum Made {
    Neighbours(Box<Neighbours>),
    Provisioned(Box<Provisioned>),
    Isolated(Box<Isolated>),
}

fn unprepared(step: Step) -> Failure {
    Failure::new(step.stage(), "the step before it was not done")
}

pub fn work_on<'a>(
    step: Step,
    engine: &'a Engine,
    container: &'a Container,
    progress: &'a Progress,
) -> Option<LocalBoxFuture<'a, Event>> {
    fn to_event<'a>(
        work: impl Future<Output = Result<Event, Failure>> + 'a,
    ) -> LocalBoxFuture<'a, Event> {
        work.map(|result| result.unwrap_or_else(Event::Failed))
            .boxed_local()
    }
    fn to_done<'a>(
        work: impl Future<Output = Result<(), Failure>> + 'a,
    ) -> LocalBoxFuture<'a, Event> {
        to_event(work.map(|result| result.map(|()| Event::Done)))
    }
    let launcher = &engine.launcher;
    let resources = container.resources();
    let owner = Owner(engine, container);
    if step == Step::Created {
        return None;
    }
    Some(match (step, progress.0.take()) {
        (Step::Undo, _) => to_done(async move {
            let files = EngineDirectory::contents(resources.folder());
            launcher
                .undo(
                    resources,
                    files.map_err(Stage::Queued.cannot("list its files"))?,
                    &owner,
                )
                .await
        }),
        (Step::Queue, _) => to_done(async move {
            let found = neighbours::find(engine, &container.spec()).await?;
            progress.0.set(Some(Made::Neighbours(found.into())));
            pods::await_parent(container).await
        }),
        (Step::Provision, made) => to_done(async move {
            let neighbours = match made {
                Some(Made::Neighbours(found)) => *found,
                _ => Neighbours::default(),
            };
            let resolved = launcher.resolve(neighbours, resources, &owner).await?;
            let provisioned = launcher.provision(resolved, resources, &owner).await?;
            progress.0.set(Some(Made::Provisioned(provisioned.into())));
            Ok(())
        }),
        (Step::Isolate, Some(Made::Provisioned(provisioned))) => to_done(async move {
            let isolated = launcher.isolate(*provisioned, resources, &owner).await?;
            progress.0.set(Some(Made::Isolated(isolated.into())));
            Ok(())
        }),
        (Step::Spawn, Some(Made::Isolated(isolated))) => {
            to_event(start(engine, container, isolated))
        }
        (Step::Isolate | Step::Spawn, _) => to_done(async move { Err(unprepared(step)) }),
        (Step::Created | Step::Run | Step::Finished, _) => return None,
        (Step::Dismiss | Step::Children, _) => to_done(pods::dismiss_children(engine, container)),
        (Step::Terminate, _) => to_done(async move {
            let chosen = container
                .machine()
                .stop_signal()
                .or(resources.stop_signal());
            resources.signal(chosen.unwrap_or(Signal::TERM), Reach::EndAll)
        }),
        (Step::Kill, _) => to_done(kill(engine, container)),
        (Step::Drain, _) => to_done(drain(engine, container)),
        (Step::Measure, _) => to_event(measure(engine, container)),
        (Step::Collect, _) => to_done(collect(engine, container)),
        (Step::Network, _) => to_done(async move {
            let live = engine.containers.borrow().len();
            launcher.release_network(resources, live, &owner).await
        }),
        (Step::Cgroup, _) => to_done(resources.release_cgroup()),
        (Step::Files, _) => to_done(launcher.release_files(resources)),
        (Step::Store, _) => to_done(store(engine, container)),
    })
}

async fn start(
    engine: &Engine,
    container: &Container,
    isolated: Box<Isolated>,
) -> Result<Event, Failure> {
    let turn = tokio::select! {
        biased;
        turn = engine.starting.acquire() => turn,
        () = container.abort().withdrawn() => {
            return Err(Failure::new(Stage::Starting, "it was still waiting for its turn"));
        }
    };
    let owner = Owner(engine, container);
    let mut starting = pin!(engine.launcher.start(
        *isolated,
        !engine.serves() || container.is_ephemeral(),
        container.abort(),
        container.resources(),
        &owner
    ));
    let started = match tokio::time::timeout(TURN, &mut starting).await {
        Ok(started) => started,
        Err(_) => {
            drop(turn);
            starting.await
        }
    };
    let (running, trouble) = started?;
    // The command runs, so this is no failure of its start.
    if let Some(failure) = trouble {
        container.observe(engine, Fact::Error(failure));
        container.observe(engine, Fact::OutputLost);
    }
    Ok(Event::Started {
        pid: running.child().pid(),
        ago: running.age(),
    })
}

pub fn thaw(engine: &Engine, container: &Container) -> Result<(), Failure> {
    let paused = container.machine().status().paused;
    if let Some(cgroup) = container.resources().cgroup().filter(|_| paused) {
        cgroup.thaw()?;
        container.send(engine, Event::Resume);
    }
    Ok(())
}

async fn kill(engine: &Engine, container: &Container) -> Result<(), Failure> {
    pods::stop_children(engine, container, Some(Duration::ZERO));
    // Whoever sets a limit wants to know by how much it was passed.
    let is_over_limit = matches!(container.machine().intent().cause, Some(Cause::Exceeded(_)));
    let is_paused = container.machine().status().paused;
    if is_over_limit && !is_paused && container.resources().kill_through_init().await {
        tokio::time::sleep(BACKSTOP).await;
    }
    if container
        .resources()
        .signal(Signal::KILL, Reach::Command)
        .and_then(|()| thaw(engine, container))
        .is_ok()
    {
        tokio::time::sleep(BACKSTOP).await;
    }
    container.resources().kill_the_rest().await
}

async fn drain(engine: &Engine, container: &Container) -> Result<(), Failure> {
    if let Some(report) = container.resources().drain().await {
        let facts = [
            (!report.complete).then_some(Fact::OutputLost),
            report.error.map(Fact::Error),
            report.exceeded.then_some(Fact::Passed(Limit::Output)),
        ];
        facts
            .into_iter()
            .flatten()
            .for_each(|fact| container.observe(engine, fact));
    }
    Ok(())
}

async fn measure(engine: &Engine, container: &Container) -> Result<Event, Failure> {
    let read = async || {
        let mut measured = Measured::default();
        if let Some(cgroup) = container.resources().cgroup() {
            let (counters, oom) = cgroup.final_usage().await?;
            (measured.cpu, measured.peak_memory_bytes) =
                (counters.cpu_time, counters.peak_memory_bytes);
            measured
                .limits_hit
                .extend(counters.hit_pids_limit.then_some(Limit::Pids));
            measured.oom = oom;
        }
        if let Some(init) = container.resources().usage_by_init() {
            usage::refine(&mut measured, init);
        }
        if let Some(limit) = container.spec().limits.disk
            && engine.launcher.disk_usage(container.resources()).await? > limit.0
        {
            measured.limits_hit.push(Limit::Disk);
        }
        io::Result::Ok(measured)
    };
    // In a shortage, what could not be read would pass for a limit that was not hit. The step has
    // the deadline.
    let measured = shortage::retry(Duration::MAX, read).await;
    Ok(Event::Measured(
        measured
            .map_err(Stage::Destroying.cannot("read the usage"))?
            .into(),
    ))
}

async fn collect(engine: &Engine, container: &Container) -> Result<(), Failure> {
    // Its status is on record now.
    container.resources().release_process();
    pods::end_pod_if_essential(engine, container);
    let ran = container
        .machine()
        .status()
        .times
        .contains_key(&State::Running);
    if !ran || container.spec().collect.is_empty() {
        return Ok(());
    }
    let (blobs, failure) = engine.launcher.collect(container.resources()).await?;
    container.observe(engine, Fact::Collected(blobs));
    failure.map_or(Ok(()), Err)
}

async fn store(engine: &Engine, container: &Container) -> Result<(), Failure> {
    if container.keeps() == Keeps::Nothing {
        let resources = container.resources();
        let is_reusable = resources.leaves_sandbox_reusable();
        engine
            .run_folders
            .release(resources.folder(), is_reusable)
            .await?;
        container.observe(engine, Fact::Sandbox(None));
        return Ok(());
    }
    if container.is_ephemeral() {
        let directory = engine.home.directory().clone();
        let id = container.id().clone();
        let removed = spawn::off_thread(move || forget(&directory, &id)).await;
        removed.map_err(Stage::Destroying.cannot("start a thread"))??;
        engine.journal.drop_id(container.id().clone());
        container.observe(engine, Fact::Sandbox(None));
        return Ok(());
    }
    let unrecorded = |error| unrecorded(Stage::Destroying, error);
    let record = container.save_result(engine).map_err(unrecorded)?;
    if engine.serves() {
        engine.journal.sync().await.map_err(unrecorded)?;
    }
    // Until now that file may have been all that told a recovery how it ended.
    let is_reused = engine.home.reuse_for_result(container.id(), EXIT_FILE);
    let stored = match container.resources().exit_file().filter(|_| is_reused) {
        Some(file) => engine.home.store_in(file.as_fd(), &record),
        None => engine.home.store(&record),
    };
    stored.map_err(Stage::Destroying.cannot("store the result"))
}

/// Removes a finished container with its logs and its sandbox. It blocks.
pub fn forget(directory: &Directory, id: &Id) -> Result<(), Failure> {
    match directory.discard(id) {
        Ok(discarded) => rootfs::remove(&discarded),
        Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(()),
        // A rename can need a free block, which a removal never does.
        Err(_) => rootfs::remove(&directory.container(id)),
    }
}
