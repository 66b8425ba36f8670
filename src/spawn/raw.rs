//! The system calls of a child that rustix lacks, or that need the [key](super::seccomp::key). None
//! of them allocates.

use std::{
    ffi::CStr,
    os::fd::{AsFd, AsRawFd, FromRawFd, OwnedFd, RawFd},
};

use rustix::{
    io::{Errno, Result},
    mount::{MountFlags, MoveMountFlags},
};

use super::{arch, seccomp};

pub fn checked(result: isize) -> Result<usize> {
    match result {
        -4095..0 => Err(Errno::from_raw_os_error(-result as i32)),
        _ => Ok(result as usize),
    }
}

/// # Safety
/// The arguments must be valid for the call.
pub unsafe fn call<const N: usize>(number: libc::c_long, arguments: [usize; N]) -> Result<usize> {
    const { assert!(N < 6, "the last argument is the key") };
    let mut all = [0, 0, 0, 0, 0, seccomp::key()];
    all[..N].copy_from_slice(&arguments);
    // SAFETY: by the caller's promise.
    checked(unsafe { arch::syscall(number as usize, all) })
}

pub fn address<T: ?Sized>(value: &T) -> usize {
    (value as *const T).cast::<u8>() as usize
}

pub fn exit(code: i32) -> ! {
    arch::exit(code as usize)
}

/// # Safety
/// With `CLONE_FILES`, no other thread's descriptor may be used afterwards.
pub unsafe fn unshare(flags: u64) -> Result<()> {
    // SAFETY: takes a number.
    unsafe { call(libc::SYS_unshare, [flags as usize]) }.map(drop)
}

pub fn setns(namespace: impl AsFd, kind: u64) -> Result<()> {
    let fd = namespace.as_fd().as_raw_fd();
    // SAFETY: takes numbers.
    unsafe { call(libc::SYS_setns, [fd as usize, kind as usize]) }.map(drop)
}

/// # Safety
/// `option` must be one that takes numbers, and no address.
pub unsafe fn prctl(option: i32, first: usize, second: usize) -> Result<()> {
    // SAFETY: by the caller's promise.
    unsafe { call(libc::SYS_prctl, [option as usize, first, second]) }.map(drop)
}

/// Keeps the process's memory from core dumps and from processes of its own user.
pub fn become_undumpable() -> Result<()> {
    // SAFETY: the option takes a number.
    unsafe { prctl(libc::PR_SET_DUMPABLE, 0, 0) }
}

fn number(fd: impl AsFd) -> usize {
    fd.as_fd().as_raw_fd() as usize
}

/// Fetches descriptor `fd` of another process, under the lowest free number.
pub fn pidfd_getfd(process: impl AsFd, fd: RawFd) -> Result<RawFd> {
    // SAFETY: takes numbers.
    unsafe { call(libc::SYS_pidfd_getfd, [number(&process), fd as usize]) }.map(|fd| fd as RawFd)
}

pub fn mount(
    source: &CStr,
    target: &CStr,
    kind: &CStr,
    flags: MountFlags,
    data: &CStr,
) -> Result<()> {
    let [source, target] = [source, target].map(address);
    // The kernel copies a whole page for any `data` but null.
    let [kind, data] = [kind, data].map(|text| if text.is_empty() { 0 } else { address(text) });
    // SAFETY: reads up to four strings.
    unsafe {
        call(
            libc::SYS_mount,
            [source, target, kind, flags.bits() as usize, data],
        )
    }
    .map(drop)
}

/// Takes a mount, with all below it, out of the namespace.
pub fn detach(target: &CStr) -> Result<()> {
    // SAFETY: reads the string.
    unsafe {
        call(
            libc::SYS_umount2,
            [address(target), libc::MNT_DETACH as usize],
        )
    }
    .map(drop)
}

/// A detached copy of the mount at `path`, which is `from` itself if it is empty.
pub fn copy_tree(from: impl AsFd, path: &CStr, recursive: bool) -> Result<OwnedFd> {
    let flags = libc::OPEN_TREE_CLONE as i32 | libc::O_CLOEXEC | libc::AT_EMPTY_PATH;
    let flags = flags | if recursive { libc::AT_RECURSIVE } else { 0 };
    // SAFETY: reads the string.
    let fd = unsafe {
        call(
            libc::SYS_open_tree,
            [number(&from), address(path), flags as usize],
        )
    }?;
    // SAFETY: the call made it.
    Ok(unsafe { OwnedFd::from_raw_fd(fd as RawFd) })
}

/// Moves `tree` to `path`, which is `from` itself if it is empty.
pub fn attach(tree: impl AsFd, from: impl AsFd, path: &CStr) -> Result<()> {
    let flags = MoveMountFlags::MOVE_MOUNT_F_EMPTY_PATH
        | MoveMountFlags::MOVE_MOUNT_T_EMPTY_PATH
        | MoveMountFlags::MOVE_MOUNT_T_SYMLINKS;
    let arguments = [
        number(&tree),
        address(c""),
        number(&from),
        address(path),
        flags.bits() as usize,
    ];
    // SAFETY: reads two strings.
    unsafe { call(libc::SYS_move_mount, arguments) }.map(drop)
}

pub fn chroot(path: &CStr) -> Result<()> {
    // SAFETY: reads the string.
    unsafe { call(libc::SYS_chroot, [address(path)]) }.map(drop)
}

/// Makes the working directory the root, and takes the old one away.
pub fn pivot_here() -> Result<()> {
    // SAFETY: reads two strings.
    unsafe { call(libc::SYS_pivot_root, [address(c"."), address(c".")]) }?;
    detach(c".")
}

pub fn set_hostname(name: &str) -> Result<()> {
    // SAFETY: reads the name, up to its length.
    unsafe { call(libc::SYS_sethostname, [address(name), name.len()]) }.map(drop)
}

pub fn set_domainname(name: &str) -> Result<()> {
    // SAFETY: reads the name, up to its length.
    unsafe { call(libc::SYS_setdomainname, [address(name), name.len()]) }.map(drop)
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

    pub fn idmap(user_namespace: impl AsFd) -> Self {
        Self {
            set: libc::MOUNT_ATTR_IDMAP,
            user_namespace: number(&user_namespace) as u64,
            ..Self::default()
        }
    }

    pub fn apply(&self, mount: impl AsFd, recursive: bool) -> Result<()> {
        if *self == Self::default() {
            return Ok(());
        }
        let flags = libc::AT_EMPTY_PATH | if recursive { libc::AT_RECURSIVE } else { 0 };
        let fd = mount.as_fd().as_raw_fd() as usize;
        let size = size_of::<Self>();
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
