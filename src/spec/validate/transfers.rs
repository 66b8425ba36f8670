//! Checks of what a spec puts into its container and takes out: `files`, `fetch` and `collect`.

use std::{collections::BTreeSet, path::Path};

use super::{MAX_VALUE_BYTES, values::*};
use crate::spec::{CollectInto, Fetch, SANDBOX, Spec};

/// The kernel's.
const MAX_FILE_NAME_BYTES: usize = 255;

impl Spec {
    pub(super) fn check_transfers(&self) -> Checked {
        self.check_placed_files()?;
        each("fetch", &self.fetch, check_fetch)?;
        let mut targets = (self.mounts.iter().map(|mount| &mount.target))
            .chain(self.tmpfs.iter().map(|tmpfs| &tmpfs.target));
        let hidden = targets.any(|target| target == Path::new(SANDBOX));

        let reason =
            "a mount on /sandbox hides what files, fetch and collect have there; mount below it";
        require(
            !hidden || !self.moves_files_through_sandbox(),
            "mounts",
            reason,
        )?;
        let mut named = BTreeSet::new();
        each("collect", &self.collect, |collect| {
            in_container("collect.path", &collect.path)?;
            require(
                collect.path != Path::new("/"),
                "collect.path",
                "use sortie commit for the whole root",
            )?;
            match &collect.into {
                CollectInto::Host(path) => absolute("collect.to", path),
                CollectInto::Status(_) => require(
                    named.insert(&collect.path),
                    "collect.path",
                    format_args!("{:?} is given twice with `as`", collect.path),
                ),
            }
        })
    }

    fn check_placed_files(&self) -> Checked {
        let field = "files.path";
        let mut paths = BTreeSet::new();
        each("files", &self.files, |file| {
            let given = &file.path;
            let whole = Path::new(SANDBOX).join(&file.path);
            in_container(field, given)?;
            let last = given
                .as_os_str()
                .as_encoded_bytes()
                .rsplit(|byte| *byte == b'/')
                .next();
            let is_directory = matches!(last, Some(b"" | b".")) || whole == Path::new(SANDBOX);
            require(
                !is_directory,
                field,
                format_args!("{given:?} names a directory"),
            )?;
            let reason = format_args!("a name in {given:?} is over {MAX_FILE_NAME_BYTES} bytes");
            require(
                given.iter().all(|name| name.len() <= MAX_FILE_NAME_BYTES),
                field,
                reason,
            )?;
            require(
                paths.insert(whole),
                field,
                format_args!("{given:?} is given twice"),
            )
        })?;
        let mut directories = paths.iter().flat_map(|path| path.ancestors().skip(1));
        directories.try_for_each(|path| {
            require(
                !paths.contains(path),
                field,
                format_args!("{path:?} is both a file and a directory"),
            )
        })
    }
}

fn in_container(field: &str, path: &Path) -> Checked {
    below(field, path)?;
    let is_kernels = path.starts_with("/proc") || path.starts_with("/sys");
    require(!is_kernels, field, format_args!("{path:?} is the kernel's"))
}

fn check_fetch(fetch: &Fetch) -> Checked {
    name("fetch.url", &fetch.url, MAX_VALUE_BYTES)?;
    each("", fetch.host_path(), |path| absolute("fetch.url", path))?;
    if let Some((scheme, _)) = fetch.url.split_once("://") {
        let known = ["http", "https", "file"].contains(&scheme.to_lowercase().as_str());
        require(
            known,
            "fetch.url",
            "use http://, https://, file:// or a path",
        )?;
    }
    each("", &fetch.to, |path| in_container("fetch.to", path))?;
    each("", &fetch.sha256, |sum| {
        let digits = sum.strip_prefix("sha256:").unwrap_or(sum);
        let whole = digits.len() == 64 && digits.chars().all(|c| c.is_ascii_hexdigit());
        require(whole, "fetch.sha256", "write 64 hexadecimal digits")
    })
}
