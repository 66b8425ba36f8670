//! Sets the sysctls of the child's namespaces.

use rustix::{
    fs::{CWD, OFlags, PROC_SUPER_MAGIC, ResolveFlags, fstatfs},
    io::write,
};

use super::{resolve, root_source::open_directory};
use crate::{
    spawn::{
        Plan,
        context::Slot,
        plan::{Compiled, text},
        raw,
    },
    spec::blueprint::Blueprint,
};

/// The host's `/proc/sys`, if the blueprint has sysctls: a bundle need not mount one.
pub struct Sysctls(Option<Slot>);

impl Sysctls {
    pub fn open(plan: &mut Plan, blueprint: &Blueprint) -> Self {
        let slot = (!blueprint.sysctls.is_empty()).then(|| plan.slot());
        if let Some(slot) = slot {
            plan.step("open /proc/sys", move |context| {
                context.put(slot, open_directory(CWD, c"/proc/sys")?)
            });
        }
        Self(slot)
    }

    pub fn set(self, plan: &mut Plan, blueprint: &Blueprint) -> Compiled {
        let Self(Some(directory)) = self else {
            return Ok(());
        };
        for (name, value) in &blueprint.sysctls {
            let path = text(path_of(name))?;
            let value = value.clone();
            plan.step(format!("set the sysctl {name:?}"), move |context| {
                raw::write_file(context.get(directory), &path, value.as_bytes())
            });
        }
        Ok(())
    }
}

/// A slash stands for a dot in a name such as that of a VLAN. No name leads upward.
fn path_of(name: &str) -> String {
    let parts = name.split('.').map(|part| part.replace('/', "."));
    Vec::from_iter(parts.filter(|part| !["", ".."].contains(&part.as_str()))).join("/")
}

/// Lets any user listen on a low port and ping. The blueprint's sysctls must come after it.
///
/// It writes to the container's own `/proc`. In the host's, each network namespace leaves an entry
/// of the same name, and a look-up compares them all.
pub fn open_network(plan: &mut Plan, blueprint: &Blueprint, in_user_namespace: bool, root: Slot) {
    let own = blueprint.gid_map.first().filter(|_| in_user_namespace);
    let (first, count) = own.map_or((0, 1 << 31), |range| (range.container, range.size));
    let groups = format!("{first} {}", first.saturating_add(count - 1));
    let defaults = [
        (c"/proc/sys/net/ipv4/ip_unprivileged_port_start", "0".into()),
        (c"/proc/sys/net/ipv4/ping_group_range", groups),
    ];
    for (path, value) in defaults {
        plan.step("open the network", move |context| {
            let flags = OFlags::WRONLY | OFlags::NONBLOCK | OFlags::NOCTTY;
            // A mount of the spec may cover it, and inside another container it may be read-only.
            if let Ok(file) =
                resolve::open_with(context.get(root), path, flags, ResolveFlags::NO_SYMLINKS)
                && fstatfs(&file).is_ok_and(|filesystem| filesystem.f_type == PROC_SUPER_MAGIC)
            {
                let _ = write(file, value.as_bytes());
            }
            Ok(())
        });
    }
}
