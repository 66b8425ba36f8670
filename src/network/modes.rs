//! The modes and owners of a network namespace's files in `/proc/net`. The host's root can change
//! them with no capability, and they then show in every procfs.

use std::{ffi::CStr, mem::MaybeUninit, os::fd::AsFd};

use rustix::{
    fs::{AtFlags, CWD, FileType, Mode, OFlags, RawDir, openat, statat},
    io::Result,
};

/// The mode, uid and gid of each file, in the order of the listing.
#[derive(Clone, PartialEq)]
pub struct Modes(Vec<[u32; 3]>);

impl Modes {
    /// Of the namespace that the calling thread is in.
    pub fn of_this_thread() -> Result<Self> {
        let mut modes = Self(Vec::with_capacity(128));
        modes.add(CWD, c"/proc/thread-self/net").map(|()| modes)
    }

    fn add(&mut self, parent: impl AsFd, path: &CStr) -> Result<()> {
        let flags = OFlags::DIRECTORY | OFlags::CLOEXEC;
        let folder = openat(parent, path, flags, Mode::empty())?;
        let mut buffer = [MaybeUninit::uninit(); 4096];
        let mut entries = RawDir::new(&folder, &mut buffer);
        while let Some(entry) = entries.next().transpose()? {
            let name = entry.file_name();
            if [c".", c".."].contains(&name) {
                continue;
            }
            let found = statat(&folder, name, AtFlags::SYMLINK_NOFOLLOW)?;
            if entry.file_type() == FileType::Directory {
                self.add(&folder, name)?;
            }
            self.0.push([found.st_mode, found.st_uid, found.st_gid]);
        }
        Ok(())
    }
}
