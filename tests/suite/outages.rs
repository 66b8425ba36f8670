//! The outages of other launchers that began in networks and ports, each played against sortie.

use crate::{
    harness::*,
    networks::{Cni, has_plugins},
    ports::{EAGER, await_a_check, payload_mounts, tenant},
};

/// MESOS-9334: an OOM wait was closed under its cancel, which then hit a plugin's pipe.
#[test]
fn cni_containers_start_while_memory_limited_ones_exit() {
    if !has_plugins() {
        return;
    }
    let rig = Rig::new();
    let cni = Cni::new(&rig);
    let plugins = [json!({"type": "loopback"})];
    cni.configure(json!({"cniVersion": "1.0.0", "name": "net", "plugins": plugins}));
    let spec = |index| match index % 3 {
        0 => json!({"command": ["true"], "network": "net"}),
        _ => json!({"command": ["true"], "limits": {"memory": "32m"}}),
    };
    let specs: Vec<_> = (0..rounds(300, 9)).map(spec).collect();
    for status in rig.batch(&cni.flags(&["-j", "24"]), &specs) {
        assert_has(&status, json!({"state": "finished", "exit_code": 0}));
    }
}

/// MESOS-9334: destroy waited for an isolation that never ended.
#[test]
fn stop_ends_a_container_whose_plugin_hangs() {
    let rig = Rig::new();
    let cni = Cni::new(&rig);
    cni.network("net", &["mute"]);
    cni.on("mute.ADD", "trap '' TERM; sleep 600");
    let server = rig.serve(&cni.flags(&["--engines", "1", "--cni-timeout", "10m"]));
    (server.on("PUT", "job", json!({"command": ["true"], "network": "net"}))).is(201);
    wait_until("the ADD", || !cni.calls().is_empty());
    rig.sortie(&["stop", "job"]).finish().ok();
    wait_until("the end", || server.status("job")["state"] == "finished");
    assert_has(
        &server.status("job"),
        json!({"outcome": "stopped", "pid": null}),
    );
    assert_eq!(cni.history(), ["ADD mute", "DEL mute"]);
}

/// MESOS-9151: a container inherited the pipe of a plugin, which so never reached its end.
#[test]
fn in_a_storm_of_plugins_each_container_has_only_its_three_streams() {
    let rig = Rig::new();
    let cni = Cni::new(&rig);
    cni.network("net", &["only"]);
    let spec = |index: usize| {
        json!({
            "command": ["/payload", "fds"], "init": index.is_multiple_of(3),
            "network": if index.is_multiple_of(2) { "net" } else { "none" },
            "mounts": payload_mounts(),
        })
    };
    let specs: Vec<_> = (0..rounds(150, 6)).map(spec).collect();
    let (flags, file) = (cni.flags(&[]).join(" "), rig.batch_file(&specs));
    let inheriting = format!("sortie batch -j 32 {flags} {file} 3</dev/zero 9>inherited 200<.");
    let statuses = rig.shell(&inheriting).json_lines();
    assert_eq!(statuses.len(), specs.len());
    for status in statuses {
        assert_eq!(log(&status, "stdout"), "0 1 2\n", "{status}");
    }
}

/// MESOS-9151, from the plugin's side.
#[test]
fn a_plugin_that_leaves_a_child_on_its_stdout_completes() {
    let rig = Rig::new();
    let cni = Cni::new(&rig);
    cni.network("net", &["only"]);
    cni.on("only.ADD", "setsid sleep 600 &");
    cni.on("only.DEL", "setsid sleep 600 &");
    let flags = ["--cni-timeout", "10m", "--network", "net", "echo", "up"];
    assert_eq!(rig.run(&cni.flags(&flags)).ok(), "up\n");
}

/// MESOS-8440: a recovered container was checked before its ports were known again.
#[test]
fn restarts_never_turn_an_allocated_port_into_a_violation() {
    let rig = Rig::new();
    let mut server = rig.serve(&EAGER);
    server.launch("first", tenant(json!([3100]), "listen 0.0.0.0:3100"));
    let mut late = tenant(json!([]), "listen 0.0.0.0:3200");
    let gated = format!(
        "until [ -e go ]; do sleep 0.02; done; {}",
        late["command"][2].as_str().unwrap()
    );
    late["command"][2] = gated.into();
    let open_gate = |status: Value| {
        std::fs::write(
            format!("{}/go", status["sandbox_path"].as_str().unwrap()),
            "",
        )
        .unwrap()
    };
    let updated = server.launch("updated", late.clone());
    late["command"][2] = late["command"][2]
        .as_str()
        .unwrap()
        .replace("3200", "3300")
        .into();
    let outside = server.launch("outside", late);
    server
        .on("PATCH", "updated", json!({"ports": [3200]}))
        .is(200);
    server.kill_all();
    open_gate(updated);
    server.start();
    server.wait_for_log("updated", "ready");
    for _ in 0..rounds(5, 1) {
        server.kill_all();
        server.start();
        await_a_check(&server);
    }
    server.kill_all();
    open_gate(outside);
    server.start();
    assert_eq!(server.wait("outside")["port_violations"][0]["port"], 3300);
    for id in ["first", "updated"] {
        assert_has(
            &server.status(id),
            json!({"state": "running", "port_violations": []}),
        );
    }
}
