//! Puts a container on the built-in bridge networks, and takes it off again.

use super::{
    Acquired, Launcher, Observer, Resources, network::write_name_files, provision::Resolved,
};
use crate::{
    network::{Bridged, Netns},
    spec::{Endpoint, Failure, Network, Recycled, Spec, Stage, blueprint::Namespace},
};

impl Launcher {
    /// Otherwise `network` is CNI's. A file of that name replaces the default network.
    pub(super) fn is_bridged(&self, network: &str, spec: &Spec) -> bool {
        match network {
            _ if spec.endpoints.is_some() => true,
            Network::BRIDGE => !self.cni.may_define(network),
            _ => network
                .parse()
                .is_ok_and(|name| self.bridges.is_created(&name)),
        }
    }

    pub(super) async fn bridge(
        &self,
        resolved: &mut Resolved,
        it: &Resources,
        observer: &impl Observer,
    ) -> Result<(), Failure> {
        let takes_spare = self.recycles
            && it.spec.bundle.is_none()
            && it.spec.endpoints() == [Endpoint::default_bridge()];
        if !takes_spare {
            let netns = Netns::create().await?;
            (resolved.options.joins).insert(Namespace::Network, netns.fd().clone());
            return self.plug(netns, it, observer).await;
        }
        let (netns, bridged, is_used) = self.bridges.take_spare().await?;
        if is_used {
            observer.acquired(Acquired::Recycled(Recycled::NetworkNamespace));
        }
        resolved.join_pooled(&netns, &it.spec);
        it.netns
            .replace(Some((netns, self.may_pass_on_namespace(resolved, it))));
        self.publish(bridged, it, observer).await
    }

    /// For a namespace that has no link yet.
    pub(super) async fn plug(
        &self,
        netns: Netns,
        it: &Resources,
        observer: &impl Observer,
    ) -> Result<(), Failure> {
        it.netns.replace(Some((netns, false)));
        self.publish(self.rewire(it, &it.spec).await?, it, observer)
            .await
    }

    async fn rewire(&self, it: &Resources, spec: &Spec) -> Result<Bridged, Failure> {
        let held = it
            .netns
            .borrow()
            .clone()
            .zip(it.inventory().bridged.clone());
        let ((netns, _), mut bridged) =
            held.ok_or_else(|| Failure::new(Stage::Isolating, "it is on no bridge network"))?;
        let connected = self
            .bridges
            .connect(&it.id, spec, &netns, &mut bridged, &it.tenant)
            .await;
        it.inventory.borrow_mut().bridged = Some(bridged.clone());
        connected.map(|()| *bridged)
    }

    async fn publish(
        &self,
        mut bridged: Bridged,
        it: &Resources,
        observer: &impl Observer,
    ) -> Result<(), Failure> {
        it.tenant.reserve(&mut bridged, &it.spec.publish)?;
        it.inventory.borrow_mut().bridged = Some(bridged.clone().into());
        observer.acquired(Acquired::Addresses(bridged.addresses()));
        if bridged.published().is_empty() {
            return Ok(());
        }
        // Unlike a link, the entry of a port does not go with the namespace.
        observer.record().await?;
        observer.acquired(Acquired::Published(bridged.published().into()));
        self.bridges.forward(&it.id, &bridged, &it.tenant).await
    }

    /// Puts a running container on the networks of `spec`, and on no others.
    pub async fn reconnect(
        &self,
        it: &Resources,
        spec: &Spec,
        observer: &impl Observer,
    ) -> Result<(), Failure> {
        it.keep_from_recycling();
        let bridged = self.rewire(it, spec).await?;
        observer.acquired(Acquired::Addresses(bridged.addresses()));
        observer.record().await?;
        let hostname = std::fs::read_to_string(it.folder.join("hostname")).ok();
        write_name_files(it, &hostname.map(|it| it.trim_end().into()))?;
        self.bridges.forward(&it.id, &bridged, &it.tenant).await
    }

    /// Takes up the ports and the name server of a container that a dead engine has left running.
    pub async fn resume_network(&self, it: &Resources) -> Result<(), Failure> {
        let held = it
            .netns
            .borrow()
            .clone()
            .zip(it.inventory().bridged.clone());
        match held {
            Some(((netns, _), bridged)) => {
                self.bridges
                    .adopt(&it.spec, &netns, &bridged, &it.tenant)
                    .await
            }
            None => Ok(()),
        }
    }

    pub(super) async fn unplug(&self, it: &Resources) -> Result<(), Failure> {
        let Some(bridged) = it.inventory().bridged.clone() else {
            return Ok(());
        };
        let netns = it.netns.borrow().clone().map(|(netns, _)| netns);
        self.bridges
            .release(&it.id, netns, &bridged, &it.tenant)
            .await?;
        it.inventory.borrow_mut().bridged = None;
        if let Some((netns, may_be_passed_on)) = it.netns.take() {
            self.bridges
                .give_back(netns, may_be_passed_on && it.leaves_reusable())
                .await;
        }
        Ok(())
    }
}
