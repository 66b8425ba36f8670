//! Builds the container's tree of mounts and makes it the child's root.
//!
//! First the child takes detached copies of all that it needs from the host. Then it moves to a
//! namespace of its own, and attaches them there. That namespace is a copy of one that has the base
//! already, or of the empty template where that will do, and else a copy of the host's, in which it
//! then pivots.

use std::{
    ffi::{CStr, CString},
    os::fd::AsFd,
    path::Path,
};

use rustix::{
    fs::{AtFlags, CWD, Gid, Mode, OFlags, Uid, chownat, openat, symlinkat},
    io::{Errno, Result},
    mount::MountFlags,
    process::fchdir,
};

use super::{
    Passed, masks,
    mounts::{self, Mounts},
    namespaces::{self, Namespaces},
    nodes::Nodes,
    process,
    resolve::{self, Kind},
    root_source::{RootSource, open_directory, open_root},
    shortcuts::Shortcuts,
    sysctls::{self, Sysctls},
    terminal::{self, send_descriptor},
};
use crate::{
    spawn::{
        Gate, Options, Plan, Shared,
        context::Slot,
        plan::{self, Compiled, text},
        raw::{self, MountChange},
        template,
    },
    spec::blueprint::{Blueprint, Entry, Mount, Namespace, PropagationKind, Root},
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
        && blueprint.mounts.iter().all(mounts::needs_no_host);
    will_do.then(template::namespace).flatten()
}

/// What the child has taken from the host.
#[derive(Default)]
struct Parts<'a> {
    /// Absent if the base is made already.
    source: Option<RootSource<'a>>,
    mounts: Mounts<'a>,
    nodes: Nodes<'a>,
    /// The host's `/proc/self`.
    own: Option<Slot>,
}

impl<'a> Parts<'a> {
    fn gather_base(
        plan: &mut Plan,
        blueprint: &'a Blueprint,
        options: &Options,
        passed: &Passed,
        user: bool,
    ) -> Compiled<Self> {
        let mut parts = Self::default();
        let base = options.base.is_none().then_some(&blueprint.base);
        if options.expose.is_some()
            || base.is_some_and(|base| matches!(base.root, Root::Overlay(_)))
        {
            parts.own = Some(open_own_proc(plan));
        }
        if let Some(base) = base {
            parts.source = Some(RootSource::gather(plan, &base.root, options, passed)?);
            parts.mounts.gather_base(plan, blueprint, options, passed)?;
            parts.nodes = Nodes::gather(plan, &base.nodes, user)?;
        }
        Ok(parts)
    }

    fn leave_host(&mut self, plan: &mut Plan, passed: &Passed) -> Compiled {
        if let Some(template) = passed.template {
            plan.step("create the mount namespace", move |context| {
                raw::setns(context.get(template), libc::CLONE_NEWNS as u64)?;
                // SAFETY: the flag names a namespace.
                unsafe { raw::unshare(libc::CLONE_NEWNS as u64) }
            });
            plan.mark(plan::Kind::Create);
        }
        self.source
            .as_mut()
            .map_or(Ok(()), |source| source.hold_layers(plan))
    }

    /// Returns the root, and the mounts that are to become read-only.
    fn assemble(
        self,
        plan: &mut Plan,
        blueprint: &Blueprint,
        user: bool,
        shortcuts: &mut Shortcuts,
    ) -> Compiled<(Slot, Vec<Slot>)> {
        let root = match self.source {
            Some(source) => {
                let root = source.attach(plan, self.own, user)?;
                (blueprint.base.skeleton.iter())
                    .try_for_each(|entry| add_entry(plan, root, entry))?;
                root
            }
            None => open_root(plan, template::ROOT),
        };
        for (path, content) in &blueprint.files {
            let path = path.clone();
            let content = content.as_bytes().into();
            add_entry(plan, root, &Entry::File { path, content })?;
        }
        let read_only_later = self.mounts.attach(plan, blueprint, root, user, shortcuts)?;
        self.nodes.make(plan, blueprint, root)?;
        Ok((root, read_only_later))
    }
}

