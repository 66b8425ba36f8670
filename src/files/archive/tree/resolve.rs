//! From the path of an entry to the open directory that it goes into.

use std::{
    ffi::{OsStr, OsString},
    os::unix::ffi::{OsStrExt, OsStringExt},
    path::{Component, Path, PathBuf},
    rc::Rc,
};

use rustix::{fs, io::Errno};

use super::{Attributes, Directory, Tree, open_directory};
use crate::files::{
    error::{Context, Result, failure},
    root::MAX_LINKS_FOLLOWED,
};

pub const MAX_DEPTH: usize = 128;
/// Leaves room for the directory's own path under the kernel's 4096.
const MAX_PATH_BYTES: usize = 3072;

impl Tree<'_> {
    /// The directory and the name of an entry; none for the root itself.
    pub(super) fn locate(&mut self, path: &Path) -> Result<Option<(Rc<Directory>, OsString)>> {
        let mut path = contained(path)?;
        if let Some((from, to)) = &self.renamed {
            let stray = |_| failure(format!("{path:?} is not below {from:?}"));
            path = contained(&to.join(path.strip_prefix(from).map_err(stray)?))?;
        }
        let Some((parent, name)) = split(&path) else {
            return Ok(None);
        };
        let parent = &*self.prefix.join(parent);
        let directory = match self.recent.take() {
            Some((recent, directory)) if recent == parent => directory,
            _ => self.resolve(parent)?,
        };
        self.recent = Some((parent.to_owned(), directory.clone()));
        Ok(Some((directory, name.to_owned())))
    }

    /// Opens a directory, and makes those on the way that are missing or only in lower layers.
    pub(super) fn resolve(&mut self, path: &Path) -> Result<Rc<Directory>> {
        let mut ahead: Vec<OsString> = path.iter().rev().map(OsString::from).collect();
        let mut here = self.root.clone();
        let mut above = Vec::new();
        let mut links = 0;
        while let Some(name) = ahead.pop() {
            match name.as_bytes() {
                b"." => {}
                b".." => here = above.pop().unwrap_or(here),
                b"/" => (here, above) = (self.root.clone(), Vec::new()),
                _ => match self.step(&here, &name)? {
                    Step::Into(next) => above.push(std::mem::replace(&mut here, Rc::new(next))),
                    Step::Link(target) => {
                        links += 1;
                        ahead.extend(target.iter().rev().map(OsString::from));
                    }
                },
            }
            let too_long = here.path.as_os_str().len() > MAX_PATH_BYTES;
            if links > MAX_LINKS_FOLLOWED || above.len() > MAX_DEPTH || too_long {
                return Err(failure(format!("{path:?} is too deep, or a loop of links")));
            }
        }
        Ok(here)
    }

    fn step(&mut self, here: &Directory, name: &OsStr) -> Result<Step> {
        let path = here.path.join(name);
        let fd = match open_directory(&here.fd, name) {
            Err(Errno::NOTDIR | Errno::LOOP) => {
                let target = fs::readlinkat(&here.fd, name, []).map_err(|_| Errno::NOTDIR);
                let target = target.cannot("enter", &path)?.into_bytes();
                return Ok(Step::Link(OsString::from_vec(target).into()));
            }
            Err(Errno::NOENT) => {
                let deleted = path.ancestors().any(|path| self.deleted.contains(path));
                let attributes = match here.lower.find(name).filter(|_| !deleted) {
                    Some((below, found)) if found.is_symlink() => {
                        return Ok(Step::Link(below.read_link().cannot("read", &below)?));
                    }
                    Some((below, found)) if found.is_dir() => Attributes::of(&below, &found),
                    _ => self.allowed(Attributes::with_mode(0o755)),
                };
                self.budget.count_entry()?;
                self.make_directory(here, name, attributes)?
            }
            opened => opened.cannot("enter", &path)?,
        };
        let lower = here.lower.enter(name);
        Ok(Step::Into(Directory { path, fd, lower }))
    }
}

enum Step {
    Into(Directory),
    Link(PathBuf),
}

pub fn split(path: &Path) -> Option<(&Path, &OsStr)> {
    path.parent().zip(path.file_name())
}

/// An entry's path from the root, with no `.` or leading `/`.
pub fn contained(path: &Path) -> Result<PathBuf> {
    if path.as_os_str().len() > MAX_PATH_BYTES {
        return Err(failure(format!("a path is over {MAX_PATH_BYTES} bytes")));
    }
    let mut inside = PathBuf::new();
    for component in path.components() {
        match component {
            Component::Normal(name) => inside.push(name),
            Component::ParentDir if !inside.pop() => {
                return Err(failure(format!("{path:?} leads out of its directory")));
            }
            _ => {}
        }
    }
    Ok(inside)
}
