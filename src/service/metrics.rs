//! What Prometheus is told.

use std::collections::BTreeMap;

use prometheus_client::{
    encoding::text,
    metrics::{
        counter::Counter,
        family::Family,
        gauge::Gauge,
        histogram::{Histogram, exponential_buckets},
    },
    registry::{Metric, Registry},
};

use super::{Code, Service};
use crate::{
    engine::Outline,
    spec::{Outcome, State, Timestamp},
};

/// The states that a container passes through, each of which is a stage with a length.
pub const LIVE_STATES: [State; 7] = [
    State::Queued,
    State::Provisioning,
    State::Isolating,
    State::Created,
    State::Starting,
    State::Running,
    State::Destroying,
];

type Label = [(&'static str, String); 1];

pub struct Metrics {
    registry: Registry,
    launches: Counter,
    finished: Family<Label, Counter>,
    errors: Family<Label, Counter>,
    restarts: Counter,
    /// In the order of [`LIVE_STATES`].
    stages: [Histogram; LIVE_STATES.len()],
    containers: Family<Label, Gauge>,
    runs: Gauge,
    blocked: Gauge,
    queued: Gauge,
    retained: Gauge,
    engines: Gauge,
    silent_engines: Gauge,
}

fn add<M: Metric + Default + Clone>(registry: &mut Registry, name: &str, help: &str) -> M {
    let metric = M::default();
    registry.register(name, help, metric.clone());
    metric
}

impl Metrics {
    pub fn new() -> Self {
        let mut registry = Registry::with_prefix("sortie");
        let all = &mut registry;
        // From 50 µs to two hours.
        let buckets = || Histogram::new(exponential_buckets(50e-6, 2.0, 28));
        let stages = Family::<Label, Histogram>::new_with_constructor(buckets);
        all.register("stage_seconds", "Time spent in each stage", stages.clone());
        Self {
            stages: LIVE_STATES
                .map(|state| stages.get_or_create_owned(&[("stage", state.to_string())])),
            launches: add(all, "launches", "Containers that were accepted"),
            finished: add(all, "finished", "Containers that finished, by outcome"),
            errors: add(all, "errors", "Requests that failed, by code"),
            restarts: add(all, "engine_restarts", "Dead engines that were replaced"),
            containers: add(all, "containers", "Live containers, by state"),
            runs: add(all, "run_containers", "Live containers of POST /v1/run"),
            blocked: add(all, "blocked_containers", "Containers with blocked_on"),
            queued: add(all, "waiting_launches", "Launches that wait for admission"),
            retained: add(all, "retained_results", "Results subject to retention"),
            engines: add(all, "engines", "Engines that answer"),
            silent_engines: add(
                all,
                "silent_engines",
                "Engines that are alive and do not answer",
            ),
            registry,
        }
    }

    /// Counts what a container did since it was last seen, in state `before`.
    pub fn observe(&self, before: Option<State>, outline: &Outline) {
        let outcome = outline.outcome.filter(|_| outline.state == State::Finished);
        self.count(before, &outline.times, outcome);
    }

    /// Counts the whole life of a container of a run.
    pub fn observe_run(&self, outcome: Option<Outcome>, times: &BTreeMap<State, Timestamp>) {
        self.count(None, times, outcome);
    }

    pub fn count_live_runs(&self, change: i64) {
        self.runs.inc_by(change);
    }

    fn count(
        &self,
        before: Option<State>,
        times: &BTreeMap<State, Timestamp>,
        outcome: Option<Outcome>,
    ) {
        if before.is_none() {
            self.launches.inc();
        }
        for ((state, entered), (next, left)) in times.iter().zip(times.iter().skip(1)) {
            let stage = LIVE_STATES.iter().position(|live| live == state);
            if let Some(stage) = stage.filter(|_| Some(*next) > before) {
                self.stages[stage].observe(left.since(*entered).as_secs_f64());
            }
        }
        if let Some(outcome) = outcome {
            let label = [("outcome", outcome.to_string())];
            self.finished.get_or_create(&label).inc();
        }
    }

    pub fn count_error(&self, code: Code) {
        let label = [("code", code.to_string())];
        self.errors.get_or_create(&label).inc();
    }

    pub fn count_restart(&self) {
        self.restarts.inc();
    }

    /// In the OpenMetrics text format.
    pub fn render(&self, service: &Service) -> String {
        let views: Vec<_> = service.index.lock().views().collect();
        let outlines = || views.iter().map(|view| view.outline());
        for state in LIVE_STATES {
            let count = outlines().filter(|outline| outline.state == state).count();
            let label = [("state", state.to_string())];
            self.containers.get_or_create(&label).set(count as i64);
        }
        let blocked = outlines().filter(|outline| outline.is_blocked);
        self.blocked.set(blocked.count() as i64);
        self.queued.set(service.admission.queued() as i64);
        self.retained.set(service.retention.count() as i64);
        let engines = service.fleet.engines();
        let connected = engines.iter().filter_map(|engine| engine.client()).count() as i64;
        let silent = service.fleet.silent().len() as i64;
        self.engines.set(connected - silent);
        self.silent_engines.set(silent);
        let mut output = String::new();
        text::encode(&mut output, &self.registry).expect("a string takes every write");
        output
    }
}
