//! The writable layer of a default container, and the undoing of what a job wrote to it.

use std::{
    ffi::{CStr, CString},
    fs::{self, File},
    path::Path,
};

use anyhow::{Context, Result};
use rustix::fs::{AtFlags, unlinkat};
use tempfile::TempDir;

use crate::work::{CHANGED_FILE, CREATED_FILES, Work};

/// What a `volatile` overlay leaves behind to refuse the next mount, innermost first.
const VOLATILE_MARK: [(&str, AtFlags); 3] = [
    ("work/work/incompat/volatile/dirty", AtFlags::empty()),
    ("work/work/incompat/volatile", AtFlags::REMOVEDIR),
    ("work/work/incompat", AtFlags::REMOVEDIR),
];

/// The folders of an overlay on the scratch file system. They are removed when this is dropped.
pub struct Layer {
    /// Without one, each container mounts an overlay of its own on the folders.
    pub kept: Option<KeptOverlay>,
    overlay_options: CString,
    folder: File,
    _owned: TempDir,
}

/// An overlay that stays mounted from one launch to the next.
pub struct KeptOverlay {
    /// The mount namespace that holds it, of which each container gets a copy.
    pub namespace: File,
    pub root: File,
}

impl Layer {
    /// `layers` is the folder that the template shows as `/layers`.
    pub fn create(layers: &Path) -> Result<Self> {
        let owned = TempDir::new_in(layers).context("cannot create a layer")?;
        fs::create_dir(owned.path().join("upper"))?;
        fs::create_dir(owned.path().join("work"))?;
        let name = owned.path().strip_prefix(layers)?.display();
        let options = format!(
            "lowerdir=image,upperdir=layers/{name}/upper,workdir=layers/{name}/work,volatile"
        );
        Ok(Self {
            kept: None,
            overlay_options: CString::new(options)?,
            folder: File::open(owned.path())?,
            _owned: owned,
        })
    }

    pub fn overlay_options(&self) -> &CStr {
        &self.overlay_options
    }

    /// Makes the layer ready for the next job, after one that did `work` to its end.
    pub fn undo(&self, work: Work) -> rustix::io::Result<()> {
        match &self.kept {
            Some(overlay) if work == Work::Creates => CREATED_FILES
                .into_iter()
                .try_for_each(|file| unlinkat(&overlay.root, file, AtFlags::empty())),
            Some(_) => Ok(()),
            None => {
                let copy = format!("upper/{CHANGED_FILE}");
                unlinkat(&self.folder, copy, AtFlags::empty())?;
                VOLATILE_MARK
                    .into_iter()
                    .try_for_each(|(path, flags)| unlinkat(&self.folder, path, flags))
            }
        }
    }
}
