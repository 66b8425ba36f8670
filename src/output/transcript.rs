//! Reads a container's logs: one stream, or both in the order in which they were written.

use std::{io, path::Path};

use bytes::Bytes;

use super::{
    Stream,
    read::{Access, Backwards, Excerpt, Source},
    times::{Entry, TIMES},
};
use crate::spec::{Spec, Timestamp};

/// One read gives about this much.
const READ_BYTES: u64 = 256 << 10;
const ENTRY_BYTES: u64 = Entry::BYTES as u64;

/// A piece of one stream.
pub struct Chunk {
    pub stream: Stream,
    /// When the engine took it. Without `log_times` it is the time of the read.
    pub time: Timestamp,
    /// Counted from the stream's first byte, whatever was rotated since.
    pub offset: u64,
    pub bytes: Bytes,
}

/// A position in the logs of one container. It holds no file, so each call is told their folder.
#[derive(Clone)]
pub struct Transcript {
    wanted: [bool; 2],
    is_timed: bool,
    is_rotated: bool,
    /// Earlier pieces are passed over without being read.
    since: Option<Timestamp>,
    next_entry: u64,
    offsets: [u64; 2],
    /// Of the latest entry that was read.
    time: Option<Timestamp>,
}

impl Transcript {
    /// The `wanted` streams of a container of `spec`, with their times.
    pub fn new(spec: &Spec, wanted: [bool; 2], since: Option<Timestamp>) -> Self {
        Self {
            wanted,
            is_timed: spec.log_times,
            is_rotated: spec.log_rotate.is_some(),
            since,
            next_entry: 0,
            offsets: [0; 2],
            time: None,
        }
    }

    /// The bytes of one stream, without their times.
    pub fn of_stream(stream: Stream, is_rotated: bool) -> Self {
        Self {
            wanted: Stream::BOTH.map(|each| each == stream),
            is_timed: false,
            is_rotated,
            since: None,
            next_entry: 0,
            offsets: [0; 2],
            time: None,
        }
    }

    fn source(&self, folder: &Path, name: &str) -> Source {
        Source {
            path: folder.join(name),
            is_rotated: self.is_rotated,
        }
    }

    fn streams(&self) -> impl Iterator<Item = Stream> + use<> {
        let wanted = self.wanted;
        (Stream::BOTH.into_iter()).filter(move |stream| wanted[*stream as usize])
    }

    /// The next chunks, or none if there are no more for now. Once the container `has_ended`, bytes
    /// that lack an entry come last. A read that fails leaves the position as it was.
    pub fn read(
        &mut self,
        folder: &Path,
        has_ended: bool,
        access: Access,
    ) -> io::Result<Vec<Chunk>> {
        let mut moved = self.clone();
        let mut chunks = Vec::new();
        while self.is_timed && moved.read_pieces(folder, access, &mut chunks)? {
            if !chunks.is_empty() {
                break;
            }
        }
        if chunks.is_empty() && (has_ended || !self.is_timed) {
            for stream in self.streams() {
                let offset = &mut moved.offsets[stream as usize];
                let excerpt =
                    (self.source(folder, stream.name())).read(*offset, READ_BYTES, access)?;
                *offset = excerpt.end();
                chunks.extend((!excerpt.bytes.is_empty()).then(|| Chunk {
                    stream,
                    time: moved.time.unwrap_or_else(Timestamp::now),
                    offset: excerpt.start,
                    bytes: excerpt.bytes,
                }));
            }
        }
        *self = moved;
        Ok(chunks)
    }

    /// Reads the pieces that the next entries describe. False if there was no entry.
    fn read_pieces(
        &mut self,
        folder: &Path,
        access: Access,
        chunks: &mut Vec<Chunk>,
    ) -> io::Result<bool> {
        let times = self.source(folder, TIMES);
        let excerpt = times.read(self.next_entry, 1024 * ENTRY_BYTES, access)?;
        let (entries, _torn) = excerpt.bytes.as_chunks();
        self.next_entry = excerpt.start;
        let mut ahead: [Excerpt; 2] = Default::default();
        let mut total = 0;
        for Entry { time, stream, end } in entries.iter().map(Entry::decode) {
            let index = stream as usize;
            let is_wanted = self.wanted[index] && self.since <= Some(time);
            while is_wanted && self.offsets[index] < end {
                if total >= READ_BYTES {
                    return Ok(true);
                }
                let ahead = &mut ahead[index];
                if ahead.bytes.is_empty() || ahead.start != self.offsets[index] {
                    let source = self.source(folder, stream.name());
                    *ahead = source.read(self.offsets[index], READ_BYTES, access)?;
                }
                let offset = ahead.start;
                let length = end.min(ahead.end()).saturating_sub(offset);
                let bytes = ahead.bytes.split_to(length as usize);
                ahead.start += length;
                self.offsets[index] = ahead.start;
                total += length;
                if bytes.is_empty() {
                    break;
                }
                chunks.push(Chunk {
                    stream,
                    time,
                    offset,
                    bytes,
                });
            }
            self.offsets[index] = self.offsets[index].max(end);
            self.next_entry += ENTRY_BYTES;
            self.time = Some(time);
        }
        Ok(!entries.is_empty())
    }

