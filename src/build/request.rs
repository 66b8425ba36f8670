//! What to build.

use std::{collections::BTreeMap, path::PathBuf};

use serde::{Deserialize, Serialize};

use crate::spec::{Network, Pids, Spec, capability};

#[derive(Serialize, Deserialize)]
pub struct Request {
    pub context: Source,
    pub recipe: Recipe,
    /// What stands for a name in `FROM` or `--from`.
    pub named_contexts: BTreeMap<String, Source>,
    /// The image's names. `None` if only the cache is wanted, and no image.
    pub names: Option<Vec<String>>,
    pub args: BTreeMap<String, String>,
    pub labels: BTreeMap<String, String>,
    /// The last stage unless given.
    pub target: Option<String>,
    pub cache: CachePolicy,
    /// Ask the registries also for images that the store has.
    pub pulls_again: bool,
    /// What every `RUN` starts from.
    pub step: Spec,
}

/// Where files come from.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub enum Source {
    Directory(PathBuf),
    /// A tar archive, or else a Dockerfile alone.
    Archive(PathBuf),
    /// The same, to be downloaded.
    Url(String),
    /// The caller has the files under this name, and is [asked](super::Question::Files) for them.
    Caller(String),
    Image(String),
}

/// Where the Dockerfile is.
#[derive(Serialize, Deserialize)]
pub enum Recipe {
    InContext(PathBuf),
    /// Among other files than the context's.
    In(Source, PathBuf),
    Text(String),
}

#[derive(Serialize, Deserialize)]
pub enum CachePolicy {
    Use,
    Ignore,
    /// For the stages with these names.
    IgnoreFor(Vec<String>),
}

impl Request {
    /// Steps get Docker's defaults, unless they are to be `strict`.
    pub fn new(context: Source, recipe: Recipe, strict: bool) -> Self {
        let is_root = rustix::process::geteuid().is_root();
        let mut step = Spec {
            // Only root can make a bridge.
            network: match is_root {
                true => Network::BRIDGE.parse().expect("it is a network's name"),
                false => Network::Host,
            },
            ..Spec::default()
        };
        if !strict {
            step.new_privileges = true;
            step.writable_names = true;
        }
        if !strict && is_root {
            step.cap_add
                .extend(capability::names(capability::DOCKERS_OWN));
            step.limits.pids = Some(Pids::UNLIMITED);
        }
        Self {
            context,
            recipe,
            named_contexts: BTreeMap::new(),
            names: Some(Vec::new()),
            args: BTreeMap::new(),
            labels: BTreeMap::new(),
            target: None,
            cache: CachePolicy::Use,
            pulls_again: false,
            step,
        }
    }
}

impl Source {
    /// For a text that is not the path of a directory, in the forms that Docker takes.
    pub fn remote(text: &str) -> Option<Self> {
        match text.strip_prefix("docker-image://") {
            Some(image) => Some(Self::Image(image.into())),
            None => {
                (text.contains("://") || text.starts_with("git@")).then(|| Self::Url(text.into()))
            }
        }
    }
}
