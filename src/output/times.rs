//! The order and the times of a container's output, for a spec with `log_times`.
//!
//! `times` is a log beside `stdout` and `stderr`, made at the first byte. It has an entry of two
//! little-endian numbers for each piece that the engine has moved: the nanoseconds since 1970, and
//! twice the offset at which the piece ends, plus one for stderr. A lost entry costs only precision.
//!
//! A piece begins where the one before it in its stream ends. When the stream changes, an empty
//! piece comes first, so that a reader from the end need not search far for that beginning.

use std::{
    io,
    path::Path,
    time::{Duration, SystemTime},
};

use super::{Stream, log::Log};
use crate::spec::{LogRotate, Size, Timestamp};

pub const TIMES: &str = "times";

#[derive(Clone, Copy)]
pub struct Entry {
    pub time: Timestamp,
    pub stream: Stream,
    pub end: u64,
}

impl Entry {
    pub const BYTES: usize = 16;

    pub fn decode(bytes: &[u8; Self::BYTES]) -> Self {
        let number = u128::from_le_bytes(*bytes);
        Self {
            time: Timestamp(SystemTime::UNIX_EPOCH + Duration::from_nanos(number as u64)),
            stream: Stream::BOTH[(number >> 64) as usize & 1],
            end: (number >> 65) as u64,
        }
    }

    fn encode(self) -> [u8; Self::BYTES] {
        let since_1970 = self.time.since(Timestamp(SystemTime::UNIX_EPOCH));
        let place = self.end << 1 | self.stream as u64;
        (u128::from(place) << 64 | u128::from(since_1970.as_nanos() as u64)).to_le_bytes()
    }
}

/// The writing end.
pub struct Times {
    log: Log,
    latest: Option<Stream>,
    /// Where the latest piece of each stream ends, unless an earlier engine has noted that.
    ends: [Option<u64>; 2],
}

impl Times {
    /// Goes on with the file if there `was_one`.
    pub fn open(dir: &Path, rotate: Option<LogRotate>, was_one: bool) -> io::Result<Self> {
        let rotate = rotate.map(|rotate| LogRotate {
            size: Size(rotate.size.0.next_multiple_of(Entry::BYTES as u64)),
            ..rotate
        });
        let log = match was_one {
            true => Log::reopen(dir.join(TIMES), rotate)?,
            false => Log::new(dir.join(TIMES), rotate),
        };
        Ok(Self {
            log,
            latest: None,
            ends: [(!was_one).then_some(0); 2],
        })
    }

    /// `log` has just grown.
    pub async fn note(&mut self, log: &Log) {
        let stream = match log.path().ends_with(Stream::Stderr.name()) {
            true => Stream::Stderr,
            false => Stream::Stdout,
        };
        let has_changed = self.latest.replace(stream).is_some_and(|was| was != stream);
        let start = self.ends[stream as usize].replace(log.end());
        let time = Timestamp::now();
        let ends = start.filter(|_| has_changed).into_iter().chain([log.end()]);
        let bytes = ends.flat_map(|end| Entry { time, stream, end }.encode());
        // After a torn entry, no other could be told from its neighbours.
        if self.log.end().is_multiple_of(Entry::BYTES as u64) {
            let _ = self.log.write(bytes.collect()).await;
        }
    }
}
