//! What a network namespace has: its interfaces, addresses and routes.

use std::{
    io,
    net::{IpAddr, Ipv4Addr},
};

use ipnet::IpNet;
use netlink_packet_core::NLM_F_DUMP;
use netlink_packet_route::{
    AddressFamily, RouteNetlinkMessage as Message,
    address::AddressMessage,
    link::{LinkAttribute, LinkExtentMask},
    route::{RouteAddress, RouteAttribute, RouteMessage, RouteMetric},
};
use rustix::{io::Errno, net::netdevice};

use super::{Answer, Route, route::link, unless};

const ADDRESS_HEADER_BYTES: usize = 8;
const LINK_HEADER_BYTES: usize = 16;

pub struct Address {
    pub interface: u32,
    pub own: IpAddr,
    /// What it puts on the link: around the peer's address if there is one, and else around its own.
    pub subnet: IpNet,
    /// For IPv4, the interface's name unless it was given another.
    pub label: String,
}

pub struct Interface {
    pub alias: String,
    pub mtu: u32,
    pub is_bridge: bool,
}

#[derive(Default)]
pub struct Path {
    /// `None` for a default route.
    pub destination: Option<IpNet>,
    pub interface: Option<u32>,
    pub mtu: Option<u32>,
}

impl Address {
    fn of(answer: &Answer) -> Option<Self> {
        let &[_, prefix, _, _, index @ ..] =
            answer.payload().first_chunk::<ADDRESS_HEADER_BYTES>()?;
        let attributes = answer.attributes(ADDRESS_HEADER_BYTES);
        let address = |kind| {
            let value = attributes.get(kind);
            value
                .bytes::<16>()
                .map(IpAddr::from)
                .or(value.bytes::<4>().map(IpAddr::from))
        };
        let peer = address(libc::IFA_ADDRESS);
        let own = address(libc::IFA_LOCAL).or(peer)?;
        Some(Self {
            interface: u32::from_ne_bytes(index),
            own,
            subnet: IpNet::new(peer.unwrap_or(own), prefix).ok()?.trunc(),
            label: attributes.get(libc::IFA_LABEL).text(),
        })
    }
}

impl Path {
    fn of(message: RouteMessage) -> Self {
        let subnet =
            |first: IpAddr| IpNet::new(first, message.header.destination_prefix_length).ok();
        let mut path = Self::default();
        for attribute in &message.attributes {
            match attribute {
                RouteAttribute::Destination(RouteAddress::Inet(first)) => {
                    path.destination = subnet((*first).into())
                }
                RouteAttribute::Oif(index) => path.interface = Some(*index),
                RouteAttribute::Metrics(metrics) => {
                    path.mtu = metrics.iter().find_map(|metric| match metric {
                        RouteMetric::Mtu(mtu) => Some(*mtu),
                        _ => None,
                    })
                }
                _ => {}
            }
        }
        path
    }
}

impl Route {
    pub fn index(&self, name: &str) -> io::Result<u32> {
        Ok(netdevice::name_to_index(&self.0.0, name)?)
    }

    pub fn find(&self, name: &str) -> io::Result<Option<u32>> {
        unless(Errno::NODEV, self.index(name))
    }

    /// `None` if the interface has gone.
    pub fn name(&self, index: u32) -> io::Result<Option<String>> {
        let name = netdevice::index_to_name(&self.0.0, index);
        unless(Errno::NODEV, name.map_err(Into::into))
    }

    /// `None` if it has gone.
    pub fn interface(&self, index: u32) -> io::Result<Option<Interface>> {
        let brief = LinkAttribute::ExtMask(vec![LinkExtentMask::SkipStats]);
        let answers = self
            .0
            .request(Message::GetLink(link(index, vec![brief])), 0);
        let answers = unless(Errno::NODEV, answers)?.unwrap_or_default();
        Ok(answers.first().map(|answer| {
            let link = answer.attributes(LINK_HEADER_BYTES);
            Interface {
                alias: link.get(libc::IFLA_IFALIAS).text(),
                mtu: link
                    .get(libc::IFLA_MTU)
                    .bytes()
                    .map_or(0, u32::from_ne_bytes),
                is_bridge: link
                    .get(libc::IFLA_LINKINFO)
                    .get(libc::IFLA_INFO_KIND)
                    .text()
                    == "bridge",
            }
        }))
    }

    pub fn count_ports(&self, bridge: u32) -> io::Result<usize> {
        let ports = link(0, vec![LinkAttribute::Controller(bridge)]);
        Ok(self.0.request(Message::GetLink(ports), NLM_F_DUMP)?.len())
    }

    pub(super) fn list_addresses(&self) -> io::Result<Vec<Answer>> {
        self.0
            .request(Message::GetAddress(AddressMessage::default()), NLM_F_DUMP)
    }

    pub fn addresses(&self) -> io::Result<Vec<Address>> {
        Ok(self
            .list_addresses()?
            .iter()
            .filter_map(Address::of)
            .collect())
    }

    fn paths(&self, mut question: RouteMessage, flags: u16) -> io::Result<Vec<Path>> {
        question.header.address_family = AddressFamily::Inet;
        let answers = self
            .0
            .request(Message::GetRoute(question), flags)?
            .into_iter();
        let paths = answers.filter_map(|answer| match answer.decode()? {
            Message::NewRoute(route) => Some(Path::of(route)),
            _ => None,
        });
        Ok(paths.collect())
    }

    /// Those of IPv4, in every table.
    pub fn routes(&self) -> io::Result<Vec<Path>> {
        self.paths(RouteMessage::default(), NLM_F_DUMP)
    }

    /// The route that a packet to `address` would take, if there is one. None is sent.
    pub fn route_to(&self, address: Ipv4Addr) -> Option<Path> {
        let mut question = RouteMessage::default();
        question.header.destination_prefix_length = 32;
        question.attributes = vec![RouteAttribute::Destination(RouteAddress::Inet(address))];
        self.paths(question, 0).ok()?.pop()
    }
}
