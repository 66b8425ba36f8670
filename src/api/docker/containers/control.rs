//! The routes that start, stop, change and remove a container.

use std::sync::Arc;

use futures_util::{StreamExt, stream};
use hyper::StatusCode;
use serde_json::json;

use super::create::valid_name;
use crate::{
    api::docker::{
        Error, Result,
        details::Details,
        http::{self, Call},
        translate::{self, Defaults},
    },
    engine::protocol::Command,
    service::{
        notices::Topic,
        workload::{Done, Request, Stop, Trouble, Workload},
    },
    spec::{Restart, Signal, Update, blueprint::TerminalSize},
};

/// How many containers a prune removes at once.
const PRUNED_AT_ONCE: usize = 64;

impl Call {
    pub fn terminal_size(&self) -> Result<TerminalSize> {
        let side = |name| {
            self.parsed(name)?
                .ok_or_else(|| Error::invalid(format_args!("the parameter {name} is required")))
        };
        Ok(TerminalSize {
            rows: side("h")?,
            columns: side("w")?,
        })
    }

    fn stop_of(&self, container: &Workload) -> Result<Stop> {
        let grace = self.parsed("t")?.map(translate::grace);
        Ok(container.stop_with(self.parsed("signal")?, grace))
    }
}

async fn ask(container: &Arc<Workload>, request: Request) -> Result {
    let done = container.request(request).await;
    match done.map_err(|trouble| Error::of_start(trouble, &container.definition().spec))? {
        Done::Changed => http::no_content(),
        Done::Unchanged => http::status(StatusCode::NOT_MODIFIED),
    }
}

pub async fn start(call: Call, container: Arc<Workload>) -> Result {
    if call.fields().await?.left_over().next().is_some() {
        let message = "starting container with non-empty request body was removed in API v1.24";
        return Err(Error::invalid(message));
    }
    if call.text("checkpoint").is_some() {
        return Err(Error::unsupported("checkpoint"));
    }
    if container.snapshot().is_paused() {
        return Err(Error::conflict(
            "cannot start a paused container, try unpause instead",
        ));
    }
    ask(&container, Request::Start).await
}

pub async fn stop(call: Call, container: Arc<Workload>) -> Result {
    ask(&container, Request::Stop(call.stop_of(&container)?)).await
}

pub async fn restart(call: Call, container: Arc<Workload>) -> Result {
    ask(&container, Request::Restart(call.stop_of(&container)?)).await
}

pub async fn kill(call: Call, container: Arc<Workload>) -> Result {
    let signal = call.parsed("signal")?.unwrap_or(Signal::KILL);
    let attempt = container.state().progress.attempt;
    container.kill(signal).await.map_err(|trouble| {
        let Error { status, message } = trouble.into();
        let name = &container.definition().name;
        Error::new(
            status,
            format_args!("cannot kill container: {name}: {message}"),
        )
    })?;
    if signal == Signal::KILL {
        container.until(|state| !state.is_in(attempt)).await;
    }
    http::no_content()
}

pub async fn pause(_: Call, container: Arc<Workload>, paused: bool) -> Result {
    container.await_brief_start().await;
    container.running()?;
    if container.snapshot().is_paused() == paused {
        let state = if paused { "already" } else { "not" };
        let id = &container.id;
        return Err(Error::conflict(format_args!(
            "container {id} is {state} paused"
        )));
    }
    match paused {
        true => container.order(|id| Command::Pause { id }).await?,
        false => container.order(|id| Command::Resume { id }).await?,
    };
    container.notice(if paused { "pause" } else { "unpause" });
    http::no_content()
}

pub async fn rename(call: Call, container: Arc<Workload>) -> Result {
    let name = valid_name(call.required("name")?)?;
    let before = container.definition().name.clone();
    if before == name {
        return Err(Error::invalid(
            "Renaming a container with the same name as its current name",
        ));
    }
    let renaming = container.change(|definition| {
        definition.name = name;
        Result::Ok(Update::default())
    });
    renaming.await?;
    container.notice_with("rename", vec![("oldName", format!("/{before}"))]);
    http::no_content()
}

pub async fn resize(call: Call, container: Arc<Workload>) -> Result {
    let size = call.terminal_size()?;
    container.until(|state| !state.progress.is_starting).await;
    container.running()?;
    if container.definition().spec.tty {
        container.order(|id| Command::Resize { id, size }).await?;
    }
    let attributes = [("height", size.rows), ("width", size.columns)];
    container.notice_with(
        "resize",
        attributes
            .map(|(name, count)| (name, count.to_string()))
            .into(),
    );
    http::status(StatusCode::OK)
}

