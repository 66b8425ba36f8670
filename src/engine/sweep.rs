//! What any command can do about engines that it cannot talk to.

use std::{io, time::Duration};

use super::{Engine, Settings, journal::Recovered, state::SCRATCH};
use crate::{
    journal::{Directory, EngineDirectory, EngineName, Record, Replay, Role},
    rootfs, spawn,
    spec::cause,
};

/// A sweep gives up when no container has finished for this long. The next command goes on.
const STALL: Duration = Duration::from_secs(3);

/// Cleans up after every `run` and `batch` that was killed. Returns what could not be done.
pub async fn sweep(directory: &Directory) -> Vec<String> {
    let mut warnings = Vec::new();
    let names = directory.engines().unwrap_or_default().into_iter();
    for name in names.filter(|name| name.role() == Role::Foreground) {
        match EngineDirectory::take_existing(directory, &name) {
            Ok(Some(home)) => warnings.extend(clean_up(home).await),
            Err(error) if error.kind() != io::ErrorKind::NotFound => {
                warnings.push(format!("cannot clean up after {name}: {}", cause(&error)));
            }
            _ => {}
        }
    }
    warnings
}

async fn clean_up(home: EngineDirectory) -> Vec<String> {
    let directory = home.directory().clone();
    // It was killed before its first line, or is only now being made. Either way it holds nothing.
    // But a power cut can take the journal, and leave a kept layer in a scratch folder.
    if home.is_unused() && !home.path().join(SCRATCH).exists() {
        let _ = home.vacate();
        return Vec::new();
    }
    let engine = match Engine::in_directory(home, Settings::default(), None, drop).await {
        Ok(engine) => engine,
        Err(failure) => return vec![failure.message],
    };
    while !engine.containers.borrow().is_empty() {
        if (tokio::time::timeout(STALL, engine.settling.notified()).await).is_err() {
            break;
        }
    }
    let mut warnings = engine.warnings.take();
    for container in engine.all() {
        let on = container.record(&engine).status.blocked_on;
        let why = on.map(|on| on.error.unwrap_or(on.step)).unwrap_or_default();
        warnings.push(format!("{}: not yet cleaned up: {why}", container.id()));
    }
    engine.close().await;
    for path in directory.discarded().unwrap_or_default() {
        let _ = spawn::off_thread(move || rootfs::remove(&path)).await;
    }
    warnings
}

/// The live containers of an engine, as its journal has them.
pub fn recorded(directory: &Directory, name: &EngineName) -> io::Result<Vec<Record>> {
    let recovered = Recovered::from_replay(Replay::read(&directory.engine(name))?, None);
    let records = recovered.live.into_values().filter_map(|saved| {
        let mut status = saved.state?.status;
        let submitted;
        (status.spec, submitted) = saved.specs?;
        let served = name.role() == Role::Server;
        Some(Record {
            status,
            submitted,
            served,
        })
    });
    Ok(records.collect())
}
