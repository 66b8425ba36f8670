//! The same reads and waits on a thread that has no ring, with epoll and ordinary calls.
//!
//! This is for `sortie-oci`, which has to work where io_uring is switched off, and lives too
//! briefly to earn back a ring and its worker threads. Nothing is in flight between two calls, so
//! closing a descriptor is always safe.

use std::{io, os::fd::BorrowedFd};

use bytes::Bytes;
use rustix::{
    buffer::spare_capacity,
    event::{PollFd, PollFlags},
    io::{Errno, retry_on_intr},
};
use tokio::io::{Interest, unix::AsyncFd};

/// As [`block_on`](super::block_on), without a ring.
pub fn block_on_plain<T>(future: impl Future<Output = T>) -> io::Result<T> {
    let runtime = tokio::runtime::Builder::new_current_thread()
        .enable_all()
        .build()?;
    Ok(tokio::task::LocalSet::new().block_on(&runtime, future))
}

fn ready_now(fd: BorrowedFd, events: PollFlags) -> io::Result<Option<PollFlags>> {
    let mut entry = [PollFd::new(&fd, events)];
    retry_on_intr(|| rustix::event::poll(&mut entry, Some(&Default::default())))?;
    Ok(Some(entry[0].revents()).filter(|ready| !ready.is_empty()))
}

pub async fn poll(fd: BorrowedFd<'_>, events: PollFlags) -> io::Result<PollFlags> {
    if let Some(ready) = ready_now(fd, events)? {
        return Ok(ready);
    }
    let kinds = [
        (PollFlags::IN, Interest::READABLE),
        (PollFlags::OUT, Interest::WRITABLE),
        (PollFlags::PRI, Interest::PRIORITY),
    ];
    let wanted = kinds
        .into_iter()
        .filter(|(event, _)| events.contains(*event));
    let interest = wanted.fold(Interest::ERROR, |all, (_, interest)| all | interest);
    // A copy, because epoll takes each number once and several tasks may wait for this one.
    let copy = fd.try_clone_to_owned()?;
    // SAFETY: it owns the copy, which therefore stays open and the same.
    let watched = unsafe { AsyncFd::register_with_interest(copy, interest) }?;
    loop {
        watched.ready(interest).await?.clear_ready();
        if let Some(ready) = ready_now(fd, events)? {
            return Ok(ready);
        }
    }
}

/// Without an offset, at the file's own position.
pub async fn read(fd: BorrowedFd<'_>, offset: Option<u64>, most: usize) -> io::Result<Bytes> {
    let mut buffer = Vec::with_capacity(most);
    loop {
        let read = match offset {
            Some(offset) => rustix::io::pread(fd, spare_capacity(&mut buffer), offset),
            None => {
                poll(fd, PollFlags::IN).await?;
                rustix::io::read(fd, spare_capacity(&mut buffer))
            }
        };
        match read {
            Err(Errno::INTR | Errno::AGAIN) => {}
            read => return Ok(read.map(|_| buffer.into())?),
        }
    }
}

pub async fn write_all(fd: BorrowedFd<'_>, mut bytes: &[u8]) -> io::Result<()> {
    while !bytes.is_empty() {
        poll(fd, PollFlags::OUT).await?;
        match rustix::io::write(fd, bytes) {
            Err(Errno::INTR | Errno::AGAIN) => tokio::task::yield_now().await,
            written => bytes = &bytes[written?..],
        }
    }
    Ok(())
}
