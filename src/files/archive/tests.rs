//! Unpacking, checked against the kernel's overlayfs and against hostile archives.

use std::{
    collections::BTreeMap,
    ffi::CString,
    fs,
    io::Write,
    os::unix::fs::MetadataExt,
    path::{Path, PathBuf},
};

use ::tar::{Builder, EntryType, Header};
use rustix::mount::{MountFlags, UnmountFlags, mount, unmount};

use super::*;
use crate::files::job::Job;

/// `dir/`, `file=content`, `symlink->target`, `hardlink=>target` or `fifo|`, owned by 7:8.
/// Names are written as they are, however bad.
pub fn tar(entries: &[impl AsRef<str>]) -> Vec<u8> {
    let mut builder = Builder::new(Vec::new());
    for entry in entries {
        append(&mut builder, entry.as_ref());
    }
    builder.into_inner().unwrap()
}

fn append(builder: &mut Builder<Vec<u8>>, entry: &str) {
    let marks = [
        ("->", EntryType::Symlink),
        ("=>", EntryType::Link),
        ("=", EntryType::Regular),
        ("|", EntryType::Fifo),
    ];
    let marked = marks
        .iter()
        .find_map(|(mark, kind)| Some((entry.split_once(mark)?, *kind)));
    let ((name, rest), kind) = marked.unwrap_or(((entry, ""), EntryType::Directory));
    let (content, link) = if kind.is_file() {
        (rest, "")
    } else {
        ("", rest)
    };
    let mut header = Header::new_ustar();
    header.as_old_mut().name[..name.len()].copy_from_slice(name.as_bytes());
    header.set_link_name_literal(link).unwrap();
    header.set_entry_type(kind);
    header.set_size(content.len() as u64);
    header.set_mode(0o4750);
    header.set_uid(7);
    header.set_gid(8);
    header.set_mtime(1000);
    header.set_cksum();
    builder.append(&header, content.as_bytes()).unwrap();
}

/// Every path below `root`, with the content of a file, `/` or `->target`.
pub fn contents(root: &Path) -> BTreeMap<String, String> {
    let mut all = BTreeMap::new();
    for entry in fs::read_dir(root).unwrap().map(|entry| entry.unwrap()) {
        let (name, kind) = (
            entry.file_name().into_string().unwrap(),
            entry.file_type().unwrap(),
        );
        let content = if kind.is_dir() {
            let inside = contents(&entry.path()).into_iter();
            all.extend(inside.map(|(path, content)| (format!("{name}/{path}"), content)));
            "/".into()
        } else if kind.is_file() {
            fs::read_to_string(entry.path()).unwrap()
        } else {
            format!(
                "->{}",
                entry.path().read_link().unwrap_or_default().display()
            )
        };
        all.insert(name, content);
    }
    all
}

/// Layers in a temporary directory.
struct Stack {
    top: tempfile::TempDir,
    layers: Vec<PathBuf>,
}

impl Stack {
    fn of(layers: &[&[&str]]) -> Self {
        let top = tempfile::tempdir_in("/dev/shm").unwrap();
        let mut stack = Self {
            top,
            layers: Vec::new(),
        };
        stack.push(&tar(&["./"])).unwrap();
        layers
            .iter()
            .for_each(|layer| stack.push(&tar(layer)).unwrap());
        stack
    }

    fn push(&mut self, archive: &[u8]) -> Result<()> {
        self.push_ending(archive, Ending::Marked)
    }

    fn push_ending(&mut self, archive: &[u8], ending: Ending) -> Result<()> {
        let path = tempfile::tempdir_in(&self.top).unwrap().keep();
        let mut budget = Budget::new(Bound {
            value: Size(1 << 20),
            flag: "--flag",
        });
        let job = Job::default();
        let tree = Tree::layer(&path, &self.layers, &mut budget, &job)?;
        unpack_tar(&mut decompress(archive)?.0, ending, tree)?;
        self.layers.insert(0, path);
        Ok(())
    }

    fn mounted<T>(&self, options: &str, look: impl FnOnce(&Path) -> T) -> T {
        let target = tempfile::tempdir_in(&self.top).unwrap();
        let lower: Vec<_> = self
            .layers
            .iter()
            .map(|path| path.to_str().unwrap())
            .collect();
        let options = CString::new(format!("{options}lowerdir={}", lower.join(":"))).unwrap();
        mount(
            "overlay",
            target.path(),
            "overlay",
            MountFlags::RDONLY,
            &*options,
        )
        .unwrap();
        let seen = look(target.path());
        unmount(target.path(), UnmountFlags::DETACH).unwrap();
        seen
    }
}

