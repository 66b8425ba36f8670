//! Names, ids, logins and holds. Pulls and imports are in the integration tests.

use std::{
    fs, os::unix::fs::symlink, sync::atomic::AtomicBool, sync::atomic::Ordering::Relaxed, thread,
};

use serde_json::json;

use super::{challenge::Challenge, credentials::Credentials, settings::Pull, *};
use crate::{
    files::{archive::tests::tar, job::Job},
    lease::Leases,
    ring::block_on,
    spec::Id,
};

#[test]
fn names_mean_what_they_do_in_docker() {
    let digest = Digest::of("");
    for (written, full) in [
        ("debian", "docker.io/library/debian:latest"),
        (
            "docker://index.docker.io/debian:12",
            "docker.io/library/debian:12",
        ),
        (" me/app:V1.0 ", "docker.io/me/app:V1.0"),
        ("localhost/app", "localhost/app:latest"),
        ("localhost:5000", "docker.io/library/localhost:5000"),
        ("Example.COM:5000/a/b__c", "example.com:5000/a/b__c:latest"),
        ("[::1]:5000/a", "[::1]:5000/a:latest"),
        (&format!("a.b/c:d@{digest}"), &format!("a.b/c@{digest}")),
    ] {
        assert_eq!(written.parse::<Reference>().unwrap().to_string(), full);
    }
    for bad in [
        "",
        "App",
        "a:",
        "a//b",
        "a/../b",
        "a@md5:0",
        "http://a.b/c",
        "a.b:x/c",
        "a:b?c",
    ] {
        assert!(bad.parse::<Reference>().is_err(), "{bad}");
    }
}

#[test]
fn a_random_name_is_refused_or_reads_back_the_same() {
    let mut random = fastrand::Rng::with_seed(1);
    let pieces = [
        "a",
        "b0",
        "localhost",
        "/",
        "/",
        ".",
        ":",
        "-",
        "5",
        "@",
        "[::1]",
        "é",
        "\n",
        "A",
    ];
    for _ in 0..20_000 {
        let count = random.usize(..8);
        let text: String = (0..count).filter_map(|_| random.choice(pieces)).collect();
        match text.parse::<Reference>() {
            Ok(name) => assert_eq!(name.to_string().parse(), Ok(name), "{text:?}"),
            Err(message) => assert!(!message.to_string().contains('\n')),
        }
    }
}

