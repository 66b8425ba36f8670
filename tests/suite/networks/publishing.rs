//! Published ports: on IPv6, in long ranges, and with no flow left to the next container.

use std::net::{TcpListener, UdpSocket};

use super::{released, site::*};
use crate::{
    harness::*,
    server::{Api, Server},
};

fn receive(socket: &UdpSocket) -> (String, std::net::SocketAddr) {
    let mut datagram = [0; 64];
    let (length, from) = socket.recv_from(&mut datagram).unwrap();
    (String::from_utf8_lossy(&datagram[..length]).into(), from)
}

fn end(server: &Server, id: &str) {
    server.on("POST", &format!("{id}/stop"), json!({"grace": "0s"}));
    released(server, id);
}

#[test]
fn a_port_is_published_on_ipv6_too_unless_it_has_an_address_of_ipv4() {
    let rig = host();
    let lan = Machine::on_lan(&rig);
    rig.shell("ip address add 2001:db8:1::9/64 dev lan nodad")
        .ok();
    let mut server = rig.serve(&["--engines", "1"]);
    let ports = [
        "8080:80",
        "0.0.0.0:8081:80",
        "[::1]:8082:80",
        "5000:5000/udp",
    ];
    let (web, _) = launch_web(&server, "web", "bridge", &ports);
    assert!(
        lan.reaches("[2001:db8:1::1]:8080")
            && lan.reaches("192.0.2.1:8080")
            && is_answered("[::1]:8080")
    );
    assert!(lan.reaches("192.0.2.1:8081") && !lan.reaches("[2001:db8:1::1]:8081"));
    assert!(
        is_answered("[::1]:8082")
            && !is_answered("127.0.0.1:8082")
            && !lan.reaches("[2001:db8:1::1]:8082")
    );

    let inside = web.udp("0.0.0.0:5000");
    for host in ["[2001:db8:1::1]:5000", "[2001:db8:1::9]:5000"] {
        let client = lan.udp("[::]:0");
        client.connect(host).unwrap();
        client.send(b"ping").unwrap();
        inside.send_to(b"pong", receive(&inside).1).unwrap();
        assert_eq!(receive(&client).0, "pong");
    }
    drop(inside);

    server.kill_all();
    server.start();
    wait_until("the next engine", || is_answered("[::1]:8080"));
    end(&server, "web");
    TcpListener::bind("[::]:8080").unwrap();
}

#[test]
fn what_a_peer_sends_to_an_ended_container_does_not_reach_the_next_at_its_address() {
    let rig = host();
    let lan = Machine::on_lan(&rig);
    rig.shell("sortie network create shop").ok();
    let server = rig.serve(&[
        "--engines",
        "1",
        "--bridge-subnet",
        "10.87.0.0/30",
        "--no-recycle",
    ]);
    for (network, port) in [("shop", 7000), ("bridge", 7001)] {
        let peer = lan.udp(&format!("0.0.0.0:{port}"));
        let (first, address) = launch_web(&server, network, network, &[]);
        first
            .udp("0.0.0.0:6000")
            .send_to(b"call", ("192.0.2.2", port))
            .unwrap();
        let (_, caller) = receive(&peer);
        end(&server, network);
        let (second, same) = launch_web(&server, &format!("next-{network}"), network, &[]);
        assert_eq!(address, same);
        let inside = second.udp("0.0.0.0:6000");
        let on_host = udp("0.0.0.0:6000");
        peer.send_to(b"secret", caller).unwrap();
        assert_eq!(receive(&on_host).0, "secret");
        on_host
            .send_to(b"other", same.replace(":80", ":6000"))
            .unwrap();
        assert_eq!(receive(&inside).0, "other");
    }
}

#[test]
fn publishing_a_udp_port_takes_over_its_flows_and_ends_no_other() {
    let rig = host();
    let lan = Machine::on_lan(&rig);
    let server = rig.serve(&["--engines", "1"]);
    let (asker, _) = launch_web(&server, "asker", "bridge", &[]);
    let outside = lan.udp("0.0.0.0:53");
    let asking = asker.udp("0.0.0.0:0");
    asking.send_to(b"question", "192.0.2.2:53").unwrap();
    let (_, from) = receive(&outside);
    let client = lan.udp("0.0.0.0:0");
    client.send_to(b"early", "192.0.2.1:53").unwrap();

    let (dns, _) = launch_web(&server, "dns", "bridge", &["0.0.0.0:53:53/udp"]);
    let inside = dns.udp("0.0.0.0:53");
    outside.send_to(b"answer", from).unwrap();
    assert_eq!(receive(&asking).0, "answer");
    client.send_to(b"late", "192.0.2.1:53").unwrap();
    assert_eq!(receive(&inside).0, "late");
}

#[test]
fn a_range_of_thousands_of_ports_is_published() {
    let rig = host();
    let server = rig.serve(&["--engines", "1"]);
    let last = 10_000 + rounds(2000, 300);
    rig.shell(&format!(
        "sortie launch --id media --network bridge -p 10000-{last}:10000-{last}/udp sleep 600"
    ))
    .ok();
    let inside = Place::of(&server.status("media")).udp(&format!("0.0.0.0:{last}"));
    udp("127.0.0.1:0")
        .send_to(b"last", format!("127.0.0.1:{last}"))
        .unwrap();
    assert_eq!(receive(&inside).0, "last");
    end(&server, "media");
    assert!(!rig.shell("nft list ruleset").ok().contains("media"));
    rig.run(&["--network", "bridge", "-p", "1-20001:1-20001", "true"])
        .fails(125, "the limit of 20000");
}

#[test]
fn dockers_empty_list_of_bindings_gets_a_port_on_both_families() {
    let rig = host();
    let _server = rig.serve(&["--engines", "1"]);
    rig.rootfs();
    rig.shell("tar -C rootfs -cf box.tar . && sortie image import box.tar box")
        .ok();
    let docker = Api {
        socket: format!("{}/docker.sock", rig.dir),
    };
    let command = ["payload", "listen", "0.0.0.0:80", "sleep", "600"];
    let body =
        json!({"Image": "box", "Cmd": command, "HostConfig": {"PortBindings": {"80/tcp": []}}});
    docker
        .call("POST", "/containers/create?name=web", body)
        .is(201);
    docker
        .call("POST", "/containers/web/start", Value::Null)
        .is(204);
    let places =
        docker.get("/containers/web/json").is(200)["NetworkSettings"]["Ports"]["80/tcp"].clone();
    let port = places[0]["HostPort"].as_str().unwrap();
    assert_eq!(
        places,
        json!([{"HostIp": "0.0.0.0", "HostPort": port}, {"HostIp": "::", "HostPort": port}])
    );
    wait_until("its answer", || is_answered(&format!("[::1]:{port}")));
    docker
        .call("DELETE", "/containers/web?force=1", Value::Null)
        .is(204);
}
