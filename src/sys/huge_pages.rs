//! Keeps transparent huge pages from sortie's heap, and from nothing else.
#![allow(unsafe_code)]

/// The allocator reserves so much address space at once.
const HEAP_BYTES: usize = 1 << 30;
/// A multiple of every size of page, which on Arm may be 16 or 64 KiB.
const PAGE_BYTES: usize = 64 << 10;

/// The allocator turns huge pages off for the whole process, and every job would inherit that.
pub fn refuse_for_heap_only() {
    let sample = Box::new(0u8);
    let inside_heap = &raw const *sample as usize / PAGE_BYTES * PAGE_BYTES;
    let start = inside_heap.saturating_sub(HEAP_BYTES);
    // SAFETY: neither call changes any memory. The advice skips what is not mapped in its range.
    unsafe {
        libc::madvise(start as *mut _, 2 * HEAP_BYTES, libc::MADV_NOHUGEPAGE);
        libc::prctl(libc::PR_SET_THP_DISABLE, 0, 0, 0, 0);
    }
}
