//! What the engine and the init agree on. The init includes this file too.
//!
//! The init's arguments are its name and then the command, or only its name for a pod. Its
//! environment starts with its own settings: the command's rlimits as decimal numbers in threes;
//! a seccomp filter for the command alone, as its flags and instructions, or nothing; the paths to
//! try for the command; and an empty string. The rest belongs to the command.
//!
//! Under the name [`RELAY`] it only starts the command, as a child of the engine, and exits.

/// Its first letter tells it from the init's name.
pub const RELAY: &str = "relay";

/// Takes [`EXEC_STEP`] and an errno if the command cannot be executed; closed once it was.
pub const REPORT_FD: usize = 3;
/// A file whose *length* is the init's status, since that needs no free block on the disk. Its
/// content, if there is room for that, is the init's own `rusage` and then that of its children.
pub const STATUS_FD: usize = 4;
/// For a relay. Its child waits for a byte from here, which says that the engine knows of it.
pub const RESUME_FD: usize = 4;
/// In a report, in place of a step's index.
pub const EXEC_STEP: u32 = u32::MAX;
/// Likewise, with the pid of the process that goes on.
pub const RESPAWNED: u32 = EXEC_STEP - 2;
/// Likewise, with the errno for which a relay has no child.
pub const RELAY_STEP: u32 = EXEC_STEP - 12;

/// The command is about to be started.
pub const STATUS_STARTED: usize = 1;
/// Plus the command's wait status. It leaves room for the content.
pub const STATUS_ENDED: usize = 0x4_0000;
/// Plus the errno of a command that could not be executed.
pub const STATUS_NOT_EXECUTED: usize = 0x2_0000;

/// A signal that is queued with one of these as its value goes to more than the command. The signal
/// itself is in the value's second byte, since the init could not take a STOP.
pub const TO_GROUP: usize = 1;
pub const TO_ALL: usize = 2;
/// To all, and the init then outlives the command for as long as any of them does.
pub const TO_END_ALL: usize = 3;

const ENOENT: usize = 2;
const EACCES: usize = 13;
const ENOTDIR: usize = 20;

/// Tries paths as a shell does, given a function that returns the errno of one attempt. Returns
/// the errno that says most.
pub fn search<T>(paths: impl Iterator<Item = T>, mut attempt: impl FnMut(T) -> usize) -> usize {
    let mut errno = ENOENT;
    for path in paths {
        match attempt(path) {
            ENOENT | ENOTDIR => {}
            EACCES => errno = EACCES,
            other => return other,
        }
    }
    errno
}
