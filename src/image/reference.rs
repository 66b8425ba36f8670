//! Image names, as Docker reads them.

use std::{fmt, str::FromStr};

use crate::files::{
    digest::Digest,
    error::{failure, printable},
};

pub const DOCKER_HUB: &str = "docker.io";
const MAX_NAME_BYTES: usize = 255;
const MAX_TAG_BYTES: usize = 128;
const BAD_TAG: &str = "a tag has 1 to 128 of A-Za-z0-9_.-";

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Reference {
    /// A host, perhaps with a port.
    pub registry: String,
    pub repository: String,
    pub version: Version,
}

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub enum Version {
    Tag(String),
    Digest(Digest),
}

#[derive(Clone, Debug, PartialEq, thiserror::Error)]
#[error("{shown:?} is not an image name: {problem} (write [REGISTRY/]NAME[:TAG][@DIGEST])")]
pub struct NotAName {
    shown: String,
    problem: &'static str,
}

impl FromStr for Reference {
    type Err = NotAName;

    fn from_str(text: &str) -> Result<Self, NotAName> {
        parse(text.trim()).map_err(|problem| NotAName {
            shown: printable(&without_login(text)),
            problem,
        })
    }
}

impl Reference {
    /// With no repository, for a request about the registry as a whole.
    pub(super) fn of_registry(address: &str) -> crate::files::error::Result<Self> {
        let registry = canonical_registry(address);
        let any = format!("{registry}/any").parse::<Self>().ok();
        let any = any.filter(|any| any.registry == registry).ok_or_else(|| {
            let shown = without_login(&registry);
            failure(format!("{shown:?} is not the address of a registry"))
        })?;
        Ok(Self {
            repository: String::new(),
            ..any
        })
    }

    /// Whether `name` has a tag or a digest written in it.
    pub fn has_version(name: &str) -> bool {
        let last_part = name.rsplit('/').next().unwrap_or(name);
        last_part.contains([':', '@'])
    }

    /// Another image of the same repository.
    pub(super) fn with_tag(&self, tag: &str) -> Result<Self, NotAName> {
        let tagged = Self {
            version: Version::Tag(tag.into()),
            ..self.clone()
        };
        match is_tag(tag) {
            true => Ok(tagged),
            false => Err(NotAName {
                shown: printable(&tagged.to_string()),
                problem: BAD_TAG,
            }),
        }
    }

    /// Fails unless sortie may give this name to an image.
    pub fn as_new_name(&self) -> crate::files::error::Result<&Self> {
        match self.version {
            Version::Tag(_) => Ok(self),
            Version::Digest(_) => Err(failure("a digest names what a registry has (give a tag)")),
        }
    }
}

/// What stands before an `@` that no digest follows may be a password.
fn without_login(text: &str) -> String {
    let name = text.rsplit_once("@sha256:").map_or(text, |(name, _)| name);
    match name.rfind('@') {
        Some(at) => format!("...{}", &text[at..]),
        None => text.into(),
    }
}

fn parse(text: &str) -> Result<Reference, &'static str> {
    let text = text.strip_prefix("docker://").unwrap_or(text);
    if text.contains("://") {
        return Err("it has a scheme");
    }
    let (text, digest) = match text.split_once('@') {
        Some((text, digest)) => (
            text,
            Some(digest.parse().or(Err("its digest is not sha256"))?),
        ),
        None => (text, None),
    };
    let (name, tag) = match text.rsplit_once(':') {
        Some((name, tag)) if !tag.contains('/') => (name, tag),
        _ => (text, "latest"),
    };
    let (registry, path) = split_registry(name);
    let registry = canonical_registry(registry);
    if !is_host(&registry) {
        return Err("its registry is not a host");
    }
    if name.len() > MAX_NAME_BYTES || !path.split('/').all(is_component) {
        return Err("a name has up to 255 lower-case letters, digits and separators");
    }
    if !is_tag(tag) {
        return Err(BAD_TAG);
    }
    let official = registry == DOCKER_HUB && !path.contains('/');
    Ok(Reference {
        registry,
        repository: format!("{}{path}", if official { "library/" } else { "" }),
        version: digest.map_or_else(|| Version::Tag(tag.into()), Version::Digest),
    })
}

/// The first part of a name is its registry only if it looks like a host.
pub fn split_registry(name: &str) -> (&str, &str) {
    match name.split_once('/') {
        Some((host, path)) if host.contains(['.', ':']) || host == "localhost" => (host, path),
        _ => (DOCKER_HUB, name),
    }
}

fn is_tag(text: &str) -> bool {
    let is_allowed = |c: u8| c.is_ascii_alphanumeric() || b"_.-".contains(&c);
    text.bytes().all(is_allowed)
        && (1..=MAX_TAG_BYTES).contains(&text.len())
        && !text.starts_with(['.', '-'])
}

/// Docker Hub has three names.
pub fn canonical_registry(host: &str) -> String {
    match host.to_ascii_lowercase().as_str() {
        "index.docker.io" | "registry-1.docker.io" => DOCKER_HUB.into(),
        host => host.into(),
    }
}

/// Splits off the port, if there is one.
pub fn host_and_port(registry: &str) -> (&str, Option<&str>) {
    match registry.rsplit_once(':') {
        Some((host, port)) if !port.ends_with(']') => (host, Some(port)),
        _ => (registry, None),
    }
}

fn is_host(registry: &str) -> bool {
    let (host, port) = host_and_port(registry);
    let is_label = |label: &str| {
        !label.is_empty() && (label.bytes()).all(|c| c.is_ascii_alphanumeric() || c == b'-')
    };
    let is_host = match host.strip_prefix('[').and_then(|h| h.strip_suffix(']')) {
        Some(address) => address.parse::<std::net::Ipv6Addr>().is_ok(),
        None => host.split('.').all(is_label),
    };
    is_host && port.is_none_or(|port| port.parse::<u16>().is_ok())
}

fn is_component(text: &str) -> bool {
    let is_word = |c: char| c.is_ascii_lowercase() || c.is_ascii_digit();
    text.starts_with(is_word)
        && text.ends_with(is_word)
        && text.chars().all(|c| is_word(c) || "._-".contains(c))
}

impl fmt::Display for Version {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        match self {
            Self::Tag(tag) => tag.fmt(f),
            Self::Digest(digest) => digest.fmt(f),
        }
    }
}

/// In full: `docker.io/library/debian:latest`.
impl fmt::Display for Reference {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        let mark = match self.version {
            Version::Tag(_) => ':',
            Version::Digest(_) => '@',
        };
        write!(
            f,
            "{}/{}{mark}{}",
            self.registry, self.repository, self.version
        )
    }
}
