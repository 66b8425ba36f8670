//! A container's link to a bridge: a veth pair. All of it blocks.
//!
//! The link's port on the bridge is named after its address, and the kernel gives out a name once.
//! So the port is the lease: it needs no record, and ends with the container's namespace.

use std::{
    io,
    net::{IpAddr, Ipv4Addr, Ipv6Addr},
};

use ipnet::{Ipv4Net, Ipv6Net};
use serde::{Deserialize, Serialize};

use super::{
    claims::Claims,
    error::{Result, cannot},
    host::sysctl,
    ipv6,
    ports::UNPUBLISHED,
    segment::{Kind, Segment},
};
use crate::{
    network::{
        Netns,
        netlink::{Route, conntrack},
    },
    spec::{Endpoint, Mac, Name},
};

/// How the name of every port begins.
pub const PORT_PREFIX: &str = "veths";
/// An address for documentation. The route to it is the one that the host takes to the internet.
const FAR_AWAY: Ipv4Addr = Ipv4Addr::new(203, 0, 113, 1);
const ETHERNET_MTU: u32 = 1500;
const LEAST_IPV6_MTU: u32 = 1280;

/// A container's interface on a network, in the form that is journaled.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Link {
    pub network: Name,
    pub segment: Segment,
    pub address: Ipv4Addr,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub address6: Option<Ipv6Addr>,
    pub interface: String,
}

pub fn port_name(address: Ipv4Addr) -> String {
    format!("{PORT_PREFIX}{:08x}", address.to_bits())
}

/// That of the way to the internet. A host without one gives the least of its interfaces.
pub fn uplink_mtu(host: &Route) -> io::Result<u32> {
    let mut mtus = Vec::new();
    let interfaces = match host.route_to(FAR_AWAY) {
        Some(route) => {
            mtus.extend(route.mtu);
            Vec::from_iter(route.interface)
        }
        None => {
            let mut addresses = host.addresses()?;
            addresses
                .retain(|address| super::host::leads_outside(address) && address.own.is_ipv4());
            addresses.iter().map(|address| address.interface).collect()
        }
    };
    for index in interfaces {
        mtus.extend(host.interface(index)?.map(|interface| interface.mtu));
    }
    let least = mtus
        .into_iter()
        .filter(|mtu| super::MTUS.contains(mtu))
        .min();
    Ok(least.unwrap_or(ETHERNET_MTU))
}

/// A link that is yet to be made.
pub struct Plug<'a> {
    pub host: &'a Route,
    pub netns: &'a Netns,
    pub interface: &'a str,
    pub endpoint: &'a Endpoint,
}

