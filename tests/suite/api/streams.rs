use std::io::Write;

use super::*;

#[test]
fn logs_are_read_by_stream_and_from_an_offset() {
    let rig = Rig::new();
    let server = rig.serve(&[]);
    server
        .on(
            "PUT",
            "job?wait=finished",
            sh("printf 0123456789; printf oops >&2"),
        )
        .is(201);
    for (query, bytes) in [
        ("", "0123456789"),
        ("stream=stderr", "oops"),
        ("offset=7&follow=true", "789"),
        ("offset=99", ""),
    ] {
        assert_eq!(
            server.on("GET", &format!("job/logs?{query}"), NONE).body,
            bytes
        );
    }
    for query in ["stream=../status.json", "offset=-1", "follow=maybe"] {
        let reply = server.on("GET", &format!("job/logs?{query}"), NONE);
        reply.fails(400, "invalid_request", "query");
    }
}

#[test]
fn a_followed_log_goes_through_rotation_to_the_end() {
    let rig = Rig::new();
    let (server, shared) = (rig.serve(&[]), Shared::new(&rig));
    let expected: String = (1..=20_000).map(|number| format!("{number}\n")).collect();
    let mut spec = shared.spec(&format!("echo ready; {}; seq 20000", Shared::WAIT));
    spec["log_rotate"] = json!({"size": "16k", "files": 20});
    server.on("PUT", "job", spec).is(201);
    let mut followed = server.stream("/v1/containers/job/logs?follow=true");
    assert_eq!(followed.line(), "ready\n");
    shared.release();
    assert_eq!(followed.finish().unwrap().body, expected);

    let mut spec = sh("seq 20000");
    spec["log_rotate"] = json!({"size": "16k", "files": 2});
    server.on("PUT", "short?wait=finished", spec).is(201);
    let rest = server.on("GET", "short/logs", NONE);
    let start: usize = rest.header("sortie-offset").unwrap().parse().unwrap();
    assert!(rest.body.len() <= 32 << 10);
    assert_eq!(rest.body, expected[start..]);
}

#[test]
fn events_continue_a_list_and_can_be_replayed_from_any_of_them() {
    let rig = Rig::new();
    let server = rig.serve(&[]);
    server.launch("before", sleeper());
    let page = server.get("/v1/containers").is(200);
    let cursor = page["cursor"].as_str().unwrap();
    let mut live = server.stream("/v1/events");
    assert_eq!(live.reply.header("sortie-cursor"), Some(cursor));
    let status = server
        .on("PUT", "after?wait=finished", sh("exit 2"))
        .is(201);
    server.on("POST", "before/kill?wait=finished", NONE).is(200);

    let events = server.events(cursor);
    assert_eq!(types(&events, "after"), ["created", "started", "finished"]);
    assert_eq!(types(&events, "before"), ["finished"]);
    assert!(events.iter().any(|event| event["status"] == status));
    for (at, event) in events.iter().enumerate() {
        assert_eq!(live.json(), *event);
        assert_eq!(
            server.events(event["cursor"].as_str().unwrap()),
            events[at + 1..]
        );
    }
    (server.get("/v1/events?since=what")).fails(400, "invalid_request", "not a cursor");
}

#[test]
fn a_reader_that_falls_behind_is_told_and_delays_nobody() {
    let rig = Rig::new();
    let server = rig.serve(&["--event-bytes", "64k"]);
    let stalled = server.stream("/v1/events");
    let cursor = stalled.reply.header("sortie-cursor").unwrap().to_owned();
    let mut spec = sh("true");
    spec["stdin"] = json!({"text": "x".repeat(60_000)});
    for id in 0..10 {
        server
            .on("PUT", &format!("{id}?wait=finished"), spec.clone())
            .is(201);
    }
    let lines = stalled.finish().unwrap().json_lines();
    assert_eq!(lines.last().unwrap()["error"]["code"], "cursor_expired");
    (server.get(&format!("/v1/events?since={cursor}"))).fails(410, "cursor_expired", "list");
}

#[test]
fn clients_that_stall_or_vanish_hold_up_nobody_and_leave_nothing() {
    let rig = Rig::new();
    let server = rig.serve(&[]);
    server.launch_script(
        "job",
        "echo ready; head -c 8000000 /dev/zero; sleep 600",
        json!({}),
    );
    // The first large read starts a thread, which keeps its descriptors.
    wait_until("the output", || server.log("job").len() > 8_000_000);
    let folder = format!("/proc/{}/fd", server.front().pid());
    let descriptors = || std::fs::read_dir(&folder).unwrap().count();
    let before = descriptors();
    let mut stalled = Vec::new();
    for _ in 0..20 {
        for path in [
            "containers/job/logs?follow=1",
            "containers/job/wait",
            "events",
        ] {
            stalled.push(server.begin("GET", &format!("/v1/{path}"), 0).unwrap());
        }
        let mut half = server.begin("PUT", "/v1/containers/half", 100).unwrap();
        half.write_all(b"{\"command\": [\"true\"]}").unwrap();
        stalled.push(half);
    }
    let status = server
        .on("PUT", "other?wait=finished", sh("exit 5"))
        .is(201);
    assert_eq!(status["exit_code"], 5);
    drop(stalled);
    wait_until("the descriptors to close", || descriptors() <= before + 1);
    assert_eq!(server.ids(""), ["job", "other"]);
}
