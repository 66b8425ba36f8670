//! The engine's side of the init: the program as a sealed file, and the exit status file that it leaves.

pub(super) mod contract;

use std::{
    io,
    os::fd::OwnedFd,
    sync::{Arc, OnceLock},
};

use crate::spec::Exit;
use contract::{STATUS_ENDED, STATUS_NOT_EXECUTED, STATUS_STARTED};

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
            ended @ STATUS_ENDED..STATUS_NOT_EXECUTED => {
                Self::Ended(Exit::from_wait_status((ended - STATUS_ENDED) as i32))
            }
            failed => Self::NotExecuted {
                errno: (failed - STATUS_NOT_EXECUTED) as i32,
            },
        }
    }
}
