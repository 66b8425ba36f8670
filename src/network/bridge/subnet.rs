//! What a bridge network's subnet may be, and which subnets the host leaves free.

use std::{net::Ipv4Addr, ops::RangeInclusive};

use ipnet::{IpNet, Ipv4Net};

use super::error::{Error, Result, cannot};
use crate::network::{names, netlink::Route};

/// From the least that IPv4 hosts must take whole, to the most that a veth pair can carry.
pub const MTUS: RangeInclusive<u32> = 576..=65_535;
/// A Linux bridge has 1,023 ports, so a subnet of this size fills one.
const BLOCK_PREFIX: u8 = 22;
/// A route to more than this is a default route, or a part of one as VPNs add them.
const WIDEST_PREFIX: u8 = 8;

/// It needs room for a gateway and a container.
pub fn check_size(subnet: IpNet) -> Result<()> {
    let fits = (WIDEST_PREFIX..=subnet.max_prefix_len() - 2).contains(&subnet.prefix_len());
    fits.then_some(()).ok_or(Error::Size(subnet))
}

pub fn parse_subnet(text: &str) -> Result<Ipv4Net> {
    let subnet: Ipv4Net = text
        .trim()
        .parse()
        .map_err(|_| Error::NotASubnet(text.into()))?;
    check_size(subnet.into()).map(|()| subnet.trunc())
}

pub fn first_host(subnet: Ipv4Net) -> Ipv4Addr {
    subnet.hosts().next().unwrap_or(subnet.addr())
}

pub fn has_host(subnet: Ipv4Net, address: Ipv4Addr) -> bool {
    subnet.network() < address && address < subnet.broadcast()
}

/// Each cut into subnets for one bridge, unless it is smaller than that.
pub fn blocks(pools: &[Ipv4Net]) -> impl Iterator<Item = Ipv4Net> {
    let cut = |pool: &Ipv4Net| pool.subnets(BLOCK_PREFIX.max(pool.prefix_len()));
    pools.iter().flat_map(cut).flatten()
}

pub fn none_free(pools: &[Ipv4Net]) -> Error {
    Error::NoSubnet(Vec::from_iter(pools.iter().map(Ipv4Net::to_string)).join(", "))
}

/// Who has picked a subnet. The operator may know that a route is wider than what lies behind it.
#[derive(Clone, Copy, PartialEq)]
pub enum Picker {
    Operator,
    Sortie,
}

/// The subnets that a bridge must keep clear of, each with the interface that leads there.
pub struct Occupied(Vec<(IpNet, Option<u32>)>);

impl Occupied {
    /// The subnets of the host's addresses. For [`Picker::Sortie`], also its routes and its name servers.
    pub fn of(host: &Route, picker: Picker) -> Result<Self> {
        let addresses = host
            .addresses()
            .map_err(cannot("list the host's addresses"))?;
        let mut all = Vec::from_iter(
            addresses
                .iter()
                .map(|address| (address.subnet, Some(address.interface))),
        );
        if picker == Picker::Sortie {
            for route in host.routes().map_err(cannot("list the host's routes"))? {
                let destination = route
                    .destination
                    .filter(|subnet| subnet.prefix_len() >= WIDEST_PREFIX);
                all.extend(destination.map(|subnet| (subnet, route.interface)));
            }
            for server in names::host_servers() {
                let link = addresses
                    .iter()
                    .find(|address| address.subnet.contains(&server));
                all.push((server.into(), link.map(|address| address.interface)));
            }
        }
        Ok(Self(all))
    }

    pub fn and(mut self, more: impl IntoIterator<Item = IpNet>) -> Self {
        self.0.extend(more.into_iter().map(|subnet| (subnet, None)));
        self
    }

    /// `bridge` is the interface that has `subnet` already.
    pub fn check(&self, subnet: impl Into<IpNet>, bridge: Option<u32>) -> Result<()> {
        let subnet = subnet.into();
        let mut others = self
            .0
            .iter()
            .filter(|(_, interface)| bridge.is_none() || *interface != bridge);
        match others.find(|(other, _)| other.contains(&subnet) || subnet.contains(other)) {
            Some((other, _)) => Err(Error::Overlap(subnet, *other)),
            None => Ok(()),
        }
    }
}
