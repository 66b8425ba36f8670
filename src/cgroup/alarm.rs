//! The kernel's notice that a cgroup is out of memory.

use std::{cell::Cell, io, os::fd::AsRawFd, path::Path};

use rustix::{
    event::{EventfdFlags, PollFlags, eventfd},
    fs::OFlags,
};

use super::file;
use crate::ring::Fd;

#[derive(Debug)]
pub enum Alarm {
    /// An eventfd. It sounds at the cgroup's own limit and at any above, and never for the host.
    V1 { events: Fd, count: Cell<u64> },
    /// `memory.events`, which also changes on every reclaim.
    V2(Fd),
}

impl Alarm {
    pub fn on_v1(cgroup: &Path) -> io::Result<Self> {
        let events = eventfd(0, EventfdFlags::CLOEXEC | EventfdFlags::NONBLOCK)?;
        let control = file::open(&cgroup.join("memory.oom_control"), OFlags::RDONLY)?;
        let request = format!("{} {}", events.as_raw_fd(), control.as_raw_fd());
        file::write(&cgroup.join("cgroup.event_control"), &request)?;
        Ok(Self::V1 {
            events: events.into(),
            count: Cell::new(0),
        })
    }

    pub fn on_v2(cgroup: &Path) -> io::Result<Self> {
        let events = file::open(&cgroup.join("memory.events"), OFlags::RDONLY)?;
        Ok(Self::V2(events.into()))
    }

    /// How often one of v1 has sounded.
    pub fn count(&self) -> u64 {
        let Self::V1 { events, count } = self else {
            return 0;
        };
        // A plain read, since one that is cancelled in the ring could lose its count.
        let mut more = [0; size_of::<u64>()];
        if rustix::io::read(events, &mut more[..]).is_ok() {
            count.set(count.get() + u64::from_ne_bytes(more));
        }
        count.get()
    }

    /// Waits until it sounds.
    pub async fn next(&self) -> io::Result<()> {
        let events = match self {
            Self::V1 { events, .. } => {
                events.poll(PollFlags::IN).await?;
                self.count();
                return Ok(());
            }
            Self::V2(events) => events,
        };
        let counts = async || {
            let text = events.read_control().await?;
            io::Result::Ok([file::field(&text, "oom"), file::field(&text, "oom_kill")])
        };
        let before = counts().await?;
        loop {
            events.poll(PollFlags::PRI).await?;
            if counts().await? != before {
                return Ok(());
            }
        }
    }
}
