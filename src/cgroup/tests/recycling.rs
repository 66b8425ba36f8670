use serde_json::json;

use super::*;
use crate::cgroup::{Controller, pool::REST};

/// A v2 host that cannot reset a peak still recycles where there is no memory controller.
fn with_recycling_tree(test: impl AsyncFnOnce(&Tree)) {
    with_tree(async |outer| {
        if outer.parent().can_recycle() {
            return test(outer).await;
        }
        let mut hierarchies = outer.parent().hierarchies.to_vec();
        hierarchies[0].controllers.remove(&Controller::Memory);
        let name = format!("tree-{:08x}", fastrand::u32(..));
        let tree = Tree::new(&Parent::new(hierarchies), &name, true);
        test(&tree).await;
        tree.remove(TIMEOUT).await.unwrap();
    });
}

/// Releases `used`, and makes the next cgroup with the same limits once that could be the same.
async fn successor(tree: &Tree, used: Cgroup) -> Cgroup {
    let resources = Resources::clone(&used.resources);
    used.destroy(TIMEOUT).await.unwrap();
    drop(used);
    sleep(REST).await;
    let next = tree.reserve(resources, true);
    next.create().await.unwrap();
    next
}

#[test]
fn a_recycled_cgroup_reports_only_its_new_containers_usage() {
    with_recycling_tree(async |tree| {
        let mut cgroup = create(tree, json!({"pids": 9})).await;
        let mut before = cgroup.usage().await;
        // One that is still charged too much is rightly not used again.
        while !cgroup.recycled() {
            run(&cgroup, &hog(32)).await;
            before = cgroup.usage().await;
            cgroup = successor(tree, cgroup).await;
        }
        let recovered = tree.open(&serde_json::from_value(json!(cgroup.lease())).unwrap());
        for usage in [cgroup.usage().await, recovered.usage().await] {
            assert_eq!(usage.cpu_time, Some(Duration::ZERO), "after {before:?}");
            assert!(
                usage.peak_memory_bytes <= Some(MIB),
                "{usage:?} after {before:?}"
            );
        }
        assert_eq!(cgroup.number(Controller::Pids, "pids.max").await, Some(9));
        run(&cgroup, &hog(8)).await;
        if tree.parent().has(Controller::Memory) {
            let peak = cgroup.usage().await.peak_memory_bytes.unwrap();
            assert!((8 * MIB..24 * MIB).contains(&peak), "{peak}");
        }
    });
}

#[test]
fn a_spare_goes_only_to_the_same_kinds_of_limit_and_only_once_its_owner_lets_go() {
    with_recycling_tree(async |tree| {
        let reserve =
            |pids: u64, reusable| tree.reserve(resources(json!({"pids": pids})), reusable);
        let first = create(tree, json!({"pids": 9})).await;
        first.release().await.unwrap();
        sleep(REST).await;
        assert!(!reserve(9, true).recycled());
        let lease = first.lease();
        drop(first);
        sleep(REST).await;
        assert!(
            !tree
                .reserve(resources(json!({"pids": 9, "cpus": 1})), true)
                .recycled()
        );
        assert!(!reserve(9, false).recycled());
        assert_eq!(reserve(9, true).lease().name, lease.name);
    });
}

#[test]
fn a_recycled_cgroup_gets_higher_and_lower_limits() {
    with_recycling_tree(async |tree| {
        let has_memory = tree.parent().has(Controller::Memory);
        for (round, amount) in [20, 90, 10].into_iter().enumerate() {
            let limits = json!({"pids": amount, "memory": has_memory.then_some(amount << 20)});
            let cgroup = tree.reserve(resources(limits), true);
            cgroup.create().await.unwrap();
            assert_eq!(cgroup.recycled(), round > 0);
            assert_eq!(
                cgroup.number(Controller::Pids, "pids.max").await,
                Some(amount)
            );
            let files: &[_] = match cgroup.is_v2(Controller::Memory) {
                true => &["memory.max"],
                false => &["memory.limit_in_bytes", "memory.memsw.limit_in_bytes"],
            };
            for file in files.iter().filter(|_| has_memory) {
                assert_eq!(
                    cgroup.number(Controller::Memory, file).await,
                    Some(amount << 20)
                );
            }
            cgroup.release().await.unwrap();
            drop(cgroup);
            sleep(REST).await;
        }
    });
}

#[test]
fn a_cgroup_that_something_happened_to_is_not_recycled() {
    with_recycling_tree(async |tree| {
        let mut events = vec![
            "update", "pause", "child", "process", "folder", "fork", "quota",
        ];
        if tree.parent().has(Controller::Memory) {
            events.extend(["oom", "shared memory"]);
        }
        let file = format!("/dev/shm/sortie-test-{:08x}", fastrand::u32(..));
        for event in events {
            let limits = match event {
                "oom" => json!({"memory": "16m"}),
                "fork" => json!({"pids": 1}),
                "quota" => json!({"cpus": 0.1}),
                _ => json!({}),
            };
            let used = create(tree, limits).await;
            match event {
                "update" => used.apply(&resources(json!({"pids": 5}))).await.unwrap(),
                "pause" => used.freeze().await.unwrap(),
                "child" => create_within(tree, &used, json!({}))
                    .await
                    .release()
                    .await
                    .unwrap(),
                "process" => _ = occupy(&used).await,
                "folder" => std::fs::create_dir(used.directories()[0].1.join("other")).unwrap(),
                "fork" => _ = run(&used, "true & wait").await,
                "quota" => _ = run(&used, &hog(100)).await,
                "oom" => _ = run(&used, &hog(40)).await,
                _ => _ = run(&used, &format!("exec head -c 4M /dev/zero >{file}")).await,
            }
            let next = successor(tree, used).await;
            let _ = std::fs::remove_file(&file);
            assert!(!next.recycled(), "after {event}");
            assert_eq!(run(&next, "echo works").await.stdout, b"works\n");
            next.reuse.spoil();
            next.destroy(TIMEOUT).await.unwrap();
        }
    });
}

#[test]
fn spares_expire() {
    with_recycling_tree(async |tree| {
        create(tree, json!({})).await.release().await.unwrap();
        assert_eq!(tree.list().len(), 1);
        assert!(tree.strays([]).is_empty());
        until(async || tree.list().is_empty()).await;
    });
}
