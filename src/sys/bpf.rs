//! The `bpf` system call, as far as device programs for cgroup v2 need it.
#![allow(unsafe_code)]

use std::{
    io,
    os::fd::{AsRawFd, BorrowedFd, FromRawFd, OwnedFd},
};

const PROG_LOAD: libc::c_long = 5;
const PROG_ATTACH: libc::c_long = 8;
const PROG_TYPE_CGROUP_DEVICE: u32 = 15;
const CGROUP_DEVICE: u32 = 6;
/// The programs of the cgroups above run too, and all must agree.
const ALLOW_MULTI: u32 = 2;

/// A `bpf_insn` that works on the low 32 bits of its registers.
#[derive(Clone, Copy, Debug)]
#[repr(C)]
pub struct Instruction {
    opcode: u8,
    registers: u8,
    offset: i16,
    immediate: i32,
}

impl Instruction {
    pub const EXIT: Self = Self::new(0x95, 0, 0, 0);

    const fn new(opcode: u8, registers: u8, offset: i16, immediate: i32) -> Self {
        Self {
            opcode,
            registers,
            offset,
            immediate,
        }
    }

    pub fn load(register: u8, pointer: u8, offset: i16) -> Self {
        Self::new(0x61, pointer << 4 | register, offset, 0)
    }

    pub fn set(register: u8, value: i32) -> Self {
        Self::new(0xb4, register, 0, value)
    }

    pub fn and(register: u8, mask: i32) -> Self {
        Self::new(0x54, register, 0, mask)
    }

    pub fn shift_right(register: u8, bits: i32) -> Self {
        Self::new(0x74, register, 0, bits)
    }

    pub fn skip(count: i16) -> Self {
        Self::new(0x05, 0, count, 0)
    }

    pub fn skip_unless_equal(register: u8, value: i32, count: i16) -> Self {
        Self::new(0x56, register, count, value)
    }

    pub fn skip_if_any(register: u8, mask: i32, count: i16) -> Self {
        Self::new(0x46, register, count, mask)
    }
}

/// # Safety
/// `attributes` must be a prefix of `bpf_attr` for `command`, with pointers that are valid.
unsafe fn bpf<T>(command: libc::c_long, attributes: &T) -> io::Result<libc::c_long> {
    loop {
        // SAFETY: by the caller's promise; the kernel takes the missing fields as zero.
        let result = unsafe { libc::syscall(libc::SYS_bpf, command, attributes, size_of::<T>()) };
        if result >= 0 {
            return Ok(result);
        }
        // The verifier gives up with EAGAIN when a signal is pending.
        let error = io::Error::last_os_error();
        if error.raw_os_error() != Some(libc::EAGAIN) {
            return Err(error);
        }
    }
}

pub fn load_device_program(program: &[Instruction]) -> io::Result<OwnedFd> {
    #[repr(C)]
    struct Load(u32, u32, *const Instruction, *const libc::c_char);

    let (count, license) = (program.len() as u32, c"Apache-2.0".as_ptr());
    let load = Load(PROG_TYPE_CGROUP_DEVICE, count, program.as_ptr(), license);
    // SAFETY: both pointers outlive the call, which returns a new close-on-exec descriptor.
    unsafe { bpf(PROG_LOAD, &load).map(|fd| OwnedFd::from_raw_fd(fd as i32)) }
}

/// The program stays in force until the cgroup is removed.
pub fn attach_device_program(cgroup: BorrowedFd, program: BorrowedFd) -> io::Result<()> {
    let (cgroup, program) = (cgroup.as_raw_fd() as u32, program.as_raw_fd() as u32);
    // SAFETY: these are the first four fields for this command, and none is a pointer.
    unsafe { bpf(PROG_ATTACH, &[cgroup, program, CGROUP_DEVICE, ALLOW_MULTI]) }.map(drop)
}
