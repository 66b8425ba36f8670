//! Finds the hierarchies that a process is in, and where they are mounted.

use std::{
    io,
    path::{Component, Path, PathBuf},
};

use rustix::fs::OFlags;

use super::file;
use crate::ring;

pub const USUAL_ROOT: &str = "/sys/fs/cgroup";

/// One line of `/proc/PID/cgroup`, with the mount that shows it.
#[derive(Debug, PartialEq)]
pub struct Membership {
    /// As `cpu,cpuacct` or `name=systemd`; empty for the unified hierarchy.
    pub names: String,
    pub mount: PathBuf,
    /// The process's cgroup. The same as `mount` if that does not show it.
    pub own: PathBuf,
}

pub async fn of_this_process() -> io::Result<Vec<Membership>> {
    let cgroups = file::read(Path::new("/proc/self/cgroup")).await?;
    // The mount table can be long, and the usual v2 host is told without it.
    let usual = format!("0 0 0:0 / {USUAL_ROOT} rw - cgroup2 cgroup2 rw");
    let unified = parse(&cgroups, &usual);
    if unified
        .iter()
        .any(|found| is_mounted(found) && found.own.exists())
    {
        return Ok(unified);
    }
    let mut found = parse(&cgroups, &read_mount_table().await?);
    found.retain(is_mounted);
    Ok(found)
}

/// Its lines can be longer than half a page, so only an empty read is the end.
async fn read_mount_table() -> io::Result<String> {
    // Without `O_NONBLOCK` the ring would start a worker thread, which the exit then waits for.
    let flags = OFlags::RDONLY | OFlags::NONBLOCK;
    let table = file::open(Path::new("/proc/self/mountinfo"), flags)?;
    let table = ring::Fd::from(table);
    let mut content = Vec::new();
    loop {
        let chunk = table.read(64 << 10).await?;
        if chunk.is_empty() {
            return Ok(String::from_utf8_lossy(&content).into_owned());
        }
        content.extend_from_slice(&chunk);
    }
}

/// A mount that another one covers is still listed.
fn is_mounted(membership: &Membership) -> bool {
    let magic = match membership.names.as_str() {
        "" => libc::CGROUP2_SUPER_MAGIC,
        _ => libc::CGROUP_SUPER_MAGIC,
    };
    rustix::fs::statfs(&membership.mount).is_ok_and(|found| found.f_type == magic)
}

/// The names and the path in each line of `/proc/PID/cgroup`.
pub fn lines(cgroups: &str) -> impl Iterator<Item = (&str, &Path)> {
    cgroups.lines().filter_map(|line| {
        let (names, path) = line.split_once(':')?.1.split_once(':')?;
        Some((names, Path::new(path)))
    })
}

pub fn parse(cgroups: &str, mount_table: &str) -> Vec<Membership> {
    let mounts: Vec<_> = mount_table.lines().filter_map(Mount::parse).collect();
    let place = |(names, path): (&str, &Path)| {
        let mounts = mounts.iter().filter(|mount| mount.holds(names));
        // Of equals the last wins, as it does in the kernel.
        let mount = mounts.max_by_key(|mount| {
            (
                mount.point.starts_with(USUAL_ROOT),
                mount.shows(path).is_some(),
            )
        })?;
        Some(Membership {
            names: names.to_owned(),
            mount: mount.point.clone(),
            own: mount.shows(path).unwrap_or_else(|| mount.point.clone()),
        })
    };
    lines(cgroups).filter_map(place).collect()
}

struct Mount<'a> {
    root: PathBuf,
    point: PathBuf,
    /// `None` for the unified hierarchy.
    options: Option<&'a str>,
}

impl<'a> Mount<'a> {
    fn parse(line: &'a str) -> Option<Self> {
        let (mount, filesystem) = line.split_once(" - ")?;
        let mut filesystem = filesystem.split(' ');
        let options = match filesystem.next()? {
            "cgroup" => Some(filesystem.nth(1)?),
            "cgroup2" => None,
            _ => return None,
        };
        let mut paths = mount.split(' ').skip(3).map(unescape);
        Some(Self {
            root: paths.next()?,
            point: paths.next()?,
            options,
        })
    }

    fn holds(&self, names: &str) -> bool {
        match self.options {
            None => names.is_empty(),
            Some(options) => names
                .split(',')
                .all(|name| options.split(',').any(|o| o == name)),
        }
    }

    fn shows(&self, cgroup: &Path) -> Option<PathBuf> {
        let below = cgroup.strip_prefix(&self.root).ok()?;
        // A cgroup outside the namespace's root reads as `/../name`.
        let inside = below.components().all(|part| part != Component::ParentDir);
        inside.then(|| self.point.components().chain(below.components()).collect())
    }
}

/// A path as the mount table spells it.
pub fn unescape(path: &str) -> PathBuf {
    let path = path.replace("\\040", " ").replace("\\011", "\t");
    path.replace("\\012", "\n").replace("\\134", "\\").into()
}
