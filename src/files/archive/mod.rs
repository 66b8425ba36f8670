//! Unpacks archives into a directory that no entry can leave, and packs directories.

mod attributes;
mod compression;
mod ids;
mod merged;
mod outline;
mod pack;
mod read_ahead;
mod sparse;
mod tar;
#[cfg(test)]
pub mod tests;
mod tree;
mod walk;
mod zip;

use std::{
    io::{self, Cursor, Read},
    path::PathBuf,
};

pub use self::{
    attributes::{Attributes, Owner},
    compression::decompress,
    ids::IdMaps,
    merged::{copy_merged, differences},
    outline::{Outline, Outlined},
    pack::Packer,
    read_ahead::read_ahead,
    tar::{Ending, add_tar, is_tar, unpack_tar},
    tree::{MAX_DEPTH, Tree, copy_extents, open_directory},
    walk::{Sink, Walk, is_kernel_file},
    zip::unpack_zip,
};
pub use super::tree::by_descriptor;
use super::{
    error::{Result, failure},
    http::Bound,
};
use crate::spec::{Failure, Size, cause};

/// Files, directories and links in one image or archive.
pub const MAX_ENTRIES: u64 = 2_000_000;

pub struct Entry {
    pub path: PathBuf,
    pub kind: Kind,
    pub attributes: Attributes,
}

pub enum Kind {
    File { size: u64 },
    Sparse(sparse::Map),
    Directory,
    Symlink(PathBuf),
    HardLink(PathBuf),
    Fifo,
    Device,
}

/// What may still be unpacked.
pub struct Budget {
    bound: Bound<Size>,
    pub spent_bytes: u64,
    entries: u64,
}

impl Budget {
    pub fn new(bound: Bound<Size>) -> Self {
        Self {
            bound,
            spent_bytes: 0,
            entries: 0,
        }
    }

    pub fn spend(&mut self, bytes: u64) -> Result<()> {
        self.spent_bytes = self.spent_bytes.saturating_add(bytes);
        match self.spent_bytes > self.bound.value.0 {
            true => Err(self.bound.exceeded()),
            false => Ok(()),
        }
    }

    pub fn count_entry(&mut self) -> Result<()> {
        self.entries += 1;
        match self.entries > MAX_ENTRIES {
            true => Err(failure(format!("it has more than {MAX_ENTRIES} entries"))),
            false => Ok(()),
        }
    }
}

/// The first block of `input`, and a reader of all of it.
pub fn peek<R: Read>(mut input: R) -> Result<(Vec<u8>, impl Read + use<R>)> {
    let mut start = Vec::new();
    let mut block = input.by_ref().take(tar::BLOCK as u64);
    block.read_to_end(&mut start).map_err(damaged)?;
    Ok((start.clone(), Cursor::new(start).chain(input)))
}

fn truncated() -> Failure {
    failure("the archive is truncated (make or download it again)")
}

/// For an error in reading an archive.
pub fn damaged(error: io::Error) -> Failure {
    let cause = super::error::printable(&cause(&error));
    match error.kind() {
        io::ErrorKind::UnexpectedEof => truncated(),
        io::ErrorKind::TimedOut | io::ErrorKind::ConnectionReset => {
            failure(format!("cannot read it: {cause}"))
        }
        _ if error.raw_os_error().is_some() => failure(format!("cannot read it: {cause}")),
        _ => failure(format!(
            "the archive is damaged: {cause} (make or download it again)"
        )),
    }
}
