//! Tells that a file has not changed, from one look at it.
//!
//! A job can set a file's other times at will, but every change to a file, or to the entries of a
//! directory, moves its change time.

use rustix::{
    fs::{Stat, Timespec},
    time::{ClockId, clock_gettime},
};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Stamp {
    inode: u64,
    changed: Timespec,
    pub modified: Timespec,
    pub accessed: Timespec,
}

impl Stamp {
    pub fn of(file: &Stat) -> Self {
        let time = |tv_sec, nanoseconds| Timespec {
            tv_sec,
            tv_nsec: nanoseconds as _,
        };
        Self {
            inode: file.st_ino,
            changed: time(file.st_ctime, file.st_ctime_nsec),
            modified: time(file.st_mtime, file.st_mtime_nsec),
            accessed: time(file.st_atime, file.st_atime_nsec),
        }
    }

    /// Whether any change from now on gives the file another stamp. Files get the time of the last
    /// tick, and on some file systems that of the last second.
    pub fn is_past(&self) -> bool {
        let now = clock_gettime(ClockId::RealtimeCoarse);
        match self.changed.tv_nsec {
            0 => now.tv_sec > self.changed.tv_sec,
            _ => now > self.changed,
        }
    }
}
