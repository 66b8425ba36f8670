//! Which of the host's ids a container's are.

use super::refusal;
pub use crate::files::Owner;
use crate::spec::{
    Failure, Spec,
    blueprint::{Blueprint, IdMap, Membership, Namespace},
};

/// For a `userns` without maps: just above the ranges that `useradd` and systemd hand out.
pub const DEFAULT_MAP: IdMap = IdMap {
    container: 0,
    host: 0x7000_0000,
    size: 65_536,
};

/// Who a default container's root is on the host: the id below that range.
pub const SHIFTED_ROOT: u32 = DEFAULT_MAP.host - 1;

/// The map of a default container, in which every id but root's is the host's. The kernel's own
/// files, such as those of `/proc`, then belong to nobody that the job can be.
pub fn shifted() -> Vec<IdMap> {
    let same = |first, size| IdMap {
        container: first,
        host: first,
        size,
    };
    vec![
        IdMap {
            container: 0,
            host: SHIFTED_ROOT,
            size: 1,
        },
        same(1, SHIFTED_ROOT - 1),
        same(SHIFTED_ROOT + 1, u32::MAX - SHIFTED_ROOT - 1),
    ]
}

impl Owner {
    pub fn of_this_process() -> Self {
        Self {
            uid: rustix::process::geteuid().as_raw(),
            gid: rustix::process::getegid().as_raw(),
        }
    }

    pub fn is_root(self) -> bool {
        self.uid == 0
    }
}

/// Gives the blueprint the user namespace that was asked for. A launcher that is not root always
/// needs one, and can map only its own ids, which become those of the process.
pub fn map(blueprint: &mut Blueprint, spec: &Spec, launcher: Owner) -> Result<(), Failure> {
    let asked = spec.userns.as_ref();
    let process = &blueprint.process;
    let single = |container, host| {
        vec![IdMap {
            container,
            host,
            size: 1,
        }]
    };
    let given = asked.filter(|asked| !asked.uid_map.is_empty());
    (blueprint.uid_map, blueprint.gid_map) = match given {
        Some(given) if given.gid_map.is_empty() => (given.uid_map.clone(), given.uid_map.clone()),
        Some(given) => (given.uid_map.clone(), given.gid_map.clone()),
        None if !launcher.is_root() => (
            single(process.uid, launcher.uid),
            single(process.gid, launcher.gid),
        ),
        None if asked.is_some() => (vec![DEFAULT_MAP], vec![DEFAULT_MAP]),
        None => return Ok(()),
    };
    let is_own = |map: &[IdMap], own| matches!(map, [only] if only.host == own && only.size == 1);
    let own = is_own(&blueprint.uid_map, launcher.uid) && is_own(&blueprint.gid_map, launcher.gid);
    if !launcher.is_root() && !own {
        return Err(refusal(
            "userns: only root can map ids other than its own; leave the maps out, or run as root",
        ));
    }
    blueprint
        .namespaces
        .insert(Namespace::User, Membership::New);
    Ok(())
}

/// Who the container's `uid` and `gid` are on the host.
pub fn owner(blueprint: &Blueprint, uid: u32, gid: u32) -> Result<Owner, Failure> {
    let mapped = |kind, map, id| {
        IdMap::to_host(map, id).ok_or_else(|| {
            refusal(format!(
                "userns: {kind} {id} is not in {kind}_map; map it, or choose another user"
            ))
        })
    };
    Ok(Owner {
        uid: mapped("uid", &blueprint.uid_map, uid)?,
        gid: mapped("gid", &blueprint.gid_map, gid)?,
    })
}

/// Drops the supplementary groups that the kernel would refuse.
pub fn keep_mapped_groups(blueprint: &mut Blueprint, launcher: Owner) {
    let map = &blueprint.gid_map;
    let groups = &mut blueprint.process.groups;
    groups.retain(|&gid| launcher.is_root() && IdMap::to_host(map, gid).is_some());
}
