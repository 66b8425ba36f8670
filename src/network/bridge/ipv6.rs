//! The IPv6 side of a created network.

use std::{
    collections::HashSet,
    io,
    net::{IpAddr, Ipv6Addr},
};

use ipnet::Ipv6Net;
use serde::{Deserialize, Serialize};

use super::{
    error::{Error, Result},
    host::sysctl,
    members::{Member, Members},
    subnet::check_size,
};
use crate::network::netlink::Route;

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct Ipv6 {
    pub subnet: Ipv6Net,
    /// The first address unless given.
    pub gateway: Option<Ipv6Addr>,
    /// The part of the subnet from which addresses are chosen.
    pub range: Option<Ipv6Net>,
}

/// With no advertisement of a router taken, and no wait before its link-local address works.
pub(super) fn enable(interface: &str) -> io::Result<()> {
    let clear = |setting| sysctl::set(&format!("ipv6/conf/{interface}/{setting}"), 0);
    ["accept_ra", "accept_dad", "disable_ipv6"]
        .into_iter()
        .try_for_each(clear)
}

fn first_host(subnet: Ipv6Net) -> Ipv6Addr {
    subnet.hosts().nth(1).unwrap_or(subnet.addr())
}

impl Ipv6 {
    /// Without a `subnet`, it has a random /64 of those that are never routed on the internet.
    pub fn new(subnet: Option<Ipv6Net>) -> Self {
        let random = || Ipv6Net::new_assert((0xfd << 120 | fastrand::u128(..) >> 8).into(), 64);
        Self {
            subnet: subnet.unwrap_or_else(random).trunc(),
            gateway: None,
            range: None,
        }
    }

    pub fn gateway(self) -> Ipv6Addr {
        self.gateway.unwrap_or(first_host(self.subnet))
    }

    fn require_inside(self, address: Ipv6Addr) -> Result<()> {
        let is_inside = self.subnet.contains(&address) && address != self.subnet.network();
        is_inside
            .then_some(())
            .ok_or(Error::Outside(address.into(), self.subnet.into()))
    }

    pub(super) fn checked(self) -> Result<Self> {
        check_size(self.subnet.into())?;
        let mut named = self
            .range
            .map(first_host)
            .into_iter()
            .chain([self.gateway()]);
        named
            .try_for_each(|address| self.require_inside(address))
            .map(|()| self)
    }

    /// `fixed`, or else the first that no member has.
    pub(super) fn choose(
        self,
        fixed: Option<Ipv6Addr>,
        members: &Members,
        host: &Route,
    ) -> Result<Ipv6Addr> {
        let taken: HashSet<IpAddr> = members
            .all(host)?
            .iter()
            .flat_map(Member::addresses)
            .collect();
        let is_free = |address: &Ipv6Addr| {
            *address != self.gateway() && !taken.contains(&IpAddr::V6(*address))
        };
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
            .take_while(|address| self.subnet.contains(address));
        hosts.find(is_free).ok_or(Error::Full(range.into()))
    }

    fn add_address(self, route: &Route, interface: &str, address: Ipv6Addr) -> io::Result<()> {
        enable(interface)?;
        route.add_address6(
            route.index(interface)?,
            Ipv6Net::new_assert(address, self.subnet.prefix_len()),
        )
    }

    pub(super) fn add_to_bridge(self, host: &Route, bridge: &str) -> io::Result<()> {
        self.add_address(host, bridge, self.gateway())
    }

    /// On a thread in the container's namespace.
    pub(super) fn add_to_container(
        self,
        route: &Route,
        interface: &str,
        address: Ipv6Addr,
    ) -> io::Result<()> {
        // The address may have been another's, whom the neighbours still remember.
        sysctl::set(&format!("ipv6/conf/{interface}/ndisc_notify"), 1)?;
        self.add_address(route, interface, address)
    }
}
