//! Tells when a program other than sortie has changed the host's nftables rules or IPv4 addresses.

use std::{io, net, os::fd::OwnedFd};

use rustix::{
    io::Errno,
    net::{
        Protocol, RecvFlags, bind,
        netlink::{NETFILTER, SocketAddrNetlink},
        recv,
    },
};
use socket2::{SockFilter, SockRef};
use tokio::{io::Interest, net::UdpSocket};

use super::{OWN_SEQUENCE, Socket};

/// The last announcement of every transaction.
const NEW_GENERATION: u16 = (libc::NFNL_SUBSYS_NFTABLES << 8 | libc::NFT_MSG_NEWGEN) as u16;

/// It can be made on any thread.
pub struct Subscription(OwnedFd);

/// The kernel queues an announcement before the program that made the change goes on. The socket is
/// no UDP socket, but tokio waits for any datagram in the same way.
pub struct Changes(UdpSocket);

/// Lets only the announcements of one `kind` through, and none that sortie has caused.
fn subscribe(protocol: Option<Protocol>, group: u32, kind: u16) -> io::Result<Subscription> {
    use libc::{BPF_ABS, BPF_H, BPF_JEQ, BPF_JMP, BPF_LD, BPF_RET, BPF_W};
    let step =
        |code: u32, if_equal, if_not, value| SockFilter::new(code as u16, if_equal, if_not, value);
    // A filter loads in big-endian order.
    let filter = [
        step(BPF_LD | BPF_H | BPF_ABS, 0, 0, 4),
        step(BPF_JMP | BPF_JEQ, 0, 3, kind.to_be().into()),
        step(BPF_LD | BPF_W | BPF_ABS, 0, 0, 8),
        step(BPF_JMP | BPF_JEQ, 1, 0, OWN_SEQUENCE.to_be()),
        step(BPF_RET, 0, 0, u32::MAX),
        step(BPF_RET, 0, 0, 0),
    ];
    let Socket(socket) = Socket::open(protocol)?;
    SockRef::from(&socket).attach_filter(&filter)?;
    SockRef::from(&socket).set_nonblocking(true)?;
    bind(&socket, &SocketAddrNetlink::new(0, 1 << (group - 1)))?;
    Ok(Subscription(socket))
}

impl Subscription {
    /// On the thread that is to wait for changes.
    pub fn listen(self) -> io::Result<Changes> {
        UdpSocket::from_std(net::UdpSocket::from(self.0)).map(Changes)
    }
}

impl Changes {
    pub fn of_rules() -> io::Result<Subscription> {
        subscribe(
            Some(NETFILTER),
            libc::NFNLGRP_NFTABLES as u32,
            NEW_GENERATION,
        )
    }

    pub fn of_addresses() -> io::Result<Subscription> {
        subscribe(None, libc::RTNLGRP_IPV4_IFADDR, libc::RTM_NEWADDR)
    }

    /// Whether there has been one since the last call. It does not wait.
    pub fn take(&self) -> bool {
        let next = || recv(&self.0, &mut [0u8; 1][..], RecvFlags::DONTWAIT).map(drop);
        let is_change =
            |received: &Result<(), Errno>| matches!(*received, Ok(()) | Err(Errno::NOBUFS));
        std::iter::repeat_with(next).take_while(is_change).count() > 0
    }

    /// Waits for one, and takes it.
    pub async fn next(&self) {
        let taken = || {
            self.take()
                .then_some(())
                .ok_or(io::ErrorKind::WouldBlock.into())
        };
        let _ = self.0.async_io(Interest::READABLE, taken).await;
    }
}
