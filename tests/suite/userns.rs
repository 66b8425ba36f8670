//! Containers whose root is not the host's.

use std::{
    fs,
    os::unix::{fs::MetadataExt, net::UnixListener},
};

use rustix::net::sockopt::socket_peercred;

use crate::{
    harness::*,
    isolation::{sh, those_that_work},
};

const MAP: [&str; 2] = ["--userns", "0:100000:65536"];

#[test]
fn its_files_belong_to_the_mapped_ids() {
    let rig = Rig::new();
    let map = |host| json!([{"container": 0, "host": host, "size": 2000}]);
    let cases = [
        (json!({"uid_map": map(100_000)}), "0:0", (100_000, 100_000)),
        (
            json!({"uid_map": map(100_000), "gid_map": map(200_000)}),
            "7:8",
            (100_007, 200_008),
        ),
        (
            json!({"uid_map": [{"container": 9, "host": 100_000, "size": 1}]}),
            "9:9",
            (100_000, 100_000),
        ),
        (json!({}), "0:1", (0x7000_0000, 0x7000_0001)),
    ];
    let script = "touch made /tmp/made; echo $(id -u):$(id -g) >/dev/stdout";
    for (userns, user, owner) in cases {
        let status =
            rig.launch(json!({"command": ["sh", "-ec", script], "userns": userns, "user": user}));
        assert_has(&status, json!({"exit_code": 0}));
        assert_eq!(log(&status, "stdout").trim(), user);
        let made =
            fs::metadata(format!("{}/made", status["sandbox_path"].as_str().unwrap())).unwrap();
        assert_eq!((made.uid(), made.gid()), owner);
    }
}

#[test]
fn its_root_has_no_power_over_the_hosts_files() {
    let rig = Rig::new();
    rig.shell("mkdir volume; touch volume/public; install -m 600 /dev/null volume/private")
        .ok();
    let attempts = [
        "cat /v/private",
        "touch /v/new",
        "chmod 777 /v/public",
        "cat /v/public",
    ];
    let flags = [&MAP[..], &["-v", "./volume:/v", "--cap-add", "all"]].concat();
    assert_eq!(
        sh(&rig, &flags, &those_that_work(&attempts)),
        "cat /v/public\n"
    );
}

#[test]
fn it_has_its_devices_and_sys_on_every_root_and_network() {
    let rig = Rig::new();
    let rootfs = rig.rootfs();
    let script =
        "head -c 1 /dev/zero >/dev/null; cat /sys/class/net/lo/flags /etc/hostname; touch /tmp/a";
    for more in [&[][..], &["--network", "host"], &["--rootfs", &rootfs]] {
        let flags = [&MAP[..], &["--hostname", "h"], more].concat();
        assert_eq!(sh(&rig, &flags, script), "0x9\nh\n");
    }
    let flags = [&MAP[..], &["--rootfs", &rootfs]].concat();
    assert_eq!(sh(&rig, &flags, "echo new >/made; cat /made"), "new\n");
}

#[test]
fn its_limits_hold() {
    let rig = Rig::new();
    let limited = [
        "-m",
        "20m",
        "-v",
        &rig.payload_volume(),
        "/payload",
        "alloc",
        "100",
    ];
    let ran = rig.run(&[&MAP[..], &limited].concat());
    assert_has(&ran.status, json!({"outcome": "out_of_memory"}));
}

#[test]
fn a_user_outside_the_map_is_refused() {
    let rig = Rig::new();
    let ran = rig.run(&["--userns", "0:100000:10", "-u", "10", "true"]);
    ran.fails(125, "uid 10 is not in uid_map");
}

#[test]
fn a_server_behind_a_bound_folder_sees_root_and_a_dead_socket_changes_nothing() {
    needs!("python3");
    let rig = Rig::new();
    rig.mkdir("run/db");
    let server = UnixListener::bind(rig.path("run/db/socket")).unwrap();
    let connect = "/usr/bin/python3 -c \"import socket; socket.socket(1).connect('/m/db/socket')\"";
    sh(&rig, &["-v", "./run:/m"], connect);
    let (peer, _) = server.accept().unwrap();
    assert!(socket_peercred(peer).unwrap().uid.is_root());

    drop(server);
    let map = sh(&rig, &["-v", "./run:/m"], "head -n1 /proc/self/uid_map");
    assert_eq!(
        map.contains("1879048191"),
        default_root_is_id_mapped(),
        "{map}"
    );
}

#[test]
fn a_ulimit_can_be_above_the_launchers_own() {
    needs!("python3");
    let queue = "import ctypes; print(ctypes.CDLL(None).mq_open(b'/q', 66, 0o600, None) >= 0)";
    let launch = format!(
        "prlimit --msgqueue=1000: sortie run --ulimit msgqueue=819200 /usr/bin/python3 -c \"{queue}\""
    );
    assert_eq!(Rig::new().shell(&launch).ok(), "True\n");
}
