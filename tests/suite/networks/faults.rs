//! Plugins and configurations that go wrong.

use std::fs;

use super::{Cni, released};
use crate::harness::*;

#[test]
fn a_bad_plugin_fails_the_start_and_what_was_added_is_deleted() {
    let reply = r#"echo '{"code": 999, "msg": "no lease", "details": "pool is empty"}'; exit 1"#;
    let cases = [
        (reply, "no lease; pool is empty"),
        ("printf 'two\\nlines' >&2; exit 3", "exit code 3: two lines"),
        ("kill -SEGV $$", "killed by signal 11"),
        ("echo '<html>'; exit", "not a CNI result: \"<html>\""),
        (
            "head -c 100000000 /dev/zero",
            "printed more than 1048576 bytes",
        ),
    ];
    for (script, words) in cases {
        let rig = Rig::new();
        let cni = Cni::new(&rig);
        cni.network("net", &["good", "bad", "never"]);
        cni.on("bad.ADD", script);
        let ran = rig.run(&cni.flags(&["--network", "net", "true"]));
        ran.fails(125, words);
        ran.fails(125, "isolating: CNI plugin bad (ADD): ");
        assert_has(
            &ran.status,
            json!({"outcome": "start_failed", "state": "finished"}),
        );
        assert_eq!(
            cni.history(),
            ["ADD good", "ADD bad", "DEL bad", "DEL good"]
        );
    }
}

const TRY_LATER: &str = r#"echo '{"code": 11, "msg": "starting up"}'; exit 1"#;

#[test]
fn a_plugin_that_says_try_again_later_is_asked_again_after_a_del() {
    let rig = Rig::new();
    let cni = Cni::new(&rig);
    cni.network("net", &["good", "late"]);
    cni.on("late.ADD", &format!("rm $home/late.ADD; {TRY_LATER}"));
    rig.run(&cni.flags(&["--network", "net", "true"])).ok();
    let added = ["ADD good", "ADD late", "DEL late", "ADD late"];
    assert_eq!(cni.history()[..4], added);

    cni.on("late.ADD", TRY_LATER);
    let ran = rig.run(&cni.flags(&["--cni-timeout=1s", "--network", "net", "true"]));
    ran.fails(125, "CNI plugin late (ADD): starting up");
}

#[test]
fn a_plugin_that_hangs_is_killed_with_its_children_before_del() {
    let rig = Rig::new();
    let cni = Cni::new(&rig);
    cni.network("net", &["slow"]);
    cni.on(
        "slow.ADD",
        "exec 9> $home/held; flock 9; setsid sleep 600 & sleep 600",
    );
    cni.on(
        "slow.DEL",
        "flock -n $home/held true || echo > $home/overlap",
    );
    let timeout = format!("--cni-timeout={}ms", rounds(1000, 5000));
    let ran = rig.run(&cni.flags(&[&timeout, "--network", "net", "true"]));
    ran.fails(125, "CNI plugin slow (ADD): no answer within ");
    assert_eq!(cni.history()[..2], ["ADD slow", "DEL slow"]);
    assert!(!std::fs::exists(rig.path("cni/overlap")).unwrap());
}

#[test]
fn what_is_missing_is_named_before_anything_is_added() {
    let rig = Rig::new();
    let cni = Cni::new(&rig);
    let plugins = [cni.plugin("good"), json!({"type": "absent"})];
    cni.configure(json!({"cniVersion": "1.0.0", "name": "half", "plugins": plugins}));
    cni.network("plain", &["good"]);
    let cases = [
        (json!({"network": "half"}), "CNI plugin absent is not in"),
        (json!({"network": "hafl"}), "there are: \"half\", \"plain\""),
        (
            json!({"network": "plain", "network_args": {"mac": ""}}),
            "argument \"mac\"",
        ),
    ];
    for (mut spec, words) in cases {
        spec["command"] = json!(["true"]);
        let status = rig.batch(&cni.flags(&[]), &[spec]).remove(0);
        assert_eq!(status["outcome"], "start_failed");
        assert!(
            status["error"]["message"].as_str().unwrap().contains(words),
            "{status}"
        );
    }
    assert!(cni.calls().is_empty());
}

