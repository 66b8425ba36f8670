//! The parts of OCI's and Docker's JSON documents that sortie reads.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize, de::DeserializeOwned};

use super::error::{BadImage, Result};
use crate::{
    files::{
        digest::Digest,
        error::{failure_of, printable},
    },
    spec::{Platform, Size},
};

pub const MAX_DOCUMENT: Size = Size(8 << 20);
pub const MAX_LAYERS: usize = 128;
const MAX_INDEX_DEPTH: usize = 4;

pub fn parse<T: DeserializeOwned>(what: &'static str, json: &[u8]) -> Result<T> {
    serde_json::from_slice(json)
        .map_err(|error| BadImage::InvalidDocument(what, printable(&error.to_string())).into())
}

/// A manifest, or an index of them.
#[derive(Deserialize)]
pub struct Document {
    pub manifests: Option<Vec<Choice>>,
    config: Option<Descriptor>,
    layers: Option<Vec<Descriptor>>,
}

#[derive(Clone, Deserialize)]
pub struct Descriptor {
    pub digest: Digest,
    pub size: u64,
    #[serde(default, rename = "mediaType")]
    media_type: String,
}

impl Descriptor {
    pub fn is_gzip(&self) -> bool {
        self.media_type.ends_with("gzip")
    }
}

/// An entry of an index.
#[derive(Deserialize)]
pub struct Choice {
    /// As text, since the entries that are not chosen may use any algorithm.
    digest: String,
    platform: Option<Target>,
    pub annotations: Option<BTreeMap<String, String>>,
}

impl Choice {
    pub fn digest(&self) -> Result<Digest> {
        Ok(self.digest.parse().map_err(failure_of)?)
    }
}

/// The platform that an image says it is for.
#[derive(Clone, Default, Deserialize)]
#[serde(default)]
struct Target {
    os: String,
    architecture: String,
    variant: Option<String>,
}

impl Target {
    fn fits(&self) -> bool {
        Platform::HOST.runs(&self.os, &self.architecture)
    }

    fn name(&self) -> String {
        format!("{}/{}", self.os, self.architecture)
    }
}

fn wrong_platform<'a>(offered: impl Iterator<Item = &'a Target>) -> BadImage {
    let offered: Vec<_> = offered.map(Target::name).collect();
    BadImage::WrongPlatform(printable(&offered.join(", ")))
}

pub struct Manifest {
    pub config: Descriptor,
    pub layers: Vec<Descriptor>,
}

impl Document {
    pub fn index(entries: Vec<Choice>) -> Self {
        Self {
            manifests: Some(entries),
            config: None,
            layers: None,
        }
    }

    /// Follows indexes down to this platform's manifest. `load` gives a verified document.
    pub fn resolve(mut self, load: impl Fn(Digest) -> Result<Vec<u8>>) -> Result<Manifest> {
        for _ in 0..=MAX_INDEX_DEPTH {
            let Some(choices) = &self.manifests else {
                return self.into_manifest();
            };
            // The lowest variant runs on every processor.
            let fitting = (choices.iter())
                .filter(|choice| choice.platform.as_ref().is_none_or(Target::fits))
                .min_by_key(|choice| {
                    let platform = choice.platform.as_ref();
                    let unusable = choice.digest().is_err();
                    (platform.is_none(), unusable, platform.map(|p| &p.variant))
                });
            let offered = choices.iter().filter_map(|choice| choice.platform.as_ref());
            let chosen = fitting.ok_or_else(|| wrong_platform(offered))?;
            self = parse("manifest", &load(chosen.digest()?)?)?;
        }
        Err(BadImage::DeepIndexes.into())
    }

    fn into_manifest(self) -> Result<Manifest> {
        let config = self.config.ok_or(BadImage::OldManifest)?;
        let layers = self.layers.unwrap_or_default();
        let is_tar =
            |kind: &str| kind.is_empty() || kind.contains(".tar") && !kind.contains("+enc");
        if let Some(other) = layers.iter().find(|layer| !is_tar(&layer.media_type)) {
            return Err(BadImage::UnknownMediaType(printable(&other.media_type)).into());
        }
        Ok(Manifest { config, layers })
    }
}

/// An image's configuration.
#[derive(Deserialize)]
pub struct Configuration {
    #[serde(flatten)]
    platform: Target,
    pub config: Option<Defaults>,
    /// As text, since a time that cannot be read is no reason to refuse the image.
    pub created: Option<String>,
    pub rootfs: RootFs,
}

#[derive(Deserialize)]
pub struct RootFs {
    /// The digests of the uncompressed layers, lowest first.
    pub diff_ids: Option<Vec<Digest>>,
}

impl Configuration {
    pub fn parse(json: &[u8]) -> Result<Self> {
        let configuration: Self = parse("configuration", json)?;
        if !configuration.platform.fits() {
            return Err(wrong_platform([&configuration.platform].into_iter()).into());
        }
        Ok(configuration)
    }

    /// For an image that is nothing but one layer.
    pub fn bare(diff_id: Digest) -> Vec<u8> {
        let rootfs = format!(r#"{{"type":"layers","diff_ids":["{diff_id}"]}}"#);
        let architecture = Platform::HOST.architecture;
        format!(r#"{{"architecture":"{architecture}","os":"linux","rootfs":{rootfs}}}"#).into()
    }
}

/// What an image says about running it. Writers use null, empty and absent alike.
#[derive(Clone, Default, Serialize, Deserialize)]
#[serde(rename_all = "PascalCase")]
pub struct Defaults {
    pub entrypoint: Option<Vec<String>>,
    pub cmd: Option<Vec<String>>,
    pub env: Option<Vec<String>>,
    pub user: Option<String>,
    pub working_dir: Option<String>,
    pub stop_signal: Option<String>,
    /// Such as its labels, volumes, ports and health check.
    #[serde(flatten)]
    pub others: serde_json::Map<String, serde_json::Value>,
}
