//! Takes over from a dead engine. Every container is found again before any step is begun, and so
//! before any limit is enforced.

use std::{collections::HashMap, fs, io, rc::Rc, sync::Arc, time::Duration};

use futures_util::{StreamExt, future::join_all, stream};

use super::{
    Engine,
    container::{Container, NOTE, now, unrecorded},
    driver, isolate,
    ledger::{Holdings, Recovered, Saved},
    pods,
    provision::output_limit,
    watch::{self, lost},
};
use crate::{
    cgroup::Mode,
    journal::{Claim, Lookup, Record, Seat},
    lifecycle::{End, Found, Machine, Step},
    network::Netns,
    output::Capture,
    spawn::{Child, Identity},
    spec::{Failure, Id, Signal, Stage, Status},
};

/// A stray that takes longer is left to the engine's end.
const STRAY_PATIENCE: Duration = Duration::from_secs(2);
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
    destroy_strays(engine, &containers).await;

    let trust_in = |it: &Container| {
        if unknown.contains(&it.id) && trust != Trust::Rebooted {
            Trust::Unknown
        } else {
            trust
        }
    };
    let searches = containers.iter().map(|it| find(engine, it, trust_in(it)));
    let found: Vec<_> = stream::iter(searches).buffered(AT_ONCE).collect().await;
    let found = found.into_iter().collect::<io::Result<Vec<_>>>();
    let found = found.map_err(Stage::Recovering.cannot("adopt a process"))?;
    for (container, found) in containers.iter().zip(found) {
        take_over(engine, container, &found);
        let actions = container.machine.borrow_mut().resume(found, now());
        container.carry_out(engine, actions);
        if trust == Trust::Rebooted {
            let _ = container.save_anyhow(engine);
        }
    }
    // Only now, when no record names a process of an earlier boot any more.
    let header = engine.ledger.header(engine.cgroups.parent());
    let header = engine.ledger.append_from_reserve(header);
    if let (Err(error), None) = (header, recovered.cgroups) {
        return Err(unrecorded(Stage::Queued, error));
    }
    containers
        .iter()
        .for_each(|it| driver::set_going(engine, it));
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
    let missing = match engine.seat.directory().lookup(&id)? {
        _ if live.contains_key(&id) => false,
        Lookup::Live(Some(owner)) => owner == *engine.seat.name(),
        Lookup::Live(None) | Lookup::Damaged(_) => trust == Trust::Rebooted,
        Lookup::Absent | Lookup::Finished(_) => false,
    };
    if missing && engine.seat.store(&record).is_err() {
        // Most likely the disk is full. As a container, it is tried again.
        let machine = Machine::to_store(record.status, now());
        let container = Container::new(engine, machine, Holdings::default());
        container.submitted.replace(record.submitted);
        engine.containers.borrow_mut().insert(id, container.into());
    }
    Ok(())
}

fn revive(engine: &Engine, id: Id, saved: Saved, trust: Trust) -> io::Result<()> {
    let Some(mut state) = saved.state else {
        return Ok(());
    };
    if !is_ours(&engine.seat, &id, state.intent.step, trust)? {
        engine.ledger.drop_id(id);
        return Ok(());
    }
    let (spec, submitted) = saved.specs.unwrap_or_default();
    state.status.spec = spec;
    let lease = state.holdings.cgroup.clone();
    let machine = Machine::restore(state.status, state.intent, now());
    let container = Container::new(engine, machine, state.holdings);
    container.submitted.replace(submitted);
    lease.map(|lease| container.cgroup.set(engine.cgroups.open(&lease)));
    saved.process.map(|process| container.process.set(*process));
    engine.containers.borrow_mut().insert(id, container.into());
    Ok(())
}

/// Whether an id that the journal has at `step` is this engine's to go on with.
fn is_ours(seat: &Seat, id: &Id, step: Step, trust: Trust) -> io::Result<bool> {
    if trust == Trust::Rebooted || (Step::Provision..=Step::Kill).contains(&step) {
        return Ok(seat.reclaim(id)? == Claim::Won);
    }
    match seat.directory().lookup(id)? {
        Lookup::Live(Some(owner)) => Ok(owner == *seat.name()),
        Lookup::Finished(_) | Lookup::Damaged(_) => Ok(false),
        // Either it was removed after its end, or it never had the claim. Then nobody was told that
        // it was recorded, and the id may have run, and been removed, under another launch.
        Lookup::Absent | Lookup::Live(None) => {
            seat.withdraw_claim(id);
            Ok(false)
        }
    }
}

