//! The three ways to make a system call on x86-64, and their numbers.

use syscalls::{x86, x86_64};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Abi {
    Native,
    X86,
    X32,
}

pub const ABIS: [(&str, Abi); 3] = [
    ("SCMP_ARCH_X86_64", Abi::Native),
    ("SCMP_ARCH_X86", Abi::X86),
    ("SCMP_ARCH_X32", Abi::X32),
];
/// What Docker's profiles call this machine.
pub const MACHINE: &str = "amd64";

pub const AUDIT_X86_64: u32 = 0xc000_003e;
pub const AUDIT_X86: u32 = 0x4000_0003;
/// x32 calls come under `AUDIT_X86_64`, with this bit in their number.
pub const X32_BIT: u32 = 0x4000_0000;

/// x32 has its own versions of these, numbered from here.
pub const X32_OWN_FIRST: u32 = X32_BIT | 512;
const X32_OWN: [&str; 36] = [
    "rt_sigaction",
    "rt_sigreturn",
    "ioctl",
    "readv",
    "writev",
    "recvfrom",
    "sendmsg",
    "recvmsg",
    "execve",
    "ptrace",
    "rt_sigpending",
    "rt_sigtimedwait",
    "rt_sigqueueinfo",
    "sigaltstack",
    "timer_create",
    "mq_notify",
    "kexec_load",
    "waitid",
    "set_robust_list",
    "get_robust_list",
    "vmsplice",
    "move_pages",
    "preadv",
    "pwritev",
    "rt_tgsigqueueinfo",
    "recvmmsg",
    "sendmmsg",
    "process_vm_readv",
    "process_vm_writev",
    "setsockopt",
    "getsockopt",
    "io_setup",
    "io_submit",
    "execveat",
    "preadv2",
    "pwritev2",
];

/// x86 also reaches these through `socketcall`, numbered from 1.
const SOCKET_CALLS: [&str; 20] = [
    "socket",
    "bind",
    "connect",
    "listen",
    "accept",
    "getsockname",
    "getpeername",
    "socketpair",
    "send",
    "recv",
    "sendto",
    "recvfrom",
    "shutdown",
    "setsockopt",
    "getsockopt",
    "sendmsg",
    "recvmsg",
    "accept4",
    "recvmmsg",
    "sendmmsg",
];
/// And these through `ipc`, numbered from 1, 11 and 21.
const IPC_CALLS: [[&str; 4]; 3] = [
    ["semop", "semget", "semctl", "semtimedop"],
    ["msgsnd", "msgrcv", "msgget", "msgctl"],
    ["shmat", "shmdt", "shmget", "shmctl"],
];

fn number_in(names: &[&str], name: &str, first: u32) -> Option<u32> {
    (first..)
        .zip(names)
        .find_map(|(number, known)| (*known == name).then_some(number))
}

impl Abi {
    pub fn number(self, name: &str) -> Option<u32> {
        match self {
            Self::Native => name
                .parse()
                .ok()
                .map(|call: x86_64::Sysno| call.id() as u32),
            Self::X86 => name.parse().ok().map(|call: x86::Sysno| call.id() as u32),
            Self::X32 => number_in(&X32_OWN, name, X32_OWN_FIRST)
                .or_else(|| Some(Self::Native.number(name)? | X32_BIT)),
        }
    }

    /// Another call that does the work of `name`, and the first argument that makes it do so.
    pub fn multiplexer(self, name: &str) -> Option<(u32, u32)> {
        if self != Self::X86 {
            return None;
        }
        if let Some(selector) = number_in(&SOCKET_CALLS, name, 1) {
            return Some((x86::Sysno::socketcall.id() as u32, selector));
        }
        let mut families = IPC_CALLS.iter().zip([1, 11, 21]);
        let selector = families.find_map(|(names, first)| number_in(names, name, first))?;
        Some((x86::Sysno::ipc.id() as u32, selector))
    }
}
