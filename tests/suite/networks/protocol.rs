//! What plugins are told, and what is made of their answers.

use std::fs;

use super::Cni;
use crate::harness::*;

#[test]
fn a_chain_passes_results_down_and_is_deleted_in_reverse() {
    let rig = Rig::new();
    let cni = Cni::new(&rig);
    let mut second = cni.plugin("second");
    second["capabilities"] = json!({"portMappings": true, "bandwidth": true, "mac": false});
    let plugins = [cni.plugin("first"), second];
    cni.configure(json!({"cniVersion": "0.4.0", "name": "chain", "plugins": plugins}));
    let spec = json!({
        "id": "job", "command": ["true"], "network": "chain",
        "publish": ["8080:80/udp"], "network_args": {"bandwidth": {"egressRate": 8}},
    });
    let status = rig.batch(&cni.flags(&[]), &[spec]).remove(0);
    assert_has(
        &status,
        json!({"exit_code": 0, "addresses": ["192.0.2.7/24"]}),
    );

    assert_eq!(
        cni.history(),
        ["ADD first", "ADD second", "DEL second", "DEL first"]
    );
    let calls = cni.calls();
    let own = json!({"name": "chain", "cniVersion": "0.4.0", "type": "first"});
    assert_eq!(calls[0]["request"], own);
    let mappings = json!([{"hostPort": 8080, "containerPort": 80, "protocol": "udp"}]);
    let arguments = json!({"portMappings": mappings, "bandwidth": {"egressRate": 8}});
    for (call, result) in [(1, "first"), (2, "second")] {
        let expected = json!({"prevResult": {"by": result}, "runtimeConfig": arguments});
        assert_has(&calls[call]["request"], expected);
    }
    assert!(calls[0]["container"].as_str().unwrap().starts_with("job-"));
    assert!(calls.iter().all(|call| call["netns"] == calls[0]["netns"]));
}

#[test]
fn plugins_get_the_containers_own_namespace() {
    let rig = Rig::new();
    let cni = Cni::new(&rig);
    cni.network("net", &["only"]);
    cni.on("only.ADD", "readlink $CNI_NETNS > $home/../seen");
    let root = rig.rootfs();
    for user in [&[][..], &["--userns", "0:100000:65536"]] {
        let rest = [
            "--network",
            "net",
            "--rootfs",
            &root,
            "readlink",
            "/proc/self/ns/net",
        ];
        let inside = rig.run(&cni.flags(&[user, &rest].concat())).ok();
        let seen = fs::read_to_string(rig.path("seen")).unwrap();
        assert_eq!(inside, seen);
    }
}

#[test]
fn plugins_inherit_the_environment_and_get_arguments() {
    let rig = Rig::new();
    let cni = Cni::new(&rig);
    cni.network("net", &["only"]);
    let report = r#"echo "$KUBECONFIG $CNI_IFNAME $CNI_ARGS" > $home/../seen"#;
    cni.on("only.ADD", report);
    let mut run = rig.sortie(&["run"]);
    run.args(cni.flags(&["--network", "net", "true"]));
    let variables = [
        ("KUBECONFIG", "/k"),
        ("CNI_IFNAME", "x"),
        ("CNI_ARGS", "A=1"),
    ];
    run.envs(variables).finish().ok();
    let seen = fs::read_to_string(rig.path("seen")).unwrap();
    assert_eq!(seen, "/k eth0 IgnoreUnknown=1;A=1\n");
}

#[test]
fn names_come_from_the_result() {
    let rig = Rig::new();
    let cni = Cni::new(&rig);
    cni.network("net", &["only"]);
    let result = json!({
        "interfaces": [{"name": "br0"}, {"name": "eth0", "sandbox": "x"}],
        "ips": [{"address": "192.0.2.1/24", "interface": 0}, {"address": "fd00::7/64", "interface": 1}],
        "dns": {"nameservers": ["192.0.2.53"], "search": ["a.test", "b.test"]},
    });
    cni.on("only.ADD", &format!("echo '{result}'; exit"));
    let files = ["cat", "/etc/hostname", "/etc/resolv.conf", "/etc/hosts"];
    let flags = ["--network", "net", "--hostname", "web", "-u", "1000"];
    let ran = rig.run(&cni.flags(&[&flags[..], &files].concat()));
    let text = ran.ok();
    assert!(
        text.starts_with("web\nnameserver 192.0.2.53\nsearch a.test b.test\n"),
        "{text}"
    );
    assert!(text.ends_with("fd00::7\tweb\n"), "{text}");
    assert_eq!(ran.status["addresses"], json!(["fd00::7/64"]));
}

#[test]
fn the_hosts_network_comes_with_the_hosts_names() {
    let rig = Rig::new();
    let script = "readlink /proc/self/ns/net; cat /etc/resolv.conf; tail -n 1 /etc/hosts";
    let inside = rig.run(&["--network", "host", "--hostname", "web", "sh", "-c", script]);
    let host = rig.shell("readlink /proc/self/ns/net; cat /etc/resolv.conf");
    assert_eq!(inside.ok(), host.stdout + "127.0.1.1\tweb\n");
}

#[test]
fn del_uses_the_configuration_that_add_had() {
    let rig = Rig::new();
    let cni = Cni::new(&rig);
    for change in ["rm", "echo '{' >"] {
        let plugins = [json!({"type": cni.plugin("only")["type"], "mtu": 1400})];
        let file = cni.configure(json!({"cniVersion": "1.0.0", "name": "net", "plugins": plugins}));
        cni.on("only.ADD", &format!("{change} {file}"));
        rig.run(&cni.flags(&["--network", "net", "true"])).ok();
        let last = cni.calls().pop().unwrap();
        assert_has(&last, json!({"command": "DEL", "request": {"mtu": 1400}}));
    }
}

#[test]
fn gc_names_the_live_attachments_of_every_directory() {
    let rig = Rig::new();
    let cni = Cni::new(&rig);
    let plugins = [cni.plugin("only")];
    cni.configure(json!({"cniVersion": "1.1.0", "name": "net", "plugins": plugins}));
    let other = rig.sibling();
    let server = other.serve(&cni.flags(&["--engines", "1"]));
    server.launch(
        "job",
        json!({"command": ["sleep", "600"], "network": "net"}),
    );
    for _ in 0..2 {
        (rig.run(&cni.flags(&["--id", "job", "--network", "net", "true"]))).ok();
    }
    let expected = [
        "ADD only", "ADD only", "DEL only", "GC only", "ADD only", "DEL only",
    ];
    assert_eq!(cni.history(), expected);
    let calls = cni.calls();
    assert_ne!(calls[0]["container"], calls[1]["container"]);
    let valid = json!([{"containerID": calls[0]["container"], "ifname": "eth0"}]);
    assert_eq!(calls[3]["request"]["cni.dev/valid-attachments"], valid);
}

#[test]
fn a_network_bounds_how_many_plugins_run_at_once() {
    let rig = Rig::new();
    let cni = Cni::new(&rig);
    cni.network("net", &["only"]);
    cni.on(
        "only.ADD",
        "mkdir $home/busy || exit; sleep 0.02; rmdir $home/busy",
    );
    let server = rig.serve(&cni.flags(&["--engines", "1", "--cni-concurrency", "1"]));
    let ids: Vec<_> = (0..rounds(8, 3)).map(|it| format!("job-{it}")).collect();
    for id in &ids {
        let spec = json!({"command": ["true"], "network": "net"});
        server.on("PUT", id, spec).is(201);
    }
    for id in &ids {
        assert_has(&server.wait(id), json!({"exit_code": 0, "error": null}));
    }
}