/// Adds a random entry to a layer, and to a model of what the image then shows.
fn change(random: &mut fastrand::Rng, model: &mut BTreeMap<String, String>) -> Option<Vec<String>> {
    let name = random.choice(["a", "b", "c"])?;
    let directories = model.iter().filter(|(_, content)| *content == "/");
    let parents = directories
        .map(|(path, _)| format!("{path}/"))
        .chain([String::new()]);
    let parent = random.choice(parents.collect::<Vec<_>>())?;
    let (path, inside) = (format!("{parent}{name}"), format!("{parent}{name}/"));
    let content = random.u32(..).to_string();
    let choice = random.u8(..8);
    if choice < 4 && model.get(&path).is_some_and(|old| old == "/") {
        return Some(vec![inside]);
    }
    model.retain(|old, _| *old != path && !old.starts_with(&inside));
    if choice == 4 {
        return Some(vec![format!("{parent}.wh.{name}=")]);
    }
    model.insert(
        path.clone(),
        if choice == 5 {
            content.clone()
        } else {
            "/".into()
        },
    );
    Some(match choice {
        5 => vec![format!("{path}={content}")],
        6 => vec![inside.clone(), format!("{inside}.wh..wh..opq=")],
        7 => vec![format!("{parent}.wh.{name}="), inside],
        _ => vec![inside],
    })
}

#[test]
fn overlayfs_shows_what_random_layers_describe() {
    for seed in 0..60 {
        let mut random = fastrand::Rng::with_seed(seed);
        let (mut stack, mut model) = (Stack::of(&[]), BTreeMap::new());
        for _ in 0..12 {
            let mut layer: Vec<String> = Vec::new();
            for _ in 0..6 {
                // Real layers do not delete or replace what they have added themselves.
                let mut changed = model.clone();
                let entries = change(&mut random, &mut changed).unwrap();
                let subject = |entry: &str| entry.replace(".wh.", "");
                let path = subject(entries[0].split('=').next().unwrap());
                let path = path.trim_end_matches('/');
                if !layer.iter().any(|entry| subject(entry).starts_with(path)) {
                    model = changed;
                    layer.extend(entries);
                }
            }
            stack.push(&tar(&layer)).unwrap();
        }
        for options in ["", "userxattr,"] {
            assert_eq!(stack.mounted(options, contents), model, "seed {seed}");
        }
    }
}

#[test]
fn an_opaque_directory_keeps_its_own_entries_wherever_the_mark_is() {
    let stack = Stack::of(&[
        &["d/old=1", "d/sub/old=1"],
        &["d/sub/new=2", "d/.wh..wh..opq=", ".wh.absent="],
    ]);
    let paths: Vec<_> = stack.mounted("", contents).into_keys().collect();
    assert_eq!(paths, ["d", "d/sub", "d/sub/new"]);
}

#[test]
fn a_layer_follows_the_links_and_directories_of_those_below() {
    let stack = Stack::of(&[
        &["usr/", "usr/lib/", "lib->/usr/lib", "usr/lib/a=1"],
        &["lib/b=2", "c=>lib/a", "d=>c"],
    ]);
    stack.mounted("", |root| {
        assert_eq!(fs::read_to_string(root.join("usr/lib/b")).unwrap(), "2");
        let [a, d, lib] = ["usr/lib/a", "d", "usr/lib"].map(|p| root.join(p).metadata().unwrap());
        assert_eq!((a.ino(), a.nlink()), (d.ino(), 3));
        assert_eq!(
            (lib.uid(), lib.mode() & 0o7777, lib.mtime()),
            (7, 0o4750, 1000)
        );
    });
}

