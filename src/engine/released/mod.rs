//! Files as a release wrote them. Every later release must open them whole, so they never change.

use std::{fs, path::Path};

use tokio::{io::AsyncWriteExt, net::UnixStream};

use super::{
    Connection,
    format::Entry,
    journal::Recovered,
    protocol::{Command, Greeting, Message, Request},
    run::Notice,
};
use crate::{
    journal::{Directory, Lookup, Replay},
    lifecycle::Step,
    ring,
    spec::{Id, Size, State},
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
    assert_eq!(Step::from(state.intent.step), Step::Run);
    assert!(state.resources.cgroup.is_some() && state.resources.process.is_some());
    assert!(live.process.as_ref().unwrap().seccomp.is_some());
}

/// Those of a status and its usage that a reader of version 1 ignores.
const LATER_FIELDS: [&str; 4] = [
    "collected",
    "cpu_user_seconds",
    "cpu_system_seconds",
    "peak_rss_bytes",
];

fn remove_later_fields(value: &mut serde_json::Value) {
    match value {
        serde_json::Value::Object(fields) => {
            fields.retain(|name, _| !LATER_FIELDS.contains(&name.as_str()));
            fields.values_mut().for_each(remove_later_fields);
        }
        serde_json::Value::Array(items) => items.iter_mut().for_each(remove_later_fields),
        _ => {}
    }
}

/// Reads `json` as a `T` and writes it again.
fn assert_keeps_its_form<T: serde::Serialize + serde::de::DeserializeOwned>(json: &str) {
    let mut again = serde_json::to_value(serde_json::from_str::<T>(json).unwrap()).unwrap();
    remove_later_fields(&mut again);
    let released: serde_json::Value = serde_json::from_str(json).unwrap();
    assert_eq!(again, released);
}

/// Version 2 of the journal leaves out the fields that hold their defaults.
fn remove_defaults(value: &mut serde_json::Value) {
    use serde_json::json;
    if let Some(fields) = value.as_object_mut() {
        let defaults = [json!(null), json!(false), json!([]), json!({})];
        fields.retain(|_, value| !defaults.contains(value));
        fields.values_mut().for_each(remove_defaults);
    }
}

#[test]
fn an_entry_of_version_1_loses_nothing_when_it_is_written_again() {
    let journal = fs::read_to_string(format!("{V1}/journal")).unwrap();
    for json in journal.lines().skip(1).map(|line| &line[9..]) {
        let entry: Entry = serde_json::from_str(json).unwrap();
        let mut again = serde_json::to_value(entry).unwrap();
        let mut released = serde_json::from_str(json).unwrap();
        remove_defaults(&mut again);
        remove_defaults(&mut released);
        assert_eq!(again, released);
    }
}

#[test]
fn messages_are_written_as_version_1_wrote_them() {
    // The second release added to the protocol, and kept its version.
    let files = ["protocol", "protocol-additions"];
    let samples = files.map(|name| fs::read_to_string(format!("{V1}/{name}")).unwrap());
    for line in samples.concat().lines() {
        match line.split_once(' ').unwrap() {
            ("greeting", json) => assert_keeps_its_form::<Greeting>(json),
            ("request", json) => assert_keeps_its_form::<Request>(json),
            ("notice", json) => assert_keeps_its_form::<Notice>(json),
            (_, json) => assert_keeps_its_form::<Message>(json),
        }
    }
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

#[test]
fn a_front_follows_an_engine_of_version_1() {
    let sample = |file: &str, start: &str| {
        let lines = fs::read_to_string(format!("{V1}/{file}")).unwrap();
        let mut messages = lines
            .lines()
            .filter_map(|line| line.strip_prefix("message "));
        format!(
            "{}\n",
            messages.find(|json| json.starts_with(start)).unwrap()
        )
    };
    let said = [
        sample("protocol", r#"{"hello""#),
        sample("protocol", r#"{"reply""#),
        sample("protocol-additions", r#"{"changed""#),
    ];
    let conversation = async {
        let (front, mut engine) = UnixStream::pair().unwrap();
        engine.write_all(said.concat().as_bytes()).await.unwrap();
        let mut connection = Connection::over(front).await.unwrap();
        let reply = connection.client.call(Command::Retire);
        let report = connection.changes.next().await.unwrap();
        assert!(reply.await.is_ok());
        assert_eq!(report.outline.state, State::Finished);
        assert_eq!(report.to_record().status.exit_code, Some(3));
    };
    ring::block_on(conversation).unwrap();
}
