//! The rules that all bridges share, those of each network, and the entries of published ports.

use std::{
    io,
    net::{IpAddr, Ipv4Addr},
    time::Duration,
};

use super::{
    Ipv6,
    error::{Error, Result, cannot},
    segment::{self, Kind, PREFIX, Segment},
};
use crate::{
    network::{
        Subnet,
        cni::on_path,
        netlink::nftables::{
            Hook, Key, Map, Netfilter, Rule,
            Side::{From, To},
            Table, Target,
        },
    },
    spawn::Helper,
    spec::{Exit, Protocol, Publish},
};

const TABLE: &str = "sortie";
const ON_ONE_ADDRESS: Map = Map {
    table: TABLE,
    name: "bound_ports",
    has_address: true,
};
const ON_ANY_ADDRESS: Map = Map {
    table: TABLE,
    name: "ports",
    has_address: false,
};
const LOOPBACK: (Ipv4Addr, u8) = (Ipv4Addr::new(127, 0, 0, 0), 8);
const SOURCE_NAT: (&str, Hook, i32) = ("nat", Hook::PostRouting, libc::NF_IP_PRI_NAT_SRC);
/// So many ports go into one transaction, whose answers must fit the socket's buffer.
const PORTS_AT_ONCE: usize = 32;
const IPTABLES_TIMEOUT: Duration = Duration::from_secs(10);

fn rule() -> Rule {
    Rule::default()
}

fn shared() -> Table {
    let redirects = |rule: Rule| {
        [ON_ONE_ADDRESS, ON_ANY_ADDRESS].map(|map| rule.clone().for_this_host().redirect(map))
    };
    // With `route_localnet`, a container could otherwise reach what listens on the host's loopback.
    let guards = [From, To].map(|side| {
        rule()
            .interface(From, true, PREFIX)
            .address(side, true, LOOPBACK)
            .discard()
    });
    let from_loopback = rule()
        .address(From, true, LOOPBACK)
        .interface(To, true, PREFIX)
        .masquerade();
    Table::new(TABLE)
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
        .chain(
            "output",
            ("nat", Hook::LocalOut, libc::NF_IP_PRI_NAT_DST),
            redirects(rule()),
        )
        .chain("postrouting", SOURCE_NAT, [from_loopback])
}

fn table_name(subnet: Subnet) -> String {
    format!("{TABLE}-{}-{}", subnet.network(), subnet.prefix())
}

/// The rules of one network. `sources` matches what comes from it.
fn own(table: Table, segment: &Segment, sources: Rule) -> Table {
    let bridge = segment.bridge();
    let leaving = || rule().interface(From, true, &bridge);
    let entering = rule().interface(To, true, &bridge);
    let within = leaving().interface(To, true, &bridge).accept();
    // The answer from a neighbour's published port has to come back through the host.
    let hairpin = sources
        .clone()
        .redirected()
        .interface(To, true, PREFIX)
        .masquerade();
    let with_nat = |table: Table| {
        table.chain(
            "postrouting",
            SOURCE_NAT,
            [sources.interface(To, false, PREFIX).masquerade(), hairpin],
        )
    };
    let forward = ("filter", Hook::Forward, libc::NF_IP_PRI_FILTER);
    match segment.kind {
        Kind::Block => with_nat(table),
        Kind::Created => {
            let replies = rule().established().accept();
            let published = rule().redirected().accept();
            let to_others = leaving().interface(To, true, PREFIX).discard();
            with_nat(table).chain(
                "forward",
                forward,
                [within, replies, published, entering.discard(), to_others],
            )
        }
        Kind::Internal => table.chain(
            "forward",
            forward,
            [within, entering.discard(), leaving().discard()],
        ),
    }
}

pub fn ensure(segment: &Segment, whole: Subnet) -> io::Result<()> {
    let netfilter = Netfilter::open()?;
    let table = || Table::new(&table_name(whole));
    let sources = rule().address(From, true, (whole.network(), whole.prefix()));
    netfilter.ensure(shared())?;
    netfilter.ensure(own(table(), segment, sources))?;
    let sources = |ipv6: Ipv6| rule().source6(ipv6.subnet.network(), ipv6.subnet.prefix());
    segment.ipv6.map_or(Ok(()), |ipv6| {
        Netfilter::open_for_ipv6()?.ensure(own(table(), segment, sources(ipv6)))
    })
}

