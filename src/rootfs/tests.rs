use std::{
    fs::{self, File, Permissions},
    io::{Read, Write},
    os::unix::fs::{MetadataExt, PermissionsExt, symlink},
    path::Path,
};

use rustix::{
    fs::{CWD, FileType, Mode, OFlags},
    mount::{UnmountFlags, mount_bind, unmount},
    process::{Gid, Uid},
};
use serde_json::{Value, json};
use tempfile::{TempDir, tempdir};

use super::{account::Accounts, *};
use crate::spec::{
    Spec,
    blueprint::{Entry, Process},
};

fn write(path: impl AsRef<Path>, content: impl AsRef<[u8]>) {
    fs::create_dir_all(path.as_ref().parent().unwrap()).unwrap();
    fs::write(path, content).unwrap();
}

fn chmod(path: impl AsRef<Path>, mode: u32) {
    fs::set_permissions(path, Permissions::from_mode(mode)).unwrap();
}

fn prepare(spec: Value, image: Option<ImageRoot>) -> Result<(Layout, TempDir), Failure> {
    let (top, spec) = (
        tempdir().unwrap(),
        serde_json::from_value::<Spec>(spec).unwrap(),
    );
    let request = Request {
        id: "job-7".parse().unwrap(),
        network: spec.network.clone(),
        spec: spec.into(),
        folder: top.path().join("job-7"),
        image: image.map(Into::into),
        hostname: None,
        volumes: Default::default(),
        parent: None,
        is_durable: false,
        joins_hosts_root: false,
        terminal_size: None,
    };
    Ok((Roots::new(top.path()).resolve(&request)?, top))
}

/// Ids belong to a thread, so the other tests stay root.
fn as_nobody(dir: &Path, test: impl FnOnce() + Send) {
    chmod(dir, 0o777);
    std::thread::scope(|scope| {
        scope.spawn(|| {
            rustix::thread::set_thread_gid(Gid::from_raw(65534)).unwrap();
            rustix::thread::set_thread_uid(Uid::from_raw(65534)).unwrap();
            test()
        });
    });
}

#[test]
fn a_command_joins_an_images_as_in_docker() {
    let layer = tempdir().unwrap();
    let process = |spec| -> Process {
        let image = ImageRoot {
            lower: vec![layer.path().into()],
            entrypoint: vec!["entry".into()],
            cmd: vec!["cmd".into()],
            env: vec!["PATH=/opt".into(), "A=1".into()],
            user: Some("7:8".into()),
            cwd: Some("/app".into()),
            ..ImageRoot::default()
        };
        prepare(spec, Some(image)).unwrap().0.blueprint.process
    };
    assert_eq!(process(json!({})).args, ["entry", "cmd"]);
    assert_eq!(process(json!({"command": ["a"]})).args, ["entry", "a"]);
    assert_eq!(process(json!({"entrypoint": ["e"]})).args, ["e"]);
    for none in [json!([]), json!([""])] {
        assert_eq!(
            process(json!({"entrypoint": none, "command": ["a"]})).args,
            ["a"]
        );
    }
    assert!(process(json!({"pod": true})).args.is_empty());
    let plain = process(json!({"env": {"A": "2"}}));
    assert_eq!(plain.env, ["PATH=/opt", "HOME=/sandbox", "A=2"]);
    assert_eq!((plain.uid, plain.gid, plain.cwd), (7, 8, "/app".into()));
    assert_eq!(plain.capabilities.permitted, 0);
}

#[test]
fn the_default_root_names_its_user_and_gives_it_the_sandbox() {
    let spec = json!({"command": ["true"], "user": "1234:99", "userns": {}});
    let (prepared, top) = prepare(spec, None).unwrap();
    make_sandbox(top.path(), prepared.sandbox.unwrap()).unwrap();
    let sandbox = top.path().join(SANDBOX).metadata().unwrap();
    assert_eq!(
        (sandbox.uid(), sandbox.gid()),
        (0x7000_0000 + 1234, 0x7000_0000 + 99)
    );
    let names_user = |entry: &Entry| matches!(entry, Entry::File { content, .. } if content.ends_with(b":1234:99:user:/sandbox:/bin/sh\n"));
    assert!(prepared.blueprint.base.skeleton.iter().any(names_user));
}

