//! The free space that is kept on the file system of sortie's directory. No transfer may write
//! into it, and a container that does is ended by its engine.

use std::{
    io::{self, Write},
    os::fd::AsFd,
    path::PathBuf,
    sync::OnceLock,
};

use indicatif::BinaryBytes;
use rustix::fs::{StatVfs, fstatvfs, statvfs};

/// The bounds of the reserve, which is a twentieth of the file system and never over a quarter.
const BYTES: (u64, u64) = (64 << 20, 2 << 30);
const FILES: (u64, u64) = (2_000, 200_000);

static DIRECTORY: OnceLock<PathBuf> = OnceLock::new();

/// A file system's bytes, or its files.
#[derive(Clone, Copy)]
pub struct Room {
    pub free: u64,
    /// Zero where the file system has no such bound.
    pub reserve: u64,
}

impl Room {
    /// Bytes, and then files.
    pub fn of(found: &StatVfs) -> [Self; 2] {
        let bytes = |blocks: u64| blocks.saturating_mul(found.f_frsize);
        let room = |free, size: u64, (least, most)| Self {
            free,
            reserve: (size / 20).clamp(least, most).min(size / 4),
        };
        [
            room(bytes(found.f_bavail), bytes(found.f_blocks), BYTES),
            room(found.f_favail, found.f_files, FILES),
        ]
    }
}

/// Names sortie's directory, for the rest of this process.
pub fn keep_in(directory: PathBuf) {
    DIRECTORY.get_or_init(|| directory);
}

/// Whether less than twice the reserve is free, so that what is only a cache should go.
pub fn is_near(place: &std::path::Path) -> bool {
    let is_low = |room: &Room| room.free < 2 * room.reserve;
    statvfs(place).is_ok_and(|found| Room::of(&found).iter().any(is_low))
}

/// Refuses so many more `bytes` in the file or folder `place`, if they would come out of the reserve.
pub fn admit(place: impl AsFd, bytes: u64) -> io::Result<()> {
    let Some((directory, found)) = DIRECTORY.get().zip(fstatvfs(place).ok()) else {
        return Ok(());
    };
    let [space, files] = Room::of(&found);
    let reserved = if space.free.saturating_sub(bytes) < space.reserve {
        BinaryBytes(space.reserve).to_string()
    } else if files.free < files.reserve {
        format!("{} inodes", files.reserve)
    } else {
        return Ok(());
    };
    // An overlay has a device of its own, and shows the size of the file system that it writes to.
    let size = |found: &StatVfs| (found.f_blocks, found.f_frsize);
    if !statvfs(directory).is_ok_and(|own| size(&own) == size(&found)) {
        return Ok(());
    }
    let message = format!("no space left but the reserve of {reserved}");
    Err(io::Error::new(io::ErrorKind::StorageFull, message))
}

/// A file whose every write has to be [admitted](admit).
pub struct Guarded<W>(pub W);

impl<W: Write + AsFd> Write for Guarded<W> {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        admit(&self.0, bytes.len() as u64)?;
        self.0.write(bytes)
    }

    fn flush(&mut self) -> io::Result<()> {
        self.0.flush()
    }
}
