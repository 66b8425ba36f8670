//! `exec`.

use super::*;

#[test]
fn an_exec_joins_the_container_and_keeps_its_restrictions() {
    let oci = Runtime::new();
    let rules = json!([{"names": ["getppid"], "action": "SCMP_ACT_ERRNO", "errnoRet": 42}]);
    let seccomp = json!({"defaultAction": "SCMP_ACT_ALLOW", "syscalls": rules});
    oci.sleeper("c", json!({"linux": {"seccomp": seccomp}}));
    let script = "for it in cgroup ns/ipc ns/mnt ns/net ns/pid ns/uts; do
            test \"$(readlink /proc/1/$it || cat /proc/1/$it)\" = \"$(readlink /proc/$$/$it || cat /proc/$$/$it)\" || echo $it
        done; grep CapEff /proc/$$/status; payload fds syscall";
    let script = &format!("{script} {}; exit 5", libc::SYS_getppid);
    let expected = "CapEff:\t0000000020000420\n0 1 2\nerrno 42\n";
    assert_eq!(
        oci.call(&["exec", "c", "sh", "-c", script]).exits(5).stdout,
        expected
    );
    let file = oci.write(
        "process.json",
        json!({"args": ["sh", "-c", script], "cwd": "/"}).to_string(),
    );
    assert_eq!(
        oci.call(&["exec", "-p", &file, "c"]).exits(5).stdout,
        expected
    );
    oci.remove("c");
}

#[test]
fn flags_describe_the_process() {
    let oci = Runtime::new();
    oci.write("rootfs/etc/passwd", "ann:x:7:7::/home/ann:/bin/sh\n");
    oci.sleeper("c", json!({}));
    let flags = [
        "exec",
        "-u",
        "7:8",
        "-g",
        "9",
        "-e",
        "TERM=dumb",
        "--cwd",
        "/tmp",
        "c",
        "--",
    ];
    let output = oci
        .oci(&flags)
        .args(["sh", "-c", "echo $(id -u; id -G) $TERM $HOME $PWD"])
        .finish();
    assert_eq!(output.ok(), "7 8 9 dumb /home/ann /tmp\n");
    assert_eq!(oci.call(&["exec", "-t", "c", "tty"]).ok(), "/dev/pts/0\r\n");
    let with_fds = format!("{OCI} --root state exec --preserve-fds 1 c payload fds");
    assert_eq!(
        oci.shell(&format!("{with_fds} 3</dev/null 4</dev/null"))
            .ok(),
        "0 1 2 3\n"
    );
    oci.shell(&with_fds).fails(255, "descriptor 3");
    oci.call(&["exec", "c", "nothing"])
        .fails(255, "executable file not found");
    oci.call(&["exec", "--cgroup", "..", "c", "true"])
        .fails(255, "not a sub cgroup path");
    oci.call(&["kill", "c", "9"]).ok();
    oci.await_stop("c");
    oci.call(&["exec", "c", "true"])
        .fails(255, "cannot exec in a stopped container");
    oci.remove("c");
}

#[test]
fn an_exec_follows_a_first_process_that_has_moved_to_a_leaf_on_v2() {
    let oci = Runtime::new();
    let pid = oci.sleeper("c", json!({}));
    let move_down = format!(
        "mkdir leaf other; echo {pid} >leaf/cgroup.procs; echo +pids >cgroup.subtree_control"
    );
    oci.shell(&format!(
        "set -e; cd /sys/fs/cgroup{}/c; {move_down}",
        oci.cgroup_parent
    ))
    .ok();
    assert_eq!(
        oci.call(&["exec", "c", "cat", "/proc/self/cgroup"]).ok(),
        "0::/leaf\n"
    );
    let named = oci.call(&["exec", "--cgroup", "other", "c", "cat", "/proc/self/cgroup"]);
    assert_eq!(named.ok(), "0::/other\n");
    oci.remove("c");
}
