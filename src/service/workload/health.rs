//! Runs the probes of a workload's health check, and keeps what they have found.

use std::{collections::VecDeque, convert::Infallible, future::pending, sync::Arc, time::Duration};

use tokio::time::sleep;

use super::Workload;
use crate::{
    ring::shortage::is_shortage,
    service::events::Kind,
    spec::{ExecSpec, Health, HealthCheck, HealthState, Id, Timestamp},
};

const PROBES_KEPT: usize = 5;
const MAX_OUTPUT_BYTES: usize = 4096;

#[derive(Clone)]
pub struct Probe {
    pub began: Timestamp,
    pub ended: Timestamp,
    /// -1 if it was killed at its timeout.
    pub exit_code: i32,
    pub output: String,
}

#[derive(Clone, Default)]
pub struct Probes {
    pub state: HealthState,
    /// How many of the latest have failed in a row.
    pub failures: u32,
    /// The oldest first.
    pub latest: VecDeque<Probe>,
}

impl Probes {
    /// Whether a failure would not count, so long after the start.
    fn excuses(&self, check: &HealthCheck, age: Duration) -> bool {
        self.state == HealthState::Starting && age < check.start_period.0
    }

    fn add(&mut self, probe: Probe, check: &HealthCheck, started: Timestamp) {
        if probe.exit_code == 0 {
            self.failures = 0;
            self.state = HealthState::Healthy;
        } else if !self.excuses(check, probe.began.since(started)) {
            self.failures = self.failures.saturating_add(1);
            if self.failures >= check.retries {
                self.state = HealthState::Unhealthy;
            }
        }
        if self.latest.len() == PROBES_KEPT {
            self.latest.pop_front();
        }
        self.latest.push_back(probe);
    }

    pub fn summary(&self) -> Health {
        let latest = self.latest.back();
        Health {
            state: self.state,
            failures: self.failures,
            output: latest.map(|probe| probe.output.clone()).unwrap_or_default(),
        }
    }
}

impl Workload {
    /// Probes the running `attempt` until the future is dropped.
    pub(super) async fn check_health(&self, attempt: &Id) -> Infallible {
        let Some(check) = self.definition().spec.health.clone() else {
            return pending().await;
        };
        let started = self.state().progress.started.unwrap_or_else(Timestamp::now);
        let mut probes = Probes::default();
        // A front that has taken the container over does not know how it is, and asks at once.
        let mut is_due = started < self.service.started;
        loop {
            self.state
                .send_modify(|state| state.probes = Some(Arc::new(probes.clone())));
            if !std::mem::take(&mut is_due) {
                let pause = match probes.excuses(&check, Timestamp::now().since(started)) {
                    true => check.start_interval.min(check.interval),
                    false => check.interval,
                };
                sleep(pause.0).await;
            }
            let Some(probe) = self.probe(attempt, &check).await else {
                continue;
            };
            let before = probes.state;
            probes.add(probe, &check, started);
            if probes.state != before {
                self.state
                    .send_modify(|state| state.probes = Some(Arc::new(probes.clone())));
                self.notice(format!("health_status: {}", probes.state));
                self.log_event(Kind::Changed);
            }
        }
    }

    /// `None` if sortie could not run it, which says nothing about the container. A paused container
    /// takes no command either.
    async fn probe(&self, attempt: &Id, check: &HealthCheck) -> Option<Probe> {
        let began = Timestamp::now();
        let spec = ExecSpec {
            command: check.command.clone(),
            timeout: Some(check.timeout),
            ..ExecSpec::default()
        };
        let session = self.service.exec_unnamed(attempt, spec).await.ok()?;
        let collected = session.collect(None, MAX_OUTPUT_BYTES).await.ok()?;
        let ending = &collected.ending;
        let (exit_code, output) = match &ending.error {
            Some(failure) if is_shortage(failure.errno) => return None,
            Some(failure) => (ending.shell_code(), failure.message.clone()),
            None if ending.timed_out => {
                let limit = check.timeout.0;
                (-1, format!("Health check exceeded timeout ({limit:?})"))
            }
            None => {
                let mut bytes = collected.output.concat();
                bytes.truncate(MAX_OUTPUT_BYTES);
                (ending.shell_code(), String::from_utf8_lossy(&bytes).into())
            }
        };
        Some(Probe {
            began,
            ended: Timestamp::now(),
            exit_code,
            output,
        })
    }
}
