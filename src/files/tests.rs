//! Fetching host files, collecting and cancelling. Downloads are in the integration tests.

use std::{
    fs,
    io::{Cursor, Write},
    os::{
        fd::AsRawFd,
        unix::fs::{MetadataExt, symlink},
    },
    path::PathBuf,
    sync::mpsc,
};

use futures_util::{FutureExt, future::join_all};
use rustix::{
    fs::OFlags,
    mount::{MountFlags, UnmountFlags, mount, unmount},
};
use serde_json::{Value, json};

use super::{
    archive::tests::{contents, tar},
    digest::Digest,
    error::Result,
    job::{COPIES, Job, SharedJobs},
    *,
};
use crate::ring::block_on;

const OWNER: Owner = Owner {
    uid: 1000,
    gid: 1001,
};

struct Place {
    top: tempfile::TempDir,
    sandbox: PathBuf,
    files: Files,
}

impl Place {
    fn new() -> Self {
        let top = tempfile::tempdir().unwrap();
        let sandbox = top.path().join("sandbox");
        fs::create_dir(&sandbox).unwrap();
        let files = Files::new(top.path(), Settings::default());
        Self {
            top,
            sandbox,
            files,
        }
    }

    fn write(&self, name: &str, content: impl AsRef<[u8]>) -> PathBuf {
        let path = self.top.path().join(name);
        fs::create_dir_all(path.parent().unwrap()).unwrap();
        fs::write(&path, content).map(|()| path).unwrap()
    }

    fn fetch(&self, fetches: Value) -> Result<()> {
        let fetches: Vec<_> = serde_json::from_value(fetches).unwrap();
        block_on(self.files.fetch(&fetches, &self.sandbox, OWNER, |_| {}))
            .unwrap()
            .map(drop)
    }

    fn collect(&self, collects: Value) -> Result<()> {
        let collects: Vec<_> = serde_json::from_value(collects).unwrap();
        block_on(self.collecting(&collects)).unwrap()
    }

    async fn collecting(&self, collects: &[crate::spec::Collect]) -> Result<()> {
        let origin = Origin::Sandbox(self.sandbox.clone());
        let done = self
            .files
            .collect(collects, origin, std::io::sink())
            .await?;
        done.failure.map_or(Ok(()), Err)
    }
}

fn listed(directory: &Path) -> String {
    let all = contents(directory)
        .into_iter()
        .filter(|(_, content)| content != "/");
    all.map(|(path, content)| format!("{path}={content} "))
        .collect()
}

#[test]
fn files_and_archives_arrive_as_the_jobs_own() {
    let place = Place::new();
    let mut zip = zip::ZipWriter::new(Cursor::new(Vec::new()));
    zip.start_file("w\\z", zip::write::SimpleFileOptions::default())
        .unwrap();
    zip.write_all(b"zip").unwrap();
    let packed = |bytes: &[u8]| zstd::encode_all(bytes, 1).unwrap();
    let plain = place.write("a b", "plain");
    let fetches = json!([
        {"url": plain, "sha256": Digest::of("plain").hex().to_uppercase()},
        {"url": format!("file://{}/a%20b", place.top.path().display()), "to": "/sandbox/in/"},
        {"url": plain, "to": "in/named"},
        {"url": place.write("t", packed(&tar(&["./", "x=tar", ".wh.y="]))), "extract": true, "to": "t"},
        {"url": place.write("z.zip", zip.finish().unwrap().into_inner()), "extract": true},
        {"url": place.write("one.csv.zst", packed(b"csv")), "extract": true},
    ]);
    place.fetch(fetches).unwrap();
    assert_eq!(
        listed(&place.sandbox),
        "a b=plain in/a b=plain in/named=plain one.csv=csv t/.wh.y= t/x=tar w/z=zip "
    );
    for path in contents(&place.sandbox).keys() {
        let found = place.sandbox.join(path).metadata().unwrap();
        assert_eq!(
            (found.uid(), found.gid(), found.mode() & 0o7000),
            (1000, 1001, 0)
        );
    }
}

