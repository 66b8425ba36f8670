//! A container's place on a bridge network, and the names that it resolves.

use std::{
    collections::BTreeMap,
    fmt,
    net::{IpAddr, Ipv4Addr, Ipv6Addr},
    str::FromStr,
};

use serde::{Deserialize, Serialize};

use super::{
    InterfaceName, InterfaceSysctl, Name, Network, Spec, ValueError, text_form::serde_as_text,
};

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Endpoint {
    /// `bridge`, or one that was created.
    pub network: Name,
    /// Names beside its id by which the others on a created network find it.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub aliases: Vec<String>,
    /// The names of others on a created network, by further names that only this container knows.
    #[serde(default, skip_serializing_if = "BTreeMap::is_empty")]
    pub links: BTreeMap<String, String>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub address: Option<Ipv4Addr>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub address6: Option<Ipv6Addr>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub mac: Option<Mac>,
    /// Further addresses, of 169.254.0.0/16 or fe80::/10.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub link_local: Vec<IpAddr>,
    /// The name of its interface in the container.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub interface: Option<InterfaceName>,
    #[serde(default, skip_serializing_if = "BTreeMap::is_empty")]
    pub sysctls: BTreeMap<InterfaceSysctl, String>,
}

impl Endpoint {
    pub fn on(network: Name) -> Self {
        Self {
            network,
            aliases: Vec::new(),
            links: BTreeMap::new(),
            address: None,
            address6: None,
            mac: None,
            link_local: Vec::new(),
            interface: None,
            sysctls: BTreeMap::new(),
        }
    }

    pub fn default_bridge() -> Self {
        Self::on(Network::BRIDGE.parse().expect("it is an id"))
    }
}

impl Spec {
    /// Whether it has a say in `/etc/hosts` or `/etc/resolv.conf`.
    pub fn sets_names(&self) -> bool {
        !self.extra_hosts.is_empty() || self.dns != Dns::default()
    }

    /// Those that it lists, or else the one of its `network`.
    pub fn endpoints(&self) -> Vec<Endpoint> {
        let only = || Vec::from_iter(self.network.name().map(Endpoint::on));
        self.endpoints.clone().unwrap_or_else(only)
    }
}

/// The address of an Ethernet interface.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Mac(pub [u8; 6]);

impl Mac {
    /// An IP address always has the same one, so no neighbour's cache is ever stale.
    pub fn of(address: Ipv4Addr) -> Self {
        let [a, b, c, d] = address.octets();
        Self([2, 0x42, a, b, c, d])
    }
}

impl FromStr for Mac {
    type Err = ValueError;

    fn from_str(text: &str) -> Result<Self, ValueError> {
        let mut bytes = [0; 6];
        let is_valid = text.split([':', '-']).all(|pair| pair.len() == 2)
            && hex::decode_to_slice(text.replace([':', '-'], ""), &mut bytes).is_ok();
        is_valid
            .then_some(Self(bytes))
            .ok_or_else(|| ValueError::Mac(text.into()))
    }
}

impl fmt::Display for Mac {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.write_str(&self.0.map(|byte| format!("{byte:02x}")).join(":"))
    }
}

/// `NAME:ADDRESS`, for `/etc/hosts`.
#[derive(Clone, Debug, PartialEq)]
pub struct HostEntry {
    pub name: String,
    pub address: IpAddr,
}

impl FromStr for HostEntry {
    type Err = ValueError;

    fn from_str(text: &str) -> Result<Self, ValueError> {
        let parse = || {
            let (name, address) = text.trim().split_once([':', '='])?;
            let address = address.trim_matches(['[', ']']).parse().ok()?;
            (!name.is_empty() && !name.contains(|c: char| c.is_control() || c == '#')).then(|| {
                Self {
                    name: name.into(),
                    address,
                }
            })
        };
        parse().ok_or_else(|| ValueError::HostEntry(text.into()))
    }
}

impl fmt::Display for HostEntry {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        write!(f, "{}:{}", self.name, self.address)
    }
}

/// Each part that is given replaces that part of `/etc/resolv.conf`.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Dns {
    pub servers: Vec<IpAddr>,
    pub search: Vec<String>,
    pub options: Vec<String>,
}

serde_as_text!(Mac, "an address such as \"02:42:0a:57:00:02\"");
serde_as_text!(HostEntry, "an entry such as \"db:10.0.0.5\"");
