//! The jobs that are under way, from their line to their status.

use std::{collections::HashMap, sync::Arc};

use super::{
    earlier::{self, Case, Policy, Verdict},
    engines::{Engines, Event},
    pins::Pins,
    report::Report,
    unnamed::{Epoch, Unnamed},
};
use crate::{
    batch::{Job, Schedule, Slot},
    cli::{Error, Result, sweep},
    engine::protocol::{Command, Reason, Refusal},
    journal::Lookup,
    spec::{Failure, Id, Outcome, Spec, Stage, Status, Timestamp},
};

struct Live {
    line: u64,
    spec: Arc<Spec>,
    engine: usize,
    cpu: Option<usize>,
}

pub struct Running {
    pub schedule: Schedule,
    pub engines: Engines,
    pub report: Report,
    pub policy: Policy,
    pins: Option<Pins>,
    began: Timestamp,
    live: HashMap<Id, Live>,
    /// No more lines will be admitted.
    closed: bool,
    /// Nor is anything sent to another engine.
    stopping: bool,
    /// Read for the first line that is resumed without an id.
    unnamed: Option<Unnamed>,
    /// A resume learns it from a record.
    epoch: Option<Epoch>,
}

impl Running {
    pub fn new(
        engines: Engines,
        report: Report,
        policy: Policy,
        pins: Option<Pins>,
        slots: usize,
    ) -> Self {
        Self {
            schedule: Schedule::new(slots),
            engines,
            report,
            policy,
            pins,
            began: Timestamp::now(),
            live: HashMap::new(),
            closed: false,
            stopping: false,
            unnamed: None,
            epoch: (!policy.resume).then(|| Epoch::at(Timestamp::now())),
        }
    }

    pub fn is_done(&self) -> bool {
        self.closed && self.live.is_empty()
    }

    pub async fn admit(&mut self, job: Job, slot: Option<Slot>) -> Result {
        let Job { line, id, spec, .. } = job;
        if let Some(mistake) = job.mistake {
            self.invalid(line, id, spec, &mistake.0, slot);
            return Ok(());
        }
        let earlier = match self.policy.resume && spec.id.is_none() {
            true => self.earlier_id(&spec).await?,
            false => None,
        };
        let id = earlier.unwrap_or_else(|| match self.epoch.filter(|_| spec.id.is_none()) {
            Some(epoch) => epoch.mark(id),
            None => id,
        });
        let directory = &self.engines.setup.directory;
        let parent = spec.parent.as_ref().and_then(|id| self.live.get(id));
        let case = Case {
            id: &id,
            spec: &spec,
            began: self.began,
            has_live_parent: parent.is_some(),
            is_pinned: self.pins.is_some(),
        };
        let verdict = match self.live.contains_key(&id) {
            true => Verdict::Refuse(earlier::used_twice(&id)),
            false => self.policy.judge(directory, case).await,
        };
        match verdict {
            Verdict::Launch => return self.launch(line, id, spec, slot).await,
            Verdict::Refuse(reason) => self.invalid(line, id, spec, &reason, slot),
            Verdict::Print(status) => {
                self.end_parent_if_essential(&spec);
                self.report.status(line, status, slot);
            }
        }
        Ok(())
    }

    async fn earlier_id(&mut self, spec: &Spec) -> Result<Option<Id>> {
        if self.unnamed.is_none() {
            let directory = self.engines.setup.directory.clone();
            let began = self.began;
            let is_pinned = self.pins.is_some();
            let read =
                crate::spawn::off_thread(move || Unnamed::read(&directory, began, is_pinned));
            let read = read.await.flatten();
            self.unnamed = Some(read.map_err(|error| Error::io("cannot read the results", error))?);
        }
        Ok(self
            .unnamed
            .as_mut()
            .and_then(|unnamed| unnamed.take(spec, &mut self.epoch)))
    }

    /// For a line that does not run. Its siblings would wait for ever.
    fn end_parent_if_essential(&self, spec: &Spec) {
        if let Some(id) = self.schedule.dependent_parent(spec) {
            self.stop_one(&id);
        }
    }

    fn stop_one(&self, id: &Id) {
        let engine = self.live[id].engine;
        let stop = Command::Stop {
            id: id.clone(),
            signal: None,
            grace: None,
        };
        self.engines.tell(engine, stop);
    }

