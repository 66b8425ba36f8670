use std::{fs, path::PathBuf};

use serde_json::json;

use super::*;
use crate::{
    cgroup::{Controller, Handle, Mode, file},
    spec::{
        Exit, OomScope,
        resources::{Bound, DeviceKind, DeviceRule},
    },
};

const KILLED: Exit = Exit::Signal(9);

fn directory(cgroup: &Cgroup, controller: Controller) -> PathBuf {
    cgroup.directory(cgroup.parent.hierarchy(controller).unwrap())
}

async fn memory_limit(cgroup: &Cgroup) -> Option<u64> {
    let v1 = cgroup
        .number(Controller::Memory, "memory.memsw.limit_in_bytes")
        .await;
    v1.or(cgroup.number(Controller::Memory, "memory.max").await)
}

#[test]
fn a_plain_container_joins_few_hierarchies_and_reports_its_usage() {
    with_tree(async |tree| {
        let cgroup = create(tree, json!({})).await;
        for lazy in [Controller::Freezer, Controller::Cpuset, Controller::Devices] {
            assert_eq!(
                directory(&cgroup, lazy).exists(),
                tree.parent().mode() == Mode::V2
            );
        }
        assert_eq!(run(&cgroup, &hog(8)).await.exit, Exit::Code(0));
        let usage = cgroup.usage().await;
        assert!(usage.cpu_time > Some(Duration::ZERO), "{usage:?}");
        assert!(usage.peak_memory_bytes >= Some(8 * MIB), "{usage:?}");
        assert!(!usage.hit_pids_limit);
        assert_eq!(cgroup.oom().await, None);
    });
}

#[test]
fn an_oom_kill_is_seen_by_a_watcher_and_by_a_later_engine() {
    with_tree(async |tree| {
        let cgroup = create(tree, json!({"memory": "15m"})).await;
        let script = hog(40);
        let (watched, output) = tokio::join!(cgroup.watch_oom(), run(&cgroup, &script));
        assert_eq!(output.exit, KILLED);
        let recovered = tree.open(&cgroup.lease());
        for report in [watched, recovered.oom().await.unwrap()] {
            assert_eq!((report.scope, report.kills), (OomScope::Container, 1));
            assert_eq!(report.limit_bytes, Some(15 * MIB));
            assert!(report.peak_bytes > Some(14 * MIB), "{report:?}");
            assert!(report.memory_stat.contains_key("pgfault"), "{report:?}");
        }
    });
}

#[test]
fn a_child_that_is_refused_a_fork_at_its_pods_limit_says_so() {
    with_tree(async |tree| {
        let pod = create(tree, json!({"pids": 2})).await;
        let _first = occupy(&pod).await;
        let child = create_within(tree, &pod, json!({"pids": 9})).await;
        run(&child, "true & wait").await;
        assert!(child.usage().await.hit_pids_limit);
        let later = create_within(tree, &pod, json!({"pids": 9})).await;
        assert!(!later.usage().await.hit_pids_limit);
    });
}

#[test]
fn a_cgroup_that_was_killed_before_it_was_found_takes_processes() {
    with_tree(async |tree| {
        let earlier = create(tree, json!({})).await;
        let process = occupy(&earlier).await;
        earlier.kill().await.unwrap();
        assert_eq!(process.await.unwrap().exit, KILLED);
        let found = tree.open(&earlier.lease());
        found.create().await.unwrap();
        assert!(found.placement().unwrap().unified.is_none());
        let cgroups = String::from_utf8(run(&found, "cat /proc/self/cgroup").await.stdout);
        assert!(cgroups.unwrap().contains(&format!("/{}\n", found.name)));
    });
}

#[test]
fn a_child_killed_at_its_pods_limit_blames_the_pod() {
    with_tree(async |tree| {
        let pod = create(tree, json!({"memory": "20m"})).await;
        let first = occupy(&pod).await;
        let child = create_within(tree, &pod, json!({"memory": "200m"})).await;
        assert_eq!(run(&child, &hog(60)).await.exit, KILLED);
        let report = child.oom().await.unwrap();
        assert_eq!(
            (report.scope, report.limit_bytes),
            (OomScope::Parent, Some(20 * MIB))
        );
        assert_eq!(pod.oom().await, None);
        child.destroy(TIMEOUT).await.unwrap();

        assert_eq!(run(&pod, &hog(60)).await.exit, KILLED);
        let report = pod.oom().await.unwrap();
        assert_eq!((report.scope, report.kills), (OomScope::Container, 1));
        pod.destroy(TIMEOUT).await.unwrap();
        assert_eq!(first.await.unwrap().exit, KILLED);
    });
}

