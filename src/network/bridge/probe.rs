//! Finds out whether the kernel has all that a bridge network needs, and what on the host is in its way.

use std::net::Ipv4Addr;

use ipnet::Ipv4Net;

use super::{
    Networks,
    claims::Claims,
    error::{Result, cannot},
    host::{firewall, obstacles},
    segment::{Bridge, Kind, Segment, open_route},
    subnet::{Occupied, Picker},
};
use crate::{
    network::{Netns, netlink::nftables::Netfilter},
    spec::{Failure, Mac},
    sys::net,
};

/// Makes a bridge with a link and its rules, in a namespace that goes at once. It blocks.
pub fn probe_bridges() -> std::result::Result<(), Failure> {
    let inside = || -> Result<()> {
        net::enter_new_namespace().map_err(cannot("create a network namespace"))?;
        let segment = Segment {
            kind: Kind::Created,
            ..Segment::block(Ipv4Net::new_assert(Ipv4Addr::new(10, 0, 0, 0), 24))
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
            .add_veth("near", bridge, "far", mac, 1500, own.fd())
            .map_err(cannot("make a veth pair"))?;
        Netfilter::open()
            .and_then(|netfilter| {
                firewall::ensure_shared(&netfilter)
                    .and_then(|()| firewall::ensure(&netfilter, &segment))
            })
            .map_err(cannot("add nftables rules"))
    };
    let thread = std::thread::Builder::new()
        .spawn(inside)
        .map_err(cannot("start a thread"))?;
    Ok(thread
        .join()
        .unwrap_or_else(|panic| std::panic::resume_unwind(panic))?)
}

impl Networks {
    /// What would cut containers or the host off, each with its remedy. It blocks, and changes nothing.
    pub fn troubles(&self) -> Result<Vec<String>> {
        let mut troubles = obstacles().map_err(cannot("read the host's nftables rules"))?;
        troubles.extend(self.default_network().err().map(|error| error.to_string()));
        let host = open_route()?;
        let occupied = Occupied::of(&host, Picker::Sortie)?;
        for bridge in Bridge::all(&host)? {
            if let Err(error) = occupied.check(bridge.subnet, Some(bridge.index))
                && Claims::allow(&bridge.name, &self.directory)
            {
                troubles.push(format!("{}: {error}", bridge.name));
            }
        }
        Ok(troubles)
    }
}
