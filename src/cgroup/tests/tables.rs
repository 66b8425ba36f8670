use std::path::PathBuf;

use serde_json::json;

use super::*;
use crate::{
    cgroup::{
        Controller::{self, *},
        devices, mounts,
        parent::Hierarchy,
        settings,
        systemd::{self, Scope},
    },
    spec::resources::{BlockDevice, Bound, DeviceRule, Throttle, ThrottleKind},
};

fn host(unified: bool, controllers: &[Controller]) -> Parent {
    Parent::new(vec![Hierarchy {
        unified,
        controllers: controllers.iter().copied().collect(),
        mount: "/cg".into(),
        top: "/cg".into(),
        path: "/cg".into(),
        pinned: false,
    }])
}

fn writes(unified: bool, resources: &Resources) -> Vec<String> {
    let parent = host(unified, &[Memory, Cpu, Pids, Cpuset, Io, Hugetlb]);
    let settings = settings::of(&parent, resources).unwrap();
    settings
        .iter()
        .map(|it| format!("{} {}", it.file, it.value))
        .collect()
}

#[test]
fn swappiness_is_set_on_v1_hosts_and_passed_over_on_v2_hosts() {
    let resources = Resources {
        swappiness: Some(0),
        ..Resources::default()
    };
    assert_eq!(writes(false, &resources), ["memory.swappiness 0"]);
    assert_eq!(writes(true, &resources), [""; 0]);
}

#[test]
fn the_standard_rules_allow_tun() {
    let list = devices::v1_list(&Vec::from_iter(DeviceRule::standard())).unwrap();
    assert!(list.exceptions.contains(&"c 10:200 rwm".to_owned()));
}

#[test]
fn limits_become_the_files_of_each_version() {
    let mut all = resources(json!({
        "memory": 4096, "memory_reservation": 1024, "cpus": 1.5, "cpu_shares": 1024, "pids": 9,
        "cpuset_cpus": "0-1", "blkio_weight": 500, "hugetlb": {"2048k": 0},
    }));
    all.allow_for_init();
    all.throttles.push(Throttle {
        device: BlockDevice {
            major: 8,
            minor: 16,
        },
        kind: ThrottleKind::WriteBytes,
        rate: 7,
    });
    let v1 = [
        "memory.limit_in_bytes 4096",
        "memory.memsw.limit_in_bytes 4096",
        "memory.soft_limit_in_bytes 1024",
        "cpu.shares 1024",
        "cpu.cfs_period_us 100000",
        "cpu.cfs_quota_us 150000",
        "blkio.bfq.weight 500",
        "blkio.throttle.write_bps_device 8:16 7",
        "pids.max 10",
        "cpuset.cpus 0-1",
        "hugetlb.2MB.limit_in_bytes 0",
        "hugetlb.2MB.rsvd.limit_in_bytes 0",
    ];
    let v2 = [
        "memory.max 4096",
        "memory.swap.max 0",
        "memory.low 1024",
        "cpu.weight 100",
        "cpu.max 150000 100000",
        "io.bfq.weight 500",
        "io.max 8:16 wbps=7",
        "pids.max 10",
        "cpuset.cpus 0-1",
        "hugetlb.2MB.max 0",
        "hugetlb.2MB.rsvd.max 0",
    ];
    assert_eq!(writes(false, &all), v1);
    assert_eq!(writes(true, &all), v2);
    assert_eq!(
        [0, 2, 1024, 262_144].map(settings::cpu_weight),
        [1, 1, 100, 10_000]
    );
}

#[test]
fn limits_replace_only_their_part_of_a_bundles_resources() {
    let bundle = Resources {
        memory: Some(Bound::At(1)),
        memory_and_swap: Some(Bound::Unlimited),
        pids: Some(Bound::At(64)),
        ..Resources::default()
    };
    let limits = serde_json::from_value(json!({"memory": 4096})).unwrap();
    assert_eq!(
        bundle.overlaid(&limits).unwrap(),
        resources(json!({"memory": 4096, "pids": 64}))
    );
}

