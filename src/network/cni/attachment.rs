//! One container's place on a CNI network: all that DEL needs, in the form that is journaled.

use std::path::PathBuf;

use serde::{Deserialize, Serialize};
use serde_json::{Map, Value};

use crate::spec::Publish;

pub type Object = Map<String, Value>;

/// The versions of the specification that are spoken, oldest first.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub enum Version {
    #[serde(rename = "0.3.0")]
    V0_3_0,
    #[serde(rename = "0.3.1")]
    V0_3_1,
    /// Gives DEL the result of ADD.
    #[serde(rename = "0.4.0")]
    V0_4,
    #[serde(rename = "1.0.0")]
    V1_0,
    /// Has GC.
    #[serde(rename = "1.1.0")]
    V1_1,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Attachment {
    pub(super) network: String,
    pub(super) version: Version,
    /// `CNI_CONTAINERID`.
    pub(super) container: String,
    /// `CNI_PATH`.
    pub(super) search: Vec<PathBuf>,
    pub(super) plugins: Vec<Plugin>,
    pub(super) publish: Vec<Publish>,
    /// Only in a record of release 0.1, whose default network was made of plugins.
    pub(super) built_in: bool,
    pub(super) collects_garbage: bool,
    /// How many plugins were asked to ADD. Unknown, and so all, in a record made before ADD.
    pub(super) reached: Option<usize>,
    /// How the last of those failed, unless for a reason that may pass.
    pub(super) refusal: Option<String>,
    /// The answer of the last plugin that succeeded.
    pub(super) result: Option<Object>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Plugin {
    pub kind: String,
    pub program: PathBuf,
    /// With the container's `runtimeConfig`.
    pub config: Object,
}

#[derive(Debug, Default, Deserialize)]
#[serde(default)]
pub struct Dns {
    pub nameservers: Vec<String>,
    pub domain: Option<String>,
    pub search: Vec<String>,
    pub options: Vec<String>,
}

impl Attachment {
    /// The container's own addresses, with their prefix lengths. None before ADD.
    pub fn addresses(&self) -> Vec<String> {
        let list = |key| self.result.as_ref()?.get(key)?.as_array();
        let inside = |ip: &&Value| {
            let index = ip["interface"].as_u64();
            let interface = index.and_then(|index| list("interfaces")?.get(index as usize));
            interface.is_none_or(|interface| {
                interface["sandbox"]
                    .as_str()
                    .is_some_and(|path| !path.is_empty())
                    && interface["name"] != "lo"
            })
        };
        let ips = list("ips").into_iter().flatten().filter(inside);
        let addresses = ips.filter_map(|ip| ip["address"].as_str());
        let valid = addresses.filter(|address| is_address(address));
        valid.map(String::from).collect()
    }

    pub(in crate::network) fn dns(&self) -> Dns {
        let dns = self.result.as_ref().and_then(|result| result.get("dns"));
        (dns.and_then(|dns| Dns::deserialize(dns).ok())).unwrap_or_default()
    }

    /// What a plugin reads on its standard input.
    pub(super) fn request(&self, plugin: &Plugin, with_result: bool) -> Object {
        let mut request = plugin.config.clone();
        request.insert("name".into(), self.network.clone().into());
        request.insert("cniVersion".into(), serde_json::json!(self.version));
        if let Some(result) = self.result.as_ref().filter(|_| with_result) {
            request.insert("prevResult".into(), result.clone().into());
        }
        request
    }
}

fn is_address(text: &str) -> bool {
    let (address, prefix) = text.split_once('/').unwrap_or_default();
    address.parse::<std::net::IpAddr>().is_ok() && prefix.parse::<u8>().is_ok()
}
