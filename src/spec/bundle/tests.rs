use serde_json::{Value, json};

use super::*;
use crate::spec::{
    blueprint::{Attributes, Source},
    resources::Bound,
};

fn merge(base: &mut Value, patch: Value) {
    match (base, patch) {
        (Value::Object(base), Value::Object(patch)) => {
            for (key, value) in patch {
                merge(base.entry(key).or_insert(Value::Null), value);
            }
        }
        (base, patch) => *base = patch,
    }
}

fn parse(patch: Value) -> Result<Bundle, SpecError> {
    let mut config = json!({
        "ociVersion": "1.0.2-dev",
        "root": {"path": "rootfs"},
        "process": {"args": ["true"], "cwd": "/"},
        "linux": {"namespaces": [{"type": "mount"}]},
    });
    merge(&mut config, patch);
    Bundle::parse("/bundle".into(), &config.to_string())
}

#[test]
fn nulls_and_unknown_properties_are_ignored() {
    let patch = json!({"mounts": null, "hooks": null, "later": 1, "process": {"env": null}});
    let bundle = parse(patch).unwrap();
    assert_eq!(
        bundle.blueprint.base.root,
        Root::Directory("/bundle/rootfs".into())
    );
}

#[test]
fn a_refusal_names_the_setting() {
    let over_proc = json!([{"destination": "/tmp/../proc/sys", "type": "tmpfs"}]);
    let cases = [
        (json!({"ociVersion": "2.0.0"}), "ociVersion"),
        (
            json!({"hostname": "h"}),
            "hostname: needs its own uts namespace",
        ),
        (json!({"mounts": over_proc}), "mounts[0].destination"),
        (json!({"process": {"cwd": "tmp"}}), "process.cwd"),
        (json!({"process": {"env": ["A=1", "B"]}}), "process.env[1]"),
        (
            json!({"process": {"user": {"uid": -1}}}),
            "process.user.uid",
        ),
        (
            json!({"process": {"user": {"uid": u32::MAX}}}),
            "process.user",
        ),
        (
            json!({"process": {"rlimits": [{"type": "X"}]}}),
            "process.rlimits",
        ),
        (json!({"linux": {"intelRdt": {}}}), "linux.intelRdt"),
        (
            json!({"linux": {"sysctl": {"vm.swappiness": "1"}}}),
            "vm.swappiness",
        ),
        (
            json!({"linux": {"sysctl": {"net/../vm/swappiness": "1"}}}),
            "is not a name",
        ),
        (
            json!({"linux": {"resources": {"unified": {"../x": "1"}}}}),
            "../x",
        ),
        (
            json!({"linux": {"namespaces": [{"type": "user"}]}}),
            "linux.uidMappings",
        ),
    ];
    for (patch, expected) in cases {
        let error = parse(patch).unwrap_err().to_string();
        assert!(error.contains(expected), "{error}");
    }
}

#[test]
fn the_last_mount_option_wins() {
    let options = [
        "rbind", "rw", "ro", "nodev", "dev", "noatime", "rnosuid", "rslave",
    ];
    let mounts = json!([{"destination": "data", "source": "here", "options": options}]);
    let mount = parse(json!({"mounts": mounts}))
        .unwrap()
        .blueprint
        .mounts
        .remove(0);
    assert_eq!(mount.target, Path::new("/data"));
    assert_eq!(
        mount.source,
        Source::Bind {
            path: "/bundle/here".into(),
            recursive: true
        }
    );
    let set = libc::MOUNT_ATTR_RDONLY | libc::MOUNT_ATTR_NOATIME;
    let clear = libc::MOUNT_ATTR_NODEV | libc::MOUNT_ATTR__ATIME;
    assert_eq!(mount.attributes, Attributes { set, clear });
    assert_eq!(mount.recursive_attributes.set, libc::MOUNT_ATTR_NOSUID);
    assert!(mount.propagation.unwrap().recursive);
}

#[test]
fn a_pids_limit_of_zero_is_a_limit_from_version_1_3() {
    let pids = |version| {
        let patch = json!({"ociVersion": version, "linux": {"resources": {"pids": {"limit": 0}}}});
        parse(patch).unwrap().resources.pids
    };
    assert_eq!((pids("1.2.1"), pids("1.3.0")), (None, Some(Bound::At(1))));
}

#[test]
fn an_unknown_capability_is_a_warning() {
    let patch = json!({"process": {"capabilities": {"bounding": ["CAP_KILL", "CAP_LATER"]}}});
    let bundle = parse(patch).unwrap();
    assert_eq!(bundle.blueprint.process.capabilities.bounding, 1 << 5);
    assert!(bundle.warnings[0].contains("[CAP_LATER]"));
}

#[test]
fn any_list_of_numbers_comes_back_sorted_or_is_refused() {
    let mut random = fastrand::Rng::with_seed(6);
    for _ in 0..2000 {
        let length = random.usize(..9);
        let list: String = (0..length)
            .filter_map(|_| random.choice(*b"0129,- x").map(char::from))
            .collect();
        if let Ok(numbers) = number_list("cpus", &list) {
            assert!(
                numbers.is_sorted_by(|a, b| a < b) && !list.contains('x'),
                "{list}"
            );
        }
    }
    assert_eq!(number_list("cpus", "7, 0-2,1"), Ok(vec![0, 1, 2, 7]));
}
