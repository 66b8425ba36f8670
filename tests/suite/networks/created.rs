//! Created bridge networks: names, isolation, and changes while a container runs.

use super::{
    Cni,
    bridge::{address, web},
};
use crate::{harness::*, server::Server};

fn launch_on(server: &Server, id: &str, endpoints: Value) -> String {
    let mut spec = web(&[]);
    spec["endpoints"] = endpoints;
    let address = address(&server.launch(id, spec));
    server.wait_for_log(id, "ready");
    address
}

/// Whether the container `id` gets an answer from `host`.
fn reaches(server: &Server, id: &str, host: &str) -> bool {
    let body =
        json!({"command": ["/payload", "connect", format!("{host}:80")], "timeout": rounds(1, 20)});
    server.on("POST", &format!("{id}/exec"), body).is(200)["stdout"]["text"] == "hello\n"
}

#[test]
fn containers_find_each_other_by_name_and_reach_no_other_network() {
    let rig = Rig::new();
    let cni = Cni::new(&rig);
    rig.shell("sortie network create shop && sortie network create lab --subnet 10.99.0.0/24")
        .ok();
    rig.shell("sortie network create other --subnet 10.99.0.0/16")
        .fails(125, "overlaps");
    let mut server = rig.serve(&["--engines", "2"]);
    let db = launch_on(
        &server,
        "db",
        json!([{"network": "shop", "aliases": ["Store"]}]),
    );
    launch_on(&server, "app", json!([{"network": "shop"}]));
    let bench = launch_on(
        &server,
        "bench",
        json!([{"network": "lab", "address": "10.99.0.9"}]),
    );
    let plain = launch_on(&server, "plain", json!([{"network": "bridge"}]));
    assert_eq!(bench, "10.99.0.9");
    assert!(
        ["db", "store", "db.shop", &db]
            .iter()
            .all(|host| reaches(&server, "app", host))
    );
    for (from, to) in [("app", &bench), ("app", &plain), ("plain", &db)] {
        assert!(!reaches(&server, from, to), "{from} reaches {to}");
    }

    let rewire = |endpoints: Value| server.on("PATCH", "plain", json!({"endpoints": endpoints}));
    let both = rewire(json!([{"network": "bridge"}, {"network": "lab"}])).is(200);
    assert_eq!(both["addresses"][1], "10.99.0.2/24");
    rewire(json!([{"network": "missing"}])).fails(400, "invalid_spec", "network missing not found");
    server.kill_all();
    server.start();
    assert!(reaches(&server, "plain", "bench") && reaches(&server, "bench", "plain"));
    server
        .on(
            "PATCH",
            "plain",
            json!({"endpoints": [{"network": "bridge"}]}),
        )
        .is(200);
    assert!(!reaches(&server, "plain", &bench));

    rig.shell("sortie network rm shop")
        .fails(125, "has active endpoints");
    drop(server);
    assert_eq!(
        rig.shell("sortie network rm shop lab; sortie network ls --json")
            .ok(),
        "shop\nlab\n"
    );
    assert_eq!(
        rig.shell("ip -o link | grep -c sortien; nft list tables | grep -c 10.99")
            .stdout,
        "0\n0\n"
    );
    cni.assert_released();
}

#[test]
fn an_internal_network_has_no_way_out_and_other_names_are_asked_of_the_servers() {
    let rig = Rig::new();
    let _cni = Cni::new(&rig);
    rig.shell("sortie network create --internal closed && sortie network create open")
        .ok();
    let routes = rig
        .run(&["--network", "closed", "cat", "/proc/net/route"])
        .ok();
    assert_eq!(routes.lines().count(), 2, "{routes}");

    let upstream = std::net::UdpSocket::bind("127.0.0.53:53").unwrap();
    upstream.set_read_timeout(Some(patience())).unwrap();
    let ask = |network| {
        rig.sortie(&[
            "run",
            "--network",
            network,
            "--dns",
            "127.0.0.53",
            "busybox",
            "nslookup",
            "-type=a",
            "far.test",
        ])
        .start()
    };
    assert!(ask("closed").finish().stdout.contains("NXDOMAIN"));
    let (asking, mut message) = (ask("open"), [0; 512]);
    let (length, from) = upstream.recv_from(&mut message).unwrap();
    (message[2], message[7]) = (0x81, 1);
    let record = [0xc0, 12, 0, 1, 0, 1, 0, 0, 0, 1, 0, 4, 192, 0, 2, 9];
    upstream
        .send_to(&[&message[..length], &record].concat(), from)
        .unwrap();
    assert!(asking.finish().ok().contains("192.0.2.9"));
}

