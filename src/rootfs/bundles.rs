//! Bundles that were read before, kept for as long as their `config.json` stays the same.

use std::{
    collections::HashMap,
    fs,
    os::unix::fs::MetadataExt,
    path::{Path, PathBuf},
    sync::{Arc, Mutex},
    time::{Duration, SystemTime},
};

use super::{locked, refusal};
use crate::{
    spawn::seccomp,
    spec::{
        Failure, SpecError,
        blueprint::{Blueprint, Mount, Namespace, Node, Process, Source},
        bundle::Bundle,
        capability,
    },
};

const MAX_CACHED: usize = 64;
/// File times move in ticks, so a file this new can change again and keep its stamp.
const TICK: Duration = Duration::from_millis(20);

/// The device, inode and change time of a `config.json`.
type Stamp = (u64, u64, Duration);
#[derive(Default)]
pub struct Bundles(Mutex<HashMap<PathBuf, (Stamp, Arc<Bundle>)>>);

impl Bundles {
    /// It comes [complete](complete_bundle).
    pub fn load(&self, path: &Path) -> Result<Arc<Bundle>, Failure> {
        let stamp = stamp(path);
        if let Some((_, loaded)) = locked(&self.0)
            .get(path)
            .filter(|(old, _)| Some(*old) == stamp)
        {
            return Ok(loaded.clone());
        }
        let settled = stamp.filter(|&(_, _, changed)| {
            let age = (SystemTime::UNIX_EPOCH + changed).elapsed();
            age.is_ok_and(|age| age > TICK)
        });
        let mut loaded = Bundle::load(path)
            .and_then(complete_bundle)
            .map_err(refusal)?;
        for warning in &loaded.warnings {
            tracing::warn!("{path:?}: {warning}");
        }
        put_dev_in_base(&mut loaded.blueprint);
        let loaded = Arc::new(loaded);
        if let Some(stamp) = settled {
            let mut cache = locked(&self.0);
            if cache.len() >= MAX_CACHED {
                cache.clear();
            }
            cache.insert(path.into(), (stamp, loaded.clone()));
        }
        Ok(loaded)
    }
}

fn stamp(path: &Path) -> Option<Stamp> {
    let file = fs::metadata(path.join("config.json")).ok()?;
    let changed = Duration::new(file.ctime().try_into().ok()?, file.ctime_nsec() as u32);
    Some((file.dev(), file.ino(), changed))
}

/// Adds to a bundle's blueprint what follows from the rest of it.
pub fn complete_bundle(mut bundle: Bundle) -> Result<Bundle, SpecError> {
    let mut process = std::mem::take(&mut bundle.blueprint.process);
    let warning = confine(&mut process, &bundle)?;
    bundle.warnings.extend(warning);
    bundle.blueprint.process = process;
    Ok(bundle)
}

/// Gives a process of this bundle's container its seccomp filter. Returns a warning if it asks for
/// capabilities that it cannot get.
pub fn confine(process: &mut Process, bundle: &Bundle) -> Result<Option<String>, SpecError> {
    let sets = process.capabilities;
    if let Some(profile) = &bundle.seccomp {
        process.seccomp = Some(seccomp::compile(profile, sets.bounding)?.into());
    }
    let own = rustix::thread::capabilities(None).ok();
    let own = own.filter(|_| !bundle.blueprint.namespaces.contains_key(&Namespace::User));
    let lacking = own.map_or(0, |own| {
        (sets.bounding | sets.permitted) & !own.permitted.bits()
    });
    Ok((lacking != 0).then(|| capability::ignored(capability::names(lacking))))
}

/// The usual `/dev` is tied to no namespace. It moves ahead of the other mounts only where their
/// order makes no difference.
fn put_dev_in_base(blueprint: &mut Blueprint) {
    let dev = Path::new("/dev");
    let is = |mount: &Mount, wanted: &str| {
        matches!(&mount.source, Source::Filesystem { kind, options, .. }
        if kind == wanted && options.iter().all(|option| option != crate::spec::blueprint::COPY_UP))
    };
    let is_plain = |mount: &Mount| {
        mount.propagation.is_none() && mount.attributes.set & libc::MOUNT_ATTR_RDONLY == 0
    };
    let usual = [
        ("/dev", "tmpfs"),
        ("/dev/pts", "devpts"),
        ("/dev/shm", "tmpfs"),
        ("/dev/mqueue", "mqueue"),
    ];
    let mut near = blueprint
        .mounts
        .iter()
        .filter(|mount| mount.target.starts_with(dev) || dev.starts_with(&mount.target));
    let mut expected = usual.iter();
    let starts_with_dev = near.clone().next().is_some_and(|first| first.target == dev);
    let is_usual = near.all(|mount| {
        is_plain(mount)
            && expected.any(|(target, kind)| mount.target == Path::new(target) && is(mount, kind))
    });
    if !starts_with_dev
        || !is_usual
        || blueprint
            .base
            .nodes
            .iter()
            .any(|node| node.path.parent() != Some(dev))
    {
        return;
    }
    let early = blueprint.mounts.extract_if(.., |mount| {
        mount.target.starts_with(dev) && !is(mount, "mqueue")
    });
    blueprint.base.mounts = early.collect();
    let late = blueprint
        .mounts
        .iter()
        .filter(|mount| mount.target.starts_with(dev));
    (blueprint.base.nodes).extend(late.map(|mount| Node::directory(&mount.target)));
}
