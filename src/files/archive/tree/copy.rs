//! Takes the entries of a walk, whose files the kernel can copy or clone by itself.

use std::{
    fs::File,
    io::{self, Read, Seek},
    ops::Range,
    path::Path,
};

use rustix::{
    fs::{SeekFrom, seek},
    io::Errno,
};

use super::Tree;
use crate::files::{
    archive::{Entry, Kind, Sink},
    error::{Context, Result},
    reserve,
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
        reserve::admit(&self.root.fd, 0).cannot("create", path)?;
        self.add_with(path, entry.attributes, |tree, to| {
            tree.copy(from, to, *size, path)
        })
    }
}

impl Tree<'_> {
    /// Copies the first `size` bytes, from wherever the position of `from` is. Holes stay holes.
    pub fn copy(&mut self, from: &File, to: &File, size: u64, path: &Path) -> Result<()> {
        let admit = |length| self.job.check().and_then(|()| self.budget.spend(length));
        copy_extents(from, to, size, admit)?.cannot("copy", path)
    }
}

/// Copies the first `size` bytes, and leaves the holes out. `admit` is asked before each piece, and
/// its refusal is the outer error.
pub fn copy_extents(
    from: &File,
    to: &File,
    size: u64,
    mut admit: impl FnMut(u64) -> Result<()>,
) -> Result<io::Result<()>> {
    // First, since XFS fills the gap before a write that makes a file longer.
    if let failed @ Err(_) = to.set_len(size) {
        return Ok(failed);
    }
    let mut done = 0;
    while done < size {
        let piece = match next_piece(from, done..size) {
            Ok(Some(piece)) => piece,
            Ok(None) => break,
            Err(error) => return Ok(Err(error.into())),
        };
        admit(piece.end - piece.start)?;
        done = piece.end;
        if let failed @ Err(_) = copy_piece(from, to, piece) {
            return Ok(failed);
        }
    }
    Ok(Ok(()))
}

fn next_piece(file: &File, rest: Range<u64>) -> rustix::io::Result<Option<Range<u64>>> {
    let start = match seek(file, SeekFrom::Data(rest.start)) {
        Err(Errno::NXIO) => rest.end,
        start => start?,
    };
    if start >= rest.end {
        return Ok(None);
    }
    let hole = seek(file, SeekFrom::Hole(start))?;
    Ok(Some(start..hole.min(rest.end).min(start + CHUNK_BYTES)))
}

fn copy_piece(mut from: &File, mut to: &File, piece: Range<u64>) -> io::Result<()> {
    from.seek(io::SeekFrom::Start(piece.start))?;
    to.seek(io::SeekFrom::Start(piece.start))?;
    let length = piece.end - piece.start;
    reserve::admit(to, length)?;
    match io::copy(&mut from.take(length), &mut to)? {
        copied if copied == length && copied > 0 => Ok(()),
        _ => Err(io::Error::other("the file shrank while it was copied")),
    }
}
