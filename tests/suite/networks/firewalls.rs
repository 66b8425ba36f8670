//! Containers beside the host's own firewall, and across its reloads.

use std::process::Stdio;

use super::{connect_from_bridge, released, site::*};
use crate::harness::*;

/// Each refuses whatever the host forwards.
const FIREWALLS: [&str; 5] = [
    "iptables -A FORWARD -j REJECT --reject-with icmp-host-prohibited",
    "iptables -P FORWARD DROP",
    "iptables -N last; iptables -A last -j LOG; iptables -A last -j REJECT; iptables -A FORWARD -j last",
    "nft 'table inet filter { chain forward { type filter hook forward priority 0; policy drop; }; }'",
    "iptables-legacy -F; iptables-legacy -A FORWARD -j REJECT",
];

/// The containers `web` and `db` are on one network, and `web` has port 8080 of the host.
struct Scene {
    lan: Machine,
    web: Place,
    at_db: String,
}

impl Scene {
    fn new(rig: &Rig, server: &crate::server::Server, network: &str) -> Self {
        Self {
            lan: Machine::on_lan(rig),
            web: launch_web(server, "web", network, &["8080:80"]).0,
            at_db: launch_web(server, "db", network, &[]).1,
        }
    }

    fn works(&self) -> bool {
        self.web.reaches("192.0.2.2:80")
            && self.web.reaches(&self.at_db)
            && self.lan.reaches("192.0.2.1:8080")
            && is_answered("127.0.0.1:8080")
    }
}

#[test]
fn a_first_launch_gets_through_a_firewall_that_refuses_all() {
    let rig = host();
    let _lan = Machine::on_lan(&rig);
    for firewall in FIREWALLS {
        rig.shell(&format!("nft flush ruleset; {firewall}")).ok();
        assert_eq!(
            connect_from_bridge(&rig, "192.0.2.2:80").ok(),
            "hello\n",
            "{firewall}"
        );
        // It can still read its own chain.
        rig.shell("iptables -S FORWARD").ok();
    }
}

#[test]
fn containers_work_and_the_host_is_guarded_again_after_each_reload() {
    let rig = host();
    let _vpn = Machine::on_vpn(&rig);
    rig.shell("sortie network create shop").ok();
    let server = rig.serve(&["--engines", "2"]);
    let scene = Scene::new(&rig, &server, "shop");
    for firewall in ["true"].into_iter().chain(FIREWALLS) {
        rig.shell(&format!("nft flush ruleset; {firewall}")).ok();
        wait_until(&format!("the way through {firewall}"), || scene.works());
        if firewall == "true" {
            assert!(!scene.lan.reaches(&scene.at_db) && !scene.lan.reaches("198.51.100.2:80"));
            rig.shell("nft list chain ip sortie guard | grep -q 127.0.0.0/8")
                .ok();
        }
    }
}

#[test]
fn a_flush_while_no_engine_runs_is_mended_by_the_recovery() {
    let rig = host();
    let mut server = rig.serve(&["--engines", "1"]);
    let scene = Scene::new(&rig, &server, "bridge");
    server.kill_all();
    wait_until("the way without an engine", || scene.works());
    rig.shell("nft flush ruleset; iptables -A FORWARD -j REJECT")
        .ok();
    server.start();
    // The engine's proxy carries the port's connections until its entry is back.
    wait_until("the port's entry", || {
        let entries = rig.shell("nft list map ip sortie ports");
        entries.stdout.contains("8080")
    });
    wait_until("the recovery", || scene.works());
}

#[test]
fn the_operators_rules_about_particular_packets_hold_for_containers() {
    let rig = host();
    let _vpn = Machine::on_vpn(&rig);
    rig.shell("iptables -P FORWARD DROP").ok();
    let server = rig.serve(&["--engines", "1"]);
    let scene = Scene::new(&rig, &server, "bridge");
    assert!(scene.web.reaches("198.51.100.2:80"));
    rig.shell("iptables -A FORWARD -i sortie+ -d 198.51.100.0/24 -j REJECT")
        .ok();
    wait_until("the refusal", || !scene.web.reaches("198.51.100.2:80"));
    assert!(scene.works());
}

