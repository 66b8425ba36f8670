//! The subnets of bridge networks. Each has room for a gateway and a container.

use std::{
    fmt,
    net::{Ipv4Addr, Ipv6Addr},
    ops::Deref,
    str::FromStr,
};

use ipnet::{Ipv4Net, Ipv6Net};
use serde::{Deserialize, Serialize};

#[derive(Debug, thiserror::Error)]
#[error("{text:?} is not {expected}")]
pub struct BadSubnet {
    text: String,
    expected: &'static str,
}

/// Declares a network of `ipnet` whose host bits are zero, and whose text must have one of `$prefixes`.
macro_rules! subnet {
    ($name:ident, $net:ty, $address:ty, $prefixes:expr, $expected:literal) => {
        #[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
        #[serde(try_from = "String")]
        pub struct $name($net);

        impl $name {
            /// The subnet that has `address` in it. `prefix` is no longer than the address.
            pub(super) fn around(address: $address, prefix: u8) -> Self {
                Self(<$net>::new_assert(address, prefix).trunc())
            }

            pub fn prefix(self) -> u8 {
                self.prefix_len()
            }

            pub fn first_host(self) -> $address {
                (self.network().to_bits() + 1).into()
            }

            pub(super) fn overlaps(self, other: Self) -> bool {
                self.contains(&other.0) || other.contains(&self.0)
            }
        }

        impl Deref for $name {
            type Target = $net;

            fn deref(&self) -> &$net {
                &self.0
            }
        }

        impl FromStr for $name {
            type Err = BadSubnet;

            fn from_str(text: &str) -> Result<Self, BadSubnet> {
                match text.trim().parse::<$net>() {
                    Ok(net) if $prefixes.contains(&net.prefix_len()) => Ok(Self(net.trunc())),
                    _ => Err(BadSubnet {
                        text: text.into(),
                        expected: $expected,
                    }),
                }
            }
        }

        impl TryFrom<String> for $name {
            type Error = BadSubnet;

            fn try_from(text: String) -> Result<Self, BadSubnet> {
                text.parse()
            }
        }

        impl fmt::Display for $name {
            fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
                self.0.fmt(f)
            }
        }
    };
}

subnet!(
    Subnet,
    Ipv4Net,
    Ipv4Addr,
    8..=30,
    "an IPv4 subnet from /8 to /30, such as 10.87.0.0/16"
);
subnet!(
    Subnet6,
    Ipv6Net,
    Ipv6Addr,
    8..=126,
    "an IPv6 subnet from /8 to /126, such as fd00:5::/64"
);

impl Subnet {
    pub(super) fn has_host(self, address: Ipv4Addr) -> bool {
        self.network() < address && address < self.broadcast()
    }

    /// Cut into subnets of `prefix`, unless it is smaller than one.
    pub(super) fn parts(self, prefix: u8) -> impl Iterator<Item = Self> {
        self.subnets(prefix.max(self.prefix()))
            .into_iter()
            .flatten()
            .map(Self)
    }
}

impl Subnet6 {
    /// A random /64 of those that are never routed on the internet.
    pub fn unique_local() -> Self {
        Self::around((0xfd << 120 | fastrand::u128(..) >> 8).into(), 64)
    }

    pub fn has_host(self, address: Ipv6Addr) -> bool {
        self.contains(&address) && address != self.network()
    }
}