impl Plug<'_> {
    fn mac(&self, address: Ipv4Addr) -> [u8; 6] {
        self.endpoint.mac.unwrap_or(Mac::of(address)).0
    }

    /// Makes the pair for the first of `candidates` that is free. With the claims, its bridge is not
    /// removed as idle meanwhile. The bridge takes on the least MTU of its ports.
    pub fn lease(
        &self,
        segment: Segment,
        mtu: Option<u32>,
        candidates: impl Iterator<Item = Ipv4Addr>,
        _: &Claims,
    ) -> Result<Option<Link>> {
        let host = self.host;
        let lease = || {
            let bridge = host.index(&segment.bridge())?;
            let least = segment.ipv6.map_or(0, |_| LEAST_IPV6_MTU);
            let mtu = mtu.map_or_else(|| uplink_mtu(host), Ok)?.max(least);
            for address in candidates {
                let port = port_name(address);
                if host.find(&port)?.is_some() {
                    continue;
                }
                match host.add_veth(
                    &port,
                    bridge,
                    self.interface,
                    self.mac(address),
                    mtu,
                    self.netns.fd(),
                ) {
                    Ok(()) => return Ok(Some(address)),
                    Err(error) if error.raw_os_error() == Some(libc::EXFULL) => break,
                    Err(error)
                        if error.raw_os_error() == Some(libc::EEXIST)
                            && host.find(&port)?.is_some() => {}
                    Err(error) => return Err(error),
                }
            }
            Ok(None)
        };
        let address = lease().map_err(cannot("connect to a bridge"))?;
        Ok(address.map(|address| Link {
            network: self.endpoint.network.clone(),
            segment,
            address,
            address6: None,
            interface: self.interface.into(),
        }))
    }

    /// Gives the interface `index` the link-local addresses and the sysctls of the endpoint. It runs in
    /// the container's namespace.
    fn apply_endpoint(&self, route: &Route, index: u32) -> io::Result<()> {
        for address in &self.endpoint.link_local {
            match *address {
                IpAddr::V4(address) => {
                    route.add_address(index, Ipv4Net::new_assert(address, 16))?
                }
                IpAddr::V6(address) => {
                    ipv6::enable(self.interface)?;
                    route.add_address6(index, Ipv6Net::new_assert(address, 64))?;
                }
            }
        }
        for (sysctl, value) in &self.endpoint.sysctls {
            std::fs::write(sysctl.path(self.interface), value)
                .map_err(|error| io::Error::new(error.kind(), format!("{sysctl}: {error}")))?;
        }
        Ok(())
    }

    /// Gives a link that was leased its addresses, or else removes it.
    pub fn raise(&self, link: &Link) -> Result<()> {
        let host = self.host;
        let segment = link.segment;
        let port = port_name(link.address);
        let inside = || {
            let route = Route::open()?;
            let index = route.index(self.interface)?;
            sysctl::disable_ipv6(self.interface)?;
            route.add_address(index, segment.with_prefix(link.address))?;
            route.raise(index)?;
            route.add_neighbour(index, segment.gateway, Mac::of(segment.gateway).0, true)?;
            if let Some((ipv6, address)) = segment.ipv6.zip(link.address6) {
                ipv6.add_to_container(&route, self.interface, address)?;
            }
            self.apply_endpoint(&route, index)?;
            match segment.kind != Kind::Internal && self.interface == "eth0" {
                true => route.set_gateway(segment.gateway.into()),
                false => Ok(()),
            }
        };
        let raise = || {
            sysctl::disable_ipv6(&port)?;
            let index = host.index(&port)?;
            if segment.traffic.isolated {
                host.isolate_port(index)?;
            }
            host.set_port(index, UNPUBLISHED, false)?;
            self.netns.enter(inside)?;
            host.add_neighbour(
                host.index(&segment.bridge())?,
                link.address,
                self.mac(link.address),
                false,
            )
        };
        raise()
            .inspect_err(|_| drop(host.remove_link(&port)))
            .map_err(cannot("connect to a bridge"))
    }
}

/// For the namespace of the calling thread. One that forwards may have passed on those of others.
fn has_sent_no_datagram() -> io::Result<bool> {
    let ipv4 = std::fs::read_to_string("/proc/thread-self/net/snmp")?;
    let ipv6 = std::fs::read_to_string("/proc/thread-self/net/snmp6").unwrap_or_default();
    let is_zero = |table: &str, column: usize| {
        let values = ipv4.lines().filter(|line| line.starts_with(table)).nth(1);
        values.and_then(|line| line.split(' ').nth(column)) == Some("0")
    };
    let sent_ipv6 = ipv6
        .lines()
        .find_map(|line| line.strip_prefix("Udp6OutDatagrams"));
    // `OutDatagrams` and `ForwDatagrams`.
    Ok(
        is_zero("Udp:", 4)
            && is_zero("Ip:", 6)
            && sent_ipv6.is_none_or(|count| count.trim() == "0"),
    )
}

impl Link {
    /// Otherwise the next container at its address would get what the peers of this one still send.
    pub(super) fn end_flows(&self, netns: Option<&Netns>) {
        // The kernel searches its whole table of flows, however few there are.
        if netns.is_some_and(|netns| netns.enter(has_sent_no_datagram).unwrap_or(false)) {
            return;
        }
        for address in [IpAddr::V4(self.address)]
            .into_iter()
            .chain(self.address6.map(IpAddr::V6))
        {
            if let Err(error) = conntrack::forget_from(address) {
                tracing::warn!("cannot end the flows of {address}: {error}");
            }
        }
    }
}
