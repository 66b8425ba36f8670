//! The jobs that are under way, from their line to their status.

use std::{collections::HashMap, sync::Arc};

use super::{
    earlier::{self, Case, Policy, Verdict},
    engines::{Engines, Event},
    input::Job,
    pins::Pins,
    report::{Report, Slot},
    unnamed::{Epoch, Unnamed},
};
use crate::{
    cli::{Error, Result, sweep},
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
    team: Team,
}

/// The children of a parent that has an essential one wait for each other, as a test and its
/// services do. So they share one slot, which the first essential child holds.
#[derive(Clone, Copy, PartialEq)]
enum Team {
    /// Each child needs a slot.
    None,
    /// The line of an essential child has been read.
    Forming,
    /// That child has its slot, or the parent is in a team itself.
    Complete,
}

pub struct Running {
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
            unnamed: None,
            epoch: (!policy.resume).then(|| Epoch::at(Timestamp::now())),
        }
    }

    pub fn is_done(&self) -> bool {
        self.closed && self.live.is_empty()
    }

    /// Frees the slots that must not keep `job` waiting: that of its parent, which may be waiting
    /// for it, and those of its siblings if only its end ends them. An essential parent holds the
    /// slot for `job` too.
    pub fn make_room_for(&mut self, job: &Job) {
        let Some(id) = job.parent() else { return };
        let Some(parent) = self.live.get_mut(id) else {
            return;
        };
        if !parent.spec.essential {
            parent.slot = None;
        }
        if !job.is_essential() || parent.team != Team::None {
            return;
        }
        parent.team = Team::Forming;
        let mut members = Vec::from_iter((parent.children > 0).then(|| id.clone()));
        while let Some(above) = members.pop() {
            let is_below = |it: &Live| it.spec.parent.as_ref() == Some(&above);
            for (id, member) in self.live.iter_mut().filter(|(_, it)| is_below(it)) {
                (member.slot, member.team) = (None, Team::Complete);
                members.extend((member.children > 0).then(|| id.clone()));
            }
        }
    }

    /// Whether it runs in the slot of its team.
    pub fn needs_no_slot(&self, job: &Job) -> bool {
        let parent = job.parent().and_then(|id| self.live.get(id));
        parent.is_some_and(|parent| match parent.team {
            Team::None => false,
            Team::Forming => !job.is_essential(),
            Team::Complete => true,
        })
    }

    pub async fn admit(&mut self, job: Job, slot: Option<Slot>) -> Result {
        let Job { line, id, spec, .. } = job;
        let spec = match spec {
            Ok(spec) => spec,
            Err(error) => {
                self.invalid(line, id, error.family.into(), &error.reason.0, slot);
                return Ok(());
            }
        };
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
            let (directory, began) = (self.engines.setup.directory.clone(), self.began);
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
        let parent = spec.parent.as_ref().filter(|_| spec.essential);
        if let Some(id) = parent.filter(|id| self.live.contains_key(*id)) {
            self.stop_one(id);
        }
    }

    fn stop_one(&self, id: &Id) {
        let engine = self.live[id].engine;
        let (id, signal, grace) = (id.clone(), None, None);
        self.engines
            .tell(engine, Command::Stop { id, signal, grace });
    }

    async fn launch(&mut self, line: u64, id: Id, spec: Arc<Spec>, slot: Option<Slot>) -> Result {
        let parent = spec.parent.as_ref().and_then(|id| self.live.get_mut(id));
        let mut team = Team::None;
        // A child's processors lie within its parent's.
        let (engine, confined) = match parent {
            Some(parent) => {
                parent.children += 1;
                if spec.essential {
                    parent.team = Team::Complete;
                }
                if parent.team != Team::None {
                    team = Team::Complete;
                }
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
                team,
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
                if let Some(job) = self.take(&status.id) {
                    self.report.status(job.line, status, job.slot);
                }
            }
            Event::Refused(id, refusal) => return self.refused(id, refusal).await,
            Event::Ended(engine) => self.reap(engine).await,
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
            self.report.status(job.line, status.into(), job.slot);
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

    /// Stops the parents whose essential child will not come any more.
    pub fn abandon_teams(&self) {
        let waiting = self
            .live
            .iter()
            .filter(|(_, job)| job.team == Team::Forming);
        waiting.for_each(|(id, _)| self.stop_one(id));
    }

    /// The input has ended.
    pub fn close(&mut self) {
        if !std::mem::replace(&mut self.closed, true) {
            self.live.keys().for_each(|id| self.stop_if_spent(id));
        }
    }

    /// Nothing else would end a pod whose children are done and can get no more.
    fn stop_if_spent(&self, id: &Id) {
        let job = &self.live[id];
        if self.closed && job.spec.pod && job.children == 0 {
            self.stop_one(id);
        }
    }

    /// Ends the engines with a `Shutdown`.
    pub fn stop(&mut self, command: &Command) {
        (self.closed, self.stopping) = (true, true);
        self.engines.tell_all(command);
    }
}
