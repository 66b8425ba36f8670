use std::{path::Path, time::Duration};

use proptest::{prelude::*, test_runner::RngSeed};
use serde_json::{Value, json};

use super::*;
use crate::fuzz::survives_storage;

fn checked(json: &str) -> Result<Spec, SpecError> {
    let spec: Spec = from_json(json.as_bytes())?;
    spec.validate().map(|()| spec)
}

/// A spec with a command, and with `fields` besides.
fn with(fields: Value) -> Result<Spec, SpecError> {
    let mut spec = json!({"command": ["true"]});
    (spec.as_object_mut().unwrap()).extend(fields.as_object().unwrap().clone());
    checked(&spec.to_string())
}

#[track_caller]
fn refused(result: Result<Spec, SpecError>, words: &str) {
    let message = result.map(drop).expect_err(words).0;
    assert!(message.contains(words), "no {words:?} in {message:?}");
    assert!(message.len() < 2000 && !message.contains(char::is_control));
}

#[test]
fn an_unknown_field_gets_the_nearest_known_one() {
    for (fields, message) in [
        (
            json!({"comand": []}),
            "comand: unknown field; did you mean command?",
        ),
        (json!({"memory": 1}), "did you mean limits.memory?"),
        (
            json!({"limits": {"quux": 1}}),
            "unknown field; the fields are memory, ",
        ),
        (json!({"shm_size": 1}), "unknown field; the fields are"),
        (json!({"Stop-Signal": 1}), "did you mean stop_signal?"),
        (
            json!({"limits": {"timeout": 1}}),
            "limits.timeout: unknown field; did you mean time?",
        ),
        (
            json!({"mounts": [{"readonly": true}]}),
            "did you mean read_only?",
        ),
        (json!({"\u{1b}[2J\n".repeat(9999): 1}), "unknown field"),
    ] {
        refused(with(fields), message);
    }
}

