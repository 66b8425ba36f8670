//! What a default container, whose command is root and hostile, cannot do.

use std::{fs, net::TcpListener, os::unix::fs::MetadataExt};

use crate::harness::*;

/// Runs a script in a container with these flags, and gives its stdout.
#[track_caller]
pub fn sh(rig: &Rig, flags: &[&str], script: &str) -> String {
    rig.run(&[flags, &["--", "sh", "-ec", script]].concat())
        .ok()
}

/// A script that prints those of `commands` that succeed.
pub fn those_that_work(commands: &[&str]) -> String {
    let attempt = |command| format!("if ({command}) >/dev/null 2>&1; then echo '{command}'; fi\n");
    commands.iter().map(attempt).collect()
}

#[test]
fn the_hosts_secrets_and_sorties_directory_are_not_there() {
    let rig = Rig::new();
    let secret = rig.write("secret", "hidden");
    let places = "/etc/shadow /etc/ssh /etc/ssl/private /etc/machine-id /root /home /run /var/lib";
    let script = format!(
        "for path in {places} {secret} {dir} /proc/1/root{dir} /sandbox/../status.json; do
             if [ -e $path ]; then echo $path; fi
         done
         find /etc /dev /var -type s
         cat /proc/kcore /proc/keys /proc/timer_list 2>/dev/null | head -c 1
         ls -A /sys/firmware
         cat /proc/[0-9]*/environ 2>/dev/null | grep -a SORTIE_ || true",
        dir = rig.dir
    );
    assert_eq!(sh(&rig, &[], &script), "");
}

#[test]
fn sorties_directory_is_hidden_in_a_root_that_holds_it() {
    let mut rig = Rig::new();
    let rootfs = rig.rootfs();
    rig.tmpfs("/usr/src", "");
    rig.dir = "/usr/src/sortie".into();
    assert_eq!(sh(&rig, &[], "ls -A /usr/src/sortie"), "");
    rig.dir = format!("{rootfs}/state");
    assert_eq!(sh(&rig, &["--rootfs", &rootfs], "ls -A /state"), "");
}

#[test]
fn nothing_but_its_own_files_can_be_written() {
    let rig = Rig::new();
    let script = those_that_work(&[
        "touch /file",
        "touch /etc/file",
        "touch /etc/alternatives/file",
        "test -w /usr/bin",
        "test -w /proc/sys/kernel/core_pattern",
        "test -w /proc/sysrq-trigger",
        "test -w /sys/kernel",
        "test -w /sys/fs/cgroup",
        "mount -t tmpfs tmpfs /tmp",
        "umount /proc/sys",
        "unshare --user true",
        "touch /sandbox/file /tmp/file /var/tmp/other /dev/shm/file",
    ]);
    let expected = "touch /sandbox/file /tmp/file /var/tmp/other /dev/shm/file\n";
    assert_eq!(sh(&rig, &[], &script), expected);
}

#[test]
fn its_root_cannot_change_the_files_that_the_whole_host_shares() {
    let rig = Rig::new();
    // Each file is given the mode or owner that it has, so a success would do no harm.
    let script = |files| {
        format!(
            "for file in {files}; do test -L $file && continue; test -c $file && continue
            chmod $(stat -c %a $file) $file 2>/dev/null && echo mode $file
            chown --reference=$file $file 2>/dev/null && echo owner $file
        done; true"
        )
    };
    let shared = "/proc/[a-z]* /proc/tty/* /proc/sysvipc/* /proc/driver/*";
    let own = if default_root_is_id_mapped() {
        "/proc/net/*"
    } else {
        ""
    };
    assert_eq!(sh(&rig, &[], &script(format!("{shared} {own}"))), "");
    // These leave it the host's root. `/proc` cannot be id-mapped.
    for flags in [
        ["--cap-add", "net_admin"],
        ["--network", "host"],
        ["-v", "/proc/sys:/v:ro"],
    ] {
        let seen = sh(
            &rig,
            &flags,
            &format!("echo $(cat /proc/self/uid_map); {}", script(shared.into())),
        );
        assert_eq!(seen, "0 0 4294967295\n", "{flags:?}");
    }
}

