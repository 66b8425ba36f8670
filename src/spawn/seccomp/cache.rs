//! The filters that an engine has compiled, shared by the containers that use them.

use std::{
    collections::HashMap,
    fs,
    os::unix::fs::MetadataExt,
    path::Path,
    sync::{Arc, LazyLock},
};

use super::{compile, default};
use crate::spec::{
    SpecError,
    blueprint::Filter,
    bundle::{self, Profile},
    capability, from_json, text,
};

const MAX_FILTERS: usize = 256;

/// A file and its content: device, inode, size and time of last change.
type Version = (u64, u64, u64, i64, i64);

#[derive(Default)]
pub struct Cache {
    filters: HashMap<(Option<Version>, u64), Arc<Filter>>,
}

impl Cache {
    /// The filter for a spec's `seccomp` (absent, `unconfined` or a file) and its bounding set.
    pub fn filter(
        &mut self,
        profile: Option<&Path>,
        capabilities: u64,
    ) -> Result<Option<Arc<Filter>>, SpecError> {
        if profile == Some(Path::new("unconfined")) {
            return Ok(None);
        }
        let key = (profile.map(version).transpose()?, capabilities);
        if let Some(filter) = self.filters.get(&key) {
            return Ok(Some(filter.clone()));
        }
        let filter = match profile {
            Some(path) => compile_file(path, capabilities)?.into(),
            // The default profile has no rule that depends on those two.
            None if capabilities & !capability::DOCKERS_OWN == capability::DEFAULT => {
                default_filter()?
            }
            None => compile(&default::profile(), capabilities)?.into(),
        };
        if self.filters.len() == MAX_FILTERS {
            self.filters.clear();
        }
        self.filters.insert(key, filter.clone());
        Ok(Some(filter))
    }
}

/// The default profile for the default capabilities. All threads share it, so one can compile it
/// ahead of another's launch.
pub fn default_filter() -> Result<Arc<Filter>, SpecError> {
    static COMPILED: LazyLock<Result<Arc<Filter>, SpecError>> =
        LazyLock::new(|| compile(&default::profile(), capability::DEFAULT).map(Arc::new));
    COMPILED.clone()
}

fn version(path: &Path) -> Result<Version, SpecError> {
    let problem = match fs::metadata(path) {
        Ok(file) if file.is_file() => {
            return Ok((
                file.dev(),
                file.ino(),
                file.size(),
                file.ctime(),
                file.ctime_nsec(),
            ));
        }
        Ok(_) => "not a regular file".into(),
        Err(error) => error.to_string(),
    };
    Err(SpecError(format!(
        "seccomp: {path:?}: {problem}; give a JSON profile, or `unconfined`"
    )))
}

fn compile_file(path: &Path, capabilities: u64) -> Result<Filter, SpecError> {
    let json = text::read_file(path, bundle::MAX_BYTES)?;
    let compiled = from_json(json.as_bytes()).and_then(|profile: Profile| {
        if profile.notifies() {
            return Err(SpecError(
                "SCMP_ACT_NOTIFY is supported by sortie-oci only".into(),
            ));
        }
        // Unknown keys and names are skipped, as in Docker, so a slip would silently allow a call.
        if profile.syscalls.is_empty() && profile.default_action == "SCMP_ACT_ALLOW" {
            let message =
                "it has no `syscalls` and denies nothing; check the spelling, or use `unconfined`";
            return Err(SpecError(message.into()));
        }
        let mut names = profile.syscalls.iter().flat_map(|rule| &rule.names);
        let is_plain = |byte: u8| matches!(byte, b'a'..=b'z' | b'0'..=b'9' | b'_');
        if let Some(name) = names.find(|name| !name.bytes().all(is_plain)) {
            return Err(SpecError(format!(
                "{name:.40?} is not the name of a system call"
            )));
        }
        compile(&profile, capabilities)
    });
    compiled.map_err(|error| SpecError(format!("{}: {error}", path.display())))
}