#[test]
fn what_cannot_be_provided_is_refused_by_name() {
    let map = json!({"uid_map": [{"container": 0, "host": 5000, "size": 10}]});
    for (mut spec, words) in [
        (json!({"user": "alice"}), "unable to find user alice"),
        (json!({"user": "4294967295"}), "unable to find user"),
        (json!({"user": "0:staff"}), "unable to find group staff"),
        (
            json!({"user": "10", "userns": map}),
            "uid 10 is not in uid_map",
        ),
        (json!({"rootfs": "/dev/null"}), "not a directory"),
        (
            json!({"mounts": [{"source": "/absent", "target": "/a"}]}),
            "\"/absent\"",
        ),
        (json!({"devices": [{"source": "/usr"}]}), "is not a device"),
    ] {
        spec["command"] = json!(["true"]);
        let message = prepare(spec, None).unwrap_err().message;
        assert!(message.contains(words), "{message}");
    }
}

#[test]
fn users_come_from_the_topmost_layer_that_has_the_file() {
    let (top, bottom) = (tempdir().unwrap(), tempdir().unwrap());
    write(
        top.path().join("etc/passwd"),
        "#c\r\nbad\r\napp:x:5:6::/home/app:/bin/sh\r\n",
    );
    write(bottom.path().join("etc/passwd"), "old:x:5:7::/:/bin/sh\n");
    write(
        bottom.path().join("etc/group"),
        "a:x:6:\nb:x:9:x,app\nc:x:10:apple\n",
    );
    let accounts = Accounts::read(&[top.path().into(), bottom.path().into()]).unwrap();
    for name in ["app", "5"] {
        let app = accounts.find(name).unwrap();
        assert_eq!((app.uid, app.groups), (5, vec![6, 9]));
        assert_eq!(app.home.unwrap(), "/home/app");
    }
    assert_eq!(accounts.find("app:c").unwrap().groups, [10]);
    assert_eq!(accounts.find("77").unwrap().groups, [0]);
    assert!(accounts.find("old").is_err());
}

#[test]
fn a_link_to_the_users_is_followed_through_the_layers_as_the_overlay_would() {
    let folder = tempdir().unwrap();
    let layers = ["top", "middle", "bottom"].map(|name| folder.path().join(name));
    write(layers[2].join("usr/share/passwd"), "app:x:5:6::/:/bin/sh\n");
    write(layers[1].join("usr/other"), "");
    fs::create_dir_all(layers[0].join("etc")).unwrap();
    symlink("/usr", layers[1].join("data")).unwrap();
    symlink("../../data/share/passwd", layers[0].join("etc/passwd")).unwrap();
    let finds_app = || Accounts::read(&layers).unwrap().find("app").is_ok();
    assert!(finds_app());
    let whiteout = layers[1].join("usr/share");
    rustix::fs::mknodat(CWD, &whiteout, FileType::CharacterDevice, Mode::empty(), 0).unwrap();
    assert!(!finds_app());
    fs::remove_file(whiteout).unwrap();
    let flags = rustix::fs::XattrFlags::empty();
    rustix::fs::setxattr(layers[1].join("usr"), "trusted.overlay.opaque", b"y", flags).unwrap();
    assert!(!finds_app());
}

#[test]
fn a_hostile_passwd_neither_hangs_nor_shows_the_hosts() {
    let outside = tempdir().unwrap();
    write(outside.path().join("passwd"), "host:x:1:1::/:/bin/sh\n");
    let root = outside.path().join("root");
    let (passwd, layers) = (root.join("etc/passwd"), [root.clone()]);
    fs::create_dir_all(root.join("etc")).unwrap();
    for target in [
        outside.path().join("passwd"),
        "../../passwd".into(),
        "passwd".into(),
    ] {
        symlink(target, &passwd).unwrap();
        assert_eq!(Accounts::read(&layers).unwrap().passwd, "");
        fs::remove_file(&passwd).unwrap();
    }
    rustix::fs::mknodat(CWD, &passwd, FileType::Fifo, Mode::RWXU, 0).unwrap();
    assert_eq!(Accounts::read(&layers).unwrap().passwd, "");
    File::create(root.join("etc/group"))
        .unwrap()
        .set_len(1 << 40)
        .unwrap();
    assert!(
        Accounts::read(&layers)
            .unwrap_err()
            .message
            .contains("4 MiB")
    );
}

