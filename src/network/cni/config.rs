//! Finds a network's configuration by its name, and the programs of its plugins.

use std::{
    collections::BTreeMap,
    fs::{self, File},
    io,
    path::{Path, PathBuf},
};

use serde::Deserialize;
use serde_json::Value;

use super::{
    attachment::{Object, Plugin, Version},
    error::{Error, FileError, Hint},
};
use crate::{ring::shortage, spec::text};

const MAX_FILE_BYTES: usize = 1 << 20;
pub const MAX_PLUGINS: usize = 64;

#[derive(Debug, PartialEq)]
pub struct Config {
    pub version: Version,
    pub disable_gc: bool,
    pub plugins: Vec<Object>,
}

/// The first file, by folder and then by name, that describes the network. A damaged file may be
/// the one that was meant, so it is named if no other fits.
pub fn find(folders: &[PathBuf], name: &str) -> Result<Config, Error> {
    let unusable = |reason| Error::Unusable {
        name: name.into(),
        reason,
    };
    let mut skipped = None;
    let mut others = Vec::new();
    for folder in folders {
        for path in files(folder).map_err(unusable)? {
            match read(&path) {
                Ok(file) if file.get("name").is_some_and(|found| found == name) => {
                    let config = parse(file, &path.with_file_name(name));
                    return config.map_err(|reason| unusable(FileError::In(path, reason.into())));
                }
                Ok(file) => others.extend(file.get("name").map(Value::to_string)),
                Err(shortage @ FileError::Shortage(..)) => return Err(unusable(shortage)),
                Err(reason) => skipped = skipped.or(Some(reason)),
            }
        }
    }
    Err(Error::Unknown {
        name: name.into(),
        folders: folders.into(),
        hint: match skipped {
            Some(reason) => Hint::Skipped(reason),
            None if others.is_empty() => Hint::NoFiles,
            None => Hint::Others(others),
        },
    })
}

/// A file that is passed over in a shortage would leave another network, or fewer plugins.
fn unless_shortage<T>(opened: io::Result<T>, path: &Path) -> Result<io::Result<T>, FileError> {
    shortage::apart(opened).map_err(|error| FileError::Shortage(path.into(), error))
}

fn files(folder: &Path) -> Result<Vec<PathBuf>, FileError> {
    let entries = unless_shortage(fs::read_dir(folder), folder)?;
    let entries = entries.into_iter().flatten().flatten();
    let is_config = |path: &PathBuf| {
        let extension = path.extension().and_then(|text| text.to_str());
        matches!(extension, Some("conf" | "conflist" | "json")) && path.is_file()
    };
    let mut paths: Vec<_> = entries
        .map(|entry| entry.path())
        .filter(is_config)
        .collect();
    paths.sort();
    Ok(paths)
}

fn read(path: &Path) -> Result<Object, FileError> {
    let file = unless_shortage(File::open(path), path)?;
    let text = text::read_opened(file, path, MAX_FILE_BYTES)?;
    serde_json::from_str(&text)
        .map_err(|error| FileError::In(path.into(), FileError::Syntax(error).into()))
}

/// `additions` is the folder whose files each add a plugin to a list.
pub fn parse(mut file: Object, additions: &Path) -> Result<Config, FileError> {
    let offered = file.get("cniVersions").and_then(Value::as_array);
    let offered = offered.into_iter().flatten().chain(file.get("cniVersion"));
    let version = offered
        .filter_map(|version| Version::deserialize(version).ok())
        .max();
    let version = version.ok_or(FileError::Version)?;
    let flag = |key| {
        file.get(key)
            .is_some_and(|value| value == true || value == "true")
    };
    let disable_gc = flag("disableGC");
    let only_inlined = flag("loadOnlyInlinedPlugins");
    let mut plugins = match file.remove("plugins") {
        Some(list) => Vec::deserialize(list).map_err(FileError::Plugins)?,
        None if file.contains_key("type") => vec![file],
        None => Vec::new(),
    };
    if !only_inlined {
        for path in files(additions)? {
            plugins.push(read(&path)?);
        }
    }
    if !(1..=MAX_PLUGINS).contains(&plugins.len()) {
        return Err(FileError::PluginCount);
    }
    Ok(Config {
        version,
        disable_gc,
        plugins,
    })
}

