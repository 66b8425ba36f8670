//! Steps in a live container: `commit`, `cp` and `exec`, and `image save` and `image tag`.

use std::fs;

use crate::{
    api::NONE,
    calls::{job, printed},
    cgroups::cgroups_of,
    harness::*,
    server::*,
};

/// Everything about the files below `/t` that an image has to keep.
const SURVEY: &str = "cd /t; find . | sort | xargs stat -c '%N %F %a %u:%g %Y'; find . -type f | sort | xargs md5sum; stat -c %h new/one";
const CHANGES: &str = "cd /t; rm gone; rm -r tree emptied; mkdir emptied new; echo fresh >emptied/fresh
    mv moved new/place; rm new/place/sub/dropped; mv near nearer; echo more >>edited; chown 7:8 owned
    rm -r was-dir; echo file >was-dir; rm was-file; mkdir was-file; mkfifo fifo; ln -s /nowhere link
    echo 1 >new/one; ln new/one two; chmod 4751 two; truncate -s 1G holes; echo end >>holes; truncate -s 3M holes
    touch $(printf 'n%.0s' $(seq 200)); find . | xargs touch -hd @1234567";

fn import(rig: &Rig) {
    rig.rootfs();
    for file in [
        "gone",
        "tree/a/b",
        "emptied/old",
        "moved/sub/kept",
        "moved/sub/dropped",
        "near/x",
        "edited",
        "owned",
        "was-dir/x",
        "was-file",
    ] {
        rig.write(&format!("rootfs/t/{file}"), file);
    }
    rig.import_base();
}

fn live(server: &Api, id: &str, mut spec: Value) {
    spec["command"] = json!(["sleep", "600"]);
    assert_eq!(server.launch(id, spec)["error"], NONE);
}

fn exec(rig: &Rig, id: &str, script: &str) -> String {
    rig.sortie(&["exec", id, "sh", "-ec", script]).finish().ok()
}

fn survey(rig: &Rig, image: &str) -> String {
    rig.run(&["--image", image, "sh", "-ec", SURVEY]).ok()
}

#[test]
fn a_commit_keeps_deletions_renames_owners_modes_and_links() {
    let rig = Rig::new();
    import(&rig);
    let server = rig.serve(&[]);
    let userns = json!({"uid_map": [{"container": 0, "host": 100_000, "size": 65_536}]});
    let kinds = [
        ("default", json!({"image": "base"})),
        (
            "privileged",
            json!({"image": "base", "cap_add": ["NET_ADMIN"]}),
        ),
        ("userns", json!({"image": "base", "userns": userns})),
        ("rootfs", json!({"rootfs": rig.rootfs()})),
    ];
    for (id, spec) in kinds.into_iter().take(rounds(4, 1)) {
        live(&server, id, spec);

        exec(&rig, id, CHANGES);
        let image = rig.sortie(&["commit", id, id, "--json"]).finish().json();
        assert_has(
            &image,
            json!({"name": format!("docker.io/library/{id}:latest"), "layers": if id == "rootfs" { 1 } else { 2 }}),
        );
        assert_eq!(server.status(id)["paused"], false);
        assert_eq!(survey(&rig, id), exec(&rig, id, SURVEY), "{id}");
    }
    // An image of a commit is one like any other, and outlasts what it was made of.
    live(&server, "second", json!({"image": "default"}));
    exec(
        &rig,
        "second",
        "mv /t/new/place /t/again; touch -d @7 /t /t/new",
    );
    rig.shell("sortie image rm base default && sortie pause second && sortie commit second second")
        .ok();
    assert_eq!(server.status("second")["paused"], true);
    rig.shell("sortie resume second").ok();
    let expected = exec(&rig, "second", SURVEY);
    rig.shell("sortie rm -f $(sortie ls -q) && sortie image prune")
        .ok();
    assert_eq!(survey(&rig, "second"), expected);
}

#[test]
fn a_saved_image_is_the_same_to_sortie_and_to_podman() {
    needs!("podman");
    let rig = Rig::new();
    import(&rig);
    let server = rig.serve(&[]);
    live(&server, "a", json!({"image": "base"}));
    exec(&rig, "a", CHANGES);
    let attribute = |call: &str| {
        rig.shell(&format!("python3 -c \"import os; print(os.{call})\""))
            .ok()
    };
    let pid = &server.status("a")["pid"];
    attribute(&format!(
        "setxattr('/proc/{pid}/root/t/edited', 'user.note', b'a\\\\nb')"
    ));
    server
        .on("POST", "a/commit", json!({"name": "task:ready"}))
        .is(200);
    rig.shell("sortie image tag task:ready other && sortie image rm task:ready && sortie image save other -o saved.tar").ok();
    let elsewhere = rig.sibling();
    elsewhere
        .sortie(&["image", "import", &rig.path("saved.tar"), "copy"])
        .finish()
        .ok();
    assert_eq!(survey(&elsewhere, "copy"), exec(&rig, "a", SURVEY));

    let podman = format!(
        "podman --root {0}/podman --runroot {0}/run --tmpdir {0}/tmp --storage-driver vfs --events-backend none --cgroup-manager cgroupfs",
        rig.root
    );
    let root = rig
        .shell(&format!(
            "{podman} load -qi saved.tar >&2 && {podman} image mount docker.io/library/other"
        ))
        .ok();
    assert_eq!(
        rig.run(&["--rootfs", root.trim(), "sh", "-ec", SURVEY])
            .ok(),
        survey(&rig, "other")
    );
    assert_eq!(
        attribute(&format!(
            "getxattr('{}/t/edited', 'user.note')",
            root.trim()
        )),
        "b'a\\nb'\n"
    );
    rig.sortie(&["image", "save", "missing", "-o", "saved.tar"])
        .finish()
        .fails(125, "there is no image");
    assert!(fs::metadata(rig.path("saved.tar")).unwrap().len() > 0);
}

