//! One kind of resource: cgroups, on v1, hybrid and v2 hosts.
//!
//! A [`Parent`] says where cgroups may be made. An engine keeps its own in a [`Tree`] below that,
//! and `sortie-oci` places one anywhere through a [`Handle`]. Either way the result is a [`Cgroup`]:
//! one name, with a directory in each hierarchy that it has joined.

mod alarm;
mod controller;
mod destroy;
mod details;
mod devices;
mod directory;
mod discover;
mod file;
mod freezer;
mod group;
mod handle;
mod held;
mod leaf;
mod mounts;
mod oom;
mod parent;
mod pool;
mod settings;
mod systemd;
#[cfg(test)]
mod tests;
mod tree;
mod update;
mod usage;

pub use controller::Controller;
pub use directory::OWN;
pub use file::read_pids;
pub use group::{Cgroup, Lease};
pub use handle::Handle;
pub use mounts::unescape;
pub use parent::{Mode, Parent};
pub use tree::Tree;

/// Feeds two texts to every parser here.
#[cfg(any(test, feature = "internals"))]
pub fn fuzz(first: &str, second: &str) {
    let _ = mounts::parse(first, second);
    let _ = (file::number(first), file::field(first, second));
    let _ = (
        details::v1_io_entries(first),
        details::v2_io_entries(first, second),
    );
    let _ = (
        systemd::Scope::parse(first),
        systemd::slice_of(first.as_ref(), true),
    );
}
