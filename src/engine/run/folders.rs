//! The folders of runs, in their engine's directory. On a disk, making and removing a directory is
//! among the dearest parts of a launch, so one that is provably as new serves the next run.

use std::{
    cell::{Cell, RefCell},
    fs::{self, DirBuilder},
    io,
    os::unix::fs::DirBuilderExt,
    path::{Path, PathBuf},
    sync::Arc,
};

use rustix::fs::{AtFlags, CWD, Dir, FileType, Timespec, Timestamps, UTIME_NOW};

use crate::{
    files::archive::open_directory,
    image::RUNS,
    rootfs, spawn,
    spec::{Failure, Stage},
};

const MAX_IDLE: usize = 64;
/// A sandbox with more files, or a larger one, is removed on another thread.
const QUICK_FILES: usize = 8;
const QUICK_FILE_BYTES: i64 = 256 << 10;
const DIRECTORY_BYTES: i64 = 4096;

pub struct Folders {
    home: Arc<Path>,
    next: Cell<u64>,
    idle: RefCell<Vec<PathBuf>>,
}

impl Folders {
    /// `home` is the engine's directory. Touches nothing.
    pub fn new(home: &Path) -> Self {
        Self {
            home: home.into(),
            // Those of a dead engine may still be there.
            next: fastrand::u64(..1 << 40).into(),
            idle: RefCell::default(),
        }
    }

    /// A directory on the same file system, which is always there.
    pub fn beside(&self) -> Arc<Path> {
        self.home.clone()
    }

    pub fn take(&self) -> io::Result<PathBuf> {
        if let Some(folder) = self.idle.borrow_mut().pop() {
            return Ok(folder);
        }
        let runs = self.home.join(RUNS);
        if DirBuilder::new().mode(0o755).create(&runs).is_ok() {
            crate::sys::spread::spread_subdirectories(&runs);
        }
        let folder = runs.join(format!("{:x}", self.next.replace(self.next.get() + 1)));
        DirBuilder::new().mode(0o755).create(&folder)?;
        Ok(folder)
    }

    /// With `reusable`, nothing outside the container can have a hold on its sandbox, and the
    /// folder has nothing else. It may be repeated after a failure.
    pub async fn release(&self, folder: &Path, reusable: bool) -> Result<(), Failure> {
        if reusable && self.idle.borrow().len() < MAX_IDLE && renew(folder) == Ok(true) {
            self.idle.borrow_mut().push(folder.into());
            return Ok(());
        }
        remove(vec![folder.into()]).await
    }

    /// For an engine that has no run: its own, or those of the dead one before it.
    pub fn remove_all(&self) -> impl Future<Output = Result<(), Failure>> + use<> {
        self.idle.take();
        let folders = fs::read_dir(self.home.join(RUNS))
            .into_iter()
            .flatten()
            .flatten();
        remove(folders.map(|entry| entry.path()).collect())
    }

    /// For an engine that ends.
    pub async fn close(&self) -> Result<(), Failure> {
        self.remove_all().await?;
        rootfs::remove(&self.home.join(RUNS))
    }
}

async fn remove(folders: Vec<PathBuf>) -> Result<(), Failure> {
    if folders.is_empty() {
        return Ok(());
    }
    let removed =
        spawn::off_thread(move || folders.iter().try_for_each(|folder| rootfs::remove(folder)));
    removed
        .await
        .map_err(Stage::Destroying.cannot("start a thread"))?
}

/// Empties the sandbox, if that is quick, and says whether it is then as new. Its owner and mode are
/// set for each container.
fn renew(folder: &Path) -> rustix::io::Result<bool> {
    let folder = open_directory(CWD, folder.as_os_str())?;
    let sandbox = open_directory(&folder, rootfs::SANDBOX.as_ref())?;
    let flags = |directory| rustix::fs::ioctl_getflags(directory).ok();
    let is_plain = rustix::fs::fstat(&sandbox)?.st_size <= DIRECTORY_BYTES
        && rustix::fs::flistxattr_query(&sandbox)? == 0
        && flags(&sandbox) == flags(&folder);
    if !is_plain {
        return Ok(false);
    }
    let (mut listing, mut names) = (Dir::new(sandbox)?, Vec::new());
    while let Some(entry) = listing.read().transpose()? {
        if ![c".", c".."].contains(&entry.file_name()) {
            names.push(entry);
        }
    }
    let sandbox = listing.fd()?;
    for name in names.iter().map(|entry| entry.file_name()) {
        let file = rustix::fs::statat(sandbox, name, AtFlags::SYMLINK_NOFOLLOW)?;
        let is_quick = FileType::from_raw_mode(file.st_mode) != FileType::Directory
            && file.st_blocks * 512 <= QUICK_FILE_BYTES;
        if !is_quick || names.len() > QUICK_FILES {
            return Ok(false);
        }
        rustix::fs::unlinkat(sandbox, name, AtFlags::empty())?;
    }
    let now = Timespec {
        tv_sec: 0,
        tv_nsec: UTIME_NOW,
    };
    rustix::fs::futimens(
        sandbox,
        &Timestamps {
            last_access: now,
            last_modification: now,
        },
    )?;
    Ok(true)
}