#[test]
fn a_lack_of_descriptors_hides_no_network_and_no_plugin() {
    needs!("strace");
    let rig = Rig::new();
    let cni = Cni::new(&rig);
    // This file replaces the built-in network.
    cni.network("bridge", &["first"]);
    rig.mkdir("cni/conf/bridge");
    rig.write("cni/conf/bridge/a.conf", cni.plugin("added").to_string());
    let run = format!(
        "sortie run {} --network bridge true",
        cni.flags(&[]).join(" ")
    );
    for hidden in ["", "/bridge.conflist", "/bridge", "/bridge/a.conf"] {
        let path = rig.path(&format!("cni/conf{hidden}"));
        rig.shell(&format!("{OUT_OF_DESCRIPTORS} -P {path} {run}"))
            .fails(125, &format!("{path:?}: too many open files"));
    }
    assert!(cni.calls().is_empty());
    rig.shell(&run).ok();
    assert_eq!(cni.history()[..2], ["ADD first", "ADD added"]);
}

#[test]
fn a_failed_del_is_shown_and_retried() {
    let rig = Rig::new();
    let cni = Cni::new(&rig);
    cni.network("net", &["only"]);
    cni.on("only.DEL", "echo daemon is down >&2; exit 1");
    let server = rig.serve(&cni.flags(&["--engines", "1"]));
    server.launch("job", json!({"command": ["false"], "network": "net"}));
    let blocked = wait_for("the error in blocked_on", || {
        Some(server.status("job")).filter(|it| it["blocked_on"]["error"].is_string())
    });
    assert_has(&blocked, json!({"state": "destroying", "exit_code": 1}));
    assert!(
        blocked["blocked_on"].to_string().contains("daemon is down"),
        "{blocked}"
    );
    cni.on("only.DEL", "");
    wait_until("the end", || server.status("job")["state"] == "finished");
    assert_has(
        &server.status("job"),
        json!({"outcome": "exited", "blocked_on": null}),
    );
    cni.assert_released();
}

#[test]
fn a_configuration_that_a_real_plugin_rejects_does_not_stick() {
    if !super::has_plugins() {
        return;
    }
    let rig = Rig::new();
    let cni = Cni::new(&rig);
    let ipam = json!({"type": "host-local", "subnet": "10.1.2.3/8", "dataDir": rig.path("leases")});
    for version in ["1.0.0", "1.1.0"] {
        let plugins = [json!({"type": "ptp", "ipam": ipam})];
        cni.configure(json!({"cniVersion": version, "name": "net", "plugins": plugins}));
        let ran = rig.run(&cni.flags(&["--network", "net", "true"]));
        assert_eq!(ran.status["state"], "finished", "{ran:?}");
        ran.fails(125, "CNI plugin ptp (ADD): ");
    }
}

/// The network `net` of one plugin, whose leases are in `leases/net`.
fn with_host_local<'a>(rig: &'a Rig, plugin: &str) -> Cni<'a> {
    let cni = Cni::new(rig);
    let mut plugin = cni.plugin(plugin);
    plugin["ipam"] = json!({"type": "host-local", "dataDir": rig.path("leases")});
    cni.configure(json!({"cniVersion": "1.0.0", "name": "net", "plugins": [plugin]}));
    cni
}

#[test]
fn a_lease_that_a_killed_plugin_left_blank_is_freed() {
    let rig = Rig::new();
    let cni = with_host_local(&rig, "killed");
    rig.write("leases/net/lock", "");
    rig.write("leases/net/192.0.2.6", "another\r\neth0");
    let script = "cd $home/../leases/net; touch 192.0.2.7 2001:db8::7; kill -9 $$";
    cni.on("killed.ADD", script);
    rig.run(&cni.flags(&["--network", "net", "true"]))
        .fails(125, "killed by signal 9");
    assert_eq!(rig.shell("ls leases/net").ok(), "192.0.2.6\nlock\n");
}

