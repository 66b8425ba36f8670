//! Images: pulling them, importing them and running them.

mod discovery;
mod imports;
mod launches;
mod logins;
pub mod mock;
mod proxies;
mod pulls;
mod pushes;
pub mod registry;

use crate::harness::*;

/// A rig whose sortie directory is in memory, since every layer syncs its file system.
fn rig() -> Rig {
    let mut rig = Rig::new();
    rig.tmpfs(&rig.path("memory"), "");
    rig.dir = rig.path("memory/dir");
    rig
}

/// `sortie image`, with no login but what the test writes to `config.json`.
fn image(rig: &Rig, args: &[&str]) -> std::process::Command {
    let mut command = rig.sortie(&["image"]);
    command
        .args(args)
        .env("DOCKER_CONFIG", &rig.root)
        .env("NO_PROXY", "*");
    command
}

/// How many entries a folder of the store has.
fn stored(rig: &Rig, folder: &str) -> usize {
    let folder = format!("{}/images/v1/{folder}", rig.dir);
    std::fs::read_dir(folder).map_or(0, Iterator::count)
}

/// Each has a directory, and some files beside that.
fn layers(rig: &Rig) -> usize {
    let entries = std::fs::read_dir(format!("{}/images/v1/layers", rig.dir))
        .into_iter()
        .flatten();
    entries
        .flatten()
        .filter(|entry| entry.path().is_dir())
        .count()
}

#[track_caller]
fn assert_store_is_empty(rig: &Rig) {
    let counts = ["names", "records", "layers", "tmp"].map(|folder| stored(rig, folder));
    assert_eq!(counts, [0; 4]);
}
