//! Makes a cgroup's directory, and those above it, ready to take processes.

use std::{
    collections::BTreeSet,
    io,
    path::{Path, PathBuf},
};

use super::{Controller, file, parent::Hierarchy};
use crate::spec::{Failure, Stage};

/// On v2, where a pod's own processes go when it gets its first child.
pub const OWN: &str = "own";
/// Each round moves what was forked during the last one.
const MOVE_ROUNDS: usize = 100;

/// Whether a v2 cgroup is the host's root, the only one that may have both processes and
/// controlled children.
pub fn is_root(cgroup: &Path) -> bool {
    !cgroup.join("cgroup.type").exists()
}

pub fn creation_failure(path: &Path, error: io::Error) -> Failure {
    let what = format!("cannot create cgroup {}", path.display());
    let failure = Failure::io(Stage::Isolating, what, error);
    let remedy = match failure.errno {
        Some(libc::ENOSPC) => {
            "the kernel allows 65,535 memory cgroups, dying ones included; run sortie doctor"
        }
        Some(libc::EAGAIN) => "raise cgroup.max.descendants or cgroup.max.depth above it",
        Some(libc::ENOMEM) => "the host or a cgroup above it is out of memory",
        Some(libc::EACCES | libc::EPERM | libc::EROFS | libc::ENOENT) => {
            "name a writable cgroup with --cgroup-parent"
        }
        _ => return failure,
    };
    failure.with_remedy(remedy)
}

/// Makes `target` and whatever is missing above it, with `wanted` controllers on the way down.
/// Tells whether `target` is new.
pub async fn make_all(
    hierarchy: &Hierarchy,
    target: &Path,
    wanted: &BTreeSet<Controller>,
) -> Result<bool, Failure> {
    let mut is_new = false;
    let chain = target
        .ancestors()
        .take_while(|folder| folder.starts_with(&hierarchy.top));
    let chain: Vec<_> = chain.collect();
    for step in chain.windows(2).rev() {
        let cgroup = step[0];
        let above = step[1];
        if hierarchy.unified {
            enable(hierarchy, above, wanted).await?;
        }
        let made = async {
            is_new = file::mkdir(cgroup)?;
            if !hierarchy.unified && hierarchy.controllers.contains(&Controller::Cpuset) {
                inherit_cpuset(above, cgroup).await?;
            }
            Ok(())
        };
        made.await
            .map_err(|error| creation_failure(cgroup, error))?;
    }
    Ok(is_new)
}

/// A new v1 cpuset has no CPUs and no nodes, and takes no process until it has both.
async fn inherit_cpuset(above: &Path, cgroup: &Path) -> io::Result<()> {
    for name in ["cpuset.cpus", "cpuset.mems"] {
        if file::read(&cgroup.join(name)).await?.trim().is_empty() {
            file::write(&cgroup.join(name), &file::read(&above.join(name)).await?)?;
        }
    }
    Ok(())
}

/// Gives the children of a v2 cgroup those of `wanted` that the hierarchy has.
async fn enable(
    hierarchy: &Hierarchy,
    cgroup: &Path,
    wanted: &BTreeSet<Controller>,
) -> Result<(), Failure> {
    let control = cgroup.join("cgroup.subtree_control");
    let enabled = file::read(&control).await.unwrap_or_default();
    let missing = (wanted.intersection(&hierarchy.controllers))
        .filter(|controller| !Controller::BUILT_IN.contains(controller))
        .map(Controller::to_string)
        .filter(|name| !enabled.split_whitespace().any(|on| on == name));
    let change = missing
        .map(|name| format!("+{name}"))
        .collect::<Vec<_>>()
        .join(" ");
    let is_pod = cgroup.starts_with(&hierarchy.path) && cgroup != hierarchy.path;
    let attempt = async {
        if is_pod {
            file::mkdir(&cgroup.join(OWN))?;
            move_processes(&[cgroup.to_owned()], &cgroup.join(OWN)).await?;
        }
        if change.is_empty() {
            return Ok(());
        }
        // The kernel would accept `cpu` and `pids` here, and then refuse processes below.
        if !is_root(cgroup) && !file::read_pids(cgroup).await?.is_empty() {
            return Err(io::Error::other("it has processes of its own"));
        }
        file::write(&control, &change)
    };
    attempt.await.map_err(|error| {
        let what = format!("cannot enable {change} in cgroup {}", cgroup.display());
        let remedy = "name a writable cgroup without processes with --cgroup-parent";
        Failure::io(Stage::Isolating, what, error).with_remedy(remedy)
    })
}

/// Moves every process of the cgroups `from` into `to`, which may be in another hierarchy.
pub async fn move_processes(from: &[PathBuf], to: &Path) -> io::Result<()> {
    let mut moved = BTreeSet::new();
    for _ in 0..MOVE_ROUNDS {
        let before = moved.len();
        for source in from {
            let pids = match file::read_pids(source).await {
                Err(error) if file::is_gone(&error) => continue,
                pids => pids?,
            };
            // Writing 0 would move this process.
            for pid in pids
                .into_iter()
                .filter(|&pid| pid != 0 && moved.insert(pid))
            {
                match file::write(&to.join("cgroup.procs"), &pid.to_string()) {
                    Err(error) if error.raw_os_error() == Some(libc::ESRCH) => {}
                    written => written?,
                }
            }
        }
        if moved.len() == before {
            return Ok(());
        }
    }
    // A busy job keeps forking, but by now its children are born where their parents were put.
    Ok(())
}
