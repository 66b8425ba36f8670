//! The host forwards for its containers and for nobody else, and is left as it was found.

use super::{connect_from_bridge, site::*};
use crate::harness::*;

#[test]
fn a_neighbour_reaches_published_ports_and_nothing_else_through_the_host() {
    let rig = host();
    let lan = Machine::on_lan(&rig);
    rig.shell("sortie network create shop").ok();
    let server = rig.serve(&["--engines", "1"]);
    let (web, at_web) = launch_web(&server, "web", "bridge", &["8080:80"]);
    let (_, at_db) = launch_web(&server, "db", "shop", &["8081:80"]);
    assert!(
        lan.reaches("192.0.2.1:8080")
            && lan.reaches("192.0.2.1:8081")
            && web.reaches("192.0.2.2:80")
    );
    assert!(!lan.reaches(&at_web) && !lan.reaches(&at_db));

    let vpn = Machine::on_vpn(&rig);
    wait_until("the way to a new interface", || {
        web.reaches("198.51.100.2:80")
    });
    assert!(!lan.reaches("198.51.100.2:80") && !vpn.reaches("192.0.2.2:80"));
}

#[test]
fn a_host_that_its_operator_makes_a_router_routes_and_still_hides_containers() {
    let rig = host();
    let lan = Machine::on_lan(&rig);
    let _vpn = Machine::on_vpn(&rig);
    let mut server = rig.serve(&["--engines", "1"]);
    let (_, at_web) = launch_web(&server, "web", "bridge", &[]);
    rig.shell("echo 1 > /proc/sys/net/ipv4/ip_forward").ok();
    wait_until("the host to route", || lan.reaches("198.51.100.2:80"));
    assert!(!lan.reaches(&at_web));
    server.shutdown();
    assert!(lan.reaches("198.51.100.2:80"));
}

#[test]
fn another_runtime_and_the_hosts_own_bridge_go_on_working() {
    let rig = host();
    let lan = Machine::on_lan(&rig);
    let guest = Machine::behind(&rig, "tap", "198.18.0", "2001:db8:3");
    let script = format!(
        "set -e; ip link add br0 type bridge; ip link set br0 up
        for port in lan tap; do ip address flush dev $port; ip link set $port master br0; done
        ip address add 192.0.2.1/24 dev br0; nsenter -n -t {} ip address add 192.0.2.3/24 dev eth0
        nsenter -n -t {} ip neighbour flush all",
        guest.0, lan.0
    );
    rig.shell(&script).ok();
    let server = rig.serve(&["--engines", "1"]);
    launch_web(&server, "web", "bridge", &[]);
    wait_until("the bridge to pass frames on", || {
        lan.reaches("192.0.2.3:80")
    });

    let foreign = Machine::behind(&rig, "docker0", "172.17.0", "2001:db8:4");
    rig.shell("echo 1 > /proc/sys/net/ipv4/ip_forward").ok();
    wait_until("the other runtime's way out", || {
        foreign.reaches("192.0.2.2:80")
    });
}

#[test]
fn a_network_with_ipv6_makes_no_router_of_the_host() {
    let rig = host();
    let lan = Machine::on_lan(&rig);
    let _vpn = Machine::on_vpn(&rig);
    let before = state(&rig);
    rig.shell("sortie network create --ipv6=fd00:5::/64 six")
        .ok();
    let mut server = rig.serve(&["--engines", "1"]);
    let (web, _) = launch_web(&server, "web", "six", &[]);
    wait_until("the way out", || web.reaches("[2001:db8:1::2]:80"));
    assert!(!lan.reaches("[2001:db8:2::2]:80"));
    // With these, it takes the advertisements of its own router.
    assert_eq!(
        rig.shell("cat /proc/sys/net/ipv6/conf/lan/{forwarding,accept_ra}")
            .ok(),
        "0\n1\n"
    );
    server.shutdown();
    assert_eq!(state(&rig), before);
}

#[test]
fn a_shutdown_leaves_only_what_another_directory_needs() {
    let rig = host();
    let other = rig.sibling();
    let lan = Machine::on_lan(&rig);
    rig.shell("iptables -P FORWARD DROP; iptables-legacy -A FORWARD -j REJECT")
        .ok();
    let before = state(&rig);
    rig.shell("sortie network create shop").ok();
    let mut server = rig.serve(&["--engines", "2"]);
    let mut second = other.serve(&["--engines", "1"]);
    launch_web(&server, "web", "bridge", &["8080:80"]);
    launch_web(&server, "db", "shop", &[]);
    let (stays, _) = launch_web(&second, "stays", "bridge", &["8081:80"]);
    server.shutdown();
    assert_eq!(
        rig.shell("ip -br link show type bridge | cut -d' ' -f1")
            .ok(),
        "sortie0a570400\n"
    );
    assert!(stays.reaches("192.0.2.2:80") && lan.reaches("192.0.2.1:8081"));
    second.shutdown();
    assert_eq!(state(&rig), before);

    server.start();
    assert!(
        launch_web(&server, "again", "shop", &[])
            .0
            .reaches("192.0.2.2:80")
    );
}