#[test]
fn owners_set_id_bits_and_binary_attributes_are_kept_but_not_the_overlays() {
    // CAP_DAC_OVERRIDE and CAP_FOWNER together are the byte of a newline.
    let mut capability = [0; 20];
    capability[..5].copy_from_slice(&[1, 0, 0, 2, b'\n']);
    let mut builder = Builder::new(Vec::new());
    let records: [(_, &[u8]); 5] = [
        ("SCHILY.xattr.security.capability", &capability),
        ("SCHILY.xattr.trusted.overlay.redirect", b"/x"),
        ("SCHILY.xattr.user.overlay.opaque", b"y"),
        ("uid", b"3000000"),
        ("mtime", b"5.25"),
    ];
    builder.append_pax_extensions(records).unwrap();
    append(&mut builder, "f=1");
    let mut stack = Stack::of(&[]);
    stack.push(&builder.into_inner().unwrap()).unwrap();
    let path = stack.layers[0].join("f");
    let found = Attributes::of(&path, &path.metadata().unwrap());
    assert_eq!(
        found.xattrs,
        [("security.capability".into(), capability.to_vec())]
    );
    assert_eq!(
        (found.owner.uid, found.owner.gid, found.mode & 0o7777),
        (3_000_000, 8, 0o4750)
    );
    assert_eq!(found.modified.map(|time| time.tv_nsec), Some(250_000_000));
}

#[test]
fn no_random_archive_reaches_outside_its_root() {
    for seed in 0..400 {
        let mut random = fastrand::Rng::with_seed(seed);
        let mut stack = Stack::of(&[]);
        let outside = stack.top.path().join("out");
        fs::create_dir(&outside).unwrap();
        fs::write(outside.join("a"), "secret").unwrap();
        let state = || {
            let states = [outside.clone(), outside.join("a")].map(|path| path.metadata().unwrap());
            (
                contents(&outside),
                states.map(|it| (it.ctime(), it.ctime_nsec(), it.nlink())),
            )
        };
        let before = state();
        let targets = [
            outside.to_str().unwrap(),
            "../out",
            "../../out",
            "..",
            "b",
            "/",
        ];
        let names = [
            "a", "b", "a/a", "b/a", "b/out/a", "a/.wh.a", "../out/a", "a/../b",
        ];
        for _ in 0..4 {
            let mut entry = || {
                let (name, target) = (random.choice(names)?, random.choice(targets)?);
                let kinds = ["/".into(), "=x".into(), "|".into(), format!("=>{target}/a")];
                let link = format!("->{target}{}", random.choice(["", "/a"])?);
                let kind = if random.bool() {
                    link
                } else {
                    random.choice(kinds)?
                };
                Some(format!("{name}{kind}"))
            };
            drop(stack.push(&tar(&[entry(), entry(), entry()].map(Option::unwrap))));
        }
        assert_eq!(state(), before, "seed {seed}");
    }
}

#[test]
fn an_archive_cut_anywhere_is_refused() {
    let plain = tar(&["d/", "d/a=1", "b->d"]);
    let mut gzip = flate2::write::GzEncoder::new(Vec::new(), Default::default());
    gzip.write_all(&plain).unwrap();
    let zstd = zstd::encode_all(&plain[..], 1).unwrap();
    let marked = &plain[..plain.len() - 512];
    let mut stack = Stack::of(&[]);
    for whole in [marked, &gzip.finish().unwrap(), &zstd] {
        stack.push(whole).unwrap();
        for length in (0..whole.len()).filter(|length| *length < 200 || length % 32 == 0) {
            assert!(stack.push(&whole[..length]).is_err(), "{length} bytes");
        }
    }
}

#[test]
fn compressed_parts_may_be_joined_and_padded_with_zeros_but_with_nothing_else() {
    let gzip = |bytes: &[u8]| {
        let mut gzip = flate2::write::GzEncoder::new(Vec::new(), Default::default());
        gzip.write_all(bytes).and_then(|()| gzip.finish()).unwrap()
    };
    let zstd = |bytes: &[u8]| zstd::encode_all(bytes, 1).unwrap();
    let xz = |bytes: &[u8]| liblzma::encode_all(bytes, 1).unwrap();
    let bzip2 = |bytes: &[u8]| {
        let mut bzip2 = bzip2::write::BzEncoder::new(Vec::new(), Default::default());
        bzip2
            .write_all(bytes)
            .and_then(|()| bzip2.finish())
            .unwrap()
    };
    let plain = tar(&["a=1", "b=2"]);
    for pack in [gzip, zstd, xz, bzip2] {
        let whole = pack(&plain);
        assert!(Stack::of(&[]).push(&whole[..whole.len() / 2]).is_err());
        let packed = [pack(&plain[..700]), pack(&plain[700..]), vec![0; 10_000]].concat();
        let mut stack = Stack::of(&[]);
        stack.push(&packed).unwrap();
        assert_eq!(contents(&stack.layers[0])["b"], "2");
        assert!(
            stack
                .push(&[&packed[..], b"garbage after it"].concat())
                .is_err()
        );
    }
}

