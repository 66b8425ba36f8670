//! Bytes that wait for a client: a few in memory, and more in a file without a name.

use std::{
    fs::File,
    io::{self, Write},
    os::unix::fs::FileExt,
    path::Path,
    sync::{
        Arc,
        atomic::{AtomicU64, Ordering::Relaxed},
    },
};

use crate::spec::Size;

const MEMORY_BYTES: usize = 32 << 10;
/// What a spool may put in its file however much the others have.
const ASSURED_BYTES: u64 = 1 << 20;
/// In the files of all spools of this process.
static ON_DISK: AtomicU64 = AtomicU64::new(0);

pub struct Spool {
    directory: Arc<Path>,
    memory: Vec<u8>,
    file: Option<File>,
    /// Of what follows `memory`.
    file_bytes: u64,
}

impl Spool {
    /// No large spool takes those of its process past this.
    pub const MAX_ON_DISK: Size = Size(4 << 30);

    /// `directory` is where its file will be, if it needs one.
    pub fn new(directory: Arc<Path>) -> Self {
        Self {
            directory,
            memory: Vec::new(),
            file: None,
            file_bytes: 0,
        }
    }

    pub fn all_on_disk() -> u64 {
        ON_DISK.load(Relaxed)
    }

    pub fn size(&self) -> u64 {
        self.memory.len() as u64 + self.file_bytes
    }

    /// Fills `buffer` from `offset` on.
    pub fn read_at(&self, buffer: &mut [u8], offset: u64) -> io::Result<()> {
        let head = self.memory.get(offset as usize..).unwrap_or_default();
        let (first, rest) = buffer.split_at_mut(head.len().min(buffer.len()));
        first.copy_from_slice(&head[..first.len()]);
        match &self.file {
            _ if rest.is_empty() => Ok(()),
            Some(file) => file.read_exact_at(rest, offset.saturating_sub(self.memory.len() as u64)),
            None => Err(io::ErrorKind::UnexpectedEof.into()),
        }
    }
}

impl Write for Spool {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        if self.file.is_none() && self.memory.len() + bytes.len() <= MEMORY_BYTES {
            return self.memory.write(bytes);
        }
        let more = bytes.len() as u64;
        if self.file_bytes + more > ASSURED_BYTES
            && Self::all_on_disk() + more > Self::MAX_ON_DISK.0
        {
            return Err(io::Error::other(format!(
                "{} of answers wait in this engine",
                Self::MAX_ON_DISK
            )));
        }
        let file = match &mut self.file {
            Some(file) => file,
            none => none.insert(tempfile::tempfile_in(&self.directory)?),
        };
        let written = file.write(bytes)?;
        self.file_bytes += written as u64;
        ON_DISK.fetch_add(written as u64, Relaxed);
        Ok(written)
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

impl Drop for Spool {
    fn drop(&mut self) {
        ON_DISK.fetch_sub(self.file_bytes, Relaxed);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn any_part_is_read_as_it_was_written() {
        let (mut random, directory) = (fastrand::Rng::with_seed(1), tempfile::tempdir().unwrap());
        let (mut spool, mut all) = (Spool::new(directory.path().into()), Vec::new());
        while all.len() < 3 * MEMORY_BYTES {
            let piece: Vec<_> = (0..random.usize(1..5000)).map(|_| random.u8(..)).collect();
            spool.write_all(&piece).unwrap();
            all.extend(piece);
            let start = random.usize(..all.len());
            let mut read = vec![0; random.usize(..=all.len() - start)];
            spool.read_at(&mut read, start as u64).unwrap();
            assert_eq!(read, all[start..][..read.len()]);
        }
        assert_eq!(spool.size(), all.len() as u64);
    }
}
