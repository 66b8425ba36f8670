//! The mounts of a blueprint. Every target is reached by descriptor, never by path.

use std::{
    borrow::Cow,
    ffi::CString,
    os::fd::{AsFd, AsRawFd},
};

use rustix::{
    fs::{AtFlags, CWD, Mode, OFlags, ResolveFlags, chmodat, fstat, open},
    io::{Errno, Result},
    mount::MountFlags,
    process::fchdir,
};

use super::{
    Passed, copy_up,
    resolve::{self, Kind},
    shortcuts::Shortcuts,
};
use crate::{
    spawn::{
        Options, Plan,
        context::Slot,
        plan::{self, Compiled, text},
        raw::{self, MountChange},
    },
    spec::{
        Failure, Stage,
        blueprint::{Attributes, Blueprint, COPY_UP, Mount, Propagation, PropagationKind, Source},
        bundle::mounts::is_cgroup,
    },
};

pub const PRIVATE: Propagation = Propagation {
    kind: PropagationKind::Private,
    recursive: true,
};

pub const SLAVE: Propagation = Propagation {
    kind: PropagationKind::Slave,
    recursive: true,
};

pub fn is_private(propagation: Option<Propagation>) -> bool {
    propagation.is_none_or(|given| given == PRIVATE)
}

/// Whether it can be finished in a namespace that has none of the host's paths.
pub fn needs_no_host(mount: &Mount) -> bool {
    const VIRTUAL: [&str; 7] = [
        "proc", "tmpfs", "devpts", "mqueue", "sysfs", "cgroup", "cgroup2",
    ];
    let virtual_or_bound = match &mount.source {
        Source::Filesystem { kind, .. } => VIRTUAL.contains(&kind.as_str()),
        _ => true,
    };
    virtual_or_bound && is_private(mount.propagation)
}

/// Whether it is a new file system whose root belongs to whoever mounts it.
pub fn has_owner(mount: &Mount) -> bool {
    const OF_THE_KERNEL: [&str; 4] = ["proc", "mqueue", "sysfs", "cgroup2"];
    matches!(&mount.source, Source::Filesystem { kind, .. } if !OF_THE_KERNEL.contains(&kind.as_str()))
}

pub fn propagate(mount: impl AsFd, to: Propagation) -> Result<()> {
    let propagation = match to.kind {
        PropagationKind::Private => libc::MS_PRIVATE,
        PropagationKind::Slave => libc::MS_SLAVE,
        PropagationKind::Shared => libc::MS_SHARED,
        PropagationKind::Unbindable => libc::MS_UNBINDABLE,
    };
    let change = MountChange {
        propagation,
        ..MountChange::default()
    };
    change.apply(mount, to.recursive)
}

fn change(attributes: Attributes) -> MountChange {
    MountChange {
        set: attributes.set,
        clear: attributes.clear,
        ..MountChange::default()
    }
}

/// The flags of `mount` that stand for these attributes.
fn flags(attributes: Attributes) -> MountFlags {
    let atime = match attributes.set & libc::MOUNT_ATTR__ATIME {
        libc::MOUNT_ATTR_NOATIME => MountFlags::NOATIME,
        libc::MOUNT_ATTR_STRICTATIME => MountFlags::STRICTATIME,
        _ => MountFlags::empty(),
    };
    let pairs = [
        (libc::MOUNT_ATTR_RDONLY, MountFlags::RDONLY),
        (libc::MOUNT_ATTR_NOSUID, MountFlags::NOSUID),
        (libc::MOUNT_ATTR_NODEV, MountFlags::NODEV),
        (libc::MOUNT_ATTR_NOEXEC, MountFlags::NOEXEC),
        (libc::MOUNT_ATTR_NODIRATIME, MountFlags::NODIRATIME),
        (libc::MOUNT_ATTR_NOSYMFOLLOW, MountFlags::NOSYMFOLLOW),
    ];
    let set = pairs
        .into_iter()
        .filter(|(bit, _)| attributes.set & bit != 0);
    set.fold(atime, |all, (_, flag)| all | flag)
}

