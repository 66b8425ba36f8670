//! The leak check is only worth something if it sees leaks.

use super::*;

#[test]
fn each_kind_of_leak_is_seen() {
    let rig = Rig::new();
    assert_eq!(rig.leaks(), [""; 0]);
    let sleeper = rig.command(payload()).args(["sleep", "600"]).start();
    let cgroup = rig.cgroup_folders()[0].join("left");
    std::fs::create_dir(&cgroup).unwrap();
    let mount = format!("{}/mounted", rig.dir);
    rig.tmpfs(&mount, "size=4k");
    let engine = rig.mkdir("dir/engines/run-1");

    let leaks = rig.leaks();
    let kinds: Vec<_> = leaks.iter().filter_map(|it| it.split(' ').next()).collect();
    assert_eq!(kinds, ["process", "mount", "cgroup", "engine"]);

    drop(sleeper);
    rustix::mount::unmount(&mount, rustix::mount::UnmountFlags::DETACH).unwrap();
    std::fs::remove_dir(cgroup).unwrap();
    std::fs::remove_dir(engine).unwrap();
}

#[test]
fn the_fixtures_work_without_sortie() {
    let rig = Rig::new();
    let script = format!("chroot {} /bin/sh -c '/bin/payload say hi'", rig.rootfs());
    assert_eq!(rig.shell(&script).ok(), "hi\n");
    let bundle = rig.bundle(&["true"], |_| {});
    let mut payload = rig.command(format!("{bundle}/rootfs/bin/payload"));
    assert!(payload.arg("fds").finish().ok().starts_with("0 1 2"));
}
