//! Debian's programs do their usual work in an image, and a user sees what Podman would show.

use crate::{
    harness::*,
    neighbours::{hide_the_hosts_state, remove_cgroups},
};

const FOLDER: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/tests/real_roots");

/// Runs the script `work` in a root of `packages`, under both.
fn same_as_under_podman(work: &str, packages: &str) {
    needs!("podman");
    needs!("runc");
    let rig = Rig::new();
    let pack =
        format!("set -e; {FOLDER}/pack {packages} >root.tar; sortie image import root.tar root");
    rig.shell(&pack).ok();
    let flags = format!("-m 256m --cpus 1 -v {FOLDER}:/work:ro");
    let ours = rig.shell(&format!(
        "sortie run {flags} --image root bash /work/{work}.sh"
    ));
    assert!(ours.ok().ends_with("finished\n"), "{}", ours.stdout);

    hide_the_hosts_state(&rig);
    // Podman's own ulimits are above what a host without CAP_SYS_RESOURCE can grant.
    let theirs = rig.shell(&format!(
        "set -e; mkdir root; tar -C root -xf root.tar
        podman --runtime runc --root /run/podman --cgroup-manager cgroupfs --events-backend none \
            --network-config-dir /run/networks run --rm --network none --cgroup-parent {} \
            --ulimit nofile=1024:1024 --ulimit nproc=1024:1024 {flags} --rootfs $PWD/root bash /work/{work}.sh",
        rig.cgroup_parent
    ));
    remove_cgroups(&rig);
    assert_eq!(ours.stdout, theirs.ok());
}

#[test]
fn a_shell_script() {
    same_as_under_podman("shell", "login");
}

#[test]
fn python() {
    same_as_under_podman("python", "python3");
}

#[test]
fn gcc() {
    same_as_under_podman("gcc", "gcc libc6-dev");
}

#[test]
fn nginx() {
    same_as_under_podman("nginx", "nginx");
}

#[test]
fn apt() {
    same_as_under_podman("apt", "apt diffutils dpkg");
}

#[test]
#[ignore = "its root is large; needs the package postgresql-15"]
fn postgresql() {
    same_as_under_podman("postgresql", "login postgresql-15");
}

#[test]
#[ignore = "its root is large; needs the package nodejs"]
fn node() {
    same_as_under_podman("node", "nodejs");
}

#[test]
#[ignore = "its root is large; needs the package default-jdk-headless"]
fn java() {
    same_as_under_podman("java", "default-jdk-headless");
}
