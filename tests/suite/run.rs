//! `sortie run` as a shell sees it: streams, signals and exit codes.

use std::{fs, io::Write, process::Stdio};

use rustix::process::Signal;

use crate::harness::*;

#[test]
fn hello_needs_no_image_and_leaves_no_record() {
    let rig = Rig::new();
    let output = rig.sortie(&["run", "echo", "hello"]).finish();
    assert_eq!(
        (output.ok().as_str(), output.stderr.as_str()),
        ("hello\n", "")
    );
    assert_eq!(fs::read_dir(rig.path("dir/containers")).unwrap().count(), 0);
}

#[test]
fn the_three_streams_are_the_callers() {
    let rig = Rig::new();
    let script = "seq 100000 | sortie run sh -c 'tac; echo aside >&2' | sed -n '1p;$p'";
    let output = rig.shell(script);
    assert_eq!(
        (output.ok().as_str(), output.stderr.as_str()),
        ("100000\n1\n", "aside\n")
    );
    rig.write("input", "from a file");
    assert_eq!(rig.run(&["--stdin", "input", "cat"]).ok(), "from a file");
}

#[test]
fn output_arrives_while_the_command_runs() {
    let rig = Rig::new();
    let mut command = rig.sortie(&["run", "--keep", "cat"]);
    let mut cat = command.stdin(Stdio::piped()).start();
    cat.child
        .stdin
        .as_mut()
        .unwrap()
        .write_all(b"ping\n")
        .unwrap();
    cat.wait_for_stdout("ping");
    cat.finish().exits(0);
}

#[test]
fn a_reader_that_leaves_ends_the_command() {
    let rig = Rig::new();
    for flags in ["", "--keep"] {
        let script = format!("sortie run {flags} yes | head -n 1; echo ${{PIPESTATUS[0]}}");
        assert_eq!(rig.shell(&script).ok(), "y\n141\n");
    }
}

#[test]
fn the_exit_code_says_how_it_ended() {
    let rig = Rig::new();
    rig.run(&["sh", "-c", "exit 3"]).exits(3);
    rig.run(&["sh", "-c", "kill -USR1 $$"]).exits(138);
    rig.run(&["--timeout", "50ms", "sleep", "600"])
        .fails(124, "time limit of 50ms");
    rig.run(&["/etc/passwd"]).fails(126, "/etc/passwd");
    rig.run(&["no-such-program"]).fails(127, "no-such-program");
}

#[test]
fn the_status_file_tells_whose_125_it_is() {
    let rig = Rig::new();
    let theirs = rig.run(&["sh", "-c", "exit 125"]);
    assert_eq!(theirs.exits(125).stderr, "");
    assert_has(
        &theirs.status,
        json!({"outcome": "exited", "exit_code": 125}),
    );
    for flags in [["--rootfs", "missing"], ["--pids-limit", "0"]] {
        let ours = rig.run(&[flags[0], flags[1], "true"]);
        ours.exits(125);
        assert_has(
            &ours.status,
            json!({"outcome": "start_failed", "exit_code": null}),
        );
    }
}

#[test]
fn signals_are_passed_on() {
    let rig = Rig::new();
    let script = "trap 'echo usr1' USR1; trap 'exit 123' TERM; echo ready; while :; do sleep 600 & wait; done";
    let job = rig.sortie(&["run", "sh", "-c", script]).start();
    job.wait_for_stdout("ready");
    job.signal(Signal::USR1);
    job.wait_for_stdout("usr1");
    job.signal(Signal::TERM);
    job.finish().exits(123);
}

#[test]
fn a_second_ctrl_c_kills() {
    let rig = Rig::new();
    let script = "trap 'echo no' INT; echo ready; while :; do sleep 600 & wait; done";
    let job = rig.sortie(&["run", "sh", "-c", script]).start();
    job.wait_for_stdout("ready");
    job.signal(Signal::INT);
    job.wait_for_stdout("no");
    job.signal(Signal::INT);
    job.finish().exits(137);
}