    /// Passes over all that has been written so far. It blocks.
    pub fn skip_to_end(&mut self, folder: &Path) -> io::Result<()> {
        for stream in self.streams() {
            self.offsets[stream as usize] = self.source(folder, stream.name()).length()?;
        }
        if self.is_timed {
            self.next_entry = self.source(folder, TIMES).length()? / ENTRY_BYTES * ENTRY_BYTES;
        }
        Ok(())
    }

    /// Moves to where the last so many `lines` begin, reading no more than those. If there are not
    /// more than that, it gives how many are missing. It blocks.
    pub fn skip_to_last(&mut self, folder: &Path, lines: u64) -> io::Result<Option<u64>> {
        self.skip_to_end(folder)?;
        let mut streams = Stream::BOTH.map(|stream| LineCounter {
            log: Backwards::new(self.source(folder, stream.name())),
            end: self.offsets[stream as usize],
        });
        if self.next_entry == 0 {
            // Nothing tells the order of the two streams, so each has its own last lines.
            let mut missing = Some(lines);
            for index in self.streams().map(|stream| stream as usize) {
                missing = missing.min(streams[index].rewind(&mut self.offsets[index], 0, lines)?);
            }
            return Ok(missing);
        }
        let mut entries = EarlierEntries {
            log: Backwards::new(self.source(folder, TIMES)),
            position: self.next_entry,
        };
        let mut missing = Some(lines);
        let mut later = None::<Entry>;
        while let Some(lines) = missing
            && let Some(entry) = entries.next()?
        {
            self.next_entry = entries.position;
            let index = entry.stream as usize;
            // The empty piece before a change of streams is noted at the same moment as the next.
            let is_marker =
                later.is_some_and(|later| (later.time, later.stream) == (entry.time, entry.stream));
            if self.wanted[index] && !is_marker {
                let start = entries.clone().end_of_latest(entry.stream)?;
                missing = streams[index].rewind(&mut self.offsets[index], start, lines)?;
            }
            later = Some(entry);
        }
        Ok(missing)
    }

    pub fn is_rotated(&self) -> bool {
        self.is_rotated
    }
}

/// These are for a transcript [of one stream](Self::of_stream).
impl Transcript {
    fn only_stream(&self) -> Stream {
        self.streams().next().unwrap_or_default()
    }

    /// The offset of the next byte.
    pub fn position(&self) -> u64 {
        self.offsets[self.only_stream() as usize]
    }

    /// How many bytes the stream has ever had. It blocks.
    pub fn length(&self, folder: &Path) -> io::Result<u64> {
        self.source(folder, self.only_stream().name()).length()
    }

    /// Moves on to `offset` unless it is further already, and gives its position.
    pub fn skip_to(&mut self, offset: u64) -> u64 {
        self.offsets[self.only_stream() as usize] = self.position().max(offset);
        self.position()
    }

    /// Moves past what rotation has removed, and gives its position. It blocks.
    pub fn skip_what_is_gone(&mut self, folder: &Path) -> io::Result<u64> {
        let source = self.source(folder, self.only_stream().name());
        Ok(self.skip_to(source.read(self.position(), 0, Access::Blocking)?.start))
    }
}

#[derive(Clone)]
struct EarlierEntries {
    log: Backwards,
    /// Of the entry that was given last.
    position: u64,
}

impl EarlierEntries {
    fn next(&mut self) -> io::Result<Option<Entry>> {
        let entry = self
            .log
            .before(self.position)?
            .last_chunk()
            .map(Entry::decode);
        self.position -= entry.map_or(0, |_| ENTRY_BYTES);
        Ok(entry)
    }

    /// Where the piece begins whose entry was given last.
    fn end_of_latest(mut self, stream: Stream) -> io::Result<u64> {
        while let Some(entry) = self.next()? {
            if entry.stream == stream {
                return Ok(entry.end);
            }
        }
        Ok(0)
    }
}

/// Counts the lines of one stream from its end. A line is counted at its last byte.
struct LineCounter {
    log: Backwards,
    /// The length of the stream. Its last line may lack a line feed.
    end: u64,
}

impl LineCounter {
    /// Moves `offset` back over `lines` lines, but not past `start`. If it gets there, it gives how
    /// many lines are still missing.
    fn rewind(&mut self, offset: &mut u64, start: u64, mut lines: u64) -> io::Result<Option<u64>> {
        while *offset > start {
            let bytes = self.log.before(*offset)?;
            if bytes.is_empty() {
                break;
            }
            for &byte in bytes.iter().rev().take((*offset - start) as usize) {
                if byte == b'\n' || *offset == self.end {
                    let Some(fewer) = lines.checked_sub(1) else {
                        return Ok(None);
                    };
                    lines = fewer;
                }
                *offset -= 1;
            }
        }
        Ok(Some(lines))
    }
}
