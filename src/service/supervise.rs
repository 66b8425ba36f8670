//! Keeps a live process in every engine directory, and the index in step with what each one says.

use std::{
    collections::HashSet,
    fs,
    io::{self, ErrorKind},
    sync::{Arc, atomic::Ordering::Relaxed},
    time::{Duration, Instant},
};

use tokio::{
    task::spawn_local,
    time::{sleep, timeout},
};

use super::{
    Service,
    fleet::{Engine, GIVE_UP_AFTER, Process, Resize},
    heartbeat::{self, Pulse},
    view::View,
};
use crate::{
    engine::{
        self, Changes, Connection, Setup,
        protocol::{Hello, this_binary},
    },
    journal::{Directory, EngineDirectory, EngineName, Lookup, Record, Role},
    spec::{Failure, Stage, State, cause},
};

/// In an engine directory: the settings that its process was started with.
const SETTINGS: &str = "settings.json";
/// Covers the recovery of a full engine on a busy host.
const HELLO_DEADLINE: Duration = Duration::from_secs(60);
/// How long a process may hold its lock without listening: it is starting or dying.
const DEAF_DEADLINE: Duration = Duration::from_secs(2);
const FIRST_PAUSE: Duration = Duration::from_millis(1);
const PAUSE_AFTER_CRASH: Duration = Duration::from_millis(200);
const PAUSE_AFTER_FAILURE: Duration = Duration::from_secs(5);
/// An engine that lived this long is replaced at once.
const STEADY: Duration = Duration::from_secs(1);

#[derive(Debug, thiserror::Error)]
enum ConnectError {
    #[error("cannot lock its directory: {}", cause(.0))]
    Lock(io::Error),
    #[error("{}", .0.message)]
    Start(Failure),
    #[error("cannot reach it: {}", cause(.0))]
    Socket(io::Error),
    #[error("it did not answer within {HELLO_DEADLINE:?}")]
    NoHello,
}

/// Takes on the engines that earlier fronts left.
pub fn adopt_all(service: &Arc<Service>) -> io::Result<()> {
    let names = service.directory().engines()?.into_iter();
    for name in names.filter(|name| name.role() == Role::Server) {
        spawn_local(keep_running(service.clone(), service.fleet.add(name, true)));
    }
    Ok(())
}

/// Keeps the fleet at its size until a shutdown has ended it, or no engine can start at all.
pub async fn run(service: &Arc<Service>) -> Result<(), Failure> {
    let fleet = &service.fleet;
    let mut has_served = false;
    let ended = fleet.until(|| {
        if fleet.shutdown().is_some() {
            return fleet.has_ended().then_some(Ok(()));
        }
        while let Some(resize) = fleet.resize() {
            match resize {
                Resize::Retire(engine) => engine.retire(),
                Resize::Grow => {
                    let engine = fleet.add(EngineName::generate(Role::Server), false);
                    spawn_local(keep_running(service.clone(), engine));
                }
            }
        }
        has_served |= fleet
            .engines()
            .iter()
            .any(|engine| engine.client().is_some());
        let failed = |engine: &Arc<Engine>| engine.link.lock().failures >= GIVE_UP_AFTER;
        let hopeless = !has_served && fleet.engines().iter().all(failed);
        hopeless.then(|| {
            Err(Failure::new(
                Stage::Recovering,
                fleet.none_serving().message,
            ))
        })
    });
    let ended = ended.await;
    for engine in fleet.engines().iter().filter(|engine| !engine.has_run()) {
        // These never started, and would pile up with every attempt.
        let name = engine.name.clone();
        let vacate = move |directory: &_| {
            if let Ok(Some(home)) = EngineDirectory::take_existing(directory, &name) {
                let _ = home.vacate();
            }
        };
        service.on_disk(vacate).await;
    }
    ended
}

async fn keep_running(service: Arc<Service>, engine: Arc<Engine>) {
    let fleet = &service.fleet;
    let mut pause = FIRST_PAUSE;
    loop {
        match connect(&service, &engine).await {
            Ok(None) => break,
            Ok(Some(connection)) => {
                let attached = Instant::now();
                follow(&service, &engine, connection).await;
                if fleet.shutdown().is_some() && is_settled(&service, &engine) {
                    break;
                }
                pause = match attached.elapsed() > STEADY {
                    true => FIRST_PAUSE,
                    false => (pause * 2).min(PAUSE_AFTER_CRASH),
                };
            }
            Err(error) => {
                let error = error.to_string();
                if engine.link.lock().error.as_ref() != Some(&error) {
                    tracing::warn!("engine {}: {error}", engine.name);
                }
                fleet.change(&engine, |link| {
                    link.failures += 1;
                    link.error = Some(error.clone());
                });
                if fleet.shutdown().is_some() && engine.link.lock().failures >= GIVE_UP_AFTER {
                    if engine.has_run() {
                        *fleet.abandoned.lock() = Some(format!("engine {}: {error}", engine.name));
                    }
                    break;
                }
                pause = (pause * 4).min(PAUSE_AFTER_FAILURE);
            }
        }
        sleep(pause).await;
    }
    if fleet.shutdown().is_none() {
        settle_missing(&service, &engine, &[]).await;
    }
    fleet.remove(&engine);
}

fn is_settled(service: &Service, engine: &Arc<Engine>) -> bool {
    let containers = service.index.lock().of_engine(engine);
    (containers.iter()).all(|(_, view)| view.as_ref().is_some_and(|view| view.outline().is_settled))
}

