//! Gives a container its cgroup.

use std::path::Path;

use super::{Engine, container::Container, provision::Draft};
use crate::{
    cgroup::{Cgroup, Mode},
    spec::{
        Failure, Recycled,
        blueprint::{Blueprint, Source},
        bundle::{self, CgroupView},
        capability,
    },
};

pub async fn make_cgroup(
    engine: &Engine,
    it: &Container,
    draft: &mut Draft,
) -> Result<(), Failure> {
    let resources = std::mem::take(&mut draft.resources);
    // A bundle can set `memory.oom.group`, whose kill reaches all who share the victim's memory.
    draft.options.fork =
        !resources.unified.is_empty() || it.ancestors().any(|it| it.spec().bundle.is_some());
    let pod = it.parent.get().and_then(|parent| parent.cgroup.get());
    let cgroup = it.cgroup.set(match pod {
        Some(pod) => engine.cgroups.reserve_within(&pod, resources)?,
        None => {
            let single = it.spec().pod || it.machine.borrow().attached;
            let reusable = !single && !may_change_cgroup(&draft.blueprint);
            engine.cgroups.reserve(resources, reusable)
        }
    });
    cgroup.create().await?;
    // Until it is recorded, a recovery destroys it as a stray.
    it.holdings.borrow_mut().cgroup = Some(cgroup.lease());
    if cgroup.recycled() {
        it.machine
            .borrow_mut()
            .status
            .recycled
            .push(Recycled::Cgroup);
    }
    let is_view =
        |source: &Source| matches!(source, Source::Filesystem { kind, .. } if kind == "cgroup");
    if draft
        .blueprint
        .mounts
        .iter()
        .any(|mount| is_view(&mount.source))
    {
        bundle::mounts::show_cgroups(&mut draft.blueprint, &view(engine, &cgroup));
    }
    Ok(())
}

fn may_change_cgroup(blueprint: &Blueprint) -> bool {
    const SPOILING: u64 = capability::known(&["SYS_ADMIN", "BPF", "DAC_READ_SEARCH"]);
    let sets = blueprint.process.capabilities;
    let writable_view = blueprint.mounts.iter().any(|mount| {
        let is_view = match &mount.source {
            Source::Filesystem { kind, .. } => kind.starts_with("cgroup"),
            Source::Bind { path, .. } => {
                let cgroupfs = Path::new("/sys/fs/cgroup");
                path.starts_with(cgroupfs) || cgroupfs.starts_with(path)
            }
            Source::Beneath { .. } | Source::Mapped { .. } | Source::Remount { .. } => false,
        };
        let set = mount.attributes.set | mount.recursive_attributes.set;
        is_view && set & libc::MOUNT_ATTR_RDONLY == 0
    });
    (sets.bounding | sets.permitted) & SPOILING != 0 || writable_view
}

fn view(engine: &Engine, cgroup: &Cgroup) -> CgroupView {
    let mut directories = cgroup.directories();
    match directories.pop_if(|_| engine.cgroups.parent().mode() == Mode::V2) {
        Some((_, own)) => CgroupView::Unified(own),
        None => {
            let name = |mount: &Path| mount.file_name().unwrap_or_default().display().to_string();
            let named = directories
                .into_iter()
                .map(|(mount, own)| (name(mount), own));
            CgroupView::Hierarchies(named.collect())
        }
    }
}
