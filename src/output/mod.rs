//! A container's stdout and stderr: their way into log files or to a caller, and back out.

pub mod cached;
mod capture;
mod feed;
mod fifo;
mod log;
mod meter;
mod read;
mod relay;
mod segments;
mod spool;

#[cfg(test)]
mod tests;
mod times;
mod transcript;

use std::{
    path::{Path, PathBuf},
    str::FromStr,
};

pub use capture::{Caller, Capture, Destination, Fifos};
pub use fifo::Place as FifoPlace;
pub use meter::Report;
pub use read::Access;
pub use relay::Outlet;
pub use spool::Spool;
pub use transcript::{Chunk, Transcript};

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Stream {
    #[default]
    Stdout,
    Stderr,
}

impl Stream {
    pub const BOTH: [Self; 2] = [Self::Stdout, Self::Stderr];

    pub fn name(self) -> &'static str {
        match self {
            Self::Stdout => "stdout",
            Self::Stderr => "stderr",
        }
    }

    /// The log that is being written, in a container's directory.
    pub fn path(self, dir: &Path) -> PathBuf {
        dir.join(self.name())
    }
}

#[derive(Debug, thiserror::Error)]
#[error("{0:.40?} is not a stream: use stdout or stderr")]
pub struct NotAStream(String);

impl FromStr for Stream {
    type Err = NotAStream;

    fn from_str(text: &str) -> Result<Self, NotAStream> {
        let found = Self::BOTH.into_iter().find(|stream| stream.name() == text);
        found.ok_or_else(|| NotAStream(text.into()))
    }
}