#[test]
fn what_cannot_be_enforced_is_refused_by_name_and_defaults_are_left_out() {
    for parent in [
        Parent::lacking("no rights"),
        host(true, &[Freezer]),
        host(false, &[Freezer]),
    ] {
        let mut defaults = Resources::default();
        parent.add_defaults(&mut defaults, []);
        assert_eq!(defaults, Resources::default());
        for name in [
            "memory",
            "memory_reservation",
            "cpus",
            "cpu_shares",
            "pids",
            "blkio_weight",
        ] {
            let refusal = settings::of(&parent, &resources(json!({name: 100})))
                .map(drop)
                .unwrap_err();
            assert!(
                refusal
                    .message
                    .starts_with(&format!("cannot enforce limits.{name}: "))
            );
        }
    }
    let v2 = host(true, &[Memory, Freezer]);
    for file in [
        "cgroup.procs",
        "../memory.max",
        "memory./../x",
        "memory",
        "pids.max",
    ] {
        let unified = [(file.to_owned(), "1".to_owned())].into();
        assert!(
            settings::of(
                &v2,
                &Resources {
                    unified,
                    ..Resources::default()
                }
            )
            .is_err(),
            "{file}"
        );
    }
}

#[test]
fn v1_refuses_a_hole_in_a_device_wildcard() {
    let terminals = DeviceRule::standard().last().unwrap();
    let one = DeviceRule {
        minor: Some(3),
        ..terminals
    };
    let deny = |rule| DeviceRule {
        allow: false,
        ..rule
    };
    assert!(devices::v1_list(&[terminals, deny(one)]).is_err());
    assert_eq!(
        devices::v1_list(&[one, deny(terminals)])
            .unwrap()
            .exceptions,
        [""; 0]
    );
    let any_kind = devices::v1_list(&[DeviceRule { kind: None, ..one }]).unwrap();
    assert_eq!(any_kind.exceptions, ["c 136:3 rwm", "b 136:3 rwm"]);
}

const CGROUPS: &str =
    "4:cpu,cpuacct:/docker/a/job\n3:memory:/../x\n2:pids:/\n1:name=systemd:/a:b\n0::/\n";
const MOUNTS: &str = "\
1 0 0:1 /docker/a /sys/fs/cgroup/cpu,cpuacct rw shared:1 - cgroup cgroup rw,cpuacct,cpu
2 0 0:1 / /srv/copy rw - cgroup cgroup rw,cpuacct,cpu
3 0 0:2 / /my\\040memory rw - cgroup none rw,memory
4 0 0:3 / /sys/fs/cgroup/systemd rw - cgroup cgroup rw,xattr,name=systemd
5 0 0:4 / /sys/fs/cgroup/unified rw - cgroup2 cgroup2 rw
6 0 0:5 / /pids rw - tmpfs cgroup rw,pids
";

#[test]
fn hierarchies_are_found_however_they_are_mounted() {
    let found: Vec<_> = mounts::parse(CGROUPS, MOUNTS)
        .into_iter()
        .map(|it| it.own)
        .collect();
    let expected = [
        "/sys/fs/cgroup/cpu,cpuacct/job",
        "/my memory",
        "/sys/fs/cgroup/systemd/a:b",
        "/sys/fs/cgroup/unified",
    ];
    assert_eq!(found, expected.map(PathBuf::from));
}

#[test]
fn no_damaged_table_leads_outside_a_mount() {
    let mut random = fastrand::Rng::with_seed(1);
    let mut damage = |text: &str| -> String {
        let pick = |old| {
            random.choice(
                [old; 30]
                    .into_iter()
                    .chain(" /.:,-\n".chars())
                    .collect::<Vec<_>>(),
            )
        };
        text.chars().filter_map(pick).collect()
    };
    for _ in 0..300 {
        for found in mounts::parse(&damage(CGROUPS), &damage(MOUNTS)) {
            let below = found.own.strip_prefix(&found.mount).unwrap();
            assert!(below.iter().all(|name| name != ".."), "{found:?}");
        }
    }
}

#[test]
fn scopes_are_named_as_runc_does_and_stay_in_the_callers_slice() {
    let scope = Scope::parse("machine.slice:libpod:7f").unwrap();
    assert_eq!(
        (&*scope.unit, scope.slice.as_deref()),
        ("libpod-7f.scope", Some("machine.slice"))
    );
    for bad in ["", "/a/b", "a:b", "a:b:", "a:b:../c", "a:b:c:d"] {
        assert!(Scope::parse(bad).is_err(), "{bad}");
    }
    let terminal = Path::new("/user.slice/user-7.slice/user@7.service/app.slice/term.scope");
    assert_eq!(systemd::slice_of(terminal, false).unwrap(), "user-7.slice");
    assert_eq!(systemd::slice_of(terminal, true).unwrap(), "app.slice");
    assert_eq!(
        systemd::slice_of(Path::new("/user.slice/session-1.scope"), true),
        None
    );
}
