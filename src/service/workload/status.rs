//! A workload shown as a container, and a container that was launched once seen as a workload.

use std::sync::Arc;

use super::{Definition, Phase, Progress, State, Workload, machine::UNKNOWN_EXIT};
use crate::{
    journal::Record,
    service::{Service, index::Known, view::View},
    spec::{self, BlockedOn, Exit, Outcome, Spec, Status},
};

/// All that is known of a workload at one moment.
pub struct Snapshot {
    pub definition: Arc<Definition>,
    pub state: State,
    /// Of the attempt that runs.
    pub attempt: Option<Arc<View>>,
}

impl Snapshot {
    /// Of a container that was launched once, and is no workload.
    pub fn of_launched(view: Arc<View>) -> Self {
        let status = view.status();
        let time = |state| status.times.get(&state).copied();
        let mut definition = Definition::new(status.id.clone(), Spec::clone(&status.spec));
        definition.created = time(spec::State::Queued).unwrap_or(definition.created);
        definition.submitted = (view.record().submitted.as_deref().cloned()).map(Box::new);
        let started = time(spec::State::Running);
        let exit = (status.exit_code.map(Exit::Code)).or(status.signal.map(Exit::Signal));
        let progress = Progress {
            phase: match (status.is_settled(), started) {
                (true, _) => Phase::Exited,
                (false, Some(_)) => Phase::Running,
                (false, None) => Phase::Created,
            },
            attempt: 1,
            is_starting: !status.is_settled() && started.is_none(),
            started,
            finished: time(spec::State::Destroying),
            exit_code: exit.map_or(
                if status.is_settled() { UNKNOWN_EXIT } else { 0 },
                Exit::shell_code,
            ),
            oom_killed: status.oom.is_some(),
            error: status.error.clone(),
            ..Progress::default()
        };
        Self {
            attempt: (progress.phase == Phase::Running).then_some(view),
            definition: definition.into(),
            state: State {
                progress,
                ..State::default()
            },
        }
    }

    pub fn status(&self) -> Option<&Status> {
        self.attempt.as_deref().map(View::status)
    }

    pub fn is_paused(&self) -> bool {
        self.status().is_some_and(|status| status.paused)
    }
}

impl Service {
    /// As its engine has last reported it.
    pub fn live_view(&self, id: &spec::Id) -> Option<Arc<View>> {
        match self.index.lock().get(id)? {
            Known::Live(view, ..) => Some(view),
            Known::Held(_) | Known::Finished(_) => None,
        }
    }

    /// Of every workload, and of every other container that is live.
    pub fn snapshots(&self) -> Vec<Snapshot> {
        let mut live = Vec::from_iter(self.index.lock().views());
        live.retain(|view| self.workloads.owner_of(&view.outline().id).is_none());
        let workloads = self.workloads.all();
        (workloads.iter().map(|workload| workload.snapshot()))
            .chain(live.into_iter().map(Snapshot::of_launched))
            .collect()
    }
}

impl Workload {
    /// Of the attempt that runs.
    pub fn live_view(&self) -> Option<Arc<View>> {
        self.service.live_view(&self.running().ok()?)
    }

    pub fn snapshot(&self) -> Snapshot {
        Snapshot {
            definition: self.definition(),
            state: self.state(),
            attempt: self.live_view(),
        }
    }

    pub fn view(&self) -> Arc<View> {
        View::new(Record {
            status: self.status(),
            submitted: None,
            served: true,
        })
    }

    /// Its status in sortie's own form.
    pub(super) fn status(&self) -> Status {
        let id = self.latest_attempt();
        let seen = self
            .service
            .live_view(&id)
            .or_else(|| self.latest.lock().clone());
        let attempt = seen.filter(|view| view.outline().id == id);
        let attempt = attempt.as_deref().map(View::status);
        let state = self.state();
        let mut status = self.definition().status(&state.progress, attempt);
        let probes = state
            .probes
            .filter(|_| state.progress.phase == Phase::Running);
        status.health = probes.map(|probes| probes.summary().into());
        status
    }
}

impl Definition {
    /// The status of the workload, from that of its latest `attempt`. It is finished only when no
    /// further attempt is due.
    pub fn status(&self, progress: &Progress, attempt: Option<&Status>) -> Status {
        let spec = Arc::new(Spec {
            labels: self.labels.clone(),
            ..self.spec.clone()
        });
        let blank = Status::queued(self.id.clone(), spec.clone(), self.created);
        // A start that was refused has no attempt, so the latest tells of an earlier start.
        let is_current = |attempt: &&Status| {
            let has_run = attempt.times.contains_key(&spec::State::Running);
            !has_run || progress.error.is_none() || progress.error == attempt.error
        };
        let mut status = match attempt {
            Some(attempt) if progress.is_live() => Status {
                state: attempt.state.min(spec::State::Destroying),
                ..attempt.clone()
            },
            _ if progress.is_over() => match attempt.filter(is_current) {
                Some(attempt) => attempt.clone(),
                None => Status {
                    state: spec::State::Finished,
                    outcome: Some(match progress.error {
                        Some(_) => Outcome::StartFailed,
                        None => Outcome::Lost,
                    }),
                    error: progress.error.clone(),
                    ..blank
                },
            },
            _ if progress.phase == Phase::Restarting => Status {
                blocked_on: progress.finished.map(|since| BlockedOn {
                    step: format!("its restart after exit code {}", progress.exit_code),
                    since,
                    seconds: spec::Timestamp::now().since(since).as_secs_f64(),
                    error: progress
                        .error
                        .as_ref()
                        .map(|failure| failure.message.clone()),
                    overdue: false,
                }),
                ..blank
            },
            _ if progress.is_live() || progress.wants_start => blank,
            _ => Status {
                state: spec::State::Created,
                ..blank
            },
        };
        status.id = self.id.clone();
        status.spec = spec;
        status.name = Some(self.name.clone());
        status.restarts = Some(progress.restarts);
        status.times.insert(spec::State::Queued, self.created);
        status
            .times
            .entry(status.state)
            .or_insert(progress.finished.unwrap_or(self.created));
        status
    }
}
