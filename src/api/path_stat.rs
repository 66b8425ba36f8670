//! The header in which both APIs describe a file of a container.

use std::{os::unix::fs::MetadataExt, path::PathBuf};

use base64::{Engine, engine::general_purpose::STANDARD};
use hyper::header::{HeaderName, HeaderValue};
use serde::{Deserialize, Serialize};

use crate::{files::root::Found, spec::Timestamp};

/// What a header of the archive route says about its path, in Docker's form.
#[derive(Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct PathStat {
    name: PathBuf,
    size: u64,
    /// With the bits of Go's `FileMode`.
    mode: u32,
    mtime: Timestamp,
    link_target: PathBuf,
}

impl PathStat {
    pub const HEADER: HeaderName = HeaderName::from_static("x-docker-container-path-stat");
    const DIRECTORY: u32 = 1 << 31;
    const LINK: u32 = 1 << 27;

    pub fn of(found: &Found) -> Self {
        let metadata = &found.metadata;
        let kind = match found.link {
            Some(_) => Self::LINK,
            None if metadata.is_dir() => Self::DIRECTORY,
            None => 0,
        };
        Self {
            name: found.name.clone(),
            size: metadata.len(),
            mode: kind | metadata.mode() & 0o777,
            // A job can give a file a time that RFC 3339 cannot spell.
            mtime: Timestamp(
                std::time::UNIX_EPOCH
                    + std::time::Duration::from_secs(
                        metadata.mtime().clamp(0, u32::MAX.into()) as u64
                    ),
            ),
            link_target: found.link.clone().unwrap_or_default(),
        }
    }

    pub fn is_directory(&self) -> bool {
        self.mode & Self::DIRECTORY != 0
    }

    pub fn to_header(&self) -> Option<HeaderValue> {
        STANDARD.encode(serde_json::to_vec(self).ok()?).parse().ok()
    }

    pub fn from_header(value: &HeaderValue) -> Option<Self> {
        serde_json::from_slice(&STANDARD.decode(value).ok()?).ok()
    }
}
