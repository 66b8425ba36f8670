//! A container may get the mounted root and `/dev` of an earlier one, and nothing that was in them.

use std::fs;

use crate::{harness::*, server::Server};

/// Imports the rig's root as the image `base`.
pub fn import_base(rig: &Rig) {
    rig.rootfs();
    rig.shell("tar -C rootfs -c . | sortie image import - base")
        .ok();
}

#[track_caller]
fn run(server: &Server, root: &Value, script: &str) -> Value {
    let (id, mut spec) = (format!("job-{:016x}", fastrand::u64(..)), root.clone());
    spec["command"] = json!(["/bin/busybox", "sh", "-ec", script]);
    if root["bundle"].is_null() && root["image"].is_null() {
        spec["command"][0] = "busybox".into();
    }
    let status = server
        .on("PUT", &format!("{id}?wait=finished"), spec)
        .is(201);
    assert_eq!(
        status["exit_code"],
        0,
        "{script}: {status}\n{}",
        log(&status, "stderr")
    );
    status
}

fn is_recycled(status: &Value) -> bool {
    status["recycled"]
        .as_array()
        .unwrap()
        .contains(&json!("root"))
}

/// Runs `script` until it gets a used root.
#[track_caller]
fn on_a_used_root(server: &Server, root: &Value, script: &str) -> Value {
    wait_for("a used root", || {
        run(server, root, "true");
        Some(run(server, root, script)).filter(is_recycled)
    })
}

fn scratch_folders(rig: &Rig) -> usize {
    rig.shell(&format!(
        "ls -d {}/engines/*/scratch/* 2>/dev/null; true",
        rig.dir
    ))
    .ok()
    .lines()
    .count()
}

#[test]
fn nothing_that_a_job_does_to_its_root_is_seen_by_the_next() {
    let rig = Rig::new();
    import_base(&rig);
    let server = rig.serve(&["--engines", "1"]);
    let look = "busybox stat -L -c '%a %u %g' /dev/stderr; test $(busybox stat -L -c %Y /dev/stderr) -gt 1000000
        for file in / /etc /tmp /dev /dev/shm /dev/pts /dev/pts/ptmx /dev/null /dev/tty; do
            test ! -e $file || busybox stat -c '%n %a %u %g %h' $file
            test ! -e $file || test $(busybox stat -c %Y $file) -gt 1000000
        done
        busybox ls -a /tmp /dev/shm /dev/mqueue /dev/pts 2>/dev/null || true
        test ! -e /dev/file; test ! -e /file; test -c /dev/zero; test -e /bin/cat || test -e /bin/true";
    let in_dev = [
        "echo >/dev/shm/file",
        "echo >/dev/file",
        "echo >/dev/mqueue/queue || true",
        "busybox rm /dev/zero",
        "busybox chmod 600 /dev/null",
        "busybox chown 7 /dev/tty || true",
        "busybox touch -d 1970-01-02 /dev/null",
        "busybox chmod 700 /dev/shm",
        "busybox touch -d 1970-01-02 /dev/stderr; busybox chmod 600 /dev/stderr; busybox chown 7:7 /dev/stderr || true",
        "busybox chmod 600 /dev/pts/ptmx",
        "busybox ln /dev/null /dev/other; busybox rm /dev/other",
    ];
    let in_tmp = [
        "echo >/tmp/file",
        "chmod 700 /tmp",
        "touch -d 1970-01-02 /tmp",
    ];
    let in_root = [
        "echo >/file",
        "rm /bin/cat",
        "chmod 700 /",
        "chmod 700 /etc",
        "echo other >/etc/hostname",
        "mv /bin /moved",
    ];
    for (root, changes) in [
        (
            json!({"image": "base"}),
            [&in_dev[..], &in_tmp, &in_root].concat(),
        ),
        (json!({}), [&in_dev[..], &in_tmp].concat()),
        (
            json!({"bundle": rig.bundle(&["/bin/true"], |_| ())}),
            in_dev.into(),
        ),
    ] {
        let pristine = log(&run(&server, &root, look), "stdout");
        for change in changes {
            on_a_used_root(&server, &root, change);
            // The root that was returned last would be handed out first.
            for _ in 0..2 {
                assert_eq!(
                    log(&run(&server, &root, look), "stdout"),
                    pristine,
                    "{root} {change}"
                );
            }
        }
    }
}

