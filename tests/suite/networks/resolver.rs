//! The name server inside containers, and their `resolv.conf`.

use std::{
    io::{Read, Write},
    net::{TcpListener, TcpStream, UdpSocket},
    time::Duration,
};

use super::{bridge::web, site::*};
use crate::{harness::*, server::Server};

const RESOLVER: &str = "127.0.0.11:53";
const A: u8 = 1;
const PTR: u8 = 12;

fn question(id: u8, name: &str, kind: u8) -> Vec<u8> {
    let mut message = vec![0, id, 1, 0, 0, 1, 0, 0, 0, 0, 0, 0];
    for label in name.split('.') {
        message.push(label.len() as u8);
        message.extend(label.bytes());
    }
    [&message[..], &[0, 0, kind, 0, 1]].concat()
}

fn receive(socket: &UdpSocket) -> Vec<u8> {
    let mut message = [0; 4096];
    let length = socket.recv(&mut message).unwrap();
    message[..length].into()
}

fn client(place: Place) -> UdpSocket {
    let socket = place.udp("0.0.0.0:0");
    socket.connect(RESOLVER).unwrap();
    socket
}

fn ask(place: Place, name: &str, kind: u8) -> Vec<u8> {
    let socket = client(place);
    socket.send(&question(1, name, kind)).unwrap();
    receive(&socket)
}

/// Takes one question, and answers it with `code` after `delay`.
fn answer_one(server: &UdpSocket, code: u8, delay: Duration) {
    let mut message = [0; 512];
    let (length, from) = server.recv_from(&mut message).unwrap();
    std::thread::sleep(delay);
    message[2..4].copy_from_slice(&[0x81, code]);
    server.send_to(&message[..length], from).unwrap();
}

fn launch(server: &Server, id: &str, aliases: &[&str]) -> Place {
    let mut spec = web(&[]);
    spec["endpoints"] = json!([{"network": "shop", "aliases": aliases}]);
    Place::of(&server.launch(id, spec))
}

#[test]
fn a_container_may_listen_on_port_53_and_still_finds_its_neighbours() {
    let rig = host();
    rig.shell("sortie network create --ipv6=fd00:5::/64 shop")
        .ok();
    let mut server = rig.serve(&["--engines", "1"]);
    let dns = launch(&server, "dns", &[]);
    let _own = dns.enter(|| {
        (
            UdpSocket::bind("0.0.0.0:53").unwrap(),
            TcpListener::bind("0.0.0.0:53").unwrap(),
        )
    });
    let lasting = client(dns);
    for _ in 0..2 {
        lasting.send(&question(1, "DNS.shop", A)).unwrap();
        assert!(receive(&lasting).ends_with(&[10, 80, 0, 2]));
        server.kill_all();
        server.start();
    }
    let ipv6 = format!("2{}.5.0.0.0.0.0.d.f.ip6.arpa", ".0".repeat(23));
    for reverse in ["2.0.80.10.in-addr.arpa", &ipv6] {
        assert!(
            ask(dns, reverse, PTR).ends_with(b"\x03dns\x04shop\0"),
            "{reverse}"
        );
    }
}

#[test]
fn an_outside_server_that_is_silent_delays_no_neighbours_name() {
    let rig = host();
    set_resolv_conf(&rig, "nameserver 127.0.0.53\n");
    let silent = udp("127.0.0.53:53");
    rig.shell("sortie network create shop").ok();
    let server = rig.serve(&["--engines", "1"]);
    let socket = client(launch(&server, "app", &[]));
    for _ in 0..rounds(100, 12) {
        socket.send(&question(1, "far.test", A)).unwrap();
        receive(&silent);
    }
    socket.send(&question(2, "app", A)).unwrap();
    // It comes before any of the others is given up.
    assert_eq!(receive(&socket)[1], 2);
}

#[test]
fn a_server_that_fails_or_refuses_is_passed_over_and_a_slow_one_is_waited_for() {
    let rig = host();
    set_resolv_conf(
        &rig,
        "nameserver 127.0.0.53\nnameserver 127.0.0.54\nnameserver 127.0.0.55\n",
    );
    let servers = ["127.0.0.53:53", "127.0.0.54:53", "127.0.0.55:53"].map(udp);
    rig.shell("sortie network create shop").ok();
    let server = rig.serve(&["--engines", "1"]);
    let socket = client(launch(&server, "app", &[]));
    socket.send(&question(1, "far.test", A)).unwrap();
    answer_one(&servers[0], 2, Duration::ZERO);
    answer_one(&servers[1], 5, Duration::ZERO);
    answer_one(&servers[2], 3, Duration::from_millis(2500));
    assert_eq!(receive(&socket)[3], 3);
}

