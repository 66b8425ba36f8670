//! Lists and changes the files of the event log. All of it blocks.

use std::{
    fs::{self, DirBuilder, File},
    io,
    os::unix::fs::{DirBuilderExt, FileExt},
    path::{Path, PathBuf},
};

/// Carries the version of the format. Files of another version are left alone.
const SUFFIX: &str = ".v1.log";

pub fn path(folder: &Path, segment: u64) -> PathBuf {
    folder.join(format!("{segment}{SUFFIX}"))
}

/// The name and the length of each segment, oldest first.
pub fn list(folder: &Path) -> Vec<(u64, u64)> {
    let segment = |entry: fs::DirEntry| {
        let begun = entry.file_name().to_str()?.strip_suffix(SUFFIX)?.parse();
        let begun = begun.ok().filter(|begun| *begun < u64::MAX / 2)?;
        Some((begun, entry.metadata().ok()?.len()))
    };
    let entries = fs::read_dir(folder).into_iter().flatten().flatten();
    let mut segments = Vec::from_iter(entries.filter_map(segment));
    segments.sort_unstable();
    segments
}

/// Makes the file of a segment if it is missing.
pub fn open(folder: &Path, segment: u64) -> io::Result<File> {
    let open = || {
        File::options()
            .write(true)
            .create(true)
            .truncate(false)
            .open(path(folder, segment))
    };
    open().or_else(|_| {
        DirBuilder::new()
            .recursive(true)
            .mode(0o700)
            .create(folder)?;
        open()
    })
}

/// Events that go into one file.
pub struct Piece {
    pub segment: u64,
    pub offset: u64,
    pub bytes: Vec<u8>,
}

/// What brings the files up to date.
pub struct Changes {
    pub folder: PathBuf,
    pub pieces: Vec<Piece>,
    /// The segments to remove.
    pub pruned: Vec<u64>,
}

impl Changes {
    pub fn apply(&self) -> io::Result<()> {
        for &segment in &self.pruned {
            let _ = fs::remove_file(path(&self.folder, segment));
        }
        self.pieces.iter().try_for_each(|piece| {
            open(&self.folder, piece.segment)?.write_all_at(&piece.bytes, piece.offset)
        })
    }
}
