//! A mount namespace with nothing in it but an empty root, for children to start from.
//!
//! Copying the host's mounts costs more the more there are, and `pivot_root` visits every task on
//! the host. This namespace pays for both once.

use std::{io, os::fd::OwnedFd, sync::OnceLock, thread};

use rustix::{
    fs::{Mode, OFlags, open},
    mount::{MountFlags, MountPropagationFlags, UnmountFlags, mount, mount_change, unmount},
    process::{chdir, pivot_root},
};

use super::{Shared, raw};

/// `None` where it cannot be made, as without privilege.
pub fn namespace() -> Option<&'static Shared> {
    static TEMPLATE: OnceLock<Option<Shared>> = OnceLock::new();
    let made = || thread::Builder::new().spawn(make).ok()?.join().ok()?.ok();
    TEMPLATE.get_or_init(|| made().map(Into::into)).as_ref()
}

/// Takes the calling thread into it.
fn make() -> io::Result<OwnedFd> {
    raw::unshare((libc::CLONE_NEWNS | libc::CLONE_FS) as u64)?;
    let flags = OFlags::RDONLY | OFlags::CLOEXEC;
    let namespace = open("/proc/thread-self/ns/mnt", flags, Mode::empty())?;
    let private = MountPropagationFlags::PRIVATE | MountPropagationFlags::REC;
    mount_change("/", private)?;
    let flags = MountFlags::RDONLY | MountFlags::NOSUID | MountFlags::NODEV | MountFlags::NOEXEC;
    mount("tmpfs", "/proc", "tmpfs", flags, c"mode=755")?;
    chdir("/proc")?;
    pivot_root(".", ".")?;
    unmount(".", UnmountFlags::DETACH)?;
    Ok(namespace)
}
