//! Paths with wildcards: `*`, `?` and `[a-z]` within one name, and `**` for any directories.

use std::{
    ffi::OsStr,
    os::{fd::OwnedFd, unix::ffi::OsStrExt},
    path::{Path, PathBuf},
};

use glob::{MatchOptions, Pattern};
use rustix::fs::{self, AtFlags, FileType};

use crate::files::{
    archive::{MAX_DEPTH, MAX_ENTRIES, open_directory},
    error::{Context, Result, failure},
    job::Job,
};

/// As in a shell.
const OPTIONS: MatchOptions = MatchOptions {
    case_sensitive: true,
    require_literal_separator: true,
    require_literal_leading_dot: true,
};

/// The directories before the first wildcard, and the rest. `None` for a plain path.
pub fn split(path: &Path) -> Option<(PathBuf, PathBuf)> {
    let is_wild = |name: &OsStr| name.as_bytes().iter().any(|byte| b"*?[".contains(byte));
    let first = path.iter().position(is_wild)?;
    Some((
        path.iter().take(first).collect(),
        path.iter().skip(first).collect(),
    ))
}

struct Search<'a> {
    pattern: Pattern,
    /// `None` if it has a `**`.
    levels: Option<Vec<Pattern>>,
    matches: Vec<PathBuf>,
    seen: u64,
    job: &'a Job,
}

/// The files, links and directories below `top` that match, in order. No link is followed, and
/// nothing inside a directory that matches is listed.
pub fn find(top: &OwnedFd, pattern: &Path, job: &Job) -> Result<Vec<PathBuf>> {
    let compile = |text: &OsStr| {
        Pattern::new(&text.to_string_lossy()).map_err(|error| {
            failure(format!(
                "the job left no such file, and it is no pattern: {}",
                error.msg
            ))
        })
    };
    let levels = pattern.iter().map(compile).collect::<Result<_>>()?;
    let mut search = Search {
        pattern: compile(pattern.as_os_str())?,
        levels: pattern.iter().all(|name| name != "**").then_some(levels),
        matches: Vec::new(),
        seen: 0,
        job,
    };
    search.visit(
        &open_directory(top, ".".as_ref()).cannot("list", ".")?,
        Path::new(""),
        0,
    )?;
    search.matches.sort();
    Ok(search.matches)
}

impl Search<'_> {
    fn visit(&mut self, directory: &OwnedFd, path: &Path, depth: usize) -> Result<()> {
        for entry in fs::Dir::read_from(directory).cannot("list", path)? {
            self.job.check()?;
            self.seen += 1;
            if self.seen > MAX_ENTRIES || depth > MAX_DEPTH {
                return Err(failure(format!(
                    "it searches over {MAX_ENTRIES} entries or {MAX_DEPTH} levels (narrow it)"
                )));
            }
            let entry = entry.cannot("list", path)?;
            let name = OsStr::from_bytes(entry.file_name().to_bytes());
            let leads_on = self.levels.as_ref().is_none_or(|levels| {
                levels
                    .get(depth)
                    .is_some_and(|level| level.matches_with(&name.to_string_lossy(), OPTIONS))
            });
            if name == "." || name == ".." || !leads_on {
                continue;
            }
            let path = path.join(name);
            let found =
                fs::statat(directory, name, AtFlags::SYMLINK_NOFOLLOW).cannot("see", &path)?;
            match FileType::from_raw_mode(found.st_mode) {
                FileType::RegularFile | FileType::Directory | FileType::Symlink
                    if self.pattern.matches_with(&path.to_string_lossy(), OPTIONS) =>
                {
                    self.matches.push(path)
                }
                FileType::Directory => self.visit(
                    &open_directory(directory, name).cannot("list", &path)?,
                    &path,
                    depth + 1,
                )?,
                _ => {}
            }
        }
        Ok(())
    }
}
