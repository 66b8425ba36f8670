//! Takes over from a dead engine. Every container is found again before any step is begun, and so
//! before any limit is enforced.

use std::{
    collections::{HashMap, HashSet},
    fs, io,
    sync::Arc,
    time::Duration,
};

use futures_util::{StreamExt, stream};

use super::{
    Engine,
    container::{Container, now, unrecorded},
    driver, interrupted_spawn,
    journal::{Recovered, Saved},
    pods, steps,
    watch::{self, lost},
};
use crate::{
    cgroup::Mode,
    image,
    journal::{Claim, EngineDirectory, Lookup, Record},
    launch::{EXIT_FILE, Route},
    lease,
    lifecycle::{End, Fact, Fate, Machine, Step},
    spawn::{Child, Identity, Orphans},
    spec::{Failure, Id, Signal, Spec, Stage, Status},
};

/// A stray that takes longer is left to the engine's end.
const STRAY_TIMEOUT: Duration = Duration::from_secs(2);
const AT_ONCE: usize = 64;

/// How far the journal can be trusted.
#[derive(Clone, Copy, PartialEq)]
enum Trust {
    Whole,
    /// A line is missing, so a container may have got further than it says.
    Damaged,
    /// The spec of this one is missing, so its limits cannot be enforced.
    Unknown,
    /// Lines may be missing, and no process is left.
    Rebooted,
}

pub async fn recover(engine: &Engine, recovered: Recovered) -> Result<(), Failure> {
    let trust = match (recovered.rebooted, recovered.damage.is_empty()) {
        (true, _) => Trust::Rebooted,
        (false, false) => Trust::Damaged,
        (false, true) => Trust::Whole,
    };
    engine.warnings.replace(recovered.damage);
    let live = recovered.live;
    for record in recovered.finished.into_values() {
        restore_result(engine, *record, &live, trust)
            .map_err(Stage::Recovering.cannot("look for a result"))?;
    }
    let specless = live.iter().filter(|(_, saved)| saved.specs.is_none());
    let mut unknown: Vec<_> = specless.map(|(id, _)| id.clone()).collect();
    for (id, saved) in live {
        revive(engine, id, saved, trust)
            .map_err(Stage::Recovering.cannot("claim a recorded id"))?;
    }
    unknown.extend(
        revive_unrecorded(engine).map_err(Stage::Recovering.cannot("list the containers"))?,
    );
    let containers = engine.all();
    engine.reserve_for(containers.len());
    for child in &containers {
        if let Some(Ok(parent)) = child.spec().parent.as_ref().map(|id| engine.find(id)) {
            pods::link(&parent, child);
        }
    }
    let all: Vec<_> = containers
        .iter()
        .map(|container| &**container.resources())
        .collect();
    let failures = engine.launcher.remove_strays(&all, STRAY_TIMEOUT).await;
    (engine.warnings.borrow_mut()).extend(failures.into_iter().map(|failure| failure.message));
    settle_leases(engine)?;

    // What this cannot remove is met again when the engine ends.
    tokio::task::spawn_local(engine.run_folders.remove_all());

    let trust_in = |container: &Container| {
        if unknown.contains(container.id()) && trust != Trust::Rebooted {
            Trust::Unknown
        } else {
            trust
        }
    };
    let searches = containers
        .iter()
        .map(|container| find(engine, container, trust_in(container)));
    let found: Vec<_> = stream::iter(searches).buffered(AT_ONCE).collect().await;
    let found = found.into_iter().collect::<io::Result<Vec<_>>>();
    let found = found.map_err(Stage::Recovering.cannot("adopt a process"))?;
    for (container, found) in containers.iter().zip(found) {
        take_over(engine, container, &found).await;
        let has_lost_terminal =
            container.spec().tty && !container.machine().status().output_complete;
        container.resume(engine, found);
        if has_lost_terminal {
            let message = "its later output is missing: its terminal went with its engine";
            container.observe(engine, Fact::Error(Failure::new(Stage::Output, message)));
        }
        if container.machine().intent().paused_by_engine
            && let Err(failure) = steps::thaw(engine, container)
        {
            let warning = format!("{}: {}", container.id(), failure.message);
            engine.warnings.borrow_mut().push(warning);
        }
        if trust == Trust::Rebooted {
            let _ = container.save_anyhow(engine);
        }
    }
    let pids =
        HashSet::<i32>::from_iter(containers.iter().filter_map(|it| it.machine().status().pid));
    Orphans(&engine.home.path()).retain(|pid| pids.contains(&pid));
    // Only now, when no record names a process of an earlier boot any more.
    let header = engine.journal.header(engine.launcher.cgroups());
    let header = engine.journal.append_from_reserve(header);
    if let (Err(error), None) = (header, recovered.cgroups) {
        return Err(unrecorded(Stage::Queued, error));
    }
    containers
        .iter()
        .for_each(|container| driver::set_going(engine, container));
    Ok(())
}

