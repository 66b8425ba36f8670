//! Containers with a parent, and pausing.

use std::fs;

use crate::{harness::*, networks::Cni, ports::payload_mounts, server::Server};

const NAMESPACES: &str = "cd /proc/self/ns; readlink net ipc pid mnt";

fn child(parent: &str, script: &str) -> Value {
    json!({"parent": parent, "command": ["sh", "-c", script]})
}

fn sleeper(parent: &str) -> Value {
    child(parent, "exec sleep 600")
}

#[track_caller]
fn stop(server: &Server, id: &str) -> Value {
    server.on("POST", &format!("{id}/stop"), Value::Null);
    server.wait(id)
}

#[track_caller]
fn output(server: &Server, id: &str, spec: Value) -> String {
    server.launch(id, spec);
    let status = server.wait(id);
    assert_eq!(status["exit_code"], 0, "{status}");
    server.log(id)
}

#[test]
fn a_child_shares_network_ipc_and_a_volume_with_its_parent() {
    let rig = Rig::new();
    let cni = Cni::new(&rig);
    cni.network("net", &["only"]);
    let server = rig.serve(&cni.flags(&[]));
    let script = format!(
        "mkdir data; echo hi > data/note; ln -s /etc out; {NAMESPACES}; echo ready; exec sleep 600"
    );
    server.launch_script("top", &script, json!({"network": "net"}));
    let (above, below) = (
        server.log("top"),
        output(&server, "kid", child("top", NAMESPACES)),
    );
    let same: Vec<_> = above
        .lines()
        .zip(below.lines())
        .map(|(a, b)| a == b)
        .collect();
    assert_eq!(same, [true, true, false, false]);

    let mut reader = child("top", "cat /data/note; grep -c 192.0.2.7 /etc/hosts");
    reader["mounts"] = json!([{"from": "parent", "source": "data", "target": "/data"}]);
    assert_eq!(output(&server, "reader", reader.clone()), "hi\n1\n");
    reader["mounts"][0]["source"] = "out".into();
    server.launch("escaper", reader);
    assert_eq!(server.wait("escaper")["outcome"], "start_failed");
    assert_eq!(cni.history(), ["ADD only"]);
}

#[test]
fn a_child_lives_under_its_parents_limits() {
    let rig = Rig::new();
    let server = rig.serve(&[]);
    server.launch("pod", json!({"pod": true, "limits": {"memory": "32m"}}));
    let hog = json!({
        "parent": "pod", "command": ["/payload", "alloc", "64"], "limits": {"memory": "1g"},
        "mounts": payload_mounts(),
    });
    server.launch("hog", hog);
    let oom = json!({"scope": "parent", "limit_bytes": 32 << 20});
    assert_has(
        &server.wait("hog"),
        json!({"outcome": "out_of_memory", "oom": oom}),
    );
    assert_has(&stop(&server, "pod"), json!({"outcome": "stopped"}));
}

#[test]
fn thirty_two_levels_end_from_the_bottom_up() {
    let rig = Rig::new();
    let server = rig.serve(&[]);
    server.launch("0", json!({"pod": true}));
    for level in 1..=32 {
        let status = server.launch(&level.to_string(), sleeper(&(level - 1).to_string()));
        assert_eq!(status["state"], "running", "{status}");
    }
    let too_deep = server.on("PUT", "33?wait=finished", sleeper("32"));
    assert!(
        too_deep.code == 400 && too_deep.body.contains("32"),
        "{too_deep:?}"
    );

    let mut above = stop(&server, "0");
    assert_has(
        &above,
        json!({"outcome": "stopped", "stopped_by": "client"}),
    );
    for level in 1..=32 {
        let status = server.status(&level.to_string());
        let by = format!("parent:{}", level - 1);
        assert_has(&status, json!({"state": "finished", "stopped_by": by}));
        assert!(status["times"]["finished"].as_str() <= above["times"]["finished"].as_str());
        above = status;
    }
}

#[test]
fn any_end_of_an_essential_child_ends_the_pod_and_no_other_does() {
    let rig = Rig::new();
    let server = rig.serve(&[]);
    for (pod, command, outcome) in [("a", "true", "exited"), ("b", "absent", "start_failed")] {
        server.launch(pod, json!({"pod": true}));
        output(&server, &format!("{pod}-brief"), child(pod, "true"));
        let (side, main) = (format!("{pod}-side"), format!("{pod}-main"));
        assert_eq!(server.launch(&side, sleeper(pod))["state"], "running");
        server.launch(
            &main,
            json!({"parent": pod, "essential": true, "command": [command]}),
        );
        let by = format!("child:{main}");
        assert_has(
            &server.wait(pod),
            json!({"outcome": "stopped", "stopped_by": by}),
        );
        assert_eq!(server.status(&main)["outcome"], outcome);
        assert_eq!(server.status(&side)["stopped_by"], format!("parent:{pod}"));
    }
}

