//! Reads zip archives.

use std::{
    io::{self, Read, Seek},
    path::PathBuf,
};

use zip::{ZipArchive, result::ZipError};

use super::{Attributes, Entry, Kind, Tree, damaged};
use crate::{
    files::error::{Result, failure},
    spec::Failure,
};

pub fn unpack_zip(input: impl Read + Seek, mut tree: Tree) -> Result<()> {
    let mut archive = ZipArchive::new(io::BufReader::new(input)).map_err(unreadable)?;
    for index in 0..archive.len() {
        let mut member = archive.by_index(index).map_err(unreadable)?;
        // Some Windows tools separate names with backslashes.
        let name = member.name().map_err(unreadable)?.replace('\\', "/");
        let (kind, usual_mode) = if member.is_symlink() {
            let mut target = String::new();
            let mut text = member.by_ref().take(4096);
            text.read_to_string(&mut target).map_err(damaged)?;
            (Kind::Symlink(target.into()), 0o777)
        } else if name.ends_with('/') {
            (Kind::Directory, 0o755)
        } else {
            let size = member.size();
            (Kind::File { size }, 0o644)
        };
        let mode = member.unix_mode().filter(|mode| mode & 0o777 != 0);
        let mode = match kind {
            Kind::Directory => mode.unwrap_or(usual_mode) | 0o700,
            _ => mode.unwrap_or(usual_mode),
        };
        let entry = Entry {
            path: PathBuf::from(name),
            kind,
            attributes: Attributes::with_mode(mode),
        };
        tree.add(entry, &mut member)?;
        // The checksum is compared by the read that finds the end.
        if member.read(&mut [0]).map_err(damaged)? > 0 {
            return Err(damaged(io::Error::other("a file exceeds its stated size")));
        }
    }
    tree.finish()
}

fn unreadable(error: ZipError) -> Failure {
    match error {
        ZipError::Io(error) => damaged(error),
        ZipError::InvalidArchive(_) => damaged(io::Error::other(error)),
        _ => failure(format!("{error} (use plain zip with deflate)")),
    }
}