/// Leaves leases to the recovered containers, and to no others: the runs of the dead engine are gone.
fn settle_leases(engine: &Engine) -> Result<(), Failure> {
    let leases = engine.launcher.leases();
    for holder in leases.holders() {
        if engine.find(&holder).is_err() {
            engine.launcher.release_leases(&holder)?;
        }
    }
    if lease::is_complete(&engine.home.path()) {
        return Ok(());
    }
    let taken_over = engine.all().iter().try_for_each(|container| {
        image::take_over_hold(container.resources().folder(), container.id(), leases)
    });
    let marked = taken_over.and_then(|()| {
        let marked = leases.mark_complete();
        marked.map_err(Stage::Recovering.cannot("create the file of its leases"))
    });
    // On a full disk the containers are still adopted. The holds that are left go on counting.
    if let Err(failure) = marked {
        engine.warnings.borrow_mut().push(failure.message);
    }
    Ok(())
}

/// Stores a result that the journal has and the directory lacks.
fn restore_result(
    engine: &Engine,
    record: Record,
    live: &HashMap<Id, Saved>,
    trust: Trust,
) -> io::Result<()> {
    let id = record.status.id.clone();
    let missing = match engine.home.directory().lookup(&id)? {
        _ if live.contains_key(&id) => false,
        Lookup::Live(Some(owner)) => owner == *engine.home.name(),
        Lookup::Live(None) | Lookup::Damaged(_) => trust == Trust::Rebooted,
        Lookup::Absent | Lookup::Finished(_) => false,
    };
    if missing && engine.home.store(&record).is_err() {
        // Most likely the disk is full. As a container, it is tried again.
        let machine = Machine::to_store(record.status, record.submitted, now());
        (engine.containers.borrow_mut())
            .insert(id, Container::new(engine, machine, Route::Logs, false));
    }
    Ok(())
}

fn revive(engine: &Engine, id: Id, saved: Saved, trust: Trust) -> io::Result<()> {
    let Some(mut state) = saved.state else {
        return Ok(());
    };
    if !is_ours(&engine.home, &id, state.intent.step.into(), trust)? {
        engine.journal.drop_id(id);
        return Ok(());
    }
    let (spec, submitted) = saved.specs.unwrap_or_else(|| {
        // All that a release needs of a lost spec is where to keep the layer.
        let scratch = state.resources.scratch;
        let layer = scratch.and_then(|number| engine.launcher.layer_in(number).ok()?);
        (
            Spec {
                layer,
                ..Spec::default()
            }
            .into(),
            None,
        )
    });
    state.status.spec = spec;
    let machine = Machine::restore(state.status, submitted, state.intent.into(), now());
    let container = Container::new(engine, machine, Route::Logs, state.resources.ephemeral);
    (engine.launcher).reopen(container.resources(), state.resources.into(), saved.process);
    engine.containers.borrow_mut().insert(id, container);
    Ok(())
}

/// Whether an id that the journal has at `step` is this engine's to go on with.
fn is_ours(home: &EngineDirectory, id: &Id, step: Step, trust: Trust) -> io::Result<bool> {
    if trust == Trust::Rebooted || (Step::Provision..=Step::Kill).contains(&step) {
        return Ok(home.reclaim(id)? == Claim::Won);
    }
    match home.directory().lookup(id)? {
        Lookup::Live(Some(owner)) => Ok(owner == *home.name()),
        Lookup::Finished(_) | Lookup::Damaged(_) => Ok(false),
        // Either it was removed after its end, or it never had the claim. Then nobody was told that
        // it was recorded, and the id may have run, and been removed, under another launch.
        Lookup::Absent | Lookup::Live(None) => {
            home.withdraw_claim(id);
            Ok(false)
        }
    }
}

