//! `sortie-oci` as the runtime of Debian's Podman, containerd and Slurm.

use std::process::Command;

use crate::{
    harness::*,
    oci::{OCI, Runtime},
};

const FILL_MEMORY: [&str; 3] = ["payload", "alloc", "64"];

/// Keeps what these programs write in fixed places within the test.
pub fn hide_the_hosts_state(rig: &Rig) {
    for folder in ["/run", "/var/lib", "/dev/shm"] {
        rig.tmpfs(folder, "");
    }
}

/// They leave the cgroups that they made above those of their containers.
pub fn remove_cgroups(rig: &Rig) {
    wait_until("empty cgroups", || {
        rig.cgroups()
            .iter()
            .all(|it| std::fs::remove_dir(it).is_ok())
    });
}

/// Runs a command on a terminal of its own.
fn on_terminal(rig: &Rig, command: &Command) -> Output {
    let words = std::iter::once(command.get_program()).chain(command.get_args());
    let line = shlex::try_join(words.map(|word| word.to_str().unwrap())).unwrap();
    rig.command("script")
        .args(["-qec", &line, "/dev/null"])
        .finish()
}

#[test]
fn podman_runs_execs_pauses_stops_and_removes() {
    needs!("podman");
    let rig = Rig::new();
    hide_the_hosts_state(&rig);
    let rootfs = rig.rootfs();
    let podman = |args: &[&str]| {
        let mut podman = rig.command("podman");
        podman.args([
            "--runtime",
            OCI,
            "--root",
            "/run/podman",
            "--cgroup-manager",
            "cgroupfs",
        ]);
        podman
            .args([
                "--events-backend",
                "none",
                "--network-config-dir",
                "/run/networks",
            ])
            .args(args)
            .finish()
    };
    let run = |flags: &[&str], command: &[&str]| {
        let usual = [
            "run",
            "--network",
            "none",
            "--cgroup-parent",
            &rig.cgroup_parent,
        ];
        // Podman's own are above what a host without CAP_SYS_RESOURCE can grant.
        let ulimits = [
            "--ulimit",
            "nofile=1024:1024",
            "--ulimit",
            "nproc=1024:1024",
        ];
        podman(&[&usual[..], &ulimits, flags, &["--rootfs", &rootfs], command].concat())
    };
    let script = "tty; touch /tmp/a; grep Seccomp: /proc/self/status; exit 3";
    let seen = run(&["--rm", "-t", "--read-only"], &["sh", "-c", script]);
    assert_eq!(seen.exits(3).stdout, "/dev/pts/0\r\nSeccomp:\t2\r\n");
    run(&["--rm"], &["nothing"]).exits(127);
    run(&["--rm", "-m", "16m", "--memory-swap", "16m"], &FILL_MEMORY).exits(137);

    let script = "trap 'exit 9' TERM; touch /ready; sleep 600 & wait";
    run(&["-d", "--name", "c"], &["sh", "-c", script]).ok();
    wait_until("the trap", || {
        std::fs::exists(rig.path("rootfs/ready")).unwrap()
    });
    assert_eq!(
        podman(&["exec", "-t", "-u", "7", "c", "sh", "-c", "id -u; tty"]).ok(),
        "7\r\n/dev/pts/0\r\n"
    );
    let state = || {
        podman(&[
            "inspect",
            "-f",
            "{{.State.Status}} {{.State.ExitCode}}",
            "c",
        ])
        .ok()
    };
    podman(&["pause", "c"]).ok();
    assert_eq!(state(), "paused 0\n");
    podman(&["unpause", "c"]).ok();
    podman(&["stop", "c"]).ok();
    assert_eq!(state(), "exited 9\n");
    podman(&["rm", "c"]).ok();
    assert_eq!(rig.command(OCI).args(["list", "-q"]).finish().ok(), "");
    remove_cgroups(&rig);
}

