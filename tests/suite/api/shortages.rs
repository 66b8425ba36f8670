//! A lack of descriptors or pids must end nothing, and must not pass for an answer.

use std::{fs, io::Write, os::unix::net::UnixStream};

use rustix::process::{Pid, Resource::Nofile, Rlimit, Signal, getrlimit, prlimit};

use super::*;
use crate::server::{Reply, Server, Streamed};

const NEEDS_40M: &str = "dd if=/dev/zero of=/dev/null bs=40M count=1";

/// A process that can open nothing more, until this is dropped.
struct Shortage(Option<Pid>, Rlimit);

impl Shortage {
    fn of(pid: i32) -> Self {
        let none_spare = Rlimit {
            current: Some(3),
            ..getrlimit(Nofile)
        };
        let pid = Pid::from_raw(pid);
        Self(pid, prlimit(pid, Nofile, none_spare).unwrap())
    }
}

impl Drop for Shortage {
    fn drop(&mut self) {
        prlimit(self.0, Nofile, self.1).unwrap();
    }
}

/// The result of a job that runs `script` and ends while its engine is out of descriptors.
fn end_in_a_shortage(script: &str, limits: Value) -> Value {
    let rig = Rig::new();
    let (server, shared) = (rig.serve(&["--engines", "1"]), Shared::new(&rig));
    let mut spec = shared.spec(&format!("{}; {script}", Shared::WAIT));
    spec["limits"] = limits;
    // A recycled cgroup has its counters open, so reading those does not hold up the rest.
    for id in ["a", "b", "c", "d"] {
        let quick = json!({"command": ["sleep", "0.1"], "limits": spec["limits"]});
        (server.on("PUT", &format!("{id}?wait=finished"), quick)).is(201);
    }
    server.launch("job", spec);
    let shortage = Shortage::of(server.engine_pids()[0]);
    shared.release();
    wait_until("the engine to meet the shortage", || {
        let status = server.status("job");
        status["state"] == "finished" || !status["blocked_on"].is_null()
    });
    drop(shortage);
    server.wait("job")
}

#[test]
fn an_oom_kill_is_told_although_the_engine_is_out_of_descriptors() {
    let status = end_in_a_shortage(&format!("exec {NEEDS_40M}"), json!({"memory": "20m"}));
    let oom = json!({"scope": "container", "limit_bytes": 20 << 20});
    assert_has(&status, json!({"outcome": "out_of_memory", "oom": oom}));
}

#[test]
fn a_passed_disk_limit_is_told_although_the_engine_is_out_of_descriptors() {
    let script = "dd if=/dev/zero of=/tmp/big bs=1M count=2 2>/dev/null";
    let status = end_in_a_shortage(script, json!({"disk": "1m"}));
    assert_eq!(status["outcome"], "disk_exceeded");
}

#[test]
fn a_running_container_shows_an_oom_kill_that_came_in_a_shortage() {
    let rig = Rig::new();
    let (server, shared) = (rig.serve(&["--engines", "1"]), Shared::new(&rig));
    let hog = format!("{{ {NEEDS_40M}; }} 2>/dev/null; touch /shared/killed");
    let mut spec = shared.spec(&format!("{}; {hog}; sleep 600", Shared::WAIT));
    spec["limits"] = json!({"memory": "20m"});
    server.launch("job", spec);
    let shortage = Shortage::of(server.engine_pids()[0]);
    shared.release();
    wait_until("the kill", || shared.read("killed").is_some());
    drop(shortage);
    wait_until("its report", || !server.status("job")["oom"].is_null());
    let oom = json!({"kills": 1, "scope": "container"});
    assert_has(
        &server.status("job"),
        json!({"state": "running", "oom": oom}),
    );
}

/// Makes a request on a connection that the front accepted before it ran out of descriptors.
fn call_in_a_shortage(server: &Server, method: &str, id: &str) -> Reply {
    let mut stream = UnixStream::connect(&server.socket).unwrap();
    stream.set_read_timeout(Some(patience())).unwrap();
    // Connections are accepted in order.
    server.get("/healthz").is(200);
    let _shortage = Shortage::of(server.front().pid());
    write!(stream, "{method} /v1/containers/{id} HTTP/1.0\r\n\r\n").unwrap();
    Streamed::read_head(stream).unwrap().finish().unwrap()
}

#[test]
fn a_front_out_of_descriptors_calls_no_record_damaged_and_removes_no_live_container() {
    let rig = Rig::new();
    let server = rig.serve(&[]);
    let run = "run --id live -- sh -c".split(' ');
    let run = Vec::from_iter(run.chain(["echo ready; sleep 600"]));
    let foreground = rig.sortie(&run).start();
    foreground.wait_for_stdout("ready");
    for method in ["GET", "DELETE"] {
        call_in_a_shortage(&server, method, "live").fails(503, "recovering", "too many open files");
    }
    assert_eq!(server.status("live")["state"], "running");
    foreground.signal(Signal::TERM);
    foreground.finish();
}

#[test]
fn a_launch_whose_sync_meets_a_shortage_is_not_called_stopped() {
    let rig = Rig::new();
    let server = rig.serve(&["--engines", "1"]);
    // An engine's first sync opens its folders.
    let shortage = Shortage::of(server.engine_pids()[0]);
    let api = server.api.clone();
    let launch = std::thread::spawn(move || api.on("PUT", "job", sleeper()));
    wait_until("the engine to meet the shortage", || {
        let reply = server.on("GET", "job", NONE);
        reply.code == 200 && !reply.is(200)["blocked_on"].is_null()
    });
    drop(shortage);
    launch.join().unwrap().is(201);
    assert_eq!(server.wait("job")["outcome"], "start_failed");
}

#[test]
fn a_new_front_and_engine_see_a_container_to_its_end_without_pids() {
    let rig = Rig::new();
    let (mut server, shared) = (rig.serve(&["--engines", "1"]), Shared::new(&rig));
    let mut spec = shared.spec(&format!("{}; exit 3", Shared::WAIT));
    // Its last measurement needs a thread.
    spec["limits"] = json!({"disk": "1m"});
    server.launch("job", spec);
    server.kill_all();
    server.start();
    let engines = server.engine_pids();

    let hierarchy = if cgroup_v2() { "" } else { "pids" };
    let cgroup = format!("/sys/fs/cgroup/{hierarchy}/no-pids-{}", engines[0]);
    let write = |file, value: i32| fs::write(format!("{cgroup}/{file}"), value.to_string());
    fs::create_dir(&cgroup).unwrap();
    write("pids.max", 0).unwrap();
    for pid in [server.front().pid(), engines[0]] {
        write("cgroup.procs", pid).unwrap();
    }
    shared.release();
    wait_until("its outcome", || {
        server.status("job")["outcome"] == "exited"
    });
    write("pids.max", 1000).unwrap();
    assert_eq!(server.wait("job")["exit_code"], 3);
    assert_eq!(server.engine_pids(), engines);
    server.shutdown();
    wait_until("the cgroup's removal", || fs::remove_dir(&cgroup).is_ok());
}
