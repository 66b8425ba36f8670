//! Under a real systemd, from a cgroup that has other processes, as in a login shell.

use std::fs;

use crate::harness::*;

/// Runs as PID 1. It gives systemd a bus and a manager for user 65534, and nothing else to start.
const BOOT: &str = r#"set -e
umount /sys/fs/cgroup; mount -t cgroup2 cgroup2 /sys/fs/cgroup; mount -t tmpfs -o mode=755 run /run
unit() { printf '%s\n' '[Unit]' DefaultDependencies=no "${@:2}" | install -Dm644 /dev/stdin "/run/systemd/$1"; }
unit system/test.target 'Wants=dbus.socket dbus.service'
unit system/dbus.socket.d/bare.conf
unit system/dbus.service.d/bare.conf
unit system/user@.service After=dbus.service '[Service]' Type=notify User=%i Delegate=yes \
    Slice=user-%i.slice RuntimeDirectory=user/%i Environment=XDG_RUNTIME_DIR=/run/user/%i \
    'ExecStart=/lib/systemd/systemd --user --unit=test.target'
unit user/test.target 'Wants=dbus.socket dbus.service'
unit user/dbus.socket '[Socket]' ListenStream=%t/bus
unit user/dbus.service After=dbus.socket '[Service]' \
    'ExecStart=/usr/bin/dbus-daemon --session --address=systemd: --nofork --systemd-activation'
exec env -i container=test /lib/systemd/systemd --unit=test.target
"#;

/// A systemd in namespaces of its own, whose root cgroup is the rig's cgroup parent.
pub struct Systemd<'a> {
    rig: &'a Rig,
    _launcher: Process,
    pid: String,
}

impl<'a> Systemd<'a> {
    pub fn boot(rig: &'a Rig) -> Self {
        let root = rig.cgroup_folders().remove(0);
        let enter = format!(
            "echo $$ >{}/cgroup.procs; exec unshare -C bash boot",
            root.display()
        );
        rig.write("boot", BOOT);
        let namespaces = [
            "--pid",
            "--kill-child",
            "--mount-proc",
            "bash",
            "-c",
            &enter,
        ];
        let launcher = rig.command("unshare").args(namespaces).start();
        let pid = wait_for("systemd's bus", || {
            let pids = fs::read_to_string(root.join("init.scope/cgroup.procs")).ok()?;
            let pid = pids.lines().next()?.to_owned();
            let bus = format!("/proc/{pid}/root/run/dbus/system_bus_socket");
            fs::exists(bus).ok()?.then_some(pid)
        });
        Self {
            rig,
            _launcher: launcher,
            pid,
        }
    }

    /// Runs a script in a scope that is not delegated and that its shell stays in.
    #[track_caller]
    pub fn session(&self, script: &str) -> Output {
        let (programs, _) = SORTIE.rsplit_once('/').unwrap();
        let script = format!(
            "cd {}; PATH={programs}:$PATH\n{script}\nexit",
            self.rig.root
        );
        let file = self.rig.write("session", script);
        let enter = format!(
            "echo $$ >{}/init.scope/cgroup.procs
             exec nsenter -t {} -p -m -C systemd-run -q --scope --slice=login.slice bash {file}",
            self.rig.cgroup_folders()[0].display(),
            self.pid
        );
        let mut shell = self.rig.command("bash");
        shell
            .env_remove("SORTIE_CGROUP_PARENT")
            .args(["-c", &enter])
            .finish()
    }

    #[track_caller]
    fn assert_limit_holds(&self, sortie: &str) {
        let hog = "dd if=/dev/zero of=/dev/null bs=100M count=1";
        let script =
            format!("rm -f out/status; {sortie} run -m 64m --status-file out/status {hog}");
        self.session(&script).exits(137);
        let status = fs::read(self.rig.path("out/status")).unwrap();
        let oom = json!({"scope": "container", "limit_bytes": 64 << 20});
        assert_has(
            &serde_json::from_slice(&status).unwrap(),
            json!({"oom": oom}),
        );
    }

    fn assert_oci_runs_in_a_scope(&self) {
        let job = "exec dd if=/dev/zero of=/dev/null bs=100M count=1";
        let bundle = self.rig.bundle(&["sh", "-c", job], |config| {
            config["linux"]["cgroupsPath"] = json!("jobs.slice:sortie:7");
        });
        let script = format!(
            "oci() {{ sortie-oci --systemd-cgroup --root out/oci \"$@\"; }}
             systemd-run -q --scope -u sortie-7 -p RuntimeMaxSec=1ms sleep 600
             until systemctl -q is-failed sortie-7.scope; do sleep 0.1; done
             oci create -b {bundle} --pid-file out/pid job && cat /proc/$(<out/pid)/cgroup
             systemctl show -p DefaultDependencies sortie-7.scope
             oci delete -f job; oci run -b {bundle} job"
        );
        let expected = "0::/jobs.slice/sortie-7.scope/container\nDefaultDependencies=no\n";
        assert_eq!(self.session(&script).exits(137).stdout, expected);
    }

    /// Waits until no cgroup has one of sortie's names.
    #[track_caller]
    fn assert_clean(&self) {
        let is_ours = |name: &str| name.starts_with("sortie") || name.starts_with("arena");
        wait_until("the end of sortie's scopes", || {
            let cgroups = self.rig.cgroups();
            !cgroups
                .iter()
                .any(|it| is_ours(it.file_name().unwrap().to_str().unwrap()))
        });
    }
}

impl Drop for Systemd<'_> {
    fn drop(&mut self) {
        let _ = fs::write(self.rig.cgroup_folders()[0].join("cgroup.kill"), "1");
        wait_until("the end of systemd", || {
            self.rig
                .cgroups()
                .iter()
                .all(|cgroup| fs::remove_dir(cgroup).is_ok())
        });
    }
}

/// One test, because a boot takes a while.
#[test]
fn limits_hold_from_a_login_shell_in_guest() {
    needs!("/lib/systemd/systemd", "dbus-daemon", "busctl");
    let rig = Rig::new();
    rig.shell(&format!("mkdir -m 777 out; cp {SORTIE} out"))
        .ok();
    let systemd = Systemd::boot(&rig);

    systemd.assert_limit_holds("sortie");

    let host_view = "sortie run sh -c 'echo ready; sleep 60' >out/log &
        until [ -s out/log ]; do sleep 0.1; done; cat /proc/$!/cgroup; kill $!; wait";
    let cgroup = systemd.session(host_view).stdout;
    assert!(cgroup.starts_with("0::/login.slice/sortie-"), "{cgroup}");

    let arena = concat!(env!("CARGO_MANIFEST_DIR"), "/scripts/arena");
    systemd.assert_limit_holds(&format!("{arena} sortie"));

    systemd.session("systemctl start user@65534").ok();
    systemd.assert_limit_holds(
        "setpriv --reuid 65534 --regid 65534 --clear-groups \
         env XDG_RUNTIME_DIR=/run/user/65534 SORTIE_DIR=$PWD/out/dir out/sortie",
    );
    systemd.assert_oci_runs_in_a_scope();
    systemd.assert_clean();
}
