//! The mount at the bottom of a container's tree: a tmpfs, a host directory or an overlay.

use std::{
    ffi::{CStr, CString},
    os::fd::{AsRawFd, IntoRawFd, OwnedFd, RawFd},
    path::PathBuf,
};

use rustix::{
    fs::{CWD, Mode, OFlags, mkdirat, open},
    io::Result,
    mount::{
        FsMountFlags, FsOpenFlags, MountAttrFlags, MountFlags, MoveMountFlags, fsconfig_create,
        fsconfig_set_flag, fsconfig_set_string, fsmount, fsopen, mount, move_mount,
    },
    process::{chdir, chroot, fchdir},
};

use super::{mounts, root::start_from};
use crate::{
    spawn::{
        Plan,
        context::{Slot, borrow},
        plan::{Compiled, text},
        raw,
    },
    spec::blueprint::{Root, Upper},
};

/// `fsconfig` takes 255 bytes for the list of layers. `mount` takes a page.
const MAX_DETACHED_LAYERS: usize = 60;

pub struct RootSource<'a> {
    root: &'a Root,
    slot: Slot,
    /// The child's number for an overlay's writable directory. The layers follow it.
    first: RawFd,
}

fn open_directory(path: &CStr) -> Result<OwnedFd> {
    let flags = OFlags::PATH | OFlags::DIRECTORY | OFlags::CLOEXEC;
    open(path, flags, Mode::empty())
}

fn detached(kind: &CStr, options: &[(CString, Option<CString>)]) -> Result<OwnedFd> {
    let setup = fsopen(kind, FsOpenFlags::FSOPEN_CLOEXEC)?;
    fsconfig_set_string(&setup, c"source", kind)?;
    for (key, value) in options {
        match value {
            Some(value) => fsconfig_set_string(&setup, key, value)?,
            None => fsconfig_set_flag(&setup, key)?,
        }
    }
    fsconfig_create(&setup)?;
    let flags = FsMountFlags::FSMOUNT_CLOEXEC;
    fsmount(&setup, flags, MountAttrFlags::empty())
}

/// `key` or `key=value`, apart.
fn parted(options: &[String]) -> Compiled<Vec<(CString, Option<CString>)>> {
    let part = |option: &String| match option.split_once('=') {
        Some((key, value)) => Ok((text(key)?, Some(text(value)?))),
        None => Ok((text(option)?, None)),
    };
    options.iter().map(part).collect()
}

impl<'a> RootSource<'a> {
    pub fn can_be_detached(root: &Root) -> bool {
        match root {
            Root::Overlay { lower, upper } => {
                lower.len() <= MAX_DETACHED_LAYERS && matches!(upper, Upper::Disk(_))
            }
            _ => true,
        }
    }

    /// Without a mount namespace to build in: a directory is entered with `chroot`, and otherwise
    /// the root is that of the namespace that the child is in.
    pub fn enter_as_it_is(plan: &mut Plan, root: &Root) -> Compiled<Slot> {
        if let Root::Directory(path) = root {
            let name = text(path)?;
            plan.step(format!("use {path:?} as the root"), move |_| chroot(&name));
        }
        let slot = plan.slot();
        plan.step("open the root", move |context| {
            context.put(slot, open_directory(c"/")?)
        });
        Ok(slot)
    }

    pub fn gather(plan: &mut Plan, root: &'a Root, keep_propagation: bool) -> Compiled<Self> {
        let slot = plan.slot();
        // The child has opened at most one descriptor for each slot.
        let first = plan.start.table.end() + plan.script.slots as RawFd + 1;
        match root {
            Root::Empty => {}
            Root::Directory(path) => {
                let name = text(path)?;
                plan.step(format!("use {path:?} as the root"), move |context| {
                    let tree = mounts::copy_tree(open_directory(&name)?, true)?;
                    // What is mounted in the root must never reach the host.
                    mounts::propagate(
                        &tree,
                        if keep_propagation {
                            mounts::SLAVE
                        } else {
                            mounts::PRIVATE
                        },
                    )?;
                    context.put(slot, tree)
                });
            }
            Root::Overlay { lower, upper } => {
                let (Upper::Disk(upper) | Upper::Memory(upper)) = upper;
                for (number, path) in (first..).zip([upper].into_iter().chain(lower)) {
                    hold_layer(plan, path, number)?;
                }
            }
        }
        Ok(Self { root, slot, first })
    }

