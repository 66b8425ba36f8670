//! Each limit that a cgroup enforces: it holds, or it is refused by name.

use std::{fs, path::Path};

use crate::{cgroups::*, harness::*};

fn run_payload(rig: &Rig, flags: &[&str], steps: &[&str]) -> Ran {
    let volume = rig.payload_volume();
    rig.run(&[flags, &["-v", &volume, "--", "/payload"], steps].concat())
}

#[test]
fn a_job_gets_its_memory_and_the_peak_is_reported() {
    let rig = Rig::new();
    let ran = run_payload(&rig, &["-m", "32m"], &["alloc", "28"]);
    assert_has(
        &ran.status,
        json!({"exit_code": 0, "oom": null, "limits_hit": []}),
    );
    assert!((28..=32).contains(&peak_mib(&ran.status)), "{ran:?}");
}

#[test]
fn a_cpu_limit_stretches_the_work() {
    let rig = Rig::new();
    let usage = &run_payload(&rig, &["--cpus", "0.25"], &["spin", "0.25"]).status["usage"];
    let seconds = |name: &str| usage[name].as_f64().unwrap();
    // A busy host only makes it longer. Two periods' quota may come without a wait.
    assert!(
        seconds("cpu_seconds") >= 0.25 && seconds("wall_seconds") >= 0.7,
        "{usage}"
    );
}

#[test]
fn the_pids_limit_counts_the_jobs_processes_and_not_the_init() {
    let rig = Rig::new();
    for flags in [
        &["--pids-limit", "5"][..],
        &["--pids-limit", "5", "--no-init"],
    ] {
        let full = run_payload(&rig, flags, &["children", "4"]);
        assert_eq!(full.ok(), "4\n");
        assert_has(&full.status, json!({"limits_hit": []}));
        let over = run_payload(&rig, flags, &["children", "9"]);
        assert_eq!(over.ok(), "4\n");
        assert_has(
            &over.status,
            json!({"outcome": "exited", "limits_hit": ["pids"]}),
        );
    }
}

#[test]
fn a_cpuset_confines_the_job_and_one_that_is_not_there_is_refused() {
    let rig = Rig::new();
    let flags = ["--cpuset-cpus", "0", "--cpuset-mems", "0"];
    let listed = rig.run(&[&flags[..], &["grep", "_allowed_list", "/proc/self/status"]].concat());
    assert_eq!(
        listed.ok(),
        "Cpus_allowed_list:\t0\nMems_allowed_list:\t0\n"
    );
    rig.run(&["--cpuset-cpus", "4000", "true"])
        .fails(125, "limits.cpuset_cpus");
}

