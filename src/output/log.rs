//! The writing end of one log.

use std::{
    fs::{self, File, Permissions},
    future::ready,
    io::{self, ErrorKind, Seek, SeekFrom},
    os::{
        fd::OwnedFd,
        unix::fs::{OpenOptionsExt, PermissionsExt},
    },
    path::{Path, PathBuf},
    time::Duration,
};

use bytes::Bytes;
use rustix::{
    fs::{CWD, FileType, Mode},
    pipe::{SpliceFlags, splice},
};

use super::{meter::Meter, segments};
use crate::{
    ring::{Fd, shortage},
    spec::LogRotate,
};

const MODE: u32 = 0o644;
/// The mode of a log that was given up. A later engine must not append to it, and a change of mode
/// is a record that can be made on a full disk.
const ABANDONED_MODE: u32 = 0o444;
/// Descriptors come free all the time, so a lack of them is waited out for this long.
const OPEN_TIMEOUT: Duration = Duration::from_secs(5);

const SMALL_BYTES: usize = 4096;

pub struct Log {
    path: PathBuf,
    rotate: Option<LogRotate>,
    /// Opened at the first byte, so a silent container holds no descriptor for it.
    file: Option<Fd>,
    /// The stream's offset at the start of the current file.
    start: u64,
    size: u64,
    abandoned: bool,
}

impl Log {
    /// Its file is made at the first byte.
    pub fn new(path: PathBuf, rotate: Option<LogRotate>) -> Self {
        Self {
            path,
            rotate,
            file: None,
            start: 0,
            size: 0,
            abandoned: false,
        }
    }

    pub fn create(path: PathBuf, rotate: Option<LogRotate>) -> io::Result<Self> {
        rustix::fs::mknodat(CWD, &path, FileType::RegularFile, Mode::from(MODE), 0)?;
        Ok(Self::new(path, rotate))
    }

    /// Goes on where an earlier engine stopped.
    pub fn reopen(path: PathBuf, rotate: Option<LogRotate>) -> io::Result<Self> {
        let mut log = Self::new(path, rotate);
        log.start = segments::ends(&log.path)?.pop().unwrap_or(0);
        match fs::metadata(&log.path) {
            Ok(file) => (log.size, log.abandoned) = (file.len(), file.permissions().readonly()),
            Err(error) if error.kind() == ErrorKind::NotFound => {}
            Err(error) => return Err(error),
        }
        Ok(log)
    }

    pub fn path(&self) -> &Path {
        &self.path
    }

    /// How many bytes were ever written to it.
    pub fn end(&self) -> u64 {
        self.start + self.size
    }

    pub fn is_abandoned(&self) -> bool {
        self.abandoned
    }

    /// Reports `error` and takes no more bytes, so that what is kept has no hole.
    pub fn abandon(&mut self, error: io::Error, meter: &Meter) {
        meter.fail(format!("cannot write {:?}", self.path), error);
        let _ = fs::set_permissions(&self.path, Permissions::from_mode(ABANDONED_MODE));
        (self.file, self.abandoned) = (None, true);
    }

    /// Moves up to `most` bytes out of `pipe` without waiting for it.
    pub async fn splice_from(&mut self, pipe: &Fd, most: u32) -> io::Result<usize> {
        let (file, room) = self.file_with_room().await?;
        let moved = pipe.splice_to(file, room.min(most.into()) as u32).await?;
        self.size += moved as u64;
        Ok(moved)
    }

    /// As [`splice_from`](Self::splice_from), without the thread that the ring needs for it. No job
    /// may be alive, since it could hold the lock of its pipe.
    pub async fn splice_little_from(&mut self, pipe: &Fd, most: u32) -> io::Result<usize> {
        let (file, room) = self.file_with_room().await?;
        let most = SMALL_BYTES.min(room.min(most.into()) as usize);
        let moved = splice(pipe, None, file, None, most, SpliceFlags::NONBLOCK)?;
        self.size += moved as u64;
        Ok(moved)
    }

    pub async fn write(&mut self, mut bytes: Bytes) -> io::Result<()> {
        while !bytes.is_empty() {
            let (file, room) = self.file_with_room().await?;
            let length = room.min(bytes.len() as u64);
            let piece = bytes.split_to(length as usize);
            // The ring hands a write to a thread on most file systems, which costs more than a small one.
            if piece.len() <= SMALL_BYTES {
                let written = rustix::io::retry_on_intr(|| rustix::io::write(file, &piece))?;
                if written < piece.len() {
                    file.write_all(piece.slice(written..)).await?;
                }
            } else {
                file.write_all(piece).await?;
            }
            self.size += length;
        }
        Ok(())
    }

    /// The current file, and how many more bytes it takes.
    async fn file_with_room(&mut self) -> io::Result<(&Fd, u64)> {
        let most = self.rotate.map_or(u64::MAX, |rotate| rotate.size.0.max(1));
        if let Some(rotate) = self.rotate.filter(|_| self.size >= most) {
            let (path, end) = (self.path.clone(), self.end());
            let kept = rotate.files.saturating_sub(1) as usize;
            self.file = None;
            crate::spawn::off_thread(move || segments::rotate(&path, end, kept)).await??;
            (self.start, self.size) = (end, 0);
        }
        let file = match self.file.take() {
            Some(file) => file,
            None => shortage::retry(OPEN_TIMEOUT, || ready(self.open())).await?,
        };
        Ok((self.file.insert(file), most - self.size))
    }

    /// Not `O_APPEND`, which splice refuses.
    fn open(&self) -> io::Result<Fd> {
        let mut options = File::options();
        options.write(true).create(true).truncate(false).mode(MODE);
        let mut file = options.open(&self.path)?;
        if self.size > 0 {
            file.seek(SeekFrom::Start(self.size))?;
        }
        Ok(OwnedFd::from(file).into())
    }
}