#[test]
fn a_fetch_is_not_led_astray_by_an_earlier_one() {
    let place = Place::new();
    let victim = place.write("host/file", "host");
    let links = [format!("f->{}", victim.display()), "d->../host".into()];
    let (links, new) = (place.write("links", tar(&links)), place.write("new", "new"));
    let fetches = json!([
        {"url": links, "extract": true}, {"url": new, "to": "f"}, {"url": new, "to": "d/file"},
    ]);
    place.fetch(fetches).unwrap();
    assert_eq!(listed(victim.parent().unwrap()), "file=host ");
}

#[test]
fn a_failed_fetch_says_why_and_leaves_the_sandbox_empty() {
    let place = Place::new();
    let good = place.write("good", "good");
    let cut = place.write("cut", &tar(&["a=1", "b=2"])[..1024]);
    for (bad, reason) in [
        (
            json!({"url": good, "sha256": Digest::of("")}),
            "wrong digest",
        ),
        (json!({"url": good, "sha256": "abc"}), "64 hexadecimal"),
        (
            json!({"url": good, "to": "../x"}),
            "leads out of its directory",
        ),
        (json!({"url": good, "extract": true}), "not tar, zip"),
        (json!({"url": cut, "extract": true}), "truncated"),
        (
            json!({"url": place.top.path().join("none")}),
            "no such file",
        ),
        (json!({"url": place.top.path()}), "not a regular file"),
        (
            json!({"url": "ftp://me:secret@localhost/x?secret"}),
            "fetch ftp://localhost/x: use",
        ),
    ] {
        let message = place
            .fetch(json!([{"url": good}, bad]))
            .unwrap_err()
            .message;
        assert!(message.contains(reason), "{message}");
        assert!(contents(&place.sandbox).is_empty());
    }
}

#[test]
fn nothing_is_written_after_a_dropped_fetch_has_settled() {
    let place = Place::new();
    let source = place.write("large", "");
    let size = 2 << 30;
    fs::File::create(&source).unwrap().set_len(size).unwrap();
    let fetches = [serde_json::from_value(json!({"url": source})).unwrap()];
    let copied = || {
        place
            .sandbox
            .join("large")
            .metadata()
            .map_or(0, |it| it.len())
    };
    let begun = async {
        while copied() == 0 {
            tokio::task::yield_now().await;
        }
    };
    let cancel = async {
        tokio::select! {
            done = place.files.fetch(&fetches, &place.sandbox, OWNER, |_| {}) => panic!("{done:?}"),
            () = begun => place.files.settled(&place.sandbox).await,
        }
    };
    block_on(cancel).unwrap();
    let settled = copied();
    let open = || fs::read_dir("/proc/self/fd").unwrap().flatten();
    while open().any(|fd| {
        fd.path()
            .read_link()
            .is_ok_and(|it| it.starts_with(&place.sandbox))
    }) {
        std::thread::yield_now();
    }
    assert!(settled < size && copied() == settled);
}

#[test]
fn a_shared_job_runs_once_and_is_cancelled_only_by_the_last_to_leave() {
    let jobs = SharedJobs::<u8, ()>::default();
    let (started, starts) = mpsc::channel();
    let ask = || {
        let started = started.clone();
        let work = move |job: &Job| {
            started.send(job.clone()).unwrap();
            job.sleep(Duration::from_secs(60))
        };
        jobs.run(&COPIES, 1, work, |_| {}).boxed_local()
    };
    let test = async {
        let mut waiters: Vec<_> = (0..100).map(|_| ask()).collect();
        let job = loop {
            assert!(
                waiters
                    .iter_mut()
                    .all(|waiter| waiter.now_or_never().is_none())
            );
            match starts.try_recv() {
                Ok(job) => break job,
                Err(_) => tokio::task::yield_now().await,
            }
        };
        waiters.drain(..99);
        assert!(job.check().is_ok());
        waiters.clear();
        assert!(job.check().is_err() && starts.try_recv().is_err());
    };
    block_on(test).unwrap();
}

