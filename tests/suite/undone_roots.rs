//! A job that writes leaves its root to the next one, which finds it as a fresh one would.

use std::fs;

use crate::{harness::*, server::Server};

/// The image `base`, with the files that the payload's vandal looks for.
fn import_image(rig: &Rig) {
    rig.rootfs();
    rig.shell(
        "cd rootfs; mkdir -p srv/app var/log var/empty; chmod 1777 tmp; chown 5:6 srv/app
        for file in etc/notes tmp/kept srv/app/main var/log/old; do echo $file >$file; done
        tar -c . | sortie image import - base",
    )
    .ok();
}

fn serve(rig: &Rig) -> Server<'_> {
    rig.serve(&["--engines", "1"])
}

/// Runs `command` with the further fields `root`, and gives its status and what it has printed.
#[track_caller]
fn run(server: &Server, route: &str, root: &Value, command: &[&str]) -> (Value, String) {
    let mut spec = root.clone();
    spec["command"] = json!(command);
    spec["hostname"] = "same".into();
    let reply = server.call("POST", route, spec);
    let status = reply.is(if route == RUN { 200 } else { 201 });
    assert_eq!(status["exit_code"], 0, "{command:?}: {status}");
    let printed = match status["stdout"]["text"].as_str() {
        Some(text) => text.into(),
        None => log(&status, "stdout"),
    };
    (status, printed)
}

const LAUNCH: &str = "/v1/containers?wait=finished";
const RUN: &str = "/v1/run";

fn has_used_root(status: &Value) -> bool {
    (status["recycled"].as_array().unwrap()).contains(&json!("root"))
}

/// Runs `command` once the engine has a base that comes back.
#[track_caller]
fn on_a_used_root(server: &Server, route: &str, root: &Value, command: &[&str]) -> (Value, String) {
    wait_for("a used root", || {
        Some(run(server, route, root, command)).filter(|(status, _)| has_used_root(status))
    })
}

#[track_caller]
fn assert_same_lines(seen: &str, fresh: &str, context: &str) {
    let only_in = |text: &str, other: &str| {
        let lines = text
            .lines()
            .filter(|line| !other.lines().any(|same| same == *line));
        Vec::from_iter(lines.take(5).map(String::from))
    };
    assert!(
        seen == fresh,
        "{context}: it sees {:#?} in place of {:#?}",
        only_in(seen, fresh),
        only_in(fresh, seen)
    );
}

