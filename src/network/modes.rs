//! The modes and owners of a network namespace's files in `/proc/net`. The host's root can change
//! them with no capability, and they then show in every procfs.

use std::{
    ffi::{CStr, CString},
    os::fd::AsFd,
};

use rustix::{
    fs::{AtFlags, CWD, Dir, FileType, Mode, OFlags, openat, statat},
    io::Result,
};

#[derive(Clone, PartialEq)]
pub struct Modes(Vec<Entry>);

#[derive(Clone, PartialEq)]
struct Entry {
    name: CString,
    mode: u32,
    uid: u32,
    gid: u32,
}

impl Modes {
    /// Of the namespace that the calling thread is in.
    pub fn of_this_thread() -> Result<Self> {
        let mut modes = Self(Vec::new());
        modes.add(CWD, c"/proc/thread-self/net").map(|()| modes)
    }

    fn add(&mut self, parent: impl AsFd, path: &CStr) -> Result<()> {
        let flags = OFlags::DIRECTORY | OFlags::CLOEXEC;
        let folder = openat(parent, path, flags, Mode::empty())?;
        for entry in Dir::read_from(&folder)? {
            let name = entry?.file_name().to_owned();
            if [c".", c".."].contains(&&*name) {
                continue;
            }
            let found = statat(&folder, &name, AtFlags::SYMLINK_NOFOLLOW)?;
            if FileType::from_raw_mode(found.st_mode) == FileType::Directory {
                self.add(&folder, &name)?;
            }
            self.0.push(Entry {
                name,
                mode: found.st_mode,
                uid: found.st_uid,
                gid: found.st_gid,
            });
        }
        Ok(())
    }
}