#[test]
fn links_are_collected_as_links_and_none_is_followed() {
    let place = Place::new();
    let (secret, out) = (
        place.write("host/secret", "secret"),
        place.top.path().join("out"),
    );
    place.write("sandbox/r/deep/a", "1");
    symlink(&secret, place.sandbox.join("r/link")).unwrap();
    symlink(secret.parent().unwrap(), place.sandbox.join("r/dir")).unwrap();
    rustix::fs::mkfifoat(rustix::fs::CWD, place.sandbox.join("r/fifo"), 0o600.into()).unwrap();
    for (path, reason) in [
        ("r/link", "not a regular file"),
        ("r/dir/secret", "not a regular file"),
        ("r/fifo", "not a regular file"),
        ("../host/secret", "leads out of the sandbox"),
        ("none", "no such file"),
    ] {
        let failure = place
            .collect(json!([{"path": path, "to": out}]))
            .unwrap_err();
        assert!(
            failure.message.contains(reason) && !out.exists(),
            "{failure}"
        );
    }
    let collects = json!([
        {"path": "/sandbox/r", "to": out},
        {"path": "r/deep/a", "to": out},
        {"path": "r/deep/a", "to": out.join("new/")},
        {"path": ".", "to": out.join("all")},
    ]);
    place.collect(collects).unwrap();
    assert_eq!(
        listed(&out).replace(place.top.path().to_str().unwrap(), ""),
        "a=1 all/r/deep/a=1 all/r/dir=->/host all/r/link=->/host/secret \
         deep/a=1 dir=->/host link=->/host/secret new/a=1 "
    );
}

#[test]
fn empty_directories_and_all_times_are_collected() {
    let place = Place::new();
    place.write("sandbox/r/full/file", "1");
    fs::create_dir(place.sandbox.join("r/empty")).unwrap();
    symlink("nowhere", place.sandbox.join("r/full/link")).unwrap();
    let paths = ["", "empty", "full", "full/file", "full/link"];
    for (tv_sec, path) in (1000..).zip(paths) {
        let time = rustix::fs::Timespec { tv_sec, tv_nsec: 5 };
        let times = rustix::fs::Timestamps {
            last_access: time,
            last_modification: time,
        };
        let (path, flags) = (
            place.sandbox.join("r").join(path),
            rustix::fs::AtFlags::SYMLINK_NOFOLLOW,
        );
        rustix::fs::utimensat(rustix::fs::CWD, path, &times, flags).unwrap();
    }
    let out = place.top.path().join("out");
    place.collect(json!([{"path": "r", "to": out}])).unwrap();
    for (seconds, path) in (1000..).zip(paths) {
        let found = out.join(path).symlink_metadata().unwrap();
        assert_eq!((found.mtime(), found.mtime_nsec()), (seconds, 5), "{path}");
    }
}

#[test]
fn a_link_that_one_collect_brings_leads_no_other_astray() {
    let place = Place::new();
    let (victim, out) = (place.write("host/a", "host"), place.top.path().join("out"));
    place.write("sandbox/a", "job");
    fs::create_dir(place.sandbox.join("r")).unwrap();
    symlink("../host", place.sandbox.join("r/sub")).unwrap();
    let collects = json!([{"path": "r", "to": out}, {"path": "a", "to": out.join("sub/a")}]);
    assert!(place.collect(collects).is_err());
    assert_eq!(listed(victim.parent().unwrap()), "a=host ");
    assert_eq!(listed(&out), "sub/a=job ");
}

/// Unmounted when dropped.
struct Mounted(PathBuf);

impl Mounted {
    fn new(kind: &str, target: PathBuf, options: &str) -> Self {
        fs::create_dir(&target).unwrap();
        let options = std::ffi::CString::new(options).unwrap();
        mount(kind, &target, kind, MountFlags::empty(), &*options).unwrap();
        Self(target)
    }
}

impl Drop for Mounted {
    fn drop(&mut self) {
        unmount(&self.0, UnmountFlags::DETACH).unwrap();
    }
}

