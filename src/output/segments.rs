//! The files of a rotated log.
//!
//! `stdout.4096` holds the bytes up to offset 4096 of the stream, and `stdout` goes on from the
//! highest such number. A rotation is one rename, so offsets survive a crash at any moment.

use std::{
    fs::{self, File},
    io::{self, ErrorKind},
    path::{Path, PathBuf},
};

pub fn path(log: &Path, end: u64) -> PathBuf {
    log.with_extension(end.to_string())
}

/// The offsets at which the rotated files of `log` end, lowest first.
pub fn ends(log: &Path) -> io::Result<Vec<u64>> {
    let mut ends = Vec::new();
    for entry in fs::read_dir(log.parent().ok_or(ErrorKind::InvalidInput)?)? {
        let name = PathBuf::from(entry?.file_name());
        if name.file_stem() == log.file_name() {
            ends.extend(
                name.extension()
                    .and_then(|end| end.to_str()?.parse::<u64>().ok()),
            );
        }
    }
    ends.sort_unstable();
    Ok(ends)
}

/// How many bytes were ever written to `log`.
pub fn length(log: &Path) -> io::Result<u64> {
    Ok(ends(log)?.pop().unwrap_or(0) + log.metadata().map_or(0, |file| file.len()))
}

/// Closes the current file at offset `end`, and leaves at most `kept` rotated files with content.
pub fn rotate(log: &Path, end: u64, kept: usize) -> io::Result<()> {
    fs::rename(log, path(log, end))?;
    for old in ends(log)?.into_iter().rev().skip(kept) {
        match old == end {
            // Its name is the only record of where the next file starts.
            true => drop(File::create(path(log, old))?),
            false => fs::remove_file(path(log, old))?,
        }
    }
    Ok(())
}