/// Ids that this engine has claimed and of which its journal says nothing.
fn revive_unrecorded(engine: &Engine) -> io::Result<Vec<Id>> {
    if engine.home.claims()? <= engine.containers.borrow().len() {
        return Ok(Vec::new());
    }
    let directory = engine.home.directory();
    let mut ids = Vec::new();
    for (id, found) in directory.scan_where(|id| engine.find(id).is_err())? {
        if matches!(found?, Lookup::Live(Some(owner)) if owner == *engine.home.name()) {
            ids.push(id);
        }
    }
    for id in &ids {
        let machine = Machine::new(
            Status::queued(id.clone(), Arc::default(), now().wall),
            now(),
        );
        let container = Container::new(engine, machine, Route::Logs, false);
        engine.containers.borrow_mut().insert(id.clone(), container);
    }
    Ok(ids)
}

async fn find(engine: &Engine, container: &Container, trust: Trust) -> io::Result<Fate> {
    let step = container.step();
    let exit_file = container.resources().folder().join(EXIT_FILE);
    if step > Step::Kill {
        return Ok(Fate::Nothing);
    }
    let unknown = match trust {
        Trust::Rebooted => Some("the host was restarted"),
        _ if !engine.serves() || container.is_ephemeral() => {
            Some("the sortie that ran it was killed")
        }
        Trust::Unknown => Some("its record is damaged"),
        Trust::Damaged if step < Step::Spawn => Some("its record is damaged"),
        _ if step >= Step::Spawn => None,
        _ if exit_file.exists() => Some("its record is cut short"),
        _ => return Ok(Fate::Nothing),
    };
    let inventory = container.resources().inventory();
    if unknown.is_none()
        && inventory.writes_start_note
        && inventory.process.is_none()
        && engine.launcher.cgroups().mode() != Mode::None
    {
        return interrupted_spawn::find(engine, container).await;
    }
    let child = match trust {
        Trust::Rebooted => None,
        _ => adopt(container).await?,
    };
    if let Some(why) = unknown {
        child.inspect(|child| drop(child.signal(Signal::KILL)));
        let (end, at) = match watch::interpret(container, None, false) {
            (End::Unknown(_), _) => (lost(why), None),
            known => known,
        };
        return Ok(Fate::Ended { end, at });
    }
    let exit = match child {
        Some(child) if !child.has_ended() => {
            let pid = child.pid();
            let has_run = fs::metadata(exit_file).map_or(true, |file| file.len() > 0);
            engine.launcher.adopt(container.resources(), child, has_run);
            return Ok(Fate::Alive { pid });
        }
        Some(child) => child.peek().await.ok(),
        None => None,
    };
    let exit = exit.or_else(|| watch::exit_as_orphan(engine, container));
    // With no cgroup to look in, a process that was never recorded may still be there.
    let recorded = container.resources().identity().is_some();
    let gone = recorded || engine.launcher.cgroups().mode() != Mode::None;
    let (end, at) = watch::interpret(container, exit, gone);
    Ok(Fate::Ended { end, at })
}

async fn adopt(container: &Container) -> io::Result<Option<Child>> {
    let recorded = container.resources().identity();
    let cgroup = match (recorded, container.resources().cgroup()) {
        (Some(identity), _) => return Child::adopt(identity).await,
        (None, Some(cgroup)) => cgroup,
        (None, None) => return Ok(None),
    };
    let Some(identity) = Identity::first_among(cgroup.pids().await?).await? else {
        return Ok(None);
    };
    // The pid could have gone to another process before its start time was read.
    let child = Child::adopt(identity).await?;
    let inside = cgroup.pids().await?.contains(&identity.pid);
    Ok(child.filter(|_| inside))
}

/// Opens again what a started container held.
async fn take_over(engine: &Engine, container: &Container, found: &Fate) {
    let spec = container.spec();
    let step = container.step();
    let had_logs = container.machine().status().stdout_path.is_some();
    let restarts = step < Step::Spawn && matches!(found, Fate::Nothing);
    if had_logs && step <= Step::Drain && !restarts {
        engine.launcher.reopen_logs(container.resources());
        // A terminal's master went with its engine.
        if spec.tty {
            container.observe(engine, Fact::OutputLost);
        }
    }
    let launcher = &engine.launcher;
    let resources = container.resources();
    if resources.running().is_some()
        && let Err(failure) = launcher
            .resume_network(resources)
            .await
            .and(launcher.watch_ports(resources, spec.ports.as_deref()))
    {
        let warning = format!("{}: {}", container.id(), failure.message);
        engine.warnings.borrow_mut().push(warning);
    }
}
