//! io_uring, with descriptors that cannot be closed under an operation.
//!
//! An operation holds a share of its descriptor and owns its buffer. Dropping its future queues a
//! cancel by id, and the share, the buffer and the id are let go only when both the operation and
//! the cancel have completed. So a descriptor's number is never free while the kernel may use it.
#![allow(unsafe_code)]

pub mod bulk;
mod driver;
mod fd;
mod operation;

mod runtime;
pub mod shortage;
#[cfg(test)]
mod tests;

pub use fd::{Fd, close_in_kernel, read_file};

pub use runtime::{Unavailable, block_on};
