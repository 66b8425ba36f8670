//! The bridge networks of one sortie directory: the default one, and those that were created.
//! All of it blocks.
//!
//! A created network is a folder in `DIR/networks`. Beside its definition it has a file for each
//! member, named after its address, with its IPv6 address, the container and then its names, one on
//! each line.

use std::{
    collections::BTreeMap,
    fs::{self, DirBuilder},
    io::{self, Write},
    net::{IpAddr, Ipv4Addr},
    os::unix::fs::DirBuilderExt,
    path::{Path, PathBuf},
    sync::atomic::{AtomicBool, AtomicU32, Ordering::Relaxed},
    time::{Duration, Instant},
};

use rustix::io::Errno;
use serde::{Deserialize, Serialize};

use super::{
    Ipv6,
    error::{Error, Result, cannot},
    firewall,
    segment::{Claims, Kind, Link, Segment, is_leased, open_route, port_name},
};
use crate::{
    network::{
        Netns, Settings, Subnet,
        netlink::{Route, unless},
    },
    spec::{Endpoint, Id, Network, Timestamp},
};

const DEFINITION: &str = "network.json";
const VERSION: u32 = 1;
/// A Linux bridge has 1,023 ports, so a subnet of this size fills one.
const BLOCK_PREFIX: u8 = 22;
/// The kernel removes the links of a dead namespace a little later.
const LINGER: Duration = Duration::from_secs(2);

/// What a network is created with.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(default)]
pub struct Options {
    pub subnet: Option<Subnet>,
    pub gateway: Option<Ipv4Addr>,
    /// The part of the subnet from which addresses are chosen.
    pub range: Option<Subnet>,
    /// Addresses that are never chosen, by what they are for.
    pub reserved: BTreeMap<String, Ipv4Addr>,
    pub ipv6: Option<Ipv6>,
    pub internal: bool,
    pub labels: BTreeMap<String, String>,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Definition {
    version: u32,
    pub name: Id,
    pub id: String,
    pub created: Timestamp,
    pub subnet: Subnet,
    pub gateway: Ipv4Addr,
    pub options: Options,
}

impl Definition {
    fn segment(&self) -> Segment {
        let kind = if self.options.internal {
            Kind::Internal
        } else {
            Kind::Created
        };
        Segment {
            kind,
            subnet: self.subnet,
            gateway: self.gateway,
            ipv6: self.options.ipv6,
        }
    }
}

struct Member {
    addresses: Vec<IpAddr>,
    /// One on each line.
    names: String,
}

pub struct Networks {
    directory: PathBuf,
    default: Subnet,
    /// The block of the default network that had room last, and the last address that was chosen.
    block: AtomicU32,
    last: AtomicU32,
    /// Set when a bridge has been made.
    has_new_bridge: AtomicBool,
    /// The same for one with IPv6.
    has_new_ipv6: AtomicBool,
}

/// Repeats `attempt` while a link that is about to go may be in its way.
fn outlast<T>(mut attempt: impl FnMut() -> Result<Option<T>>) -> Result<Option<T>> {
    let began = Instant::now();
    loop {
        match attempt()? {
            None if began.elapsed() < LINGER => std::thread::sleep(LINGER / 100),
            last => return Ok(last),
        }
    }
}

impl Networks {
    /// Touches nothing until it is used.
    pub fn new(directory: &Path, settings: &Settings) -> Self {
        Self {
            directory: directory.into(),
            default: settings.subnet(),
            block: 0.into(),
            last: 0.into(),
            has_new_bridge: false.into(),
            has_new_ipv6: false.into(),
        }
    }

    /// Lets a bridge that has just been made through iptables. It does not block, and runs on a ring.
    pub async fn pass_iptables(&self) {
        for (is_due, program) in [
            (&self.has_new_bridge, "iptables"),
            (&self.has_new_ipv6, "ip6tables"),
        ] {
            if is_due.swap(false, Relaxed) {
                // A task of its own, which a stop does not cancel.
                let _ = tokio::task::spawn_local(firewall::pass(program)).await;
            }
        }
    }

    pub fn default_subnet(&self) -> Subnet {
        self.default
    }

    fn folder(&self, name: &Id) -> PathBuf {
        self.directory.join("networks").join(name.as_str())
    }

    pub fn exists(&self, name: &Id) -> bool {
        self.folder(name).join(DEFINITION).exists()
    }

