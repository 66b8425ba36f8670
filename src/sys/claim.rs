//! A name that one holder at a time may have, among all processes, at the cost of no file.
//!
//! It is a lock on one byte of a directory. That takes only shared locks, so each holder sets its
//! own and then looks for another's.
#![allow(unsafe_code)]

use std::{fs::File, io, os::fd::AsRawFd, path::Path};

/// It ends with its process.
pub struct Claim {
    directory: File,
    offset: i64,
}

impl Claim {
    /// `None` if somebody else has `number`, or is asking for it at this moment.
    pub fn take(directory: &Path, number: u64) -> io::Result<Option<Self>> {
        let claim = Self {
            directory: File::open(directory)?,
            offset: (number >> 2) as i64,
        };
        claim.call(libc::F_OFD_SETLK, libc::F_RDLCK)?;
        let other = claim.call(libc::F_OFD_GETLK, libc::F_WRLCK)?;
        Ok((other == libc::F_UNLCK).then_some(claim))
    }

    fn call(&self, command: i32, kind: i32) -> io::Result<i32> {
        let mut lock = libc::flock {
            l_type: kind as i16,
            l_whence: libc::SEEK_SET as i16,
            l_start: self.offset,
            l_len: 1,
            l_pid: 0,
        };
        // SAFETY: both commands read or write one `flock`.
        match unsafe { libc::fcntl(self.directory.as_raw_fd(), command, &raw mut lock) } {
            0 => Ok(lock.l_type.into()),
            _ => Err(io::Error::last_os_error()),
        }
    }
}

/// A child on its way may still have a copy of the descriptor.
impl Drop for Claim {
    fn drop(&mut self) {
        let _ = self.call(libc::F_OFD_SETLK, libc::F_UNLCK);
    }
}
