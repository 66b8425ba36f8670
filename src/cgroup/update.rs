//! Writes a cgroup's limits, when it is new and while it is in use.

use std::{
    collections::BTreeSet,
    io::{self, ErrorKind},
    path::{Path, PathBuf},
};

use super::{
    Cgroup, Controller, directory, file,
    group::Purpose,
    parent::{Hierarchy, refusal},
    settings::{self, Setting},
};
use crate::spec::{
    Failure, Stage,
    resources::{Bound, Resources},
};

#[derive(Clone, Copy, PartialEq)]
pub(super) enum Age {
    /// Just made, so every file has its initial value.
    New,
    Used,
}

impl Cgroup {
    /// Changes the limits that `resources` sets, and leaves the device rules alone. After a
    /// failure the earlier limits are back, those for block devices aside.
    pub async fn apply(&self, resources: &Resources) -> Result<(), Failure> {
        self.reuse.spoil();
        let settings = settings::of(&self.parent, &self.completed(resources).await)?;
        if let (true, Some(Bound::At(limit))) =
            (resources.check_memory_before_update, resources.memory)
            && let Some(used) = self.memory_bytes().await.filter(|&used| used > limit)
        {
            let reason = format!("rejecting memory limit {limit} <= usage {used}");
            return Err(refusal("limits.memory", reason));
        }
        let wanted = settings.iter().map(|setting| setting.controller);
        self.widen(&wanted.collect()).await?;
        self.write_settings(&settings, Age::Used, Stage::Running)
            .await
    }

    /// v2 needs two values for a swap limit and for a period, where an update may give one.
    async fn completed(&self, resources: &Resources) -> Resources {
        let mut resources = resources.clone();
        if resources.memory.is_none() && resources.memory_and_swap.is_some() {
            let memory = self.number(Controller::Memory, "memory.max").await;
            resources.memory = memory.map(Bound::At);
        }
        if resources.cpu_quota_us.is_none() && resources.cpu_period_us.is_some() {
            let most = self.read(Controller::Cpu, "cpu.max").await;
            let quota = most.and_then(|most| file::number(most.split(' ').next()?));
            resources.cpu_quota_us = quota.map(Bound::At);
        }
        resources
    }

    /// Joins the hierarchies of `wanted`, with the processes that it has, nested ones included.
    pub(super) async fn widen(&self, wanted: &BTreeSet<Controller>) -> Result<(), Failure> {
        for (index, hierarchy) in self.parent.hierarchies.iter().enumerate() {
            if hierarchy.controllers.is_disjoint(wanted) {
                continue;
            }
            if self
                .tracker()
                .is_some_and(|hierarchy| !self.directory(hierarchy).exists())
            {
                let message = format!("cgroup {} is gone", self.name);
                return Err(Failure::new(Stage::Running, message));
            }
            if hierarchy.unified && self.parent.hierarchies.len() == 1 {
                directory::make_all(hierarchy, &self.directory(hierarchy), wanted).await?;
            } else if !self.directory(hierarchy).exists() {
                self.mark_joined(index);
                self.mirror(hierarchy, wanted).await?;
            }
        }
        Ok(())
    }

    /// Repeats in `hierarchy` the cgroups and processes that the tracker has. A pod joins as a
    /// whole, so that a directory in a hierarchy always means membership.
    async fn mirror(
        &self,
        hierarchy: &Hierarchy,
        wanted: &BTreeSet<Controller>,
    ) -> Result<(), Failure> {
        let Some(tracker) = self.tracker() else {
            return Ok(());
        };
        let pod = self.name.split('/').next().unwrap_or_default();
        let sources = file::subtree(tracker.path.join(pod))
            .map_err(Stage::Isolating.cannot("list the nested cgroups"))?;
        let target = |source: &Path| {
            hierarchy
                .path
                .join(source.strip_prefix(&tracker.path).unwrap_or(source))
        };
        for source in &sources {
            directory::make_all(hierarchy, &target(source), wanted).await?;
        }
        for source in sources {
            let mut target = target(&source);
            if hierarchy.unified && target.join(directory::OWN).exists() {
                target.push(directory::OWN);
            }
            directory::move_processes(&[source], &target)
                .await
                .map_err(|error| {
                    let what = format!("cannot move processes into cgroup {}", target.display());
                    Failure::io(Stage::Running, what, error)
                })?;
        }
        Ok(())
    }

    pub(super) async fn write_settings(
        &self,
        settings: &[Setting],
        age: Age,
        stage: Stage,
    ) -> Result<(), Failure> {
        let mut undo = Vec::new();
        let Err((setting, error)) = self.write_each(settings, age, &mut undo).await else {
            return Ok(());
        };
        for (path, value) in undo.iter().rev() {
            let _ = file::write(path, value);
        }
        Err(explain(setting, error, stage))
    }