#[test]
fn a_saved_ruleset_loads_and_brings_back_no_port_of_an_ended_container() {
    let rig = host();
    let lan = Machine::on_lan(&rig);
    rig.shell("iptables -P FORWARD DROP; sortie network create --ipv6 shop; sortie network create --internal lab").ok();
    let server = rig.serve(&["--engines", "1"]);
    let longest = "x".repeat(128);
    let (_, address) = launch_web(
        &server,
        &longest,
        "shop",
        &["8080:80", "127.0.0.1:53:53/udp"],
    );
    rig.shell("{ echo flush ruleset; nft list ruleset; } > saved")
        .ok();
    server.on("POST", &format!("{longest}/stop"), json!({"grace": "0s"}));
    released(&server, &longest);
    rig.shell("sortie network rm lab").ok();
    assert_eq!(launch_web(&server, "private", "shop", &[]).1, address);
    launch_web(&server, "public", "bridge", &["8081:80"]);

    rig.shell("nft -f saved && iptables -S FORWARD").ok();
    wait_until("the repair", || {
        let rules = rig.shell("nft list ruleset").ok();
        rules.contains("8081") && !rules.contains("xxxx") && !rules.contains("10.80.4.0")
    });
    assert!(lan.reaches("192.0.2.1:8081") && !lan.reaches("192.0.2.1:8080"));
}

#[test]
fn doctor_names_a_firewall_that_only_its_owner_can_open() {
    let rig = host();
    let verdict = || rig.shell("sortie doctor | grep 'bridge networks'").ok();
    rig.shell(FIREWALLS[3]).ok();
    assert!(verdict().contains(" ok "));
    let mut owner = rig.command("nft").arg("-i").stdin(Stdio::piped()).start();
    let table = "add table inet mine { flags owner; chain gate { type filter hook forward priority 0; policy drop; }; }\n";
    std::io::Write::write_all(owner.child.stdin.as_mut().unwrap(), table.as_bytes()).unwrap();
    wait_until("the warning", || {
        verdict().contains("chain gate of the table mine")
    });
}

#[test]
fn containers_work_beside_ufw_in_guest() {
    needs!("ufw");
    let rig = host();
    rig.shell("set -e; ufw default reject routed; ufw --force enable")
        .ok();
    let server = rig.serve(&["--engines", "1"]);
    let scene = Scene::new(&rig, &server, "bridge");
    wait_until("the way through ufw", || scene.works());
    rig.shell("ufw reload").ok();
    wait_until("the way after a reload", || scene.works());
    assert!(!scene.lan.reaches(&scene.at_db));
}

#[test]
fn firewalld_knows_the_bridges_until_the_shutdown_in_guest() {
    needs!("firewalld", "dbus-daemon", "busctl");
    let rig = host();
    rig.tmpfs("/run/dbus", "");
    let _bus = rig
        .command("dbus-daemon")
        .args(["--system", "--nofork", "--nopidfile"])
        .start();
    wait_until("the bus", || {
        std::fs::exists("/run/dbus/system_bus_socket").unwrap()
    });
    let start = || {
        let firewalld = rig
            .command(which("firewalld").unwrap())
            .args(["--nofork", "--nopid"])
            .start();
        wait_until("firewalld", || {
            rig.shell("nft list chain inet firewalld filter_FWD_public")
                .code
                == 0
        });
        firewalld
    };
    let trusted = || {
        rig.shell("nft list table inet firewalld | grep -c 'sortie0a57.*_trusted'")
            .code
            == 0
    };
    let firewalld = start();
    let mut server = rig.serve(&["--engines", "1"]);
    let scene = Scene::new(&rig, &server, "bridge");
    let on_host = ["listen", "0.0.0.0:90", "say", "ready", "sleep", "1800"];
    let on_host = rig.command(payload()).args(on_host).start();
    on_host.wait_for_stdout("ready");
    let works = || scene.works() && scene.web.reaches("10.87.0.1:90");
    wait_until("the way through firewalld", works);
    assert!(!scene.lan.reaches(&scene.at_db) && !scene.lan.reaches("192.0.2.1:90"));

    firewalld.signal(rustix::process::Signal::TERM);
    firewalld.finish();
    let _firewalld = start();
    wait_until("the way after a restart", || trusted() && works());
    server.shutdown();
    assert!(!rig.shell("nft list ruleset").ok().contains("sortie"));
}
