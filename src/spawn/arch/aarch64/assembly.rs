//! The assembly that spawning needs. The init and loadgen include this file too.

use core::arch::asm;

/// Makes the system call `number`, a clone that gives the child a stack of its own, and has the
/// child call `entry(argument)` there. The last of `arguments` goes in the call's sixth place.
/// Returns the child's pid or a negated errno.
///
/// # Safety
/// The arguments must be valid for the call, the stack must end on a multiple of 16, and `entry`
/// must be fit to run on whatever the child shares with its parent.
pub unsafe fn clone_onto_stack(
    number: usize,
    arguments: [usize; 3],
    entry: unsafe extern "C" fn(usize) -> !,
    argument: usize,
) -> isize {
    let result;
    // SAFETY: the child never leaves this block, so it never touches the parent's stack.
    unsafe {
        asm!(
            "svc 0",
            "cbnz x0, 2f",
            "mov x29, xzr",
            "mov x0, x10",
            "blr x9",
            "2:",
            in("x8") number,
            inlateout("x0") arguments[0] => result,
            in("x1") arguments[1],
            in("x5") arguments[2],
            in("x9") entry,
            in("x10") argument,
        );
    }
    result
}

/// Returns the result or a negated errno, and touches no thread-local `errno`.
///
/// # Safety
/// The arguments must be valid for the call.
pub unsafe fn syscall(number: usize, arguments: [usize; 6]) -> isize {
    let result;
    // SAFETY: by the caller's promise.
    unsafe {
        asm!(
            "svc 0",
            in("x8") number,
            inlateout("x0") arguments[0] => result,
            in("x1") arguments[1],
            in("x2") arguments[2],
            in("x3") arguments[3],
            in("x4") arguments[4],
            in("x5") arguments[5],
            options(nostack),
        );
    }
    result
}

/// Ends the process, also if a seccomp filter refuses the call: not even PID 1 survives a trap.
pub fn exit(code: usize) -> ! {
    const EXIT_GROUP: usize = 94;
    // SAFETY: neither instruction touches memory, and the second never returns.
    unsafe {
        asm!("svc 0", "udf 0", in("x8") EXIT_GROUP, in("x0") code, options(noreturn, nostack))
    }
}
