//! `sortie doctor`.

use std::fs;

use crate::harness::*;

fn doctor(rig: &Rig, flags: &[&str], code: i32) -> Value {
    rig.sortie(&["doctor", "--json"])
        .args(flags)
        .finish()
        .exits(code)
        .json()
}

fn check<'a>(findings: &'a Value, name: &str) -> &'a Value {
    let mut checks = findings["checks"].as_array().unwrap().iter();
    checks.find(|check| check["name"] == name).expect(name)
}

fn leaked(findings: &Value) -> Vec<&str> {
    let leaks = findings["leaks"].as_array().unwrap().iter();
    leaks.map(|leak| leak["kind"].as_str().unwrap()).collect()
}

#[test]
fn a_sound_host_passes_and_a_missing_part_comes_with_its_remedy() {
    let rig = Rig::new();
    let findings = doctor(&rig, &["--cni-bin-dir", "nowhere"], 0);
    for name in [
        "kernel",
        "io_uring",
        "directory",
        "cgroups",
        "bridge networks",
        "launch",
    ] {
        assert_eq!(check(&findings, name)["level"], "ok", "{findings:#}");
    }
    assert_eq!(rig.shell("ip -o link | wc -l").ok(), "1\n");
    let findings = doctor(&rig, &["--dir", "/dev/null/x"], 1);
    assert_eq!(check(&findings, "directory")["level"], "failed");
}

#[test]
fn a_host_without_io_uring_is_told_what_to_allow() {
    needs!("strace");
    let rig = Rig::new();
    let refusing = "strace -qq -o /dev/null -e inject=io_uring_setup:error=ENOSYS sortie";
    let findings = rig
        .shell(&format!("{refusing} doctor --json"))
        .exits(1)
        .json();
    assert_eq!(check(&findings, "io_uring")["level"], "failed");
    rig.shell(&format!("{refusing} run true"))
        .fails(125, "allow io_uring_setup");
    rig.shell(&format!("{refusing} ls")).ok();
}

#[test]
fn the_nearest_ceiling_is_named() {
    let rig = Rig::new();
    let files = rig
        .cgroup_folders()
        .into_iter()
        .map(|it| it.join("pids.max"));
    let limit = files.into_iter().find(|file| file.exists()).unwrap();
    fs::write(&limit, "100").unwrap();
    assert_has(
        &doctor(&rig, &[], 0)["ceilings"][0],
        json!({"name": limit, "room": 50}),
    );
    assert!(
        rig.sortie(&["doctor"])
            .finish()
            .ok()
            .contains("About 50 more")
    );
}

#[test]
fn repair_removes_what_has_leaked_and_nothing_else() {
    let rig = Rig::new();
    let start = |rig: &Rig, id| {
        let job = rig
            .sortie(&[
                "run",
                "-m",
                "64m",
                "--id",
                id,
                "sh",
                "-c",
                "echo ready; sleep 600",
            ])
            .start();
        job.wait_for_stdout("ready");
        job
    };
    rig.launch(json!({"id": "finished", "command": ["true"]}));
    let (alive, killed, forgotten) = (
        start(&rig, "alive"),
        start(&rig, "killed"),
        start(&rig, "forgotten"),
    );
    let engine = fs::read_to_string(rig.path("dir/containers/forgotten/owner")).unwrap();
    drop((killed, forgotten));
    fs::remove_dir_all(rig.path(&format!("dir/engines/{engine}"))).unwrap();
    rig.tmpfs(&rig.path("dir/containers/forgotten/mounted"), "size=4k");
    let foreign = rig.cgroup_folders()[0].join("sortie-00000000-run-1");
    fs::create_dir(&foreign).unwrap();

    let all = ["engine", "cgroup", "mount", "sandbox"];
    assert_eq!(leaked(&doctor(&rig, &[], 1)), all);
    assert_eq!(leaked(&doctor(&rig, &["--repair"], 0)), all);
    assert_eq!(leaked(&doctor(&rig, &[], 0)), [""; 0]);

    assert_eq!(rig.sortie(&["ls", "-q"]).finish().ok(), "finished\nalive\n");

    fs::remove_dir(foreign).unwrap();
    alive.signal(rustix::process::Signal::TERM);
    alive.finish().exits(143);
}
