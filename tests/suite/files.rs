//! `fetch` and `collect` around real containers.

use std::fs;

use rustix::process::Signal;

use crate::{harness::*, images::mock::*};

fn cached(rig: &Rig) -> usize {
    fs::read_dir(format!("{}/cache/v1", rig.dir)).map_or(0, Iterator::count)
}

#[test]
fn a_job_runs_what_was_fetched_and_its_results_are_collected() {
    let rig = Rig::new();
    let server = Server::start(|request| match &*request.path {
        "/job" => Reply::status(302).with("location: /moved"),
        "/moved" => Reply::ok("#!/bin/sh\necho more >>in/a; mkdir out; cat in/a local >out/all"),
        _ => Reply::ok(tar(&[("a", b"packed\n")])),
    });
    let status = rig.launch(json!({
        "command": ["./job"],
        "user": "1000",
        "fetch": [
            {"url": format!("http://{}/job", server.host)},
            {"url": format!("http://{}/my data.tar", server.host), "extract": true, "to": "in"},
            {"url": rig.write("local", "local\n")},
        ],
        "collect": [{"path": "out", "to": rig.path("results")}],
    }));
    assert_has(&status, json!({"exit_code": 0, "error": null}));
    assert_eq!(
        fs::read_to_string(rig.path("results/all")).unwrap(),
        "packed\nmore\nlocal\n"
    );
}

#[test]
fn a_download_with_a_checksum_is_made_once_and_no_job_can_change_it() {
    let rig = Rig::new();
    let server = Server::start(|_| Reply::ok("data"));
    let spec = json!({
        "command": ["sh", "-c", "cat summed plain; echo changed >summed"],
        "fetch": [
            {"url": format!("http://{}/summed", server.host), "sha256": digest(b"data")},
            {"url": format!("http://{}/plain", server.host)},
        ],
    });
    for status in rig.batch(&["-j", "10"], &vec![spec; 20]) {
        assert_eq!(log(&status, "stdout"), "datadata");
    }
    assert_eq!(
        ["summed", "plain"].map(|name| server.requests(name).len()),
        [1, 20]
    );
    assert_eq!(cached(&rig), 1);
}

#[test]
fn the_cache_drops_what_was_used_longest_ago() {
    let rig = Rig::new();
    let server = Server::start(|request| Reply::ok(&request.path[1..]));
    let names = [
        "aaaa",
        "bbbb",
        "aaaa",
        "cccc",
        "aaaa",
        "bbbb",
        "larger-than-all",
        "aaaa",
    ];
    let specs = names.map(|name| {
        let url = format!("http://{}/{name}", server.host);
        json!({"command": ["cat", name], "fetch": [{"url": url, "sha256": digest(name.as_bytes())}]})
    });
    for (status, name) in rig
        .batch(&["-j1", "--fetch-cache-size=8"], &specs)
        .iter()
        .zip(names)
    {
        assert_eq!(log(status, "stdout"), name);
    }
    assert_eq!(
        ["aaaa", "bbbb"].map(|name| server.requests(name).len()),
        [1, 2]
    );
    assert_eq!(cached(&rig), 2);
}

#[test]
fn a_bad_download_is_one_clear_line_and_leaves_nothing() {
    let rig = Rig::new();
    for (reply, reason) in [
        (Reply::ok("other"), "wrong digest"),
        (
            Reply::ok([0; 2000]),
            "larger than 1 KiB (raise --max-fetch-size)",
        ),
        (Reply::status(404), "404 Not Found (check the URL)"),
        (Reply::status(429).with("retry-after: 0"), "tried 9 times"),
        (Reply::ok("data").stalling_after(0), "sent nothing for 1s"),
    ] {
        let stall = if reply.hang {
            "--fetch-stall=1s"
        } else {
            "--fetch-stall=50s"
        };
        let server = Server::start(move |_| reply.clone());
        let fetch = format!(
            "http://{}/x?key=secret,sha256={}",
            server.host,
            &digest(b"data")[7..]
        );
        let ran = rig.run(&[stall, "--max-fetch-size=1k", "--fetch", &fetch, "true"]);
        ran.fails(125, reason);
        assert!(!ran.stderr.contains("secret"));
        assert_has(&ran.status, json!({"outcome": "start_failed"}));
        assert_eq!(cached(&rig), 0);
    }
}

#[test]
fn a_stop_ends_a_stalled_download() {
    let rig = Rig::new();
    let server = Server::start(|_| Reply::ok("data").stalling_after(1));
    let fetch = json!([{"url": format!("http://{}/x", server.host), "sha256": digest(b"data")}]);
    let file = rig.batch_file(&[json!({"command": ["true"], "fetch": fetch})]);
    let batch = rig.sortie(&["batch", "--fetch-stall=1h", &file]).start();
    wait_until("the download", || !server.requests("").is_empty());
    batch.signal(Signal::INT);
    assert_has(&batch.finish().json(), json!({"outcome": "stopped"}));
    assert_eq!(cached(&rig), 0);
}

#[test]
fn fetches_from_a_file_system_that_hangs_hold_up_no_other_job_and_can_be_stopped() {
    let rig = Rig::new();
    let mounted = rig.hung();
    let hung = &mounted.path;
    let server = rig.serve(&["--engines", "1"]);
    let stuck = Vec::from_iter((0..10).map(|number| format!("stuck{number}")));
    for id in &stuck {
        let spec = json!({"command": ["true"], "fetch": [{"url": format!("{hung}/in")}]});
        server.on("PUT", id, spec);
    }
    server.on(
        "PUT",
        "free",
        json!({
            "command": ["sh", "-c", "mkdir -p out/empty; mv in out; ln -s in out/link"],
            "fetch": [{"url": rig.write("in", "data")}],
            "collect": [{"path": "out", "to": rig.path("out")}],
        }),
    );
    assert_has(&server.wait("free"), json!({"exit_code": 0, "error": null}));
    let seen = rig.shell("cd out; readlink link; cat link; rmdir empty");
    assert_eq!(seen.ok(), "in\ndata");
    for id in &stuck {
        server.on("POST", &format!("{id}/stop"), Value::Null);
        assert_has(&server.wait(id), json!({"outcome": "stopped"}));
    }
    drop(mounted);
}

#[test]
fn a_link_or_fifo_in_place_of_a_result_is_reported_and_the_exit_code_kept() {
    let rig = Rig::new();
    let secret = rig.write("secret", "secret");
    for trick in [format!("ln -s {secret} result"), "mkfifo result".into()] {
        let status = rig.launch(json!({
            "command": ["sh", "-c", format!("{trick}; exit 3")],
            "collect": [{"path": "result", "to": rig.path("result")}],
        }));
        let expected =
            json!({"outcome": "exited", "exit_code": 3, "error": {"stage": "collecting"}});
        assert_has(&status, expected);
        assert!(fs::symlink_metadata(rig.path("result")).is_err());
    }
}
