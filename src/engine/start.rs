//! Spawns a container's first process.

use std::{
    fs::File,
    os::{fd::OwnedFd, unix::net::UnixStream},
    pin::pin,
    sync::Arc,
    time::Duration,
};

use super::{
    Engine,
    container::{Container, NOTE},
    isolate,
    provision::{self, Draft},
};
use crate::{
    lifecycle::Event,
    network::Netns,
    output::Capture,
    spawn::{self, Child, Gate, Plan, Starting},
    spec::{
        Failure, Stage,
        blueprint::{Blueprint, Membership, Namespace},
    },
};

/// A spawn that takes longer is stuck, and lets another begin.
const TURN: Duration = Duration::from_secs(1);

pub async fn spawn(engine: &Engine, container: &Container) -> Result<Event, Failure> {
    let turn = tokio::select! {
        biased;
        turn = engine.starting.acquire() => turn,
        () = container.until(|it| it.abort.is_withdrawn()) => {
            return Err(Failure::new(Stage::Starting, "it was still waiting for its turn"));
        }
    };
    let mut spawning = pin!(spawn_now(engine, container));
    match tokio::time::timeout(TURN, &mut spawning).await {
        Ok(spawned) => spawned,
        Err(_) => {
            drop(turn);
            spawning.await
        }
    }
}

async fn spawn_now(engine: &Engine, container: &Container) -> Result<Event, Failure> {
    let unprepared = || Failure::new(Stage::Starting, "it was not provisioned");
    let mut draft = container.draft.take().ok_or_else(unprepared)?;
    let terminal = complete(container, &mut draft)?;
    let typed = draft.options.stdio[0].take_if(|_| terminal.is_some());
    let typed = typed.and_then(Arc::into_inner);
    let plan = Plan::compile(&draft.blueprint, &draft.options)?;
    let Draft {
        blueprint, options, ..
    } = *draft;
    drop(options);

    let mut starting = Starting::begin(plan, &container.abort).await?;
    while advance(container, &mut starting).await?.is_some() {
        if let Err(failure) = connect(engine, container, starting.child(), &blueprint).await {
            starting.abandon().await;
            return Err(failure);
        }
    }
    let child = container.child.set(starting.into_child());
    container.holdings.borrow_mut().process = Some(child.identity());
    let own_pids = blueprint.namespaces.get(&Namespace::Pid) == Some(&Membership::New);
    container.contained.set(own_pids);
    // The command runs, so a failure here can no longer be one of its start.
    if let Some(Err(failure)) = terminal.map(|socket| capture_terminal(container, socket, typed)) {
        let status = &mut container.machine.borrow_mut().status;
        (status.error, status.output_complete) = (Some(failure), false);
    }
    Ok(Event::Started { pid: child.pid() })
}

/// An abort kills the child, which ends the wait for it.
async fn advance(container: &Container, starting: &mut Starting) -> Result<Option<Gate>, Failure> {
    starting
        .advance_unless(container.until(|it| it.abort.is_wanted()))
        .await
}

/// Opens what only the spawn needs. Returns the socket on which a terminal will arrive.
fn complete(container: &Container, draft: &mut Draft) -> Result<Option<UnixStream>, Failure> {
    let (spec, options) = (container.spec(), &mut draft.options);
    if let Some(cgroup) = container.cgroup.get() {
        options.placement = cgroup.placement()?;
    }
    if spec.has_init() {
        let note = File::create(container.folder.join(NOTE))
            .map_err(Stage::Starting.cannot("create a file"))?;
        options.init = Some(Arc::new(note.into()));
    }
    if !spec.tty {
        return Ok(None);
    }
    let attached = container.attached.borrow();
    let size = attached
        .as_ref()
        .and_then(|it| Some(it.terminal.as_ref()?.size));
    draft.blueprint.process.terminal = Some(size.unwrap_or_default());
    let (ours, theirs) = UnixStream::pair().map_err(Stage::Starting.cannot("create a socket"))?;
    options.terminal_socket = Some(Arc::new(theirs.into()));
    Ok(Some(ours))
}

/// Runs CNI ADD for a child that has made its own network namespace and waits at a gate.
async fn connect(
    engine: &Engine,
    container: &Container,
    child: &Child,
    blueprint: &Blueprint,
) -> Result<(), Failure> {
    let netns = Netns::of_process(child.pid())
        .map_err(Stage::Starting.cannot("open the network namespace"))?;
    tokio::select! {
        added = isolate::add(engine, container, netns) => added?,
        () = container.until(|it| it.abort.is_withdrawn()) => {
            return Err(Failure::new(Stage::Starting, "it was still waiting for its network"));
        }
    }
    isolate::names(container, blueprint).map(drop)
}

/// `typed` is the spec's own stdin, which goes before the caller's.
fn capture_terminal(
    container: &Container,
    socket: UnixStream,
    typed: Option<OwnedFd>,
) -> Result<(), Failure> {
    let master: OwnedFd =
        spawn::receive_descriptor(socket).map_err(Stage::Starting.cannot("get the terminal"))?;
    let (mut input, mut outlet) = (typed, None);
    if let Some(attached) = container.attached.take() {
        (input, outlet) = (input.or(attached.stdin), Some(attached.stdout));
        if let Some(terminal) = attached.terminal {
            let copy = master
                .try_clone()
                .map_err(Stage::Starting.cannot("get the terminal"))?;
            let _ = terminal.master.send(copy);
        }
    }
    let capture = Capture::terminal(master, input, outlet, provision::destination(container))?;
    container.capture.set(capture);
    Ok(())
}
