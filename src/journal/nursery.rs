//! Where an engine makes the folders of containers, before it moves them to their ids.
//!
//! A folder thus appears with its owner in it. And since ext4 puts a folder near its parent, those
//! that are made together lie together, and far from any that were removed a moment ago.

use std::{
    cell::{Cell, RefCell},
    io,
    os::fd::{AsFd, BorrowedFd, OwnedFd},
    path::{Path, PathBuf},
};

use rustix::fs::{self, Mode, OFlags};

use crate::sys::spread::spread_subdirectories;

/// What the names of a nursery and of the folders in the making begin with.
const PREFIX: &str = "new-";
/// So many folders are made in one place.
const FOLDERS_EACH: u64 = 256;

#[derive(Debug)]
pub struct Nursery {
    /// The engine's directory, which serves for its first folder.
    home: PathBuf,
    made: Cell<u64>,
    current: RefCell<Option<(PathBuf, OwnedFd)>>,
}

impl Nursery {
    pub fn within(home: PathBuf) -> Self {
        Self {
            home,
            made: Cell::new(0),
            current: RefCell::default(),
        }
    }

    /// Calls `make` with a place, and a name that is free there.
    pub fn with_place<T>(&self, home: BorrowedFd, make: impl FnOnce(BorrowedFd, &str) -> T) -> T {
        let number = self.made.replace(self.made.get() + 1);
        if number % FOLDERS_EACH == 1 {
            // If this fails, as on a full disk, the old place has to do.
            let _ = self.move_on();
        }
        let current = self.current.borrow();
        let place = current.as_ref().map_or(home, |(_, folder)| folder.as_fd());
        make(place, &format!("{PREFIX}{number}"))
    }

    fn move_on(&self) -> io::Result<()> {
        if self.current.borrow().is_none() {
            spread_subdirectories(&self.home);
        }
        let path = (self.home).join(format!("{PREFIX}{:016x}", fastrand::u64(..)));
        fs::mkdir(&path, Mode::RWXU)?;
        let folder = fs::open(&path, OFlags::PATH | OFlags::CLOEXEC, Mode::empty())?;
        match self.current.replace(Some((path, folder))) {
            Some((earlier, _)) => Ok(fs::rmdir(earlier)?),
            None => Ok(()),
        }
    }

    /// Removes what this engine, or a dead one before it, has left.
    pub fn clear(&self) -> io::Result<()> {
        self.current.take();
        let is_ours = |path: &Path| {
            let name = path.file_name().unwrap_or_default();
            name.as_encoded_bytes().starts_with(PREFIX.as_bytes())
        };
        for entry in std::fs::read_dir(&self.home)? {
            let path = entry?.path();
            if is_ours(&path) {
                std::fs::remove_dir_all(path)?;
            }
        }
        Ok(())
    }
}
