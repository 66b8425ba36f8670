//! Leases on the logs of containers. The folder of a container that is removed under a lease moves
//! to the trash, where it stays until the last reader is done. The next front empties the trash, so
//! these leases need no record.

use std::{
    collections::HashMap,
    io::ErrorKind,
    ops::Deref,
    path::{Path, PathBuf},
    sync::{
        Arc, PoisonError, RwLock, Weak,
        atomic::{AtomicBool, Ordering::Relaxed},
    },
};

use crate::{
    engine,
    journal::Directory,
    rootfs,
    service::Shared,
    spec::{Failure, Id},
};

#[derive(Default)]
pub struct Leases {
    by_id: Shared<HashMap<Id, Weak<Folder>>>,
    /// Those that a removal has found.
    doomed: Shared<Vec<Weak<Folder>>>,
}

#[derive(Clone)]
pub struct LogLease(Arc<Folder>);

struct Folder {
    id: Id,
    /// Held for reading during a read, and for writing while the folder moves.
    path: RwLock<PathBuf>,
    is_in_trash: AtomicBool,
}

impl Leases {
    /// The container need not exist yet.
    pub fn take(&self, directory: &Directory, id: Id) -> LogLease {
        if let Some(lease) = self.find(&id) {
            return lease;
        }
        let folder = Arc::new(Folder {
            path: directory.container(&id).into(),
            id: id.clone(),
            is_in_trash: AtomicBool::new(false),
        });
        let mut by_id = self.by_id.lock();
        if by_id.len() == by_id.capacity() {
            by_id.retain(|_, folder| folder.strong_count() > 0);
        }
        by_id.insert(id, Arc::downgrade(&folder));
        LogLease(folder)
    }

    fn find(&self, id: &Id) -> Option<LogLease> {
        let lease = LogLease(self.by_id.lock().get(id)?.upgrade()?);
        (!lease.is_removed()).then_some(lease)
    }

    /// For a removal, which has to go through [`LogLease::remove_container`] if there is a lease.
    pub fn before_removal(&self, id: &Id) -> Option<LogLease> {
        let lease = self.find(id)?;
        let mut doomed = self.doomed.lock();
        doomed.retain(|folder| folder.strong_count() > 0);
        doomed.push(Arc::downgrade(&lease.0));
        Some(lease)
    }

    /// Those whose folders may be in the trash.
    pub fn doomed(&self) -> Vec<LogLease> {
        let doomed = self.doomed.lock();
        doomed
            .iter()
            .filter_map(Weak::upgrade)
            .map(LogLease)
            .collect()
    }
}

impl LogLease {
    pub fn id(&self) -> &Id {
        &self.0.id
    }

    pub fn is_removed(&self) -> bool {
        self.0.is_in_trash.load(Relaxed)
    }

    /// The folder stays there while the value lives. It may block.
    pub fn folder(&self) -> impl Deref<Target = PathBuf> {
        self.0.path.read().unwrap_or_else(PoisonError::into_inner)
    }

    /// As [`folder`](Self::folder), but `None` while the folder moves.
    pub fn try_folder(&self) -> Option<impl Deref<Target = PathBuf>> {
        self.0.path.try_read().ok()
    }

    pub fn is_at(&self, path: &Path) -> bool {
        *self.folder() == path
    }

    /// Frees the container's id, and leaves its files to the readers. It blocks.
    pub fn remove_container(&self, directory: &Directory) -> Result<(), Failure> {
        let mut path = self.0.path.write().unwrap_or_else(PoisonError::into_inner);
        match directory.discard(self.id()) {
            Ok(discarded) => {
                *path = discarded;
                self.0.is_in_trash.store(true, Relaxed);
                Ok(())
            }
            Err(error) if error.kind() == ErrorKind::NotFound => Ok(()),
            // A rename can need a free block. Making room goes before the readers.
            Err(_) => engine::forget(directory, self.id()),
        }
    }
}

impl Drop for Folder {
    fn drop(&mut self) {
        if !*self.is_in_trash.get_mut() {
            return;
        }
        let path = std::mem::take(self.path.get_mut().unwrap_or_else(PoisonError::into_inner));
        // What cannot be removed is left to the next front.
        let remove = move || drop(rootfs::remove(&path));
        match tokio::runtime::Handle::try_current() {
            Ok(front) => drop(front.spawn(crate::spawn::off_thread(remove))),
            Err(_) => remove(),
        }
    }
}
