//! Tells whether a container has changed anything in a prepared base.
//!
//! A job can set a file's other times at will, but every change to a file, or to the entries of a
//! directory, moves its change time. In an overlay the first change to anything makes an entry in
//! the top directory.

use std::{ffi::CString, io, os::fd::OwnedFd, time::Duration};

use rustix::{
    fs::{AtFlags, Dir, Mode, OFlags, openat, statat},
    io::Errno,
    time::{ClockId, clock_gettime},
};

/// Those directories of a root that a job or its mount points can add to.
const IN_ROOT: [&str; 4] = [".", "etc", "tmp", "var"];

/// The times of a file's last change, write and read. `None` if there is no such file.
type Stamp = Option<[(i64, i64); 3]>;

pub struct Witness {
    directories: Vec<(OwnedFd, Vec<CString>)>,
    stamps: Vec<Stamp>,
}

impl Witness {
    /// Returns once any later change is sure to get a later time.
    pub async fn new(dev: OwnedFd, root: Option<OwnedFd>) -> io::Result<Self> {
        let listing = Dir::new(openat(
            &dev,
            ".",
            OFlags::DIRECTORY | OFlags::CLOEXEC,
            Mode::empty(),
        )?)?;
        let names = listing.map(|entry| Ok(entry?.file_name().to_owned()));
        let mut names = names.collect::<io::Result<Vec<_>>>()?;
        names.retain(|name| **name != *c"..");
        names.push(c"pts/ptmx".into());
        let in_root = IN_ROOT.into_iter().flat_map(CString::new).collect();
        let directories = [(dev, names)]
            .into_iter()
            .chain(root.map(|root| (root, in_root)))
            .collect();
        let mut witness = Self {
            directories,
            stamps: Vec::new(),
        };
        witness.stamps = witness.look()?;
        // Files get the time of the last tick, and on some file systems that of the last second.
        let later = witness
            .stamps
            .iter()
            .flatten()
            .map(|[changed, ..]| match *changed {
                (seconds, 0) => (seconds + 1, 0),
                exact => exact,
            });
        let later = later.max().unwrap_or_default();
        while let now = clock_gettime(ClockId::RealtimeCoarse)
            && (now.tv_sec, now.tv_nsec) <= later
        {
            tokio::time::sleep(Duration::from_millis(1)).await;
        }
        Ok(witness)
    }

    fn look(&self) -> io::Result<Vec<Stamp>> {
        let files = self
            .directories
            .iter()
            .flat_map(|(fd, names)| names.iter().map(move |name| (fd, name)));
        let stamp = |(fd, name)| match statat(fd, name, AtFlags::SYMLINK_NOFOLLOW) {
            Ok(file) => Ok(Some([
                (file.st_ctime, file.st_ctime_nsec as i64),
                (file.st_mtime, file.st_mtime_nsec as i64),
                (file.st_atime, file.st_atime_nsec as i64),
            ])),
            Err(Errno::NOENT) => Ok(None),
            Err(error) => Err(error.into()),
        };
        files.map(stamp).collect()
    }

    pub fn saw_no_change(&self) -> bool {
        self.look().is_ok_and(|stamps| stamps == self.stamps)
    }
}
