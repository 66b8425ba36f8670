use super::*;

#[test]
fn a_launch_is_answered_when_recorded_running_or_finished() {
    let rig = Rig::new();
    let server = rig.serve(&[]);
    let recorded = server.on("PUT", "a", sleeper());
    assert_has(&recorded.is(201), json!({"id": "a", "outcome": null}));
    assert_eq!(recorded.header("location"), Some("/v1/containers/a"));

    let running = server.launch("b", sleeper());
    assert_eq!(running["state"], "running");
    assert!(running["pid"].is_u64());

    let script = sh("echo out; echo err >&2; exit 3");
    let done = server
        .call("POST", "/v1/containers?wait=finished", script)
        .is(201);
    assert_has(
        &done,
        json!({"state": "finished", "outcome": "exited", "exit_code": 3}),
    );
    assert_eq!(
        [log(&done, "stdout"), log(&done, "stderr")],
        ["out\n", "err\n"]
    );
    assert_eq!(server.status(done["id"].as_str().unwrap()), done);
}

#[test]
fn a_launch_that_cannot_start_is_recorded_with_the_reason() {
    let rig = Rig::new();
    let server = rig.serve(&[]);
    let status = server.launch("a", json!({"command": ["no-such-program"]}));
    let error = json!({"stage": "exec", "errno": libc::ENOENT});
    assert_has(&status, json!({"outcome": "start_failed", "error": error}));

    let late = json!({"command": ["true"], "start_by": "2020-01-01T00:00:00Z"});
    assert_eq!(server.launch("late", late)["outcome"], "start_failed");
}

#[test]
fn a_repeated_launch_is_the_same_container_and_another_spec_is_a_conflict() {
    let rig = Rig::new();
    let (mut server, shared) = (rig.serve(&[]), Shared::new(&rig));
    let with_memory = |memory: Value| {
        let mut spec = shared.spec(&format!("echo >>/shared/starts; {}", Shared::WAIT));
        spec["limits"] = json!({"memory": memory, "time": "10m100ms"});
        spec
    };
    let first = server.launch("job", with_memory(json!("64m")));
    server
        .on("PATCH", "job", json!({"limits": {"memory": "80m"}}))
        .is(200);
    let check = |api: &crate::server::Api| {
        let again = api.on("PUT", "job", with_memory(json!(64 << 20))).is(200);
        assert_eq!(again["times"]["queued"], first["times"]["queued"]);
        let other = api.on("PUT", "job", with_memory(json!("80m")));
        other.fails(409, "spec_conflict", "`limits` differs");
    };
    check(&server);
    shared.release();
    server.wait("job");
    check(&server);
    server.kill_all();
    server.start();
    check(&server);
    assert_eq!(shared.read("starts").unwrap(), "\n");

    server.on("DELETE", "job", NONE).is(204);
    server
        .on("PUT", "job?wait=finished", with_memory(json!("80m")))
        .is(201);
    assert_eq!(shared.read("starts").unwrap(), "\n\n");
}

#[test]
fn of_many_launches_of_one_id_at_once_one_creates_it() {
    let rig = Rig::new();
    let (server, shared) = (rig.serve(&["--engines", "3"]), Shared::new(&rig));
    for round in 0..rounds(10, 2) {
        let (api, spec) = (&server.api, shared.spec(&format!("echo >>/shared/{round}")));
        let put = || {
            api.on("PUT", &format!("{round}?wait=finished"), spec.clone())
                .code
        };
        let mut codes = std::thread::scope(|scope| {
            [(); 8]
                .map(|()| scope.spawn(put))
                .map(|it| it.join().unwrap())
        });
        codes.sort();
        assert_eq!(codes, [200, 200, 200, 200, 200, 200, 200, 201]);
        assert_eq!(shared.read(&round.to_string()).unwrap(), "\n");
    }
}