    async fn launch(&mut self, line: u64, id: Id, spec: Arc<Spec>, slot: Option<Slot>) -> Result {
        let parent = spec.parent.as_ref().and_then(|id| self.live.get(id));
        // A child's processors lie within its parent's.
        let (engine, confined) = match parent {
            Some(parent) => {
                let confined = parent.spec.limits.cpuset_cpus.is_some();
                (parent.engine, confined || !parent.spec.pod)
            }
            None => (self.engines.choose().await?, false),
        };
        let free = !confined && !spec.pod && spec.limits.cpuset_cpus.is_none();
        let cpu = self.pins.as_mut().filter(|_| free).and_then(Pins::take);
        let mut sent = spec.clone();
        if let Some(cpu) = cpu {
            Arc::make_mut(&mut sent).limits.cpuset_cpus = Some(cpu.to_string());
        }
        self.engines.launch(engine, id.clone(), sent);
        self.schedule.started(line, id.clone(), &spec, slot);
        self.live.insert(
            id,
            Live {
                line,
                spec,
                engine,
                cpu,
            },
        );
        Ok(())
    }

    fn invalid(&mut self, line: u64, id: Id, spec: Arc<Spec>, reason: &str, slot: Option<Slot>) {
        let failure = Failure::new(Stage::Validating, format!("line {line}: {reason}"));
        if !self.live.contains_key(&id) {
            self.end_parent_if_essential(&spec);
        }
        self.report.count_invalid(&failure.message);
        self.report
            .status(line, Status::refused(id, spec, failure).into(), slot);
    }

    pub async fn handle(&mut self, event: Event) -> Result {
        match event {
            Event::Settled(status) => {
                if let Some((job, slot)) = self.take(&status.id) {
                    self.report.status(job.line, status, slot);
                }
            }
            Event::Refused(id, refusal) => return self.refused(id, refusal).await,
            Event::Ended(engine) => self.reap(engine).await,
        }
        Ok(())
    }

    async fn refused(&mut self, id: Id, refusal: Refusal) -> Result {
        let Some((job, slot)) = self.take(&id) else {
            return Ok(());
        };
        let Live {
            line, spec, engine, ..
        } = job;
        let movable = spec.parent.is_none() && !self.stopping;
        match refusal.reason {
            Reason::EngineFull if movable && self.engines.mark_full(engine) => {
                return self.launch(line, id, spec, slot).await;
            }
            Reason::IdTaken => self.invalid(line, id.clone(), spec, &earlier::on_record(&id), slot),
            Reason::Invalid => self.invalid(line, id, spec, &refusal.message, slot),
            _ => {
                self.end_parent_if_essential(&spec);
                let failure = Failure::new(Stage::Queued, refusal.message);
                self.report
                    .status(line, Status::refused(id, spec, failure).into(), slot);
            }
        }
        Ok(())
    }

    /// The containers of a dead engine have died with it. The sweep records what is known of them.
    async fn reap(&mut self, engine: usize) {
        let lost = self.live.iter().filter(|(_, job)| job.engine == engine);
        let ids: Vec<Id> = lost.map(|(id, _)| id.clone()).collect();
        let directory = self.engines.setup.directory.clone();
        if !self.stopping || !ids.is_empty() {
            self.report
                .warn(&format!("an engine died with {} containers", ids.len()));
            sweep(&directory).await;
        }
        for id in ids {
            let Some((job, slot)) = self.take(&id) else {
                continue;
            };
            let status = match directory.lookup(&id) {
                Ok(Lookup::Finished(record)) if record.status.is_queued_since(self.began) => {
                    record.status
                }
                _ => {
                    let failure = Failure::new(Stage::Recovering, "its engine died");
                    let outcome = Some(Outcome::Lost);
                    Status {
                        outcome,
                        ..Status::refused(id, job.spec, failure)
                    }
                }
            };
            self.report.status(job.line, status.into(), slot);
        }
        self.engines.remove(engine);
    }

    fn take(&mut self, id: &Id) -> Option<(Live, Option<Slot>)> {
        let job = self.live.remove(id)?;
        self.engines.count_one_less(job.engine);
        if let (Some(pins), Some(cpu)) = (&mut self.pins, job.cpu) {
            pins.give_back(cpu);
        }
        let slot = self.schedule.ended(id);
        if let Some(parent) = &job.spec.parent {
            self.stop_if_spent(parent);
        }
        Some((job, slot))
    }

    /// Stops the parents whose essential child will not come any more.
    pub fn abandon_teams(&self) {
        let waiting = self
            .live
            .keys()
            .filter(|id| self.schedule.awaits_essential_child(id));
        waiting.for_each(|id| self.stop_one(id));
    }

    /// The input has ended.
    pub fn close(&mut self) {
        if !std::mem::replace(&mut self.closed, true) {
            self.live.keys().for_each(|id| self.stop_if_spent(id));
        }
    }

    /// Nothing else would end a pod whose children are done and can get no more.
    fn stop_if_spent(&self, id: &Id) {
        if self.closed && self.schedule.is_empty_pod(id) {
            self.stop_one(id);
        }
    }

    /// Ends the engines with a `Shutdown`.
    pub fn stop(&mut self, command: &Command) {
        self.closed = true;
        self.stopping = true;
        self.engines.tell_all(command);
    }
}
