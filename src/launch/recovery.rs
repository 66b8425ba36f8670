//! Takes up what the containers of a dead engine hold.

use std::{path::PathBuf, rc::Rc, time::Duration};

use super::{
    Inventory, Launcher, Observer, Resources, Running,
    bridge::OnBridges,
    cgroups::{Isolation, Whereabouts},
    cni::OnCni,
    network::Wiring,
    spawned::Spawned,
    storage::Storage,
    transfer::View,
};
use crate::{
    network::Netns,
    output::Capture,
    rootfs::{self, KeptLayer},
    spawn::{self, Child},
    spec::{Failure, Id, Stage, blueprint::Process},
};

impl Launcher {
    /// The name of the kept layer that is written in a scratch folder.
    pub fn layer_in(&self, scratch: u64) -> Result<Option<Id>, Failure> {
        let marked = KeptLayer::marked_in(&self.bases.path(scratch))?;
        Ok(marked.map(|(layer, _)| layer.name().clone()))
    }

    /// Fills `resources` with what a dead engine has recorded.
    pub fn reopen(&self, resources: &Resources, inventory: Inventory, process: Option<Process>) {
        if let Some(scratch) = inventory.scratch {
            let was_given = resources.spec.image.as_deref() == Some(super::GivenRoot::IMAGE);
            let layer = self.roots.layer(&resources.spec).filter(|_| !was_given);
            resources.storage.set(Storage {
                scratch,
                is_shifted: inventory.is_shifted,
                claim: layer.as_ref().and_then(|layer| layer.claim().ok()).into(),
                layer,
                pin: None.into(),
                has_quota: resources.spec.limits.disk.is_some().into(),
                stop_signal: inventory.stop_signal,
                extras: inventory.extras,
            });
        }
        let cgroup = match (inventory.cgroup, inventory.cgroup_at) {
            (Some(lease), _) => Some((self.cgroups.open(&lease), Whereabouts::Leased(lease))),
            (None, handle) => handle.map(|handle| (handle.open(), Whereabouts::At(handle))),
        };
        if let Some((cgroup, whereabouts)) = cgroup {
            resources.isolation.set(Isolation {
                cgroup: cgroup.into(),
                whereabouts,
                process: process.map(Rc::new),
                writes_start_note: inventory.writes_start_note,
            });
        }
        if let Some(attachment) = inventory.attachment {
            resources.wiring.set(Wiring::Cni(OnCni::new(*attachment)));
        } else if let Some(links) = inventory.bridged {
            resources
                .wiring
                .set(Wiring::Bridges(OnBridges::new(*links)));
        }
        resources.spawned.set(Spawned {
            identity: inventory.process,
            ..Spawned::default()
        });
    }

    /// Takes up a first process that is still alive. One that has yet to execute its command is
    /// not entered in the inventory, so that it is looked for in the same way next time.
    pub fn adopt(&self, resources: &Resources, child: Child, has_run: bool) {
        let netns = || {
            Netns::of_process(child.pid())
                .ok()
                .filter(|_| !child.has_ended())
        };
        match resources.wiring.get().as_deref() {
            Some(Wiring::Bridges(bridges)) => drop(bridges.netns.replace(netns())),
            Some(Wiring::Cni(cni)) => {
                self.cni.adopt(&cni.attachment());
                cni.netns.replace(netns());
            }
            _ => {}
        }
        let needs_view = View::is_needed(&resources.spec);
        let view = (needs_view || resources.spec.layer.is_some()).then(|| View::of(&child).ok());
        let view = view.flatten().inspect(|view| resources.pin_root(view));
        let spawned = resources.spawned.set(Spawned {
            identity: resources.identity().or(has_run.then(|| child.identity())),
            view: view.filter(|_| needs_view).into(),
            ..Spawned::default()
        });
        let extras = resources
            .storage
            .get()
            .and_then(|storage| storage.extras.clone());
        spawned.running.set(Running::new(child, extras));
    }

    /// Takes up the ports and the name server of an adopted container.
    pub async fn resume_network(&self, resources: &Resources) -> Result<(), Failure> {
        match resources.wiring.get().as_deref() {
            Some(Wiring::Bridges(bridges)) => bridges.resume(&self.bridges, resources).await,
            _ => Ok(()),
        }
    }

    /// Goes on with the logs that a dead engine was writing.
    pub fn reopen_logs(&self, resources: &Resources) {
        let to = resources.destination(true);
        let capture = Capture::reopen(
            &resources.folder,
            &self.scratch_of(resources),
            to.limit,
            to.rotate,
        );
        resources.note_times(&resources.streams.capture.set(capture), true);
    }

    /// Removes the cgroups and scratch folders that none of `all` has. Among those are the cgroups
    /// of plugins, which must be dead before any DEL. Returns what could not be done.
    pub async fn remove_strays(&self, all: &[&Resources], timeout: Duration) -> Vec<Failure> {
        let mut leases = Vec::new();
        let mut scratch = Vec::new();
        for inventory in all.iter().map(|resources| resources.inventory()) {
            leases.extend(inventory.cgroup);
            scratch.extend(inventory.scratch);
        }
        let strays = self.cgroups.strays(&leases);
        let mut results =
            futures_util::future::join_all(strays.iter().map(|stray| stray.destroy(timeout))).await;
        results.push(self.bases.recover(&scratch));
        results.into_iter().filter_map(Result::err).collect()
    }

    /// Takes a container that a dead engine had not yet started back to having nothing. `files` are
    /// those in its folder.
    pub async fn undo(
        &self,
        resources: &Resources,
        files: Vec<PathBuf>,
        observer: &impl Observer,
    ) -> Result<(), Failure> {
        self.release_network(resources, 0, observer).await?;
        resources.release_cgroup().await?;
        resources.isolation.take();
        if let Some(storage) = resources.storage.get() {
            storage.release(&self.bases, false).await?;
        }
        resources.storage.take();
        self.release_leases(&resources.id)?;
        let removed =
            spawn::off_thread(move || files.iter().try_for_each(|path| rootfs::remove(path)));
        removed
            .await
            .map_err(Stage::Destroying.cannot("start a thread"))?
    }
}
