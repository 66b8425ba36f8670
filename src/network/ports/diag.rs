//! Asks the kernel, through sock_diag, which sockets of this network namespace are listening.

use std::{fs, io, ops::RangeInclusive, os::fd::OwnedFd};

use netlink_packet_core::{
    NLM_F_DUMP, NLM_F_REQUEST, NetlinkHeader, NetlinkMessage, NetlinkPayload, Nla as _,
};
use netlink_packet_sock_diag::{
    SockDiagMessage,
    constants::{AF_INET, AF_INET6, IPPROTO_TCP, IPPROTO_UDP},
    inet::{ExtensionFlags, InetRequest, InetResponse, SocketId, StateFlags},
};
use rustix::net::{self, AddressFamily, RecvFlags, SendFlags, SocketFlags, SocketType, netlink};

use crate::spec::Protocol;

const INET_DIAG_CGROUP_ID: u16 = 21;
/// The kernel sends at most this much at once.
const DATAGRAM_BYTES: usize = 32 << 10;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Listener {
    pub inode: u32,
    pub port: u16,
    pub protocol: Protocol,
    /// The v2 cgroup in which the socket was made.
    pub cgroup: Option<u64>,
}

/// TCP listeners, and UDP sockets that are bound outside the ephemeral range: inside it, a server
/// cannot be told from a client. It blocks.
pub fn listeners() -> io::Result<Vec<Listener>> {
    let family = AddressFamily::NETLINK;
    let protocol = Some(netlink::SOCK_DIAG);
    let socket = net::socket_with(family, SocketType::DGRAM, SocketFlags::CLOEXEC, protocol)?;
    let mut found = Vec::new();
    for family in [AF_INET, AF_INET6] {
        for protocol in [Protocol::Tcp, Protocol::Udp] {
            match dump(&socket, family, protocol, &mut found) {
                // This kernel has no IPv6.
                Err(error) if family == AF_INET6 && error.kind() == io::ErrorKind::NotFound => {}
                dumped => dumped?,
            }
        }
    }
    let ephemeral = ephemeral_range()?;
    found.retain(|listener| {
        listener.protocol == Protocol::Tcp || !ephemeral.contains(&listener.port)
    });
    Ok(found)
}

fn ephemeral_range() -> io::Result<RangeInclusive<u16>> {
    let text = fs::read_to_string("/proc/sys/net/ipv4/ip_local_port_range")?;
    let mut ends = text.split_whitespace().filter_map(|end| end.parse().ok());
    let (first, last) = ends
        .next()
        .zip(ends.next())
        .ok_or(io::ErrorKind::InvalidData)?;
    Ok(first..=last)
}

fn request(family: u8, protocol: Protocol) -> Vec<u8> {
    let (protocol, states) = match protocol {
        Protocol::Tcp => (IPPROTO_TCP, StateFlags::LISTEN),
        _ => (IPPROTO_UDP, StateFlags::all()),
    };
    let request = SockDiagMessage::InetRequest(InetRequest {
        family,
        protocol,
        extensions: ExtensionFlags::empty(),
        states,
        socket_id: SocketId::new_v4(),
    });
    let mut header = NetlinkHeader::default();
    header.flags = NLM_F_REQUEST | NLM_F_DUMP;
    let mut message = NetlinkMessage::new(header, request.into());
    message.finalize();
    let mut bytes = vec![0; message.buffer_len()];
    message.serialize(&mut bytes);
    bytes
}

fn dump(
    socket: &OwnedFd,
    family: u8,
    protocol: Protocol,
    found: &mut Vec<Listener>,
) -> io::Result<()> {
    net::send(socket, &request(family, protocol), SendFlags::empty())?;
    let mut buffer = vec![0; DATAGRAM_BYTES];
    loop {
        let (length, _) = net::recv(socket, &mut buffer[..], RecvFlags::empty())?;
        let mut rest = &buffer[..length];
        while !rest.is_empty() {
            let message = NetlinkMessage::deserialize(rest).map_err(io::Error::other)?;
            let length = (message.header.length as usize).next_multiple_of(4);
            rest = rest.get(length..).unwrap_or_default();
            match message.payload {
                NetlinkPayload::InnerMessage(SockDiagMessage::InetResponse(response)) => {
                    found.push(listener(&response, protocol));
                }
                NetlinkPayload::Done(done) if done.code == 0 => return Ok(()),
                NetlinkPayload::Done(done) => return Err(io::Error::from_raw_os_error(-done.code)),
                NetlinkPayload::Error(error) => return Err(error.to_io()),
                _ => {}
            }
        }
    }
}

fn listener(response: &InetResponse, protocol: Protocol) -> Listener {
    let mut attributes = response.nlas.iter();
    let cgroup = attributes
        .find(|attribute| attribute.kind() == INET_DIAG_CGROUP_ID && attribute.value_len() == 8);
    Listener {
        inode: response.header.inode,
        port: response.header.socket_id.source_port,
        protocol,
        cgroup: cgroup.map(|attribute| {
            let mut id = [0; 8];
            attribute.emit_value(&mut id);
            u64::from_ne_bytes(id)
        }),
    }
}
