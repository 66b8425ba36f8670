//! A container ends and leaves nothing, whatever state it and its cgroups are in.

use std::{fs, path::PathBuf};

use rustix::{
    mount::{UnmountFlags, mount_bind, unmount},
    process::{Pid, Signal, kill_process},
};

use crate::{cgroups::*, harness::*, server::Server};

fn serve(rig: &Rig) -> Server<'_> {
    rig.serve(&["--engines", "1"])
}

fn sleeper(server: &Server, id: &str) -> Value {
    server.launch_script(
        id,
        "echo ready; exec sleep 600",
        json!({"limits": {"memory": "32m"}}),
    )
}

/// Stops it, and checks that it finishes and that its cgroups hold no process.
#[track_caller]
fn stop(server: &Server, id: &str) -> Value {
    let reply = server.on("POST", &format!("{id}/stop"), json!({"grace": 0}));
    assert!(reply.code < 300, "{reply:?}");
    let status = server.wait(id);
    assert_has(&status, json!({"state": "finished", "blocked_on": null}));
    status
}

#[track_caller]
fn assert_removed(cgroups: &[PathBuf]) {
    assert!(!cgroups.is_empty());
    let left: Vec<_> = cgroups.iter().filter(|it| it.exists()).collect();
    assert!(left.is_empty(), "{left:?}");
}

/// A new cgroup below each of `cgroups`.
fn nest(cgroups: &[PathBuf]) -> Vec<PathBuf> {
    let nested = |above: &PathBuf| {
        let cgroup = above.join("nested");
        fs::create_dir(&cgroup).unwrap();
        for file in ["cpuset.cpus", "cpuset.mems"]
            .into_iter()
            .filter(|_| !cgroup_v2())
        {
            let _ = fs::read(above.join(file)).map(|set| fs::write(cgroup.join(file), set));
        }
        cgroup
    };
    cgroups.iter().map(nested).collect()
}

fn put(cgroups: &[PathBuf], pid: impl ToString) {
    for cgroup in cgroups {
        fs::write(cgroup.join("cgroup.procs"), pid.to_string()).unwrap();
    }
}

/// Thaws when dropped, since a failed test could not end its frozen v1 processes otherwise.
struct Frozen(PathBuf);

impl Frozen {
    fn set(&self, frozen: bool) -> std::io::Result<()> {
        let words = match self.0.ends_with("freezer.state") {
            true => ["THAWED", "FROZEN"],
            false => ["0", "1"],
        };
        fs::write(&self.0, words[usize::from(frozen)])
    }
}

impl Drop for Frozen {
    fn drop(&mut self) {
        let _ = self.set(false);
    }
}

fn freeze(cgroups: &[PathBuf]) -> Frozen {
    let frozen = Frozen(control_file(cgroups, &["freezer.state", "cgroup.freeze"]));
    frozen.set(true).unwrap();
    frozen
}

/// The host's pids of all in a container.
fn members(status: &Value) -> Vec<i32> {
    let pids = setting(status, &["cgroup.procs"]);
    pids.lines().map(|pid| pid.parse().unwrap()).collect()
}

/// MESOS-9306.
#[test]
fn nested_frozen_cgroups_with_foreign_forking_processes_are_destroyed() {
    let rig = Rig::new();
    let server = serve(&rig);
    let status = sleeper(&server, "job");
    let own = cgroups_of(&status["pid"]);
    let (middle, pids) = (nest(&own), members(&status));
    let deepest = nest(&middle);
    pids.iter().for_each(|pid| put(&middle, pid));
    let forker = "until [ -e go ]; do sleep 0.01; done; echo ready; for _ in $(seq 500); do sleep 600 & sleep 0.01; done; wait";
    let strangers = [&own, &deepest].map(|cgroups| {
        let stranger = rig.command("sh").args(["-c", forker]).start();
        put(cgroups, stranger.pid());
        stranger
    });
    rig.write("go", "");
    strangers
        .iter()
        .for_each(|stranger| stranger.wait_for_stdout("ready"));
    let _frozen = [freeze(&deepest), freeze(&middle)];

    assert_has(&stop(&server, "job"), json!({"outcome": "stopped"}));
    assert_removed(&own);
    assert_eq!(strangers.map(|stranger| stranger.finish().code), [-9; 2]);
}