#[test]
fn a_hangup_is_not_passed_on_under_nohup() {
    let rig = Rig::new();
    let script =
        "trap 'echo hup' HUP; trap 'exit 0' TERM; echo ready; while :; do sleep 600 & wait; done";
    let mut nohup = rig.command("nohup");
    let job = nohup.args([SORTIE, "run", "sh", "-c", script]).start();
    job.wait_for_stdout("ready");
    job.signal(Signal::HUP);
    job.signal(Signal::TERM);
    assert_eq!(job.finish().ok(), "ready\n");
}

#[test]
fn keep_leaves_the_record_the_logs_and_the_sandbox() {
    let rig = Rig::new();
    let args = [
        "--keep",
        "--id",
        "a",
        "sh",
        "-c",
        "echo out; echo kept > file",
    ];
    let ran = rig.run(&args);
    assert_eq!(
        (ran.ok(), log(&ran.status, "stdout")),
        ("out\n".into(), "out\n".into())
    );
    let file = format!("{}/file", ran.status["sandbox_path"].as_str().unwrap());
    assert_eq!(fs::read_to_string(file).unwrap(), "kept\n");
    rig.run(&args).fails(125, "a");
    assert_eq!(rig.sortie(&["inspect", "a"]).finish().json(), ran.status);
}

#[test]
fn the_next_command_cleans_up_after_a_killed_run() {
    let rig = Rig::new();
    let job = |flags: &[&str]| {
        let mut command = rig.sortie(&["run", "-m", "64m"]);
        let job = command
            .args(flags)
            .args(["sh", "-c", "echo ready; sleep 600"])
            .start();
        job.wait_for_stdout("ready");
        job
    };
    let jobs = [job(&["--id", "kept", "--keep"]), job(&["--id", "unkept"])];
    drop(jobs);
    wait_until("the containers to die with run", || {
        rig.processes().is_empty()
    });
    assert_eq!(rig.sortie(&["ls", "-q"]).finish().ok(), "kept\n");
    assert_eq!(rig.leaks(), [""; 0]);
    let status = rig.sortie(&["inspect", "kept"]).finish().json();
    assert_has(&status, json!({"state": "finished", "exit_code": null}));
}

#[test]
fn many_runs_share_one_directory_and_one_wins_an_id() {
    let rig = Rig::new();
    let start = |_| {
        rig.sortie(&["run", "--keep", "--id", "only", "echo", "won"])
            .start()
    };
    let jobs: Vec<_> = (0..rounds(12, 3)).map(start).collect();
    let outputs: Vec<_> = jobs.into_iter().map(Process::finish).collect();
    let winners = outputs.iter().filter(|output| output.code != 125);
    assert_eq!(winners.map(Output::ok).collect::<Vec<_>>(), ["won\n"]);
}

#[test]
fn run_takes_global_flags_on_either_side_and_is_a_plain_word_elsewhere() {
    let rig = Rig::new();
    let script = "sortie --dir other run --keep --id run echo before &&
        sortie run --dir other echo after && sortie --dir other logs run";
    assert_eq!(rig.shell(script).ok(), "before\nafter\nbefore\n");
    let help = rig.sortie(&["run", "--help"]).finish().ok();
    assert!(help.starts_with("Run one container"), "{help}");
    let help = rig.sortie(&["--help", "run"]).finish().ok();
    assert!(help.contains("batch"), "{help}");
}

#[test]
fn an_empty_variable_is_an_unset_one() {
    let rig = Rig::new();
    let script = "mkdir state && export XDG_STATE_HOME=$PWD/state && chmod 777 state && cp $(which sortie) . &&
        SORTIE_PULL= SORTIE_FETCH_STALL= sortie run echo hello &&
        SORTIE_DIR= setpriv --reuid 1000 --regid 1000 --clear-groups ./sortie image prune && ls state";
    assert_eq!(rig.shell(script).ok(), "hello\nfreed 0 B\nsortie\n");
}

#[test]
fn runs_that_begin_at_once_in_one_directory_all_succeed() {
    let rig = Rig::new();
    let count = rounds(120, 8);
    let script = format!("seq {count} | xargs -P 8 -I @ sortie run echo @ | wc -l");
    assert_eq!(rig.shell(&script).ok(), format!("{count}\n"));
}
