//! Reads a stack of layers that is not mounted: one directory of it, or what a further layer changes.

use std::{
    fs::{self, File},
    path::{Path, PathBuf},
};

use super::{Attributes, Budget, Entry, IdMaps, Sink, Tree, Walk};
use crate::{
    files::{
        error::{Context, Result},
        http::Bound,
        job::{COPIES, Job},
        layers::Layers,
    },
    spec::Size,
};

/// Numbered as in Docker's API.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Change {
    Modified = 0,
    Added = 1,
    Deleted = 2,
}

/// Gives the directory `to` the contents, owner and mode of the directory `path` in `layers`, which
/// are topmost first. `path` is relative, and has no link in it.
pub fn copy_merged(
    layers: &[PathBuf],
    path: &Path,
    to: &Path,
    bound: Bound<Size>,
    job: &Job,
) -> Result<()> {
    let merged = Layers(layers.into()).descend(path);
    let Some((top, below)) = merged.0.split_first() else {
        return Ok(());
    };
    let mut budget = Budget::new(bound);
    let mut tree = Tree::layer(to, &[], &mut budget, job)?;
    Walk::new(&mut tree, &IdMaps::default(), job).layer(top, below, true)?;
    tree.finish()?;
    let attributes = Attributes::of(top, &fs::metadata(top).cannot("read", top)?);
    attributes
        .apply(&File::open(to).cannot("open", to)?, 0o700)
        .cannot("set the attributes of", to)
}

struct Differences {
    layers: Layers,
    found: Vec<(PathBuf, Change)>,
}

impl Sink for Differences {
    fn put(&mut self, Entry { path, .. }: Entry, _: Option<&File>) -> Result<()> {
        let name = path.file_name().unwrap_or_default();
        let above = path.parent().unwrap_or(&path);
        let whole = Path::new("/").join(&path);
        self.found.extend(
            match name.to_str().and_then(|name| name.strip_prefix(".wh.")) {
                Some(".wh..opq") => None,
                Some(deleted) => Some((whole.with_file_name(deleted), Change::Deleted)),
                None if self.layers.descend(above).find(name).is_some() => {
                    Some((whole, Change::Modified))
                }
                None => Some((whole, Change::Added)),
            },
        );
        Ok(())
    }
}

/// What the writable layer `upper` changes about `layers`, by absolute path.
pub async fn differences(upper: PathBuf, layers: Vec<PathBuf>) -> Result<Vec<(PathBuf, Change)>> {
    let work = move |job: &Job| {
        let mut sink = Differences {
            layers: Layers(layers.clone()),
            found: Vec::new(),
        };
        Walk::new(&mut sink, &IdMaps::default(), job).layer(&upper, &layers, false)?;
        Ok(sink.found)
    };
    COPIES.run(work, |_| {}).await
}
