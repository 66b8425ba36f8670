//! Binds that show their files under other ids. They take the host's privileges, so the parent
//! makes them and the child only attaches them.

use std::{
    collections::BTreeMap,
    fs::File,
    os::fd::{AsRawFd, OwnedFd},
    path::Path,
};

use rustix::{
    fs::CWD,
    mount::{OpenTreeFlags, open_tree},
};

use super::{Parked, Shared, plan::cannot, raw::MountChange};
use crate::spec::{
    Failure,
    blueprint::{Blueprint, Mapping, Membership, Namespace, Source},
};

/// For [`Options::trees`](super::Options::trees).
pub async fn mapped_trees(blueprint: &Blueprint) -> Result<BTreeMap<usize, Shared>, Failure> {
    let mut trees = BTreeMap::new();
    for (index, mount) in blueprint.mounts.iter().enumerate() {
        if let Source::Mapped {
            path,
            recursive,
            mapping,
        } = &mount.source
        {
            let namespace = user_namespace(blueprint, mapping).await?;
            let tree = map(path, *recursive, mapping, &namespace);
            let what = format!("map the ids of {path:?}, which its file system must support");
            trees.insert(index, tree.map_err(cannot(&what))?.into());
        }
    }
    Ok(trees)
}

async fn user_namespace(blueprint: &Blueprint, mapping: &Mapping) -> Result<File, Failure> {
    let open = |path: &Path| File::open(path).map_err(cannot("open a user namespace"));
    let (uid_map, gid_map) = match blueprint.namespaces.get(&Namespace::User) {
        _ if !mapping.uid_map.is_empty() => (&mapping.uid_map, &mapping.gid_map),
        Some(Membership::Join(path)) => return open(path),
        _ => (&blueprint.uid_map, &blueprint.gid_map),
    };
    let holder = Blueprint {
        namespaces: [(Namespace::User, Membership::New)].into(),
        uid_map: uid_map.clone(),
        gid_map: gid_map.clone(),
        ..Blueprint::default()
    };
    let holder = Parked::new(&holder).await?;
    open(format!("/proc/{}/ns/user", holder.pid()).as_ref())
}

fn map(
    path: &Path,
    recursive: bool,
    mapping: &Mapping,
    namespace: &File,
) -> rustix::io::Result<OwnedFd> {
    let mut flags = OpenTreeFlags::OPEN_TREE_CLONE | OpenTreeFlags::OPEN_TREE_CLOEXEC;
    flags.set(OpenTreeFlags::AT_RECURSIVE, recursive);
    let tree = open_tree(CWD, path, flags)?;
    let change = MountChange {
        set: libc::MOUNT_ATTR_IDMAP,
        user_namespace: namespace.as_raw_fd() as u64,
        ..MountChange::default()
    };
    change.apply(&tree, mapping.recursive).map(|()| tree)
}
