//! The verdict on a container that the kernel killed for memory, and on one that only looks so.

use crate::server::kill_and_wait;
use crate::{cgroups::*, harness::*};

const LIMIT: u64 = 15 << 20;
const HOG: [&str; 5] = ["dd", "if=/dev/zero", "of=/dev/null", "bs=20M", "count=1"];

fn shell(script: &str) -> Value {
    json!({"command": ["sh", "-c", script], "limits": {"memory": LIMIT}})
}

/// containerd 8180, where the exit was seen before the OOM event, and MESOS-10107.
#[test]
fn every_oom_kill_in_a_row_is_reported_in_full_and_leaves_no_cgroup() {
    let rig = Rig::new();
    let spec = |index| json!({"command": HOG, "init": index % 2 == 0, "limits": {"memory": LIMIT}});
    let specs: Vec<_> = (0..rounds(1000, 6)).map(spec).collect();
    // The kernel makes one kill at a time and prints each, which takes 80 ms on a serial console.
    for status in specs
        .chunks(50)
        .flat_map(|specs| rig.batch(&["-j", "2"], specs))
    {
        let oom = json!({"scope": "container", "limit_bytes": LIMIT});
        let ended = json!({"state": "finished", "outcome": "out_of_memory", "signal": 9});
        assert_has(&status, ended);
        assert_has(
            &status,
            json!({"oom": oom, "limits_hit": ["memory"], "error": null}),
        );
        assert!(
            status["oom"]["peak_bytes"].as_u64() > Some(LIMIT - (1 << 20)),
            "{status}"
        );
        assert!(status["oom"]["memory_stat"]["pgfault"].is_u64(), "{status}");
    }
    assert_eq!(rig.cgroups(), [""; 0].map(std::path::PathBuf::from));
}

#[test]
fn run_exits_137_and_says_which_limit_it_was() {
    let rig = Rig::new();
    let ran = rig.run(&[&["-m", "15m", "--"], &HOG[..]].concat());
    assert!(ran.exits(137).stderr.contains("15 MiB"), "{ran:?}");
}

/// containerd 12133.
#[test]
fn a_kill_at_a_limit_above_sortie_blames_that_limit() {
    let rig = Rig::new();
    limit_parent(&rig, LIMIT);
    for limits in [json!({}), json!({"memory": "1g"})] {
        let status = rig.launch(json!({"command": HOG, "limits": limits}));
        let oom = json!({"scope": "parent", "limit_bytes": LIMIT});
        assert_has(&status, json!({"outcome": "out_of_memory", "oom": oom}));
    }
}

#[test]
fn a_child_killed_at_its_pods_limit_blames_the_pod_which_lives_on() {
    let rig = Rig::new();
    let server = rig.serve(&["--engines", "1"]);
    server.launch(
        "pod",
        json!({"command": ["sleep", "600"], "limits": {"memory": LIMIT}}),
    );
    server.launch(
        "child",
        json!({"command": HOG, "parent": "pod", "limits": {"memory": "1g"}}),
    );
    let oom = json!({"scope": "parent", "limit_bytes": LIMIT});
    assert_has(
        &server.wait("child"),
        json!({"outcome": "out_of_memory", "oom": oom}),
    );
    assert_has(
        &server.status("pod"),
        json!({"state": "running", "oom": null}),
    );
}

#[test]
fn a_sigkill_or_a_137_is_no_oom_even_at_the_limit() {
    let rig = Rig::new();
    // Reading files fills the limit with page cache, which the kernel takes back without a kill.
    let fill = "dd if=/dev/zero of=/dev/null bs=12M count=1; cat /usr/bin/[a-d]* >/dev/null";
    let specs = ["kill -9 $$", "exit 137"].map(|end| shell(&format!("{fill}; {end}")));
    let statuses = rig.batch(&[], &specs);
    assert_has(
        &statuses[0],
        json!({"outcome": "signaled", "signal": 9, "oom": null}),
    );
    assert_has(
        &statuses[1],
        json!({"outcome": "exited", "exit_code": 137, "oom": null}),
    );
}

