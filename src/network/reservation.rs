//! Holds a port of the host while it is published. A NAT rule alone would map a port twice, or take
//! it from a service of the host.

use std::{
    net::{Ipv4Addr, SocketAddr},
    os::fd::OwnedFd,
};

use rustix::{
    io::Errno,
    net::{self, AddressFamily, SocketFlags, SocketType, sockopt},
};

use crate::spec::{Failure, Protocol, Publish, Stage};

/// Also gives `publish` with the port that the kernel has chosen in place of 0.
pub fn reserve(publish: &Publish) -> Result<(Option<OwnedFd>, Publish), Failure> {
    let kind = match publish.protocol {
        Protocol::Tcp => SocketType::STREAM,
        Protocol::Udp => SocketType::DGRAM,
        Protocol::Sctp if publish.host_port != 0 => return Ok((None, *publish)),
        // A number that is free for TCP is as good as any.
        Protocol::Sctp => SocketType::STREAM,
    };
    let address = publish.host_ip.unwrap_or(Ipv4Addr::UNSPECIFIED.into());
    let family = match address.is_ipv4() {
        true => AddressFamily::INET,
        false => AddressFamily::INET6,
    };
    let hold = || {
        let socket = net::socket_with(family, kind, SocketFlags::CLOEXEC, None)?;
        if address.is_ipv6() {
            sockopt::set_ipv6_v6only(&socket, true)?;
        }
        // A connection in TIME_WAIT is no conflict. Listening makes the port exclusive again.
        sockopt::set_socket_reuseaddr(&socket, kind == SocketType::STREAM)?;
        net::bind(&socket, &SocketAddr::new(address, publish.host_port))?;
        if kind == SocketType::STREAM {
            net::listen(&socket, 0)?;
        }
        let host_port = SocketAddr::try_from(net::getsockname(&socket)?)?.port();
        Ok((
            Some(socket),
            Publish {
                host_port,
                ..*publish
            },
        ))
    };
    hold().map_err(|error: Errno| {
        Failure::io(Stage::Isolating, format!("cannot publish {publish}"), error)
            .with_remedy("choose another port or address of the host")
    })
}
