//! Containers that last across starts, through sortie's own API and command line.

use rustix::process::Signal;

use super::*;
use crate::server::Server;

fn with(mut spec: Value, field: &str, value: Value) -> Value {
    spec[field] = value;
    spec
}

fn wait_for_restarts(server: &Server, id: &str, count: u32) {
    wait_until("a restart", || {
        let status = server.status(id);
        status["state"] == "running" && status["restarts"] == count
    });
}

#[test]
fn a_policy_starts_a_container_again_and_it_stays_one_container() {
    let rig = Rig::new();
    let mut server = rig.serve(&[]);
    let shared = Shared::new(&rig);
    let script =
        "echo >> /shared/starts; n=$(wc -l < /shared/starts); echo $n $(hostname); exit $n";
    let spec = with(shared.spec(script), "restart", json!("on-failure:2"));
    let last = server.on("PUT", "job?wait=finished", spec.clone()).is(201);
    assert_has(
        &last,
        json!({"id": "job", "outcome": "exited", "exit_code": 3, "restarts": 2}),
    );
    assert_eq!(server.on("PUT", "job", spec).is(200), last);
    server
        .on("PUT", "job", sleeper())
        .fails(409, "spec_conflict", "command");
    assert_eq!(server.ids(""), ["job"]);
    assert_eq!(
        server.on("GET", "job/logs?tail=2", NONE).body,
        "2 job\n3 job\n"
    );
    assert_eq!(
        server.on("GET", "job/logs?offset=8", NONE).body,
        "job\n3 job\n"
    );
    let expected = ["created", "started", "started", "started", "finished"];
    assert_eq!(types(&server.events("oldest"), "job"), expected);

    server.end_front(Signal::TERM).ok();
    let offline =
        "sortie ls -q; sortie logs job; sortie logs -n 1 job; sortie inspect job | jq .exit_code";
    assert_eq!(
        rig.shell(offline).ok(),
        "job\n1 job\n2 job\n3 job\n3 job\n3\n"
    );
    rig.sortie(&["rm", "job"])
        .finish()
        .fails(125, "only the server");
    server.start();
    assert_eq!(server.status("job"), last);
    assert_eq!(types(&server.events("oldest"), "job"), expected);
    server.on("DELETE", "job", NONE).is(204);
    assert_eq!(rig.shell("ls dir/containers").ok(), "");
}

#[test]
fn a_policy_outlasts_a_full_host_and_the_deaths_of_engines() {
    let rig = Rig::new();
    let server = rig.serve(&["--max-containers", "1", "--engines", "1"]);
    let shared = Shared::new(&rig);
    let spec = shared.spec("until rm /shared/go; do sleep 0.02; done");
    server.launch("service", with(spec, "restart", json!("always")));
    // The other container takes the only place while the service waits for its restart.
    let mut restarts = 0;
    wait_until("the place", || {
        shared.release();
        let left = |status: Value| status["state"] != "running" || status["restarts"] != restarts;
        wait_until("the end", || left(server.status("service")));
        let is_taken = server.on("PUT", "other", sleeper()).code == 201;
        if !is_taken {
            restarts += 1;
            wait_for_restarts(&server, "service", restarts);
        }
        is_taken
    });
    wait_until("a refusal", || {
        let blocked = server.status("service")["blocked_on"].take();
        blocked["error"]
            .as_str()
            .is_some_and(|error| error.contains("--max-containers"))
    });
    server.kill_engines();
    server.on("DELETE", "other?force=true", NONE).is(204);
    wait_for_restarts(&server, "service", restarts + 1);
    let stopped = server.on("POST", "service/stop?wait=finished", json!({"grace": 0}));
    assert_has(
        &stopped.is(200),
        json!({"state": "finished", "outcome": "stopped"}),
    );
}

#[test]
fn restart_takes_any_container_and_a_removal_does_not_wait_for_it() {
    let rig = Rig::new();
    let server = rig.serve(&[]);
    let script = "trap 'echo term' TERM; echo ready; while :; do sleep 0.02; done";
    let first = server.launch_script("job", script, json!({}));
    assert_eq!(rig.shell("sortie restart -t 0 job").ok(), "job\n");
    assert_ne!(server.status("job")["pid"], first["pid"]);
    server.wait_for_log("job", "ready\nready\n");
    let restarting = rig.sortie(&["restart", "-t", "600", "job"]).start();
    server.wait_for_log("job", "term");
    server.on("DELETE", "job?force=true", NONE).is(204);
    restarting.finish();
    assert!(server.ids("").is_empty());
}

