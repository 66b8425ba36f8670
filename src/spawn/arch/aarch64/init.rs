//! The init's entry, and the numbers of the calls that it makes. Only the init includes this file.

mod assembly;

pub use assembly::{clone_onto_stack, exit, syscall};

core::arch::global_asm!(".globl _start", "_start:", "mov x0, sp", "bl {}", sym crate::main);

pub const FCNTL: usize = 25;
pub const IOCTL: usize = 29;
pub const FTRUNCATE: usize = 46;
pub const CLOSE: usize = 57;
pub const READ: usize = 63;
pub const WRITE: usize = 64;
pub const PWRITE: usize = 68;
pub const KILL: usize = 129;
pub const SIGPROCMASK: usize = 135;
pub const SIGTIMEDWAIT: usize = 137;
pub const SETPGID: usize = 154;
pub const SETSID: usize = 157;
pub const GETRUSAGE: usize = 165;
pub const PRCTL: usize = 167;
pub const GETPID: usize = 172;
pub const CLONE: usize = 220;
pub const EXECVE: usize = 221;
pub const WAIT4: usize = 260;
pub const PRLIMIT: usize = 261;
pub const SECCOMP: usize = 277;
pub const CLOSE_RANGE: usize = 436;
