//! Unpacks archives into a directory that no entry can leave.

mod attributes;
mod lower;
mod tar;
#[cfg(test)]
pub mod tests;
mod tree;
mod zip;

use std::{
    io::{self, BufReader, Cursor, Read},
    path::PathBuf,
};

pub use self::{
    attributes::{Attributes, Owner},
    tar::{Ending, is_tar, unpack_tar},
    tree::{MAX_DEPTH, Tree, open_directory},
    zip::unpack_zip,
};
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

/// Undoes gzip or zstd, which are known by their first bytes. Tells whether there was either.
pub fn decompress<'a>(input: impl Read + 'a) -> Result<(Box<dyn Read + 'a>, bool)> {
    let (start, input) = peek(input)?;
    let input = BufReader::with_capacity(128 << 10, input);
    let unsupported = |name| {
        Err(failure(format!(
            "{name} compression is not supported (use gzip or zstd)"
        )))
    };
    match start[..] {
        _ if is_tar(&start) => Ok((Box::new(input), false)),
        [0x1f, 0x8b, ..] => Ok((Box::new(flate2::bufread::MultiGzDecoder::new(input)), true)),
        [0x28, 0xb5, 0x2f, 0xfd, ..] | [0x50..=0x5f, 0x2a, 0x4d, 0x18, ..] => {
            let decoder = zstd::Decoder::with_buffer(input).map_err(damaged)?;
            Ok((Box::new(decoder), true))
        }
        [0xfd, b'7', b'z', b'X', b'Z', ..] => unsupported("xz"),
        [b'B', b'Z', b'h', ..] => unsupported("bzip2"),
        _ => Ok((Box::new(input), false)),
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
        _ if error.raw_os_error().is_some() => failure(format!("cannot read it: {cause}")),
        _ => failure(format!(
            "the archive is damaged: {cause} (make or download it again)"
        )),
    }
}