#[test]
fn a_parent_that_exits_takes_its_children_and_gets_no_more() {
    let rig = Rig::new();
    let server = rig.serve(&[]);
    server.launch_script(
        "top",
        "trap 'exit 3' USR1; echo ready; sleep 600 & wait",
        json!({}),
    );
    server.launch("kid", sleeper("top"));
    server.on("POST", "top/kill", json!({"signal": "USR1"}));
    assert_has(
        &server.wait("top"),
        json!({"outcome": "exited", "exit_code": 3}),
    );
    assert_has(
        &server.status("kid"),
        json!({"state": "finished", "stopped_by": "parent:top"}),
    );
    for parent in ["top", "nobody"] {
        let refused = server.on("PUT", "late", sleeper(parent)).is(409);
        assert_eq!(refused["error"]["code"], "parent_not_running");
    }
}

#[test]
fn a_child_waits_for_a_starting_parent_and_shares_its_fate() {
    let rig = Rig::new();
    let cni = Cni::new(&rig);
    cni.network("net", &["slow"]);
    cni.on(
        "slow.ADD",
        "until [ -e $home/go ]; do sleep 0.02; done; case $CNI_CONTAINERID in bad*) exit 1; esac",
    );
    let server = rig.serve(&cni.flags(&[]));
    for pod in ["good", "bad"] {
        server
            .on("PUT", pod, json!({"pod": true, "network": "net"}))
            .is(201);
        let kid = server.on("PUT", &format!("{pod}-kid"), child(pod, "true"));
        assert_eq!(kid.is(201)["state"], "queued");
    }
    rig.write("cni/go", "");
    assert_eq!(server.wait("good-kid")["exit_code"], 0);
    assert_has(
        &server.wait("bad-kid"),
        json!({"pid": null, "state": "finished"}),
    );
    assert_eq!(server.wait("bad")["outcome"], "start_failed");
}

#[test]
fn a_pod_is_recovered_whole() {
    let rig = Rig::new();
    let mut server = rig.serve(&[]);
    server.launch("pod", json!({"pod": true}));
    server.launch_script(
        "mid",
        &format!("{NAMESPACES}; echo ready; exec sleep 600"),
        json!({"parent": "pod"}),
    );
    let mut leaf = sleeper("mid");
    leaf["essential"] = true.into();
    server.launch("leaf", leaf);
    server.kill_all();
    server.start();
    assert_eq!(server.ids("state=running").len(), 3);
    let late = output(&server, "late", child("pod", NAMESPACES));
    assert!(late.lines().take(2).eq(server.log("mid").lines().take(2)));
    stop(&server, "leaf");
    assert_eq!(server.wait("mid")["stopped_by"], "child:leaf");
    assert_eq!(stop(&server, "pod")["state"], "finished");
}

#[test]
fn what_ended_while_no_engine_ran_still_ends_the_rest_of_its_pod() {
    let rig = Rig::new();
    let mut server = rig.serve(&[]);
    let mut victims = Vec::new();
    for (pod, victim) in [("a", 0), ("b", 1)] {
        let mut main = sleeper(pod);
        main["essential"] = true.into();
        let members = [
            server.launch(pod, json!({"pod": true})),
            server.launch(&format!("{pod}-main"), main),
            server.launch(&format!("{pod}-side"), sleeper(pod)),
        ];
        victims.push(members[victim]["pid"].as_i64().unwrap() as i32);
    }
    server.kill_all();
    victims.into_iter().for_each(crate::server::kill_and_wait);
    server.start();
    assert_eq!(server.wait("a-side")["stopped_by"], "parent:a");
    assert_eq!(server.wait("b")["stopped_by"], "child:b-main");
    wait_until("the end of all", || server.ids("state=finished").len() == 6);
}

#[test]
fn a_batch_runs_a_pod() {
    let rig = Rig::new();
    let mut main = child("pod", "until busybox nc 127.0.0.1 80; do sleep 0.02; done");
    main["essential"] = true.into();
    let side = json!({
        "parent": "pod", "command": ["/payload", "listen", "127.0.0.1:80", "sleep", "600"],
        "mounts": payload_mounts(),
    });
    let statuses = rig.batch(
        &["-j", "8"],
        &[json!({"id": "pod", "pod": true}), side, main],
    );
    assert_eq!(log(&statuses[2], "stdout"), "hello\n");
    assert_eq!(statuses[1]["stopped_by"], "parent:pod");
}

