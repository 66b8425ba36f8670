//! A container's cgroup, at the place that its bundle names.

use std::{
    collections::BTreeMap,
    fs::File,
    path::{Component, Path, PathBuf},
    sync::Arc,
};

use super::{Result, cannot, container::Container, refuse};
use crate::{
    cgroup::{Cgroup, Handle},
    launch, ring,
    spawn::{Parked, Placement},
    spec::{blueprint::Blueprint, bundle::Bundle},
};

/// systemd starts a scope only around a process, and ends it with the last. So keep the second
/// value until the container's process exists.
pub async fn make(
    container: &mut Container,
    bundle: &Bundle,
    systemd: bool,
) -> Result<(Cgroup, Option<Parked>)> {
    let (path, id) = (bundle.cgroups_path.clone(), &container.id);
    let (handle, placeholder) = if systemd {
        let placeholder = Parked::new(&Blueprint::default()).await?;
        let path = path.unwrap_or_else(|| format!(":sortie:{id}"));
        (
            Handle::in_scope(&path, placeholder.pid()).await?,
            Some(placeholder),
        )
    } else {
        (
            Handle::at(Path::new(path.as_ref().unwrap_or(id))).await?,
            None,
        )
    };
    let record = async {
        container.record.cgroup = Some(handle.clone());
        Ok(container.save()?)
    };
    Ok((
        launch::create_at(&handle, &bundle.resources, record).await?,
        placeholder,
    ))
}

fn name(mount: &Path) -> String {
    mount
        .file_name()
        .unwrap_or_default()
        .to_string_lossy()
        .into_owned()
}

/// The paths of `exec --cgroup` by controller. That for all of them is under the empty name.
fn sub_paths(flags: &[String]) -> Result<BTreeMap<&str, PathBuf>> {
    let mut paths = BTreeMap::new();
    for flag in flags {
        let (controllers, path) = flag.split_once(':').unwrap_or(("", flag));
        let path = PathBuf::from(path.trim_start_matches('/'));
        if path.components().any(|part| part == Component::ParentDir) {
            return refuse(format!("{flag:?} is not a sub cgroup path"));
        }
        paths.extend(
            controllers
                .split(',')
                .map(|controller| (controller, path.clone())),
        );
    }
    Ok(paths)
}

/// Where an exec starts. `first` is the pid of the container's first process.
pub async fn placement_for_exec(
    cgroup: &Cgroup,
    flags: &[String],
    first: i32,
) -> Result<Placement> {
    let paths = sub_paths(flags)?;
    let directories = cgroup.directories();
    let has = |mount: &Path, controller: &str| name(mount).split(',').any(|it| it == controller);
    let is_known = |controller: &str| directories.iter().any(|(mount, _)| has(mount, controller));
    if let Some(unknown) = paths.keys().find(|it| !it.is_empty() && !is_known(it)) {
        return refuse(format!("unknown controller {unknown:?} in --cgroup"));
    }
    let mut placement = Placement::default();
    for (mount, directory) in &directories {
        let named = paths
            .iter()
            .rfind(|(it, _)| it.is_empty() || has(mount, it));
        let path = named.map_or(directory.clone(), |(_, below)| directory.join(below));
        let failed = |error| cannot(format_args!("open cgroup {path:?}"))(error);
        if directory.join("cgroup.controllers").exists() {
            let moved = if named.is_none() {
                home_of(first, mount, directory).await
            } else {
                None
            };
            let opened = File::open(moved.as_ref().unwrap_or(&path)).map_err(failed)?;
            placement.unified = Some(Arc::new(opened.into()));
        } else {
            let tasks = File::options()
                .write(true)
                .open(path.join("tasks"))
                .map_err(failed)?;
            placement.tasks.push(Arc::new(tasks.into()));
        }
    }
    Ok(placement)
}

/// A v2 cgroup takes no process once the container has given controllers to cgroups below it, as
/// systemd does. Then an exec goes where the first process is.
async fn home_of(pid: i32, mount: &Path, directory: &Path) -> Option<PathBuf> {
    let read = async |path| ring::read_file(rustix::fs::CWD, path).await.ok();
    read(directory.join("cgroup.subtree_control"))
        .await
        .filter(|on| !on.trim().is_empty())?;
    let cgroups = read(format!("/proc/{pid}/cgroup").into()).await?;
    let home = mount.join(cgroups.lines().find_map(|line| line.strip_prefix("0::/"))?);
    home.starts_with(directory).then_some(home)
}
