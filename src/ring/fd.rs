//! A descriptor whose reads and waits go through the ring.

use std::{
    future::poll_fn,
    io::{self, ErrorKind},
    os::fd::{AsFd, AsRawFd, BorrowedFd, OwnedFd},
    sync::Arc,
    task::Poll,
};

use bytes::{Buf, Bytes, BytesMut};
use io_uring::{opcode, squeue, types};
use rustix::{
    event::PollFlags,
    fs::{Mode, OFlags},
    pipe::SpliceFlags,
};

use super::{
    driver::{Buffer, Held},
    operation::Operation,
    runtime,
};

/// In place of an offset: use and advance the file's own position.
const POSITION: u64 = u64::MAX;
const CHUNK_BYTES: usize = 4096;
/// Above the list of processes of any cgroup.
const MAX_FILE_BYTES: usize = 64 << 20;

/// Dropping it closes the descriptor once its abandoned operations and their cancels have
/// completed. [`Fd::close`] also waits for that.
#[derive(Debug)]
pub struct Fd(Arc<OwnedFd>);

impl From<OwnedFd> for Fd {
    fn from(fd: OwnedFd) -> Self {
        Self(Arc::new(fd))
    }
}

/// Whoever else holds it keeps it open too, and [`Fd::close`] is not told when they let go.
impl From<Arc<OwnedFd>> for Fd {
    fn from(fd: Arc<OwnedFd>) -> Self {
        Self(fd)
    }
}

impl AsFd for Fd {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.0.as_fd()
    }
}

impl Fd {
    fn number(&self) -> types::Fd {
        types::Fd(self.0.as_raw_fd())
    }

    /// # Safety
    /// `entry` must name no descriptor but this one, and no memory but that of `buffer`.
    unsafe fn start(&self, entry: squeue::Entry, buffer: Buffer) -> Operation {
        let descriptors = [self.0.clone()].into_iter().collect();
        // SAFETY: by the caller's promise, the operation holds all that the entry names.
        unsafe {
            Operation::start(
                entry,
                Held {
                    descriptors,
                    buffer,
                },
            )
        }
    }

    /// Waits for one of `events`, a hang-up or an error, and returns those that hold.
    pub async fn poll(&self, events: PollFlags) -> io::Result<PollFlags> {
        let entry = opcode::PollAdd::new(self.number(), events.bits().into()).build();
        // SAFETY: a poll names only the descriptor.
        let (ready, _) = unsafe { self.start(entry, Buffer::None) }.await?;
        Ok(PollFlags::from_bits_truncate(ready as u16))
    }

    /// Waits for up to `most` bytes; none means the end. Bytes that arrive while the future is
    /// being dropped are lost, so [`poll`](Self::poll) first where that matters.
    pub async fn read(&self, most: usize) -> io::Result<Bytes> {
        self.read_at(POSITION, most).await
    }

    pub async fn read_at(&self, offset: u64, most: usize) -> io::Result<Bytes> {
        loop {
            let mut buffer = BytesMut::with_capacity(most);
            let read = opcode::Read::new(self.number(), buffer.as_mut_ptr(), most as u32);
            // SAFETY: the entry names the buffer's heap memory, which stays put when it is moved.
            let read = unsafe { self.start(read.offset(offset).build(), Buffer::Read(buffer)) };
            match read.await {
                Ok((count, Buffer::Read(mut buffer))) => {
                    // SAFETY: the kernel wrote `count` bytes, at most the capacity.
                    unsafe { buffer.set_len(count) };
                    return Ok(buffer.freeze());
                }
                Ok(_) => unreachable!("an operation gives back the buffer that it took"),
                Err(error) => self.await_retry(error, PollFlags::IN).await?,
            }
        }
    }

    /// Reads a control file whole, from its start, so one descriptor can be read again and again.
    pub async fn read_control(&self) -> io::Result<String> {
        let mut content = Vec::new();
        loop {
            let chunk = self.read_at(content.len() as u64, CHUNK_BYTES).await?;
            content.extend_from_slice(&chunk);
            // The kernel fills a page with whole lines, so half a page means that it had no more.
            if chunk.len() < CHUNK_BYTES / 2 {
                return Ok(String::from_utf8_lossy(&content).into_owned());
            }
            if content.len() > MAX_FILE_BYTES {
                return Err(ErrorKind::FileTooLarge.into());
            }
        }
    }

    pub async fn write_all(&self, mut bytes: Bytes) -> io::Result<()> {
        while !bytes.is_empty() {
            let length = bytes.len().min(1 << 30) as u32;
            let write = opcode::Write::new(self.number(), bytes.as_ptr(), length).offset(POSITION);
            // SAFETY: the clone keeps the same memory alive.
            match unsafe { self.start(write.build(), Buffer::Write(bytes.clone())) }.await {
                Ok((0, _)) => return Err(ErrorKind::WriteZero.into()),
                Ok((count, _)) => bytes.advance(count),
                Err(error) => self.await_retry(error, PollFlags::OUT).await?,
            }
        }
        Ok(())
    }

    /// Returns `error` unless it only means "try again", and then waits until that is worth it.
    async fn await_retry(&self, error: io::Error, events: PollFlags) -> io::Result<()> {
        match error.kind() {
            ErrorKind::WouldBlock => self.poll(events).await.map(drop),
            ErrorKind::Interrupted => Ok(()),
            _ => Err(error),
        }
    }

    /// Moves up to `most` bytes from this pipe to `to`, at its position. It gives `WouldBlock`
    /// rather than wait for the pipe, because a waiting splice occupies a kernel thread.
    pub async fn splice_to(&self, to: &Fd, most: u32) -> io::Result<usize> {
        let entry = opcode::Splice::new(self.number(), -1, to.number(), -1, most)
            .flags(SpliceFlags::NONBLOCK.bits())
            .build();
        let held = Held {
            descriptors: [self.0.clone(), to.0.clone()].into(),
            buffer: Buffer::None,
        };
        // SAFETY: a splice names only the two descriptors.
        Ok(unsafe { Operation::start(entry, held) }.await?.0)
    }

    pub async fn sync_data(&self) -> io::Result<()> {
        let entry = opcode::Fsync::new(self.number()).flags(types::FsyncFlags::DATASYNC);
        // SAFETY: a sync names only the descriptor.
        unsafe { self.start(entry.build(), Buffer::None) }
            .await
            .map(drop)
    }

    /// Returns when the descriptor is closed, after every abandoned operation has completed.
    pub async fn close(self) {
        poll_fn(|context| {
            if Arc::strong_count(&self.0) == 1 {
                return Poll::Ready(());
            }
            runtime::driver()
                .borrow_mut()
                .wake_on_release(context.waker());
            Poll::Pending
        })
        .await
    }
}

/// Reads a control file of cgroupfs or procfs. `path` is relative to `directory` unless absolute.
pub async fn read_file(directory: impl AsFd, path: impl rustix::path::Arg) -> io::Result<String> {
    // Without `O_NONBLOCK` the ring would hand the read to a worker thread.
    let flags = OFlags::RDONLY | OFlags::CLOEXEC | OFlags::NONBLOCK;
    let file = rustix::fs::openat(directory, path, flags, Mode::empty())?;
    Fd::from(file).read_control().await
}

/// Leaves the last close of `file` to a thread of the kernel, which not even the exit of this process
/// waits for. That is how the kernel closes the files that are registered with a ring.
pub fn close_in_kernel(file: OwnedFd) {
    let ring = io_uring::IoUring::new(1);
    if let Ok(ring) = &ring {
        let _ = ring.submitter().register_files(&[file.as_raw_fd()]);
    }
    drop(file);
}
