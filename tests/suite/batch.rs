//! `sortie batch`: its input, its slots, its interruptions and its second runs.

use std::{collections::BTreeSet, fs, io::Write, process::Stdio};

use rustix::process::{Pid, Signal, kill_process};

use crate::harness::*;

fn job(id: &str, script: &str) -> Value {
    json!({"id": id, "command": ["sh", "-c", script]})
}

/// A job that can write to the scratch folder `shared`, at `/shared`.
fn sharing(rig: &Rig, id: &str, script: &str) -> Value {
    let mut spec = job(id, script);
    spec["mounts"] = json!([{"source": rig.mkdir("shared"), "target": "/shared"}]);
    spec
}

fn wait_for_file(rig: &Rig, name: &str) {
    wait_until(name, || {
        fs::exists(rig.path(&format!("shared/{name}"))).unwrap()
    });
}

fn engines(rig: &Rig) -> Vec<i32> {
    let is_engine = |pid: &i32| {
        let words = fs::read_to_string(format!("/proc/{pid}/cmdline")).unwrap_or_default();
        words.contains("__engine")
            && fs::read_to_string(format!("/proc/{pid}/cgroup"))
                .is_ok_and(|it| !it.contains(&rig.cgroup_parent))
    };
    rig.processes().into_iter().filter(is_engine).collect()
}

#[test]
fn every_line_gets_its_own_result() {
    let rig = Rig::new();
    let spec = |n| {
        job(
            &format!("j{n}"),
            &format!("echo {n}; echo e{n} >&2; exit {}", n % 7),
        )
    };
    let specs: Vec<_> = (0..rounds(400, 8)).map(spec).collect();
    for (n, status) in rig.batch(&["-j", "50"], &specs).iter().enumerate() {
        let expected =
            json!({"id": format!("j{n}"), "line": n + 1, "outcome": "exited", "exit_code": n % 7});
        assert_has(status, expected);
        assert_eq!(
            log(status, "stdout") + &log(status, "stderr"),
            format!("{n}\ne{n}\n")
        );
    }
    assert_eq!(rig.leaks(), [""; 0]);
}

