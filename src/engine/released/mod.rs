//! Files as a release wrote them. Every later release must open them whole, so they never change.

use std::{fs, path::Path};

use super::ledger::Recovered;
use crate::{
    journal::{Directory, Lookup, Replay},
    lifecycle::Step,
    spec::{Id, Size},
};

const V1: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/src/engine/released/v1");

fn id(text: &str) -> Id {
    text.parse().unwrap()
}

#[test]
fn a_version_1_journal_gives_its_containers_with_all_they_hold() {
    let recovered = Recovered::from_replay(Replay::read(Path::new(V1)).unwrap(), None);
    assert_eq!(recovered.damage, [""; 0]);
    assert!(recovered.cgroups.is_some());
    assert_eq!(recovered.finished[&id("done")].status.exit_code, Some(3));

    let live = &recovered.live[&id("live")];
    let (spec, submitted) = live.specs.clone().unwrap();
    assert_eq!(spec.limits.memory, Some(Size(128 << 20)));
    assert_eq!(submitted.unwrap().limits.memory, Some(Size(64 << 20)));
    assert!(spec.ports.as_ref().unwrap()[0].contains(31005));
    let state = live.state.as_ref().unwrap();
    assert_eq!(state.intent.step, Step::Run);
    assert!(state.holdings.cgroup.is_some() && state.holdings.process.is_some());
    assert!(live.process.as_ref().unwrap().seccomp.is_some());
}

#[test]
fn a_version_1_result_opens() {
    let folder = tempfile::tempdir().unwrap();
    let directory = Directory::open(folder.path()).unwrap();
    let container = directory.container(&id("done"));
    fs::create_dir(&container).unwrap();
    fs::copy(format!("{V1}/status.json"), container.join("status.json")).unwrap();
    let Ok(Lookup::Finished(record)) = directory.lookup(&id("done")) else {
        panic!("it is not read as a result");
    };
    assert_eq!(record.status.exit_code, Some(3));
    assert_eq!(record.status.spec.labels["k"], "v");
    assert!(record.served);
}
