use super::*;

#[test]
fn an_unknown_id_is_not_found_on_every_route() {
    let rig = Rig::new();
    let server = rig.serve(&[]);
    for (method, routes) in [
        ("GET", &["", "/wait", "/stats", "/logs"][..]),
        ("POST", &["/stop", "/kill", "/pause", "/resume"]),
        ("PATCH", &[""]),
        ("DELETE", &["", "?force=true"]),
    ] {
        for route in routes {
            let reply = server.on(method, &format!("nobody{route}"), NONE);
            reply.fails(404, "not_found", "nobody");
        }
    }
}

#[test]
fn a_stop_keeps_the_code_of_a_job_that_traps_it_and_is_harmless_afterwards() {
    let rig = Rig::new();
    let server = rig.serve(&[]);
    // A child that is forked after the signal would never get it.
    let script = "trap 'exit 123' TERM; (echo ready; exec sleep 600) & wait";
    server.launch_script("job", script, json!({"stop_grace": 600}));
    server.on("POST", "job/stop", NONE).is(200);
    let status = server.wait("job");
    let expected = json!({"outcome": "stopped", "exit_code": 123, "stopped_by": "client"});
    assert_has(&status, expected);
    assert_eq!(server.on("POST", "job/stop", NONE).is(200), status);
    assert_eq!(server.on("POST", "job/kill", NONE).is(200), status);
    assert_eq!(server.wait("job"), status);
    for (method, route) in [
        ("GET", "job/stats"),
        ("PATCH", "job"),
        ("POST", "job/pause"),
    ] {
        (server.on(method, route, NONE)).fails(409, "wrong_state", "has finished");
    }
}

#[test]
fn a_stop_kills_after_its_grace_and_a_second_one_can_shorten_that() {
    let rig = Rig::new();
    let server = rig.serve(&[]);
    let script = "trap 'echo asked' INT; echo ready; while :; do sleep 600 & wait; done";
    server.launch_script("job", script, json!({}));
    server
        .on("POST", "job/stop", json!({"signal": "INT", "grace": "10m"}))
        .is(200);
    server.wait_for_log("job", "asked");
    let waited = server.on("GET", "job/wait?timeout=20ms", NONE).is(200);
    assert_eq!(waited["exit_code"], NONE);
    let body = json!({"signal": "INT", "grace": "50ms"});
    let status = server.on("POST", "job/stop?wait=finished", body).is(200);
    assert_has(
        &status,
        json!({"state": "finished", "outcome": "stopped", "signal": 9}),
    );
}

#[test]
fn a_kill_only_sends_its_signal() {
    let rig = Rig::new();
    let server = rig.serve(&[]);
    let script = "trap 'echo got it' HUP; echo ready; while :; do sleep 600 & wait; done";
    server.launch_script("job", script, json!({}));
    server
        .on("POST", "job/kill", json!({"signal": "SIGHUP"}))
        .is(200);
    server.wait_for_log("job", "got it");
    assert_has(
        &server.status("job"),
        json!({"state": "running", "outcome": null}),
    );
    server.on("POST", "job/kill", NONE).is(200);
    assert!(server.on("GET", "job/wait?until=outcome", NONE).is(200)["outcome"].is_string());
    assert_eq!(server.wait("job")["signal"], 9);
}

#[test]
fn a_stop_that_races_the_start_or_the_exit_gives_one_outcome() {
    let rig = Rig::new();
    let server = rig.serve(&[]);
    for round in 0..rounds(60, 4) {
        let id = round.to_string();
        let spec = [sleeper(), json!({"command": ["true"]})][round % 2].clone();
        server.on("PUT", &id, spec).is(201);
        let stopped = server
            .on("POST", &format!("{id}/stop?wait=finished"), NONE)
            .is(200);
        let exited = round % 2 == 1 && stopped["outcome"] == "exited";
        assert!(exited || stopped["outcome"] == "stopped", "{stopped}");
        assert_eq!(server.status(&id), stopped);
    }
}

#[test]
fn an_update_is_in_force_at_once_and_after_a_restart() {
    let rig = Rig::new();
    let (mut server, shared) = (rig.serve(&[]), Shared::new(&rig));
    let dd = "exec dd if=/dev/zero of=/dev/null bs=40M count=1";
    let needs_40m = |memory| {
        let mut spec = shared.spec(&format!("{}; {dd}", Shared::WAIT));
        spec["limits"] = json!({"memory": memory, "pids": 50});
        spec
    };
    for (id, from, to) in [("raised", "20m", 100 << 20), ("lowered", "100m", 20 << 20)] {
        server.launch(id, needs_40m(from));
        let status = server
            .on("PATCH", id, json!({"limits": {"memory": to}}))
            .is(200);
        assert_has(&status["spec"]["limits"], json!({"memory": to, "pids": 50}));
        assert_eq!(server.status(id)["spec"], status["spec"]);
    }
    server.launch("timed", sleeper());
    server
        .on("PATCH", "timed", json!({"limits": {"time": "10ms"}}))
        .is(200);
    assert_eq!(server.wait("timed")["outcome"], "timed_out");
    let wrong = json!({"limits": {"cpu_shares": 1}});
    (server.on("PATCH", "raised", wrong)).fails(400, "invalid_spec", "cpu_shares");

    server.kill_all();
    server.start();
    shared.release();
    assert_has(
        &server.wait("raised"),
        json!({"outcome": "exited", "exit_code": 0}),
    );
    let oom = json!({"limit_bytes": 20 << 20});
    assert_has(
        &server.wait("lowered"),
        json!({"outcome": "out_of_memory", "oom": oom}),
    );
}

