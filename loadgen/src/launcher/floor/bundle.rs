//! The root of the built-in bundle, made whole for each container.

use std::ffi::CStr;

use rustix::{
    io::Result,
    mount::{MountFlags, UnmountFlags, mount, mount_bind, mount_remount, unmount},
    process::{chdir, pivot_root},
};

use super::mounts;

/// Runs in the child, so it must not allocate.
pub fn enter(root: &CStr) -> Result<()> {
    mount_bind(root, root)?;
    chdir(root)?;
    mount(c"tmpfs", c"dev", c"tmpfs", MountFlags::NOSUID, c"mode=755")?;
    mounts::fill_dev()?;
    mounts::mount_sys()?;
    mounts::mount_private()?;
    mount_remount(c".", MountFlags::BIND | MountFlags::RDONLY, c"")?;
    pivot_root(c".", c".")?;
    unmount(c".", UnmountFlags::DETACH)
}
