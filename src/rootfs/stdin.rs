//! A container's stdin, as a descriptor that gives the job no hold on a file of the host.
//!
//! Opening read-only is not enough: the job could reopen `/proc/self/fd/0` to write, or `fchmod` it.

use std::{
    fs::File,
    io::{self, Read, Seek},
    os::fd::{AsFd, OwnedFd},
    path::Path,
};

use rustix::{
    fs::{self, MemfdFlags, Mode, OFlags, SealFlags},
    io::Errno,
    mount::{OpenTreeFlags, open_tree},
};

use super::{failure, tree::fd_path};
use crate::spec::{Failure, Spec, Stdin};

/// A file up to this size is cheaper to copy than to mount.
const MAX_COPIED_BYTES: u64 = 64 << 10;
const PIPEFS_MAGIC: i64 = 0x5049_5045;

/// The stdin that `spec` names, if any. `dir` is the container's.
pub async fn stdin(spec: &Spec, dir: &Path) -> Result<Option<OwnedFd>, Failure> {
    let opened = match &spec.stdin {
        None => return Ok(None),
        Some(Stdin::Text(text)) => {
            sealed(text.as_bytes()).map_err(|error| failure("cannot store stdin", error))
        }
        Some(Stdin::Path(path)) => {
            let (file, dir) = (path.clone(), dir.to_owned());
            let opened = tokio::task::spawn_blocking(move || from_path(&file, &dir));
            let opened = opened.await.unwrap_or_else(|error| Err(error.into()));
            opened.map_err(|error| failure(format!("cannot use {path:?} as stdin"), error))
        }
    };
    opened.map(Some)
}

/// A file in memory that nobody can change.
fn sealed(mut content: impl Read) -> io::Result<OwnedFd> {
    let flags = MemfdFlags::CLOEXEC | MemfdFlags::ALLOW_SEALING;
    let mut file = File::from(fs::memfd_create("stdin", flags)?);
    io::copy(&mut content, &mut file)?;
    let seals = SealFlags::WRITE | SealFlags::GROW | SealFlags::SHRINK | SealFlags::SEAL;
    fs::fcntl_add_seals(&file, seals)?;
    file.rewind()?;
    Ok(file.into())
}

/// May block. `dir` is the container's, for a copy where nothing can be mounted.
pub fn from_path(path: &Path, dir: &Path) -> io::Result<OwnedFd> {
    let mut file = File::from(open_to_read(path)?);
    let metadata = file.metadata()?;
    if metadata.is_dir() {
        return Err(Errno::ISDIR.into());
    }
    // The files of procfs have content but no size.
    if metadata.is_file() && (1..=MAX_COPIED_BYTES).contains(&metadata.len()) {
        return sealed(file.take(metadata.len()));
    }
    if fs::fstatfs(&file)?.f_type == PIPEFS_MAGIC {
        return Ok(file.into());
    }
    if let Some(protected) = through_read_only_mount(&file)? {
        return Ok(protected);
    }
    if metadata.is_file() {
        let mut copy = tempfile::tempfile_in(dir)?;
        io::copy(&mut file, &mut copy)?;
        return open_to_read(fd_path(&copy).as_ref());
    }
    match fs::fstat(&file)?.st_uid == rustix::process::geteuid().as_raw() {
        true => Err(io::Error::other(
            "only root can shield a FIFO or a device from the job; redirect sortie's own stdin",
        )),
        false => Ok(file.into()),
    }
}

/// Does not wait for the writer of a FIFO.
fn open_to_read(path: &Path) -> io::Result<OwnedFd> {
    let flags = OFlags::RDONLY | OFlags::NONBLOCK | OFlags::NOCTTY | OFlags::CLOEXEC;
    let fd = fs::open(path, flags, Mode::empty())?;
    fs::fcntl_setfl(&fd, OFlags::empty())?;
    Ok(fd)
}

/// The same file on a read-only mount that is attached nowhere. None if it cannot be mounted.
fn through_read_only_mount(file: &File) -> io::Result<Option<OwnedFd>> {
    let flags = OpenTreeFlags::OPEN_TREE_CLONE
        | OpenTreeFlags::OPEN_TREE_CLOEXEC
        | OpenTreeFlags::AT_EMPTY_PATH;
    let mount = match open_tree(file, "", flags) {
        Err(Errno::PERM | Errno::INVAL) => return Ok(None),
        other => other?,
    };
    crate::sys::mount::make_read_only(mount.as_fd())?;
    open_to_read(fd_path(&mount).as_ref()).map(Some)
}
