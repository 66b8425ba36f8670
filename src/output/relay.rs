//! Copies a pipe or a terminal to the caller of a foreground container, to a log, or to both.

use std::{
    cell::RefCell,
    fs::File,
    io::{self, ErrorKind, Write},
    os::{fd::OwnedFd, unix::fs::MetadataExt},
    rc::Rc,
};

use bytes::Bytes;
use rustix::{
    fs::FileType,
    net::{AddressFamily, SocketType, sockopt},
};

use super::{Spool, log::Log, meter::Meter};
use crate::ring::Fd;

pub const CHUNK_BYTES: usize = 64 << 10;
const PIPEFS_MAGIC: i64 = 0x5049_5045;

/// Whether a job may hold `fd` itself. Through a file or a terminal it could read back, chmod or
/// type into what is the host's, and a network socket it could connect elsewhere.
pub fn is_harmless(fd: &OwnedFd) -> bool {
    match rustix::fs::fstat(fd).map(|stat| FileType::from_raw_mode(stat.st_mode)) {
        Ok(FileType::Fifo) => rustix::fs::fstatfs(fd).is_ok_and(|fs| fs.f_type == PIPEFS_MAGIC),
        Ok(FileType::Socket) => {
            sockopt::socket_domain(fd) == Ok(AddressFamily::UNIX)
                && sockopt::socket_type(fd) == Ok(SocketType::STREAM)
                && rustix::net::getpeername(fd).is_ok()
        }
        _ => false,
    }
}

/// For a [harmless](is_harmless) one that a job gets. Its root has another id on the host, and must
/// still be able to open a pipe again as `/dev/stdout`. A pipe has no name, so that reaches nobody else.
pub fn hand_over(fd: OwnedFd) -> OwnedFd {
    let _ = rustix::fs::fchmod(&fd, super::fifo::REOPENABLE);
    fd
}

pub fn is_same_file(one: &OwnedFd, other: &OwnedFd) -> bool {
    let identity = |fd| rustix::fs::fstat(fd).map(|stat| (stat.st_dev, stat.st_ino));
    identity(one).is_ok_and(|one| identity(other) == Ok(one))
}

/// One of the caller's own descriptors, or what keeps the bytes for a client.
pub enum Outlet {
    /// Written by plain calls. The ring does not lock a file's position, so processes that share
    /// one redirection would overwrite each other.
    File(File),
    Stream(Fd),
    Spool(Rc<RefCell<Spool>>),
}

impl From<OwnedFd> for Outlet {
    fn from(fd: OwnedFd) -> Self {
        let file = File::from(fd);
        let kind = file
            .metadata()
            .map(|file| FileType::from_raw_mode(file.mode()));
        match kind {
            Ok(FileType::RegularFile | FileType::BlockDevice) => Self::File(file),
            _ => Self::Stream(OwnedFd::from(file).into()),
        }
    }
}

impl Outlet {
    async fn write(&mut self, bytes: Bytes) -> io::Result<()> {
        match self {
            Self::File(file) => file.write_all(&bytes),
            Self::Spool(spool) => spool.borrow_mut().write_all(&bytes),
            Self::Stream(stream) => stream.write_all(bytes).await,
        }
    }
}

pub struct Relay {
    pub source: Fd,
    pub outlet: Option<Outlet>,
    pub log: Option<Log>,
}

impl Relay {
    /// Copies until the writers are gone and the source is empty, or the limit is passed.
    pub async fn copy(mut self, meter: Rc<Meter>) {
        while meter.await_bytes(&self.source).await {
            let mut bytes = match self.source.read(CHUNK_BYTES).await {
                Ok(bytes) if !bytes.is_empty() => bytes,
                // A terminal says EIO where a pipe says nothing.
                Err(error) if error.raw_os_error() != Some(libc::EIO) => {
                    meter.fail("cannot read the output", error);
                    break;
                }
                _ => break,
            };
            let room = meter.room();
            let over = bytes.len() as u64 > room;
            if over {
                bytes.truncate(room as usize);
                meter.exceed();
            }
            meter.count(bytes.len() as u64);
            if !self.deliver(bytes, &meter).await {
                // Closing the source gives the job the SIGPIPE that it would have had on its own.
                return;
            }
            if over {
                break;
            }
        }
        // A close now would end the job with SIGPIPE or SIGHUP, and hide its true status.
        meter.until_ended().await;
    }

    /// False means that the caller's reader has gone.
    async fn deliver(&mut self, bytes: Bytes, meter: &Meter) -> bool {
        if let Some(log) = self.log.as_mut().filter(|log| !log.is_abandoned()) {
            match log.write(bytes.clone()).await {
                Ok(()) => meter.note(log).await,
                Err(error) => log.abandon(error, meter),
            }
        }
        let Some(outlet) = &mut self.outlet else {
            return true;
        };
        match outlet.write(bytes).await {
            Ok(()) => {}
            Err(error) if is_gone(&error) => {
                meter.lose();
                return false;
            }
            Err(error) => {
                meter.fail("cannot pass the output on", error);
                self.outlet = None;
            }
        }
        true
    }
}

fn is_gone(error: &io::Error) -> bool {
    matches!(
        error.kind(),
        ErrorKind::BrokenPipe | ErrorKind::ConnectionReset
    )
}
