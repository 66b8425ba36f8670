//! Devices by their CDI names. No GPU is needed: `tests/cdi` describes stand-ins.

use crate::harness::*;

const NVIDIA: &str = include_str!("../cdi/nvidia.yaml");
/// Makes a link in the root, which it finds as NVIDIA's hook does.
const HOOK: &str = r#"#!/bin/sh
root=$(jq -r .root.path "$(jq -r .bundle)/config.json")
test -s "$root/usr/lib/$1" && ln -s "$1" "$root$2"
"#;
pub const LOOK: &str = "cd /dev; echo nvidia* $NVIDIA_VISIBLE_DEVICES; cat /usr/lib/libcuda.so.1";

pub fn install_toolkit(rig: &Rig) {
    rig.tmpfs("/run", "");
    rig.script("hook", HOOK);
    rig.write("nvidia.yaml", NVIDIA);
    let script = "mkdir /run/cdi /run/toolkit; cp hook /run/toolkit; cp nvidia.yaml /run/cdi
        echo driver >/run/toolkit/libcuda.so.550.54";
    rig.shell(script).ok();
}

#[test]
fn a_device_brings_its_nodes_mounts_variables_groups_and_hooks() {
    let rig = Rig::new();
    install_toolkit(&rig);
    let root = rig.rootfs();
    let run = |flags: &str, script: &str| {
        let flags = Vec::from_iter(flags.split(' '));
        rig.run(&[&["--rootfs", &root], &flags[..], &["sh", "-c", script]].concat())
    };
    for (flags, nodes) in [
        ("--device nvidia.com/gpu=0", "nvidia0"),
        ("--gpus 1", "nvidia0"),
        ("--gpus device=1", "nvidia1"),
        (
            "--gpus all --device nvidia.com/gpu=1 --read-only",
            "nvidia0 nvidia1",
        ),
    ] {
        assert_eq!(
            run(flags, LOOK).ok(),
            format!("{nodes} nvidiactl void\ndriver\n")
        );
    }
    let as_user = "id -G; stat -c '%a %u:%g' /dev/dri/*; head -c2 /dev/dri/* | wc -c";
    assert_eq!(
        run("-u 7:7 --gpus all", as_user).ok(),
        "7 44\n660 7:44\n2\n"
    );
    let spec =
        json!({"rootfs": root, "devices": ["nvidia.com/gpu=1"], "command": ["sh", "-c", LOOK]});
    assert_eq!(
        log(&rig.launch(spec), "stdout"),
        "nvidia1 nvidiactl void\ndriver\n"
    );
    run("--gpus 3", "true").fails(
        125,
        "unresolvable CDI devices */gpu=2 (no file in /etc/cdi or /run/cdi has it)",
    );
    rig.shell("rm /run/toolkit/libcuda*; touch /run/toolkit/libcuda.so.550.54")
        .ok();
    run("--gpus 1", "true").fails(125, "error running createContainer hook #0: exit status 1");
}

#[test]
fn a_bad_file_is_named_only_to_those_who_miss_a_device() {
    let rig = Rig::new();
    rig.tmpfs("/run/cdi", "");
    let write = |name: &str, text: &str| std::fs::write(format!("/run/cdi/{name}"), text).unwrap();
    let run = |name: &str| rig.run(&["--device", name, "printenv", "A"]);
    let device = json!({"name": "one", "containerEdits": {"env": ["A=b"]}});
    let good = json!({"cdiVersion": "0.6.0", "kind": "a.test/x", "devices": [device]});
    write("a.json", &format!("\u{feff}{good:#}").replace('\n', "\r\n"));
    write(
        "b.yaml",
        "cdiVersion: 0.6.0\nkind: b.test/x\ndevices:\n  - name: 0\n    edits: {}\n",
    );
    assert_eq!(run("a.test/x=one").ok(), "b\n");
    run("b.test/x=0").fails(125, "b.yaml\": unknown field `edits`");
    write("c.json", &good.to_string());
    run("a.test/x=one").fails(125, "is in both");
}
