//! Control files that stay open while a cgroup passes from one container to the next. Opening one
//! costs several times as much as reading it.

use std::{cell::OnceCell, io, path::PathBuf, rc::Rc};

use rustix::{
    fs::OFlags,
    process::{Resource, getrlimit},
};

use super::file;
use crate::{ring::Fd, spawn::Placement};

/// Those that every launch uses. Not `cgroup.procs`, whose list v1 caches for each descriptor.
const FILES: [(&str, OFlags); 12] = [
    ("cpu.stat", OFlags::RDONLY),
    ("cpuacct.usage", OFlags::RDWR),
    ("memory.current", OFlags::RDONLY),
    ("memory.events", OFlags::RDONLY),
    ("memory.max_usage_in_bytes", OFlags::RDWR),
    ("memory.memsw.max_usage_in_bytes", OFlags::RDWR),
    ("memory.oom_control", OFlags::RDONLY),
    ("memory.stat", OFlags::RDONLY),
    ("memory.swap.current", OFlags::RDONLY),
    ("memory.usage_in_bytes", OFlags::RDONLY),
    ("pids.current", OFlags::RDONLY),
    ("pids.events", OFlags::RDONLY),
];
const MOST_HOLDERS: u64 = 64;
/// A holder takes up to 16 descriptors, so all together take at most a sixteenth of the limit.
const DESCRIPTORS_PER_HOLDER: u64 = 16 * 16;

/// Bounds the number of cgroups that hold their files.
#[derive(Debug)]
pub struct HolderLimit {
    share: Rc<()>,
    holders: u64,
}

impl Default for HolderLimit {
    fn default() -> Self {
        let descriptors = getrlimit(Resource::Nofile).current.unwrap_or(u64::MAX);
        Self {
            share: Rc::default(),
            holders: MOST_HOLDERS.min(descriptors / DESCRIPTORS_PER_HOLDER),
        }
    }
}

impl HolderLimit {
    pub fn grant(&self) -> Option<Box<Held>> {
        let has_room = Rc::strong_count(&self.share) as u64 <= self.holders;
        has_room.then(|| {
            Box::new(Held {
                _share: self.share.clone(),
                files: Default::default(),
                placement: OnceCell::new(),
            })
        })
    }
}

#[derive(Debug)]
pub struct Held {
    _share: Rc<()>,
    files: [OnceCell<Rc<Fd>>; FILES.len()],
    pub placement: OnceCell<Placement>,
}

impl Held {
    /// `None` if `name` is not one to hold.
    pub fn file(
        &self,
        name: &str,
        path: impl FnOnce() -> Option<PathBuf>,
    ) -> Option<io::Result<Rc<Fd>>> {
        let index = FILES.iter().position(|(held, _)| *held == name)?;
        if let Some(open) = self.files[index].get() {
            return Some(Ok(open.clone()));
        }
        // Without `O_NONBLOCK` the ring would hand each read to a worker thread.
        let opened = file::open(&path()?, FILES[index].1 | OFlags::NONBLOCK);
        Some(opened.map(|fd| self.files[index].get_or_init(|| Rc::new(fd.into())).clone()))
    }
}
