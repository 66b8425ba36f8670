//! The default root: the host's programs and libraries, and nothing else of the host.

use std::{
    fs, io,
    path::{Path, PathBuf},
};

use super::{
    account::{Account, Accounts},
    etc,
    mounts::{self, IDMAP, NODEV, NOSUID, READ_ONLY},
    refusal,
};
use crate::{
    spawn::{self, Shared},
    spec::{
        Failure, Spec,
        blueprint::{Blueprint, Entry, Mount, Source},
    },
};

/// Each is bound if it is a directory, and linked if it is a link.
const PROGRAMS: [&str; 7] = [
    "/usr", "/bin", "/sbin", "/lib", "/lib32", "/lib64", "/libx32",
];
/// Where the copy of the host's `/etc` is mounted. `/etc` itself is the container's own, so that
/// anything can be mounted in it.
const HOST_ETC: &str = "/etc/.host";
const PASSWD: &str =
    "root:x:0:0:root:/sandbox:/bin/sh\nnobody:x:65534:65534:nobody:/sandbox:/bin/sh\n";
const GROUP: &str = "root:x:0:\ntty:x:5:\nnogroup:x:65534:\nnobody:x:65534:\n";
const NOBODY: u32 = 65_534;

/// What is the same for all default roots.
#[derive(PartialEq)]
pub struct HostRoot {
    skeleton: Vec<Entry>,
    mounts: Vec<Mount>,
    /// The device and inode of each mount's source.
    sources: Vec<(u64, u64)>,
    can_idmap: bool,
}

fn link(path: impl Into<PathBuf>, to: impl Into<PathBuf>) -> Entry {
    let path = path.into();
    let to = to.into();
    Entry::Symlink { path, to }
}

fn etc_file(name: &str, content: &str) -> Entry {
    Entry::File {
        path: Path::new("/etc").join(name),
        content: content.as_bytes().into(),
    }
}

impl HostRoot {
    /// Keeps its copy of `/etc` below `store`.
    pub fn survey(store: &Path, user_namespace: Option<&Shared>) -> io::Result<Self> {
        let bind =
            |path: PathBuf, target: &str| mounts::bind(path, target, READ_ONLY | NOSUID | NODEV);
        let directories = ["/etc", "/proc", "/sandbox", "/sys", "/var"];
        let mut skeleton = Vec::from(directories.map(|path| Entry::Directory(path.into())));
        skeleton.push(link("/var/tmp", "../tmp"));
        let mut mounts = Vec::new();
        for path in PROGRAMS {
            match fs::read_link(path) {
                Ok(to) => skeleton.push(link(path, to)),
                Err(_) if Path::new(path).is_dir() => mounts.push(bind(path.into(), path)),
                Err(_) => {}
            }
        }
        let snapshot = etc::snapshot(Path::new("/etc"), store)?;
        for entry in fs::read_dir(&snapshot)? {
            let entry = entry?;
            let name = entry.file_name();
            // Programs read the time zone's name off the link itself.
            let to =
                fs::read_link(entry.path()).unwrap_or_else(|_| Path::new(HOST_ETC).join(&name));
            skeleton.push(link(Path::new("/etc").join(name), to));
        }
        mounts.push(bind(snapshot, HOST_ETC));
        let mut paths = mounts.iter().filter_map(|mount| match &mount.source {
            Source::Bind { path, .. } => Some(path),
            _ => None,
        });
        let sources = paths
            .clone()
            .map(|path| rustix::fs::stat(path).map(|source| (source.st_dev, source.st_ino)));
        Ok(Self {
            sources: sources.collect::<Result<_, _>>()?,
            can_idmap: user_namespace
                .is_some_and(|namespace| paths.all(|path| spawn::can_idmap(path, namespace))),
            skeleton,
            mounts,
        })
    }

    pub fn can_idmap(&self) -> bool {
        self.can_idmap
    }

    pub fn accounts() -> Accounts {
        Accounts {
            passwd: PASSWD.into(),
            group: GROUP.into(),
        }
    }

    /// Whether the host's `path` shows in this root.
    pub fn shows(&self, path: &Path) -> bool {
        let mut programs = self
            .mounts
            .iter()
            .filter(|mount| mount.target != Path::new(HOST_ETC));
        programs.any(|mount| path.starts_with(&mount.target))
    }

    /// Refuses a mount whose place would have to be made among the host's programs.
    pub fn check_targets(spec: &Spec) -> Result<(), Failure> {
        let targets = spec.mount_targets();
        let is_nested = |path: &PathBuf| {
            targets
                .clone()
                .any(|top| top != path && path.starts_with(top))
        };
        let is_missing = |path: &&PathBuf| {
            PROGRAMS
                .iter()
                .any(|top| path.starts_with(top) && Path::new(top).exists())
                && !path.exists()
                && !is_nested(path)
        };
        match targets.clone().find(is_missing) {
            None => Ok(()),
            Some(target) => Err(refusal(format!(
                "cannot mount on {target:?}: the default root has the host's programs read-only, \
                 and the host has no such path; choose another, such as one below /opt"
            ))),
        }
    }

    pub fn furnish(
        &self,
        blueprint: &mut Blueprint,
        account: &Account,
        etc: Vec<(&str, String)>,
        idmapped: bool,
    ) {
        let Accounts {
            mut passwd,
            mut group,
        } = Self::accounts();
        // Many programs refuse to run for a uid without a name.
        let Account { uid, gid, .. } = account;
        if ![0, NOBODY].contains(uid) {
            passwd += &format!("user:x:{uid}:{gid}:user:/sandbox:/bin/sh\n");
        }
        if ![0, 5, NOBODY].contains(gid) {
            group += &format!("user:x:{gid}:\n");
        }
        let own = [etc_file("passwd", &passwd), etc_file("group", &group)];
        blueprint.base.skeleton = self.skeleton.iter().cloned().chain(own).collect();
        blueprint
            .base
            .mounts
            .extend(self.mounts.iter().cloned().map(|mut mount| {
                mount.recursive_attributes.set |= if idmapped { IDMAP } else { 0 };
                mount
            }));
        blueprint.files = etc
            .into_iter()
            .map(|(name, text)| (Path::new("/etc").join(name), text))
            .collect();
        blueprint.root_read_only = true;
    }
}
