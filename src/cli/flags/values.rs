//! Flag values that have parts. Each takes Docker's form where Docker has one.

use std::{error::Error, str::FromStr};

use crate::spec::{
    CdiName, Collect, CollectInto, Device, Fetch, Form, Mount, MountFrom, PortRange, Propagation,
    Publish, Tmpfs, Ulimit, blueprint::IdMap,
};

#[derive(Debug, thiserror::Error)]
pub enum FlagError {
    #[error("the {0} is missing")]
    Missing(&'static str),
    #[error(transparent)]
    Part(Box<dyn Error + Send + Sync>),
    #[error("the value is not JSON: {0}")]
    NotJson(serde_json::Error),
    #[error("the two ranges differ in length")]
    UnequalRanges,
    #[error("{0:?} is not ro, rw, parent, slave, rslave, shared or rshared")]
    VolumeOption(String),
    #[error("{0:?} is not bind, volume or tmpfs")]
    MountType(String),
    #[error("{0:?} is no option of this type of mount")]
    MountOption(String),
    #[error("{0:?} is not true or false")]
    Switch(String),
    #[error("write {0}")]
    Choice(&'static str),
    #[error("it has too many parts")]
    TooManyParts,
    #[error("write three numbers, such as 0:100000:65536")]
    IdMap,
}

pub type Parsed<T> = Result<T, FlagError>;

/// What can be a part of a value.
pub trait Part: FromStr<Err: Into<Box<dyn Error + Send + Sync>>> {}

impl<T: FromStr<Err: Into<Box<dyn Error + Send + Sync>>>> Part for T {}

pub fn part<T: Part>(text: &str) -> Parsed<T> {
    text.trim()
        .parse::<T>()
        .map_err(|error| FlagError::Part(error.into()))
}

/// `A:B`, where only `A` may have more colons.
pub fn pair<A: Part, B: Part>(text: &str) -> Parsed<(A, B)> {
    let (a, b) = text.rsplit_once(':').ok_or(FlagError::Missing(":"))?;
    Ok((part(a)?, part(b)?))
}

pub fn label(text: &str) -> Parsed<(String, String)> {
    let (name, value) = text.split_once('=').unwrap_or((text, ""));
    Ok((name.into(), value.into()))
}

pub fn network_arg(text: &str) -> Parsed<(String, serde_json::Value)> {
    let (capability, json) = text.split_once('=').ok_or(FlagError::Missing("="))?;
    let value = json.parse().map_err(FlagError::NotJson)?;
    Ok((capability.into(), value))
}

pub fn port_ranges(text: &str) -> Parsed<Box<[PortRange]>> {
    let ranges = text.split(',').filter(|range| !range.trim().is_empty());
    ranges.map(part).collect()
}

/// Two ranges of one length stand for a mapping of each port. One port takes a free one of a range.
pub fn publish(text: &str) -> Parsed<Box<[Publish]>> {
    let (ports, protocol) = text.split_once('/').unwrap_or((text, "tcp"));
    let Some((outside, inside)) = ports
        .rsplit_once(':')
        .filter(|(_, inside)| inside.contains('-'))
    else {
        return Ok([part(text)?].into());
    };
    let (address, outside) = outside.split_at(outside.rfind(':').map_or(0, |at| at + 1));
    let [outside, inside] =
        [part::<PortRange>(outside)?, part(inside)?].map(|range| range.first..=range.last);
    if outside.len() != inside.len() {
        return Err(FlagError::UnequalRanges);
    }
    let mapping = |(from, to)| part(&format!("{address}{from}:{to}/{protocol}"));
    outside.zip(inside).map(mapping).collect()
}

pub fn volume(text: &str) -> Parsed<Mount> {
    let (source, rest) = text.split_once(':').ok_or(FlagError::Missing(":TARGET"))?;
    let (target, options) = rest.split_once(':').unwrap_or((rest, "rw"));
    let mut mount = Mount {
        source: source.into(),
        target: target.into(),
        ..Mount::default()
    };
    for option in options.split(',') {
        match option.trim() {
            "ro" | "readonly" => mount.read_only = true,
            "rw" => mount.read_only = false,
            "parent" => mount.from = MountFrom::Parent,
            other => {
                mount.propagation = Some(
                    Propagation::named(other)
                        .ok_or_else(|| FlagError::VolumeOption(other.into()))?,
                )
            }
        }
    }
    Ok(mount)
}

pub fn tmpfs(text: &str) -> Parsed<Tmpfs> {
    let (target, options) = text.split_once(':').unwrap_or((text, ""));
    Ok(Tmpfs {
        target: target.into(),
        options: options.split_terminator(',').map(Into::into).collect(),
    })
}

pub fn device(text: &str) -> Parsed<Device> {
    if CdiName::parse(text).is_some() {
        return Ok(Device::at(text));
    }
    let (source, target, permissions) = match text.split(':').collect::<Vec<_>>()[..] {
        [source] => (source, None, None),
        [source, target] if target.starts_with('/') => (source, Some(target), None),
        [source, permissions] => (source, None, Some(permissions)),
        [source, target, permissions] => (source, Some(target), Some(permissions)),
        _ => return Err(FlagError::TooManyParts),
    };
    Ok(Device {
        source: source.into(),
        target: target.map(Into::into),
        permissions: permissions.map(Into::into),
    })
}

/// Options are taken from the end while they are known, since a URL may have commas of its own.
pub fn fetch(text: &str) -> Parsed<Fetch> {
    let mut fetch = Fetch {
        url: text.into(),
        sha256: None,
        extract: false,
        to: None,
    };
    for option in text.rsplit(',').take(text.matches(',').count()) {
        match option.split_once('=') {
            None if option == "extract" => fetch.extract = true,
            Some(("sha256", sum)) => fetch.sha256 = Some(sum.into()),
            Some(("to", path)) => fetch.to = Some(path.into()),
            _ => break,
        }
        fetch.url.truncate(fetch.url.len() - option.len() - 1);
    }
    Ok(fetch)
}

/// Options are taken from the end while they are known, since a path may have commas of its own.
pub fn collect(mut text: &str) -> Parsed<Collect> {
    let mut max_bytes = None;
    let mut optional = false;
    let mut is_blob = false;
    while let Some((rest, option)) = text.rsplit_once(',') {
        match option.split_once('=') {
            Some(("max", size)) => max_bytes = Some(part(size)?),
            Some(("as", "blob")) => is_blob = true,
            None if option == "optional" => optional = true,
            _ => break,
        }
        text = rest;
    }
    let (path, into) = match text.split_once(':') {
        _ if is_blob => (text, CollectInto::Status(Form::Blob)),
        Some((path, to)) => (path, CollectInto::Host(to.into())),
        None => return Err(FlagError::Missing(":TO")),
    };
    Ok(Collect {
        path: path.into(),
        into,
        max_bytes,
        optional,
    })
}

pub fn ulimit(text: &str) -> Parsed<(String, Ulimit)> {
    let (name, limits) = text.split_once('=').ok_or(FlagError::Missing("="))?;
    let (soft, hard) = limits.split_once(':').unwrap_or((limits, limits));
    let name = name.trim().to_lowercase();
    let limit = Ulimit::parse(&name, soft, hard).map_err(|error| FlagError::Part(error.into()))?;
    Ok((name, limit))
}

pub fn id_map(text: &str) -> Parsed<IdMap> {
    match text
        .split(':')
        .map(part)
        .collect::<Parsed<Vec<u32>>>()
        .as_deref()
    {
        Ok(&[container, host, size]) => Ok(IdMap {
            container,
            host,
            size,
        }),
        _ => Err(FlagError::IdMap),
    }
}
