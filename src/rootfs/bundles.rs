//! Bundles that were read before, kept for as long as their `config.json` stays the same.

use std::{
    cell::RefCell,
    collections::HashMap,
    fs,
    os::unix::fs::MetadataExt,
    path::{Path, PathBuf},
    time::{Duration, SystemTime},
};

use super::refusal;
use crate::{
    spawn::seccomp,
    spec::{Failure, SpecError, blueprint::Blueprint, bundle::Bundle, resources::Resources},
};

const MAX_CACHED: usize = 64;
/// File times move in ticks, so a file this new can change again and keep its stamp.
const TICK: Duration = Duration::from_millis(20);

/// The device, inode and change time of a `config.json`.
type Stamp = (u64, u64, Duration);
type Loaded = (Blueprint, Resources);

#[derive(Default)]
pub struct Bundles(RefCell<HashMap<PathBuf, (Stamp, Loaded)>>);

impl Bundles {
    pub fn load(&self, path: &Path) -> Result<Loaded, Failure> {
        let stamp = stamp(path);
        let mut cache = self.0.borrow_mut();
        if let Some((_, loaded)) = cache.get(path).filter(|(old, _)| Some(*old) == stamp) {
            return Ok(loaded.clone());
        }
        let settled = stamp.filter(|&(_, _, changed)| {
            let age = (SystemTime::UNIX_EPOCH + changed).elapsed();
            age.is_ok_and(|age| age > TICK)
        });
        let loaded = read(path).map_err(|error| refusal(error.0))?;
        if let Some(stamp) = settled {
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

fn read(path: &Path) -> Result<Loaded, SpecError> {
    let mut bundle = Bundle::load(path)?;
    bundle.check_for_engine()?;
    for warning in &bundle.warnings {
        tracing::warn!("{path:?}: {warning}");
    }
    let process = &mut bundle.blueprint.process;
    if let Some(profile) = &bundle.seccomp {
        process.seccomp = Some(seccomp::compile(profile, process.capabilities.bounding)?.into());
    }
    Ok((bundle.blueprint, bundle.resources))
}
