//! Whom a stop and the keys of a terminal reach, and what they do to the verdict.

use std::fs;

use rustix::process::Signal;

use crate::harness::*;

fn is_stopped(pid: i32) -> bool {
    fs::read_to_string(format!("/proc/{pid}/stat"))
        .unwrap()
        .contains(") T ")
}

/// Lets the clock get past a limit, which is the condition that these tests need.
fn outlast(seconds: f64) {
    std::thread::sleep(std::time::Duration::from_secs_f64(seconds));
}

#[test]
fn a_stop_gives_the_whole_job_its_signal_and_its_grace() {
    let rig = Rig::new();
    let server = rig.serve(&["--engines", "1"]);
    let child =
        "trap \"sleep 0.2; echo cleaned; exit\" TERM; echo ready; while :; do sleep 0.05; done";
    server.launch_script(
        "job",
        &format!("setsid sh -c '{child}'; echo done"),
        json!({"stop_grace": 600}),
    );
    server.on("POST", "job/stop", Value::Null);
    assert_has(
        &server.wait("job"),
        json!({"outcome": "stopped", "signal": 15}),
    );
    assert_eq!(server.log("job"), "ready\ncleaned\n");

    let deaf = "sh -c 'trap \"\" TERM; echo ready; sleep 600'; echo done";
    server.launch_script("deaf", deaf, json!({"stop_grace": 0.2}));
    server.on("POST", "deaf/stop", Value::Null);
    assert_has(
        &server.wait("deaf"),
        json!({"outcome": "stopped", "signal": 15}),
    );
}

#[test]
fn ctrl_c_reaches_the_commands_process_group() {
    let rig = Rig::new();
    let script = "trap : INT; sh -c 'echo ready; exec sleep 600'; echo $?";
    let run = rig.sortie(&["run", "sh", "-c", script]).start();
    run.wait_for_stdout("ready");
    run.signal(Signal::INT);
    assert_eq!(run.finish().ok(), "ready\n130\n");
}

#[test]
fn ctrl_z_suspends_the_job_and_its_clock_with_sortie() {
    let rig = Rig::new();
    let volume = format!("{}:/v", rig.mkdir("v"));
    let script = "echo ready; until test -e /v/go; do sleep 0.01; done; touch /v/went";
    let flags = [
        "run",
        "--status-file",
        "status",
        "--timeout",
        "4s",
        "-v",
        &volume,
        "sh",
        "-c",
        script,
    ];
    let run = rig.sortie(&flags).start();
    run.wait_for_stdout("ready");
    run.signal(Signal::TSTP);
    wait_until("sortie to stop", || is_stopped(run.pid()));
    rig.write("v/go", "");
    outlast(4.5);
    assert!(!fs::exists(rig.path("v/went")).unwrap());
    run.signal(Signal::CONT);
    run.finish().ok();
    assert_eq!(
        rig.shell("jq '.outcome, .usage.wall_seconds < 4' status")
            .ok(),
        "\"exited\"\ntrue\n"
    );
}

#[test]
fn an_end_is_dated_when_it_happened_and_not_when_it_is_seen() {
    let rig = Rig::new();
    let server = rig.serve(&["--engines", "1"]);
    let volume = json!([{"source": rig.mkdir("v"), "target": "/v"}]);
    for id in ["early", "late"] {
        let script = format!("echo ready; until test -e /v/{id}; do sleep 0.01; done");
        server.launch_script(
            id,
            &script,
            json!({"mounts": volume, "limits": {"time": 4}}),
        );
    }
    let pids = ["early", "late"].map(|id| server.status(id)["pid"].as_i64().unwrap() as i32);
    let engine = rustix::process::Pid::from_raw(server.engine_pids()[0]).unwrap();
    rustix::process::kill_process(engine, Signal::STOP).unwrap();
    rig.write("v/early", "");
    outlast(4.5);
    rig.write("v/late", "");
    wait_until("both to end", || {
        !pids.into_iter().any(crate::server::is_alive)
    });
    rustix::process::kill_process(engine, Signal::CONT).unwrap();
    let early = server.wait("early");
    assert_has(&early, json!({"outcome": "exited", "exit_code": 0}));
    assert!(
        early["usage"]["wall_seconds"].as_f64().unwrap() < 4.0,
        "{early}"
    );
    assert_has(&server.wait("late"), json!({"outcome": "timed_out"}));
}
