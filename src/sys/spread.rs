//! Keeps ext4 without a journal from slowing down where files come and go.
//!
//! To make an inode, it steps over every one in the block group that was deleted in the last
//! seconds or minutes, and it keeps a directory's subdirectories in one group. That can be a third
//! of a launch. Those of a directory that is marked as the top of a tree go all over the disk.

use std::{fs, io, path::Path};

use rustix::fs::{IFlags, fstat, ioctl_getflags, ioctl_setflags, major, minor};

/// Does nothing on any other file system, where it would only scatter the writes.
pub fn spread_subdirectories(path: &Path) {
    let mark = || {
        let directory = fs::File::open(path)?;
        let device = fstat(&directory)?.st_dev;
        let disk = fs::read_link(format!(
            "/sys/dev/block/{}:{}",
            major(device),
            minor(device)
        ))?;
        let settings = Path::new("/sys/fs/ext4").join(disk.file_name().unwrap_or_default());
        if fs::read(settings.join("journal_task"))?.starts_with(b"<none>") {
            ioctl_setflags(&directory, ioctl_getflags(&directory)? | IFlags::TOPDIR)?;
        }
        io::Result::Ok(())
    };
    let _ = mark();
}
