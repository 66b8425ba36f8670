//! Named volumes, and the `--mount` flag.

use std::fs;

use crate::{api::NONE, calls::job, harness::*};

fn rig_with_image() -> Rig {
    let rig = Rig::new();
    rig.rootfs();
    rig.write("rootfs/data/sub/seed", "from the image\n");
    rig.shell("chown 7:8 rootfs/data; chmod 750 rootfs/data")
        .ok();
    rig.import_base();
    rig
}

fn volume(source: &str) -> Value {
    json!({"from": "volume", "source": source, "target": "/data"})
}

#[test]
fn a_volume_is_made_filled_once_and_kept() {
    let rig = rig_with_image();
    let run =
        |mount: &str, script| rig.run(&["--image", "base", "--mount", mount, "sh", "-ec", script]);
    let script = "stat -c '%u:%g %a' /data; cat /data/sub/seed; rm /data/sub/seed; touch /data/own";
    assert_eq!(
        run("source=v,target=/data", script).ok(),
        "7:8 750\nfrom the image\n"
    );
    assert_eq!(
        run("type=volume,src=v,dst=/data", "ls /data/sub /data/own").ok(),
        "/data/own\n\n/data/sub:\n"
    );
    assert_eq!(
        run("source=bare,target=/data,volume-nocopy", "ls /data").ok(),
        ""
    );
    let refused = run("source=v,target=/data,readonly", "touch /data/no");
    assert!(refused.stderr.contains("Read-only"), "{refused:?}");
    assert_eq!(
        rig.shell("sortie volume ls --json | jq -r .name").ok(),
        "bare\nv\n"
    );
}

#[test]
fn many_engines_fill_one_volume_at_once_and_each_sees_all_of_it() {
    let rig = rig_with_image();
    let spec = job(
        "cat /data/sub/seed",
        json!({"image": "base", "mounts": [volume("v")]}),
    );
    for status in rig.batch(&["-j", "12"], &vec![spec; 12]) {
        assert_eq!(log(&status, "stdout"), "from the image\n", "{status}");
    }
}

#[test]
fn a_subpath_cannot_leave_its_volume() {
    let rig = Rig::new();
    let secret = rig.write("secret/file", "");
    let script = format!(
        "mkdir /data/in; echo hi >/data/in/file; ln -s {secret} /data/out; ln -s ../volume.json /data/up"
    );
    assert_eq!(
        rig.launch(job(&script, json!({"mounts": [volume("v")]})))["exit_code"],
        0
    );
    let mount = "source=v,target=/data,volume-subpath=in";
    assert_eq!(
        rig.run(&["--mount", mount, "cat", "/data/file"]).ok(),
        "hi\n"
    );
    for source in ["v/out", "v/up", "v/..", "v/missing", "/v"] {
        let status = rig.launch(job("true", json!({"mounts": [volume(source)]})));
        assert_eq!(status["outcome"], "start_failed", "{source}");
    }
}

#[test]
fn only_a_volume_that_no_container_uses_is_removed() {
    let rig = Rig::new();
    let server = rig.serve(&[]);
    let generated = rig.shell("sortie volume create").ok();
    rig.shell("sortie volume create --label a=b idle; sortie volume create idle")
        .ok();
    let shown = rig.shell("sortie volume inspect idle").json();
    assert_has(&shown, json!({"name": "idle", "labels": {"a": "b"}}));
    assert!(fs::exists(shown["path"].as_str().unwrap()).unwrap());

    server.launch(
        "user",
        job("sleep 600", json!({"mounts": [volume("busy")]})),
    );
    rig.shell("sortie volume rm busy")
        .fails(125, "in use by user");
    assert_eq!(rig.shell("sortie volume prune").ok(), generated);
    assert_eq!(rig.shell("sortie volume prune --all").ok(), "idle\n");
    server.on("POST", "user/kill?wait=finished", NONE).is(200);
    assert_eq!(rig.shell("sortie volume rm busy").ok(), "busy\n");
    rig.shell("sortie volume rm busy")
        .fails(125, "there is no volume busy");
}

#[test]
fn mount_takes_binds_and_tmpfs_as_docker_does() {
    let rig = Rig::new();
    let bind = "type=bind,\"source=new,dir/below\",target=/in";
    rig.run(&["--mount", bind, "true"])
        .fails(125, "no such file");
    let creating = format!("{bind},bind-create-src");
    let tmpfs = "type=tmpfs,target=/t,tmpfs-size=1m,tmpfs-mode=710";
    let script = "touch /in/made; stat -c %a /t; df -k --output=size /t | tail -1";
    let ran = rig.run(&["--mount", &creating, "--mount", tmpfs, "sh", "-ec", script]);
    assert_eq!(Vec::from_iter(ran.ok().split_whitespace()), ["710", "1024"]);
    assert!(fs::exists(rig.path("new,dir/below/made")).unwrap());
    for (mount, words) in [
        ("type=npipe,target=/t", "is not bind, volume or tmpfs"),
        ("type=tmpfs,source=a,target=/t", "\"source\" is no option"),
        ("source=v", "the target is missing"),
        ("target=/t", "the source is missing"),
    ] {
        rig.run(&["--mount", mount, "true"]).fails(125, words);
    }
}
