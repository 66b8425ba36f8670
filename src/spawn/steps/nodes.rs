//! Device nodes, and the usual links in `/dev`.

use std::{ffi::CStr, os::fd::AsFd};

use rustix::{
    fs::{AtFlags, CWD, FileType, Gid, Uid, chownat, makedev, mkdirat, mknodat, symlinkat},
    io::Errno,
};

use super::{
    resolve::{self, Kind},
    root::split,
};
use crate::{
    spawn::{
        Plan,
        context::Slot,
        plan::{Compiled, text},
        raw,
    },
    spec::blueprint::{Blueprint, Node},
};

const LINKS: [(&CStr, &CStr); 5] = [
    (c"fd", c"/proc/self/fd"),
    (c"stdin", c"/proc/self/fd/0"),
    (c"stdout", c"/proc/self/fd/1"),
    (c"stderr", c"/proc/self/fd/2"),
    (c"ptmx", c"pts/ptmx"),
];

/// Each node, with the slot of the host's own if that is bound instead.
#[derive(Default)]
pub struct Nodes<'a>(Vec<(&'a Node, Option<Slot>)>);

impl<'a> Nodes<'a> {
    pub fn gather(plan: &mut Plan, nodes: &'a [Node], user_namespace: bool) -> Compiled<Self> {
        let mut gathered = Vec::with_capacity(nodes.len());
        for node in nodes {
            let kind = FileType::from_raw_mode(node.mode);
            let is_device = matches!(kind, FileType::CharacterDevice | FileType::BlockDevice);
            let slot = (user_namespace && is_device).then(|| plan.slot());
            if let Some(slot) = slot {
                let path = text(&node.host_path)?;
                plan.step(format!("bind {:?}", node.host_path), move |context| {
                    context.put(slot, raw::copy_tree(CWD, &path, false)?)
                });
            }
            gathered.push((node, slot));
        }
        Ok(Self(gathered))
    }

    pub fn make(self, plan: &mut Plan, blueprint: &Blueprint, root: Slot) -> Compiled {
        if self.0.is_empty() {
            return Ok(());
        }
        let dev = plan.slot();
        plan.step("make /dev", move |context| {
            let directory = resolve::open_or_make(context.get(root), c"/dev", Kind::Directory)?;
            context.put(dev, directory)
        });
        for (node, bound) in self.0 {
            let what = format!("make the device {:?}", node.path);
            let Some(tree) = bound else {
                let owned = node.uid != 0 || node.gid != 0;
                let owner = owned.then(|| blueprint.ids_while_mounting(node.uid, node.gid));
                make_node(plan, what, node, owner, [root, dev])?;
                continue;
            };
            let path = text(&node.path)?;
            plan.step(what, move |context| {
                let target = resolve::open_or_make(context.get(root), &path, Kind::File)?;
                raw::attach(context.get(tree), target, c"")
            });
        }
        plan.step("make the links in /dev", move |context| {
            let dev = context.get(dev);
            let link = |(name, to)| raw::allowing(Errno::EXIST, symlinkat(to, dev, name));
            LINKS.into_iter().try_for_each(link)
        });
        Ok(())
    }
}

fn make_node(
    plan: &mut Plan,
    what: String,
    node: &Node,
    owner: Option<(u32, u32)>,
    [root, dev]: [Slot; 2],
) -> Compiled {
    let (directory, name) = split(&node.path)?;
    let mode = node.mode;
    let number = makedev(node.major, node.minor);

    plan.step(what, move |context| {
        let open = || resolve::open_or_make(context.get(root), &directory, Kind::Directory);
        let elsewhere = (&*directory != c"/dev").then(open).transpose()?;
        let directory = elsewhere.as_ref().map_or(context.get(dev), AsFd::as_fd);
        let made = match FileType::from_raw_mode(mode) {
            FileType::Directory => mkdirat(directory, &name, mode.into()),
            kind => mknodat(directory, &name, kind, mode.into(), number),
        };
        match (made, owner) {
            (Ok(()), Some((uid, gid))) => {
                let uid = Uid::from_raw_unchecked(uid);
                let gid = Gid::from_raw_unchecked(gid);
                let flags = AtFlags::SYMLINK_NOFOLLOW;
                chownat(directory, &name, Some(uid), Some(gid), flags)
            }
            (made, _) => raw::allowing(Errno::EXIST, made),
        }
    });
    Ok(())
}
