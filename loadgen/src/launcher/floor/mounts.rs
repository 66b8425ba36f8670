//! The kernel's file systems in a root, which is the working directory. Nothing here allocates.

use std::ffi::CStr;

use rustix::{
    fs::{CWD, FileType, Mode, makedev, mkdir, mknodat},
    io::{Errno, Result},
    mount::{MountFlags, mount, mount_bind, mount_remount},
};

/// Type, mount point and options.
const BELOW_DEV: [(&CStr, &CStr, &CStr); 3] = [
    (c"devpts", c"dev/pts", c"newinstance"),
    (c"tmpfs", c"dev/shm", c"mode=1777"),
    (c"mqueue", c"dev/mqueue", c""),
];

/// Makes the nodes and mount points of `/dev`.
pub fn fill_dev() -> Result<()> {
    for (node, minor) in [
        (c"dev/null", 3),
        (c"dev/zero", 5),
        (c"dev/full", 7),
        (c"dev/random", 8),
        (c"dev/urandom", 9),
    ] {
        let (kind, mode) = (FileType::CharacterDevice, Mode::from_raw_mode(0o666));
        mknodat(CWD, node, kind, mode, makedev(1, minor))?;
    }
    (BELOW_DEV.into_iter()).try_for_each(|(_, dir, _)| mkdir(dir, Mode::from_raw_mode(0o755)))
}

pub fn mount_sys() -> Result<()> {
    mount(c"sysfs", c"sys", c"sysfs", MountFlags::RDONLY, None)?;
    hide(c"sys/firmware")
}

/// Mounts what no two containers can share: `/proc` with its masks, and what lies below `/dev`.
pub fn mount_private() -> Result<()> {
    for (kind, dir, options) in BELOW_DEV {
        mount(kind, dir, kind, MountFlags::empty(), options)?;
    }
    mount(c"proc", c"proc", c"proc", MountFlags::empty(), None)?;
    for file in [c"proc/kcore", c"proc/keys", c"proc/timer_list"] {
        if_there(mount_bind(c"dev/null", file))?;
    }
    hide(c"proc/acpi")?;
    hide(c"proc/scsi")?;
    for path in [
        c"proc/bus",
        c"proc/fs",
        c"proc/irq",
        c"proc/sys",
        c"proc/sysrq-trigger",
    ] {
        let seal = |()| mount_remount(path, MountFlags::BIND | MountFlags::RDONLY, c"");
        if_there(mount_bind(path, path).and_then(seal))?;
    }
    Ok(())
}

fn hide(dir: &CStr) -> Result<()> {
    if_there(mount(c"tmpfs", dir, c"tmpfs", MountFlags::RDONLY, None))
}

fn if_there(result: Result<()>) -> Result<()> {
    match result {
        Err(Errno::NOENT) => Ok(()),
        other => other,
    }
}
