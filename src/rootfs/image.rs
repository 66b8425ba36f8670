//! A root that is made of layers: an image, or the one directory of a `rootfs`.

use std::{
    fs::Metadata,
    io,
    os::unix::fs::MetadataExt,
    path::{Path, PathBuf},
    sync::{Arc, OnceLock},
};

use super::{account::Accounts, failure};
use crate::{
    files::layers::{Layers, MergedFile},
    spec::Failure,
};

/// What every container mounts on.
pub(super) const MOUNT_POINTS: [&str; 4] = ["dev", "proc", "sandbox", "sys"];

/// Each folder on the way to the working directory costs a base two descriptors.
const MAX_CWD_DEPTH: usize = 3;

/// What an image contributes. Its layers must not change for as long as this lives.
#[derive(Debug, Default)]
pub struct ImageRoot {
    /// Topmost first. They all have the same parent.
    pub lower: Vec<PathBuf>,
    pub entrypoint: Vec<String>,
    pub cmd: Vec<String>,
    /// As `KEY=VALUE`.
    pub env: Vec<String>,
    pub user: Option<String>,
    pub cwd: Option<PathBuf>,
    pub survey: OnceLock<Survey>,
}

/// What is read from the layers once.
#[derive(Debug)]
pub struct Survey {
    pub(super) accounts: Accounts,
    pub(super) root_mode: u32,
    /// The directories that the top layer adds, with their modes.
    pub(super) top: Vec<(&'static str, u32)>,
    /// Those of the image in which jobs most often make files, each after its parent. With a copy
    /// in the top layer, such files can be [removed without a trace](super::undo).
    pub(super) busy_folders: Vec<(PathBuf, Metadata)>,
    pub(super) store: PathBuf,
    /// Relative to the store.
    pub(super) names: Arc<[PathBuf]>,
}

impl ImageRoot {
    pub(super) fn survey(&self) -> Result<&Survey, Failure> {
        if let Some(survey) = self.survey.get() {
            return Ok(survey);
        }
        let unreadable = |error| failure("cannot read the root", error);
        let (store, names) = match &self.lower[..] {
            [only] => (&**only, [".".into()].into()),
            all => (
                all.first()
                    .and_then(|layer| layer.parent())
                    .unwrap_or(Path::new("/")),
                all.iter()
                    .flat_map(|layer| layer.file_name())
                    .map(PathBuf::from)
                    .collect(),
            ),
        };
        let root = self
            .lower
            .first()
            .map(|layer| layer.metadata())
            .transpose()
            .map_err(unreadable)?;
        let top = top_layer(&self.lower).map_err(unreadable)?;
        let survey = Survey {
            busy_folders: self.busy_folders(&top).map_err(unreadable)?,
            accounts: Accounts::read(&self.lower)?,
            root_mode: root.map_or(0o755, |root| root.mode() & 0o1777),
            top,
            store: store.into(),
            names,
        };
        Ok(self.survey.get_or_init(|| survey))
    }

    /// `/tmp`, and the way to the working directory, but for those that `top` has.
    fn busy_folders(&self, top: &[(&str, u32)]) -> io::Result<Vec<(PathBuf, Metadata)>> {
        let cwd = self.cwd.as_ref().and_then(|cwd| cwd.strip_prefix("/").ok());
        let cwd = cwd.filter(|cwd| cwd.components().count() <= MAX_CWD_DEPTH);
        let mut folders: Vec<(PathBuf, Metadata)> = Vec::new();
        for target in [Path::new("tmp")].into_iter().chain(cwd) {
            let mut path = PathBuf::new();
            for part in target.components() {
                path.push(part);
                if MOUNT_POINTS.iter().any(|name| path == Path::new(name)) {
                    break;
                }
                let is_added = top.iter().any(|(name, _)| path == Path::new(name));
                if is_added || folders.iter().any(|(known, _)| *known == path) {
                    continue;
                }
                match Layers(self.lower.clone()).follow(&path)? {
                    Some(found) if found.path == path && is_plain_folder(&found) => {
                        folders.push((found.path, found.metadata))
                    }
                    _ => break,
                }
            }
        }
        Ok(folders)
    }
}

/// Whether its mode, owner and time are all there is to copy.
fn is_plain_folder(found: &MergedFile) -> bool {
    let mut names = [0; 1024];
    let listed = rustix::fs::llistxattr(&found.on_host, &mut names[..]);
    let is_unseen = |name: &[u8]| {
        name.is_empty() || name.starts_with(b"trusted.overlay.") || name == b"security.selinux"
    };
    found.metadata.is_dir()
        && listed.is_ok_and(|length| names[..length].split(|&byte| byte == 0).all(is_unseen))
}

/// A directory in the top layer would hide a link of the same name.
fn top_layer(lower: &[PathBuf]) -> io::Result<Vec<(&'static str, u32)>> {
    let layers = Layers(lower.into());
    let entry =
        |name: &str| io::Result::Ok(layers.entry(name.as_ref())?.map(|(_, metadata)| metadata));
    let mut top = Vec::new();
    for name in MOUNT_POINTS {
        top.extend(entry(name)?.is_none().then_some((name, 0o755)));
    }
    match entry("etc")? {
        Some(etc) if etc.is_symlink() => {}
        Some(etc) if etc.is_dir() => top.push(("etc", etc.mode() & 0o1777)),
        _ => top.push(("etc", 0o755)),
    }
    let is_fit = |tmp: Metadata| tmp.is_symlink() || tmp.mode() == libc::S_IFDIR | 0o1777;
    top.extend((!entry("tmp")?.is_some_and(is_fit)).then_some(("tmp", 0o1777)));
    Ok(top)
}
