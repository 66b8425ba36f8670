//! An engine that is alive and does not answer.

use std::{io::Write, os::unix::net::UnixStream};

use rustix::process::{Pid, Signal, kill_process};

use super::*;
use crate::server::{Api, Reply, Streamed};

const TWO_ENGINES: [&str; 2] = ["--engines", "2"];

/// An engine that stands still until this is dropped.
struct Stopped {
    pid: Pid,
    name: String,
}

impl Stopped {
    fn first_engine(api: &Api) -> Self {
        let pid = Pid::from_raw(api.engine_pids()[0]).unwrap();
        let name = api.engines()[0]["name"].as_str().unwrap().into();
        kill_process(pid, Signal::STOP).unwrap();
        Self { pid, name }
    }
}

impl Drop for Stopped {
    fn drop(&mut self) {
        let _ = kill_process(self.pid, Signal::CONT);
    }
}

fn wait_for_health(api: &Api, code: u16) -> Reply {
    wait_for("another state of health", || {
        Some(api.get("/healthz")).filter(|reply| reply.code == code)
    })
}

fn send(api: &Api, method: &str, path: &str, body: &Value) -> UnixStream {
    let body = body.to_string();
    let mut request = api.begin(method, path, body.len()).unwrap();
    request.write_all(body.as_bytes()).unwrap();
    request
}

fn answer(request: UnixStream) -> Reply {
    Streamed::read_head(request).unwrap().finish().unwrap()
}

fn loads(api: &Api) -> Vec<Value> {
    api.engines()
        .iter()
        .map(|engine| engine["containers"].clone())
        .collect()
}

/// A job that leaves a line in the shared file `ran` each time that it runs.
fn counted(shared: &Shared, number: usize) -> Value {
    shared.spec(&format!("echo {number} >>/shared/ran"))
}

/// Waits until both engines have dealt with all that they were sent, and then counts the runs.
#[track_caller]
fn assert_each_ran_once(server: &mut Server, shared: &Shared, jobs: usize) {
    wait_for_health(server, 200);
    wait_until("the end of the short jobs", || {
        server
            .ids("state=queued,provisioning,isolating,starting")
            .is_empty()
    });
    server.shutdown().ok();
    let ran = shared.read("ran").unwrap();
    let mut ran = Vec::from_iter(ran.lines().map(|line| line.parse::<usize>().unwrap()));
    ran.sort();
    assert_eq!(ran, Vec::from_iter(0..jobs));
}

#[test]
fn an_idle_engine_that_is_stopped_is_reported_and_gets_no_launches() {
    let rig = Rig::new();
    let server = rig.serve(&TWO_ENGINES);
    let stopped = Stopped::first_engine(&server);

    wait_for_health(&server, 503).fails(503, "recovering", &stopped.name);
    assert_has(
        &server.engines()[0],
        json!({"state": "silent", "pid": stopped.pid.as_raw_pid()}),
    );
    assert!(
        server
            .get("/metrics")
            .body
            .contains("\nsortie_silent_engines 1\n")
    );
    server.launch("a", sleeper());
    server.launch("b", sleeper());
    assert_eq!(
        server
            .engines()
            .iter()
            .find(|engine| engine["name"] == stopped.name)
            .unwrap()["containers"],
        0
    );

    drop(stopped);
    wait_for_health(&server, 200);
    assert!(
        server
            .get("/metrics")
            .body
            .contains("\nsortie_silent_engines 0\n")
    );
    wait_until("the usual two engines", || server.engines().len() == 2);
    server.launch("c", sleeper());
    assert!(!loads(&server).contains(&json!(0)));
}

#[test]
fn launches_that_were_sent_to_a_stopped_engine_run_once_in_another() {
    let rig = Rig::new();
    let mut server = rig.serve(&TWO_ENGINES);
    let shared = Shared::new(&rig);
    let stopped = Stopped::first_engine(&server);
    let launch = |number| {
        let path = format!("/v1/containers/job-{number}?wait=finished");
        send(&server, "PUT", &path, &counted(&shared, number))
    };
    for request in Vec::from_iter((0..6).map(launch)) {
        assert_eq!(answer(request).is(201)["exit_code"], 0);
    }
    // Without their results, the ids are free when the engine comes to the launches.
    for number in 0..6 {
        server.on("DELETE", &format!("job-{number}"), NONE).is(204);
    }
    drop(stopped);
    assert_each_ran_once(&mut server, &shared, 6);
    assert_eq!(
        fs::read_dir(format!("{}/containers", rig.dir))
            .unwrap()
            .count(),
        0
    );
}

#[test]
fn runs_that_were_sent_to_a_stopped_engine_run_once_in_another() {
    let rig = Rig::new();
    let mut server = rig.serve(&TWO_ENGINES);
    let shared = Shared::new(&rig);
    server.engine_pids();
    // This leaves the first engine one connection, on which the next run is sent without a greeting.
    server.call("POST", "/v1/run", counted(&shared, 0)).is(200);
    let stopped = Stopped::first_engine(&server);
    let run = |number| send(&server, "POST", "/v1/run", &counted(&shared, number));
    for request in Vec::from_iter((1..7).map(run)) {
        assert_eq!(answer(request).is(200)["exit_code"], 0);
    }
    drop(stopped);
    assert_each_ran_once(&mut server, &shared, 7);
}

#[test]
fn what_a_stopped_engine_has_begun_fails_and_a_new_engine_takes_the_rest() {
    let rig = Rig::new();
    let mut server = rig.serve(&ONE_ENGINE);
    let shared = Shared::new(&rig);
    server.launch("pod", json!({"pod": true}));
    let begun = send(
        &server,
        "POST",
        "/v1/run",
        &shared.spec("echo 0 >>/shared/ran; sleep 600"),
    );
    wait_until("the run's start", || {
        shared.read("ran").is_some_and(|ran| !ran.is_empty())
    });
    let stopped = Stopped::first_engine(&server);
    let child = json!({"command": ["true"], "parent": "pod"});
    let child = send(&server, "PUT", "/v1/containers/child", &child);
    let movable = send(
        &server,
        "PUT",
        "/v1/containers/movable?wait=finished",
        &counted(&shared, 1),
    );

    answer(begun).fails(500, "internal", &stopped.name);
    answer(child).fails(503, "recovering", &stopped.name);
    assert_eq!(answer(movable).is(201)["exit_code"], 0);
    server
        .on("POST", "pod/stop", NONE)
        .fails(503, "recovering", &stopped.name);
    assert_eq!(server.engines().len(), 2);

    drop(stopped);
    assert_each_ran_once(&mut server, &shared, 2);
}