/// Each mount, with the slot of its detached copy if it is a bind.
#[derive(Default)]
pub struct Mounts<'a>(Vec<(Cow<'a, Mount>, Option<Slot>)>);

impl<'a> Mounts<'a> {
    pub fn gather_base(
        &mut self,
        plan: &mut Plan,
        blueprint: &'a Blueprint,
        options: &Options,
        passed: &Passed,
    ) -> Compiled {
        for mount in &blueprint.base.mounts {
            self.0.push((
                Cow::Borrowed(mount),
                gather(plan, mount, options, passed, None)?,
            ));
        }
        Ok(())
    }

    pub fn gather_own(
        &mut self,
        plan: &mut Plan,
        blueprint: &'a Blueprint,
        options: &Options,
        passed: &Passed,
    ) -> Compiled {
        for (index, mount) in blueprint.mounts.iter().enumerate() {
            let mut add = |mount: Cow<'a, Mount>| {
                let tree = gather(
                    plan,
                    &mount,
                    options,
                    passed,
                    passed.trees.get(&index).copied(),
                )?;
                self.0.push((mount, tree));
                Compiled::Ok(())
            };
            if is_cgroup(mount) {
                let shown = options.cgroups.mounts(mount, blueprint);
                shown.into_iter().map(Cow::Owned).try_for_each(add)?;
            } else {
                add(Cow::Borrowed(mount))?;
            }
        }
        Ok(())
    }

    /// Returns the mounts that are to become read-only once all else is made in them.
    pub fn attach(
        self,
        plan: &mut Plan,
        blueprint: &Blueprint,
        root: Slot,
        user: bool,
        shortcuts: &mut Shortcuts,
    ) -> Compiled<Vec<Slot>> {
        let mut read_only_later = Vec::new();
        for (mount, tree) in self.0 {
            let shortcut = shortcuts.to(&mount.target);
            match (tree, &mount.source) {
                (Some(tree), _) => attach_bind(plan, &mount, tree, root, shortcut)?,
                (None, Source::Itself) => bind_itself(plan, &mount, root)?,
                (None, Source::Remount { options }) => {
                    remount(plan, &mount, options.as_deref(), root)?
                }
                (None, _) => {
                    let later = mount_new(plan, blueprint, &mount, root, user, shortcut)?;
                    read_only_later.extend(later)
                }
            }
            shortcuts.pass(&mount);
        }
        Ok(read_only_later)
    }
}

/// `mapped` is a copy that the parent has made.
fn gather(
    plan: &mut Plan,
    mount: &Mount,
    options: &Options,
    passed: &Passed,
    mapped: Option<Slot>,
) -> Compiled<Option<Slot>> {
    let in_scratch;
    let (base, path, recursive) = match &mount.source {
        Source::Filesystem { .. } | Source::Remount { .. } | Source::Itself => return Ok(None),
        Source::Bind { path, recursive } => (None, path, *recursive),
        Source::Mapped { path, .. } if mapped.is_some() => (None, path, false),
        Source::Mapped { path, .. } => {
            return Err(Failure::new(
                Stage::Starting,
                format!("cannot map the ids of {path:?} here"),
            ));
        }
        Source::Beneath { base, path } => (Some(text(base)?), path, false),
        Source::Scratch(name) => {
            in_scratch = options.scratch.join(name);
            (None, &in_scratch, false)
        }
    };
    let slot = mapped.unwrap_or_else(|| plan.slot());
    let name = text(path)?;
    let mut own = change(mount.attributes);
    let mut all = change(mount.recursive_attributes);
    if is_private(mount.propagation) {
        all.propagation = libc::MS_PRIVATE;
    }
    // With nothing below the mount, one call sets both.
    if !recursive && mapped.is_none() && own.clear | all.clear == 0 {
        all.set |= std::mem::take(&mut own.set);
    }
    let maps = (passed.user_namespace).filter(|_| all.set & libc::MOUNT_ATTR_IDMAP != 0);
    plan.step_on("bind", path, move |context| {
        match (mapped, &base) {
            (Some(_), _) => {}
            (None, Some(base)) => {
                let base = open(base, OFlags::PATH | OFlags::CLOEXEC, Mode::empty())?;
                context.put(
                    slot,
                    raw::copy_tree(resolve::open(base, &name)?, c"", recursive)?,
                )?;
            }
            (None, None) => context.put(slot, raw::copy_tree(CWD, &name, recursive)?)?,
        }
        let user_namespace = maps.map_or(0, |maps| context.get(maps).as_raw_fd() as u64);
        own.apply(context.get(slot), false)?;
        MountChange {
            user_namespace,
            ..all
        }
        .apply(context.get(slot), true)
    });
    Ok(Some(slot))
}

