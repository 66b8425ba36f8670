//! What the targets in `fuzz/` do with their input. None may panic, whatever the bytes.

use std::{fmt::Debug, str::FromStr};

use serde::{Serialize, de::DeserializeOwned};
use serde_json::Value;

use crate::{
    cgroup, journal, network,
    spec::{self, Cpus, PortRange, Publish, Signal, Size, Span, Spec, Timestamp, text},
};

/// What is accepted gets stored as JSON, and must come back the same.
pub fn survives_storage<T>(text: &str)
where
    T: FromStr + PartialEq + Debug + Serialize + DeserializeOwned,
{
    if let Ok(value) = text.parse::<T>() {
        let stored = serde_json::to_string(&value).expect("a value is stored");
        assert_eq!(
            serde_json::from_str::<T>(&stored).ok(),
            Some(value),
            "{text:?}"
        );
    }
}

pub fn units(bytes: &[u8]) {
    let text = String::from_utf8_lossy(bytes);
    survives_storage::<Size>(&text);
    survives_storage::<Span>(&text);
    survives_storage::<Cpus>(&text);
    survives_storage::<Timestamp>(&text);
    survives_storage::<Signal>(&text);
}

pub fn ports(bytes: &[u8]) {
    let text = String::from_utf8_lossy(bytes);
    survives_storage::<PortRange>(&text);
    survives_storage::<Publish>(&text);
}

/// A batch file: a valid spec survives storage, and an invalid one is refused in one line.
pub fn batch(bytes: &[u8]) {
    for text in text::lines(bytes, 512).flatten().flat_map(|line| line.text) {
        let spec = spec::from_json::<Spec>(text.as_bytes());
        match spec.and_then(|spec| spec.validate().map(|()| spec)) {
            Ok(spec) if spec.network_args.is_empty() => {
                let stored = serde_json::to_vec(&spec).expect("a spec is stored");
                assert_eq!(serde_json::from_slice(&stored).ok(), Some(spec));
            }
            Ok(_) => {}
            Err(error) => assert!(!error.0.contains(char::is_control), "{error:?}"),
        }
    }
}

/// Damage in the middle of a journal never costs the entry that follows it.
pub fn journal(bytes: &[u8]) {
    let mut file = b"\n".to_vec();
    file.extend_from_slice(bytes);
    file.push(b'\n');
    // Lines with the right checksum, which a fuzzer would hardly find, reach the parser behind it.
    for json in bytes.split(|byte| *byte == b'\n') {
        file.extend(format!("{:08x} ", crc32fast::hash(json)).bytes());
        file.extend(json.iter().chain(b"\n"));
    }
    journal::encode(&"last", &mut file).expect("an entry is stored");
    let folder = tempfile::tempdir().expect("a folder is made");
    std::fs::write(folder.path().join("journal"), file).expect("a file is written");
    let replay = journal::Replay::<Value>::read(folder.path()).expect("a journal is read");
    assert_eq!(replay.entries.last(), Some(&"last".into()));
    assert_eq!(replay.damage.len(), 1);
}

pub fn control_files(bytes: &[u8]) {
    let text = String::from_utf8_lossy(bytes);
    let (first, second) = text.split_once('\0').unwrap_or((&text, &text));
    cgroup::fuzz(first, second);
}

pub fn plugin_replies(bytes: &[u8]) {
    network::fuzz(bytes);
}

/// Keeps the targets alive between runs of the fuzzer, on its seeds with a few bytes changed.
#[test]
fn each_target_takes_its_seeds_and_their_mutations() {
    let mut random = fastrand::Rng::with_seed(1);
    type Target = fn(&[u8]);
    let targets: [(_, Target); _] = [
        ("batch", batch),
        ("control_files", control_files),
        ("journal", journal),
        ("plugin_replies", plugin_replies),
        ("ports", ports),
        ("units", units),
    ];
    for (name, target) in targets {
        for seed in std::fs::read_dir(format!("fuzz/seeds/{name}")).unwrap() {
            let seed = std::fs::read(seed.unwrap().path()).unwrap();
            for changes in 0..200 {
                let mut bytes = seed.clone();
                for _ in 0..changes % 4 {
                    bytes[random.usize(..seed.len())] = seed[random.usize(..seed.len())];
                }
                target(&bytes);
            }
        }
    }
}
