//! Puts a container on a CNI network, and takes it off again.

use std::{cell::RefCell, time::Duration};

use super::{Acquired, Launcher, Observer, resources::Held};
use crate::{
    cgroup::Cgroup,
    network::{Attachment, Netns},
    spawn::Placement,
    spec::{Failure, Spec},
};

/// For the plugins of an earlier attempt to die.
const PLUGIN_TIMEOUT: Duration = Duration::from_secs(5);

pub(super) struct OnCni {
    /// `None` before the namespace is made, and if it has gone while no engine held it.
    pub netns: RefCell<Option<Netns>>,
    attachment: RefCell<Attachment>,
    /// The cgroup of the plugins that ran last.
    plugins: Held<Cgroup>,
}

/// Notes how far ADD has got, also when it is cancelled.
struct Adding<'a> {
    on: &'a OnCni,
    attachment: Attachment,
}

impl Drop for Adding<'_> {
    fn drop(&mut self) {
        self.on.attachment.replace(self.attachment.clone());
    }
}

impl OnCni {
    pub fn new(attachment: Attachment) -> Self {
        Self {
            netns: RefCell::default(),
            attachment: attachment.into(),
            plugins: Held::default(),
        }
    }

    pub fn attachment(&self) -> Attachment {
        self.attachment.borrow().clone()
    }

    pub async fn add(
        &self,
        launcher: &Launcher,
        netns: Netns,
        spec: &Spec,
        observer: &impl Observer,
    ) -> Result<(), Failure> {
        self.netns.replace(Some(netns.clone()));
        let mut adding = Adding {
            on: self,
            attachment: self.attachment(),
        };
        // An address that a plugin gives out outlives a restart of the host, so its record has to.
        observer.record().await?;
        let placement = self.new_cgroup(launcher).await?;
        let explain = |detail: &str| observer.blocked_on(detail);
        let added = launcher
            .cni
            .add(&mut adding.attachment, &netns, &placement, &explain)
            .await;
        observer.acquired(Acquired::Addresses(adding.attachment.addresses()));
        observer.acquired(Acquired::Published(spec.publish.clone()));
        added
    }

    /// It may be repeated.
    pub async fn delete(
        &self,
        launcher: &Launcher,
        observer: &impl Observer,
    ) -> Result<(), Failure> {
        let placement = self.new_cgroup(launcher).await?;
        let netns = self.netns.borrow().clone();
        let explain = |detail: &str| observer.blocked_on(detail);
        let deleted = launcher
            .cni
            .del(&self.attachment(), netns.as_ref(), &placement, &explain)
            .await;
        deleted.and(self.end_plugins().await)
    }

    /// A new cgroup for plugins, once none of the earlier ones is alive.
    async fn new_cgroup(&self, launcher: &Launcher) -> Result<Placement, Failure> {
        self.end_plugins().await?;
        let cgroup = self.plugins.set(launcher.cgroups.reserve_for_helper());
        cgroup.create().await?;
        cgroup.placement()
    }

    async fn end_plugins(&self) -> Result<(), Failure> {
        if let Some(cgroup) = self.plugins.get() {
            cgroup.destroy(PLUGIN_TIMEOUT).await?;
            self.plugins.take();
        }
        Ok(())
    }
}
