//! Gives back what a container held, in reverse order. Each step may be repeated, and finds its
//! work done if the container never got that far.

use std::{fs, io, path::Path};

use super::{
    Engine,
    container::{Container, NOTE, now, unrecorded},
    isolate,
    ledger::Entry,
    pods,
};
use crate::{
    image,
    journal::{Directory, Seat},
    rootfs,
    spec::{Failure, Stage, State},
};

/// With fewer live containers, a network namespace is quick to tear down.
const CROWD: usize = 128;

async fn off_thread(
    work: impl FnOnce() -> Result<(), Failure> + Send + 'static,
) -> Result<(), Failure> {
    let done = tokio::task::spawn_blocking(work).await;
    done.map_err(|error| Failure::new(Stage::Destroying, error.to_string()))?
}

pub fn remove_tree(path: &Path) -> Result<(), Failure> {
    let removed = rootfs::remove_tree(path);
    removed
        .map_err(|error| Failure::io(Stage::Destroying, format!("cannot remove {path:?}"), error))
}

pub async fn collect(engine: &Engine, container: &Container) -> Result<(), Failure> {
    // Its status is on record now.
    if let Some(child) = container.child.take() {
        child.reap();
    }
    pods::end_pod_if_essential(engine, container);
    let spec = container.spec();
    let (sandbox, ran) = {
        let status = &container.machine.borrow().status;
        (
            status.sandbox_path.clone(),
            status.times.contains_key(&State::Running),
        )
    };
    match sandbox.filter(|_| ran && !spec.collect.is_empty()) {
        Some(sandbox) => engine.files.collect(&spec.collect, &sandbox).await,
        None => Ok(()),
    }
}

pub async fn network(engine: &Engine, container: &Container) -> Result<(), Failure> {
    let attachment = container.holdings.borrow().attachment.clone();
    if let Some(attachment) = attachment {
        let placement = isolate::plugin_placement(engine, container).await?;
        let netns = container.netns.borrow().clone();
        let explain = |detail: &str| container.explain(engine, detail);
        let deleted = engine
            .cni
            .del(&attachment, netns.as_ref(), &placement, &explain)
            .await;
        let ended = isolate::end_plugins(container).await;
        deleted.and(ended)?;
        container.holdings.borrow_mut().attachment = None;
        // Unrecorded, it costs a second DEL.
        let _ = container.save(engine);
    }
    let Some(netns) = container.netns.take() else {
        return Ok(());
    };
    if !container.netns_reusable.get() || !container.contained.get() {
        engine.namespaces.discard(netns);
    } else if !engine.namespaces.give_back(netns.clone()).await {
        let live = engine.containers.borrow().len();
        if live > CROWD {
            // Each takes one descriptor, where a container takes several.
            (engine.wave).hold(netns, 4 * engine.capacity.saturating_sub(live));
        }
    }
    Ok(())
}

pub async fn cgroup(container: &Container) -> Result<(), Failure> {
    match container.cgroup.get() {
        Some(cgroup) => cgroup.release().await,
        None => Ok(()),
    }
}

pub async fn files(engine: &Engine, container: &Container) -> Result<(), Failure> {
    let (spec, folder) = (container.spec(), container.folder.clone());
    let sandbox = container.machine.borrow().status.sandbox_path.clone();
    if let Some(sandbox) = sandbox {
        engine.files.settled(&sandbox).await;
    }

    if spec.limits.disk.is_some() {
        rootfs::set_disk_quota(&folder, None);
    }
    if spec.image.is_some() {
        image::release(&folder)?;
    }
    // A bundle has no `/tmp` or writable layer of ours.
    if spec.bundle.is_some() || rootfs::release_quickly(&folder) {
        return Ok(());
    }
    off_thread(move || rootfs::release(&folder)).await
}

pub async fn store(engine: &Engine, container: &Container) -> Result<(), Failure> {
    let unrecorded = |error| unrecorded(Stage::Destroying, error);
    if container.holdings.borrow().fleeting {
        return vanish(engine, container).await;
    }
    let mut record = container.record(engine);
    record.status = container.machine.borrow_mut().result(now());
    let entry = Entry::Finished(record.clone().into());
    engine.ledger.append([entry]).map_err(unrecorded)?;
    container.result.replace(Some(record.clone().into()));
    if engine.serves() {
        engine.ledger.sync().await.map_err(unrecorded)?;
    }
    // Until now the note may have been all that told a recovery how it ended.
    let _ = fs::remove_file(container.folder.join(NOTE));
    let stored = engine.seat.store(&record);
    stored.map_err(|error| Failure::io(Stage::Destroying, "cannot store the result", error))
}

/// Removes every trace of a container that leaves no result.
async fn vanish(engine: &Engine, container: &Container) -> Result<(), Failure> {
    let (directory, id) = (engine.seat.directory().clone(), container.id.clone());
    off_thread(move || super::forget(&directory, &id)).await?;
    engine.ledger.drop_id(container.id.clone());
    container.machine.borrow_mut().status.sandbox_path = None;
    Ok(())
}

/// Takes a container that a dead engine had not yet started back to just after its claim.
pub async fn undo(engine: &Engine, container: &Container) -> Result<(), Failure> {
    network(engine, container).await?;
    cgroup(container).await?;
    container.cgroup.take();
    container.holdings.borrow_mut().cgroup = None;
    let folder = container.folder.clone();
    off_thread(move || {
        let unreadable = |error| Failure::io(Stage::Recovering, "cannot list its files", error);
        let files = Seat::contents(&folder).map_err(unreadable)?;
        files.iter().try_for_each(|path| remove_tree(path))
    })
    .await
}

/// Removes a finished container with its logs and its sandbox. It blocks.
pub fn forget(directory: &Directory, id: &crate::spec::Id) -> Result<(), Failure> {
    match directory.discard(id) {
        Ok(grave) => remove_tree(&grave),
        Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(()),
        // A rename can need a free block, which a removal never does.
        Err(_) => remove_tree(&directory.container(id)),
    }
}
