//! Fills the host with sleeping containers, measures what they cost, and kills them all.

use std::{cell::RefCell, collections::HashSet, time::Instant};

use anyhow::{Context, Result, ensure};
use tokio::time::timeout;

use super::{IDLE, probe};
use crate::{
    case::Root,
    host::{self, processes::Process},
    launcher::Server,
    pace::{Pace, Ticket},
    task::{Ending, Task},
    trial::Bench,
};

const PROBES: u64 = 200;
/// How many inits are measured.
const INIT_SAMPLE: usize = 100;

pub struct Sleeper {
    task: Task,
    process: Process,
}

pub async fn run(bench: &Bench<'_>) -> Result<()> {
    let server = bench.launcher.server()?;
    let probes = || Pace::new(PROBES.min(bench.settings.count), 1);
    let empty_ms = probe(bench, &probes()).await?.at(50.0);

    let sleepers = measure_memory(bench, server).await?;
    let full_ms = probe(bench, &probes()).await?.at(50.0);
    bench.figure("launch_p50_ms_empty", empty_ms);
    bench.figure("launch_p50_ms_full", full_ms);
    bench.figure("launch_p50_full_to_empty", full_ms / empty_ms);

    let idle = server
        .percent_of_a_core(bench.settings.time.unwrap_or(IDLE))
        .await?;
    bench.figure("idle_percent_of_a_core", idle);
    let restart = timeout(
        bench.settings.common.deadline,
        restart(bench, server, &sleepers),
    );
    restart
        .await
        .context("the restarted server did not answer")??;
    let start = Instant::now();
    kill_all(bench, server, &sleepers).await?;
    // Where it cannot be waited for, the end of the trial says so.
    let _ = host::await_network_teardown().await;
    bench.figure("seconds_to_kill_all", start.elapsed().as_secs_f64());
    Ok(())
}

/// Starts the sleepers, and records how much each of them added.
async fn measure_memory(bench: &Bench<'_>, server: &Server) -> Result<Vec<Sleeper>> {
    let levels = async || -> Result<[f64; 3]> {
        let sortie = server.processes().await?;
        let sum = |measure: fn(Process) -> u64| sortie.iter().copied().map(measure).sum::<u64>();
        let (memory, descriptors) = (sum(Process::memory_kib), sum(Process::descriptor_count));
        Ok([
            memory as f64,
            descriptors as f64,
            -(host::available_kib() as f64),
        ])
    };
    let before = levels().await?;
    let sleepers = start_all(bench, server).await?;
    let after = levels().await?;
    let names = ["kib_each_in_sortie", "descriptors_each", "kib_each_on_host"];
    for (name, (before, after)) in names.into_iter().zip(before.into_iter().zip(after)) {
        bench.figure(name, (after - before) / sleepers.len() as f64);
    }
    if bench.job().root != Root::Bundle {
        let inits = &sleepers[..sleepers.len().min(INIT_SAMPLE)];
        let total: u64 = inits.iter().map(|it| it.process.private_kib()).sum();
        bench.figure("kib_each_in_init", total as f64 / inits.len() as f64);
    }
    Ok(sleepers)
}

pub async fn start_all(bench: &Bench<'_>, server: &Server) -> Result<Vec<Sleeper>> {
    let (sleepers, start) = (RefCell::new(Vec::new()), Instant::now());
    let start_one = async |task: &Task, due| {
        let spec = bench.roots.spec(task)?.into();
        let status = server
            .launch(&task.id, spec, "?wait=running")
            .await?
            .status()?;
        ensure!(
            status.state == "running",
            "it should run, but it is {status}"
        );
        bench.recorder.borrow_mut().record(due, &status);
        sleepers.borrow_mut().push(Sleeper {
            task: task.clone(),
            process: Process(status.pid.context("it has no pid")?),
        });
        Ok(())
    };
    let launch = async |ticket: Ticket| {
        let task = Task::sleeping(bench.new_id(), bench.job(), Ending::Killed);
        bench.tolerate(
            &task.id,
            bench.in_time(&task, start_one(&task, ticket.due)).await,
        )
    };
    let mut pace = bench.pace();
    pace.time = None;
    pace.drive(launch).await?;
    bench.figure("seconds_to_start_all", start.elapsed().as_secs_f64());
    ensure!(!sleepers.borrow().is_empty(), "no container started");
    Ok(sleepers.into_inner())
}

async fn restart(bench: &Bench<'_>, server: &Server, sleepers: &[Sleeper]) -> Result<()> {
    server.kill_front(&[]).await?;
    let start = Instant::now();
    server.start_front().await?;
    let status = server.status(&sleepers[0].task.id).await?;
    bench.figure(
        "seconds_from_restart_to_answer",
        start.elapsed().as_secs_f64(),
    );
    ensure!(
        status.state == "running",
        "after the restart {} is {status}",
        status.id
    );

    let running = server.running().await?;
    bench.figure(
        "seconds_from_restart_to_list",
        start.elapsed().as_secs_f64(),
    );
    let listed: HashSet<_> = running.iter().map(|it| (it.id.as_str(), it.pid)).collect();
    let alive = sleepers
        .iter()
        .map(|it| (it.task.id.as_str(), Some(it.process.0)));
    ensure!(
        running.len() == sleepers.len() && listed == alive.collect(),
        "the restarted server lists {} running containers, which are not the {} that run",
        running.len(),
        sleepers.len()
    );
    Ok(())
}

pub async fn kill_all(bench: &Bench<'_>, server: &Server, sleepers: &[Sleeper]) -> Result<()> {
    let pace = || Pace::new(sleepers.len() as u64, bench.case.concurrency);
    let kill = async |ticket: Ticket| {
        let task = &sleepers[ticket.number as usize].task;
        bench.tolerate(
            &task.id,
            bench.in_time(task, server.act(&task.id, "kill")).await,
        )
    };
    pace().drive(kill).await?;
    let wait = async |ticket: Ticket| {
        let task = &sleepers[ticket.number as usize].task;
        let status = bench.in_time(task, server.finished(&task.id)).await;
        bench.tolerate(&task.id, status.and_then(|status| task.check(&status)))
    };
    pace().drive(wait).await
}
