//! What builds leave for later builds: the outcome of each step, and the folders of cache mounts.
//!
//! `steps/KEY` is a link whose text is the [`Outcome`] of the step with that key, and whose time says
//! when it was last used. It keeps the step's layer in the store.

use std::{
    fs::{self, File},
    os::unix::fs::symlink,
    path::{Path, PathBuf},
    time::{Duration, SystemTime},
};

use rustix::fs::{AtFlags, CWD, utimensat};

use super::{
    content::StoredLayer,
    layers::chain,
    layout::{Layout, Scratch, entries, existing, remove_file},
};
use crate::{
    files::{
        error::{Context, Result},
        lock,
    },
    spec::{Digest, Timestamp},
    sys::clock::TOUCHED,
};

/// A step that no build has used for so long goes at the next prune of images.
const MAX_UNUSED: Duration = Duration::from_secs(30 * 24 * 3600);

/// What a step has come to.
#[derive(Clone, Copy, Debug)]
pub struct Outcome {
    /// `None` if it has changed no file.
    pub layer: Option<StoredLayer>,
    pub time: Timestamp,
}

/// A step or a cache mount.
pub struct CacheEntry {
    pub key: String,
    pub is_mount: bool,
    pub size_bytes: u64,
    pub last_used: Timestamp,
}

impl CacheEntry {
    /// In BuildKit's words.
    pub fn kind(&self) -> &'static str {
        if self.is_mount {
            "exec.cachemount"
        } else {
            "regular"
        }
    }
}

/// `TIME [CHAIN_ID DIFF_ID]`
fn read_step(path: &Path) -> Option<(Timestamp, Option<(Digest, Digest)>)> {
    let text = fs::read_link(path).ok()?;
    match Vec::from_iter(text.to_str()?.split(' '))[..] {
        [time] => Some((time.parse().ok()?, None)),
        [time, chain_id, diff_id] => Some((
            time.parse().ok()?,
            Some((chain_id.parse().ok()?, diff_id.parse().ok()?)),
        )),
        _ => None,
    }
}

fn last_used(path: &Path) -> Timestamp {
    let modified = path.symlink_metadata().and_then(|found| found.modified());
    Timestamp(modified.unwrap_or(SystemTime::UNIX_EPOCH))
}

pub(super) fn mark_used(path: &Path) {
    let _ = utimensat(CWD, path, &TOUCHED, AtFlags::SYMLINK_NOFOLLOW);
}

impl Layout {
    /// `None` unless the step is known, and its layer is whole and lies on `below`.
    pub fn find_step(&self, key: Digest, below: Option<Digest>) -> Result<Option<Outcome>> {
        let path = self.steps.join(key.hex());
        let layer = match read_step(&path) {
            None => return Ok(None),
            Some((time, None)) => Some(Outcome { layer: None, time }),
            Some((time, Some((chain_id, diff_id)))) => (self.find_layer(chain_id)?)
                .filter(|_| chain(below, diff_id) == chain_id)
                .map(|layer| Outcome {
                    layer: Some(StoredLayer::new(layer, diff_id)),
                    time,
                }),
        };
        mark_used(&path);
        Ok(layer)
    }

    /// The caller has the claim on `key`.
    pub fn add_step(&self, key: Digest, Outcome { layer, time }: Outcome) -> Result<()> {
        let path = self.steps.join(key.hex());
        let layer = layer.map(|it| format!(" {} {}", it.chain_id.hex(), it.diff_id.hex()));
        remove_file(&path)?;
        symlink(format!("{time}{}", layer.unwrap_or_default()), &path).cannot("write", &path)
    }

    /// The directories of the layers that steps keep. Steps that are too old go.
    pub fn cached_layers(&self) -> Result<Vec<PathBuf>> {
        let mut layers = Vec::new();
        for path in entries(&self.steps)? {
            if Timestamp::now().since(last_used(&path)) > MAX_UNUSED {
                remove_file(&path)?;
            } else if let Some((_, Some((chain_id, _)))) = read_step(&path) {
                layers.push(self.layer(chain_id));
            }
        }
        Ok(layers)
    }

    pub fn has_build_cache(&self) -> bool {
        let has_any = |folder| fs::read_dir(folder).is_ok_and(|mut all| all.next().is_some());
        has_any(&self.steps) || has_any(&self.caches)
    }

    pub fn build_cache(&self) -> Result<Vec<CacheEntry>> {
        let entry = |path: &Path, is_mount, size_bytes| CacheEntry {
            key: path
                .file_name()
                .unwrap_or_default()
                .to_string_lossy()
                .into(),
            is_mount,
            size_bytes,
            last_used: last_used(path),
        };
        let mut all = Vec::new();
        for path in entries(&self.steps)? {
            let layer = read_step(&path).and_then(|(_, layer)| layer);
            let layer = layer
                .map(|(chain_id, _)| self.find_layer(chain_id))
                .transpose()?;
            all.push(entry(
                &path,
                false,
                layer.flatten().map_or(0, |it| it.size_bytes),
            ));
        }
        all.extend(
            entries(&self.caches)?
                .iter()
                .map(|path| entry(path, true, crate::rootfs::tree_usage(path))),
        );
        Ok(all)
    }

    /// Removes what was last used before `until`, but no mount that a build has. The files of mounts
    /// go to `trash`, and the layers wait for a prune.
    pub fn drop_build_cache(&self, until: Timestamp, trash: &Scratch) -> Result<Vec<CacheEntry>> {
        let mut dropped = Vec::new();
        for entry in self
            .build_cache()?
            .into_iter()
            .filter(|entry| entry.last_used <= until)
        {
            let is_gone = match entry.is_mount {
                true => throw_away_unless_used(&self.caches.join(&entry.key), trash)?,
                false => remove_file(&self.steps.join(&entry.key))?,
            };
            dropped.extend(is_gone.then_some(entry));
        }
        Ok(dropped)
    }
}

fn throw_away_unless_used(path: &Path, trash: &Scratch) -> Result<bool> {
    let Some(folder) = existing(File::open(path)).cannot("open", path)? else {
        return Ok(false);
    };
    let is_free = lock::taken(folder.try_lock(), path)?;
    if is_free {
        existing(fs::rename(path, trash.directory()?)).cannot("remove", path)?;
    }
    Ok(is_free)
}
