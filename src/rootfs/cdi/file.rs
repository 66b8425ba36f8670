//! The files of the Container Device Interface, in JSON or YAML, and where they are found.

use std::{
    collections::BTreeMap,
    fs,
    path::{Path, PathBuf},
};

use serde::Deserialize;
use serde_json::Value;

use crate::spec::{SpecError, text};

/// A device in a later folder takes the place of the one of the same name in an earlier folder.
pub const FOLDERS: [&str; 2] = ["/etc/cdi", "/run/cdi"];
/// The file for a host with eight partitioned GPUs has some 100 KiB.
const MAX_BYTES: usize = 4 << 20;

/// An unknown field is refused, as in CDI's own library, since it may be an edit that a device needs.
#[derive(Debug, Deserialize)]
#[serde(rename_all = "camelCase", deny_unknown_fields)]
pub struct File {
    #[serde(rename = "cdiVersion")]
    _version: String,
    #[serde(default, rename = "annotations")]
    _annotations: Option<BTreeMap<String, Value>>,
    /// `vendor.com/class`
    pub kind: String,
    pub devices: Vec<Device>,
    /// For a container that gets any of the devices.
    pub container_edits: Option<Edits>,
}

#[derive(Debug, Deserialize)]
#[serde(rename_all = "camelCase", deny_unknown_fields)]
pub struct Device {
    pub name: String,
    #[serde(default, rename = "annotations")]
    _annotations: Option<BTreeMap<String, Value>>,
    pub container_edits: Edits,
}

#[derive(Debug, Default, Deserialize)]
#[serde(default, rename_all = "camelCase", deny_unknown_fields)]
pub struct Edits {
    pub env: Option<Vec<String>>,
    pub device_nodes: Option<Vec<DeviceNode>>,
    pub mounts: Option<Vec<Mount>>,
    pub hooks: Option<Vec<Hook>>,
    pub additional_gids: Option<Vec<u32>>,
}

#[derive(Debug, Deserialize)]
#[serde(rename_all = "camelCase", deny_unknown_fields)]
pub struct DeviceNode {
    pub path: PathBuf,
    pub host_path: Option<PathBuf>,
    #[serde(rename = "type")]
    pub kind: Option<String>,
    pub major: Option<u32>,
    pub minor: Option<u32>,
    pub file_mode: Option<u32>,
    pub permissions: Option<String>,
    pub uid: Option<u32>,
    pub gid: Option<u32>,
}

#[derive(Debug, Deserialize)]
#[serde(rename_all = "camelCase", deny_unknown_fields)]
pub struct Mount {
    pub host_path: String,
    pub container_path: PathBuf,
    #[serde(rename = "type")]
    pub kind: Option<String>,
    pub options: Option<Vec<String>>,
}

#[derive(Debug, Deserialize)]
#[serde(rename_all = "camelCase", deny_unknown_fields)]
pub struct Hook {
    pub hook_name: String,
    pub path: PathBuf,
    pub args: Option<Vec<String>>,
    pub env: Option<Vec<String>>,
    /// Seconds.
    pub timeout: Option<u32>,
}

/// The files in `folder`, by name.
pub fn list(folder: &str) -> Vec<PathBuf> {
    let entries = fs::read_dir(folder).into_iter().flatten().flatten();
    let mut paths = Vec::from_iter(entries.map(|entry| entry.path()));
    paths.retain(|path| {
        path.extension()
            .is_some_and(|end| end == "json" || end == "yaml")
    });
    paths.retain(|path| path.is_file());
    paths.sort();
    paths
}

impl File {
    /// JSON is YAML too.
    pub fn read(path: &Path) -> Result<Self, SpecError> {
        let text = text::read_file(path, MAX_BYTES)?;
        serde_saphyr::from_str(&text).map_err(|error| {
            let error = error.without_snippet().to_string();
            SpecError(format!("{path:?}: {:.300}", text::printable(&error)))
        })
    }
}