#[test]
fn the_exit_code_is_that_of_the_worst_line() {
    let rig = Rig::new();
    let (good, bad) = (r#"{"command": ["true"]}"#, r#"{"command": ["false"]}"#);
    for (text, code) in [
        ("", 0),
        (good, 0),
        (&format!("{bad}\n{good}"), 1),
        (&format!("{bad}\n?"), 125),
    ] {
        rig.sortie(&["batch", &rig.write("jobs", text)])
            .finish()
            .exits(code);
    }
}

#[test]
fn an_invalid_line_gets_a_status_and_the_others_run() {
    let rig = Rig::new();
    let long = format!(r#"{{"command": ["{}"]}}"#, "x".repeat(3 << 20));
    let lines = [
        r#"{"id": "a", "comand": []}"#,
        "",
        &long,
        r#"{"id": "b", "command": ["true"]}"#,
    ];
    let output = rig
        .sortie(&["batch", &rig.write("jobs", lines.join("\n"))])
        .finish();
    let statuses = output.exits(125).json_lines();
    let error = json!({"stage": "validating", "message": "line 1: comand: unknown field; did you mean command?"});
    assert_has(
        &statuses[0],
        json!({"id": "a", "line": 1, "outcome": "start_failed", "error": error}),
    );
    assert_eq!(
        statuses[1]["error"]["message"],
        "line 3: it is longer than the limit of 1 MiB"
    );
    assert_has(&statuses[2], json!({"id": "b", "line": 4, "exit_code": 0}));
    assert_eq!(rig.sortie(&["ls", "-q"]).finish().ok(), "b\n");
}

#[test]
fn exactly_as_many_run_at_once_as_were_asked_for() {
    let rig = Rig::new();
    let meet =
        "touch /shared/$(hostname); until [ $(ls /shared | wc -l) -ge 3 ]; do sleep 0.01; done";
    let specs: Vec<_> = (0..7)
        .map(|n| sharing(&rig, &format!("j{n}"), meet))
        .collect();
    let statuses = rig.batch(&["-j", "3"], &specs);
    let time = |status: &Value, state: &str| status["times"][state].as_str().unwrap().to_owned();
    let alive_with = |one: &Value| {
        let moment = time(one, "queued");
        statuses
            .iter()
            .filter(|it| (time(it, "queued")..time(it, "finished")).contains(&moment))
            .count()
    };
    assert_eq!(statuses.iter().map(alive_with).max(), Some(3));
}

#[test]
fn a_line_is_answered_before_the_next_is_written() {
    let rig = Rig::new();
    let mut batch = rig.sortie(&["batch", "-"]).stdin(Stdio::piped()).start();
    for id in ["first", "second"] {
        writeln!(batch.child.stdin.as_mut().unwrap(), "{}", job(id, "true")).unwrap();
        batch.wait_for_stdout(id);
    }
    batch.finish().exits(0);
}

#[test]
fn input_is_read_no_faster_than_it_is_worked_off() {
    let rig = Rig::new();
    let waiting = format!("{}\n", json!({"command": ["sleep", "600"]})).repeat(1_000_000);
    let file = rig.write(
        "jobs",
        format!(
            "{}\n{waiting}",
            sharing(&rig, "a", "touch /shared/a; sleep 600")
        ),
    );
    let mut input = fs::File::open(file).unwrap();
    let batch = rig
        .sortie(&["batch", "-j", "2", "-"])
        .stdin(input.try_clone().unwrap())
        .start();
    wait_for_file(&rig, "a");
    batch.signal(Signal::TERM);
    assert_eq!(batch.finish().exits(1).json_lines().len(), 2);
    assert!(std::io::Seek::stream_position(&mut input).unwrap() <= 128 << 10);
}

#[test]
fn a_reader_that_leaves_ends_the_batch() {
    let rig = Rig::new();
    let script = r#"yes '{"command": ["true"]}' | head -n 100000 | sortie batch - | head -n 1 | wc -l; echo ${PIPESTATUS[2]}"#;
    assert_eq!(rig.shell(script).ok(), "1\n141\n");
}

#[test]
fn ctrl_c_reports_what_ran_and_resume_goes_on() {
    let rig = Rig::new();
    let note = "hostname >> /shared/ran";
    let once = "test -e /shared/ready && exit; trap 'exit 123' TERM; touch /shared/ready; sleep 600 & wait";
    let specs = [
        sharing(&rig, "a", note),
        sharing(&rig, "b", &format!("{note}; {once}")),
        sharing(&rig, "c", note),
    ];
    let batch = rig
        .sortie(&["batch", "-j", "1", &rig.batch_file(&specs)])
        .start();
    wait_for_file(&rig, "ready");
    batch.signal(Signal::INT);
    let interrupted = batch.finish();
    interrupted.fails(1, "with --resume --retry to finish");
    let first = interrupted.json_lines();
    assert_eq!(first.len(), 2);
    assert_has(
        &first[1],
        json!({"id": "b", "outcome": "stopped", "exit_code": 123}),
    );

    let ran = || {
        fs::read_to_string(rig.path("shared/ran"))
            .unwrap()
            .replace('\n', "")
    };
    assert_eq!(rig.batch(&["--resume"], &specs)[..2], first);
    assert_eq!(ran(), "abc");
    assert_eq!(
        rig.batch(&["--resume", "--retry"], &specs)[1]["exit_code"],
        0
    );
    assert_eq!(ran(), "abcb");
}

#[test]
fn resume_refuses_a_line_that_was_edited() {
    let rig = Rig::new();
    let with = |value: &str| json!({"id": "b", "command": ["true"], "env": {"A": value}});
    let first = rig.batch(&["--pin-cpus"], &[job("a", "true"), with("old")]);
    let edited = rig.batch_file(&[job("a", "true"), with("new")]);
    let resume = || (rig.sortie(&["batch", "--resume", "--pin-cpus", &edited])).finish();
    let refused = resume();
    refused.fails(
        125,
        "line 2: b is on record with another spec (`env` differs)",
    );
    assert_eq!(refused.json_lines()[0], first[0]);
    assert_eq!(refused.json_lines()[1]["outcome"], "start_failed");
    rig.sortie(&["rm", "b"]).finish().ok();
    resume().ok();
}

#[test]
fn a_second_ctrl_c_does_not_wait_for_the_grace() {
    let rig = Rig::new();
    let script =
        "trap 'touch /shared/asked' TERM; touch /shared/ready; while :; do sleep 600 & wait; done";
    let mut spec = sharing(&rig, "a", script);
    spec["stop_grace"] = json!(600);
    let batch = rig.sortie(&["batch", &rig.batch_file(&[spec])]).start();
    for step in ["ready", "asked"] {
        wait_for_file(&rig, step);
        batch.signal(Signal::INT);
    }
    assert_has(
        &batch.finish().exits(1).json(),
        json!({"outcome": "stopped", "signal": 9}),
    );
}

#[test]
fn an_id_runs_again_only_with_replace_and_once_in_a_batch() {
    let rig = Rig::new();
    rig.launch(job("a", "echo old"));
    let file = rig.batch_file(&[job("a", "echo new")]);
    rig.sortie(&["batch", &file])
        .finish()
        .fails(125, "--replace");
    assert_eq!(rig.sortie(&["logs", "a"]).finish().ok(), "old\n");

    let twice = [
        job("a", "echo new"),
        job("b", "true"),
        job("a", "echo newer"),
    ];
    let statuses = rig.batch(&["--replace", "-j", "1"], &twice);
    assert_eq!(
        statuses[2]["error"]["message"],
        "line 3: the id a is used twice"
    );
    assert_eq!(rig.sortie(&["logs", "a"]).finish().ok(), "new\n");
}

#[test]
fn the_next_command_cleans_up_after_a_killed_batch() {
    let rig = Rig::new();
    let specs = ["a", "b", "c"].map(|id| sharing(&rig, id, "touch /shared/$(hostname); sleep 600"));
    let batch = rig
        .sortie(&["batch", "-j", "3", &rig.batch_file(&specs)])
        .start();
    ["a", "b", "c"]
        .iter()
        .for_each(|id| wait_for_file(&rig, id));
    drop(batch);
    wait_until("all to die with the batch", || rig.processes().is_empty());
    let statuses = rig.sortie(&["ls", "--json"]).finish().json_lines();
    assert_eq!((statuses.len(), rig.leaks()), (3, vec![]));
    for status in statuses {
        assert_has(&status, json!({"state": "finished", "exit_code": null}));
        // An engine that sees its batch go may begin to stop its containers before it dies too.
        let outcome = status["outcome"].as_str().unwrap();
        assert!(["lost", "stopped"].contains(&outcome), "{status}");
    }
}

#[test]
fn a_batch_outlives_its_engine() {
    let rig = Rig::new();
    let specs = [
        sharing(&rig, "a", "touch /shared/a; sleep 600"),
        job("b", "true"),
    ];
    let batch = rig
        .sortie(&["batch", "-j", "1", &rig.batch_file(&specs)])
        .start();
    wait_for_file(&rig, "a");
    kill_process(Pid::from_raw(engines(&rig)[0]).unwrap(), Signal::KILL).unwrap();
    let statuses = batch.finish().exits(1).json_lines();
    assert_has(
        &statuses[0],
        json!({"id": "a", "state": "finished", "exit_code": null}),
    );
    assert_has(&statuses[1], json!({"id": "b", "exit_code": 0}));
}

#[test]
fn more_engines_are_started_before_descriptors_run_out() {
    let rig = Rig::new();
    let count = 120;
    let file = rig.batch_file(&vec![json!({"command": ["sleep", "600"]}); count]);
    let mut limited = rig.command("prlimit");
    let batch = limited
        .args(["--nofile=1024", SORTIE, "batch", "-j", "500", &file])
        .start();
    let running = || {
        rig.sortie(&["ls", "-q", "--state", "running"])
            .finish()
            .ok()
            .lines()
            .count()
    };
    wait_until("all to run", || {
        running() == count || !batch.stdout().is_empty()
    });
    assert_eq!(batch.stdout(), "");
    assert!(engines(&rig).len() > 2);
    batch.signal(Signal::TERM);
    assert_eq!(batch.finish().json_lines().len(), count);
}

#[test]
fn pinned_jobs_each_have_a_processor_of_their_own() {
    let rig = Rig::new();
    let cores = std::thread::available_parallelism().unwrap().get();
    let script = format!(
        "grep Cpus_allowed_list /proc/self/status | cut -f 2; touch /shared/$(hostname); \
        until [ $(ls /shared | wc -l) = {cores} ]; do sleep 0.01; done"
    );
    let specs: Vec<_> = (0..cores)
        .map(|n| sharing(&rig, &format!("j{n}"), &script))
        .collect();
    let cpu = |status: &Value| log(status, "stdout").trim().parse::<u32>().unwrap();
    let cpus: BTreeSet<_> = rig.batch(&["--pin-cpus"], &specs).iter().map(cpu).collect();
    assert_eq!(cpus.len(), cores);
    rig.sortie(&["batch", "--pin-cpus", "-j", "99999", "-"])
        .finish()
        .fails(125, "processors");
}

#[test]
fn parents_do_not_keep_their_children_from_the_only_slot() {
    let rig = Rig::new();
    let specs = [
        json!({"id": "pod", "pod": true}),
        json!({"id": "server", "command": ["sleep", "600"]}),
        json!({"parent": "server", "essential": true, "command": ["true"]}),
        json!({"parent": "pod", "command": ["true"]}),
        json!({"parent": "nobody", "command": ["true"]}),
    ];
    let statuses = rig.batch(&["-j", "1"], &specs);
    let outcomes: Vec<_> = statuses.iter().map(|status| &status["outcome"]).collect();
    assert_eq!(
        outcomes,
        ["stopped", "stopped", "exited", "exited", "start_failed"]
    );
}

#[test]
fn a_terminal_gets_a_progress_bar() {
    let rig = Rig::new();
    let file = rig.batch_file(&[job("a", "true"), job("b", "false")]);
    let on_terminal = format!("TERM=xterm script -qc 'sortie batch {file} > results' /dev/null");
    let screen = rig.shell(&on_terminal).stdout;
    assert!(screen.contains("2/2 done, 1 failed"), "{screen:?}");
    assert_eq!(
        fs::read_to_string(rig.path("results"))
            .unwrap()
            .lines()
            .count(),
        2
    );
}
