//! Removes containers with their runs, their writable layers and their anonymous volumes.

use std::time::Duration;

use serde_json::json;

use super::runs::RUNS_KEPT;
use crate::{
    api::docker::{
        Docker, Error, Result, blocking,
        http::{self, Call},
        records::{Entry, Phase},
        registry::{Container, Held},
    },
    rootfs::{self, KeptLayer},
};

/// How long a removal waits for those who read the output. A follower may not have opened the files yet.
const LAST_READ: Duration = Duration::from_secs(1);

impl Docker {
    pub(super) fn layer(&self, it: &Container) -> KeptLayer {
        KeptLayer::new(self.core.directory().path(), &it.id)
    }

    /// Kills it if it runs. The caller has its turn. The next front completes a removal that is cut
    /// short.
    pub(super) async fn discard(&self, it: &Container, with_volumes: bool) -> Result<()> {
        self.note(it, |state| {
            (state.progress.is_removing, state.progress.removes_volumes) = (true, with_volumes)
        });
        let removed = self.remove_runs(it).await;
        removed.inspect_err(|_| self.note(it, |state| state.progress.is_removing = false))?;
        let definition = it.definition();
        let anonymous = definition
            .mounts
            .iter()
            .filter(|mount| with_volumes && mount.anonymous);
        for name in anonymous.filter_map(|mount| mount.volume.as_ref()) {
            // Another container may use it.
            let _ = self.remove_volume(name, Some(&it.id)).await;
        }
        if let Err(error) = self.records.append(Entry::Removed(it.id.clone())) {
            tracing::warn!("{error}");
        }
        self.registry.lock().remove(&it.id, &definition.name);
        self.execs.forget(&it.id);
        it.state.send_modify(|state| state.is_removed = true);
        self.announce(it, "destroy");
        Ok(())
    }

    async fn remove_runs(&self, it: &Container) -> Result<()> {
        let last = it.progress().run;
        if it.progress().phase == Phase::Running {
            self.announce_with(it, "kill", vec![("signal", libc::SIGKILL.to_string())]);
            self.core.destroy(&it.run_id(last)).await?;
            it.until(|state| !state.is_in(last)).await;
        }
        self.dismiss_stand_in(it).await?;
        let _ = tokio::time::timeout(LAST_READ, it.readers.closed()).await;
        for run in last.saturating_sub(RUNS_KEPT) + 1..=last {
            self.core.remove(&it.run_id(run)).await?;
        }
        match self.layer(it).find() {
            Some(path) => blocking(move || rootfs::remove(&path)).await,
            None => Ok(()),
        }
    }
}

pub async fn remove(call: Call, it: Held) -> Result {
    if call.flag("link") {
        return Err(Error::unsupported("link"));
    }
    let _turn = it.turn().await?;
    if it.state.borrow().is_running() && !call.flag("force") {
        let name = &it.definition().name;
        return Err(Error::conflict(format_args!(
            "cannot remove container \"/{name}\": container is running: stop the container before removing or force remove"
        )));
    }
    call.docker
        .discard(&it, call.flag("v") || it.definition().auto_remove)
        .await
        .and_then(|()| http::no_content())
}

pub async fn prune(call: Call) -> Result {
    let (docker, filters) = (&call.docker, call.filters(&["until", "label", "label!"])?);
    let (all, mut removed, mut freed) = (docker.registry.lock().all(), Vec::new(), 0);
    let is_due = |it: &Container| {
        !it.state.borrow().is_running()
            && filters.prunes(&it.definition().labels, it.definition().created)
    };
    for it in all.iter().filter(|it| is_due(it)) {
        if let Ok(_turn) = it.turn().await
            && is_due(it)
        {
            freed += docker.written_bytes(it).await?;
            docker.discard(it, false).await?;
            removed.push(&it.id);
        }
    }
    docker.events.add(
        "container",
        "prune",
        "",
        vec![("reclaimed", freed.to_string())],
    );
    Ok(http::json(
        &json!({"ContainersDeleted": removed, "SpaceReclaimed": freed}),
    ))
}
