//! Carries the datagrams that come to a published port over IPv6, and their answers.

use std::{
    cell::Cell,
    collections::{HashMap, hash_map::Entry},
    io::{self, IoSlice, IoSliceMut},
    net::{Ipv4Addr, SocketAddrV4, SocketAddrV6},
    os::fd::AsRawFd,
    rc::Rc,
    time::Duration,
};

use futures_util::{StreamExt, stream::FuturesUnordered};
use nix::sys::socket::{
    ControlMessage, ControlMessageOwned, MsgFlags, SockaddrIn6, recvmsg, sendmsg, setsockopt,
    sockopt,
};
use rustix::net::{RecvFlags, SendFlags, recv, send};
use tokio::{io::Interest, net::UdpSocket, time::timeout};

use super::proxy::Destination;
use crate::network::bridge::allowance::Permit;

/// A flow ends when it has been silent for this long, or at most twice as long.
const IDLE: Duration = Duration::from_secs(60);
const MAX_BYTES: usize = 1 << 16;

/// What tells one flow from another.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
struct Ends {
    client: SocketAddrV6,
    /// The address of the host that the client has sent to. It takes answers from no other.
    host: [u8; 16],
    container: SocketAddrV4,
}

struct Flow {
    to_container: UdpSocket,
    has_sent: Cell<bool>,
    _permit: Permit,
}

/// A datagram, its sender, and the address that it was sent to.
fn receive(socket: &UdpSocket) -> io::Result<(Vec<u8>, SocketAddrV6, [u8; 16])> {
    let mut buffer = [0; MAX_BYTES];
    let mut parts = [IoSliceMut::new(&mut buffer)];
    let mut control = nix::cmsg_space!(libc::in6_pktinfo);
    let message = recvmsg::<SockaddrIn6>(
        socket.as_raw_fd(),
        &mut parts,
        Some(&mut control),
        MsgFlags::empty(),
    )?;
    let host = message.cmsgs()?.find_map(|control| match control {
        ControlMessageOwned::Ipv6PacketInfo(info) => Some(info.ipi6_addr.s6_addr),
        _ => None,
    });
    let client = message.address.ok_or(io::ErrorKind::InvalidData)?;
    let length = message.bytes;
    Ok((
        buffer[..length].into(),
        client.into(),
        host.unwrap_or_default(),
    ))
}

impl Flow {
    fn open(container: SocketAddrV4, destination: &Destination) -> Option<Self> {
        let _permit = destination.allowance.take()?;
        let socket = std::net::UdpSocket::bind((Ipv4Addr::UNSPECIFIED, 0)).ok()?;
        socket
            .connect(container)
            .and(socket.set_nonblocking(true))
            .ok()?;
        Some(Self {
            to_container: UdpSocket::from_std(socket).ok()?,
            has_sent: false.into(),
            _permit,
        })
    }

    /// One that finds no room is lost, as it would be on its way.
    fn pass_one_answer(&self, socket: &UdpSocket, ends: Ends) -> io::Result<()> {
        let mut buffer = [0; MAX_BYTES];
        let (length, _) = recv(&self.to_container, &mut buffer[..], RecvFlags::empty())?;
        let from = libc::in6_pktinfo {
            ipi6_addr: libc::in6_addr { s6_addr: ends.host },
            ipi6_ifindex: 0,
        };
        let _ = sendmsg(
            socket.as_raw_fd(),
            &[IoSlice::new(&buffer[..length])],
            &[ControlMessage::Ipv6PacketInfo(&from)],
            MsgFlags::empty(),
            Some(&SockaddrIn6::from(ends.client)),
        );
        Ok(())
    }

    /// Until the flow ends.
    async fn pass_answers(self: Rc<Self>, socket: &UdpSocket, ends: Ends) -> Ends {
        loop {
            let answer = self
                .to_container
                .async_io(Interest::READABLE, || self.pass_one_answer(socket, ends));
            if timeout(IDLE, answer).await.is_err() && !self.has_sent.replace(false) {
                return ends;
            }
        }
    }
}

pub fn serve(
    socket: UdpSocket,
    port: u16,
    destination: Rc<Destination>,
) -> io::Result<impl Future<Output = ()>> {
    setsockopt(&socket, sockopt::Ipv6RecvPacketInfo, &true)?;
    Ok(async move {
        let mut flows = HashMap::<Ends, Rc<Flow>>::new();
        let mut answering = FuturesUnordered::new();
        loop {
            let received = tokio::select! {
                received = socket.async_io(Interest::READABLE, || receive(&socket)) => received,
                Some(ended) = answering.next() => {
                    flows.remove(&ended);
                    continue;
                }
            };
            let (Ok((datagram, client, host)), Some(address)) =
                (received, *destination.address.borrow())
            else {
                continue;
            };
            let container = SocketAddrV4::new(address, port);
            let ends = Ends {
                client,
                host,
                container,
            };
            let flow = match flows.entry(ends) {
                Entry::Occupied(known) => known.into_mut(),
                Entry::Vacant(new) => {
                    let Some(flow) = Flow::open(container, &destination).map(Rc::new) else {
                        continue;
                    };
                    answering.push(flow.clone().pass_answers(&socket, ends));
                    new.insert(flow)
                }
            };
            flow.has_sent.set(true);
            let _ = send(&flow.to_container, &datagram, SendFlags::empty());
        }
    })
}