#[test]
fn health_follows_the_probes_and_a_neighbours_execs_do_not_spoil_it() {
    let rig = Rig::new();
    let server = rig.serve(&["--engines", "1"]);
    let shared = Shared::new(&rig);
    let check = json!({"command": ["cat", "/shared/go"], "interval": "10ms", "retries": 1});
    server.launch("web", with(shared.spec("sleep 600"), "health", check));
    let health = || server.status("web")["health"].take();
    wait_until("the failure", || health()["state"] == "unhealthy");
    assert!(health()["output"].as_str().unwrap().contains("/shared/go"));
    shared.release();
    wait_until("the success", || health()["state"] == "healthy");
    assert!(rig.shell("sortie ls").ok().contains("running (healthy)"));

    let healthy = server.get("/v1/containers").is(200)["cursor"].take();
    server.launch("busy", sleeper());
    let exec = |id: &str, body: Value| server.on("POST", &format!("{id}/exec"), body);
    let lasting = json!({"command": ["sleep", "600"], "detach": true});
    for id in ["busy", "web"] {
        let taken = (0..)
            .take_while(|_| exec(id, lasting.clone()).code == 200)
            .count();
        // Each is assured of eight, and a probe may have one of them.
        assert!((7..=256).contains(&taken), "{taken}");
        exec("busy", lasting.clone()).fails(429, "host_full", "busy already runs");
    }
    let events = server.events(healthy.as_str().unwrap());
    assert!(
        events
            .iter()
            .all(|event| event["status"]["health"]["state"] != "unhealthy")
    );
}

#[test]
fn an_exec_runs_on_without_a_front_and_its_exit_code_is_kept() {
    let rig = Rig::new();
    let mut server = rig.serve(&[]);
    let shared = Shared::new(&rig);
    server.launch("job", shared.spec("sleep 600"));
    let script = |code| {
        format!(
            "echo ready; {}; echo more; touch /shared/{code}; exit {code}",
            Shared::WAIT
        )
    };
    let attached = rig.sortie(&["exec", "job", "sh", "-c", &script(3)]).start();
    attached.wait_for_stdout("ready");
    let detached = server.on(
        "POST",
        "job/exec",
        with(sh(&script(4)), "detach", json!(true)),
    );
    let path = format!("/v1/execs/{}", detached.is(200)["id"].as_str().unwrap());
    server.kill_front();
    server.start();
    assert_eq!(server.get(&path).is(200)["running"], true);
    server.kill_front();
    shared.release();
    wait_until("their ends", || {
        shared.read("3").and(shared.read("4")).is_some()
    });
    server.start();
    let ended = server.get(&format!("{path}?wait=true")).is(200);
    assert_has(
        &ended,
        json!({"container": "job", "running": false, "exit_code": 4}),
    );
    attached.finish().fails(3, "the command runs on");
    server.on("DELETE", "job?force=true", NONE).is(204);
    server.get(&path).fails(404, "not_found", "no exec");
}

#[test]
fn only_the_server_takes_a_policy() {
    let rig = Rig::new();
    let server = rig.serve(&[]);
    rig.run(&["--restart", "always", "true"])
        .fails(125, "restart: only a container of");
    let spec = with(sh("true"), "health", json!({"command": ["true"]}));
    server
        .call("POST", "/v1/run", spec.clone())
        .fails(400, "invalid_spec", "health");
    assert_eq!(rig.launch(spec)["outcome"], "start_failed");
    let spec = with(sh("true"), "restart", json!("sometimes"));
    server
        .on("PUT", "job", spec)
        .fails(400, "invalid_spec", "on-failure:N");
}

#[test]
fn retention_removes_a_workload_that_is_over() {
    let rig = Rig::new();
    let server = rig.serve(&["--retain-count", "0"]);
    let spec = with(sh("exit 1"), "restart", json!("on-failure:1"));
    assert_eq!(
        server.on("PUT", "job?wait=finished", spec).is(201)["restarts"],
        1
    );
    wait_until("the removal", || server.ids("").is_empty());
    assert_eq!(rig.shell("ls dir/containers").ok(), "");
}

#[test]
fn a_log_is_whole_if_its_container_is_removed_under_a_slow_reader() {
    let rig = Rig::new();
    let server = rig.serve(&[]);
    server
        .on("PUT", "job?wait=finished", sh("seq 1000000"))
        .is(201);
    let reader = server.stream("/v1/containers/job/logs");
    server.on("DELETE", "job", NONE).is(204);
    server
        .on("PUT", "job?wait=finished", sh("echo another"))
        .is(201);
    let body = reader.finish().unwrap().body;
    assert_eq!(
        (body.lines().count(), body.lines().last()),
        (1_000_000, Some("1000000"))
    );
    wait_until("an empty trash", || {
        rig.shell("ls dir/trash").ok().is_empty()
    });
}
