//! The settings of `config.json`, as the container sees them.

use std::{fs, os::unix::process::CommandExt};

use super::*;

fn ids(host: u32) -> Value {
    json!([{"containerID": 0, "hostID": host, "size": 1000}])
}

#[test]
fn the_process_is_as_described() {
    let oci = Runtime::new();
    let process = json!({
        "user": {"uid": 5, "gid": 6, "umask": 0o27}, "oomScoreAdj": 300,
        "capabilities": {"inheritable": ["CAP_KILL"], "ambient": ["CAP_KILL"]},
        "scheduler": {"policy": "SCHED_BATCH", "nice": 19},
    });
    let linux =
        json!({"personality": {"domain": "LINUX32"}, "sysctl": {"net/ipv4/ip_default_ttl": "9"}});
    let script = "echo $(id -u; umask; ulimit -n; uname -m; cd /proc; cat self/oom_score_adj \
        sys/net/ipv4/ip_default_ttl; cut -d' ' -f19,41 self/stat; grep CapAmb self/status)";
    let seen = oci
        .run(script, json!({"process": process, "linux": linux}))
        .ok();
    let machine = if ON_ARM { "armv8l" } else { "i686" };
    assert_eq!(
        seen,
        format!("5 0027 1024 {machine} 300 9 19 3 CapAmb: 0000000000000020\n")
    );
}

#[test]
fn the_container_sees_its_own_cgroup_and_cannot_change_it() {
    let oci = Runtime::new();
    let file = if cgroup_v2() {
        "pids.max"
    } else {
        "pids/pids.max"
    };
    let script = format!("cd /sys/fs/cgroup; cat {file}; ! echo 99 >{file} && ! mkdir more");
    assert_eq!(
        oci.run(
            &script,
            json!({"linux": {"resources": {"pids": {"limit": 12}}}})
        )
        .ok(),
        "12\n"
    );
}

#[test]
fn a_device_opens_only_if_a_rule_allows_it() {
    let oci = Runtime::new();
    let devices = json!([{"path": "/dev/log", "type": "c", "major": 1, "minor": 11}]);
    let denied = oci.run(": >/dev/log", json!({"linux": {"devices": devices}}));
    denied.fails(1, "Operation not permitted");
    let rules = json!([{"allow": true, "type": "c", "major": 1, "minor": 11, "access": "w"}]);
    oci.run(
        ": >/dev/log",
        json!({"linux": {"devices": devices, "resources": {"devices": rules}}}),
    )
    .ok();
}

#[test]
fn namespaces_are_joined_by_path() {
    let mut oci = Runtime::new();
    let users = json!({"namespaces": [{"type": "user"}], "uidMappings": ids(70_000), "gidMappings": ids(70_000)});
    let pid = oci.sleeper("pod", json!({"linux": users}));
    let join = |(kind, file)| json!({"type": kind, "path": format!("/proc/{pid}/ns/{file}")});
    let joined = [
        ("user", "user"),
        ("pid", "pid"),
        ("network", "net"),
        ("uts", "uts"),
        ("ipc", "ipc"),
    ];
    oci.config["linux"]["namespaces"] = json!(joined.map(join));
    let script = "echo $(cat /proc/1/comm /proc/self/uid_map; readlink /proc/self/ns/net)";
    let seen = oci
        .run(
            script,
            json!({"linux": {"namespaces": [{"type": "mount"}]}}),
        )
        .ok();
    let network = fs::read_link(format!("/proc/{pid}/ns/net")).unwrap();
    assert_eq!(seen, format!("sleep 0 70000 1000 {}\n", network.display()));
    assert_eq!(oci.call(&["exec", "pod", "id", "-u"]).ok(), "0\n");
    oci.remove("pod");
}

#[test]
fn a_bind_shows_its_files_under_mapped_ids() {
    let oci = Runtime::new();
    oci.write("data/file", "");
    let mut mount =
        json!({"destination": "/tmp", "source": oci.path("data"), "options": ["bind", "idmap"]});
    let users = json!({"namespaces": [{"type": "user"}], "uidMappings": ids(70_000), "gidMappings": ids(70_000)});
    let script = "stat -c %u:%g /tmp/file";
    assert_eq!(
        oci.run(script, json!({"mounts": [mount], "linux": users}))
            .ok(),
        "0:0\n"
    );
    merge(
        &mut mount,
        json!({"uidMappings": ids(30), "gidMappings": ids(40)}),
    );
    assert_eq!(oci.run(script, json!({"mounts": [mount]})).ok(), "30:40\n");
}

#[test]
fn tmpcopyup_keeps_what_the_tmpfs_covers() {
    let oci = Runtime::new();
    oci.write("rootfs/etc/a/b/file", "kept");
    oci.shell("cd rootfs/etc; chown 3:4 a/b/file; chmod 2644 a/b/file; chmod 711 .; ln -s /a link")
        .ok();
    let mounts = json!([{"destination": "/etc", "type": "tmpfs", "options": ["tmpcopyup"]}]);
    let script =
        "cd /etc; touch new; echo $(cat a/b/file) $(stat -c %u:%g:%a . a/b/file; readlink link)";
    assert_eq!(
        oci.run(script, json!({"mounts": mounts})).ok(),
        "kept 0:0:711 3:4:2644 /a\n"
    );
    assert!(!fs::exists(oci.path("rootfs/etc/new")).unwrap());
}

