//! The three kinds of root, and what a spec adds to them.

use std::{
    fs,
    io::Write,
    os::unix::fs::{OpenOptionsExt, PermissionsExt, symlink},
    path::Path,
};

use crate::{
    harness::*,
    isolation::{sh, those_that_work},
};

#[test]
fn the_default_root_runs_the_hosts_programs() {
    needs!("python3", "cc");
    let rig = Rig::new();
    let script = "echo 'int main(){return 0;}' | cc -x c - && ./a.out
        echo a b | awk '{print $2}'
        python3 -c 'import socket as s; print(s.gethostbyname(s.gethostname()))'";
    assert_eq!(sh(&rig, &[], script), "b\n127.0.1.1\n");
}

#[test]
fn the_defaults_are_a_path_a_home_the_sandbox_and_the_id_as_host_name() {
    let rig = Rig::new();
    let path = "PATH=/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin";
    assert_eq!(rig.run(&["env"]).ok(), format!("{path}\nHOME=/sandbox\n"));
    let script = "pwd; uname -n; cat /etc/hostname; id -un; umask";
    let name = "n".repeat(63);
    let expected = format!("/sandbox\n{name}\n{name}\nroot\n0022\n");
    assert_eq!(sh(&rig, &["--id", &"n".repeat(128)], script), expected);
    let flags = [
        "-w",
        "/sandbox/new",
        "--hostname",
        "h",
        "-u",
        "42",
        "--ulimit",
        "nofile=70:80",
    ];
    let script = format!("{script}; ulimit -Sn; ulimit -Hn");
    assert_eq!(
        sh(&rig, &flags, &script),
        "/sandbox/new\nh\nh\nuser\n0022\n70\n80\n"
    );
}

#[test]
fn any_user_can_write_its_sandbox_and_tmp_whatever_the_callers_umask() {
    let rig = Rig::new();
    let job = "cat /etc/hostname /etc/os-release >/tmp/a; cp /tmp/a kept; echo done >/dev/stdout";
    let spec = json!({"id": "job", "user": "1000:1000", "command": ["sh", "-ec", job]});
    let status = rig
        .shell(&format!(
            "umask 077; sortie batch {}",
            rig.batch_file(&[spec])
        ))
        .json();
    assert_eq!(log(&status, "stdout") + &log(&status, "stderr"), "done\n");
    let sandbox = Path::new(status["sandbox_path"].as_str().unwrap());
    assert!(
        fs::read_to_string(sandbox.join("kept"))
            .unwrap()
            .starts_with("job\n")
    );
    assert!(!sandbox.with_file_name("tmp").exists());
}

fn check_overlay(rig: &Rig) {
    let rootfs = rig.rootfs();
    rig.write("rootfs/etc/motd", "old\n");
    let listing = || {
        rig.shell("find rootfs -printf '%p %m %s %T@\\n' | sort")
            .ok()
    };
    let before = listing();
    let script = "echo new >>/etc/motd; rm /bin/vi; mkdir /made; cat /etc/motd /etc/hostname";
    for _ in 0..2 {
        let flags = ["--rootfs", &rootfs, "--hostname", "h"];
        assert_eq!(sh(rig, &flags, script), "old\nnew\nh\n");
    }
    assert_eq!(listing(), before);
}

#[test]
fn a_rootfs_is_writable_inside_and_never_written_to() {
    check_overlay(&Rig::new());
}

/// Puts the rig's directory on an overlay, as it is inside most other containers.
pub fn put_directory_on_an_overlay(rig: &Rig) {
    let options = "lowerdir=lower,upperdir=upper,workdir=work";
    rig.shell(&format!(
        "mkdir lower upper work dir; mount -t overlay -o {options} overlay dir"
    ))
    .ok();
}

#[test]
fn a_rootfs_works_where_sorties_directory_is_on_an_overlay() {
    let rig = Rig::new();
    put_directory_on_an_overlay(&rig);
    check_overlay(&rig);
}

#[test]
fn a_lack_of_descriptors_leaves_no_gap_in_the_shared_etc() {
    needs!("strace");
    for path in ["/etc", "/etc/alternatives", "/etc/ld.so.cache"] {
        let rig = Rig::new();
        rig.shell(&format!(
            "{OUT_OF_DESCRIPTORS} -f -P {path} sortie run true"
        ))
        .fails(125, "too many open files");
        let names = rig.run(&["ls", path]).ok().to_owned();
        assert!(!names.is_empty(), "{path}");
    }
}

