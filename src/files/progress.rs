//! How far a transfer has come, for progress bars and `blocked_on`.

use std::fmt;

use indicatif::BinaryBytes;

/// One part for each layer or file.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Progress {
    pub parts: Vec<Part>,
}

#[derive(Clone, Debug, PartialEq)]
pub struct Part {
    pub name: String,
    pub action: Action,
    pub done_bytes: u64,
    pub total_bytes: Option<u64>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Action {
    Waiting,
    Downloading,
    Checking,
    Unpacking,
    Copying,
    Uploading,
    /// The other side has it already.
    Skipped,
    Done,
}

impl fmt::Display for Action {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.write_str(match self {
            Self::Waiting => "waiting for",
            Self::Downloading => "downloading",
            Self::Checking => "checking",
            Self::Unpacking => "unpacking",
            Self::Copying => "copying",
            Self::Uploading => "uploading",
            Self::Skipped => "skipped",
            Self::Done => "done with",
        })
    }
}

/// The first unfinished part: `downloading layer 5f70bf18a086 (1.50 MiB of 28.00 MiB)`.
impl fmt::Display for Progress {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        let unfinished = self
            .parts
            .iter()
            .find(|part| !matches!(part.action, Action::Done | Action::Skipped));
        let Some(part) = unfinished.or(self.parts.last()) else {
            return f.write_str("waiting for other transfers");
        };
        write!(f, "{} {}", part.action, part.name)?;
        match (part.done_bytes, part.total_bytes) {
            (done, Some(total)) => write!(f, " ({} of {})", BinaryBytes(done), BinaryBytes(total)),
            (0, None) => Ok(()),
            (done, None) => write!(f, " ({})", BinaryBytes(done)),
        }
    }
}