#[test]
fn a_bad_request_is_named_and_records_nothing() {
    let rig = Rig::new();
    let server = rig.serve(&[]);
    for (path, spec, words) in [
        ("a", json!({"comand": ["true"]}), "did you mean command?"),
        ("a", json!({"command": "true"}), "a list of words"),
        ("a", NONE, "command"),
        (
            "a",
            json!({"command": ["true"], "rootfs": "here"}),
            "absolute",
        ),
        (
            "a",
            json!({"command": ["true"], "id": "b"}),
            "the body says b",
        ),
        ("-a", sleeper(), "is not an id"),
        ("..%2Fa", sleeper(), "is not an id"),
    ] {
        server
            .on("PUT", path, spec)
            .fails(400, "invalid_spec", words);
    }
    let put = |body: &[u8]| server.try_call("PUT", "/v1/containers/a", body).unwrap();
    put(b"{\"command\": [").fails(400, "invalid_spec", "invalid JSON");
    let nested = format!("{{\"network_args\": {{\"a\": {}", "[".repeat(100_000));
    put(nested.as_bytes()).fails(400, "invalid_spec", "recursion");
    put(&vec![b' '; (1 << 20) + 1]).fails(413, "too_large", "1 MiB");
    (server.on("PUT", "a?wait=soon", sleeper())).fails(400, "invalid_request", "`running`");
    let orphan = json!({"command": ["true"], "parent": "nobody"});
    (server.on("PUT", "a", orphan)).fails(409, "parent_not_running", "nobody");
    server.get("/v2").fails(404, "not_found", "no route");
    (server.call("PUT", "/v1/events", NONE)).fails(405, "method_not_allowed", "PUT");
    assert_eq!(server.ids(""), [""; 0]);
    assert_eq!(server.events("oldest"), [NONE; 0]);
}

#[test]
fn a_body_is_read_however_it_was_saved() {
    let rig = Rig::new();
    let server = rig.serve(&[]);
    let text = "\u{feff}\r\n{\"command\":\r\n [\"echo\", \"grüß\"]}\r\n";
    let utf16: Vec<u8> = text.encode_utf16().flat_map(u16::to_le_bytes).collect();
    for (body, code) in [(text.as_bytes(), 201), (&utf16, 200)] {
        let reply = server.try_call("PUT", "/v1/containers/a?wait=finished", body);
        assert_eq!(log(&reply.unwrap().is(code), "stdout"), "grüß\n");
    }
}

#[test]
fn a_batch_answers_every_line_also_the_bad_ones() {
    let rig = Rig::new();
    let server = rig.serve(&[]);
    let good = (0..20).map(|code| format!("{}\r\n\r\n", sh(&format!("exit {code}"))));
    let long = format!("{{\"command\": [\"{}\"]}}\n", "x".repeat(1 << 20));
    let body = good.collect::<String>() + "{\"comand\": 1}\n" + &long + "{\"command\": [\"true\"]}";
    let file = format!("@{}", rig.write("jobs", body));
    let mut curl = rig.command("curl");
    curl.args([
        "-sS",
        "--unix-socket",
        &server.socket,
        "--data-binary",
        &file,
    ]);
    let mut statuses = curl
        .arg("http://sortie/v1/batch?jobs=4")
        .finish()
        .json_lines();
    statuses.sort_by_key(|status| status["line"].as_u64());
    assert_eq!(statuses.len(), 23);
    for (code, status) in statuses[..20].iter().enumerate() {
        let expected = json!({"state": "finished", "exit_code": code, "line": 2 * code + 1});
        assert_has(status, expected);
    }
    for (status, words) in statuses[20..]
        .iter()
        .zip(["line 41: comand", "line 42: it is longer"])
    {
        assert_eq!(status["outcome"], "start_failed");
        let message = status["error"]["message"].as_str().unwrap();
        assert!(message.contains(words), "{message}");
    }
    assert_eq!(statuses[22]["exit_code"], 0);
    assert_eq!(server.ids("").len(), 21);
}

#[test]
fn a_batch_answers_a_line_before_it_has_the_next() {
    use std::io::Write;
    let rig = Rig::new();
    let server = rig.serve(&[]);
    let lines = [1, 2].map(|code| format!("{}\n", sh(&format!("exit {code}"))));
    let mut input = server
        .begin("POST", "/v1/batch", lines.concat().len())
        .unwrap();
    input.write_all(lines[0].as_bytes()).unwrap();
    let mut output = crate::server::Streamed::read_head(input.try_clone().unwrap()).unwrap();
    assert_eq!(output.json()["exit_code"], 1);
    input.write_all(lines[1].as_bytes()).unwrap();
    assert_eq!(output.json()["exit_code"], 2);
    assert_eq!(output.line(), "");
}

#[test]
fn the_lines_of_a_pod_in_a_batch_meet_in_one_engine() {
    let rig = Rig::new();
    let server = rig.serve(&["--engines", "3"]);
    let pod = |n| {
        let parent = json!({"id": format!("pod-{n}"), "pod": true});
        let child = json!({"command": ["true"], "parent": parent["id"], "essential": true});
        format!("{parent}\n{child}\n")
    };
    let body: String = (0..6).map(pod).collect();
    let reply = server.try_call("POST", "/v1/batch", body.as_bytes());
    let statuses = reply.unwrap().json_lines();
    let count = |outcome| {
        statuses
            .iter()
            .filter(|it| it["outcome"] == outcome)
            .count()
    };
    assert_eq!([count("exited"), count("stopped")], [6, 6], "{statuses:?}");
}
