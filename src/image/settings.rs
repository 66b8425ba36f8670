//! What an operator may set about images.

use std::{path::PathBuf, time::Duration};

use serde::{Deserialize, Serialize};

use crate::{
    files::http::Bound,
    spec::{Size, Span},
};

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, clap::Args)]
#[serde(default, deny_unknown_fields)]
#[group(skip)]
pub struct Settings {
    /// Whether a launch pulls an image that is not in the store
    #[arg(
        long,
        env = "SORTIE_PULL",
        value_name = "WHEN",
        default_value = "missing"
    )]
    pub pull: Pull,
    /// Allow plain HTTP to this registry; loopback always has it
    #[arg(long = "insecure-registry", env = "SORTIE_INSECURE_REGISTRIES")]
    #[arg(value_name = "HOST[:PORT]", value_delimiter = ',')]
    pub insecure_registries: Vec<String>,
    /// Ask this mirror before the registry, which is Docker Hub unless given; repeatable
    #[arg(long = "registry-mirror", env = "SORTIE_REGISTRY_MIRRORS")]
    #[arg(value_name = "[REGISTRY=]URL", value_delimiter = ',')]
    #[serde(rename = "registry_mirrors", skip_serializing_if = "Vec::is_empty")]
    pub mirrors: Vec<super::mirror::Mirror>,
    /// Logins in Docker's format [default: config.json in $DOCKER_CONFIG or ~/.docker]
    #[arg(long, env = "SORTIE_REGISTRY_AUTH", value_name = "FILE")]
    pub registry_auth: Option<PathBuf>,
    /// Give up a pull when the registry sends nothing for this long
    #[arg(long, env = "SORTIE_PULL_STALL", value_name = "TIME")]
    #[arg(default_value_t = Self::default().pull_stall)]
    pub pull_stall: Span,
    /// The most that one image may download or unpack
    #[arg(long, env = "SORTIE_MAX_IMAGE_SIZE", value_name = "SIZE")]
    #[arg(default_value_t = Self::default().max_image_size)]
    pub max_image_size: Size,
    /// The caller's own for one pull or push, in place of those in the file.
    #[arg(skip)]
    #[serde(skip)]
    pub login: Option<super::Login>,
    /// An image that loses its last name to another stays, untagged, as in Docker.
    #[arg(skip)]
    #[serde(skip)]
    pub keeps_displaced: bool,
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize, clap::ValueEnum)]
#[serde(rename_all = "lowercase")]
pub enum Pull {
    Missing,
    Never,
}

impl Default for Settings {
    fn default() -> Self {
        Self {
            pull: Pull::Missing,
            insecure_registries: Vec::new(),
            mirrors: Vec::new(),
            registry_auth: None,
            pull_stall: Span(Duration::from_secs(60)),
            max_image_size: Size(64 << 30),
            login: None,
            keeps_displaced: false,
        }
    }
}

impl Settings {
    pub fn stall_bound(&self) -> Bound<Span> {
        Bound {
            value: self.pull_stall,
            flag: "--pull-stall",
        }
    }

    pub fn size_bound(&self) -> Bound<Size> {
        Bound {
            value: self.max_image_size,
            flag: "--max-image-size",
        }
    }
}