#[test]
fn what_is_not_a_spec_is_told_why() {
    refused(checked(r#"["a", ["true"]]"#), "expected a JSON object");
    refused(
        checked(r#"{"command": ["a"],}"#),
        "invalid JSON at column 19: trailing comma",
    );
    refused(checked(r#"{"command": ["a"]} x"#), "trailing characters");
    refused(
        checked(r#"{"command": "echo hi"}"#),
        "command: write a list of words",
    );
    refused(checked("{}"), "nothing to run");
    refused(
        with(json!({"env": ["A=1"]})),
        "env: invalid type: list, expected an object",
    );
    refused(with(json!({"limits": 5})), "expected an object");
    refused(
        with(json!({"limits": {"blkio_weight": -1}})),
        "limits.blkio_weight: -1 is not a whole number from 0 to 65535",
    );
    refused(
        checked(r#"{"tty": true, "tty": true}"#),
        "duplicate field `tty`",
    );
    refused(
        with(json!({"stdin": {"txt": ""}})),
        "expected one of `path`, `text`, `base64`, `blob`",
    );
    refused(
        with(json!({"tmpfs": [{}]})),
        "tmpfs[0]: missing field `target`",
    );
    let nested = format!(r#"{{"network_args": {{"a": {}"#, "[".repeat(100_000));
    refused(checked(&nested), "recursion limit");
}

#[test]
fn an_error_does_not_quote_the_value_of_a_variable() {
    for env in [
        json!({"PIN": 4711}),
        json!("PIN=4711"),
        json!({"PIN=4711": ""}),
    ] {
        let message = with(json!({"env": env})).unwrap_err().0;
        assert!(
            message.starts_with("env") && !message.contains("4711"),
            "{message}"
        );
    }
}

#[test]
fn a_ulimit_takes_the_unit_of_its_resource() {
    let both = |name: &str, amount: Value| {
        with(json!({"ulimits": {name: {"soft": amount, "hard": amount}}}))
    };
    for (name, amount, expected) in [
        ("stack", json!("256m"), 256 << 20),
        ("stack", json!(i64::MAX), i64::MAX),
        ("core", json!(0), 0),
        ("cpu", json!("1m"), 60),
        ("nofile", json!("1024"), 1024),
        ("memlock", json!("unlimited"), -1),
    ] {
        assert_eq!(both(name, amount).unwrap().ulimits[name].soft, expected);
    }
    refused(
        both("nofile", json!("1m")),
        "nofile: \"1m\" is not a whole number",
    );
    refused(both("cpu", json!("1.5s")), "not a whole number");
}

#[test]
fn no_limit_on_processes_is_spelled_as_in_docker() {
    let spec = with(json!({"limits": {"pids": -1}})).unwrap();
    let resources = resources::Resources::from_limits(&spec.limits).unwrap();
    assert_eq!(resources.pids, Some(resources::Bound::Unlimited));
    assert_eq!(json!(spec.limits), json!({"pids": 4_194_304}));
    refused(with(json!({"limits": {"pids": 0}})), "or -1 for no limit");
}

#[test]
fn null_is_the_same_as_absent() {
    let nulls = json!({"env": null, "keep": null, "limits": {"memory": null}, "id": null});
    assert_eq!(with(nulls), with(json!({})));
}

#[test]
fn a_spec_that_cannot_be_meant_is_refused_by_field() {
    let twice = json!({"container": 0, "host": 5, "size": 2});
    for (fields, message) in [
        (json!({"image": "a", "rootfs": "/"}), "only one of"),
        (
            json!({"rootfs": "here"}),
            "rootfs: \"here\" is not an absolute path",
        ),
        (json!({"command": ["a\0"]}), "NUL"),
        (json!({"env": {"A=B": ""}}), "env: \"A=\" is not a name"),
        (json!({"user": "1:"}), "USER:GROUP"),
        (json!({"hostname": "a\nb"}), "hostname"),
        (
            json!({"mounts": [{"source": "/a", "target": "/"}]}),
            "nothing can be mounted on /",
        ),
        (
            json!({"collect": [{"path": "../x", "to": "/a"}]}),
            "may not have ..",
        ),
        (json!({"fetch": [{"url": "ftp://h/x"}]}), "fetch.url"),
        (
            json!({"fetch": [{"url": "/x", "sha256": "abc"}]}),
            "64 hexadecimal",
        ),
        (json!({"limits": {"memory": 0}}), "leave it out"),
        (json!({"limits": {"cpuset_cpus": "3-1"}}), "such as 0-3,7"),
        (json!({"publish": ["80:80"]}), "needs a CNI network"),
        (json!({"ports": []}), "set network to host"),
        (json!({"essential": true}), "no parent"),
        (json!({"id": "a", "parent": "a"}), "itself"),
        (json!({"pod": true}), "a pod has no command"),
        (json!({"cap_add": ["net_row"]}), "did you mean NET_RAW?"),
        (
            json!({"ulimits": {"nofile": {"soft": -1, "hard": 5}}}),
            "above its hard limit",
        ),
        (json!({"userns": {"uid_map": [twice, twice]}}), "overlap"),
    ] {
        refused(with(fields), message);
    }
}

#[test]
fn each_limit_on_size_holds_at_its_edge() {
    fn map(count: usize) -> Value {
        (0..count).map(|n| (format!("K{n}"), "v")).collect()
    }
    type Fields = fn(usize) -> Value;
    let edges: [(usize, Fields); _] = [
        (16_384, |n| json!({"command": vec!["x"; n]})),
        (131_071, |n| json!({"command": ["x".repeat(n)]})),
        (4096, |n| json!({"env": map(n)})),
        (256, |n| json!({"labels": map(n)})),
        (8192, |n| json!({"labels": {"a": "x".repeat(n)}})),
        (4095, |n| json!({"cwd": "/".repeat(n)})),
        (1024, |n| json!({"tmpfs": vec![json!({"target": "/t"}); n]})),
        (16, |n| {
            let nested = (0..n).fold(json!(0), |inner, _| json!([inner]));
            json!({"network": "n", "network_args": {"a": nested}})
        }),
        (
            Spec::MAX_BYTES - 40,
            |n| json!({"stdin": {"text": "x".repeat(n)}}),
        ),
    ];
    for (most, fields) in edges {
        assert_eq!(with(fields(most)).map(drop), Ok(()));
        refused(with(fields(most + 1)), "the limit of");
    }
}

#[test]
fn only_host_paths_are_made_absolute() {
    let spec = |base: &str| {
        let spec = json!({"rootfs": format!("{base}r"), "seccomp": "unconfined", "cwd": "w",
            "fetch": [{"url": format!("{base}f"), "to": "t"}, {"url": "http://h/f"}],
            "collect": [{"path": "p", "to": format!("{base}into/")}],
            "mounts": [{"source": "s", "target": "t", "from": "parent"}]});
        from_json::<Spec>(spec.to_string().as_bytes()).unwrap()
    };
    let mut relative = spec("./");
    relative.make_absolute(Path::new("/base"));
    assert_eq!(json!(relative), json!(spec("/base/")));
}

#[test]
fn units_are_read_however_they_are_spelled() {
    for size in [
        "64m", "64M", "64MiB", " 64 mb ", "65536k", "0.0625g", "67108864",
    ] {
        assert_eq!(size.parse(), Ok(Size(64 << 20)));
    }
    for span in ["90", "90.0", "1m30s", "1m 30s", "1M30S", "90000ms", "1.5m"] {
        assert_eq!(span.parse(), Ok(Span(Duration::from_secs(90))));
    }
    for wrong in [
        "",
        "-1",
        "1,5g",
        "1e3",
        "m",
        "NaN",
        "1.2.3",
        "99999999999999999999t",
    ] {
        assert!(
            wrong.parse::<Size>().is_err() && wrong.parse::<Span>().is_err(),
            "{wrong}"
        );
    }
}

#[test]
fn an_offset_is_read_with_or_without_its_colon() {
    let utc = "2026-01-05T08:30:00Z".parse::<Timestamp>().unwrap();
    for time in ["10:00:00+01:30", "10:00:00+0130", "07:30:00-0100"] {
        assert_eq!(format!("2026-01-05T{time}").parse(), Ok(utc));
    }
    for time in ["10:00:00", "10:00:00+130", "10:00:00+", "10:00:00+1:30"] {
        assert!(format!("2026-01-05T{time}").parse::<Timestamp>().is_err());
    }
}

proptest! {
    #![proptest_config(ProptestConfig {
        cases: 2000,
        rng_seed: RngSeed::Fixed(1),
        failure_persistence: None,
        ..ProptestConfig::default()
    })]

    #[test]
    fn quantities_survive_storage(text in r"[0-9]{0,20}(\.[0-9]{0,12})? ?(|k|m|G|MiB|t|s|ms|ns|h|d|é)") {
        survives_storage::<Size>(&text);
        survives_storage::<Span>(&text);
        survives_storage::<Cpus>(&text);
        survives_storage::<Pids>(&text);
    }

    #[test]
    fn ports_and_names_survive_storage(
        text in r"(|1\.2\.3\.4:|\[::1\]:|sig|RTMIN\+|rtmax-|é)[0-9]{0,5}([-:][0-9]{1,5})?(|/udp|/)",
    ) {
        survives_storage::<PortRange>(&text);
        survives_storage::<Publish>(&text);
        survives_storage::<Signal>(&text);
        survives_storage::<Network>(&text);
        survives_storage::<Id>(&text);
    }

    #[test]
    fn times_survive_storage(
        text in r"(1970|2026|9999)-[01][0-2]-[0-3][01][Tt ][01][0-9]:00:[0-6]0(\.[0-9]{1,9})?(Z|z|[-+é][0-2][0-9]:[03]0|)",
    ) {
        survives_storage::<Timestamp>(&text);
    }

    #[test]
    fn a_damaged_spec_is_read_or_refused_in_one_line(at in 0usize..90, cut in 0usize..4, put in ".{0,3}") {
        let mut text = json!({"command": ["a"], "limits": {"time": "1s"}, "env": {"A": "b"},
            "tmpfs": [{"target": "/t"}], "stop_signal": 9}).to_string();
        text.replace_range(at..at + cut, &put);
        if let Err(message) = checked(&text) {
            refused(Err(message), "");
        }
    }
}
