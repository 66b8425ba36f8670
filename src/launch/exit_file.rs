//! The file in which a container's init leaves the command's status and what the job has used.

use std::{
    fs::File,
    io,
    os::fd::{AsFd, BorrowedFd},
    time::{Duration, SystemTime},
};

use rustix::{
    fs::{self, MemfdFlags, Mode, OFlags, memfd_create},
    io::pread,
};

use super::{EXIT_FILE, Resources};
use crate::{
    spawn::{InitStatus, InitUsage, Shared},
    spec::Timestamp,
};

impl Resources {
    /// That of a run is in memory, since no later engine will ask for it.
    pub(super) fn create_exit_file(&self) -> io::Result<Shared> {
        let file = match self.gathered.get() {
            Some(_) => memfd_create(EXIT_FILE, MemfdFlags::CLOEXEC)?,
            None => {
                let flags = OFlags::RDWR | OFlags::CREATE | OFlags::TRUNC | OFlags::CLOEXEC;
                fs::open(self.folder.join(EXIT_FILE), flags, Mode::RUSR | Mode::WUSR)?
            }
        };
        Ok(self.exit_file.get_or_init(|| file.into()).clone())
    }

    /// Open, unless an earlier engine has made it.
    pub fn exit_file(&self) -> Option<BorrowedFd<'_>> {
        self.exit_file.get().map(AsFd::as_fd)
    }

    /// What its init has recorded, and when.
    pub fn status_by_init(&self) -> io::Result<(InitStatus, Timestamp)> {
        let file = match self.exit_file() {
            Some(file) => fs::fstat(file)?,
            None => fs::stat(self.folder.join(EXIT_FILE))?,
        };
        let written = Duration::new(file.st_mtime.max(0) as u64, file.st_mtime_nsec as u32);
        let status = InitStatus::from_length(file.st_size as u64);
        Ok((status, Timestamp(SystemTime::UNIX_EPOCH + written)))
    }

    /// `None` if it had no init, or one that was killed.
    pub fn usage_by_init(&self) -> Option<InitUsage> {
        let mut bytes = [0; InitUsage::BYTES];
        let length = match self.exit_file() {
            _ if !self.spec.has_init() => return None,
            Some(file) => pread(file, &mut bytes[..], 0),
            None => pread(
                File::open(self.folder.join(EXIT_FILE)).ok()?,
                &mut bytes[..],
                0,
            ),
        };
        (length == Ok(bytes.len())).then(|| InitUsage::parse(&bytes))?
    }
}
