//! A container's stdin, as a descriptor that gives the job no hold on a file of the host.
//!
//! Opening read-only is not enough: the job could reopen `/proc/self/fd/0` to write, or `fchmod` it.

use std::{
    fs::File,
    io::{self, Read, Seek},
    os::{
        fd::{AsFd, OwnedFd},
        unix::fs::MetadataExt,
    },
    path::{Path, PathBuf},
    time::Duration,
};

use rustix::{
    event::PollFlags,
    fs::{self, FileType, MemfdFlags, Mode, OFlags, SealFlags},
    io::Errno,
    mount::{OpenTreeFlags, open_tree},
    pipe::{PipeFlags, SpliceFlags, pipe_with, tee},
};

use super::{failure, tree::by_descriptor};
use crate::{
    ring::Fd,
    spawn::{self, Shared},
    spec::{Failure, Spec, Stdin},
};

/// A file up to this size is cheaper to copy than to mount.
const MAX_COPIED_BYTES: u64 = 64 << 10;
const WRITER_PAUSE: Duration = Duration::from_millis(50);
const PIPEFS_MAGIC: i64 = 0x5049_5045;

/// The stdin that `spec` names, if any. `blob` is its file, if it is one, and `dir` the container's.
/// The job sees the file's owner
/// through the maps of `idmap`, so that it can open it again as `/dev/stdin`.
pub async fn stdin(
    spec: &Spec,
    blob: Option<PathBuf>,
    dir: &Path,
    idmap: Option<Shared>,
) -> Result<Option<OwnedFd>, Failure> {
    let path = match (&spec.stdin, blob) {
        (None, _) => return Ok(None),
        (_, Some(blob)) => blob,
        (Some(Stdin::Path(path)), _) => path.clone(),
        (Some(Stdin::Content(content)), _) => {
            let stored = sealed(content.inline().unwrap_or_default());
            return stored
                .map(Some)
                .map_err(|error| failure("cannot store stdin", error));
        }
    };
    let opened = open_when_written(path.clone(), dir.to_owned(), idmap).await;
    opened
        .map(Some)
        .map_err(|error| failure(format!("cannot use {path:?} as stdin"), error))
}

async fn open_when_written(
    path: PathBuf,
    dir: PathBuf,
    idmap: Option<Shared>,
) -> io::Result<OwnedFd> {
    let named = path.clone();
    let open = move || {
        let fd = from_path(&path, &dir, idmap.as_ref())?;
        io::Result::Ok((FileType::from_raw_mode(fs::fstat(&fd)?.st_mode), fd))
    };
    let (kind, fd) = spawn::on_host_path(&named, open).await??;
    if kind == FileType::Fifo {
        await_writer(fd.try_clone()?.into()).await?;
    }
    Ok(fd)
}

/// A FIFO reads as empty until its first writer comes. An open that waited for that could not be
/// cancelled.
async fn await_writer(fifo: Fd) -> io::Result<()> {
    let (_reader, probe) = pipe_with(PipeFlags::CLOEXEC)?;
    // A poll tells of bytes and of a writer that has left, but not of one that is silent.
    while tee(&fifo, &probe, 1, SpliceFlags::NONBLOCK) == Ok(0) {
        if let Ok(ready) = tokio::time::timeout(WRITER_PAUSE, fifo.poll(PollFlags::IN)).await {
            return ready.map(drop);
        }
    }
    Ok(())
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
pub fn from_path(path: &Path, dir: &Path, idmap: Option<&Shared>) -> io::Result<OwnedFd> {
    // Only the last open is a real one, since the writer of a FIFO notices each.
    let found = File::from(fs::open(
        path,
        OFlags::PATH | OFlags::CLOEXEC,
        Mode::empty(),
    )?);
    let metadata = found.metadata()?;
    let open = || open_to_read(&found);
    if metadata.is_dir() {
        return Err(Errno::ISDIR.into());
    }
    // The files of procfs have content but no size.
    if metadata.is_file() && (1..=MAX_COPIED_BYTES).contains(&metadata.len()) {
        return sealed(File::from(open()?).take(metadata.len()));
    }
    if fs::fstatfs(&found)?.f_type == PIPEFS_MAGIC {
        return open();
    }
    if let Some(protected) = through_read_only_mount(&found, idmap)? {
        return Ok(protected);
    }
    if metadata.is_file() {
        let mut copy = tempfile::tempfile_in(dir)?;
        io::copy(&mut File::from(open()?), &mut copy)?;
        return open_to_read(&copy);
    }
    match metadata.uid() == rustix::process::geteuid().as_raw() {
        true => Err(io::Error::other(
            "only root can shield a FIFO or a device from the job; redirect sortie's own stdin",
        )),
        false => open(),
    }
}

/// Does not wait for the writer of a FIFO.
fn open_to_read(file: impl AsFd) -> io::Result<OwnedFd> {
    let flags = OFlags::RDONLY | OFlags::NONBLOCK | OFlags::NOCTTY | OFlags::CLOEXEC;
    let fd = fs::open(by_descriptor(file), flags, Mode::empty())?;
    fs::fcntl_setfl(&fd, OFlags::empty())?;
    Ok(fd)
}

/// The same file on a read-only mount that is attached nowhere. None if it cannot be mounted.
fn through_read_only_mount(file: &File, idmap: Option<&Shared>) -> io::Result<Option<OwnedFd>> {
    let flags = OpenTreeFlags::OPEN_TREE_CLONE
        | OpenTreeFlags::OPEN_TREE_CLOEXEC
        | OpenTreeFlags::AT_EMPTY_PATH;
    let mount = match open_tree(file, "", flags) {
        Err(Errno::PERM | Errno::INVAL) => return Ok(None),
        other => other?,
    };
    crate::sys::mount::make_read_only(mount.as_fd())?;
    // Where that is not supported, the job can still read the descriptor itself.
    let _ = idmap.map(|maps| spawn::idmap(&mount, maps));
    open_to_read(&mount).map(Some)
}
