//! Images that run in Docker, and what they count on.

use crate::harness::*;

const LOWEST_PORT: &str = "/proc/sys/net/ipv4/ip_unprivileged_port_start";

/// Imports the rig's root as `app`, with this configuration. `prepare` runs in the root first.
fn image(rig: &Rig, prepare: &str, config: Value) {
    rig.rootfs();
    let config = json!({"architecture": ARCHITECTURE, "os": "linux", "config": config, "rootfs": {"type": "layers", "diff_ids": ["SUM"]}});
    rig.write("archive/config.json", config.to_string());
    let manifest = json!([{"Config": "config.json", "Layers": ["layer.tar"]}]);
    rig.write("archive/manifest.json", manifest.to_string());
    let script = format!(
        "set -e; (cd rootfs; {prepare}); tar --xattrs --xattrs-include='*' -C rootfs -cf archive/layer.tar .
        sed -i s/SUM/sha256:$(sha256sum <archive/layer.tar | cut -c-64)/ archive/config.json
        tar -C archive -c config.json manifest.json layer.tar | sortie image import - app"
    );
    rig.shell(&script).ok();
}

fn run(rig: &Rig, words: &[&str]) -> String {
    rig.run(&[&["--image", "app"], words].concat()).ok()
}

#[test]
fn it_starts_in_the_root_unless_its_files_go_through_the_sandbox() {
    let rig = Rig::new();
    image(
        &rig,
        "printf '#!/bin/sh\\npwd; touch /sandbox/out' >app; chmod +x app",
        json!({"Cmd": ["./app"]}),
    );
    assert_eq!(run(&rig, &[]), "/\n");
    assert_eq!(run(&rig, &["pwd"]), "/\n");
    assert_eq!(run(&rig, &["--collect", "out:first"]), "/\n");
    let script = "cat in >out; pwd";
    let flags = [
        "--fetch",
        &rig.write("in", "data"),
        "--collect",
        "out:second",
        "sh",
        "-c",
        script,
    ];
    assert_eq!(run(&rig, &flags), "/sandbox\n");
    assert_eq!(rig.shell("cat first second").ok(), "data");
}

#[test]
fn its_tmp_keeps_its_files_and_stays_writable() {
    let rig = Rig::new();
    image(
        &rig,
        "echo kept >tmp/file; chmod 755 tmp",
        json!({"User": "1000"}),
    );
    for flags in [&[][..], &["--read-only"]] {
        assert_eq!(
            run(
                &rig,
                &[flags, &["sh", "-ec", "touch /tmp/new; cat /tmp/file"]].concat()
            ),
            "kept\n"
        );
    }
    rig.run(&["--image", "app", "--read-only", "-u", "0", "touch", "/new"])
        .fails(1, "Read-only");
}

#[test]
fn its_user_can_write_in_a_working_directory_that_is_made_listen_on_port_80_and_ping() {
    let rig = Rig::new();
    image(
        &rig,
        "true",
        json!({"User": "1000:1000", "WorkingDir": "/made/here"}),
    );
    run(&rig, &["touch", "file"]);
    run(&rig, &["payload", "listen", "127.0.0.1:80"]);
    needs!("/usr/bin/python3");
    let ping = "import socket; s = socket.socket(2, socket.SOCK_DGRAM, 1)
s.sendto(b'\\x08' + bytes(7), ('127.0.0.1', 0)); print(s.recv(9)[0])";
    for flags in [
        &["-u", "1000"][..],
        &["-u", "0"],
        &["--userns", "0:100000:65536"],
        &["--cap-add", "sys_time"],
    ] {
        assert_eq!(
            rig.run(&[flags, &["/usr/bin/python3", "-c", ping]].concat())
                .ok(),
            "0\n"
        );
    }
}

#[test]
fn a_mount_over_the_sysctls_is_not_written_to_and_closes_no_port_for_the_next_job() {
    let rig = Rig::new();
    let file = rig.write("cover/net/ipv4/ip_unprivileged_port_start", "mine");
    let mounts = json!([{"source": rig.path("cover"), "target": "/proc/sys"}]);
    let covered = json!({"command": ["true"], "mounts": mounts});
    let read = json!({"command": ["cat", LOWEST_PORT]});
    let results = rig.batch(&["-j1"], &[covered, read]);
    assert_eq!(std::fs::read_to_string(file).unwrap(), "mine");
    assert!(results[1]["recycled"].to_string().contains("network"));
    assert_eq!(log(&results[1], "stdout"), "0\n");
}

#[test]
fn a_sysctl_outranks_the_open_low_ports() {
    let sysctl = "net.ipv4.ip_unprivileged_port_start=500";
    let rig = Rig::new();
    let lowest = rig.run(&["--sysctl", sysctl, "cat", LOWEST_PORT]);
    assert_eq!(lowest.ok(), "500\n");
}

