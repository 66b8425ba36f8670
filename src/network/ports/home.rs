//! The cgroups that hold the processes of one container, without those of its children.

use std::{
    cell::Cell,
    path::{Path, PathBuf},
};

use super::diag::Listener;
use crate::cgroup::{OWN, read_pids};

pub struct Home {
    folder: PathBuf,
    /// On cgroup v2, where a socket names the cgroup that made it.
    id: Option<u64>,
    /// Of the leaf that its processes are moved to on v2, when it gets its first child.
    leaf_id: Cell<Option<u64>>,
}

fn id_of(cgroup: &Path) -> Option<u64> {
    rustix::fs::stat(cgroup).ok().map(|folder| folder.st_ino)
}

impl Home {
    pub fn new(folder: PathBuf) -> Self {
        let is_unified = rustix::fs::statfs(&folder)
            .is_ok_and(|system| system.f_type == libc::CGROUP2_SUPER_MAGIC);
        Self {
            id: is_unified.then(|| id_of(&folder)).flatten(),
            leaf_id: Cell::new(None),
            folder,
        }
    }

    /// Tells whether it has found a leaf that was not known.
    pub fn find_leaf(&self) -> bool {
        if self.id.is_none() || self.leaf_id.get().is_some() {
            return false;
        }
        self.leaf_id.set(id_of(&self.folder.join(OWN)));
        self.leaf_id.get().is_some()
    }

    pub fn may_have_made(&self, listener: &Listener) -> bool {
        let can_tell = self.id.is_some() && listener.cgroup.is_some();
        !can_tell || [self.id, self.leaf_id.get()].contains(&listener.cgroup)
    }

    /// The list is empty if the cgroup is gone.
    pub async fn processes(&self) -> Vec<i32> {
        let leaf = self.leaf_id.get().map(|_| self.folder.join(OWN));
        let mut pids = Vec::new();
        for cgroup in [&self.folder].into_iter().chain(&leaf) {
            pids.extend(read_pids(cgroup).await.unwrap_or_default());
        }
        pids
    }
}
