//! A registry that is asked for images in place of another.

use std::{fmt, str::FromStr};

use serde::{Deserialize, Serialize};

use super::{
    Reference,
    reference::{DOCKER_HUB, canonical_registry},
};

/// `[REGISTRY=][SCHEME://]HOST[:PORT][/PREFIX]`. The registry is Docker Hub unless given.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(try_from = "String", into = "String")]
pub struct Mirror {
    registry: String,
    /// The start of every name on it.
    place: String,
    /// It was written with `http://`.
    is_plain: bool,
}

#[derive(Debug, thiserror::Error)]
#[error(
    "it is not a mirror (write [REGISTRY=]HOST[:PORT][/PREFIX], and keep a login in Docker's config.json)"
)]
pub struct NotAMirror;

impl FromStr for Mirror {
    type Err = NotAMirror;

    fn from_str(text: &str) -> Result<Self, NotAMirror> {
        let (registry, url) = text.split_once('=').unwrap_or((DOCKER_HUB, text));
        let (scheme, place) = url
            .trim()
            .split_once("://")
            .unwrap_or(("https", url.trim()));
        let mirror = Self {
            registry: canonical_registry(registry.trim()),
            place: place.trim_end_matches('/').into(),
            is_plain: scheme == "http",
        };
        let any = format!("{}/any/any", mirror.place).parse::<Reference>();
        let has_host = any.is_ok_and(|any| any.registry == canonical_registry(mirror.host()));
        (has_host && ["http", "https"].contains(&scheme))
            .then_some(mirror)
            .ok_or(NotAMirror)
    }
}

impl Mirror {
    fn host(&self) -> &str {
        self.place.split('/').next().unwrap_or_default()
    }

    pub fn allows_plain_http_to(&self, registry: &str) -> bool {
        self.is_plain && self.host().eq_ignore_ascii_case(registry)
    }

    /// The name of `image` on this mirror. `None` if it mirrors another registry.
    pub fn of(&self, image: &Reference) -> Option<Reference> {
        let name = format!("{}/{}", self.place, image.repository).parse().ok();
        let name: Reference = name.filter(|_| image.registry == self.registry)?;
        Some(Reference {
            version: image.version.clone(),
            ..name
        })
    }
}

impl fmt::Display for Mirror {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        let scheme = if self.is_plain { "http" } else { "https" };
        write!(f, "{}={scheme}://{}", self.registry, self.place)
    }
}

impl TryFrom<String> for Mirror {
    type Error = NotAMirror;

    fn try_from(text: String) -> Result<Self, NotAMirror> {
        text.parse()
    }
}

impl From<Mirror> for String {
    fn from(mirror: Mirror) -> Self {
        mirror.to_string()
    }
}
