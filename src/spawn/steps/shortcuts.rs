//! Paths in a prepared base that the child can name in one system call.
//!
//! A path in a container's root is otherwise opened first, so that no link in it leads outside. That
//! is needless where it is known that there is no link: in a base that was inspected when it was
//! made, and in the kernel's own file systems.

use std::{
    ffi::CString,
    os::unix::ffi::OsStrExt,
    path::{Component, Path, PathBuf},
};

use crate::{
    spawn::{Options, template},
    spec::blueprint::{Mount, Source},
};

/// Follows the mounts of a plan in their order.
#[derive(Default)]
pub struct Shortcuts {
    plain: Vec<PathBuf>,
    /// Where the plan has mounted procfs and sysfs.
    kernel: Vec<PathBuf>,
    /// What it has mounted within those.
    covered: Vec<PathBuf>,
}

/// Until the child switches to its root, that is in the template.
fn in_template(path: &Path) -> Option<CString> {
    let bytes = [
        template::ROOT.to_bytes(),
        path.as_os_str().as_bytes(),
        b"\0",
    ]
    .concat();
    CString::from_vec_with_nul(bytes).ok()
}

/// For paths without `.`, `..` or doubled slashes, and faster than comparing their components.
fn is_within(path: &Path, top: &Path) -> bool {
    let rest = (path.as_os_str().as_bytes()).strip_prefix(top.as_os_str().as_bytes());
    matches!(rest, Some([] | [b'/', ..]))
}

impl Shortcuts {
    pub fn new(options: &Options) -> Self {
        let plain = options.base.as_ref().map(|base| base.plain_paths.to_vec());
        Self {
            plain: plain.unwrap_or_default(),
            ..Self::default()
        }
    }

    /// For a path of the base.
    pub fn to(&self, path: &Path) -> Option<CString> {
        let is_plain = self
            .plain
            .iter()
            .any(|plain| plain.as_os_str() == path.as_os_str());
        is_plain.then(|| in_template(path)).flatten()
    }

    /// For a path in procfs or sysfs that is of sortie's own choosing, and so names no magic link.
    pub fn to_kernel_file(&self, path: &Path) -> Option<CString> {
        let is_known = self.kernel.iter().any(|top| is_within(path, top))
            && !self.covered.iter().any(|top| path.starts_with(top));
        is_known.then(|| in_template(path)).flatten()
    }

    /// Takes note of a mount that the plan has just made.
    pub fn pass(&mut self, mount: &Mount) {
        let target = &mount.target;
        let is_kernels = matches!(&mount.source, Source::Filesystem { kind, .. } if kind == "proc" || kind == "sysfs");
        if self.to(target).is_some() {
            for known in [&mut self.plain, &mut self.kernel] {
                known.retain(|path| !path.starts_with(target));
            }
            self.kernel.extend(is_kernels.then(|| target.clone()));
        } else if self.kernel.iter().any(|top| is_within(target, top))
            && !target.components().any(|part| part == Component::ParentDir)
        {
            self.covered.push(target.clone());
        } else {
            // By way of a link it may have landed anywhere.
            *self = Self::default();
        }
    }
}
