//! Notes of how processes have ended that outlived their parent.
//!
//! Only a parent learns an exit status, and before Linux 6.15 it is gone once the zombie is reaped. So
//! whoever reaps such an orphan leaves a note first: a symbolic link, which is made in one step.

use std::{
    fs, io,
    os::unix::fs::symlink,
    path::{Path, PathBuf},
};

use rustix::{
    io::Errno,
    process::{Pid, WaitId, WaitIdOptions, waitid},
};
use serde::{Deserialize, Serialize};

use super::{
    Identity,
    identity::{Stat, ticks_since_boot},
    raw,
};
use crate::spec::Exit;

const PREFIX: &str = "orphan-";

/// The notes in one folder.
pub struct Orphans<'a>(pub &'a Path);

/// What its zombie has told.
#[derive(Debug, PartialEq)]
pub struct Remains {
    pub has_executed: bool,
    pub exit: Exit,
}

/// Its start in ticks, whether it has executed a program, and its wait status.
#[derive(Serialize, Deserialize)]
struct Note(u64, bool, i32);

impl Orphans<'_> {
    fn path(&self, pid: i32) -> PathBuf {
        self.0.join(format!("{PREFIX}{pid}"))
    }

    /// Reaps every child of this subreaper until none is left, and notes those that `parent` has
    /// left behind. Blocks.
    pub fn reap_after(&self, parent: Identity) -> io::Result<()> {
        let mut parents_end = None;
        while let Some((pid, status)) = next_zombie()? {
            if pid.as_raw_pid() == parent.pid && parents_end.is_none() {
                parents_end = Some(ticks_since_boot());
            } else if let Some(stat) = Stat::read_now(pid.as_raw_pid())
                && parents_end.map_or_else(|| parent.is_exiting(), |end| stat.started <= end)
            {
                // Without the note, as on a full disk, the outcome is that nobody knows.
                let _ = self.write(pid, &Note(stat.started, stat.has_executed, status));
            }
            waitid(WaitId::Pid(pid), WaitIdOptions::EXITED)?;
        }
        Ok(())
    }

    fn write(&self, pid: Pid, note: &Note) -> io::Result<()> {
        let path = self.path(pid.as_raw_pid());
        let _ = fs::remove_file(&path);
        symlink(serde_json::to_string(note)?, path)
    }

    pub fn find(&self, identity: Identity) -> Option<Remains> {
        let text = fs::read_link(self.path(identity.pid)).ok()?;
        let Note(started, has_executed, status) = serde_json::from_str(text.to_str()?).ok()?;
        identity.could_start_at(started).then(|| Remains {
            has_executed,
            exit: Exit::from_wait_status(status),
        })
    }

    /// Removes the notes of all other pids.
    pub fn retain(&self, is_wanted: impl Fn(i32) -> bool) {
        for entry in fs::read_dir(self.0).into_iter().flatten().flatten() {
            let name = entry.file_name();
            let pid = (name.to_str()).and_then(|name| name.strip_prefix(PREFIX)?.parse().ok());
            if pid.is_some_and(|pid| !is_wanted(pid)) {
                let _ = fs::remove_file(entry.path());
            }
        }
    }
}

/// Waits for a child's end, and leaves it a zombie. Gives its wait status too.
fn next_zombie() -> io::Result<Option<(Pid, i32)>> {
    // SAFETY: it is plain numbers.
    let mut info: libc::siginfo_t = unsafe { std::mem::zeroed() };
    let options = (libc::WEXITED | libc::WNOWAIT) as usize;
    let arguments = [libc::P_ALL as usize, 0, &raw mut info as usize, options, 0];
    // SAFETY: the call writes `info`. Rustix's does not give the pid.
    match rustix::io::retry_on_intr(|| unsafe { raw::call(libc::SYS_waitid, arguments) }) {
        Err(Errno::CHILD) => return Ok(None),
        waited => waited?,
    };
    // SAFETY: the kernel fills these fields for a child's end.
    let (pid, number) = unsafe { (info.si_pid(), info.si_status()) };
    let status = match info.si_code {
        libc::CLD_EXITED => number << 8,
        _ => number,
    };
    Ok(Pid::from_raw(pid).map(|pid| (pid, status)))
}
