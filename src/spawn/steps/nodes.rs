//! Device nodes, and the usual links in `/dev`.

use std::{ffi::CStr, os::fd::AsFd};

use rustix::{
    fs::{AtFlags, FileType, Gid, Mode, OFlags, Uid, chownat, makedev, mknodat, open, symlinkat},
    io::Errno,
};

use super::{
    mounts,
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
    spec::blueprint::Node,
};

const LINKS: [(&CStr, &CStr); 5] = [
    (c"fd", c"/proc/self/fd"),
    (c"stdin", c"/proc/self/fd/0"),
    (c"stdout", c"/proc/self/fd/1"),
    (c"stderr", c"/proc/self/fd/2"),
    (c"ptmx", c"pts/ptmx"),
];

/// Each node, with the slot of the host's own if that is bound instead.
pub struct Nodes<'a>(Vec<(&'a Node, Option<Slot>)>);

impl<'a> Nodes<'a> {
    pub fn gather(plan: &mut Plan, nodes: &'a [Node], user_namespace: bool) -> Compiled<Self> {
        let mut gathered = Vec::with_capacity(nodes.len());
        for node in nodes {
            let is_device = FileType::from_raw_mode(node.mode) != FileType::Fifo;
            let slot = (user_namespace && is_device).then(|| plan.slot());
            if let Some(slot) = slot {
                let path = text(&node.host_path)?;
                plan.step(format!("bind {:?}", node.host_path), move |context| {
                    let device = open(&path, OFlags::PATH | OFlags::CLOEXEC, Mode::empty())?;
                    context.put(slot, mounts::copy_tree(device, false)?)
                });
            }
            gathered.push((node, slot));
        }
        Ok(Self(gathered))
    }

    pub fn make(self, plan: &mut Plan, root: Slot) -> Compiled {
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
                make_node(plan, what, node, root, dev)?;
                continue;
            };
            let path = text(&node.path)?;
            plan.step(what, move |context| {
                let target = resolve::open_or_make(context.get(root), &path, Kind::File)?;
                mounts::attach(context.get(tree), target)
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

fn make_node(plan: &mut Plan, what: String, node: &Node, root: Slot, dev: Slot) -> Compiled {
    let (directory, name) = split(&node.path)?;
    let (mode, number) = (node.mode, makedev(node.major, node.minor));
    let owner = (node.uid != 0 || node.gid != 0).then_some((node.uid, node.gid));
    plan.step(what, move |context| {
        let open = || resolve::open_or_make(context.get(root), &directory, Kind::Directory);
        let elsewhere = (&*directory != c"/dev").then(open).transpose()?;
        let directory = elsewhere.as_ref().map_or(context.get(dev), AsFd::as_fd);
        let kind = FileType::from_raw_mode(mode);
        match (mknodat(directory, &name, kind, mode.into(), number), owner) {
            (Ok(()), Some((uid, gid))) => {
                let (uid, gid) = (Uid::from_raw_unchecked(uid), Gid::from_raw_unchecked(gid));
                let flags = AtFlags::SYMLINK_NOFOLLOW;
                chownat(directory, &name, Some(uid), Some(gid), flags)
            }
            (made, _) => raw::allowing(Errno::EXIST, made),
        }
    });
    Ok(())
}
