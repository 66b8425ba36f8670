//! The file in which a container's init leaves the command's status and what the job has used.

use std::{
    fs::{self, File, Metadata},
    io,
    os::unix::fs::FileExt,
    sync::Arc,
};

use rustix::fs::{MemfdFlags, memfd_create};

use super::{EXIT_FILE, Resources};
use crate::spawn::{InitUsage, Shared};

impl Resources {
    /// That of a run is in memory, since no later engine will ask for it.
    pub(super) fn create_exit_file(&self) -> io::Result<Shared> {
        if self.gathered.get().is_none() {
            return Ok(Arc::new(File::create(self.folder.join(EXIT_FILE))?.into()));
        }
        let file = memfd_create(EXIT_FILE, MemfdFlags::CLOEXEC)?;
        let _ = self.exit_file.set(file.try_clone()?.into());
        Ok(file.into())
    }

    pub fn exit_file_metadata(&self) -> io::Result<Metadata> {
        match self.exit_file.get() {
            Some(file) => file.metadata(),
            None => fs::metadata(self.folder.join(EXIT_FILE)),
        }
    }

    /// `None` if it had no init, or one that was killed.
    pub fn usage_by_init(&self) -> Option<InitUsage> {
        let mut bytes = [0; InitUsage::BYTES];
        let read = match self.exit_file.get() {
            _ if !self.spec.has_init() => return None,
            Some(file) => file.read_exact_at(&mut bytes, 0),
            None => File::open(self.folder.join(EXIT_FILE))
                .and_then(|file| file.read_exact_at(&mut bytes, 0)),
        };
        read.ok().and_then(|()| InitUsage::parse(&bytes))
    }
}