/// Reaches the engine's process, or starts one. `None` if its directory is gone.
async fn connect(service: &Service, engine: &Engine) -> Result<Option<Connection>, ConnectError> {
    let is_new = !engine.has_run();
    let began = Instant::now();
    let mut pause = FIRST_PAUSE;
    let late = |_| ConnectError::NoHello;
    loop {
        let name = engine.name.clone();
        match service
            .on_disk(move |directory| is_vacant(directory, &name, is_new))
            .await
        {
            Err(error) if error.kind() == ErrorKind::NotFound && !is_new => return Ok(None),
            Err(error) => return Err(ConnectError::Lock(error)),
            Ok(true) => {
                let started = timeout(HELLO_DEADLINE, start(service, engine)).await;
                return started.map_err(late)?.map(Some);
            }
            Ok(false) => {}
        }
        let opened = timeout(
            HELLO_DEADLINE,
            Connection::open(service.directory(), &engine.name),
        )
        .await;
        match opened.map_err(late)? {
            Ok(connection) => return Ok(Some(connection)),
            Err(error) if began.elapsed() > DEAF_DEADLINE => {
                return Err(ConnectError::Socket(error));
            }
            Err(_) => sleep(pause).await,
        }
        pause = (pause * 2).min(Duration::from_millis(50));
    }
}

/// Whether no process holds the engine's directory. A new directory is made before its process, so
/// that the next front finds every engine.
fn is_vacant(directory: &Directory, name: &EngineName, is_new: bool) -> io::Result<bool> {
    let home = match is_new {
        true => EngineDirectory::take(directory, name)?,
        false => EngineDirectory::take_existing(directory, name)?,
    };
    Ok(home.is_some())
}

fn settings(service: &Service) -> Vec<u8> {
    serde_json::to_vec(&service.setup.settings).unwrap_or_default()
}

async fn start(service: &Service, engine: &Engine) -> Result<Connection, ConnectError> {
    if engine.has_run() {
        tracing::warn!("engine {} has died; starting another", engine.name);
        service.metrics.count_restart();
    }
    // Without the file, as on a full disk, the engine counts as having the present settings.
    let path = service.directory().engine(&engine.name).join(SETTINGS);
    let settings = settings(service);
    let write = move |_: &_| fs::write(&path, settings).or_else(|_| fs::remove_file(&path));
    let _ = service.on_disk(write).await;
    let setup = Setup {
        name: engine.name.clone(),
        ..service.setup.clone()
    };
    // The sweeper waits for the process.
    let started = engine::start(&setup).await;
    (started.map(|(connection, _)| connection)).map_err(ConnectError::Start)
}

async fn is_outdated(service: &Service, hello: &Hello) -> bool {
    let path = service.directory().engine(&hello.name).join(SETTINGS);
    let (binary, started_with) = service.on_disk(|_| (this_binary(), fs::read(path))).await;
    hello.binary != binary || started_with.is_ok_and(|old| old != settings(service))
}

/// Takes in what an engine holds, and then its changes until it ends.
async fn follow(service: &Arc<Service>, engine: &Arc<Engine>, connection: Connection) {
    let Connection {
        hello,
        client,
        changes,
    } = connection;
    let is_outdated = is_outdated(service, &hello).await;
    for warning in &hello.warnings {
        tracing::warn!("engine {}: {warning}", engine.name);
    }
    settle_missing(service, engine, &hello.containers).await;
    let is_first = engine.link.lock().process.is_none();
    for record in hello.containers {
        match is_first {
            // The reconciliation tells which of these the event log lacks.
            true => drop(service.index.lock().update(engine, &View::new(record))),
            false => service.publish(engine, View::new(record)),
        }
    }
    if let Some(shutdown) = service.fleet.shutdown() {
        drop(client.call(shutdown));
    }
    service.fleet.change(engine, |link| {
        link.client = Some(client.clone());
        link.failures = 0;
        link.error = None;
        link.full = false;
        link.process = Some(Process {
            pid: hello.pid,
            version: hello.version,
            capacity: hello.capacity,
            warnings: hello.warnings,
        });
    });
    if hello.retiring || is_outdated || engine.link.lock().retiring {
        engine.retire();
    }

    let service = service.clone();
    let engine = engine.clone();
    let publishing = tokio::spawn(async move {
        tokio::select! {
            biased;
            () = publish_all(&service, &engine, changes) => {}
            never = heartbeat::watch(&service, &engine, &client, hello.pid) => match never {},
        }
        service.fleet.change(&engine, |link| {
            link.client = None;
            link.pulse = Pulse::Answering;
        });
    });
    publishing.await.expect("publishing does not panic");
}

async fn publish_all(service: &Service, engine: &Arc<Engine>, mut changes: Changes) {
    while let Some(report) = changes.next().await {
        engine.has_reported.store(true, Relaxed);
        service.publish(engine, View::of_report(report));
        tokio::task::consume_budget().await;
    }
}

/// What the index has in `engine` and is not among `live` has finished, or was never recorded.
async fn settle_missing(service: &Service, engine: &Arc<Engine>, live: &[Record]) {
    let live: HashSet<_> = live.iter().map(|record| &record.status.id).collect();
    let known = service.index.lock().of_engine(engine).into_iter();
    let missing = Vec::from_iter(known.map(|(id, _)| id).filter(|id| !live.contains(id)));
    if missing.is_empty() {
        return;
    }
    let ids = missing.clone();
    let found = service
        .on_disk_retrying(move |directory| ids.iter().map(|id| directory.lookup(id)).collect());
    let mut found = found.await.map(Vec::into_iter).unwrap_or_default();
    for id in missing {
        if let Some(Lookup::Finished(record)) = found.next() {
            let queued = record.status.times.get(&State::Queued).copied();
            if service.index.lock().awaits(&id, queued) {
                service.publish(engine, View::new(*record));
            }
        }
        service.index.lock().disown(&id, engine);
    }
}