#[test]
fn stats_show_what_a_container_uses_now() {
    let rig = Rig::new();
    let server = rig.serve(&[]);
    let mounts = json!([{"source": payload(), "target": "/payload"}]);
    let script = "exec /payload alloc 20 spin 0.05 children 3 say ready sleep 600";
    server.launch_script("job", script, json!({"mounts": mounts}));
    let stats = server.on("GET", "job/stats", NONE).is(200);
    let number = |name: &str| stats[name].as_f64().unwrap();
    assert!(
        (20.0..40.0).contains(&(number("memory_bytes") / 1048576.0)),
        "{stats}"
    );
    assert!(
        number("cpu_seconds") >= 0.05 && number("wall_seconds") >= 0.05,
        "{stats}"
    );
    assert!((4.0..=5.0).contains(&number("pids")), "{stats}");
    wait_until("the count of output", || {
        server.on("GET", "job/stats", NONE).is(200)["output_bytes"] == "3\nready\n".len()
    });
}

#[test]
fn a_removal_takes_logs_and_sandbox_and_needs_force_for_a_live_container() {
    let rig = Rig::new();
    let server = rig.serve(&[]);
    let status = server.launch_script("job", "touch file; echo ready; sleep 600", json!({}));
    server
        .on("DELETE", "job", NONE)
        .fails(409, "wrong_state", "stop it first");
    assert_eq!(server.status("job")["state"], "running");
    server.on("DELETE", "job?force=true", NONE).is(204);
    server.on("GET", "job", NONE).is(404);
    assert!(!std::fs::exists(status["stdout_path"].as_str().unwrap()).unwrap());
    assert_eq!(rig.shell("find dir -name file").ok(), "");
    let expected = ["created", "started", "finished", "removed"];
    assert_eq!(types(&server.events("oldest"), "job"), expected);
}

#[test]
fn a_list_is_filtered_and_paged_over_live_and_finished_containers() {
    let rig = Rig::new();
    let server = rig.serve(&[]);
    for (id, team, live) in [
        ("d", "x", true),
        ("b", "y=1 &", true),
        ("c", "x", false),
        ("a", "y", false),
    ] {
        let mut spec = if live { sleeper() } else { sh("true") };
        spec["labels"] = json!({"team": team, id: ""});
        let wait = if live { "running" } else { "finished" };
        server.on("PUT", &format!("{id}?wait={wait}"), spec).is(201);
    }
    for (query, ids) in [
        ("state=&label=&limit=&after=", "abcd"),
        ("state=running", "bd"),
        ("state=finished", "ac"),
        ("state=queued,running&state=destroying", "bd"),
        ("label=team=x", "cd"),
        ("label=team%3Dy%3D1+%26", "b"),
        ("label=team=x&label=c", "c"),
        ("label=team=x&state=running&limit=1", "d"),
        ("after=b", "cd"),
    ] {
        assert_eq!(server.ids(query).concat(), ids, "{query}");
    }
    assert_eq!(server.get("/v1/containers?limit=3").is(200)["next"], "c");
    assert_eq!(
        server.get("/v1/containers?limit=2&after=b").is(200)["next"],
        NONE
    );
    for query in ["state=runing", "limit=0", "labels=a", "after=.."] {
        let name = query.split('=').next().unwrap();
        (server.get(&format!("/v1/containers?{query}"))).fails(400, "invalid_request", name);
    }
}

#[test]
fn the_containers_of_a_batch_are_seen_and_not_touched() {
    let rig = Rig::new();
    let (mut server, shared) = (rig.serve(&["--retain-count", "0"]), Shared::new(&rig));
    let mut spec = shared.spec(&format!("echo ready; {}; exit 4", Shared::WAIT));
    spec["id"] = json!("theirs");
    let batch = rig.sortie(&["batch", &rig.batch_file(&[spec])]).start();
    wait_until("its start", || server.ids("state=running") == ["theirs"]);
    server.kill_all();
    server.start();
    (server.on("POST", "theirs/stop", NONE)).fails(409, "wrong_state", "sortie batch");
    server.on("PUT", "theirs", sleeper()).is(409);
    let logs = server.stream("/v1/containers/theirs/logs?follow=true");
    shared.release();
    assert_eq!(server.wait("theirs")["exit_code"], 4);
    assert_eq!(logs.finish().unwrap().body, "ready\n");
    assert_eq!(batch.finish().json()["exit_code"], 4);

    server.kill_front();
    server.start();
    server.on("PUT", "ours?wait=finished", sh("true")).is(201);
    wait_until("retention", || server.ids("") == ["theirs"]);
    assert_eq!(types(&server.events("oldest"), "theirs"), [""; 0]);
}