#[test]
fn containerd_runs_execs_pauses_stops_and_removes() {
    needs!("containerd", "ctr", "script");
    let rig = Rig::new();
    hide_the_hosts_state(&rig);
    let plugins = r#"["io.containerd.grpc.v1.cri", "io.containerd.internal.v1.opt"]"#;
    let config = rig.write(
        "config.toml",
        format!("version = 2\ndisabled_plugins = {plugins}\n"),
    );
    let _daemon = rig.command("containerd").args(["-c", &config]).start();
    let command = |args: &[&str]| {
        let mut ctr = rig.command("ctr");
        ctr.args(args);
        ctr
    };
    let ctr = |args: &[&str]| command(args).finish();
    wait_until("containerd", || {
        std::fs::exists("/run/containerd/containerd.sock").unwrap()
    });
    ctr(&["version"]).ok();
    let events = command(&["events"]).start();
    let rootfs = rig.rootfs();
    let run = |id: &str, flags: &[&str], words: &[&str]| {
        let cgroup = format!("{}/{id}", rig.cgroup_parent);
        let usual = ["run", "--rootfs", "--runc-binary", OCI, "--cgroup", &cgroup];
        command(&[&usual[..], flags, &[&rootfs, id], words].concat())
    };
    let seen = on_terminal(
        &rig,
        &run("a", &["--rm", "-t"], &["sh", "-c", "tty; exit 3"]),
    );
    assert!(seen.exits(3).stdout.contains("/dev/pts/0"), "{seen:?}");

    run("c", &["-d"], &["sleep", "600"]).finish().ok();
    assert_eq!(
        ctr(&["task", "exec", "--exec-id", "e", "c", "cat", "/proc/1/comm"]).ok(),
        "sleep\n"
    );
    ctr(&["task", "pause", "c"]).ok();
    assert!(ctr(&["task", "ls"]).ok().contains("PAUSED"));
    ctr(&["task", "resume", "c"]).ok();
    ctr(&["task", "kill", "-s", "KILL", "c"]).ok();
    wait_until("the end", || ctr(&["task", "ls"]).ok().contains("STOPPED"));
    ctr(&["task", "rm", "c"]).ok();
    ctr(&["container", "rm", "c"]).ok();

    // The victim is a child, so the container is still there when the event is read.
    let script = format!("{}; exec sleep 600", FILL_MEMORY.join(" "));
    run(
        "o",
        &["-d", "--memory-limit", "16777216"],
        &["sh", "-c", &script],
    )
    .finish()
    .ok();
    events.wait_for_stdout(r#"/tasks/oom {"container_id":"o"}"#);
    ctr(&["task", "rm", "--force", "o"]).ok();
    remove_cgroups(&rig);
}

#[test]
fn slurm_runs_and_cancels_a_step_in_a_container() {
    let rig = Runtime::new();
    hide_the_hosts_state(&rig);
    let config = rig.write("slurm/slurm.conf", "ClusterName=test\nSlurmctldHost=localhost(127.0.0.1)\nSlurmUser=root\n\
        StateSaveLocation=/run/slurm/state\nSlurmdSpoolDir=/run/slurm/spool\n\
        ProctrackType=proctrack/linuxproc\nMailProg=/bin/true\n\
        NodeName=n1 NodeHostname=localhost NodeAddr=127.0.0.1 CPUs=1\nPartitionName=p Nodes=n1 Default=YES\n");
    let id = "%n.%u.%j.%s.%t";
    rig.write(
        "slurm/oci.conf",
        format!(
            "RunTimeRun=\"exec {OCI} run {id} -b %b\"\nRunTimeQuery=\"{OCI} state {id}\"\n\
        RunTimeKill=\"{OCI} kill -a {id}\"\nRunTimeDelete=\"{OCI} delete --force {id}\"\n"
        ),
    );
    let slurm = |line: &str| {
        rig.command("sh")
            .args(["-c", &format!("exec {line}")])
            .env("SLURM_CONF", &config)
            .start()
    };
    rig.shell("mkdir -p /run/munge /run/slurm/state /run/slurm/spool; ip address add 127.0.0.2/8 dev lo; mungekey -k /run/key").ok();
    let _munge =
        slurm("munged -F --force --key-file /run/key --seed-file /run/seed --log-file /run/log");
    wait_until("munge", || slurm("munge -n").finish().code == 0);
    let _daemons = ["slurmctld -D", "slurmd -D -N n1"].map(slurm);
    wait_until("the node", || {
        slurm("sinfo -h -o %T").finish().stdout == "idle\n"
    });

    let bundle = rig.bundle("b", "", json!({}));
    // Slurm takes the root from there, whatever config.json says.
    std::os::unix::fs::symlink(rig.rootfs(), rig.path("b/rootfs")).unwrap();
    let step = |script: &str| slurm(&format!("srun --container {bundle} /bin/sh -c '{script}'"));
    assert_eq!(
        step("/bin/hostname; exit 3").finish().exits(3).stdout,
        "sortie\n"
    );
    let long = step("trap \"exit 9\" TERM; echo ready; while :; do /bin/sleep 1; done");
    long.wait_for_stdout("ready");
    slurm("scancel --user root").finish().ok();
    long.finish().exits(9);
    wait_until("the deletion", || {
        rig.command(OCI)
            .args(["list", "-q"])
            .finish()
            .ok()
            .is_empty()
    });
}
