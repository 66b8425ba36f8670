//! Networks across the death of an engine, and of the host.

use rustix::process::Signal;

use super::{Cni, bridge, released};
use crate::{harness::*, server::kill_and_wait};

fn sleeper() -> Value {
    json!({"command": ["sleep", "600"], "network": "net"})
}

#[test]
fn a_live_container_gets_no_del_however_often_it_is_recovered() {
    let rig = Rig::new();
    let cni = Cni::new(&rig);
    cni.network("net", &["only"]);
    cni.on("only.ADD", "readlink $CNI_NETNS > $home/added");
    cni.on("only.DEL", "readlink $CNI_NETNS > $home/deleted");
    let mut server = rig.serve(&cni.flags(&["--engines", "1"]));
    server.launch("job", sleeper());
    for _ in 0..rounds(3, 1) {
        server.kill_all();
        server.start();
        let expected = json!({"state": "running", "addresses": ["192.0.2.7/24"]});
        assert_has(&server.status("job"), expected);
    }
    assert_eq!(cni.history(), ["ADD only"]);
    server.on("POST", "job/stop", Value::Null);
    released(&server, "job");
    assert_eq!(cni.history(), ["ADD only", "DEL only"]);
    rig.shell("cmp cni/added cni/deleted").ok();
}

/// The host's death is played by that of every process.
#[test]
fn del_runs_from_the_record_when_the_namespace_and_the_file_are_gone() {
    let rig = Rig::new();
    let cni = Cni::new(&rig);
    cni.network("net", &["only"]);
    let mut server = rig.serve(&cni.flags(&["--engines", "1"]));
    let pid = server.launch("job", sleeper())["pid"].as_i64().unwrap();
    server.kill_all();
    kill_and_wait(pid as i32);
    rig.shell("rm -r cni/conf/* /run/sortie-cni/*").ok();
    server.command = rig.sortie(&["serve"]);
    server.start();
    released(&server, "job");
    let request = json!({"name": "net", "prevResult": {"by": "only"}});
    let del = json!({"command": "DEL", "netns": "", "request": request});
    assert_has(&cni.calls()[1], del);
}

#[test]
fn an_add_that_outlives_its_engine_is_killed_before_del() {
    let rig = Rig::new();
    let cni = Cni::new(&rig);
    cni.network("net", &["only"]);
    let first_time = "rm $home/only.ADD; exec 9> $home/held; flock 9; echo > $home/hung; sleep 600";
    cni.on("only.ADD", first_time);
    cni.on(
        "only.DEL",
        "flock -n $home/held true || echo > $home/overlap",
    );
    let server = rig.serve(&cni.flags(&["--engines", "1"]));
    (server.on("PUT", "job", json!({"command": ["true"], "network": "net"}))).is(201);
    wait_until("the ADD", || std::fs::exists(rig.path("cni/hung")).unwrap());
    server.kill_engines();
    assert_has(
        &released(&server, "job"),
        json!({"state": "finished", "exit_code": 0}),
    );
    assert_eq!(
        cni.history(),
        ["ADD only", "DEL only", "ADD only", "DEL only"]
    );
    assert!(!std::fs::exists(rig.path("cni/overlap")).unwrap());
}

#[test]
fn a_published_port_survives_recovery_and_goes_with_a_lost_container() {
    let rig = Rig::new();
    let cni = Cni::new(&rig);
    let mut server = rig.serve(&["--engines", "1"]);
    let pid = server.launch("web", bridge::web(&["8080:80"]))["pid"].clone();
    server.wait_for_log("web", "ready");
    server.kill_all();
    bridge::assert_answers(&rig, "127.0.0.1:8080");
    server.start();
    assert_eq!(
        server.launch("twin", bridge::web(&["8080:80"]))["outcome"],
        "start_failed"
    );
    server.kill_all();
    kill_and_wait(pid.as_i64().unwrap() as i32);
    server.start();
    released(&server, "web");
    cni.assert_released();
}

#[test]
fn the_next_command_releases_the_network_of_a_killed_run() {
    let rig = Rig::new();
    let cni = Cni::new(&rig);
    cni.network("net", &["only"]);
    let script = ["--network", "net", "sh", "-c", "echo ready; sleep 600"];
    let run = rig.sortie(&["run"]).args(cni.flags(&script)).start();
    run.wait_for_stdout("ready");
    run.signal(Signal::KILL);
    run.finish();
    rig.run(&["true"]).ok();
    assert_eq!(cni.history(), ["ADD only", "DEL only"]);
}