fn vandals_leave_no_trace(rig: &Rig, route: &str, root: Value, payload: &str) {
    let look = [payload, "describe", "/", "describe-stream", "2"];
    let (_, fresh) = {
        let mut server = rig.serve(&["--engines", "1", "--no-recycle"]);
        let looked = run(&server, route, &root, &look);
        server.shutdown();
        looked
    };
    assert!(fresh.contains(r#""/tmp" 41777"#), "{fresh}");
    let server = serve(rig);
    on_a_used_root(&server, route, &root, &look);
    let mut used = 0;
    let seeds = rounds(100, 12);
    for seed in (0..seeds).map(|seed| seed.to_string()) {
        run(&server, route, &root, &[payload, "vandalize", &seed]);
        // The root that came back last is handed out first, and one may still be on its way back.
        for _ in 0..2 {
            let (status, seen) = run(&server, route, &root, &look);
            assert_same_lines(&seen, &fresh, &format!("after seed {seed}"));
            used += usize::from(has_used_root(&status));
        }
    }
    assert!(used > seeds, "only {used} looks were at a used root");
}

#[test]
fn no_file_operation_of_a_job_shows_in_the_next_of_its_image() {
    let rig = Rig::new();
    import_image(&rig);
    vandals_leave_no_trace(&rig, LAUNCH, json!({"image": "base"}), "/bin/payload");
}

#[test]
fn no_file_operation_of_a_run_shows_in_the_next() {
    let rig = Rig::new();
    import_image(&rig);
    vandals_leave_no_trace(&rig, RUN, json!({"image": "base"}), "/bin/payload");
}

#[test]
fn no_file_operation_of_a_job_on_the_hosts_root_shows_in_the_next() {
    let rig = Rig::new();
    let mounts = json!([{"source": payload(), "target": "/payload", "read_only": true}]);
    vandals_leave_no_trace(&rig, RUN, json!({"mounts": mounts}), "/payload");
}

#[test]
fn no_file_operation_shows_in_the_working_directory_of_the_next() {
    let rig = Rig::new();
    import_image(&rig);
    needs!("umoci");
    rig.shell(
        "umoci init --layout oci && umoci new --image oci:app && umoci insert --image oci:app rootfs /
        umoci config --image oci:app --config.workingdir /srv/app && sortie image import oci app",
    )
    .ok();
    let root = json!({"image": "app"});
    let server = serve(&rig);
    let script = [
        "sh",
        "-ec",
        "test ! -e new; pwd; echo >new; stat -c %u:%g .",
    ];
    assert_eq!(
        on_a_used_root(&server, LAUNCH, &root, &script).1,
        "/srv/app\n5:6\n"
    );
    drop(server);
    vandals_leave_no_trace(&rig, LAUNCH, root, "/bin/payload");
}

#[test]
fn additions_keep_the_overlay_and_changes_keep_only_dev() {
    let rig = Rig::new();
    import_image(&rig);
    let server = serve(&rig);
    let root = json!({"image": "base"});
    // The kernel dates the work folder's own entry at each mount of the overlay.
    let mounts = || {
        let listing = format!("stat -c '%n %w' {}/engines/*/scratch/*/work/work", rig.dir);
        rig.shell(&format!("{listing} 2>/dev/null; true")).ok()
    };
    for (change, keeps_overlay) in [
        ("echo >/tmp/f; echo >/f; echo >/etc/f", true),
        (
            "mkdir -p /tmp/a/b; head -c 3000000 /dev/zero >/tmp/a/b/big",
            true,
        ),
        ("chmod 700 /tmp; chown 7 /", true),
        ("echo more >>/etc/notes", false),
        ("echo >/var/log/new", false),
    ] {
        // Each job tells the time at which its `/dev` was made.
        let dev = "stat -c %z /dev/null";
        wait_until("a job to get the root of the one before it", || {
            on_a_used_root(&server, LAUNCH, &root, &["true"]);
            let before = mounts();
            let (_, first) = run(
                &server,
                LAUNCH,
                &root,
                &["sh", "-ec", &format!("{dev}; {change}")],
            );
            let has_same_dev = |_| run(&server, LAUNCH, &root, &["sh", "-c", dev]).1 == first;
            (0..5).any(has_same_dev) && (mounts() == before) == keeps_overlay
        });
    }
}

#[test]
fn a_kept_layer_has_what_its_job_added_and_its_root_goes_on_without_that() {
    let rig = Rig::new();
    import_image(&rig);
    let server = serve(&rig);
    let layer = |name: &str| json!({"image": "base", "layer": name});
    let look =
        "stat -c '%n %a %u %h' /tmp/f /tmp/g /f; stat -c '%n %a %Y' /tmp; cat /tmp/f /tmp/kept";
    let is_empty = [
        "sh",
        "-ec",
        "test ! -e /tmp/f; test ! -e /f; test $(wc -l </etc/notes) = 1",
    ];
    for (index, more) in ["true", "mkdir /tmp/folder", "echo >>/etc/notes"]
        .iter()
        .enumerate()
    {
        on_a_used_root(&server, LAUNCH, &layer("unwritten"), &is_empty);
        let own = layer(&format!("layer-{index}"));
        let write = format!(
            "echo mine >/tmp/f; ln /tmp/f /tmp/g; chown 7 /tmp/f; ln -s x /f; {more}
            chmod 750 /tmp; touch -d 2001-01-01 /tmp; {look}"
        );
        let (_, written) = run(&server, LAUNCH, &own, &["sh", "-ec", &write]);
        on_a_used_root(&server, LAUNCH, &layer("unwritten"), &is_empty);
        assert_eq!(run(&server, LAUNCH, &own, &["sh", "-ec", look]).1, written);
    }
    let kept = fs::read_dir(format!("{}/layers", rig.dir)).unwrap();
    assert_eq!(
        kept.count(),
        3,
        "a layer that nothing was written to has no folder"
    );
}

/// `scripts/power-cut` shows what comes of it.
#[test]
fn only_a_kept_layer_is_synced_and_its_engine_takes_the_unmount_on_itself() {
    use std::os::unix::fs::MetadataExt;
    let rig = Rig::new();
    import_image(&rig);
    let server = serve(&rig);
    let options = ["grep", "^overlay / ", "/proc/mounts"];
    for (root, is_volatile) in [
        (json!({"image": "base"}), true),
        (json!({"image": "base", "layer": "kept"}), false),
    ] {
        let fresh = run(&server, LAUNCH, &root, &options);
        for (_, line) in [fresh, on_a_used_root(&server, LAUNCH, &root, &options)] {
            assert_eq!(line.contains("volatile"), is_volatile, "{line}");
        }
    }

    let spec =
        json!({"image": "base", "layer": "kept", "mounts": [{"source": "/usr", "target": "/mnt"}]});
    let job = server.launch_script("job", "echo >/file; echo ready; sleep 600", spec);
    let device = fs::metadata(format!("/proc/{}/root", job["pid"]))
        .unwrap()
        .dev();
    let is_pinned = || {
        let descriptors = fs::read_dir(format!("/proc/{}/fd", server.engine_pids()[0])).unwrap();
        let mut files = descriptors.flat_map(|entry| fs::metadata(entry?.path()));
        files.any(|file| file.dev() == device)
    };
    assert!(is_pinned());
    server.kill_engines();
    assert_eq!(server.status("job")["state"], "running");
    assert!(is_pinned());
    server
        .on("POST", "job/kill?wait=finished", Value::Null)
        .is(200);
    wait_until("the unmount", || !is_pinned());
}