fn bind_itself(plan: &mut Plan, mount: &Mount, root: Slot) -> Compiled {
    let path = text(&mount.target)?;
    let all = change(mount.recursive_attributes);
    plan.step(format!("keep {path:?} writable"), move |context| {
        let target = resolve::open_or_make(context.get(root), &path, Kind::Directory)?;
        let tree = raw::copy_tree(&target, c"", false)?;
        all.apply(&tree, false)?;
        raw::attach(tree, target, c"")
    });
    Ok(())
}

/// A file system's option, with a `uid` or `gid` as the child has to name it.
fn in_childs_ids<'a>(option: &'a str, blueprint: &Blueprint) -> Cow<'a, str> {
    let ids = |id: &str| id.parse().map(|id| blueprint.ids_while_mounting(id, id));
    match option.split_once('=').map(|(key, id)| (key, ids(id))) {
        Some(("uid", Ok((uid, _)))) => format!("uid={uid}").into(),
        Some(("gid", Ok((_, gid)))) => format!("gid={gid}").into(),
        _ => option.into(),
    }
}

fn attach_bind(
    plan: &mut Plan,
    mount: &Mount,
    tree: Slot,
    root: Slot,
    shortcut: Option<CString>,
) -> Compiled {
    let target = text(&mount.target)?;
    let propagation = mount.propagation.filter(|&given| given != PRIVATE);
    plan.step_on("mount on", &mount.target, move |context| {
        let root = context.get(root);
        let tree = context.get(tree);
        let attached = match &shortcut {
            Some(path) => raw::attach(tree, CWD, path),
            None => resolve::open(root, &target).and_then(|target| raw::attach(tree, target, c"")),
        };
        // The target is missing, or of another kind.
        if attached.is_err() {
            let kind = resolve::kind_of(tree)?;
            let target = resolve::open_or_make(root, &target, kind)?;
            match (kind, resolve::kind_of(&target)?) {
                (Kind::Directory, Kind::File) => return Err(Errno::NOTDIR),
                (Kind::File, Kind::Directory) => return Err(Errno::ISDIR),
                _ => raw::attach(tree, target, c"")?,
            }
        }
        propagation.map_or(Ok(()), |to| propagate(tree, to))
    });
    Ok(())
}

fn remount(plan: &mut Plan, mount: &Mount, options: Option<&[String]>, root: Slot) -> Compiled {
    let path = text(&mount.target)?;
    let data = options.map(|all| text(all.join(","))).transpose()?;
    let own = change(mount.attributes);
    let all = change(mount.recursive_attributes);
    let flags = flags(mount.attributes);
    let propagation = mount.propagation;
    plan.step(format!("remount {:?}", mount.target), move |context| {
        let target = resolve::open(context.get(root), &path)?;
        match &data {
            Some(data) => {
                let flags = flags | MountFlags::from_bits_retain(libc::MS_REMOUNT as u32);
                fchdir(&target).and_then(|()| raw::mount(c"", c".", c"", flags, data))?
            }
            None => own.apply(&target, false)?,
        }
        all.apply(&target, true)?;
        propagation.map_or(Ok(()), |to| propagate(&target, to))
    });
    Ok(())
}

