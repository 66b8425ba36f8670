//! What any command can do about engines that it cannot talk to.

use std::{io, time::Duration};

use super::{Engine, Settings, ledger::Recovered, release};
use crate::{
    journal::{Directory, EngineName, Record, Replay, Role, Seat},
    spec::cause,
};

/// A sweep gives up when no container has finished for this long. The next command goes on.
const STALL: Duration = Duration::from_secs(3);

/// Cleans up after every `run` and `batch` that was killed. Returns what could not be done.
pub async fn sweep(directory: &Directory) -> Vec<String> {
    let mut warnings = Vec::new();
    let names = directory.engines().unwrap_or_default().into_iter();
    for name in names.filter(|name| name.role() == Role::Foreground) {
        match Seat::take_existing(directory, &name) {
            Ok(Some(seat)) => warnings.extend(clean_up(seat).await),
            Err(error) if error.kind() != io::ErrorKind::NotFound => {
                warnings.push(format!("cannot clean up after {name}: {}", cause(&error)));
            }
            _ => {}
        }
    }
    warnings
}

async fn clean_up(seat: Seat) -> Vec<String> {
    let directory = seat.directory().clone();
    // It was killed before its first line, or is only now being made. Either way it holds nothing.
    if seat.is_unused() {
        let _ = seat.vacate();
        return Vec::new();
    }
    let engine = match Engine::in_seat(seat, Settings::default(), None, drop).await {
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
        warnings.push(format!("{}: not yet cleaned up: {why}", container.id));
    }
    engine.close().await;
    for grave in directory.discarded().unwrap_or_default() {
        let _ = tokio::task::spawn_blocking(move || release::remove_tree(&grave)).await;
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
