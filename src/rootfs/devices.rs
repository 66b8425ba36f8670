//! The devices of a container beyond the standard ones: their nodes, and its cgroup's rules for them.

use std::{
    fs::{self, Metadata},
    os::unix::fs::{FileTypeExt, MetadataExt},
    path::Path,
};

use super::{Layout, cdi, failure, refusal};
use crate::spec::{
    Failure, Spec,
    blueprint::Node,
    capability,
    resources::{DeviceKind, DeviceRule},
};

/// In `/dev`: what a container has of its own.
const NOT_THE_HOSTS: [&str; 6] = ["console", "fd", "mqueue", "ptmx", "pts", "shm"];

pub fn add(layout: &mut Layout, spec: &Spec) -> Result<(), Failure> {
    let rules = &mut layout.device_rules;
    rules.extend(spec.device_rules.iter().map(|access| access.0));
    let held = layout.blueprint.process.attainable_capabilities();
    if spec.privileged {
        rules.push(DeviceRule::EVERYTHING);
        add_all_below("/dev".as_ref(), &mut layout.blueprint.base.nodes);
    } else if spec.bundle.is_none() && held & capability::known(&["MKNOD"]) != 0 {
        rules.push(DeviceRule::ANY_MKNOD);
    }
    let mut names = Vec::new();
    for asked in &spec.devices {
        match asked.cdi_name() {
            Some(name) => names.push(name),
            None => {
                let target = asked.target.as_ref().unwrap_or(&asked.source);
                let node = node_like(&asked.source, target)?;
                grant(layout, node, asked.permissions.as_deref());
            }
        }
    }
    cdi::add(layout, &names)
}

/// Adds the node, with some of the permissions `rwm` or all.
pub fn grant(layout: &mut Layout, node: Node, permissions: Option<&str>) {
    let allows = |letter| permissions.is_none_or(|some| some.contains(letter));
    let kind = match node.mode & libc::S_IFMT {
        libc::S_IFCHR => Some(DeviceKind::Char),
        libc::S_IFBLK => Some(DeviceKind::Block),
        _ => None,
    };
    layout.device_rules.extend(kind.map(|kind| DeviceRule {
        allow: true,
        kind: Some(kind),
        major: Some(node.major),
        minor: Some(node.minor),
        read: allows('r'),
        write: allows('w'),
        // The child makes the node from within its cgroup. The job would also need `CAP_MKNOD`.
        mknod: true,
    }));
    let nodes = &mut layout.blueprint.base.nodes;
    nodes.retain(|other| other.path != node.path);
    nodes.push(node);
}

/// A node at `target` for the host's device `source`.
pub fn node_like(source: &Path, target: &Path) -> Result<Node, Failure> {
    let found = fs::metadata(source)
        .map_err(|error| failure(format!("cannot use the device {source:?}"), error))?;
    node(source, target, &found)
        .ok_or_else(|| refusal(format!("{source:?} is not a device: mount it instead")))
}

fn node(source: &Path, target: &Path, found: &Metadata) -> Option<Node> {
    let kind = found.file_type();
    (kind.is_char_device() || kind.is_block_device()).then(|| Node {
        path: target.into(),
        host_path: source.into(),
        mode: found.mode(),
        major: rustix::fs::major(found.rdev()),
        minor: rustix::fs::minor(found.rdev()),
        uid: found.uid(),
        gid: found.gid(),
    })
}

/// Devices come and go, so what cannot be read is left out.
fn add_all_below(folder: &Path, nodes: &mut Vec<Node>) {
    for entry in fs::read_dir(folder).into_iter().flatten().flatten() {
        let path = entry.path();
        let is_own = NOT_THE_HOSTS.iter().any(|name| entry.file_name() == *name)
            || nodes.iter().any(|own| own.path == path);
        match entry.metadata() {
            Ok(found) if !is_own && found.is_dir() => add_all_below(&path, nodes),
            Ok(found) if !is_own => nodes.extend(node(&path, &path, &found)),
            _ => {}
        }
    }
}
