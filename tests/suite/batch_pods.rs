//! Pods in a batch: their slots, their ends and their second runs.

use rustix::process::Signal;

use crate::harness::*;

fn pod() -> Value {
    json!({"id": "pod", "pod": true})
}

fn service(id: &str) -> Value {
    json!({"id": id, "parent": "pod", "command": ["sleep", "600"]})
}

fn essential(script: &str) -> Value {
    json!({"id": "main", "parent": "pod", "essential": true, "command": ["sh", "-c", script]})
}

fn batch(rig: &Rig, flags: &[&str], specs: &[Value]) -> Output {
    let file = rig.batch_file(specs);
    rig.sortie(&["batch"]).args(flags).arg(file).finish()
}

#[test]
fn a_pod_with_services_ends_as_its_essential_child_at_any_width() {
    let rig = Rig::new();
    let other = json!({"id": "other", "command": ["true"]});
    for width in ["-j1", "-j2", "-j4"] {
        for (script, code) in [("true", 0), ("false", 1)] {
            let specs = [
                pod(),
                service("a"),
                service("b"),
                other.clone(),
                essential(script),
            ];
            let output = batch(&rig, &["--replace", width], &specs);
            assert_eq!(output.exits(code).json_lines().len(), specs.len());
        }
    }
}

#[test]
fn an_essential_child_gets_the_services_of_later_lines() {
    let rig = Rig::new();
    let mounts = json!([{"source": rig.mkdir("shared"), "target": "/shared"}]);
    let mut main = essential("until test -e /shared/up; do sleep 0.01; done");
    let mut late = service("late");
    late["command"] = json!(["sh", "-c", "touch /shared/up; sleep 600"]);
    (main["mounts"], late["mounts"]) = (mounts.clone(), mounts);
    let specs = [pod(), main, json!({"command": ["true"]}), late];
    batch(&rig, &["-j1"], &specs).exits(0);
}

#[test]
fn a_parent_with_a_command_does_not_wait_for_ever_behind_another_line() {
    let parent = json!({"id": "pod", "command": ["sleep", "600"]});
    let specs = [parent, json!({"command": ["true"]}), essential("true")];
    batch(&Rig::new(), &["-j1"], &specs).exits(0);
}

#[test]
fn a_pod_with_services_ends_in_the_servers_batch_at_any_width() {
    let other = json!({"command": ["true"]});
    let specs = [pod(), other, service("a"), essential("true"), service("b")];
    let lines: String = specs.iter().map(|spec| format!("{spec}\n")).collect();
    for jobs in [1, 2] {
        let rig = Rig::new();
        let server = rig.serve(&[]);
        let reply = server.try_call("POST", &format!("/v1/batch?jobs={jobs}"), lines.as_bytes());
        assert_eq!(reply.unwrap().json_lines().len(), specs.len());
        assert_has(&server.status("main"), json!({"exit_code": 0}));
        assert_has(&server.status("a"), json!({"stopped_by": "parent:pod"}));
    }
}

#[test]
fn an_invalid_essential_line_ends_its_pod() {
    let mut main = essential("true");
    main["limits"] = json!({"memory": "lots"});
    let output = batch(&Rig::new(), &["-j1"], &[pod(), service("a"), main]);
    output.fails(125, "line 3: limits.memory");
    assert_eq!(output.json_lines().len(), 3);
}

#[test]
fn the_children_of_a_pod_without_an_essential_one_keep_to_the_width() {
    let rig = Rig::new();
    let alone = json!({
        "parent": "pod", "command": ["sh", "-c", "mkdir /shared/a && sleep 0.05 && rmdir /shared/a"],
        "mounts": [{"source": rig.mkdir("shared"), "target": "/shared"}],
    });
    batch(
        &rig,
        &["-j1"],
        &[pod(), alone.clone(), alone.clone(), alone],
    )
    .exits(0);
}

#[test]
fn a_retry_runs_an_interrupted_pod_again_and_a_complete_one_never() {
    let rig = Rig::new();
    let mut main = essential("test -e /shared/ready && exit; touch /shared/ready; sleep 600");
    main["mounts"] = json!([{"source": rig.mkdir("shared"), "target": "/shared"}]);
    let specs = [pod(), service("a"), main];
    let first = rig.sortie(&["batch", &rig.batch_file(&specs)]).start();
    wait_until("the start", || {
        std::fs::exists(rig.path("shared/ready")).unwrap()
    });
    first.signal(Signal::INT);
    first.finish().exits(1);

    let retry = || {
        let output = batch(&rig, &["--resume", "--retry"], &specs);
        let mut statuses = output.exits(0).json_lines();
        statuses.sort_by_key(|status| status["line"].as_u64());
        statuses
    };
    let second = retry();
    assert_has(&second[2], json!({"outcome": "exited", "exit_code": 0}));
    assert_eq!(retry(), second);
}
