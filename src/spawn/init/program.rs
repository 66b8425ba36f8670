//! PID 1 of a container: starts the command, forwards signals to it, reaps orphans, and records the
//! command's true status. `build.rs` compiles it on its own, with no libc.
//!
//! It starts with every signal blocked, so none is lost and none can end it.
#![no_std]
#![no_main]
#![no_builtins]

#[cfg_attr(target_arch = "aarch64", path = "../arch/aarch64/init.rs")]
#[cfg_attr(target_arch = "x86_64", path = "../arch/x86_64/init.rs")]
mod arch;
mod contract;

use arch::*;
use contract::*;
use core::mem::MaybeUninit;

const INTERRUPTED: isize = -4;
const SIGINT: isize = 2;
const SIGKILL: isize = 9;
const SIGTERM: isize = 15;
const SIGCHLD: isize = 17;
const CLONE_VM_VFORK: usize = 0x4100;
const CLONE_PARENT: usize = 0x8000;
const F_SETFD: usize = 2;
const SI_QUEUE: usize = -1i32 as u32 as usize;
const PR_SET_DUMPABLE: usize = 4;
const PR_SET_NAME: usize = 15;
const SECCOMP_SET_MODE_FILTER: usize = 1;
const SIG_SETMASK: usize = 2;
const TIOCSPGRP: usize = 0x5410;
const WALL: usize = 0x4000_0000;
const WNOHANG_WALL: usize = 0x4000_0001;

macro_rules! call {
    ($number:expr, $a:expr) => { call!($number, $a, 0) };
    ($number:expr, $a:expr, $b:expr) => { call!($number, $a, $b, 0) };
    ($number:expr, $a:expr, $b:expr, $c:expr) => { call!($number, $a, $b, $c, 0) };
    ($number:expr, $a:expr, $b:expr, $c:expr, $d:expr) => {
        // SAFETY: every use passes numbers, or pointers to live values of the type that is expected.
        unsafe { syscall($number, [$a as usize, $b as usize, $c as usize, $d as usize, 0, 0]) }
    };
}

type Strings = *const *const u8;

struct Launch {
    arguments: Strings,
    settings: Strings,
    /// Set by the child, which shares this memory.
    errno: usize,
}

