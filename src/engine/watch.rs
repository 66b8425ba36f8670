//! Watches a running container: for its end, and for the limits that no cgroup enforces.

use std::{
    future::pending,
    io,
    sync::LazyLock,
    time::{Duration, Instant},
};

use futures_util::future::{FutureExt, LocalBoxFuture, select_all};

use super::{Engine, container::Container};
use crate::{
    cgroup::Cgroup,
    lifecycle::{End, Event, Fact, Step},
    network::Watch,
    spawn::{self, InitStatus, Orphans},
    spec::{Exit, Failure, Limit, Stage, Timestamp},
    sys::clock::cpu_time_of,
};

const CPU_PAUSES: (Duration, Duration) = (Duration::from_millis(1), Duration::from_secs(1));
const DISK_PAUSE: Duration = Duration::from_millis(500);
/// For a wait that failed for want of memory or descriptors.
const RETRY_PAUSE: Duration = Duration::from_millis(100);

/// A file's time is that of the last tick, so only a longer delay can be told from it.
const SEEN_LATE: Duration = Duration::from_millis(20);

pub async fn next_event(engine: &Engine, container: &Container) -> Event {
    let mut watches = vec![end(engine, container).boxed_local()];
    if container.step() != Step::Kill {
        watches.extend(limits(engine, container));
    }
    select_all(watches).await.0
}

fn limits<'a>(engine: &'a Engine, container: &'a Container) -> Vec<LocalBoxFuture<'a, Event>> {
    let spec = container.spec();
    let mut watches = Vec::new();
    let exceeded = |limit| move |()| Event::Exceeded(limit);
    if let Some(capture) = container
        .resources()
        .capture()
        .filter(|_| spec.limits.output.is_some())
    {
        let watch = async move { capture.watch().await };
        watches.push(watch.map(exceeded(Limit::Output)).boxed_local());
    }
    if let Some((limit, cgroup)) = spec.limits.cpu_time.zip(container.resources().cgroup()) {
        let watch = async move { cpu_time(container, &cgroup, limit.0).await };
        watches.push(watch.map(exceeded(Limit::CpuTime)).boxed_local());
    }
    if let Some(limit) = spec.limits.disk {
        watches.push(
            disk(engine, container, limit.0)
                .map(exceeded(Limit::Disk))
                .boxed_local(),
        );
    }
    if let Some(watch) = container.resources().ports() {
        let watch = async move { ports(engine, container, &watch).await };
        watches.push(watch.map(exceeded(Limit::Ports)).boxed_local());
    }
    let bounded = spec.limits.memory.is_some() || spec.parent.is_some();
    if let Some(cgroup) = container.resources().cgroup().filter(|_| bounded) {
        watches.push(async move { oom_kills(engine, container, &cgroup).await }.boxed_local());
    }
    watches
}

/// Leaves the process a zombie, which still tells its status if the engine dies before the record.
async fn end(engine: &Engine, container: &Container) -> Event {
    let Some(running) = container.resources().running() else {
        return pending().await;
    };
    let exit = loop {
        match running.child().peek().await {
            Ok(exit) => break Some(exit),
            Err(error) if error.kind() == io::ErrorKind::NotFound => {
                break exit_as_orphan(engine, container);
            }
            Err(_) => tokio::time::sleep(RETRY_PAUSE).await,
        }
    };
    let (end, at) = interpret(container, exit, true);
    let ago = at
        .map(|at| Timestamp::now().since(at))
        .filter(|&ago| ago > SEEN_LATE);
    Event::Ended {
        end,
        ago: ago.unwrap_or_default(),
    }
}

/// The end of a running container, if that has come and is not yet known.
pub async fn end_so_far(engine: &Engine, container: &Container) -> Option<Event> {
    let running = container
        .resources()
        .running()
        .filter(|_| container.step() == Step::Run)?;
    // A tracer can hold back the status for as long as it likes.
    let ended = running
        .child()
        .has_ended()
        .then(|| tokio::time::timeout(RETRY_PAUSE, end(engine, container)))?;
    ended.await.ok()
}

