//! `--network container:ID` shares the network of a container, and nothing else.

use std::fs;

use crate::{
    api::{NONE, sleeper},
    calls::job,
    harness::*,
};

fn namespace(status: &Value, kind: &str) -> std::path::PathBuf {
    fs::read_link(format!("/proc/{}/ns/{kind}", status["pid"])).unwrap()
}

fn sharing(owner: &str, script: &str) -> Value {
    job(script, json!({"network": format!("container:{owner}")}))
}

#[test]
fn only_the_network_and_its_names_are_shared_and_they_outlast_their_owner() {
    let rig = Rig::new();
    rig.tmpfs("/run/sortie-cni", "");
    let server = rig.serve(&["--engines", "2"]);
    let names = "hostname; cat /etc/hostname /etc/hosts";
    for network in ["none", "bridge", "host"] {
        let fields = json!({"network": network, "limits": {"memory": "15m"}});
        let owner =
            server.launch_script(network, &format!("{names}; echo ready; sleep 600"), fields);
        let id = format!("{network}-guest");
        let script = format!(
            "dd if=/dev/zero of=/dev/null bs=40M count=1 && {{ {names}; echo ready; sleep 600; }}"
        );
        let guest = server.launch(&id, sharing(network, &script));
        server.wait_for_log(&id, "ready");
        assert_eq!(server.log(&id), server.log(network));
        let shared = namespace(&owner, "net");
        assert_eq!(namespace(&guest, "net"), shared);
        assert_ne!(namespace(&guest, "ipc"), namespace(&owner, "ipc"));

        server
            .on("DELETE", &format!("{network}?force=true"), NONE)
            .is(204);
        assert_eq!(server.status(&id)["state"], "running");
        let second = server.launch(&format!("{network}-second"), sharing(&id, "sleep 600"));
        assert_eq!(namespace(&second, "net"), shared);
        for number in (0..6).filter(|_| network != "host") {
            let other = server.launch(
                &format!("{network}-{number}"),
                job("sleep 600", json!({"network": network})),
            );
            assert_ne!(namespace(&other, "net"), shared);
            assert!(network == "none" || other["addresses"] != owner["addresses"]);
        }
    }
}

#[test]
fn the_owner_has_to_run_in_the_server() {
    let rig = Rig::new();
    let server = rig.serve(&[]);
    server
        .on("PUT", "ended?wait=finished", job("true", json!({})))
        .is(201);
    for owner in ["ended", "unknown"] {
        let reply = server.on("PUT", "guest", sharing(owner, "true"));
        assert_eq!(reply.is(409)["error"]["code"], "parent_not_running");
    }
    server.launch("owner", sleeper());
    rig.run(&["--network", "container:owner", "true"])
        .fails(125, "use sortie launch");
}
