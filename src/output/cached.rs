//! Reads that succeed only if the kernel has all it needs in memory. They never wait for a disk, so
//! they need no other thread.

use std::{fs::File, io::IoSliceMut, path::Path};

use rustix::{
    fs::{CWD, Mode, OFlags, ResolveFlags},
    io::{Errno, ReadWriteFlags},
};

/// A larger read would hold up the caller's thread by its copying.
const MAX_BYTES: u64 = 64 << 10;

/// The rest of a file from `offset`, if that is little. A missing file is empty. `None` if the file
/// has to be read in the usual way.
pub fn read_from(path: &Path, offset: u64) -> Option<Vec<u8>> {
    let flags = OFlags::RDONLY | OFlags::CLOEXEC;
    let file = match rustix::fs::openat2(CWD, path, flags, Mode::empty(), ResolveFlags::CACHED) {
        Err(Errno::NOENT) => return Some(Vec::new()),
        opened => File::from(opened.ok()?),
    };
    let length = file.metadata().ok()?.len().saturating_sub(offset);
    if length == 0 {
        return Some(Vec::new());
    }
    let mut bytes = (length <= MAX_BYTES).then(|| vec![0; length as usize])?;
    let buffers = &mut [IoSliceMut::new(&mut bytes)];
    let read = rustix::io::preadv2(&file, buffers, offset, ReadWriteFlags::NOWAIT).ok()?;
    (read == bytes.len()).then_some(bytes)
}
