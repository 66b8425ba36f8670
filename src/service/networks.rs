//! The bridge networks that were created, and where a container is on them.

use std::{collections::HashMap, net::Ipv4Addr, sync::Arc};

use ipnet::Ipv4Net;
use tokio::{sync::OnceCell, task::spawn_local};

use super::{ApiError, Code, Service, Shared, notices::Topic};
use crate::{
    network::{self, BridgeError, Definition, Options},
    spec::{Digest, Id, Name, Network, Spec, Status},
};

pub struct Networks {
    pub bridges: Arc<network::Networks>,
    seen: Shared<Seen>,
    dismantled: OnceCell<()>,
}

/// The created networks as this front has last seen them. Another process may have changed them.
#[derive(Default)]
struct Seen {
    names: HashMap<String, Name>,
    ids: HashMap<Name, String>,
}

impl Seen {
    fn add(&mut self, network: &Definition) {
        self.remove(&network.name);
        self.names.insert(network.id.clone(), network.name.clone());
        self.ids.insert(network.name.clone(), network.id.clone());
    }

    fn remove(&mut self, name: &Name) {
        if let Some(id) = self.ids.remove(name) {
            self.names.remove(&id);
        }
    }
}

/// The networks that are always there, each with Docker's name for its driver.
pub const PREDEFINED: [(&str, &str); 3] = [
    (Network::BRIDGE, "bridge"),
    ("host", "host"),
    ("none", "null"),
];

pub const CREATED_DRIVER: &str = "bridge";

pub fn predefined_id(name: &str) -> String {
    Digest::of(name).hex()
}

/// The attributes that every notice about a network has.
fn describe(name: &str, driver: &str) -> Vec<(&'static str, String)> {
    vec![("name", name.into()), ("type", driver.into())]
}

impl Networks {
    pub fn new(bridges: network::Networks) -> Self {
        Self {
            bridges: bridges.into(),
            seen: Shared::default(),
            dismantled: OnceCell::new(),
        }
    }
}

/// A container's place on one network.
pub struct Attachment {
    pub network: Name,
    pub address: Ipv4Addr,
    pub prefix_length: u8,
}

impl Attachment {
    pub fn is_on_default_bridge(&self) -> bool {
        self.network.as_str() == Network::BRIDGE
    }
}

pub fn attachments(status: &Status) -> impl Iterator<Item = Attachment> {
    let places = status.spec.endpoints().into_iter().zip(&status.addresses);
    places.filter_map(|(endpoint, address)| {
        let (address, prefix_length) = address.split_once('/')?;
        Some(Attachment {
            network: endpoint.network,
            address: address.parse().ok()?,
            prefix_length: prefix_length.parse().ok()?,
        })
    })
}

impl Service {
    async fn with_bridges<T: Send + 'static>(
        &self,
        job: impl FnOnce(&network::Networks) -> T + Send + 'static,
    ) -> T {
        let bridges = self.networks.bridges.clone();
        let done = self.on_disk(move |_| job(&bridges)).await;
        self.networks.bridges.announce().await;
        done
    }

    pub async fn created_network(&self, name: &Name) -> Result<Definition, BridgeError> {
        let name = name.clone();
        let network = self
            .with_bridges(move |bridges| bridges.created.get(&name))
            .await?;
        self.networks.seen.lock().add(&network);
        Ok(network)
    }

    /// In the order of their names.
    pub async fn created_networks(&self) -> Result<Vec<Definition>, BridgeError> {
        let all = self.with_bridges(|bridges| bridges.created.list()).await?;
        let mut seen = Seen::default();
        all.iter().for_each(|network| seen.add(network));
        *self.networks.seen.lock() = seen;
        Ok(all)
    }

    /// The network of that name or id, or else all whose ids start so.
    pub async fn networks_called(&self, text: &Name) -> Result<Vec<Definition>, BridgeError> {
        let name = self.networks.seen.lock().names.get(text.as_str()).cloned();
        match self.created_network(name.as_ref().unwrap_or(text)).await {
            Ok(network) if name.is_none() || network.id == text.as_str() => {
                return Ok(vec![network]);
            }
            Ok(_) | Err(BridgeError::Unknown(_)) => {}
            Err(error) => return Err(error),
        }
        if !text.as_str().bytes().all(|digit| digit.is_ascii_hexdigit()) {
            return Ok(Vec::new());
        }
        let mut all = self.created_networks().await?;
        all.retain(|network| network.id.starts_with(text.as_str()));
        Ok(all)
    }

    pub async fn create_network(
        &self,
        name: Name,
        options: Options,
    ) -> Result<Definition, BridgeError> {
        let made = self
            .with_bridges(move |bridges| bridges.create(name, options))
            .await?;
        self.networks.seen.lock().add(&made);
        self.notice_created("create", &made);
        Ok(made)
    }

    pub async fn remove_network(&self, network: &Definition) -> Result<(), BridgeError> {
        let name = network.name.clone();
        self.with_bridges(move |bridges| bridges.remove(&name))
            .await?;
        self.networks.seen.lock().remove(&network.name);
        self.notice_created("destroy", network);
        Ok(())
    }

    /// The created networks that `spec` is on, without any that cannot be read.
    pub async fn created_networks_of(&self, spec: &Spec) -> Vec<Definition> {
        let mut created = Vec::new();
        for endpoint in spec.endpoints() {
            if endpoint.network.as_str() != Network::BRIDGE {
                created.extend(self.created_network(&endpoint.network).await);
            }
        }
        created
    }

    fn notice_created(&self, action: &str, network: &Definition) {
        let attributes = describe(network.name.as_str(), CREATED_DRIVER);
        (self.notices).add(Topic::Network, action, &network.id, attributes);
    }

    /// That `container` joins or leaves a network. A CNI network gets no notice, since Docker's API does not show it.
    pub fn notice_member(&self, action: &str, name: &str, container: &Id) {
        let (id, driver) = match PREDEFINED.into_iter().find(|(own, _)| *own == name) {
            Some((_, driver)) => (Some(predefined_id(name)), driver),
            None => {
                let id_of = |name: Name| self.networks.seen.lock().ids.get(&name).cloned();
                (name.parse().ok().and_then(id_of), CREATED_DRIVER)
            }
        };
        let Some(id) = id else { return };
        let mut attributes = describe(name, driver);
        attributes.push(("container", container.to_string()));
        self.notices.add(Topic::Network, action, id, attributes);
    }

    /// Its subnet and its gateway.
    pub async fn default_network(&self) -> Result<(Ipv4Net, Ipv4Addr), BridgeError> {
        self.with_bridges(network::Networks::default_network).await
    }

    /// After a shutdown, takes the bridges and their rules off the host. Every caller waits for that.
    pub async fn dismantle_networks(&self) {
        let dismantle = || async {
            if let Ok(Err(error)) = spawn_local(self.networks.bridges.clone().dismantle()).await {
                tracing::warn!("{error}");
            }
        };
        self.networks.dismantled.get_or_init(dismantle).await;
    }

    /// An address at which containers reach the host.
    pub async fn host_address(&self) -> Result<Ipv4Addr, ApiError> {
        let address = self.with_bridges(network::Networks::host_address).await;
        address.map_err(|error| Code::Internal.because(error.to_string()))
    }
}