#[test]
fn a_lease_that_a_live_plugin_is_about_to_write_is_kept() {
    let rig = Rig::new();
    let cni = with_host_local(&rig, "quick");
    let lock = fs::File::open(rig.write("leases/net/lock", "")).unwrap();
    lock.lock().unwrap();
    let lease = rig.write("leases/net/192.0.2.6", "");
    rig.run(&cni.flags(&["--network", "net", "true"])).exits(0);
    assert!(fs::exists(lease).unwrap());
}

#[test]
fn launches_that_hang_hold_up_no_other_network_and_can_be_stopped() {
    let rig = Rig::new();
    let cni = Cni::new(&rig);
    cni.network("stuck", &["mute"]);
    cni.network("fine", &["quick"]);
    cni.on("mute.ADD", "exec sleep 600");
    cni.on("mute.DEL", "until [ -e $home/cured ]; do sleep 0.1; done");
    let server = rig.serve(&cni.flags(&["--cni-timeout", "10m"]));
    let ids: Vec<_> = (0..rounds(100, 3)).map(|it| format!("hung-{it}")).collect();
    for id in &ids {
        let spec = json!({"command": ["true"], "network": "stuck"});
        server.on("PUT", id, spec).is(201);
    }
    wait_until("ls to name the plugin of each", || {
        let table = rig.sortie(&["ls"]).finish().ok();
        table.matches("CNI plugin mute (ADD)").count() == ids.len()
    });
    assert!(
        server.status(&ids[0])["blocked_on"]["seconds"]
            .as_f64()
            .unwrap()
            > 0.0
    );
    for network in ["fine", "none"] {
        server.launch(network, json!({"command": ["true"], "network": network}));
        assert_has(
            &released(&server, network),
            json!({"exit_code": 0, "state": "finished"}),
        );
    }

    for id in &ids {
        let reply = server.on("POST", &format!("{id}/stop"), Value::Null);
        assert!(reply.code < 300, "{reply:?}");
    }
    for id in &ids {
        assert_eq!(server.wait(id)["outcome"], "stopped");
    }
    let step = json!({"step": "CNI plugin mute (DEL)", "overdue": true});
    // One that was stopped before its turn at ADD has nothing to delete.
    let is_delete = |call: &Value| call["plugin"] == "mute" && call["command"] == "DEL";
    let deleting = cni.calls().into_iter().find(is_delete).unwrap();
    let container = deleting["container"].as_str().unwrap();
    let (id, _suffix) = container.rsplit_once('-').unwrap();
    assert_has(
        &server.status(id),
        json!({"state": "destroying", "blocked_on": step}),
    );
    rig.write("cni/cured", "");
    wait_until("the last DEL", || server.ids("state=destroying").is_empty());
    cni.assert_released();
}

/// In a user namespace ADD is part of the spawn, so a plugin can hold the container in `starting`.
#[test]
fn a_signal_during_the_spawn_reaches_the_command() {
    let rig = Rig::new();
    let cni = Cni::new(&rig);
    cni.network("net", &["slow"]);
    cni.on("slow.ADD", "until [ -e $home/go ]; do sleep 0.1; done");
    let server = rig.serve(&cni.flags(&[]));
    let map = json!([{"container": 0, "host": 100000, "size": 2000}]);
    let spec = json!({
        "command": ["sleep", "600"], "rootfs": rig.rootfs(), "network": "net",
        "userns": {"uid_map": map, "gid_map": map}, "cap_add": ["NET_ADMIN"],
    });
    server.on("PUT", "job", spec).is(201);
    wait_until("the ADD", || !cni.calls().is_empty());
    assert_eq!(server.status("job")["state"], "starting");
    let signal = json!({"signal": "USR1"});
    server.on("POST", "job/kill", signal).is(200);
    rig.write("cni/go", "");
    assert_has(
        &released(&server, "job"),
        json!({"outcome": "signaled", "signal": 10}),
    );
}
