//! A named FIFO between a container and a log.
//!
//! The container holds it open for reading too, so it outlives an engine with its bytes in it and
//! the writer gets no SIGPIPE. The engine's [keeper](crate::spawn::Keeper) holds it past the container's
//! end. Bytes move by splice alone: each is always in the FIFO or in the log.

use std::{
    fs,
    io::{self, ErrorKind},
    os::fd::{AsFd, OwnedFd},
    path::{Path, PathBuf},
    rc::Rc,
    sync::Arc,
    time::Duration,
};

use rustix::{
    fs::{CWD, FileType, Gid, Mode, OFlags, Uid},
    io::Errno,
};

use super::{log::Log, meter::Meter};
use crate::{ring::Fd, sys::clock::TOUCHED};

/// What a pipe holds at first.
const USUAL_PIPE_BYTES: usize = 64 << 10;
/// The most for one splice, and what the pipe of a flooding container grows to.
const LARGE_PIPE_BYTES: u32 = 1 << 20;
/// Lets a job of any uid reopen it as `/dev/stdout`. The directory keeps everybody else out.
pub const REOPENABLE: Mode = Mode::from_raw_mode(0o666);

/// Whose a FIFO is. That user can hand it on to another, as many an entrypoint does.
pub type Owner = (Uid, Gid);

pub struct Fifo {
    pipe: Fd,
    log: Log,
    path: PathBuf,
    /// It stays for the next container.
    is_spare: bool,
}

/// Where a container's FIFOs are.
#[derive(Clone, Copy)]
pub enum Place<'a> {
    BesideLogs,
    /// A folder that passes from one container to the next, and only if no process is left that could
    /// hold its streams. The FIFOs stay there, since making and removing an inode is dear.
    Spares(&'a Path),
}

impl Place<'_> {
    fn path(self, log: &Log) -> PathBuf {
        let beside = log.path().with_extension("fifo");
        match (self, beside.file_name()) {
            (Self::Spares(folder), Some(name)) => folder.join(name),
            _ => beside,
        }
    }
}

fn open(path: &Path, access: OFlags) -> Result<OwnedFd, Errno> {
    rustix::fs::open(path, access | OFlags::CLOEXEC, Mode::empty())
}

/// Opens a FIFO that an earlier container has had, unless that has left anything on it.
fn reuse(path: &Path, owner: Owner) -> Result<OwnedFd, Errno> {
    let end = open(path, OFlags::RDWR)?;
    let found = rustix::fs::fstat(&end)?;
    let mut names = [0; 64];
    let length = rustix::fs::flistxattr(&end, &mut names[..])?;
    let is_as_new = Mode::from_raw_mode(found.st_mode) == REOPENABLE
        && (found.st_uid, found.st_gid) == (owner.0.as_raw(), owner.1.as_raw())
        && matches!(&names[..length], b"" | b"security.selinux\0");
    if !is_as_new {
        return Err(Errno::STALE);
    }
    rustix::fs::futimens(&end, &TOUCHED).map(|()| end)
}

fn make(path: &Path, owner: Owner) -> Result<OwnedFd, Errno> {
    rustix::fs::mknodat(CWD, path, FileType::Fifo, REOPENABLE, 0)?;
    let end = open(path, OFlags::RDWR)?;
    rustix::fs::fchown(&end, Some(owner.0), Some(owner.1))?;
    rustix::fs::fchmod(&end, REOPENABLE).map(|()| end)
}

impl Fifo {
    /// Also returns the container's end.
    pub fn create(log: Log, place: Place, owner: Owner) -> io::Result<(Self, Arc<OwnedFd>)> {
        let path = place.path(&log);
        let is_spare = matches!(place, Place::Spares(_));
        let end = match is_spare.then(|| reuse(&path, owner)) {
            Some(Ok(reused)) => reused,
            None | Some(Err(Errno::NOENT)) => make(&path, owner)?,
            Some(Err(_)) => rustix::fs::unlink(&path).and_then(|()| make(&path, owner))?,
        };
        let end = Arc::new(end);
        let fifo = Self {
            pipe: end.clone().into(),
            log,
            path,
            is_spare,
        };
        Ok((fifo, end))
    }

