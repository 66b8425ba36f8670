//! Published ports. The kernel leads IPv4 to the container by NAT. The engine carries what reaches the
//! host's own socket, which is IPv6.

mod datagrams;
mod entries;
mod proxy;

pub use self::{
    entries::{Entries, UNPUBLISHED, remove_strays},
    proxy::Proxy,
};
