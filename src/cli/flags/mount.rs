//! The value of `--mount`, in Docker's form.

use std::path::PathBuf;

use super::values::{FlagError, Parsed, part};
use crate::spec::{Mount, MountFrom, Name, Propagation, Size, Submounts, Tmpfs};

#[derive(Clone, Debug, PartialEq)]
pub enum MountFlag {
    Mount(Mount),
    Tmpfs(Tmpfs),
}

/// As in CSV, a field in double quotes may have commas in it.
fn fields(text: &str) -> Vec<(String, String)> {
    let mut is_quoted = false;
    let fields = text.split(|letter| {
        is_quoted ^= letter == '"';
        letter == ',' && !is_quoted
    });
    let pair = |field: &str| {
        let field = field.trim().trim_matches('"');
        let (key, value) = field.split_once('=').unwrap_or((field, ""));
        (key.to_lowercase(), value.to_owned())
    };
    fields.map(pair).collect()
}

/// A key alone means true.
fn switch(value: &str) -> Parsed<bool> {
    match value.to_lowercase().as_str() {
        "" | "1" | "true" => Ok(true),
        "0" | "false" => Ok(false),
        _ => Err(FlagError::Switch(value.into())),
    }
}

pub fn parse(text: &str) -> Parsed<MountFlag> {
    let fields = fields(text);
    let kind = fields.iter().rfind(|(key, _)| key == "type");
    let kind = kind.map_or("volume", |(_, value)| value);
    if !["bind", "volume", "tmpfs"].contains(&kind) {
        return Err(FlagError::MountType(kind.into()));
    }
    let mut mount = Mount::default();
    let mut subpath = None;
    let mut tmpfs_options = Vec::new();
    for (key, value) in &fields {
        match (kind, key.as_str()) {
            // `consistency` means nothing on Linux.
            (_, "type" | "consistency") => {}
            (_, "target" | "destination" | "dst") => mount.target = value.into(),
            (_, "readonly" | "ro") => mount.read_only = switch(value)?,
            ("bind", "source" | "src") => mount.source = value.into(),
            ("bind", "bind-create-src") => mount.create = switch(value)?,
            ("bind", "bind-propagation") if ["private", "rprivate"].contains(&value.as_str()) => {}
            ("bind", "bind-propagation") => {
                let unknown = || FlagError::MountOption(format!("{key}={value}"));
                mount.propagation = Some(Propagation::named(value).ok_or_else(unknown)?);
            }
            ("bind", "bind-recursive") => {
                mount.submounts = match value.as_str() {
                    "enabled" | "readonly" => Submounts::Included,
                    "writable" => Submounts::Writable,
                    "disabled" => Submounts::Excluded,
                    _ => return Err(FlagError::MountOption(format!("{key}={value}"))),
                }
            }
            ("volume", "source" | "src") => mount.source = part::<Name>(value)?.as_str().into(),
            ("volume", "volume-nocopy") => mount.no_copy = switch(value)?,
            ("volume", "volume-subpath") => subpath = Some(PathBuf::from(value)),
            ("volume", "volume-driver") if value == "local" => {}
            ("tmpfs", "tmpfs-size") => {
                tmpfs_options.push(format!("size={}", part::<Size>(value)?.0))
            }
            ("tmpfs", "tmpfs-mode") => tmpfs_options.push(format!("mode={value}")),
            _ => return Err(FlagError::MountOption(key.clone())),
        }
    }
    if mount.target.as_os_str().is_empty() {
        return Err(FlagError::Missing("target"));
    }
    if kind == "tmpfs" {
        tmpfs_options.extend(mount.read_only.then(|| "ro".into()));
        return Ok(MountFlag::Tmpfs(Tmpfs {
            target: mount.target,
            options: tmpfs_options,
        }));
    }
    if mount.source.as_os_str().is_empty() {
        return Err(FlagError::Missing("source"));
    }
    if kind == "volume" {
        mount.from = MountFrom::Volume;
        mount.source.extend(subpath);
    }
    Ok(MountFlag::Mount(mount))
}
