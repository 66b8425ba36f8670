//! Images as containers use them.

use rustix::process::Signal;

use super::{mock::*, *};

#[test]
fn a_thousand_launches_in_two_processes_pull_a_missing_image_once() {
    let rig = rig();
    let app = Image::of(&[busybox(), tar(&[("a", b"1")])]);
    let server = app.serve(|_, reply| {
        std::thread::sleep(std::time::Duration::from_millis(300));
        reply
    });
    let spec = json!({"image": format!("{}/app", server.host), "command": ["/busybox", "true"]});
    let file = rig.batch_file(&vec![spec; rounds(500, 5)]);
    let batches = [(); 2].map(|()| rig.sortie(&["batch", "-j", "100", &file]).start());
    for batch in batches {
        assert_eq!(batch.finish().exits(0).json_lines().len(), rounds(500, 5));
    }
    // An index, a manifest, a configuration and two layers.
    assert_eq!(server.requests("").len(), 5);
    assert_has(
        &image(&rig, &["ls", "--json"]).finish().json(),
        json!({"containers": 0}),
    );
}

#[test]
fn a_layer_in_use_outlasts_its_name_and_no_container_changes_it() {
    let rig = rig();
    let archive = rig.write("root.tar", busybox());
    image(&rig, &["import", &archive, "app"]).finish().ok();
    let run = ["--pull=never", "--image=app", "/busybox"];
    rig.run(&[&run[..], &["rm", "/busybox"]].concat()).ok();
    let mut command = rig.sortie(&["run"]);
    command
        .args(run)
        .args(["sh", "-c", "echo up; read _; /busybox ls /busybox"]);
    let running = command.stdin(std::process::Stdio::piped()).start();
    running.wait_for_stdout("up");
    assert_has(
        &image(&rig, &["ls", "--json"]).finish().json(),
        json!({"containers": 1}),
    );
    image(&rig, &["rm", "app"]).finish().ok();
    assert_eq!(layers(&rig), 1);
    rig.run(&run).fails(125, "not in the store");
    assert_eq!(running.finish().ok(), "up\n/busybox\n");
    image(&rig, &["prune"]).finish().ok();
    assert_store_is_empty(&rig);
}

#[test]
fn an_image_of_the_most_layers_runs() {
    let rig = rig();
    let numbered = (1..128).map(|n| tar(&[("top", format!("{n}").as_bytes())]));
    let layers: Vec<_> = [busybox()].into_iter().chain(numbered).collect();
    let server = Image::of(&layers).serve(|_, reply| reply);
    let name = format!("{}/app", server.host);
    let id = "x".repeat(128);
    assert_eq!(
        rig.run(&["--id", &id, "--image", &name, "/busybox", "cat", "/top"])
            .ok(),
        "127"
    );
}

#[test]
fn a_stalled_pull_holds_up_no_other_container_and_a_stop_ends_it() {
    let rig = rig();
    let app = Image::of(&[tar(&[("a", b"1")])]);
    let server = app.serve(|_, reply| reply.stalling_after(10));
    let stuck = json!({"id": "stuck", "image": format!("{}/app", server.host), "command": ["x"]});
    let file = rig.batch_file(&[stuck, json!({"id": "free", "command": ["true"]})]);
    let batch = rig
        .sortie(&["batch", "-j2", "--pull-stall=1h", &file])
        .start();
    batch.wait_for_stdout("free");
    wait_until("the download", || {
        !server.requests(&app.layers[0]).is_empty()
    });
    batch.signal(Signal::INT);
    assert_has(
        &batch.finish().json_lines()[1],
        json!({"id": "stuck", "outcome": "stopped"}),
    );
    assert_store_is_empty(&rig);
}

#[test]
fn a_launch_whose_image_is_refused_or_has_no_command_fails_to_start() {
    let rig = rig();
    let missing = Server::start(|_| Reply::status(404));
    let silent = Image::of(&[tar(&[("a", b"1")])]).serve(|_, reply| reply);
    for (server, reason) in [(missing, "404 Not Found"), (silent, "command")] {
        let ran = rig.run(&["--image", &format!("{}/app", server.host)]);
        ran.fails(125, reason);
        assert_has(&ran.status, json!({"outcome": "start_failed"}));
    }
}