#[test]
fn pods_nest_32_deep() {
    with_tree(async |tree| {
        let mut chain = vec![create(tree, json!({})).await];
        for level in 0..32 {
            chain.push(create_within(tree, &chain[level], json!({"pids": 9})).await);
        }
        assert_eq!(run(&chain[32], "exit 3").await.exit, Exit::Code(3));
        let refusal = tree
            .reserve_within(&chain[32], resources(json!({})))
            .unwrap_err();
        assert!(refusal.message.contains("at most 32 deep"), "{refusal}");
        chain[0].destroy(TIMEOUT).await.unwrap();
        assert!(tree.list().is_empty());
    });
}

#[test]
fn memory_goes_up_and_down_and_a_failed_update_changes_nothing() {
    with_tree(async |tree| {
        let cgroup = create(tree, json!({"memory": "16m"})).await;
        for size in [64 * MIB, 8 * MIB, 32 * MIB] {
            cgroup
                .apply(&resources(json!({"memory": size})))
                .await
                .unwrap();
            assert_eq!(memory_limit(&cgroup).await, Some(size));
        }
        let change = resources(json!({"memory": "99m", "cpuset_cpus": "4000"}));
        let failure = cgroup.apply(&change).await.unwrap_err();
        assert!(failure.message.contains("limits.cpuset_cpus"), "{failure}");
        assert_eq!(memory_limit(&cgroup).await, Some(32 * MIB));
    });
}

#[test]
fn an_update_brings_a_running_pod_into_a_new_hierarchy() {
    with_tree(async |tree| {
        let pod = create(tree, json!({})).await;
        occupy(&pod).await;
        let child = create_within(tree, &pod, json!({})).await;
        occupy(&child).await;
        pod.apply(&resources(json!({"cpuset_cpus": "0"})))
            .await
            .unwrap();
        let pids = pod.pids().await.unwrap();
        assert_eq!(pids.len(), 2);
        for pid in pids {
            let status = fs::read_to_string(format!("/proc/{pid}/status")).unwrap();
            assert!(status.contains("Cpus_allowed_list:\t0\n"), "{status}");
        }
        let late = create_within(tree, &pod, json!({})).await;
        for cgroup in [&pod, &child, &late] {
            assert_eq!(run(cgroup, "nproc").await.stdout, b"1\n");
        }
    });
}

#[test]
fn a_frozen_container_uses_no_cpu_and_can_be_killed() {
    with_tree(async |tree| {
        let cgroup = create(tree, json!({})).await;
        let spinner = start(&cgroup, "while :; do :; done");
        until(async || cgroup.cpu_time().await > Some(Duration::from_millis(20))).await;
        cgroup.freeze().await.unwrap();
        assert!(cgroup.is_frozen().await);
        // The last time slice is counted a moment after the freeze.
        let stands_still = async || {
            let before = cgroup.cpu_time().await;
            sleep(Duration::from_millis(100)).await;
            cgroup.cpu_time().await == before
        };
        until(stands_still).await;
        let frozen_at = cgroup.cpu_time().await;
        cgroup.thaw().unwrap();
        until(async || cgroup.cpu_time().await > frozen_at).await;
        cgroup.freeze().await.unwrap();
        cgroup.kill().await.unwrap();
        assert_eq!(spinner.await.unwrap().exit, KILLED);
    });
}

#[test]
fn a_fork_bomb_without_a_pid_namespace_is_destroyed() {
    with_tree(async |tree| {
        let cgroup = create(tree, json!({"pids": 24})).await;
        let bomb = "exec perl -e 'alarm 100; while (1) { alarm 100 unless fork // 1 }'";
        let first = start(&cgroup, bomb);
        until(async || cgroup.usage().await.hit_pids_limit).await;
        cgroup.destroy(TIMEOUT).await.unwrap();
        assert_eq!(first.await.unwrap().exit, KILLED);
        assert!(tree.list().is_empty());
    });
}

