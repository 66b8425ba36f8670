//! The journal of an engine or of the service: checksummed lines, appended before their effects and synced in groups.
//!
//! Compaction renames the file and starts a new one with what is still live. The old one is read
//! first in a recovery, and goes only when all that it describes has reached the disk.
//!
//! Blocks are allocated ahead of the file's end, as a reserve for what must be written even when the
//! disk is full.

use std::{
    cell::{Cell, RefCell},
    fs::{self, File},
    io::{self, ErrorKind},
    os::fd::{AsFd, OwnedFd},
    path::{Path, PathBuf},
    rc::Rc,
    time::{Duration, Instant},
};

use rustix::{fs::FallocateFlags, io::Errno};
use serde::{Deserialize, Serialize, de::DeserializeOwned};

use super::{Directory, line};
use crate::{ring::Fd, spec::Timestamp};

/// Version 2 leaves out fields that a reader of version 1 needs.
const VERSION: u32 = 2;
const CURRENT: &str = "journal";
const PREVIOUS: &str = "journal.old";
/// In the directory: copies of journals with a line that could not be read.
const DAMAGED: &str = "damaged";
const COMPACT_BYTES: u64 = 8 << 20;
/// Allocated beyond the reserve, so that most appends need no allocation.
const SLACK_BYTES: u64 = 16 << 10;

#[derive(Serialize, Deserialize)]
struct Header {
    journal: u32,
}

/// What a journal holds.
#[derive(Debug)]
pub struct Replay<T> {
    pub entries: Vec<T>,
    /// A sentence for each file with an unreadable line other than a torn last one.
    pub damage: Vec<String>,
}

pub struct Journal {
    folder: PathBuf,
    file: RefCell<Rc<Fd>>,
    length: Cell<u64>,
    reserve: Cell<u64>,
    /// Up to where the file is known to have its blocks.
    allocated: Cell<u64>,
    /// The length after the last compaction.
    compacted: Cell<u64>,
    appends: Cell<u64>,
    /// How many appends are on disk. Held during a sync.
    synced: tokio::sync::Mutex<u64>,
    last_sync: Cell<Option<Instant>>,
    name_synced: Cell<bool>,
}

impl<T: DeserializeOwned> Replay<T> {
    /// Reads a journal without changing it, also one that is in use.
    pub fn read(folder: &Path) -> io::Result<Self> {
        Ok(Self::read_files(folder, |_, _| None)?.0)
    }

    /// Also returns the length of the current file's whole lines.
    fn read_files(
        folder: &Path,
        keep: impl Fn(&str, &[u8]) -> Option<PathBuf>,
    ) -> io::Result<(Self, u64)> {
        let mut replay = Self {
            entries: Vec::new(),
            damage: Vec::new(),
        };
        let mut whole = 0;
        for name in [PREVIOUS, CURRENT] {
            let path = folder.join(name);
            let bytes = match fs::read(&path) {
                Err(error) if error.kind() == ErrorKind::NotFound => Vec::new(),
                bytes => bytes?,
            };
            whole = (bytes.iter().rposition(|&byte| byte == b'\n')).map_or(0, |at| at + 1);
            if let Some(fault) = replay.add(&bytes[..whole])? {
                let copy = keep(name, &bytes).map(|copy| format!("; a copy is kept as {copy:?}"));
                let copy = copy.unwrap_or_default();
                (replay.damage).push(format!("journal {path:?} is damaged at {fault}{copy}"));
            }
        }
        Ok((replay, whole as u64))
    }

    /// Returns the first fault.
    fn add(&mut self, bytes: &[u8]) -> io::Result<Option<String>> {
        let mut fault = None;
        for (index, text) in bytes.split_inclusive(|&byte| byte == b'\n').enumerate() {
            let read = match index {
                0 => match line::decode::<Header>(text).map(|header| header.journal) {
                    Ok(version) if version > VERSION => {
                        let message = format!("journal format {version} needs a newer sortie");
                        return Err(io::Error::other(message));
                    }
                    read => read.map(drop),
                },
                _ => line::decode(text).map(|entry| self.entries.push(entry)),
            };
            if let Err(reason) = read {
                fault.get_or_insert(format!("line {} ({reason})", index + 1));
            }
        }
        Ok(fault)
    }
}

impl Journal {
    /// Opens the journal in `folder`, which is in `directory`, and returns what an earlier holder
    /// left in it.
    pub fn open<T: DeserializeOwned>(
        directory: &Directory,
        folder: PathBuf,
    ) -> io::Result<(Self, Replay<T>)> {
        let holder = folder.file_name().unwrap_or_default().display().to_string();
        let copies = RefCell::new(Ok(()));
        let (replay, length) = Replay::read_files(&folder, |name, bytes| {
            let damaged = directory.path().join(DAMAGED);
            let copy = damaged.join(format!("{holder}-{}-{name}", Timestamp::now()));
            let kept = keep_copy(&copy, bytes).map_err(|error| copies.replace(Err(error)));
            kept.ok().map(|()| copy)
        })?;
        copies.into_inner()?;
        let file = open_file(&folder)?;
        // Even a cut that leaves the length would give up the reserve.
        if rustix::fs::fstat(&*file)?.st_size as u64 != length {
            rustix::fs::ftruncate(&*file, length)?;
        }
        let journal = Self {
            folder,
            file: RefCell::new(file),
            length: Cell::new(length),
            reserve: Cell::new(0),
            allocated: Cell::new(length),
            compacted: Cell::new(0),
            appends: Cell::new(0),
            synced: tokio::sync::Mutex::new(0),
            last_sync: Cell::new(None),
            name_synced: Cell::new(false),
        };
        Ok((journal, replay))
    }

