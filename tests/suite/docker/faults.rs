//! Docker's containers beside slow readers, dead file systems, damage and killed processes.

use std::{thread, time::Duration};

use super::*;
use crate::{
    api::front_thread::assert_front_never_blocks,
    server::{Streamed, kill_and_wait},
};

const NONE: Value = Value::Null;

#[test]
fn a_slow_reader_gets_all_the_output_of_a_container_that_is_removed() {
    needs_client!("docker/bin/docker");
    let rig = Rig::new();
    let host = Host::new(&rig);
    host.pull();
    let script = "docker run --rm $BOX sh -c 'seq 2000000; echo FAILED >&2' |
        (head -c 2 >/dev/null; while [ -n \"$(docker ps -aq)\" ]; do sleep 0.05; done; wc -l)";
    let ran = host.script(script).finish();
    assert_eq!(
        (ran.ok().trim(), ran.stderr.as_str()),
        ("1999999", "FAILED\n")
    );
    host.assert_empty();
}

#[test]
fn every_follower_gets_the_whole_log_from_a_front_with_few_descriptors() {
    needs!("docker-registry", "skopeo");
    let rig = Rig::new();
    let mut host = Host::new(&rig);
    host.server.shutdown();
    host.server.command = rig.command("prlimit");
    host.server
        .command
        .args(["--nofile=512", SORTIE, "serve", "--engines", "1"]);
    host.server.start();
    host.pull();
    let script = "echo first; echo err >&2; until [ -e /gates/go ]; do sleep 0.02; done; echo last";
    host.create(
        "job",
        script,
        json!({"Binds": [format!("{}:/gates", rig.mkdir("gates"))]}),
    );
    host.post("job/start", 204);
    let follow = |_| {
        host.api
            .stream("/containers/job/logs?follow=1&stdout=1&stderr=1")
    };
    let mut followers = Vec::from_iter((0..200).map(follow));
    followers
        .iter_mut()
        .for_each(|follower| drop(follower.line()));
    rig.write("gates/go", "");
    for follower in followers {
        assert!(follower.finish().unwrap().body.ends_with("last\n"));
    }
}

#[test]
fn starts_with_a_bind_that_never_answers_are_ended_and_hold_up_nobody() {
    needs!("docker-registry", "skopeo");
    let rig = Rig::new();
    let mut host = Host::new(&rig);
    host.pull();
    let hung = rig.hung();
    let api = &host.api;
    let create = |number: usize| {
        let source = format!("{}/{number}", hung.path);
        let binds = match number % 2 {
            0 => json!({"Binds": [format!("{source}:/v")]}),
            _ => json!({"Mounts": [{"Type": "bind", "Source": source, "Target": "/v"}]}),
        };
        let body = json!({"Image": IMAGE, "Cmd": ["true"], "HostConfig": binds});
        api.call(
            "POST",
            &format!("/containers/create?name=stuck-{number}"),
            body,
        )
        .is(201);
    };
    thread::scope(|scope| {
        (0..520).for_each(|number| drop(scope.spawn(move || create(number))));
    });
    let enders = [
        ("POST", "/containers/stuck-0/stop", 204),
        ("POST", "/containers/stuck-1/kill", 204),
        ("DELETE", "/containers/stuck-2?force=1", 204),
        ("POST", "/containers/prune", 200),
    ];
    for (number, (method, path, code)) in enders.into_iter().enumerate() {
        let starting = api
            .begin("POST", &format!("/containers/stuck-{number}/start"), 0)
            .unwrap();
        let name = format!("stuck-{number}");
        wait_until("the start to block", || {
            host.server.status(&name)["blocked_on"].is_object()
        });
        host.create(
            "other",
            "true",
            json!({"Binds": [format!("{}:/v", rig.mkdir("fine"))]}),
        );
        host.post("other/start", 204);
        api.call("DELETE", "/containers/other?force=1", NONE)
            .is(204);
        api.call(method, path, NONE).is(code);
        let refusal = Streamed::read_head(starting).unwrap().finish().unwrap();
        assert!(
            refusal.is(409)["message"]
                .as_str()
                .unwrap()
                .contains("stopped before")
        );
    }
    let missing = json!([{"Type": "bind", "Source": rig.path("missing"), "Target": "/v"}]);
    let body = json!({"Image": IMAGE, "Cmd": ["true"], "HostConfig": {"Mounts": missing}});
    assert!(
        api.call("POST", "/containers/create", body)
            .body
            .contains("does not exist")
    );
    host.assert_empty();
    host.server.end_front(rustix::process::Signal::TERM).ok();
    drop(hung);
    host.server.start();
}

#[test]
fn starts_under_which_engines_die_run_once_and_have_their_true_results() {
    needs!("docker-registry", "skopeo");
    let rig = Rig::new();
    let host = Host::new(&rig);
    host.pull();
    let binds = json!({"Binds": [format!("{}:/runs", rig.mkdir("runs"))]});
    for round in 0..rounds(6, 1) {
        let names = Vec::from_iter((0..24).map(|number| format!("job-{round}-{number}")));
        for name in &names {
            host.create(
                name,
                &format!("echo >> /runs/{name}; exit 7"),
                binds.clone(),
            );
        }
        let engines = host.server.engine_pids();
        let start = |name| {
            host.api
                .begin("POST", &format!("/containers/{name}/start"), 0)
                .unwrap()
        };
        let starts = Vec::from_iter(names.iter().map(start));
        thread::sleep(Duration::from_millis(8 * round as u64 + 5));
        engines.into_iter().for_each(kill_and_wait);
        for (name, start) in names.iter().zip(starts) {
            Streamed::read_head(start)
                .unwrap()
                .finish()
                .unwrap()
                .is(204);
            assert_eq!(
                host.post(&format!("{name}/wait"), 200)["StatusCode"],
                7,
                "{name}"
            );
            assert_eq!(
                std::fs::read(rig.path(&format!("runs/{name}"))).unwrap(),
                b"\n",
                "{name}"
            );
        }
    }
    host.api.call("POST", "/containers/prune", NONE).is(200);
    host.assert_empty();
}

#[test]
fn a_container_whose_journal_lines_are_damaged_keeps_its_files() {
    needs_client!("docker/bin/docker");
    for journals in ["dir/engines/*/journal", "dir/service/journal"] {
        let rig = Rig::new();
        let mut host = Host::new(&rig);
        let id = host.sh("docker run -d --name job $BOX sleep 600; docker exec job touch /mine");
        host.server.kill_all();
        // Of the service's journal, only the definition is left.
        host.sh(&format!(
            "sed -i '/{}/{{/\"defined\"/!s/^./x/}}' {journals}",
            id.trim()
        ));
        host.server.start();
        let script = "docker restart -t 0 job; docker exec job ls /mine; docker rm -f job";
        assert_eq!(host.sh(script), "job\n/mine\njob\n", "{journals}");
        host.assert_empty();
    }
}

#[test]
fn a_removal_does_not_wait_for_the_grace_of_a_restart() {
    needs!("docker-registry", "skopeo");
    let rig = Rig::new();
    let host = Host::new(&rig);
    host.pull();
    host.create(
        "job",
        "trap 'echo term' TERM; echo ready; while :; do sleep 0.02; done",
        json!({}),
    );
    host.post("job/start", 204);
    host.server.wait_for_log("job", "ready");
    let restarting = host
        .api
        .begin("POST", "/containers/job/restart?t=600", 0)
        .unwrap();
    host.server.wait_for_log("job", "term");
    host.api
        .call("DELETE", "/containers/job?force=1", NONE)
        .is(204);
    Streamed::read_head(restarting)
        .unwrap()
        .finish()
        .unwrap()
        .is(409);
    host.assert_empty();
}

#[test]
fn execs_run_on_through_a_restart_of_the_front() {
    needs!("docker-registry", "skopeo");
    let rig = Rig::new();
    let mut host = Host::new(&rig);
    host.pull();
    host.create(
        "job",
        "sleep 600",
        json!({"Binds": [format!("{}:/gates", rig.mkdir("gates"))]}),
    );
    host.post("job/start", 204);
    let script = "until [ -e /gates/go ]; do echo waiting; sleep 0.02; done; exit 5";
    let paths = [false, true].map(|tty| {
        let body = json!({"Cmd": ["sh", "-c", script], "Tty": tty, "AttachStdout": true});
        let exec = host.api.call("POST", "/containers/job/exec", body).is(201);
        let path = format!("/exec/{}", exec["Id"].as_str().unwrap());
        host.api
            .call("POST", &format!("{path}/start"), json!({"Detach": true}))
            .is(200);
        path + "/json"
    });
    host.server.kill_front();
    host.server.start();
    assert!(
        paths
            .iter()
            .all(|path| host.api.get(path).is(200)["Running"] == true)
    );
    rig.write("gates/go", "");
    for path in paths {
        wait_until("the exit code", || {
            host.api.get(&path).is(200)["ExitCode"] == 5
        });
    }
}

#[test]
fn no_call_of_dockers_can_block_the_fronts_thread() {
    needs!("strace");
    needs_client!("docker/bin/docker");
    let rig = Rig::new();
    let host = Host::new(&rig);
    let script = "docker pull -q $BOX
        docker volume create data
        docker network create net
        docker run -d --name web --network net -v data:/data -v $PWD:/host --health-cmd true $BOX sleep 600
        echo in | docker exec -i web cat
        docker cp web:/etc/passwd copy
        docker cp copy web:/copy
        docker logs --tail 1 web
        docker stats --no-stream web
        docker top web
        docker restart -t 0 web
        docker stop -t 0 web
        docker cp web:/copy second
        docker commit web made
        docker save -o made.tar made
        docker load -i made.tar
        docker run --rm made echo out
        docker inspect web made data net
        docker ps -a; docker images; docker info; docker system df
        docker rm web
        docker system prune -af
        docker volume rm data";
    assert_front_never_blocks(&rig, &host.server, || drop(host.sh(script)));
}

#[test]
fn a_removed_container_does_not_come_back_when_the_front_is_killed() {
    needs!("docker-registry", "skopeo");
    let rig = Rig::new();
    let mut host = Host::new(&rig);
    host.pull();
    host.create("job", "true", json!({}));
    host.api.call("DELETE", "/containers/job", NONE).is(204);
    host.server.kill_front();
    rig.sortie(&["inspect", "job"])
        .finish()
        .fails(125, "no such container");
    host.server.start();
    host.api.get("/containers/job/json").is(404);
}

#[test]
fn an_anonymous_volume_that_could_not_be_removed_goes_with_its_container_later() {
    needs!("docker-registry", "skopeo");
    let rig = Rig::new();
    let host = Host::new(&rig);
    host.pull();
    let body = json!({"Image": IMAGE, "Cmd": ["true"], "Volumes": {"/v": {}}});
    let api = &host.api;
    api.call("POST", "/containers/create?name=job", body)
        .is(201);
    // A mount point cannot be renamed.
    host.sh("mount -t tmpfs busy dir/volumes/*");
    let refusal = api.call("DELETE", "/containers/job?v=1", NONE);
    assert!(
        refusal.body.contains("cannot remove the volume"),
        "{}",
        refusal.body
    );
    host.sh("umount dir/volumes/*");
    host.assert_empty();
    assert_eq!(host.sh("ls dir/volumes"), "");
}

#[test]
fn output_that_no_process_was_alive_to_keep_shows_as_a_gap_in_both_apis() {
    needs!("docker-registry", "skopeo");
    let rig = Rig::new();
    let mut host = Host::new(&rig);
    host.pull();
    let script = "until [ -e /gates/go ]; do sleep 0.02; done; echo last";
    let binds = [format!("{}:/gates", rig.mkdir("gates"))];
    host.create("job", script, json!({"Binds": binds, "Init": true}));
    host.post("job/start", 204);
    let pid = host.inspect("job")["State"]["Pid"].as_i64().unwrap() as i32;
    let keepers = host.server.keeper_pids();
    host.server.kill_all();
    keepers.into_iter().for_each(kill_and_wait);
    rig.write("gates/go", "");
    wait_until("its exit", || !crate::server::is_alive(pid));
    host.server.start();

    assert_eq!(host.post("job/wait", 200)["StatusCode"], 0);
    let gap = json!({"output_complete": false, "error": {"stage": "output"}});
    assert_has(&host.server.wait("job"), gap);
    let words = "its last output may be missing";
    let state = host.inspect("job")["State"].take();
    assert!(state["Error"].as_str().unwrap().contains(words), "{state}");
    let logs = host.api.get("/containers/job/logs?stdout=1&stderr=1");
    assert!(logs.body.contains(words), "{logs:?}");
}
