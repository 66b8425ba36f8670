use rustix::process::Signal;

use super::*;
use crate::server::Api;

fn states(api: &Api) -> Vec<String> {
    let describe = |it: &Value| format!("{} {}", it["state"].as_str().unwrap(), it["containers"]);
    let mut states: Vec<_> = api.engines().iter().map(describe).collect();
    states.sort();
    states
}

#[test]
fn after_an_upgrade_old_engines_serve_their_containers_and_new_ones_the_rest() {
    let rig = Rig::new();
    let program = rig.path("sortie");
    let install = || {
        rig.command("install")
            .args([SORTIE, &program])
            .finish()
            .ok()
    };
    install();
    let mut command = rig.command(&program);
    command.args(["serve", "--engines", "1"]);
    let (mut server, shared) = (rig.serve_with(command), Shared::new(&rig));
    server.launch("old", on_release(&shared, "seq 1000; exit 3", json!({})));
    let old_engine = server.engine_pids()[0];

    install();
    server.end_front(Signal::TERM).ok();
    server.start();
    server.launch("new", sleeper());
    let child = json!({"command": ["sleep", "600"], "parent": "old"});
    assert_eq!(server.launch("child", child)["state"], "running");
    assert_eq!(states(&server), ["retiring 2", "serving 1"]);
    assert!(server.engine_pids().contains(&old_engine));

    shared.release();
    assert_has(
        &server.wait("old"),
        json!({"exit_code": 3, "output_complete": true}),
    );
    assert_eq!(server.log("old"), format!("ready\n{}", numbers(1000)));
    wait_until("the old engine to end", || states(&server) == ["serving 1"]);
    wait_until("its process to end", || !is_alive(old_engine));
}

#[test]
fn a_front_whose_binary_was_replaced_still_replaces_its_engines() {
    let rig = Rig::new();
    let program = rig.path("sortie");
    rig.command("install")
        .args([SORTIE, &program])
        .finish()
        .ok();
    let mut command = rig.command(&program);
    command.args(["serve", "--engines", "1"]);
    let server = rig.serve_with(command);
    server.launch("job", sleeper());
    fs::remove_file(&program).unwrap();
    server.kill_engines();
    server.launch("next", sleeper());
    assert_eq!(states(&server), ["serving 2"]);
}

#[test]
fn a_restart_with_other_settings_retires_the_engines_of_the_old_ones() {
    let rig = Rig::new();
    let mut server = rig.serve(&["--engines", "1"]);
    server.launch("old", sleeper());
    server.kill_front();
    server.command.arg("--no-recycle");
    server.start();
    for id in ["a", "b"] {
        let status = server.on("PUT", &format!("{id}?wait=finished"), sh("true"));
        assert_eq!(status.is(201)["recycled"], json!([]));
    }
    assert_eq!(states(&server), ["retiring 1", "serving 0"]);
}
