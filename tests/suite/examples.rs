//! The programs in `examples/`, with real compilers and a real Ray.

use std::{
    collections::BTreeSet, fs, os::unix::process::CommandExt, process::Command, sync::LazyLock,
};

use rustix::process::{Pid, Signal, kill_process_group};

use crate::harness::*;

const EXAMPLES: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/examples");
/// `scripts/test` installs it.
pub const PYTHON: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/target/python/bin");

fn python(rig: &Rig, program: &str) -> Command {
    let mut command = rig.command(format!("{PYTHON}/{program}"));
    command.env("PYTHONPYCACHEPREFIX", format!("{PYTHON}/../cache"));
    static TOKEN: LazyLock<String> = LazyLock::new(|| format!("{:032x}", fastrand::u128(..)));
    command
        .env("RAY_AUTH_TOKEN", &*TOKEN)
        .env("RAY_USAGE_STATS_ENABLED", "0")
        .env("NO_PROXY", "*");
    command
}

pub fn example(rig: &Rig, name: &str) -> Command {
    let mut command = python(rig, "python");
    command.arg(format!("{EXAMPLES}/{name}"));
    command
}

/// A line for each submission, which is named for its verdict.
#[track_caller]
fn assert_verdicts(output: &str, count: usize) {
    for line in output.lines() {
        let words = Vec::from_iter(line.split([' ', '.']));
        assert_eq!(words[0], words[2], "{output}");
    }
    assert_eq!(output.lines().count(), count, "{output}");
}

#[test]
fn the_judge_gives_every_verdict() {
    needs!("g++", "javac", &format!("{PYTHON}/python"));
    let rig = Rig::new();
    let _server = rig.serve(&[]);
    for (problem, count) in [("sum", 9), ("guess", 4)] {
        let folder = format!("{EXAMPLES}/problems/{problem}");
        let mut submissions = Vec::from_iter(
            fs::read_dir(format!("{folder}/submissions"))
                .unwrap()
                .map(|it| it.unwrap().path()),
        );
        submissions.sort();
        let judged = submissions.iter().map(|file| {
            example(&rig, "judge.py")
                .arg(&folder)
                .arg(file)
                .finish()
                .ok()
        });
        assert_verdicts(&judged.collect::<String>(), count);
    }
}

/// All the processes of one Ray node, which die when it is dropped.
struct Node(Process);

impl Node {
    fn start(rig: &Rig, address: &str, flags: &[&str]) -> Self {
        let mut ray = python(rig, "ray");
        ray.args([
            "start",
            "--block",
            "--num-cpus=1",
            "--object-store-memory=80000000",
            "--node-ip-address",
            address,
        ]);
        let process = ray.args(flags).process_group(0).start();
        process.wait_for_stdout("Ray runtime started");
        Self(process)
    }
}

impl Drop for Node {
    fn drop(&mut self) {
        let _ = kill_process_group(Pid::from_child(&self.0.child), Signal::KILL);
    }
}

#[test]
fn ray_spreads_jobs_over_two_nodes_and_loses_none_with_a_node() {
    needs!(&format!("{PYTHON}/ray"));
    let first = Rig::new();
    let second = first.sibling();
    let (_kept, mut lost) = (first.serve(&[]), second.serve(&[]));
    let temporary = format!("--temp-dir={}", first.path("ray"));
    let _head = Node::start(
        &first,
        "127.0.0.2",
        &["--head", "--include-dashboard=false", &temporary],
    );
    let worker = Node::start(&second, "127.0.0.3", &["--address=127.0.0.2:6379"]);

    // Each takes long enough for the node to be lost in the middle of one.
    let problem = json!({"seconds": 5, "memory": "256m", "tests": [{"input": "2", "output": "4"}]});
    first.write("problem/problem.json", problem.to_string());
    let write = |number| {
        let (verdict, factor) = if number % 2 == 0 {
            ("accepted", 2)
        } else {
            ("wrong_answer", 3)
        };
        first.write(
            &format!("{number}/{verdict}.py"),
            format!("import time; time.sleep(1); print(int(input()) * {factor})"),
        )
    };
    let submissions = Vec::from_iter((0..12).map(write));
    let mut cluster = example(&first, "cluster.py");
    let driver = cluster
        .env("RAY_ADDRESS", "127.0.0.2:6379")
        .arg("problem")
        .args(&submissions)
        .start();
    driver.wait_for_stdout("127.0.0.3");
    wait_until("a job on the second node", || {
        lost.get("/metrics")
            .body
            .contains("sortie_run_containers 1")
    });
    drop(worker);
    lost.kill_all();

    let output = driver.finish().ok();
    let results = Vec::from_iter(output.lines().filter(|line| line.contains("MiB 127.")));
    assert_verdicts(&results.join("\n"), submissions.len());
    let nodes = BTreeSet::from_iter(results.iter().flat_map(|line| line.rsplit(' ').next()));
    assert_eq!(nodes, ["127.0.0.2", "127.0.0.3"].into());
    lost.start();
}