/// A file's name and its contents, each on v1 and on v2.
type Expected = ([&'static str; 2], [String; 2]);

/// The limits, with what each version's files then hold.
fn every_setting(scale: u64) -> (Value, Vec<Expected>) {
    let limits = json!({
        "memory": scale << 26,  "cpus": scale as f64 / 4.0,
        "cpu_shares": 1024 * scale, "pids": 10 * scale, "cpuset_cpus": "0",
    });
    let both = |value: u64| [value.to_string(), value.to_string()];
    let quota = scale * 25_000;
    let weight = if scale == 1 { "100" } else { "174" };
    let files = vec![
        (["memory.limit_in_bytes", "memory.max"], both(scale << 26)),
        (
            ["memory.memsw.limit_in_bytes", "memory.swap.max"],
            [(scale << 26).to_string(), "0".into()],
        ),
        (
            ["cpu.cfs_quota_us", "cpu.max"],
            [quota.to_string(), format!("{quota} 100000")],
        ),
        (
            ["cpu.shares", "cpu.weight"],
            [(1024 * scale).to_string(), weight.into()],
        ),
        (["pids.max"; 2], both(10 * scale + 1)),
        (["cpuset.cpus"; 2], both(0)),
    ];
    (limits, files)
}

#[test]
fn limits_reach_the_kernel_at_launch_and_by_update_in_both_directions() {
    let rig = Rig::new();
    let server = rig.serve(&["--engines", "1"]);
    let check = |status: &Value, scale| {
        for (files, values) in every_setting(scale).1 {
            assert_eq!(
                setting(status, &files),
                values[usize::from(cgroup_v2())],
                "{files:?}"
            );
        }
    };
    let spec = json!({"command": ["sleep", "600"], "limits": every_setting(1).0});
    check(&server.launch("limited", spec), 1);
    let plain = server.launch("plain", json!({"command": ["sleep", "600"]}));
    assert_eq!(setting(&plain, &["pids.max"]), "4097");
    for scale in [1, 2, 1] {
        let change = json!({"limits": every_setting(scale).0});
        check(&server.on("PATCH", "plain", change).is(200), scale);
    }
    let impossible = json!({"limits": {"memory": "1g", "cpuset_cpus": "4000"}});
    let refused = server.on("PATCH", "plain", impossible);
    assert!(
        refused.code >= 400 && refused.body.contains("limits.cpuset_cpus"),
        "{refused:?}"
    );
    check(&server.status("plain"), 1);
}

#[test]
fn a_reservation_is_set_or_refused_where_the_kernel_ignores_it() {
    let rig = Rig::new();
    let files = ["memory.soft_limit_in_bytes", "memory.low"];
    let probe = control_file(&rig.cgroup_folders(), &files);
    fs::write(&probe, "16777216").unwrap();
    let is_honoured = fs::read_to_string(probe).unwrap() == "16777216\n";
    let server = rig.serve(&["--engines", "1"]);
    let limits = json!({"memory_reservation": "8m"});
    let status = server.launch(
        "job",
        json!({"command": ["sleep", "600"], "limits": limits}),
    );
    if is_honoured {
        assert_eq!(setting(&status, &files), "8388608");
    } else {
        let message = &server.wait("job")["error"]["message"];
        assert!(
            message
                .to_string()
                .contains("cannot enforce limits.memory_reservation"),
            "{message}"
        );
    }
}

#[test]
fn a_write_limit_slows_direct_writes_to_a_disk_in_guest() {
    let rig = Rig::new();
    let made = rig.shell("busybox modprobe brd rd_nr=1 rd_size=8192 && ls /dev/ram0");
    let disk = made.ok().trim().to_owned();
    let script = format!("dd if=/dev/zero of={disk} bs=64k count=48 oflag=direct");
    let limits = json!({"device_write_bps": {&disk: "1m"}});
    let spec =
        json!({"command": ["sh", "-c", script], "devices": [{"source": disk}], "limits": limits});
    let status = rig.launch(spec);
    assert_has(&status, json!({"exit_code": 0}));
    assert!(
        status["usage"]["wall_seconds"].as_f64() > Some(2.5),
        "{status}"
    );
}

#[test]
fn block_limits_reach_the_kernel_on_v1() {
    let rig = Rig::new();
    let mut disks = fs::read_dir("/sys/block").unwrap().flatten();
    let Some(disk) = disks.find(|disk| Path::new("/dev").join(disk.file_name()).exists()) else {
        skip!("this host has no block device");
    };
    let node = format!("/dev/{}", disk.file_name().display());
    let number = fs::read_to_string(disk.path().join("dev")).unwrap();
    let names = ["read_bps", "write_bps", "read_iops", "write_iops"];
    let rates = names.into_iter().zip(1_000_000..);
    let limits: Value = rates
        .clone()
        .map(|(name, rate)| (format!("device_{name}"), json!({&node: rate})))
        .collect();
    let server = rig.serve(&["--engines", "1"]);
    let status = server.launch(
        "job",
        json!({"command": ["sleep", "600"], "limits": limits}),
    );
    for (name, rate) in rates {
        let file = format!("blkio.throttle.{name}_device");
        assert_eq!(
            setting(&status, &[&file]),
            format!("{} {rate}", number.trim())
        );
    }
}

#[test]
fn huge_page_and_io_weight_limits_reach_the_kernel_in_guest() {
    let rig = Rig::new();
    let limits = json!({"hugetlb": {"2MB": "4m"}, "blkio_weight": 1000});
    let files = ["hugetlb.2MB.max", "hugetlb.2MB.rsvd.max", "io.weight"];
    let server = rig.serve(&["--engines", "1"]);
    let status = server.launch(
        "job",
        json!({"command": ["sleep", "600"], "limits": limits}),
    );
    assert_eq!(
        files.map(|file| setting(&status, &[file])),
        ["4194304", "4194304", "default 10000"]
    );
}

#[test]
fn a_limit_on_something_that_does_not_exist_is_refused() {
    let rig = Rig::new();
    rig.run(&["--hugetlb", "8MB:8m", "true"])
        .fails(125, "limits.hugetlb");
    rig.run(&["--device-read-bps", "/dev/null:1m", "true"])
        .fails(125, "name a block device");
}

#[test]
fn without_its_controller_a_limit_is_refused_and_the_rest_still_runs_on_v1() {
    let rig = Rig::new();
    let hidden = ["memory", "pids", "cpu", "cpuacct", "unified"]
        .map(|name| format!("/sys/fs/cgroup/{name}"));
    let script = format!(
        "umount -q {}; for limit in --memory=9m --pids-limit=9 --cpus=1 --cpu-time=9; do
            sortie run $limit true; echo $?
        done; sortie run --status-file status true",
        hidden.join(" ")
    );
    let output = rig
        .command("unshare")
        .args(["-m", "bash", "-c", &script.replace("sortie", SORTIE)])
        .finish();
    assert_eq!(output.ok(), "125\n".repeat(4));
    for (line, name) in output
        .stderr
        .lines()
        .zip(["memory", "pids", "cpus", "cpu_time"])
    {
        assert!(
            line.contains(&format!("cannot enforce limits.{name}: ")),
            "{line}"
        );
    }
    let status = serde_json::from_slice(&fs::read(rig.path("status")).unwrap()).unwrap();
    assert_has(&status, json!({"usage": {"peak_memory_bytes": null}}));
    for from_rusage in ["cpu_seconds", "peak_rss_bytes"] {
        assert!(
            status["usage"][from_rusage].as_f64() > Some(0.0),
            "{status}"
        );
    }
}
