//! What depends on the processor: the assembly, the init's entry, and the numbers of system calls.
//!
//! The tables of both processors are always compiled, so that either host can test both.

pub mod aarch64;
pub mod x86_64;

#[cfg(not(all(
    target_os = "linux",
    target_endian = "little",
    any(target_arch = "x86_64", target_arch = "aarch64")
)))]
compile_error!("sortie runs on Linux for x86-64 or arm64");

#[cfg(target_arch = "aarch64")]
pub use aarch64::assembly::{clone_onto_stack, exit, syscall};
#[cfg(target_arch = "x86_64")]
pub use x86_64::assembly::{clone_onto_stack, exit, syscall};

use crate::spec::Platform;

pub const HOST: &Processor = if cfg!(target_arch = "aarch64") {
    &aarch64::PROCESSOR
} else {
    &x86_64::PROCESSOR
};

pub struct Processor {
    pub platform: Platform,
    /// The native one comes first. The others take arguments of 32 bits.
    pub abis: &'static [Abi],
}

/// One way to make a system call.
pub struct Abi {
    /// As a seccomp profile writes it.
    pub name: &'static str,
    /// The `AUDIT_ARCH_*` value that a filter sees. An ABI that shares it with the native one has
    /// the higher numbers.
    pub audit: u32,
    /// Where each run of numbers starts, in ascending order. Linux adds new calls to the first.
    pub blocks: &'static [u32],
    pub number: fn(&str) -> Option<u32>,
    /// Another call that does the work of the named one, and the first argument that makes it do so.
    pub multiplexer: fn(&str) -> Option<(u32, u32)>,
}

/// `names` are numbered from `first`.
fn number_in(names: &[&str], name: &str, first: u32) -> Option<u32> {
    (first..)
        .zip(names)
        .find_map(|(number, known)| (*known == name).then_some(number))
}