    /// Gives `None` if there is nothing left to copy.
    pub fn reopen(log: Log, spares: &Path, meter: &Meter) -> io::Result<Option<Self>> {
        let mut path = Place::BesideLogs.path(&log);
        if !path.exists() {
            path = Place::Spares(spares).path(&log);
        }
        meter.count(log.end());
        if log.is_abandoned() {
            let what = format!("an earlier engine could not write {:?}", log.path());
            meter.fail(what, io::Error::other("the disk was full or failing"));
        }
        // This open succeeds only while somebody has the FIFO open to read. If nobody has, the
        // bytes that were in it went with the last holder.
        match open(&path, OFlags::WRONLY | OFlags::NONBLOCK) {
            Ok(_holder) => {
                let pipe = open(&path, OFlags::RDWR)?.into();
                return Ok(Some(Self {
                    pipe,
                    log,
                    path,
                    is_spare: false,
                }));
            }
            Err(Errno::NXIO) => {
                meter.lose_unwatched();
                fs::remove_file(path)?;
            }
            Err(Errno::NOENT) if log.path().exists() => meter.lose(),
            Err(Errno::NOENT) => {}
            Err(error) => return Err(error.into()),
        }
        Ok(None)
    }

    /// Copies until the writers are dead and it is empty, or the limit is passed.
    /// It begins after `delay`, or at the end of the writers.
    pub async fn copy(mut self, meter: Rc<Meter>, delay: Duration) {
        if !delay.is_zero() {
            let _ = tokio::time::timeout(delay, meter.until_ended()).await;
        }
        let mut grown = false;
        while meter.await_bytes(&self.pipe).await {
            // Boxed, so that a silent container does not pay for the state of a copy.
            match Box::pin(self.move_some(&meter)).await {
                None => break,
                Some(moved) if moved >= USUAL_PIPE_BYTES && !grown => {
                    grown = true;
                    self.grow();
                }
                Some(_) => {}
            }
        }
        meter.until_ended().await;
        // Bytes that are left in it, and its size, last for as long as anybody has it open.
        if !self.is_spare || grown || !meter.report().complete {
            let _ = fs::remove_file(&self.path);
        }
    }

    /// One splice, after which every other container has its turn. `None` means stop.
    async fn move_some(&mut self, meter: &Meter) -> Option<usize> {
        let _turn = meter.turn.lock().await;
        let most = meter.room().min(LARGE_PIPE_BYTES.into()) as u32;
        if most == 0 {
            // What is over stays in the FIFO, so a later engine comes to the same verdict.
            meter.exceed();
            return None;
        }
        let moved = match self.log.is_abandoned() {
            true => discard(&self.pipe, most).await,
            // Most jobs print little and end.
            false if meter.has_ended() && self.log.end() == 0 => {
                self.log.splice_little_from(&self.pipe, most).await
            }
            false => self.log.splice_from(&self.pipe, most).await,
        };
        match moved {
            Ok(moved) => {
                meter.count(moved as u64);
                meter.note(&self.log).await;
                return Some(moved);
            }
            Err(error)
                if matches!(error.kind(), ErrorKind::WouldBlock | ErrorKind::Interrupted) => {}
            Err(_) if self.log.is_abandoned() => return None,
            Err(error) => self.log.abandon(error, meter),
        }
        Some(0)
    }

    /// Fewer, larger splices. Off this thread, because a job can hold the lock of its pipe.
    fn grow(&self) {
        if let Ok(pipe) = self.pipe.as_fd().try_clone_to_owned() {
            let grow = move || rustix::pipe::fcntl_setpipe_size(pipe, LARGE_PIPE_BYTES as usize);
            tokio::task::spawn_local(crate::spawn::off_thread(grow));
        }
    }
}

/// By splice, since a read would wait for good if the job took its own bytes back first.
async fn discard(pipe: &Fd, most: u32) -> io::Result<usize> {
    let null = fs::File::options().write(true).open("/dev/null")?;
    pipe.splice_to(&OwnedFd::from(null).into(), most).await
}
