//! Paths that are made read-only, and paths that are covered up.

use std::{
    ffi::OsStr,
    mem::MaybeUninit,
    os::{
        fd::{AsFd, OwnedFd},
        unix::ffi::OsStrExt,
    },
};

use rustix::{
    fs::{FileType, OFlags, PROC_SUPER_MAGIC, RawDir, ResolveFlags, fstat, fstatfs, makedev},
    io::{Errno, Result},
    mount::MountFlags,
    process::fchdir,
};

use super::{resolve, shortcuts::Shortcuts};
use crate::{
    spawn::{
        Plan,
        context::Slot,
        plan::{Compiled, text},
        raw::{self, MountChange},
        template,
    },
    spec::blueprint::{Blueprint, Node},
};

pub fn add(
    plan: &mut Plan,
    blueprint: &Blueprint,
    root: Slot,
    on_template: bool,
    shortcuts: &Shortcuts,
) -> Compiled {
    if blueprint.guards_proc {
        guard_proc(plan, blueprint, root)?;
    }
    for path in &blueprint.read_only_paths {
        let name = text(path)?;
        plan.step(format!("make {path:?} read-only"), move |context| {
            let Some(target) = resolve::find(context.get(root), &name)? else {
                return Ok(());
            };
            let tree = raw::copy_tree(&target, c"", true)?;
            MountChange::read_only().apply(&tree, true)?;
            raw::attach(tree, target, c"")
        });
    }
    let null = plan.slot();
    let is_null =
        |node: &Node| node.path.as_os_str() == "/dev/null" && (node.major, node.minor) == (1, 3);
    let known_null =
        (shortcuts.to("/dev/null".as_ref())).filter(|_| blueprint.base.nodes.iter().any(is_null));
    for path in &blueprint.masked_paths {
        if let Some((target, null)) = shortcuts.to_kernel_file(path).zip(known_null.clone()) {
            // With the slash a file is refused at once. Without it the kernel makes the mount first,
            // and then waits for every processor to take it back.
            let as_folder = text(OsStr::from_bytes(&[target.to_bytes(), b"/"].concat()))?;
            plan.step_on("mask", path, move |_| {
                let cover = |with, target| raw::mount(with, target, c"", MountFlags::BIND, c"");
                match cover(template::EMPTY, &as_folder) {
                    Err(Errno::NOTDIR) => cover(&null, &target),
                    covered => raw::allowing(Errno::NOENT, covered),
                }
            });
            continue;
        }
        let name = text(path)?;
        plan.step_on("mask", path, move |context| {
            let root = context.get(root);
            let Some(target) = resolve::find(root, &name)? else {
                return Ok(());
            };
            match fchdir(&target) {
                Err(Errno::NOTDIR) => {
                    if !context.has(null) {
                        context.put(null, open_null(root)?)?;
                    }
                    raw::attach(raw::copy_tree(context.get(null), c"", false)?, target, c"")
                }
                Err(error) => Err(error),
                // The child's root is still the template's.
                Ok(()) if on_template => {
                    raw::mount(template::EMPTY, c".", c"", MountFlags::BIND, c"")
                }
                Ok(()) => raw::mount(c"tmpfs", c".", c"tmpfs", MountFlags::RDONLY, c""),
            }
        });
    }
    Ok(())
}

/// See [`Blueprint::guards_proc`]. A bind of a read-only mount is read-only, so while `/proc` is,
/// each of its entries takes one call.
fn guard_proc(plan: &mut Plan, blueprint: &Blueprint, root: Slot) -> Compiled {
    let masked = blueprint.masked_paths.iter();
    let masked = masked.filter_map(|path| path.strip_prefix("/proc").ok());
    let masked = masked.map(text).collect::<Compiled<Vec<_>>>()?;
    plan.step("protect the host's files in /proc", move |context| {
        let flags = OFlags::RDONLY | OFlags::DIRECTORY;
        let proc = resolve::open_with(context.get(root), c"/proc", flags, ResolveFlags::empty())?;
        // One of the job's own mounts may lie there.
        let found = fstatfs(&proc)?;
        if found.f_type != PROC_SUPER_MAGIC || found.f_flags as u64 & libc::ST_RDONLY != 0 {
            return Ok(());
        }
        fchdir(&proc)?;
        MountChange::read_only().apply(&proc, false)?;
        let mut buffer = [MaybeUninit::uninit(); 4096];
        let mut entries = RawDir::new(&proc, &mut buffer);
        while let Some(entry) = entries.next().transpose()? {
            let name = entry.file_name();
            // The kernel lists the processes last.
            if name.to_bytes().first().is_some_and(u8::is_ascii_digit) {
                break;
            }
            let is_link = entry.file_type() == FileType::Symlink;
            let is_masked = masked.iter().any(|masked| **masked == *name);
            if !is_link && !is_masked && ![c".", c".."].contains(&name) {
                let mut flags = MountFlags::BIND;
                flags.set(MountFlags::REC, entry.file_type() == FileType::Directory);
                raw::mount(name, name, c"", flags, c"")?;
            }
        }
        let writable = MountChange {
            clear: libc::MOUNT_ATTR_RDONLY,
            ..MountChange::default()
        };
        writable.apply(&proc, false)
    });
    Ok(())
}

/// The container's `/dev/null`, if that is what it seems: a root could put there a link to the
/// very file that is to be hidden.
fn open_null(root: impl AsFd) -> Result<OwnedFd> {
    let null = resolve::open_with(root, c"/dev/null", OFlags::PATH, ResolveFlags::empty())?;
    let stat = fstat(&null)?;
    let is_device = FileType::from_raw_mode(stat.st_mode) == FileType::CharacterDevice;
    (is_device && stat.st_rdev == makedev(1, 3))
        .then_some(null)
        .ok_or(Errno::NODEV)
}