#[test]
fn a_commit_shows_one_moment_of_a_busy_container() {
    let rig = Rig::new();
    rig.import_base();
    let server = rig.serve(&[]);
    // A copy that is not frozen finds the token twice, or never, since `m` takes a while.
    let script = "mkdir /a /m /z; cd /m; seq 500 | xargs touch; touch /a/token /ready
        while mv /a/token /z && mv /z/token /a; do :; done";
    server.launch("busy", job(script, json!({"image": "base"})));
    exec(&rig, "busy", "until [ -e /ready ]; do sleep 0.02; done");
    for _ in 0..8 {
        server
            .on("POST", "busy/commit", json!({"name": "moment"}))
            .is(200);
        let tokens = server.run(job(
            "find /a /z -name token | wc -l",
            json!({"image": "moment"}),
        ));
        assert_eq!(printed(&tokens), "1\n");
    }
    assert_has(
        &server.status("busy"),
        json!({"state": "running", "paused": false}),
    );
}

#[test]
fn a_container_runs_on_if_its_engine_dies_during_a_commit() {
    let rig = Rig::new();
    rig.import_base();
    let server = rig.serve(&["--engines", "1"]);
    live(&server, "many", json!({"image": "base"}));
    exec(&rig, "many", "mkdir /m; cd /m; seq 3000 | xargs touch");
    let pid = server.status("many")["pid"].clone();
    let is_frozen = || {
        let files = cgroups_of(&pid)
            .into_iter()
            .flat_map(|it| ["freezer.state", "cgroup.freeze"].map(|name| it.join(name)));
        files
            .flat_map(fs::read_to_string)
            .any(|state| ["FROZEN", "1"].contains(&state.trim()))
    };
    let commit = rig.sortie(&["commit", "many", "cut"]).start();
    wait_until("the freeze, or the commit's end", || {
        is_frozen() || !is_alive(commit.pid())
    });
    server.kill_engines();
    commit.finish();
    wait_until("the thaw", || !is_frozen());
    assert_eq!(exec(&rig, "many", "echo awake"), "awake\n");
}

#[test]
fn what_cannot_be_committed_says_why_and_runs_on() {
    let rig = Rig::new();
    rig.import_base();
    let server = rig.serve(&[]);
    live(&server, "host", json!({}));
    live(&server, "a", json!({"image": "base"}));
    let commit = |id: &str, name| server.on("POST", &format!("{id}/commit"), json!({"name": name}));
    commit("host", "x").fails(409, "wrong_state", "an image or a rootfs");
    commit("a", "No Name").fails(400, "invalid_spec", "name: ");
    commit("none", "x").fails(404, "not_found", "none");
    exec(&rig, "a", "touch /.wh.bin");
    commit("a", "x").fails(409, "wrong_state", ".wh.bin");
    exec(&rig, "a", "rm /.wh.bin");
    rig.shell("sortie stop -t 0 a").ok();
    commit("a", "x").fails(409, "wrong_state", "finished");
}

