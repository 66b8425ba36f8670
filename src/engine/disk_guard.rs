//! Ends the container that uses most before the directory's file system is full.
//!
//! The more a container uses, the earlier it is ended. So the largest on the host goes first,
//! although each engine looks only at its own.

use std::{collections::HashMap, rc::Rc, time::Duration};

use super::{Engine, container::Container};
use crate::{
    lifecycle::{Event, Fact},
    rootfs::Footprint,
    spec::{Failure, Id, Limit, Stage},
};

/// What the fastest writers take in a second, in bytes and in files.
const FASTEST: [u64; 2] = [4 << 30, 500_000];
/// The bounds of the reserve, which is a twentieth of the file system and never over a quarter.
const RESERVE: [(u64, u64); 2] = [(64 << 20, 2 << 30), (2_000, 200_000)];
/// A container that has added so much since the reserve was reached has a part in the shortage.
const GROWTH: [u64; 2] = [1 << 20, 256];
const PAUSE_WHILE_FILLING: Duration = Duration::from_millis(1);
const PAUSE_AT_REST: Duration = Duration::from_millis(10);
const LONGEST_PAUSE: Duration = Duration::from_secs(1);

/// The file system's bytes, or its files.
#[derive(Clone, Copy)]
struct Room {
    free: u64,
    /// Zero where the file system has no such bound.
    reserve: u64,
}

impl Room {
    fn of(engine: &Engine) -> Option<[Self; 2]> {
        let found = rustix::fs::fstatvfs(engine.home.folder()).ok()?;
        let bytes = |blocks: u64| blocks.saturating_mul(found.f_frsize);
        let room = |free, size: u64, (least, most)| Self {
            free,
            reserve: (size / 20).clamp(least, most).min(size / 4),
        };
        Some([
            room(bytes(found.f_bavail), bytes(found.f_blocks), RESERVE[0]),
            room(found.f_favail, found.f_files, RESERVE[1]),
        ])
    }

    fn is_short(self) -> bool {
        self.free < self.reserve
    }

    /// The bound is the reserve for a huge container, and a third of its own use for a small one.
    fn is_too_little_beside(self, used: u64) -> bool {
        let [free, reserve, used] = [self.free, self.reserve, used].map(u128::from);
        free * (used + 3 * reserve) < reserve * used
    }
}

/// Runs for as long as the engine has containers.
pub async fn guard(engine: Engine) {
    // What each used when it was first seen in the present shortage.
    let mut first_seen = HashMap::new();
    let (mut surveyed_at, mut before) = ([u64::MAX; 2], [u64::MAX; 2]);
    tokio::time::sleep(PAUSE_WHILE_FILLING).await;
    while !engine.containers.borrow().is_empty() {
        let Some(rooms) = Room::of(&engine) else {
            tokio::time::sleep(LONGEST_PAUSE).await;
            continue;
        };
        let free = rooms.map(|room| room.free);
        let marks = [0, 1].map(|kind| rooms[kind].reserve.min(surveyed_at[kind] / 8 * 7));
        if !rooms.iter().any(|room| room.is_short()) {
            (first_seen, surveyed_at) = (HashMap::new(), [u64::MAX; 2]);
        } else if (0..2).any(|kind| free[kind] < marks[kind]) {
            survey(&engine, &mut first_seen).await;
            surveyed_at = free;
            continue;
        } else {
            surveyed_at = [0, 1].map(|kind| surveyed_at[kind].max(free[kind]));
        }
        let is_filling = (0..2).any(|kind| free[kind] < before[kind]);
        before = free;
        let soonest = (0..2).filter(|&kind| rooms[kind].reserve > 0).map(|kind| {
            let seconds = free[kind].saturating_sub(marks[kind]) as f64 / FASTEST[kind] as f64;
            Duration::from_secs_f64(seconds.min(LONGEST_PAUSE.as_secs_f64()))
        });
        let shortest = if is_filling {
            PAUSE_WHILE_FILLING
        } else {
            PAUSE_AT_REST
        };
        tokio::time::sleep(soonest.min().unwrap_or(LONGEST_PAUSE).max(shortest)).await;
    }
    engine.is_guarded.set(false);
}

async fn survey(engine: &Engine, first_seen: &mut HashMap<Id, [u64; 2]>) {
    let mut all: Vec<Rc<Container>> = engine.all();
    all.retain(|it| it.step().has_process());
    let footprints = engine
        .launcher
        .footprints(all.iter().map(|it| &**it.resources()))
        .await;
    let (Ok(footprints), Some(rooms)) = (footprints, Room::of(engine)) else {
        return;
    };
    let earlier = std::mem::take(first_seen);
    let uses = footprints
        .iter()
        .map(|&Footprint { bytes, files }| [bytes, files]);
    let uses: Vec<_> = all.iter().zip(uses).collect();
    for &(container, used) in &uses {
        let first = earlier.get(container.id()).copied().unwrap_or(used);
        first_seen.insert(container.id().clone(), first);
    }
    for (kind, unit) in ["bytes", "files"].into_iter().enumerate() {
        // One that is small and at rest is spared on a disk that something else has filled.
        let has_a_part = |(container, used): &&(&Rc<Container>, [u64; 2])| {
            used[kind] >= rooms[kind].reserve / 4
                || used[kind] >= first_seen[container.id()][kind] + GROWTH[kind]
        };
        let largest = uses
            .iter()
            .filter(has_a_part)
            .max_by_key(|(_, used)| used[kind]);
        if let Some((container, used)) = largest
            && rooms[kind].is_too_little_beside(used[kind])
            && container.step().has_process()
        {
            let message = format!(
                "it used {} {unit}, and the file system of {:?} had {} left",
                used[kind],
                engine.home.directory().path(),
                rooms[kind].free
            );
            container.observe(engine, Fact::Error(Failure::new(Stage::Running, message)));
            return container.send(engine, Event::Exceeded(Limit::Disk));
        }
    }
}
