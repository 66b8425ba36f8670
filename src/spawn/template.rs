//! A mount namespace with nothing in it but empty directories, for children to start from.
//!
//! Copying the host's mounts costs more the more there are, and `pivot_root` visits every task on
//! the host. This namespace pays for both once.

use std::{ffi::CStr, io, os::fd::OwnedFd, sync::OnceLock, thread};

use rustix::{
    fs::{Mode, OFlags, chmod, mkdir, open},
    mount::{MountFlags, MountPropagationFlags, mount, mount_change, mount_remount},
    process::chdir,
};

use super::{Shared, raw};

/// Where a container's tree is built, before it is moved over the template's root.
pub const ROOT: &CStr = c"/root";
/// Stays empty, to cover masked directories.
pub const EMPTY: &CStr = c"/empty";
/// An overlay takes only layers that are mounted in its namespace, so these two hold them meanwhile.
pub const LAYERS: &CStr = c"/layers";
pub const SCRATCH: &CStr = c"/scratch";

/// `None` where it cannot be made, as without privilege.
pub fn namespace() -> Option<&'static Shared> {
    static TEMPLATE: OnceLock<Option<Shared>> = OnceLock::new();
    let made = || thread::Builder::new().spawn(make).ok()?.join().ok()?.ok();
    TEMPLATE.get_or_init(|| made().map(Into::into)).as_ref()
}

/// Takes the calling thread into it.
fn make() -> io::Result<OwnedFd> {
    // SAFETY: the descriptor table stays shared.
    unsafe { raw::unshare((libc::CLONE_NEWNS | libc::CLONE_FS) as u64) }?;
    let flags = OFlags::RDONLY | OFlags::CLOEXEC;
    let namespace = open("/proc/thread-self/ns/mnt", flags, Mode::empty())?;
    let private = MountPropagationFlags::PRIVATE | MountPropagationFlags::REC;
    mount_change("/", private)?;
    let flags = MountFlags::NOSUID | MountFlags::NODEV | MountFlags::NOEXEC;
    mount("tmpfs", "/proc", "tmpfs", flags, c"mode=755")?;
    chdir("/proc")?;
    raw::pivot_here()?;
    for path in [ROOT, EMPTY, LAYERS, SCRATCH] {
        mkdir(path, Mode::empty()).and_then(|()| chmod(path, 0o755.into()))?;
    }
    mount_remount("/", flags | MountFlags::RDONLY, "")?;
    Ok(namespace)
}
