//! The bridge networks that were created, and where a container is on them.

use std::{collections::HashMap, net::Ipv4Addr, sync::Arc};

use ipnet::Ipv4Net;
use tokio::{sync::OnceCell, task::spawn_local};

use super::{ApiError, Code, Service, Shared};
use crate::{
    network::{self, BridgeError, Definition, Options},
    spec::{Name, Network, Status},
};

pub struct Networks {
    pub bridges: Arc<network::Networks>,
    /// By the id of a network, as far as it has been seen. Another process may have changed that.
    names: Shared<HashMap<String, Name>>,
    dismantled: OnceCell<()>,
}

impl Networks {
    pub fn new(bridges: network::Networks) -> Self {
        Self {
            bridges: bridges.into(),
            names: Shared::default(),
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
        self.with_bridges(move |bridges| bridges.created.get(&name))
            .await
    }

    /// In the order of their names.
    pub async fn created_networks(&self) -> Result<Vec<Definition>, BridgeError> {
        let all = self.with_bridges(|bridges| bridges.created.list()).await?;
        let names = all
            .iter()
            .map(|network| (network.id.clone(), network.name.clone()));
        *self.networks.names.lock() = names.collect();
        Ok(all)
    }

    /// The network of that name or id, or else all whose ids start so.
    pub async fn networks_called(&self, text: &Name) -> Result<Vec<Definition>, BridgeError> {
        let name = self.networks.names.lock().get(text.as_str()).cloned();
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
        self.networks
            .names
            .lock()
            .insert(made.id.clone(), made.name.clone());
        Ok(made)
    }

    pub async fn remove_network(&self, network: &Definition) -> Result<(), BridgeError> {
        let name = network.name.clone();
        self.with_bridges(move |bridges| bridges.remove(&name))
            .await?;
        self.networks.names.lock().remove(&network.id);
        Ok(())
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
