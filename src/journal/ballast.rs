//! A file of nothing but blocks, which are given up for results when the disk is full.

use std::{cell::Cell, fs::File, io, path::PathBuf};

use rustix::fs::{FallocateFlags, fallocate};

const NAME: &str = "ballast";
const BLOCK_BYTES: u64 = 4096;
/// It grows by so many results at once.
const STEP: u64 = 16;

#[derive(Debug)]
pub struct Ballast {
    path: PathBuf,
    bytes: Cell<u64>,
}

impl Ballast {
    pub fn within(folder: PathBuf) -> Self {
        Self {
            path: folder.join(NAME),
            bytes: Cell::new(0),
        }
    }

    /// If the disk has no room for it, it is tried again with the next container.
    pub fn grow_for(&self, results: usize) {
        let bytes = (results as u64).next_multiple_of(STEP) * BLOCK_BYTES;
        let grow = || {
            let file = File::options().append(true).create(true).open(&self.path)?;
            io::Result::Ok(fallocate(file, FallocateFlags::empty(), 0, bytes)?)
        };
        if bytes > self.bytes.get() && grow().is_ok() {
            self.bytes.set(bytes);
        }
    }

    /// Frees the blocks for a file of `bytes`, as far as it has them.
    pub fn give_up(&self, bytes: usize) -> io::Result<()> {
        let file = File::options().write(true).open(&self.path)?;
        let wanted = (bytes as u64).next_multiple_of(BLOCK_BYTES);
        self.bytes
            .set(file.metadata()?.len().saturating_sub(wanted));
        file.set_len(self.bytes.get())
    }
}