#[test]
fn a_rootfs_gives_its_mode_and_its_users_and_can_be_read_only() {
    let rig = Rig::new();
    let rootfs = rig.rootfs();
    fs::set_permissions(&rootfs, fs::Permissions::from_mode(0o751)).unwrap();
    rig.write("rootfs/etc/passwd", "app:x:5:6::/home/app:/bin/sh\n");
    rig.write("rootfs/etc/group", "app:x:6:\nstaff:x:50:app\n");
    let script = "stat -c %a /; id; echo $HOME";
    let expected = "751\nuid=5(app) gid=6(app) groups=6(app),50(staff)\n/home/app\n";
    assert_eq!(
        sh(&rig, &["--rootfs", &rootfs, "-u", "app"], script),
        expected
    );
    let script = those_that_work(&["touch /a", "touch /tmp/a a"]);
    assert_eq!(
        sh(&rig, &["--rootfs", &rootfs, "--read-only"], &script),
        "touch /tmp/a a\n"
    );
    let host_only = rig.run(&["--rootfs", &rootfs, "-u", "daemon", "true"]);
    host_only.fails(125, "unable to find user daemon");
}

#[test]
fn links_in_a_rootfs_lead_no_mount_and_no_file_out_of_it() {
    let rig = Rig::new();
    let (rootfs, outside) = (rig.rootfs(), rig.mkdir("outside"));
    let volume = rig.write("volume", "mounted\n");
    rig.mkdir(&format!("rootfs{outside}"));
    symlink(&outside, format!("{rootfs}/absolute")).unwrap();
    symlink(
        format!("../../../../..{outside}"),
        format!("{rootfs}/relative"),
    )
    .unwrap();
    symlink(format!("{outside}/hosts"), format!("{rootfs}/etc/hosts")).unwrap();
    let [one, two] = ["absolute/a", "relative/b"].map(|target| format!("{volume}:/{target}"));
    let flags = [
        "--rootfs",
        &rootfs,
        "-v",
        &one,
        "-v",
        &two,
        "-w",
        "/relative/c",
    ];
    assert_eq!(
        sh(&rig, &flags, &format!("cat {outside}/[ab]")),
        "mounted\nmounted\n"
    );
    assert_eq!(fs::read_dir(outside).unwrap().count(), 0);
}

#[test]
fn volumes_nest_in_any_order_and_read_only_reaches_the_mounts_below() {
    let rig = Rig::new();
    rig.tmpfs(&rig.path("outer/below"), "");
    rig.mkdir("outer/inner");
    rig.mkdir("inner");
    let flags = ["-v", "./inner:/data/inner", "-v", "./outer:/data:ro"];
    let writes = [
        "touch /data/a",
        "touch /data/below/a",
        "touch /data/inner/a",
    ];
    assert_eq!(
        sh(&rig, &flags, &those_that_work(&writes)),
        "touch /data/inner/a\n"
    );
    assert!(Path::new(&rig.path("inner/a")).exists());
}

#[test]
fn a_tmpfs_has_its_size_and_runs_nothing_unless_told_to() {
    let rig = Rig::new();
    let flags = ["--tmpfs", "/tmp:size=1m", "--tmpfs", "/free:exec"];
    let script = those_that_work(&[
        "cp /bin/true /tmp && /tmp/true",
        "head -c 2000000 /dev/zero >/tmp/big",
        "cp /bin/true /free && /free/true",
    ]);
    assert_eq!(
        sh(&rig, &flags, &script),
        "cp /bin/true /free && /free/true\n"
    );
}

#[test]
fn stdin_comes_from_text_or_a_file_and_is_otherwise_empty() {
    let rig = Rig::new();
    let large = rig.write("large", vec![0; 3 << 20]);
    let inputs = [json!({"text": "abc"}), json!({"path": large}), json!(null)];
    let command = ["sh", "-c", "wc -c </dev/stdin"];
    let specs = inputs.map(|stdin| json!({"command": command, "stdin": stdin, "user": "7"}));
    let counts: Vec<_> = rig
        .batch(&[], &specs)
        .iter()
        .map(|it| log(it, "stdout"))
        .collect();
    assert_eq!(counts, ["3\n", "3145728\n", "0\n"]);
    assert_eq!(
        rig.shell("sortie run --stdin <(echo piped) cat").ok(),
        "piped\n"
    );
}

