//! The bridge networks of one sortie directory: creates and removes them, and puts containers on them.
//! All that is not `async` blocks.

use std::{
    path::{Path, PathBuf},
    sync::{
        Arc, Mutex,
        atomic::{AtomicBool, Ordering::Relaxed},
    },
    time::{Duration, Instant},
};

use ipnet::IpNet;

use super::{
    Definition, Link, Options, blocking,
    blocks::Recent,
    claims::Claims,
    definition::Definitions,
    error::{Error, Result, cannot},
    host::{self, Depth},
    link::{Plug, port_name},
    segment::{Bridge, Kind, Segment, bridge_name, open_route},
    subnet::{self, Occupied},
};
use crate::{
    network::{Netns, Settings, netlink::Route},
    spec::{Endpoint, Name, Network},
};

/// The kernel removes the links of a dead namespace a little later.
const LINGER: Duration = Duration::from_secs(2);

pub struct Networks {
    pub created: Definitions,
    pub(super) directory: PathBuf,
    pub(super) settings: Settings,
    pub(super) recent: Mutex<Option<Recent>>,
    /// Set when a bridge has been made or removed, until the host is repaired.
    pub(super) has_changed: AtomicBool,
}

/// Repeats `attempt` while a link that is about to go may be in its way.
pub(super) fn outlast<T>(mut attempt: impl FnMut() -> Result<Option<T>>) -> Result<Option<T>> {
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
            created: Definitions::of(directory),
            directory: directory.into(),
            settings: settings.clone(),
            recent: Mutex::default(),
            has_changed: false.into(),
        }
    }

    /// Tells the host's firewalls of the bridges that have just come or gone. It runs on a ring.
    pub async fn announce(&self) {
        if self.has_changed.swap(false, Relaxed) {
            host::repair_and_warn(Depth::Rules).await;
        }
    }

    /// The subnets of the created networks, which they keep while they have no bridge.
    pub(super) fn defined_subnets(&self) -> Result<Vec<IpNet>> {
        Ok(self
            .created
            .list()?
            .iter()
            .flat_map(Definition::subnets)
            .collect())
    }

    pub fn create(&self, name: Name, options: Options) -> Result<Definition> {
        let claims = Claims::lock()?;
        let host = open_route()?;
        if self.created.exists(&name) || ["none", "host", Network::BRIDGE].contains(&name.as_str())
        {
            return Err(Error::Exists(name));
        }
        let occupied = Occupied::of(&host, options.picker())?
            .and(self.defined_subnets()?)
            .and([self.settings.subnet().into()]);
        let pools = self.settings.pools();
        let free = || {
            let mut unused =
                subnet::blocks(&pools).filter(|block| occupied.check(*block, None).is_ok());
            unused.find(|block| Claims::allow(&bridge_name(Kind::Created, *block), &self.directory))
        };
        let subnet = options
            .subnet
            .or_else(free)
            .ok_or_else(|| subnet::none_free(&pools))?;
        let definition = Definition::new(name, subnet, options)?;
        definition
            .subnets()
            .try_for_each(|subnet| occupied.check(subnet, None))?;
        // Before its bridge, which nothing would remove after a crash in between.
        self.created.store(&definition)?;
        self.prepare(&definition.segment(), &host, &claims)
            .inspect_err(|_| drop(self.created.delete(&definition.name)))?;
        Ok(definition)
    }

    pub fn remove(&self, name: &Name) -> Result<()> {
        let claims = Claims::lock()?;
        let host = open_route()?;
        let segment = self.created.get(name)?.segment();
        if !self.created.members(name).all(&host)?.is_empty() {
            return Err(Error::InUse(name.clone()));
        }
        if Claims::allow(&segment.bridge(), &self.directory) {
            segment.remove(&host, &claims)?;
            self.has_changed.store(true, Relaxed);
        }
        self.created.delete(name)
    }

    /// Claims the bridge of `segment`, and makes what is missing of it.
    pub(super) fn prepare(&self, segment: &Segment, host: &Route, claims: &Claims) -> Result<()> {
        if !claims.take(&segment.bridge(), &self.directory)? {
            return Err(Error::Overlap(segment.subnet.into(), segment.subnet.into()));
        }
        self.has_changed
            .fetch_or(segment.ensure(host, claims)?, Relaxed);
        Ok(())
    }

    /// Gives `netns` an `interface` on the network of `endpoint`.
    pub(super) fn plug(
        &self,
        netns: &Netns,
        interface: &str,
        endpoint: &Endpoint,
        owner: &str,
    ) -> Result<Link> {
        let host = &open_route()?;
        let plug = Plug {
            host,
            netns,
            interface,
            endpoint,
        };
        if endpoint.network.as_str() == Network::BRIDGE {
            return self.plug_into_default(&plug);
        }
        match (
            outlast(|| self.plug_into_created(&plug, owner))?,
            endpoint.address,
        ) {
            (Some(link), _) => Ok(link),
            (None, Some(fixed)) => Err(Error::AddressTaken(fixed.into())),
            (None, None) => Err(Error::Full(
                self.created.get(&endpoint.network)?.subnet.into(),
            )),
        }
    }

    fn plug_into_created(&self, plug: &Plug, owner: &str) -> Result<Option<Link>> {
        let Plug { host, endpoint, .. } = *plug;
        // Held until it is a member, so that the network is not removed in between.
        let claims = Claims::lock()?;
        let definition = self.created.get(&endpoint.network)?;
        let members = self.created.members(&endpoint.network);
        let segment = definition.segment();
        if segment.find(host)?.is_none() {
            // The host may have joined other networks since it last had this bridge.
            let occupied = Occupied::of(host, definition.options.picker())?;
            definition
                .subnets()
                .try_for_each(|subnet| occupied.check(subnet, None))?;
        }
        self.prepare(&segment, host, &claims)?;
        let address6 = match (segment.ipv6, endpoint.address6) {
            (Some(ipv6), fixed) => Some(ipv6.choose(fixed, &members, host)?),
            (None, Some(_)) => return Err(Error::NoIpv6(endpoint.network.clone())),
            (None, None) => None,
        };
        let range = match endpoint.address {
            Some(fixed) if definition.is_usable(fixed) => fixed.into(),
            Some(fixed) => return Err(Error::Outside(fixed.into(), segment.subnet.into())),
            None => definition.options.range.unwrap_or(segment.subnet),
        };
        let candidates = range
            .hosts()
            .filter(|address| definition.is_usable(*address));
        let mtu = definition.options.mtu.or(self.settings.bridge_mtu);
        let Some(mut link) = plug.lease(segment, mtu, candidates, &claims)? else {
            return Ok(None);
        };
        link.address6 = address6;
        plug.raise(&link)?;
        members
            .enter(&link, owner, &endpoint.aliases)
            .inspect_err(|_| drop(host.remove_link(&port_name(link.address))))?;
        Ok(Some(link))
    }

    /// Without its namespace, a link has gone or is about to.
    pub(super) fn unplug(&self, link: &Link, netns: Option<&Netns>, owner: &str) -> Result<()> {
        if link.segment.kind != Kind::Block {
            self.created
                .members(&link.network)
                .leave(link.address, owner)?;
        }
        let is_leased = || {
            Route::open()?
                .find(&port_name(link.address))
                .map(|port| port.is_some())
        };
        // A lease without the namespace may be another container's.
        if netns.is_some() || !is_leased().map_err(cannot("look for an interface"))? {
            link.end_flows(netns);
        }
        let remove = |netns: &Netns| netns.enter(|| Route::open()?.remove_link(&link.interface));
        netns
            .map_or(Ok(()), remove)
            .map_err(cannot("remove an interface"))
    }

    /// Removes the bridges that no container is on, unless another directory has them. It waits for as
    /// long as the kernel goes on removing dead links. Says whether there were any.
    fn remove_idle_bridges(&self) -> Result<bool> {
        let host = open_route()?;
        let ours = || {
            let all = Bridge::all(&host)?.into_iter();
            Result::Ok(all.filter(|bridge| Claims::allow(&bridge.name, &self.directory)))
        };
        let count_ports = || {
            let claims = Claims::lock()?;
            ours()?
                .map(|bridge| bridge.remove_if_idle(&host, &claims))
                .sum::<Result<usize>>()
        };
        let had_any = ours()?.next().is_some();
        let mut ports = count_ports()?;
        while ports > 0
            && let Some(fewer) = outlast(|| Ok(Some(count_ports()?).filter(|now| *now < ports)))?
        {
            ports = fewer;
        }
        Ok(had_any)
    }

    /// Takes off the host all that no container needs. A created network gets its bridge back with its
    /// next container. Says whether the directory had any bridge. It runs on a ring.
    pub async fn dismantle(self: Arc<Self>) -> Result<bool> {
        if !Claims::exist() {
            return Ok(false);
        }
        let removed = blocking(move || self.remove_idle_bridges()).await;
        host::repair_and_warn(Depth::Sweep).await;
        removed
    }
}
