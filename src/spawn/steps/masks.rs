//! Paths that are made read-only, and paths that are covered up.

use std::os::fd::{AsFd, OwnedFd};

use rustix::{
    fs::{FileType, OFlags, ResolveFlags, fstat, makedev},
    io::{Errno, Result},
    mount::MountFlags,
    process::fchdir,
};

use super::resolve;
use crate::{
    spawn::{
        Plan,
        context::Slot,
        plan::{Compiled, text},
        raw::{self, MountChange},
        template,
    },
    spec::blueprint::Blueprint,
};

pub fn add(plan: &mut Plan, blueprint: &Blueprint, root: Slot, on_template: bool) -> Compiled {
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
    for path in &blueprint.masked_paths {
        let name = text(path)?;
        plan.step(format!("mask {path:?}"), move |context| {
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