#[test]
fn a_layer_in_use_outlasts_every_sortie_process_and_so_does_the_stop_signal() {
    let rig = rig();
    let app = Image::edited(&[busybox()], |it| {
        it["config"]["StopSignal"] = "SIGUSR1".into()
    });
    let name = format!("{}/app", app.serve(|_, reply| reply).host);
    let mut server = rig.serve(&[]);
    server.launch(
        "a",
        json!({"image": name, "command": ["/busybox", "sleep", "600"]}),
    );
    server.kill_all();
    image(&rig, &["rm", &name]).finish().ok();
    assert_eq!(layers(&rig), 1);
    server.start();
    server.on("POST", "a/stop", Value::Null);
    assert_has(
        &server.wait("a"),
        json!({"outcome": "stopped", "signal": libc::SIGUSR1}),
    );
    image(&rig, &["prune"]).finish().ok();
    assert_store_is_empty(&rig);
}

#[test]
fn a_spec_overrides_its_image_as_in_docker() {
    let rig = rig();
    let app = Image::edited(&[busybox()], |it| {
        it["config"] = json!({
            "Entrypoint": ["/busybox", "sh", "-c", "echo $0 $A$B $PWD $(/busybox id -u)"],
            "Cmd": ["cmd"], "Env": ["A=a", "B=b"], "WorkingDir": "/not/there", "User": "7",
        });
    });
    let name = format!("{}/app", app.serve(|_, reply| reply).host);
    for (mut spec, expected) in [
        (json!({}), "cmd ab /not/there 7\n"),
        (
            json!({"command": ["x"], "env": {"B": "c"}, "cwd": "/tmp", "user": "8"}),
            "x ac /tmp 8\n",
        ),
        (json!({"entrypoint": ["/busybox", "echo"]}), "\n"),
        (
            json!({"entrypoint": [], "command": ["/busybox", "echo", "x"]}),
            "x\n",
        ),
    ] {
        spec["image"] = json!(name);
        let status = rig.launch(spec);
        assert_eq!(log(&status, "stdout"), expected, "{status}");
    }
}

#[test]
fn an_entrypoint_of_one_empty_word_is_none() {
    let rig = rig();
    let app = Image::edited(&[busybox()], |it| {
        it["config"] = json!({"Entrypoint": [""], "Cmd": ["/busybox", "echo", "cmd"]});
    });
    let name = format!("{}/app", app.serve(|_, reply| reply).host);
    assert_eq!(rig.run(&["--image", &name]).ok(), "cmd\n");
}

#[test]
fn an_image_runs_by_its_id_or_the_start_of_that() {
    let rig = rig();
    let archive = rig.write("root.tar", busybox());
    let added = image(&rig, &["import", "--json", &archive, "app"])
        .finish()
        .json();
    let id = added["id"].as_str().unwrap();
    let run = |name: &str| rig.run(&["--image", name, "/busybox", "echo", "ran"]);
    for name in [id, &id[7..], &id[7..19], &id[..11]] {
        assert_eq!(run(name).ok(), "ran\n");
    }
    image(&rig, &["rm", &id[7..11]]).finish().ok();
    run(id).fails(125, "there is no image with the id");
}

#[test]
fn an_engine_takes_over_the_holds_of_a_release_without_leases() {
    let rig = rig();
    let name = format!(
        "{}/app",
        Image::of(&[busybox()]).serve(|_, reply| reply).host
    );
    let mut server = rig.serve(&["--engines", "1"]);
    server.launch(
        "a",
        json!({"image": name, "command": ["/busybox", "sleep", "600"]}),
    );
    server.kill_all();
    let as_it_was = format!(
        "cd {}; rm engines/*/lease*; ln images/v1/names/* containers/a/image",
        rig.dir
    );
    rig.shell(&as_it_was).ok();
    image(&rig, &["rm", &name]).finish().ok();
    assert_eq!(layers(&rig), 1);

    server.start();
    server.on("GET", "a", Value::Null);
    assert!(
        !std::path::Path::new(&rig.dir)
            .join("containers/a/image")
            .exists()
    );
    image(&rig, &["prune"]).finish().ok();
    assert_eq!(layers(&rig), 1);
    server.on("POST", "a/kill", Value::Null);
    server.wait("a");
    image(&rig, &["prune"]).finish().ok();
    assert_store_is_empty(&rig);
}
