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

#[test]
fn stop_and_rm_work_on_a_disk_that_something_else_has_filled() {
    let rig = on_a_small_disk();
    let server = rig.serve(&ONE_ENGINE);
    let script = "head -c 90000 /dev/zero >file; echo ready; sleep 600";
    for id in ["stopped", "removed"] {
        server.launch_script(id, script, json!({}));
    }
    fill(&rig);
    exhaust_the_journal(&server);
    rig.shell("cat /dev/zero >>dir/filler")
        .fails(1, "No space left");
    rig.sortie(&["stop", "stopped"]).start().finish().ok();
    assert_has(
        &server.wait("stopped"),
        json!({"state": "finished", "outcome": "stopped"}),
    );
    rig.shell("cat /dev/zero >>dir/filler")
        .fails(1, "No space left");
    rig.sortie(&["rm", "--force", "removed"])
        .start()
        .finish()
        .ok();
    server.on("GET", "removed", NONE).is(404);
    rig.shell("head -c 20000 /dev/zero >>dir/filler").ok();
    free(&rig);
}

#[test]
fn the_container_that_keeps_writing_is_ended_before_the_disk_is_full() {
    let rig = Rig::new();
    rig.tmpfs(&rig.dir, "size=256m,nr_inodes=8000");
    let server = rig.serve(&["--engines", "2"]);
    let modest = "head -c 20000000 /dev/zero >file; echo ready; exec sleep 600";
    let mounts = json!([{"source": rig.mkdir("dir/volume"), "target": "/volume"}]);
    for id in ["modest-1", "modest-2"] {
        server.launch_script(id, modest, json!({"mounts": mounts}));
    }
    let chunk = "head -c 1000000 /dev/zero";
    let hogs = [
        (format!("while {chunk} >>/tmp/file; do :; done"), "bytes"),
        (
            format!("exec 3>/tmp/file; rm /tmp/file; while {chunk} >&3; do :; done"),
            "bytes",
        ),
        (format!("while {chunk}; do :; done"), "bytes"),
        (
            "cd /tmp; while i=$((i + 20)); touch $(seq $i $((i + 19))); do :; done".into(),
            "files",
        ),
        (format!("while {chunk}; do :; done >/volume/file"), "bytes"),
        (
            "cd /volume; while head -c 100000 /dev/zero >$((i += 1)); do :; done".into(),
            "bytes",
        ),
        (
            "cd /volume; while i=$((i + 20)); touch $(seq $i $((i + 19))); do :; done".into(),
            "files",
        ),
        (
            "fallocate -l $(($(stat -fc '%a * %S' .) - 900000)) /tmp/file; sleep 600".into(),
            "bytes",
        ),
    ];
    for (script, unit) in hogs.iter().take(rounds(hogs.len(), 1)) {
        let spec = json!({"command": ["sh", "-c", script], "mounts": mounts});
        server.on("PUT", "hog", spec).is(201);
        let hog = server.wait("hog");
        assert_has(
            &hog,
            json!({"outcome": "disk_exceeded", "limits_hit": ["disk"]}),
        );
        assert!(
            hog["error"]["message"].as_str().unwrap().contains(unit),
            "{hog}"
        );
        rig.shell("sortie rm hog; find dir/volume -type f -delete")
            .ok();
    }
    for id in ["modest-1", "modest-2"] {
        assert_eq!(server.status(id)["state"], "running");
    }
}

/// A disk of 64 MiB, whose reserve is 16 MiB, with a container that has 12 MB and is at rest.
fn beside_an_idle_container(rig: &Rig) -> Server<'_> {
    rig.tmpfs(&rig.dir, "size=64m,nr_inodes=8000");
    let server = rig.serve(&ONE_ENGINE);
    let script = "head -c 12000000 /dev/zero >file; echo ready; exec sleep 600";
    server.launch_script("idle", script, json!({}));
    server
}

#[test]
fn a_disk_that_the_host_fills_ends_no_container() {
    let rig = Rig::new();
    let server = beside_an_idle_container(&rig);
    // It rewrites a file as a database does, in a folder that the host fills too.
    let script = "head -c 9000000 /dev/zero >/volume/table; echo ready
        while dd if=/dev/zero of=/volume/table bs=1M count=8 conv=notrunc status=none; do :; done";
    let mounts = json!([{"source": rig.mkdir("dir/volume"), "target": "/volume"}]);
    server.launch_script("busy", script, json!({"mounts": mounts}));
    let slowly = "while head -c 500000 /dev/zero; do sleep 0.01; done >dir/volume/filler";
    rig.shell(&format!("{slowly}; rm dir/volume/filler")).ok();
    fill(&rig);
    for id in ["idle", "busy"] {
        let stop = format!("{id}/stop?wait=finished");
        assert_eq!(server.on("POST", &stop, NONE).is(200)["outcome"], "stopped");
    }
    free(&rig);
}

#[test]
fn no_transfer_takes_from_the_reserve() {
    needs!("curl", "python3");
    let rig = Rig::new();
    let server = beside_an_idle_container(&rig);
    rig.shell("head -c 45000000 /dev/zero >large; tar -cf large.tar large; mkdir many; cd many; touch {1..7000}").ok();
    let mut web = rig.command("python3");
    let _web = web
        .args(["-m", "http.server", "-b", "127.0.0.1", "8000"])
        .start();
    wait_until("the web server", || {
        std::net::TcpStream::connect("127.0.0.1:8000").is_ok()
    });
    let curl = "curl -s --noproxy '*' -XPOST --unix-socket";
    let launch = |spec: Value| format!("echo '{spec}' | sortie batch - | jq -r .error.message");
    let fetch = |url: &str| launch(json!({"command": ["true"], "fetch": [{"url": url}]}));
    let sparse = ["truncate", "-s", "1G", "hole"];
    let transfers = [
        "sortie image import large.tar large".into(),
        "tar -c many | sortie image import - many".into(),
        format!("{curl} dir/docker.sock -T large.tar 'http://d/images/create?fromSrc=-'"),
        format!("{curl} dir/sortie.sock -T large http://s/v1/blobs"),
        fetch("http://127.0.0.1:8000/large"),
        launch(json!({"command": sparse, "collect": [{"path": "hole", "as": "blob"}]})),
        // These two leave what they have written.
        "sortie cp large idle:/tmp; sortie exec idle rm /tmp/large".into(),
        fetch(&rig.path("large")),
    ];
    for transfer in transfers {
        let output = rig.shell(&format!("{{ {transfer}; }} 2>&1"));
        assert!(output.stdout.contains("but the reserve of"), "{output:?}");
        let found = rustix::fs::statvfs(&rig.dir).unwrap();
        assert!(found.f_bavail * found.f_frsize > 15 << 20, "{transfer}");
    }
    assert_eq!(server.status("idle")["state"], "running");
    // Another file system has no reserve.
    rig.tmpfs(&rig.path("other"), "size=12m");
    rig.shell("sortie cp idle:/sandbox/file other").ok();
}
