//! The flows of datagrams that the kernel tracks. A flow keeps the way that its first datagram took
//! for as long as it goes on, whatever has become of the rule or the container.

use std::{
    io,
    net::{IpAddr, SocketAddr},
};

use netlink_packet_core::{DefaultNla, Emitable, NLA_F_NESTED, NLM_F_DUMP, Nla};
use netlink_packet_netfilter::{
    NetfilterHeader, NetfilterMessage, NetfilterMessageInner, NetfilterProtoFamily,
    conntrack::{
        ConntrackAttribute::CtaTupleOrig, ConntrackMessage, IPTuple, ProtoTuple, Protocol, Tuple,
    },
};
use rustix::{io::Errno, net::netlink::NETFILTER};

use super::{Socket, unless};

const IPCTNL_MSG_CT_GET: u8 = 1;
const CTA_TUPLE_ORIG: u16 = 1;
const CTA_FILTER: u16 = 25;
const CTA_FILTER_ORIG_FLAGS: u16 = 1;
/// The parts of a tuple that the kernel is to compare.
const BY_SOURCE: u32 = 1;
const BY_PROTOCOL: u32 = 1 << 3;
const BY_DESTINATION_PORT: u32 = 1 << 5;

fn nested(kind: u16, parts: &[impl Nla]) -> DefaultNla {
    let mut value = vec![0; parts.buffer_len()];
    parts.emit(&mut value);
    DefaultNla::new(kind | NLA_F_NESTED, value)
}

/// The source, and the destination with its port.
fn ends(tuple: &[Tuple]) -> Option<(IpAddr, SocketAddr)> {
    let [Tuple::Ip(addresses), Tuple::Proto(ports), ..] = tuple else {
        return None;
    };
    match (&addresses[..], &ports[..]) {
        (
            [
                IPTuple::SourceAddress(from),
                IPTuple::DestinationAddress(to),
            ],
            [
                ProtoTuple::Protocol(Protocol::Udp),
                _,
                ProtoTuple::DestinationPort(port),
            ],
        ) => Some((*from, SocketAddr::new(*to, *port))),
        _ => None,
    }
}

/// The kernel lists the flows that agree with `like` in the parts `compared`. That only saves time.
fn forget(
    family: NetfilterProtoFamily,
    (like, compared): (Vec<Tuple>, u32),
    is_meant: impl Fn(IpAddr, SocketAddr) -> bool,
) -> io::Result<()> {
    let socket = Socket::open(Some(NETFILTER))?;
    let message =
        |inner: ConntrackMessage| NetfilterMessage::new(NetfilterHeader::new(family, 0, 0), inner);
    let flags = DefaultNla::new(CTA_FILTER_ORIG_FLAGS, compared.to_ne_bytes().into());
    // The crate's own request has no filter.
    let list = ConntrackMessage::Other {
        message_type: IPCTNL_MSG_CT_GET,
        attributes: vec![nested(CTA_TUPLE_ORIG, &like), nested(CTA_FILTER, &[flags])],
    };
    for flow in socket.request(message(list), NLM_F_DUMP)? {
        let flow = flow.decode::<NetfilterMessage>().map(|flow| flow.inner);
        if let Some(NetfilterMessageInner::Conntrack(ConntrackMessage::New(parts))) = flow
            && let Some(CtaTupleOrig(tuple)) = parts.into_iter().next()
            && ends(&tuple).is_some_and(|(from, to)| is_meant(from, to))
        {
            let delete = ConntrackMessage::Delete(vec![CtaTupleOrig(tuple)]);
            unless(Errno::NOENT, socket.request(message(delete), 0))?;
        }
    }
    Ok(())
}

fn udp(port: Option<u16>) -> Tuple {
    let protocol = [ProtoTuple::Protocol(Protocol::Udp)].into_iter();
    Tuple::Proto(
        protocol
            .chain(port.map(ProtoTuple::DestinationPort))
            .collect(),
    )
}

/// Ends the flows that `source` has begun.
pub fn forget_from(source: IpAddr) -> io::Result<()> {
    let is_meant = |from: IpAddr, _: SocketAddr| from == source;
    // Some kernels compare IPv6 addresses the wrong way round.
    if source.is_ipv6() {
        return forget(
            NetfilterProtoFamily::IPv6,
            (vec![udp(None)], BY_PROTOCOL),
            is_meant,
        );
    }
    let like = vec![Tuple::Ip(vec![IPTuple::SourceAddress(source)]), udp(None)];
    forget(
        NetfilterProtoFamily::IPv4,
        (like, BY_SOURCE | BY_PROTOCOL),
        is_meant,
    )
}

/// Ends the flows over IPv4 whose first destination `is_meant`. `only_port` is theirs, if they have but one.
pub fn forget_to(only_port: Option<u16>, is_meant: impl Fn(SocketAddr) -> bool) -> io::Result<()> {
    let compared = BY_PROTOCOL | only_port.map_or(0, |_| BY_DESTINATION_PORT);
    forget(
        NetfilterProtoFamily::IPv4,
        (vec![udp(only_port)], compared),
        |_, to| is_meant(to),
    )
}