#[test]
fn a_name_has_the_addresses_of_all_its_replicas() {
    let rig = host();
    rig.shell("sortie network create shop").ok();
    let server = rig.serve(&["--engines", "2"]);
    let replicas = rounds(33, 9);
    let places = Vec::from_iter(
        (0..replicas).map(|number| launch(&server, &format!("web-{number}"), &["web"])),
    );
    let datagram = ask(places[0], "web", A);
    assert_eq!(
        (usize::from(datagram[7]), datagram[2] & 2 != 0),
        (replicas.min(30), replicas > 30)
    );
    let mut stream = places[0].enter(|| TcpStream::connect(RESOLVER).unwrap());
    let message = question(1, "web", A);
    stream
        .write_all(&[&[0, message.len() as u8], &message[..]].concat())
        .unwrap();
    let mut head = [0; 10];
    stream.read_exact(&mut head).unwrap();
    assert_eq!(usize::from(head[9]), replicas);
}

#[test]
fn a_question_reads_only_the_members_of_that_name_also_after_an_upgrade() {
    let rig = host();
    rig.shell("sortie network create --internal shop").ok();
    let server = rig.serve(&["--engines", "1"]);
    let app = launch(&server, "app", &[]);
    launch(&server, "db", &["store"]);
    // Earlier releases kept no index.
    rig.shell("rm -r dir/networks/shop/names").ok();
    assert!(ask(app, "store", A).ends_with(&[10, 80, 0, 3]));
    // Whoever read this one would fail.
    rig.shell("cd dir/networks/shop; mv 10.80.0.2 aside; mkdir 10.80.0.2")
        .ok();
    assert!(ask(app, "db", A).ends_with(&[10, 80, 0, 3]));
    assert_eq!(ask(app, "nobody", A)[3] & 0xf, 3);
    rig.shell("cd dir/networks/shop; rmdir 10.80.0.2; mv aside 10.80.0.2")
        .ok();
}

#[test]
fn the_default_bridge_resolves_through_a_server_on_the_hosts_loopback() {
    let rig = host();
    set_resolv_conf(&rig, "nameserver 127.0.0.1\n");
    let local = udp("127.0.0.1:53");
    let server = rig.serve(&["--engines", "1"]);
    let job = json!({"command": ["cat", "/etc/resolv.conf"], "network": "bridge"});
    wait_until("a used namespace", || {
        let status = server
            .call("POST", "/v1/containers?wait=finished", job.clone())
            .is(201);
        assert_eq!(
            log(&status, "stdout"),
            "nameserver 127.0.0.11\noptions ndots:0\n"
        );
        status["recycled"].to_string().contains("network_namespace")
    });
    let socket = client(launch_web(&server, "web", "bridge", &[]).0);
    socket.send(&question(7, "far.test", A)).unwrap();
    answer_one(&local, 0, Duration::ZERO);
    assert_eq!(receive(&socket)[..4], [0, 7, 0x81, 0]);
}

#[test]
fn the_hosts_servers_and_options_reach_created_and_joined_networks() {
    let rig = host();
    let own = "nameserver 192.0.2.53\noptions timeout:1 rotate\n";
    set_resolv_conf(&rig, own);
    rig.shell("sortie network create shop").ok();
    let on_shop = |flags| {
        rig.shell(&format!(
            "sortie run --network shop {flags} cat /etc/resolv.conf"
        ))
        .ok()
    };
    assert_eq!(
        on_shop(""),
        "nameserver 127.0.0.11\noptions timeout:1 rotate ndots:0\n"
    );
    assert_eq!(
        on_shop("--dns-option ndots:5"),
        "nameserver 127.0.0.11\noptions ndots:5\n"
    );

    // As Nomad does, which then gives the first container an interface.
    let server = rig.serve(&["--engines", "1"]);
    server.launch("pause", json!({"command": ["sleep", "600"]}));
    let task = json!({"command": ["cat", "/etc/resolv.conf"], "network": "container:pause"});
    assert_eq!(
        log(
            &server.on("PUT", "task?wait=finished", task).is(201),
            "stdout"
        ),
        own
    );
}