/// MESOS-9305.
#[test]
fn cgroups_that_were_deleted_from_outside_count_as_removed_and_come_back() {
    let rig = Rig::new();
    let server = serve(&rig);
    let status = sleeper(&server, "job");
    let refuge = rig.sibling();
    members(&status)
        .iter()
        .for_each(|pid| put(&refuge.cgroup_folders(), pid));
    rig.cgroups()
        .iter()
        .for_each(|cgroup| fs::remove_dir(cgroup).unwrap());
    assert_has(&stop(&server, "job"), json!({"outcome": "stopped"}));
    let next = sleeper(&server, "next");
    assert_eq!(
        setting(&next, &["memory.limit_in_bytes", "memory.max"]),
        (32 << 20).to_string()
    );
}

/// MESOS-10107. The kernel refuses to remove a directory that something is mounted on.
#[test]
fn a_cgroup_that_is_busy_after_an_oom_kill_is_removed_later() {
    let rig = Rig::new();
    let server = serve(&rig);
    let script = "echo ready; until [ -e go ]; do sleep 0.01; done; exec dd if=/dev/zero of=/dev/null bs=40M";
    let status = server.launch_script("job", script, json!({"limits": {"memory": "15m"}}));
    let own = cgroups_of(&status["pid"]);
    let events = control_file(&own, &["memory.oom_control", "memory.events"]);
    let busy = &events.parent().unwrap().canonicalize().unwrap();
    mount_bind(busy, busy).unwrap();
    fs::write(
        format!("{}/go", status["sandbox_path"].as_str().unwrap()),
        "",
    )
    .unwrap();

    let blocked = wait_for("a failed removal", || {
        Some(server.status("job")).filter(|status| status["blocked_on"]["error"].is_string())
    });
    assert_has(
        &blocked,
        json!({"state": "destroying", "outcome": "out_of_memory"}),
    );
    let error = blocked["blocked_on"]["error"].as_str().unwrap();
    assert!(
        error.contains(busy.to_str().unwrap()) && error.contains("busy"),
        "{error}"
    );
    sleeper(&server, "other");
    stop(&server, "other");

    unmount(busy, UnmountFlags::DETACH).unwrap();
    wait_until("the end", || server.status("job")["state"] == "finished");
    let oom = json!({"limit_bytes": 15 << 20});
    assert_has(
        &server.status("job"),
        json!({"oom": oom, "blocked_on": null, "error": null}),
    );
    assert_removed(&own);
}

/// MESOS-9306. Sortie leaves alone a freezer that is not its own, and so cannot end the process.
#[test]
fn a_container_that_cannot_be_removed_is_answered_for_and_finishes_by_itself_on_v1() {
    let rig = Rig::new();
    let server = serve(&rig);
    let own = cgroups_of(&sleeper(&server, "job")["pid"]);
    let stranger = rig.command("sleep").arg("600").start();
    let elsewhere = rig.sibling();
    let freezer = control_file(&elsewhere.cgroup_folders(), &["freezer.state"]);
    let freezer = [freezer.parent().unwrap().to_owned()];
    put(&own, stranger.pid());
    put(&freezer, stranger.pid());
    let frozen = freeze(&freezer);
    let state = || fs::read_to_string(&frozen.0).unwrap();
    wait_until("the freeze", || state() == "FROZEN\n");

    server.on("POST", "job/kill", Value::Null);
    let answer = server.wait("job");
    let listed = server.ids("state=destroying");
    drop(frozen);
    assert_has(
        &answer,
        json!({"state": "destroying", "signal": 9, "blocked_on": {"overdue": true}}),
    );
    let error = answer["blocked_on"]["error"].as_str().unwrap();
    assert!(
        error.contains(&format!("process {}", stranger.pid())),
        "{error}"
    );
    assert_eq!(listed, ["job"]);

    assert_eq!(stranger.finish().code, -9);
    wait_until("the end", || server.status("job")["state"] == "finished");
    assert_removed(&own);
}

#[test]
fn stopped_and_traced_processes_are_destroyed() {
    needs!("strace");
    let rig = Rig::new();
    let server = serve(&rig);
    for pid in members(&sleeper(&server, "stopped")) {
        kill_process(Pid::from_raw(pid).unwrap(), Signal::STOP).unwrap();
    }
    let job = members(&sleeper(&server, "traced"))
        .into_iter()
        .max()
        .unwrap();
    let tracer = rig.command("strace").args(["-p", &job.to_string()]).start();
    wait_until("the tracer", || tracer.stderr().contains("attached"));
    for id in ["stopped", "traced"] {
        assert_has(&stop(&server, id), json!({"outcome": "stopped"}));
    }
    tracer.finish();
}

