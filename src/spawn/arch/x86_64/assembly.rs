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
            "syscall",
            "test rax, rax",
            "jnz 2f",
            "xor ebp, ebp",
            "mov rdi, r13",
            "call r12",
            "2:",
            inlateout("rax") number => result,
            in("rdi") arguments[0],
            in("rsi") arguments[1],
            in("r9") arguments[2],
            in("r12") entry,
            in("r13") argument,
            out("rcx") _,
            out("r11") _,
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
            "syscall",
            inlateout("rax") number => result,
            in("rdi") arguments[0],
            in("rsi") arguments[1],
            in("rdx") arguments[2],
            in("r10") arguments[3],
            in("r8") arguments[4],
            in("r9") arguments[5],
            out("rcx") _,
            out("r11") _,
            options(nostack),
        );
    }
    result
}

/// Ends the process, also if a seccomp filter refuses the call: not even PID 1 survives a trap.
pub fn exit(code: usize) -> ! {
    const EXIT_GROUP: usize = 231;
    // SAFETY: neither instruction touches memory, and the second never returns.
    unsafe {
        asm!("syscall", "ud2", in("rax") EXIT_GROUP, in("rdi") code, options(noreturn, nostack))
    }
}
