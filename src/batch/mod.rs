//! Decides when each line of a batch starts, for `sortie batch` and for `POST /v1/batch`.
//!
//! Lines start in their order, each in one of a fixed number of slots. But a parent or a child may
//! run until an essential child ends, whose line comes later. So the schedule looks ahead, and lets
//! such a family share one slot.

mod job;

use std::{
    collections::{HashMap, VecDeque},
    sync::Arc,
};

use tokio::sync::{OwnedSemaphorePermit, Semaphore};

pub use self::job::Job;
use crate::spec::{Id, Spec};

/// How far past a line that waits the schedule looks.
const LOOKAHEAD_LINES: usize = 1024;
pub const LOOKAHEAD_BYTES: usize = 16 << 20;

/// The right to run a job. It is free again when it is dropped.
pub type Slot = OwnedSemaphorePermit;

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

/// A job that has started.
struct Live {
    line: u64,
    parent: Option<Id>,
    is_pod: bool,
    is_essential: bool,
    slot: Option<Slot>,
    children: usize,
    team: Team,
}

pub struct Schedule {
    slots: Arc<Semaphore>,
    waiting: VecDeque<Job>,
    waiting_bytes: usize,
    /// How many of the waiting jobs have a parent.
    waiting_children: usize,
    live: HashMap<Id, Live>,
}

impl Schedule {
    pub fn new(slots: usize) -> Self {
        Self {
            slots: Semaphore::new(slots).into(),
            waiting: VecDeque::new(),
            waiting_bytes: 0,
            waiting_children: 0,
            live: HashMap::new(),
        }
    }

    pub fn has_waiting(&self) -> bool {
        !self.waiting.is_empty()
    }

    /// Whether another line is to be read.
    pub fn has_room(&self) -> bool {
        self.waiting.len() < LOOKAHEAD_LINES && self.waiting_bytes < LOOKAHEAD_BYTES
    }

    pub fn push(&mut self, job: Job) {
        self.waiting_bytes += job.bytes;
        self.waiting_children += usize::from(job.spec.parent.is_some());
        self.waiting.push_back(job);
    }

    /// Forgets the jobs that have not started.
    pub fn drop_waiting(&mut self) {
        while self.remove(0).is_some() {}
    }

    /// Waits for the next job's turn. It comes without a slot if it shares that of its team. Nothing
    /// is lost if the wait is cancelled.
    pub async fn next(&mut self) -> Option<(Job, Option<Slot>)> {
        if self.waiting_children > 0 {
            for job in &self.waiting {
                make_room_for(&job.spec, &mut self.live);
            }
            if let Some(index) = self
                .waiting
                .iter()
                .position(|job| self.is_in_team(&job.spec))
            {
                return Some((self.remove(index)?, None));
            }
        }
        self.waiting.front()?;
        let slot = self.slots.clone().acquire_owned().await.ok();
        Some((self.remove(0)?, slot))
    }

    fn remove(&mut self, index: usize) -> Option<Job> {
        let job = self.waiting.remove(index)?;
        self.waiting_bytes -= job.bytes;
        self.waiting_children -= usize::from(job.spec.parent.is_some());
        Some(job)
    }

    fn is_in_team(&self, spec: &Spec) -> bool {
        let parent = spec.parent.as_ref().and_then(|id| self.live.get(id));
        parent.is_some_and(|parent| match parent.team {
            Team::None => false,
            Team::Forming => !spec.essential,
            Team::Complete => true,
        })
    }

    pub fn is_live(&self, id: &Id) -> bool {
        self.live.contains_key(id)
    }

    /// Notes that a job, whose id is not live, has been launched. A pod needs no slot.
    pub fn started(&mut self, line: u64, id: Id, spec: &Spec, slot: Option<Slot>) {
        let mut team = Team::None;
        if let Some(parent) = spec.parent.as_ref().and_then(|id| self.live.get_mut(id)) {
            parent.children += 1;
            if spec.essential {
                parent.team = Team::Complete;
            }
            if parent.team != Team::None {
                team = Team::Complete;
            }
        }
        let job = Live {
            line,
            parent: spec.parent.clone(),
            is_pod: spec.pod,
            is_essential: spec.essential,
            slot: slot.filter(|_| !spec.pod),
            children: 0,
            team,
        };
        self.live.insert(id, job);
    }

    /// Notes the end of a job, and gives the slot that it still has.
    pub fn ended(&mut self, id: &Id) -> Option<Slot> {
        let job = self.live.remove(id)?;
        let parent = job.parent.and_then(|id| self.live.get_mut(&id));
        if let Some(parent) = parent.filter(|parent| parent.line < job.line) {
            parent.children = parent.children.saturating_sub(1);
        }
        job.slot
    }

    /// The parent that must be stopped if `spec` does not run, or its children would wait for ever.
    pub fn dependent_parent(&self, spec: &Spec) -> Option<Id> {
        spec.parent
            .clone()
            .filter(|id| spec.essential && self.is_live(id))
    }

    /// Whether `id` is a pod without children, which does not end by itself.
    pub fn is_empty_pod(&self, id: &Id) -> bool {
        self.live
            .get(id)
            .is_some_and(|job| job.is_pod && job.children == 0)
    }

    /// Whether `id` has an essential child whose line has been read and not started.
    pub fn awaits_essential_child(&self, id: &Id) -> bool {
        self.live
            .get(id)
            .is_some_and(|job| job.team == Team::Forming)
    }
}

/// Frees the slots that must not keep `child` waiting: that of its parent, which may be waiting for
/// it, and those of its siblings if only its end ends them. An essential parent keeps its slot, which
/// then serves for `child` too.
fn make_room_for(child: &Spec, live: &mut HashMap<Id, Live>) {
    let Some(id) = &child.parent else { return };
    let Some(parent) = live.get_mut(id) else {
        return;
    };
    if !parent.is_essential {
        parent.slot = None;
    }
    if !child.essential || parent.team != Team::None {
        return;
    }
    parent.team = Team::Forming;
    let mut parents = Vec::from_iter((parent.children > 0).then(|| id.clone()));
    while let Some(above) = parents.pop() {
        for (id, member) in live
            .iter_mut()
            .filter(|(_, job)| job.parent.as_ref() == Some(&above))
        {
            member.slot = None;
            member.team = Team::Complete;
            parents.extend((member.children > 0).then(|| id.clone()));
        }
    }
}
