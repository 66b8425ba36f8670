//! Log throughput against `cat`, and launch latency beside a container that floods its log.

use std::{
    fs,
    process::Command,
    time::{Duration, Instant},
};

use anyhow::{Result, ensure};
use serde_json::json;

use super::probe;
use crate::{
    host::processes::output_of,
    launcher::Server,
    task::{Ending, Output, Task},
    trial::Bench,
};

const BLOCKS_PER_MIB: u64 = 16;
/// The slowest disk that is waited for.
const MIN_MIB_PER_SECOND: u64 = 10;

pub async fn run(bench: &Bench<'_>) -> Result<()> {
    let server = bench.launcher.server()?;
    let mib = bench.settings.output_mib;
    let writer = format!(
        "dd if=/dev/zero bs=64k count={} 2>/dev/null",
        mib * BLOCKS_PER_MIB
    );
    // The first large write after a pause also pays for finding free pages.
    through_cat(bench, &writer).await?;
    let cat = mib as f64 / through_cat(bench, &writer).await?.as_secs_f64();
    let sortie = mib as f64 / through_sortie(bench, server, &writer).await?.as_secs_f64();
    bench.figure("mib_per_second", sortie);
    bench.figure("mib_per_second_of_cat", cat);
    bench.figure("mib_per_second_to_cat", sortie / cat);

    let quiet = probe(bench, &bench.pace()).await?.at(99.0);
    let flooded = beside_a_flood(bench, server).await?;
    bench.figure("launch_p99_ms_quiet", quiet);
    bench.figure("launch_p99_ms_flooded", flooded);
    bench.figure("launch_p99_flooded_to_quiet", flooded / quiet);
    Ok(())
}

/// The same writer, from the same busybox, into a file on the same file system.
async fn through_cat(bench: &Bench<'_>, writer: &str) -> Result<Duration> {
    let file = bench.dir.join("cat");
    let mut pipeline = Command::new("sh");
    pipeline
        .arg("-c")
        .arg(format!(r#""$0"/bin/{writer} | cat >"$1""#));
    pipeline.arg(bench.roots.rootfs()).arg(&file);
    let start = Instant::now();
    output_of(pipeline).await?;
    let took = start.elapsed();
    fs::remove_file(file)?;
    Ok(took)
}

async fn through_sortie(bench: &Bench<'_>, server: &Server, writer: &str) -> Result<Duration> {
    let mib = bench.settings.output_mib;
    let task = Task {
        output: Output::Bytes(mib << 20),
        takes: Duration::from_secs(mib / MIN_MIB_PER_SECOND),
        ..Task::shell(
            bench.new_id(),
            bench.job(),
            format!("exec {writer}"),
            Ending::Code(0),
        )
    };
    let start = Instant::now();
    bench.launch(&task, start, &bench.recorder).await?;
    let took = start.elapsed();
    bench.in_time(&task, server.forget(&task.id)).await?;
    Ok(took)
}

/// The probes' p99 in milliseconds.
async fn beside_a_flood(bench: &Bench<'_>, server: &Server) -> Result<f64> {
    let script = "exec dd if=/dev/zero bs=64k";
    let flood = Task::shell(bench.new_id(), bench.job(), script, Ending::Killed)
        .with("log_rotate", json!({"size": "64m", "files": 2}))
        .with("limits", json!({"time": "1h"}));
    let launch = server.launch(&flood.id, bench.roots.spec(&flood)?.into(), "?wait=running");
    let status = bench.in_time(&flood, launch).await?.status()?;
    ensure!(
        status.state == "running",
        "the flood should run, but it is {status}"
    );
    let latency = probe(bench, &bench.pace()).await;
    let end = async {
        server.act(&flood.id, "kill").await?;
        flood.check(&server.finished(&flood.id).await?)?;
        server.forget(&flood.id).await
    };
    bench.tolerate(&flood.id, bench.in_time(&flood, end).await)?;
    Ok(latency?.at(99.0))
}
