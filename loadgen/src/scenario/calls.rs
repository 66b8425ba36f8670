//! Jobs that are answered in one call, with an inline file or with a blob.

use std::time::Instant;

use anyhow::{Context, Result, ensure};
use serde_json::{Value, json};

use crate::{launcher::Server, pace::Ticket, recorder::Recorder, task::Task, trial::Bench, work};

/// The first is the least that sortie mounts rather than copies.
const BLOB_MIB: [usize; 3] = [2, 64, 256];

/// `command` with `files`, under limits on memory, time and processes. It must print `expected`.
async fn call(
    bench: &Bench<'_>,
    server: &Server,
    task: Task,
    expected: &str,
    due: Instant,
) -> Result<()> {
    let task = task.with("limits", json!({"memory": "64m", "time": "1m", "pids": 32}));
    let called = async {
        let status = server.call(bench.roots.spec(&task)?.into()).await?;
        bench.recorder.borrow_mut().record(due, &status);
        task.check_ending(&status)?;
        let printed = status.stdout.map(|stdout| stdout.text);
        ensure!(
            printed.as_deref() == Some(expected),
            "expected the output {expected:?}, but it is {printed:?}"
        );
        Ok(())
    };
    bench.tolerate(&task.id, bench.in_time(&task, called).await)
}

fn with_file(bench: &Bench<'_>, command: &[&str], file: Value) -> Task {
    let task = Task::nothing(bench.new_id(), bench.job());
    task.with("command", command).with("files", [file])
}

/// A shell that copies an inline file to `/tmp` and prints it.
/// Any launcher but the server runs its usual container.
pub async fn inline(bench: &Bench<'_>) -> Result<()> {
    let script = work::copying("input");
    let launch = async |ticket: Ticket| {
        let Ok(server) = bench.launcher.server() else {
            let task = Task::nothing(bench.new_id(), bench.job());
            return bench.launch(&task, ticket.due, &bench.recorder).await;
        };
        let text = format!("{}\n", ticket.number);
        let task = with_file(
            bench,
            &["/bin/sh", "-c", &script],
            json!({"path": "input", "text": text}),
        );
        call(bench, server, task, &text, ticket.due).await
    };
    bench.pace().drive(launch).await
}

/// The time until a job starts that reads the end of a blob, for blobs of several sizes.
pub async fn blobs(bench: &Bench<'_>) -> Result<()> {
    let (server, mut medians) = (bench.launcher.server()?, Vec::new());
    for mib in BLOB_MIB {
        let (mut content, mark) = (vec![b'.'; mib << 20], format!("{mib:08}"));
        content.splice(content.len() - mark.len().., mark.bytes());
        let blob = server.upload(content.into()).await?;
        bench.recorder.replace(Recorder::start());
        let launch = async |ticket: Ticket| {
            let task = with_file(
                bench,
                &["/bin/tail", "-c8", "input"],
                json!({"path": "input", "blob": blob}),
            );
            call(bench, server, task, &mark, ticket.due).await
        };
        bench.pace().drive(launch).await?;
        let latencies = bench.recorder.borrow().latencies();
        let to_running = latencies.iter().find(|it| it.stage == "to_running");
        let median = to_running.context("no container started")?.at(50.0);
        bench.figure(&format!("ms_to_running_with_{mib}_mib"), median);
        medians.push(median);
    }
    bench.figure("ms_to_running_64_to_2_mib", medians[1] / medians[0]);
    Ok(())
}