pub fn lost(why: &str) -> End {
    End::Unknown(Failure::new(
        Stage::Recovering,
        format!("its result is unknown: {why}"),
    ))
}

/// The only end that is a `start_failed` in the stage `recovering`. A client may rely on that, and
/// launch the command again.
pub fn never_ran() -> End {
    let message = "its engine died before the command began (launch it again)";
    End::NeverRan(Failure::new(Stage::Recovering, message))
}

/// What the reaper of an earlier engine has noted of its first process.
pub fn exit_as_orphan(engine: &Engine, container: &Container) -> Option<Exit> {
    let identity = container.resources().identity()?;
    Some(Orphans(&engine.home.path()).find(identity)?.exit)
}

/// Puts together the first process's `exit` and the init's exit status file. `gone` says that the process has
/// ended since this boot, so that only a kill can have kept an init from writing.
pub fn interpret(
    container: &Container,
    exit: Option<Exit>,
    gone: bool,
) -> (End, Option<Timestamp>) {
    let spec = container.spec();
    let file = spec
        .has_init()
        .then(|| container.resources().status_by_init());
    let (recorded, written) = match file {
        Some(Ok((status, written))) => (Some(status), Some(written)),
        Some(Err(error))
            if error.kind() == io::ErrorKind::NotFound && container.step() <= Step::Spawn =>
        {
            (Some(InitStatus::Blank), None)
        }
        _ => (None, None),
    };
    // A spawn that this engine saw through has run, whatever kept the init from saying so.
    let may_not_have_run = container.resources().identity().is_none();
    let end = match (recorded, exit) {
        (Some(InitStatus::Ended(exit)), _) => return (End::Exit(exit), written),
        (Some(InitStatus::NotExecuted { errno }), _) => {
            let process = container.resources().process();
            let command = process.as_ref().and_then(|process| process.args.first());
            End::NeverRan(spawn::exec_failure(
                command.map_or("", String::as_str),
                errno,
            ))
        }
        (Some(InitStatus::Blank), None | Some(Exit::Code(125..=127)))
            if gone && may_not_have_run =>
        {
            never_ran()
        }
        (_, Some(exit)) => End::Exit(exit),
        (Some(InitStatus::Started), None) if gone => End::Exit(Exit::Signal(libc::SIGKILL)),
        (_, None) => lost("it ended while no engine watched it"),
    };
    (end, None)
}

/// The init's own time, which is that of the set-up, is not the job's.
async fn cpu_time(container: &Container, cgroup: &Cgroup, limit: Duration) {
    let init = (container.machine().status().pid).filter(|_| container.spec().has_init());
    static CORES: LazyLock<u32> = LazyLock::new(|| crate::sys::processors() as u32);
    let mut used = Duration::ZERO;
    while used <= limit {
        // It cannot get there sooner, even on every core.
        tokio::time::sleep(((limit - used) / *CORES).clamp(CPU_PAUSES.0, CPU_PAUSES.1)).await;
        if let Some(all) = cgroup.cpu_time().await {
            used = all.saturating_sub(init.and_then(cpu_time_of).unwrap_or_default());
        }
    }
}

async fn disk(engine: &Engine, container: &Container, limit: u64) {
    let mut pause = DISK_PAUSE;
    loop {
        tokio::time::sleep(pause).await;
        let began = Instant::now();
        if engine
            .launcher
            .disk_usage(container.resources())
            .await
            .is_ok_and(|used| used > limit)
        {
            return;
        }
        pause = DISK_PAUSE.max(10 * began.elapsed());
    }
}

async fn ports(engine: &Engine, container: &Container, watch: &Watch) {
    loop {
        let violation = watch.violation().await;
        container.observe(engine, Fact::Listened(violation));
        if engine.launcher.enforces_ports() {
            return;
        }
        let _ = container.save_anyhow(engine);
        container.publish(engine);
    }
}

/// The kernel does the killing. This only tells, while `memory.stat` still shows why.
async fn oom_kills(engine: &Engine, container: &Container, cgroup: &Cgroup) -> Event {
    loop {
        container.observe(engine, Fact::OomKill(cgroup.watch_oom().await));
    }
}
