//! The third step: a container gets its cgroup, and then its network.

use std::{os::fd::AsFd, rc::Rc, sync::Arc};

use super::{
    Acquired, Launcher, Observer, Provisioned, Resources, Sandbox, bridge::OnBridges, cni::OnCni,
    transfer::Unplaced,
};
use crate::{
    network::{Netns, NetnsAhead, Pool, Reach, Watch, write_names},
    rootfs::DEFAULT_MAP,
    spawn::{self, Gate},
    spec::{
        Endpoint, Failure, Network, PortRange, Recycled, Spec, Stage,
        blueprint::{Blueprint, Namespace},
    },
};

/// With fewer live containers, a network namespace is quick to tear down.
const CROWD: usize = 128;

/// What a container has of a network that needs a release.
pub(super) enum Wiring {
    /// A namespace with only loopback, which may go back to the pool.
    Pooled(Netns),
    Bridges(OnBridges),
    Cni(OnCni),
    /// The check of `ports` on the host's network.
    Ports(Rc<Watch>),
}

/// It has its cgroup and its network, and no process yet.
pub struct Isolated {
    pub(super) sandbox: Sandbox,
    pub(super) unplaced: Option<Box<Unplaced>>,
    /// It is connected once the child has made its network namespace.
    pub(super) late_wiring: Option<Rc<Wiring>>,
}

pub(super) fn refusal(message: &str) -> Failure {
    Failure::new(Stage::Isolating, message)
}

/// Such a user namespace makes the container's other namespaces, which therefore cannot exist before it.
fn has_user_namespace(blueprint: &Blueprint) -> bool {
    blueprint.namespaces.contains_key(&Namespace::User)
}

impl Provisioned {
    fn join(&mut self, netns: &Netns) {
        self.options
            .joins
            .insert(Namespace::Network, netns.fd().clone());
    }

    /// Puts the container in a namespace that passes from one container to the next.
    fn join_pooled(&mut self, netns: &Netns, spec: &Spec) {
        let blueprint = &mut self.layout.blueprint;
        blueprint.open_network &= !netns.has_open_ports();
        // Any of these mounts could cover the sysctls, if only through a link in the image.
        let has_own_mounts = spec.mount_targets().next().is_some()
            || !spec.devices.is_empty()
            || spec.blobs().next().is_some();
        if blueprint.open_network && !has_own_mounts {
            netns.note_open_ports();
        }
        self.join(netns);
    }

    fn join_pod(&mut self, parent: &Resources) -> Result<(), Failure> {
        let blueprint = &self.layout.blueprint;
        let running = parent
            .running()
            .ok_or_else(|| refusal("its parent has ended"))?;
        let pidfd = running.child().as_fd().try_clone_to_owned();
        let pidfd = Arc::new(pidfd.map_err(Stage::Isolating.cannot("join the pod"))?);
        parent.keep_from_recycling();
        if !rustix::process::geteuid().is_root() {
            let ours = &blueprint.process;
            if parent
                .process()
                .is_some_and(|theirs| (theirs.uid, theirs.gid) != (ours.uid, ours.gid))
            {
                return Err(refusal(
                    "without root a pod has one user: give the child the `user` of its parent",
                ));
            }
        } else if !blueprint.uid_map.is_empty() && !self.layout.is_shifted {
            let userns = parent.spec.userns.as_ref();
            let theirs = userns.map(|userns| userns.uid_map.first().unwrap_or(&DEFAULT_MAP));
            if theirs != blueprint.uid_map.first() {
                return Err(refusal(
                    "a child with `userns` needs a parent with the same",
                ));
            }
        }
        let mut kinds = vec![Namespace::Ipc];
        kinds.extend((!parent.uses_host_network()).then_some(Namespace::Network));
        kinds.extend(has_user_namespace(blueprint).then_some(Namespace::User));
        self.options
            .joins
            .extend(kinds.into_iter().map(|kind| (kind, pidfd.clone())));
        Ok(())
    }
}

