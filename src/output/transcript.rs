//! The order and the times of a container's output, for a spec with `log_times`.
//!
//! `times` is a log beside `stdout` and `stderr`, made at the first byte. It has an entry of two
//! little-endian numbers for each piece that the engine has moved: the nanoseconds since 1970, and
//! twice the offset at which the piece ends, plus one for stderr. A lost entry costs only precision.

use std::{
    io,
    path::{Path, PathBuf},
    time::{Duration, SystemTime},
};

use bytes::Bytes;

use super::{Stream, Tail, cached, log::Log, segments};
use crate::spec::{LogRotate, Size, Timestamp};

const TIMES: &str = "times";
const ENTRY_BYTES: usize = 16;

/// The writing end.
pub struct Times(Log);

impl Times {
    /// Goes on with the file if there `was_one`.
    pub fn open(dir: &Path, rotate: Option<LogRotate>, was_one: bool) -> io::Result<Self> {
        let rotate = rotate.map(|it| LogRotate {
            size: Size(it.size.0.next_multiple_of(ENTRY_BYTES as u64)),
            ..it
        });
        let open = if was_one {
            Log::reopen
        } else {
            |path, rotate| Ok(Log::new(path, rotate))
        };
        open(dir.join(TIMES), rotate).map(Self)
    }

    /// `log` has just grown.
    pub async fn note(&mut self, log: &Log) {
        let nanoseconds = SystemTime::UNIX_EPOCH
            .elapsed()
            .unwrap_or_default()
            .as_nanos() as u64;
        let place = log.end() << 1 | u64::from(log.path().ends_with(Stream::Stderr.name()));
        // After a torn entry, no other could be told from its neighbours.
        if self.0.end().is_multiple_of(ENTRY_BYTES as u64) {
            let _ = self
                .0
                .write([nanoseconds, place].map(u64::to_le_bytes).concat().into())
                .await;
        }
    }
}

/// A piece of one stream, and when the engine took it.
pub struct Chunk {
    pub stream: Stream,
    pub time: Timestamp,
    pub bytes: Bytes,
}

struct Cursor {
    log: PathBuf,
    tail: Option<Tail>,
    /// Read and not yet taken, from `offset` on.
    ahead: Bytes,
    offset: u64,
    /// Nothing follows what is ahead.
    is_complete: bool,
}

impl Cursor {
    /// Says whether any bytes are ahead.
    async fn fill(&mut self) -> io::Result<bool> {
        if self.ahead.is_empty() && !self.is_complete {
            let tail = match &mut self.tail {
                Some(tail) => tail,
                none => match Tail::of(self.log.clone(), self.offset, None) {
                    Err(error) if error.kind() == io::ErrorKind::NotFound => return Ok(false),
                    opened => none.insert(opened?),
                },
            };
            self.ahead = tail.next().await.transpose()?.unwrap_or_default();
            self.offset = tail.offset() - self.ahead.len() as u64;
        }
        Ok(!self.ahead.is_empty())
    }

    /// As much as is ahead of what lies before `end`.
    fn take(&mut self, end: u64) -> Bytes {
        let length = end.saturating_sub(self.offset).min(self.ahead.len() as u64);
        self.offset += length;
        self.ahead.split_to(length as usize)
    }
}

/// Reads both streams in the order in which they were written.
pub struct Transcript {
    times: Cursor,
    streams: [Cursor; 2],
    /// The entry that is being read: its stream, and where its piece ends.
    piece: (usize, u64),
    time: Option<Timestamp>,
}

impl Transcript {
    /// The folder `dir` need not exist yet.
    pub fn new(dir: &Path) -> Self {
        let cursor = |name| Cursor {
            log: dir.join(name),
            tail: None,
            ahead: Bytes::new(),
            offset: 0,
            is_complete: false,
        };
        Self {
            times: cursor(TIMES),
            streams: Stream::BOTH.map(|it| cursor(it.name())),
            piece: (0, 0),
            time: None,
        }
    }

    /// As [`new`](Self::new), for a container that has ended and whose logs are not rotated. Its
    /// small files are read at once.
    pub fn of_final_files(dir: &Path) -> Self {
        let mut new = Self::new(dir);
        for cursor in [&mut new.times].into_iter().chain(&mut new.streams) {
            if let Some(bytes) = cached::read_whole(&cursor.log) {
                cursor.ahead = bytes.into();
                cursor.is_complete = true;
            }
        }
        new
    }

    /// Only what is written from now on.
    pub fn from_end(dir: &Path) -> io::Result<Self> {
        let mut new = Self::new(dir);
        for cursor in [&mut new.times]
            .into_iter()
            .chain(&mut new.streams)
            .filter(|_| dir.exists())
        {
            cursor.offset = segments::length(&cursor.log)?;
        }
        new.times.offset -= new.times.offset % ENTRY_BYTES as u64;
        Ok(new)
    }

    async fn read(&mut self, index: usize, end: u64) -> io::Result<Option<Chunk>> {
        let cursor = &mut self.streams[index];
        let bytes = if cursor.offset < end && cursor.fill().await? {
            cursor.take(end)
        } else {
            Bytes::new()
        };
        Ok((!bytes.is_empty()).then(|| Chunk {
            stream: Stream::BOTH[index],
            time: self.time.unwrap_or_else(Timestamp::now),
            bytes,
        }))
    }

    /// `None` if there is no more for now. Once the container `has_ended`, bytes that lack an entry
    /// come last. Dropping the future loses nothing.
    pub async fn next(&mut self, has_ended: bool) -> io::Result<Option<Chunk>> {
        loop {
            if let Some(chunk) = self.read(self.piece.0, self.piece.1).await? {
                return Ok(Some(chunk));
            }
            self.times.fill().await?;
            let Some(entry) = self.times.ahead.first_chunk::<ENTRY_BYTES>() else {
                break;
            };
            let entry = u128::from_le_bytes(*entry);
            self.times.take(self.times.offset + ENTRY_BYTES as u64);
            self.time = Some(Timestamp(
                SystemTime::UNIX_EPOCH + Duration::from_nanos(entry as u64),
            ));
            self.piece = ((entry >> 64) as usize & 1, (entry >> 65) as u64);
        }
        // A part of an entry is read again, with its rest.
        if !std::mem::take(&mut self.times.ahead).is_empty() {
            self.times.tail = None;
        }
        for index in (0..2).filter(|_| has_ended) {
            if let Some(chunk) = self.read(index, u64::MAX).await? {
                return Ok(Some(chunk));
            }
        }
        Ok(None)
    }
}