#[test]
fn a_command_that_outlives_its_killed_children_exits_with_the_report_attached() {
    let rig = Rig::new();
    let hog = HOG.join(" ");
    let status = rig.launch(shell(&format!("{hog}; {hog}; exit 3")));
    assert_has(
        &status,
        json!({"outcome": "exited", "exit_code": 3, "limits_hit": ["memory"]}),
    );
    assert_has(&status, json!({"oom": {"scope": "container", "kills": 2}}));
}

#[test]
fn the_report_has_the_limit_of_the_latest_update() {
    let rig = Rig::new();
    let server = rig.serve(&["--engines", "1"]);
    let script = format!(
        "echo ready; until [ -e go ]; do sleep 0.01; done; exec {}",
        HOG.join(" ")
    );
    let status = server.launch_script("job", &script, json!({}));
    server
        .on("PATCH", "job", json!({"limits": {"memory": LIMIT}}))
        .is(200);
    std::fs::write(
        format!("{}/go", status["sandbox_path"].as_str().unwrap()),
        "",
    )
    .unwrap();
    let oom = json!({"scope": "container", "limit_bytes": LIMIT});
    assert_has(
        &server.wait("job"),
        json!({"outcome": "out_of_memory", "oom": oom}),
    );
}

#[test]
fn a_limit_that_page_cache_has_filled_is_not_blamed_for_a_kill_at_the_one_above() {
    let rig = Rig::new();
    let server = rig.serve(&["--engines", "1"]);
    let script = format!(
        "dd if=/dev/zero of=cache bs=64k count=800 oflag=dsync; rm cache; echo ready
        until [ -e go ]; do sleep 0.01; done; exec {}",
        HOG.join(" ")
    );
    let status = server.launch_script("job", &script, json!({"limits": {"memory": "30m"}}));
    limit_parent(&rig, LIMIT);
    std::fs::write(
        format!("{}/go", status["sandbox_path"].as_str().unwrap()),
        "",
    )
    .unwrap();
    let oom = json!({"scope": "parent", "limit_bytes": LIMIT});
    assert_has(
        &server.wait("job"),
        json!({"outcome": "out_of_memory", "oom": oom}),
    );
}

#[test]
fn jobs_that_use_up_a_limit_which_they_share_with_sortie_are_killed_first() {
    let rig = Rig::new();
    let mut command = rig.command("bash");
    let serve = format!("{} exec {SORTIE} serve --engines 1", join_parent(&rig));
    command.args(["-c", &serve]);
    let server = rig.serve_with(command);
    let engines = server.engine_pids();
    server.launch("idle", json!({"command": ["sleep", "600"]}));
    let usage = control_file(
        &rig.cgroup_folders(),
        &["memory.usage_in_bytes", "memory.current"],
    );
    let used: u64 = std::fs::read_to_string(usage)
        .unwrap()
        .trim()
        .parse()
        .unwrap();
    // The kernel weighs a process with all of its program that is mapped, which is much in a debug build.
    limit_parent(&rig, used + (120 << 20));
    // Each of its processes is far smaller than an engine.
    let script = "for _ in $(seq 200); do dd if=/dev/zero bs=1M count=1 | sleep 600 & done; wait";
    let many = server.launch("many", json!({"command": ["sh", "-c", script]}));
    let score = |pid: &dyn std::fmt::Display| {
        let text = std::fs::read_to_string(format!("/proc/{pid}/oom_score_adj"));
        text.unwrap().trim().parse::<i32>().unwrap()
    };
    // While the memory is used up, the kernel may refuse the front a connection, so it gets none.
    let kills = control_file(
        &cgroups_of(&many["pid"]),
        &["memory.oom_control", "memory.events"],
    );
    wait_until("a kill", || {
        !std::fs::read_to_string(&kills).is_ok_and(|text| text.contains("oom_kill 0"))
    });
    kill_and_wait(many["pid"].as_i64().unwrap() as i32);
    assert_eq!(server.wait("many")["oom"]["scope"], "parent");
    assert_eq!(server.engine_pids(), engines);
    assert_eq!(
        score(&server.status("idle")["pid"]),
        score(&engines[0]) + 999
    );
}
