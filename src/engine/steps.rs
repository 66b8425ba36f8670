//! The work of each step: a call into the pipeline, and what the machine is told of it.

use std::{cell::Cell, io, pin::pin, time::Duration};

use futures_util::future::{FutureExt, LocalBoxFuture};

use super::{
    Engine,
    container::{Container, Keeps, Owner, unrecorded},
    pods, usage,
};
use crate::{
    journal::{Directory, EngineDirectory},
    launch::{EXIT_FILE, Provisioned, Sandbox, SharedNetwork},
    lifecycle::{Cause, Event, Fact, Measured, Step},
    ring::shortage,
    rootfs,
    spawn::{self, Reach},
    spec::{Failure, Id, Limit, Network, Signal, Stage, State},
};

/// A spawn that takes longer is stuck, and lets another begin.
const TURN: Duration = Duration::from_secs(1);
/// The death of a PID namespace is the usual kill. After this long, the cgroup is swept.
const BACKSTOP: Duration = Duration::from_millis(500);

/// What one step of a launch has made for the next.
#[derive(Default)]
pub struct Progress(Cell<Option<Made>>);

enum Made {
    SharedNetwork(SharedNetwork),
    Provisioned(Box<Provisioned>),
    Sandbox(Box<Sandbox>),
}

fn unprepared(step: Step) -> Failure {
    Failure::new(step.stage(), "the step before it was not done")
}

pub fn work_on<'a>(
    step: Step,
    engine: &'a Engine,
    it: &'a Container,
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
    let (launcher, resources, owner) = (&engine.launcher, it.resources(), Owner(engine, it));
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
            if let Some(id) = it.spec().network.container() {
                let shared = pods::await_network(engine, id).await?;
                progress.0.set(Some(Made::SharedNetwork(shared)));
            }
            pods::await_parent(it).await
        }),
        (Step::Provision, made) => to_done(async move {
            let shared = match made {
                Some(Made::SharedNetwork(shared)) => Some(shared),
                _ => None,
            };
            let resolved = launcher.resolve(shared, resources, &owner).await?;
            let provisioned = launcher.provision(resolved, resources, &owner).await?;
            progress.0.set(Some(Made::Provisioned(provisioned.into())));
            Ok(())
        }),
        (Step::Isolate, Some(Made::Provisioned(provisioned))) => to_done(async move {
            let sandbox = launcher.isolate(*provisioned, resources, &owner).await?;
            progress.0.set(Some(Made::Sandbox(sandbox.into())));
            Ok(())
        }),
        (Step::Spawn, Some(Made::Sandbox(sandbox))) => to_event(start(engine, it, sandbox)),
        (Step::Isolate | Step::Spawn, _) => to_done(async move { Err(unprepared(step)) }),
        (Step::Created | Step::Run | Step::Finished, _) => return None,
        (Step::Dismiss | Step::Children, _) => to_done(pods::dismiss_children(engine, it)),
        (Step::Terminate, _) => to_done(async move {
            let chosen = it
                .machine()
                .stop_signal()
                .or(resources.inventory().stop_signal);
            resources.signal(chosen.unwrap_or(Signal::TERM), Reach::EndAll)
        }),
        (Step::Kill, _) => to_done(kill(engine, it)),
        (Step::Drain, _) => to_done(drain(engine, it)),
        (Step::Measure, _) => to_event(measure(engine, it)),
        (Step::Collect, _) => to_done(collect(engine, it)),
        (Step::Network, _) => to_done(async move {
            let live = engine.containers.borrow().len();
            launcher.release_network(resources, live, &owner).await
        }),
        (Step::Cgroup, _) => to_done(resources.release_cgroup()),
        (Step::Files, _) => to_done(launcher.release_files(resources)),
        (Step::Store, _) => to_done(store(engine, it)),
    })
}

async fn start(engine: &Engine, it: &Container, sandbox: Box<Sandbox>) -> Result<Event, Failure> {
    let turn = tokio::select! {
        biased;
        turn = engine.starting.acquire() => turn,
        () = it.abort().withdrawn() => {
            return Err(Failure::new(Stage::Starting, "it was still waiting for its turn"));
        }
    };
    let owner = Owner(engine, it);
    let mut starting = pin!(engine.launcher.start(
        *sandbox,
        !engine.serves() || it.is_ephemeral(),
        it.abort(),
        it.resources(),
        &owner
    ));
    let started = match tokio::time::timeout(TURN, &mut starting).await {
        Ok(started) => started,
        Err(_) => {
            drop(turn);
            starting.await
        }
    };
    let (pid, trouble) = started?;
    // The command runs, so this is no failure of its start.
    if let Some(failure) = trouble {
        it.observe(engine, Fact::Error(failure));
        it.observe(engine, Fact::OutputLost);
    }
    let ago = it.resources().running().map(|it| it.age());
    Ok(Event::Started {
        pid,
        ago: ago.unwrap_or_default(),
    })
}

