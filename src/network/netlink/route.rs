//! Changes the links, addresses and routes of one network namespace.

use std::{
    io,
    net::{IpAddr, Ipv4Addr},
    os::fd::{AsFd, AsRawFd},
};

use ipnet::{Ipv4Net, Ipv6Net};
use netlink_packet_core::{NLM_F_CREATE, NLM_F_EXCL, NLM_F_REPLACE};
use netlink_packet_route::{
    AddressFamily, RouteNetlinkMessage as Message,
    address::{AddressAttribute, AddressHeaderFlags, AddressMessage, AddressScope},
    link::{
        InfoBridgePort, InfoData, InfoKind, InfoPortData, InfoPortKind, InfoVeth, LinkAttribute,
        LinkFlags, LinkInfo, LinkMessage,
    },
    neighbour::{
        NeighbourAddress, NeighbourAttribute, NeighbourFlags, NeighbourMessage, NeighbourState,
    },
    route::{RouteAddress, RouteAttribute, RouteHeader, RouteMessage, RouteProtocol, RouteType},
};
use rustix::io::Errno;

use super::{Socket, unless};

pub struct Route(pub(super) Socket);

pub(super) fn link(index: u32, attributes: Vec<LinkAttribute>) -> LinkMessage {
    let mut link = LinkMessage::default();
    (link.header.index, link.attributes) = (index, attributes);
    link
}

fn raised(index: u32, attributes: Vec<LinkAttribute>) -> LinkMessage {
    let mut link = link(index, attributes);
    link.header.flags = LinkFlags::Up;
    link.header.change_mask = LinkFlags::Up;
    link
}

fn port_setting(setting: InfoBridgePort) -> LinkAttribute {
    LinkAttribute::LinkInfo(vec![
        LinkInfo::PortKind(InfoPortKind::Bridge),
        LinkInfo::PortData(InfoPortData::BridgePort(vec![setting])),
    ])
}

impl Route {
    /// For the namespace of the calling thread.
    pub fn open() -> io::Result<Self> {
        Socket::open(None).map(Self)
    }

    fn change(&self, message: Message, flags: u16) -> io::Result<()> {
        self.0.request(message, flags).map(drop)
    }

    /// Without an address of its own, a bridge changes its address as ports come and go.
    pub fn add_bridge(&self, name: &str, mac: [u8; 6]) -> io::Result<()> {
        let kind = LinkAttribute::LinkInfo(vec![LinkInfo::Kind(InfoKind::Bridge)]);
        let attributes = vec![
            LinkAttribute::IfName(name.into()),
            LinkAttribute::Address(mac.into()),
            kind,
        ];
        self.change(
            Message::NewLink(link(0, attributes)),
            NLM_F_CREATE | NLM_F_EXCL,
        )
    }

    /// A port `name` of `bridge`, whose other end is `peer` in `namespace`. Both are down.
    pub fn add_veth(
        &self,
        name: &str,
        bridge: u32,
        peer: &str,
        mac: [u8; 6],
        mtu: u32,
        namespace: impl AsFd,
    ) -> io::Result<()> {
        // The default is a pair of queues for each core, all with entries in sysfs.
        let end = |name: &str, more: [LinkAttribute; 2]| {
            let own = [
                LinkAttribute::IfName(name.into()),
                LinkAttribute::Mtu(mtu),
                LinkAttribute::NumTxQueues(1),
                LinkAttribute::NumRxQueues(1),
            ];
            link(0, own.into_iter().chain(more).collect())
        };
        let peer = end(
            peer,
            [
                LinkAttribute::Address(mac.into()),
                LinkAttribute::NetNsFd(namespace.as_fd().as_raw_fd()),
            ],
        );
        let info = vec![
            LinkInfo::Kind(InfoKind::Veth),
            LinkInfo::Data(InfoData::Veth(InfoVeth::Peer(peer))),
        ];
        let port = end(
            name,
            [
                LinkAttribute::Controller(bridge),
                LinkAttribute::LinkInfo(info),
            ],
        );
        self.change(Message::NewLink(port), NLM_F_CREATE | NLM_F_EXCL)
    }

    /// Raises the port of a bridge, and sets its alias. With `hairpin`, the bridge may send a frame back
    /// through the port that it came from.
    pub fn set_port(&self, port: u32, alias: &str, hairpin: bool) -> io::Result<()> {
        let attributes = vec![
            LinkAttribute::IfAlias(alias.into()),
            port_setting(InfoBridgePort::HairpinMode(hairpin)),
        ];
        self.change(Message::NewLink(raised(port, attributes)), 0)
    }

