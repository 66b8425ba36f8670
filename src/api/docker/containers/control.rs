//! The routes that start, stop and change a container.

use hyper::StatusCode;
use serde_json::json;

use super::{create::valid_name, runs};
use crate::{
    api::docker::{
        Docker, Error, Result,
        http::{self, Call},
        records::{Definition, Phase, Restart},
        registry::{Container, Held, State},
        translate,
    },
    engine::protocol::Command,
    spec::{Id, Signal, Spec, Update, blueprint::TerminalSize},
};

impl Docker {
    /// For a command that makes no sense once the run has ended.
    pub async fn order(
        &self,
        it: &Container,
        command: impl FnOnce(Id) -> Command,
    ) -> Result<crate::engine::protocol::Answer> {
        let run = it.running()?;
        self.core
            .order(&run, command(run.clone()))
            .await?
            .ok_or_else(|| it.not_running())
    }

    /// Changes the run that is under way, if there is one, and then the definition. The caller has
    /// the container's turn.
    pub async fn change(
        &self,
        it: &Container,
        definition: Definition,
        update: Update,
    ) -> Result<()> {
        definition.to_spec().validate()?;
        if let Ok(id) = it.running()
            && update != Update::default()
        {
            self.core
                .order(
                    &id,
                    Command::Update {
                        id: id.clone(),
                        update: update.into(),
                    },
                )
                .await?;
        }
        self.redefine(it, definition)
    }

    /// Puts its restart policy to rest, and gives its run if one is under way.
    fn hold_back(&self, it: &Container) -> Option<(u32, Id)> {
        if it.definition().restart != Restart::No || it.progress().phase == Phase::Restarting {
            self.note(it, |State { progress, .. }| {
                progress.is_stopped = true;
                if progress.phase == Phase::Restarting {
                    progress.phase = Phase::Exited;
                }
            });
        }
        Some((it.progress().run, it.running().ok()?))
    }

    /// Returns when the run has ended.
    async fn end(&self, it: &Container, (run, id): (u32, Id), call: &Call) -> Result<()> {
        let (signal, grace) = (
            call.parsed("signal")?,
            call.parsed("t")?.map(translate::grace),
        );
        let sent: Signal = signal
            .or(it.definition().spec.stop_signal)
            .unwrap_or(Signal::TERM);
        self.announce_with(it, "kill", vec![("signal", sent.number().to_string())]);
        self.core
            .order(
                &id,
                Command::Stop {
                    id: id.clone(),
                    signal,
                    grace,
                },
            )
            .await?;
        it.until(|state| !state.is_in(run)).await;
        self.announce(it, "stop");
        Ok(())
    }
}

pub async fn start(call: Call, it: Held) -> Result {
    call.fields().await?.finish()?;
    if call.text("checkpoint").is_some() {
        return Err(Error::unsupported("checkpoint"));
    }
    let _turn = it.turn().await?;
    if call.docker.status(&it).is_some_and(|status| status.paused) {
        return Err(Error::conflict(
            "cannot start a paused container, try unpause instead",
        ));
    }
    if it.state.borrow().is_running() {
        return http::status(StatusCode::NOT_MODIFIED);
    }
    it.state.send_modify(|state| state.progress.restarts = 0);
    runs::start(&call.docker, &it)
        .await
        .and_then(|()| http::no_content())
}

pub async fn stop(call: Call, it: Held) -> Result {
    drop(it.turn().await?);
    if !it.state.borrow().is_running() {
        return http::status(StatusCode::NOT_MODIFIED);
    }
    if let Some(run) = call.docker.hold_back(&it) {
        call.docker.end(&it, run, &call).await?;
    }
    http::no_content()
}

pub async fn restart(call: Call, it: Held) -> Result {
    let _turn = it.turn().await?;
    if let Some(run) = call.docker.hold_back(&it) {
        call.docker.end(&it, run, &call).await?;
    }
    runs::start(&call.docker, &it).await?;
    call.docker.announce(&it, "restart");
    http::no_content()
}

pub async fn kill(call: Call, it: Held) -> Result {
    let (docker, signal) = (&call.docker, call.parsed("signal")?.unwrap_or(Signal::KILL));
    let run = it.until(|state| !state.progress.is_starting).await;
    if !run.is_running() {
        return Err(Error::conflict(format_args!(
            "cannot kill container: {}: {}",
            it.definition().name,
            it.not_running()
        )));
    }
    let is_meant_to_end = signal == Signal::KILL
        || it
            .definition()
            .spec
            .stop_signal
            .is_none_or(|own| own == signal);
    if is_meant_to_end && docker.hold_back(&it).is_none() {
        return http::no_content();
    }
    docker.announce_with(&it, "kill", vec![("signal", signal.number().to_string())]);
    docker.order(&it, |id| Command::Kill { id, signal }).await?;
    if signal == Signal::KILL {
        it.until(|state| !state.is_in(run.progress.run)).await;
    }
    http::no_content()
}