pub async fn update(call: Call, container: Arc<Workload>) -> Result {
    let mut fields = call.fields().await?;
    let mut shown = fields.to_object();
    let defaults = Defaults::of(&call.service.config);
    let updating = container.change(|definition| {
        let limits = translate::limits(&mut fields, &definition.spec.limits, defaults)?;
        let restart = translate::restart_policy(&mut fields)?;
        if definition.auto_remove && restart.is_some_and(|policy| policy != Restart::No) {
            return Err(Error::conflict(
                "Restart policy cannot be updated because AutoRemove is enabled for the container",
            ));
        }
        if definition.api_data.is_some() {
            shown.retain(|name, value| match name == "RestartPolicy" {
                true => restart.is_some(),
                false => *value != 0 && *value != "",
            });
            let mut details = Details::of(definition);
            details.host_config.extend(shown);
            definition.api_data = details.to_api_data();
        }
        let spec = &mut definition.spec;
        spec.restart = restart.unwrap_or(spec.restart);
        spec.limits = spec.limits.merged(&limits);
        Ok(Update {
            limits,
            ..Update::default()
        })
    });
    updating.await?;
    container.notice("update");
    Ok(http::json(&json!({"Warnings": []})))
}

/// A client knows that its wait is in place when the head of the answer arrives.
pub fn wait(call: Call, container: Arc<Workload>) -> Result {
    let now = container.state();
    let least_ends = match call.text("condition").unwrap_or("not-running") {
        "not-running" if !now.is_running() && !now.progress.is_starting => {
            return Ok(http::json(&json!({"StatusCode": now.progress.exit_code})));
        }
        "not-running" | "next-exit" => now.ends + 1,
        "removed" => u64::MAX,
        other => return Err(Error::invalid(format_args!("invalid condition: {other:?}"))),
    };
    Ok(http::json_stream(async move |output| {
        let state = container.until(|state| state.ends >= least_ends).await;
        output
            .line(&json!({"StatusCode": state.progress.exit_code}))
            .await
    }))
}

pub async fn remove(call: Call, container: Arc<Workload>) -> Result {
    if call.flag("link") {
        return Err(Error::invalid(
            "Conflict, cannot remove the default link name of the container",
        ));
    }
    match container.remove(call.flag("force"), call.flag("v")).await {
        Ok(()) => http::no_content(),
        Err(Trouble::IsRunning) => Err(Error::conflict(format_args!(
            "cannot remove container \"/{}\": container is running: stop the container before \
             removing or force remove",
            container.definition().name
        ))),
        Err(trouble) => Err(trouble.into()),
    }
}

/// The container's next start has no such link.
pub async fn unlink(container: Arc<Workload>, alias: &str) -> Result {
    let unlinking = container.change(|definition| match definition.links.remove(alias) {
        Some(_) => Ok(Update::default()),
        None => Err(Error::not_found(format_args!(
            "No such container: {}/{alias}",
            definition.name
        ))),
    });
    unlinking.await?;
    http::no_content()
}

pub async fn prune(call: Call) -> Result {
    let filters = call.filters(&["until", "label", "label!"])?;
    let service = &call.service;
    let mut due = service.workloads.all();
    due.retain(|container| {
        let definition = container.definition();
        // The results of sortie's own containers are for their schedulers to remove.
        definition.api_data.is_some()
            && !container.state().is_running()
            && filters.prunes(&definition.labels, definition.created)
    });
    let removals = due.into_iter().map(|container| async move {
        let bytes = service.written_bytes(&container).await;
        container
            .remove(false, false)
            .await
            .map(|()| (container.id.clone(), bytes))
    });
    let mut removals = stream::iter(Vec::from_iter(removals)).buffered(PRUNED_AT_ONCE);
    let mut removed = Vec::new();
    let mut freed = 0;
    while let Some(removal) = removals.next().await {
        match removal {
            Ok((id, bytes)) => {
                removed.push(id);
                freed += bytes;
            }
            Err(Trouble::IsRunning) => {}
            Err(trouble) => tracing::warn!("cannot prune a container: {trouble}"),
        }
    }
    let attributes = vec![("reclaimed", freed.to_string())];
    service
        .notices
        .add(Topic::Container, "prune", "", attributes);
    Ok(http::json(
        &json!({"ContainersDeleted": removed, "SpaceReclaimed": freed}),
    ))
}