pub fn remove(segment: &Segment) -> io::Result<()> {
    let name = table_name(segment.subnet);
    if segment.ipv6.is_some() {
        Netfilter::open_for_ipv6()?.remove_table(&name)?;
    }
    Netfilter::open()?.remove_table(&name)
}

/// A packet must pass every table, so where `iptables` or `ip6tables` drops what it forwards, only
/// a rule of its own lets the bridges through.
pub async fn pass(name: &'static str) {
    let program = match crate::spawn::off_thread(|| on_path(name)).await {
        Ok(Some(program)) => program,
        Ok(None) => return,
        Err(error) => return tracing::warn!("cannot look for {name}: {error}"),
    };
    let replies = "-m conntrack --ctstate RELATED,ESTABLISHED,DNAT";
    for rule in [format!("-i {PREFIX}+"), format!("-o {PREFIX}+ {replies}")] {
        let succeeds = async |action: &str| {
            let args = format!("-w {action} FORWARD {rule} -j ACCEPT")
                .split(' ')
                .map(Into::into)
                .collect();
            let helper = Helper {
                program: program.clone(),
                args,
                deadline: IPTABLES_TIMEOUT,
                max_output: 1 << 16,
                ..Helper::default()
            };
            helper
                .run()
                .await
                .is_ok_and(|output| output.exit == Exit::Code(0))
        };
        if !succeeds("-C").await && !succeeds("-A").await {
            tracing::warn!("{name} refused the rule FORWARD {rule} -j ACCEPT");
        }
    }
}

fn key(publish: &Publish) -> Result<Key> {
    let address = match publish.host_ip {
        None => Ipv4Addr::UNSPECIFIED,
        Some(IpAddr::V4(address)) => address,
        Some(IpAddr::V6(_)) => return Err(Error::Ipv6(*publish)),
    };
    let protocol = match publish.protocol {
        Protocol::Tcp => libc::IPPROTO_TCP,
        Protocol::Udp => libc::IPPROTO_UDP,
        Protocol::Sctp => libc::IPPROTO_SCTP,
    };
    let map = if address.is_unspecified() {
        ON_ANY_ADDRESS
    } else {
        ON_ONE_ADDRESS
    };
    Ok(Key {
        map,
        address,
        protocol: protocol as u8,
        port: publish.host_port,
    })
}

/// Leads the `ports` of the container `owner` to `address`, or else nowhere. It may be repeated.
pub fn forward(owner: &str, ports: &[Publish], address: Option<Ipv4Addr>) -> Result<()> {
    let failed = cannot::<io::Error>("change the nftables entry of a published port");
    let netfilter = Netfilter::open().map_err(failed)?;
    let host = segment::open_route()?;
    for ports in ports.chunks(PORTS_AT_ONCE) {
        let mut old = Vec::new();
        let mut new = Vec::new();
        for publish in ports {
            let key = match key(publish) {
                Err(_) if address.is_none() => continue,
                key => key?,
            };
            match (netfilter.get(&key).map_err(failed)?, address) {
                (Some(found), _) if found.comment == owner => old.push(key),
                // Its container lives on while its engine, which held the port, is being replaced.
                (Some(found), Some(_)) if segment::is_leased(&host, found.address)? => {
                    return Err(Error::PortTaken(*publish));
                }
                (Some(_), Some(_)) => old.push(key),
                _ => {}
            }
            new.extend(address.map(|address| {
                (
                    key,
                    Target {
                        address,
                        port: publish.container_port,
                        comment: owner.into(),
                    },
                )
            }));
        }
        if !old.is_empty() || !new.is_empty() {
            netfilter.replace(&old, &new).map_err(failed)?;
        }
    }
    if let Some(address) = address {
        host.index(&segment::port_name(address))
            .and_then(|port| host.allow_hairpin(port))
            .map_err(cannot("change a port of a bridge"))?;
    }
    let udp = Vec::from_iter(
        ports
            .iter()
            .filter(|publish| publish.protocol == Protocol::Udp)
            .map(|publish| publish.host_port),
    );
    if !udp.is_empty()
        && let Err(error) = netfilter.forget_udp_flows(&udp)
    {
        tracing::warn!("cannot end the flows to the UDP ports {udp:?}: {error}");
    }
    Ok(())
}
