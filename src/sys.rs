//! Raw system calls that rustix lacks or marks unsafe.

pub mod bpf;
pub mod mount;
pub mod net;
pub mod quota;
