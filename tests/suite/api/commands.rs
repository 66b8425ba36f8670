use super::*;

#[test]
fn the_commands_take_a_container_through_its_life() {
    let rig = Rig::new();
    let server = rig.serve(&[]);
    let sortie = |args: &[&str]| rig.sortie(args).finish();
    let script = "trap 'echo bye; exit 7' INT; echo ready; sleep 600 & wait";
    assert_eq!(
        sortie(&["launch", "--id", "job", "sh", "-c", script]).ok(),
        "job\n"
    );
    let logs = rig.sortie(&["logs", "--follow", "job"]).start();
    logs.wait_for_stdout("ready");
    assert!(sortie(&["ls"]).ok().contains("running"));
    assert_eq!(sortie(&["inspect", "job"]).json(), server.status("job"));
    let updated = sortie(&["update", "--json", "-m", "64m", "job"]).json();
    assert_eq!(updated["spec"]["limits"]["memory"], 64 << 20);
    assert_eq!(sortie(&["pause", "--json", "job"]).json()["paused"], true);
    assert_eq!(sortie(&["resume", "--json", "job"]).json()["paused"], false);
    assert!(sortie(&["stats", "job"]).ok().contains("MEMORY"));
    assert!(sortie(&["stats", "--json", "job"]).json()["memory_bytes"].is_u64());
    sortie(&["rm", "job"]).fails(125, "stop it");

    assert_eq!(sortie(&["stop", "-s", "INT", "job"]).ok(), "job\n");
    assert_eq!(
        sortie(&["wait", "--json", "job"]).exits(7).json()["outcome"],
        "stopped"
    );
    assert_eq!(logs.finish().ok(), "ready\nbye\n");
    sortie(&["rm", "job"]).ok();
    let events = sortie(&["events", "--since", "oldest", "--no-follow"]).ok();
    assert!(
        events.contains("finished job (stopped, code 7)"),
        "{events}"
    );
    assert!(events.contains("removed  job"), "{events}");
}

#[test]
fn the_commands_have_the_exit_codes_of_run() {
    let rig = Rig::new();
    let sortie = |args: &[&str]| rig.sortie(args).finish();
    sortie(&["launch", "true"]).fails(125, "sortie serve");
    let _server = rig.serve(&[]);
    sortie(&["launch", "no-such-program"]).fails(127, "no-such-program");
    let timed = sortie(&["launch", "--timeout", "10ms", "sleep", "600"]).ok();
    sortie(&["wait", timed.trim()]).fails(124, "time limit");
    sortie(&["launch", "--id", "job", "sleep", "600"]).ok();
    sortie(&["launch", "--id", "job", "true"]).fails(125, "another spec");
    sortie(&["update", "job"]).fails(125, "nothing to change");
    let killed = sortie(&["kill", "nobody", "job"]);
    killed.fails(125, "no container nobody");
    assert_eq!(killed.stdout, "job\n");
    sortie(&["wait", "job"]).exits(137);
}

#[test]
fn a_second_launch_of_an_id_says_that_nothing_was_started() {
    let rig = Rig::new();
    let server = rig.serve(&[]);
    let launch = || rig.sortie(&["launch", "--name", "n", "date"]).finish();
    launch().ok();
    let first = server.wait("n");
    launch().fails(
        125,
        "n was launched before and is finished, so nothing was started",
    );
    assert_eq!(server.status("n"), first);
}

#[test]
fn a_launch_that_is_stopped_before_its_start_fails() {
    let rig = Rig::new();
    let server = rig.serve(&[]);
    let silent = std::net::TcpListener::bind("127.0.0.1:0").unwrap();
    let url = format!("http://{}/file", silent.local_addr().unwrap());
    let launch = (rig.sortie(&["launch", "--id", "a", "--fetch", &url, "true"])).start();
    wait_until("the launch", || server.ids("") == ["a"]);
    rig.sortie(&["stop", "a"]).finish().ok();
    (launch.finish()).fails(125, "a: stopped before it had started");
}

#[test]
fn logs_from_the_server_say_what_rotation_has_removed() {
    let rig = Rig::new();
    let server = rig.serve(&[]);
    let rotate = json!({"size": "4k", "files": 1});
    server.launch(
        "a",
        json!({"command": ["seq", "100000"], "log_rotate": rotate}),
    );
    server.wait("a");
    (rig.sortie(&["logs", "a"]).finish()).fails(0, "a: rotation has removed the first ");
}

