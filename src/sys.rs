//! Raw system calls that rustix lacks or marks unsafe.

pub mod attributes;
pub mod bpf;
pub mod claim;
pub mod clock;
pub mod huge_pages;
pub mod mount;
pub mod net;
pub mod quota;
pub mod socket_queue;
pub mod spread;

/// How many this process may run on. The standard library would read cgroup files beside the ring.
pub fn processors() -> usize {
    rustix::thread::sched_getaffinity(None).map_or(1, |allowed| allowed.count() as usize)
}
