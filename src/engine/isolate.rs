//! Gives a container its network, after its cgroup.

use std::{os::fd::AsFd, path::Path, rc::Rc, sync::Arc, time::Duration};

use super::{
    Engine, confine,
    container::{Container, unrecorded},
    provision::Draft,
};
use crate::{
    cgroup::Cgroup,
    network::{Attachment, Netns, Pool, Reach, write_names},
    spawn::{Gate, Placement},
    spec::{
        Failure, Network, Recycled, Stage,
        blueprint::{Blueprint, Membership, Namespace},
    },
};

/// For the plugins of an earlier attempt to die.
const PLUGIN_PATIENCE: Duration = Duration::from_secs(5);

fn refusal(message: &str) -> Failure {
    Failure::new(Stage::Isolating, message)
}

pub async fn isolate(engine: &Engine, container: &Container) -> Result<(), Failure> {
    let mut draft = (container.draft.take()).ok_or_else(|| refusal("it was not provisioned"))?;
    confine::make_cgroup(engine, container, &mut draft).await?;
    match (container.parent.get(), &container.spec().network) {
        (Some(parent), _) => join_pod(parent, &mut draft)?,
        (None, Network::Host) => {}
        (None, Network::None) => take_namespace(engine, container, &mut draft).await?,
        (None, Network::Cni(name)) => attach(engine, container, name, &mut draft).await?,
    }
    let names = names(container, &draft.blueprint)?;
    // Before the job's own mounts below `/etc`, which may cover them.
    let mounts = &mut draft.blueprint.mounts;
    let own = |target: &Path| container.spec().mounts.iter().any(|it| it.target == target);
    let at = mounts.iter().position(|mount| own(&mount.target));
    let at = at.unwrap_or(mounts.len());
    mounts.splice(at..at, names);
    watch_ports(engine, container)?;
    container.process.set(draft.blueprint.process.clone());
    container.draft.replace(Some(draft));
    Ok(())
}

fn has_user_namespace(blueprint: &Blueprint) -> bool {
    blueprint.namespaces.contains_key(&Namespace::User)
}

fn makes_network(blueprint: &Blueprint) -> bool {
    blueprint.namespaces.get(&Namespace::Network) == Some(&Membership::New)
}

fn join_pod(parent: &Container, draft: &mut Draft) -> Result<(), Failure> {
    let child = parent
        .child
        .get()
        .ok_or_else(|| refusal("its parent has ended"))?;
    let pidfd = child.as_fd().try_clone_to_owned();
    let pidfd = pidfd.map_err(|it| Failure::io(Stage::Isolating, "cannot join the pod", it))?;
    parent.top().netns_reusable.set(false);
    let mut kinds = vec![Namespace::Ipc];
    match parent.top().spec().network {
        Network::Host => drop(draft.blueprint.namespaces.remove(&Namespace::Network)),
        _ => kinds.push(Namespace::Network),
    }
    if has_user_namespace(&draft.blueprint) {
        let ours = draft.blueprint.uid_map.first();
        match &parent.spec().userns {
            _ if !rustix::process::geteuid().is_root() => {
                let (ours, theirs) = (&draft.blueprint.process, parent.process.get());
                if theirs.is_some_and(|it| (it.uid, it.gid) != (ours.uid, ours.gid)) {
                    return Err(refusal(
                        "without root a pod has one user: give the child the `user` of its parent",
                    ));
                }
                kinds.push(Namespace::User)
            }
            Some(theirs) if theirs.uid_map.first() == ours => kinds.push(Namespace::User),
            _ => {
                return Err(refusal(
                    "a child with `userns` needs a parent with the same",
                ));
            }
        }
    }
    let pidfd = Arc::new(pidfd);
    (draft.options.joins).extend(kinds.into_iter().map(|kind| (kind, pidfd.clone())));
    Ok(())
}

/// Where the pool has no part in it, the clone makes the namespace.
async fn take_namespace(engine: &Engine, it: &Container, draft: &mut Draft) -> Result<(), Failure> {
    let blueprint = &draft.blueprint;
    let single = it.spec().pod || it.machine.borrow().attached;
    let pooled = engine.recycles && !single && Pool::may_reuse_after(blueprint);
    if !pooled || !makes_network(blueprint) || has_user_namespace(blueprint) {
        return Ok(());
    }
    let netns = match engine.namespaces.take() {
        Some(used) => {
            (it.machine.borrow_mut().status.recycled).push(Recycled::NetworkNamespace);
            used
        }
        None => engine.namespaces.make().await?,
    };
    draft
        .options
        .joins
        .insert(Namespace::Network, netns.fd().clone());
    it.netns.replace(Some(netns));
    it.netns_reusable.set(true);
    Ok(())
}

