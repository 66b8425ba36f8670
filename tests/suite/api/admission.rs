use std::io::Write;

use rustix::process::{Pid, Signal, kill_process};

use super::*;
use crate::server::{Api, Streamed};

/// The launches that one engine is given before the rest wait.
const SLOTS: usize = 32;

fn send_request(
    api: &Api,
    method: &str,
    rest: &str,
    body: Value,
) -> std::os::unix::net::UnixStream {
    let body = body.to_string();
    let path = format!("/v1/containers/{rest}?wait=finished");
    let mut stream = api.begin(method, &path, body.len()).unwrap();
    stream.write_all(body.as_bytes()).unwrap();
    stream
}

fn wait_for_info(api: &Api, field: &str, value: usize) {
    wait_until(field, || api.get("/v1/info").is(200)[field] == value);
}

#[test]
fn launches_wait_in_a_bounded_queue_which_a_stop_overtakes() {
    let rig = Rig::new();
    let server = rig.serve(&["--engines", "1", "--max-queued", "10"]);
    server
        .on("PUT", "old?wait=finished", json!({"command": ["true"]}))
        .is(201);
    server.launch("victim", sleeper());
    let engine = Pid::from_raw(server.engine_pids()[0]).unwrap();
    kill_process(engine, Signal::STOP).unwrap();
    let send = |prefix: &str, count| -> Vec<_> {
        let ids = (0..count).map(|number| format!("{prefix}-{number}"));
        ids.map(|id| send_request(&server, "PUT", &id, sh("true")))
            .collect()
    };
    let sent = send("sent", SLOTS);
    wait_for_info(&server, "containers", SLOTS + 1);
    let (waiting, vanishing) = (send("waiting", 9), send("vanishing", 1));
    wait_for_info(&server, "waiting_launches", 10);

    let refused = server.on("PUT", "refused", sleeper());
    refused.fails(429, "queue_full", "--max-queued");
    assert_eq!(refused.header("retry-after"), Some("1"));
    server
        .on("PUT", "old", json!({"command": ["true"]}))
        .is(200);
    assert_eq!(server.status("victim")["state"], "running");
    let stop = send_request(&server, "POST", "victim/stop", json!({"grace": 0}));
    drop(vanishing);
    wait_for_info(&server, "waiting_launches", 9);

    kill_process(engine, Signal::CONT).unwrap();
    let answer = |stream| Streamed::read_head(stream).unwrap().finish().unwrap();
    let stopped = answer(stop).is(200);
    assert_eq!(stopped["outcome"], "stopped");
    for stream in sent.into_iter().chain(waiting) {
        assert_eq!(answer(stream).is(201)["exit_code"], 0);
    }
    assert_eq!(server.ids("").len(), 2 + SLOTS + 9);
    let first_waiting = server.status("waiting-0");
    assert!(stopped["times"]["destroying"].as_str() < first_waiting["times"]["queued"].as_str());
}

#[test]
fn launches_that_hang_in_a_download_hold_up_no_others() {
    let rig = Rig::new();
    let server = rig.serve(&["--engines", "1"]);
    let silent = std::net::TcpListener::bind("127.0.0.1:0").unwrap();
    let url = format!("http://{}/file", silent.local_addr().unwrap());
    for id in 0..SLOTS + 8 {
        let spec = json!({"command": ["true"], "fetch": [{"url": url}]});
        server.on("PUT", &id.to_string(), spec).is(201);
    }
    let status = server
        .on("PUT", "quick?wait=finished", sh("exit 6"))
        .is(201);
    assert_eq!(status["exit_code"], 6);
    assert_eq!(server.status("0")["state"], "provisioning");
    wait_until("the gauge of blocked containers", || {
        let gauge = format!("sortie_blocked_containers {}\n", SLOTS + 8);
        server.get("/metrics").body.contains(&gauge)
    });
    assert_eq!(server.ids("state=provisioning").len(), SLOTS + 8);
    let stopped = server.on("POST", "0/stop?wait=finished", NONE).is(200);
    assert_eq!(stopped["outcome"], "stopped");
}

#[test]
fn a_bound_on_live_containers_refuses_only_new_ones() {
    let rig = Rig::new();
    let server = rig.serve(&["--max-containers", "1"]);
    server.launch("first", sleeper());
    (server.on("PUT", "second", sleeper())).fails(429, "host_full", "--max-containers");
    server.on("PUT", "first", sleeper()).is(200);
    server.on("POST", "first/kill?wait=finished", NONE).is(200);
    server.launch("second", sleeper());
}

#[test]
fn more_engines_start_before_one_runs_out_of_descriptors_and_end_when_idle() {
    let rig = Rig::new();
    let mut limited = rig.command("prlimit");
    limited.args(["--nofile=600", SORTIE, "serve", "--engines", "1"]);
    let server = rig.serve_with(limited);
    let capacity = server.engines()[0]["capacity"].as_u64().unwrap();
    let ids: Vec<_> = (0..capacity + 2).map(|id| id.to_string()).collect();
    for id in &ids {
        assert_eq!(server.launch(id, sleeper())["state"], "running");
    }
    assert_eq!(server.engines().len(), 2);
    rig.sortie(&["kill"]).args(&ids).finish().ok();
    wait_until("the surplus engine to end", || server.engines().len() == 1);
}
