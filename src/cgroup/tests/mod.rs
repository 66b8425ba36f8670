//! `tables` needs no kernel. The rest run host programs in real cgroups, on either version.

mod counters;
mod kernel;
mod recycling;
mod tables;

use std::{path::Path, time::Duration};

use serde_json::Value;
use tokio::{
    task::{JoinHandle, spawn_local},
    time::{sleep, timeout},
};

use super::{Cgroup, Parent, Tree};
use crate::{
    ring,
    spawn::{Helper, Output},
    spec::resources::Resources,
};

const TIMEOUT: Duration = Duration::from_secs(120);
const MIB: u64 = 1 << 20;

fn resources(limits: Value) -> Resources {
    Resources::from_limits(&serde_json::from_value(limits).unwrap()).unwrap()
}

/// Runs `test` with a tree of its own, and checks that all of it can be removed.
fn with_tree(test: impl AsyncFnOnce(&Tree)) {
    assert!(
        std::env::var_os("SORTIE_ARENA").is_some(),
        "run this in scripts/arena"
    );
    let run = async {
        let parent = Parent::discover(Some(Path::new("/"))).await.unwrap();
        let name = format!("tree-{:08x}", fastrand::u32(..));
        let tree = Tree::new(&parent, &name, true);
        timeout(TIMEOUT, test(&tree)).await.expect("the test hangs");
        tree.remove(TIMEOUT).await.unwrap();
        assert_eq!(parent.children(&name).len(), 0);
    };
    ring::block_on(run).unwrap();
}

async fn create(tree: &Tree, limits: Value) -> Cgroup {
    let cgroup = tree.reserve(resources(limits), true);
    cgroup.create().await.unwrap();
    cgroup
}

async fn create_within(tree: &Tree, pod: &Cgroup, limits: Value) -> Cgroup {
    let cgroup = tree.reserve_within(pod, resources(limits)).unwrap();
    cgroup.create().await.unwrap();
    cgroup
}

fn start(cgroup: &Cgroup, script: &str) -> JoinHandle<Output> {
    let helper = Helper {
        program: "sh".into(),
        args: vec!["-c".into(), script.into()],
        env: vec![("PATH".into(), "/usr/bin:/bin".into())],
        placement: cgroup.placement().unwrap(),
        deadline: TIMEOUT,
        max_output: 1 << 20,
        ..Helper::default()
    };
    spawn_local(async { helper.run().await.unwrap() })
}

async fn run(cgroup: &Cgroup, script: &str) -> Output {
    start(cgroup, script).await.unwrap()
}

/// A script that needs this many mebibytes at once.
fn hog(mebibytes: u64) -> String {
    format!("exec dd if=/dev/zero of=/dev/null bs={mebibytes}M count=1")
}

/// Starts a process that stays, and returns once it is in the cgroup.
async fn occupy(cgroup: &Cgroup) -> JoinHandle<Output> {
    let before = cgroup.pids().await.unwrap().len();
    let process = start(cgroup, "exec sleep 600");
    until(async || cgroup.pids().await.unwrap().len() > before).await;
    let runs_sleep = |pid| {
        std::fs::read_to_string(format!("/proc/{pid}/comm")).is_ok_and(|name| name == "sleep\n")
    };
    until(async || cgroup.pids().await.unwrap().into_iter().all(runs_sleep)).await;
    process
}

async fn until(mut condition: impl AsyncFnMut() -> bool) {
    while !condition().await {
        sleep(Duration::from_millis(2)).await;
    }
}
