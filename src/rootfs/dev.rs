//! The `/dev` of a base, which is reused only if no job has changed anything in it.

use std::{ffi::CString, io, os::fd::OwnedFd, time::Duration};

use rustix::{
    fs::{AtFlags, statat},
    io::{Errno, Result},
};

use super::{stamp::Stamp, tree};

pub struct DevFolder {
    folder: OwnedFd,
    /// Each file in it, and the folder itself. A bundle may have no `pts/ptmx`.
    files: Vec<(CString, Option<Stamp>)>,
}

fn stamp(folder: &OwnedFd, name: &CString) -> Result<Option<Stamp>> {
    match statat(folder, name, AtFlags::SYMLINK_NOFOLLOW) {
        Ok(file) => Ok(Some(Stamp::of(&file))),
        Err(Errno::NOENT) => Ok(None),
        Err(error) => Err(error),
    }
}

impl DevFolder {
    /// Returns once any later change is sure to be seen.
    pub async fn watch(folder: OwnedFd) -> io::Result<Self> {
        let mut names = tree::names(&tree::open_folder(&folder, c".")?, usize::MAX)?;
        names.extend([c".".into(), c"pts/ptmx".into()]);
        let mut files = Vec::new();
        for name in names {
            let stamp = stamp(&folder, &name)?;
            while stamp.is_some_and(|stamp| !stamp.is_past()) {
                tokio::time::sleep(Duration::from_millis(1)).await;
            }
            files.push((name, stamp));
        }
        Ok(Self { folder, files })
    }

    pub fn is_unchanged(&self) -> bool {
        (self.files.iter()).all(|(name, before)| stamp(&self.folder, name) == Ok(*before))
    }
}