#[test]
fn cp_follows_the_rules_of_docker() {
    let rig = Rig::new();
    rig.import_base();
    let server = rig.serve(&[]);
    live(&server, "a", json!({"image": "base"}));
    rig.shell("mkdir -p d/sub && echo 1 >d/sub/f && ln d/sub/f d/hard && ln -s sub/f d/soft && chmod 750 d/sub/f && chown -R 9:9 d").ok();
    let script = "set -e; sortie cp d a:/opt; sortie cp d a:/sandbox; sortie cp d/. a:/tmp; sortie cp -a d/hard a:/named
        tar -c d | sortie cp - a:/dev/shm; sortie cp a:/opt copy; sortie cp a:/sandbox/d copy; sortie cp a:/tmp/. flat
        sortie cp a:named file; sortie cp a:/dev/shm/d - | tar -t | sort | xargs";
    assert_eq!(rig.shell(script).ok(), "d/ d/hard d/soft d/sub/ d/sub/f\n");
    let listing = "stat -c '%a %u %h' /opt/sub/f /sandbox/d/hard /tmp/hard /named; cat /opt/soft";
    assert_eq!(
        exec(&rig, "a", listing),
        "750 0 2\n750 0 2\n750 0 2\n750 9 1\n1\n"
    );
    assert_eq!(
        rig.shell("cat copy/soft copy/d/hard flat/sub/f file; stat -c %h copy/hard")
            .ok(),
        "1\n1\n1\n1\n2\n"
    );
    for (from, to, words) in [
        ("a:/missing", "x", "no such file"),
        ("missing", "a:/", "no such file"),
        ("file", "a:/no/such/", "no such file"),
        ("a:/named", "no/such/", "there is no directory"),
        ("/bin/busybox", "a:/no/such", "no such file"),
        ("a:/opt", "file", "onto the file"),
        ("file", "none:/", "no container"),
        ("file", "x", "ID:PATH"),
        ("a:/proc/1/environ", "x", "the kernel's"),
    ] {
        rig.sortie(&["cp", from, to]).finish().fails(125, words);
    }
    server
        .try_call("PUT", "/v1/containers/a/archive?path=/", b"junk")
        .unwrap()
        .fails(400, "invalid_request", "not a tar");
}

#[test]
fn cp_replaces_no_device_and_no_file_or_link_with_a_directory() {
    let rig = Rig::new();
    rig.import_base();
    let server = rig.serve(&[]);
    live(&server, "a", json!({"image": "base"}));
    exec(
        &rig,
        "a",
        "mkdir /real; ln -s real /alias; echo kept >/file",
    );
    rig.shell("mkdir -p in/alias; touch in/alias/new; sortie cp in/. a:/")
        .ok();
    rig.shell("sortie cp in a:/file")
        .fails(125, "onto the file");
    rig.shell("mknod null c 1 3; sortie cp a:/file null")
        .fails(125, "is a device");
    assert_eq!(
        exec(&rig, "a", "readlink /alias; ls /real; cat /file"),
        "real\nnew\nkept\n"
    );
}

#[test]
fn no_link_that_the_job_made_leads_a_copy_outside() {
    let rig = Rig::new();
    rig.import_base();
    let (server, host) = (rig.serve(&[]), rig.mkdir("host"));
    rig.write("host/secret", "secret");
    live(&server, "a", json!({"image": "base"}));
    exec(
        &rig,
        "a",
        &format!(
            "mkdir -p {host} /d; ln -s {host} /abs; ln -s ../../../../../..{host} /d/up; ln -s {host}/secret /d/secret"
        ),
    );
    for from in [
        "a:/abs/secret",
        "a:/d/up/secret",
        &format!("a:/proc/self/root{host}/secret"),
    ] {
        rig.sortie(&["cp", from, "stolen"]).finish().exits(125);
    }
    rig.shell("set -e; mkdir -p in/up; echo x | tee in/up/planted in/secret f; sortie cp f a:/abs; tar -C in -c up/planted secret | sortie cp - a:/d").ok();
    assert_eq!(exec(&rig, "a", &format!("ls {host}")), "f\nplanted\n");
    // Nor does a link that an earlier copy has brought out.
    rig.shell("sortie cp a:/d out").ok();
    exec(&rig, "a", "rm /d/up; mkdir /d/up; echo x >/d/up/secret");
    rig.shell("sortie cp a:/d/. out")
        .fails(125, "onto the file");
    assert_eq!(rig.shell("ls host; cat host/secret").ok(), "secret\nsecret");
}

#[test]
fn an_exec_has_a_timeout_and_a_detached_one_outlives_the_front() {
    let rig = Rig::new();
    let mut server = rig.serve(&[]);
    live(&server, "a", json!({}));
    let sleepers = || exec(&rig, "a", "pgrep -cfx 'sleep 77' || true");
    let timed = [
        "exec",
        "--timeout",
        "200ms",
        "a",
        "sh",
        "-c",
        "sleep 77 & sleep 77",
    ];
    rig.sortie(&timed)
        .finish()
        .fails(124, "time limit of 200ms");
    wait_until("the end of what it started", || sleepers() == "0\n");
    rig.sortie(&["exec", "--timeout", "1h", "a", "sh", "-c", "exit 3"])
        .finish()
        .exits(3);
    rig.sortie(&["exec", "-d", "a", "missing"])
        .finish()
        .exits(127);

    rig.sortie(&["exec", "-d", "--timeout", "200ms", "a", "sleep", "77"])
        .finish()
        .ok();
    let waits = "until [ -e go ]; do echo waiting; sleep 0.02; done; touch done";
    rig.sortie(&["exec", "-d", "a", "sh", "-ec", waits])
        .finish()
        .ok();
    wait_until("the timeout", || sleepers() == "0\n");
    server.kill_all();
    server.start();
    exec(
        &rig,
        "a",
        "touch go; until [ -e done ]; do sleep 0.02; done",
    );
}