#[test]
fn remount_changes_an_earlier_mount() {
    let oci = Runtime::new();
    let mounts = json!([
        {"destination": "/dev", "options": ["remount", "size=1m"]},
        {"destination": "/dev/shm", "options": ["remount", "bind", "ro"]},
    ]);
    let table = oci
        .run(
            "test -c /dev/null && cat /proc/mounts",
            json!({"mounts": mounts}),
        )
        .ok();
    assert!(
        table.contains("size=1024k,mode=755") && table.contains("/dev/shm tmpfs ro,"),
        "{table}"
    );
}

#[test]
fn only_a_shared_bind_carries_mounts_to_the_host() {
    let oci = Runtime::new();
    oci.mkdir("volume/inner");
    oci.shell("for it in volume rootfs; do mount --bind $it $it; mount --make-shared $it; done")
        .ok();
    let admin = json!(["CAP_SYS_ADMIN"]);
    let patch = json!({
        "process": {"capabilities": {"bounding": admin, "effective": admin, "permitted": admin}},
        "mounts": [{"destination": "/tmp", "source": oci.path("volume"), "options": ["rbind", "rshared"]}],
        "linux": {"rootfsPropagation": "shared"},
    });
    oci.run("mount -t tmpfs carried /tmp/inner", patch).ok();
    let table = fs::read_to_string("/proc/thread-self/mounts").unwrap();
    assert!(
        table.contains("carried ") && !table.contains(&oci.path("rootfs/")),
        "{table}"
    );
}

#[test]
fn no_pivot_enters_the_same_root() {
    let oci = Runtime::new();
    oci.bundle("c", "ls /", json!({}));
    oci.call(&[
        "run",
        "-d",
        "--no-pivot",
        "-b",
        &oci.bundle("d", "sleep 600", json!({})),
        "d",
    ])
    .ok();
    assert_eq!(
        oci.call(&["exec", "d", "ls", "/"]).ok(),
        oci.call(&["run", "-b", "c", "c"]).ok()
    );
    oci.remove("d");
}

#[test]
fn an_interface_moves_in_with_its_address() {
    let oci = Runtime::new();
    oci.shell("ip link add out type veth peer in && ip address add 192.0.2.7/24 dev in")
        .ok();
    let patch = json!({"linux": {"netDevices": {"in": {"name": "eth7"}}}});
    let seen = oci.run("ip address show eth7", patch).ok();
    assert!(
        seen.contains(",UP") && seen.contains("192.0.2.7/24"),
        "{seen}"
    );
    oci.run("", json!({"linux": {"netDevices": {"absent": {}}}}))
        .fails(1, "interface absent");
}

#[test]
fn an_agent_gets_the_seccomp_listener() {
    let oci = Runtime::new();
    let agent = UnixListener::bind(oci.path("agent")).unwrap();
    let seccomp = json!({
        "defaultAction": "SCMP_ACT_ALLOW", "listenerPath": oci.path("agent"), "listenerMetadata": "m",
        "syscalls": [{"names": ["sync"], "action": "SCMP_ACT_NOTIFY"}],
    });
    oci.bundle(
        "c",
        &format!("payload syscall {}", libc::SYS_sync),
        json!({"linux": {"seccomp": seccomp}}),
    );
    let run = oci.oci(&["run", "-b", "c", "c"]).start();
    let (message, listener) = receive(&agent);
    let expected =
        json!({"fds": ["seccompFd"], "metadata": "m", "state": {"id": "c", "status": "creating"}});
    assert_has(&serde_json::from_str(&message).unwrap(), expected);
    wait_until("the call", || {
        let mut entry = [rustix::event::PollFd::new(
            &listener,
            rustix::event::PollFlags::IN,
        )];
        rustix::event::poll(&mut entry, Some(&Default::default())) == Ok(1)
    });
    // Without an agent the call fails as ENOSYS.
    drop(listener);
    assert_eq!(run.finish().ok(), "errno 38\n");
}

#[test]
fn a_user_other_than_root_runs_a_rootless_bundle() {
    let mut oci = Runtime::with_spec(&["--rootless"]);
    for map in ["uidMappings", "gidMappings"] {
        oci.config["linux"][map][0]["hostID"] = json!(4242);
    }
    oci.bundle("c", "echo $(id -u; cat /proc/self/uid_map)", json!({}));
    oci.shell(&format!(
        "cp {OCI} runtime; mkdir state; chown -R 4242 state runtime"
    ))
    .ok();
    let mut run = oci.command(oci.path("runtime"));
    let output = run
        .args(["--root", "state", "run", "-b", "c", "c"])
        .uid(4242)
        .gid(4242)
        .finish();
    assert_eq!(output.ok(), "0 0 4242 1\n");
}

#[test]
fn mounts_are_made_in_the_order_of_their_list() {
    let rig = Rig::new();
    let mut listed = Vec::new();
    let bundle = rig.bundle(&["cut", "-d ", "-f2", "/proc/mounts"], |config| {
        let mounts = config["mounts"].as_array().unwrap().iter();
        listed.extend(mounts.map(|mount| mount["destination"].as_str().unwrap().to_owned()));
    });
    let mut command = rig.command(OCI);
    command.args([
        "--root",
        &rig.path("state"),
        "run",
        "--bundle",
        &bundle,
        "ordered",
    ]);
    let made = command.finish().ok();
    let mut made = Vec::from_iter(made.lines());
    made.retain(|target| listed.iter().any(|other| other == target));
    made.dedup();
    assert_eq!((listed[0].as_str(), listed[1].as_str()), ("/proc", "/dev"));
    assert_eq!(made, listed);
}
