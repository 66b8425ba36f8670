//! What a job writes, on its way to logs or to the caller of `run`.

use std::fs;

use crate::harness::*;

fn shell_job(script: &str) -> Value {
    json!({"command": ["sh", "-c", script]})
}

fn numbers(last: usize) -> String {
    (1..=last).map(|number| format!("{number}\n")).collect()
}

/// Concourse 6775. The logs are read the moment that each status appears.
#[test]
fn all_output_is_there_before_the_result_is() {
    let rig = Rig::new();
    let count = rounds(100, 4);
    let file = rig.batch_file(&vec![shell_job("seq 20000; echo end >&2"); count]);
    let sizes = format!(
        "sortie batch -j 8 {file} | jq --unbuffered -r '.stdout_path + \" \" + .stderr_path' |
         while read -r paths; do cat $paths | wc -c; done"
    );
    let expected = format!("{}\n", numbers(20_000).len() + 4).repeat(count);
    assert_eq!(rig.shell(&sizes).ok(), expected);
}

/// Moby 41052.
#[test]
fn a_background_child_that_holds_stdout_delays_nothing() {
    let rig = Rig::new();
    let command = ["payload", "daemon", "say", "last"];
    let status = rig.launch(json!({"rootfs": rig.rootfs(), "command": command}));
    assert_has(&status, json!({"exit_code": 0, "output_complete": true}));
    assert_eq!(log(&status, "stdout"), "last\n");
    let piped = "sortie run --rootfs rootfs payload daemon say last | cat";
    assert_eq!(rig.shell(piped).ok(), "last\n");
    assert_eq!(rig.processes(), [0; 0]);
}

/// Podman 9096.
#[test]
fn half_a_million_one_byte_writes_are_all_kept_in_flat_memory() {
    let rig = Rig::new();
    let count = rounds(500_000, 5000);
    let batch = rig
        .sortie(&["batch", "-j", "1", "-"])
        .stdin(std::process::Stdio::piped())
        .start();
    let mut done = 0;
    let mut peak_after = |bytes: usize| {
        let spec =
            json!({"rootfs": rig.rootfs(), "command": ["payload", "dribble", bytes.to_string()]});
        let mut stdin = batch.child.stdin.as_ref().unwrap();
        std::io::Write::write_all(&mut stdin, format!("{spec}\n").as_bytes()).unwrap();
        done += 1;
        wait_until("the status", || {
            batch.stdout().matches('\n').count() == done
        });
        let status = serde_json::from_str(batch.stdout().lines().last().unwrap()).unwrap();
        assert!(log(&status, "stdout") == "x".repeat(bytes));
        rig.processes().into_iter().map(anonymous_kib).sum::<u64>()
    };
    let (before, after) = (peak_after(100), peak_after(count));
    assert!(after < before + 2048, "from {before} KiB to {after} KiB");
    batch.finish().ok();
}

fn anonymous_kib(pid: i32) -> u64 {
    let status = fs::read_to_string(format!("/proc/{pid}/status")).unwrap_or_default();
    let line = status
        .lines()
        .find_map(|line| line.strip_prefix("RssAnon:"));
    line.map_or(0, |line| {
        line.trim_end_matches("kB").trim().parse().unwrap()
    })
}

/// nerdctl 4603.
#[test]
fn a_full_disk_is_reported_and_blocks_neither_the_job_nor_the_next() {
    let rig = Rig::new();
    rig.tmpfs(&rig.dir, "size=8m");
    // So little is left that the job stays too small to be ended for it.
    let fill = "sortie run true; cat /dev/zero >dir/filler; truncate -s -400k dir/filler";
    rig.shell(fill).ok();
    let flood = "head -c 200000 /dev/zero >/tmp/ballast; head -c 30000000 /dev/zero; exit 3";
    let statuses = rig.batch(&["-j", "1"], &[shell_job(flood), shell_job("echo fine")]);
    let error = json!({"stage": "output", "errno": libc::ENOSPC});
    assert_has(
        &statuses[0],
        json!({"exit_code": 3, "output_complete": false, "error": error}),
    );
    assert_has(
        &statuses[1],
        json!({"exit_code": 0, "output_complete": true}),
    );
    assert_eq!(log(&statuses[1], "stdout"), "fine\n");
}