#[test]
fn after_a_run_the_host_forwards_nothing_even_if_its_rules_are_flushed() {
    let rig = host();
    let lan = Machine::on_lan(&rig);
    let _vpn = Machine::on_vpn(&rig);
    let before = state(&rig);
    assert_eq!(connect_from_bridge(&rig, "192.0.2.2:80").ok(), "hello\n");
    rig.shell("nft flush ruleset").ok();
    assert!(!lan.reaches("198.51.100.2:80"));
    assert_eq!(connect_from_bridge(&rig, "192.0.2.2:80").ok(), "hello\n");
    rig.shell("sortie shutdown").ok();
    assert_eq!(state(&rig), before);
    rig.shell("sortie shutdown")
        .fails(125, "no server is listening");
}

#[test]
fn the_mtu_is_the_uplinks_unless_one_is_given() {
    let rig = host();
    let _lan = Machine::on_lan(&rig);
    let _vpn = Machine::on_vpn(&rig);
    let mtu = |flags: &str| {
        rig.shell(&format!("sortie run {flags} cat /sys/class/net/eth0/mtu"))
            .ok()
    };
    rig.shell("ip link set lan mtu 1400; ip link set vpn mtu 1300")
        .ok();
    assert_eq!(mtu("--network bridge"), "1300\n");
    rig.shell("ip route add default via 192.0.2.2; sortie network create a; sortie network create --mtu 1234 b").ok();
    let flags = [
        "--network bridge",
        "--network a",
        "--network b",
        "--network bridge --bridge-mtu 900",
    ];
    assert_eq!(flags.map(mtu), ["1400\n", "1400\n", "1234\n", "900\n"]);
    rig.shell("sortie network create --mtu 7 c")
        .fails(125, "the MTU 7 is not from 576 to 65535");

    let _server = rig.serve(&["--engines", "1"]);
    let docker = crate::server::Api {
        socket: format!("{}/docker.sock", rig.dir),
    };
    let options = json!({"com.docker.network.driver.mtu": "1350"});
    docker
        .call(
            "POST",
            "/networks/create",
            json!({"Name": "d", "Options": options}),
        )
        .is(201);
    assert_eq!(docker.get("/networks/d").is(200)["Options"], options);
    assert_eq!(mtu("--network d"), "1350\n");
}

/// The kernel limits only the other entries, and that for all namespaces together.
#[test]
fn a_container_that_talks_takes_no_room_in_the_arp_table() {
    let rig = host();
    let _lan = Machine::on_lan(&rig);
    let server = rig.serve(&["--engines", "1"]);
    let (web, _) = launch_web(&server, "web", "bridge", &[]);
    assert!(web.reaches("192.0.2.2:80"));
    let entries = format!(
        "ip -4 neighbour show dev sortie0a570000; nsenter -n -t {} ip -4 neighbour",
        web.0
    );
    let entries = rig.shell(&entries).ok();
    let is_exempt = |entry: &str| entry.contains("extern_learn") || entry.contains("PERMANENT");
    assert!(
        entries.lines().count() >= 2 && entries.lines().all(is_exempt),
        "{entries}"
    );
}

#[test]
fn the_members_of_an_isolated_network_reach_the_outside_and_not_each_other() {
    let rig = host();
    let lan = Machine::on_lan(&rig);
    rig.shell("sortie network create --isolated --subnet 10.9.0.0/24 apart")
        .ok();
    let server = rig.serve(&["--engines", "1"]);
    let (first, at_first) = launch_web(&server, "first", "apart", &["8080:80"]);
    let (second, at_second) = launch_web(&server, "second", "apart", &[]);
    assert!(first.reaches("192.0.2.2:80") && lan.reaches("192.0.2.1:8080"));
    assert!(!first.reaches(&at_second) && !second.reaches(&at_first));

    // A job with `NET_RAW` can send the same frames as these routes do.
    for (place, other) in [(first, &at_second), (second, &at_first)] {
        let other = other.strip_suffix(":80").unwrap();
        rig.shell(&format!(
            "nsenter -n -t {} ip route add {other} via 10.9.0.1",
            place.0
        ))
        .ok();
    }
    assert!(!first.reaches(&at_second));
}

#[test]
fn a_network_sends_from_the_address_that_it_was_given_or_from_its_containers_own() {
    let rig = host();
    let lan = Machine::on_lan(&rig);
    rig.shell(
        "set -e; ip address add 192.0.2.9/24 dev lan; sortie network create usual
        sortie network create --nat-address 192.0.2.9 fixed
        sortie network create --no-nat --subnet 10.9.0.0/24 plain",
    )
    .ok();
    let server = rig.serve(&["--engines", "1"]);
    let outside = lan.udp("192.0.2.2:7");
    for (network, seen) in [
        ("usual", "192.0.2.1"),
        ("fixed", "192.0.2.9"),
        ("plain", "10.9.0.2"),
    ] {
        let (container, at_container) = launch_web(&server, network, network, &[]);
        container
            .udp("0.0.0.0:0")
            .send_to(b"x", "192.0.2.2:7")
            .unwrap();
        let (_, from) = outside.recv_from(&mut [0]).unwrap();
        assert_eq!(from.ip().to_string(), seen);
        assert!(container.reaches("192.0.2.2:80") && !lan.reaches(&at_container));
    }
    rig.shell("nft list ruleset | nft --check -f -").ok();
}
