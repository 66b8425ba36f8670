//! `sortie batch` over plain lines, with defaults, and with its ways to halt, order and resume.

use crate::{
    api::{Shared, sh},
    harness::*,
};

fn field(results: &[Value], name: &str) -> Value {
    results
        .iter()
        .map(|it| it.pointer(name).unwrap().clone())
        .collect()
}

#[test]
fn a_line_stays_one_argument() {
    let rig = Rig::new();
    let lines = ["a b", " c ", "$(id) 'x' {} \\", "-n", "{\"json\": 1}"];
    rig.write("lines", lines.join("\r\n"));
    let results = rig
        .shell("sortie batch -k --output -- printf '<%s>' <lines")
        .json_lines();
    assert_eq!(
        field(&results, "/stdout/text"),
        json!(lines.map(|line| format!("<{line}>")))
    );
    rig.write("tests/one.py", "print(1)");
    rig.write("tests/two 2.py", "open('r', 'w').write('2')");
    let sweep = "ls tests/* | sortie batch -k --output -m 256m --fetch {} --collect 'r:out/{/.}-{#},optional' -- python3 {/}";
    let results = rig.shell(sweep).exits(0).json_lines();
    assert_eq!(field(&results, "/stdout/text"), json!(["1\n", ""]));
    assert_eq!(
        field(&results, "/spec/limits/memory"),
        json!([256 << 20, 256 << 20])
    );
    assert_eq!(rig.shell("cat 'out/two 2-2'").ok(), "2");
}

#[test]
fn flags_are_defaults_that_a_line_overrides() {
    let rig = Rig::new();
    let flags = [
        "--output",
        "--rootfs",
        &rig.rootfs(),
        "--read-only",
        "-e",
        "A=1",
        "-e",
        "B=2",
        "-m",
        "64m",
        "--timeout",
        "1h",
    ];
    let script = ["sh", "-c", "echo $A$B; touch /x"];
    let own = json!({"command": script, "env": {"B": "3"}, "limits": {"memory": "32m"}, "read_only": false, "cwd": null});
    let results = rig.batch(&flags, &[json!({"command": script}), own]);
    assert_eq!(field(&results, "/stdout/text"), json!(["12\n", "13\n"]));
    assert_eq!(field(&results, "/exit_code"), json!([1, 0]));
    assert_has(
        &results[1],
        json!({"spec": {"limits": {"memory": 32 << 20, "time": results[0]["spec"]["limits"]["time"]}}}),
    );
    rig.shell("echo a | sortie batch -m 1 -- true")
        .fails(125, "limits.memory");
    rig.shell("echo a | sortie batch --id a -- true")
        .fails(125, "--id");
    rig.shell("echo a | sortie batch - --halt later")
        .fails(125, "soon or now");
}

#[test]
fn results_keep_their_order_and_a_slow_line_holds_up_no_other() {
    let rig = Rig::new();
    let shared = Shared::new(&rig);
    let mut specs = vec![shared.spec(Shared::WAIT), json!({"nonsense": 1})];
    specs.extend(
        (0..20)
            .map(|_| sh("true"))
            .chain([shared.spec("touch /shared/go")]),
    );
    let results = rig
        .sortie(&["batch", "-k", "-j", "2", &rig.batch_file(&specs)])
        .finish()
        .json_lines();
    assert_eq!(field(&results, "/line"), json!(Vec::from_iter(1..=23)));
}

#[test]
fn a_halt_starts_no_more_and_may_stop_the_rest() {
    let rig = Rig::new();
    let outcomes = |flags: &str, lines: &str| {
        rig.write("lines", lines);
        let output = rig.shell(&format!("sortie batch -k {flags} lines -- sh -c"));
        field(&output.exits(1).json_lines(), "/outcome")
    };
    assert_eq!(
        outcomes("-j 1 --halt", "true\nfalse\ntrue"),
        json!(["exited", "exited"])
    );
    assert_eq!(
        outcomes("-j 1 --halt soon,fail=2", "false\ntrue\nfalse\ntrue"),
        json!(["exited", "exited", "exited"])
    );
    assert_eq!(
        outcomes("-j 2 --halt now", "sleep 600\nfalse\ntrue"),
        json!(["stopped", "exited"])
    );
}

#[test]
fn lines_without_an_id_are_resumed_by_their_spec() {
    let rig = Rig::new();
    let shared = Shared::new(&rig);
    let sweep = |flags: &str, lines: &str| {
        rig.write("lines", lines);
        rig.shell(&format!(
            "sortie batch -j 1 {flags} -v $PWD/shared:/s lines -- sh -c 'printf {{}} >>/s/ran'"
        ))
        .exits(0)
        .json_lines()
    };
    let first = sweep("", "a\nb\na");
    let second = sweep("--resume", "c\na\nb\na\na");
    assert_eq!(shared.read("ran").unwrap(), "abaca");
    assert_eq!((second.len(), &second[2]["id"]), (5, &first[1]["id"]));
    sweep("", "a");
    assert_eq!(shared.read("ran").unwrap(), "abacaa");
    // That run got no further than its first line, and the results before it are stale.
    sweep("--resume", "a\nb");
    sweep("--resume", "a\nb");
    assert_eq!(shared.read("ran").unwrap(), "abacaab");
}

#[test]
fn braces_in_an_env_file_or_in_the_callers_variable_are_no_placeholder() {
    let rig = Rig::new();
    rig.write("env", "A={}\n");
    let sweep = |flags: &str| {
        let script = format!(
            "echo x | B={{}} sortie batch --output --env-file env -e B {flags} -- sh -c 'echo $A $B $C $1' sh"
        );
        field(&rig.shell(&script).exits(0).json_lines(), "/stdout/text")
    };
    assert_eq!(sweep(""), json!(["{} {} x\n"]));
    assert_eq!(sweep("-e C={}y"), json!(["{} {} xy\n"]));
}

#[test]
fn the_servers_batch_stops_a_pod_whose_essential_line_is_invalid() {
    let rig = Rig::new();
    let server = rig.serve(&[]);
    for (pod, mistake) in [
        ("a", json!({"comand": ["true"]})),
        ("b", json!({"command": [""]})),
    ] {
        let mut test = mistake;
        (test["parent"], test["essential"]) = (json!(pod), json!(true));
        let lines = [
            json!({"id": pod, "pod": true}),
            json!({"parent": pod, "command": ["sleep", "600"]}),
            test,
        ];
        let body = lines.map(|line| format!("{line}\n")).concat();
        let mut results = server
            .try_call("POST", "/v1/batch?jobs=1", body.as_bytes())
            .unwrap()
            .json_lines();
        results.sort_by_key(|result| result["line"].as_u64());
        assert_eq!(
            field(&results, "/outcome"),
            json!(["stopped", "stopped", "start_failed"])
        );
    }
}