fn mount_new(
    plan: &mut Plan,
    blueprint: &Blueprint,
    mount: &Mount,
    root: Slot,
    user: bool,
    shortcut: Option<CString>,
) -> Compiled<Option<Slot>> {
    let Source::Filesystem {
        kind,
        device,
        options,
    } = &mount.source
    else {
        return Ok(None);
    };
    let mut flags = flags(mount.attributes);
    let later = (kind == "tmpfs" && flags.contains(MountFlags::RDONLY)).then(|| plan.slot());
    if later.is_some() {
        flags.remove(MountFlags::RDONLY);
    }
    // Behind a link, these could be put where the masks do not find them.
    let mut links = ResolveFlags::empty();
    links.set(ResolveFlags::NO_SYMLINKS, kind == "proc" || kind == "sysfs");
    let may_borrow_sysfs = user && kind == "sysfs";
    let all = change(mount.recursive_attributes);
    let propagation = mount.propagation;
    let (copies_up, options): (Vec<_>, Vec<_>) = options
        .iter()
        .map(String::as_str)
        .partition(|option| *option == COPY_UP);
    let copies_up = !copies_up.is_empty();
    let keeps_mode = kind == "tmpfs" && !options.iter().any(|option| option.starts_with("mode="));
    let revisit = copies_up
        || keeps_mode
        || later.is_some()
        || all != MountChange::default()
        || !is_private(propagation);
    let mut what = format!("mount {kind} on {:?}", mount.target);
    if !options.is_empty() {
        what += &format!(" with {:?}", options.join(","));
    }
    let options: Vec<_> = options
        .iter()
        .map(|option| in_childs_ids(option, blueprint))
        .collect();
    let path = text(&mount.target)?;
    let data = text(options.join(","))?;
    let kind = text(kind)?;
    let device = text(device)?;
    let shortcut = shortcut.filter(|_| !revisit);
    plan.step(what, move |context| {
        if let Some(target) = &shortcut {
            return raw::mount(&device, target, &kind, flags, &data);
        }
        let root = context.get(root);
        // A tmpfs takes on the mode of a directory that the root already has.
        let covered = if keeps_mode {
            resolve::find(root, &path)?
        } else {
            None
        };
        let mode = covered.map(fstat).transpose()?.map(|stat| stat.st_mode);
        let target = resolve::open_or_make_with(root, &path, Kind::Directory, links)?;
        let content = copies_up
            .then(|| copy_up::open_directory(&target, c"."))
            .transpose()?;
        fchdir(&target)?;
        match raw::mount(&device, c".", &kind, flags, &data) {
            Err(Errno::PERM) if may_borrow_sysfs => borrow_sysfs(&target)?,
            mounted => mounted?,
        }
        if !revisit {
            return Ok(());
        }
        let mounted = resolve::open(root, &path)?;
        if let Some(mode) = mode {
            chmodat(&mounted, c".", Mode::from_raw_mode(mode), AtFlags::empty())?;
        }
        if let Some(content) = content {
            copy_up::copy(&content, &mounted)?;
        }
        all.apply(&mounted, true)?;
        propagation.map_or(Ok(()), |to| propagate(&mounted, to))?;
        later.map_or(Ok(()), |slot| context.put(slot, mounted))
    });
    if !links.is_empty() {
        plan.mark(plan::Kind::MountKernelFiles);
    }
    Ok(later)
}

/// Only the user namespace that owns a network namespace can mount its sysfs.
fn borrow_sysfs(target: impl AsFd) -> Result<()> {
    let tree = raw::copy_tree(CWD, c"/sys", true)?;
    MountChange::read_only().apply(&tree, true)?;
    raw::attach(tree, target, c"")
}
