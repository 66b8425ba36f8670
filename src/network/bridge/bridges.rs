//! An engine's side of the bridge networks: connects its containers, and serves their ports and names.

use std::{cell::RefCell, net::Ipv4Addr, path::Path, rc::Rc, sync::Arc};

use tokio::sync::Mutex;

use super::{
    Bridged, Networks, blocking,
    dns::{Resolver, Scope},
    error::{self, cannot},
    host::{User, Watcher},
    ports::{Entries, Proxy},
    segment::Kind,
    spares::Spares,
};
use crate::{
    network::{Netns, Settings, names},
    spec::{Failure, Id, Name, Publish, Spec},
};

/// The host's ports that an engine holds for one container, and the name server that it runs for it.
#[derive(Default)]
pub struct PortsAndNames {
    proxy: RefCell<Option<Proxy>>,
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
    pub async fn reserve(&self, bridged: &mut Bridged, ports: &[Publish]) -> Result<(), Failure> {
        if !ports.is_empty() {
            let ports = ports.to_vec();
            let held = self.in_turn(move || Ok(Proxy::reserve(&ports))).await??;
            bridged.published = held.iter().map(|(_, publish)| *publish).collect();
            self.proxy.replace(Some(
                Proxy::start(held).map_err(cannot("serve a published port"))?,
            ));
        }
        Ok(())
    }
}

/// One for each engine.
pub struct Bridges {
    networks: Arc<Networks>,
    spares: Rc<Spares>,
    entries: Arc<Entries>,
    watcher: Rc<Watcher>,
}

impl Bridges {
    /// For the engine with the folder `home`, and a `name` that no other engine of the host has. It
    /// touches nothing on the host unless a dead engine of that name has used bridges.
    pub fn new(settings: &Settings, directory: &Path, name: &str, home: &Path) -> Self {
        let networks = Arc::new(Networks::new(directory, settings));
        let entries = Arc::new(Entries::new(directory));
        Self {
            spares: Spares::new(networks.clone()),
            watcher: Watcher::new(User::new(name, home), networks.clone(), entries.clone()),
            networks,
            entries,
        }
    }

    pub fn is_created(&self, network: &Name) -> bool {
        self.networks.created.exists(network)
    }

    /// A namespace that is on the default network already, and that can be given back. Also says
    /// whether an earlier container has used it.
    pub async fn take_spare(&self) -> Result<(Netns, Bridged, bool), Failure> {
        let mut netns = self.spares.take().await?;
        let bridged = Bridged {
            links: Vec::from_iter(netns.link.as_deref().cloned()),
            ..Bridged::default()
        };
        let is_used = std::mem::replace(&mut netns.is_used, true);
        Ok((netns, bridged, is_used))
    }

    /// For a [spare](Self::take_spare) that goes to a container whose root is the host's.
    pub async fn watch_modes(&self, netns: &Netns) {
        self.spares.watch_modes(netns).await;
    }

    /// After [`release`](Self::release). A link to the default network goes, or is kept, with its namespace.
    pub async fn give_back(&self, netns: Netns, bridged: Bridged, reusable: bool) {
        if reusable && self.spares.keep(netns.clone()).await {
            return;
        }
        self.spares.discard(netns.clone());
        if let Some(link) = bridged
            .links
            .into_iter()
            .find(|link| link.segment.kind == Kind::Block)
        {
            // The namespace keeps the address from others until then.
            let end_flows = move || {
                link.end_flows(Some(&netns));
                drop(netns);
            };
            let _ = crate::spawn::off_thread(end_flows).await;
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
        Ok(rewired?)
    }

    /// For a container that has its links: opens its way through the host, and serves its names.
    pub async fn open(
        &self,
        spec: &Spec,
        netns: &Netns,
        bridged: &mut Bridged,
        served: &PortsAndNames,
    ) -> Result<(), Failure> {
        self.watcher.settle().await?;
        bridged.needs_resolver =
            spec.bundle.is_none() && spec.dns.servers.is_empty() && names::has_only_local_servers();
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
            let mut endpoints = spec.endpoints();
            endpoints.retain(|endpoint| {
                bridged
                    .on_created()
                    .any(|link| link.network == endpoint.network)
            });
            resolver.set_scope(Scope {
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
        if let Some(proxy) = &*served.proxy.borrow() {
            proxy.lead_to(address);
        }
        let entries = self.entries.clone();
        let id = id.clone();
        let ports = bridged.published.clone();
        Ok(served
            .in_turn(move || entries.lead(&id, ports, address))
            .await?)
    }

    /// Takes over a live container from an engine that has died. One failure stops no other part.
    pub async fn adopt(
        &self,
        id: &Id,
        spec: &Spec,
        netns: &Netns,
        bridged: &Bridged,
        served: &PortsAndNames,
    ) -> Result<(), Failure> {
        let settled = self.watcher.settle().await.map_err(Failure::from);
        let reserved = served
            .reserve(&mut Bridged::default(), &bridged.published)
            .await;
        let forwarded = self.forward(id, bridged, served).await;
        let named = self.serve_names(spec, netns, bridged, served).await;
        settled.and(reserved).and(forwarded).and(named)
    }

    /// It may be repeated. It leaves a link to the default network to [`give_back`](Self::give_back),
    /// unless the namespace has gone.
    pub async fn release(
        &self,
        id: &Id,
        netns: Option<Netns>,
        bridged: &Bridged,
        served: &PortsAndNames,
    ) -> Result<(), Failure> {
        if let Some(resolver) = served.resolver.take() {
            resolver.end().await;
        }
        self.lead(id, bridged, None, served).await?;
        if let Some(proxy) = served.proxy.take() {
            proxy.end().await;
        }
        let mut links = bridged.links.clone();
        links.retain(|link| link.segment.kind != Kind::Block || netns.is_none());
        if !links.is_empty() {
            let networks = self.networks.clone();
            let id = id.clone();
            let unplug = move || {
                links
                    .iter()
                    .try_for_each(|link| networks.unplug(link, netns.as_ref(), id.as_str()))
            };
            served.in_turn(unplug).await?;
        }
        Ok(())
    }

    /// For an engine that ends with no container left.
    pub async fn close(&self) {
        self.watcher.close().await;
    }
}