#[test]
fn a_random_sparse_map_is_refused_or_gives_exactly_its_file() {
    let (mut random, mut stack, mut taken) = (fastrand::Rng::with_seed(1), Stack::of(&[]), 0);
    for _ in 0..2000 {
        let number = |_| random.choice([0, 1, 2, 3, 5, u64::MAX]).unwrap();
        let [first, length, second, rest] = std::array::from_fn(number);
        let map = format!("{first},{length},{second},{rest}");
        let mut builder = Builder::new(Vec::new());
        let records = [
            ("GNU.sparse.size", &b"6"[..]),
            ("GNU.sparse.map", map.as_bytes()),
        ];
        builder.append_pax_extensions(records).unwrap();
        append(&mut builder, "a=xxx");
        if stack.push(&builder.into_inner().unwrap()).is_ok() {
            let is_data =
                |at| (first..first + length).contains(&at) || (second..second + rest).contains(&at);
            let expected = String::from_iter((0..6).map(|at| if is_data(at) { 'x' } else { '\0' }));
            assert_eq!(contents(&stack.layers.remove(0))["a"], expected, "{map}");
            assert_eq!(expected.matches('x').count(), 3, "{map}");
            taken += 1;
        }
    }
    assert!(taken > 10);
}

#[test]
fn a_layer_may_end_with_its_last_file_as_umocis_do() {
    let mut stack = Stack::of(&[]);
    stack
        .push_ending(&tar(&["a=123"])[..515], Ending::Checked)
        .unwrap();
    assert_eq!(contents(&stack.layers[0])["a"], "123");
    assert!(
        stack
            .push_ending(&tar(&["a=123"])[..514], Ending::Checked)
            .is_err()
    );
}

#[test]
fn bad_archives_are_refused_with_the_reason() {
    let claiming = |kind, size| {
        let mut header = Header::from_byte_slice(&tar(&["a="])[..512]).clone();
        header.set_entry_type(kind);
        header.set_size(size);
        header.set_cksum();
        header.as_bytes().to_vec()
    };
    let padded = [tar(&["a="]), vec![0; 2 << 20]].concat();
    for (archive, reason) in [
        (
            claiming(EntryType::Regular, 1 << 60),
            "larger than 1 MiB (raise --flag)",
        ),
        (
            claiming(EntryType::GNULongName, 1 << 60),
            "extended headers",
        ),
        (claiming(EntryType::GNUSparse, 0), "sparse"),
        (zstd::encode_all(&padded[..], 1).unwrap(), "larger than"),
        (tar(&["../a=1"]), "leads out"),
        (tar(&["a->a", "a/b=1"]), "loop of links"),
        (tar(&["a=>b"]), "hard link to the missing"),
        (tar(&["a/.wh...="]), "deletes nothing"),
        (b"<html>".to_vec(), "not a tar archive"),
        (b"\xfd7zXZ\0 and then no xz at all".to_vec(), "damaged"),
    ] {
        let message = Stack::of(&[]).push(&archive).unwrap_err().message;
        assert!(message.contains(reason), "{message}");
    }
}

#[test]
fn random_damage_is_no_panic_and_no_second_line() {
    let mut builder = Builder::new(Vec::new());
    builder
        .append_pax_extensions([("path", &b"x/y"[..]), ("mtime", b"1.5")])
        .unwrap();
    append(&mut builder, "a=1");
    let whole = builder.into_inner().unwrap();
    let (mut random, mut stack) = (fastrand::Rng::with_seed(1), Stack::of(&[]));
    for _ in 0..2000 {
        let mut archive = whole.clone();
        let start = random.choice([0, 1024]).unwrap();
        archive[start + random.usize(..160)] = random.u8(..);
        archive[512 + random.usize(..30)] = random.choice(*b"09 =\n.\xff").unwrap();
        let mut header = Header::from_byte_slice(&archive[start..][..512]).clone();
        header.set_cksum();
        archive[start..][..512].copy_from_slice(header.as_bytes());
        let error = stack.push(&archive).err();
        assert!(error.is_none_or(|error| !error.message.contains('\n')));
        stack.layers.truncate(1);
    }
}
