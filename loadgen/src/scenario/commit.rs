//! From a commit to the first start from its image, against `cp -a` of the same files and a sync.

use std::{
    fs,
    path::Path,
    process::Command,
    time::{Duration, Instant},
};

use anyhow::{Result, ensure};
use hyper::Method;
use serde_json::json;

use crate::{
    host::processes::output_of,
    launcher::Server,
    task::{Ending, Task},
    trial::Bench,
};

const IMAGE: &str = "loadgen-committed";
/// 100 MiB in all: half in a few large files, and half in many small ones.
const FILES: [(usize, usize); 2] = [(5, 10 << 20), (1600, 32 << 10)];

pub async fn run(bench: &Bench<'_>) -> Result<()> {
    let (server, changes) = (bench.launcher.server()?, bench.dir.join("changes"));
    write_files(&changes)?;
    let volume = json!([{"source": changes, "target": "/mnt", "read_only": true}]);
    let setup = Task::sleeping(bench.new_id(), bench.job(), Ending::Killed).with("mounts", volume);
    let launch = server.launch(&setup.id, bench.roots.spec(&setup)?.into(), "?wait=running");
    bench.in_time(&setup, launch).await?.status()?;
    let copy = json!({"command": ["/bin/cp", "-a", "/mnt", "/changes"]});
    let copied = server.ask(Method::POST, &setup.id, "/exec", copy).await?;
    ensure!(
        copied["exit_code"] == 0,
        "the container could not make its changes: {copied}"
    );

    // Neither of the two is to pay for writing out the files that it reads.
    shell(r#"sync -f "$0""#, &changes).await?;
    let plain = shell(r#"cp -a "$0" "$0.copy" && sync -f "$0""#, &changes).await?;
    let committed = commit_and_start(bench, server, &setup.id).await?;
    bench.figure("seconds_from_commit_to_start", committed.as_secs_f64());
    bench.figure("seconds_of_cp", plain.as_secs_f64());
    bench.figure("commit_to_cp", committed.div_duration_f64(plain));
    server.act(&setup.id, "kill").await?;
    setup.check(&server.finished(&setup.id).await?)
}

fn write_files(top: &Path) -> Result<()> {
    for (count, bytes) in FILES {
        for number in 0..count {
            let directory = top.join(format!("{}", number / 40));
            fs::create_dir_all(&directory)?;
            fs::write(
                directory.join(format!("{bytes}-{number}")),
                vec![number as u8 | 1; bytes],
            )?;
        }
    }
    Ok(())
}

async fn shell(script: &str, path: &Path) -> Result<Duration> {
    let (mut shell, start) = (Command::new("sh"), Instant::now());
    shell.args(["-c", script]).arg(path);
    output_of(shell).await.map(|_| start.elapsed())
}

async fn commit_and_start(bench: &Bench<'_>, server: &Server, id: &str) -> Result<Duration> {
    let (count, bytes) = FILES[1];
    let script = format!("[ -s /changes/{}/{bytes}-{} ]", (count - 1) / 40, count - 1);
    let first =
        Task::shell(bench.new_id(), bench.job(), script, Ending::Code(0)).with("image", IMAGE);
    let start = Instant::now();
    let image = server
        .ask(Method::POST, id, "/commit", json!({"name": IMAGE}))
        .await?;
    ensure!(
        image["size_bytes"].as_u64() >= Some(100 << 20),
        "the commit gave {image}"
    );
    bench.launch(&first, start, &bench.recorder).await?;
    Ok(start.elapsed())
}
