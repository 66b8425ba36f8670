//! Ends the containers that are filling the directory's file system, before it is full.
//!
//! From twice the [reserve](crate::files::reserve) on, the engine measures its containers each time
//! that the free space has moved by an eighth. They are to blame only if their growth in between
//! explains the loss. The more one uses, the earlier it is then ended. So the largest writer on the host
//! goes first, although each engine looks only at its own.

use std::{collections::HashMap, rc::Rc, time::Duration};

use rustix::time::{ClockId, clock_gettime};

use super::{Engine, container::Container};
use crate::{
    files::reserve::Room,
    lifecycle::{Event, Fact},
    rootfs::VolumeGrowth,
    spec::{Failure, Id, Limit, Stage},
};

/// Every pair of amounts here is of these.
const UNITS: [&str; 2] = ["bytes", "files"];
/// What the fastest writers take in a second.
const FASTEST: [u64; 2] = [4 << 30, 500_000];
/// The least change of the free space between two surveys. Containers that have added less than
/// half of it are never to blame.
const LEAST_STEP: [u64; 2] = [1 << 20, 256];
/// A container that has changed no file for so long is at rest.
const REST: Duration = Duration::from_secs(2);
const PAUSE_WHILE_FILLING: Duration = Duration::from_millis(1);
const PAUSE_AT_REST: Duration = Duration::from_millis(10);
const LONGEST_PAUSE: Duration = Duration::from_secs(1);

/// The file system at one moment.
#[derive(Clone, Copy)]
struct Reading {
    rooms: [Room; 2],
    /// From the epoch, by the clock that dates files.
    time: Duration,
}

struct Survey {
    /// From just before it.
    reading: Reading,
    containers: HashMap<Id, ([u64; 2], Option<VolumeGrowth>)>,
}

/// A container that is writing.
struct Suspect {
    container: Rc<Container>,
    used: [u64; 2],
    grown: [u64; 2],
}

impl Reading {
    fn take(engine: &Engine) -> Option<Self> {
        let now = clock_gettime(ClockId::RealtimeCoarse);
        Some(Self {
            rooms: Room::of(&rustix::fs::fstatvfs(engine.home.folder()).ok()?),
            time: Duration::try_from(now).ok()?,
        })
    }

    fn is_low(&self, kind: usize) -> bool {
        self.rooms[kind].free < 2 * self.rooms[kind].reserve
    }

    /// How much more has to be taken before the next survey. `last` is the reading of the last one.
    fn until_survey(&self, kind: usize, last: Option<&Self>) -> u64 {
        let Room { free, reserve } = self.rooms[kind];
        if reserve == 0 {
            return u64::MAX;
        }
        let until_low = (free + 1).saturating_sub(2 * reserve);
        let Some(then) = last.map(|last| last.rooms[kind].free) else {
            return until_low;
        };
        let step = (then / 8).max(LEAST_STEP[kind]);
        until_low.max(match free {
            // Space was freed, so the last survey is no longer one to compare with.
            _ if free >= then + step => 0,
            _ if then == 0 => u64::MAX,
            _ => free.saturating_sub(then.saturating_sub(step)),
        })
    }
}

/// Runs for as long as the engine has containers.
pub async fn guard(engine: Engine) {
    let mut last: Option<Survey> = None;
    let mut before: Option<Reading> = None;
    tokio::time::sleep(PAUSE_WHILE_FILLING).await;
    while !engine.containers.borrow().is_empty() {
        let Some(now) = Reading::take(&engine) else {
            tokio::time::sleep(LONGEST_PAUSE).await;
            continue;
        };
        let before = before.replace(now).unwrap_or(now);
        last.take_if(|_| !now.is_low(0) && !now.is_low(1));
        let surveyed = last.as_ref().map(|survey| &survey.reading);
        let left = [0, 1].map(|kind| now.until_survey(kind, surveyed));
        if left.contains(&0) {
            // A build cache goes before any container does.
            if last.is_none() {
                tokio::task::spawn_local(engine.launcher.images().relieve());
            }
            last = Some(survey(&engine, last, before, now).await);
            continue;
        }
        let is_filling = (0..2).any(|kind| now.rooms[kind].free < before.rooms[kind].free);
        let shortest = if is_filling {
            PAUSE_WHILE_FILLING
        } else {
            PAUSE_AT_REST
        };
        let [bytes, files] = [0, 1].map(|kind| left[kind] as f64 / FASTEST[kind] as f64);
        let seconds = bytes.min(files).min(LONGEST_PAUSE.as_secs_f64());
        tokio::time::sleep(Duration::from_secs_f64(seconds).max(shortest)).await;
    }
    engine.is_guarded.set(false);
}

