//! Builds the container's tree of mounts and makes it the child's root.
//!
//! First the child takes detached copies of all that it needs from the host. Then it moves to a
//! namespace of its own, and attaches them there. That namespace is a copy of the empty template
//! where that will do, and else a copy of the host's, in which it then pivots.

use std::{ffi::CString, os::fd::AsFd, path::Path};

use rustix::{
    fs::{AtFlags, Mode, OFlags, openat, symlinkat, unlinkat},
    io::{Errno, Result},
    mount::{
        MountPropagationFlags, MoveMountFlags, UnmountFlags, mount_change, move_mount, unmount,
    },
    process::{chroot, fchdir, pivot_root},
};

use super::{
    Passed, masks,
    mounts::{self, Mounts},
    namespaces::{self, Namespaces, Sysctls},
    nodes::Nodes,
    process,
    resolve::{self, Kind},
    root_source::RootSource,
    terminal,
};
use crate::{
    spawn::{
        Gate, Options, Plan, Shared,
        context::{Slot, borrow},
        plan::{Compiled, text},
        raw::{self, MountChange},
        template,
    },
    spec::blueprint::{Blueprint, Entry, Namespace, PropagationKind},
};

pub fn template_for(
    blueprint: &Blueprint,
    options: &Options,
    namespaces: &Namespaces,
) -> Option<&'static Shared> {
    let will_do = namespaces.is_new(Namespace::Mount)
        && !namespaces.is_own(Namespace::User)
        && !options.copy_mounts
        && !options.gates.contains(&Gate::Mounted)
        && mounts::is_private(blueprint.root_propagation)
        && RootSource::can_be_detached(&blueprint.root)
        && blueprint.mounts.iter().all(mounts::needs_no_host);
    will_do.then(template::namespace).flatten()
}

pub fn make(
    plan: &mut Plan,
    blueprint: &Blueprint,
    options: &Options,
    namespaces: &Namespaces,
    passed: &Passed,
    sysctls: Sysctls,
) -> Compiled {
    // Mounts are also made in a namespace that others use, if the blueprint asks for that.
    let in_place = !namespaces.is_new(Namespace::Mount);
    if in_place && blueprint.mounts.is_empty() {
        namespaces::settle(plan, blueprint, namespaces, sysctls)?;
        let root = RootSource::enter_as_it_is(plan, &blueprint.root)?;
        terminal::open(plan, &blueprint.process, passed, root, false)?;
        return process::enter_directory(plan, &blueprint.process, root);
    }
    let in_user_namespace = namespaces.is_own(Namespace::User);
    let copied = passed.template.is_none();
    // Copies that are taken before the detachment stay peers of the host's mounts.
    let shared = (blueprint.root_propagation).is_some_and(|to| to.kind == PropagationKind::Shared);
    if copied && !shared && !in_place {
        detach_from_host(plan);
    }
    let source = RootSource::gather(plan, &blueprint.root, copied)?;
    let mounts = Mounts::gather(plan, &blueprint.mounts, passed)?;
    let nodes = Nodes::gather(plan, &blueprint.nodes, in_user_namespace)?;
    if copied && shared && !in_place {
        detach_from_host(plan);
    }
    namespaces::settle(plan, blueprint, namespaces, sysctls)?;
    let root = source.attach(plan, passed.template, in_user_namespace)?;

    for entry in &blueprint.skeleton {
        add_entry(plan, root, entry)?;
    }
    let read_only_later = mounts.attach(plan, root, in_user_namespace)?;
    nodes.make(plan, root)?;
    terminal::open(plan, &blueprint.process, passed, root, true)?;
    let cwd = text(&blueprint.process.cwd)?;
    plan.step("make the working directory", move |context| {
        // If it is still missing, entering it says so.
        let _ = resolve::open_or_make(context.get(root), &cwd, Kind::Directory);
        Ok(())
    });
    plan.gate(options, Gate::Mounted);

    masks::add(plan, blueprint, root, !copied)?;
    for mount in (read_only_later.into_iter()).chain(blueprint.root_read_only.then_some(root)) {
        plan.step("make a mount read-only", move |context| {
            MountChange::read_only().apply(context.get(mount), false)
        });
    }
    if copied && !in_place && options.no_pivot {
        cover_old_root(plan, root);
    }
    switch(plan, root, copied && !in_place && !options.no_pivot);
    if let Some(propagation) = blueprint.root_propagation.filter(|_| copied) {
        plan.step("set the root's propagation", move |context| {
            mounts::propagate(context.get(root), propagation)
        });
    }
    process::enter_directory(plan, &blueprint.process, root)
}