    pub fn get(&self, name: &Id) -> Result<Definition> {
        let unreadable = cannot::<io::Error>("read the definition of a network");
        let json = unless(Errno::NOENT, fs::read(self.folder(name).join(DEFINITION)))
            .map_err(unreadable)?;
        let json = json.ok_or_else(|| Error::Unknown(name.clone()))?;
        match serde_json::from_slice(&json).map_err(|error| unreadable(error.into()))? {
            definition @ Definition {
                version: VERSION, ..
            } => Ok(definition),
            _ => Err(unreadable(io::Error::other(
                "its format needs a newer sortie",
            ))),
        }
    }

    /// By name.
    pub fn list(&self) -> Result<Vec<Definition>> {
        let entries = unless(Errno::NOENT, fs::read_dir(self.directory.join("networks")))
            .map_err(cannot("list the networks"))?;
        let mut names: Vec<Id> = entries
            .into_iter()
            .flatten()
            .flatten()
            .filter_map(|entry| entry.file_name().to_str()?.parse().ok())
            .collect();
        names.sort();
        names
            .iter()
            .map(|name| self.get(name))
            .filter(|found| !matches!(found, Err(Error::Unknown(_))))
            .collect()
    }

    pub fn create(&self, name: Id, options: Options) -> Result<Definition> {
        let claims = Claims::lock()?;
        let host = open_route()?;
        if self.exists(&name) || ["none", "host", Network::BRIDGE].contains(&name.as_str()) {
            return Err(Error::Exists(name));
        }
        let on_host = host
            .subnets()
            .map_err(cannot("list the host's addresses"))?;
        let on_host = on_host
            .into_iter()
            .filter_map(|(address, prefix)| match address {
                IpAddr::V4(address) => Some(Subnet::around(address, prefix)),
                IpAddr::V6(_) => None,
            });
        let used: Vec<_> = self
            .list()?
            .iter()
            .map(|network| network.subnet)
            .chain(on_host)
            .chain([self.default])
            .collect();
        let is_free = |subnet: &Subnet| !used.iter().any(|other| other.overlaps(*subnet));
        let pool = Subnet::around(Ipv4Addr::new(10, 80, 0, 0), 14);
        let subnet = match options.subnet {
            Some(subnet) => Some(subnet)
                .filter(is_free)
                .ok_or_else(|| Error::Overlap(subnet.to_string()))?,
            None => pool
                .parts(BLOCK_PREFIX)
                .find(is_free)
                .ok_or(Error::NoSubnet(pool))?,
        };
        let gateway = options.gateway.unwrap_or(subnet.first_host());
        let mut named = options
            .reserved
            .values()
            .copied()
            .chain([gateway])
            .chain(options.range.map(Subnet::first_host));
        if let Some(address) = named.find(|address| !subnet.has_host(*address)) {
            return Err(Error::Outside(address.into(), subnet.to_string()));
        }
        if let Some(ipv6) = options.ipv6 {
            let others = self
                .list()?
                .into_iter()
                .filter_map(|network| Some(network.options.ipv6?.subnet));
            ipv6.check(others, &host)?;
        }
        let definition = Definition {
            version: VERSION,
            name,
            id: Id::generate_long().to_string(),
            created: Timestamp::now(),
            subnet,
            gateway,
            options,
        };
        // Before its bridge, which nothing would remove after a crash in between.
        self.store(&definition)
            .map_err(cannot("store the definition of a network"))?;
        self.prepare(&definition.segment(), &host, &claims)
            .inspect_err(|_| drop(fs::remove_dir_all(self.folder(&definition.name))))?;
        Ok(definition)
    }

    fn store(&self, definition: &Definition) -> io::Result<()> {
        let folder = self.folder(&definition.name);
        DirBuilder::new()
            .recursive(true)
            .mode(0o700)
            .create(&folder)?;
        let mut draft = tempfile::NamedTempFile::new_in(&folder)?;
        draft.write_all(&serde_json::to_vec(definition)?)?;
        draft.as_file().sync_data()?;
        Ok(draft.persist(folder.join(DEFINITION)).map(drop)?)
    }

    pub fn remove(&self, name: &Id) -> Result<()> {
        let claims = Claims::lock()?;
        let host = open_route()?;
        let segment = self.get(name)?.segment();
        if !self.members(name, &host)?.is_empty() {
            return Err(Error::InUse(name.clone()));
        }
        if claims.take(&segment, &self.directory)? {
            segment.remove(&host, &claims)?;
        }
        fs::remove_dir_all(self.folder(name)).map_err(cannot("remove the definition of a network"))
    }

