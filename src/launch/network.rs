//! The third step: a container gets its cgroup, and then its network.

use std::{os::fd::AsFd, rc::Rc, sync::Arc, time::Duration};

use super::{Acquired, Launcher, Observer, Provisioned, Resources, Sandbox, provision::Resolved};
use crate::{
    cgroup::Cgroup,
    network::{Attachment, Netns, NetnsAhead, Pool, Reach, write_names},
    spawn::{Gate, Placement},
    spec::{
        Failure, Network, PortRange, Recycled, Spec, Stage,
        blueprint::{Blueprint, Namespace},
    },
};

/// For the plugins of an earlier attempt to die.
const PLUGIN_TIMEOUT: Duration = Duration::from_secs(5);

fn refusal(message: &str) -> Failure {
    Failure::new(Stage::Isolating, message)
}

/// Such a one makes the container's other namespaces, which therefore cannot exist before it.
fn has_user_namespace(blueprint: &Blueprint) -> bool {
    blueprint.namespaces.contains_key(&Namespace::User)
}

/// Puts the attachment back, as far as it got, also when ADD is cancelled.
struct Lent<'a>(&'a Resources, Box<Attachment>);

impl Drop for Lent<'_> {
    fn drop(&mut self) {
        self.0.inventory.borrow_mut().attachment = Some(self.1.clone());
    }
}

impl Resolved {
    /// Puts the container in a namespace that passes from one container to the next.
    pub(super) fn join_pooled(&mut self, netns: &Netns, spec: &Spec) {
        let blueprint = &mut self.layout.blueprint;
        blueprint.open_network &= !netns.has_open_ports();
        // Any of these mounts could cover the sysctls, if only through a link in the image.
        let has_own_mounts = !spec.mounts.is_empty()
            || !spec.tmpfs.is_empty()
            || !spec.devices.is_empty()
            || spec.blobs().next().is_some();
        if blueprint.open_network && !has_own_mounts {
            netns.note_open_ports();
        }
        (self.options.joins).insert(Namespace::Network, netns.fd().clone());
    }
}

impl Launcher {
    pub async fn isolate(
        &self,
        provisioned: Provisioned,
        it: &Resources,
        observer: &impl Observer,
    ) -> Result<Sandbox, Failure> {
        let Provisioned(mut resolved) = provisioned;
        let cgroup = self.make_cgroup(&mut resolved, it, observer).await?;
        match (it.parent.get(), &it.spec.network) {
            (Some(parent), _) => join_pod(parent, &mut resolved)?,
            (None, Network::Host | Network::Container(_)) => {}
            (None, Network::None) => self.take_namespace(&mut resolved, it, observer).await?,
            (None, Network::Cni(name)) => self.attach(name, &mut resolved, it, observer).await?,
        }
        let Resolved {
            layout,
            mut options,
            shared_network,
            ..
        } = resolved;
        match shared_network {
            Some(shared) => options.joins = shared.join(&it.folder, &layout.blueprint.process)?,
            None => write_name_files(it, &layout.blueprint.hostname)?,
        }
        it.inventory.borrow_mut().writes_start_note = !it.spec.has_init();
        self.watch_ports(it, it.spec.ports.as_deref())?;
        it.process.set(layout.blueprint.process.clone());
        Ok(Sandbox {
            id: it.id.to_string(),
            blueprint: layout.blueprint,
            bundle: layout.bundle,
            cgroup,
            options,
        })
    }

    pub(super) fn namespaces_of(&self, it: &Resources) -> &Pool {
        &self.namespaces[usize::from(it.spec.bundle.is_some())]
    }

    /// Whether the next container may get its network namespace, if it leaves nothing there.
    pub(super) fn may_pass_on_namespace(&self, resolved: &Resolved, it: &Resources) -> bool {
        let blueprint = &resolved.layout.blueprint;
        let owns_proc =
            it.spec.bundle.is_none() && blueprint.can_be_hosts_root() && blueprint.process.uid == 0;
        self.recycles && !it.is_unrecyclable.get() && !owns_proc && Pool::may_reuse_after(blueprint)
    }

    /// Where the pool has no part in it, the clone makes the namespace.
    async fn take_namespace(
        &self,
        resolved: &mut Resolved,
        it: &Resources,
        observer: &impl Observer,
    ) -> Result<(), Failure> {
        let blueprint = &resolved.layout.blueprint;
        let pool = self.namespaces_of(it);
        if let Some(ahead) = self.netns_ahead.take()
            && NetnsAhead::suits(blueprint)
            && let Some(netns) = ahead.finish().await
        {
            (resolved.options.joins).insert(Namespace::Network, netns.fd().clone());
            return Ok(());
        }
        if !self.may_pass_on_namespace(resolved, it)
            || !blueprint.makes(Namespace::Network)
            || has_user_namespace(blueprint)
        {
            return Ok(());
        }
        let netns = match pool.take() {
            Some(used) => {
                observer.acquired(Acquired::Recycled(Recycled::NetworkNamespace));
                used
            }
            None => pool.make().await?,
        };
        resolved.join_pooled(&netns, &it.spec);
        it.netns.replace(Some((netns, true)));
        Ok(())
    }

