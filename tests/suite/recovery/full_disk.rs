//! A full disk, alone and together with the death of an engine.

use super::*;

/// Gives the rig a directory that [`fill`] can fill.
fn on_a_small_disk() -> Rig {
    let rig = Rig::new();
    rig.tmpfs(&rig.dir, "size=2m");
    rig
}

fn fill(rig: &Rig) {
    rig.shell("cat /dev/zero >dir/filler")
        .fails(1, "No space left");
}

/// On a full disk, launches until the journal has only its reserve left.
fn exhaust_the_journal(server: &Server) {
    let refusal = |number| {
        let reply = server.on("PUT", &format!("last-{number}"), sleeper());
        reply.code == 507
    };
    assert!((0..100).any(refusal));
}

fn free(rig: &Rig) {
    fs::remove_file(format!("{}/filler", rig.dir)).unwrap();
}

#[test]
fn a_full_disk_refuses_launches_and_harms_no_container() {
    let rig = on_a_small_disk();
    let (mut server, shared) = (rig.serve(&ONE_ENGINE), Shared::new(&rig));
    let stays = server.launch("stays", sleeper());
    let ends = server.launch("ends", on_release(&shared, "exit 3", json!({})));
    let mut events = server.stream("/v1/events");
    fill(&rig);

    let mut large = sleeper();
    large["env"] = json!({"LARGE": "x".repeat(20_000)});
    (server.on("PUT", "refused", large.clone())).fails(507, "storage_full", "no space left");
    server.on("GET", "refused", NONE).is(404);
    server.on("PUT", "stays", sleeper()).is(200);
    shared.release();
    wait_for_exit(&ends);
    assert_eq!(
        server.on("GET", "ends/wait?until=outcome", NONE).is(200)["exit_code"],
        3
    );
    while events.json()["status"]["exit_code"] != 3 {}
    server.kill_front();
    server.start();
    assert_has(
        &server.status("stays"),
        json!({"state": "running", "pid": stays["pid"]}),
    );
    server.kill_engines();
    assert_has(
        &server.status("stays"),
        json!({"state": "running", "pid": stays["pid"]}),
    );

    free(&rig);
    wait_until("its result", || {
        server.status("ends")["state"] == "finished"
    });
    assert_eq!(server.status("ends")["exit_code"], 3);
    server.launch("refused", large);
}

#[test]
fn why_a_container_was_ended_on_a_full_disk_survives_its_engine() {
    let rig = on_a_small_disk();
    let (server, shared) = (rig.serve(&ONE_ENGINE), Shared::new(&rig));
    // Enough of them to outgrow what is left of the journal's last block.
    let ids = |kind: &str| [0, 1, 2, 3].map(|number| format!("{kind}-{number}"));
    let deaf = "trap '' TERM; echo ready; sleep 600";
    for id in ids("stopped") {
        server.launch_script(&id, deaf, json!({"stop_grace": "1h"}));
    }
    let limit = json!({"limits": {"cpu_time": "2s"}});
    let spinner = on_release(&shared, "while :; do :; done", limit);
    let spinner = server.launch("spinner", spinner);
    fill(&rig);
    exhaust_the_journal(&server);
    for id in ids("stopped") {
        server.on("POST", &format!("{id}/stop"), NONE).is(200);
    }
    shared.release();
    wait_for_exit(&spinner);

    server.kill_engines();
    free(&rig);
    for id in ids("stopped") {
        let stopping = json!({"state": "destroying", "stopped_by": "client"});
        assert_has(&server.status(&id), stopping);
        server.on("POST", &format!("{id}/kill"), NONE).is(200);
        assert_eq!(server.wait(&id)["outcome"], "stopped");
    }
    assert_eq!(server.wait("spinner")["outcome"], "cpu_time_exceeded");
}