    fn prepare(&self, segment: &Segment, host: &Route, claims: &Claims) -> Result<()> {
        if !claims.take(segment, &self.directory)? {
            return Err(Error::Overlap(segment.subnet.to_string()));
        }
        let whole = if segment.kind == Kind::Block {
            self.default
        } else {
            segment.subnet
        };
        let is_new = segment.ensure(host, whole, claims)?;
        self.has_new_bridge.fetch_or(is_new, Relaxed);
        self.has_new_ipv6
            .fetch_or(is_new && segment.ipv6.is_some(), Relaxed);
        Ok(())
    }

    /// Offers `take` the blocks that this directory has or can have, until it gives something.
    fn in_some_block<T>(
        &self,
        host: &Route,
        mut take: impl FnMut(Segment) -> Result<Option<T>>,
    ) -> Result<T> {
        let mut blocks: Vec<_> = (0..).zip(self.default.parts(BLOCK_PREFIX)).collect();
        blocks.rotate_left(self.block.load(Relaxed) as usize);
        let found = outlast(|| {
            for &(index, subnet) in &blocks {
                let segment = Segment {
                    kind: Kind::Block,
                    subnet,
                    gateway: subnet.first_host(),
                    ipv6: None,
                };
                let prepared = self.prepare(&segment, host, &Claims::lock()?);
                if !matches!(prepared, Err(Error::Overlap(_)))
                    && let Some(taken) = prepared.and_then(|()| take(segment))?
                {
                    self.block.store(index, Relaxed);
                    return Ok(Some(taken));
                }
            }
            Ok(None)
        });
        found?.ok_or_else(|| Error::Full(self.default.to_string()))
    }

    /// An address at which the containers of every network but an internal one reach the host.
    pub fn host_address(&self) -> Result<Ipv4Addr> {
        self.in_some_block(&open_route()?, |segment| Ok(Some(segment.gateway)))
    }

    /// The gateway of an address of the default network.
    pub fn default_gateway(address: Ipv4Addr, prefix: u8) -> Ipv4Addr {
        Subnet::around(address, prefix.min(30)).first_host()
    }

    /// From the one after the last that was chosen, so that none is used again soon.
    fn candidates(&self, subnet: Subnet) -> impl Iterator<Item = Ipv4Addr> {
        let last = Ipv4Addr::from_bits(self.last.load(Relaxed));
        subnet
            .hosts()
            .filter(move |address| *address > last)
            .chain(subnet.hosts().filter(move |address| *address <= last))
    }

    /// Gives `netns` an `interface` on the network of `endpoint`.
    pub(super) fn plug(
        &self,
        netns: &Netns,
        interface: String,
        endpoint: &Endpoint,
        owner: &str,
    ) -> Result<Link> {
        let host = open_route()?;
        let network = endpoint.network.clone();
        if network.as_str() == Network::BRIDGE {
            if endpoint.address.is_some() || endpoint.address6.is_some() {
                return Err(Error::FixedOnDefault);
            }
            let (segment, address) = self.in_some_block(&host, |segment| {
                let is_free = |address: &Ipv4Addr| *address != segment.gateway;
                let plugged = segment.plug(
                    &host,
                    netns,
                    &interface,
                    endpoint.mac,
                    self.candidates(segment.subnet).filter(is_free),
                )?;
                Ok(plugged.map(|address| (segment, address)))
            })?;
            self.last.store(address.to_bits(), Relaxed);
            return Ok(Link {
                network,
                segment,
                address,
                address6: None,
                interface,
            });
        }
        let plugged = outlast(|| {
            // Held until it is a member, so that the network is not removed in between.
            let claims = Claims::lock()?;
            let definition = self.get(&network)?;
            let segment = definition.segment();
            let options = &definition.options;
            self.prepare(&segment, &host, &claims)?;
            let address6 = match (segment.ipv6, endpoint.address6) {
                (Some(ipv6), fixed) => {
                    let taken = self
                        .members(&network, &host)?
                        .into_iter()
                        .flat_map(|member| member.addresses);
                    Some(ipv6.choose(fixed, &Vec::from_iter(taken))?)
                }
                (None, Some(_)) => return Err(Error::NoIpv6(network.clone())),
                (None, None) => None,
            };
            let is_usable = |address: &Ipv4Addr| {
                segment.subnet.has_host(*address)
                    && *address != segment.gateway
                    && !options.reserved.values().any(|own| own == address)
            };
            let address = match endpoint.address {
                Some(fixed) if !is_usable(&fixed) => {
                    return Err(Error::Outside(fixed.into(), segment.subnet.to_string()));
                }
                Some(fixed) => {
                    segment.plug(&host, netns, &interface, endpoint.mac, [fixed].into_iter())
                }
                None => segment.plug(
                    &host,
                    netns,
                    &interface,
                    endpoint.mac,
                    options
                        .range
                        .unwrap_or(segment.subnet)
                        .hosts()
                        .filter(is_usable),
                ),
            };
            let link = address?.map(|address| Link {
                network: network.clone(),
                segment,
                address,
                address6,
                interface: interface.clone(),
            });
            if let Some(link) = &link {
                let joined = link
                    .add_ipv6(netns)
                    .and_then(|()| self.enter(link, owner, &endpoint.aliases));
                joined.inspect_err(|_| drop(host.remove_link(&port_name(link.address))))?;
            }
            Ok(link)
        });
        match (plugged?, endpoint.address) {
            (Some(link), _) => Ok(link),
            (None, Some(fixed)) => Err(Error::AddressTaken(fixed.into())),
            (None, None) => Err(Error::Full(self.get(&network)?.subnet.to_string())),
        }
    }