#[test]
fn a_sysctl_can_count_on_the_open_low_ports() {
    let sysctl = "net.ipv4.ip_local_port_range=500 600";
    let file = "/proc/sys/net/ipv4/ip_local_port_range";
    let rig = Rig::new();
    assert_eq!(
        rig.run(&["--sysctl", sysctl, "cat", file]).ok(),
        "500\t600\n"
    );
}

#[test]
fn a_program_that_carries_net_raw_starts_without_getting_it() {
    let rig = Rig::new();
    let file = format!("{}/grep", rig.rootfs());
    std::fs::copy("/bin/busybox", &file).unwrap();
    // Revision 2 and effective, with `CAP_NET_RAW` permitted.
    let value = [0x0200_0001_u32, 1 << 13, 0, 0, 0]
        .map(u32::to_le_bytes)
        .concat();
    rustix::fs::setxattr(
        &file,
        "security.capability",
        &value,
        rustix::fs::XattrFlags::empty(),
    )
    .unwrap();
    image(&rig, "true", json!({}));
    assert_eq!(
        run(
            &rig,
            &["-u", "1000", "/grep", "CapPrm", "/proc/self/status"]
        ),
        "CapPrm:\t0000000000000000\n"
    );
    assert_eq!(
        run(&rig, &["/grep", "CapPrm", "/proc/self/status"]),
        "CapPrm:\t00000000a00405fb\n"
    );
}

#[test]
fn one_of_its_folders_can_be_renamed() {
    let rig = Rig::new();
    image(&rig, "mkdir -p old/deep; touch old/deep/file", json!({}));
    // A copy, which `mv` makes after `EXDEV`, would have another inode.
    let script = "before=$(stat -c %i /old/deep/file); mv /old /new; test $(stat -c %i /new/deep/file) = $before";
    run(&rig, &["sh", "-ec", script]);
}

#[test]
fn its_files_show_their_own_owners_in_a_user_namespace() {
    let rig = Rig::new();
    image(
        &rig,
        "touch user; chown 7:8 user; chmod 600 user",
        json!({}),
    );
    let script = "echo more >>/user; touch /etc/new; stat -c %u:%g / /bin/busybox /user /etc/new";
    for more in [&[][..], &["--cap-add", "sys_admin"]] {
        let flags = [
            &["--userns", "0:100000:65536"],
            more,
            &["sh", "-ec", script],
        ]
        .concat();
        assert_eq!(run(&rig, &flags), "0:0\n0:0\n7:8\n0:0\n");
    }
}

#[test]
fn collect_takes_what_the_job_saw_in_a_tmpfs_or_a_volume() {
    let rig = Rig::new();
    let volume = format!("{}:/sandbox/o", rig.mkdir("volume"));
    for (flag, value) in [("--tmpfs", "/sandbox/o"), ("-v", &volume)] {
        rig.run(&[
            flag,
            value,
            "--collect",
            "o:out",
            "sh",
            "-c",
            "mkdir -p o; echo hi >o/f",
        ])
        .ok();
        assert_eq!(rig.shell("cat out/f; rm -r out").ok(), "hi\n");
    }
    let mut server = rig.serve(&["--engines", "1"]);
    let spec = json!({"tmpfs": [{"target": "/sandbox/o"}], "collect": [{"path": "o/f", "to": rig.path("f")}]});
    server.launch_script("job", "echo hi >o/f; echo ready; exec sleep 600", spec);
    server.kill_all();
    server.start();
    server.on("POST", "job/stop", Value::Null);
    assert_has(&server.wait("job"), json!({"error": null}));
    assert_eq!(rig.shell("cat f").ok(), "hi\n");
}

#[test]
fn java_sizes_its_heap_and_its_pools_by_the_limits() {
    needs!("/usr/bin/java");
    let rig = Rig::new();
    let limits = ["-m", "256m", "--cpus", "1"];
    let ran = rig.run(
        &[
            &limits[..],
            &[
                "/usr/bin/java",
                "-XshowSettings:system",
                "-XX:+PrintFlagsFinal",
                "-version",
            ],
        ]
        .concat(),
    );
    let flags = ran.ok();
    let heap = flags
        .lines()
        .find(|line| line.contains(" MaxHeapSize "))
        .unwrap();
    let heap: u64 = heap.split_whitespace().nth(3).unwrap().parse().unwrap();
    assert!(heap <= 128 << 20, "{heap}");
    for line in ["Effective CPU Count: 1", "Memory Limit: 256.00M"] {
        assert!(ran.stderr.contains(line), "{}", ran.stderr);
    }
}

#[test]
fn its_cgroups_show_its_limits_and_no_other_container() {
    let rig = Rig::new();
    let file = if cgroup_v2() {
        "memory.max"
    } else {
        "memory/memory.limit_in_bytes"
    };
    let script =
        format!("cd /sys/fs/cgroup; cat {file}; find . -mindepth 2 -type d; echo 1 >{file}");
    let ran = rig.run(&["-m", "64m", "sh", "-c", &script]);
    assert_eq!(ran.stdout, "67108864\n");
    assert!(ran.stderr.contains("Read-only"), "{}", ran.stderr);
}
