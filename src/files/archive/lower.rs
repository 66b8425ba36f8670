//! What the layers below show, read the way overlayfs will read them.
//!
//! A deletion is always a whiteout device, never an opaque directory: that is an extended attribute
//! whose name differs inside a user namespace, and the same layers serve both kinds of mount.

use std::{
    collections::BTreeSet,
    ffi::{OsStr, OsString},
    fs::{self, Metadata},
    io,
    os::{
        fd::OwnedFd,
        unix::fs::{FileTypeExt, MetadataExt},
    },
    path::PathBuf,
};

use rustix::{
    fs::{FileType, Mode, mknodat},
    io::Errno,
};

use super::tree::open_directory;

/// The directories that merge at one path, topmost first. No part of their paths is a link.
#[derive(Clone, Default)]
pub struct Lower(pub Vec<PathBuf>);

impl Lower {
    fn versions(&self, name: &OsStr) -> impl Iterator<Item = (PathBuf, Metadata)> {
        self.0.iter().filter_map(move |directory| {
            let path = directory.join(name);
            fs::symlink_metadata(&path).ok().map(|found| (path, found))
        })
    }

    pub fn find(&self, name: &OsStr) -> Option<(PathBuf, Metadata)> {
        let is_whiteout =
            |found: &Metadata| found.file_type().is_char_device() && found.rdev() == 0;
        let top = self.versions(name).next();
        top.filter(|(_, found)| !is_whiteout(found))
    }

    pub fn enter(&self, name: &OsStr) -> Self {
        let merged = self.versions(name).take_while(|(_, found)| found.is_dir());
        Self(merged.map(|(path, _)| path).collect())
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