#[test]
fn a_fifo_on_stdin_waits_for_its_writer() {
    let rig = Rig::new();
    rig.shell("mkfifo fifo").ok();
    let script = "echo started; cat";
    let run = rig
        .sortie(&["run", "--stdin", "fifo", "sh", "-c", script])
        .start();
    let has_reader = || {
        let mut options = fs::File::options();
        options
            .write(true)
            .custom_flags(libc::O_NONBLOCK)
            .open(rig.path("fifo"))
            .ok()
    };
    // Time for a launch that does not wait to read the end of the file.
    rig.run(&["true"]).ok();
    let mut writer = wait_for("the reader", has_reader);
    run.wait_for_stdout("started");
    writer.write_all(b"late\n").unwrap();
    drop(writer);
    assert_eq!(run.finish().ok(), "started\nlate\n");
    assert_eq!(rig.shell("sortie run --stdin <(:) cat").ok(), "");
}

#[test]
fn what_is_missing_is_named_and_nothing_is_left() {
    let rig = Rig::new();
    let file = rig.write("file", "");
    for (flags, words) in [
        (["--rootfs", "/absent"], "\"/absent\""),
        (["--rootfs", &file], "not a directory"),
        (["-v", "/absent:/data"], "\"/absent\""),
        (["--tmpfs", "/usr/absent"], "choose another"),
        (["--stdin", "/absent"], "\"/absent\""),
        (["--stdin", "/usr"], "is a directory"),
        (["--device", &file], "is not a device"),
        (["--tmpfs", "/data:size=lots"], "\"/data\""),
        (["--bundle", "/absent"], "config.json"),
    ] {
        rig.run(&[&flags[..], &["true"]].concat()).fails(125, words);
    }
    assert_eq!(
        fs::read_dir(format!("{}/containers", rig.dir))
            .unwrap()
            .count(),
        0
    );
}

#[test]
fn a_bundle_gets_what_the_spec_names_and_none_of_the_defaults() {
    let rig = Rig::new();
    let script = "echo $A $B $(cat /tmp/file) $(ls -d /sandbox) $(id -u)";
    let bundle = rig.bundle(&["sh", "-c", script], |config| {
        config["process"]["env"] = json!(["PATH=/bin", "A=1", "B=2"]);
    });
    assert_eq!(rig.run(&["--bundle", &bundle]).ok(), "1 2 0\n");
    rig.write("volume/file", "mounted");
    let flags = [
        "--bundle",
        &bundle,
        "-e",
        "B=3",
        "-v",
        "./volume:/tmp",
        "-u",
        "9",
    ];
    assert_eq!(rig.run(&flags).ok(), "1 3 mounted 9\n");
    assert_eq!(
        rig.run(&["--bundle", &bundle, "echo", "other"]).ok(),
        "other\n"
    );
}

#[test]
fn a_changed_bundle_is_read_again() {
    let rig = Rig::new();
    let bundle = rig.bundle(&["echo", "before"], |_| {});
    let edit = json!({
        "command": ["sh", "-c", "sed s/before/after/ /b/config.json >new; cat new >/b/config.json"],
        "mounts": [{"source": bundle, "target": "/b"}],
    });
    let run = json!({"bundle": bundle});
    let statuses = rig.batch(&["-j", "1"], &[run.clone(), run.clone(), edit, run]);
    let logs: Vec<_> = statuses
        .iter()
        .map(|status| log(status, "stdout"))
        .collect();
    assert_eq!(logs, ["before\n", "before\n", "", "after\n"]);
}

/// MESOS-7366.
#[test]
fn removing_a_sandbox_never_deletes_through_a_volume_or_a_link() {
    let rig = Rig::new();
    let (precious, volume) = (rig.write("volume/precious", "kept"), rig.path("volume"));
    let script =
        format!("ln -s {volume} link; ln -s {volume} /tmp/link; mkdir -m 0 /tmp/shut later");
    let mounts = ["/sandbox/data", "/tmp/data"].map(|to| json!({"source": volume, "target": to}));
    let status =
        rig.launch(json!({"id": "job", "command": ["sh", "-ec", script], "mounts": mounts}));
    assert_has(&status, json!({"exit_code": 0, "state": "finished"}));
    let later = format!("{}/later", status["sandbox_path"].as_str().unwrap());
    rig.command("mount")
        .args(["--bind", &volume, &later])
        .finish()
        .ok();
    rig.sortie(&["rm", "job"]).finish();
    assert_eq!(fs::read_to_string(&precious).unwrap(), "kept");
    rig.shell("umount $(findmnt -rno TARGET | grep \"^$SORTIE_DIR/.*/later$\")")
        .ok();
}