#[test]
fn a_network_with_ipv6_has_names_isolation_and_a_way_out_for_that_too() {
    let rig = Rig::new();
    let _cni = Cni::new(&rig);
    let listen = [
        "/payload", "listen", "[::]:80", "say", "ready", "sleep", "600",
    ];
    let far = rig
        .command("unshare")
        .args(["-n", payload()])
        .args(&listen[1..])
        .start();
    far.wait_for_stdout("ready");
    let pid = far.pid();
    rig.shell(&format!(
        "set -e; ip6tables -P FORWARD DROP; ip link add near type veth peer far netns {pid}
        ip address add 2001:db8::1/64 dev near nodad; ip link set near up
        nsenter -n -t {pid} sh -c 'ip address add 2001:db8::2/64 dev far nodad; ip link set far up'
        sortie network create --ipv6=fd00:5::/64 six; sortie network create --ipv6 other"
    ))
    .ok();
    rig.shell("sortie network create --ipv6=2001:db8::/48 wide")
        .fails(125, "overlaps");
    let server = rig.serve(&["--engines", "1"]);
    let launch = |id: &str, endpoint: Value| {
        let mut spec = web(&[]);
        (spec["command"], spec["endpoints"]) = (json!(listen), json!([endpoint]));
        server.launch(id, spec)
    };
    let fixed = json!({"network": "six", "address6": "fd00:5::2"});
    assert_eq!(launch("db", fixed.clone())["addresses"][1], "fd00:5::2/64");
    assert_eq!(launch("twin", fixed)["outcome"], "start_failed");
    assert_eq!(
        launch("app", json!({"network": "six"}))["addresses"][1],
        "fd00:5::3/64"
    );
    launch("stranger", json!({"network": "other"}));
    server.wait_for_log("db", "ready");
    assert!(reaches(&server, "app", "[fd00:5::2]"));
    wait_until("the way out", || reaches(&server, "app", "[2001:db8::2]"));
    assert!(!reaches(&server, "stranger", "[fd00:5::2]"));
    assert!(
        rig.shell("sortie exec app busybox nslookup -type=aaaa db")
            .ok()
            .contains("fd00:5::2")
    );
    drop(server);
    assert_eq!(
        rig.shell("sortie network rm six other >/dev/null; nft list tables ip6 | grep sortie")
            .stdout,
        ""
    );
}

#[test]
fn a_network_and_a_volume_may_have_names_as_long_as_those_of_act() {
    let rig = Rig::new();
    let _cni = Cni::new(&rig);
    let _server = rig.serve(&["--engines", "1"]);
    let docker = crate::server::Api {
        socket: format!("{}/docker.sock", rig.dir),
    };
    let name = "n".repeat(255);
    for kind in ["networks", "volumes"] {
        let create =
            |name: &str| docker.call("POST", &format!("/{kind}/create"), json!({"Name": name}));
        create(&name).is(201);
        assert!(
            create(&format!("{name}n")).is(400)["message"]
                .to_string()
                .contains("255")
        );
    }
    rig.shell(&format!(
        "set -e; sortie launch --id job --network {name} --mount type=volume,source={name},target=/v touch /v/made
        sortie wait job; test -e dir/volumes/{name}/*/made; sortie rm job"
    ))
    .ok();
    for kind in ["networks", "volumes"] {
        docker
            .call("DELETE", &format!("/{kind}/{name}"), Value::Null)
            .is(204);
    }
}
