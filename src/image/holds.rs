//! Living beside the engines of releases that had no leases, which may run on after an upgrade.
//!
//! Such an engine marks the image of a container with a **hold**: the entry `image` in the
//! container's folder. It is a hard link to the file of the image's name, or a symbolic link whose
//! text is the image's id.
//!
//! The front of release 0.2 kept untagged images, and those of Docker's containers, under **held
//! names**. Its engines' journals have these in their specs, so a held name still stands for its id.

use std::{
    fs,
    io::ErrorKind,
    os::unix::fs::{MetadataExt, symlink},
    path::{Path, PathBuf},
};

use super::{
    Name,
    layout::{self, Layout, entries, existing},
};
use crate::{
    files::error::{Context, Result},
    lease::{self, Lease, Leases, Subject},
    spec::{Digest, Id},
};

/// A held name is this, followed by the digits of the image's id.
pub const HELD: &str = "localhost/sortie-held:";
const HOLD: &str = "image";
/// In an engine's folder: the folders of the containers that are on no record.
pub const RUNS: &str = "runs";
/// How the names of the folders that [`show_to_old_engines`] makes begin. No id begins so.
const SHOWN: &str = "_leased-";

fn old_engines(layout: &Layout) -> Result<Vec<PathBuf>> {
    let mut engines = entries(&layout.engines)?;
    engines.retain(|folder| !lease::is_complete(folder) && folder.is_dir());
    Ok(engines)
}

/// An engine's lock file has a further link in the folder of each of its live containers.
fn has_containers(engine: &Path) -> bool {
    fs::metadata(engine.join("owner")).is_ok_and(|lock| lock.nlink() > 1)
}

fn held_in(container: &Path) -> Result<Option<Digest>> {
    let hold = &container.join(HOLD);
    match fs::read_link(hold) {
        Err(e) if matches!(e.kind(), ErrorKind::NotFound | ErrorKind::NotADirectory) => Ok(None),
        Err(e) if e.kind() == ErrorKind::InvalidInput => {
            Ok(layout::read::<Name>(hold)?.map(|(name, _)| name.id))
        }
        text => Ok(text.cannot("read", hold)?.to_string_lossy().parse().ok()),
    }
}

/// The holds, as if they were leases. The containers' folders are read only while an old engine
/// has a container.
pub fn as_leases(layout: &Layout) -> Result<Vec<Lease>> {
    let engines = old_engines(layout)?;
    let mut folders = Vec::new();
    if engines.iter().any(|engine| has_containers(engine)) {
        folders = entries(&layout.containers)?;
    }
    for engine in engines {
        folders.extend(entries(&engine.join(RUNS))?);
    }
    let mut leases = Vec::new();
    for folder in folders {
        let name = folder.file_name().unwrap_or_default().to_string_lossy();
        if let Ok(holder) = name.parse()
            && let Some(image) = held_in(&folder)?
        {
            let subject = Subject::Image(image);
            leases.push(Lease { subject, holder });
        }
    }
    Ok(leases)
}

/// Turns the hold in the folder of a recovered container into a lease, if there is a hold.
pub fn take_over_hold(container: &Path, holder: &Id, leases: &Leases) -> Result<()> {
    let Some(image) = held_in(container)? else {
        return Ok(());
    };
    let lease = Lease {
        subject: Subject::Image(image),
        holder: holder.clone(),
    };
    let hold = container.join(HOLD);
    leases.take(lease).cannot("take over", &hold)?;
    existing(fs::remove_file(&hold)).cannot("remove", &hold)?;
    Ok(())
}

/// An old engine removes unused images after a pull or a commit, and sees no lease. So an image that
/// is about to be leased gets a hold in that engine's own folder, which goes when the engine ends.
pub fn show_to_old_engines(layout: &Layout, image: Digest) -> Result<()> {
    for engine in old_engines(layout)? {
        if has_containers(&engine) {
            let runs = engine.join(RUNS);
            let folder = runs.join(format!("{SHOWN}{}", image.hex()));
            // Each step fails if it was done before, or if the engine has ended meanwhile.
            let _ = fs::create_dir(runs);
            let _ = fs::create_dir(&folder);
            let _ = symlink(image.hex(), folder.join(HOLD));
        }
    }
    Ok(())
}

/// Removes the held names, and marks the images that have no other name as untagged. While an old
/// engine has containers the names stay, hidden, since that engine may yet launch an image by one.
pub fn retire_held_names(layout: &Layout) -> Result<()> {
    if old_engines(layout)?
        .iter()
        .any(|engine| has_containers(engine))
    {
        return Ok(());
    }
    for name in layout.all_names()? {
        if name.name.starts_with(HELD) {
            layout.mark_if_nameless(name.id)?;
            layout.remove_name(&name)?;
        }
    }
    Ok(())
}
