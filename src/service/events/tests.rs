use std::{fs, sync::Arc};

use futures_util::FutureExt;
use serde_json::Value;

use super::*;
use crate::{
    journal::Record,
    service::Code,
    spec::{Spec, Status, Timestamp},
};

fn view(number: usize, padding: usize) -> Arc<View> {
    let spec = Spec {
        command: vec!["x".repeat(padding)],
        ..Spec::default()
    };
    let id = number.to_string().parse().unwrap();
    let status = Status::queued(id, spec.into(), Timestamp::now());
    View::new(serde_json::from_value::<Record>(serde_json::json!({"status": status})).unwrap())
}

/// The number and cursor of every event after `cursor`.
async fn replay(events: &Events, mut cursor: Cursor) -> Result<Vec<(usize, Cursor)>, Code> {
    let mut seen = Vec::new();
    while cursor < events.end() {
        let bytes;
        (bytes, cursor) = events.read(cursor).await.map_err(|error| error.code)?;
        for line in str::from_utf8(&bytes).unwrap().lines() {
            let event: Value = serde_json::from_str(line).unwrap();
            let number = event["status"]["id"].as_str().unwrap().parse().unwrap();
            seen.push((number, event["cursor"].as_str().unwrap().parse().unwrap()));
        }
    }
    Ok(seen)
}

async fn numbers(events: &Events, cursor: Cursor) -> Result<Vec<usize>, Code> {
    let seen = replay(events, cursor).await?;
    Ok(seen.into_iter().map(|(number, _)| number).collect())
}

fn files(directory: &Path) -> Vec<std::path::PathBuf> {
    let entries = fs::read_dir(directory.join("events")).unwrap();
    let mut files: Vec<_> = entries.map(|entry| entry.unwrap().path()).collect();
    files.sort();
    files
}

#[tokio::test]
async fn a_cursor_gives_all_that_follows_it_or_has_expired() {
    for seed in 0..8 {
        let mut random = fastrand::Rng::with_seed(seed);
        let max_bytes = [64 << 10, 4 << 20][seed as usize % 2];
        let directory = tempfile::tempdir().unwrap();
        let mut events = Events::open(directory.path(), max_bytes);
        let mut cursors = vec![events.end()];
        for number in 0..300 {
            events.append(Kind::Created, &view(number, random.usize(..6000)));
            cursors.push(events.end());
            if random.u8(..10) == 0 {
                assert!(events.flush().await);
            }
            if random.u8(..120) == 0 {
                assert!(events.flush().await);
                events = Events::open(directory.path(), max_bytes);
            }
        }
        for from in (0..8).map(|_| random.usize(..=300)).chain([295, 300]) {
            match replay(&events, cursors[from]).await {
                Ok(seen) => {
                    let expected: Vec<_> = (from..300).map(|at| (at, cursors[at + 1])).collect();
                    assert_eq!(seen, expected, "seed {seed}");
                }
                Err(code) => {
                    assert_eq!(code, Code::CursorExpired, "seed {seed}");
                    assert!(max_bytes < 1 << 20 && from < 295, "seed {seed}");
                }
            }
        }
        assert!(events.flush().await);
        let sizes = files(directory.path()).into_iter();
        let total: u64 = sizes.map(|path| path.metadata().unwrap().len()).sum();
        assert!(total < max_bytes + (16 << 10), "seed {seed}: {total}");
    }
}

#[tokio::test]
async fn a_cursor_past_what_a_crash_left_goes_on_with_the_next_front() {
    let directory = tempfile::tempdir().unwrap();
    let events = Events::open(directory.path(), 1 << 20);
    (0..3).for_each(|number| events.append(Kind::Created, &view(number, 0)));
    events.flush().await;
    events.append(Kind::Created, &view(3, 0));
    let start = events.start();
    let unwritten = events.end();
    // The first line is damaged, and the third is torn.
    let file = &files(directory.path())[0];
    let mut bytes = fs::read(file).unwrap();
    bytes[40] ^= 1;
    fs::write(file, &bytes[..bytes.len() - 9]).unwrap();

    let events = Events::open(directory.path(), 1 << 20);
    events.append(Kind::Created, &view(4, 0));
    assert_eq!(numbers(&events, unwritten).await, Ok(vec![4]));
    assert_eq!(numbers(&events, start).await, Ok(vec![1, 4]));
    assert_eq!(events.past().await.last_events().len(), 2);
}

#[test]
fn a_cursor_of_another_directory_has_expired() {
    let directories = [(); 3].map(|()| tempfile::tempdir().unwrap());
    let [earlier, events, later] = directories
        .each_ref()
        .map(|directory| Events::open(directory.path(), 1 << 20));
    for cursor in [earlier.end(), later.end()] {
        let error = events.read(cursor).now_or_never().unwrap().unwrap_err();
        assert_eq!(error.code, Code::CursorExpired);
    }
}

#[tokio::test]
async fn without_a_disk_events_come_from_memory_up_to_a_bound() {
    let directory = tempfile::tempdir().unwrap();
    let in_the_way = directory.path().join("events");
    fs::write(&in_the_way, "").unwrap();
    let events = Events::open(directory.path(), 1 << 30);
    let start = events.start();
    events.append(Kind::Created, &view(0, 0));
    assert!(!events.flush().await);
    assert_eq!(numbers(&events, start).await, Ok(vec![0]));

    let large = view(1, 1 << 20);
    (0..log::MAX_UNWRITTEN_BYTES >> 20).for_each(|_| events.append(Kind::Changed, &large));
    events.append(Kind::Created, &view(2, 0));
    assert_eq!(numbers(&events, start).await, Err(Code::CursorExpired));

    fs::remove_file(in_the_way).unwrap();
    assert!(events.flush().await);
    let events = Events::open(directory.path(), 1 << 30);
    assert_eq!(numbers(&events, events.start()).await, Ok(vec![2]));
}