impl Launcher {
    pub async fn isolate(
        &self,
        mut provisioned: Provisioned,
        resources: &Resources,
        observer: &impl Observer,
    ) -> Result<Isolated, Failure> {
        if let Some(watch) = resources.parent.get().and_then(|parent| parent.ports()) {
            watch.expect_child();
        }
        let cgroup = self
            .make_cgroup(&mut provisioned, resources, observer)
            .await?;
        let mut late_wiring = None;
        match (resources.parent.get(), &resources.spec.network) {
            (Some(parent), _) => provisioned.join_pod(parent)?,
            (None, Network::Host | Network::Container(_)) => {}
            (None, Network::None) => {
                self.take_namespace(&mut provisioned, resources, observer)
                    .await?
            }
            (None, Network::Bridge | Network::Named(_)) => {
                late_wiring = self.attach(&mut provisioned, resources, observer).await?
            }
        }
        let Provisioned {
            layout,
            mut options,
            shared_network,
            unplaced,
            ..
        } = provisioned;
        match shared_network {
            Some(shared) => {
                (options.joins).extend(shared.join(&resources.folder, &layout.blueprint.process)?)
            }
            None => resources.write_name_files(layout.blueprint.hostname.as_deref())?,
        }
        self.watch_ports(resources, resources.spec.ports.as_deref())?;
        let sandbox = Sandbox {
            id: resources.id.to_string(),
            blueprint: layout.blueprint,
            bundle: layout.bundle,
            cgroup,
            options,
        };
        Ok(Isolated {
            sandbox,
            unplaced,
            late_wiring,
        })
    }

    fn pool_for(&self, spec: &Spec) -> &Pool {
        &self.namespaces[usize::from(spec.bundle.is_some())]
    }

    /// Whether the next container may get its network namespace, if it leaves nothing there.
    fn may_pass_on_namespace(&self, resources: &Resources) -> bool {
        self.recycles
            && !resources.is_unrecyclable.get()
            && resources.privilege.get().spares_network
    }

    /// For the network `none`. Where the pool has no part in it, the clone makes the namespace.
    async fn take_namespace(
        &self,
        provisioned: &mut Provisioned,
        resources: &Resources,
        observer: &impl Observer,
    ) -> Result<(), Failure> {
        let blueprint = &provisioned.layout.blueprint;
        if let Some(ahead) = self.netns_ahead.take()
            && NetnsAhead::suits(blueprint)
            && let Some(netns) = ahead.finish().await
        {
            provisioned.join(&netns);
            return Ok(());
        }
        if !self.may_pass_on_namespace(resources) || !NetnsAhead::suits(blueprint) {
            return Ok(());
        }
        let pool = self.pool_for(&resources.spec);
        let netns = match pool.take() {
            Some(used) => {
                observer.acquired(Acquired::Recycled(Recycled::NetworkNamespace));
                used
            }
            None => pool.make().await?,
        };
        if !resources.privilege.get().spares_network_files {
            pool.watch_modes(&netns).await;
        }
        provisioned.join_pooled(&netns, &resources.spec);
        resources.wiring.set(Wiring::Pooled(netns));
        Ok(())
    }

    /// Otherwise its network is CNI's.
    fn is_bridged(&self, spec: &Spec) -> bool {
        match &spec.network {
            _ if spec.endpoints.is_some() => true,
            Network::Named(name) => self.bridges.is_created(name),
            _ => !self.cni.may_define(Network::BRIDGE),
        }
    }

    /// For a bridge or CNI network. Returns the wiring if that has to wait for the child.
    async fn attach(
        &self,
        provisioned: &mut Provisioned,
        resources: &Resources,
        observer: &impl Observer,
    ) -> Result<Option<Rc<Wiring>>, Failure> {
        let spec = &resources.spec;
        let blueprint = &provisioned.layout.blueprint;
        if !blueprint.makes(Namespace::Network) {
            return Err(refusal(
                "a bridge or CNI network needs a new network namespace in the bundle",
            ));
        }
        if !rustix::process::geteuid().is_root() {
            return Err(refusal(
                "bridge and CNI networks need root (use --network none or host)",
            ));
        }
        let wiring = resources.wiring.set(match self.is_bridged(spec) {
            false => Wiring::Cni(OnCni::new(self.cni.resolve(
                &resources.id,
                &spec.network.to_string(),
                spec,
            )?)),
            true if spec.network_args.is_empty() => Wiring::Bridges(OnBridges::default()),
            true => {
                return Err(refusal(
                    "`network_args` are for CNI plugins, and a bridge network has none",
                ));
            }
        });
        let suits_a_spare = || {
            self.recycles
                && spec.bundle.is_none()
                && spec.endpoints() == [Endpoint::default_bridge()]
        };
        match &*wiring {
            _ if has_user_namespace(blueprint) => {
                provisioned.options.gates.push(Gate::Namespaces);
                return Ok(Some(wiring));
            }
            Wiring::Bridges(on) if suits_a_spare() => {
                on.may_pass_on.set(self.may_pass_on_namespace(resources));
                let netns = on.take_spare(&self.bridges, resources, observer).await?;
                if on.may_pass_on.get() && !resources.privilege.get().spares_network_files {
                    self.bridges.watch_modes(&netns).await;
                }
                provisioned.join_pooled(&netns, spec);
            }
            _ => {
                let netns = Netns::create().await?;
                provisioned.join(&netns);
                self.connect(&wiring, netns, resources, observer).await?;
            }
        }
        Ok(None)
    }

