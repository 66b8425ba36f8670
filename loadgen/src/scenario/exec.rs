//! Further commands through Docker's API, each from its creation to its inspection.

use std::cell::RefCell;

use anyhow::{Result, bail, ensure};
use futures_util::future::try_join_all;

use crate::{
    launcher::Launcher,
    pace::Ticket,
    recorder::Recorder,
    task::{Ending, Task},
    trial::Bench,
};

/// Each command that is under way has a container to itself, as in a harness.
pub async fn run(bench: &Bench<'_>) -> Result<()> {
    let Launcher::Docker(docker) = &bench.launcher else {
        bail!("this scenario needs --via docker or podman");
    };
    let docker = docker.api();
    let sleeper = |_| Task::sleeping(bench.new_id(), bench.job(), Ending::Killed);
    let containers = Vec::from_iter((0..bench.case.concurrency).map(sleeper));
    try_join_all(
        containers
            .iter()
            .map(|it| bench.in_time(it, docker.start(it))),
    )
    .await?;
    let free = RefCell::new(Vec::from_iter(&containers));
    bench.recorder.replace(Recorder::start());
    let exec = async |ticket: Ticket| {
        let (id, code) = (bench.new_id(), (ticket.number % 120) as i32);
        let task = Task::shell(
            id.clone(),
            bench.job(),
            format!("echo {id}; exit {code}"),
            Ending::Code(code),
        );
        let Some(container) = free.borrow_mut().pop() else {
            bail!("no container is free");
        };
        let checked = async {
            let (status, printed) = docker.exec(&container.id, &task).await?;
            bench.recorder.borrow_mut().record(ticket.due, &status);
            ensure!(
                printed.stdout == format!("{id}\n"),
                "it printed {printed:?}"
            );
            task.check_ending(&status)
        };
        let checked = bench.in_time(&task, checked).await;
        free.borrow_mut().push(container);
        bench.tolerate(&id, checked)
    };
    bench.pace().drive(exec).await?;
    let (count, seconds) = (
        bench.recorder.borrow().count(),
        bench.recorder.borrow().elapsed(),
    );
    bench.figure("execs_per_second", count as f64 / seconds.as_secs_f64());
    // Without a kill, Podman gives each ten seconds to stop.
    try_join_all(
        containers
            .iter()
            .map(|it| bench.in_time(it, docker.destroy(&it.id))),
    )
    .await
    .map(drop)
}