#[test]
fn no_passwd_makes_the_lookup_panic_or_give_the_invalid_id() {
    let mut random = fastrand::Rng::with_seed(5);
    let words = [
        ":",
        ":",
        "\n",
        "a",
        "0",
        "4294967295",
        "-1",
        ",",
        "é",
        "\0",
        "#",
    ];
    let mut text = |most| -> String {
        (0..random.usize(..most))
            .map(|_| random.choice(words).unwrap())
            .collect()
    };
    for _ in 0..20_000 {
        let (passwd, group) = (text(30), text(30));
        if let Ok(account) = (Accounts { passwd, group }).find(&text(4)) {
            assert!(account.uid != u32::MAX && !account.groups.contains(&u32::MAX));
        }
    }
}

#[test]
fn the_copy_of_etc_has_only_what_is_harmless_and_public() {
    let top = tempdir().unwrap();
    let (etc, store) = (top.path().join("etc"), top.path().join("store"));
    for name in [
        "shadow",
        "ssl/private/key",
        "ssl/certs/ca",
        "ssl/certs/key",
        "services",
    ] {
        write(etc.join(name), name);
    }
    chmod(etc.join("ssl/certs/key"), 0o640);
    symlink("../usr/lib/os-release", etc.join("os-release")).unwrap();
    let copy = etc::snapshot(&etc, &store).unwrap();
    assert_eq!(
        fs::read(copy.join("ssl/certs/ca")).unwrap(),
        b"ssl/certs/ca"
    );
    for name in ["shadow", "ssl/private", "ssl/certs/key"] {
        assert!(!copy.join(name).exists(), "{name}");
    }
    let link = fs::read_link(copy.join("os-release")).unwrap();
    assert_eq!(link, top.path().join("usr/lib/os-release"));
    assert_eq!(etc::snapshot(&etc, &store).unwrap(), copy);
    write(etc.join("protocols"), "new");
    assert!(
        etc::snapshot(&etc, &store)
            .unwrap()
            .join("protocols")
            .exists()
    );
}

#[test]
fn a_deep_tree_without_permissions_is_counted_and_removed() {
    let top = tempdir().unwrap();
    as_nobody(top.path(), || {
        let flags = OFlags::DIRECTORY | OFlags::CLOEXEC;
        let mut parent = rustix::fs::open(top.path(), flags, Mode::empty()).unwrap();
        for depth in 0..1100 {
            rustix::fs::mkdirat(&parent, "tmp", Mode::RWXU).unwrap();
            let child = rustix::fs::openat(&parent, "tmp", flags, Mode::empty()).unwrap();
            if depth > 0 {
                rustix::fs::mkdirat(&parent, "other", Mode::empty()).unwrap();
                rustix::fs::fchmod(&parent, Mode::from_raw_mode([0, 0o400, 0o500][depth % 3]))
                    .unwrap();
            }
            parent = child;
        }
        let before = disk_usage(top.path(), top.path(), None).unwrap();
        let create = OFlags::CREATE | OFlags::WRONLY | OFlags::CLOEXEC;
        let file = rustix::fs::openat(&parent, "file", create, Mode::empty()).unwrap();
        File::from(file).write_all(&[1; 1 << 20]).unwrap();
        rustix::fs::linkat(
            &parent,
            "file",
            &parent,
            "link",
            rustix::fs::AtFlags::empty(),
        )
        .unwrap();
        assert_eq!(
            (disk_usage(top.path(), top.path(), None).unwrap() - before) >> 18,
            4
        );
        assert_eq!(
            top.path().join("tmp").metadata().unwrap().mode() & 0o777,
            0o400
        );
        remove(&top.path().join("tmp")).unwrap();
        assert_eq!(fs::read_dir(top.path()).unwrap().count(), 0);
    });
}

