//! The folders of runs, in their engine's directory. On a disk, making and removing a directory is
//! among the dearest parts of a launch, so one that is provably as new serves the next run.

use std::{
    cell::{Cell, RefCell},
    collections::HashMap,
    fs::{self, DirBuilder},
    io,
    os::unix::fs::DirBuilderExt,
    path::{Path, PathBuf},
    sync::Arc,
};

use crate::{
    image::RUNS,
    rootfs::{self, Writable},
    spawn,
    spec::{Failure, Stage},
};

const MAX_IDLE: usize = 64;

pub struct Folders {
    home: Arc<Path>,
    next: Cell<u64>,
    /// Each with its sandbox.
    idle: RefCell<Vec<(PathBuf, Writable)>>,
    lent: RefCell<HashMap<PathBuf, Writable>>,
}

impl Folders {
    /// `home` is the engine's directory. Touches nothing.
    pub fn new(home: &Path) -> Self {
        Self {
            home: home.into(),
            // Those of a dead engine may still be there.
            next: fastrand::u64(..1 << 40).into(),
            idle: RefCell::default(),
            lent: RefCell::default(),
        }
    }

    /// A directory on the same file system, which is always there.
    pub fn beside(&self) -> Arc<Path> {
        self.home.clone()
    }

    pub fn take(&self) -> io::Result<PathBuf> {
        let idle = self.idle.borrow_mut().pop();
        let (folder, sandbox) = idle.map_or_else(|| self.make(), Ok)?;
        self.lent.borrow_mut().insert(folder.clone(), sandbox);
        Ok(folder)
    }

    fn make(&self) -> io::Result<(PathBuf, Writable)> {
        let runs = self.home.join(RUNS);
        if DirBuilder::new().mode(0o755).create(&runs).is_ok() {
            crate::sys::spread::spread_subdirectories(&runs);
        }
        let folder = runs.join(format!("{:x}", self.next.replace(self.next.get() + 1)));
        DirBuilder::new().mode(0o755).create(&folder)?;
        let sandbox = folder.join(rootfs::SANDBOX);
        let made = DirBuilder::new().mode(0o755).create(&sandbox);
        let made = made.and_then(|()| Writable::empty_folder(&sandbox));
        made.map(|sandbox| (folder.clone(), sandbox))
            .inspect_err(|_| drop(rootfs::remove(&folder)))
    }

    /// With `reusable`, nothing outside the container can have a hold on its sandbox, and the
    /// folder has nothing else. It may be repeated after a failure.
    pub async fn release(&self, folder: &Path, reusable: bool) -> Result<(), Failure> {
        let sandbox = self.lent.borrow_mut().remove(folder);
        if let Some(mut sandbox) = sandbox.filter(|_| reusable)
            && self.idle.borrow().len() < MAX_IDLE
            && sandbox.undo_quickly().is_ok_and(|is_undone| is_undone)
        {
            self.idle.borrow_mut().push((folder.into(), sandbox));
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
