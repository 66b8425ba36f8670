//! The engine's side of the init: the program as a sealed file, and the note that it leaves.

pub(super) mod contract;

use std::{
    fs::File,
    io::{self, Write},
    os::fd::OwnedFd,
    sync::{Arc, OnceLock},
};

use rustix::fs::{MemfdFlags, SealFlags, fcntl_add_seals, memfd_create};

use crate::spec::Exit;
use contract::{NOTE_ENDED, NOTE_NOT_EXECUTED, NOTE_STARTED};

const PROGRAM: &[u8] = include_bytes!(concat!(env!("OUT_DIR"), "/init"));

/// Sealed, so that no container can change what the next one runs.
pub(super) fn program() -> io::Result<Arc<OwnedFd>> {
    static SEALED: OnceLock<Arc<OwnedFd>> = OnceLock::new();
    if let Some(sealed) = SEALED.get() {
        return Ok(sealed.clone());
    }
    let flags = MemfdFlags::CLOEXEC | MemfdFlags::ALLOW_SEALING;
    // Linux 6.3 added the flag, and may be set to require it.
    let create = |flags| memfd_create("sortie-init", flags);
    let mut file = File::from(create(flags | MemfdFlags::EXEC).or_else(|_| create(flags))?);
    file.write_all(PROGRAM)?;
    let seals = SealFlags::SEAL | SealFlags::SHRINK | SealFlags::GROW | SealFlags::WRITE;
    fcntl_add_seals(&file, seals)?;
    Ok(SEALED.get_or_init(|| Arc::new(file.into())).clone())
}

/// How far an init got.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Note {
    /// It never ran, and so neither did the command.
    Blank,
    /// If it is gone, it was killed, and the kernel killed the command with it.
    Started,
    Ended(Exit),
    NotExecuted {
        errno: i32,
    },
}

impl Note {
    /// From the length of the file that the init was given.
    pub fn from_length(length: u64) -> Self {
        match length as usize {
            0 => Self::Blank,
            NOTE_STARTED => Self::Started,
            ended @ NOTE_ENDED..NOTE_NOT_EXECUTED => {
                Self::Ended(Exit::from_wait_status((ended - NOTE_ENDED) as i32))
            }
            failed => Self::NotExecuted {
                errno: (failed - NOTE_NOT_EXECUTED) as i32,
            },
        }
    }
}
