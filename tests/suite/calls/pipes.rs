//! Several containers in one call.

use super::*;

fn dialogue(a: Value, b: Value) -> Value {
    json!({"containers": {"a": a, "b": b}, "pipes": [{"from": "a", "to": "b"}, {"from": "b", "to": "a"}]})
}

#[test]
fn two_containers_talk_and_each_has_its_own_verdict() {
    let rig = Rig::new();
    let server = rig.serve(&[]);
    let asks =
        sh("n=0; while [ $n -lt 100 ]; do echo $n >/dev/stdout; read n; done; echo $n >&2; exit 7");
    let answers = job(
        "while read n; do echo $((n + 1)); done </dev/stdin",
        json!({"user": "1000"}),
    );
    assert_has(
        &server.run(dialogue(asks, answers)),
        json!({"ended": ["a", "b"], "containers": {
            "a": {"exit_code": 7, "stdout": {"text": ""}, "stderr": {"text": "100\n"}}, "b": {"exit_code": 0},
        }}),
    );
}

#[test]
fn the_one_that_ends_of_the_others_end_is_never_first() {
    let rig = Rig::new();
    let server = rig.serve(&[]);
    for round in 0..rounds(100, 4) {
        let follower = if round % 4 < 2 {
            json!({"command": ["cat"]})
        } else {
            json!({"command": ["yes"]})
        };
        let (request, ended) = match round % 2 {
            0 => (dialogue(sh("exit 1"), follower), ["a", "b"]),
            _ => (dialogue(follower, sh("exit 1")), ["b", "a"]),
        };
        assert_eq!(server.run(request)["ended"], json!(ended), "round {round}");
    }
}

#[test]
fn a_deadlock_ends_at_the_time_limit_and_a_failed_start_is_an_end() {
    let rig = Rig::new();
    let server = rig.serve(&[]);
    let answer = server.run(dialogue(
        sh("read x"),
        job("read x", json!({"limits": {"time": "200ms"}})),
    ));
    assert_has(
        &answer,
        json!({"ended": ["b", "a"], "containers": {"a": {"exit_code": 1}, "b": {"outcome": "timed_out"}}}),
    );
    for broken in [
        json!({"command": ["missing"]}),
        json!({"command": ["true"], "rootfs": "/missing"}),
    ] {
        let answer = server.run(dialogue(sh("cat"), broken));
        assert_has(
            &answer,
            json!({"ended": ["b", "a"], "containers": {"a": {"exit_code": 0}, "b": {"outcome": "start_failed"}}}),
        );
    }
}

#[test]
fn a_closed_stdout_is_an_end_of_file_and_pipes_make_a_chain() {
    let rig = Rig::new();
    let server = rig.serve(&[]);
    let answer = server.run(dialogue(sh("seq 3; exec >&-; cat >&2"), sh("wc -l")));
    assert_eq!(answer["containers"]["a"]["stderr"]["text"], "3\n");
    let chain = json!({"containers": {"x": sh("seq 200000"), "y": sh("tac"), "z": sh("tail -1")}, "pipes": [{"from": "y", "to": "z"}, {"from": "x", "to": "y"}]});
    assert_eq!(printed(&server.run(chain)["containers"]["z"]), "1\n");
}

#[test]
fn a_pipe_to_nowhere_is_refused() {
    let rig = Rig::new();
    let server = rig.serve(&[]);
    let containers = json!({"a": sh("true"), "b": sh("true"), "fed": job("true", json!({"stdin": {"text": ""}}))});
    let pipe = |from, to| json!({"from": from, "to": to});
    for (pipes, words) in [
        (json!([pipe("a", "c")]), "pipes.to: \"c\" is not one of"),
        (json!([pipe("a", "a")]), "to itself"),
        (
            json!([pipe("a", "b"), pipe("fed", "b")]),
            "pipes.to: \"b\" is given twice",
        ),
        (json!([pipe("a", "fed")]), "has a stdin of its own"),
        (json!([{"from": "a"}]), "pipes[0]"),
    ] {
        let request = json!({"containers": containers, "pipes": pipes});
        server
            .call("POST", "/v1/run", request)
            .fails(400, "invalid_spec", words);
    }
    for (containers, words) in [
        (json!({}), "containers"),
        (json!({"a": {}}), "containers.a.command"),
    ] {
        server
            .call("POST", "/v1/run", json!({"containers": containers}))
            .fails(400, "invalid_spec", words);
    }
}
