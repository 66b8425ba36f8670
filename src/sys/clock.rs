//! The CPU clock of another process, and the present time of a file.
#![allow(unsafe_code)]

use std::{mem::MaybeUninit, time::Duration};

use rustix::fs::{Timespec, Timestamps, UTIME_NOW};

const NOW: Timespec = Timespec {
    tv_sec: 0,
    tv_nsec: UTIME_NOW,
};
/// The times that `touch` gives a file.
pub const TOUCHED: Timestamps = Timestamps {
    last_access: NOW,
    last_modification: NOW,
};

/// What `pid` has used itself, without its children. `None` if there is no such process.
pub fn cpu_time_of(pid: i32) -> Option<Duration> {
    let (mut clock, mut time) = (0, MaybeUninit::<libc::timespec>::uninit());
    // SAFETY: each call writes one value that outlives it, and `time` is read only after a success.
    let time = unsafe {
        let is_read = libc::clock_getcpuclockid(pid, &mut clock) == 0
            && libc::clock_gettime(clock, time.as_mut_ptr()) == 0;
        is_read.then(|| time.assume_init())?
    };
    Some(Duration::new(time.tv_sec as u64, time.tv_nsec as u32))
}
