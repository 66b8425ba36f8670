//! A place between two events.

use std::{fmt, str::FromStr};

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Cursor {
    /// When its file was begun, in microseconds since 1970.
    pub(super) segment: u64,
    pub(super) offset: u64,
}

impl fmt::Display for Cursor {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        write!(f, "{:x}-{:x}", self.segment, self.offset)
    }
}

#[derive(Debug, thiserror::Error)]
#[error("{0:?} is not a cursor from a list or an event")]
pub struct BadCursor(String);

impl FromStr for Cursor {
    type Err = BadCursor;

    fn from_str(text: &str) -> Result<Self, BadCursor> {
        let parse = || {
            let (segment, offset) = text.split_once('-')?;
            Some(Self {
                segment: u64::from_str_radix(segment, 16).ok()?,
                offset: u64::from_str_radix(offset, 16).ok()?,
            })
        };
        parse().ok_or_else(|| BadCursor(text.into()))
    }
}
