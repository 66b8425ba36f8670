//! The jobs that are under way, from their line to their status.

use std::{collections::HashMap, sync::Arc};

use super::{
    earlier::{self, Policy, Verdict},
    engines::{Engines, Event},
    input::Job,
    pins::Pins,
    report::{Report, Slot},
};
use crate::{
    cli::{Result, sweep},
    engine::protocol::{Command, Reason, Refusal},
    journal::Lookup,
    spec::{Failure, Id, Outcome, Spec, Stage, Status, Timestamp},
};

struct Live {
    line: u64,
    spec: Arc<Spec>,
    engine: usize,
    slot: Option<Slot>,
    cpu: Option<usize>,
    children: usize,
}

pub struct Ledger {
    pub engines: Engines,
    pub report: Report,
    policy: Policy,
    pins: Option<Pins>,
    began: Timestamp,
    live: HashMap<Id, Live>,
    /// No more lines will be admitted.
    closed: bool,
    /// Nor is anything sent to another engine.
    stopping: bool,
    warned_of_no_id: bool,
}

impl Ledger {
    pub fn new(engines: Engines, report: Report, policy: Policy, pins: Option<Pins>) -> Self {
        Self {
            engines,
            report,
            policy,
            pins,
            began: Timestamp::now(),
            live: HashMap::new(),
            closed: false,
            stopping: false,
            warned_of_no_id: false,
        }
    }

    pub fn is_done(&self) -> bool {
        self.closed && self.live.is_empty()
    }

    /// A parent may be waiting for its child, so it must not keep that child from a slot.
    pub fn make_room_for(&mut self, job: &Job) {
        let parent = job.spec.as_ref().ok().and_then(|spec| spec.parent.as_ref());
        if let Some(parent) = parent.and_then(|id| self.live.get_mut(id)) {
            parent.slot = None;
        }
    }

    pub async fn admit(&mut self, Job { line, id, spec }: Job, slot: Slot) -> Result {
        let spec = match spec {
            Ok(spec) => spec,
            Err(error) => {
                self.invalid(line, id, Arc::default(), &error.0, Some(slot));
                return Ok(());
            }
        };
        if self.policy.resume && spec.id.is_none() && !self.warned_of_no_id {
            self.warned_of_no_id = true;
            let message = format!("line {line}: --resume runs every line that has no id again");
            self.report.warn(&message);
        }
        let directory = &self.engines.setup.directory;
        let verdict = match self.live.contains_key(&id) {
            true => Verdict::Refuse(earlier::used_twice(&id)),
            false => self.policy.judge(directory, &id, self.began).await,
        };
        match verdict {
            Verdict::Launch => return self.launch(line, id, spec, Some(slot)).await,
            Verdict::Refuse(reason) => self.invalid(line, id, spec, &reason, Some(slot)),
            Verdict::Print(status) => {
                if status.spec.command != spec.command {
                    let message = format!("line {line}: {id} is on record with another command");
                    self.report.warn(&message);
                }
                self.report.status(line, &status, Some(slot));
            }
        }
        Ok(())
    }

    async fn launch(&mut self, line: u64, id: Id, spec: Arc<Spec>, slot: Option<Slot>) -> Result {
        let parent = spec.parent.as_ref().and_then(|id| self.live.get_mut(id));
        // A child's processors lie within its parent's.
        let (engine, confined) = match parent {
            Some(parent) => {
                parent.children += 1;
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
        let slot = slot.filter(|_| !spec.pod);
        let children = 0;
        self.live.insert(
            id,
            Live {
                line,
                spec,
                engine,
                slot,
                cpu,
                children,
            },
        );
        Ok(())
    }

    fn invalid(&mut self, line: u64, id: Id, spec: Arc<Spec>, reason: &str, slot: Option<Slot>) {
        let failure = Failure::new(Stage::Validating, format!("line {line}: {reason}"));
        self.report.count_invalid(&failure.message);
        self.report
            .status(line, &Status::refused(id, spec, failure), slot);
    }

    pub async fn handle(&mut self, event: Event) -> Result {
        match event {
            Event::Settled(status) => {
                if let Some(job) = self.take(&status.id) {
                    self.report.status(job.line, &status, job.slot);
                }
            }
            Event::Refused(id, refusal) => return self.refused(id, refusal).await,
            Event::Ended(engine) => self.bury(engine).await,
        }
        Ok(())
    }

    async fn refused(&mut self, id: Id, refusal: Refusal) -> Result {
        let Some(job) = self.take(&id) else {
            return Ok(());
        };
        let Live {
            line,
            spec,
            engine,
            slot,
            ..
        } = job;
        let movable = spec.parent.is_none() && !self.stopping;
        match refusal.reason {
            Reason::EngineFull if movable && self.engines.mark_full(engine) => {
                return self.launch(line, id, spec, slot).await;
            }
            Reason::IdTaken => self.invalid(line, id.clone(), spec, &earlier::on_record(&id), slot),
            Reason::Invalid => self.invalid(line, id, spec, &refusal.message, slot),
            _ => {
                let failure = Failure::new(Stage::Queued, refusal.message);
                self.report
                    .status(line, &Status::refused(id, spec, failure), slot);
            }
        }
        Ok(())
    }

    /// The containers of a dead engine have died with it. The sweep records what is known of them.
    async fn bury(&mut self, engine: usize) {
        let its = self.live.iter().filter(|(_, job)| job.engine == engine);
        let ids: Vec<Id> = its.map(|(id, _)| id.clone()).collect();
        let directory = self.engines.setup.directory.clone();
        if !self.stopping || !ids.is_empty() {
            self.report
                .warn(&format!("an engine died with {} containers", ids.len()));
            sweep(&directory).await;
        }
        for id in ids {
            let Some(job) = self.take(&id) else { continue };
            let status = match directory.lookup(&id) {
                Ok(Lookup::Finished(record))
                    if earlier::queued_since(&record.status, self.began) =>
                {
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
            self.report.status(job.line, &status, job.slot);
        }
        self.engines.remove(engine);
    }

    fn take(&mut self, id: &Id) -> Option<Live> {
        let job = self.live.remove(id)?;
        self.engines.count_one_less(job.engine);
        if let (Some(pins), Some(cpu)) = (&mut self.pins, job.cpu) {
            pins.give_back(cpu);
        }
        if let Some(id) = &job.spec.parent
            && let Some(parent) = self.live.get_mut(id).filter(|it| it.line < job.line)
        {
            parent.children = parent.children.saturating_sub(1);
            self.stop_if_spent(id);
        }
        Some(job)
    }

    /// The input has ended.
    pub fn close(&mut self) {
        self.closed = true;
        self.live.keys().for_each(|id| self.stop_if_spent(id));
    }

    /// Nothing else would end a pod whose children are done and can get no more.
    fn stop_if_spent(&self, id: &Id) {
        let job = &self.live[id];
        if self.closed && job.spec.pod && job.children == 0 {
            let (id, signal, grace) = (id.clone(), None, None);
            self.engines
                .tell(job.engine, Command::Stop { id, signal, grace });
        }
    }

    /// Ends the engines with a `Shutdown`.
    pub fn stop(&mut self, command: &Command) {
        (self.closed, self.stopping) = (true, true);
        self.engines.tell_all(command);
    }
}