    /// How many bytes [`append`](Self::append) has to leave allocated behind what it writes.
    pub fn set_reserve(&self, bytes: u64) {
        self.reserve.set(bytes);
    }

    /// Writes all of `entries` or none. They then survive the death of any process.
    pub fn append<T: Serialize>(&self, entries: impl IntoIterator<Item = T>) -> io::Result<()> {
        self.write(entries, self.reserve.get())
    }

    /// As [`append`](Self::append), but on a full disk it uses up the reserve.
    pub fn append_from_reserve(&self, entry: impl Serialize) -> io::Result<()> {
        self.write([entry], 0)
    }

    fn allocate(&self, end: u64) -> io::Result<()> {
        let start = self.allocated.get().max(self.length.get());
        if end <= start {
            return Ok(());
        }
        let (file, bytes) = (self.file.borrow(), end + SLACK_BYTES - start);
        let allocate = || rustix::fs::fallocate(&**file, FallocateFlags::KEEP_SIZE, start, bytes);
        match rustix::io::retry_on_intr(allocate) {
            // Such a file system has no reserve.
            Ok(()) | Err(Errno::OPNOTSUPP) => self.allocated.set(start + bytes),
            Err(error) => return Err(error.into()),
        }
        Ok(())
    }

    fn write<T: Serialize>(
        &self,
        entries: impl IntoIterator<Item = T>,
        reserve: u64,
    ) -> io::Result<()> {
        let (start, mut buffer) = (self.length.get(), Vec::with_capacity(2048));
        if start == 0 {
            line::encode(&Header { journal: VERSION }, &mut buffer)?;
        }
        for entry in entries {
            line::encode(&entry, &mut buffer)?;
        }
        if reserve > 0 {
            self.allocate(start + buffer.len() as u64 + reserve)?;
        }
        let file = self.file.borrow();
        let mut written = 0;
        while written < buffer.len() {
            match rustix::io::pwrite(&**file, &buffer[written..], start + written as u64) {
                Ok(count) => written += count,
                Err(error) => {
                    let _ = rustix::fs::ftruncate(&**file, start);
                    self.allocated.set(start);
                    return Err(error.into());
                }
            }
        }
        self.length.set(start + written as u64);
        self.appends.set(self.appends.get() + 1);
        Ok(())
    }

    /// Returns when all that was appended so far survives the death of the host. Callers that
    /// arrive during a sync share the next one, which begins no sooner than `interval` after it began.
    pub async fn sync(&self, interval: Duration) -> io::Result<()> {
        let wanted = self.appends.get();
        let mut synced = self.synced.lock().await;
        if *synced >= wanted {
            return Ok(());
        }
        if let Some(pause) =
            (self.last_sync.get()).and_then(|at| interval.checked_sub(at.elapsed()))
        {
            tokio::time::sleep(pause).await;
        }
        self.last_sync.set(Some(Instant::now()));
        let (covered, file) = (self.appends.get(), self.file.borrow().clone());
        file.sync_data().await?;
        if !self.name_synced.replace(true) {
            for folder in self.folder.ancestors().take(2) {
                let sync = async {
                    Fd::from(OwnedFd::from(File::open(folder)?))
                        .sync_data()
                        .await
                };
                sync.await.inspect_err(|_| self.name_synced.set(false))?;
            }
        }
        *synced = covered;
        Ok(())
    }

    pub fn wants_compaction(&self) -> bool {
        self.length.get() > COMPACT_BYTES.max(4 * self.compacted.get())
    }

    /// Starts afresh with `live`, which is taken before anything else can be appended.
    pub async fn compact<T: Serialize>(&self, live: Vec<T>) -> io::Result<()> {
        let previous = self.folder.join(PREVIOUS);
        // After a compaction that failed half way, the previous file is still needed.
        if previous.exists() {
            self.append(live)?;
        } else {
            let current = self.folder.join(CURRENT);
            fs::rename(&current, &previous)?;
            (self.begin_file(live)).inspect_err(|_| drop(fs::rename(&previous, current)))?;
        }
        self.compacted.set(self.length.get());
        // The previous file is the only durable copy of results whose own files are not yet synced.
        self.sync_file_system().await?;
        fs::remove_file(previous)
    }

    /// Goes on in a new file. If that has no room, it stays with the old one and its reserve.
    fn begin_file<T: Serialize>(&self, entries: Vec<T>) -> io::Result<()> {
        let file = self.file.replace(open_file(&self.folder)?);
        let (length, allocated) = (self.length.take(), self.allocated.take());
        self.name_synced.set(false);
        self.append(entries).inspect_err(|_| {
            self.file.replace(file);
            self.length.set(length);
            self.allocated.set(allocated);
        })
    }

    /// Returns when every stored result is on disk.
    pub async fn sync_file_system(&self) -> io::Result<()> {
        let folder = File::open(&self.folder)?;
        Ok(crate::spawn::off_thread(move || rustix::fs::syncfs(folder.as_fd())).await??)
    }
}

pub(super) fn is_blank(folder: &Path) -> bool {
    let length = |name| fs::metadata(folder.join(name)).map_or(0, |file| file.len());
    length(PREVIOUS) + length(CURRENT) == 0
}

fn open_file(folder: &Path) -> io::Result<Rc<Fd>> {
    let mut options = File::options();
    let file = (options.write(true).create(true).truncate(false)).open(folder.join(CURRENT))?;
    Ok(Rc::new(OwnedFd::from(file).into()))
}

/// A journal holds environments, so its copy is as private as it is.
fn keep_copy(path: &Path, bytes: &[u8]) -> io::Result<()> {
    use std::os::unix::fs::DirBuilderExt;
    if let Some(folder) = path.parent() {
        (fs::DirBuilder::new().recursive(true).mode(0o700)).create(folder)?;
    }
    fs::write(path, bytes)
}
