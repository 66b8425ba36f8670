//! The system calls of a child that rustix lacks. None of them allocates.

use std::{
    ffi::CStr,
    os::fd::{AsFd, AsRawFd, RawFd},
};

use rustix::io::{Errno, Result};

use super::x86_64;

pub fn checked(result: isize) -> Result<usize> {
    match result {
        -4095..0 => Err(Errno::from_raw_os_error(-result as i32)),
        _ => Ok(result as usize),
    }
}

/// # Safety
/// The arguments must be valid for the call.
pub unsafe fn call<const N: usize>(number: libc::c_long, arguments: [usize; N]) -> Result<usize> {
    let mut all = [0; 5];
    all[..N].copy_from_slice(&arguments);
    // SAFETY: by the caller's promise.
    checked(unsafe { x86_64::syscall(number as usize, all) })
}

pub fn address<T: ?Sized>(value: &T) -> usize {
    (value as *const T).cast::<u8>() as usize
}

pub fn exit(code: i32) -> ! {
    x86_64::exit(code as usize)
}

pub fn unshare(flags: u64) -> Result<()> {
    // SAFETY: takes a number; callers never unshare the descriptor table this way.
    unsafe { call(libc::SYS_unshare, [flags as usize]) }.map(drop)
}

pub fn setns(namespace: impl AsFd, kind: u64) -> Result<()> {
    let fd = namespace.as_fd().as_raw_fd();
    // SAFETY: takes numbers.
    unsafe { call(libc::SYS_setns, [fd as usize, kind as usize]) }.map(drop)
}

pub fn prctl(option: i32, first: usize, second: usize) -> Result<()> {
    // SAFETY: callers use only options that take numbers.
    unsafe { call(libc::SYS_prctl, [option as usize, first, second]) }.map(drop)
}

/// # Safety
/// Nothing that runs later in this process may use the descriptors in the range.
pub unsafe fn close_range(first: RawFd, last: RawFd, flags: u32) -> Result<()> {
    let arguments = [first as usize, last as usize, flags as usize];
    // SAFETY: by the caller's promise.
    unsafe { call(libc::SYS_close_range, arguments) }.map(drop)
}

/// # Safety
/// Nothing that runs later in this process may expect the earlier `to`.
pub unsafe fn dup3(from: RawFd, to: RawFd, flags: i32) -> Result<()> {
    // SAFETY: by the caller's promise.
    unsafe { call(libc::SYS_dup3, [from as usize, to as usize, flags as usize]) }.map(drop)
}

/// Returns the earlier mask.
pub fn set_signal_mask(mask: u64) -> Result<u64> {
    let mut earlier = 0;
    let arguments = [
        libc::SIG_SETMASK as usize,
        address(&mask),
        &raw mut earlier as usize,
        8,
    ];
    // SAFETY: reads and writes eight bytes.
    unsafe { call(libc::SYS_rt_sigprocmask, arguments) }.map(|_| earlier)
}

/// The kernel's `struct sigaction`, which starts with the handler.
type Action = [usize; 4];

pub fn is_ignored(signal: i32) -> bool {
    let mut action: Action = [0; 4];
    let arguments = [signal as usize, 0, &raw mut action as usize, 8];
    // SAFETY: writes one `Action`.
    unsafe { call(libc::SYS_rt_sigaction, arguments) }.is_ok() && action[0] == libc::SIG_IGN
}

pub fn restore_default_action(signal: i32) -> Result<()> {
    let action: Action = [libc::SIG_DFL, 0, 0, 0];
    let arguments = [signal as usize, address(&action), 0, 8];
    // SAFETY: reads one `Action`.
    unsafe { call(libc::SYS_rt_sigaction, arguments) }.map(drop)
}

/// The kernel's `struct mount_attr`.
#[derive(Clone, Copy, Default, PartialEq)]
#[repr(C)]
pub struct MountChange {
    pub set: u64,
    pub clear: u64,
    pub propagation: u64,
    pub user_namespace: u64,
}

impl MountChange {
    pub fn read_only() -> Self {
        Self {
            set: libc::MOUNT_ATTR_RDONLY,
            ..Self::default()
        }
    }

    pub fn apply(&self, mount: impl AsFd, recursive: bool) -> Result<()> {
        if *self == Self::default() {
            return Ok(());
        }
        let flags = libc::AT_EMPTY_PATH | if recursive { libc::AT_RECURSIVE } else { 0 };
        let (fd, size) = (mount.as_fd().as_raw_fd() as usize, size_of::<Self>());
        let arguments = [fd, address(c""), flags as usize, address(self), size];
        // SAFETY: reads the string and `self`.
        unsafe { call(libc::SYS_mount_setattr, arguments) }.map(drop)
    }
}

/// Writes a file of procfs in one call.
pub fn write_file(directory: impl AsFd, path: &CStr, content: &[u8]) -> Result<()> {
    use rustix::fs::{Mode, OFlags, openat};
    let flags = OFlags::WRONLY | OFlags::CLOEXEC;
    rustix::io::write(openat(directory, path, flags, Mode::empty())?, content).map(drop)
}

/// Counts `errno` as success.
pub fn allowing<T>(errno: Errno, result: Result<T>) -> Result<()> {
    match result {
        Err(error) if error != errno => Err(error),
        _ => Ok(()),
    }
}
