//! What a stack of layers shows, read the way overlayfs will read it.
//!
//! In the layers that sortie writes, a deletion is always a whiteout device. An opaque directory is an
//! extended attribute whose name differs inside a user namespace, and the same layers serve both kinds
//! of mount.

use std::{
    collections::BTreeSet,
    ffi::{OsStr, OsString},
    fs::{self, Metadata},
    io::{self, ErrorKind},
    os::{
        fd::OwnedFd,
        unix::fs::{FileTypeExt, MetadataExt},
    },
    path::{Component, Path, PathBuf},
};

use rustix::{
    fs::{FileType, Mode, mknodat},
    io::Errno,
};

use super::archive::open_directory;

/// As in the kernel.
const MAX_LINKS: usize = 40;

/// The directories that merge at one path, topmost first. No part of their paths is a link.
#[derive(Clone, Default)]
pub struct Layers(pub Vec<PathBuf>);

/// A file that the layers show.
pub struct MergedFile {
    /// Where the topmost layer that has the file keeps it.
    pub on_host: PathBuf,
    /// From the top of the layers, with no link in it.
    pub path: PathBuf,
    pub metadata: Metadata,
}

pub fn is_whiteout(file: &Metadata) -> bool {
    file.file_type().is_char_device() && file.rdev() == 0
}

fn is_opaque(directory: &Path) -> bool {
    ["trusted.overlay.opaque", "user.overlay.opaque"]
        .into_iter()
        .any(|name| {
            let mut value = [0];
            rustix::fs::lgetxattr(directory, name, &mut value[..]) == Ok(1) && value == *b"y"
        })
}

impl Layers {
    /// The entry `name` of each layer that has one.
    fn versions(&self, name: &OsStr) -> impl Iterator<Item = io::Result<(PathBuf, Metadata)>> {
        self.0.iter().filter_map(move |directory| {
            let path = directory.join(name);
            match fs::symlink_metadata(&path) {
                Err(error) if error.kind() == ErrorKind::NotFound => None,
                found => Some(found.map(|metadata| (path, metadata))),
            }
        })
    }

    /// The entry `name`, which may be a link.
    pub fn entry(&self, name: &OsStr) -> io::Result<Option<(PathBuf, Metadata)>> {
        let top = self.versions(name).next().transpose()?;
        Ok(top.filter(|(_, metadata)| !is_whiteout(metadata)))
    }

    /// As [`entry`](Self::entry), where what cannot be read counts as missing.
    pub fn find(&self, name: &OsStr) -> Option<(PathBuf, Metadata)> {
        self.entry(name).ok()?
    }

    pub fn enter(&self, name: &OsStr) -> Self {
        let mut merged: Vec<PathBuf> = Vec::new();
        for (path, metadata) in self.versions(name).flatten() {
            if !metadata.is_dir() || merged.last().is_some_and(|above| is_opaque(above)) {
                break;
            }
            merged.push(path);
        }
        Self(merged)
    }

    /// Enters each name of `path`, which is relative and has no link in it.
    pub fn descend(&self, path: &Path) -> Self {
        path.iter()
            .fold(self.clone(), |above, name| above.enter(name))
    }

    /// Follows links as if the merged tree were the root. `None` if that leads to no file.
    pub fn follow(self, path: &Path) -> io::Result<Option<MergedFile>> {
        let names_last_first = |path: &Path| -> Vec<OsString> {
            let parts = path
                .components()
                .filter(|part| matches!(part, Component::Normal(_) | Component::ParentDir));
            parts.rev().map(|part| part.as_os_str().into()).collect()
        };
        let mut levels = vec![(PathBuf::new(), self)];
        let mut pending = names_last_first(path);
        let mut links = 0;
        while let Some(name) = pending.pop() {
            if name == ".." {
                levels.truncate((levels.len() - 1).max(1));
                continue;
            }
            let (above, layers) = &levels[levels.len() - 1];
            let Some((on_host, metadata)) = layers.entry(&name)? else {
                break;
            };
            let path = above.join(&name);
            if metadata.is_symlink() {
                links += 1;
                if links > MAX_LINKS {
                    break;
                }
                let target = fs::read_link(on_host)?;
                if target.is_absolute() {
                    levels.truncate(1);
                }
                pending.extend(names_last_first(&target));
            } else if pending.is_empty() {
                return Ok(Some(MergedFile {
                    on_host,
                    path,
                    metadata,
                }));
            } else {
                levels.push((path, layers.enter(&name)));
            }
        }
        Ok(None)
    }

    /// Deleted names included.
    pub fn names(&self) -> io::Result<BTreeSet<OsString>> {
        let mut names = BTreeSet::new();
        for directory in &self.0 {
            for entry in fs::read_dir(directory)? {
                names.insert(entry?.file_name());
            }
        }
        Ok(names)
    }

    /// Makes `upper` cover all that is at or under `name` here, and keep what it has itself.
    pub fn hide(&self, upper: &OwnedFd, name: &OsStr) -> io::Result<()> {
        if self.find(name).is_none() {
            return Ok(());
        }
        match open_directory(upper, name) {
            Ok(upper) => {
                let lower = self.enter(name);
                (lower.names()?.iter()).try_for_each(|name| lower.hide(&upper, name))
            }
            Err(Errno::NOENT) => Ok(mknodat(
                upper,
                name,
                FileType::CharacterDevice,
                Mode::empty(),
                0,
            )?),
            Err(Errno::NOTDIR | Errno::LOOP) => Ok(()),
            Err(error) => Err(error.into()),
        }
    }
}
