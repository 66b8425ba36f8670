//! A root that is made of layers: an image, or the one directory of a `rootfs`.

use std::{
    io,
    os::unix::fs::MetadataExt,
    path::{Path, PathBuf},
    sync::{Arc, OnceLock},
};

use super::{account::Accounts, failure, layers};
use crate::spec::Failure;

/// What every container mounts on.
const MOUNT_POINTS: [&str; 4] = ["dev", "proc", "sandbox", "sys"];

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
                    .and_then(|it| it.parent())
                    .unwrap_or(Path::new("/")),
                all.iter()
                    .flat_map(|it| it.file_name())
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
        let survey = Survey {
            accounts: Accounts::read(&self.lower)?,
            root_mode: root.map_or(0o755, |root| root.mode() & 0o1777),
            top: top_layer(&self.lower).map_err(unreadable)?,
            store: store.into(),
            names,
        };
        Ok(self.survey.get_or_init(|| survey))
    }
}

/// A directory in the top layer would hide a link of the same name.
fn top_layer(lower: &[PathBuf]) -> io::Result<Vec<(&'static str, u32)>> {
    let entry = |name| io::Result::Ok(layers::entry(lower, name)?.map(|found| found.metadata));
    let mut top = Vec::new();
    for name in MOUNT_POINTS {
        top.extend(entry(name)?.is_none().then_some((name, 0o755)));
    }
    match entry("etc")? {
        Some(etc) if etc.is_symlink() => {}
        Some(etc) if etc.is_dir() => top.push(("etc", etc.mode() & 0o1777)),
        _ => top.push(("etc", 0o755)),
    }
    let is_fit = |tmp: std::fs::Metadata| tmp.is_symlink() || tmp.mode() == libc::S_IFDIR | 0o1777;
    top.extend((!entry("tmp")?.is_some_and(is_fit)).then_some(("tmp", 0o1777)));
    Ok(top)
}
