//! How much of what was written to a socket its peer has yet to read.
#![allow(unsafe_code)]

use std::os::fd::AsFd;

use rustix::ioctl::{Getter, Opcode, ioctl};

/// `SIOCOUTQ`.
const UNREAD_OUTPUT: Opcode = libc::TIOCOUTQ as Opcode;

/// For a Unix socket. Once the peer has closed its end, nothing counts as unread.
pub fn has_unread_output(socket: impl AsFd) -> bool {
    // SAFETY: this request writes one `int`.
    let bytes = unsafe { ioctl(socket, Getter::<UNREAD_OUTPUT, libc::c_int>::new()) };
    // A buffer that is being freed counts as one byte for a moment.
    bytes.is_ok_and(|bytes| bytes > 1)
}
