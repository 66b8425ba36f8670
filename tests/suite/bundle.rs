//! `sortie run --bundle`.

use crate::{harness::*, oci::Runtime};

#[test]
fn a_bundle_is_followed_with_none_of_the_defaults() {
    let rig = Runtime::new();
    let pids = if cgroup_v2() {
        "pids.max"
    } else {
        "pids/pids.max"
    };
    let script = format!(
        "echo $$ $(hostname; ls /sandbox 2>/dev/null; grep -e CapEff -e Seccomp: /proc/$$/status; cat /sys/fs/cgroup/{pids})"
    );
    let linux = json!({"cgroupsPath": null, "resources": {"pids": {"limit": 12}}});
    let bundle = rig.bundle("b", &script, json!({"linux": linux}));
    let seen = rig.sortie(&["run", "--bundle", &bundle]).finish().ok();
    assert_eq!(seen, "1 sortie CapEff: 0000000020000420 Seccomp: 0 12\n");
}

#[test]
fn a_bundle_behaves_the_same_under_an_engine_and_under_sortie_oci() {
    let rig = Runtime::new();
    let (trace, volume) = (rig.path("trace"), rig.mkdir("volume"));
    let hook = |name| json!([{"path": "/bin/sh", "args": ["sh", "-c", format!("echo {name} $(jq -r .status) ${{PWD##*/}} >>{trace}")]}]);
    let hooks = ["prestart", "createRuntime", "poststart", "poststop"]
        .map(|name| (name.to_owned(), hook(name)));
    let script = "echo $HOME; stat -c %u /v; tty; grep -c _ses /proc/1/root/keys; grep -c /b$ /proc/self/cgroup; ls /dev";
    let map = json!([{"containerID": 0, "hostID": 1234, "size": 1}]);
    let bundle = rig.bundle(
        "b",
        script,
        json!({"hooks": serde_json::Map::from_iter(hooks)}),
    );
    let mut config: Value =
        serde_json::from_slice(&std::fs::read(rig.path("b/config.json")).unwrap()).unwrap();
    config["process"]["terminal"] = true.into();
    config["linux"]["maskedPaths"] = json!([]);
    config["process"]["args"][2] = script.replace("/proc/1/root/keys", "/proc/keys").into();
    config["linux"]["namespaces"]
        .as_array_mut()
        .unwrap()
        .retain(|it| it["type"] != "cgroup");
    let mapped = json!({"destination": "/v", "source": volume, "options": ["bind"], "uidMappings": map, "gidMappings": map});
    config["mounts"].as_array_mut().unwrap().push(mapped);
    rig.write("b/config.json", config.to_string());
    let oci = format!("{} --root state run -b {bundle} b", crate::oci::OCI);
    let [by_engine, by_oci] = [format!("sortie run --bundle {bundle}"), oci].map(|command| {
        let seen = rig.shell(&format!("{command}; cat trace; rm trace")).ok();
        // What is typed at the end of the input may be echoed.
        let seen = seen.replace(['\r', '\x08'], "").replace("^D", "");
        Vec::from_iter(seen.lines().map(String::from))
    });
    assert_eq!(by_engine[..3], ["/", "1234", "/dev/pts/0"]);
    assert!(
        by_engine[3] != "0" && by_engine[4] != "0",
        "it has a keyring and its cgroup: {by_engine:?}"
    );
    let phases = [
        "prestart creating b",
        "createRuntime creating b",
        "poststart running b",
        "poststop stopped b",
    ];
    assert_eq!(by_engine[by_engine.len() - 4..], phases);
    assert_eq!(
        (&by_engine[..3], &by_engine[4..]),
        (&by_oci[..3], &by_oci[4..])
    );
}

#[test]
fn a_failing_poststop_hook_warns_and_the_rest_run_also_after_a_recovery() {
    let rig = Runtime::new();
    let touch = json!({"path": "/bin/touch", "args": ["touch", rig.path("ran")]});
    let patch = json!({"hooks": {"poststop": [{"path": "/bin/false"}, touch]}});
    let bundle = rig.bundle("b", "exec sleep 600", patch);
    let oci = format!("{} --root state", crate::oci::OCI);
    let deleted = rig.shell(&format!(
        "{oci} run -d -b {bundle} b >/dev/null 2>&1 && {oci} delete -f b && rm ran"
    ));
    assert!(
        deleted
            .exits(0)
            .stderr
            .contains("level=warning msg=\"error running poststop hook #0"),
        "{}",
        deleted.stderr
    );
    let mut server = rig.serve(&["--engines", "1"]);
    server.launch("job", json!({"bundle": bundle, "stop_grace": 0}));
    server.kill_all();
    server.start();
    server.on("POST", "job/stop", Value::Null);
    assert_has(
        &server.wait("job"),
        json!({"outcome": "stopped", "error": null}),
    );
    rig.shell("test -e ran").ok();
}

#[test]
fn a_config_saved_on_windows_works() {
    let rig = Runtime::new();
    let bundle = rig.bundle("b", "echo é", json!({"linux": {"cgroupsPath": null}}));
    let text = std::fs::read_to_string(rig.path("b/config.json")).unwrap();
    let text = format!("\u{feff}{}\r\n", text.replace(',', ",\r\n"));
    rig.write(
        "b/config.json",
        Vec::from_iter(text.encode_utf16().flat_map(u16::to_le_bytes)),
    );
    assert_eq!(
        rig.sortie(&["run", "--bundle", &bundle]).finish().ok(),
        "é\n"
    );
}