#[test]
fn the_output_limit_keeps_exactly_that_much() {
    let rig = Rig::new();
    let job = |script| json!({"command": ["sh", "-c", script], "limits": {"output": 6}});
    let jobs = [
        "exec yes",
        "printf 1234; printf 567 >&2",
        "printf 123; printf 456 >&2",
    ]
    .map(job);
    let outcomes = ["output_exceeded", "output_exceeded", "exited"];
    for (status, outcome) in rig.batch(&[], &jobs).iter().zip(outcomes) {
        assert_has(
            status,
            json!({"outcome": outcome, "output_complete": outcome == "exited"}),
        );
        assert_eq!(log(status, "stdout").len() + log(status, "stderr").len(), 6);
    }
    let ran = rig.run(&["--max-output", "6", "yes"]);
    assert_eq!(ran.stdout, "y\ny\ny\n");
    assert_has(
        &ran.status,
        json!({"outcome": "output_exceeded", "limits_hit": ["output"]}),
    );
}

#[test]
fn rotation_keeps_the_newest_bytes_and_logs_joins_them() {
    let rig = Rig::new();
    let rotate = json!({"size": "10k", "files": 3});
    rig.launch(json!({"id": "job", "command": ["seq", "20000"], "log_rotate": rotate}));
    let (kept, all) = (rig.sortie(&["logs", "job"]).finish().ok(), numbers(20_000));
    assert_eq!(kept.len(), 2 * 10_240 + all.len() % 10_240);
    assert!(all.ends_with(&kept));
}

#[test]
fn any_user_can_reopen_its_streams_by_name() {
    let rig = Rig::new();
    let script = "echo 1; echo 2 >/dev/stdout; echo 3; echo 4 >/dev/stderr";
    let status = rig.launch(json!({"command": ["sh", "-ec", script], "user": "1000"}));
    assert_eq!(
        [log(&status, "stdout"), log(&status, "stderr")],
        ["1\n2\n3\n", "4\n"]
    );
    let piped = format!("sortie run -u 1000 sh -ec '{script}' 2>&1 | cat");
    assert_eq!(rig.shell(&piped).ok(), "1\n2\n3\n4\n");
    let fed = "echo fed | sortie run -u 1000 cat /dev/stdin";
    assert_eq!(rig.shell(fed).ok(), "fed\n");
}

#[test]
fn a_closed_reader_ends_the_job_as_it_would_a_plain_command() {
    let rig = Rig::new();
    for flags in ["", "--keep", "--max-output 1g"] {
        let output = rig.shell(&format!(
            "sortie run {flags} yes | head -1; echo ${{PIPESTATUS[0]}}"
        ));
        assert_eq!(
            (&*output.stdout, &*output.stderr),
            ("y\n141\n", ""),
            "{flags}"
        );
    }
}

#[test]
fn run_passes_binary_data_through_files_and_pipes_and_keeps_a_copy() {
    let rig = Rig::new();
    rig.shell(
        "set -eo pipefail; head -c 3000000 /dev/urandom >in
         sortie run cat <in >out; cmp in out
         cat in | sortie run --id job --keep cat | cmp in
         cmp in $SORTIE_DIR/containers/job/stdout",
    )
    .ok();
}

#[test]
fn runs_that_share_a_redirection_overwrite_nothing() {
    let rig = Rig::new();
    let script = "for _ in 1 2 3 4; do sortie run seq 100000 & done >out; wait; wc -c <out";
    assert_eq!(
        rig.shell(script).ok().trim(),
        (4 * numbers(100_000).len()).to_string()
    );
}

#[test]
fn run_takes_no_more_of_a_file_on_stdin_than_the_job_reads() {
    let rig = Rig::new();
    let script = "seq 3 >in; while read -r line; do sortie run echo $line; done <in";
    assert_eq!(rig.shell(script).ok(), "1\n2\n3\n");
}

#[test]
fn a_terminal_puts_both_streams_in_the_stdout_log() {
    let rig = Rig::new();
    let script = "test -t 0 && echo $TERM; echo error >&2";
    let status = rig.launch(json!({"command": ["sh", "-c", script], "tty": true}));
    assert_eq!(
        [log(&status, "stdout"), log(&status, "stderr")],
        ["xterm\r\nerror\r\n", ""]
    );
}

#[test]
fn a_specs_stdin_is_typed_into_its_terminal() {
    let rig = Rig::new();
    let command = ["sh", "-c", "exit $(cat)"];
    let status = rig.launch(json!({"command": command, "tty": true, "stdin": {"text": "7"}}));
    assert_has(&status, json!({"exit_code": 7}));
}
