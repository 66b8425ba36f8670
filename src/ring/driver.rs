//! The ring of one thread, and the table of operations that the kernel may still touch.

use std::{
    io::{self, Write},
    os::fd::{AsRawFd, OwnedFd, RawFd},
    sync::Arc,
    task::{Poll, Waker},
    time::{Duration, Instant},
};

use bytes::{Bytes, BytesMut};
use io_uring::{IoUring, opcode, squeue, types};
use slab::Slab;
use smallvec::SmallVec;

/// Marks the completion of a cancel. The other bits are the id of its target.
const CANCEL: u64 = 1 << 63;
const SUBMISSION_ENTRIES: u32 = 256;
const COMPLETION_ENTRIES: u32 = 4096;
/// How long a closing ring waits for an operation that the kernel cannot cancel.
const CLOSE_DEADLINE: Duration = Duration::from_secs(2);
/// How often an operation is made again after the kernel has cancelled it unasked. It does that,
/// with nothing done, when it cannot start a worker thread: a pending signal is enough, and then the
/// next try succeeds. The bound is for a lasting cause, such as a limit on pids.
pub const RETRIES: u8 = 16;

/// All that an entry points to.
#[derive(Default)]
pub struct Held {
    #[expect(dead_code, reason = "held only so that they stay open")]
    pub descriptors: SmallVec<[Arc<OwnedFd>; 2]>,
    pub buffer: Buffer,
}

#[derive(Default)]
pub enum Buffer {
    #[default]
    None,
    Read(BytesMut),
    Write(#[expect(dead_code, reason = "only the kernel reads it")] Bytes),
}

struct Slot {
    entry: squeue::Entry,
    retries_left: u8,
    held: Held,
    result: Option<i32>,
    waker: Option<Waker>,
    abandoned: bool,
    cancel_in_flight: bool,
}

pub struct Driver {
    ring: IoUring,
    slots: Slab<Slot>,
    /// Entries that did not fit the submission queue, oldest first.
    backlog: std::collections::VecDeque<squeue::Entry>,
    /// The task that submits, so that entries of one turn of the scheduler go in one call.
    submitter: Option<Waker>,
    /// Tasks that wait for abandoned operations to let go of a descriptor.
    closers: Vec<Waker>,
}

impl Driver {
    pub fn new() -> io::Result<Self> {
        let ring = IoUring::builder()
            .setup_cqsize(COMPLETION_ENTRIES)
            .setup_submit_all()
            .setup_coop_taskrun()
            .dontfork()
            .build(SUBMISSION_ENTRIES)?;
        let mut probe = io_uring::Probe::new();
        ring.submitter().register_probe(&mut probe)?;
        let needed = [
            opcode::Read::CODE,
            opcode::Write::CODE,
            opcode::PollAdd::CODE,
            opcode::Splice::CODE,
            opcode::Fsync::CODE,
            opcode::AsyncCancel::CODE,
        ];
        if !needed.into_iter().all(|code| probe.is_supported(code)) {
            return Err(io::Error::from_raw_os_error(libc::EOPNOTSUPP));
        }
        Ok(Self {
            ring,
            slots: Slab::new(),
            backlog: Default::default(),
            submitter: None,
            closers: Vec::new(),
        })
    }

    pub fn raw_fd(&self) -> RawFd {
        self.ring.as_raw_fd()
    }

    /// Queues an operation and returns its id.
    ///
    /// # Safety
    /// Every descriptor and all memory that `entry` names must be owned by `held`.
    pub unsafe fn start(&mut self, entry: squeue::Entry, held: Held) -> usize {
        let id = self.slots.insert(Slot {
            entry: entry.clone(),
            retries_left: RETRIES,
            held,
            result: None,
            waker: None,
            abandoned: false,
            cancel_in_flight: false,
        });
        self.queue(entry.user_data(id as u64));
        id
    }

    fn queue(&mut self, entry: squeue::Entry) {
        self.backlog.push_back(entry);
        if let Some(submitter) = self.submitter.take() {
            submitter.wake();
        }
    }

