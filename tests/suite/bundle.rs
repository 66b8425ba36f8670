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
fn what_only_sortie_oci_does_is_refused_by_name() {
    let rig = Runtime::new();
    let patch = json!({"hooks": {"prestart": [{"path": "/bin/true"}]}});
    let bundle = rig.bundle("b", "", patch);
    rig.sortie(&["run", "--bundle", &bundle])
        .finish()
        .fails(125, "hooks.prestart");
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
