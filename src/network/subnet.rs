//! Ranges of IPv4 addresses.

use std::{fmt, net::Ipv4Addr, str::FromStr};

use serde::{Deserialize, Serialize};

/// An IPv4 network with room for a gateway and a container.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(try_from = "String", into = "String")]
pub struct Subnet {
    pub(super) address: Ipv4Addr,
    pub(super) prefix: u8,
}

impl Subnet {
    /// The one that has `address` in it.
    pub(super) fn around(address: Ipv4Addr, prefix: u8) -> Self {
        let address = Ipv4Addr::from_bits(
            address.to_bits() & u32::MAX.unbounded_shl(32u32.saturating_sub(prefix.into())),
        );
        Self { address, prefix }
    }

    fn last(self) -> u32 {
        self.address.to_bits() | u32::MAX.unbounded_shr(self.prefix.into())
    }

    pub fn first_host(self) -> Ipv4Addr {
        Ipv4Addr::from_bits(self.address.to_bits() + 1)
    }

    /// All its addresses but the first and the last.
    pub(super) fn hosts(self) -> impl Iterator<Item = Ipv4Addr> {
        (self.first_host().to_bits()..self.last()).map(Ipv4Addr::from_bits)
    }

    pub(super) fn has_host(self, address: Ipv4Addr) -> bool {
        (self.first_host().to_bits()..self.last()).contains(&address.to_bits())
    }

    pub(super) fn overlaps(self, other: Self) -> bool {
        let prefix = self.prefix.min(other.prefix);
        Self::around(self.address, prefix) == Self::around(other.address, prefix)
    }

    /// Cut into subnets of `prefix`, unless it is smaller than one.
    pub(super) fn parts(self, prefix: u8) -> impl Iterator<Item = Self> {
        let prefix = prefix.max(self.prefix);
        let starts = (self.address.to_bits()..=self.last()).step_by(1 << (32 - prefix));
        starts.map(move |start| Self {
            address: start.into(),
            prefix,
        })
    }
}

#[derive(Debug, thiserror::Error)]
#[error("{0:?} is not an IPv4 subnet from /8 to /30, such as 10.87.0.0/16")]
pub struct BadSubnet(String);

impl FromStr for Subnet {
    type Err = BadSubnet;

    fn from_str(text: &str) -> Result<Self, BadSubnet> {
        let parse = || {
            let (address, prefix) = text.trim().split_once('/')?;
            let prefix = prefix.parse().ok().filter(|bits| (8..=30).contains(bits))?;
            Some(Self::around(address.parse().ok()?, prefix))
        };
        parse().ok_or_else(|| BadSubnet(text.into()))
    }
}

impl TryFrom<String> for Subnet {
    type Error = BadSubnet;

    fn try_from(text: String) -> Result<Self, BadSubnet> {
        text.parse()
    }
}

impl From<Subnet> for String {
    fn from(subnet: Subnet) -> Self {
        subnet.to_string()
    }
}

impl fmt::Display for Subnet {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        write!(f, "{}/{}", self.address, self.prefix)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_parts_of_a_subnet_lie_in_it_and_apart() {
        let mut random = fastrand::Rng::with_seed(1);
        for _ in 0..200 {
            let whole = Subnet::around(random.u32(..).into(), random.u8(16..=30));
            assert_eq!(whole.to_string().parse::<Subnet>().unwrap(), whole);
            let parts = Vec::from_iter(whole.parts(22));
            assert!(parts.windows(2).all(|pair| !pair[0].overlaps(pair[1])));
            assert!(
                parts
                    .iter()
                    .all(|it| it.overlaps(whole) && whole.has_host(it.first_host()))
            );
            let addresses: usize = parts.iter().map(|it| it.hosts().count() + 2).sum();
            assert_eq!(addresses, 1 << (32 - whole.prefix));
        }
    }
}