#[test]
fn files_have_the_same_owners_inside_and_out() {
    let rig = Rig::new();
    let rootfs = rig.rootfs();
    rig.shell(
        "mkdir v; touch v/root v/user rootfs/user; chown 7:8 v/user rootfs/user; chmod 700 v",
    )
    .ok();
    let script = "touch /v/made /sandbox/made /made /v/given; chown 5:0 /v/given; chown 9 /dev/stdout
        stat -c %u:%g /bin/busybox /user /v/root /v/user /v/made /made /sandbox /dev/null /dev/shm /t";
    let mounts = json!([{"source": rig.path("v"), "target": "/v"}]);
    let tmpfs = json!([{"target": "/t", "options": ["uid=0,gid=4"]}]);
    let status = rig.launch(json!({"command": ["sh", "-ec", script], "rootfs": rootfs, "mounts": mounts, "tmpfs": tmpfs}));
    assert_eq!(
        log(&status, "stdout").replace('\n', " "),
        "0:0 7:8 0:0 7:8 0:0 0:0 0:0 0:0 0:0 0:4 ",
        "{}",
        log(&status, "stderr")
    );
    let outside = format!(
        "stat -c %u:%g v/made v/given {}/made",
        status["sandbox_path"].as_str().unwrap()
    );
    assert_eq!(rig.shell(&outside).ok(), "0:0\n5:0\n0:0\n");
}

#[test]
fn its_ulimits_are_the_same_whoever_starts_sortie() {
    let rig = Rig::new();
    let seen = |limits| {
        rig.shell(&format!("{limits} sortie run cat /proc/self/limits"))
            .ok()
    };
    let usual = seen("");
    assert_eq!(
        seen("ulimit -Ss 1024 -Sn 300 -Sc unlimited -Sf 100000 -Su 5000 -St 1000;"),
        usual
    );
    assert!(
        usual.contains("Max stack size            8388608"),
        "{usual}"
    );
}

#[test]
fn files_that_the_caller_redirects_cannot_be_changed_through_their_descriptors() {
    let rig = Rig::new();
    let input = "line\n".repeat(100_000);
    let files = [rig.write("in", &input), rig.write("out", "earlier\n")];
    let modes = || {
        files
            .each_ref()
            .map(|file| fs::metadata(file).unwrap().mode())
    };
    let before = modes();
    let job = "chmod 4777 /proc/self/fd/[01]; echo x 1<>/dev/stdin; echo later >/dev/stdout";
    rig.shell(&format!("sortie run --stdin in sh -c '{job}' >>out"))
        .ok();
    rig.shell(&format!("sortie run sh -c '{job}' <<<'' >>out"))
        .ok();
    rig.shell("sortie run chmod 4777 /proc/self/fd/0 <in").ok();
    assert_eq!(modes(), before);
    assert!(fs::read_to_string(&files[0]).unwrap() == input);
    assert_eq!(
        fs::read_to_string(&files[1]).unwrap(),
        "earlier\nlater\nlater\n"
    );
}

#[test]
fn another_containers_processes_can_be_neither_seen_nor_signalled() {
    let rig = Rig::new();
    let script =
        "touch /tmp/mine /dev/shm/mine; ipcmk -Q >/dev/null; echo ready; read line; echo alive";
    let mut victim = rig.sortie(&["run", "sh", "-c", script]);
    let victim = victim.stdin(std::process::Stdio::piped()).start();
    victim.wait_for_stdout("ready");
    let script =
        "echo /proc/[0-9]*; kill -KILL -1 || true; ls /tmp /dev/shm; wc -l </proc/sysvipc/msg";
    assert_eq!(
        sh(&rig, &[], script),
        "/proc/1 /proc/2\n/dev/shm:\n\n/tmp:\n1\n"
    );
    assert_eq!(victim.finish().ok(), "ready\nalive\n");
}

#[test]
fn no_namespace_is_the_hosts() {
    let rig = Rig::new();
    let script = "cd /proc/self/ns; readlink cgroup ipc mnt net pid uts user";
    let (inside, outside) = (sh(&rig, &[], script), rig.shell(script).ok());
    let shared = inside.lines().filter(|line| outside.contains(line));
    let shared: Vec<_> = shared.map(|line| &line[..4]).collect();
    let expected: &[_] = if default_root_is_id_mapped() {
        &[]
    } else {
        &["user"]
    };
    assert_eq!(shared, expected);
    assert_eq!(sh(&rig, &[], "grep -v ':/$' /proc/self/cgroup || true"), "");
}