#[test]
fn a_descriptor_is_collected_from_with_the_mounts_below_it() {
    let place = Place::new();
    let _volume = Mounted::new("tmpfs", place.sandbox.join("o"), "");
    let (file, out) = (
        place.write("sandbox/o/f", "hi"),
        place.top.path().join("out"),
    );
    let inode = file.metadata().unwrap().ino();
    let root =
        rustix::fs::open(place.top.path(), OFlags::PATH | OFlags::CLOEXEC, 0.into()).unwrap();
    let collects = json!([{"path": ".", "to": out}, {"path": "o", "to": file.parent()}]);
    let collects: Vec<_> = serde_json::from_value(collects).unwrap();
    let collected = place
        .files
        .collect(&collects, Origin::Root(root.into()), std::io::sink());
    assert_eq!(block_on(collected).unwrap().unwrap().failure, None);
    assert_eq!(listed(&out), "o/f=hi ");
    assert_eq!(
        file.metadata().unwrap().ino(),
        inode,
        "it was copied onto itself"
    );
}

#[test]
fn a_file_system_that_hangs_holds_up_no_other_copy_and_no_cancel() {
    let (place, stuck) = (Place::new(), Place::new());
    let device = fs::File::options()
        .read(true)
        .write(true)
        .open("/dev/fuse")
        .unwrap();
    let options = format!(
        "fd={},rootmode=40000,user_id=0,group_id=0",
        device.as_raw_fd()
    );
    let hung = Mounted::new("fuse", stuck.top.path().join("hung"), &options);
    let fetches = |url: &Path| [serde_json::from_value(json!({"url": url})).unwrap()];
    let collects = |to: &Path| [serde_json::from_value(json!({"path": ".", "to": to})).unwrap()];
    let (from_hung, to_hung) = (
        fetches(&hung.0.join("in")),
        collects(&hung.0.join("out/deep")),
    );
    let (source, out) = (place.write("a", "1"), place.top.path().join("out"));
    let hanging = (0..9).map(|_| async {
        tokio::join!(
            stuck.files.fetch(&from_hung, &stuck.sandbox, OWNER, |_| {}),
            stuck.collecting(&to_hung),
        )
    });
    let others = async {
        (place
            .files
            .fetch(&fetches(&source), &place.sandbox, OWNER, |_| {}))
        .await?;
        place.collecting(&collects(&out)).await
    };
    let test = async {
        tokio::select! {
            biased;
            _ = join_all(hanging) => panic!("a copy on the hung file system has ended"),
            done = others => done.unwrap(),
        }
        stuck.files.settled(&stuck.sandbox).await;
    };
    block_on(async { tokio::time::timeout(Duration::from_secs(60), test).await })
        .unwrap()
        .unwrap();
    assert_eq!(listed(&out), "a=1 ");
}

#[test]
fn a_collect_writes_through_no_link_at_its_destination() {
    let place = Place::new();
    let (victim, out) = (
        place.write("host/a", "host"),
        place.write("out/x", "").with_file_name(""),
    );
    place.write("sandbox/d/a", "job");
    symlink(&victim, out.join("a")).unwrap();
    symlink("../host", out.join("d")).unwrap();
    place
        .collect(json!([{"path": "d/a", "to": out.join("a")}]))
        .unwrap();
    assert!(place.collect(json!([{"path": ".", "to": out}])).is_err());
    assert_eq!(listed(victim.parent().unwrap()), "a=host ");
}

#[test]
fn too_much_is_not_collected_and_the_rest_still_is() {
    let place = Place::new();
    place.write("sandbox/d/a", "123");
    place.write("sandbox/d/b", "456");
    let out = place.top.path().join("out");
    let collects = json!([
        {"path": "d", "to": out.join("d"), "max_bytes": 5},
        {"path": "d/a", "to": out.join("a"), "max_bytes": 3},
    ]);
    let failure = place.collect(collects).unwrap_err().to_string();
    assert_eq!(
        failure,
        "collecting: cannot collect \"d\": it is larger than 5 B (raise max_bytes)"
    );
    assert_eq!(listed(&out), "a=123 ");
}