#[repr(align(16))]
struct Stack(#[allow(dead_code)] MaybeUninit<[u8; 1024]>);

unsafe extern "C" fn main(stack: *const usize) -> ! {
    // SAFETY: the kernel puts there the count, the arguments, a null and the environment.
    let (count, name, arguments, settings) =
        unsafe { (*stack, *stack.add(1), stack.add(2), stack.add(2 + *stack)) };
    // Keeps the job away from the exit status file.
    call!(PRCTL, PR_SET_DUMPABLE, 0);
    call!(PRCTL, PR_SET_NAME, name);
    let launch = Launch {
        arguments: arguments.cast(),
        settings: settings.cast(),
        errno: 0,
    };
    // SAFETY: it is a C string.
    if unsafe { *(name as *const u8) } == const { RELAY.as_bytes()[0] } {
        relay(&launch);
    }
    call!(FTRUNCATE, STATUS_FD, STATUS_STARTED);
    if count < 2 {
        call!(CLOSE, REPORT_FD);
        while !matches!(next_signal().0, SIGINT | SIGTERM) {
            reap(0, &mut None);
        }
        call!(FTRUNCATE, STATUS_FD, STATUS_ENDED);
        exit(0);
    }
    let command = start(launch);
    // So that the other end of a stream sees it closed when the command closes it.
    close_all(0, REPORT_FD);
    let (mut code, mut lingers) = (None, false);
    loop {
        match next_signal() {
            (SIGCHLD, 0) => {
                let has_children = reap(command, &mut code);
                if let Some(code) = code.filter(|_| !(lingers && has_children)) {
                    finish(code, has_children);
                }
            }
            (signal @ 1.., reach) => {
                lingers |= reach == TO_END_ALL;
                let target = match reach {
                    0 if code.is_none() => command,
                    TO_GROUP => -command,
                    _ => -1,
                };
                call!(KILL, target, signal);
            }
            (INTERRUPTED, _) => {}
            // A seccomp profile denies it the call.
            _ => exit(125),
        }
    }
}

fn close_all(first: usize, last: usize) {
    // A seccomp profile may predate the call.
    if call!(CLOSE_RANGE, first, last) != 0 {
        (first..=last).for_each(|fd| _ = call!(CLOSE, fd));
    }
}

/// Also returns whom it is for.
fn next_signal() -> (isize, usize) {
    let mut info = MaybeUninit::<[u32; 32]>::uninit();
    let signal = call!(SIGTIMEDWAIT, &u64::MAX as *const u64, info.as_mut_ptr(), 0, 8);
    // SAFETY: with a signal, the kernel has filled in all of it.
    let word = |index| unsafe { info.as_ptr().cast::<u32>().add(index).read() } as usize;
    // The fields are `si_code` and `si_value`.
    match signal > 0 && word(2) == SI_QUEUE && word(6) >> 8 != 0 {
        true => ((word(6) >> 8 & 0x7f) as isize, word(6) & 0xff),
        false => (signal, 0),
    }
}

fn start(mut launch: Launch) -> isize {
    call!(FCNTL, REPORT_FD, F_SETFD, 1);
    call!(FCNTL, STATUS_FD, F_SETFD, 1);
    let mut stack = Stack(MaybeUninit::uninit());
    let top = &raw mut stack as usize + size_of::<Stack>();
    let arguments = [CLONE_VM_VFORK | SIGCHLD as usize, top, 0];
    // SAFETY: this process is suspended while the child uses `stack` and `launch`.
    let pid = unsafe { clone_onto_stack(CLONE, arguments, child, &raw mut launch as usize) };
    let errno = if pid < 0 { -pid as usize } else { launch.errno };
    if errno != 0 {
        // The report gets this process killed, so the status comes first.
        call!(FTRUNCATE, STATUS_FD, STATUS_NOT_EXECUTED + errno);
        report(EXEC_STEP, errno);
        exit(126);
    }
    pid
}

fn report(step: u32, value: usize) {
    call!(WRITE, REPORT_FD, [step, value as u32].as_ptr(), 8);
}

/// Only a child enters the PID namespace that this process has joined.
fn relay(launch: &Launch) -> ! {
    call!(FCNTL, REPORT_FD, F_SETFD, 1);
    call!(FCNTL, RESUME_FD, F_SETFD, 1);
    match call!(CLONE, CLONE_PARENT | SIGCHLD as usize) {
        0 if call!(READ, RESUME_FD, &mut 0u8 as *mut u8, 1) != 1 => {}
        0 => {
            call!(SETSID, 0);
            call!(SIGPROCMASK, SIG_SETMASK, &0u64 as *const u64, 0, 8);
            // SAFETY: the settings are laid out as the contract says.
            report(EXEC_STEP, unsafe { execute(launch) });
        }
        pid @ 1.. => report(RESPAWNED, pid as usize),
        errno => report(RELAY_STEP, -errno as usize),
    }
    exit(126)
}

unsafe extern "C" fn child(launch: usize) -> ! {
    // SAFETY: `start` passes its `Launch`, and waits.
    let launch = unsafe { &mut *(launch as *mut Launch) };
    // In a group of its own, what a terminal sends reaches the command once, not twice.
    call!(SETPGID, 0, 0);
    let pid = call!(GETPID, 0) as i32;
    call!(IOCTL, 0, TIOCSPGRP, &raw const pid);
    call!(SIGPROCMASK, SIG_SETMASK, &0u64 as *const u64, 0, 8);
    // SAFETY: the settings are laid out as the contract says.
    launch.errno = unsafe { execute(launch) };
    exit(126)
}

/// Returns an errno.
unsafe fn execute(launch: &Launch) -> usize {
    // SAFETY: the list goes on past the empty string that ends the settings.
    let string = |index| unsafe { *launch.settings.add(index) };
    let mut rlimits = string(0);
    // SAFETY: these are C strings, and `number` stops at their end.
    let more = |text: *const u8| unsafe { *text != 0 };
    while more(rlimits) {
        let resource = number(&mut rlimits);
        let limit = [number(&mut rlimits), number(&mut rlimits)];
        let result = call!(PRLIMIT, 0, resource, limit.as_ptr(), 0);
        if result < 0 {
            return -result as usize;
        }
    }
    let mut filter = string(1);
    if more(filter) {
        let (words, flags) = (filter.cast_mut().cast::<u64>(), number(&mut filter));
        let mut count = 0;
        while more(filter) {
            // SAFETY: each number has at least eight digits, so this stays behind the reading.
            unsafe { words.add(count).write_unaligned(number(&mut filter)) };
            count += 1;
        }
        let program = [count, words as usize];
        let result = call!(SECCOMP, SECCOMP_SET_MODE_FILTER, flags, program.as_ptr());
        if result < 0 {
            return -result as usize;
        }
    }
    let mut end = 2;
    while more(string(end)) {
        end += 1;
    }
    let environment = launch.settings.wrapping_add(end + 1);
    search((2..end).map(string), |path| {
        -call!(EXECVE, path, launch.arguments, environment) as usize
    })
}

/// Takes digits and the space after them.
fn number(text: &mut *const u8) -> u64 {
    let mut value = 0u64;
    loop {
        // SAFETY: every number is followed by a space, which ends the loop.
        let byte = unsafe { **text };
        *text = text.wrapping_add(1);
        if !byte.is_ascii_digit() {
            return value;
        }
        value = value.wrapping_mul(10).wrapping_add(u64::from(byte - b'0'));
    }
}

/// Records the command's end, and sets the `code` to exit with. Returns whether a child is left.
fn reap(command: isize, code: &mut Option<usize>) -> bool {
    loop {
        let mut status = 0u32;
        match call!(WAIT4, -1isize, &raw mut status, WNOHANG_WALL, 0) {
            none @ ..=0 => return none == 0,
            // A command that asked to be traced by its parent is reported when it stops.
            pid if pid != command || status & 0x7f == 0x7f || code.is_some() => {}
            _ => {
                call!(FTRUNCATE, STATUS_FD, STATUS_ENDED + (status & 0xffff) as usize);
                *code = Some(match status & 0x7f {
                    0 => status >> 8,
                    signal => 128 + signal,
                } as usize);
            }
        }
    }
}

/// The kernel would kill the other processes too, but without counting what they have used.
fn finish(code: usize, has_children: bool) -> ! {
    if has_children && call!(GETPID, 0) == 1 && call!(KILL, -1isize, SIGKILL) == 0 {
        while call!(WAIT4, -1isize, 0, WALL, 0) > 0 {}
    }
    let mut usage = MaybeUninit::<[[u64; 18]; 2]>::uninit();
    let own = usage.as_mut_ptr().cast::<[u64; 18]>();
    if call!(GETRUSAGE, 0, own) | call!(GETRUSAGE, -1isize, own.wrapping_add(1)) == 0 {
        call!(PWRITE, STATUS_FD, own, size_of_val(&usage), 0);
    }
    exit(code)
}

#[panic_handler]
fn panic(_: &core::panic::PanicInfo) -> ! {
    exit(125)
}
