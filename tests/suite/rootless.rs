//! Sortie in the hands of a user who is not root.

use std::{fs, os::unix::fs::MetadataExt};

use crate::harness::*;

const USER: u32 = 4321;

/// A rig whose scratch folder is the user's home, with a sortie that the user can reach.
fn home() -> Rig {
    let mut rig = Rig::new();
    rig.write("bin/sortie", "");
    rig.shell(&format!(
        "mount --bind {SORTIE} bin/sortie; chown {USER}:{USER} ."
    ))
    .ok();
    rig.dir = rig.path(".local/state/sortie");
    rig
}

/// Runs `script` as the user, after `setup` as root in the same process.
fn shell_after(rig: &Rig, setup: &str, script: &str) -> Output {
    let (home, file) = (&rig.root, rig.write("script", script));
    rig.shell(&format!(
        "{setup}
         exec setpriv --reuid {USER} --regid {USER} --clear-groups \
             env -i HOME={home} PATH={home}/bin:/usr/bin:/bin bash -e {file}"
    ))
}

fn shell(rig: &Rig, script: &str) -> Output {
    shell_after(rig, "", script)
}

macro_rules! needs_user_namespaces {
    ($rig:expr) => {
        if shell($rig, "unshare --map-root-user --mount true").code != 0 {
            skip!("this host gives users no user namespaces");
        }
    };
}

#[test]
fn run_works_with_no_setup_as_any_user_inside() {
    let rig = home();
    needs_user_namespaces!(&rig);
    assert_eq!(shell(&rig, "sortie run echo hello").ok(), "hello\n");
    let script = "sortie run id -u; sortie run -u 7:8 sh -c 'touch a /tmp/a; id -u; id -g'
        echo piped | sortie run --network host cat";
    assert_eq!(shell(&rig, script).ok(), "0\n7\n8\npiped\n");
    shell(&rig, "sortie run sh -c 'exit 3'").exits(3);
    shell(&rig, "sortie run --timeout 100ms sleep 1000").exits(124);
}

#[test]
fn files_go_into_and_out_of_the_containers_own_tree() {
    let rig = home();
    needs_user_namespaces!(&rig);
    let spec = json!({
        "command": ["sh", "-c", "tr a b </tmp/d/in >/tmp/out"],
        "files": [{"path": "/tmp/d/in", "text": "a"}],
        "collect": [{"path": "/tmp/out", "to": "out"}],
    });
    rig.write("jobs", spec.to_string());
    assert_eq!(shell(&rig, "sortie batch jobs >&2; cat out").ok(), "b");
}

#[test]
fn batch_keeps_results_that_the_user_owns_and_can_remove() {
    let rig = home();
    needs_user_namespaces!(&rig);
    let script = "mkdir -p shut/in /tmp/shut/in; touch made; chmod 0 shut /tmp/shut; uname -n";
    let ids: Vec<_> = (0..rounds(20, 3))
        .map(|number| format!("job-{number}"))
        .collect();
    let specs: Vec<_> = ids
        .iter()
        .map(|id| json!({"id": id, "command": ["sh", "-ec", script]}))
        .collect();
    let output = shell(
        &rig,
        &format!("sortie batch -j 4 {}", rig.batch_file(&specs)),
    );
    let statuses = output.exits(0).json_lines();
    assert_eq!(statuses.len(), ids.len());
    for status in &statuses {
        assert_has(status, json!({"state": "finished", "error": null}));
        assert_eq!(log(status, "stdout").trim(), status["id"]);
        let made = format!("{}/made", status["sandbox_path"].as_str().unwrap());
        assert_eq!(fs::metadata(made).unwrap().uid(), USER);
    }
    shell(&rig, &format!("sortie rm {}", ids.join(" "))).ok();
    assert_eq!(rig.shell("find .local -name shut").ok(), "");
}

#[test]
fn the_members_of_a_pod_share_its_one_user() {
    let rig = home();
    needs_user_namespaces!(&rig);
    let child =
        |id, user| json!({"id": id, "parent": "pod", "user": user, "command": ["id", "-u"]});
    let pod = json!({"id": "pod", "pod": true, "user": "7"});
    let file = rig.batch_file(&[pod, child("same", "7"), child("other", "8")]);
    let statuses = shell(&rig, &format!("sortie batch {file}")).json_lines();
    let of = |id| statuses.iter().find(|status| status["id"] == id).unwrap();
    assert_eq!(log(of("same"), "stdout"), "7\n");
    let message = of("other")["error"]["message"].as_str().unwrap();
    assert!(message.contains("a pod has one user"), "{message}");
}

#[test]
fn a_server_runs_commands_in_a_container_that_has_no_root() {
    let rig = home();
    needs_user_namespaces!(&rig);
    let script = "sortie serve & trap 'sortie shutdown' EXIT
        until sortie launch --id job -u 7:7 --stop-grace 0 sleep 1000; do sleep 0.05; done
        sortie exec job id -u";
    assert_eq!(shell(&rig, script).ok(), "job\n7\n");
}

#[test]
fn a_rootfs_is_writable_inside() {
    let rig = home();
    needs_user_namespaces!(&rig);
    rig.shell(&format!("chown -hR {USER}:{USER} {}", rig.rootfs()))
        .ok();
    let script = "sortie run --rootfs rootfs sh -ec 'rm /bin/vi; echo new >/bin/a; cat /bin/a'";
    assert_eq!(shell(&rig, script).ok(), "new\n");
    assert_eq!(rig.shell("ls rootfs/bin | grep -xE 'vi|a'").ok(), "vi\n");
}

#[test]
fn the_users_own_files_are_as_hidden_as_roots() {
    let rig = home();
    needs_user_namespaces!(&rig);
    let script = "sortie run sh -c \"ls -d $HOME; touch /usr/a; umount /proc/sys\" 2>&1 | wc -l
        sortie run sh -c 'echo /proc/[0-9]*'";
    assert_eq!(shell(&rig, script).ok(), "3\n/proc/1 /proc/2\n");
}

#[test]
fn what_needs_privilege_is_refused_and_never_dropped() {
    let rig = home();
    needs_user_namespaces!(&rig);
    for (flags, words) in [
        ("-m 64m", "cgroup"),
        ("--pids-limit 10", "cgroup"),
        ("--network bridge", "root"),
        ("--userns 0:100000:65536", "only root can map"),
    ] {
        shell(&rig, &format!("sortie run {flags} true")).fails(125, words);
    }
}

#[test]
fn limits_hold_in_a_delegated_cgroup_on_v2() {
    let rig = home();
    needs_user_namespaces!(&rig);
    let cgroup = format!("/sys/fs/cgroup{}", rig.cgroup_parent);
    let setup = format!(
        "echo +memory +pids >{cgroup}/cgroup.subtree_control
         mkdir {cgroup}/user; chown -R {USER} {cgroup}/user; echo $$ >{cgroup}/user/cgroup.procs"
    );
    let script =
        "exec sortie run -m 15m --status-file status dd if=/dev/zero of=/dev/null bs=40M count=1";
    shell_after(&rig, &setup, script).exits(137);
    let status = serde_json::from_slice(&fs::read(rig.path("status")).unwrap()).unwrap();
    assert_has(&status, json!({"outcome": "out_of_memory"}));
    rig.shell(&format!(
        "find {cgroup}/user -maxdepth 1 -depth -type d -delete"
    ))
    .ok();
}
