//! Sortie's own nftables tables: one that all bridges share, and one for each bridge.

use std::{io, net::Ipv4Addr};

use ipnet::{IpNet, Ipv4Net};

use super::Survey;
use crate::network::{
    bridge::segment::{Kind, Segment, Source, bridge_names},
    netlink::nftables::{
        Family, Hook, Map, Netfilter, Rule,
        Side::{From, To},
        Table,
    },
};

const TABLE: &str = "sortie";
/// The names of all bridges, for a rule.
pub const BRIDGES: &str = "sortie*";
pub const ON_ONE_ADDRESS: Map = Map {
    table: TABLE,
    name: "bound_ports",
    has_address: true,
};
pub const ON_ANY_ADDRESS: Map = Map {
    table: TABLE,
    name: "ports",
    has_address: false,
};
pub const FORWARD: (&str, Hook, i32) = ("filter", Hook::Forward, libc::NF_IP_PRI_FILTER);
pub const OUTPUT_NAT: (&str, Hook, i32) = ("nat", Hook::LocalOut, libc::NF_IP_PRI_NAT_DST);
const SOURCE_NAT: (&str, Hook, i32) = ("nat", Hook::PostRouting, libc::NF_IP_PRI_NAT_SRC);
const LOOPBACK: Ipv4Net = Ipv4Net::new_assert(Ipv4Addr::new(127, 0, 0, 0), 8);

pub fn rule() -> Rule {
    Rule::default()
}

/// They accept answers, and what comes through a published port.
pub fn invited() -> [Rule; 2] {
    [rule().established().accept(), rule().redirected().accept()]
}

pub fn ensure_shared(netfilter: &Netfilter) -> io::Result<()> {
    let redirects = |rule: Rule| {
        [ON_ONE_ADDRESS, ON_ANY_ADDRESS].map(|map| rule.clone().for_this_host().redirect(map))
    };
    // With `route_localnet`, a container could otherwise reach what listens on the host's loopback.
    let guards = [From, To].map(|side| {
        rule()
            .interface(From, true, BRIDGES)
            .address(side, true, LOOPBACK)
            .discard()
    });
    let from_loopback = rule()
        .address(From, true, LOOPBACK)
        .interface(To, true, BRIDGES)
        .masquerade();
    let table = Table::new(Family::IPv4, TABLE)
        .map(ON_ONE_ADDRESS)
        .map(ON_ANY_ADDRESS)
        .chain(
            "guard",
            ("filter", Hook::PreRouting, libc::NF_IP_PRI_RAW),
            guards,
        )
        .chain(
            "prerouting",
            ("nat", Hook::PreRouting, libc::NF_IP_PRI_NAT_DST),
            redirects(rule().address(To, false, LOOPBACK)),
        )
        .chain("output", OUTPUT_NAT, redirects(rule()))
        .chain("postrouting", SOURCE_NAT, [from_loopback]);
    netfilter.ensure(table)
}

pub fn remove_shared(netfilter: &Netfilter) -> io::Result<()> {
    netfilter.remove_table(Family::IPv4, TABLE)
}

fn table_name(subnet: Ipv4Net) -> String {
    format!("{TABLE}-{}-{}", subnet.network(), subnet.prefix_len())
}

fn subnet_of(table: &str) -> Option<Ipv4Net> {
    let subnet = table.strip_prefix(TABLE)?.strip_prefix('-')?;
    subnet.replace('-', "/").parse().ok()
}

/// The table of one bridge, for the family of `subnet`.
fn own(segment: &Segment, family: Family, subnet: IpNet) -> Table {
    let bridge = segment.bridge();
    let table = Table::new(family, &table_name(segment.subnet));
    let leaving = || rule().interface(From, true, &bridge);
    let entering = rule().interface(To, true, &bridge).discard();
    // The bridge keeps isolated ports apart, but their containers could still meet by way of the host.
    let within = leaving().interface(To, true, &bridge).accept();
    let mut filter = Vec::from_iter((!segment.traffic.isolated).then_some(within));
    match segment.kind {
        Kind::Internal => {
            filter.extend([entering, leaving().discard()]);
            return table.chain("forward", FORWARD, filter);
        }
        // Other blocks may come in. A created network's own table keeps its containers out.
        Kind::Block => {
            filter = invited().into();
            filter.extend([rule().interface(From, true, BRIDGES).accept(), entering]);
        }
        Kind::Created => {
            filter.extend(invited());
            filter.extend([entering, leaving().interface(To, true, BRIDGES).discard()]);
        }
    }
    let own = || rule().address(From, true, subnet);
    let outbound = own().interface(To, false, BRIDGES);
    let outbound = match (segment.traffic.source, subnet) {
        (Source::Own, _) => None,
        (Source::Fixed(address), IpNet::V4(_)) => Some(outbound.send_from(address)),
        _ => Some(outbound.masquerade()),
    };
    // The answer from a neighbour's published port has to come back through the host.
    let hairpin = own().redirected().interface(To, true, BRIDGES).masquerade();
    table.chain("forward", FORWARD, filter).chain(
        "postrouting",
        SOURCE_NAT,
        outbound.into_iter().chain([hairpin]),
    )
}

pub fn ensure(netfilter: &Netfilter, segment: &Segment) -> io::Result<()> {
    netfilter.ensure(own(segment, Family::IPv4, segment.subnet.into()))?;
    let ipv6 = segment
        .ipv6
        .map(|ipv6| own(segment, Family::IPv6, ipv6.subnet.into()));
    ipv6.map_or(Ok(()), |table| netfilter.ensure(table))
}

pub fn remove(netfilter: &Netfilter, subnet: Ipv4Net) -> io::Result<()> {
    let remove = |family| netfilter.remove_table(family, &table_name(subnet));
    remove(Family::IPv4).and(remove(Family::IPv6))
}

/// Removes the tables whose bridges have gone.
pub(super) fn remove_strays(netfilter: &Netfilter, survey: &Survey) -> io::Result<()> {
    for subnet in netfilter
        .tables(Family::IPv4)?
        .iter()
        .filter_map(|table| subnet_of(table))
    {
        let mut is_used = false;
        for name in bridge_names(subnet) {
            let mut listed = survey
                .bridges
                .iter()
                .filter(|bridge| bridge.name == name)
                .peekable();
            is_used |= match listed.peek() {
                Some(_) => listed.any(|bridge| bridge.subnet == subnet),
                // The kernel's list can skip an interface while others are being removed.
                None => survey.route.find(&name)?.is_some(),
            };
        }
        if !is_used {
            remove(netfilter, subnet)?;
        }
    }
    Ok(())
}
