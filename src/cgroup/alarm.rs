//! The kernel's notice that a cgroup is out of memory.

use std::{io, os::fd::AsRawFd, path::Path, rc::Rc};

use rustix::{
    event::{EventfdFlags, PollFd, PollFlags, eventfd, poll},
    fs::OFlags,
};

use tokio::{sync::Mutex, task::spawn_local};

use super::file;
use crate::ring::Fd;

#[derive(Debug)]
pub enum Alarm {
    /// An eventfd. It sounds at the cgroup's own limit and at any above, and never for the host.
    V1 { events: Fd, count: Mutex<u64> },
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
            count: Mutex::new(0),
        })
    }

    pub fn on_v2(cgroup: &Path) -> io::Result<Self> {
        let events = file::open(&cgroup.join("memory.events"), OFlags::RDONLY)?;
        Ok(Self::V2(events.into()))
    }

    /// How often one of v1 has sounded.
    pub async fn count(self: &Rc<Self>) -> u64 {
        let Self::V1 { events, count } = &**self else {
            return 0;
        };
        if has_sounded(events) {
            // In a task of its own, since a read that is cancelled could lose its count.
            let _ = spawn_local(self.clone().add_to_count()).await;
        }
        *count.lock().await
    }

    async fn add_to_count(self: Rc<Self>) {
        let Self::V1 { events, count } = &*self else {
            return;
        };
        let mut count = count.lock().await;
        if has_sounded(events)
            && let Ok(bytes) = events.read(size_of::<u64>()).await
        {
            *count += bytes[..].try_into().map_or(0, u64::from_ne_bytes);
        }
    }

    /// Waits until it sounds.
    pub async fn next(self: &Rc<Self>) -> io::Result<()> {
        let events = match &**self {
            Self::V1 { events, .. } => {
                events.poll(PollFlags::IN).await?;
                self.count().await;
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

fn has_sounded(events: &Fd) -> bool {
    let mut entry = [PollFd::new(events, PollFlags::IN)];
    poll(&mut entry, Some(&Default::default())) == Ok(1)
}
