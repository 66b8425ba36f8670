//! Bulk file work away from the engine: putting files into a container, taking them out, and the
//! blob store. The image store shares its threads, HTTP client and unpacking.

pub mod archive;
mod blobs;
mod cache;
mod collect;
pub mod digest;
pub mod error;
mod fetch;
pub mod http;
pub mod job;
pub mod layers;
pub mod lock;
mod place;
pub mod progress;
pub mod reserve;
pub mod root;
mod source;
#[cfg(test)]
mod tests;
pub mod tree;
mod visit;

use std::{path::Path, sync::Arc, time::Duration};

use rustix::{
    fs::{CWD, Mode, OFlags, ResolveFlags, openat2},
    io::Errno,
};
use serde::{Deserialize, Serialize};

pub use self::{
    archive::Owner, blobs::Blobs, collect::Origin, job::idle, place::Remainder, progress::Progress,
};
use self::{cache::Cache, http::Bound, visit::Visits};
use crate::spec::{Size, Span};

/// What an operator may set about `fetch`, `collect` and blobs.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, clap::Args)]
#[serde(default, deny_unknown_fields)]
#[group(skip)]
pub struct Settings {
    /// How much of what was fetched with a checksum is kept for later containers
    #[arg(long, env = "SORTIE_FETCH_CACHE_SIZE", value_name = "SIZE")]
    #[arg(default_value_t = Self::default().fetch_cache_size)]
    pub fetch_cache_size: Size,
    /// Give up a download when the server sends nothing for this long
    #[arg(long, env = "SORTIE_FETCH_STALL", value_name = "TIME")]
    #[arg(default_value_t = Self::default().fetch_stall)]
    pub fetch_stall: Span,
    /// The most that one fetch may download or unpack
    #[arg(long, env = "SORTIE_MAX_FETCH_SIZE", value_name = "SIZE")]
    #[arg(default_value_t = Self::default().max_fetch_size)]
    pub max_fetch_size: Size,
    /// The most that one collect without max_bytes may copy
    #[arg(long, env = "SORTIE_MAX_COLLECT_SIZE", value_name = "SIZE")]
    #[arg(default_value_t = Self::default().max_collect_size)]
    pub max_collect_size: Size,
    /// How much the blob store holds; the least recently used blobs go first
    #[arg(long, env = "SORTIE_BLOB_STORE_SIZE", value_name = "SIZE")]
    #[arg(default_value_t = Self::default().blob_store_size)]
    pub blob_store_size: Size,
    /// The most that one blob may have
    #[arg(long, env = "SORTIE_MAX_BLOB_SIZE", value_name = "SIZE")]
    #[arg(default_value_t = Self::default().max_blob_size)]
    pub max_blob_size: Size,
}

impl Default for Settings {
    fn default() -> Self {
        Self {
            fetch_cache_size: Size(2 << 30),
            fetch_stall: Span(Duration::from_secs(60)),
            max_fetch_size: Size(32 << 30),
            max_collect_size: Size(32 << 30),
            blob_store_size: Size(8 << 30),
            max_blob_size: Size(2 << 30),
        }
    }
}

impl Settings {
    pub fn stall_bound(&self) -> Bound<Span> {
        Bound {
            value: self.fetch_stall,
            flag: "--fetch-stall",
        }
    }

    pub fn fetch_bound(&self) -> Bound<Size> {
        Bound {
            value: self.max_fetch_size,
            flag: "--max-fetch-size",
        }
    }
}

/// Moves files into and out of sandboxes. Dropping one of its futures cancels the work.
pub struct Files {
    pub blobs: Blobs,
    cache: Arc<Cache>,
    settings: Settings,
    visits: Visits,
}

impl Files {
    /// For sortie's directory `dir`. Touches nothing until it is used.
    pub fn new(dir: &Path, settings: Settings) -> Self {
        Self {
            blobs: Blobs::new(dir, &settings),
            cache: Arc::new(Cache::new(dir.join("cache"), settings.clone())),
            settings,
            visits: Visits::default(),
        }
    }

    /// Waits until cancelled work has left `sandbox`, so that nothing more is written there.
    pub async fn settled(&self, sandbox: &Path) {
        self.visits.ended(sandbox).await;
    }
}

/// A copy takes the place of its destination, which must not happen to `/dev/null` or `/dev/stdout`.
pub fn refuse_special(to: &Path) -> error::Result<()> {
    let flags = OFlags::PATH | OFlags::CLOEXEC;
    let how = ResolveFlags::NO_MAGICLINKS;
    let is_special = match openat2(CWD, to, flags, Mode::empty(), how) {
        // It leads to somebody's descriptor, through `/proc`.
        Err(Errno::LOOP) => to.is_symlink() && to.exists() && !to.is_dir(),
        Err(_) => false,
        Ok(found) => std::fs::File::from(found)
            .metadata()
            .is_ok_and(|file| !file.is_file() && !file.is_dir()),
    };
    match is_special {
        true => Err(error::failure(format!(
            "{to:?} is a device, a pipe or a socket (name a file or a directory)"
        ))),
        false => Ok(()),
    }
}

fn names_directory(path: &Path) -> bool {
    path.as_os_str().as_encoded_bytes().ends_with(b"/")
}
