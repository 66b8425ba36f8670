//! The entries of published ports in the maps of nftables. All of it blocks.
//!
//! An entry's comment names its container, and so does the alias of that container's port on the bridge.
//! An entry without such a port is a stray: its container has died unseen, or a saved ruleset has brought it back.

use std::{
    collections::{HashMap, HashSet, hash_map::Entry},
    fs::File,
    io,
    net::{IpAddr, Ipv4Addr, SocketAddr, SocketAddrV4},
    path::Path,
    sync::{Mutex, MutexGuard, PoisonError},
};

use rustix::io::Errno;

use crate::{
    network::{
        bridge::{
            claims::lock_folder,
            error::{Error, Result, cannot},
            host::{
                firewall::{self, ON_ANY_ADDRESS, ON_ONE_ADDRESS},
                state_folder,
            },
            link::port_name,
            segment::open_route,
        },
        netlink::{
            Route, conntrack,
            nftables::{Key, MAX_COMMENT_BYTES, Netfilter, Target},
            unless,
        },
    },
    spec::{Id, Protocol, Publish},
};

/// The alias of a port that no entry leads to. The ports of earlier releases have none.
pub const UNPUBLISHED: &str = "sortie";

type Changes = Vec<(Key, Option<Target>)>;

fn failed(error: io::Error) -> Error {
    cannot("change the nftables entry of a published port")(error)
}

/// Held from a look at the entries until their change, by every process of the host.
fn lock() -> io::Result<File> {
    lock_folder(&state_folder().join("ports"))
}

/// `None` for a port that is published only on IPv6.
fn key(publish: &Publish) -> Option<Key> {
    let IpAddr::V4(address) = publish.host_ip.unwrap_or(Ipv4Addr::UNSPECIFIED.into()) else {
        return None;
    };
    let protocol = match publish.protocol {
        Protocol::Tcp => libc::IPPROTO_TCP,
        Protocol::Udp => libc::IPPROTO_UDP,
        Protocol::Sctp => libc::IPPROTO_SCTP,
    };
    Some(Key {
        map: if address.is_unspecified() {
            ON_ANY_ADDRESS
        } else {
            ON_ONE_ADDRESS
        },
        address,
        protocol: protocol as u8,
        port: publish.host_port,
    })
}

/// The index and the alias of the bridge's port for `address`.
fn port_of(host: &Route, address: Ipv4Addr) -> io::Result<Option<(u32, String)>> {
    let Some(index) = host.find(&port_name(address))? else {
        return Ok(None);
    };
    Ok(host.interface(index)?.map(|port| (index, port.alias)))
}

fn is_stray(target: &Target, port: &Option<(u32, String)>) -> bool {
    port.as_ref()
        .is_none_or(|(_, alias)| !alias.is_empty() && *alias != target.comment)
}

/// Ends the flows of datagrams that were sent to the `changed` ports of the host.
fn end_flows(host: &Route, changed: &Changes) {
    let udp = changed
        .iter()
        .filter(|(key, _)| key.protocol == libc::IPPROTO_UDP as u8);
    let udp: HashSet<_> = udp
        .map(|(key, _)| SocketAddr::from((key.address, key.port)))
        .collect();
    let Some(first) = udp.iter().next() else {
        return;
    };
    let ended = host.addresses().and_then(|addresses| {
        let is_own = |address: IpAddr| {
            address.is_loopback() || addresses.iter().any(|own| own.own == address)
        };
        let on_any_address =
            |to: SocketAddr| udp.contains(&SocketAddr::from((Ipv4Addr::UNSPECIFIED, to.port())));
        let only_port = (udp.len() == 1).then_some(first.port());
        conntrack::forget_to(only_port, |to| {
            udp.contains(&to) || (on_any_address(to) && is_own(to.ip()))
        })
    });
    if let Err(error) = ended {
        tracing::warn!("cannot end the flows to a published UDP port: {error}");
    }
}

pub fn remove_strays(netfilter: &Netfilter, host: &Route) -> io::Result<()> {
    let _locked = lock()?;
    let mut ports = HashMap::new();
    let mut strays = Changes::new();
    for map in [ON_ONE_ADDRESS, ON_ANY_ADDRESS] {
        for (key, target) in netfilter.entries(map)? {
            let port = match ports.entry(*target.address.ip()) {
                Entry::Occupied(known) => known.into_mut(),
                Entry::Vacant(new) => new.insert(port_of(host, *target.address.ip())?),
            };
            strays.extend(is_stray(&target, port).then_some((key, None)));
        }
    }
    netfilter.change(&strays).map(|()| end_flows(host, &strays))
}

