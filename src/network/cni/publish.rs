//! Published ports: their form for portmap, and their reservation on the host.

use std::{
    net::{Ipv4Addr, SocketAddr},
    os::fd::OwnedFd,
};

use rustix::{
    io::Errno,
    net::{self, AddressFamily, SocketFlags, SocketType, sockopt},
};
use serde_json::{Value, json};

use crate::spec::{Failure, Protocol, Publish, Stage};

pub const CAPABILITY: &str = "portMappings";

pub fn mapping(publish: &Publish) -> Value {
    let mut mapping = json!({
        "hostPort": publish.host_port,
        "containerPort": publish.container_port,
        "protocol": publish.protocol,
    });
    if let Some(address) = publish.host_ip {
        mapping["hostIP"] = address.to_string().into();
    }
    mapping
}

/// Holds the host's port. portmap would map a port twice, or take it from a service of the host.
pub fn reserve(publish: &Publish) -> Result<Option<OwnedFd>, Failure> {
    let kind = match publish.protocol {
        Protocol::Tcp => SocketType::STREAM,
        Protocol::Udp => SocketType::DGRAM,
        Protocol::Sctp => return Ok(None),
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
        Ok(Some(socket))
    };
    hold().map_err(|error: Errno| {
        let mut failure = Failure::io(Stage::Isolating, format!("cannot publish {publish}"), error);
        failure.message += " (choose another port or address of the host)";
        failure
    })
}
