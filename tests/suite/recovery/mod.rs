//! What survives the death of the front, of an engine, of everything and of the host.

mod damage;
mod deaths;
mod full_disk;
mod silence;
mod upgrade;

use std::{fs, path::PathBuf};

use crate::{
    api::{NONE, Shared, sh, sleeper, types},
    harness::*,
    server::{Server, is_alive, kill_and_wait},
};

const ONE_ENGINE: [&str; 2] = ["--engines", "1"];

fn pid_of(status: &Value) -> i32 {
    status["pid"].as_i64().unwrap() as i32
}

#[track_caller]
fn wait_for_exit(status: &Value) {
    wait_until("the container's exit", || !is_alive(pid_of(status)));
}

/// Waits for the release, and then runs `script`.
fn on_release(shared: &Shared, script: &str, more: Value) -> Value {
    let mut spec = shared.spec(&format!("echo ready; {}; {script}", Shared::WAIT));
    (spec.as_object_mut().unwrap()).extend(more.as_object().unwrap().clone());
    spec
}

/// The journal of the rig's only engine.
fn journal(rig: &Rig) -> PathBuf {
    let mut seats = fs::read_dir(format!("{}/engines", rig.dir)).unwrap();
    let seat = seats.next().unwrap().unwrap().path();
    assert!(seats.next().is_none());
    seat.join("journal")
}

fn numbers(last: u32) -> String {
    (1..=last).map(|number| format!("{number}\n")).collect()
}

const NEEDS_20M: &str = "exec dd if=/dev/zero of=/dev/null bs=20M count=1";
