//! Nothing that can block runs on the front's thread.

use std::collections::BTreeSet;

use rustix::process::Signal;

use super::*;
use crate::server::Server;

/// The calls that wait for no disk and no other process, whatever their arguments.
const HARMLESS: &str = "accept4 brk clock_gettime clone3 epoll_ctl epoll_pwait epoll_wait futex geteuid \
    getpid getrandom gettid io_uring_enter lseek madvise memfd_create mmap mprotect mremap munmap \
    pidfd_send_signal pipe2 restart_syscall rt_sigprocmask rt_sigreturn sched_yield socketpair sysinfo uname";
/// These are harmless on anything but a file, since the front's sockets do not block.
const ON_SOCKETS: &str = "fcntl ioctl read recvfrom recvmsg sendmsg sendto shutdown write writev";

/// Whether a line of `strace -y` shows a call that may wait for a disk or for another process.
fn can_block(line: &str) -> bool {
    let Some((call, arguments)) = line.split_once('(') else {
        return false;
    };
    let is_among = |calls: &str| calls.split_whitespace().any(|name| name == call);
    let descriptor = arguments.split([',', ')']).next().unwrap_or_default();
    match call {
        "openat2" => !arguments.contains("RESOLVE_CACHED"),
        "preadv2" => !arguments.contains("RWF_NOWAIT"),
        // An open file's inode is in memory. A debug build checks a descriptor before it closes it.
        "statx" => !arguments.contains("AT_EMPTY_PATH"),
        "fcntl" if arguments.contains("F_GETFD") => false,
        "close" => false,
        "ioctl" if arguments.contains("FIONREAD") => false,
        "waitid" => !arguments.contains("WNOHANG"),
        // The kernel makes up these files in memory.
        "open" | "openat" => !arguments.contains("\"/proc/") && !descriptor.contains("</proc/"),
        _ if is_among(ON_SOCKETS) => {
            !descriptor.contains("<socket:") && !descriptor.contains("<anon_inode:")
        }
        _ => !is_among(HARMLESS),
    }
}

/// Fails if the front's thread makes a call that can block while `workload` runs.
#[track_caller]
pub fn assert_front_never_blocks(rig: &Rig, server: &Server, workload: impl FnOnce()) {
    let trace = rig.path("trace");
    let front = server.front().pid().to_string();
    // Without -f, only the main thread is traced.
    let strace = rig
        .command("strace")
        .args(["-y", "-e", "signal=none", "-o", &trace, "-p", &front])
        .start();
    wait_until("strace to attach", || strace.stderr().contains("attached"));
    workload();
    strace.signal(Signal::INT);
    strace.finish();
    let trace = std::fs::read_to_string(trace).unwrap();
    assert!(
        trace.contains("accept4("),
        "nothing was traced: {trace:.1000}"
    );
    let blocking = BTreeSet::from_iter(trace.lines().filter(|line| can_block(line)));
    let shown = Vec::from_iter(blocking.into_iter().take(40)).join("\n");
    assert!(
        shown.is_empty(),
        "the front's thread can block in:\n{shown}"
    );
}

fn use_containers(server: &Server) {
    for number in 0..30 {
        let mut job = sh("echo out");
        // Large statuses make the event log begin new files and remove old ones.
        job["labels"] = json!({"padding": "x".repeat(2000)});
        server
            .on("PUT", &format!("job-{number}?wait=finished"), job)
            .is(201);
    }
    server.launch_script("live", "echo ready; sleep 600", json!({}));
    server.on("POST", "live/exec", sh("true")).is(200);
    server.on("GET", "live/stats", NONE).is(200);
    assert_eq!(server.on("GET", "live/logs?tail=1", NONE).body, "ready\n");
    assert_eq!(server.log("job-29"), "out\n");
    server.on("GET", "nobody", NONE).is(404);
    server.on("DELETE", "job-29", NONE).is(204);
    assert_eq!(
        server
            .call("POST", "/v1/batch", sh("true"))
            .json_lines()
            .len(),
        1
    );
    for path in [
        "/v1/containers",
        "/v1/events?follow=false",
        "/v1/info",
        "/metrics",
        "/healthz",
    ] {
        assert_eq!(server.get(path).code, 200, "{path}");
    }
}

fn use_blobs_and_runs(server: &Server) {
    let added = server
        .try_call("POST", "/v1/blobs", b"content")
        .unwrap()
        .is(200);
    let path = format!("/v1/blobs/{}", added["blob"].as_str().unwrap());
    assert_eq!(server.get(&path).body, "content");
    let with_file = |mut file: Value| {
        file["path"] = json!("input");
        json!({"command": ["true"], "files": [file]})
    };
    let with_blob = with_file(json!({"blob": added["blob"]}));
    server
        .on("PUT", "with-blob?wait=finished", with_blob.clone())
        .is(201);
    for run in [
        sh("true"),
        with_blob,
        with_file(json!({"text": "x".repeat(1 << 20)})),
    ] {
        assert_eq!(server.call("POST", "/v1/run", run).is(200)["exit_code"], 0);
    }
    server.call("DELETE", &path, NONE).is(204);
}

fn recover_from_deaths(rig: &Rig, server: &Server) {
    server.kill_engines();
    server.on("POST", "live/kill?wait=finished", NONE).is(200);
    let file = rig.batch_file(&[json!({"id": "theirs", "command": ["sleep", "600"]})]);
    let batch = rig.sortie(&["batch", &file]).start();
    wait_until("the batch's job", || {
        server.ids("state=running") == ["theirs"]
    });
    drop(batch);
    assert_eq!(server.wait("theirs")["state"], "finished");
}

#[test]
fn no_request_and_no_recovery_can_block_the_fronts_thread() {
    needs!("strace");
    let rig = Rig::new();
    let server = rig.serve(&[
        "--engines",
        "1",
        "--event-bytes",
        "64k",
        "--retain-count",
        "10",
    ]);
    assert_front_never_blocks(&rig, &server, || {
        use_containers(&server);
        use_blobs_and_runs(&server);
        recover_from_deaths(&rig, &server);
    });
}

#[test]
fn a_large_run_that_is_refused_half_way_leaves_no_file() {
    let rig = Rig::new();
    let server = rig.serve(&["--engines", "1"]);
    let text = |bytes| "x".repeat(bytes);
    let small_files = (0..1000).map(
        |number| json!({"path": format!("{number}{}", text(200)), "text": "\u{1}".repeat(250)}),
    );
    let mut files = vec![json!({"path": "large", "text": text(1 << 20)})];
    files.extend(small_files);
    let run = json!({"command": ["true"], "files": files});
    server
        .call("POST", "/v1/run", run)
        .fails(413, "too_large", "without its files");
    wait_until("the removal of the large file", || {
        std::fs::read_dir(format!("{}/blobs/v1/tmp", rig.dir))
            .unwrap()
            .count()
            == 0
    });
}