#[test]
fn a_fork_bomb_at_its_limit_is_destroyed() {
    let rig = Rig::new();
    let server = serve(&rig);
    let bomb = r#"exec perl -e '$| = 1; while (1) { defined fork or $told++ or print "ready\n" }'"#;
    let limits = json!({"pids": 40, "cpus": 0.5, "time": "3m"});
    let status = server.launch_script("bomb", bomb, json!({"limits": limits}));
    let own = cgroups_of(&status["pid"]);
    assert_has(
        &stop(&server, "bomb"),
        json!({"outcome": "stopped", "limits_hit": ["pids"]}),
    );
    assert_removed(&own);
}

#[test]
fn a_paused_pod_is_destroyed_with_its_running_children() {
    let rig = Rig::new();
    let server = serve(&rig);
    let own = cgroups_of(&sleeper(&server, "pod")["pid"]);
    for (id, parent) in [("child", "pod"), ("grandchild", "child")] {
        server.launch(id, json!({"command": ["sleep", "600"], "parent": parent}));
    }
    server.on("POST", "pod/pause", Value::Null).is(200);
    assert_has(&stop(&server, "pod"), json!({"outcome": "stopped"}));
    for id in ["child", "grandchild"] {
        assert_has(
            &server.status(id),
            json!({"state": "finished", "outcome": "stopped"}),
        );
    }
    assert_removed(&own);
}

#[test]
fn a_stop_that_races_the_start_or_the_exit_leaves_nothing() {
    let rig = Rig::new();
    let server = serve(&rig);
    let mut random = fastrand::Rng::with_seed(7);
    for round in 0..rounds(100, 4) {
        let id = format!("job-{round}");
        let spec = json!({"command": ["true"], "limits": {"memory": "32m"}});
        server.on("PUT", &id, spec).is(201);
        std::thread::sleep(std::time::Duration::from_micros(random.u64(..6000)));
        let status = stop(&server, &id);
        assert!(
            status["outcome"] == "stopped" || status["exit_code"] == 0,
            "{status}"
        );
        assert_has(&status, json!({"error": null}));
    }
}

/// A spec whose command cannot be executed as long as the process, which has a lease on it, lives.
fn hold_exec(rig: &Rig) -> (Process, Value) {
    let rootfs = rig.rootfs();
    let command = format!("{rootfs}/sleep");
    let busybox = format!("{rootfs}/bin/busybox");
    rig.command("cp").args([&busybox, &command]).finish().ok();
    let lease = "import fcntl, signal, sys, time
signal.signal(signal.SIGIO, lambda *_: print('wanted', flush=True))
file = open(sys.argv[1])
fcntl.fcntl(file, fcntl.F_SETLEASE, fcntl.F_WRLCK)
print('ready', flush=True)
time.sleep(600)";
    let holder = rig.command("python3").args(["-c", lease, &command]).start();
    holder.wait_for_stdout("ready");
    (
        holder,
        json!({"command": ["/sleep", "600"], "rootfs": rootfs}),
    )
}

#[test]
fn a_stop_that_comes_before_the_spawn_has_reported_back_gives_the_command_its_signal() {
    let rig = Rig::new();
    let server = serve(&rig);
    let (holder, spec) = hold_exec(&rig);
    server.on("PUT", "job", spec).is(201);
    holder.wait_for_stdout("wanted");
    let reply = server.on("POST", "job/stop", json!({"grace": "10m"}));
    assert_eq!(reply.is(200)["state"], "starting");
    drop(holder);
    assert_has(
        &server.wait("job"),
        json!({"outcome": "stopped", "signal": 15}),
    );
}

#[test]
fn a_stop_kills_a_spawn_that_hangs() {
    let rig = Rig::new();
    let server = serve(&rig);
    let (holder, spec) = hold_exec(&rig);
    server.on("PUT", "job", spec).is(201);
    holder.wait_for_stdout("wanted");
    server.on("POST", "job/stop", Value::Null).is(200);
    assert_has(
        &server.wait("job"),
        json!({"outcome": "stopped", "signal": 9}),
    );
}
