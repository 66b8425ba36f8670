//! Health checks: a command that runs in a container again and again.

use std::{collections::VecDeque, convert::Infallible, future::pending, sync::Arc, time::Duration};

use serde_json::{Value, json};
use tokio::time::{sleep, timeout};

use crate::{
    api::docker::{
        App, Docker, Result, exec::exit_code, http, records::HealthCheck, registry::Held,
    },
    engine::exec::{Control, Frame},
    spec::{ExecSpec, Id, Timestamp},
};

const PROBES_KEPT: usize = 5;
const MAX_OUTPUT_BYTES: usize = 4096;

#[derive(Clone, Copy, Default, PartialEq)]
enum Verdict {
    #[default]
    Starting,
    Healthy,
    Unhealthy,
}

#[derive(Clone, Default)]
pub struct Health {
    verdict: Verdict,
    failures: u32,
    probes: VecDeque<Value>,
}

impl Health {
    pub fn word(&self) -> &'static str {
        match self.verdict {
            Verdict::Starting => "starting",
            Verdict::Healthy => "healthy",
            Verdict::Unhealthy => "unhealthy",
        }
    }

    pub fn to_json(&self) -> Value {
        json!({"Status": self.word(), "FailingStreak": self.failures, "Log": self.probes})
    }
}

/// Dropping it kills the command.
async fn probe(docker: &Docker, run: &Id, check: &HealthCheck) -> Result<(i32, String)> {
    let mut socket = docker
        .core
        .exec(
            run,
            ExecSpec {
                command: check.command.clone(),
                ..ExecSpec::default()
            },
        )
        .await?;
    let _ = Frame::Stdin(Default::default()).write(&mut socket).await;
    let mut output = Vec::new();
    loop {
        match Frame::read(&mut socket).await? {
            Frame::Stdout(bytes) | Frame::Stderr(bytes) => {
                output.extend(bytes.iter().take(MAX_OUTPUT_BYTES - output.len()))
            }
            Frame::Control(Control::Ended(ending)) => {
                let code = exit_code(&ending);
                return Ok((
                    code,
                    ending
                        .error
                        .map_or_else(|| String::from_utf8_lossy(&output).into(), |it| it.message),
                ));
            }
            _ => {}
        }
    }
}

/// The container is `starting` from the call on, and is checked until the future is dropped.
pub fn watch(docker: App, it: Held, run: Id) -> impl Future<Output = Infallible> {
    let (check, mut health) = (it.definition().health.clone(), Health::default());
    it.state
        .send_modify(|state| state.health = check.as_ref().map(|_| Arc::default()));
    let started = it.progress().started.unwrap_or_else(Timestamp::now);
    async move {
        let Some(check) = check else {
            return pending().await;
        };
        // A front that has taken the container over does not know how it is.
        let mut is_due = started < docker.started;
        loop {
            let is_excused = |health: &Health| {
                health.verdict == Verdict::Starting
                    && Timestamp::now().since(started) < check.start_period
            };
            let pause = if is_excused(&health) {
                check.start_interval.min(check.interval)
            } else {
                check.interval
            };
            sleep(if std::mem::take(&mut is_due) {
                Duration::ZERO
            } else {
                pause
            })
            .await;
            if docker.status(&it).is_some_and(|status| status.paused) {
                continue;
            }
            let (began, was_excused, before) =
                (Timestamp::now(), is_excused(&health), health.verdict);
            let (code, output) = match timeout(check.timeout, probe(&docker, &run, &check)).await {
                Ok(probed) => probed.unwrap_or_else(|error| (-1, error.message)),
                Err(_) => (
                    -1,
                    format!("Health check exceeded timeout ({:?})", check.timeout),
                ),
            };
            health.probes.push_back(json!({"Start": http::time(Some(began)), "End": http::time(Some(Timestamp::now())), "ExitCode": code, "Output": output}));
            health
                .probes
                .drain(..health.probes.len().saturating_sub(PROBES_KEPT));
            health.failures = if code == 0 {
                0
            } else {
                health.failures.saturating_add((!was_excused).into())
            };
            health.verdict = match code {
                0 => Verdict::Healthy,
                _ if health.failures >= check.retries => Verdict::Unhealthy,
                _ => before,
            };
            it.state
                .send_modify(|state| state.health = Some(health.clone().into()));
            if health.verdict != before {
                docker.announce(&it, format!("health_status: {}", health.word()));
            }
        }
    }
}