fn detach_from_host(plan: &mut Plan) {
    plan.step("keep mounts from reaching the host", |_| {
        let flags = MountPropagationFlags::DOWNSTREAM | MountPropagationFlags::REC;
        mount_change(c"/", flags)
    });
}

pub(super) fn start_from(template: i32) -> Result<()> {
    raw::setns(borrow(template), libc::CLONE_NEWNS as u64)?;
    raw::unshare(libc::CLONE_NEWNS as u64)
}

/// The host's `/proc` and `/sys` go, since a whole one anywhere in the namespace would let the
/// container mount its own without the masks.
fn cover_old_root(plan: &mut Plan, root: Slot) {
    plan.step("move the root into place", move |context| {
        for path in [c"/proc", c"/sys"] {
            while unmount(path, UnmountFlags::DETACH).is_ok() {}
        }
        let flags = MoveMountFlags::MOVE_MOUNT_F_EMPTY_PATH;
        move_mount(context.get(root), c"", rustix::fs::CWD, c"/", flags)
    });
}

fn switch(plan: &mut Plan, root: Slot, pivot: bool) {
    plan.step("switch to the root", move |context| {
        fchdir(context.get(root))?;
        if pivot {
            pivot_root(c".", c".")?;
            return unmount(c".", UnmountFlags::DETACH);
        }
        // The root lies on top of the template's, so leaving the chroot leads straight back.
        chroot(c".")
    });
}

/// A path inside the root, as its directory and its name.
pub(super) fn split(path: &Path) -> Compiled<(CString, CString)> {
    let directory = path.parent().filter(|above| !above.as_os_str().is_empty());
    let directory = text(directory.unwrap_or(Path::new("/")))?;
    Ok((directory, text(path.file_name().unwrap_or_default())?))
}

fn add_entry(plan: &mut Plan, root: Slot, entry: &Entry) -> Compiled {
    let (Entry::Directory(path) | Entry::Symlink { path, .. } | Entry::File { path, .. }) = entry;
    let what = format!("make {path:?} in the root");
    let (directory, name) = split(path)?;
    let place = move |root| resolve::open_or_make(root, &directory, Kind::Directory);
    match entry {
        Entry::Directory(_) => plan.step(what, move |context| {
            let made = rustix::fs::mkdirat(place(context.get(root))?, &name, 0o755.into());
            raw::allowing(Errno::EXIST, made)
        }),
        Entry::Symlink { to, .. } => {
            let to = text(to)?;
            plan.step(what, move |context| {
                let made = symlinkat(&to, place(context.get(root))?, &name);
                raw::allowing(Errno::EXIST, made)
            });
        }
        Entry::File { content, .. } => {
            let content = content.clone();
            plan.step(what, move |context| {
                replace_file(place(context.get(root))?, &name, &content)
            });
        }
    }
    Ok(())
}

/// What is there may be a link or a FIFO, so it is never opened.
fn replace_file(directory: impl AsFd, name: &CString, mut content: &[u8]) -> Result<()> {
    let flags = OFlags::WRONLY | OFlags::CREATE | OFlags::EXCL | OFlags::CLOEXEC;
    let create = || openat(&directory, name, flags, Mode::from_raw_mode(0o644));
    let file = match create() {
        Err(Errno::EXIST) => unlinkat(&directory, name, AtFlags::empty()).and_then(|()| create()),
        file => file,
    }?;
    while !content.is_empty() {
        content = &content[rustix::io::write(&file, content)?..];
    }
    Ok(())
}
