//! Watches a running container: for its end, and for the limits that no cgroup enforces.

use std::{
    fs,
    future::pending,
    io,
    sync::LazyLock,
    time::{Duration, Instant},
};

use futures_util::future::{FutureExt, LocalBoxFuture, select_all};

use super::{
    Engine,
    container::{Container, NOTE},
};
use crate::{
    cgroup::Cgroup,
    lifecycle::{End, Event, Step},
    network::Watch,
    rootfs,
    spawn::{self, Note},
    spec::{Exit, Failure, Limit, Stage, Timestamp},
};

const CPU_PAUSES: (Duration, Duration) = (Duration::from_millis(10), Duration::from_secs(1));
const DISK_PAUSE: Duration = Duration::from_millis(500);
/// For a wait that failed for want of memory or descriptors.
const RETRY_PAUSE: Duration = Duration::from_millis(100);

pub async fn next_event(engine: &Engine, container: &Container) -> Event {
    let mut watches = vec![end(container).boxed_local()];
    if container.step() != Step::Kill {
        watches.extend(limits(engine, container));
    }
    select_all(watches).await.0
}

fn limits<'a>(engine: &'a Engine, it: &'a Container) -> Vec<LocalBoxFuture<'a, Event>> {
    let (spec, mut watches) = (it.spec(), Vec::new());
    let exceeded = |limit| move |()| Event::Exceeded(limit);
    if let Some(capture) = it.capture.get().filter(|_| spec.limits.output.is_some()) {
        let watch = async move { capture.watch().await };
        watches.push(watch.map(exceeded(Limit::Output)).boxed_local());
    }
    if let Some((limit, cgroup)) = spec.limits.cpu_time.zip(it.cgroup.get()) {
        let watch = async move { cpu_time(&cgroup, limit.0).await };
        watches.push(watch.map(exceeded(Limit::CpuTime)).boxed_local());
    }
    if let Some(limit) = spec.limits.disk {
        watches.push(disk(it, limit.0).map(exceeded(Limit::Disk)).boxed_local());
    }
    if let Some(watch) = it.ports.get() {
        let watch = async move { ports(engine, it, &watch).await };
        watches.push(watch.map(exceeded(Limit::Ports)).boxed_local());
    }
    let bounded = spec.limits.memory.is_some() || spec.parent.is_some();
    if let Some(cgroup) = it.cgroup.get().filter(|_| bounded) {
        watches.push(async move { oom_kills(engine, it, &cgroup).await }.boxed_local());
    }
    watches
}

/// Leaves the process a zombie, which still tells its status if the engine dies before the record.
async fn end(container: &Container) -> Event {
    let Some(child) = container.child.get() else {
        return pending().await;
    };
    let exit = loop {
        match child.peek().await {
            Ok(exit) => break Some(exit),
            Err(error) if error.kind() == io::ErrorKind::NotFound => break None,
            Err(_) => tokio::time::sleep(RETRY_PAUSE).await,
        }
    };
    Event::Ended(interpret(container, exit, true).0)
}

pub fn lost(why: &str) -> End {
    End::Unknown(Failure::new(
        Stage::Recovering,
        format!("its result is unknown: {why}"),
    ))
}

/// Puts together the first process's `exit` and the init's note. `gone` says that the process has
/// ended since this boot, so that only a kill can have kept an init from writing.
pub fn interpret(
    container: &Container,
    exit: Option<Exit>,
    gone: bool,
) -> (End, Option<Timestamp>) {
    let spec = container.spec();
    let file = spec
        .has_init()
        .then(|| fs::metadata(container.folder.join(NOTE)));
    let (note, written) = match file {
        Some(Ok(file)) => (Some(Note::from_length(file.len())), file.modified().ok()),
        Some(Err(error))
            if error.kind() == io::ErrorKind::NotFound && container.step() <= Step::Spawn =>
        {
            (Some(Note::Blank), None)
        }
        _ => (None, None),
    };
    // A spawn that this engine saw through has run, whatever kept the init from saying so.
    let may_not_have_run = container.holdings.borrow().process.is_none();
    let end = match (note, exit) {
        (Some(Note::Ended(exit)), _) => return (End::Exit(exit), written.map(Timestamp)),
        (Some(Note::NotExecuted { errno }), _) => {
            let process = container.process.get();
            let command = process.as_ref().and_then(|process| process.args.first());
            End::NeverRan(spawn::exec_failure(command.map_or("", |it| it), errno))
        }
        (Some(Note::Blank), None | Some(Exit::Code(125..=127))) if gone && may_not_have_run => {
            let message = "its engine died before the command began (launch it again)";
            End::NeverRan(Failure::new(Stage::Starting, message))
        }
        (_, Some(exit)) => End::Exit(exit),
        (Some(Note::Started), None) if gone => End::Exit(Exit::Signal(libc::SIGKILL)),
        (_, None) => lost("it ended while no engine watched it"),
    };
    (end, None)
}

async fn cpu_time(cgroup: &Cgroup, limit: Duration) {
    static CORES: LazyLock<u32> = LazyLock::new(|| crate::sys::processors() as u32);
    let mut used = Duration::ZERO;
    while used <= limit {
        // It cannot get there sooner, even on every core.
        tokio::time::sleep(((limit - used) / *CORES).clamp(CPU_PAUSES.0, CPU_PAUSES.1)).await;
        used = cgroup.cpu_time().await.unwrap_or(used);
    }
}

pub async fn disk_usage(container: &Container) -> io::Result<u64> {
    let (folder, pid) = (
        container.folder.clone(),
        container
            .child
            .get()
            .filter(|it| !it.has_ended())
            .map(|it| it.pid()),
    );
    let walk = tokio::task::spawn_blocking(move || rootfs::disk_usage(&folder, pid));
    walk.await?
}

async fn disk(container: &Container, limit: u64) {
    let mut pause = DISK_PAUSE;
    loop {
        tokio::time::sleep(pause).await;
        let began = Instant::now();
        if disk_usage(container).await.is_ok_and(|used| used > limit) {
            return;
        }
        pause = DISK_PAUSE.max(10 * began.elapsed());
    }
}

async fn ports(engine: &Engine, container: &Container, watch: &Watch) {
    loop {
        let violation = watch.violation().await;
        container.machine.borrow_mut().note_port(violation);
        if engine.ports.enforces() {
            return;
        }
        let _ = container.save_anyhow(engine);
        container.publish(engine);
    }
}

/// The kernel does the killing. This only tells, while `memory.stat` still shows why.
async fn oom_kills(engine: &Engine, container: &Container, cgroup: &Cgroup) -> Event {
    loop {
        let oom = cgroup.watch_oom().await;
        if container
            .machine
            .borrow_mut()
            .status
            .oom
            .replace(oom)
            .is_none()
        {
            container.publish(engine);
        }
    }
}
