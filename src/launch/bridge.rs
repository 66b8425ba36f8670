//! Puts a container on the built-in bridge networks, and takes it off again.

use std::cell::{Cell, RefCell};

use super::{Acquired, Observer, Resources, network::refusal};
use crate::{
    network::{Bridged, Bridges, Netns, PortsAndNames},
    spec::{Failure, Recycled, Spec},
};

#[derive(Default)]
pub(super) struct OnBridges {
    /// `None` before the namespace is made, and if it has gone while no engine held it.
    pub netns: RefCell<Option<Netns>>,
    /// The namespace is a spare one, and may go to the next container if nothing is left in it.
    pub may_pass_on: Cell<bool>,
    links: RefCell<Bridged>,
    served: PortsAndNames,
}

impl OnBridges {
    pub fn new(links: Bridged) -> Self {
        Self {
            links: links.into(),
            ..Self::default()
        }
    }

    pub fn links(&self) -> Bridged {
        self.links.borrow().clone()
    }

    fn netns(&self) -> Option<Netns> {
        self.netns.borrow().clone()
    }

    /// Gives a namespace that is on the default network already.
    pub async fn take_spare(
        &self,
        bridges: &Bridges,
        resources: &Resources,
        observer: &impl Observer,
    ) -> Result<Netns, Failure> {
        let (netns, mut links, is_used) = bridges.take_spare().await?;
        if is_used {
            observer.acquired(Acquired::Recycled(Recycled::NetworkNamespace));
        }
        self.netns.replace(Some(netns.clone()));
        self.links.replace(links.clone());
        bridges
            .open(&resources.spec, &netns, &mut links, &self.served)
            .await?;
        self.publish(bridges, links, resources, observer).await?;
        Ok(netns)
    }

    pub async fn plug(
        &self,
        bridges: &Bridges,
        netns: Netns,
        resources: &Resources,
        observer: &impl Observer,
    ) -> Result<(), Failure> {
        self.netns.replace(Some(netns));
        let links = self.rewire(bridges, resources, &resources.spec).await?;
        self.publish(bridges, links, resources, observer).await
    }

    async fn rewire(
        &self,
        bridges: &Bridges,
        resources: &Resources,
        spec: &Spec,
    ) -> Result<Bridged, Failure> {
        let netns = self
            .netns()
            .ok_or_else(|| refusal("its network namespace has gone"))?;
        let mut links = self.links();
        let connected = bridges
            .connect(&resources.id, spec, &netns, &mut links, &self.served)
            .await;
        self.links.replace(links.clone());
        connected?;
        bridges.open(spec, &netns, &mut links, &self.served).await?;
        self.links.replace(links.clone());
        Ok(links)
    }

    async fn publish(
        &self,
        bridges: &Bridges,
        mut links: Bridged,
        resources: &Resources,
        observer: &impl Observer,
    ) -> Result<(), Failure> {
        self.served
            .reserve(&mut links, &resources.spec.publish)
            .await?;
        self.links.replace(links.clone());
        observer.acquired(Acquired::Addresses(links.addresses()));
        if links.published().is_empty() {
            return Ok(());
        }
        // Unlike a link, the entry of a port does not go with the namespace.
        observer.record().await?;
        observer.acquired(Acquired::Published(links.published().into()));
        bridges.forward(&resources.id, &links, &self.served).await
    }

    pub async fn reconnect(
        &self,
        bridges: &Bridges,
        resources: &Resources,
        spec: &Spec,
        observer: &impl Observer,
    ) -> Result<(), Failure> {
        let links = self.rewire(bridges, resources, spec).await?;
        observer.acquired(Acquired::Addresses(links.addresses()));
        observer.record().await?;
        resources.write_name_files(resources.hostname().as_deref())?;
        bridges.forward(&resources.id, &links, &self.served).await
    }

    /// Takes up the ports and the name server that a dead engine had.
    pub async fn resume(&self, bridges: &Bridges, resources: &Resources) -> Result<(), Failure> {
        match self.netns() {
            Some(netns) => {
                bridges
                    .adopt(
                        &resources.id,
                        &resources.spec,
                        &netns,
                        &self.links(),
                        &self.served,
                    )
                    .await
            }
            None => Ok(()),
        }
    }

    /// It may be repeated.
    pub async fn release(&self, bridges: &Bridges, resources: &Resources) -> Result<(), Failure> {
        bridges
            .release(&resources.id, self.netns(), &self.links(), &self.served)
            .await?;
        let links = self.links.take();
        if let Some(netns) = self.netns.take() {
            bridges
                .give_back(
                    netns,
                    links,
                    self.may_pass_on.get() && resources.leaves_reusable(),
                )
                .await;
        }
        Ok(())
    }
}