/// Where the ports of one container lead.
struct Lead {
    ports: Vec<Publish>,
    address: Option<Ipv4Addr>,
}

impl Lead {
    /// What the maps lack, and what they have too much of.
    fn changes(&self, owner: &str, netfilter: &Netfilter, host: &Route) -> Result<Changes> {
        let mut changes = Changes::new();
        for publish in &self.ports {
            let Some(key) = key(publish) else { continue };
            let wanted = self.address.map(|address| Target {
                address: SocketAddrV4::new(address, publish.container_port),
                comment: owner.into(),
            });
            match netfilter.get(&key).map_err(failed)? {
                found if found == wanted => continue,
                Some(found) if found.comment != owner && wanted.is_none() => continue,
                Some(found) => {
                    // Its container lives on while its engine, which held the port, is being replaced.
                    if found.comment != owner
                        && !is_stray(&found, &port_of(host, *found.address.ip()).map_err(failed)?)
                    {
                        return Err(Error::PortTaken(*publish));
                    }
                    changes.push((key, None));
                }
                None => {}
            }
            changes.extend(wanted.map(|target| (key, Some(target))));
        }
        Ok(changes)
    }

    fn apply(&self, owner: &str, netfilter: &Netfilter, host: &Route) -> Result<Changes> {
        let changes = self.changes(owner, netfilter, host)?;
        match netfilter.change(&changes) {
            // The host's rules have been flushed a moment ago.
            Err(error) if error.kind() == io::ErrorKind::NotFound => {
                firewall::ensure_shared(netfilter).map_err(failed)?;
                let changes = self.changes(owner, netfilter, host)?;
                netfilter.change(&changes).map(|()| changes).map_err(failed)
            }
            changed => changed.map(|()| changes).map_err(failed),
        }
    }
}

/// Those of one engine.
pub struct Entries {
    /// Tells this directory's containers from those of the same id in another.
    suffix: u32,
    /// By the comment of their entries.
    leads: Mutex<HashMap<String, Lead>>,
}

impl Entries {
    pub fn new(directory: &Path) -> Self {
        Self {
            suffix: crc32fast::hash(directory.as_os_str().as_encoded_bytes()),
            leads: Mutex::default(),
        }
    }

    fn leads(&self) -> MutexGuard<'_, HashMap<String, Lead>> {
        self.leads.lock().unwrap_or_else(PoisonError::into_inner)
    }

    fn comment(&self, id: &Id) -> String {
        let whole = format!("{id}-{:08x}", self.suffix);
        match whole.len() {
            ..=MAX_COMMENT_BYTES => whole,
            _ => format!("{id:.100}-{:08x}", crc32fast::hash(whole.as_bytes())),
        }
    }

    /// Leads the `ports` of a container to `address`, or else nowhere. It may be repeated.
    pub fn lead(&self, id: &Id, ports: Vec<Publish>, address: Option<Ipv4Addr>) -> Result<()> {
        let netfilter = Netfilter::open().map_err(failed)?;
        let host = open_route()?;
        let owner = self.comment(id);
        let unmarkable = cannot::<io::Error>("change a port of a bridge");
        if let Some(address) = address {
            host.index(&port_name(address))
                .and_then(|port| host.set_port(port, &owner, true))
                .map_err(unmarkable)?;
        }
        let locked = lock().map_err(failed)?;
        let lead = Lead { ports, address };
        let changes = lead.apply(&owner, &netfilter, &host)?;
        let earlier = match address {
            Some(_) => self.leads().insert(owner.clone(), lead),
            None => self.leads().remove(&owner),
        };
        drop(locked);
        end_flows(&host, &changes);
        if let Some(left) = earlier
            .and_then(|lead| lead.address)
            .filter(|left| Some(*left) != address)
            && let Some((port, alias)) = port_of(&host, left).map_err(unmarkable)?
            && alias == owner
        {
            unless(Errno::NODEV, host.set_port(port, UNPUBLISHED, false)).map_err(unmarkable)?;
        }
        Ok(())
    }

    /// Puts back the entries that a reload of the host's firewall has taken away.
    pub fn restore(&self) -> Result<()> {
        if self.leads().is_empty() {
            return Ok(());
        }
        let netfilter = Netfilter::open().map_err(failed)?;
        let host = open_route()?;
        let _locked = lock().map_err(failed)?;
        let mut changes = Changes::new();
        let mut outcome = Ok(());
        for (owner, lead) in self.leads().iter() {
            outcome = outcome.and(
                lead.apply(owner, &netfilter, &host)
                    .map(|own| changes.extend(own)),
            );
        }
        end_flows(&host, &changes);
        outcome
    }
}