#[test]
fn the_hosts_network_is_out_of_reach_unless_asked_for() {
    let rig = Rig::new();
    let listener = TcpListener::bind("127.0.0.1:0").unwrap();
    let port = listener.local_addr().unwrap().port();
    let connect = format!("bash -c \": </dev/tcp/127.0.0.1/{port}\"");
    let script = those_that_work(&[&connect]);
    assert_eq!(sh(&rig, &[], &script), "");
    assert_eq!(sh(&rig, &["--network", "host"], &script).trim(), connect);
    assert_eq!(sh(&rig, &[], "cat /sys/class/net/lo/flags"), "0x9\n");
}

#[test]
fn a_device_opens_only_if_it_was_passed_in() {
    let rig = Rig::new();
    // No driver has this number, so an open that is allowed fails too, but in other words.
    let disk = rig.path("disk");
    rig.command("mknod")
        .args([&disk, "b", "60", "0"])
        .finish()
        .ok();
    let listing = sh(&rig, &[], "echo $(ls /dev)");
    let usual = "fd full mqueue null ptmx pts random shm stderr stdin stdout tty urandom zero\n";
    assert_eq!(listing, usual);
    assert_eq!(
        sh(&rig, &[], &those_that_work(&["mknod /dev/disk b 60 0"])),
        ""
    );
    let open = "(: </dev/disk) 2>&1 | grep -c 'not permitted'; (: 1<>/dev/disk) 2>&1 | grep -c 'not permitted'";
    let denials = |flags: &[&str]| {
        rig.run(&[flags, &["sh", "-c", open]].concat())
            .output
            .stdout
    };
    assert_eq!(denials(&["-v", &format!("{disk}:/dev/disk")]), "1\n1\n");
    assert_eq!(
        denials(&["--device", &format!("{disk}:/dev/disk:r")]),
        "0\n1\n"
    );
    assert_eq!(
        denials(&["--device", &format!("{disk}:/dev/disk")]),
        "0\n0\n"
    );
}

#[test]
fn it_has_few_capabilities_and_can_gain_none() {
    let rig = Rig::new();
    let script =
        "echo $(grep -E '^(Cap(Eff|Bnd|Amb)|NoNewPrivs|Seccomp):' /proc/self/status | cut -f2)";
    for (flags, effective, bounding) in [
        // `NET_RAW` is only in the bounding set, so that a program that asks for it can start.
        (&[][..], 0xa004_05fb_u64, 0xa004_25fb_u64),
        (&["-u", "1000"], 0, 0xa004_25fb),
        (&["--cap-drop", "net_raw"], 0xa004_05fb, 0xa004_05fb),
        (
            &["--cap-drop", "all", "--cap-add", "net_raw"],
            0x2000,
            0x2000,
        ),
    ] {
        let expected = format!("{effective:016x} {bounding:016x} {:016x} 1 2\n", 0);
        assert_eq!(sh(&rig, flags, script), expected);
    }
}

#[test]
fn a_job_that_ignores_signals_and_hides_its_children_does_not_outlive_its_time() {
    let rig = Rig::new();
    let script = "trap '' TERM INT HUP; setsid sleep 1000 & kill -STOP 1; sleep 1000";
    let ran = rig.run(&["--timeout", "300ms", "sh", "-c", script]);
    ran.exits(124);
    assert_has(&ran.status, json!({"outcome": "timed_out"}));
    assert_eq!(rig.processes(), [0; 0]);
}

/// CVE-2019-5736: through `/proc/self/exe` a container gets hold of its launcher's program.
#[test]
fn a_container_gets_the_launchers_program_only_read_only() {
    let rig = Rig::new();
    let is_read_only = |pid: i32| {
        let mount = rustix::fs::statvfs(format!("/proc/{pid}/exe")).unwrap();
        mount.f_flag.contains(rustix::fs::StatVfsMountFlags::RDONLY)
    };
    let script = "echo ready; exec sleep 600";
    let run = rig
        .sortie(&["run", "--no-init", "--stop-grace", "0", "sh", "-c", script])
        .start();
    run.wait_for_stdout("ready");
    assert!(is_read_only(run.pid()));
    run.signal(rustix::process::Signal::KILL);
    run.finish();
    let server = rig.serve(&[]);
    assert!(server.engine_pids().into_iter().all(is_read_only));
}

#[test]
fn a_job_may_use_huge_pages_as_the_host_does() {
    let rig = Rig::new();
    let on_host = rig.shell("grep THP_enabled /proc/self/status || true").ok();
    for init in [true, false] {
        let command = ["sh", "-c", "grep THP_enabled /proc/self/status || true"];
        let status = rig.launch(json!({"command": command, "init": init}));
        assert_eq!(log(&status, "stdout"), on_host);
    }
}
