//! A path that never answers holds up only the container that names it.

use crate::harness::*;

#[test]
fn others_start_hit_their_limits_and_stop_beside_launches_that_hang_and_those_can_be_stopped() {
    let rig = Rig::new();
    let (server, hung) = (rig.serve(&["--engines", "1"]), rig.hung());
    let path = format!("{}/path", hung.path);
    let uses = [
        ("root", json!({"rootfs": path})),
        ("bundle", json!({"bundle": path})),
        (
            "bundles-root",
            json!({"bundle": rig.bundle(&["true"], |config| config["root"]["path"] = json!(path))}),
        ),
        (
            "volume",
            json!({"mounts": [{"source": path, "target": "/v"}]}),
        ),
        ("device", json!({"devices": [{"source": path}]})),
        ("stdin", json!({"stdin": {"path": path}})),
        ("seccomp", json!({"seccomp": path})),
        ("collect", json!({"collect": [{"path": "out", "to": path}]})),
    ];
    let mut stuck = Vec::new();
    for (name, mut spec) in uses {
        spec["command"] = json!(["touch", "out"]);
        // More than any pool of threads would have.
        for number in 0..5 {
            stuck.push(format!("{name}-{number}"));
            server
                .on("PUT", &stuck[stuck.len() - 1], spec.clone())
                .is(201);
        }
    }
    for id in &stuck {
        wait_until(&format!("{id} to be seen as blocked"), || {
            server.status(id)["blocked_on"].is_object()
        });
    }

    let rootfs = rig.rootfs();
    let greedy = ["dd", "if=/dev/zero", "of=/dev/null", "bs=100M", "count=1"];
    let collect = json!([{"path": "out", "to": rig.path("out")}]);
    let others = [
        (
            "exited",
            json!({"command": ["touch", "out"], "rootfs": rootfs, "stdin": {"path": rig.write("in", "")}, "collect": collect}),
        ),
        (
            "timed_out",
            json!({"command": ["sleep", "600"], "limits": {"time": 0.2}}),
        ),
        (
            "out_of_memory",
            json!({"command": greedy, "limits": {"memory": "20m"}}),
        ),
        (
            "disk_exceeded",
            json!({"command": ["sh", "-c", "head -c 9000000 /dev/zero >big; sleep 600"], "limits": {"disk": "1m"}}),
        ),
        ("stopped", json!({"command": ["sleep", "600"]})),
    ];
    for (outcome, spec) in others {
        server.launch(outcome, spec);
        if outcome == "stopped" {
            server.on("POST", "stopped/stop", Value::Null);
        }
        assert_has(
            &server.wait(outcome),
            json!({"outcome": outcome, "state": "finished", "error": null}),
        );
    }

    // A stop gives a copy its grace, and then lets it go on unwatched. Only a kill ends it.
    server.on("POST", "collect-0/stop", json!({"grace": 0.1}));
    assert_has(
        &server.wait("collect-0"),
        json!({"outcome": "exited", "blocked_on": {"overdue": true}}),
    );
    for id in &stuck {
        let grace = if id.starts_with("collect") { 0 } else { 2 };
        server.on("POST", &format!("{id}/stop"), json!({"grace": grace}));
        wait_until(&format!("{id} to finish"), || {
            server.status(id)["state"] == "finished"
        });
    }
    for id in &stuck {
        let expected = match id.starts_with("collect") {
            true => {
                json!({"outcome": "exited", "error": {"stage": "collecting"}, "state": "finished"})
            }
            false => json!({"outcome": "stopped", "state": "finished"}),
        };
        assert_has(&server.wait(id), expected);
    }
}

#[test]
fn hundreds_of_binds_that_hang_take_a_few_threads_and_hold_up_no_other_bind() {
    let rig = Rig::new();
    let mut server = rig.serve(&["--engines", "1"]);
    let hung = rig.hung();
    std::os::unix::fs::symlink("hung/below", rig.path("link")).unwrap();
    let bind = |source: String| json!({"command": ["true"], "mounts": [{"source": source, "target": "/v", "create": true}]});
    for number in 0..rounds(520, 40) {
        let source = match number % 2 {
            0 => format!("{}/{number}", hung.path),
            _ => rig.path(&format!("link/{number}")),
        };
        server.on("PUT", &number.to_string(), bind(source)).is(201);
    }
    let other = server.on("PUT", "other?wait=finished", bind(rig.path("fine")));
    assert_has(&other.is(201), json!({"outcome": "exited", "exit_code": 0}));
    let threads = std::fs::read_dir(format!("/proc/{}/task", server.engine_pids()[0]));
    let threads = threads.unwrap().count();
    assert!(threads < 40, "{threads} threads");
    server.shutdown();
}