impl Config {
    pub fn accepts(&self, capability: &str) -> bool {
        self.plugins
            .iter()
            .any(|plugin| accepts(plugin, capability))
    }
}

fn accepts(plugin: &Object, capability: &str) -> bool {
    let capabilities = plugin.get("capabilities");
    capabilities.is_some_and(|all| all[capability] == true)
}

/// Finds the plugin's program, and gives it those `arguments` that it has the capability for.
pub fn bind(
    mut config: Object,
    arguments: &BTreeMap<String, Value>,
    search: &[PathBuf],
) -> Result<Plugin, Error> {
    let kind = config.get("type").and_then(Value::as_str);
    let kind = kind.ok_or(Error::NoType)?.to_owned();
    let program = program(&kind, search)?;
    let taken = arguments.iter().filter(|(name, _)| accepts(&config, name));
    let taken: Object = taken
        .map(|(name, value)| (name.clone(), value.clone()))
        .collect();
    if !taken.is_empty() {
        config.insert("runtimeConfig".into(), taken.into());
    }
    config.remove("capabilities");
    Ok(Plugin {
        kind,
        program,
        config,
    })
}

pub fn program(kind: &str, search: &[PathBuf]) -> Result<PathBuf, Error> {
    if kind.contains(|c: char| c == '/' || c.is_control()) {
        return Err(Error::BadType(kind.into()));
    }
    let mut candidates = search.iter().map(|folder| folder.join(kind));
    candidates
        .find(|path| path.is_file())
        .ok_or_else(|| Error::NotInstalled {
            kind: kind.into(),
            search: search.into(),
        })
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    fn found(files: &[(&str, &[u8])]) -> Result<Config, Error> {
        let folder = tempfile::tempdir().unwrap();
        for (name, content) in files {
            let path = folder.path().join(name);
            fs::create_dir_all(path.parent().unwrap()).unwrap();
            fs::write(path, content).unwrap();
        }
        find(&[folder.path().to_owned()], "n")
    }

    #[test]
    fn a_file_is_read_however_it_was_saved() {
        let text =
            "\u{feff}{\"cniVersion\": \"1.0.0\",\r\n\r\n\"name\": \"n\", \"type\": \"a\"}\r\n";
        let wide: Vec<u8> = text.encode_utf16().flat_map(u16::to_le_bytes).collect();
        for content in [text.as_bytes(), &wide] {
            let config = found(&[("0.conf", b"{"), ("n.conf", content)]).unwrap();
            assert_eq!(config.plugins[0]["type"], "a");
        }
    }

    #[test]
    fn a_list_takes_its_newest_known_version_and_the_plugins_beside_it() {
        let list = json!({
            "name": "n", "cniVersion": "0.4.0", "cniVersions": ["1.1.0", "9.0.0"],
            "plugins": [{"type": "a"}],
        });
        let list = list.to_string();
        let files = [
            ("n.conflist", list.as_bytes()),
            ("n/b.conf", br#"{"type": "b"}"#),
        ];
        let config = found(&files).unwrap();
        assert_eq!((config.version, config.plugins.len()), (Version::V1_1, 2));
    }

    #[test]
    fn a_bad_file_is_named_with_its_fault() {
        let cases = [
            (r#"{"name": "n","#, "n.conf\": EOF"),
            (r#"{"name": "m"}"#, "there are: \"m\""),
            (
                r#"{"name": "n", "cniVersion": "0.1.0"}"#,
                "set \"cniVersion\"",
            ),
            (r#"{"name": "n", "cniVersion": "1.0.0"}"#, "list 1 to 64"),
            (
                r#"{"name": "n", "cniVersion": "1.0.0", "plugins": [1]}"#,
                "\"plugins\": ",
            ),
        ];
        for (content, words) in cases {
            let error = found(&[("n.conf", content.as_bytes())]).unwrap_err();
            assert!(error.to_string().contains(words), "{error}");
        }
        assert!(program("../sh", &["/bin/x".into()]).is_err());
    }
}
