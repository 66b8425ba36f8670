//! Reads the event log: onwards from a cursor, or all of it after a restart.

use std::{
    collections::HashMap,
    fs::File,
    io::{self, BufRead, BufReader, ErrorKind, Read, Seek, SeekFrom, Write},
    path::{Path, PathBuf},
    time::{Duration, SystemTime},
};

use serde::de::IgnoredAny;

use super::{Cursor, Event, Events, Kind, log::Source};
use crate::{
    journal,
    service::{ApiError, Code},
    spec::{Id, Timestamp, cause},
};

/// What is read at a time, and so what a client that does not read can cost.
const CHUNK_BYTES: usize = 64 << 10;

impl Events {
    pub fn check(&self, mut cursor: Cursor) -> Result<(), ApiError> {
        match self.log.lock().locate(&mut cursor) {
            Source::Expired => Err(expired()),
            _ => Ok(()),
        }
    }

    /// The next events as a client gets them, and the cursor after them. There may be none.
    pub async fn read(&self, mut cursor: Cursor) -> Result<(Vec<u8>, Cursor), ApiError> {
        let read = {
            let log = self.log.lock();
            match log.locate(&mut cursor) {
                Source::Expired => return Err(expired()),
                Source::Memory(lines) => Ok(render(lines, cursor)),
                Source::File(path, end) => Err((path, end)),
            }
        };
        let read = match read {
            Ok(read) => read,
            Err((path, end)) => {
                let job = crate::spawn::off_thread(move || render_file(&path, cursor, end));
                job.await.flatten()
            }
        };
        read.map_err(|error| match error.kind() {
            ErrorKind::NotFound => expired(),
            _ => Code::Internal.because(format!("cannot read the event log: {}", cause(&error))),
        })
    }

    /// Everything so far, to be read on another thread.
    pub async fn past(&self) -> Past {
        self.flush().await;
        let log = self.log.lock();
        let begun = Duration::from_micros(log.start().segment);
        Past {
            since: Timestamp(SystemTime::UNIX_EPOCH + begun),
            files: log.paths(),
        }
    }

    /// Brings what earlier fronts left within the bounds.
    pub fn trim(&self) {
        let mut log = self.log.lock();
        let bytes = log.max_bytes;
        log.prune(bytes);
        self.dirty.notify_one();
    }
}

fn expired() -> ApiError {
    Code::CursorExpired.because(
        "the events after this cursor are no longer kept; list the containers and go on from the \
         list's cursor",
    )
}

fn render_file(path: &Path, cursor: Cursor, end: u64) -> io::Result<(Vec<u8>, Cursor)> {
    let mut file = File::open(path)?;
    file.seek(SeekFrom::Start(cursor.offset))?;
    let lines = BufReader::with_capacity(CHUNK_BYTES, file.take(end - cursor.offset));
    match render(lines, cursor)? {
        // The file was cut short behind the front's back.
        (_, after) if after == cursor => Err(ErrorKind::NotFound.into()),
        rendered => Ok(rendered),
    }
}

/// Leaves out lines that are torn or damaged.
fn render(mut lines: impl BufRead, mut cursor: Cursor) -> io::Result<(Vec<u8>, Cursor)> {
    let mut output = Vec::new();
    let mut line = Vec::new();
    while output.len() < CHUNK_BYTES && lines.read_until(b'\n', &mut line)? > 0 {
        cursor.offset += line.len() as u64;
        if line.ends_with(b"\n")
            && journal::decode::<IgnoredAny>(&line).is_ok()
            && let Some(brace) = line.iter().position(|&byte| byte == b'{')
        {
            write!(output, "{{\"cursor\":\"{cursor}\",")?;
            output.extend_from_slice(&line[brace + 1..]);
        }
        line.clear();
    }
    Ok((output, cursor))
}

pub struct Past {
    /// The log has been kept since then.
    pub since: Timestamp,
    files: Vec<PathBuf>,
}

/// The last event of a container.
pub struct Logged {
    pub kind: Kind,
    checksum: u32,
}

impl Logged {
    pub fn has_status(&self, json: &[u8]) -> bool {
        self.checksum == crc32fast::hash(json)
    }
}

impl Past {
    /// What cannot be read counts as not logged, which at worst repeats an event.
    pub fn last_events(&self) -> HashMap<Id, Logged> {
        let mut last = HashMap::new();
        for file in self.files.iter().filter_map(|path| File::open(path).ok()) {
            let mut lines = BufReader::with_capacity(CHUNK_BYTES, file);
            let mut line = Vec::new();
            while lines.read_until(b'\n', &mut line).is_ok() && line.ends_with(b"\n") {
                last.extend(summarize(&line));
                line.clear();
            }
        }
        last
    }
}

fn summarize(line: &[u8]) -> Option<(Id, Logged)> {
    let Event { kind, status } = journal::decode(line).ok()?;
    // The id is a status's first field, and has nothing that JSON escapes.
    let id = status.get().strip_prefix("{\"id\":\"")?.split('"').next()?;
    let checksum = crc32fast::hash(status.get().as_bytes());
    Some((id.parse().ok()?, Logged { kind, checksum }))
}
