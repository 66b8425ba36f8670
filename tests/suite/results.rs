//! A result is what really happened, and the mechanisms behind it are the ones promised.

use std::{collections::BTreeSet, fs};

use crate::harness::*;

fn shell(script: &str) -> Value {
    json!({"command": ["sh", "-c", script]})
}

#[test]
fn a_kill_and_an_exit_with_137_are_told_apart() {
    let rig = Rig::new();
    let mut specs = [shell("kill -KILL $$"), shell("exit 137")];
    specs
        .iter_mut()
        .for_each(|spec| spec["limits"] = json!({"memory": "64m"}));
    let statuses = rig.batch(&[], &specs);
    let killed = json!({"outcome": "signaled", "signal": 9, "exit_code": null, "oom": null});
    assert_has(&statuses[0], killed);
    let exited = json!({"outcome": "exited", "signal": null, "exit_code": 137, "oom": null});
    assert_has(&statuses[1], exited);
}

#[test]
fn abort_is_a_signal_under_the_init() {
    let rig = Rig::new();
    let status = rig.launch(json!({"rootfs": rig.rootfs(), "command": ["payload", "abort"]}));
    assert_has(&status, json!({"outcome": "signaled", "signal": 6}));
}

#[test]
fn a_background_child_that_holds_stdout_does_not_hold_the_result() {
    let rig = Rig::new();
    let spec = |init| json!({"rootfs": rig.rootfs(), "init": init, "command": ["payload", "daemon", "say", "bye"]});
    for status in rig.batch(&[], &[spec(true), spec(false)]) {
        assert_has(
            &status,
            json!({"state": "finished", "exit_code": 0, "output_complete": true}),
        );
        assert_eq!(log(&status, "stdout"), "bye\n");
    }
    assert_eq!(rig.processes(), [0; 0]);
}

#[test]
fn a_time_limit_kills_at_once_whatever_the_job_traps() {
    let rig = Rig::new();
    let mut spec = shell("trap '' TERM; sleep 600");
    (spec["limits"], spec["stop_grace"]) = (json!({"time": "100ms"}), json!(600));
    let status = rig.launch(spec);
    assert_has(
        &status,
        json!({"outcome": "timed_out", "signal": 9, "limits_hit": ["time"]}),
    );
    assert!(status["usage"]["wall_seconds"].as_f64().unwrap() >= 0.1);
}

#[test]
fn a_job_past_its_start_by_never_starts() {
    let rig = Rig::new();
    let out = rig.mkdir("out");
    let status = rig.launch(json!({"command": ["touch", "/out/ran"],
        "mounts": [{"source": out, "target": "/out"}], "start_by": "2001-01-01T00:00:00+01:00"}));
    assert_has(&status, json!({"outcome": "start_failed", "pid": null}));
    assert_eq!(fs::read_dir(out).unwrap().count(), 0);
}

#[test]
fn a_status_has_the_time_of_each_state_in_order() {
    let rig = Rig::new();
    let status = rig.launch(shell("true"));
    let states = [
        "queued",
        "provisioning",
        "isolating",
        "starting",
        "running",
        "destroying",
        "finished",
    ];
    let times = states.map(|state| status["times"][state].as_str().expect(state));
    assert!(times.is_sorted(), "{times:?}");
    assert!(
        status["usage"]["cpu_seconds"].as_f64().unwrap() > 0.0,
        "{status}"
    );
}

/// MESOS-9151: a container inherited the pipe of somebody else's child.
#[test]
fn in_a_storm_of_launches_each_container_has_three_descriptors() {
    let rig = Rig::new();
    let spec = |n: usize| {
        json!({"rootfs": rig.rootfs(), "command": ["payload", "fds"], "init": n.is_multiple_of(2),
            "limits": {"memory": n.is_multiple_of(3).then_some("64m")},
            "stdin": n.is_multiple_of(5).then(|| json!({"text": "x"}))})
    };
    let specs: Vec<_> = (0..rounds(300, 10)).map(spec).collect();
    let inherited = "3</dev/null 4>/dev/null 200< <(:)";
    let file = rig.batch_file(&specs);
    let statuses = rig
        .shell(&format!("sortie batch -j 64 {file} {inherited}"))
        .exits(0)
        .json_lines();
    assert_eq!(statuses.len(), specs.len());
    for status in statuses {
        assert_eq!(log(&status, "stdout"), "0 1 2\n");
    }
    for flags in ["", "--no-init"] {
        let script = format!("sortie run {flags} --rootfs rootfs payload fds {inherited}");
        assert_eq!(rig.shell(&script).ok(), "0 1 2\n");
    }
}

/// The calls of each traced process and thread, up to its exec of a program other than sortie.
fn own_calls(folder: &str) -> Vec<String> {
    let mut calls = Vec::new();
    for file in fs::read_dir(folder).unwrap() {
        let trace = fs::read_to_string(file.unwrap().path()).unwrap();
        let is_foreign = |line: &&str| {
            line.starts_with("execve") && !line.contains("sortie") && !line.contains("__engine")
        };
        calls.extend(
            trace
                .lines()
                .take_while(|line| !is_foreign(line))
                .map(String::from),
        );
    }
    calls
}

#[test]
fn children_come_from_clone3_and_nothing_is_read_beside_the_ring() {
    needs!("strace");
    let rig = Rig::new();
    let specs = [
        json!({"command": ["echo", "hello"], "limits": {"memory": "64m", "cpu_time": 60}}),
        json!({"command": ["dd", "if=/dev/zero", "of=/dev/null", "bs=40M", "count=1"], "limits": {"memory": "15m"}}),
    ];
    let (file, traces) = (rig.batch_file(&specs), rig.mkdir("traces"));
    let calls = "read,readv,pread64,preadv,preadv2,clone,clone3,?fork,?vfork,execve,execveat,io_uring_enter";
    let script =
        format!("cat {file} | strace -ff -y -o {traces}/t -e trace={calls} sortie batch -j 1 -");
    let statuses = rig.shell(&script).exits(1).json_lines();
    assert_eq!(statuses[1]["outcome"], "out_of_memory");

    let calls = own_calls(&traces);
    let named = |start: &'static str| calls.iter().filter(move |call| call.starts_with(start));
    let containers = named("clone3(").filter(|call| call.contains("CLONE_NEWPID"));
    assert_eq!(
        containers
            .filter(|call| call.contains("CLONE_PIDFD"))
            .count(),
        specs.len()
    );
    assert_ne!(named("io_uring_enter(").count(), 0);
    let watched = [
        "<pipe:",
        "eventfd",
        "pidfd",
        "/sys/fs/cgroup",
        "/containers/",
    ];
    let reads = named("read").chain(named("pread"));
    // The init's exit status file is a regular one.
    let plain: BTreeSet<_> = reads
        .filter(|call| !call.contains("/exit>"))
        .filter(|call| {
            watched
                .iter()
                .any(|it| call.split(',').next().unwrap().contains(it))
        })
        .collect();
    assert!(plain.is_empty(), "{plain:#?}");
}