    /// Returns the slot of the attached root.
    pub fn attach(self, plan: &mut Plan, template: Option<RawFd>, user: bool) -> Compiled<Slot> {
        let slot = self.slot;
        let mut place = c"/".to_owned();
        match self.root {
            Root::Empty => {
                let options = parted(&["mode=755".into()])?;
                plan.step("make the root's tmpfs", move |context| {
                    context.put(slot, detached(c"tmpfs", &options)?)
                });
            }
            // Hooks expect the container's mounts at the root's own path.
            Root::Directory(path) if template.is_none() => place = text(path)?,
            Root::Directory(_) => {}
            Root::Overlay { lower, upper } => {
                if let Upper::Memory(_) = upper {
                    self.put_upper_in_memory(plan)?;
                }
                self.overlay(plan, lower.len(), template.is_some(), user)?;
                if template.is_none() {
                    return Ok(slot);
                }
            }
        }
        if let Some(template) = template {
            plan.step("create the mount namespaces", move |_| start_from(template));
        }
        plan.step("attach the root", move |context| {
            let flags = MoveMountFlags::MOVE_MOUNT_F_EMPTY_PATH;
            let flags = flags | MoveMountFlags::MOVE_MOUNT_T_SYMLINKS;
            move_mount(context.get(slot), c"", CWD, &place, flags)
        });
        Ok(slot)
    }

    fn put_upper_in_memory(&self, plan: &mut Plan) -> Compiled {
        let (number, options) = (self.first, parted(&["mode=755".into()])?);
        plan.step("make a tmpfs for the writable layer", move |_| {
            let memory = detached(c"tmpfs", &options)?;
            mounts::attach(&memory, borrow(number))?;
            mkdirat(&memory, c"upper", Mode::from_raw_mode(0o755))?;
            mkdirat(&memory, c"work", Mode::from_raw_mode(0o755))?;
            // SAFETY: the tmpfs takes the place of the directory that it covers.
            unsafe { raw::dup3(memory.as_raw_fd(), number, libc::O_CLOEXEC) }
        });
        Ok(())
    }

    /// The layers are named by descriptor, from within `/proc/self/fd`: such names are short, need
    /// no quoting, and show no host path in the container's mount table.
    fn overlay(&self, plan: &mut Plan, layers: usize, detach: bool, user: bool) -> Compiled {
        let (slot, first) = (self.slot, self.first);
        let lower: Vec<_> = (first + 1..).take(layers).map(|n| n.to_string()).collect();
        let mut options = vec![
            format!("lowerdir={}", lower.join(":")),
            format!("upperdir={first}/upper"),
            format!("workdir={first}/work"),
            "volatile".into(),
        ];
        options.extend(user.then(|| "userxattr".into()));
        let (joined, parts) = (text(options.join(","))?, parted(&options)?);
        plan.step("mount the root's overlay", move |context| {
            chdir(c"/proc/self/fd")?;
            let root = if detach {
                detached(c"overlay", &parts)?
            } else {
                mount(c"overlay", c"/", c"overlay", MountFlags::empty(), &*joined)?;
                // Only a step out of the root and back reaches a mount on top of it.
                open_directory(c"/..")?
            };
            fchdir(&root)?;
            context.put(slot, root)
        });
        Ok(())
    }
}

fn hold_layer(plan: &mut Plan, path: &PathBuf, number: RawFd) -> Compiled {
    let name = text(path)?;
    plan.step(format!("use {path:?} for the root"), move |_| {
        let layer = open_directory(&name)?;
        let held = rustix::io::fcntl_dupfd_cloexec(layer, number)?.into_raw_fd();
        (held == number)
            .then_some(())
            .ok_or(rustix::io::Errno::BADF)
    });
    Ok(())
}
