//! One kind of resource: images, from a registry or an archive, in a content-addressed store.

mod build_cache;
mod challenge;
mod commit;
mod content;
mod credential_helper;
mod credentials;
mod describe;
mod discovery;
mod error;
mod holds;
mod import;
mod install;
mod layers;
mod layout;
mod leasing;
mod lookup;
mod manifest;
mod mirror;
mod names;
mod pull;
mod push;
mod reference;
mod registry;
mod save;
mod settings;
mod store;
#[cfg(test)]
mod tests;
mod usage;
mod workshop;

use std::{collections::BTreeMap, path::PathBuf};

pub use self::{
    build_cache::{CacheEntry, Outcome},
    commit::{Base, Changes},
    content::{Change, Content, StoredLayer},
    credentials::Login,
    describe::{Description, Entry, Listing},
    discovery::{Match, Search},
    error::ImageError,
    holds::{RUNS, take_over_hold},
    import::Import,
    layout::Scratch,
    names::Name,
    push::Pushed,
    reference::{Reference, canonical_registry},
    settings::Settings,
    store::Store,
    workshop::{CacheMount, Workshop},
};
use crate::{files::digest::Digest, spec::Signal};

/// An image that is ready to be mounted.
#[derive(Debug, PartialEq)]
pub struct Image {
    /// The digest of its configuration, which stands for all of its content.
    pub id: Digest,
    /// The lower directories of an overlay, topmost first. They all have the same parent.
    pub lower: Vec<PathBuf>,
    pub entrypoint: Vec<String>,
    pub cmd: Vec<String>,
    pub env: BTreeMap<String, String>,
    pub user: Option<String>,
    pub cwd: Option<PathBuf>,
    pub stop_signal: Option<Signal>,
}

impl Image {
    /// These directories with these variables, and no other setting.
    pub fn of_layers(lower: Vec<PathBuf>, env: Vec<String>) -> Self {
        let defaults = manifest::Defaults {
            env: Some(env),
            ..Default::default()
        };
        Self::new(Digest::of(""), lower, defaults)
    }

    fn new(id: Digest, lower: Vec<PathBuf>, defaults: manifest::Defaults) -> Self {
        let given = |text: Option<String>| text.filter(|text| !text.is_empty());
        let variables = defaults.env.iter().flatten();
        let variables = variables.filter_map(|variable| variable.split_once('='));
        Self {
            id,
            lower,
            // That is how a Dockerfile clears the entrypoint of its base.
            entrypoint: (defaults.entrypoint.filter(|words| *words != [""])).unwrap_or_default(),
            cmd: defaults.cmd.unwrap_or_default(),
            env: variables.map(|(k, v)| (k.into(), v.into())).collect(),
            user: given(defaults.user),
            cwd: given(defaults.working_dir).map(|cwd| PathBuf::from("/").join(cwd)),
            stop_signal: defaults.stop_signal.and_then(|name| name.parse().ok()),
        }
    }
}