/// MESOS-7366.
#[test]
fn removal_goes_through_no_mount_and_no_link() {
    let top = tempdir().unwrap();
    let (volume, tree) = (top.path().join("volume"), top.path().join("tree"));
    write(volume.join("precious"), "kept");
    write(tree.join("a/mounted/hidden"), "");
    write(tree.join("b/file"), "");
    symlink(&volume, tree.join("link")).unwrap();
    symlink(&volume, top.path().join("link")).unwrap();
    remove_tree(&top.path().join("link")).unwrap();
    let mounted = tree.join("a/mounted");
    mount_bind(&volume, &mounted).unwrap();
    let busy =
        [&tree, &mounted].map(|path| remove_tree(path).map_err(|error| error.raw_os_error()));
    unmount(&mounted, UnmountFlags::DETACH).unwrap();
    assert_eq!(busy, [Err(Some(libc::EBUSY)); 2]);
    assert!(!tree.join("b").exists());
    remove_tree(&tree).unwrap();
    remove_tree(&tree.join("gone/already")).unwrap();
    assert!(!tree.exists());
    assert_eq!(fs::read(volume.join("precious")).unwrap(), b"kept");
}

#[test]
fn stdin_gives_no_hold_on_the_hosts_file() {
    let check = |dir: &Path| {
        for size in [0, 10, 1 << 20] {
            let (path, content) = (dir.join("input"), vec![7; size]);
            write(&path, &content);
            let mode = path.metadata().unwrap().mode();
            let mut stdin = File::from(stdin::from_path(&path, dir, None).unwrap());
            let mut read = Vec::new();
            stdin.read_to_end(&mut read).unwrap();
            assert!(read == content);
            let _ = stdin.set_permissions(Permissions::from_mode(0o777));
            let _ = fs::write(tree::by_descriptor(&stdin), "changed");
            assert!(fs::read(&path).unwrap() == content);
            assert_eq!(path.metadata().unwrap().mode(), mode);
        }
    };
    check(tempdir().unwrap().path());
    let dir = tempdir().unwrap();
    as_nobody(dir.path(), || check(dir.path()));
}

#[test]
fn each_privilege_keeps_what_it_could_spoil_from_the_next_container() {
    let spoiled = |mut spec: Value| {
        spec["command"] = json!(["true"]);
        let spared = prepare(spec, None).unwrap().0.privilege;
        let all = [
            ("root", spared.spares_root),
            ("sandbox", spared.spares_sandbox),
            ("blobs", spared.spares_read_only_files),
            ("cgroup", spared.spares_cgroup),
            ("network", spared.spares_network),
        ];
        let names = all.into_iter().filter(|(_, is_spared)| !is_spared);
        Vec::from_iter(names.map(|(name, _)| name)).join(" ")
    };
    let as_docker = json!({"new_privileges": true, "cap_add": ["NET_RAW", "MKNOD"]});
    let by_setuid = json!({"user": "7", "new_privileges": true, "cap_add": ["NET_ADMIN"]});
    let open_proc = json!({"host_namespaces": ["user"], "read_only_paths": []});
    for (spec, expected) in [
        (json!({}), ""),
        (as_docker, ""),
        (json!({"user": "7", "cap_add": ["NET_ADMIN"]}), ""),
        (by_setuid, "root sandbox network"),
        (open_proc, "network"),
        (json!({"sysctls": {"net.core.somaxconn": "1"}}), "network"),
        (json!({"cap_add": ["BPF"]}), "root sandbox cgroup network"),
        (json!({"pid_of": "other"}), "root sandbox"),
        (json!({"ipc_of": "other"}), "root sandbox"),
        (
            json!({"privileged": true}),
            "root sandbox blobs cgroup network",
        ),
    ] {
        assert_eq!(spoiled(spec.clone()), expected, "{spec}");
    }
}
