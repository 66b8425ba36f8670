use std::os::unix::{fs::MetadataExt, net::UnixDatagram};

use rustix::process::Signal;

use super::*;
use crate::server::is_alive;

fn as_user(rig: &Rig, group: &str, args: &[&str]) -> Output {
    let program = rig.path("sortie");
    rig.command("cp").args(["-n", SORTIE, &program]).finish();
    let mut command = rig.command("setpriv");
    command.args(["--reuid=4242", "--clear-groups", "--regid", group, &program]);
    command.args(args).finish()
}

#[test]
fn the_socket_is_for_its_owner_or_a_configured_group() {
    let rig = Rig::new();
    let mut server = rig.serve(&[]);
    server
        .on("PUT", "job?wait=finished", sh("echo secret"))
        .is(201);
    assert_eq!(
        std::fs::metadata(&server.socket).unwrap().mode() & 0o777,
        0o600
    );
    as_user(&rig, "1", &["wait", "job"]).fails(125, "--socket-group");

    server.kill_front();
    server.command.args(["--socket-group", "daemon"]);
    server.start();
    assert_eq!(as_user(&rig, "1", &["logs", "job"]).ok(), "secret\n");
    assert!(as_user(&rig, "1", &["ls"]).ok().contains("job"));
    as_user(&rig, "2", &["wait", "job"]).fails(125, "permission denied");
}

#[test]
fn a_second_server_on_the_directory_is_refused() {
    let rig = Rig::new();
    let server = rig.serve(&[]);
    rig.sortie(&["serve"])
        .finish()
        .fails(125, "another server is running");
    server.launch("job", sleeper());
}

#[test]
fn a_server_that_cannot_work_says_why() {
    let rig = Rig::new();
    let serve = |flags: &[&str]| rig.sortie(&["serve"]).args(flags).finish();
    serve(&["--socket-group", "no-such-group"]).fails(125, "no-such-group");
    serve(&["--config", "missing.toml"]).fails(125, "missing.toml");
    serve(&["--config", "/dev/zero"]).fails(125, "1 MiB");
    serve(&["--config", &rig.write("bad.toml", "engnes = 1")]).fails(125, "did you mean engines?");
}

#[test]
fn a_file_sets_what_no_flag_does_however_it_was_saved() {
    let rig = Rig::new();
    let text = "\u{feff}# Ours\r\n\r\nengines = 3\r\n  max_containers = 1 \r\n";
    let utf16: Vec<u8> = text.encode_utf16().flat_map(u16::to_le_bytes).collect();
    let file = rig.write("server.toml", utf16);
    let server = rig.serve(&["--config", &file, "--max-containers", "2"]);
    assert_eq!(server.engines().len(), 3);
    let codes = ["a", "b", "c"].map(|id| server.on("PUT", id, sleeper()).code);
    assert_eq!(codes, [201, 201, 429]);
}

#[test]
fn a_directory_deeper_than_a_socket_address_works() {
    let rig = Rig::new();
    let deep = rig.path(&"deep".repeat(40));
    let sortie = |args: &[&str]| {
        let mut command = rig.sortie(args);
        command.env("SORTIE_DIR", &deep).start()
    };
    let front = sortie(&["serve"]);
    wait_until("the server", || front.stderr().contains("serving on"));
    sortie(&["launch", "sleep", "600"]).finish().ok();
    sortie(&["shutdown"]).finish().ok();
    front.finish().ok();
}

#[test]
fn systemd_is_told_when_the_server_is_ready() {
    let rig = Rig::new();
    let systemd = UnixDatagram::bind(rig.path("notify")).unwrap();
    systemd.set_read_timeout(Some(patience())).unwrap();
    let mut command = rig.sortie(&["serve"]);
    command.env("NOTIFY_SOCKET", rig.path("notify"));
    let _server = rig.serve_with(command);
    let mut message = [0; 64];
    let length = systemd.recv(&mut message).unwrap();
    assert_eq!(&message[..length], b"READY=1");
}

#[test]
fn sigterm_ends_only_the_front_and_a_shutdown_ends_everything() {
    let rig = Rig::new();
    let mut server = rig.serve(&[]);
    let script = "trap 'exit 9' TERM; echo ready; sleep 600 & wait";
    let job = server.launch_script("job", script, json!({}));
    let engines = server.engine_pids();
    server.end_front(Signal::TERM).ok();
    assert!(is_alive(job["pid"].as_i64().unwrap() as i32));
    rig.sortie(&["wait", "job"])
        .finish()
        .fails(125, "sortie serve");

    server.start();
    assert_eq!(server.engine_pids(), engines);
    let waiter = server.begin("GET", "/v1/containers/job/wait", 0).unwrap();
    let events = server.stream("/v1/events");
    rig.sortie(&["shutdown"]).finish().ok();
    let waited = crate::server::Streamed::read_head(waiter).unwrap().finish();
    assert_has(
        &waited.unwrap().is(200),
        json!({"outcome": "stopped", "exit_code": 9}),
    );
    assert_eq!(
        types(&events.finish().unwrap().json_lines(), "job"),
        ["finished"]
    );
    server.wait_for_end().ok();
    rig.assert_no_leaks();
    assert_eq!(
        rig.sortie(&["inspect", "job"]).finish().json()["exit_code"],
        9
    );
}

#[test]
fn metrics_count_launches_outcomes_stages_and_errors() {
    let rig = Rig::new();
    let server = rig.serve(&["--engines", "2"]);
    server.launch("live", sleeper());
    server.on("PUT", "done?wait=finished", sh("true")).is(201);
    server.on("GET", "nobody", NONE).is(404);
    let metrics = server.get("/metrics").body;
    for line in [
        "sortie_launches_total 2",
        "sortie_finished_total{outcome=\"exited\"} 1",
        "sortie_errors_total{code=\"not_found\"} 1",
        "sortie_containers{state=\"running\"} 1",
        "sortie_blocked_containers 0",
        "sortie_engines 2",
        "sortie_stage_seconds_count{stage=\"provisioning\"} 2",
        "sortie_stage_seconds_count{stage=\"starting\"} 2",
        "sortie_stage_seconds_count{stage=\"destroying\"} 1",
    ] {
        assert!(
            metrics.lines().any(|it| it == line),
            "no {line} in {metrics}"
        );
    }
}
