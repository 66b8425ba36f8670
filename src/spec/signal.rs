//! Signals by name or number.

use std::{fmt, str::FromStr};

use super::{ValueError, text_form::serde_as_text};

/// A signal from 1 to 64.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Signal(u8);

const NAMES: [&str; 31] = [
    "HUP", "INT", "QUIT", "ILL", "TRAP", "ABRT", "BUS", "FPE", "KILL", "USR1", "SEGV", "USR2",
    "PIPE", "ALRM", "TERM", "STKFLT", "CHLD", "CONT", "STOP", "TSTP", "TTIN", "TTOU", "URG",
    "XCPU", "XFSZ", "VTALRM", "PROF", "WINCH", "IO", "PWR", "SYS",
];
/// As programs linked with glibc count them.
const RTMIN: i32 = 34;
const RTMAX: i32 = 64;

impl Signal {
    pub const KILL: Self = Self(libc::SIGKILL as u8);
    pub const TERM: Self = Self(libc::SIGTERM as u8);

    pub fn from_number(number: i32) -> Option<Self> {
        (1..=RTMAX).contains(&number).then_some(Self(number as u8))
    }

    pub fn number(self) -> i32 {
        self.0.into()
    }
}

impl FromStr for Signal {
    type Err = ValueError;

    fn from_str(text: &str) -> Result<Self, ValueError> {
        let upper = text.trim().to_ascii_uppercase();
        let name = upper.strip_prefix("SIG").unwrap_or(&upper);
        let real_time = |prefix, base: i32| match name.strip_prefix(prefix)? {
            "" => Some(base),
            offset => base
                .checked_add(offset.parse().ok()?)
                .filter(|n| *n >= RTMIN),
        };
        (1..)
            .zip(NAMES)
            .find_map(|(number, known)| (known == name).then_some(number))
            .or_else(|| real_time("RTMIN", RTMIN))
            .or_else(|| real_time("RTMAX", RTMAX))
            .or_else(|| upper.parse().ok())
            .and_then(Self::from_number)
            .ok_or_else(|| ValueError::Signal(text.into()))
    }
}

impl fmt::Display for Signal {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        match NAMES.get(usize::from(self.0) - 1) {
            Some(name) => f.write_str(name),
            None => self.0.fmt(f),
        }
    }
}

serde_as_text!(Signal, "a signal's name or number");
