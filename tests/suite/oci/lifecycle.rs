//! The commands, their output, and the errors that callers match on.

use std::{fs, io::Read, path::PathBuf};

use rustix::process::Signal;

use super::*;

#[test]
fn a_container_goes_from_created_to_deleted() {
    let oci = Runtime::new();
    let patch = json!({"root": {"readonly": false}, "annotations": {"a": "b"}});
    let bundle = oci.bundle(
        "c",
        "trap 'exit 0' USR1; touch /ran; sleep 600 & wait",
        patch,
    );
    let ran = || fs::exists(oci.path("rootfs/ran")).unwrap();
    oci.call(&["create", "c", "--bundle", "c", "--pid-file", "pid"])
        .ok();
    let pid: i64 = fs::read_to_string(oci.path("pid"))
        .unwrap()
        .parse()
        .unwrap();
    let expected =
        json!({"status": "created", "pid": pid, "bundle": bundle, "annotations": {"a": "b"}});
    assert_has(&oci.state("c"), expected);
    oci.call(&["create", "-b", "c", "c"])
        .fails(1, "already exists");
    assert!(!ran());

    oci.call(&["start", "c"]).ok();
    wait_until("the command", ran);
    oci.call(&["start", "c"])
        .fails(1, "cannot start an already running container");
    oci.call(&["delete", "c"])
        .fails(1, "that is not stopped: running");
    assert_has(
        &oci.call(&["list", "-f", "json"]).json()[0],
        json!({"id": "c", "status": "running", "owner": "root"}),
    );
    assert_eq!(oci.call(&["ps", "-f", "json", "c"]).json()[0], pid);
    assert!(oci.call(&["ps", "c"]).ok().contains("touch /ran"));

    oci.call(&["kill", "c", "SIGUSR1"]).ok();
    oci.await_stop("c");
    oci.call(&["kill", "c"]).fails(1, "container not running");
    oci.call(&["delete", "c"]).ok();
    oci.call(&["state", "c"])
        .fails(1, "container does not exist");
    oci.call(&["delete", "c"])
        .fails(1, "container does not exist");
    oci.remove("c");
    oci.assert_nothing_is_left();
}

#[test]
fn run_passes_on_signals_and_the_exit_code() {
    let oci = Runtime::new();
    let bundle = oci.bundle(
        "c",
        "trap 'exit 7' TERM; echo ready; sleep 600 & wait",
        json!({}),
    );
    let run = oci.oci(&["run", "-b", &bundle, "c"]).start();
    run.wait_for_stdout("ready");
    run.signal(Signal::TERM);
    run.finish().exits(7);
    oci.assert_nothing_is_left();
}

#[test]
fn a_failed_creation_says_why_and_leaves_nothing() {
    let oci = Runtime::new();
    let missing_source = json!([{"destination": "/a", "source": "/nowhere", "options": ["bind"]}]);
    let cases = [
        (
            json!({"process": {"env": ["PATH=/nowhere"]}}),
            "executable file not found in $PATH",
        ),
        (
            json!({"process": {"terminal": true}}),
            "without setting console socket",
        ),
        (json!({"mounts": missing_source}), "/nowhere"),
        (
            json!({"linux": {"intelRdt": {"closID": "a"}}}),
            "linux.intelRdt: is not supported",
        ),
        (
            json!({"linux": {"resources": {"cpu": {"cpus": "8000"}}}}),
            "cpuset",
        ),
    ];
    for (patch, words) in cases {
        oci.call(&["create", "-b", &oci.bundle("c", "", patch), "c"])
            .fails(1, words);
        oci.assert_nothing_is_left();
    }
    oci.call(&["state", "../c"])
        .fails(1, "invalid container ID format");
    oci.call(&["checkpoint", "--leave-running", "c"])
        .fails(1, "not supported");
}

#[test]
fn an_error_goes_to_the_log_as_containerd_reads_it() {
    let oci = Runtime::new();
    oci.call(&["--log", "log", "--log-format", "json", "start", "c"])
        .fails(1, "does not exist");
    let line = serde_json::from_slice(&fs::read(oci.path("log")).unwrap()).unwrap();
    assert_has(
        &line,
        json!({"level": "error", "msg": "container does not exist"}),
    );
}

