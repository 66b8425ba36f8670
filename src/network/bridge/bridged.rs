//! Where one container is on bridge networks.

use std::net::{IpAddr, Ipv4Addr};

use serde::{Deserialize, Serialize};

use super::{
    Link, Networks, dns,
    error::{Result, cannot},
    segment::Kind,
};
use crate::{
    network::{Netns, netlink::Route},
    spec::{Endpoint, Id, InterfaceName, Network, Publish},
};

/// In the form that is journaled.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Bridged {
    pub(super) links: Vec<Link>,
    /// With the ports of the host that were chosen.
    pub(super) published: Vec<Publish>,
    /// It cannot reach the host's name servers, so it asks through the engine on any network.
    #[serde(skip_serializing_if = "std::ops::Not::not")]
    pub(super) needs_resolver: bool,
}

impl Bridged {
    /// With their prefix lengths, in the order of the endpoints; those of IPv6 after all others.
    pub fn addresses(&self) -> Vec<String> {
        let ipv4 = self
            .links
            .iter()
            .map(|link| link.segment.with_prefix(link.address).to_string());
        let ipv6 = self.links.iter().filter_map(|link| {
            let prefix = link.segment.ipv6?.subnet.prefix_len();
            Some(format!("{}/{prefix}", link.address6?))
        });
        ipv4.chain(ipv6).collect()
    }

    pub fn published(&self) -> &[Publish] {
        &self.published
    }

    pub(super) fn on_created(&self) -> impl Iterator<Item = &Link> {
        self.links
            .iter()
            .filter(|link| link.segment.kind != Kind::Block)
    }

    /// The name server inside the container, if it has one.
    pub(in crate::network) fn name_server(&self) -> Option<Ipv4Addr> {
        (self.needs_resolver || self.on_created().next().is_some()).then_some(dns::ADDRESS)
    }

    fn ways_out(&self) -> impl Iterator<Item = &Link> {
        self.links
            .iter()
            .filter(|link| link.segment.kind != Kind::Internal)
    }

    /// The link that has the default route and the published ports.
    pub(super) fn way_out(&self) -> Option<&Link> {
        self.ways_out().next()
    }

    /// The name that `endpoint` asks for, or else the first that none of `all` has or asks for.
    fn name_interface(
        &self,
        networks: &Networks,
        endpoint: &Endpoint,
        all: &[Endpoint],
    ) -> Result<String> {
        if let Some(name) = &endpoint.interface {
            return Ok(name.to_string());
        }
        let prefix = match endpoint.network.as_str() {
            Network::BRIDGE => None,
            _ => {
                networks
                    .created
                    .get(&endpoint.network)?
                    .options
                    .interface_prefix
            }
        };
        let prefix = prefix.as_ref().map_or("eth", InterfaceName::as_str);
        let asked = all.iter().filter_map(|other| other.interface.as_ref());
        let mut taken = Vec::from_iter(asked.map(InterfaceName::as_str));
        taken.extend(self.links.iter().map(|link| link.interface.as_str()));
        let mut names = (0..).map(|number| format!("{prefix}{number}"));
        Ok(names
            .find(|name| !taken.contains(&name.as_str()))
            .unwrap_or_default())
    }

    /// Takes away and adds links until they are those of `endpoints`. After an error it still says
    /// what there is. It blocks.
    pub(super) fn rewire(
        &mut self,
        networks: &Networks,
        netns: &Netns,
        endpoints: &[Endpoint],
        id: &Id,
    ) -> Result<()> {
        let place = |link: &Link| {
            endpoints
                .iter()
                .position(|endpoint| endpoint.network == link.network)
        };
        while let Some(index) = self.links.iter().position(|link| place(link).is_none()) {
            networks.unplug(&self.links[index], Some(netns), id.as_str())?;
            self.links.remove(index);
        }
        for endpoint in endpoints {
            match self
                .links
                .iter()
                .find(|link| link.network == endpoint.network)
            {
                Some(link) if link.segment.kind == Kind::Block => {}
                Some(link) => networks.created.members(&link.network).enter(
                    link,
                    id.as_str(),
                    &endpoint.aliases,
                )?,
                None => {
                    let interface = self.name_interface(networks, endpoint, endpoints)?;
                    let link = networks.plug(netns, &interface, endpoint, id.as_str())?;
                    self.links.push(link);
                }
            }
        }
        self.links.sort_by_key(place);
        let ipv4 = self.way_out().map(|link| IpAddr::V4(link.segment.gateway));
        let ipv6 = self
            .ways_out()
            .find_map(|link| Some(IpAddr::V6(link.segment.ipv6?.gateway())));
        netns
            .enter(|| {
                ipv4.into_iter()
                    .chain(ipv6)
                    .try_for_each(|gateway| Route::open()?.set_gateway(gateway))
            })
            .map_err(cannot("set the default route"))
    }
}
