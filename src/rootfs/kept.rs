//! Writable layers that outlive their containers, by the spec's `layer`.
//!
//! One is a folder in `DIR/layers` between two containers. It moves into a container's scratch
//! folder, and back at the end. A layer that nothing has written to has no folder.

use std::{
    fs::{self, DirBuilder},
    io::ErrorKind,
    os::unix::fs::DirBuilderExt,
    path::{Path, PathBuf},
};

use rustix::{
    fs::{CWD, RenameFlags, renameat_with},
    io::Errno,
};

use super::{failure, refusal};
use crate::{
    spec::{Digest, Failure, Id, blueprint::UPPER},
    sys::claim::Claim,
};

#[derive(Clone)]
pub struct KeptLayer {
    /// For a container that is not [shifted](super::Layout::is_shifted), and for one that is. The
    /// files of one kind would have the wrong owners in the other.
    paths: [PathBuf; 2],
    directory: PathBuf,
    name: Id,
}

impl KeptLayer {
    /// `directory` is sortie's.
    pub fn new(directory: &Path, name: &Id) -> Self {
        Self {
            paths: ["", "+shifted"].map(|kind| directory.join(format!("layers/{name}{kind}"))),
            directory: directory.into(),
            name: name.clone(),
        }
    }

    /// Keeps it from a second container, whose files could not be kept as well.
    pub fn claim(&self) -> Result<Claim, Failure> {
        let number = u64::from_str_radix(&Digest::of(self.name.as_str()).hex()[..16], 16);
        let claim = Claim::take(&self.directory, number.unwrap_or_default());
        let claim = claim
            .map_err(|error| failure(format!("cannot lock the layer {}", self.name), error))?;
        claim.ok_or_else(|| {
            refusal(format!(
                "another container has the layer {} (wait for its end)",
                self.name
            ))
        })
    }

    /// Those that are neither empty nor in use, by name, each with its folder.
    pub fn list(directory: &Path) -> std::io::Result<std::collections::BTreeMap<Id, PathBuf>> {
        let entries = match fs::read_dir(directory.join("layers")) {
            Err(error) if error.kind() == ErrorKind::NotFound => None,
            entries => Some(entries?),
        };
        let named = |entry: fs::DirEntry| {
            Some((
                entry
                    .file_name()
                    .to_str()?
                    .split('+')
                    .next()?
                    .parse()
                    .ok()?,
                entry.path(),
            ))
        };
        Ok(entries
            .into_iter()
            .flatten()
            .flatten()
            .filter_map(named)
            .collect())
    }

    /// Its folder, unless it is empty or in use.
    pub fn find(&self) -> Option<PathBuf> {
        self.paths.iter().find(|path| path.exists()).cloned()
    }

    pub(super) fn forbids_shift(&self) -> bool {
        self.paths[0].exists()
    }

    /// Puts it in place of the empty layer in `scratch`.
    pub fn lend(&self, scratch: &Path, is_shifted: bool) -> Result<(), Failure> {
        let path = &self.paths[usize::from(is_shifted)];
        match fs::rename(path, scratch.join(UPPER)) {
            Err(_) if self.paths[usize::from(!is_shifted)].exists() => Err(refusal(
                "its layer was written by a root that is not the host's, and this spec needs the host's (see docs/security.md)",
            )),
            moved => {
                moved.map_err(|error| failure(format!("cannot use the layer {path:?}"), error))
            }
        }
    }

    /// Takes the upper folder from `scratch`, unless that is empty. The container's processes must
    /// all have ended. It may be repeated.
    pub fn take_back(&self, scratch: &Path, is_shifted: bool) -> Result<(), Failure> {
        let upper = scratch.join(UPPER);
        let taken = fs::read_dir(&upper).and_then(|mut entries| match entries.next() {
            Some(_) => self.take(&upper, is_shifted),
            None => Ok(false),
        });
        match taken {
            Err(error) if error.kind() != ErrorKind::NotFound => Err(failure(
                format!("cannot keep the layer {}", self.name),
                error,
            )),
            _ => Ok(()),
        }
    }

    /// Moves `folder` into its place. False if an earlier attempt has filled that.
    pub(super) fn take(&self, folder: &Path, is_shifted: bool) -> std::io::Result<bool> {
        let path = &self.paths[usize::from(is_shifted)];
        let rename = || renameat_with(CWD, folder, CWD, path, RenameFlags::NOREPLACE);
        let mut renamed = rename();
        if renamed == Err(Errno::NOENT) {
            let mut layers = DirBuilder::new();
            (layers.recursive(true).mode(0o700)).create(path.parent().unwrap_or(path))?;
            renamed = rename();
        }
        match renamed {
            Err(Errno::EXIST) => Ok(false),
            renamed => Ok(renamed.map(|()| true)?),
        }
    }
}