#[test]
fn limits_change_and_a_paused_container_can_be_deleted() {
    let oci = Runtime::new();
    oci.sleeper(
        "c",
        json!({"linux": {"resources": {"memory": {"limit": 32 << 20}}}}),
    );
    oci.call(&["update", "--memory", "48m", "c"]).ok();
    let file = oci.write("limits.json", r#"{"pids": {"limit": 9}}"#);
    oci.oci(&["update", "-r", "-", "c"])
        .stdin(File::open(file).unwrap())
        .finish()
        .ok();
    let data =
        json!({"memory": {"usage": {"limit": 48 << 20}}, "pids": {"limit": 9, "current": 1}});
    assert_has(
        &oci.call(&["events", "--stats", "c"]).json(),
        json!({"type": "stats", "data": data}),
    );
    oci.call(&["resume", "c"]).fails(1, "container not paused");
    for (verb, status) in [
        ("pause", "paused"),
        ("resume", "running"),
        ("pause", "paused"),
    ] {
        oci.call(&[verb, "c"]).ok();
        assert_eq!(oci.state("c")["status"], status);
    }
    oci.call(&["exec", "c", "true"]).fails(255, "paused");
    oci.remove("c");
    oci.assert_nothing_is_left();
}

#[test]
fn events_reports_an_oom_kill_that_ends_the_container() {
    let oci = Runtime::new();
    let memory = json!({"linux": {"resources": {"memory": {"limit": 16 << 20, "swap": 16 << 20}}}});
    oci.call(&[
        "create",
        "-b",
        &oci.bundle("c", "exec payload alloc 64", memory),
        "c",
    ])
    .ok();
    let events = oci.oci(&["events", "--interval", "50ms", "c"]).start();
    events.wait_for_stdout("stats");
    oci.call(&["start", "c"]).ok();
    assert!(
        events
            .finish()
            .exits(0)
            .json_lines()
            .contains(&json!({"type": "oom", "id": "c"}))
    );
    oci.call(&["delete", "c"]).ok();
}

#[test]
fn without_a_pid_namespace_every_process_is_still_ended() {
    let mut oci = Runtime::new();
    oci.config["linux"]["namespaces"]
        .as_array_mut()
        .unwrap()
        .retain(|it| it["type"] != "pid");
    oci.run("payload daemon", json!({})).ok();
    oci.assert_nothing_is_left();
}

#[test]
fn a_recorded_pid_that_is_now_anothers_is_left_alone() {
    let oci = Runtime::new();
    oci.call(&["run", "--keep", "-b", &oci.bundle("c", "", json!({})), "c"])
        .ok();
    let mut stranger = oci.command("sleep").arg("600").start();
    let file = oci.path("state/c/state.json");
    let mut record: Value = serde_json::from_slice(&fs::read(&file).unwrap()).unwrap();
    record["process"] = json!({"pid": stranger.pid(), "born": [1, 2]});
    fs::write(&file, record.to_string()).unwrap();
    oci.call(&["kill", "c", "KILL"])
        .fails(1, "container not running");
    oci.remove("c");
    assert_eq!(stranger.child.try_wait().unwrap(), None);
}

#[test]
fn deleting_a_stopped_container_spares_the_next_one_in_its_cgroup() {
    let oci = Runtime::new();
    oci.call(&[
        "run",
        "--keep",
        "-b",
        &oci.bundle("old", "", json!({})),
        "old",
    ])
    .ok();
    oci.sleeper(
        "new",
        json!({"linux": {"cgroupsPath": format!("{}/old", oci.cgroup_parent)}}),
    );
    oci.call(&["run", "-b", "old", "third"])
        .fails(1, "cgroup is not empty");
    oci.call(&["delete", "old"]).ok();
    assert_eq!(oci.state("new")["status"], "running");
    oci.remove("new");
}

#[test]
fn the_terminal_goes_to_the_console_socket() {
    let oci = Runtime::new();
    let listener = UnixListener::bind(oci.path("console")).unwrap();
    let process = json!({"terminal": true, "consoleSize": {"height": 11, "width": 77}});
    oci.bundle(
        "c",
        "stty size; test -c /dev/console && tty",
        json!({"process": process}),
    );
    oci.call(&["run", "-d", "--console-socket", "console", "-b", "c", "c"])
        .ok();
    let mut shown = String::new();
    // A master ends with an error.
    let _ = receive(&listener).1.read_to_string(&mut shown);
    assert_eq!(shown, "11 77\r\n/dev/pts/0\r\n");
    oci.remove("c");
}

#[test]
fn run_serves_a_terminal_to_its_last_byte() {
    let oci = Runtime::new();
    let bundle = oci.bundle(
        "c",
        "read n; seq $n; exit 4",
        json!({"process": {"terminal": true}}),
    );
    let input = File::open(oci.write("input", "20000\n")).unwrap();
    let output = oci.oci(&["run", "-b", &bundle, "c"]).stdin(input).finish();
    assert!(output.exits(4).stdout.ends_with("\r\n19999\r\n20000\r\n"));
}

#[test]
fn a_lack_of_descriptors_does_not_pass_for_an_empty_cgroup() {
    needs!("strace");
    let oci = Runtime::new();
    oci.sleeper("c", json!({}));
    for hidden in ["c", "c/cgroup.procs"] {
        let path = |folder: &PathBuf| format!(" -P {}", folder.join(hidden).display());
        let paths: String = oci.cgroup_folders().iter().map(path).collect();
        for call in ["ps -f json c", "kill --all c CONT"] {
            oci.shell(&format!(
                "{OUT_OF_DESCRIPTORS}{paths} {OCI} --root state {call}"
            ))
            .fails(1, "too many open files");
        }
    }
    assert_eq!(oci.state("c")["status"], "running");
    oci.remove("c");
}

#[test]
fn it_waits_on_the_ring_and_spawns_with_one_vfork() {
    needs!("strace");
    let oci = Runtime::new();
    oci.bundle("c", "", json!({}));
    let calls = "io_uring_enter,clone,clone3,?fork,?vfork";
    oci.shell(&format!(
        "strace -f -o trace -e trace={calls} {OCI} --root state run -b c c"
    ))
    .ok();
    let trace = fs::read_to_string(oci.path("trace")).unwrap();
    let is_process = |line: &&str| line.contains("flags=") && !line.contains("CLONE_THREAD");
    let processes: Vec<_> = trace.lines().filter(is_process).collect();
    assert!(
        matches!(processes[..], [call] if call.contains("CLONE_PIDFD|CLONE_VFORK")),
        "{trace}"
    );
    assert!(trace.contains("io_uring_enter("), "{trace}");
}

#[test]
fn every_mount_option_in_features_is_accepted() {
    let oci = Runtime::new();
    let features = oci.call(&["features"]).json();
    assert_has(
        &features,
        json!({"ociVersionMax": "1.3.0", "linux": {"intelRdt": {"enabled": false}}}),
    );
    let options = features["mountOptions"]
        .as_array()
        .unwrap()
        .iter()
        .map(|it| it.as_str().unwrap());
    let for_tmpfs = options.filter(|name| {
        !["idmap", "bind", "remount"]
            .iter()
            .any(|it| name.ends_with(it))
    });
    let mounts = for_tmpfs.map(
        |name| json!({"destination": format!("/dev/{name}"), "type": "tmpfs", "options": [name]}),
    );
    let listed = oci
        .run(
            "cat /proc/mounts",
            json!({"mounts": Vec::from_iter(mounts)}),
        )
        .ok();
    for expected in [
        "/dev/rro tmpfs ro",
        "/dev/sync tmpfs rw,sync",
        "/dev/rnoexec tmpfs rw,noexec",
    ] {
        assert!(listed.contains(expected), "{listed}");
    }
}

#[test]
fn start_fails_if_the_process_dies_before_its_command_runs() {
    let oci = Runtime::new();
    oci.script("rootfs/bin/garbage", "no program");
    let rule = json!({"names": ["execve"], "action": "SCMP_ACT_KILL_PROCESS"});
    let filter = json!({"defaultAction": "SCMP_ACT_ALLOW", "syscalls": [rule]});
    let garbage = oci.bundle("garbage", "", json!({}));
    let config = format!("{garbage}/config.json");
    let text = fs::read_to_string(&config).unwrap();
    fs::write(config, text.replace(r#"["sh","-c",""]"#, r#"["garbage"]"#)).unwrap();
    for _ in 0..rounds(20, 1) {
        oci.call(&["create", "-b", &garbage, "c"]).ok();
        oci.call(&["start", "c"]).fails(1, "before its command ran");
        oci.remove("c");
        // A command that is over at once has still run.
        oci.call(&["create", "-b", &oci.bundle("quick", "", json!({})), "c"])
            .ok();
        oci.call(&["start", "c"]).ok();
        oci.remove("c");
    }
    let release = rustix::system::uname()
        .release()
        .to_string_lossy()
        .into_owned();
    let version = release
        .split('.')
        .map_while(|part| part.parse::<u32>().ok());
    // An earlier kernel forgets the status of a process that its parent has reaped.
    if version.take(2).lt([6, 15]) {
        return;
    }
    let killed = oci.bundle("killed", "", json!({"linux": {"seccomp": filter}}));
    oci.call(&["create", "-b", &killed, "c"]).ok();
    oci.call(&["start", "c"]).fails(1, "before its command ran");
    oci.remove("c");
}
