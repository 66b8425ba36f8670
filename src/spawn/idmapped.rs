//! User namespaces that are made once, and mounts that show their files through the maps of one.
//! All of it takes the host's privileges, and may block: call it [off the thread](super::off_thread).

use std::{
    ffi::CStr,
    fs::{self, File},
    io,
    os::fd::{AsFd, OwnedFd},
    path::Path,
    sync::{Arc, Mutex, PoisonError},
};

use rustix::{
    fs::CWD,
    process::{Resource, Rlimit, WaitId, WaitIdOptions, getrlimit, setrlimit, waitid},
};

use super::{
    Abort, Plan, Shared, Trees,
    clone::clone,
    id_maps::lines,
    plan::{cannot, text},
    raw::{self, MountChange},
};
use crate::spec::{
    Failure,
    blueprint::{Blueprint, IdMap, Membership, Namespace, Root, Source},
};

const MAX_REMEMBERED: usize = 64;
/// The kernel holds all the processes of a user namespace together to these soft limits of its maker.
const INHERITED_LIMITS: [Resource; 3] =
    [Resource::Memlock, Resource::Msgqueue, Resource::Sigpending];

/// One with these maps and no process. Containers may share it, since it owns no other namespace.
pub fn user_namespace(uid_map: &[IdMap], gid_map: &[IdMap]) -> io::Result<Shared> {
    type Known = Vec<(Vec<IdMap>, Vec<IdMap>, Shared)>;
    static KNOWN: Mutex<Known> = Mutex::new(Vec::new());
    let mut known = KNOWN.lock().unwrap_or_else(PoisonError::into_inner);
    if let Some((.., namespace)) = known
        .iter()
        .find(|entry| entry.0 == uid_map && entry.1 == gid_map)
    {
        return Ok(namespace.clone());
    }
    let namespace = Arc::new(make_user_namespace(uid_map, gid_map)?);
    known.truncate(MAX_REMEMBERED - 1);
    known.insert(0, (uid_map.into(), gid_map.into(), namespace.clone()));
    Ok(namespace)
}

/// A zombie still has its user namespace, so the child exits as soon as it has made one.
fn make_user_namespace(uid_map: &[IdMap], gid_map: &[IdMap]) -> io::Result<OwnedFd> {
    let mut plan = Plan::default();
    // Otherwise a subreaper could take the zombie before its maps are written.
    plan.start.is_silent = true;
    plan.step("make a user namespace", |_| {
        INHERITED_LIMITS.into_iter().for_each(lift_limit);
        // SAFETY: it does not unshare the descriptor table.
        let made = unsafe { raw::unshare(libc::CLONE_NEWUSER as u64) };
        raw::exit(made.map_or_else(|errno| errno.raw_os_error(), |()| 0))
    });
    let mask = raw::set_signal_mask(u64::MAX)?;
    let child = clone(&plan.script, &plan.start, &Abort::default());
    raw::set_signal_mask(mask)?;
    let child = child?;
    let file = |name| format!("/proc/{}/{name}", child.identity.pid);
    let namespace = fs::write(file("uid_map"), lines(uid_map))
        .and_then(|()| fs::write(file("gid_map"), lines(gid_map)))
        .and_then(|()| File::open(file("ns/user")));
    let any_child = WaitIdOptions::from_bits_retain(libc::__WALL as u32);
    let ending = waitid(
        WaitId::PidFd(child.pidfd.as_fd()),
        WaitIdOptions::EXITED | any_child,
    )?;
    match ending.and_then(|ending| ending.exit_status()) {
        Some(errno @ 1..) => Err(io::Error::from_raw_os_error(errno)),
        _ => Ok(namespace?.into()),
    }
}

/// Raises a limit of this process as far as it may.
fn lift_limit(resource: Resource) {
    let up_to = |most| Rlimit {
        current: most,
        maximum: most,
    };
    let _ = setrlimit(resource, up_to(None))
        .or_else(|_| setrlimit(resource, up_to(getrlimit(resource).maximum)));
}

/// Maps a mount that is attached nowhere.
pub fn idmap(tree: impl AsFd, user_namespace: impl AsFd) -> io::Result<()> {
    Ok(MountChange::idmap(&user_namespace).apply(tree, true)?)
}

/// Whether the file systems at and below `path` can all be id-mapped.
pub fn can_idmap(path: &Path, user_namespace: impl AsFd) -> bool {
    let tree = text(path)
        .ok()
        .and_then(|path| raw::copy_tree(CWD, &path, true).ok());
    tree.is_some_and(|tree| idmap(tree, user_namespace).is_ok())
}

/// A detached copy of the mount at `path` in another mount namespace, for [`Trees::mounts`].
pub async fn tree_in(namespace: Shared, path: &'static CStr) -> io::Result<Shared> {
    let copy = move || {
        // SAFETY: the thread ends here, so nothing else sees its root change.
        unsafe { raw::unshare(libc::CLONE_FS as u64) }?;
        raw::setns(&namespace, libc::CLONE_NEWNS as u64)?;
        Ok(raw::copy_tree(CWD, path, false)?.into())
    };
    super::on_own_thread("mounts", copy).await?
}

/// For [`Options::trees`](super::Options::trees).
pub fn mapped_trees(blueprint: &Blueprint) -> Result<Trees, Failure> {
    let own = || match blueprint.namespaces.get(&Namespace::User) {
        Some(Membership::Join(path)) => Ok(Arc::new(File::open(path)?.into())),
        _ => user_namespace(&blueprint.uid_map, &blueprint.gid_map),
    };
    let map = |path: &Path, [copy_below, map_below]: [bool; 2], namespace: io::Result<Shared>| {
        let namespace = namespace.map_err(cannot("open a user namespace"))?;
        let mapped = raw::copy_tree(CWD, &text(path)?, copy_below).and_then(|tree| {
            MountChange::idmap(&namespace)
                .apply(&tree, map_below)
                .map(|()| Arc::new(tree))
        });
        mapped.map_err(cannot(&format!(
            "map the ids of {path:?}, which its file system must support"
        )))
    };
    let mut trees = Trees::default();
    for (index, mount) in blueprint.mounts.iter().enumerate() {
        if let Source::Mapped {
            path,
            recursive,
            mapping,
        } = &mount.source
        {
            let namespace = match mapping.uid_map.is_empty() {
                true => own(),
                false => user_namespace(&mapping.uid_map, &mapping.gid_map),
            };
            trees.mounts.insert(
                index,
                map(path, [*recursive, mapping.recursive], namespace)?,
            );
        }
    }
    if let Root::Overlay(overlay) = &blueprint.base.root
        && overlay.idmapped
        && !blueprint.enters_user_namespace_last()
    {
        trees.layers = Some(map(&overlay.store, [false; 2], own())?);
    }
    Ok(trees)
}