pub fn make_base(
    plan: &mut Plan,
    blueprint: &Blueprint,
    options: &Options,
    passed: &Passed,
) -> Compiled {
    let mut parts = Parts::gather_base(plan, blueprint, options, passed, false)?;
    parts.leave_host(plan, passed)?;
    namespaces::make_files_as_owner(plan, blueprint);
    let own = parts.own;
    let (root, _) = parts.assemble(plan, blueprint, false, &mut Shortcuts::default())?;
    expose(plan, options, passed, own, root);
    Ok(())
}

pub fn replace_in_base(
    plan: &mut Plan,
    blueprint: &Blueprint,
    options: &Options,
    passed: &Passed,
) -> Compiled {
    let own = open_own_proc(plan);
    let mut source = RootSource::gather(plan, &blueprint.base.root, options, passed)?;
    let base = passed.template;
    let dev = plan.slot();
    plan.step("unmount the old root", move |context| {
        raw::setns(
            context.get(base.ok_or(Errno::BADF)?),
            libc::CLONE_NEWNS as u64,
        )?;
        context.put(
            dev,
            resolve::open(open_directory(CWD, template::ROOT)?, c"/dev")?,
        )?;
        raw::attach(context.get(dev), CWD, template::EMPTY)?;
        raw::detach(template::ROOT)
    });
    source.hold_layers(plan)?;
    namespaces::make_files_as_owner(plan, blueprint);
    let root = source.attach(plan, Some(own), false)?;
    plan.step("move /dev into the new root", move |context| {
        raw::attach(
            context.get(dev),
            resolve::open(context.get(root), c"/dev")?,
            c"",
        )
    });
    expose(plan, options, passed, Some(own), root);
    Ok(())
}

/// The host's `/proc/self`.
fn open_own_proc(plan: &mut Plan) -> Slot {
    let slot = plan.slot();
    plan.step("open /proc/self", move |context| {
        context.put(slot, open_directory(CWD, c"/proc/self")?)
    });
    slot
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
    if in_place && blueprint.mounts.is_empty() && blueprint.base.mounts.is_empty() {
        namespaces::settle(plan, blueprint, namespaces);
        sysctls.set(plan, blueprint)?;
        let root = RootSource::enter_as_it_is(plan, &blueprint.base.root)?;
        terminal::open(plan, blueprint, passed, root, false)?;
        return process::enter_directory(plan, &blueprint.process, root);
    }
    let user = namespaces.is_own(Namespace::User);
    let copied = passed.template.is_none();
    // Copies that are taken before the detachment stay peers of the host's mounts.
    let shared = (blueprint.root_propagation).is_some_and(|to| to.kind == PropagationKind::Shared);
    if copied && !shared && !in_place {
        detach_from_host(plan);
    }
    let mut parts = Parts::gather_base(plan, blueprint, options, passed, user)?;
    parts.mounts.gather_own(plan, blueprint, options, passed)?;
    if copied && shared && !in_place {
        detach_from_host(plan);
    }
    parts.leave_host(plan, passed)?;
    let mut shortcuts = Shortcuts::new(options);
    if may_make_files(blueprint, &shortcuts) {
        namespaces::settle(plan, blueprint, namespaces);
    }
    let own = parts.own;
    let (root, read_only_later) = parts.assemble(plan, blueprint, user, &mut shortcuts)?;
    if blueprint.open_network {
        sysctls::open_network(plan, blueprint, user, root);
    }
    sysctls.set(plan, blueprint)?;
    terminal::open(plan, blueprint, passed, root, true)?;
    make_working_directory(plan, blueprint, root)?;
    plan.gate(options, Gate::Mounted);
    masks::add(plan, blueprint, root, !copied, &shortcuts)?;
    for mount in (read_only_later.into_iter()).chain(blueprint.root_read_only.then_some(root)) {
        plan.step("make a mount read-only", move |context| {
            MountChange::read_only().apply(context.get(mount), false)
        });
    }
    expose(plan, options, passed, own, root);
    let pivot = copied && !in_place && !options.no_pivot;
    if !pivot && !in_place {
        cover_old_root(plan, root, copied);
    }
    plan.step("switch to the root", move |context| {
        fchdir(context.get(root))?;
        // A root that lies on top of the old one leads straight back to itself after leaving a chroot.
        if pivot {
            raw::pivot_here()
        } else {
            raw::chroot(c".")
        }
    });
    if let Some(propagation) = blueprint.root_propagation.filter(|_| copied) {
        plan.step("set the root's propagation", move |context| {
            mounts::propagate(context.get(root), propagation)
        });
    }
    match starts_in_root(blueprint) {
        true => Ok(()),
        false => process::enter_directory(plan, &blueprint.process, root),
    }
}