async fn attach(
    engine: &Engine,
    container: &Container,
    network: &str,
    draft: &mut Draft,
) -> Result<(), Failure> {
    if !makes_network(&draft.blueprint) {
        return Err(refusal(
            "a CNI network needs a new network namespace in the bundle",
        ));
    }
    if !rustix::process::geteuid().is_root() {
        return Err(refusal(
            "CNI networks need root (use --network none or host)",
        ));
    }
    let attachment = engine
        .cni
        .resolve(&container.id, network, &container.spec())?;
    container.holdings.borrow_mut().attachment = Some(attachment.into());
    if has_user_namespace(&draft.blueprint) {
        // The namespace must be made by that user namespace, so ADD has to wait for the child.
        draft.options.gates.push(Gate::Namespaces);
        return Ok(());
    }
    let netns = Netns::create().await?;
    draft
        .options
        .joins
        .insert(Namespace::Network, netns.fd().clone());
    add(engine, container, netns).await
}

/// Puts the attachment back, as far as it got, also when ADD is cancelled.
struct Lent<'a>(&'a Container, Box<Attachment>);

impl Drop for Lent<'_> {
    fn drop(&mut self) {
        self.0.machine.borrow_mut().status.addresses = self.1.addresses();
        self.0.holdings.borrow_mut().attachment = Some(self.1.clone());
    }
}

pub async fn add(engine: &Engine, container: &Container, netns: Netns) -> Result<(), Failure> {
    let Some(attachment) = container.holdings.borrow().attachment.clone() else {
        return Ok(());
    };
    container.netns.replace(Some(netns.clone()));
    let mut lent = Lent(container, attachment);
    let saved = async {
        container.save(engine)?;
        // A lease outlives a restart of the host, so its record has to.
        engine.ledger.sync().await
    };
    saved
        .await
        .map_err(|error| unrecorded(Stage::Isolating, error))?;
    let placement = plugin_placement(engine, container).await?;
    let explain = |detail: &str| container.explain(engine, detail);
    engine
        .cni
        .add(&mut lent.1, &netns, &placement, &explain)
        .await
}

/// A new cgroup for plugins, once none of the earlier ones is alive.
pub async fn plugin_placement(
    engine: &Engine,
    container: &Container,
) -> Result<Placement, Failure> {
    end_plugins(container).await?;
    let cgroup: Rc<Cgroup> = container
        .plugin_cgroup
        .set(engine.cgroups.reserve_for_helper());
    cgroup.create().await?;
    cgroup.placement()
}

pub async fn end_plugins(container: &Container) -> Result<(), Failure> {
    if let Some(cgroup) = container.plugin_cgroup.get() {
        cgroup.destroy(PLUGIN_PATIENCE).await?;
        container.plugin_cgroup.take();
    }
    Ok(())
}

/// Writes the container's `/etc/hosts` and the like, and returns their mounts.
pub fn names(
    container: &Container,
    blueprint: &Blueprint,
) -> Result<Vec<crate::spec::blueprint::Mount>, Failure> {
    let top = container.top();
    let holdings = top.holdings.borrow();
    let reach = match (&holdings.attachment, &top.spec().network) {
        // A bundle gets none of the defaults.
        _ if container.spec().bundle.is_some() => return Ok(Vec::new()),
        (Some(attachment), _) => Reach::Cni(attachment),
        (None, Network::Host) => Reach::Host,
        (None, _) => return Ok(Vec::new()),
    };
    let hostname = blueprint.hostname.as_deref().unwrap_or("localhost");
    write_names(&container.folder, hostname, reach)
}

/// Starts the check of `ports`, or hands it the present allocation.
pub fn watch_ports(engine: &Engine, container: &Container) -> Result<(), Failure> {
    let spec = container.spec();
    let Some(allowed) = &spec.ports else {
        return Ok(());
    };
    if let Some(watch) = container.ports.get() {
        watch.allow(allowed);
        return Ok(());
    }
    if container.top().spec().network != Network::Host {
        return Err(refusal("`ports` needs the host network"));
    }
    let folder = container
        .cgroup
        .get()
        .and_then(|cgroup| Some(cgroup.directories().pop()?.1));
    let folder = folder.ok_or_else(|| refusal("`ports` needs a cgroup; see sortie doctor"))?;
    container.ports.set(engine.ports.watch(folder, allowed)?);
    Ok(())
}