    async fn attach(
        &self,
        network: &str,
        resolved: &mut Resolved,
        it: &Resources,
        observer: &impl Observer,
    ) -> Result<(), Failure> {
        let blueprint = &resolved.layout.blueprint;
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
        let is_bridged = self.is_bridged(network, &it.spec);
        if !is_bridged {
            it.inventory.borrow_mut().attachment =
                Some(self.cni.resolve(&it.id, network, &it.spec)?.into());
        } else if it.spec.network_args.is_empty() {
            it.inventory.borrow_mut().bridged = Some(Box::default());
        } else {
            return Err(refusal(
                "`network_args` are for CNI plugins, and a bridge network has none",
            ));
        }
        if has_user_namespace(blueprint) {
            // The network has to wait for the child.
            resolved.options.gates.push(Gate::Namespaces);
            return Ok(());
        }
        if is_bridged {
            return self.bridge(resolved, it, observer).await;
        }
        let netns = Netns::create().await?;
        (resolved.options.joins).insert(Namespace::Network, netns.fd().clone());
        self.add(netns, it, observer).await
    }

    pub(super) async fn add(
        &self,
        netns: Netns,
        it: &Resources,
        observer: &impl Observer,
    ) -> Result<(), Failure> {
        let Some(attachment) = it.inventory().attachment.clone() else {
            return self.plug(netns, it, observer).await;
        };
        it.netns.replace(Some((netns.clone(), false)));
        let mut lent = Lent(it, attachment);
        // A lease outlives a restart of the host, so its record has to.
        observer.record().await?;
        let placement = self.plugin_placement(it).await?;
        let explain = |detail: &str| observer.blocked_on(detail);
        let added = self
            .cni
            .add(&mut lent.1, &netns, &placement, &explain)
            .await;
        observer.acquired(Acquired::Addresses(lent.1.addresses()));
        observer.acquired(Acquired::Published(it.spec.publish.clone()));
        added
    }

    /// A new cgroup for plugins, once none of the earlier ones is alive.
    pub(super) async fn plugin_placement(&self, it: &Resources) -> Result<Placement, Failure> {
        end_plugins(it).await?;
        let cgroup: Rc<Cgroup> = it.plugin_cgroup.set(self.cgroups.reserve_for_helper());
        cgroup.create().await?;
        cgroup.placement()
    }

    /// Starts the check of `ports`, or hands it the present allocation.
    pub fn watch_ports(
        &self,
        it: &Resources,
        allowed: Option<&[PortRange]>,
    ) -> Result<(), Failure> {
        let Some(allowed) = allowed else {
            return Ok(());
        };
        if let Some(watch) = it.ports() {
            watch.allow(allowed);
            return Ok(());
        }
        if !it.uses_host_network() {
            return Err(refusal("`ports` needs the host network"));
        }
        let folder = it
            .cgroup()
            .and_then(|cgroup| Some(cgroup.directories().pop()?.1));
        let folder = folder.ok_or_else(|| refusal("`ports` needs a cgroup; see sortie doctor"))?;
        it.ports.set(self.ports.watch(folder, allowed)?);
        Ok(())
    }
}

fn join_pod(parent: &Resources, resolved: &mut Resolved) -> Result<(), Failure> {
    let blueprint = &resolved.layout.blueprint;
    let running = parent
        .running()
        .ok_or_else(|| refusal("its parent has ended"))?;
    let pidfd = running.child().as_fd().try_clone_to_owned();
    let pidfd = Arc::new(pidfd.map_err(Stage::Isolating.cannot("join the pod"))?);
    parent.keep_from_recycling();
    let mut kinds = vec![Namespace::Ipc];
    kinds.extend((!parent.uses_host_network()).then_some(Namespace::Network));
    if !rustix::process::geteuid().is_root() {
        let ours = &blueprint.process;
        if parent
            .process()
            .is_some_and(|it| (it.uid, it.gid) != (ours.uid, ours.gid))
        {
            return Err(refusal(
                "without root a pod has one user: give the child the `user` of its parent",
            ));
        }
    } else if !blueprint.uid_map.is_empty() && !resolved.layout.is_shifted {
        let theirs = parent
            .spec
            .userns
            .as_ref()
            .map(|it| it.uid_map.first().unwrap_or(&crate::rootfs::DEFAULT_MAP));
        if theirs != blueprint.uid_map.first() {
            return Err(refusal(
                "a child with `userns` needs a parent with the same",
            ));
        }
    }
    kinds.extend(has_user_namespace(blueprint).then_some(Namespace::User));
    (resolved.options.joins).extend(kinds.into_iter().map(|kind| (kind, pidfd.clone())));
    Ok(())
}

pub(super) async fn end_plugins(it: &Resources) -> Result<(), Failure> {
    if let Some(cgroup) = it.plugin_cgroup.get() {
        cgroup.destroy(PLUGIN_TIMEOUT).await?;
        it.plugin_cgroup.take();
    }
    Ok(())
}

/// Writes the `/etc/hosts` and the like that its blueprint mounts.
pub(super) fn write_name_files(it: &Resources, hostname: &Option<String>) -> Result<(), Failure> {
    let inventory = it.top().inventory();
    let reach = match (&inventory.attachment, &inventory.bridged) {
        // A bundle gets none of the defaults.
        _ if it.spec.bundle.is_some() => return Ok(()),
        (Some(attachment), _) => Reach::Cni(attachment),
        (_, Some(bridged)) => Reach::Bridged(bridged),
        _ if it.uses_host_network() => Reach::Host,
        _ if it.spec.sets_names() => Reach::Loopback,
        _ => return Ok(()),
    };
    write_names(
        &it.folder,
        hostname.as_deref().unwrap_or("localhost"),
        reach,
        &it.spec,
    )
}