    /// For a namespace that has no link yet.
    pub(super) async fn connect(
        &self,
        wiring: &Wiring,
        netns: Netns,
        resources: &Resources,
        observer: &impl Observer,
    ) -> Result<(), Failure> {
        match wiring {
            Wiring::Bridges(on) => on.plug(&self.bridges, netns, resources, observer).await,
            Wiring::Cni(on) => on.add(self, netns, &resources.spec, observer).await,
            Wiring::Pooled(_) | Wiring::Ports(_) => Ok(()),
        }
    }

    /// Puts a running container on the networks of `spec`, and on no others.
    pub async fn reconnect(
        &self,
        resources: &Resources,
        spec: &Spec,
        observer: &impl Observer,
    ) -> Result<(), Failure> {
        resources.keep_from_recycling();
        match resources.wiring.get().as_deref() {
            Some(Wiring::Bridges(on)) => {
                on.reconnect(&self.bridges, resources, spec, observer).await
            }
            _ => Err(refusal("it is on no bridge network")),
        }
    }

    /// Starts the check of `ports`, or hands it the present allocation.
    pub fn watch_ports(
        &self,
        resources: &Resources,
        allowed: Option<&[PortRange]>,
    ) -> Result<(), Failure> {
        let Some(allowed) = allowed else {
            return Ok(());
        };
        if let Some(watch) = resources.ports() {
            watch.allow(allowed);
            return Ok(());
        }
        if !resources.uses_host_network() {
            return Err(refusal("`ports` needs the host network"));
        }
        let folder = resources
            .cgroup()
            .and_then(|cgroup| Some(cgroup.directories().pop()?.1));
        let folder = folder.ok_or_else(|| refusal("`ports` needs a cgroup; see sortie doctor"))?;
        resources
            .wiring
            .set(Wiring::Ports(self.ports.watch(folder, allowed)?.into()));
        Ok(())
    }

    /// `live` is how many containers the launcher has. It may be repeated.
    pub async fn release_network(
        &self,
        resources: &Resources,
        live: usize,
        observer: &impl Observer,
    ) -> Result<(), Failure> {
        if let Some(view) = resources
            .spawned
            .get()
            .and_then(|spawned| spawned.view.take())
        {
            // Dropping the view unmounts the container's volumes, and frees its memory in a tmpfs.
            let _ = spawn::off_thread(move || drop(view)).await;
        }
        match resources.wiring.get().as_deref() {
            Some(Wiring::Bridges(on)) => on.release(&self.bridges, resources).await?,
            Some(Wiring::Cni(on)) => {
                on.delete(self, observer).await?;
                resources.wiring.take();
                // Unrecorded, it costs a second DEL.
                let _ = observer.record().await;
            }
            Some(Wiring::Pooled(netns)) => {
                resources.wiring.take();
                let pool = self.pool_for(&resources.spec);
                if !resources.leaves_reusable() {
                    pool.discard(netns.clone());
                } else if !pool.give_back(netns.clone()).await && live > CROWD {
                    // Each takes one descriptor, where a container takes several.
                    self.deferred
                        .hold(netns.clone(), 4 * self.capacity().saturating_sub(live));
                }
            }
            Some(Wiring::Ports(_)) | None => {}
        }
        resources.wiring.take();
        Ok(())
    }
}

impl Resources {
    pub fn ports(&self) -> Option<Rc<Watch>> {
        match &*self.wiring.get()? {
            Wiring::Ports(watch) => Some(watch.clone()),
            _ => None,
        }
    }

    /// Writes the `/etc/hosts` and the like that its blueprint mounts. A bundle mounts none.
    pub(super) fn write_name_files(&self, hostname: Option<&str>) -> Result<(), Failure> {
        let write = |reach: Reach<'_>| {
            write_names(
                &self.folder,
                hostname.unwrap_or("localhost"),
                reach,
                &self.spec,
            )
        };
        match self.top().wiring.get().as_deref() {
            _ if self.spec.bundle.is_some() => Ok(()),
            Some(Wiring::Cni(on)) => write(Reach::Cni(&on.attachment())),
            Some(Wiring::Bridges(on)) => write(Reach::Bridged(&on.links())),
            _ if self.uses_host_network() => write(Reach::Host),
            _ if self.spec.sets_names() => write(Reach::Loopback),
            _ => Ok(()),
        }
    }
}
