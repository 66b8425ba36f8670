//! `--halt`: after how many failures a batch ends, and what becomes of the jobs that still run.

use std::{num::NonZeroU64, str::FromStr};

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Halt {
    /// They are stopped. Otherwise they run to their end.
    pub at_once: bool,
    pub failures: NonZeroU64,
}

#[derive(Debug, thiserror::Error)]
#[error("--halt takes soon or now, and then perhaps a count, as in now,fail=3; not {0:.100?}")]
pub struct BadHalt(String);

impl FromStr for Halt {
    type Err = BadHalt;

    fn from_str(text: &str) -> Result<Self, BadHalt> {
        let (when, count) = text.split_once(",fail=").unwrap_or((text, "1"));
        match (when, count.parse()) {
            ("soon" | "now", Ok(failures)) => Ok(Self {
                at_once: when == "now",
                failures,
            }),
            _ => Err(BadHalt(text.into())),
        }
    }
}
