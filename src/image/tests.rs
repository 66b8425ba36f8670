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

    fn untag(&self, name: &str) {
        untag(&self.1, name).unwrap();
    }

    fn listed(&self) -> Vec<(String, Digest)> {
        let catalog = self.1.catalog().unwrap();
        let listings = catalog.iter().flat_map(|(entry, _)| entry.listings(0));
        let mut listed = Vec::from_iter(listings.map(|image| (image.name, image.id)));
        listed.sort_by_key(|(name, id)| (name.clone(), id.hex()));
        listed
    }

    /// Removes what is unused, and says how many images are left.
    fn prune(&self) -> usize {
        self.1.prune().unwrap();
        fs::read_dir(self.folder("images/v1/records"))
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

fn untag(store: &Store, name: &str) -> Result<(), ImageError> {
    let full = name.parse::<Reference>()?.to_string();
    let names = store.entry(name)?.names;
    store.untag(names.iter().find(|name| name.name == full).unwrap())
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
    let catalog = shelf.1.catalog().unwrap();
    assert!(catalog.iter().all(|(_, holders)| holders.len() == 1));
    for name in names {
        shelf.untag(name);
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
                untag(&store, "localhost/app").and(store.prune()).unwrap();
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
    drop(untag(&open(), name));
    open().prune().unwrap();
    assert_eq!(
        fs::read_dir(dir.path().join("images/v1/layers"))
            .unwrap()
            .count(),
        0
    );
}

#[test]
fn an_image_with_only_a_lease_is_listed_and_launched_by_its_id() {
    let shelf = Shelf::new();
    let id = shelf.add("app", 1);
    let leases = shelf.leases("../service");
    shelf.1.lease("app", &holder("web"), &leases).unwrap();
    shelf.untag("app");
    assert_eq!(shelf.prune(), 1);
    assert_eq!(shelf.listed(), [("<none>".into(), id)]);
    assert_eq!(shelf.1.describe(&id.short()).unwrap().id, id);
    assert_eq!(shelf.acquire(&id.to_string()), Ok(id));

    leases.release_all(&holder("web")).unwrap();
    shelf.leases("serve-new").release_all(&holder("a")).unwrap();
    assert_eq!(shelf.listed(), []);
    assert!(
        shelf
            .1
            .describe(&id.to_string())
            .unwrap_err()
            .is_unknown_image()
    );
    assert_eq!(shelf.prune(), 0);
    let refused = shelf.acquire(&id.to_string()).unwrap_err();
    assert!(refused.message.starts_with("there is no image with the id"));
}

#[test]
fn a_discarded_image_cannot_be_leased_while_it_waits_for_the_prune() {
    let shelf = Shelf::new();
    let id = shelf.add("app", 1);
    let leases = shelf.leases("../service");
    let lease = || shelf.1.lease(&id.to_string(), &holder("web"), &leases);
    lease().unwrap();
    shelf.1.discard(id).unwrap();
    // The first lease still counts.
    lease().unwrap();
    leases.release_all(&holder("web")).unwrap();
    shelf.1.discard(id).unwrap();
    assert!(lease().unwrap_err().is_unknown_image());
    assert_eq!(leases.holders(), []);
}

#[test]
fn an_image_leased_by_its_id_stays_whole_while_another_process_prunes() {
    let shelf = Shelf::new();
    let leases = shelf.leases("../service");
    let remover = Store::new(shelf.0.path(), Settings::default());
    for round in 0..200 {
        let id = shelf.add("app", round);
        let lease = || shelf.1.lease(&id.to_string(), &holder("web"), &leases);
        shelf.untag("app");
        let leased = thread::scope(|scope| {
            scope.spawn(|| remover.prune().unwrap());
            loop {
                let leased = lease();
                if leased.is_err() || fastrand::u8(..16) == 0 {
                    break leased;
                }
                leases.release_all(&holder("web")).unwrap();
            }
        });
        match leased {
            Ok(image) => assert!(image.lower[0].join("a").exists(), "round {round}"),
            Err(error) => assert!(error.is_unknown_image(), "{error}"),
        }
        leases.release_all(&holder("web")).unwrap();
    }
    assert_eq!(shelf.prune(), 0);
}

#[test]
fn held_names_are_hidden_at_once_and_go_when_no_old_engine_can_launch_by_them() {
    let shelf = Shelf::new();
    let held = |id: Digest| format!("localhost/sortie-held:{}", id.hex());
    let tagged = shelf.add("app", 1);
    shelf.add(&held(tagged), 1);
    let untagged = shelf.add(&held(id_of(2)), 2);
    // Release 0.2 kept no index of the names.
    fs::remove_dir_all(shelf.folder("images/v1/by-id")).unwrap();
    let owner = shelf.folder("engines/serve-old").join("owner");
    let link = shelf.folder("containers/b").join("owner");
    fs::write(&owner, "serve-old").unwrap();
    fs::hard_link(&owner, &link).unwrap();
    let expected = [
        ("<none>".into(), untagged),
        ("docker.io/library/app:latest".into(), tagged),
    ];
    let stored_names = || {
        fs::read_dir(shelf.folder("images/v1/names"))
            .unwrap()
            .count()
    };

    shelf.1.migrate().unwrap();
    assert_eq!(stored_names(), 3);
    assert_eq!(shelf.listed(), expected);
    assert_eq!(shelf.1.entry(&tagged.to_string()).unwrap().names.len(), 1);

    fs::remove_file(link).unwrap();
    shelf.1.migrate().unwrap();
    assert_eq!(stored_names(), 1);
    assert_eq!(shelf.prune(), 2);
    assert_eq!(shelf.listed(), expected);
    // An attempt that a new engine recovers from an old journal still says the held name.
    assert_eq!(shelf.acquire(&held(untagged)), Ok(untagged));
    shelf.untag("app");
    assert_eq!(shelf.prune(), 1);
}

#[test]
fn a_draft_is_never_listed_and_goes_with_the_folder_of_its_maker() {
    let shelf = Shelf::new();
    let scratch = shelf.1.scratch().unwrap();
    let folder = scratch.path.clone();
    shelf.add(&scratch.draft_name().to_string(), 1);
    assert_eq!(shelf.prune(), 1);
    assert_eq!(shelf.listed(), []);

    // A killed maker leaves its folder, unlocked.
    drop(scratch);
    fs::create_dir(&folder).unwrap();
    fs::write(folder.join("archive"), "half").unwrap();
    assert_eq!(shelf.prune(), 0);
    assert!(!folder.exists());
}
