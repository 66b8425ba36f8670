//! The built-in networks: Linux bridges that sortie sets up itself, with no plugin.

mod dns;
mod error;
mod firewall;
mod ipv6;
mod networks;
mod probe;
mod segment;
mod spares;

use std::{
    cell::{Cell, RefCell},
    net::Ipv4Addr,
    os::fd::OwnedFd,
    path::Path,
    rc::Rc,
    sync::Arc,
    time::{Duration, Instant},
};

use serde::{Deserialize, Serialize};
use tokio::sync::Mutex;

use self::{
    dns::{Resolver, Scope},
    error::cannot,
    segment::Kind,
    spares::Spares,
};
pub use self::{
    error::Error,
    ipv6::Ipv6,
    networks::{Definition, Networks, Options},
    probe::probe_bridges,
    segment::Link,
};
use super::{Netns, Settings, netlink::Route, reservation::reserve};
use crate::{
    spawn,
    spec::{Endpoint, Failure, Id, Publish, Spec},
};

/// How long the rules in iptables are trusted to be still there.
const RULES_TRUSTED: Duration = Duration::from_secs(60);

/// A container's place on bridge networks, in the form that is journaled.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Bridged {
    links: Vec<Link>,
    /// With the ports of the host that were chosen.
    published: Vec<Publish>,
}

impl Bridged {
    /// With their prefix lengths, in the order of the endpoints; those of IPv6 after all others.
    pub fn addresses(&self) -> Vec<String> {
        let ipv4 = self
            .links
            .iter()
            .map(|link| format!("{}/{}", link.address, link.segment.subnet.prefix()));
        let ipv6 = self.links.iter().filter_map(|link| {
            Some(format!(
                "{}/{}",
                link.address6?,
                link.segment.ipv6?.subnet.prefix()
            ))
        });
        ipv4.chain(ipv6).collect()
    }

    pub fn published(&self) -> &[Publish] {
        &self.published
    }

    /// The name server inside the container, if it has one.
    pub(super) fn name_server(&self) -> Option<Ipv4Addr> {
        self.links
            .iter()
            .any(|link| link.segment.kind != Kind::Block)
            .then_some(dns::ADDRESS)
    }

    /// The link that has the default route and the published ports.
    fn way_out(&self) -> Option<&Link> {
        self.links
            .iter()
            .find(|link| link.segment.kind != Kind::Internal)
    }

    /// Takes away and adds links until they are those of `endpoints`. After an error it still says
    /// what there is.
    fn rewire(
        &mut self,
        networks: &Networks,
        netns: &Netns,
        endpoints: &[Endpoint],
        id: &Id,
    ) -> error::Result<()> {
        let place = |link: &Link| {
            endpoints
                .iter()
                .position(|endpoint| endpoint.network == link.network)
        };
        while let Some(index) = self.links.iter().position(|link| place(link).is_none()) {
            unplug(networks, &self.links[index], Some(netns), id)?;
            self.links.remove(index);
        }
        for endpoint in endpoints {
            if let Some(link) = self
                .links
                .iter()
                .find(|link| link.network == endpoint.network)
            {
                networks.enter(link, id.as_str(), &endpoint.aliases)?;
                continue;
            }
            let mut names = (0..).map(|number| format!("eth{number}"));
            let name = names.find(|name| self.links.iter().all(|link| link.interface != *name));
            self.links.push(networks.plug(
                netns,
                name.unwrap_or_default(),
                endpoint,
                id.as_str(),
            )?);
        }
        self.links.sort_by_key(place);
        let open = self
            .links
            .iter()
            .filter(|link| link.segment.kind != Kind::Internal);
        let ipv6 = open
            .filter_map(|link| link.segment.ipv6)
            .map(|ipv6| ipv6.gateway().into())
            .take(1);
        let mut gateways = self
            .way_out()
            .map(|link| link.segment.gateway.into())
            .into_iter()
            .chain(ipv6);
        netns
            .enter(|| gateways.try_for_each(|gateway| Route::open()?.set_gateway(gateway)))
            .map_err(cannot("set the default route"))
    }
}

/// Without its namespace, a link has gone or is about to.
fn unplug(networks: &Networks, link: &Link, netns: Option<&Netns>, id: &Id) -> error::Result<()> {
    networks.leave(link, id.as_str())?;
    let remove = |netns: &Netns| netns.enter(|| Route::open()?.remove_link(&link.interface));
    netns
        .map_or(Ok(()), remove)
        .map_err(cannot("remove an interface"))
}

async fn blocking<T: Send + 'static>(
    work: impl FnOnce() -> error::Result<T> + Send + 'static,
) -> error::Result<T> {
    spawn::off_thread(work)
        .await
        .map_err(cannot("start a thread"))?
}

/// The host's ports that an engine holds for one container, and the name server that it runs for it.
#[derive(Default)]
pub struct PortsAndNames {
    ports: RefCell<Vec<OwnedFd>>,
    resolver: RefCell<Option<Resolver>>,
    /// Held by work on another thread, which goes on when a stop has dropped its step.
    busy: Arc<Mutex<()>>,
}

impl PortsAndNames {
    async fn in_turn<T: Send + 'static>(
        &self,
        work: impl FnOnce() -> error::Result<T> + Send + 'static,
    ) -> error::Result<T> {
        let turn = self.busy.clone().lock_owned().await;
        blocking(move || (work(), turn).0).await
    }

    /// Holds the host's ports, and chooses those that are 0. It must be recorded before
    /// [`Bridges::forward`].
    pub fn reserve(&self, bridged: &mut Bridged, ports: &[Publish]) -> Result<(), Failure> {
        let (sockets, published): (Vec<_>, _) =
            ports.iter().map(reserve).collect::<Result<_, _>>()?;
        self.ports.replace(sockets.into_iter().flatten().collect());
        bridged.published = published;
        Ok(())
    }
}