    pub fn poll_result(&mut self, id: usize, waker: &Waker) -> Poll<(i32, Buffer)> {
        let slot = &mut self.slots[id];
        let Some(result) = slot.result else {
            slot.waker = Some(waker.clone());
            return Poll::Pending;
        };
        Poll::Ready((result, self.slots.remove(id).held.buffer))
    }

    /// Gives up on an operation. Its slot stays until the kernel is done with it.
    pub fn abandon(&mut self, id: usize) {
        let slot = &mut self.slots[id];
        if slot.result.is_some() {
            self.slots.remove(id);
        } else if !slot.abandoned {
            slot.abandoned = true;
            slot.cancel_in_flight = true;
            slot.waker = None;
            let cancel = opcode::AsyncCancel::new(id as u64).build();
            self.queue(cancel.user_data(CANCEL | id as u64));
        }
    }

    pub fn wake_on_release(&mut self, waker: &Waker) {
        self.closers.push(waker.clone());
    }

    pub fn wake_on_entry(&mut self, waker: &Waker) {
        self.submitter = Some(waker.clone());
    }

    /// Submits what is queued and takes what has completed. An error leaves the rest queued.
    pub fn turn(&mut self) -> io::Result<()> {
        loop {
            self.reap();
            self.abort_if_a_completion_was_dropped();
            let mut queue = self.ring.submission();
            while let Some(entry) = self.backlog.front() {
                // SAFETY: the entry's slot owns what it names until it completes; see `start`.
                if unsafe { queue.push(entry) }.is_err() {
                    break;
                }
                self.backlog.pop_front();
            }
            if queue.is_empty() && !queue.cq_overflow() {
                return Ok(());
            }
            drop(queue);
            match self.ring.submit() {
                Err(error) if !matches!(error.raw_os_error(), Some(libc::EINTR | libc::EBUSY)) => {
                    return Err(error);
                }
                _ => {}
            }
        }
    }

    /// The kernel drops a completion when the queue is full and it has no memory to keep one more.
    /// Nothing tells whose it was, so that task would wait for ever, whereas the containers of a
    /// dead engine are recovered. The counter is read because `io_uring_enter` gives `EBADR` only
    /// to a caller that waits in it.
    fn abort_if_a_completion_was_dropped(&mut self) {
        if self.ring.completion().overflow() > 0 {
            let message = "sortie: the kernel dropped an io_uring completion for lack of memory\n";
            let _ = io::stderr().write_all(message.as_bytes());
            std::process::abort();
        }
    }

    fn reap(&mut self) {
        for completion in self.ring.completion() {
            let id = (completion.user_data() & !CANCEL) as usize;
            let slot = &mut self.slots[id];
            let unasked = completion.result() == -libc::ECANCELED && !slot.abandoned;
            if completion.user_data() & CANCEL != 0 {
                slot.cancel_in_flight = false;
            } else if unasked && slot.retries_left > 0 {
                slot.retries_left -= 1;
                self.backlog
                    .push_back(slot.entry.clone().user_data(id as u64));
                continue;
            } else {
                slot.result = Some(completion.result());
            }
            if let Some(waker) = slot.waker.take() {
                waker.wake();
            }
            if slot.abandoned && slot.result.is_some() && !slot.cancel_in_flight {
                self.slots.remove(id);
                self.closers.drain(..).for_each(Waker::wake);
            }
        }
    }
}

impl Drop for Driver {
    fn drop(&mut self) {
        let ids: Vec<usize> = self.slots.iter().map(|(id, _)| id).collect();
        for id in ids {
            if !self.slots[id].abandoned {
                self.abandon(id);
            }
        }
        let deadline = Instant::now() + CLOSE_DEADLINE;
        let tick = types::Timespec::from(Duration::from_millis(50));
        while self.turn().is_ok() && !self.slots.is_empty() && Instant::now() < deadline {
            let wait = types::SubmitArgs::new().timespec(&tick);
            let _ = self.ring.submitter().submit_with_args(1, &wait);
        }
        if !self.slots.is_empty() {
            // The kernel may still write to these buffers, so they are never freed.
            std::mem::forget(std::mem::take(&mut self.slots));
        }
    }
}
