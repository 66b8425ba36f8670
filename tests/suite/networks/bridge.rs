//! The default bridge network, which needs no plugin.

use std::net::{TcpListener, TcpStream, UdpSocket};

use super::{Cni, connect_from_bridge, released};
use crate::{harness::*, ports::payload_mounts};

pub fn web(publish: &[&str]) -> Value {
    json!({
        "command": ["/payload", "listen", "0.0.0.0:80", "say", "ready", "sleep", "600"],
        "mounts": payload_mounts(),
        "network": "bridge", "publish": publish,
    })
}

pub fn address(status: &Value) -> String {
    let address = status["addresses"][0].as_str();
    let address = address.unwrap_or_else(|| panic!("no address in {status}"));
    address.split('/').next().unwrap().into()
}

#[track_caller]
pub fn assert_answers(rig: &Rig, address: &str) {
    let answer = rig.command(payload()).args(["connect", address]).finish();
    assert_eq!(answer.ok(), "hello\n");
}

#[test]
fn the_bridge_connects_containers_and_publishes_ports_with_no_configuration() {
    let rig = Rig::new();
    let cni = Cni::new(&rig);
    let server = rig.serve(&["--engines", "1"]);
    let web = address(&server.launch("web", web(&["8080:80"]))) + ":80";
    server.wait_for_log("web", "ready");
    assert_answers(&rig, &web);
    assert_answers(&rig, "127.0.0.1:8080");
    let volume = rig.payload_volume();
    let neighbour = [
        "--network",
        "bridge",
        "-v",
        &volume,
        "/payload",
        "connect",
        &web,
    ];
    assert_eq!(rig.run(&neighbour).ok(), "hello\n");

    let again = rig.run(&["--network", "bridge", "-p", "8080:81", "true"]);
    again.fails(125, "cannot publish 8080:81/tcp: address already in use");
    server.on("POST", "web/stop", Value::Null);
    released(&server, "web");
    cni.assert_released();
    TcpListener::bind("0.0.0.0:8080").unwrap();
}

#[test]
fn the_bridge_reaches_a_network_that_has_no_route_back() {
    let rig = Rig::new();
    let cni = Cni::new(&rig);
    let far = [
        "-n",
        payload(),
        "listen",
        "0.0.0.0:80",
        "say",
        "ready",
        "sleep",
        "600",
    ];
    let far = rig.command("unshare").args(far).start();
    far.wait_for_stdout("ready");
    let pid = far.pid();
    let wire = format!(
        "set -e; iptables -P FORWARD DROP; ip link add near type veth peer far netns {pid}
         ip address add 192.0.2.1/24 dev near; ip link set near up
         nsenter -n -t {pid} sh -c 'ip address add 192.0.2.2/24 dev far; ip link set far up'"
    );
    rig.shell(&wire).ok();
    let volume = rig.payload_volume();
    let client = [
        "--network",
        "bridge",
        "-v",
        &volume,
        "/payload",
        "connect",
        "192.0.2.2:80",
    ];
    assert_eq!(rig.run(&client).ok(), "hello\n");
    drop(far);
    cni.assert_released();
}

#[test]
fn two_directories_give_out_different_addresses() {
    let rig = Rig::new();
    let _cni = Cni::new(&rig);
    let other = rig.sibling();
    rig.shell("iptables -P FORWARD DROP").ok();
    let launch =
        |rig: &Rig| address(&rig.launch(json!({"command": ["true"], "network": "bridge"})));
    assert_eq!([launch(&rig), launch(&other)], ["10.87.0.2", "10.87.4.2"]);
    assert_eq!(
        rig.shell("iptables -S FORWARD | grep -c sortie").ok(),
        "2\n"
    );
}

