//! The two ways to make a system call on arm64, and their numbers.

#[cfg(target_arch = "aarch64")]
pub mod assembly;

use syscalls::{aarch64, arm};

use super::{Abi, Processor, number_in};
use crate::spec::Platform;

pub const PROCESSOR: Processor = Processor {
    platform: Platform::ARM64,
    abis: &[NATIVE, ARM],
};

pub const NATIVE: Abi = Abi {
    name: "SCMP_ARCH_AARCH64",
    audit: 0xc000_00b7,
    blocks: &[0],
    number: native_number,
    multiplexer: |_| None,
};
pub const ARM: Abi = Abi {
    name: "SCMP_ARCH_ARM",
    audit: 0x4000_0028,
    blocks: &[0, ARM_PRIVATE_FIRST],
    number: arm_number,
    multiplexer: |_| None,
};

/// 32-bit Arm has these outside its table, numbered from here. No program starts without `set_tls`.
const ARM_PRIVATE_FIRST: u32 = 0xf_0001;
const ARM_PRIVATE: [&str; 6] = [
    "breakpoint",
    "cacheflush",
    "usr26",
    "usr32",
    "set_tls",
    "get_tls",
];

fn native_number(name: &str) -> Option<u32> {
    let call = match name {
        "newfstatat" => aarch64::Sysno::fstatat,
        _ => name.parse().ok()?,
    };
    Some(call.id() as u32)
}

fn arm_number(name: &str) -> Option<u32> {
    let call = match name {
        "sync_file_range2" => Ok(arm::Sysno::arm_sync_file_range),
        _ => name.parse(),
    };
    match call {
        Ok(call) => Some(call.id() as u32),
        Err(()) => number_in(&ARM_PRIVATE, name, ARM_PRIVATE_FIRST),
    }
}
