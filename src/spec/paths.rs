//! The host paths in a spec, which another process will open from another directory.

use std::{
    collections::BTreeMap,
    path::{Path, PathBuf},
};

use super::{CollectInto, Fetch, Limits, MountFrom, Spec, Stdin};

/// A final slash stays. So does an empty path, to be refused instead of becoming `base`.
fn resolve(base: &Path, path: &mut PathBuf) {
    if path.is_relative() && !path.as_os_str().is_empty() {
        *path = std::path::absolute(base.join(&path)).unwrap_or_default();
    }
}

fn resolve_keys<T>(base: &Path, rates: &mut Option<BTreeMap<PathBuf, T>>) {
    let Some(rates) = rates else { return };
    for (mut device, rate) in std::mem::take(rates) {
        resolve(base, &mut device);
        rates.insert(device, rate);
    }
}

impl Fetch {
    /// Its `url`, if that is a plain path.
    pub(super) fn host_path(&self) -> Option<&Path> {
        (!self.url.contains("://")).then(|| Path::new(&self.url))
    }
}

impl Limits {
    pub fn make_absolute(&mut self, base: &Path) {
        resolve_keys(base, &mut self.device_weights);
        resolve_keys(base, &mut self.device_read_bps);
        resolve_keys(base, &mut self.device_write_bps);
        resolve_keys(base, &mut self.device_read_iops);
        resolve_keys(base, &mut self.device_write_iops);
    }
}

impl Spec {
    /// The paths in the container on which it has a mount or a tmpfs.
    pub fn mount_targets(&self) -> impl Iterator<Item = &PathBuf> + Clone {
        let targets = self.mounts.iter().map(|mount| &mount.target);
        targets.chain(self.tmpfs.iter().map(|tmpfs| &tmpfs.target))
    }

    /// The paths of the host that are read to make its blueprint.
    pub fn host_paths(&self) -> impl Iterator<Item = &PathBuf> {
        let profile = self
            .seccomp
            .iter()
            .filter(|path| path.as_os_str() != Self::UNCONFINED);
        let binds = self
            .mounts
            .iter()
            .filter(|mount| mount.from == MountFrom::Host);
        let nodes = (self.devices.iter()).filter(|device| device.cdi_name().is_none());
        self.rootfs
            .iter()
            .chain(&self.bundle)
            .chain(profile)
            .chain(binds.map(|mount| &mount.source))
            .chain(nodes.map(|device| &device.source))
    }

    /// Takes each relative host path as starting from `base`.
    pub fn make_absolute(&mut self, base: &Path) {
        let profile = self.seccomp.iter_mut();
        let mounts = self.mounts.iter_mut();
        let nodes = (self.devices.iter_mut()).filter(|device| device.cdi_name().is_none());
        let paths =
            (self.rootfs.iter_mut().chain(&mut self.bundle))
                .chain(profile.filter(|path| path.as_os_str() != Self::UNCONFINED))
                .chain(mounts.filter_map(|mount| {
                    (mount.from == MountFrom::Host).then_some(&mut mount.source)
                }))
                .chain(nodes.map(|device| &mut device.source))
                .chain(
                    self.collect
                        .iter_mut()
                        .filter_map(|collect| match &mut collect.into {
                            CollectInto::Host(path) => Some(path),
                            CollectInto::Status(_) => None,
                        }),
                );
        paths.for_each(|path| resolve(base, path));
        if let Some(Stdin::Path(path)) = &mut self.stdin {
            resolve(base, path);
        }
        for fetch in &mut self.fetch {
            if let Some(mut path) = fetch.host_path().map(PathBuf::from) {
                resolve(base, &mut path);
                fetch.url = path.to_string_lossy().into();
            }
        }
        self.limits.make_absolute(base);
    }
}
