use std::{fs, sync::Arc};

use super::*;
use crate::{
    ring,
    spec::{Id, Status, Timestamp},
};

fn new_seat(directory: &Directory) -> EngineDirectory {
    let name = EngineName::generate(Role::Server);
    EngineDirectory::take(directory, &name).unwrap().unwrap()
}

fn setting() -> (tempfile::TempDir, EngineDirectory) {
    let folder = tempfile::tempdir().unwrap();
    let home = new_seat(&Directory::open(folder.path()).unwrap());
    (folder, home)
}

fn reopen(home: &EngineDirectory) -> (Journal, Replay<u32>) {
    Journal::open(home.directory(), home.path()).unwrap()
}

#[test]
fn a_seat_has_one_holder_and_an_id_one_owner() {
    let (_folder, home) = setting();
    let (directory, id) = (home.directory(), Id::generate());
    assert!(
        EngineDirectory::take(directory, home.name())
            .unwrap()
            .is_none()
    );
    assert!(matches!(directory.lookup(&id), Ok(Lookup::Absent)));
    assert_eq!(home.claim(&id).unwrap(), Claim::Won);
    let other = new_seat(directory);
    assert_eq!(other.claim(&id).unwrap(), Claim::Taken);
    assert_eq!(other.reclaim(&id).unwrap(), Claim::Taken);
    assert_eq!(home.reclaim(&id).unwrap(), Claim::Won);

    let record = Record {
        status: Status::queued(id.clone(), Arc::default(), Timestamp::now()),
        submitted: None,
        served: false,
    };
    home.store(&record).unwrap();
    assert!(matches!(directory.lookup(&id), Ok(Lookup::Finished(stored)) if *stored == record));
    assert_eq!(home.reclaim(&id).unwrap(), Claim::Taken);
}

#[test]
fn a_journal_cut_anywhere_gives_its_whole_lines_and_goes_on() {
    let (_folder, home) = setting();
    reopen(&home).0.append([1, 22, 333]).unwrap();
    let path = home.path().join("journal");
    let bytes = fs::read(&path).unwrap();
    for cut in 0..=bytes.len() {
        fs::write(&path, &bytes[..cut]).unwrap();
        reopen(&home).0.append([4]).unwrap();
        let lines = bytes[..cut].iter().filter(|&&byte| byte == b'\n').count();
        let replay = reopen(&home).1;
        let whole = &[1, 22, 333][..lines.saturating_sub(1)];
        assert_eq!(replay.entries, [whole, &[4]].concat(), "cut at {cut}");
        assert_eq!(replay.damage, [""; 0]);
    }
}

#[test]
fn a_flipped_bit_is_reported_and_never_read_as_another_entry() {
    let (folder, home) = setting();
    let written: Vec<u32> = (1000..1020).collect();
    reopen(&home).0.append(&written).unwrap();
    let path = home.path().join("journal");
    let bytes = fs::read(&path).unwrap();
    let mut random = fastrand::Rng::with_seed(7);
    for _ in 0..200 {
        let mut damaged = bytes.clone();
        damaged[random.usize(..bytes.len() - 1)] ^= 1 << random.u8(..8);
        fs::write(&path, &damaged).unwrap();
        let replay = reopen(&home).1;
        assert_eq!(replay.damage.len(), 1);
        assert!(replay.entries.len() >= written.len() - 2);
        assert!(replay.entries.iter().all(|entry| written.contains(entry)));
        let copies = folder.path().join("damaged");
        let copy = fs::read_dir(&copies).unwrap().next().unwrap().unwrap();
        assert_eq!(fs::read(copy.path()).unwrap(), damaged);
        fs::remove_dir_all(copies).unwrap();
    }
}

#[test]
fn compaction_keeps_what_is_live_and_what_follows() {
    let (_folder, home) = setting();
    let (journal, _) = reopen(&home);
    ring::block_on(async {
        journal.append([1, 2, 3]).unwrap();
        journal.compact(vec![2]).await.unwrap();
        journal.append([4]).unwrap();
        journal.sync(Default::default()).await.unwrap();
    })
    .unwrap();
    assert_eq!(reopen(&home).1.entries, [2, 4]);
}

#[test]
fn without_room_for_its_reserve_a_journal_takes_only_what_may_use_it_and_keeps_its_file() {
    let (_folder, home) = setting();
    let (journal, _) = reopen(&home);
    journal.append([1]).unwrap();
    // No file can be that long, so the kernel refuses before it allocates anything.
    journal.set_reserve(1 << 63);
    journal.append([2]).unwrap_err();
    journal.append_from_reserve(3).unwrap();
    ring::block_on(journal.compact(vec![4]))
        .unwrap()
        .unwrap_err();
    journal.append_from_reserve(5).unwrap();
    assert!(!home.path().join("journal.old").exists());
    assert_eq!(reopen(&home).1.entries, [1, 3, 5]);
}

#[test]
fn a_new_engine_gets_its_directory_beside_a_sweep() {
    let folder = tempfile::tempdir().unwrap();
    let directory = Directory::open(folder.path()).unwrap();
    let name = EngineName::generate(Role::Foreground);
    fs::create_dir(directory.engine(&name)).unwrap();
    let swept = EngineDirectory::take_existing(&directory, &name);
    let swept = swept.unwrap().unwrap();
    let taker = std::thread::spawn(move || {
        let directory = Directory::open(folder.path()).unwrap();
        let home = EngineDirectory::take(&directory, &name).unwrap();
        home.is_some_and(|home| home.path().is_dir())
    });
    // Long enough for a taker that does not wait to have given up.
    std::thread::sleep(std::time::Duration::from_millis(50));
    swept.vacate().unwrap();
    drop(swept);
    assert!(taker.join().unwrap());
}
