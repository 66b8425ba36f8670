//! Makes an image of a running container, which is frozen only while its changes are copied.

use super::{
    Engine,
    container::Container,
    protocol::{Answer, Reason, Refusal, Reply},
    update,
};
use crate::{
    cgroup::Controller,
    files::root::Root,
    image::{Base, Changes, Reference},
    lease::Subject,
    lifecycle::Pause,
    spec::{Failure, Stage},
};

fn refusal(failure: Failure) -> Refusal {
    let reason = match failure.errno {
        _ if failure.is_storage_full() => Reason::StorageFull,
        Some(_) => Reason::Failed,
        None => Reason::WrongState,
    };
    reason.because(failure.within("cannot commit").message)
}

pub async fn commit(engine: &Engine, container: &Container, name: &str) -> Reply {
    let name = name
        .parse::<Reference>()
        .map_err(|why| Reason::Invalid.because(why.to_string()))?;
    let images = engine.launcher.images();
    let snapshot = {
        let _alone = container.alone().await;
        container.require_running().await?;
        // Or the next container could have the writable layer before the copy is known to be void.
        container.resources().keep_from_recycling();
        let changes = changes(engine, container).await?;
        let can_freeze = engine.launcher.cgroups().has(Controller::Freezer);
        let copy = images.snapshot(changes);
        let snapshot = if container.require_thawed(Reason::WrongState).is_ok() {
            if can_freeze {
                update::pause(engine, container, Pause::ByEngine).await?;
            }
            engine.hold_still(container, can_freeze, copy).await
        } else {
            copy.await
        };
        // Its end removes what was being copied.
        container.require_running().await?;
        snapshot.map_err(refusal)?
    };
    Ok(Answer::Image(
        images
            .commit(snapshot, &name)
            .await
            .map_err(refusal)?
            .into(),
    ))
}

async fn changes(engine: &Engine, container: &Container) -> Result<Changes, Refusal> {
    let spec = container.spec();
    let resources = container.resources();
    let refuse =
        |why| Reason::WrongState.because(format!("cannot commit {}: {why}", container.id()));
    let leased = engine.launcher.leases().held_by(container.id());
    let image = leased.into_iter().find_map(|subject| match subject {
        Subject::Image(id) => Some(id),
        _ => None,
    });
    let base = match (image, &spec.rootfs) {
        (Some(id), _) => Base::Image(id),
        (None, Some(rootfs)) => Base::Directory(rootfs.clone()),
        (None, None) => {
            return Err(refuse(
                "only a container of an image or a rootfs has a root of its own",
            ));
        }
    };
    let upper = engine.launcher.writable_layer(resources);
    let upper = upper.ok_or_else(|| {
        refuse("its writable layer is in memory (put --dir on ext4, XFS, Btrfs or tmpfs)")
    })?;
    let pid = container.machine().status().pid.unwrap_or_default();
    let root = Root::of_process(pid)
        .await
        .map_err(Stage::Running.cannot("open its root"))
        .map_err(refusal)?;
    Ok(Changes {
        upper,
        base,
        root,
        spec,
    })
}
