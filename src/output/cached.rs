//! Reads that succeed only if the kernel has all it needs in memory. They never wait for a disk, so
//! they need no other thread.

use std::{fs::File, io::IoSliceMut, path::Path};

use rustix::{
    fs::{CWD, Mode, OFlags, ResolveFlags},
    io::ReadWriteFlags,
};

/// A larger read would hold up the caller's thread by its copying.
const MAX_BYTES: u64 = 64 << 10;

/// Exactly `length` bytes from `offset`. `None` if they have to be read in the usual way.
pub fn read_at(file: &File, offset: u64, length: u64) -> Option<Vec<u8>> {
    let mut bytes = (length <= MAX_BYTES).then(|| vec![0; length as usize])?;
    let buffers = &mut [IoSliceMut::new(&mut bytes)];
    let read = rustix::io::preadv2(file, buffers, offset, ReadWriteFlags::NOWAIT).ok()?;
    (read == bytes.len()).then_some(bytes)
}

/// All of a small file. `None` if it has to be read in the usual way.
pub fn read_whole(path: &Path) -> Option<Vec<u8>> {
    let flags = OFlags::RDONLY | OFlags::CLOEXEC;
    let file = rustix::fs::openat2(CWD, path, flags, Mode::empty(), ResolveFlags::CACHED).ok()?;
    let file = File::from(file);
    match file.metadata().ok()?.len() {
        0 => Some(Vec::new()),
        length => read_at(&file, 0, length),
    }
}
