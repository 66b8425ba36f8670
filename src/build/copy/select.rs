//! Finds the files that the source of a copy stands for.

use std::{
    ffi::OsStr,
    fs::Metadata,
    path::{Path, PathBuf},
};

use crate::{
    build::{
        context::Files,
        error::{Fault, Result},
        pattern::{Pattern, cleaned, has_wildcard},
    },
    files::{archive::MAX_DEPTH, error::Context, job::Job, layers::Layers},
};

/// What a path leads to.
pub enum Found {
    /// With its path from the root, without links.
    Directory(Layers, PathBuf),
    File(PathBuf, Metadata),
}

/// Follows links as if `layers` were the root.
pub fn follow(layers: &Layers, path: &Path) -> Result<Option<(Found, PathBuf)>> {
    if path == "" {
        return Ok(Some((
            Found::Directory(layers.clone(), PathBuf::new()),
            PathBuf::new(),
        )));
    }
    let found = layers.clone().follow(path).cannot("read", path)?;
    Ok(found.map(|found| match found.metadata.is_dir() {
        true => (
            Found::Directory(layers.descend(&found.path), found.path.clone()),
            found.path,
        ),
        false => (Found::File(found.on_host, found.metadata), found.path),
    }))
}

impl Files {
    /// As [`follow`], where what is ignored is missing.
    pub fn find(&self, path: &Path) -> Result<Option<Found>> {
        let is_hidden = |found: &Found, path: &Path| {
            self.ignore.excludes(path)
                && !(matches!(found, Found::Directory(..)) && self.ignore.may_include_below(path))
        };
        let found = follow(&self.layers, path)?;
        Ok(found
            .filter(|(found, real)| !is_hidden(found, path) && !is_hidden(found, real))
            .map(|it| it.0))
    }

    /// Each with the path by which it was found. As in Docker, a wildcard need not match anything.
    pub fn select(
        &self,
        source: &str,
        has_double_star: bool,
        job: &Job,
    ) -> Result<Vec<(PathBuf, Found)>> {
        let path = cleaned(source);
        let mut selected = Vec::new();
        if let Some(found) = self.find(&path)? {
            selected.push((path, found));
        } else if has_wildcard(source) {
            let names = Vec::from_iter(path.iter().map(OsStr::to_string_lossy));
            let patterns = names
                .iter()
                .map(|name| match name == "**" && has_double_star {
                    true => Ok(None),
                    false => Pattern::new(name).map(Some),
                });
            self.expand(
                Path::new(""),
                &patterns.collect::<Result<Vec<_>>>()?,
                &mut selected,
                job,
            )?;
        } else {
            let place = if self.is_context {
                "the context, or it is in .dockerignore"
            } else {
                "that stage or image"
            };
            return Err(Fault::NotFound(format!("/{}", path.display()), place));
        }
        Ok(selected)
    }

    /// `patterns` has one for each name below `at`. `None` stands for any directories.
    fn expand(
        &self,
        at: &Path,
        patterns: &[Option<Pattern>],
        selected: &mut Vec<(PathBuf, Found)>,
        job: &Job,
    ) -> Result<()> {
        job.check()?;
        match (self.find(at)?, patterns) {
            (Some(found), []) => selected.push((at.into(), found)),
            (Some(Found::Directory(here, _)), [first, rest @ ..])
                if at.iter().count() < MAX_DEPTH =>
            {
                if first.is_none() {
                    self.expand(at, rest, selected, job)?;
                }
                for name in here.names().cannot("list", at)? {
                    let is_directory = || here.find(&name).is_some_and(|(_, it)| it.is_dir());
                    match first {
                        Some(pattern) if pattern.matches(name.as_ref()) => {
                            self.expand(&at.join(&name), rest, selected, job)?
                        }
                        None if !rest.is_empty() && is_directory() => {
                            self.expand(&at.join(&name), patterns, selected, job)?
                        }
                        _ => {}
                    }
                }
            }
            _ => {}
        }
        Ok(())
    }
}
