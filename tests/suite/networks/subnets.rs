//! Bridges take only subnets that the host leaves free.

use super::site::*;
use crate::{harness::*, server::Api};

fn address_on(rig: &Rig, flags: &str) -> String {
    let hosts = rig
        .shell(&format!("sortie run {flags} tail -1 /etc/hosts"))
        .ok();
    hosts.split('\t').next().unwrap().into()
}

fn create(rig: &Rig, arguments: &str) -> Value {
    rig.shell(&format!("sortie network create --json {arguments}"))
        .json()["subnet"]
        .clone()
}

#[test]
fn the_default_network_keeps_clear_of_the_lan_also_of_one_that_comes_later() {
    let rig = host();
    assert_eq!(address_on(&rig, "--network bridge"), "10.87.0.2");
    wait_until("its link to go", || {
        rig.shell("ip link show type veth").ok().is_empty()
    });
    let wide = "ip link add lan type veth peer far; ip address add 10.87.9.9/16 dev lan; ip link set lan up";
    rig.shell(wide).ok();
    assert!(
        rig.shell("sortie doctor")
            .stdout
            .contains("10.87.0.0/22 overlaps with 10.87.0.0/16")
    );
    assert_eq!(address_on(&rig, "--network bridge"), "10.80.0.2");
    assert!(
        rig.shell("ip route get 10.87.0.20")
            .ok()
            .contains("dev lan")
    );
    rig.run(&[
        "--network",
        "bridge",
        "--bridge-subnet",
        "10.87.0.0/20",
        "true",
    ])
    .fails(125, "no subnet is free in 10.87.0.0/20");

    let _server = rig.serve(&["--engines", "1"]);
    let docker = Api {
        socket: format!("{}/docker.sock", rig.dir),
    };
    let pools = json!([{"Subnet": "10.80.0.0/22", "Gateway": "10.80.0.1"}]);
    assert_eq!(
        docker.get("/networks/bridge").is(200)["IPAM"]["Config"],
        pools
    );
}

#[test]
fn a_chosen_subnet_keeps_clear_of_routes_in_any_table_and_of_name_servers() {
    let rig = host();
    let _vpn = Machine::on_vpn(&rig);
    set_resolv_conf(&rig, "nameserver 10.82.0.53\n");
    rig.shell("for to in 0.0.0.0/1 10.80.0.0/16 '10.81.0.0/16 table 52'; do ip route add $to via 198.51.100.2; done").ok();
    assert_eq!(create(&rig, "a"), "10.82.4.0/22");
    rig.shell("ip route add 10.0.0.0/8 via 198.51.100.2").ok();
    assert_eq!(create(&rig, "b"), "172.24.0.0/22");
    assert_eq!(address_on(&rig, "--network bridge"), "172.24.4.2");
    // The operator may know better than a route, but not better than an address.
    assert_eq!(create(&rig, "c --subnet 10.99.0.0/24"), "10.99.0.0/24");
    rig.shell("sortie network create d --subnet 198.51.0.0/16")
        .fails(125, "overlaps with 198.51.100.0/24");

    // As after a reboot.
    rig.shell("sortie shutdown").ok();
    rig.run(&["--network", "a", "true"])
        .fails(125, "10.82.4.0/22 overlaps with 10.0.0.0/8");
}

#[test]
fn subnets_come_from_the_pools_that_are_set() {
    let rig = host();
    let pools = "--network-pool 198.18.0.0/24 --network-pool 198.19.0.0/22";
    assert_eq!(
        address_on(&rig, &format!("--network bridge {pools}")),
        "198.18.0.2"
    );
    assert_eq!(create(&rig, &format!("a {pools}")), "198.19.0.0/22");
    rig.shell(&format!("sortie network create b {pools}"))
        .fails(125, "no subnet is free in 198.18.0.0/24, 198.19.0.0/22");
    rig.shell("sortie network create b --subnet 10.0.0.0/31")
        .fails(125, "is not from /8 to /30");
}