pub fn thaw(engine: &Engine, it: &Container) -> Result<(), Failure> {
    let paused = it.machine().status().paused;
    if let Some(cgroup) = it.resources().cgroup().filter(|_| paused) {
        cgroup.thaw()?;
        it.send(engine, Event::Resume);
    }
    Ok(())
}

async fn kill(engine: &Engine, it: &Container) -> Result<(), Failure> {
    pods::stop_children(engine, it, Some(Duration::ZERO));
    // Whoever sets a limit wants to know by how much it was passed.
    let is_over_limit = matches!(it.machine().intent().cause, Some(Cause::Exceeded(_)));
    let is_paused = it.machine().status().paused;
    if is_over_limit && !is_paused && it.resources().kill_through_init().await {
        tokio::time::sleep(BACKSTOP).await;
    }
    if it
        .resources()
        .signal(Signal::KILL, Reach::Command)
        .and_then(|()| thaw(engine, it))
        .is_ok()
    {
        tokio::time::sleep(BACKSTOP).await;
    }
    it.resources().kill_the_rest().await
}

async fn drain(engine: &Engine, it: &Container) -> Result<(), Failure> {
    if let Some(report) = it.resources().drain().await {
        let facts = [
            (!report.complete).then_some(Fact::OutputLost),
            report.error.map(Fact::Error),
            report.exceeded.then_some(Fact::Passed(Limit::Output)),
        ];
        facts
            .into_iter()
            .flatten()
            .for_each(|fact| it.observe(engine, fact));
    }
    Ok(())
}

async fn measure(engine: &Engine, it: &Container) -> Result<Event, Failure> {
    let read = async || {
        let mut measured = Measured::default();
        if let Some(cgroup) = it.resources().cgroup() {
            let (counters, oom) = cgroup.final_usage().await?;
            (measured.cpu, measured.peak_memory_bytes) =
                (counters.cpu_time, counters.peak_memory_bytes);
            measured
                .limits_hit
                .extend(counters.hit_pids_limit.then_some(Limit::Pids));
            measured.oom = oom;
        }
        if let Some(init) = it.resources().usage_by_init() {
            usage::refine(&mut measured, init);
        }
        if let Some(limit) = it.spec().limits.disk
            && engine.launcher.disk_usage(it.resources()).await? > limit.0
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

async fn collect(engine: &Engine, it: &Container) -> Result<(), Failure> {
    // Its status is on record now.
    it.resources().release_process();
    pods::end_pod_if_essential(engine, it);
    let ran = it.machine().status().times.contains_key(&State::Running);
    if !ran || it.spec().collect.is_empty() {
        return Ok(());
    }
    let (blobs, failure) = engine.launcher.collect(it.resources()).await?;
    it.observe(engine, Fact::Collected(blobs));
    failure.map_or(Ok(()), Err)
}

async fn store(engine: &Engine, it: &Container) -> Result<(), Failure> {
    if it.keeps() == Keeps::Nothing {
        let (spec, resources) = (it.spec(), it.resources());
        // By any of these a job could hand its sandbox to a process that outlives it.
        let is_closed = spec.network == Network::None
            && spec.mounts.is_empty()
            && spec.cap_add.is_empty()
            && spec.rootfs.is_none();
        engine
            .run_folders
            .release(resources.folder(), is_closed && resources.leaves_reusable())
            .await?;
        it.observe(engine, Fact::Sandbox(None));
        return Ok(());
    }
    if it.is_ephemeral() {
        let (directory, id) = (engine.home.directory().clone(), it.id().clone());
        let removed = spawn::off_thread(move || forget(&directory, &id)).await;
        removed.map_err(Stage::Destroying.cannot("start a thread"))??;
        engine.journal.drop_id(it.id().clone());
        it.observe(engine, Fact::Sandbox(None));
        return Ok(());
    }
    let unrecorded = |error| unrecorded(Stage::Destroying, error);
    let record = it.save_result(engine).map_err(unrecorded)?;
    if engine.serves() {
        engine.journal.sync().await.map_err(unrecorded)?;
    }
    // Until now that file may have been all that told a recovery how it ended.
    let is_reused = engine.home.reuse_for_result(it.id(), EXIT_FILE);
    let stored = match it.resources().exit_file().filter(|_| is_reused) {
        Some(file) => engine.home.store_in(file, &record),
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
