//! What sortie's own command line and API have under Docker's words.

use crate::harness::*;

fn with_image() -> Rig {
    let rig = Rig::new();
    rig.rootfs();
    rig.shell("tar -C rootfs -c . | sortie image import - box")
        .ok();
    rig
}

#[test]
fn a_created_container_waits_for_its_start_also_through_a_recovery() {
    let rig = Rig::new();
    let mut server = rig.serve(&["--engines", "1"]);
    assert_eq!(
        rig.shell("sortie create --name job seq 5; sortie ps -q --state created")
            .ok(),
        "job\njob\n"
    );
    server.kill_all();
    server.start();
    assert_has(
        &server
            .on("GET", "job/wait?until=created", Value::Null)
            .is(200),
        json!({"state": "created", "pid": null}),
    );
    assert_eq!(
        rig.shell("sortie start job; sortie wait job; sortie logs --tail 2 job")
            .ok(),
        "job\n4\n5\n"
    );
    rig.shell("sortie start job").fails(125, "has finished");
    rig.shell("sortie create --name bad missing >/dev/null; sortie start bad")
        .fails(127, "missing");
    server.shutdown();
    assert_eq!(
        rig.shell("for n in 0 1 9; do sortie logs -n $n job | wc -l; done")
            .ok(),
        "0\n1\n5\n"
    );
}

#[test]
fn a_detached_container_takes_input_and_a_size() {
    let rig = Rig::new();
    let server = rig.serve(&["--engines", "1"]);
    let sorted = rig.shell("sortie run -di --name sorter sh -c 'sort; exit 3'; printf 'b\\na\\n' | sortie attach sorter");
    assert_eq!(sorted.exits(3).stdout, "sorter\na\nb\n");

    server.launch(
        "shell",
        json!({"command": ["sh"], "tty": true, "open_stdin": "always"}),
    );
    server
        .on("POST", "shell/resize", json!({"rows": 31, "columns": 97}))
        .is(200);
    assert_eq!(
        server
            .try_call("POST", "/v1/containers/shell/stdin", b"stty size\n")
            .unwrap()
            .code,
        204
    );
    server.wait_for_log("shell", "31 97");
    server.launch("deaf", json!({"command": ["sleep", "600"]}));
    server
        .try_call("POST", "/v1/containers/deaf/stdin", b"x")
        .unwrap()
        .fails(409, "wrong_state", "open_stdin");
}

#[test]
fn a_layer_keeps_what_was_written_also_through_a_recovery() {
    let rig = with_image();
    let add = "--image box --layer work sh -c 'echo >> /lines; wc -l < /lines'";
    assert_eq!(
        rig.shell(&format!(
            "sortie run {add}; sortie run {add}; sortie layer ls --json | jq -r .name"
        ))
        .ok(),
        "1\n2\nwork\n"
    );
    let mut server = rig.serve(&["--engines", "1"]);
    rig.shell(&format!("sortie create --id job {add}")).ok();
    server.kill_all();
    server.start();
    wait_until("its recovery", || {
        server.status("job")["state"] == "created"
    });
    rig.shell(&format!("sortie run {add}"))
        .fails(125, "another container has the layer work");
    assert_eq!(
        rig.shell("sortie start job >/dev/null; sortie attach job")
            .ok(),
        "3\n"
    );
    assert_eq!(
        rig.shell(&format!("sortie layer rm work; sortie run {add}"))
            .ok(),
        "work\n1\n"
    );
    assert_eq!(
        rig.shell("sortie rmi box; sortie images --json").ok(),
        "docker.io/library/box:latest\n"
    );
}

#[test]
fn the_flags_of_dockers_run_have_their_effect() {
    let rig = with_image();
    let run = |flags: &str, script: &str| {
        rig.shell(&format!("sortie run --image box {flags} sh -c '{script}'"))
    };
    assert!(run("--shm-size 3m", "df /dev/shm").ok().contains(" 3072 "));
    assert_eq!(
        run(
            "--group-add 77 --oom-score-adj 300",
            "id -G; cat /proc/self/oom_score_adj"
        )
        .ok(),
        "0 77\n300\n"
    );
    assert_eq!(
        run("--sysctl kernel.shmmni=99", "cat /proc/sys/kernel/shmmni").ok(),
        "99\n"
    );
    run("--network host --sysctl net.core.somaxconn=9", "true").fails(125, "set it on the host");
    let kinds = "for kind in pid ipc uts; do readlink /proc/self/ns/$kind; done";
    assert_eq!(
        run(
            "--pid host --ipc host --uts host",
            &format!("sleep 600 & {kinds}")
        )
        .ok(),
        rig.shell(kinds).ok()
    );
    // As in Docker, any node can be made, and only a rule lets it be opened.
    let open = "mknod /dev/kmsg c 1 11 && true >/dev/kmsg && echo opened";
    assert_eq!(
        run("--cap-add MKNOD --device-cgroup-rule 'c 1:11 w'", open).ok(),
        "opened\n"
    );
    run("--cap-add MKNOD", open).exits(1);
    run("--swap 1m", "true").fails(125, "limits.memory");
    run("-m 32m --swap 8m", "true").ok();
}

#[test]
fn later_mounts_pass_through_a_volume_as_its_propagation_says() {
    let rig = with_image();
    rig.tmpfs(&rig.path("shared"), "");
    let server = rig.serve(&["--engines", "1"]);
    let script = "set -e; mount --make-shared shared; mkdir shared/in shared/out
        for kind in rw rslave; do sortie launch --id $kind --image box -v shared:/v:$kind sleep 600 >/dev/null; done
        mount -t tmpfs tmpfs shared/in; echo from the host > shared/in/file
        sortie exec rw ls /v/in; sortie exec rslave cat /v/in/file
        sortie exec rslave sh -c 'echo >> /v/in/file; stat -c %u /v/in/file'
        for kind in rslave rshared; do
            sortie run --image box --cap-add SYS_ADMIN -v shared:/v:$kind sh -c \"mount -t tmpfs tmpfs /v/out && touch /v/out/$kind\"
            ls shared/out
        done";
    assert_eq!(rig.shell(script).ok(), "from the host\n0\nrshared\n");
    drop(server);
}