/// One for each engine. Making it touches nothing on the host.
pub struct Bridges {
    networks: Arc<Networks>,
    spares: Rc<Spares>,
    /// Tells this directory's containers from those of the same id in another.
    suffix: u32,
    rules_seen: Cell<Instant>,
}

impl Bridges {
    pub fn new(settings: &Settings, directory: &Path) -> Self {
        let networks = Arc::new(Networks::new(directory, settings));
        Self {
            spares: Spares::new(networks.clone()),
            networks,
            suffix: crc32fast::hash(directory.as_os_str().as_encoded_bytes()),
            rules_seen: Instant::now().into(),
        }
    }

    pub fn is_created(&self, network: &Id) -> bool {
        self.networks.exists(network)
    }

    /// A namespace that is on the default network already, and that can be given back. Also says
    /// whether an earlier container has used it.
    pub async fn take_spare(&self) -> Result<(Netns, Bridged, bool), Failure> {
        let mut netns = self.spares.take().await?;
        self.pass_iptables().await;
        let bridged = Bridged {
            links: Vec::from_iter(netns.link.as_deref().cloned()),
            ..Bridged::default()
        };
        let is_used = std::mem::replace(&mut netns.is_used, true);
        Ok((netns, bridged, is_used))
    }

    pub async fn give_back(&self, netns: Netns, reusable: bool) {
        match reusable {
            true => self.spares.keep(netns).await,
            false => self.spares.discard(netns),
        }
    }

    /// Only the launch that has made a bridge waits for it.
    async fn pass_iptables(&self) {
        self.networks.pass_iptables().await;
        if self.rules_seen.get().elapsed() > RULES_TRUSTED {
            self.rules_seen.set(Instant::now());
            tokio::task::spawn_local(firewall::pass("iptables"));
        }
    }

    /// Puts the container on the networks of `spec` and on no others. Also after a failure,
    /// `bridged` says where it is.
    pub async fn connect(
        &self,
        id: &Id,
        spec: &Spec,
        netns: &Netns,
        bridged: &mut Bridged,
        served: &PortsAndNames,
    ) -> Result<(), Failure> {
        let networks = self.networks.clone();
        let inside = netns.clone();
        let endpoints = spec.endpoints();
        let id = id.clone();
        let mut changed = bridged.clone();
        let rewired;
        (rewired, *bridged) = served
            .in_turn(move || Ok((changed.rewire(&networks, &inside, &endpoints, &id), changed)))
            .await?;
        self.pass_iptables().await;
        rewired?;
        self.serve_names(spec, netns, bridged, served).await
    }

    async fn serve_names(
        &self,
        spec: &Spec,
        netns: &Netns,
        bridged: &Bridged,
        served: &PortsAndNames,
    ) -> Result<(), Failure> {
        if served.resolver.borrow().is_none() && bridged.name_server().is_some() {
            let started = Resolver::start(self.networks.clone(), netns.clone()).await;
            served.resolver.replace(Some(
                started.map_err(cannot("start the container's name server"))?,
            ));
        }
        if let Some(resolver) = &*served.resolver.borrow() {
            let is_created = |endpoint: &Endpoint| {
                bridged.links.iter().any(|link| {
                    link.network == endpoint.network && link.segment.kind != Kind::Block
                })
            };
            let endpoints = spec.endpoints().into_iter().filter(is_created).collect();
            resolver.scope.replace(Scope {
                endpoints,
                servers: spec.dns.servers.clone(),
                is_closed: bridged.way_out().is_none(),
            });
        }
        Ok(())
    }

    /// Leads its published ports to it.
    pub async fn forward(
        &self,
        id: &Id,
        bridged: &Bridged,
        served: &PortsAndNames,
    ) -> Result<(), Failure> {
        self.lead(
            id,
            bridged,
            bridged.way_out().map(|link| link.address),
            served,
        )
        .await
    }

    async fn lead(
        &self,
        id: &Id,
        bridged: &Bridged,
        address: Option<Ipv4Addr>,
        served: &PortsAndNames,
    ) -> Result<(), Failure> {
        if bridged.published.is_empty() {
            return Ok(());
        }
        let owner = format!("{id}-{:08x}", self.suffix);
        let ports = bridged.published.clone();
        Ok(served
            .in_turn(move || firewall::forward(&owner, &ports, address))
            .await?)
    }

    /// Takes over a live container from an engine that has died.
    pub async fn adopt(
        &self,
        spec: &Spec,
        netns: &Netns,
        bridged: &Bridged,
        served: &PortsAndNames,
    ) -> Result<(), Failure> {
        let reserved = served.reserve(&mut Bridged::default(), &bridged.published);
        self.serve_names(spec, netns, bridged, served)
            .await
            .and(reserved)
    }

    /// It may be repeated. A link to the default network goes, or is kept, with its namespace.
    pub async fn release(
        &self,
        id: &Id,
        netns: Option<Netns>,
        bridged: &Bridged,
        served: &PortsAndNames,
    ) -> Result<(), Failure> {
        served.resolver.take();
        self.lead(id, bridged, None, served).await?;
        served.ports.take();
        let mut links = bridged.links.clone();
        links.retain(|link| link.segment.kind != Kind::Block);
        if !links.is_empty() {
            let networks = self.networks.clone();
            let id = id.clone();
            served
                .in_turn(move || {
                    links
                        .iter()
                        .try_for_each(|link| unplug(&networks, link, netns.as_ref(), &id))
                })
                .await?;
        }
        Ok(())
    }
}