    fn member_file(&self, link: &Link) -> Option<PathBuf> {
        (link.segment.kind != Kind::Block)
            .then(|| self.folder(&link.network).join(link.address.to_string()))
    }

    pub(super) fn enter(&self, link: &Link, owner: &str, names: &[String]) -> Result<()> {
        let Some(path) = self.member_file(link) else {
            return Ok(());
        };
        let draft = path.with_added_extension("new");
        let ipv6 = link
            .address6
            .map(|address| address.to_string())
            .unwrap_or_default();
        let written = fs::write(&draft, format!("{ipv6}\n{owner}\n{}", names.join("\n")));
        written
            .and_then(|()| fs::rename(draft, path))
            .map_err(cannot("store a container's names"))
    }

    /// The address may be another container's by now.
    pub(super) fn leave(&self, link: &Link, owner: &str) -> Result<()> {
        let Some(path) = self.member_file(link) else {
            return Ok(());
        };
        let remove = || match fs::read_to_string(&path)?.lines().nth(1) == Some(owner) {
            true => fs::remove_file(&path),
            false => Ok(()),
        };
        unless(Errno::NOENT, remove())
            .map(drop)
            .map_err(cannot("remove a container's names"))
    }

    /// Those whose address is in use.
    fn members(&self, network: &Id, host: &Route) -> Result<Vec<Member>> {
        let unreadable = cannot::<io::Error>("list the members of a network");
        let mut members = Vec::new();
        for entry in fs::read_dir(self.folder(network))
            .map_err(unreadable)?
            .flatten()
        {
            if let Some(address) = entry
                .file_name()
                .to_str()
                .and_then(|name| name.parse().ok())
                && is_leased(host, address)?
            {
                let text =
                    unless(Errno::NOENT, fs::read_to_string(entry.path())).map_err(unreadable)?;
                members.extend(text.as_ref().and_then(|text| text.split_once('\n')).map(
                    |(ipv6, names)| {
                        Member {
                            addresses: [address.into()]
                                .into_iter()
                                .chain(ipv6.parse::<IpAddr>())
                                .collect(),
                            names: names.into(),
                        }
                    },
                ));
            }
        }
        Ok(members)
    }

    /// The addresses of a container's id or alias, which may have the network's name as its domain.
    pub(super) fn look_up(&self, network: &Id, name: &str) -> Result<Vec<IpAddr>> {
        let short = name
            .strip_suffix(&format!(".{}", network.as_str().to_ascii_lowercase()))
            .unwrap_or(name);
        let is_named = |text: &str| {
            text.lines()
                .any(|own| own.eq_ignore_ascii_case(name) || own.eq_ignore_ascii_case(short))
        };
        let members = self.members(network, &open_route()?)?;
        Ok(members
            .into_iter()
            .filter(|member| is_named(&member.names))
            .flat_map(|member| member.addresses)
            .collect())
    }
}
