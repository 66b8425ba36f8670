//! What a stack of layers will show once it is mounted as an overlay.

use std::{
    ffi::OsString,
    fs::{self, Metadata},
    io::{self, ErrorKind},
    os::unix::fs::{FileTypeExt, MetadataExt},
    path::{Component, Path, PathBuf},
};

/// As in the kernel.
const MAX_LINKS: usize = 40;

/// A file of the merged tree.
pub struct Found<'a> {
    /// The topmost layer that has it.
    pub layer: &'a Path,
    /// From the root, with no link in it.
    pub path: PathBuf,
    pub metadata: Metadata,
}

fn is_opaque(directory: &Path) -> bool {
    ["trusted.overlay.opaque", "user.overlay.opaque"]
        .into_iter()
        .any(|name| {
            let mut value = [0];
            rustix::fs::lgetxattr(directory, name, &mut value[..]) == Ok(1) && value == *b"y"
        })
}

/// `path` has no link before its last part, and `layers` are those that make up its parent. Also
/// returns those that make up the file itself.
fn step<'a>(layers: &[&'a Path], path: &Path) -> io::Result<Option<(Found<'a>, Vec<&'a Path>)>> {
    let (mut found, mut merged) = (None, Vec::new());
    for &layer in layers {
        let metadata = match fs::symlink_metadata(layer.join(path)) {
            Err(error) if error.kind() == ErrorKind::NotFound => continue,
            metadata => metadata?,
        };
        let is_directory = metadata.is_dir();
        if metadata.file_type().is_char_device() && metadata.rdev() == 0 {
            break;
        }
        let path = path.to_owned();
        merged.extend(is_directory.then_some(layer));
        let is_last = !is_directory || is_opaque(&layer.join(&path));
        found.get_or_insert(Found {
            layer,
            path,
            metadata,
        });
        if is_last {
            break;
        }
    }
    Ok(found.map(|found| (found, merged)))
}

/// An entry of the root directory, which may be a link. `layers` are topmost first.
pub fn entry<'a>(layers: &'a [PathBuf], name: &str) -> io::Result<Option<Found<'a>>> {
    let layers: Vec<_> = layers.iter().map(PathBuf::as_path).collect();
    Ok(step(&layers, name.as_ref())?.map(|(found, _)| found))
}

/// Follows links as if the merged tree were the root. `None` if that leads to no file.
pub fn follow<'a>(layers: &'a [PathBuf], path: &Path) -> io::Result<Option<Found<'a>>> {
    let parts = |path: &Path| -> Vec<OsString> {
        let parts = path
            .components()
            .filter(|part| matches!(part, Component::Normal(_) | Component::ParentDir));
        parts.rev().map(|part| part.as_os_str().into()).collect()
    };
    let mut levels = vec![(
        PathBuf::new(),
        Vec::from_iter(layers.iter().map(PathBuf::as_path)),
    )];
    let (mut pending, mut links) = (parts(path), 0);
    while let Some(name) = pending.pop() {
        if name == ".." {
            levels.truncate((levels.len() - 1).max(1));
            continue;
        }
        let (above, layers) = &levels[levels.len() - 1];
        let Some((found, merged)) = step(layers, &above.join(name))? else {
            break;
        };
        if found.metadata.is_symlink() {
            links += 1;
            if links > MAX_LINKS {
                break;
            }
            let target = fs::read_link(found.layer.join(&found.path))?;
            if target.is_absolute() {
                levels.truncate(1);
            }
            pending.extend(parts(&target));
        } else if pending.is_empty() {
            return Ok(Some(found));
        } else {
            levels.push((found.path, merged));
        }
    }
    Ok(None)
}
