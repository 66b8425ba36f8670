//! The three ways to make a system call on x86-64, and their numbers.

#[cfg(target_arch = "x86_64")]
pub mod assembly;

use syscalls::{x86, x86_64};

use super::{Abi, Processor, number_in};
use crate::spec::Platform;

pub const PROCESSOR: Processor = Processor {
    platform: Platform::AMD64,
    abis: &[NATIVE, X86, X32],
};

pub const NATIVE: Abi = Abi {
    name: "SCMP_ARCH_X86_64",
    audit: 0xc000_003e,
    blocks: &[0],
    number: native_number,
    multiplexer: |_| None,
};
pub const X86: Abi = Abi {
    name: "SCMP_ARCH_X86",
    audit: 0x4000_0003,
    blocks: &[0],
    number: |name| name.parse().ok().map(|call: x86::Sysno| call.id() as u32),
    multiplexer: x86_multiplexer,
};
pub const X32: Abi = Abi {
    name: "SCMP_ARCH_X32",
    audit: NATIVE.audit,
    blocks: &[X32_BIT, X32_OWN_FIRST],
    number: x32_number,
    multiplexer: |_| None,
};

const X32_BIT: u32 = 0x4000_0000;
/// x32 has its own versions of these, numbered from here.
const X32_OWN_FIRST: u32 = X32_BIT | 512;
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

fn native_number(name: &str) -> Option<u32> {
    Some(name.parse::<x86_64::Sysno>().ok()?.id() as u32)
}

fn x32_number(name: &str) -> Option<u32> {
    number_in(&X32_OWN, name, X32_OWN_FIRST).or_else(|| Some(native_number(name)? | X32_BIT))
}

fn x86_multiplexer(name: &str) -> Option<(u32, u32)> {
    if let Some(selector) = number_in(&SOCKET_CALLS, name, 1) {
        return Some((x86::Sysno::socketcall.id() as u32, selector));
    }
    let mut families = IPC_CALLS.iter().zip([1, 11, 21]);
    let selector = families.find_map(|(names, first)| number_in(names, name, first))?;
    Some((x86::Sysno::ipc.id() as u32, selector))
}
