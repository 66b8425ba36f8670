//! Finds out whether the kernel has all that a bridge network needs.

use std::net::Ipv4Addr;

use super::{
    error::{Result, cannot},
    firewall,
    segment::{Kind, Segment, open_route},
};
use crate::{
    network::{Netns, Subnet},
    spec::{Failure, Mac},
    sys::net,
};

/// Makes a bridge with a link and its rules, in a namespace that goes at once. It blocks.
pub fn probe_bridges() -> std::result::Result<(), Failure> {
    let inside = || -> Result<()> {
        net::enter_new_namespace().map_err(cannot("create a network namespace"))?;
        let subnet = Subnet::around(Ipv4Addr::new(10, 0, 0, 0), 24);
        let segment = Segment {
            kind: Kind::Created,
            subnet,
            gateway: subnet.first_host(),
            ipv6: None,
        };
        let route = open_route()?;
        let name = segment.bridge();
        let mac = Mac::of(segment.gateway).0;
        let bridge = route
            .add_bridge(&name, mac)
            .and_then(|()| route.index(&name))
            .map_err(cannot("make a bridge"))?;
        let own = Netns::current().map_err(cannot("open a network namespace"))?;
        route
            .add_veth("near", bridge, "far", mac, own.fd())
            .map_err(cannot("make a veth pair"))?;
        firewall::ensure(&segment, subnet).map_err(cannot("add nftables rules"))
    };
    let thread = std::thread::Builder::new()
        .spawn(inside)
        .map_err(cannot("start a thread"))?;
    Ok(thread
        .join()
        .unwrap_or_else(|panic| std::panic::resume_unwind(panic))?)
}