    /// A bridge passes no frame between two such ports.
    pub fn isolate_port(&self, port: u32) -> io::Result<()> {
        let isolated = port_setting(InfoBridgePort::Isolated(true));
        self.change(Message::NewLink(link(port, vec![isolated])), 0)
    }

    pub fn raise(&self, index: u32) -> io::Result<()> {
        self.change(Message::SetLink(raised(index, Vec::new())), 0)
    }

    /// Gone means done.
    pub fn remove_link(&self, name: &str) -> io::Result<()> {
        let named = link(0, vec![LinkAttribute::IfName(name.into())]);
        unless(Errno::NODEV, self.change(Message::DelLink(named), 0)).map(drop)
    }

    pub fn add_address(&self, index: u32, address: Ipv4Net) -> io::Result<()> {
        let mut message = AddressMessage::default();
        message.header.family = AddressFamily::Inet;
        message.header.prefix_len = address.prefix_len();
        message.attributes = vec![
            AddressAttribute::Local(address.addr().into()),
            AddressAttribute::Broadcast(address.broadcast()),
        ];
        self.put_address(index, message)
    }

    fn put_address(&self, index: u32, mut address: AddressMessage) -> io::Result<()> {
        address.header.index = index;
        self.change(Message::NewAddress(address), NLM_F_CREATE | NLM_F_REPLACE)
    }

    /// It is usable at once, with no search for a duplicate.
    pub fn add_address6(&self, index: u32, address: Ipv6Net) -> io::Result<()> {
        let mut message = AddressMessage::default();
        message.header.family = AddressFamily::Inet6;
        message.header.prefix_len = address.prefix_len();
        message.header.flags = AddressHeaderFlags::Nodad;
        message.attributes = vec![AddressAttribute::Local(address.addr().into())];
        self.put_address(index, message)
    }

    /// An entry of the ARP table that does not count towards its limit, which all namespaces share. ARP
    /// goes on to correct one that is not `permanent`.
    pub fn add_neighbour(
        &self,
        index: u32,
        address: Ipv4Addr,
        mac: [u8; 6],
        permanent: bool,
    ) -> io::Result<()> {
        let mut message = NeighbourMessage::default();
        message.header.family = AddressFamily::Inet;
        message.header.ifindex = index;
        (message.header.state, message.header.flags) = match permanent {
            true => (NeighbourState::Permanent, NeighbourFlags::empty()),
            false => (NeighbourState::Stale, NeighbourFlags::ExtLearned),
        };
        message.attributes = vec![
            NeighbourAttribute::Destination(NeighbourAddress::Inet(address)),
            NeighbourAttribute::LinkLayerAddress(mac.into()),
        ];
        self.change(Message::NewNeighbour(message), NLM_F_CREATE | NLM_F_REPLACE)
    }

    pub fn set_gateway(&self, gateway: IpAddr) -> io::Result<()> {
        let mut route = RouteMessage::default();
        route.header.address_family = if gateway.is_ipv4() {
            AddressFamily::Inet
        } else {
            AddressFamily::Inet6
        };
        route.header.table = RouteHeader::RT_TABLE_MAIN;
        (route.header.protocol, route.header.kind) = (RouteProtocol::Boot, RouteType::Unicast);
        route.attributes = vec![RouteAttribute::Gateway(RouteAddress::from(gateway))];
        self.change(Message::NewRoute(route), NLM_F_CREATE | NLM_F_REPLACE)
    }

    /// Moves a link with its lasting addresses into `namespace`, which `there` is open in, and
    /// raises it as `new_name`.
    pub fn move_link(
        &self,
        name: &str,
        namespace: impl AsFd,
        there: &Self,
        new_name: &str,
    ) -> io::Result<()> {
        let index = self.index(name)?;
        let addresses =
            self.list_addresses()?
                .into_iter()
                .filter_map(|answer| match answer.decode()? {
                    Message::NewAddress(address) => Some(address),
                    _ => None,
                });
        let lasting = addresses.filter(|address| {
            let header = &address.header;
            header.index == index
                && header.scope == AddressScope::Universe
                && header.flags.contains(AddressHeaderFlags::Permanent)
        });
        let mut moved = link(
            index,
            vec![
                LinkAttribute::NetNsFd(namespace.as_fd().as_raw_fd()),
                LinkAttribute::IfName(new_name.into()),
            ],
        );
        moved.header.change_mask = LinkFlags::Up;
        self.change(Message::SetLink(moved), 0)?;
        let index = there.index(new_name)?;
        for mut address in lasting {
            use AddressAttribute::{Address, Broadcast, Local};
            address
                .attributes
                .retain(|attribute| matches!(attribute, Address(_) | Local(_) | Broadcast(_)));
            there.put_address(index, address)?;
        }
        there.raise(index)
    }
}
