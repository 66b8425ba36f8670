//! A filter that a thread of the launcher can live under, and pass on to its children for nothing.
//!
//! A child has to mount and to enter namespaces, which the filter denies to the job. So the filter
//! lets through any call whose sixth argument is a random key. No call of the set-up has a sixth
//! argument of its own. The key is in the launcher's memory and in the filter, neither of which a
//! job can read, and the exec clears the register that held it.

use std::{
    collections::BTreeMap,
    sync::{
        OnceLock,
        atomic::{AtomicUsize, Ordering::Relaxed},
    },
};

use libc::{
    BPF_ABS, BPF_ALU, BPF_JA, BPF_JEQ, BPF_JMP, BPF_K, BPF_LD, BPF_MISC, BPF_OR, BPF_RET, BPF_TAX,
    BPF_W, BPF_X, BPF_XOR, SECCOMP_RET_ALLOW,
};
use rustix::{
    io::Result,
    rand::{GetRandomFlags, getrandom},
};

use crate::spec::blueprint::Filter;

/// In `struct seccomp_data`.
const SIXTH_ARGUMENT: u32 = 56;

static KEY: AtomicUsize = AtomicUsize::new(0);

/// 0 for as long as no thread has a filter that asks for it.
pub fn key() -> usize {
    KEY.load(Relaxed)
}

fn choose_key() -> Result<usize> {
    static CHOSEN: OnceLock<usize> = OnceLock::new();
    let mut bytes = [0; size_of::<usize>()];
    getrandom(&mut bytes, GetRandomFlags::empty())?;
    let key = *CHOSEN.get_or_init(|| usize::from_ne_bytes(bytes));
    KEY.store(key, Relaxed);
    Ok(key)
}

fn instruction(code: u32, k: u32) -> u64 {
    u64::from(code) | u64::from(k) << 32
}

/// Gives every verdict of `filter`, but allows what comes with the key. What `filter` allows never
/// reaches the comparison, so the kernel still answers that from its table.
pub fn with_key(filter: &Filter) -> Result<Filter> {
    let key = choose_key()?;
    let mut instructions = filter.instructions.clone();
    let mut tails = BTreeMap::new();
    for index in 0..filter.instructions.len() {
        let code = instructions[index] as u16;
        let verdict = (instructions[index] >> 32) as u32;
        if u32::from(code) != BPF_RET | BPF_K || verdict == SECCOMP_RET_ALLOW {
            continue;
        }
        let tail = *tails.entry(verdict).or_insert(instructions.len());
        if tail == instructions.len() {
            // Both halves go into one comparison, whose time tells nothing about either.
            instructions.extend([
                instruction(BPF_LD | BPF_W | BPF_ABS, SIXTH_ARGUMENT),
                instruction(BPF_ALU | BPF_XOR | BPF_K, key as u32),
                instruction(BPF_MISC | BPF_TAX, 0),
                instruction(BPF_LD | BPF_W | BPF_ABS, SIXTH_ARGUMENT + 4),
                instruction(BPF_ALU | BPF_XOR | BPF_K, (key >> 32) as u32),
                instruction(BPF_ALU | BPF_OR | BPF_X, 0),
                // Skips one instruction unless the difference is 0.
                instruction(BPF_JMP | BPF_JEQ | BPF_K, 0) | 1 << 24,
                instruction(BPF_RET | BPF_K, SECCOMP_RET_ALLOW),
                instruction(BPF_RET | BPF_K, verdict),
            ]);
        }
        instructions[index] = instruction(BPF_JMP | BPF_JA, (tail - index - 1) as u32);
    }
    Ok(Filter {
        instructions,
        flags: filter.flags,
    })
}
