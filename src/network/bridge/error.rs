//! What can go wrong with a bridge network.

use std::{io, net::IpAddr};

use ipnet::IpNet;

use super::MTUS;
use crate::spec::{Failure, Name, Publish, Stage, cause};

#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error("network {0} not found")]
    Unknown(Name),
    #[error("network with name {0} already exists")]
    Exists(Name),
    #[error("network {0} has active endpoints (disconnect or stop its containers first)")]
    InUse(Name),
    #[error("{0} overlaps with {1}, which this host uses (choose another subnet)")]
    Overlap(IpNet, IpNet),
    #[error("{0:?} is not an IPv4 subnet such as 10.87.0.0/16")]
    NotASubnet(String),
    #[error("the subnet {0} is not from /8 to /{most}", most = .0.max_prefix_len() - 2)]
    Size(IpNet),
    #[error("the MTU {0} is not from {least} to {most}", least = MTUS.start(), most = MTUS.end())]
    Mtu(u32),
    #[error("{0} is not an address for a host of {1}")]
    Outside(IpAddr, IpNet),
    #[error("the address {0} is already in use")]
    AddressTaken(IpAddr),
    #[error("network {0} has no IPv6 (create one with --ipv6)")]
    NoIpv6(Name),
    #[error("a fixed address needs a created network (see sortie network create)")]
    FixedOnDefault,
    #[error("no address is free in {0} (use a larger subnet)")]
    Full(IpNet),
    #[error("no subnet is free in {0} (remove a network, or set --network-pool or a subnet)")]
    NoSubnet(String),
    #[error("cannot publish {0}: port is already allocated (choose another port of the host)")]
    PortTaken(Publish),
    #[error(
        "cannot publish {0}: SCTP is published only on IPv4 (give such an address of the host)"
    )]
    SctpOnIpv6(Publish),
    #[error("cannot {}: {}", .0, cause(.1))]
    Io(&'static str, io::Error),
}

pub type Result<T> = std::result::Result<T, Error>;

/// For `map_err`. `what` completes "cannot ...".
pub fn cannot<E: Into<io::Error>>(what: &'static str) -> impl Fn(E) -> Error + Copy {
    move |error| Error::Io(what, error.into())
}

impl From<Error> for Failure {
    fn from(error: Error) -> Self {
        match error {
            Error::Io(what, error) => Stage::Isolating.cannot(what)(error),
            other => Self::new(Stage::Isolating, other.to_string()),
        }
    }
}
