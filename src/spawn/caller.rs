//! What a launcher in the foreground takes over from its caller: descriptors and signals.

use std::{
    io,
    os::fd::{BorrowedFd, FromRawFd, OwnedFd, RawFd},
};

use rustix::io::{Errno, FdFlags, fcntl_dupfd_cloexec};

use super::{Shared, raw};
use crate::{ring::Fd, spec::Signal};

/// A copy of a descriptor that this process was started with.
pub fn inherited(number: RawFd) -> io::Result<Shared> {
    // SAFETY: takes numbers.
    let flags = unsafe { raw::call(libc::SYS_fcntl, [number as usize, libc::F_GETFD as usize]) }?;
    // All that this process has opened itself are closed on exec, and nothing closes the others.
    if flags as u32 & FdFlags::CLOEXEC.bits() != 0 {
        return Err(Errno::BADF.into());
    }
    // SAFETY: it is open, and stays so for that reason.
    Ok(fcntl_dupfd_cloexec(unsafe { BorrowedFd::borrow_raw(number) }, 0)?.into())
}

/// Every signal that can be caught.
pub struct Signals(Fd);

impl Signals {
    /// Blocks them for good. Call it while the process has one thread.
    pub fn catch() -> io::Result<Self> {
        let all = u64::MAX;
        raw::set_signal_mask(all)?;
        let arguments = [
            usize::MAX,
            raw::address(&all),
            8,
            (libc::SFD_CLOEXEC | libc::SFD_NONBLOCK) as usize,
        ];
        // SAFETY: reads the mask.
        let fd = unsafe { raw::call(libc::SYS_signalfd4, arguments) }?;
        // SAFETY: the call made it.
        Ok(Self(unsafe { OwnedFd::from_raw_fd(fd as RawFd) }.into()))
    }

    /// Dropping it loses no signal.
    pub async fn next(&self) -> Signal {
        let mut info = [0; size_of::<libc::signalfd_siginfo>()];
        while self.0.poll(rustix::event::PollFlags::IN).await.is_ok() {
            if rustix::io::read(&self.0, &mut info[..]).is_ok()
                && let [a, b, c, d, ..] = info
                && let Some(signal) = Signal::from_number(i32::from_ne_bytes([a, b, c, d]))
            {
                return signal;
            }
        }
        std::future::pending().await
    }
}
