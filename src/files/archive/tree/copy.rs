//! Takes the entries of a walk, whose files the kernel can copy or clone by itself.

use std::{
    fs::File,
    io::{self, Read, Seek},
    path::Path,
};

use rustix::{
    fs::{SeekFrom, seek},
    io::Errno,
};

use super::Tree;
use crate::files::{
    archive::{Entry, Kind, Sink},
    error::{Context, Result, failure},
};

/// How much is copied between two looks at whether the job is cancelled.
const CHUNK_BYTES: u64 = 8 << 20;

impl Sink for Tree<'_> {
    fn put(&mut self, entry: Entry, content: Option<&File>) -> Result<()> {
        let (Kind::File { size }, Some(from)) = (&entry.kind, content) else {
            return self.add(entry, &mut io::empty());
        };
        self.budget.count_entry()?;
        let path = &entry.path;
        self.add_with(path, entry.attributes, |tree, to| {
            tree.copy(from, to, *size, path)
        })
    }
}

impl Tree<'_> {
    /// Copies the first `size` bytes, from wherever the position of `from` is. Holes stay holes.
    pub fn copy(&mut self, mut from: &File, mut to: &File, size: u64, path: &Path) -> Result<()> {
        let mut done = 0;
        while done < size {
            self.job.check()?;
            let start = match seek(from, SeekFrom::Data(done)) {
                Err(Errno::NXIO) => size,
                start => start.cannot("read", path)?,
            };
            if start >= size {
                return to.set_len(size).cannot("write", path);
            }
            let hole = seek(from, SeekFrom::Hole(start)).cannot("read", path)?;
            let length = (hole.min(size) - start).min(CHUNK_BYTES);
            self.budget.spend(length)?;
            let mut copy = || {
                from.seek(io::SeekFrom::Start(start))?;
                to.seek(io::SeekFrom::Start(start))?;
                io::copy(&mut from.take(length), &mut to)
            };
            match copy().cannot("write", path)? {
                0 => return Err(failure(format!("{path:?} shrank while it was copied"))),
                copied => done = start + copied,
            }
        }
        Ok(())
    }
}