#[test]
fn a_challenge_may_have_commas_in_quotes_and_values_without() {
    let challenge = Challenge::parse(r#"BEARER scope="r:a:pull,push", Realm=x,service="y""#);
    let values: Vec<_> = challenge.parameters.values().collect();
    assert_eq!(challenge.scheme, "bearer");
    assert_eq!(values, ["x", "r:a:pull,push", "y"]);
}

#[test]
fn a_login_goes_only_to_its_own_registry() {
    let config = json!({"credsStore": null, "auths": {
        "https://index.docker.io/v1/": {"auth": "hub"},
        "https://index.docker.io/v1/access-token": {"auth": "access"},
        "https://index.docker.io/v1/refresh-token": {"auth": "refresh"},
        "registry-1.docker.io": {"auth": "alias"},
        "https://a.example": {"auth": "old"},
        "https://b.example/refresh-token": {"auth": "refresh"},
        "c.example/v2/": {"auth": "api", "identitytoken": null},
        "a.example": {"username": "u", "password": "p"},
        "a.example/team": {"auth": "team"},
        "b.example": {},
    }});
    let file = tempfile::NamedTempFile::new().unwrap();
    fs::write(&file, format!("\u{feff}{config:#}").replace('\n', "\r\n")).unwrap();
    let load = |name: &str| {
        let Reference {
            registry,
            repository,
            ..
        } = name.parse().unwrap();
        let loaded = Credentials::load(Some(file.path()), &registry, &repository, &Job::default());
        loaded.unwrap().login
    };
    assert_eq!(load("debian").basic().unwrap(), "Basic hub");
    assert_eq!(load("a.example/teammate").basic().unwrap(), "Basic dTpw");
    assert_eq!(load("a.example/team/app").basic().unwrap(), "Basic team");
    assert_eq!(load("a.example:5000/app").basic(), None);
    assert_eq!(load("b.example/app").basic(), None);
    assert_eq!(load("c.example/app").basic().unwrap(), "Basic api");
}

/// A store in memory that never pulls.
struct Shelf(tempfile::TempDir, Store);

impl Shelf {
    fn new() -> Self {
        let dir = tempfile::tempdir_in("/dev/shm").unwrap();
        let settings = Settings {
            pull: Pull::Never,
            ..Settings::default()
        };
        let store = Store::new(dir.path(), settings);
        Self(dir, store)
    }

    fn add(&self, name: &str, content: u32) -> Digest {
        let path = self.0.path().join("tar");
        fs::write(&path, tar(&[format!("a={content}")])).unwrap();
        let (import, name) = (Import { path, select: None }, name.parse().unwrap());
        block_on(self.1.import(import, &name, |_| {}))
            .unwrap()
            .unwrap();
        id_of(content)
    }

    fn folder(&self, path: &str) -> PathBuf {
        let path = self.0.path().join(path);
        fs::create_dir_all(&path).map(|()| path).unwrap()
    }

    fn leases(&self, engine: &str) -> Leases {
        Leases::open(&self.folder(&format!("engines/{engine}"))).unwrap()
    }

    /// Removes what is unused, and says how many images are left.
    fn prune(&self) -> usize {
        self.1.prune().unwrap();
        fs::read_dir(&self.folder("images/v1/records"))
            .unwrap()
            .count()
    }

    fn acquire(&self, image: &str) -> crate::files::error::Result<Digest> {
        let leases = self.leases("serve-new");
        leases.mark_complete().unwrap();
        let acquired = block_on(self.1.acquire(image, &holder("a"), &leases, |_| {}));
        acquired.unwrap().map(|image| image.id)
    }
}

fn holder(id: &str) -> Id {
    id.parse().unwrap()
}

fn id_of(content: u32) -> Digest {
    let layer = Digest::of(tar(&[format!("a={content}")]));
    Digest::of(manifest::Configuration::bare(layer))
}

#[test]
fn the_start_of_an_id_yields_to_a_name_and_must_fit_only_one_image() {
    let shelf = Shelf::new();
    assert!(!shelf.1.contains("one") && fs::read_dir(&shelf.0).unwrap().next().is_none());
    let mut starts = std::collections::HashMap::new();
    let twins = |n| Some((starts.insert(id_of(n).hex()[..4].to_owned(), n)?, n));
    let (one, two) = (0..).find_map(twins).unwrap();
    let id = shelf.add("one", one);
    let start = &id.hex()[..4];
    assert_eq!(shelf.acquire(start), Ok(id));
    assert!(shelf.1.contains("one") && shelf.1.contains(start) && !shelf.1.contains(&start[..3]));
    let other = shelf.add("two", two);
    assert!(
        shelf
            .acquire(start)
            .unwrap_err()
            .message
            .contains("several images")
    );
    assert_eq!(shelf.acquire(&other.short()), Ok(other));
    let named = shelf.add(start, u32::MAX);
    assert_eq!(shelf.acquire(start), Ok(named));
}

#[test]
fn the_holds_of_an_engine_without_leases_count_until_they_are_taken_over() {
    let shelf = Shelf::new();
    let names = ["leased", "linked", "of-a-run", "symlinked"];
    let [leased, _, of_a_run, symlinked] = [0, 1, 2, 3].map(|n| shelf.add(names[n], n as u32));
    let old_engine = shelf.folder("engines/serve-old");
    let [linking, symlinking] = ["containers/b", "containers/c"].map(|path| shelf.folder(path));
    fs::write(old_engine.join("owner"), "serve-old").unwrap();
    fs::hard_link(old_engine.join("owner"), linking.join("owner")).unwrap();
    let name_file = layout::Layout::new(shelf.0.path()).name(&"linked".parse().unwrap());
    fs::hard_link(name_file, linking.join("image")).unwrap();
    symlink(symlinked.hex(), symlinking.join("image")).unwrap();
    let run = shelf.folder("engines/serve-old/runs/1f");
    symlink(of_a_run.hex(), run.join("image")).unwrap();

    assert_eq!(shelf.acquire("leased"), Ok(leased));
    let shown = old_engine.join(format!("runs/_leased-{}/image", leased.hex()));
    assert_eq!(fs::read_link(shown).unwrap(), PathBuf::from(leased.hex()));
    let listed = shelf.1.list().unwrap();
    assert!(listed.iter().all(|image| image.containers == 1));
    for name in names {
        shelf.1.remove(&name.parse().unwrap()).unwrap();
    }
    assert_eq!(shelf.prune(), 4);

    let successor = shelf.leases("serve-old");
    take_over_hold(&linking, &holder("b"), &successor).unwrap();
    take_over_hold(&symlinking, &holder("c"), &successor).unwrap();
    successor.mark_complete().unwrap();
    assert_eq!(shelf.prune(), 3);
    successor.release_all(&holder("b")).unwrap();
    assert_eq!(shelf.prune(), 2);
    shelf.leases("serve-new").release_all(&holder("a")).unwrap();
    assert_eq!(shelf.prune(), 1);
}

#[test]
fn an_acquired_image_stays_whole_while_its_name_is_moved_and_removed() {
    let dir = tempfile::tempdir_in("/dev/shm").unwrap();
    let engine = dir.path().join("engines/serve-a");
    fs::create_dir_all(&engine).unwrap();
    let leases = Leases::open(&engine).unwrap();
    leases.mark_complete().unwrap();
    let settings = Settings {
        pull: Pull::Never,
        ..Settings::default()
    };
    let open = || Store::new(dir.path(), settings.clone());
    let (name, enough) = ("localhost/app", AtomicBool::new(false));
    let churn = async || {
        let (store, name, path) = (open(), name.parse().unwrap(), dir.path().join("tar"));
        for round in (0..100_000).take_while(|_| !enough.load(Relaxed)) {
            fs::write(&path, tar(&[format!("version={round}")])).unwrap();
            let import = Import {
                path: path.clone(),
                select: None,
            };
            store.import(import, &name, |_| {}).await.unwrap();
            if round % 2 == 1 {
                store.remove(&name).and(store.prune()).unwrap();
            }
        }
    };
    thread::scope(|scope| {
        let churner = scope.spawn(|| block_on(churn()).unwrap());
        let launches = async {
            let (store, mut seen) = (open(), std::collections::HashSet::new());
            while seen.len() < 100 && !churner.is_finished() {
                if let Ok(image) = store.acquire(name, &holder("one"), &leases, |_| {}).await {
                    thread::yield_now();
                    seen.insert(fs::read(image.lower[0].join("version"))?);
                    leases.release_all(&holder("one"))?;
                }
            }
            std::io::Result::Ok(())
        };
        let launched = block_on(launches).unwrap();
        enough.store(true, Relaxed);
        launched.unwrap();
    });
    drop(open().remove(&name.parse().unwrap()));
    open().prune().unwrap();
    assert_eq!(
        fs::read_dir(dir.path().join("images/v1/layers"))
            .unwrap()
            .count(),
        0
    );
}