/// Waits until the container's command is frozen, or thawed.
#[track_caller]
fn assert_frozen(status: &Value, frozen: bool) {
    let cgroups = fs::read_to_string(format!("/proc/{}/cgroup", status["pid"])).unwrap();
    let path_in = |hierarchy| {
        cgroups
            .lines()
            .find_map(|it| Some(it.split_once(hierarchy)?.1))
    };
    let state = match path_in(":freezer:") {
        Some(path) => format!("/sys/fs/cgroup/freezer{path}/freezer.state"),
        None if cgroup_v2() => format!("/sys/fs/cgroup{}/cgroup.events", path_in("0::").unwrap()),
        None => format!(
            "/sys/fs/cgroup/unified{}/cgroup.events",
            path_in("0::").unwrap()
        ),
    };
    let state = fs::read_to_string(state).unwrap();
    assert_eq!(
        state.contains("FROZEN") || state.contains("frozen 1"),
        frozen,
        "{state}"
    );
}

#[test]
fn pause_freezes_a_pod_until_resume_and_across_recovery() {
    let rig = Rig::new();
    let mut server = rig.serve(&[]);
    server.launch("pod", json!({"pod": true}));
    let script = "echo ready; until [ -e go ]; do sleep 0.02; done; echo went";
    let kid = server.launch_script("kid", script, json!({"parent": "pod"}));
    for _ in 0..2 {
        rig.sortie(&["pause", "pod"]).finish().ok();
    }
    assert_frozen(&kid, true);
    fs::write(format!("{}/go", kid["sandbox_path"].as_str().unwrap()), "").unwrap();
    for id in ["pod", "kid"] {
        rig.sortie(&["exec", id, "true"])
            .finish()
            .fails(125, "paused");
    }
    (server.on("PUT", "late", sleeper("kid"))).fails(409, "parent_not_running", "pod is paused");
    server.kill_all();
    server.start();
    assert_has(
        &server.status("pod"),
        json!({"state": "running", "paused": true}),
    );
    assert_frozen(&kid, true);
    assert_eq!(server.log("kid"), "ready\n");
    rig.sortie(&["resume", "pod"]).finish().ok();
    assert_eq!(server.wait("kid")["exit_code"], 0);
    assert_eq!(server.status("pod")["paused"], false);
}

#[test]
fn a_paused_pod_and_its_child_can_each_be_stopped() {
    let rig = Rig::new();
    let server = rig.serve(&[]);
    server.launch("pod", json!({"pod": true}));
    let mut spec = sleeper("pod");
    spec["stop_grace"] = "100ms".into();
    let [_, second] = ["first", "second"].map(|id| server.launch(id, spec.clone()));
    server.on("POST", "pod/pause", Value::Null).is(200);
    assert_eq!(stop(&server, "first")["outcome"], "stopped");
    assert_frozen(&second, true);
    assert_has(
        &stop(&server, "pod"),
        json!({"outcome": "stopped", "state": "finished"}),
    );
}

#[test]
fn a_child_of_a_paused_pod_can_be_killed() {
    let rig = Rig::new();
    let server = rig.serve(&[]);
    server.launch("pod", json!({"pod": true}));
    server.launch_script(
        "kid",
        "echo ready; exec sleep 600",
        json!({"parent": "pod"}),
    );
    server.on("POST", "pod/pause", Value::Null).is(200);
    server.on("POST", "kid/stop", json!({"grace": 0}));
    let end = json!({"state": "finished", "outcome": "stopped", "signal": 9});
    assert_has(&server.wait("kid"), end);
    assert_eq!(server.status("pod")["paused"], true);
}

#[test]
fn a_pod_is_not_paused_under_a_child_that_is_starting() {
    let rig = Rig::new();
    let server = rig.serve(&[]);
    let silent = std::net::TcpListener::bind("127.0.0.1:0").unwrap();
    let url = format!("http://{}/file", silent.local_addr().unwrap());
    server.launch("pod", json!({"pod": true}));
    let waiting = json!({"parent": "pod", "command": ["true"], "fetch": [{"url": url}]});
    server.on("PUT", "kid", waiting).is(201);
    server.on("POST", "pod/pause", Value::Null).is(409);
    assert_eq!(server.status("pod")["paused"], false);
}

#[test]
fn a_pod_reaps_what_an_exec_leaves_behind() {
    let rig = Rig::new();
    let server = rig.serve(&[]);
    server.launch("pod", json!({"pod": true}));
    rig.sortie(&["exec", "pod", "sh", "-c", "true & true & exec true"])
        .finish()
        .ok();
    wait_until("the orphans are reaped", || {
        server.on("GET", "pod/stats", Value::Null).is(200)["pids"] == 0
    });
}

#[test]
fn a_signal_that_the_init_cannot_pass_on_is_refused() {
    let rig = Rig::new();
    let server = rig.serve(&[]);
    server.launch("pod", json!({"pod": true}));
    let refused = server.on("POST", "pod/kill", json!({"signal": "STOP"}));
    refused.fails(400, "invalid_spec", "sortie pause");
}