#[test]
fn a_tree_that_was_deleted_comes_back_and_gone_means_done() {
    with_tree(async |tree| {
        let first = create(tree, json!({"memory": "20m"})).await;
        for (_, path) in first.directories() {
            fs::remove_dir(&path).unwrap();
            fs::remove_dir(path.parent().unwrap()).unwrap();
        }
        assert_eq!(first.usage().await.cpu_time, None);
        first.release().await.unwrap();
        first.release().await.unwrap();
        let second = create(tree, json!({"memory": "20m"})).await;
        assert_eq!(memory_limit(&second).await, Some(20 * MIB));
    });
}

#[test]
fn recovery_finds_strays_and_never_repeats_a_name() {
    with_tree(async |tree| {
        let recorded = create(tree, json!({})).await.lease();
        let helper = tree.reserve_for_helper();
        helper.create().await.unwrap();
        assert_eq!(helper.directories().len(), 1);
        let plugin = occupy(&helper).await;
        let never_made = tree.reserve(Resources::default(), true).lease();

        let top = helper.parent.paths().next().unwrap().file_name().unwrap();
        let again = Tree::new(tree.parent(), top.to_str().unwrap(), true);
        again.open(&never_made).release().await.unwrap();
        for stray in again.strays([&recorded, &never_made]) {
            stray.destroy(TIMEOUT).await.unwrap();
        }
        assert_eq!(plugin.await.unwrap().exit, KILLED);
        assert_eq!(again.list(), [recorded.name].into());
        assert_eq!(again.reserve(Resources::default(), true).lease().name, "c4");
    });
}

#[test]
fn the_last_device_rule_for_each_kind_of_access_wins() {
    let rule = |allow, minor, access: &str| DeviceRule {
        allow,
        kind: Some(DeviceKind::Char),
        major: Some(1),
        minor: Some(minor),
        read: access.contains('r'),
        write: access.contains('w'),
        mknod: access.contains('m'),
    };
    let everything = DeviceRule {
        kind: None,
        major: None,
        minor: None,
        ..rule(true, 0, "rwm")
    };
    let probe =
        "for d in null zero; do (: </dev/$d) && printf r; (: >/dev/$d) && printf w; printf .; done";
    let cases = [
        (vec![], ".."),
        (DeviceRule::standard().collect(), "rw.rw."),
        (vec![rule(true, 3, "r"), rule(true, 5, "w")], "r.w."),
        (vec![rule(true, 3, "rw"), rule(false, 3, "w")], "r.."),
        (vec![rule(false, 3, "rw"), rule(true, 3, "w")], "w.."),
        (
            vec![rule(false, 3, "rw"), everything, rule(false, 5, "r")],
            "rw.w.",
        ),
    ];
    with_tree(async |tree| {
        for (rules, expected) in cases {
            let devices = Some(rules.clone());
            let cgroup = tree.reserve(
                Resources {
                    devices,
                    ..Resources::default()
                },
                false,
            );
            cgroup.create().await.unwrap();
            let seen = String::from_utf8(run(&cgroup, probe).await.stdout).unwrap();
            assert_eq!(seen, expected, "{rules:?}");
        }
    });
}

#[test]
fn a_handle_makes_its_parents_and_is_opened_again_from_its_stored_form() {
    with_tree(async |tree| {
        let outer = create(tree, json!({})).await;
        let top = outer.parent.paths().next().unwrap().file_name().unwrap();
        let handle = Handle::at(&Path::new("/").join(top).join("pods/job"))
            .await
            .unwrap();
        handle.check_vacant().await.unwrap();
        let mut limits = resources(json!({"memory": "32m", "pids": 7, "cpus": 0.5}));
        limits.memory_and_swap = Some(Bound::At(48 * MIB));
        let cgroup = handle.create(&limits).await.unwrap();
        assert_eq!(cgroup.directories().len(), tree.parent().paths().count());

        let process = occupy(&cgroup).await;
        let handle: Handle = serde_json::from_value(json!(handle)).unwrap();
        let details = handle.open().details().await;
        assert_eq!(details["pids"], json!({"current": 1, "limit": 7}));
        assert_eq!(details["memory"]["usage"]["limit"], 32 * MIB);
        assert_eq!(details["memory"]["swap"]["limit"], 48 * MIB);
        assert!(
            handle
                .check_vacant()
                .await
                .unwrap_err()
                .message
                .contains("not empty")
        );
        handle.destroy(TIMEOUT).await.unwrap();
        assert_eq!(process.await.unwrap().exit, KILLED);
        assert_eq!(
            file::children(directory(&cgroup, Controller::Pids).parent().unwrap())
                .unwrap()
                .len(),
            0
        );
    });
}
