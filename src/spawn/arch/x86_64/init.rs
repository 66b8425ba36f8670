//! The init's entry, and the numbers of the calls that it makes. Only the init includes this file.

mod assembly;

pub use assembly::{clone_onto_stack, exit, syscall};

core::arch::global_asm!(".globl _start", "_start:", "mov rdi, rsp", "call {}", sym crate::main);

pub const READ: usize = 0;
pub const WRITE: usize = 1;
pub const CLOSE: usize = 3;
pub const SIGPROCMASK: usize = 14;
pub const IOCTL: usize = 16;
pub const PWRITE: usize = 18;
pub const GETPID: usize = 39;
pub const CLONE: usize = 56;
pub const EXECVE: usize = 59;
pub const WAIT4: usize = 61;
pub const KILL: usize = 62;
pub const FCNTL: usize = 72;
pub const FTRUNCATE: usize = 77;
pub const GETRUSAGE: usize = 98;
pub const SETPGID: usize = 109;
pub const SETSID: usize = 112;
pub const SIGTIMEDWAIT: usize = 128;
pub const PRCTL: usize = 157;
pub const PRLIMIT: usize = 302;
pub const SECCOMP: usize = 317;
pub const CLOSE_RANGE: usize = 436;
