//! The built-in network, with the real plugins.

use std::net::TcpListener;

use super::{Cni, has_plugins, released};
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
    if !has_plugins() {
        return;
    }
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
    if !has_plugins() {
        return;
    }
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
    if !has_plugins() {
        return;
    }
    let rig = Rig::new();
    let _cni = Cni::new(&rig);
    let other = rig.sibling();
    let launch =
        |rig: &Rig| address(&rig.launch(json!({"command": ["true"], "network": "bridge"})));
    assert_eq!([launch(&rig), launch(&other)], ["10.87.0.2", "10.87.4.2"]);
    assert_eq!(rig.shell("iptables-save | grep -c MASQUERADE").ok(), "1\n");
}
