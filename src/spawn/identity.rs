//! Tells a process from a later one with the same pid, within one boot.

use std::io;

use rustix::time::{ClockId, clock_gettime};
use serde::{Deserialize, Serialize};

use crate::{ring, spec::Exit};

/// `USER_HZ`, the unit of the times in `/proc`.
const TICKS_A_SECOND: u64 = 100;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Identity {
    pub pid: i32,
    /// The first and last tick since boot in which it may have started. Reading the clock around
    /// the clone is far cheaper than reading `/proc` after it.
    born: (u64, u64),
}

/// What `/proc/PID/stat` says.
pub(super) struct Stat {
    pub started: u64,
    is_exiting: bool,
    /// It has executed a program since it was cloned.
    pub has_executed: bool,
    /// Of a zombie.
    pub exit: Option<Exit>,
}

pub(super) fn ticks_since_boot() -> u64 {
    let now = clock_gettime(ClockId::Boottime);
    now.tv_sec as u64 * TICKS_A_SECOND + now.tv_nsec as u64 / (1_000_000_000 / TICKS_A_SECOND)
}

/// Changes when the host restarts.
pub async fn boot_id() -> io::Result<String> {
    let id = ring::read_file(rustix::fs::CWD, "/proc/sys/kernel/random/boot_id").await?;
    Ok(id.trim().into())
}

impl Stat {
    async fn read(pid: i32) -> io::Result<Self> {
        let text = ring::read_file(rustix::fs::CWD, format!("/proc/{pid}/stat")).await?;
        Self::parse(&text).ok_or_else(|| io::ErrorKind::InvalidData.into())
    }

    /// For a process that has no ring.
    pub fn read_now(pid: i32) -> Option<Self> {
        let bytes = std::fs::read(format!("/proc/{pid}/stat")).ok()?;
        Self::parse(&String::from_utf8_lossy(&bytes))
    }

    fn parse(text: &str) -> Option<Self> {
        // The second field is the name, which may hold anything.
        let fields: Vec<_> = text.rsplit_once(") ")?.1.split_whitespace().collect();
        let field = |number: usize| fields.get(number - 3).copied();
        let status = field(52)?.parse().ok()?;
        let flags: i32 = field(9)?.parse().ok()?;
        Some(Self {
            started: field(22)?.parse().ok()?,
            is_exiting: flags & libc::PF_EXITING != 0,
            has_executed: flags & libc::PF_FORKNOEXEC == 0,
            exit: (field(3)? == "Z").then(|| Exit::from_wait_status(status)),
        })
    }
}

impl Identity {
    pub(super) fn born_since(pid: i32, earliest: u64) -> Self {
        let born = (earliest, ticks_since_boot());
        Self { pid, born }
    }

    pub(super) fn successor(self, pid: i32) -> Self {
        Self::born_since(pid, self.born.0)
    }

    /// Of the child that has written this [note](super::Options::start_note).
    pub fn from_start_note(note: &str) -> Option<Self> {
        let pid = note.split(' ').next()?.parse().ok()?;
        let started = Stat::parse(note)?.started;
        Some(Self {
            pid,
            born: (started, started),
        })
    }

    /// Of whichever process has this pid now.
    pub async fn of(pid: i32) -> io::Result<Self> {
        let started = Stat::read(pid).await?.started;
        let born = (started, started);
        Ok(Self { pid, born })
    }

    /// The one of `pids` that is PID 1 of the outermost namespace below this process's.
    pub async fn first_among(pids: Vec<i32>) -> io::Result<Option<Self>> {
        let mut firsts = Vec::new();
        for pid in pids {
            let status = ring::read_file(rustix::fs::CWD, format!("/proc/{pid}/status")).await;
            let status = ring::shortage::apart(status)?.unwrap_or_default();
            let line = status.lines().find(|line| line.starts_with("NSpid:"));
            if let Some(line) = line.filter(|line| line.ends_with("\t1")) {
                firsts.push((line.split('\t').count(), pid));
            }
        }
        match firsts.into_iter().min() {
            Some((_, pid)) => Ok(ring::shortage::apart(Self::of(pid).await)?.ok()),
            None => Ok(None),
        }
    }

    pub(super) fn could_start_at(self, tick: u64) -> bool {
        (self.born.0..=self.born.1).contains(&tick)
    }

    /// Of an unreaped child. Its own children are orphans before it is a zombie.
    pub(super) fn is_exiting(self) -> bool {
        Stat::read_now(self.pid).is_some_and(|stat| stat.is_exiting)
    }

    /// `None` if the process is gone.
    pub(super) async fn stat(self) -> io::Result<Option<Stat>> {
        match Stat::read(self.pid).await {
            Ok(stat) => Ok(self.could_start_at(stat.started).then_some(stat)),
            Err(error) if matches!(error.raw_os_error(), Some(libc::ENOENT | libc::ESRCH)) => {
                Ok(None)
            }
            Err(error) => Err(error),
        }
    }
}