fn starts_in_root(blueprint: &Blueprint) -> bool {
    blueprint.process.cwd.as_os_str() == "/"
}

/// False only if all that it mounts has a place already, and no owner.
fn may_make_files(blueprint: &Blueprint, shortcuts: &Shortcuts) -> bool {
    let is_ready =
        |mount: &Mount| shortcuts.to(&mount.target).is_some() && !mounts::has_owner(mount);
    blueprint.mounts.is_empty()
        || !blueprint.mounts.iter().all(is_ready)
        || !blueprint.files.is_empty()
        || blueprint.process.terminal.is_some()
        || !starts_in_root(blueprint)
}

fn make_working_directory(plan: &mut Plan, blueprint: &Blueprint, root: Slot) -> Compiled {
    if starts_in_root(blueprint) {
        return Ok(());
    }
    let cwd = text(&blueprint.process.cwd)?;
    let process = &blueprint.process;
    let (uid, gid) = blueprint.ids_while_mounting(process.uid, process.gid);
    let owner = blueprint
        .owns_cwd
        .then_some((Uid::from_raw_unchecked(uid), Gid::from_raw_unchecked(gid)));
    plan.step("make the working directory", move |context| {
        let root = context.get(root);
        // If it is still missing, entering it says so.
        if let Ok(None) = resolve::find(root, &cwd)
            && let Ok(made) = resolve::open_or_make(root, &cwd, Kind::Directory)
            && let Some((uid, gid)) = owner
        {
            let _ = chownat(made, c"", Some(uid), Some(gid), AtFlags::EMPTY_PATH);
        }
        Ok(())
    });
    Ok(())
}

fn expose(plan: &mut Plan, options: &Options, passed: &Passed, own: Option<Slot>, root: Slot) {
    let (Some((_, paths)), Some(socket), Some(own)) = (&options.expose, passed.expose_socket, own)
    else {
        return;
    };
    let paths: &[&CStr] = paths;
    plan.step("hand over the mount namespace", move |context| {
        let send = |fd: std::os::fd::OwnedFd| {
            send_descriptor(context.get(socket), b".", fd.as_fd()).map(drop)
        };
        send(openat(
            context.get(own),
            c"ns/mnt",
            OFlags::CLOEXEC,
            Mode::empty(),
        )?)?;
        paths
            .iter()
            .try_for_each(|path| send(resolve::open(context.get(root), path)?))
    });
}

fn detach_from_host(plan: &mut Plan) {
    plan.step("keep mounts from reaching the host", |_| {
        let flags = MountFlags::from_bits_retain((libc::MS_SLAVE | libc::MS_REC) as u32);
        raw::mount(c"", c"/", c"", flags, c"")
    });
}

/// In a copy of the host's namespace `/proc` and `/sys` go, since a whole one anywhere in the
/// namespace would let the container mount its own without the masks.
fn cover_old_root(plan: &mut Plan, root: Slot, copied: bool) {
    plan.step("move the root into place", move |context| {
        for path in [c"/proc", c"/sys"] {
            while copied && raw::detach(path).is_ok() {}
        }
        raw::attach(context.get(root), CWD, c"/")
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
                write_file(place(context.get(root))?, &name, &content)
            });
        }
    }
    Ok(())
}

/// Only into a tmpfs that no job has written to.
fn write_file(directory: impl AsFd, name: &CString, mut content: &[u8]) -> Result<()> {
    let flags =
        OFlags::WRONLY | OFlags::CREATE | OFlags::TRUNC | OFlags::NOFOLLOW | OFlags::CLOEXEC;
    let file = openat(&directory, name, flags, Mode::from_raw_mode(0o644))?;
    while !content.is_empty() {
        content = &content[rustix::io::write(&file, content)?..];
    }
    Ok(())
}