#[test]
fn a_free_port_is_chosen_and_a_launch_runs_no_program() {
    let rig = Rig::new();
    let cni = Cni::new(&rig);
    rig.shell("iptables -P FORWARD DROP").ok();
    rig.script("bin/iptables", "#!/bin/sh\necho >> \"${0%/*}/calls\"");
    let mut serve = rig.sortie(&["serve", "--engines", "1", "--cni-bin-dir", "nowhere"]);
    serve.env("PATH", rig.path("bin"));
    let server = rig.serve_with(serve);

    let status = server.launch("web", web(&["80", "127.0.0.2:8080:80"]));
    server.wait_for_log("web", "ready");
    let (chosen, _) = status["published"][0]
        .as_str()
        .unwrap()
        .split_once(':')
        .unwrap();
    assert_answers(&rig, &format!("127.0.0.1:{chosen}"));
    assert_answers(&rig, "127.0.0.2:8080");
    assert!(TcpStream::connect("127.0.0.1:8080").is_err());
    let through_the_host = format!("10.87.0.1:{chosen}");
    assert_eq!(connect_from_bridge(&rig, &through_the_host).ok(), "hello\n");
    assert!(!std::fs::exists(rig.path("bin/calls")).unwrap());
    drop(server);
    cni.assert_released();
}

#[test]
fn a_container_cannot_reach_the_loopback_of_the_host() {
    let rig = Rig::new();
    let _cni = Cni::new(&rig);
    let service = UdpSocket::bind("0.0.0.0:9000").unwrap();
    let script = "set -e; ip link set lo down; ip address flush dev lo; echo 1 > /proc/sys/net/ipv4/conf/eth0/route_localnet
        echo hidden > /dev/udp/127.0.0.1/9000; echo open > /dev/udp/10.87.0.1/9000";
    let server = rig.serve(&["--engines", "1"]);
    let pid = server.launch("job", web(&[]))["pid"].to_string();
    rig.command("nsenter")
        .args(["-n", "-t", &pid, "bash", "-c", script])
        .finish()
        .ok();
    let mut first = [0; 4];
    service.recv(&mut first).unwrap();
    assert_eq!(&first, b"open");
}

#[test]
fn a_link_is_passed_on_only_if_it_has_sent_nothing() {
    let rig = Rig::new();
    let cni = Cni::new(&rig);
    let server = rig.serve(&["--engines", "1"]);
    let run = |script: &str| {
        let spec = json!({"command": ["bash", "-c", script], "network": "bridge"});
        let status = server
            .call("POST", "/v1/containers?wait=finished", spec)
            .is(201);
        assert_eq!(status["exit_code"], 0, "{status}");
        status
    };
    let is_used = |status: &Value| {
        status["recycled"]
            .as_array()
            .unwrap()
            .contains(&json!("network_namespace"))
    };
    wait_until("a used namespace", || is_used(&run("true")));
    for _ in 0..rounds(10, 2) {
        run("grep -Eq '^Udp: 0 0 0 0 ' /proc/net/snmp && echo > /dev/udp/10.87.0.1/9");
    }
    cni.assert_released();
}

#[test]
fn names_and_resolvers_follow_the_flags_on_every_kind_of_network() {
    let rig = Rig::new();
    let _cni = Cni::new(&rig);
    for network in ["none", "host", "bridge"] {
        let flags =
            "--add-host db:192.0.2.5 --dns 192.0.2.53 --dns-search a.test --dns-option ndots:2";
        let text = rig
            .shell(&format!(
                "sortie run --network {network} {flags} cat /etc/hosts /etc/resolv.conf"
            ))
            .ok();
        assert!(text.contains("192.0.2.5\tdb\n"), "{text}");
        assert!(
            text.ends_with("nameserver 192.0.2.53\nsearch a.test\noptions ndots:2\n"),
            "{text}"
        );
        assert_eq!(
            text.lines()
                .filter(|it| it.starts_with("nameserver"))
                .count(),
            1,
            "{text}"
        );
    }
    rig.run(&["--dns-search", "a\nnameserver", "true"])
        .fails(125, "is not one word");
}

#[test]
fn a_container_with_a_user_namespace_of_its_own_gets_its_link_too() {
    let rig = Rig::new();
    let cni = Cni::new(&rig);
    let flags = "--network bridge --userns 0:100000:65536 --cap-add NET_ADMIN";
    assert!(
        rig.shell(&format!("sortie run {flags} cat /etc/hosts"))
            .ok()
            .contains("10.87.0.2\t")
    );
    cni.assert_released();
}