/// Ids that this engine has claimed and of which its journal says nothing.
fn revive_unrecorded(engine: &Engine) -> io::Result<Vec<Id>> {
    if engine.seat.claims()? <= engine.containers.borrow().len() {
        return Ok(Vec::new());
    }
    let directory = engine.seat.directory();
    let mut ids = Vec::new();
    for id in directory.ids()?.filter(|id| engine.find(id).is_err()) {
        if matches!(directory.lookup(&id)?, Lookup::Live(Some(it)) if it == *engine.seat.name()) {
            ids.push(id);
        }
    }
    for id in &ids {
        let machine = Machine::new(
            Status::queued(id.clone(), Arc::default(), now().wall),
            now(),
        );
        let container = Rc::new(Container::new(engine, machine, Holdings::default()));
        engine.containers.borrow_mut().insert(id.clone(), container);
    }
    Ok(ids)
}

/// Among them are the cgroups of plugins, which must be dead before any DEL.
async fn destroy_strays(engine: &Engine, containers: &[Rc<Container>]) {
    let leases = containers
        .iter()
        .filter_map(|it| it.holdings.borrow().cgroup.clone());
    let strays = engine.cgroups.strays(&leases.collect::<Vec<_>>());
    let destroyed = join_all(strays.iter().map(|stray| stray.destroy(STRAY_PATIENCE))).await;
    let failures = destroyed.into_iter().filter_map(Result::err);
    engine
        .warnings
        .borrow_mut()
        .extend(failures.map(|it| it.message));
}

async fn find(engine: &Engine, container: &Container, trust: Trust) -> io::Result<Found> {
    let step = container.step();
    if step > Step::Kill {
        return Ok(Found::Nothing);
    }
    let unknown = match trust {
        Trust::Rebooted => Some("the host was restarted"),
        _ if !engine.serves() => Some("the sortie that ran it was killed"),
        Trust::Unknown => Some("its record is damaged"),
        Trust::Damaged if step < Step::Spawn => Some("its record is damaged"),
        _ if step >= Step::Spawn => None,
        _ if container.folder.join(NOTE).exists() => Some("its record is cut short"),
        _ => return Ok(Found::Nothing),
    };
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
        return Ok(Found::Ended { end, at });
    }
    let exit = match child {
        Some(child) if !child.has_ended() => {
            // One that is still running its plan is looked for in the same way next time.
            let has_run = fs::metadata(container.folder.join(NOTE)).map_or(true, |it| it.len() > 0);
            if has_run {
                container.holdings.borrow_mut().process = Some(child.identity());
            }
            let pid = container.child.set(child).pid();
            return Ok(Found::Alive { pid });
        }
        Some(child) => child.peek().await.ok(),
        None => None,
    };
    // With no cgroup to look in, a process that was never recorded may still be there.
    let recorded = container.holdings.borrow().process.is_some();
    let gone = recorded || engine.cgroups.parent().mode() != Mode::None;
    let (end, at) = watch::interpret(container, exit, gone);
    Ok(Found::Ended { end, at })
}

async fn adopt(container: &Container) -> io::Result<Option<Child>> {
    let recorded = container.holdings.borrow().process;
    let cgroup = match (recorded, container.cgroup.get()) {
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
fn take_over(engine: &Engine, container: &Container, found: &Found) {
    let (spec, step) = (container.spec(), container.step());
    let had_logs = container.machine.borrow().status.stdout_path.is_some();
    let restarts = step < Step::Spawn && matches!(found, Found::Nothing);
    if had_logs && step <= Step::Drain && !restarts {
        let capture = Capture::reopen(&container.folder, output_limit(&spec), spec.log_rotate);
        container.capture.set(capture);
        // A terminal's master went with its engine.
        container.machine.borrow_mut().status.output_complete &= !spec.tty;
    }
    let Some(child) = container.child.get() else {
        return;
    };
    if let Some(attachment) = &container.holdings.borrow().attachment {
        engine.cni.adopt(attachment);
        let netns = Netns::of_process(child.pid()).ok();
        container
            .netns
            .replace(netns.filter(|_| !child.has_ended()));
    }
    if let Err(failure) = isolate::watch_ports(engine, container) {
        let warning = format!("{}: {}", container.id, failure.message);
        engine.warnings.borrow_mut().push(warning);
    }
}
