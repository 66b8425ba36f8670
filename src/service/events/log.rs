//! The event log as the front's thread sees it: its segments, and their newest parts in memory.
//! Nothing here touches a file.

use std::{collections::VecDeque, path::PathBuf, time::SystemTime};

use super::{
    Cursor,
    files::{self, Changes, Piece},
};
use crate::journal;

/// The log is let go of in this many parts.
const PARTS: u64 = 8;
/// Bounds the files that restarts leave.
const MAX_SEGMENTS: usize = 1024;
/// Written events that stay in memory for readers that keep up.
const TAIL_BYTES: usize = 128 << 10;
/// When this much waits for the disk, the log starts over and every cursor expires.
pub const MAX_UNWRITTEN_BYTES: u64 = 64 << 20;

/// The events of one file.
#[derive(Default)]
struct Segment {
    begun: u64,
    bytes: u64,
    /// How many of the bytes are in the file.
    written: u64,
    /// The last bytes, among them all that are not written.
    tail: Vec<u8>,
}

impl Segment {
    /// Its name is later than that of `last`, also if the clock was set back.
    fn after(last: Option<&Self>) -> Self {
        let now = SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default();
        let begun = (now.as_micros() as u64).max(last.map_or(0, |last| last.begun + 1));
        Self {
            begun,
            ..Self::default()
        }
    }

    /// The bytes from `offset` on, if they are in memory.
    fn tail_from(&self, offset: u64) -> Option<&[u8]> {
        let skipped = offset.checked_sub(self.bytes - self.tail.len() as u64)?;
        self.tail.get(skipped as usize..)
    }
}

pub struct Log {
    pub folder: PathBuf,
    pub max_bytes: u64,
    /// Oldest first.
    closed: VecDeque<Segment>,
    current: Segment,
    /// Of all segments together.
    unwritten: u64,
    /// Segments that were let go of, and whose files may still be there.
    pruned: Vec<u64>,
}

/// Where the events after a cursor are.
pub enum Source<'a> {
    Memory(&'a [u8]),
    /// In this file, up to this offset.
    File(PathBuf, u64),
    Expired,
}

impl Log {
    /// `stored` has the name and the length of each file, oldest first.
    pub fn new(folder: PathBuf, max_bytes: u64, stored: Vec<(u64, u64)>) -> Self {
        let segment = |(begun, bytes)| Segment {
            begun,
            bytes,
            written: bytes,
            tail: Vec::new(),
        };
        let closed = VecDeque::from_iter(stored.into_iter().map(segment));
        Self {
            folder,
            max_bytes,
            current: Segment::after(closed.back()),
            closed,
            unwritten: 0,
            pruned: Vec::new(),
        }
    }

    fn segments(&self) -> impl Iterator<Item = &Segment> {
        self.closed.iter().chain([&self.current])
    }

    pub fn paths(&self) -> Vec<PathBuf> {
        self.segments()
            .map(|segment| files::path(&self.folder, segment.begun))
            .collect()
    }

    pub fn start(&self) -> Cursor {
        let segment = self.closed.front().unwrap_or(&self.current).begun;
        Cursor { segment, offset: 0 }
    }

    pub fn end(&self) -> Cursor {
        Cursor {
            segment: self.current.begun,
            offset: self.current.bytes,
        }
    }

    /// `event` is its JSON, in parts.
    pub fn append(&mut self, event: &[&[u8]]) {
        if self.unwritten > MAX_UNWRITTEN_BYTES {
            tracing::warn!("the event log starts over, since it cannot be written");
            self.roll(0);
        } else if self.current.bytes >= self.max_bytes / PARTS {
            self.roll(self.max_bytes - self.max_bytes / PARTS);
        }
        let before = self.current.tail.len();
        journal::encode_json(event, &mut self.current.tail);
        let added = (self.current.tail.len() - before) as u64;
        self.current.bytes += added;
        self.unwritten += added;
    }

    /// Begins a new segment, and keeps at most `bytes` of the older ones.
    fn roll(&mut self, bytes: u64) {
        let next = Segment::after(Some(&self.current));
        let mut last = std::mem::replace(&mut self.current, next);
        if last.written == last.bytes {
            last.tail = Vec::new();
        }
        self.closed.push_back(last);
        self.prune(bytes);
    }

    /// Lets go of the oldest segments until the closed ones have at most `bytes`.
    pub fn prune(&mut self, bytes: u64) {
        let mut total: u64 = self.closed.iter().map(|segment| segment.bytes).sum();
        while (total > bytes || self.closed.len() > MAX_SEGMENTS)
            && let Some(oldest) = self.closed.pop_front()
        {
            total -= oldest.bytes;
            self.unwritten -= oldest.bytes - oldest.written;
            self.pruned.push(oldest.begun);
        }
    }

    /// What the files lack. `None` if they are up to date.
    pub fn take_changes(&mut self) -> Option<Changes> {
        let piece = |segment: &Segment| {
            let bytes = segment
                .tail_from(segment.written)
                .filter(|bytes| !bytes.is_empty())?;
            Some(Piece {
                segment: segment.begun,
                offset: segment.written,
                bytes: bytes.into(),
            })
        };
        (self.unwritten > 0 || !self.pruned.is_empty()).then(|| Changes {
            folder: self.folder.clone(),
            pieces: self.segments().filter_map(piece).collect(),
            pruned: std::mem::take(&mut self.pruned),
        })
    }

    /// Notes that the events before `end` are in their files.
    pub fn mark_written(&mut self, end: Cursor) {
        let current = self.current.begun;
        let segments = self.closed.iter_mut().chain([&mut self.current]);
        for segment in segments.filter(|segment| segment.begun <= end.segment) {
            let written = if segment.begun == end.segment {
                end.offset
            } else {
                segment.bytes
            };
            self.unwritten -= written - segment.written;
            segment.written = written;
            let spare = if segment.begun == current {
                TAIL_BYTES
            } else {
                0
            };
            let unwritten = (segment.bytes - written) as usize;
            if segment.tail.len() > unwritten + 2 * spare {
                segment.tail.drain(..segment.tail.len() - unwritten - spare);
                segment.tail.shrink_to(4 * spare);
            }
        }
    }

    /// Moves `cursor` over the ends of segments, and says where to read from there.
    pub fn locate(&self, cursor: &mut Cursor) -> Source<'_> {
        if *cursor < self.start() || *cursor > self.end() {
            return Source::Expired;
        }
        let has_more = |segment: &&Segment| {
            segment.bytes > 0 && (segment.begun, segment.bytes) > (cursor.segment, cursor.offset)
        };
        let segment = self.closed.iter().find(has_more).unwrap_or(&self.current);
        if segment.begun != cursor.segment {
            *cursor = Cursor {
                segment: segment.begun,
                offset: 0,
            };
        }
        match segment.tail_from(cursor.offset) {
            Some(bytes) => Source::Memory(bytes),
            None => Source::File(files::path(&self.folder, segment.begun), segment.written),
        }
    }
}
