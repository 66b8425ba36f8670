//! What `chattr` sets on a file.
#![allow(unsafe_code)]

use std::os::fd::{AsRawFd, BorrowedFd};

use rustix::io::{Errno, Result};

const GET_EXTENDED: libc::Ioctl = 0x801c_581f_u32 as _;
const SET_EXTENDED: libc::Ioctl = 0x401c_5820;

/// The kernel's `fsxattr`.
#[repr(C)]
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Extended {
    pub flags: u32,
    extent_size: u32,
    /// Describes the file's content, and cannot be set.
    extent_count: u32,
    pub project: u32,
    copy_on_write_size: u32,
    padding: [u32; 2],
}

fn checked(result: libc::c_int) -> Result<()> {
    match result {
        0 => Ok(()),
        _ => Err(Errno::from_io_error(&std::io::Error::last_os_error()).unwrap_or(Errno::IO)),
    }
}

impl Extended {
    pub fn of(file: BorrowedFd) -> Result<Self> {
        let mut attributes = Self::default();
        // SAFETY: writes one `fsxattr`.
        checked(unsafe { libc::ioctl(file.as_raw_fd(), GET_EXTENDED, &raw mut attributes) })?;
        attributes.extent_count = 0;
        Ok(attributes)
    }

    pub fn apply(&self, file: BorrowedFd) -> Result<()> {
        // SAFETY: reads one `fsxattr`.
        checked(unsafe { libc::ioctl(file.as_raw_fd(), SET_EXTENDED, self) })
    }
}

/// The number that `chattr -v` sets.
pub fn generation(file: BorrowedFd) -> Result<libc::c_long> {
    let mut generation: libc::c_long = 0;
    let request = libc::FS_IOC_GETVERSION;
    // SAFETY: writes at most one `long`.
    checked(unsafe { libc::ioctl(file.as_raw_fd(), request, &raw mut generation) })?;
    Ok(generation)
}