/// Ends those who are to blame for the loss since the `last` survey, or else since the reading `before`.
async fn survey(engine: &Engine, last: Option<Survey>, before: Reading, now: Reading) -> Survey {
    let (then, mut known) = last.map_or((before, HashMap::new()), |it| (it.reading, it.containers));
    let mut all = engine.all();
    all.retain(|container| container.step().has_process());
    let with_growth = all.iter().map(|container| {
        let growth = known
            .get_mut(container.id())
            .and_then(|known| known.1.take());
        (&**container.resources(), growth)
    });
    let measured = engine.launcher.footprints(with_growth.collect(), then.time);
    let measured = measured.await.unwrap_or_default();

    let mut containers = HashMap::new();
    let mut suspects = Vec::new();
    for (container, (footprint, growth)) in all.into_iter().zip(measured) {
        let used = footprint.used;
        let grown = match known.get(container.id()) {
            Some((earlier, _)) => [0, 1].map(|kind| used[kind].saturating_sub(earlier[kind])),
            None => footprint.new,
        };
        containers.insert(container.id().clone(), (used, growth));
        if footprint.changed >= now.time.saturating_sub(REST) {
            suspects.push(Suspect {
                container,
                used,
                grown,
            });
        }
    }
    let rooms = Reading::take(engine).unwrap_or(now).rooms;
    for (kind, room) in rooms.into_iter().enumerate() {
        let lost = then.rooms[kind].free.saturating_sub(now.rooms[kind].free);
        for culprit in culprits(&suspects, kind, lost, room) {
            end(engine, culprit, kind, room);
        }
    }
    Survey {
        reading: now,
        containers,
    }
}

fn culprits(suspects: &[Suspect], kind: usize, lost: u64, room: Room) -> Vec<&Suspect> {
    let growths = || suspects.iter().map(|suspect| suspect.grown[kind]);
    let grown: u64 = growths().sum();
    let [free, reserve] = [room.free, room.reserve].map(u128::from);
    // Other engines may have writers too. So the share of the loss that this one's must explain falls
    // with the free space, from a half to a thirty-second.
    let explains = u128::from(grown) * 2 * reserve >= u128::from(lost) * free.max(reserve / 16);
    if !explains || grown.min(lost) < LEAST_STEP[kind] / 2 {
        return Vec::new();
    }
    let fastest = growths().max().unwrap_or(0);
    let is_culprit = |suspect: &&Suspect| {
        // The bound is the reserve for a huge container, and a third of its own use for a small one.
        let used = u128::from(suspect.used[kind]);
        suspect.grown[kind] > fastest / 2 && free * (used + 3 * reserve) < reserve * used
    };
    suspects.iter().filter(is_culprit).collect()
}

fn end(
    engine: &Engine,
    Suspect {
        container, used, ..
    }: &Suspect,
    kind: usize,
    room: Room,
) {
    if !container.step().has_process() {
        return;
    }
    let message = format!(
        "it used {} {} and was adding more, when the file system of {:?} had {} left",
        used[kind],
        UNITS[kind],
        engine.home.directory().path(),
        room.free
    );
    container.observe(engine, Fact::Error(Failure::new(Stage::Running, message)));
    container.send(engine, Event::Exceeded(Limit::Disk));
}
