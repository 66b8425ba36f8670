//! A named FIFO between a container and a log.
//!
//! The container holds it open for reading too, so it outlives an engine with its bytes in it and
//! the writer gets no SIGPIPE. Bytes move by splice alone: each is always in the FIFO or in the log.

use std::{
    fs,
    io::{self, ErrorKind},
    os::fd::{AsFd, OwnedFd},
    path::{Path, PathBuf},
    rc::Rc,
};

use rustix::{
    fs::{CWD, FileType, Mode, OFlags, Timespec, Timestamps, UTIME_NOW},
    io::Errno,
};

use super::{log::Log, meter::Meter};
use crate::ring::Fd;

/// What a pipe holds at first.
const USUAL_PIPE_BYTES: usize = 64 << 10;
/// The most for one splice, and what the pipe of a flooding container grows to.
const LARGE_PIPE_BYTES: u32 = 1 << 20;
/// Lets a job of any uid reopen it as `/dev/stdout`. The directory keeps everybody else out.
pub const REOPENABLE: Mode = Mode::from_raw_mode(0o666);

pub struct Fifo {
    pipe: Fd,
    log: Log,
}

fn path(log: &Log) -> PathBuf {
    log.path().with_extension("fifo")
}

fn open(log: &Log, access: OFlags) -> Result<OwnedFd, Errno> {
    rustix::fs::open(path(log), access | OFlags::CLOEXEC, Mode::empty())
}

/// Links the FIFO `spare` into place, and takes from it all that an earlier job could have left.
fn reuse(log: &Log, spare: &Path) -> io::Result<OwnedFd> {
    fs::hard_link(spare, path(log))?;
    let reset = || {
        let end = open(log, OFlags::RDWR)?;
        if rustix::io::ioctl_fionread(&end)? > 0 {
            return Err(Errno::NOTEMPTY);
        }
        rustix::fs::fchown(
            &end,
            Some(rustix::process::geteuid()),
            Some(rustix::process::getegid()),
        )?;
        match rustix::fs::fremovexattr(&end, c"system.posix_acl_access") {
            Ok(()) | Err(Errno::NODATA | Errno::OPNOTSUPP) => {}
            Err(error) => return Err(error),
        }
        let now = Timespec {
            tv_sec: 0,
            tv_nsec: UTIME_NOW,
        };
        rustix::fs::futimens(
            &end,
            &Timestamps {
                last_access: now,
                last_modification: now,
            },
        )?;
        Ok(end)
    };
    Ok(reset().inspect_err(|_| _ = [&path(log), spare].map(fs::remove_file))?)
}

impl Fifo {
    /// Also returns the container's end. In the folder `spares` the FIFO is kept for the next
    /// container, since making and removing an inode costs far more than a link.
    pub fn create(log: Log, spares: Option<&Path>) -> io::Result<(Self, OwnedFd)> {
        let spare = spares
            .zip(path(&log).file_name())
            .map(|(spares, name)| spares.join(name));
        let theirs = match spare.as_ref().and_then(|spare| reuse(&log, spare).ok()) {
            Some(reused) => reused,
            None => {
                rustix::fs::mknodat(CWD, path(&log), FileType::Fifo, REOPENABLE, 0)?;
                spare.inspect(|spare| _ = fs::hard_link(path(&log), spare));
                open(&log, OFlags::RDWR)?
            }
        };
        rustix::fs::fchmod(&theirs, REOPENABLE)?;
        let pipe = theirs.try_clone()?.into();
        Ok((Self { pipe, log }, theirs))
    }

    /// Gives `None` if there is nothing left to copy.
    pub fn reopen(log: Log, meter: &Meter) -> io::Result<Option<Self>> {
        meter.count(log.end());
        if log.is_abandoned() {
            let what = format!("an earlier engine could not write {:?}", log.path());
            meter.fail(what, io::Error::other("the disk was full or failing"));
        }
        // This open succeeds only while somebody has the FIFO open to read. If nobody has, the
        // bytes that were in it went with the last holder.
        match open(&log, OFlags::WRONLY | OFlags::NONBLOCK) {
            Ok(_holder) => {
                let pipe = open(&log, OFlags::RDWR)?.into();
                return Ok(Some(Self { pipe, log }));
            }
            Err(Errno::NXIO) => {
                meter.lose();
                fs::remove_file(path(&log))?;
            }
            Err(Errno::NOENT) if log.path().exists() => meter.lose(),
            Err(Errno::NOENT) => {}
            Err(error) => return Err(error.into()),
        }
        Ok(None)
    }

    /// Copies until the writers are dead and it is empty, or the limit is passed.
    pub async fn copy(mut self, meter: Rc<Meter>) {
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
        let _ = fs::remove_file(path(&self.log));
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
