//! The engine's side of the init: the program as a sealed file, and the exit status file that it leaves.

pub(super) mod contract;

use std::{
    io,
    os::fd::OwnedFd,
    sync::{Arc, OnceLock},
    time::Duration,
};

use crate::spec::Exit;
use contract::{STATUS_ENDED, STATUS_NOT_EXECUTED, STATUS_STARTED};

/// `STATUS_ENDED` of the inits of release 0.1, which may still run.
const FIRST_ENDED: usize = 2;
const PROGRAM: &[u8] = include_bytes!(concat!(env!("OUT_DIR"), "/init"));

/// Sealed, so that no container can change what the next one runs.
pub(super) fn program() -> io::Result<Arc<OwnedFd>> {
    static SEALED: OnceLock<Arc<OwnedFd>> = OnceLock::new();
    if let Some(sealed) = SEALED.get() {
        return Ok(sealed.clone());
    }
    let sealed = super::sealed::copy_of("sortie-init", PROGRAM)?;
    Ok(SEALED.get_or_init(|| sealed.into()).clone())
}

/// The same program, which its user may run but not read. The kernel then lets no capability in a
/// container's user namespace trace it, so its reports can be believed.
pub(super) fn relay() -> io::Result<Arc<OwnedFd>> {
    static SEALED: OnceLock<Arc<OwnedFd>> = OnceLock::new();
    if let Some(sealed) = SEALED.get() {
        return Ok(sealed.clone());
    }
    let sealed = super::sealed::copy_of("sortie-relay", PROGRAM)?;
    rustix::fs::fchmod(&sealed, rustix::fs::Mode::from_raw_mode(0o111))?;
    Ok(SEALED.get_or_init(|| sealed.into()).clone())
}

/// Whom an init passes a signal on to.
#[derive(Clone, Copy, PartialEq)]
#[repr(usize)]
pub enum Reach {
    Command = 0,
    /// The command's process group.
    Group = contract::TO_GROUP,
    All = contract::TO_ALL,
    /// All, who then have until the kill to end, also if the command ends first.
    EndAll = contract::TO_END_ALL,
}

/// How far an init got.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum InitStatus {
    /// It never ran, and so neither did the command.
    Blank,
    /// If it is gone, it was killed, and the kernel killed the command with it.
    Started,
    Ended(Exit),
    NotExecuted {
        errno: i32,
    },
}

impl InitStatus {
    /// From the length of the file that the init was given.
    pub fn from_length(length: u64) -> Self {
        match length as usize {
            0 => Self::Blank,
            STATUS_STARTED => Self::Started,
            ended @ FIRST_ENDED..STATUS_NOT_EXECUTED => {
                Self::Ended(Exit::from_wait_status((ended - FIRST_ENDED) as i32))
            }
            ended @ STATUS_ENDED.. => {
                Self::Ended(Exit::from_wait_status((ended - STATUS_ENDED) as i32))
            }
            failed => Self::NotExecuted {
                errno: (failed - STATUS_NOT_EXECUTED) as i32,
            },
        }
    }
}

/// What an init reports at its end.
#[derive(Clone, Copy, Debug)]
pub struct InitUsage {
    /// Its own CPU time, which includes the set-up of its container.
    pub own: Duration,
    /// These are of all the processes that were waited for.
    pub user: Duration,
    pub system: Duration,
    pub peak_rss_bytes: u64,
}

impl InitUsage {
    pub const BYTES: usize = 2 * size_of::<libc::rusage>();

    /// `None` if nothing was written.
    pub fn parse(bytes: &[u8; Self::BYTES]) -> Option<Self> {
        // An `rusage` starts with two times in seconds and microseconds, and the peak in KiB.
        let (own, children) = bytes.split_at(Self::BYTES / 2);
        let word = |usage: &[u8], index: usize| u64::from_ne_bytes(usage.as_chunks().0[index]);
        let time = |usage, index| {
            Duration::from_secs(word(usage, index) as u32 as u64)
                + Duration::from_micros(word(usage, index + 1) as u32 as u64)
        };
        (word(children, 4) > 0).then(|| Self {
            own: time(own, 0) + time(own, 2),
            user: time(children, 0),
            system: time(children, 2),
            peak_rss_bytes: word(children, 4).saturating_mul(1024),
        })
    }
}
