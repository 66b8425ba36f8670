//! The system calls that have no safe wrapper. This is loadgen's only unsafe code.

#[cfg_attr(
    target_arch = "aarch64",
    path = "../../src/spawn/arch/aarch64/assembly.rs"
)]
#[cfg_attr(
    target_arch = "x86_64",
    path = "../../src/spawn/arch/x86_64/assembly.rs"
)]
#[allow(dead_code)]
mod assembly;

use std::{
    ffi::{CStr, c_char},
    io,
    os::fd::{AsRawFd, BorrowedFd},
    ptr,
    time::Duration,
};

use rustix::{io::Errno, process::Pid, thread::UnshareFlags};

const CLONE_CLEAR_SIGHAND: u64 = 1 << 32;
const CLONE_INTO_CGROUP: u64 = 1 << 33;
/// What a child exits with when it does not reach its program.
pub const SETUP_FAILED: i32 = 126;

/// Moves this thread into a new network namespace.
pub fn unshare_network() -> io::Result<()> {
    // SAFETY: only unsharing the descriptor table can invalidate what other threads hold.
    Ok(unsafe { rustix::thread::unshare_unsafe(UnshareFlags::NEWNET) }?)
}

/// Moves this thread into a new mount namespace.
pub fn unshare_mounts() -> rustix::io::Result<()> {
    // SAFETY: as above.
    unsafe { rustix::thread::unshare_unsafe(UnshareFlags::NEWNS) }
}

/// Adds a seccomp filter to this thread.
pub fn add_filter(filter: &[libc::sock_filter]) -> rustix::io::Result<()> {
    let program = libc::sock_fprog {
        len: filter.len().try_into().map_err(|_| Errno::TOOBIG)?,
        filter: filter.as_ptr().cast_mut(),
    };
    let mode = libc::SECCOMP_SET_MODE_FILTER;
    // SAFETY: the kernel only reads `program` and the instructions that it points to.
    let added =
        unsafe { syscalls::syscall!(syscalls::Sysno::seccomp, mode, 0, &raw const program) };
    added
        .map(drop)
        .map_err(|error| Errno::from_raw_os_error(error.into_raw()))
}

/// The CPU clock of a process, which is finer than the ticks in `/proc`.
pub fn cpu_time(process: Pid) -> Option<Duration> {
    let mut clock = 0;
    let mut time = libc::timespec {
        tv_sec: 0,
        tv_nsec: 0,
    };
    // SAFETY: each call only writes to the one variable that it is given.
    let known = unsafe {
        libc::clock_getcpuclockid(process.as_raw_pid(), &raw mut clock) == 0
            && libc::clock_gettime(clock, &raw mut time) == 0
    };
    known.then(|| Duration::new(time.tv_sec as u64, time.tv_nsec as u32))
}

pub struct Child<'a> {
    /// `CLONE_NEW*` flags.
    pub namespaces: i32,
    /// The cgroup v2 directory to be born in.
    pub cgroup: Option<BorrowedFd<'a>>,
    /// Runs in the child, on the parent's memory, while the calling thread is suspended.
    pub setup: &'a dyn Fn() -> rustix::io::Result<()>,
    pub command: &'a [&'a CStr],
}

/// What [`enter`] is given. `arguments` ends with a null pointer.
struct Entry<'a> {
    child: &'a Child<'a>,
    arguments: Vec<*const c_char>,
}

/// Starts `child` by clone3 on `stack`, and returns once it has executed its program or failed to.
pub fn spawn(child: &Child, stack: &mut [u128; 4096]) -> io::Result<Pid> {
    let shared = (libc::CLONE_VM | libc::CLONE_VFORK | child.namespaces) as u64;
    let placed = child.cgroup.map_or(0, |_| CLONE_INTO_CGROUP);
    let arguments = libc::clone_args {
        flags: shared | placed | CLONE_CLEAR_SIGHAND,
        pidfd: 0,
        child_tid: 0,
        parent_tid: 0,
        exit_signal: libc::SIGCHLD as u64,
        stack: stack.as_mut_ptr() as u64,
        stack_size: size_of_val(stack) as u64,
        tls: 0,
        set_tid: 0,
        set_tid_size: 0,
        cgroup: child.cgroup.map_or(0, |dir| dir.as_raw_fd() as u64),
    };
    let words = child.command.iter().map(|word| word.as_ptr());
    let entry = Entry {
        child,
        arguments: words.chain([ptr::null()]).collect(),
    };
    let call = [&raw const arguments as usize, size_of_val(&arguments), 0];
    // SAFETY: the child runs on its own aligned stack and never returns into this frame.
    // CLONE_VFORK suspends this thread until the child is done with the stack and with `entry`.
    let result = unsafe {
        assembly::clone_onto_stack(
            libc::SYS_clone3 as _,
            call,
            enter,
            &raw const entry as usize,
        )
    };
    Pid::from_raw(result.max(0) as i32).ok_or_else(|| io::Error::from_raw_os_error(-result as i32))
}

unsafe extern "C" fn enter(entry: usize) -> ! {
    // SAFETY: `spawn` passes its `Entry`, and waits.
    let Entry { child, arguments } = unsafe { &*(entry as *const Entry) };
    if (child.setup)().is_ok() {
        let environment = [ptr::null()];
        // SAFETY: both lists end with a null pointer, and each string ends with a NUL.
        unsafe { libc::execve(arguments[0], arguments.as_ptr(), environment.as_ptr()) };
    }
    // SAFETY: `_exit` runs no handler, so it leaves the parent's memory alone.
    unsafe { libc::_exit(SETUP_FAILED) }
}
