//! The IPv6 side of a created network.

use std::{
    fmt, fs, io,
    net::{IpAddr, Ipv6Addr},
    str::FromStr,
};

use serde::{Deserialize, Serialize};

use super::{
    error::{Error, Result, cannot},
    segment::{Link, turn_on},
};
use crate::network::{Netns, netlink::Route};

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
#[serde(try_from = "String", into = "String")]
pub struct Subnet6 {
    bits: u128,
    prefix: u8,
}

#[derive(Debug, thiserror::Error)]
#[error("{0:?} is not an IPv6 subnet from /8 to /126, such as fd00:5::/64")]
pub struct BadSubnet6(String);

impl Subnet6 {
    fn around(address: Ipv6Addr, prefix: u8) -> Self {
        Self {
            bits: address.to_bits() & !u128::MAX.unbounded_shr(prefix.into()),
            prefix,
        }
    }

    /// A random /64 of those that are never routed on the internet.
    pub fn unique_local() -> Self {
        Self::around((0xfd << 120 | fastrand::u128(..) >> 8).into(), 64)
    }

    pub(super) fn network(self) -> Ipv6Addr {
        self.bits.into()
    }

    pub fn prefix(self) -> u8 {
        self.prefix
    }

    fn first_host(self) -> Ipv6Addr {
        (self.bits + 1).into()
    }

    pub fn has_host(self, address: Ipv6Addr) -> bool {
        Self::around(address, self.prefix) == self && address != self.network()
    }

    fn overlaps(self, other: Self) -> bool {
        let prefix = self.prefix.min(other.prefix);
        Self::around(self.network(), prefix) == Self::around(other.network(), prefix)
    }
}

impl FromStr for Subnet6 {
    type Err = BadSubnet6;

    fn from_str(text: &str) -> std::result::Result<Self, BadSubnet6> {
        let parse = || {
            let (address, prefix) = text.trim().split_once('/')?;
            Some(Self::around(
                address.parse().ok()?,
                prefix
                    .parse()
                    .ok()
                    .filter(|bits| (8..=126).contains(bits))?,
            ))
        };
        parse().ok_or_else(|| BadSubnet6(text.into()))
    }
}

impl TryFrom<String> for Subnet6 {
    type Error = BadSubnet6;

    fn try_from(text: String) -> std::result::Result<Self, BadSubnet6> {
        text.parse()
    }
}

impl From<Subnet6> for String {
    fn from(subnet: Subnet6) -> Self {
        subnet.to_string()
    }
}

impl fmt::Display for Subnet6 {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        write!(f, "{}/{}", self.network(), self.prefix)
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct Ipv6 {
    pub subnet: Subnet6,
    /// The first address unless given.
    pub gateway: Option<Ipv6Addr>,
    /// The part of the subnet from which addresses are chosen.
    pub range: Option<Subnet6>,
}

/// With no advertisement of a router taken, and no wait before its link-local address works.
fn enable(interface: &str) -> io::Result<()> {
    let set = |setting| {
        fs::write(
            format!("/proc/sys/net/ipv6/conf/{interface}/{setting}"),
            "0",
        )
    };
    ["accept_ra", "accept_dad", "disable_ipv6"]
        .into_iter()
        .try_for_each(set)
}

impl Ipv6 {
    pub fn gateway(self) -> Ipv6Addr {
        self.gateway.unwrap_or(self.subnet.first_host())
    }

    fn require_inside(self, address: Ipv6Addr) -> Result<()> {
        self.subnet
            .has_host(address)
            .then_some(())
            .ok_or_else(|| Error::Outside(address.into(), self.subnet.to_string()))
    }

    /// For a network that is about to be created beside `others`.
    pub(super) fn check(self, others: impl Iterator<Item = Subnet6>, host: &Route) -> Result<()> {
        let on_host = host
            .subnets()
            .map_err(cannot("list the host's addresses"))?
            .into_iter()
            .filter_map(|(address, prefix)| match address {
                IpAddr::V6(address) => Some(Subnet6::around(address, prefix)),
                IpAddr::V4(_) => None,
            });
        if others.chain(on_host).any(|it| it.overlaps(self.subnet)) {
            return Err(Error::Overlap(self.subnet.to_string()));
        }
        self.range
            .map(Subnet6::first_host)
            .into_iter()
            .chain([self.gateway()])
            .try_for_each(|it| self.require_inside(it))
    }

    /// `fixed`, or else the first that is not `taken`.
    pub(super) fn choose(self, fixed: Option<Ipv6Addr>, taken: &[IpAddr]) -> Result<Ipv6Addr> {
        let is_free = |it: &Ipv6Addr| *it != self.gateway() && !taken.contains(&(*it).into());
        if let Some(fixed) = fixed {
            self.require_inside(fixed)?;
            return Some(fixed)
                .filter(is_free)
                .ok_or(Error::AddressTaken(fixed.into()));
        }
        let range = self.range.unwrap_or(self.subnet);
        let hosts = (range.bits + 1..=u128::MAX).map(Ipv6Addr::from);
        let mut hosts = hosts.take_while(|it| range.has_host(*it) && self.subnet.has_host(*it));
        hosts
            .find(is_free)
            .ok_or_else(|| Error::Full(range.to_string()))
    }

    pub(super) fn add_to_bridge(self, host: &Route, bridge: &str) -> io::Result<()> {
        enable(bridge).and_then(|()| turn_on("ipv6/conf/all/forwarding"))?;
        host.add_address6(host.index(bridge)?, self.gateway(), self.subnet.prefix)
    }
}

impl Link {
    /// Gives the interface its IPv6 address, if it is to have one.
    pub(super) fn add_ipv6(&self, netns: &Netns) -> Result<()> {
        let Some((address, ipv6)) = self.address6.zip(self.segment.ipv6) else {
            return Ok(());
        };
        let inside = || {
            let route = Route::open()?;
            // The address may have been another's, whom the neighbours still remember.
            turn_on(&format!("ipv6/conf/{}/ndisc_notify", self.interface))?;
            enable(&self.interface)?;
            route.add_address6(route.index(&self.interface)?, address, ipv6.subnet.prefix)
        };
        netns.enter(inside).map_err(cannot("add an IPv6 address"))
    }
}
