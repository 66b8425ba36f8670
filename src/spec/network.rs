//! The network of a container, and the ports that it publishes or may listen on.

use std::{fmt, net::IpAddr, str::FromStr};

use serde::{Deserialize, Serialize};

use super::{Id, Name, Spec, ValueError, text_form::serde_as_text};

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub enum Network {
    /// A namespace of its own, with only loopback.
    #[default]
    None,
    Host,
    /// The default bridge network, unless a CNI file with its name replaces that.
    Bridge,
    /// The created network of that name, or else the CNI network.
    Named(Name),
    /// The network of another running container.
    Container(Id),
}

impl Spec {
    /// The container that this one needs in its own engine: its parent, or the one whose network it shares.
    pub fn engine_mate(&self) -> Option<&Id> {
        self.parent.as_ref().or(self.network.container())
    }
}

impl Network {
    /// The name of the default bridge network.
    pub const BRIDGE: &str = "bridge";

    /// The default bridge, or a created or CNI network.
    pub fn called(name: Name) -> Self {
        match name.as_str() {
            Self::BRIDGE => Self::Bridge,
            _ => Self::Named(name),
        }
    }

    /// The name that it is [`called`](Self::called).
    pub fn name(&self) -> Option<Name> {
        match self {
            Self::Bridge => Self::BRIDGE.parse().ok(),
            Self::Named(name) => Some(name.clone()),
            Self::None | Self::Host | Self::Container(_) => None,
        }
    }

    /// Whether the container gets an interface of its own, from a bridge or from CNI.
    pub fn gives_interface(&self) -> bool {
        matches!(self, Self::Bridge | Self::Named(_))
    }

    pub fn container(&self) -> Option<&Id> {
        match self {
            Self::Container(id) => Some(id),
            _ => None,
        }
    }
}

impl FromStr for Network {
    type Err = ValueError;

    fn from_str(text: &str) -> Result<Self, ValueError> {
        if let Some(id) = text.trim().strip_prefix("container:") {
            return id.parse().map(Self::Container);
        }
        match text.trim() {
            "none" => Ok(Self::None),
            "host" => Ok(Self::Host),
            // CNI allows the same characters in a name as sortie does in an id.
            name => name
                .parse()
                .map(Self::called)
                .map_err(|_| ValueError::Network(text.into())),
        }
    }
}

impl fmt::Display for Network {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.write_str(match self {
            Self::None => "none",
            Self::Host => "host",
            Self::Bridge => Self::BRIDGE,
            Self::Named(name) => name.as_str(),
            Self::Container(id) => return write!(f, "container:{id}"),
        })
    }
}

fn port(text: &str) -> Option<u16> {
    text.trim().parse().ok().filter(|port| *port != 0)
}

/// `31000-31005`, both ends included, or one port.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct PortRange {
    pub first: u16,
    pub last: u16,
}

impl PortRange {
    pub fn contains(self, port: u16) -> bool {
        (self.first..=self.last).contains(&port)
    }
}

impl FromStr for PortRange {
    type Err = ValueError;

    fn from_str(text: &str) -> Result<Self, ValueError> {
        let (first, last) = text.split_once('-').unwrap_or((text, text));
        match (port(first), port(last)) {
            (Some(first), Some(last)) if first <= last => Ok(Self { first, last }),
            _ => Err(ValueError::PortRange(text.into())),
        }
    }
}

impl fmt::Display for PortRange {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        if self.first == self.last {
            return self.first.fmt(f);
        }
        write!(f, "{}-{}", self.first, self.last)
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Protocol {
    Tcp,
    Udp,
    Sctp,
}

impl fmt::Display for Protocol {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        self.serialize(f)
    }
}

/// `[[HOST_IP:]HOST_PORT:]CONTAINER_PORT[/PROTOCOL]`. A host port that is 0 or left out is chosen,
/// and so is one of a range.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Publish {
    pub host_ip: Option<IpAddr>,
    pub host_port: u16,
    /// The end of the range that begins at `host_port`.
    pub last_host_port: Option<u16>,
    pub container_port: u16,
    pub protocol: Protocol,
}

impl Publish {
    pub fn has_port_to_choose(&self) -> bool {
        self.host_port == 0 || self.last_host_port.is_some()
    }

    /// Whether it is reached over IPv6 on a bridge network.
    pub fn is_on_ipv6(&self) -> bool {
        self.protocol != Protocol::Sctp && self.host_ip.is_none_or(|address| address.is_ipv6())
    }

    fn parse(text: &str) -> Option<Self> {
        let (ports, protocol) = text.split_once('/').unwrap_or((text, "tcp"));
        let protocol = match protocol.trim().to_ascii_lowercase().as_str() {
            "tcp" => Protocol::Tcp,
            "udp" => Protocol::Udp,
            "sctp" => Protocol::Sctp,
            _ => return None,
        };
        let mut parts = ports.trim().rsplitn(3, ':');
        let container_port = port(parts.next()?)?;
        let (host_port, last_host_port) = match parts.next().map(str::trim) {
            None | Some("") => (0, None),
            Some(range) if range.contains('-') => {
                let PortRange { first, last } = range.parse().ok()?;
                (first, (first != last).then_some(last))
            }
            Some(number) => (number.parse().ok()?, None),
        };
        Some(Self {
            container_port,
            host_port,
            last_host_port,
            host_ip: match parts.next() {
                Some(address) => Some(address.trim_matches(['[', ']']).parse().ok()?),
                None => None,
            },
            protocol,
        })
    }
}

impl FromStr for Publish {
    type Err = ValueError;

    fn from_str(text: &str) -> Result<Self, ValueError> {
        Self::parse(text).ok_or_else(|| ValueError::Publish(text.into()))
    }
}

impl fmt::Display for Publish {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        match self.host_ip {
            Some(IpAddr::V4(address)) => write!(f, "{address}:")?,
            Some(IpAddr::V6(address)) => write!(f, "[{address}]:")?,
            None => {}
        }
        let outside = PortRange {
            first: self.host_port,
            last: self.last_host_port.unwrap_or(self.host_port),
        };
        write!(f, "{outside}:{}/{}", self.container_port, self.protocol)
    }
}

serde_as_text!(Network, "none, host, container:ID or the name of a network");
serde_as_text!(PortRange, "a port or a range such as \"31000-31005\"");
serde_as_text!(Publish, "a mapping such as \"8080:80/tcp\"");
