//! The files of the event log, and its newest part in memory.

use std::{
    collections::VecDeque,
    fs::{self, DirBuilder, File},
    io,
    os::unix::fs::{DirBuilderExt, FileExt},
    path::PathBuf,
    time::SystemTime,
};

use super::Cursor;
use crate::{journal, spec::cause};

/// Carries the version of the format. Files of another version are left alone.
const SUFFIX: &str = ".v1.log";
/// The log is let go of in this many parts.
const PARTS: u64 = 8;
/// Bounds the files that restarts leave.
const MAX_SEGMENTS: usize = 1024;
/// Written events that stay in memory for readers that keep up.
const TAIL_BYTES: usize = 128 << 10;
/// When this much cannot be written, the log starts over and every cursor expires.
const UNWRITTEN_BYTES: usize = 16 << 20;

#[derive(Clone, Copy)]
pub struct Segment {
    pub begun: u64,
    pub bytes: u64,
}

pub struct Log {
    folder: PathBuf,
    max_bytes: u64,
    /// Oldest first.
    closed: VecDeque<Segment>,
    current: Segment,
    file: Option<File>,
    /// The end of the current segment.
    tail: Vec<u8>,
    /// How much of the tail is not in the file.
    unwritten: usize,
    failing: bool,
}

/// Where the events after a cursor are.
pub enum Source<'a> {
    Memory(&'a [u8]),
    /// In this file, up to this offset.
    File(PathBuf, u64),
    Expired,
}

impl Segment {
    /// Its name is later than that of `last`, also if the clock was set back.
    fn after(last: Option<&Self>) -> Self {
        let now = SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default();
        let begun = (now.as_micros() as u64).max(last.map_or(0, |last| last.begun + 1));
        Self { begun, bytes: 0 }
    }
}

impl Log {
    pub fn open(folder: PathBuf, max_bytes: u64) -> Self {
        let segment = |entry: io::Result<fs::DirEntry>| {
            let entry = entry.ok()?;
            let begun = entry.file_name().to_str()?.strip_suffix(SUFFIX)?.parse();
            let bytes = entry.metadata().ok()?.len();
            let begun = begun.ok().filter(|begun| *begun < u64::MAX / 2)?;
            Some(Segment { begun, bytes })
        };
        let entries = fs::read_dir(&folder).into_iter().flatten();
        let mut closed: Vec<_> = entries.filter_map(segment).collect();
        closed.sort_by_key(|segment| segment.begun);
        Self {
            folder,
            max_bytes,
            current: Segment::after(closed.last()),
            closed: closed.into(),
            file: None,
            tail: Vec::new(),
            unwritten: 0,
            failing: false,
        }
    }

    pub fn path(&self, segment: &Segment) -> PathBuf {
        self.folder.join(format!("{}{SUFFIX}", segment.begun))
    }

    pub fn segments(&self) -> impl Iterator<Item = &Segment> {
        self.closed.iter().chain([&self.current])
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
        if self.unwritten > UNWRITTEN_BYTES && !self.flush() {
            tracing::warn!("the event log starts over, since it cannot be written");
            self.roll();
            self.prune(0);
        }
        if self.current.bytes >= self.max_bytes / PARTS && !self.failing && self.flush() {
            self.roll();
            self.prune(self.max_bytes - self.max_bytes / PARTS);
        }
        let before = self.tail.len();
        journal::encode_json(event, &mut self.tail);
        self.unwritten += self.tail.len() - before;
        self.current.bytes += (self.tail.len() - before) as u64;
    }

    fn roll(&mut self) {
        self.closed.push_back(self.current);
        self.current = Segment::after(Some(&self.current));
        (self.file, self.unwritten) = (None, 0);
        self.tail.clear();
    }

    /// Removes the oldest files until the closed ones have at most `bytes`.
    pub fn prune(&mut self, bytes: u64) {
        let mut total: u64 = self.closed.iter().map(|segment| segment.bytes).sum();
        while (total > bytes || self.closed.len() > MAX_SEGMENTS)
            && let Some(oldest) = self.closed.pop_front()
        {
            total -= oldest.bytes;
            let _ = fs::remove_file(self.path(&oldest));
        }
    }

    pub fn max_bytes(&self) -> u64 {
        self.max_bytes
    }

    pub fn flush(&mut self) -> bool {
        let written = self.write();
        match &written {
            Err(error) if !self.failing => {
                tracing::warn!("cannot write events to {:?}: {}", self.folder, cause(error));
            }
            Ok(()) if self.tail.len() > 2 * TAIL_BYTES => {
                self.tail.drain(..self.tail.len() - TAIL_BYTES);
                self.tail.shrink_to(4 * TAIL_BYTES);
            }
            _ => {}
        }
        self.failing = written.is_err();
        !self.failing
    }

    fn write(&mut self) -> io::Result<()> {
        let file = match self.file.take() {
            Some(file) => file,
            None => {
                (DirBuilder::new().recursive(true).mode(0o700)).create(&self.folder)?;
                File::create(self.path(&self.current))?
            }
        };
        let bytes = &self.tail[self.tail.len() - self.unwritten..];
        let offset = self.current.bytes - self.unwritten as u64;
        self.file.insert(file).write_all_at(bytes, offset)?;
        self.unwritten = 0;
        Ok(())
    }

    /// Moves `cursor` over the ends of files, and says where to read from there.
    pub fn locate(&self, cursor: &mut Cursor) -> Source<'_> {
        if *cursor < self.start() || *cursor > self.end() {
            return Source::Expired;
        }
        let has_more = |it: &&Segment| (it.begun, it.bytes) > (cursor.segment, cursor.offset);
        let segment = self.closed.iter().filter(|it| it.bytes > 0).find(has_more);
        let segment = segment.unwrap_or(&self.current);
        if segment.begun != cursor.segment {
            (cursor.segment, cursor.offset) = (segment.begun, 0);
        }
        if segment.begun != self.current.begun {
            return Source::File(self.path(segment), segment.bytes);
        }
        match cursor
            .offset
            .checked_sub(segment.bytes - self.tail.len() as u64)
        {
            Some(at) => Source::Memory(&self.tail[at as usize..]),
            None => Source::File(self.path(segment), segment.bytes - self.unwritten as u64),
        }
    }
}
