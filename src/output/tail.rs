//! Reads and follows logs by offsets that rotation does not change.

use std::{
    fs::{self, File},
    io::{self, ErrorKind},
    os::unix::fs::{FileExt, MetadataExt},
    path::{Path, PathBuf},
    time::Duration,
};

use bytes::Bytes;

use super::{Stream, cached, segments};
use crate::ring::bulk;

const CHUNK_BYTES: u64 = 256 << 10;
/// A follower polls, because inotify instances are few. It slows down while nothing comes.
const FIRST_PAUSE: Duration = Duration::from_millis(2);
const LONGEST_PAUSE: Duration = Duration::from_millis(100);

/// Says whether the container may still write.
type IsLive = Box<dyn Fn() -> bool + Send>;

/// The bytes of one stream from an offset on.
pub struct Tail {
    log: PathBuf,
    start: u64,
    offset: u64,
    piece: Option<Piece>,
    follow: Option<IsLive>,
}

impl Tail {
    /// Offsets count from the stream's first byte, whatever was rotated since. With `follow`, it
    /// waits at the end for as long as that says true.
    pub fn open(
        dir: &Path,
        stream: Stream,
        offset: u64,
        follow: Option<IsLive>,
    ) -> io::Result<Self> {
        Self::of(stream.path(dir), offset, follow)
    }

    /// The offset at which the last so many lines of a stream begin. It blocks.
    pub fn last_lines(dir: &Path, stream: Stream, mut lines: u64) -> io::Result<u64> {
        let log = stream.path(dir);
        let end = segments::length(&log)?;
        let mut offset = end;
        while offset > 0 && lines > 0 {
            let Some(Piece { file, start }) =
                Piece::find(&log, offset - 1)?.filter(|it| it.start < offset)
            else {
                break;
            };
            let from = start.max(offset.saturating_sub(CHUNK_BYTES));
            let mut bytes = vec![0; (offset - from) as usize];
            file.read_exact_at(&mut bytes, from - start)?;
            for byte in bytes.into_iter().rev() {
                lines -= u64::from(byte == b'\n' && offset < end);
                if lines == 0 {
                    break;
                }
                offset -= 1;
            }
        }
        Ok(offset)
    }

    pub(super) fn of(log: PathBuf, offset: u64, follow: Option<IsLive>) -> io::Result<Self> {
        let piece = Piece::find(&log, offset)?;
        let start = piece
            .as_ref()
            .map_or(offset, |piece| piece.start.max(offset));
        Ok(Self {
            log,
            start,
            offset: start,
            piece,
            follow,
        })
    }

    /// The offset of the first byte: later than was asked for if rotation has removed that.
    pub fn start(&self) -> u64 {
        self.start
    }

    /// That of the next byte.
    pub(super) fn offset(&self) -> u64 {
        self.offset
    }

    /// Dropping the future loses nothing. A container that was removed has no more to say.
    pub async fn next(&mut self) -> Option<io::Result<Bytes>> {
        let chunk = unless_missing(self.wait_and_read().await);
        chunk.map(Option::flatten).transpose()
    }

    /// For a thread that runs no async runtime.
    pub fn blocking_next(&mut self) -> Option<io::Result<Bytes>> {
        match tokio::runtime::Builder::new_current_thread()
            .enable_time()
            .build()
        {
            Ok(runtime) => runtime.block_on(self.next()),
            Err(error) => Some(Err(error)),
        }
    }

    async fn wait_and_read(&mut self) -> io::Result<Option<Bytes>> {
        let mut pause = FIRST_PAUSE;
        loop {
            if let Some(chunk) = self.read().await? {
                return Ok(Some(chunk));
            }
            // Asked first, so that the last look comes after the last write.
            let live = self.follow.as_ref().is_some_and(|is_live| is_live());
            self.piece = Piece::find(&self.log, self.offset)?;
            match self.read().await? {
                None if live => tokio::time::sleep(pause).await,
                last => return Ok(last),
            }
            pause = (pause * 2).min(LONGEST_PAUSE);
        }
    }

    /// The next bytes of the file that is open.
    async fn read(&mut self) -> io::Result<Option<Bytes>> {
        let Some(Piece { file, start }) = &self.piece else {
            return Ok(None);
        };
        let position = self.offset.saturating_sub(*start);
        let length = file
            .metadata()?
            .len()
            .saturating_sub(position)
            .min(CHUNK_BYTES);
        if length == 0 {
            return Ok(None);
        }
        let bytes = match cached::read_at(file, position, length) {
            Some(bytes) => bytes,
            None => bulk::read_at(file, position, length as usize).await?,
        };
        self.offset = start + position + bytes.len() as u64;
        Ok((!bytes.is_empty()).then(|| bytes.into()))
    }
}

/// One file of a log.
struct Piece {
    file: File,
    /// The stream's offset at its first byte.
    start: u64,
}

fn unless_missing<T>(result: io::Result<T>) -> io::Result<Option<T>> {
    match result {
        Err(error) if error.kind() == ErrorKind::NotFound => Ok(None),
        other => other.map(Some),
    }
}

/// Whether `log` names `file`, or nothing if there is none.
fn is_current(log: &Path, file: Option<&File>) -> io::Result<bool> {
    let held = file.map(File::metadata).transpose()?;
    let named = unless_missing(fs::metadata(log))?;
    Ok(held.map(|file| file.ino()) == named.map(|file| file.ino()))
}

impl Piece {
    /// The file that holds `offset`, else the first one after it, else the current one.
    fn find(log: &Path, offset: u64) -> io::Result<Option<Self>> {
        loop {
            let current = unless_missing(File::open(log))?;
            let ends = segments::ends(log)?;
            for &end in ends.iter().filter(|&&end| end > offset) {
                if let Some(file) = unless_missing(File::open(segments::path(log, end)))? {
                    let start = end.saturating_sub(file.metadata()?.len());
                    if start < end {
                        return Ok(Some(Self { file, start }));
                    }
                }
            }
            // After a rotation in between, the list would not say where this file starts.
            if is_current(log, current.as_ref())? {
                let start = ends.last().copied().unwrap_or(0);
                return Ok(current.map(|file| Self { file, start }));
            }
        }
    }
}