#[test]
fn a_used_root_has_the_names_and_the_sandbox_of_its_new_container() {
    let rig = Rig::new();
    import_base(&rig);
    let server = rig.serve(&["--engines", "1"]);
    let script =
        "busybox ls /sandbox; busybox cp /etc/hostname /sandbox; busybox cat /sandbox/hostname
        busybox grep -c $(busybox hostname) /etc/hosts; busybox wc -l </etc/hosts";
    for mut root in [json!({"image": "base"}), json!({})] {
        let status = on_a_used_root(&server, &root, script);
        assert_eq!(
            log(&status, "stdout"),
            format!("{}\n1\n3\n", status["id"].as_str().unwrap())
        );
        for name in ["a", "much-longer-than-any-id-of-this-test", "b"] {
            root["hostname"] = name.into();
            assert!(log(&run(&server, &root, script), "stdout").starts_with(&format!("{name}\n")));
        }
    }
}

#[test]
fn a_job_that_could_pass_its_root_to_another_process_gets_and_leaves_no_used_one() {
    let rig = Rig::new();
    let server = rig.serve(&["--engines", "1"]);
    let volume = json!([{"source": rig.mkdir("volume"), "target": "/v"}]);
    for root in [
        json!({"mounts": volume}),
        json!({"network": "host"}),
        json!({"cap_add": ["SYS_ADMIN"]}),
    ] {
        on_a_used_root(&server, &json!({}), "true");
        assert!(
            !(0..20).any(|_| is_recycled(&run(&server, &root, "true"))),
            "{root}"
        );
    }
}

#[test]
fn prepared_roots_hold_no_image_and_never_stand_for_a_changed_one() {
    let rig = Rig::new();
    import_base(&rig);
    let server = rig.serve(&["--engines", "1"]);
    let root = json!({"image": "base"});
    on_a_used_root(&server, &root, "true");
    rig.shell("sortie image rm base").ok();
    assert_eq!(
        fs::read_dir(format!("{}/images/v1/layers", rig.dir))
            .unwrap()
            .count(),
        0
    );
    // The same layer again, in new files.
    import_base(&rig);
    run(
        &server,
        &root,
        "cat /bin/payload >/dev/null; test ! -e /new",
    );
    rig.write("rootfs/new", "");
    import_base(&rig);
    run(&server, &root, "test -e /new");
}

#[test]
fn a_bundle_sees_what_was_mounted_in_its_root_since_the_last_launch() {
    let rig = Rig::new();
    let bundle = rig.bundle(&["/bin/true"], |_| ());
    let server = rig.serve(&["--engines", "1"]);
    let root = json!({"bundle": bundle});
    on_a_used_root(&server, &root, "true");
    rig.tmpfs(&format!("{bundle}/rootfs/later"), "");
    fs::write(format!("{bundle}/rootfs/later/file"), "").unwrap();
    run(&server, &root, "test -e /later/file");
}

#[test]
fn prepared_roots_go_when_idle_and_after_a_crash_and_a_live_one_stays() {
    let rig = Rig::new();
    import_base(&rig);
    let mut server = rig.serve(&["--engines", "1"]);
    let root = json!({"image": "base"});
    on_a_used_root(&server, &root, "true");
    wait_until("idle roots to go", || scratch_folders(&rig) == 0);
    on_a_used_root(&server, &root, "true");
    server.launch_script(
        "live",
        "echo kept >/file; echo ready; exec sleep 600",
        root.clone(),
    );
    server.kill_all();
    server.start();
    wait_until("all roots to go but one", || scratch_folders(&rig) == 1);
    assert_eq!(
        rig.sortie(&["exec", "live", "cat", "/file"]).finish().ok(),
        "kept\n"
    );
    server.on("POST", "live/stop", Value::Null);
    server.wait("live");
    assert_eq!(scratch_folders(&rig), 0);
}

#[test]
fn no_recycle_gives_every_container_a_root_of_its_own() {
    let rig = Rig::new();
    let server = rig.serve(&["--engines", "1", "--no-recycle"]);
    assert!(!(0..20).any(|_| is_recycled(&run(&server, &json!({}), "true"))));
    assert_eq!(scratch_folders(&rig), 0);
}
