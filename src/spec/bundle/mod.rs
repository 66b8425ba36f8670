//! OCI bundles: `config.json` of the runtime specification 1.0 to 1.3 becomes a blueprint. A
//! setting that cannot be followed is refused by name.

mod config;
pub mod linux;
pub mod mounts;
mod process;
pub mod profile;
mod resources;
#[cfg(test)]
mod tests;

use std::{
    collections::BTreeMap,
    fmt::Display,
    path::{Path, PathBuf},
};

use config::Config;
pub use config::{Hook, Hooks};
pub use mounts::CgroupView;
pub use process::{ExecAffinity, ProcessConfig};
pub use profile::Profile;
pub use resources::ResourcesConfig;

use super::{
    SpecError,
    blueprint::{Base, Blueprint, Root},
    from_json,
    resources::Resources,
    text,
};

/// Kubernetes allows 256 KiB of annotations, and the kernel a few MiB of arguments and environment.
pub const MAX_BYTES: usize = 16 << 20;

#[derive(Clone, Debug)]
pub struct Bundle {
    /// Absolute.
    pub directory: PathBuf,
    /// As it is written: without its seccomp filter, and with no default added.
    pub blueprint: Blueprint,
    pub resources: Resources,
    pub cgroups_path: Option<String>,
    pub seccomp: Option<Profile>,
    pub hooks: Hooks,
    pub annotations: BTreeMap<String, String>,
    /// The name inside by the name on the host.
    pub net_devices: BTreeMap<String, String>,
    pub exec_affinity: ExecAffinity,
    /// What the specification says to ignore, with a word to the user.
    pub warnings: Vec<String>,
}

impl Bundle {
    pub fn load(directory: &Path) -> Result<Self, SpecError> {
        Self::load_with_text(directory).map(|(bundle, _)| bundle)
    }

    /// Also gives the text that was read, which [`Bundle::parse`] takes again.
    pub fn load_with_text(directory: &Path) -> Result<(Self, String), SpecError> {
        let directory = std::path::absolute(directory)
            .map_err(|error| SpecError(format!("bundle {directory:?}: {error}")))?;
        let file = directory.join("config.json");
        let json = text::read_file(&file, MAX_BYTES)?;
        let bundle = Self::parse(directory, &json)
            .and_then(|bundle| linux::check_host(&bundle.blueprint).map(|()| bundle))
            .map_err(|error| SpecError(format!("{}: {error}", file.display())))?;
        Ok((bundle, json))
    }

    pub fn parse(directory: PathBuf, json: &str) -> Result<Self, SpecError> {
        let mut config: Config = from_json(json.as_bytes())?;
        let minor_version = check(&config)?;
        let mut warnings = Vec::new();
        let process = config.process.take();
        let process = process.ok_or_else(|| invalid("process", "is required"))?;
        let exec_affinity = process.exec_affinity()?;
        let given = |text: String| Some(text).filter(|text| !text.is_empty());
        let mut blueprint = Blueprint {
            base: Base {
                root: Root::Directory(directory.join(&config.root.path)),
                ..Base::default()
            },
            root_read_only: config.root.readonly,
            mounts: mounts::convert(config.mounts, &directory, &config.linux.mount_label)?,
            hostname: given(config.hostname),
            domainname: given(config.domainname),
            process: process.convert(&mut warnings)?,
            ..Blueprint::default()
        };
        let linux = config.linux;
        linux::apply(&linux, &mut blueprint)?;
        let mut resources = linux.resources.convert(minor_version >= 3, &mut warnings)?;
        resources.devices = Some(linux.resources.device_rules()?);
        Ok(Self {
            net_devices: linux::net_devices(&linux, &blueprint)?,
            directory,
            blueprint,
            resources,
            cgroups_path: given(linux.cgroups_path),
            seccomp: linux.seccomp.filter(|profile| !profile.is_empty()),
            hooks: config.hooks,
            annotations: config.annotations,
            exec_affinity,
            warnings,
        })
    }

