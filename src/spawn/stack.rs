//! The stack on which a child runs its plan.

use std::{cell::OnceCell, ffi::c_void, ptr};

use rustix::{
    io::Result,
    mm::{MapFlags, MprotectFlags, ProtFlags, mmap_anonymous, mprotect, munmap},
};

const BYTES: usize = 256 << 10;
/// A child in the fast mode that ran off its stack would write into its parent's memory. The
/// compiler touches each page of a large frame in turn, so one page stops it. Arm's largest has this size.
const GUARD_BYTES: usize = 64 << 10;

pub struct Stack(*mut c_void);

impl Stack {
    fn new() -> Result<Self> {
        let flags = MapFlags::PRIVATE | MapFlags::STACK;
        // SAFETY: a new mapping, at a place that the kernel picks.
        let stack = Self(unsafe {
            mmap_anonymous(
                ptr::null_mut(),
                GUARD_BYTES + BYTES,
                ProtFlags::empty(),
                flags,
            )
        }?);
        let access = MprotectFlags::READ | MprotectFlags::WRITE;
        // SAFETY: within that mapping.
        unsafe { mprotect(stack.0.byte_add(GUARD_BYTES), BYTES, access) }?;
        Ok(stack)
    }

    /// Lends the calling thread's own.
    pub fn with<T>(work: impl FnOnce(&Self) -> Result<T>) -> Result<T> {
        thread_local!(static OWN: OnceCell<Stack> = const { OnceCell::new() });
        OWN.with(|own| match own.get() {
            Some(stack) => work(stack),
            None => Self::new().and_then(|new| work(own.get_or_init(|| new))),
        })
    }

    /// Its lowest address and its size.
    pub fn bounds(&self) -> (u64, u64) {
        (self.0 as u64 + GUARD_BYTES as u64, BYTES as u64)
    }
}

impl Drop for Stack {
    fn drop(&mut self) {
        // SAFETY: the mapping is its own, and a child uses it only during the clone.
        let _ = unsafe { munmap(self.0, GUARD_BYTES + BYTES) };
    }
}
