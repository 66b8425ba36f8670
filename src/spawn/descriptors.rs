//! Gives the child a descriptor table that holds what it was passed and nothing else.

use std::{
    fs,
    os::fd::{AsRawFd, BorrowedFd, IntoRawFd, OwnedFd, RawFd},
    sync::OnceLock,
};

use rustix::{
    io::{FdFlags, Result, fcntl_dupfd_cloexec, fcntl_setfd},
    process::{PidfdFlags, PidfdGetfdFlags, getpid, pidfd_getfd, pidfd_open},
    thread::{CapabilitySet, capabilities},
};

use super::{Shared, context::Context, raw};

/// Entry N becomes the child's descriptor N.
#[derive(Default)]
pub struct Table {
    entries: Vec<Shared>,
    /// How many of them survive the exec.
    inherited: usize,
    report: Option<RawFd>,
    resume: Option<RawFd>,
}

/// A pidfd of this process, through which a child can fetch single descriptors. It is opened
/// early, because the child has to copy the part of the table that lies below it.
pub fn anchor() -> Option<RawFd> {
    static ANCHOR: OnceLock<Option<OwnedFd>> = OnceLock::new();
    let anchor = ANCHOR.get_or_init(|| {
        let effective = capabilities(None).ok()?.effective;
        let scope = fs::read("/proc/sys/kernel/yama/ptrace_scope").unwrap_or_default();
        let own = pidfd_open(getpid(), PidfdFlags::empty()).ok()?;
        pidfd_getfd(&own, own.as_raw_fd(), PidfdGetfdFlags::empty()).ok()?;
        (effective.contains(CapabilitySet::SYS_PTRACE) && !scope.starts_with(b"3")).then_some(own)
    });
    anchor.as_ref().map(AsRawFd::as_raw_fd)
}

impl Table {
    /// Returns the number that it will have.
    pub fn push(&mut self, fd: Shared) -> RawFd {
        self.entries.push(fd);
        self.end() - 1
    }

    pub fn push_report(&mut self, pipe: OwnedFd) {
        self.report = Some(self.push(pipe.into()));
    }

    pub fn push_resume(&mut self, pipe: OwnedFd) {
        self.resume = Some(self.push(pipe.into()));
    }

    pub fn inherit_all_so_far(&mut self) {
        self.inherited = self.entries.len();
    }

    /// The first number that is free in the child.
    pub fn end(&self) -> RawFd {
        self.entries.len() as RawFd
    }

    /// The number of the report pipe in the parent, and so in a child that has only just started.
    pub fn first_report(&self) -> Option<RawFd> {
        Some(self.entries[self.report? as usize].as_raw_fd())
    }

    /// `scratch` is as long as the table.
    ///
    /// # Safety
    /// Only a child may call it, before it uses any descriptor: it closes or replaces them all.
    pub unsafe fn install(
        &self,
        context: &mut Context,
        anchor: Option<RawFd>,
        scratch: &mut [RawFd],
    ) -> Result<()> {
        context.report = None;
        // SAFETY: by the caller's promise.
        unsafe {
            match anchor {
                Some(anchor) => self.fetch(anchor)?,
                None => self.rearrange(scratch)?,
            }
        }
        // SAFETY: the table is now the child's own, and all that it needs lies below.
        unsafe { raw::close_range(self.end(), RawFd::MAX, 0) }?;
        (context.report, context.resume) = (self.report, self.resume);
        // SAFETY: each entry now has its number.
        let entries = (0..self.inherited as RawFd).map(|fd| unsafe { BorrowedFd::borrow_raw(fd) });
        { entries }.try_for_each(|fd| fcntl_setfd(fd, FdFlags::empty()))
    }

    /// Costs the same however many descriptors the parent has.
    unsafe fn fetch(&self, anchor: RawFd) -> Result<()> {
        // SAFETY: the flag makes the table the child's own before anything is closed.
        unsafe { raw::close_range(anchor + 1, RawFd::MAX, libc::CLOSE_RANGE_UNSHARE) }?;
        // SAFETY: it is never closed in the parent, and not yet here.
        let anchor = unsafe { BorrowedFd::borrow_raw(anchor) };
        let parent = std::mem::ManuallyDrop::new(fcntl_dupfd_cloexec(anchor, self.end())?);
        // SAFETY: the table is the child's own.
        unsafe { raw::close_range(0, parent.as_raw_fd() - 1, 0) }?;
        for entry in &self.entries {
            // Each takes the lowest free number, which is the one that it is meant to have.
            raw::pidfd_getfd(&*parent, entry.as_raw_fd())?;
        }
        Ok(())
    }

    unsafe fn rearrange(&self, moved: &mut [RawFd]) -> Result<()> {
        let numbers = || self.entries.iter().map(AsRawFd::as_raw_fd);
        let highest = numbers().max().unwrap_or(0);
        // SAFETY: the flag makes the table the child's own before anything is closed.
        unsafe { raw::close_range(highest + 1, RawFd::MAX, libc::CLOSE_RANGE_UNSHARE) }?;
        let mut from = 0;
        while let Some(kept) = numbers().filter(|&fd| fd >= from).min() {
            if kept > from {
                // SAFETY: no entry lies in this gap.
                unsafe { raw::close_range(from, kept - 1, 0) }?;
            }
            from = kept + 1;
        }
        for (fd, moved) in self.entries.iter().zip(&mut *moved) {
            *moved = fcntl_dupfd_cloexec(fd, self.end())?.into_raw_fd();
        }
        // SAFETY: every entry has a copy past the numbers that are replaced.
        let place = |(to, &from)| unsafe { raw::dup3(from, to, libc::O_CLOEXEC) };
        (0..).zip(&*moved).try_for_each(place)
    }
}

/// For a process that will hold many descriptors, to call before it does: raises its limit on
/// them as far as it may, and returns that limit.
pub fn prepare() -> u64 {
    use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};
    anchor();
    let maximum = getrlimit(Resource::Nofile).maximum;
    let current = maximum;
    let _ = setrlimit(Resource::Nofile, Rlimit { current, maximum });
    getrlimit(Resource::Nofile).current.unwrap_or(u64::MAX)
}
