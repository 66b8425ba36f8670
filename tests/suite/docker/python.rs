//! Docker's SDK for Python, and Testcontainers. The programs are in `tests/docker`.

use std::{io::Write, process::Stdio};

use super::*;
use crate::server::kill_and_wait;

fn program(host: &Host, name: &str) -> Command {
    let mut python = host.command(&format!("{REPOSITORY}/target/python/bin/python"));
    python.arg(format!("{REPOSITORY}/tests/docker/{name}.py"));
    python
}

#[test]
fn a_harness_has_a_hundred_containers_at_once_while_the_front_and_an_engine_are_killed() {
    needs_client!("python/bin/python");
    let rig = Rig::new();
    let mut host = Host::new(&rig);
    let harness = program(&host, "harness")
        .arg(rounds(100, 4).to_string())
        .stdin(Stdio::piped())
        .start();
    let say_done = || writeln!(harness.child.stdin.as_ref().unwrap()).unwrap();
    harness.wait_for_stdout("kill the front");
    host.server.kill_front();
    host.server.start();
    say_done();
    harness.wait_for_stdout("kill an engine");
    kill_and_wait(host.server.engine_pids()[0]);
    wait_until("its successor", || {
        host.server.get("/healthz").code == 200 && host.server.engine_pids().len() == 2
    });
    say_done();
    assert!(harness.finish().ok().ends_with("all right\n"));
    host.assert_empty();
}

#[test]
fn testcontainers_runs_debians_redis() {
    needs_client!("python/bin/python");
    needs!("umoci", "redis-check-rdb");
    let rig = Rig::new();
    let host = Host::new(&rig);
    // The server is the same program, under another name.
    host.sh("umoci init --layout oci; umoci new --image oci:redis; umoci unpack --image oci:redis bundle
        cp -a rootfs/. bundle/rootfs; cp /usr/bin/redis-check-rdb bundle/rootfs/bin/redis-server
        ldd /usr/bin/redis-check-rdb | grep -o '/[^ ]*' | xargs cp -L --parents -t bundle/rootfs
        umoci repack --image oci:redis bundle
        umoci config --image oci:redis --config.exposedports 6379/tcp --config.volume /data --config.workingdir /data \\
            --config.cmd redis-server --config.cmd=--protected-mode --config.cmd no
        skopeo copy -q --dest-tls-verify=false oci:oci:redis docker://127.0.0.1:5000/redis:7");
    let mut test = program(&host, "with_redis");
    test.arg("127.0.0.1:5000/redis:7")
        .env("TESTCONTAINERS_RYUK_DISABLED", "true");
    assert_eq!(test.finish().ok(), "stored and read\n");
    host.assert_empty();
    assert_eq!(host.sh("ls dir/volumes"), "");
}