    /// A bundle that only serves to run the `hooks` of a container that is none. While they run, the
    /// container's root is mounted at `root`. Also gives the `config.json` that tells them so.
    pub fn of_hooks(
        directory: PathBuf,
        root: PathBuf,
        mut blueprint: Blueprint,
        hooks: Hooks,
    ) -> (Self, String) {
        let config =
            serde_json::json!({"ociVersion": "1.3.0", "root": {"path": root.to_string_lossy()}});
        blueprint.base.root = Root::Directory(root);
        let bundle = Self {
            directory,
            blueprint,
            hooks,
            resources: Resources::default(),
            cgroups_path: None,
            seccomp: None,
            annotations: BTreeMap::new(),
            net_devices: BTreeMap::new(),
            exec_affinity: ExecAffinity::default(),
            warnings: Vec::new(),
        };
        (bundle, config.to_string())
    }

    /// The host path of its root.
    pub fn root(&self) -> &Path {
        match &self.blueprint.base.root {
            Root::Directory(path) => path,
            _ => &self.directory,
        }
    }
}

/// Checks what stands outside `process` and `linux`, and gives the minor version.
fn check(config: &Config) -> Result<u32, SpecError> {
    let minor = config.oci_version.strip_prefix("1.");
    let Some(minor) = minor.and_then(|rest| rest.split('.').next()?.parse().ok()) else {
        let problem = format!(
            "{:?} is not supported: use 1.0.0 to 1.3.0",
            config.oci_version
        );
        return Err(invalid("ociVersion", problem));
    };
    if config.root.path.as_os_str().is_empty() {
        return Err(invalid("root.path", "is required"));
    }
    if config.vm.is_some() {
        return Err(unsupported("vm"));
    }
    if config.linux.intel_rdt.is_some() {
        return Err(unsupported("linux.intelRdt"));
    }
    for (name, hooks) in config.hooks.by_name() {
        for (index, hook) in hooks.iter().enumerate() {
            absolute(format_args!("hooks.{name}[{index}].path"), &hook.path)?;
            if hook.timeout == Some(0) {
                return Err(invalid(
                    format!("hooks.{name}[{index}].timeout"),
                    "must be above 0",
                ));
            }
        }
    }
    Ok(minor)
}

fn invalid(field: impl Display, problem: impl Display) -> SpecError {
    SpecError(format!("{field}: {problem}"))
}

fn unsupported(field: impl Display) -> SpecError {
    invalid(field, "is not supported: remove it")
}

fn absolute(field: impl Display, path: &Path) -> Result<(), SpecError> {
    if path.is_absolute() {
        return Ok(());
    }
    Err(invalid(field, format!("{path:?} must be an absolute path")))
}

/// The value of `name` in a table of the names that `field` takes.
pub fn look_up<T: Copy>(field: &str, table: &[(&str, T)], name: &str) -> Result<T, SpecError> {
    let found = table.iter().find(|(known, _)| *known == name);
    found.map(|(_, value)| *value).ok_or_else(|| {
        let known: Vec<_> = table.iter().map(|(known, _)| *known).collect();
        invalid(
            field,
            format!("{name:?} is not one of {}", known.join(", ")),
        )
    })
}

/// The members of a list of CPUs or memory nodes, such as `0-3,7`.
fn number_list(field: &str, list: &str) -> Result<Vec<u32>, SpecError> {
    const LIMIT: u32 = 8192;
    let number = |text: &str| {
        text.trim()
            .parse::<u32>()
            .ok()
            .filter(|number| *number < LIMIT)
    };
    let mut members = std::collections::BTreeSet::new();
    for part in list.split(',').filter(|part| !part.trim().is_empty()) {
        let (first, last) = part.split_once('-').unwrap_or((part, part));
        match (number(first), number(last)) {
            (Some(first), Some(last)) if first <= last && list.len() < 65536 => {
                members.extend(first..=last);
            }
            _ => {
                let problem = format!("{part:?} is not a number below {LIMIT} or a range like 0-3");
                return Err(invalid(field, problem));
            }
        }
    }
    Ok(members.into_iter().collect())
}