pub async fn pause(call: Call, it: Held, paused: bool) -> Result {
    let (docker, _turn) = (&call.docker, it.turn().await?);
    if docker.status(&it).ok_or_else(|| it.not_running())?.paused == paused {
        return Err(Error::conflict(format_args!(
            "container {} is {} paused",
            it.id,
            if paused { "already" } else { "not" }
        )));
    }
    docker
        .order(&it, |id| {
            if paused {
                Command::Pause { id }
            } else {
                Command::Resume { id }
            }
        })
        .await?;
    docker.announce(&it, if paused { "pause" } else { "unpause" });
    http::no_content()
}

pub async fn rename(call: Call, it: Held) -> Result {
    let (docker, name, _turn) = (
        &call.docker,
        valid_name(call.required("name")?)?,
        it.turn().await?,
    );
    let before = it.definition();
    if before.name == name {
        return Err(Error::invalid(
            "Renaming a container with the same name as its current name",
        ));
    }
    let after = Definition {
        name,
        ..Definition::clone(&before)
    };
    let update = Update {
        endpoints: Some(after.endpoints()).filter(|it| *it != before.endpoints()),
        ..Update::default()
    };
    {
        let mut registry = docker.registry.lock();
        registry.check_free(&after.name)?;
        docker.redefine(&it, after.clone())?;
        registry.remove(&it.id, &before.name);
        registry.insert(it.clone());
    }
    docker.announce_with(
        &it,
        "rename",
        vec![("oldName", format!("/{}", before.name))],
    );
    docker
        .change(&it, after, update)
        .await
        .and_then(|()| http::no_content())
}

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
}

pub async fn resize(call: Call, it: Held) -> Result {
    let size = call.terminal_size()?;
    it.until(|state| !state.progress.is_starting).await;
    match it.definition().spec.tty {
        true => drop(
            call.docker
                .order(&it, |id| Command::Resize { id, size })
                .await?,
        ),
        false => drop(it.running()?),
    }
    call.docker.announce_with(
        &it,
        "resize",
        vec![
            ("height", size.rows.to_string()),
            ("width", size.columns.to_string()),
        ],
    );
    http::status(StatusCode::OK)
}

pub async fn update(call: Call, it: Held) -> Result {
    let (mut fields, _turn) = (call.fields().await?, it.turn().await?);
    let (mut definition, mut shown) = (Definition::clone(&it.definition()), fields.to_object());
    let limits = translate::limits(&mut fields, &definition.spec.limits)?;
    let restart = translate::restart_policy(&mut fields)?;
    fields.finish()?;
    if definition.auto_remove && restart.is_some_and(|it| it != Restart::No) {
        return Err(Error::conflict(
            "Restart policy cannot be updated because AutoRemove is enabled for the container",
        ));
    }
    shown.retain(|name, value| {
        if name == "RestartPolicy" {
            restart.is_some()
        } else {
            *value != 0 && *value != ""
        }
    });
    definition.host_config.extend(shown);
    definition.restart = restart.unwrap_or(definition.restart);
    definition.spec = Spec {
        limits: definition.spec.limits.merged(&limits),
        ..definition.spec
    };
    call.docker
        .change(
            &it,
            definition,
            Update {
                limits,
                ..Update::default()
            },
        )
        .await?;
    call.docker.announce(&it, "update");
    Ok(http::json(&json!({"Warnings": []})))
}

/// A client knows that its wait is in place when the head of the answer arrives.
pub fn wait(call: Call, it: Held) -> Result {
    let now = it.state.borrow().clone();
    let (ends, is_over) = (now.ends, !now.is_running() && !now.progress.is_starting);
    let least_ends = match call.text("condition").unwrap_or("not-running") {
        "not-running" if is_over => {
            return Ok(http::json(&json!({"StatusCode": now.progress.exit_code})));
        }
        "not-running" | "next-exit" => ends + 1,
        "removed" => u64::MAX,
        other => return Err(Error::invalid(format_args!("invalid condition: {other:?}"))),
    };
    Ok(http::json_stream(async move |output| {
        let state = it.until(|state| state.ends >= least_ends).await;
        output
            .line(&json!({"StatusCode": state.progress.exit_code}))
            .await
    }))
}
