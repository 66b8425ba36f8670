//! Mount calls for the engine itself. A child has its own, in `spawn`.
#![allow(unsafe_code)]

use std::{
    io,
    os::fd::{AsRawFd, BorrowedFd},
};

/// Makes read-only the mount whose root `mount` is open on.
pub fn make_read_only(mount: BorrowedFd) -> io::Result<()> {
    // The fields of `mount_attr`: set, clear, propagation and user namespace.
    let change = [libc::MOUNT_ATTR_RDONLY, 0, 0, 0];
    // SAFETY: the kernel only reads the empty path, and `change` up to the size that it is given.
    let result = unsafe {
        libc::syscall(
            libc::SYS_mount_setattr,
            mount.as_raw_fd(),
            c"".as_ptr(),
            libc::AT_EMPTY_PATH,
            change.as_ptr(),
            size_of_val(&change),
        )
    };
    match result {
        0 => Ok(()),
        _ => Err(io::Error::last_os_error()),
    }
}
