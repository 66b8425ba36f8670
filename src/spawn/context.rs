//! What the steps of a plan share while the child runs them, and how it talks to its parent.

use std::os::fd::{BorrowedFd, IntoRawFd, OwnedFd, RawFd};

use rustix::io::{Errno, Result};

use super::{
    Gate,
    init::contract::{EXEC_STEP, RESPAWNED},
};

/// A descriptor of the child: one that it was passed, or that one step leaves for a later one.
#[derive(Clone, Copy)]
pub struct Slot(pub(super) usize);

pub struct Context<'a> {
    pub(super) slots: &'a mut [RawFd],
    /// The pipe to the parent, at its present number.
    pub(super) report: Option<RawFd>,
    /// The pipe from the parent.
    pub(super) resume: Option<RawFd>,
    /// It has the [`Inheritance`](super::threads::Inheritance) of its plan.
    pub(super) has_inherited: bool,
}

/// Eight bytes from the child to its parent.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Report {
    /// [`EXEC_STEP`] is the exec of the command.
    Failed {
        step: u32,
        errno: i32,
    },
    /// It waits for its id maps.
    Unmapped,
    /// It has handed the rest of the plan to this new child of its parent.
    Respawned {
        pid: i32,
    },
    At(Gate),
}

const UNMAPPED: u32 = EXEC_STEP - 1;
const AT: u32 = EXEC_STEP - 3;

impl Report {
    pub fn encode(self) -> u64 {
        let (tag, value) = match self {
            Self::Failed { step, errno } => (step, errno),
            Self::Unmapped => (UNMAPPED, 0),
            Self::Respawned { pid } => (RESPAWNED, pid),
            Self::At(gate) => (AT, gate as i32),
        };
        u64::from(tag) | (value as u64) << 32
    }

    pub fn decode(word: u64) -> Self {
        match (word as u32, (word >> 32) as i32) {
            (UNMAPPED, _) => Self::Unmapped,
            (RESPAWNED, pid) => Self::Respawned { pid },
            (AT, gate) => Self::At(Gate::ALL[gate as usize % Gate::ALL.len()]),
            (step, errno) => Self::Failed { step, errno },
        }
    }
}

impl Context<'_> {
    pub fn get(&self, slot: Slot) -> BorrowedFd<'static> {
        // SAFETY: only a child has a context. It closes nothing that is in a slot, and it ends in
        // an exec or an exit.
        unsafe { BorrowedFd::borrow_raw(self.slots[slot.0]) }
    }

    /// Whether a step has put a descriptor there.
    pub fn has(&self, slot: Slot) -> bool {
        self.slots[slot.0] >= 0
    }

    /// The child's end of a pipe to or from its parent.
    pub(super) fn pipe(&self, end: Option<RawFd>) -> Result<BorrowedFd<'_>> {
        let number = end.filter(|_| [self.report, self.resume].contains(&end));
        // SAFETY: both stay open until the exec.
        Ok(unsafe { BorrowedFd::borrow_raw(number.ok_or(Errno::BADF)?) })
    }

    /// The descriptor stays open until the exec.
    pub fn put(&mut self, slot: Slot, fd: OwnedFd) -> Result<()> {
        self.slots[slot.0] = fd.into_raw_fd();
        Ok(())
    }

    pub fn tell(&self, report: Report) -> Result<()> {
        let pipe = self.pipe(self.report)?;
        rustix::io::write(pipe, &report.encode().to_le_bytes()).map(drop)
    }

    pub fn await_parent(&self) -> Result<()> {
        await_byte(self.pipe(self.resume)?)
    }
}

pub fn await_byte(pipe: BorrowedFd) -> Result<()> {
    match rustix::io::retry_on_intr(|| rustix::io::read(pipe, &mut [0u8]))? {
        0 => Err(Errno::PIPE),
        _ => Ok(()),
    }
}
