//! Writable layers that outlive their containers, by the spec's `layer`.
//!
//! Between two containers a layer is a folder in `DIR/layers`. It moves into a container's scratch
//! folder, and back at the end. A layer that nothing has written to has no folder.

use std::{
    collections::BTreeMap,
    fs::{self, DirBuilder},
    io::{self, ErrorKind},
    os::unix::fs::{DirBuilderExt, symlink},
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

/// In a scratch folder: a link to the place of the layer that is written there. It lets a recovery
/// keep the layer of a container that the journal has lost.
const MARKER: &str = "kept";
/// Ends the folder's name if the layer's container is [shifted](super::Layout::is_shifted). Its files
/// would have the wrong owners in any other.
const SHIFTED: &str = "+shifted";

#[derive(Clone)]
pub struct KeptLayer {
    /// Sortie's directory.
    directory: PathBuf,
    name: Id,
    /// What is synced in it outlasts a power cut.
    pub is_durable: bool,
}

/// The layer that a folder of `DIR/layers` belongs to.
fn name_of(folder: &Path) -> Option<Id> {
    let name = folder.file_name()?.to_str()?;
    name.strip_suffix(SHIFTED).unwrap_or(name).parse().ok()
}

impl KeptLayer {
    /// `directory` is sortie's.
    pub fn new(directory: &Path, name: &Id) -> Self {
        Self {
            directory: directory.into(),
            name: name.clone(),
            is_durable: true,
        }
    }

    /// One that is kept in `folder` only until its container's caller has read it.
    pub fn passing(folder: &Path, name: &Id) -> Self {
        Self {
            is_durable: false,
            ..Self::new(folder, name)
        }
    }

    /// The layer that is written in `scratch`, and whether its container is shifted.
    pub fn marked_in(scratch: &Path) -> Result<Option<(Self, bool)>, Failure> {
        let place = match fs::read_link(scratch.join(MARKER)) {
            Err(error) if error.kind() == ErrorKind::NotFound => return Ok(None),
            place => place.map_err(|error| failure(format!("cannot read {scratch:?}"), error))?,
        };
        let is_shifted = place.to_string_lossy().ends_with(SHIFTED);
        let found = place.ancestors().nth(2).zip(name_of(&place));
        Ok(found.map(|(directory, name)| (Self::new(directory, &name), is_shifted)))
    }

    pub fn name(&self) -> &Id {
        &self.name
    }

    /// The folder of all layers that no container has.
    pub fn store(&self) -> PathBuf {
        self.directory.join("layers")
    }

    /// Its folder while no container has it.
    pub fn place(&self, is_shifted: bool) -> PathBuf {
        let suffix = if is_shifted { SHIFTED } else { "" };
        self.store().join(format!("{}{suffix}", self.name))
    }

    /// Keeps the layer from a second container, whose files could not be kept as well.
    pub fn claim(&self) -> Result<Claim, Failure> {
        let name = &self.name;
        let number = u64::from_str_radix(&Digest::of(name.as_str()).hex()[..16], 16);
        let claim = Claim::take(&self.directory, number.unwrap_or_default())
            .map_err(|error| failure(format!("cannot lock the layer {name}"), error))?;
        claim.ok_or_else(|| {
            refusal(format!(
                "another container has the layer {name} (wait for its end)"
            ))
        })
    }

    /// The folder of each layer that is neither empty nor in a running container.
    pub fn list(directory: &Path) -> io::Result<BTreeMap<Id, PathBuf>> {
        let entries = match fs::read_dir(directory.join("layers")) {
            Err(error) if error.kind() == ErrorKind::NotFound => return Ok(BTreeMap::new()),
            entries => entries?,
        };
        let folders = entries.flatten().map(|entry| entry.path());
        Ok(folders
            .filter_map(|folder| Some((name_of(&folder)?, folder)))
            .collect())
    }

    /// Its folder, unless it is empty or in a running container.
    pub fn find(&self) -> Option<PathBuf> {
        let places = [false, true]
            .into_iter()
            .map(|is_shifted| self.place(is_shifted));
        { places }.find(|place| place.exists())
    }

    /// Whether a root that is not the host's has written it. `None` if it does not exist yet.
    pub(super) fn is_shifted(&self) -> Option<bool> {
        let mut kinds = [false, true].into_iter();
        kinds.find(|&is_shifted| self.place(is_shifted).exists())
    }

    fn wrong_owners() -> Failure {
        refusal(
            "its layer was written by a root that is not the host's, and this spec needs the host's (see docs/security.md)",
        )
    }

    /// Notes in `scratch` that what is written there is this layer. It comes before [`lend`](Self::lend).
    pub fn mark(&self, scratch: &Path, is_shifted: bool) -> Result<(), Failure> {
        symlink(self.place(is_shifted), scratch.join(MARKER)).map_err(|error| self.unkept(error))
    }

    /// For a scratch folder that may serve another container, once the layer is back in its place.
    pub(super) fn unmark(&self, scratch: &Path) -> Result<(), Failure> {
        match fs::remove_file(scratch.join(MARKER)) {
            Err(error) if error.kind() != ErrorKind::NotFound => Err(self.unkept(error)),
            _ => Ok(()),
        }
    }

    fn unkept(&self, error: io::Error) -> Failure {
        failure(format!("cannot keep the layer {}", self.name), error)
    }

    /// Puts the layer in place of the empty one in `scratch`.
    pub fn lend(&self, scratch: &Path, is_shifted: bool) -> Result<(), Failure> {
        let place = self.place(is_shifted);
        fs::rename(&place, scratch.join(UPPER)).map_err(|error| {
            match self.place(!is_shifted).exists() {
                true => Self::wrong_owners(),
                false => failure(format!("cannot use the layer {place:?}"), error),
            }
        })
    }

    /// Lets an overlay on `scratch` write to the layer where that is kept, so that nothing has to be
    /// moved back. An empty layer gets a folder.
    pub fn link_into(&self, scratch: &Path, is_shifted: bool) -> Result<(), Failure> {
        if self.place(!is_shifted).exists() {
            return Err(Self::wrong_owners());
        }
        let upper = scratch.join(UPPER);
        let link = || {
            if !self.take(&upper, is_shifted)? {
                fs::remove_dir(&upper)?;
            }
            symlink(self.place(is_shifted), &upper)
        };
        link().map_err(|error| self.unkept(error))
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
            Err(error) if error.kind() != ErrorKind::NotFound => Err(self.unkept(error)),
            _ => Ok(()),
        }
    }

    /// Moves `folder` into the layer's place. False if that is filled already.
    pub(super) fn take(&self, folder: &Path, is_shifted: bool) -> io::Result<bool> {
        let place = self.place(is_shifted);
        let rename = || renameat_with(CWD, folder, CWD, &place, RenameFlags::NOREPLACE);
        let mut renamed = rename();
        if renamed == Err(Errno::NOENT) {
            DirBuilder::new()
                .recursive(true)
                .mode(0o700)
                .create(self.store())?;
            renamed = rename();
        }
        match renamed {
            Err(Errno::EXIST) => Ok(false),
            renamed => Ok(renamed.map(|()| true)?),
        }
    }
}
