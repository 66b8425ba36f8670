//! Project quotas of ext4 and XFS.
#![allow(unsafe_code)]

use std::{
    io,
    os::fd::{AsRawFd, BorrowedFd},
};

use super::attributes::Extended;

const PROJECT_QUOTA: i32 = 2;
const INHERIT_PROJECT: u32 = 0x200;
/// The unit of a limit.
const BLOCK_BYTES: u64 = 1024;

fn checked(result: impl Into<i64>) -> io::Result<()> {
    match result.into() {
        0 => Ok(()),
        _ => Err(io::Error::last_os_error()),
    }
}

/// Charges `directory`, and all that is made in it from now on, to `project`.
pub fn assign(directory: BorrowedFd, project: u32) -> io::Result<()> {
    let mut attributes = Extended::of(directory)?;
    attributes.flags |= INHERIT_PROJECT;
    attributes.project = project;
    Ok(attributes.apply(directory)?)
}

fn control(on: BorrowedFd, command: i32, project: u32, bytes: u64) -> io::Result<libc::dqblk> {
    // SAFETY: it is plain numbers.
    let mut quota: libc::dqblk = unsafe { std::mem::zeroed() };
    quota.dqb_bhardlimit = bytes.div_ceil(BLOCK_BYTES);
    quota.dqb_valid = libc::QIF_BLIMITS;
    let (fd, command) = (on.as_raw_fd(), libc::QCMD(command, PROJECT_QUOTA));
    // SAFETY: both commands that are used read or write one `dqblk`.
    checked(unsafe { libc::syscall(libc::SYS_quotactl_fd, fd, command, project, &raw mut quota) })?;
    Ok(quota)
}

/// The bytes charged to `project` on the file system of `on`.
pub fn usage(on: BorrowedFd, project: u32) -> io::Result<u64> {
    control(on, libc::Q_GETQUOTA, project, 0).map(|quota| quota.dqb_curspace)
}

/// 0 is no limit.
pub fn set_limit(on: BorrowedFd, project: u32, bytes: u64) -> io::Result<()> {
    control(on, libc::Q_SETQUOTA, project, bytes).map(drop)
}
