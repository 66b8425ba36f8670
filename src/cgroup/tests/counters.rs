//! Control files that only newer kernels, or hosts with swap, have.

use std::fs;

use serde_json::json;

use super::*;
use crate::cgroup::{Controller, parent::Hierarchy};

/// A v2 tree of plain files, and a way to set one.
fn with_files(controller: Controller, test: impl AsyncFnOnce(&Tree, &dyn Fn(&str, &str))) {
    let folder = tempfile::tempdir().unwrap();
    let parent = Parent::new(vec![Hierarchy {
        unified: true,
        controllers: [controller].into(),
        mount: folder.path().into(),
        top: folder.path().into(),
        path: folder.path().into(),
        pinned: false,
    }]);
    let set = |name: &str, text: &str| {
        let path = folder.path().join("tree").join(name);
        fs::create_dir_all(path.parent().unwrap()).unwrap();
        fs::write(path, text).unwrap();
    };
    ring::block_on(test(&Tree::new(&parent, "tree", true), &set)).unwrap();
}

fn open(tree: &Tree, lease: Value) -> Cgroup {
    tree.open(&serde_json::from_value(lease).unwrap())
}

#[test]
fn a_refused_fork_is_found_where_linux_6_11_counts_it() {
    with_files(Controller::Pids, async |tree, set| {
        let pod = open(tree, json!({"name": "c1"}));
        let child = open(tree, json!({"name": "c1/c2", "pod_refusals_before": 0}));
        let later = open(tree, json!({"name": "c1/c3", "pod_refusals_before": 1}));
        // The pod's sum and its own count, the child's count, and who has met a limit.
        let cases = [
            ([0, 0, 0], [false, false, false]),
            ([1, 0, 1], [false, true, false]),
            ([1, 1, 0], [true, true, false]),
        ];
        for ([sum, own, childs], expected) in cases {
            set("c1/pids.events", &format!("max {sum}\n"));
            set("c1/pids.events.local", &format!("max {own}\n"));
            set("c1/c2/pids.events.local", &format!("max {childs}\n"));
            set("c1/c3/pids.events.local", "max 0\n");
            for (cgroup, expected) in [&pod, &child, &later].into_iter().zip(expected) {
                let hit = cgroup.usage().await.hit_pids_limit;
                assert_eq!(hit, expected, "{} at {sum} {own} {childs}", cgroup.name);
            }
        }
    });
}

#[test]
fn a_v2_cgroup_that_has_pages_in_swap_is_not_discharged() {
    with_files(Controller::Memory, async |tree, set| {
        let cgroup = open(tree, json!({"name": "c1"}));
        set("c1/memory.current", "4096\n");
        set("c1/memory.stat", "shmem 0\n");
        assert!(cgroup.is_discharged().await);
        set("c1/memory.swap.current", "4096\n");
        assert!(!cgroup.is_discharged().await);
    });
}
