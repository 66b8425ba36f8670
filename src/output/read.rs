//! Reads a log by offsets that rotation does not change. No file stays open between two reads.

use std::{
    fs::{self, File},
    io::{self, ErrorKind},
    os::unix::fs::{FileExt, MetadataExt},
    path::{Path, PathBuf},
};

use bytes::Bytes;

use super::{cached, segments};

/// What is read at a time on the way back from the end of a log.
const STEP_BYTES: u64 = 16 << 10;

/// How a read may be made.
#[derive(Clone, Copy, PartialEq)]
pub enum Access {
    Blocking,
    /// Only from the kernel's caches, and only a little. Anything else fails with `WouldBlock`.
    Cached,
}

/// Bytes of a log, and the offset of the first.
#[derive(Clone, Default)]
pub struct Excerpt {
    pub start: u64,
    pub bytes: Bytes,
}

impl Excerpt {
    pub fn end(&self) -> u64 {
        self.start + self.bytes.len() as u64
    }
}

/// The reading end of one log. A log that does not exist is empty.
#[derive(Clone)]
pub struct Source {
    pub path: PathBuf,
    pub is_rotated: bool,
}

impl Source {
    /// How many bytes were ever written to the log.
    pub fn length(&self) -> io::Result<u64> {
        let length = match self.is_rotated {
            true => segments::length(&self.path),
            false => fs::metadata(&self.path).map(|file| file.len()),
        };
        Ok(unless_missing(length)?.unwrap_or(0))
    }

    /// Up to `most` bytes from `offset`, or from later if rotation has removed that. There are none
    /// only at the end of the log.
    pub fn read(&self, offset: u64, most: u64, access: Access) -> io::Result<Excerpt> {
        if access == Access::Cached {
            let bytes = (!self.is_rotated).then(|| cached::read_from(&self.path, offset));
            return Ok(Excerpt {
                start: offset,
                bytes: bytes.flatten().ok_or(ErrorKind::WouldBlock)?.into(),
            });
        }
        let Some((file, file_start)) = unless_missing(self.find(offset))?.flatten() else {
            return Ok(Excerpt {
                start: offset,
                bytes: Bytes::new(),
            });
        };
        let start = offset.max(file_start);
        let position = start - file_start;
        let length = file.metadata()?.len().saturating_sub(position).min(most);
        let mut bytes = vec![0; length as usize];
        file.read_exact_at(&mut bytes, position)?;
        let bytes = bytes.into();
        Ok(Excerpt { start, bytes })
    }

    /// The file that holds `offset`, else the first one after it, else the current one. It comes
    /// with the offset of its first byte.
    fn find(&self, offset: u64) -> io::Result<Option<(File, u64)>> {
        let log = &self.path;
        if !self.is_rotated {
            return Ok(Some((File::open(log)?, 0)));
        }
        loop {
            let current = unless_missing(File::open(log))?;
            let ends = segments::ends(log)?;
            for &end in ends.iter().filter(|&&end| end > offset) {
                if let Some(file) = unless_missing(File::open(segments::path(log, end)))? {
                    let start = end.saturating_sub(file.metadata()?.len());
                    if start < end {
                        return Ok(Some((file, start)));
                    }
                }
            }
            // After a rotation in between, the list would not say where this file starts.
            if is_current(log, current.as_ref())? {
                let start = ends.last().copied().unwrap_or(0);
                return Ok(current.map(|file| (file, start)));
            }
        }
    }
}

/// Reads a log from its end towards its start.
#[derive(Clone)]
pub struct Backwards {
    source: Source,
    latest: Excerpt,
}

impl Backwards {
    pub fn new(source: Source) -> Self {
        let latest = Excerpt::default();
        Self { source, latest }
    }

    /// Some of the bytes that end at the offset `end`. There are none at the start of what is kept.
    pub fn before(&mut self, end: u64) -> io::Result<&[u8]> {
        let mut from = end.saturating_sub(STEP_BYTES);
        while !(self.latest.start < end && end <= self.latest.end()) {
            if from >= end {
                return Ok(&[]);
            }
            // A read ends with its file, so that after a rotation it takes more than one.
            self.latest = self.source.read(from, end - from, Access::Blocking)?;
            if self.latest.bytes.is_empty() {
                return Ok(&[]);
            }
            from = self.latest.end();
        }
        Ok(&self.latest.bytes[..(end - self.latest.start) as usize])
    }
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
