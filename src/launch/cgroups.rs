//! Gives a container its cgroup.

use std::{path::Path, rc::Rc};

use super::{Acquired, Launcher, Observer, Resources, provision::Resolved};
use crate::{
    cgroup::{Cgroup, Controller, Handle, Mode},
    spec::{
        Failure, Recycled, Stage,
        blueprint::{Blueprint, Source},
        bundle::{CgroupView, mounts::CGROUP_HOME},
        capability, resources,
    },
};

/// Makes the cgroup that a bundle's `cgroupsPath` names. `record` comes first, and must keep the
/// handle: from then on, whatever is found there is the container's.
pub async fn create_at(
    handle: &Handle,
    limits: &resources::Resources,
    record: impl Future<Output = Result<(), Failure>>,
) -> Result<Cgroup, Failure> {
    handle.check_vacant().await?;
    let mut limits = limits.clone();
    // Only the host's root can set device rules, and anybody else gains no device by their lack.
    limits
        .devices
        .take_if(|_| !handle.parent().has(Controller::Devices) && !is_hosts_root());
    record.await?;
    handle.create(&limits).await
}

fn is_hosts_root() -> bool {
    let map = std::fs::read_to_string("/proc/self/uid_map").unwrap_or_default();
    rustix::process::geteuid().is_root() && map.split_whitespace().eq(["0", "0", "4294967295"])
}

impl Launcher {
    pub(super) async fn make_cgroup(
        &self,
        resolved: &mut Resolved,
        it: &Resources,
        observer: &impl Observer,
    ) -> Result<Rc<Cgroup>, Failure> {
        let mut limits = std::mem::take(&mut resolved.limits);
        resolved.options.fork = !limits.unified.is_empty() || it.is_in_bundle();
        let path = resolved
            .layout
            .bundle
            .as_ref()
            .and_then(|it| it.cgroups_path.as_ref());
        let pod = it.parent.get();
        if pod.is_some_and(|pod| path.is_some() || pod.inventory().cgroup_at.is_some()) {
            let message =
                "linux.cgroupsPath: a pod's cgroups are nested, so its bundles can name none";
            return Err(Failure::new(Stage::Isolating, message));
        }
        if let Some(path) = path {
            let handle = Handle::at(path.as_ref()).await?;
            let record = async {
                it.cgroup.set(handle.open());
                it.inventory.borrow_mut().cgroup_at = Some(handle.clone());
                observer.record().await
            };
            return Ok(it.cgroup.set(create_at(&handle, &limits, record).await?));
        }
        limits
            .devices
            .take_if(|_| !self.cgroups().has(Controller::Devices) && !is_hosts_root());
        let cgroup = it.cgroup.set(match pod.and_then(|pod| pod.cgroup()) {
            Some(pod) => self.cgroups.reserve_within(&pod, limits)?,
            None => {
                let reusable =
                    !it.is_unrecyclable.get() && !may_change_cgroup(&resolved.layout.blueprint);
                self.cgroups.reserve(limits, reusable)
            }
        });
        cgroup.create().await?;
        // Until it is recorded, a recovery destroys it as a stray.
        it.inventory.borrow_mut().cgroup = Some(cgroup.lease());
        if cgroup.recycled() {
            observer.acquired(Acquired::Recycled(Recycled::Cgroup));
        }
        Ok(cgroup)
    }
}

fn may_change_cgroup(blueprint: &Blueprint) -> bool {
    const SPOILING: u64 = capability::known(&["SYS_ADMIN", "BPF", "DAC_READ_SEARCH"]);
    let writable_view = blueprint.mounts.iter().any(|mount| {
        let is_view = match &mount.source {
            Source::Filesystem { kind, .. } => kind.starts_with("cgroup"),
            Source::Bind { path, .. } => {
                let cgroupfs = Path::new(CGROUP_HOME);
                path.starts_with(cgroupfs) || cgroupfs.starts_with(path)
            }
            _ => false,
        };
        let set = mount.attributes.set | mount.recursive_attributes.set;
        is_view && set & libc::MOUNT_ATTR_RDONLY == 0
    });
    blueprint.process.attainable_capabilities() & SPOILING != 0 || writable_view
}

pub(super) async fn view(cgroup: &Cgroup) -> CgroupView {
    let name = |mount: &Path| mount.file_name().unwrap_or_default().display().to_string();
    let mut directories = cgroup.directories().into_iter();
    match cgroup.mode() {
        Mode::V1 | Mode::Hybrid => CgroupView::Hierarchies {
            are_at_home: (directories.as_slice().iter())
                .all(|(mount, _)| mount.parent() == Some(CGROUP_HOME.as_ref())),
            own: directories.map(|(mount, own)| (name(mount), own)).collect(),
            cpuset: cgroup.inherited_cpuset().await,
        },
        _ => (directories.next()).map_or(CgroupView::Host, |(_, own)| CgroupView::Unified(own)),
    }
}
