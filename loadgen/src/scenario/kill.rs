//! Kills many live containers. The clock starts with the first kill.

use std::cell::RefCell;

use anyhow::{Context, Result};

use super::density;
use crate::{
    launcher::{Floor, Launcher, Live},
    pace::Pace,
    recorder::Recorder,
    task::{Ending, Task},
    trial::Bench,
};

pub async fn run(bench: &Bench<'_>) -> Result<()> {
    if let Launcher::Floor(floor) = &bench.launcher {
        return on_floor(bench, floor).await;
    }
    let server = bench.launcher.server()?;
    let sleepers = density::start_all(bench, server).await?;
    bench.recorder.replace(Recorder::start());
    density::kill_all(bench, server, &sleepers).await
}

async fn on_floor(bench: &Bench<'_>, floor: &Floor) -> Result<()> {
    let sleepers = RefCell::new(Vec::<Live>::new());
    let start = async |_| {
        let live = floor.start_sleeper().await?;
        sleepers.borrow_mut().push(live);
        Ok(())
    };
    bench.pace().drive(start).await?;

    bench.recorder.replace(Recorder::start());
    sleepers.borrow().iter().rev().try_for_each(Live::kill)?;
    let remove = async |_| {
        let live = sleepers
            .borrow_mut()
            .pop()
            .context("a sleeper is missing")?;
        let task = Task::sleeping(bench.new_id(), bench.job(), Ending::Killed);
        let status = bench.in_time(&task, floor.remove(&task.id, live)).await;
        bench.tolerate(&task.id, status.and_then(|status| task.check(&status)))
    };
    let all = Pace::new(bench.settings.count, bench.case.concurrency);
    all.drive(remove).await
}
