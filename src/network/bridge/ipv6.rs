//! The IPv6 side of a created network.

use std::{
    fs, io,
    net::{IpAddr, Ipv6Addr},
};

use serde::{Deserialize, Serialize};

use super::{
    error::{Error, Result, cannot},
    segment::{Link, turn_on},
};
use crate::network::{Netns, Subnet6, netlink::Route};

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
        if others
            .chain(on_host)
            .any(|other| other.overlaps(self.subnet))
        {
            return Err(Error::Overlap(self.subnet.to_string()));
        }
        self.range
            .map(Subnet6::first_host)
            .into_iter()
            .chain([self.gateway()])
            .try_for_each(|address| self.require_inside(address))
    }

    /// `fixed`, or else the first that is not `taken`.
    pub(super) fn choose(self, fixed: Option<Ipv6Addr>, taken: &[IpAddr]) -> Result<Ipv6Addr> {
        let is_free =
            |address: &Ipv6Addr| *address != self.gateway() && !taken.contains(&(*address).into());
        if let Some(fixed) = fixed {
            self.require_inside(fixed)?;
            return Some(fixed)
                .filter(is_free)
                .ok_or(Error::AddressTaken(fixed.into()));
        }
        let range = self.range.unwrap_or(self.subnet);
        let mut hosts = range
            .hosts()
            .skip(1)
            .take_while(|address| self.subnet.has_host(*address));
        hosts
            .find(is_free)
            .ok_or_else(|| Error::Full(range.to_string()))
    }

    pub(super) fn add_to_bridge(self, host: &Route, bridge: &str) -> io::Result<()> {
        enable(bridge).and_then(|()| turn_on("ipv6/conf/all/forwarding"))?;
        host.add_address6(host.index(bridge)?, self.gateway(), self.subnet.prefix())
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
            route.add_address6(route.index(&self.interface)?, address, ipv6.subnet.prefix())
        };
        netns.enter(inside).map_err(cannot("add an IPv6 address"))
    }
}
