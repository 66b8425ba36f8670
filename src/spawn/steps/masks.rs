//! Paths that are made read-only, and paths that are covered up.

use std::{
    ffi::OsStr,
    os::{
        fd::{AsFd, OwnedFd},
        unix::ffi::OsStrExt,
    },
};

use rustix::{
    fs::{FileType, OFlags, ResolveFlags, fstat, makedev},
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
