//! Gives an empty volume the files that an image has at the volume's mount point.

use std::{
    fs::{self, File},
    io,
    os::unix::fs::{MetadataExt, chown},
    path::{Path, PathBuf},
};

use super::{DATA, VolumeError, Volumes};
use crate::{
    files::{
        archive::copy_merged,
        error::{Context, Result},
        http::Bound,
        job::{COPIES, Job},
        layers::Layers,
        lock,
    },
    rootfs,
    spec::{Name, Size},
};

/// In a volume's folder: a copy that is under way. Half a copy in the volume itself would pass for
/// its content.
const PARTIAL: &str = "filling";
/// In a volume's folder: a whole copy, whose entries are being moved into the volume.
const WHOLE: &str = "filled";

impl Volumes {
    /// Copies what the layers `lower` have at `path` into the volume, if that is empty. Any number of
    /// processes may do so at once, and any of them may be killed.
    pub async fn fill(
        &self,
        name: &Name,
        lower: Vec<PathBuf>,
        path: PathBuf,
        bound: Bound<Size>,
    ) -> Result<(), VolumeError> {
        let folder = self.folder(name);
        let volumes = self.clone();
        let filled = name.clone();
        let work = move |job: &Job| {
            let lock = File::open(&folder).cannot("open", &folder)?;
            lock::wait(job, || {
                Ok(lock::taken(lock.try_lock(), &folder)?.then_some(()))
            })?;
            if volumes.get(&filled)?.backing.is_some() {
                // No rename leads to another file system, so as in Docker this copy is made in place.
                let data = volumes.open(&filled)?;
                return match source_for(&data.path, &lower, &path)? {
                    Some(source) if !data.is_read_only => {
                        copy_merged(&lower, &source, &data.path, bound, job)
                    }
                    _ => Ok(()),
                };
            }
            let whole = folder.join(WHOLE);
            if whole.exists() || copy_if_empty(&folder, &lower, &path, bound, job)? {
                move_contents(&whole, &folder.join(DATA)).cannot("move", &whole)?;
            }
            Ok(())
        };
        let filled = COPIES.run(work, |_| {}).await;
        filled.map_err(|failure| VolumeError::Fill(name.clone(), failure))
    }
}

/// The directory of the layers that `path` leads to, if the folder `data` is empty.
fn source_for(data: &Path, lower: &[PathBuf], path: &Path) -> Result<Option<PathBuf>> {
    if fs::read_dir(data).cannot("read", data)?.next().is_some() {
        return Ok(None);
    }
    let source = Layers(lower.into()).follow(path).cannot("find", path)?;
    let source = source.filter(|source| source.metadata.is_dir());
    Ok(source.map(|source| source.path))
}

/// Says whether there is a [`WHOLE`] copy now.
fn copy_if_empty(
    folder: &Path,
    lower: &[PathBuf],
    path: &Path,
    bound: Bound<Size>,
    job: &Job,
) -> Result<bool> {
    let Some(source) = source_for(&folder.join(DATA), lower, path)? else {
        return Ok(false);
    };
    let partial = folder.join(PARTIAL);
    rootfs::remove(&partial)?;
    fs::create_dir(&partial).cannot("create", &partial)?;
    if let Err(failure) = copy_merged(lower, &source, &partial, bound, job) {
        return rootfs::remove(&partial).and(Err(failure));
    }
    fs::rename(&partial, folder.join(WHOLE)).cannot("rename", &partial)?;
    Ok(true)
}

/// `to` may be mounted in a container already, so it cannot be replaced.
fn move_contents(from: &Path, to: &Path) -> io::Result<()> {
    let top = from.metadata()?;
    chown(to, Some(top.uid()), Some(top.gid()))?;
    fs::set_permissions(to, top.permissions())?;
    for entry in fs::read_dir(from)? {
        let name = entry?.file_name();
        // What a container has written there meanwhile stays.
        if to.join(&name).symlink_metadata().is_err() {
            fs::rename(from.join(&name), to.join(name))?;
        }
    }
    rootfs::remove_tree(from)
}
