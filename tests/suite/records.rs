//! `ls`, `inspect`, `logs` and `rm` without a server.

use std::{fs, io::Write, process::Stdio};

use crate::harness::*;

fn two_finished(rig: &Rig) -> Vec<Value> {
    let script = "echo out; echo err >&2; exit 3";
    let specs = [
        json!({"id": "z", "command": ["sh", "-c", script], "labels": {"team": "a"}}),
        json!({"id": "y", "command": ["missing"], "labels": {"team": "b"}, "keep": true}),
    ];
    rig.batch(&["-j", "1"], &specs)
}

#[test]
fn ls_lists_the_oldest_first_and_filters() {
    let rig = Rig::new();
    two_finished(&rig);
    for (flags, ids) in [
        ("", "z\ny\n"),
        ("-l team", "z\ny\n"),
        ("-l team=b", "y\n"),
        ("--outcome exited,lost", "z\n"),
        ("--state running", ""),
    ] {
        assert_eq!(rig.shell(&format!("sortie ls -q {flags}")).ok(), ids);
    }
    let table = rig.sortie(&["ls"]).finish().ok();
    assert!(
        table
            .lines()
            .nth(1)
            .unwrap()
            .starts_with("z         finished  exited (3)  "),
        "{table}"
    );
}

#[test]
fn a_command_cannot_write_on_the_terminal_of_whoever_lists_it() {
    let rig = Rig::new();
    rig.launch(json!({"command": ["true", "\u{1b}[2J\nfake\u{202e}"]}));
    let table = rig.sortie(&["ls"]).finish().ok();
    assert!(
        table.ends_with("true \\u{1b}[2J\\nfake\\u{202e}\n"),
        "{table:?}"
    );
}

#[test]
fn inspect_and_logs_give_what_batch_did() {
    let rig = Rig::new();
    let mut status = two_finished(&rig).remove(0);
    status.as_object_mut().unwrap().remove("line");
    assert_eq!(rig.sortie(&["inspect", "z"]).finish().json(), status);
    let both = rig.sortie(&["logs", "-f", "z"]).finish();
    assert_eq!(
        (both.ok().as_str(), both.stderr.as_str()),
        ("out\n", "err\n")
    );
    assert_eq!(
        rig.shell("sortie logs --stream stderr --offset 1 z").ok(),
        "rr\n"
    );
}

#[test]
fn rm_goes_on_past_an_unknown_id_and_all_spares_what_is_kept() {
    let rig = Rig::new();
    two_finished(&rig);
    assert_eq!(rig.sortie(&["rm", "--all"]).finish().ok(), "z\n");
    for command in ["inspect", "logs"] {
        rig.sortie(&[command, "z"])
            .finish()
            .fails(125, "z: no such container");
    }
    rig.sortie(&["rm", "z", "y"])
        .finish()
        .fails(125, "z: no such container");
    assert_eq!(
        rig.shell("find dir/containers dir/trash -mindepth 1").ok(),
        ""
    );
}

#[test]
fn a_damaged_result_is_named_and_hides_no_other() {
    let rig = Rig::new();
    two_finished(&rig);
    fs::write(rig.path("dir/containers/z/status.json"), "{\"vers").unwrap();
    let listed = rig.sortie(&["ls", "-q"]).finish();
    listed.fails(0, "damaged");
    assert_eq!(listed.stdout, "y\n");
    rig.sortie(&["inspect", "z"]).finish().fails(125, "damaged");
    rig.sortie(&["rm", "z"]).finish().ok();
}

#[test]
fn a_live_container_of_another_command_is_shown_followed_and_not_removed() {
    let rig = Rig::new();
    let mut run = rig.sortie(&["run", "--keep", "--id", "a", "cat"]);
    let mut run = run.stdin(Stdio::piped()).start();
    let running = || {
        rig.sortie(&["ls", "-q", "--state", "running"])
            .finish()
            .ok()
    };
    wait_until("it to be listed", || running() == "a\n");
    assert_eq!(
        rig.sortie(&["inspect", "a"]).finish().json()["state"],
        "running"
    );
    rig.sortie(&["rm", "-f", "a"])
        .finish()
        .fails(125, "not finished");

    let follower = rig.sortie(&["logs", "-f", "a"]).start();
    run.child
        .stdin
        .as_mut()
        .unwrap()
        .write_all(b"late\n")
        .unwrap();
    follower.wait_for_stdout("late");
    run.finish().exits(0);
    assert_eq!(follower.finish().ok(), "late\n");
}

#[test]
fn a_directory_with_somebody_elses_files_is_refused_and_left_alone() {
    let rig = Rig::new();
    for name in ["etc", "trash", "containers"] {
        let folder = rig.mkdir(&format!("own-{name}/{name}"));
        let file = rig.write(&format!("own-{name}/{name}/mine"), "kept");
        let directory = format!("{folder}/..");
        let refused = rig.sortie(&["--dir", &directory, "run", "true"]).finish();
        refused.fails(125, "not a sortie directory");
        assert_eq!(std::fs::read_to_string(file).unwrap(), "kept");
    }
}

#[test]
fn a_reader_makes_no_directory() {
    let rig = Rig::new();
    assert_eq!(rig.shell("sortie ls -q && sortie rm --all").ok(), "");
    for command in ["inspect", "logs", "rm"] {
        (rig.sortie(&[command, "a"]).finish()).fails(125, "a: no such container");
    }
    assert!(!fs::exists(&rig.dir).unwrap());
}
