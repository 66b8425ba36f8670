//! Gives a container its cgroup.

use std::{
    path::{Path, PathBuf},
    rc::Rc,
};

use super::{Acquired, Launcher, Observer, Provisioned, Resources};
use crate::{
    cgroup::{Cgroup, Controller, Handle, Lease, Mode},
    spec::{
        Failure, Recycled, Stage,
        blueprint::Process,
        bundle::{CgroupView, mounts::CGROUP_HOME},
        resources,
    },
};

/// A container's cgroup, and the process that is to start in it.
pub(super) struct Isolation {
    pub cgroup: Rc<Cgroup>,
    pub whereabouts: Whereabouts,
    /// `None` if the journal has lost it.
    pub process: Option<Rc<Process>>,
    /// See [`Inventory::writes_start_note`](super::Inventory::writes_start_note).
    pub writes_start_note: bool,
}

/// How a recovery finds a cgroup.
pub(super) enum Whereabouts {
    /// It is still being made, and a recovery destroys it as a stray.
    Unrecorded,
    Leased(Lease),
    /// Where `cgroup_parent` or a bundle's `cgroupsPath` has put it.
    At(Handle),
}

impl Resources {
    pub fn cgroup(&self) -> Option<Rc<Cgroup>> {
        Some(self.isolation.get()?.cgroup.clone())
    }

    /// Its first process as the blueprint describes it.
    pub fn process(&self) -> Option<Rc<Process>> {
        self.isolation.get()?.process.clone()
    }

    /// Reaches the processes that the death of the first one does not.
    pub async fn kill_the_rest(&self) -> Result<(), Failure> {
        match self.cgroup() {
            Some(cgroup) => cgroup.kill().await,
            None => Ok(()),
        }
    }

    pub async fn release_cgroup(&self) -> Result<(), Failure> {
        match self.cgroup() {
            Some(cgroup) => cgroup.release().await,
            None => Ok(()),
        }
    }
}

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
        provisioned: &mut Provisioned,
        resources: &Resources,
        observer: &impl Observer,
    ) -> Result<Rc<Cgroup>, Failure> {
        let Provisioned {
            layout,
            limits,
            options,
            ..
        } = provisioned;
        let mut limits = std::mem::take(limits);
        options.fork = !limits.unified.is_empty() || resources.is_in_bundle();
        let process = Rc::new(layout.blueprint.process.clone());
        let hold = |cgroup: Rc<Cgroup>, whereabouts| {
            resources.isolation.set(Isolation {
                cgroup: cgroup.clone(),
                whereabouts,
                process: Some(process.clone()),
                writes_start_note: !resources.spec.has_init(),
            });
            cgroup
        };
        let of_bundle = (layout.bundle.as_ref()).and_then(|bundle| bundle.cgroups_path.as_ref());
        let below = |parent| Path::new("/").join(parent).join(resources.id.as_str());
        let of_spec = || resources.spec.cgroup_parent.as_ref().map(below);
        let path = of_bundle.map(PathBuf::from).or_else(of_spec);
        let pod = resources
            .parent
            .get()
            .and_then(|parent| parent.isolation.get());
        if pod
            .as_ref()
            .is_some_and(|pod| path.is_some() || matches!(pod.whereabouts, Whereabouts::At(_)))
        {
            let message =
                "linux.cgroupsPath: a pod's cgroups are nested, so its bundles can name none";
            return Err(Failure::new(Stage::Isolating, message));
        }
        if let Some(path) = path {
            let handle = Handle::at(&path).await?;
            let record = async {
                hold(handle.open().into(), Whereabouts::At(handle.clone()));
                observer.record().await
            };
            let cgroup = create_at(&handle, &limits, record).await?;
            let _ = cgroup.listen_for_oom().await;
            return Ok(hold(cgroup.into(), Whereabouts::At(handle)));
        }
        limits
            .devices
            .take_if(|_| !self.cgroups().has(Controller::Devices) && !is_hosts_root());
        let cgroup = match pod {
            Some(pod) => self.cgroups.reserve_within(&pod.cgroup, limits)?,
            None => {
                let reusable = !resources.is_unrecyclable.get() && layout.privilege.spares_cgroup;
                self.cgroups.reserve(limits, reusable)
            }
        };
        let cgroup = hold(cgroup.into(), Whereabouts::Unrecorded);
        cgroup.create().await?;
        // A host may lack the alarms, and still enforce the limits.
        let _ = cgroup.listen_for_oom().await;
        if cgroup.recycled() {
            observer.acquired(Acquired::Recycled(Recycled::Cgroup));
        }
        let lease = cgroup.lease();
        Ok(hold(cgroup, Whereabouts::Leased(lease)))
    }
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
