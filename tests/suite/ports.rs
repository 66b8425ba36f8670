//! The ports isolator.

use std::net::TcpListener;

use crate::{harness::*, server::Server};

pub const EAGER: [&str; 4] = ["--engines", "1", "--ports-interval", "10ms"];

/// The `mounts` of a spec that runs `/payload`.
pub fn payload_mounts() -> Value {
    json!([{"source": payload(), "target": "/payload", "read_only": true}])
}

/// A host-network container that does the payload's `steps` and then stays.
pub fn tenant(ports: Value, steps: &str) -> Value {
    let script = format!("{steps} say ready sleep 600");
    json!({
        "command": ["sh", "-c", format!("/payload {script}")], "network": "host", "ports": ports,
        "mounts": payload_mounts(),
    })
}

/// Returns when a whole round of checks has passed: the second offender starts after the first is
/// caught.
pub fn await_a_check(server: &Server) {
    for _ in 0..2 {
        let id = format!("offender-{:x}", fastrand::u64(..));
        server.launch(&id, tenant(json!([]), "listen 127.0.0.1:999"));
        assert_eq!(server.wait(&id)["outcome"], "port_violation");
    }
}

#[test]
fn a_listener_outside_the_allocation_ends_its_container() {
    let rig = Rig::new();
    let cases = [
        ("listen 0.0.0.0:3100 listen 0.0.0.0:3106", 3106, "tcp"),
        ("listen [::1]:3107", 3107, "tcp"),
        ("listen-udp 127.0.0.1:3108", 3108, "udp"),
        ("listen-udp [::]:3109", 3109, "udp"),
        ("listen 0.0.0.0:40000", 40000, "tcp"),
    ];
    let specs = cases.map(|(steps, ..)| tenant(json!(["3100-3105"]), steps));
    let statuses = rig.batch(&["--ports-interval", "10ms"], &specs);
    for (status, (_, port, protocol)) in statuses.iter().zip(cases) {
        let violations = json!([{"port": port, "protocol": protocol}]);
        assert_has(
            status,
            json!({"outcome": "port_violation", "port_violations": violations}),
        );
        assert_eq!(status["limits_hit"], json!(["ports"]));
    }
    let flags = [
        "--ports-interval",
        "10ms",
        "--network",
        "host",
        "--ports",
        "80",
        "-v",
    ];
    let rest = [
        &rig.payload_volume(),
        "/payload",
        "listen",
        "0.0.0.0:81",
        "sleep",
        "600",
    ];
    rig.run(&[&flags[..], &rest].concat()).fails(137, "81/tcp");
}

#[test]
fn clients_neighbours_and_the_host_are_nobodys_violation() {
    let rig = Rig::new();
    let server = rig.serve(&EAGER);
    let _host = TcpListener::bind("127.0.0.1:3300").unwrap();
    let innocents = [
        (
            "owner",
            tenant(json!([3100]), "listen 0.0.0.0:3100 listen-udp [::]:3100"),
        ),
        (
            "client",
            tenant(json!([]), "connect 127.0.0.1:3100 listen-udp 0.0.0.0:0"),
        ),
        ("unchecked", tenant(Value::Null, "listen 0.0.0.0:3200")),
    ];
    for (id, spec) in &innocents {
        server.launch(id, spec.clone());
        server.wait_for_log(id, "ready");
    }
    await_a_check(&server);
    for (id, _) in innocents {
        assert_has(
            &server.status(id),
            json!({"state": "running", "port_violations": []}),
        );
    }
}

#[test]
fn a_port_of_another_container_is_a_violation_also_for_a_late_command() {
    let rig = Rig::new();
    let server = rig.serve(&EAGER);
    server.launch("owner", tenant(json!([3100]), ""));
    server.launch("thief", tenant(json!([3200]), ""));
    await_a_check(&server);
    let steal = [
        "exec",
        "thief",
        "/payload",
        "listen",
        "0.0.0.0:3100",
        "sleep",
        "600",
    ];
    rig.sortie(&steal).finish().exits(137);
    assert_eq!(server.wait("thief")["outcome"], "port_violation");
    assert_eq!(server.status("owner")["state"], "running");
}

#[test]
fn an_update_that_takes_a_port_away_is_enforced() {
    let rig = Rig::new();
    let server = rig.serve(&EAGER);
    server.launch("job", tenant(json!([3100]), "listen 0.0.0.0:3100"));
    server.wait_for_log("job", "ready");
    await_a_check(&server);
    server.on("PATCH", "job", json!({"ports": [3101]})).is(200);
    assert_eq!(server.wait("job")["port_violations"][0]["port"], 3100);
}

#[test]
fn report_only_names_the_ports_of_the_checked_range_and_ends_nothing() {
    let rig = Rig::new();
    let more = ["--ports-report-only", "--ports-checked", "3000-3999"];
    let server = rig.serve(&[&EAGER[..], &more].concat());
    server.launch(
        "job",
        tenant(json!([]), "listen 0.0.0.0:80 listen 0.0.0.0:3100"),
    );
    wait_until("the report", || {
        server.status("job")["port_violations"] != json!([])
    });
    let violations = json!([{"port": 3100, "protocol": "tcp"}]);
    assert_has(
        &server.status("job"),
        json!({"state": "running", "port_violations": violations}),
    );
    server.on("POST", "job/stop", Value::Null);
    assert_has(
        &server.wait("job"),
        json!({"outcome": "stopped", "port_violations": violations}),
    );
}

#[test]
fn each_member_of_a_pod_answers_for_its_own_ports() {
    let rig = Rig::new();
    let server = rig.serve(&EAGER);
    let member = |port: u16| {
        let mut spec = tenant(json!([3200]), &format!("listen 0.0.0.0:{port}"));
        spec.as_object_mut().unwrap().remove("network");
        spec["parent"] = "top".into();
        spec
    };
    server.launch("top", tenant(json!([3100]), "listen 0.0.0.0:3100"));
    server.launch("good", member(3200));
    server.wait_for_log("good", "ready");
    server.launch("bad", member(3201));
    assert_eq!(server.wait("bad")["outcome"], "port_violation");
    await_a_check(&server);
    assert_eq!(server.ids("state=running").len(), 2);
    server.on("PATCH", "top", json!({"ports": []})).is(200);
    let own = json!([{"port": 3100, "protocol": "tcp"}]);
    assert_eq!(server.wait("top")["port_violations"], own);
}

#[test]
fn a_parent_is_checked_for_what_it_opens_after_it_has_got_a_child() {
    let rig = Rig::new();
    let server = rig.serve(&EAGER);
    server.launch("top", tenant(json!([3100]), "listen 0.0.0.0:3100"));
    server.wait_for_log("top", "ready");
    let child = json!({"command": ["sh", "-c", "echo ready; exec sleep 600"], "parent": "top"});
    server.launch("child", child);
    server.wait_for_log("child", "ready");
    let listen = ["/payload", "listen", "0.0.0.0:3101", "sleep", "600"];
    let _listener = rig
        .sortie(&[&["exec", "top"][..], &listen].concat())
        .start();
    let violations = json!([{"port": 3101, "protocol": "tcp"}]);
    assert_eq!(server.wait("top")["port_violations"], violations);
}
