//! Control files that only newer kernels, or hosts with swap, have.

use std::fs;

use serde_json::json;

use super::*;
use crate::{cgroup::Controller, spec::Exit};

/// Linux 6.11 and later count a refusal in the cgroup that has the limit.
#[test]
fn a_refused_fork_is_charged_to_those_under_the_limit_on_6_12_in_guest() {
    with_tree(async |tree| {
        let has_hit = async |cgroup: &Cgroup| cgroup.usage().await.hit_pids_limit;
        let pod = create(tree, json!({"pids": 3})).await;
        let limited = create_within(tree, &pod, json!({"pids": 1})).await;
        let free = create_within(tree, &pod, json!({"pids": 9})).await;

        run(&limited, "true & wait").await;
        assert!(has_hit(&limited).await);
        assert!(!has_hit(&pod).await && !has_hit(&free).await);

        let script = "exec >&- 2>&-; sleep 600 & sleep 600 & sleep 600 & wait";
        let forks = start(&free, script);
        until(async || has_hit(&pod).await).await;
        assert!(has_hit(&free).await);
        let later = create_within(tree, &pod, json!({"pids": 9})).await;
        assert!(!has_hit(&later).await);
        free.destroy(TIMEOUT).await.unwrap();
        forks.await.unwrap();
    });
}

#[test]
fn a_cgroup_that_has_pages_in_swap_is_not_discharged_in_guest() {
    let is_guest = std::env::var_os("SORTIE_GUEST").is_some();
    assert!(is_guest, "this test gives the whole machine swap");
    with_tree(async |tree| {
        let helpers = create(tree, json!({})).await;
        let swap_on = "busybox modprobe zram && echo 64M >/sys/block/zram0/disksize &&
            busybox mkswap /dev/zram0 && busybox swapon /dev/zram0";
        let switched = run(&helpers, swap_on).await;
        assert_eq!(
            switched.exit,
            Exit::Code(0),
            "{}",
            switched.stderr.escape_ascii()
        );

        let cgroup = create(tree, json!({})).await;
        let file = "/dev/shm/swapped";
        run(&cgroup, &format!("exec head -c 256K /dev/zero >{file}")).await;
        let reclaim = cgroup.directories()[0].1.join("memory.reclaim");
        until(async || {
            // It fails when less than that was left to reclaim.
            let _ = fs::write(&reclaim, "64M");
            cgroup
                .field(Controller::Memory, "memory.stat", "shmem")
                .await
                == Some(0)
        })
        .await;
        assert!(!cgroup.is_discharged().await);
        fs::remove_file(file).unwrap();
        // The kernel keeps freed slots charged in a cache of each processor, until this empties it.
        run(&helpers, "busybox swapoff /dev/zram0").await;
        until(async || cgroup.is_discharged().await).await;
    });
}