#[test]
fn a_wait_for_a_pod_gives_the_code_of_its_essential_child() {
    let rig = Rig::new();
    let server = rig.serve(&[]);
    for code in [0, 7] {
        let [pod, inner, main] = ["pod", "inner", "main"].map(|name| format!("{name}{code}"));
        server.launch(&pod, json!({"pod": true}));
        server.launch(
            &inner,
            json!({"pod": true, "parent": pod, "essential": true}),
        );
        let command = ["sh", "-c", &format!("exit {code}")];
        server.launch(
            &main,
            json!({"command": command, "parent": inner, "essential": true}),
        );
        rig.sortie(&["wait", &pod]).finish().exits(code);
    }
    rig.sortie(&["rm", "main0"]).finish().ok();
    (rig.sortie(&["wait", "pod0"]).finish()).fails(125, "main0, whose record is gone");
}

#[test]
fn a_query_parameter_without_a_value_is_not_set() {
    let rig = Rig::new();
    let server = rig.serve(&[]);
    let spec = json!({"command": ["sleep", "600"]});
    server.on("PUT", "job?wait=running&timeout=", spec).is(201);
    assert_eq!(
        server
            .on("GET", "job/logs?stream=&offset=&follow=", NONE)
            .code,
        200
    );
    server
        .on("DELETE", "job?force=", NONE)
        .fails(409, "wrong_state", "running");
    server
        .on("DELETE", "job?force=maybe", NONE)
        .fails(400, "invalid_request", "force: ");
    server.on("DELETE", "job?force=1", NONE).is(204);
}

#[test]
fn waits_logs_and_events_outlast_a_restart_of_the_front() {
    let rig = Rig::new();
    let (mut server, shared) = (rig.serve(&[]), Shared::new(&rig));
    let script = format!("echo ready; {}; echo done; exit 3", Shared::WAIT);
    server.launch("job", shared.spec(&script));
    let wait = rig.sortie(&["wait", "job"]).start();
    let logs = rig.sortie(&["logs", "--follow", "job"]).start();
    let events = rig
        .sortie(&["events", "--json", "--since", "oldest"])
        .start();
    logs.wait_for_stdout("ready");
    events.wait_for_stdout("started");
    wait_until("the wait to connect", || {
        let sockets = rig.command("ss").arg("-xp").finish().ok();
        sockets.contains(&format!("pid={},", wait.pid()))
    });
    server.kill_front();
    shared.release();
    server.start();
    wait.finish().exits(3);
    assert_eq!(logs.finish().ok(), "ready\ndone\n");
    server.shutdown();
    let events = events.finish();
    assert_eq!(
        types(&events.exits(0).json_lines(), "job").last().unwrap(),
        "finished"
    );
}

#[test]
fn the_example_scheduler_runs_each_job_once_whatever_is_killed() {
    needs!(&format!("{}/python", crate::examples::PYTHON));
    needs!("python3");
    let rig = Rig::new();
    let (mut server, shared) = (rig.serve(&[]), Shared::new(&rig));
    let job = |number: usize| {
        let wait = if number >= 8 { Shared::WAIT } else { "true" };
        let mut spec = shared.spec(&format!("echo >>/shared/starts; {wait}; exit {number}"));
        spec["id"] = json!(format!("job-{number:02}"));
        spec
    };
    let jobs = rig.batch_file(&(0..20).map(job).collect::<Vec<_>>());
    let mut command = crate::examples::example(&rig, "scheduler.py");
    command.args([&server.socket, "4", &jobs]);
    let first = command.start();
    wait_until("four waiting jobs", || {
        shared.read("starts") == Some("\n".repeat(12))
    });
    drop(first);
    let second = command.start();
    second.wait_for_stdout("job-07");
    server.kill_all();
    shared.release();
    server.start();

    let output = second.finish().ok();
    let mut lines: Vec<_> = output.lines().collect();
    lines.sort();
    let expected: Vec<_> = (0..20).map(|n| format!("job-{n:02} exited {n}")).collect();
    assert_eq!(lines, expected);
    assert_eq!(shared.read("starts"), Some("\n".repeat(20)));
}
