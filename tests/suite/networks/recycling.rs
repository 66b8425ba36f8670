//! A container with no network may get the namespace of an earlier one, and nothing that was in it.

use crate::{harness::*, ports::payload_mounts, server::Server};

/// Leaves an IPv6 flow label, which outlives its socket.
const FLOW_LABEL: &str = "
import socket, struct
request = socket.inet_pton(socket.AF_INET6, '::1') + struct.pack('!I', 7)
request += struct.pack('BBHHHI', 0, 255, 1, 0, 60, 0)
socket.socket(socket.AF_INET6, socket.SOCK_DGRAM).setsockopt(socket.IPPROTO_IPV6, 32, request)";

fn finish(server: &Server, mut spec: Value) -> Value {
    let id = format!("job-{:x}", fastrand::u64(..));
    if spec["bundle"].is_null() {
        spec["mounts"] = payload_mounts();
    }
    server.launch(&id, spec);
    let status = server.wait(&id);
    assert_eq!(
        status["exit_code"],
        0,
        "{status}\n{}",
        log(&status, "stderr")
    );
    status
}

/// Whether the container after `spec` gets a used namespace.
fn is_passed_on(server: &Server, spec: Value) -> bool {
    finish(server, spec);
    let next = finish(server, json!({"command": ["true"]}));
    (next["recycled"].as_array().unwrap()).contains(&json!("network_namespace"))
}

#[test]
fn only_a_namespace_with_nothing_left_in_it_is_passed_on() {
    let rig = Rig::new();
    let server = rig.serve(&["--engines", "1"]);
    let listen = ["/payload", "listen", "127.0.0.1:80"];
    assert!(is_passed_on(&server, json!({"command": listen})));
    let talk = [&listen[..], &["connect", "127.0.0.1:80"]].concat();
    assert!(!is_passed_on(&server, json!({"command": talk})));
    if std::fs::exists("/proc/net/ip6_flowlabel").unwrap() && which("/usr/bin/python3").is_some() {
        let label = json!({"command": ["/usr/bin/python3", "-c", FLOW_LABEL]});
        assert!(!is_passed_on(&server, label));
    }
}

#[test]
fn a_container_that_could_change_a_setting_leaves_it_to_nobody() {
    let rig = Rig::new();
    let server = rig.serve(&["--engines", "1"]);
    let setting = "/proc/sys/net/core/somaxconn";
    let usual = log(
        &finish(&server, json!({"command": ["cat", setting]})),
        "stdout",
    );
    let write = format!("echo 7 > {setting}");
    let sysctl =
        |config: &mut Value| config["linux"]["sysctl"] = json!({"net.core.somaxconn": "7"});
    let unguarded = |config: &mut Value| config["linux"]["readonlyPaths"] = json!([]);
    let changers = [
        json!({"command": ["busybox", "ip", "link", "set", "lo", "down"], "cap_add": ["NET_ADMIN"]}),
        json!({"bundle": rig.bundle(&["/bin/true"], sysctl)}),
        json!({"bundle": rig.bundle(&["/bin/busybox", "sh", "-c", &write], unguarded)}),
    ];
    for changer in changers {
        finish(&server, changer);
        let look = json!({"command": ["cat", setting, "/sys/class/net/lo/flags"]});
        assert_eq!(
            log(&finish(&server, look), "stdout"),
            format!("{usual}0x9\n")
        );
    }
}

#[test]
fn no_recycle_gives_every_container_a_new_namespace() {
    let rig = Rig::new();
    let server = rig.serve(&["--engines", "1", "--no-recycle"]);
    assert!(!is_passed_on(&server, json!({"command": ["true"]})));
}

#[test]
fn a_bundle_leaves_no_changed_mode_in_proc_net() {
    let rig = Rig::new();
    let server = rig.serve(&["--engines", "1"]);
    let bundle = rig.bundle(&["/bin/true"], |_| ());
    let script = |text: &str| {
        let status = finish(
            &server,
            json!({"bundle": bundle, "command": ["/bin/busybox", "sh", "-ec", text]}),
        );
        let is_used =
            (status["recycled"].as_array().unwrap()).contains(&json!("network_namespace"));
        (log(&status, "stdout"), is_used)
    };
    let look = "/bin/busybox stat -c '%a %u' /proc/net/dev /proc/net/stat /proc/net/stat/arp_cache 2>&1 || :";
    let (fresh, _) = script(look);
    assert_eq!(script(look), (fresh.clone(), true));
    for file in ["dev", "stat", "stat/arp_cache"] {
        script(&format!("/bin/busybox chmod 700 /proc/net/{file} || :"));
        assert_eq!(script(look).0, fresh, "{file}");
    }
}

#[test]
fn low_ports_are_open_in_a_used_namespace() {
    let rig = Rig::new();
    let server = rig.serve(&["--engines", "1"]);
    let listen = json!({"command": ["/payload", "listen", "127.0.0.1:80"], "user": "1000"});
    finish(
        &server,
        json!({"command": ["true"], "tmpfs": [{"target": "/proc/sys"}]}),
    );
    for _ in 0..3 {
        finish(&server, listen.clone());
    }
}
