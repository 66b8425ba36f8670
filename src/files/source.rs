//! The file that a fetch reads: a download, or a file of the host, whose file system may hang.

use std::{
    fs::{self, File},
    io::{self, Read, Seek, SeekFrom},
    os::unix::fs::{FileExt, MetadataExt, OpenOptionsExt},
    path::Path,
};

use super::{
    archive,
    digest::{Digest, Hashing},
    error::{Context, Result, failure},
    http::{Bound, verify},
    job::{Job, Meter},
    progress::Action,
    visit::Visit,
};
use crate::spec::Size;

/// A regular file that others may be reading too, so it has an offset of its own.
#[derive(Clone)]
pub struct Source<'a> {
    file: &'a File,
    offset: u64,
    pub size: u64,
    pub mode: u32,
    /// Set for a file of the host, which is read only while away from the sandbox.
    host: Option<(&'a Visit, &'a Job)>,
}

/// Opening a device can have effects, and opening a FIFO can block, so both are refused unopened.
pub fn open_on_host(path: &Path) -> Result<File> {
    if !fs::metadata(path).cannot("open", path)?.is_file() {
        return Err(failure("it is not a regular file (use a mount instead)"));
    }
    let mut options = File::options();
    let file = options.read(true).custom_flags(libc::O_NONBLOCK).open(path);
    let file = file.cannot("open", path)?;
    rustix::fs::fcntl_setfl(&file, rustix::fs::OFlags::empty()).cannot("open", path)?;
    Ok(file)
}

impl<'a> Source<'a> {
    pub fn downloaded(file: &'a File) -> Result<Self> {
        let mut start = [0; 4];
        file.read_at(&mut start, 0).map_err(archive::damaged)?;
        let is_program = start.starts_with(b"#!") || start == *b"\x7fELF";
        Ok(Self {
            size: file.metadata().map_err(archive::damaged)?.len(),
            file,
            offset: 0,
            mode: if is_program { 0o755 } else { 0o644 },
            host: None,
        })
    }

    pub fn on_host(
        file: &'a File,
        sum: Option<Digest>,
        bound: Bound<Size>,
        visit: &'a Visit,
        meter: &'a Meter,
    ) -> Result<Self> {
        let metadata = visit.away(&meter.job, || file.metadata())?;
        let metadata = metadata.map_err(archive::damaged)?;
        if metadata.len() > bound.value.0 {
            return Err(bound.exceeded());
        }
        let source = Self {
            size: metadata.len(),
            file,
            offset: 0,
            mode: metadata.mode(),
            host: Some((visit, &meter.job)),
        };
        if let Some(expected) = sum {
            meter.begin(Action::Checking, Some(source.size));
            let actual = Hashing::new(meter.reader(source.clone())).finish();
            verify(expected, actual.map_err(archive::damaged)?)?;
        }
        Ok(source)
    }

    /// The file, if it is in sortie's own directory.
    pub fn download(&self) -> Option<&'a File> {
        self.host.is_none().then_some(self.file)
    }
}

impl Read for Source<'_> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        let mut read = || self.file.read_at(buffer, self.offset);
        let read = match self.host {
            Some((visit, job)) => visit.away(job, read).map_err(io::Error::other)??,
            None => read()?,
        };
        self.offset += read as u64;
        Ok(read)
    }
}

impl Seek for Source<'_> {
    fn seek(&mut self, to: SeekFrom) -> io::Result<u64> {
        let offset = match to {
            SeekFrom::Start(offset) => Some(offset),
            SeekFrom::End(step) => self.size.checked_add_signed(step),
            SeekFrom::Current(step) => self.offset.checked_add_signed(step),
        };
        self.offset = offset.ok_or(io::ErrorKind::InvalidInput)?;
        Ok(self.offset)
    }
}
