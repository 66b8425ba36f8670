//! `limits.disk`.

use crate::{harness::*, roots::put_directory_on_an_overlay};

const FILL: &str = "head -c 3000000 /dev/zero";

fn job(script: &str, rootfs: &str) -> Value {
    let limits = json!({"disk": "4m", "time": patience().as_secs() / 2});
    json!({"command": ["sh", "-ec", script], "rootfs": rootfs, "limits": limits})
}

#[track_caller]
fn assert_exceeded(status: &Value) {
    assert_has(
        status,
        json!({"outcome": "disk_exceeded", "limits_hit": ["disk"]}),
    );
}

#[test]
fn the_sandbox_tmp_and_writable_layer_count_together() {
    let rig = Rig::new();
    let scripts = [
        format!("{FILL} >a; {FILL} >/tmp/b; sleep 1000"),
        format!("{FILL} >/tmp/a; {FILL} >/bin/b; sleep 1000"),
        // Over before any check.
        format!("{FILL} >a; {FILL} >/b"),
        // With no name.
        format!("exec 3>a 4>/b; rm a /b; {FILL} >&3; {FILL} >&4; sleep 1000"),
    ];
    let specs = scripts.map(|script| job(&script, &rig.rootfs()));
    rig.batch(&["-j", "4"], &specs)
        .iter()
        .for_each(assert_exceeded);
}

#[test]
fn volumes_holes_and_second_links_do_not_count() {
    let rig = Rig::new();
    let script =
        format!("{FILL} >a; ln a b; truncate -s 1G hole; {FILL} >data/a; ln -s /bin/payload c");
    let mut spec = job(&script, &rig.rootfs());
    spec["mounts"] = json!([{"source": rig.mkdir("volume"), "target": "/sandbox/data"}]);
    assert_has(
        &rig.launch(spec),
        json!({"outcome": "exited", "exit_code": 0}),
    );
}

#[test]
fn a_writable_layer_in_memory_counts_too() {
    let rig = Rig::new();
    put_directory_on_an_overlay(&rig);
    let script = format!("{FILL} >a; {FILL} >/b; sleep 1000");
    assert_exceeded(&rig.launch(job(&script, &rig.rootfs())));
}

/// In the guest, whose kernel is known to have quotas.
#[test]
fn a_project_quota_stops_a_writer_between_two_checks_in_guest() {
    needs!("mkfs.ext4");
    if !in_guest() {
        skip!("it loads a kernel module, which only the guest may");
    }
    let rig = Rig::new();
    let mount =
        "busybox modprobe loop; truncate -s 64m disk; mkfs.ext4 -q -I 256 -O quota,project disk
        mkdir dir; mount -o loop,prjquota disk dir";
    rig.shell(mount).ok();
    let fill = ["dd", "if=/dev/zero", "of=big", "bs=1M", "count=40"];
    let status = rig.launch(json!({"command": fill, "limits": {"disk": "4m"}}));
    assert_exceeded(&status);
    let big = format!("{}/big", status["sandbox_path"].as_str().unwrap());
    let size = std::fs::metadata(big).unwrap().len();
    assert!((4 << 20..=5 << 20).contains(&size), "{size}");
}