    /// The kernel checks some values against each other (memory and swap, quota and period), so
    /// the right order depends on the old ones. What it refuses is tried again after the rest.
    async fn write_each<'a>(
        &self,
        settings: &'a [Setting],
        age: Age,
        undo: &mut Vec<(PathBuf, String)>,
    ) -> Result<(), (&'a Setting, io::Error)> {
        let mut refused = Vec::new();
        for setting in settings {
            match self.write_one(setting, age, undo).await {
                Err(error) if error.raw_os_error() == Some(libc::EINVAL) => refused.push(setting),
                written => written.map_err(|error| (setting, error))?,
            }
        }
        for setting in refused {
            let written = self.write_one(setting, age, undo).await;
            written.map_err(|error| (setting, error))?;
        }
        Ok(())
    }

    async fn write_one(
        &self,
        setting: &Setting,
        age: Age,
        undo: &mut Vec<(PathBuf, String)>,
    ) -> io::Result<()> {
        let Setting {
            controller,
            file: name,
            value,
            ..
        } = setting;
        let path = self.path(*controller, name).ok_or(ErrorKind::NotFound)?;
        let old = match age {
            Age::New if setting.is_initial() => return Ok(()),
            Age::New => None,
            Age::Used => file::read(&path).await.ok(),
        };
        if old.as_ref().is_some_and(|old| old.trim() == value) {
            return Ok(());
        }
        let mut written = file::write(&path, value);
        if let (Controller::Cpuset, Err(error), Some(old)) = (controller, &written, &old)
            && error.kind() == ErrorKind::ResourceBusy
        {
            written = shift_cpuset(&path, old, value, undo).await;
        }
        match (written, &setting.otherwise) {
            (Ok(()), _) => undo.extend(old.map(|old| (path.clone(), old))),
            (Err(error), _) if error.kind() != ErrorKind::NotFound => return Err(error),
            (Err(_), Some((name, value))) => self.write(*controller, name, value)?,
            (Err(_), None) if is_moot(setting).await => {}
            (Err(error), None) => return Err(error),
        }
        self.verify(setting, &path).await
    }

    /// Catches the writes that a kernel accepts and does not honour.
    async fn verify(&self, setting: &Setting, path: &Path) -> io::Result<()> {
        let Setting {
            controller,
            file: name,
            value,
            ..
        } = setting;
        // runc lets this one pass, and its callers count on that.
        if name == "memory.soft_limit_in_bytes"
            && self.purpose != Purpose::Standalone
            && !setting.is_best_effort
            && let Some(asked) = file::number(value)
            && file::read_number(path).await > Some(asked)
        {
            return Err(io::Error::other(
                "this kernel ignores it (use cgroup v2, or leave it out)",
            ));
        }
        if self.is_v2(*controller) && matches!(name.as_str(), "cpuset.cpus" | "cpuset.mems") {
            // v2 accepts what the parent does not have, and then grants something else.
            let granted = path.with_added_extension("effective");
            if file::read(path).await? != file::read(&granted).await? {
                return Err(io::Error::from_raw_os_error(libc::ERANGE));
            }
        }
        Ok(())
    }
}

/// A v1 cpuset must always contain those of its children. So it and all that inherited its set are
/// first widened to both sets from the top, and then narrowed from the bottom.
async fn shift_cpuset(
    path: &Path,
    old: &str,
    new: &str,
    undo: &mut Vec<(PathBuf, String)>,
) -> io::Result<()> {
    let (Some(cgroup), Some(name)) = (path.parent(), path.file_name()) else {
        return Err(ErrorKind::NotFound.into());
    };
    let both = format!("{},{new}", old.trim());
    let mut followers = Vec::new();
    for path in file::subtree(cgroup.to_owned())?
        .iter()
        .map(|folder| folder.join(name))
    {
        if file::read(&path).await? == old {
            file::write(&path, &both)?;
            undo.push((path.clone(), old.to_owned()));
            followers.push(path);
        }
    }
    for path in followers.into_iter().rev() {
        file::write(&path, new)?;
        undo.push((path, both.clone()));
    }
    Ok(())
}

/// Whether a setting whose file this kernel lacks holds all the same: a swap limit without swap.
async fn is_moot(setting: &Setting) -> bool {
    if !matches!(
        setting.file.as_str(),
        "memory.memsw.limit_in_bytes" | "memory.swap.max"
    ) {
        return false;
    }
    let areas = file::read(Path::new("/proc/swaps"))
        .await
        .unwrap_or_default();
    matches!(setting.value.as_str(), "max" | "-1") || areas.lines().count() <= 1
}

fn explain(setting: &Setting, error: io::Error, stage: Stage) -> Failure {
    let Setting {
        limit, file, value, ..
    } = setting;
    let what = format!("cannot enforce {limit}: writing {value:?} to {file}");
    let failure = Failure::io(stage, what, error);
    let remedy = match (setting.controller, failure.errno.unwrap_or_default()) {
        (Controller::Hugetlb, libc::ENOENT) => "/sys/kernel/mm/hugepages lists the page sizes",
        (_, libc::ENOENT) => "this kernel has no such setting; leave the limit out",
        (Controller::Memory, libc::EBUSY) => "the container uses more than that now",
        (Controller::Memory, libc::EINVAL) => "memory may not exceed memory and swap together",
        (Controller::Cpu, libc::EINVAL) => {
            "it is out of range, or above a parent's limit, or below a child's"
        }
        (Controller::Cpuset, libc::EBUSY) => "a child uses what this would take away",
        (Controller::Cpuset, _) => "give a list such as 0-3,7 of those that the parent cgroup has",
        (Controller::Io, libc::ENODEV) => "name a whole disk, not a partition",
        (Controller::Io, libc::EOPNOTSUPP) => "the disk's I/O scheduler has no weights",
        _ => return failure,
    };
    failure.with_remedy(remedy)
}
