//! The keeper: a process that outlives a killed engine, and keeps the FIFOs of its containers open.
//!
//! The bytes in a FIFO go with its last holder. Without the keeper that would be a container which
//! prints and exits before the next engine is there. The keeper shares the engine's table of
//! descriptors, so it has every FIFO and a launch has nothing to hand over.

use std::{
    ffi::{CStr, c_char},
    io,
    mem::MaybeUninit,
    os::fd::{AsFd, AsRawFd, BorrowedFd, FromRawFd, OwnedFd, RawFd},
    time::Duration,
};

use rustix::{
    event::{PollFd, PollFlags, poll},
    fs::{FileType, Mode, OFlags, RawDir, fcntl_getfl, fstat, open},
    io::{Result, retry_on_intr},
    process::{WaitId, WaitIdOptions, getpid, waitid},
};

use super::{Child, Identity, child::open_pidfd, identity::ticks_since_boot, raw};
use crate::spec::Signal;

/// Between two looks at whether the next engine has taken over.
const PAUSE: Duration = Duration::from_millis(100);

/// It is killed when dropped.
pub struct Keeper {
    child: Child,
    /// The keeper waits on it.
    _engine: OwnedFd,
}

impl Keeper {
    /// After the death of this process, the keeper stays until the file `socket` is removed.
    pub fn start(socket: &CStr) -> io::Result<Self> {
        let engine = open_pidfd(getpid().as_raw_pid())?;
        let earliest = ticks_since_boot();
        let mut pidfd: RawFd = -1;
        // SAFETY: it is plain numbers.
        let mut arguments: libc::clone_args = unsafe { std::mem::zeroed() };
        arguments.flags = (libc::CLONE_FILES | libc::CLONE_PIDFD) as u64;
        arguments.pidfd = &raw mut pidfd as u64;
        arguments.exit_signal = libc::SIGCHLD as u64;
        let call = [raw::address(&arguments), size_of_val(&arguments)];
        // SAFETY: the child has a copy of this memory. It neither allocates nor locks, and closes
        // no descriptor before the table is its own.
        let pid = unsafe { raw::call(libc::SYS_clone3, call) }? as i32;
        if pid == 0 {
            let kept = outlive(engine.as_fd(), socket);
            raw::exit(kept.is_err().into());
        }
        // SAFETY: the clone made it, and the keeper does not use it.
        let pidfd = unsafe { OwnedFd::from_raw_fd(pidfd) };
        Ok(Self {
            child: Child::new(pidfd, Identity::born_since(pid, earliest)),
            _engine: engine,
        })
    }

    pub async fn ended(&self) {
        let _ = self.child.wait().await;
    }
}

impl Drop for Keeper {
    fn drop(&mut self) {
        if self.child.signal(Signal::KILL).is_ok() {
            let _ = waitid(WaitId::PidFd(self.child.as_fd()), WaitIdOptions::EXITED);
        }
    }
}

fn outlive(engine: BorrowedFd, socket: &CStr) -> Result<()> {
    rename();
    retry_on_intr(|| poll(&mut [PollFd::new(&engine, PollFlags::IN)], None))?;
    // SAFETY: the flag makes the table this process's own, since a child of the engine may still be
    // using it. The close leaves room for what is opened below.
    unsafe {
        let engine = engine.as_raw_fd();
        raw::close_range(engine, engine, libc::CLOSE_RANGE_UNSHARE)?;
    }
    let highest = highest_descriptor()?;
    let socket = open(socket, OFlags::PATH, Mode::empty());
    let mut has_fifos = false;
    // Backwards, so that the engine's lock goes after the ports and claims that it has taken since.
    for number in (0..=highest).rev() {
        // SAFETY: a number that is not open only makes the calls fail.
        let is_kept = is_log_fifo(unsafe { BorrowedFd::borrow_raw(number) });
        has_fifos |= is_kept;
        if !is_kept && socket.as_ref().map(AsRawFd::as_raw_fd) != Ok(number) {
            // SAFETY: this process goes on to use only the socket's file.
            unsafe { raw::close_range(number, number, 0) }?;
        }
    }
    let socket = socket?;
    while has_fifos && fstat(&socket)?.st_nlink > 0 {
        std::thread::sleep(PAUSE);
    }
    Ok(())
}

/// An engine opens no other pipe for both reading and writing.
fn is_log_fifo(fd: BorrowedFd) -> bool {
    fcntl_getfl(fd).is_ok_and(|flags| flags & OFlags::RWMODE == OFlags::RDWR)
        && fstat(fd).is_ok_and(|file| FileType::from_raw_mode(file.st_mode) == FileType::Fifo)
}

fn highest_descriptor() -> Result<RawFd> {
    let folder = open(c"/proc/self/fd", OFlags::DIRECTORY, Mode::empty())?;
    let mut buffer = [MaybeUninit::uninit(); 4096];
    let mut entries = RawDir::new(folder, &mut buffer);
    let mut highest = 0;
    while let Some(entry) = entries.next().transpose()? {
        let number = entry.file_name().to_str().ok();
        highest = highest.max(number.and_then(|text| text.parse().ok()).unwrap_or(0));
    }
    Ok(highest)
}

/// So that whoever ends the engines by their name or their command line spares it.
fn rename() {
    unsafe extern "C" {
        static program_invocation_name: *mut c_char;
    }
    let _ = rustix::thread::set_name(c"sortie-keeper");
    // SAFETY: the arguments lie one behind the other, and the new one is as long as the old.
    unsafe {
        let first = program_invocation_name;
        let second = first.add(CStr::from_ptr(first).count_bytes() + 1);
        if CStr::from_ptr(second) == c"__engine" {
            second.copy_from(c"__keeper".as_ptr(), c"__keeper".count_bytes());
        }
    }
}
