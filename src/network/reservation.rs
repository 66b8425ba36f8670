//! Holds a port of the host while it is published. A NAT rule alone would map a port twice, or take
//! it from a service of the host.

use std::{
    net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr},
    os::fd::OwnedFd,
    path::Path,
    sync::LazyLock,
};

use rustix::{
    io::Errno,
    net::{self, AddressFamily, SocketFlags, SocketType, sockopt},
};

use crate::spec::{Failure, Protocol, Publish, Stage};

const BACKLOG: i32 = 1024;

/// Whether the kernel has it.
pub fn has_ipv6() -> bool {
    static HAS: LazyLock<bool> = LazyLock::new(|| Path::new("/proc/sys/net/ipv6").exists());
    *HAS
}

/// Also gives `publish` with the port that the kernel has chosen in place of 0, or the first free one of its range. A socket that `is_served`
/// gets connections, and stands for IPv6 too unless `publish` has an address.
pub fn reserve(publish: &Publish, is_served: bool) -> Result<(Option<OwnedFd>, Publish), Failure> {
    let kind = match publish.protocol {
        Protocol::Tcp => SocketType::STREAM,
        Protocol::Udp => SocketType::DGRAM,
        Protocol::Sctp if !publish.has_port_to_choose() => return Ok((None, *publish)),
        // A number that is free for TCP is as good as any.
        Protocol::Sctp => SocketType::STREAM,
    };
    let address: IpAddr = match publish.host_ip {
        Some(given) => given,
        None if is_served && has_ipv6() => Ipv6Addr::UNSPECIFIED.into(),
        None => Ipv4Addr::UNSPECIFIED.into(),
    };
    let family = match address.is_ipv4() {
        true => AddressFamily::INET,
        false => AddressFamily::INET6,
    };
    let hold = |port| {
        let socket = net::socket_with(
            family,
            kind,
            SocketFlags::CLOEXEC | SocketFlags::NONBLOCK,
            None,
        )?;
        if address.is_ipv6() {
            sockopt::set_ipv6_v6only(&socket, publish.host_ip.is_some())?;
        }
        // A connection in TIME_WAIT is no conflict. Listening makes the port exclusive again.
        sockopt::set_socket_reuseaddr(&socket, kind == SocketType::STREAM)?;
        net::bind(&socket, &SocketAddr::new(address, port))?;
        if kind == SocketType::STREAM {
            net::listen(&socket, if is_served { BACKLOG } else { 0 })?;
        }
        let host_port = SocketAddr::try_from(net::getsockname(&socket)?)?.port();
        Ok((
            Some(socket),
            Publish {
                host_port,
                last_host_port: None,
                ..*publish
            },
        ))
    };
    let last = publish.last_host_port.unwrap_or(publish.host_port);
    let mut earlier = (publish.host_port..last).map(hold);
    let held = earlier.find(|held| !matches!(held, Err(Errno::ADDRINUSE)));
    held.unwrap_or_else(|| hold(last)).map_err(|error: Errno| {
        Failure::io(Stage::Isolating, format!("cannot publish {publish}"), error)
            .with_remedy("choose another port or address of the host")
    })
}
