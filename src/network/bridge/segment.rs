//! One Linux bridge of the host.

use std::{io, net::Ipv4Addr};

use ipnet::{IpNet, Ipv4Net};
use serde::{Deserialize, Serialize};

use super::{
    Ipv6,
    claims::Claims,
    error::{Result, cannot},
    first_host,
    host::{firewall, sysctl},
};
use crate::{
    network::netlink::{Address, Route, nftables::Netfilter},
    spec::Mac,
};

/// How the name of every bridge begins.
pub const PREFIX: &str = "sortie";

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Kind {
    /// A block of the default network.
    Block,
    Created,
    /// A created one with no way out.
    Internal,
}

/// The source address that other machines see in what a network's containers send over IPv4.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Source {
    /// That of the host's interface. IPv6 is translated in this way too, unless the source is `Own`.
    #[default]
    Masqueraded,
    /// This address of the host.
    Fixed(Ipv4Addr),
    /// The container's own, for which the other machines need a route.
    Own,
}

/// What becomes of the packets of a network's containers.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Traffic {
    /// They do not reach each other.
    pub isolated: bool,
    pub source: Source,
}

impl Traffic {
    pub fn is_default(&self) -> bool {
        *self == Self::default()
    }
}

/// What a bridge is to be.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct Segment {
    pub kind: Kind,
    pub subnet: Ipv4Net,
    pub gateway: Ipv4Addr,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub ipv6: Option<Ipv6>,
    #[serde(default, skip_serializing_if = "Traffic::is_default")]
    pub traffic: Traffic,
}

/// One that the host has, of whichever sortie directory.
pub struct Bridge {
    pub index: u32,
    pub name: String,
    pub subnet: Ipv4Net,
}

pub fn open_route() -> Result<Route> {
    Route::open().map_err(cannot("open a netlink socket"))
}

pub fn bridge_name(kind: Kind, subnet: Ipv4Net) -> String {
    let mark = if kind == Kind::Block { "" } else { "n" };
    format!("{PREFIX}{mark}{:08x}", subnet.network().to_bits())
}

/// The names that a bridge for `subnet` can have.
pub fn bridge_names(subnet: Ipv4Net) -> [String; 2] {
    [Kind::Block, Kind::Created].map(|kind| bridge_name(kind, subnet))
}

impl Bridge {
    /// The bridge that has `address`.
    pub fn with(address: &Address) -> Option<Self> {
        let IpNet::V4(subnet) = address.subnet else {
            return None;
        };
        bridge_names(subnet).contains(&address.label).then(|| Self {
            index: address.interface,
            name: address.label.clone(),
            subnet,
        })
    }

    pub fn all(host: &Route) -> Result<Vec<Self>> {
        let addresses = host
            .addresses()
            .map_err(cannot("list the host's addresses"))?;
        Ok(addresses.iter().filter_map(Self::with).collect())
    }

    pub fn is_block(&self) -> bool {
        self.name == bridge_name(Kind::Block, self.subnet)
    }

    pub fn count_ports(&self, host: &Route) -> Result<usize> {
        host.count_ports(self.index)
            .map_err(cannot("list the ports of a bridge"))
    }

    /// Gives the number of its ports. Its rules stay until the next sweep.
    pub fn remove_if_idle(&self, host: &Route, claims: &Claims) -> Result<usize> {
        let ports = self.count_ports(host)?;
        if ports == 0 {
            host.remove_link(&self.name)
                .map_err(cannot("remove a bridge"))?;
            // A created network keeps its subnet for as long as it is defined.
            if self.is_block() || Claims::owner(&self.name).is_none() {
                claims.give_up(&self.name);
            }
        }
        Ok(ports)
    }
}

impl Segment {
    pub fn block(subnet: Ipv4Net) -> Self {
        Self {
            kind: Kind::Block,
            subnet,
            gateway: first_host(subnet),
            ipv6: None,
            traffic: Traffic::default(),
        }
    }

    pub fn bridge(&self) -> String {
        bridge_name(self.kind, self.subnet)
    }

    pub fn find(&self, host: &Route) -> Result<Option<u32>> {
        host.find(&self.bridge())
            .map_err(cannot("look for an interface"))
    }

    /// `address` with the subnet's prefix length.
    pub fn with_prefix(&self, address: Ipv4Addr) -> Ipv4Net {
        Ipv4Net::new_assert(address, self.subnet.prefix_len())
    }

    /// Makes what is missing of the bridge and its rules, and says whether the bridge was.
    pub fn ensure(&self, host: &Route, _: &Claims) -> Result<bool> {
        Netfilter::open()
            .and_then(|netfilter| {
                firewall::ensure_shared(&netfilter)
                    .and_then(|()| firewall::ensure(&netfilter, self))
            })
            .map_err(cannot("add the nftables rules of a bridge"))?;
        let name = self.bridge();
        let is_new = self.find(host)?.is_none();
        let make = || {
            if is_new {
                host.add_bridge(&name, Mac::of(self.gateway).0)?;
                sysctl::disable_ipv6(&name)?;
            }
            let index = host.index(&name)?;
            host.add_address(index, self.with_prefix(self.gateway))?;
            // It lets a published port be reached at 127.0.0.1.
            sysctl::set(&format!("ipv4/conf/{name}/route_localnet"), 1)?;
            host.raise(index)?;
            self.ipv6
                .map_or(Ok(()), |ipv6| ipv6.add_to_bridge(host, &name))
        };
        make()
            .map(|()| is_new)
            .map_err(cannot::<io::Error>("set up a bridge"))
    }

    pub fn remove(&self, host: &Route, claims: &Claims) -> Result<()> {
        host.remove_link(&self.bridge())
            .map_err(cannot("remove a bridge"))?;
        Netfilter::open()
            .and_then(|netfilter| firewall::remove(&netfilter, self.subnet))
            .map_err(cannot("remove the nftables rules of a bridge"))?;
        claims.give_up(&self.bridge());
        Ok(())
    }
}
