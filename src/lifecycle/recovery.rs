//! How a machine goes on from a dead engine's record.

use std::{sync::Arc, time::Duration};

use super::{Action, Actions, End, Machine, Now, Step, verdict::Cause};
use crate::spec::{Failure, Spec, Stage, State, Status, Timestamp};

/// What became of a recorded container's process.
#[derive(Clone, Debug)]
pub enum Fate {
    /// The record has none, and the container may go on.
    Nothing,
    Alive {
        pid: i32,
    },
    Ended {
        end: End,
        at: Option<Timestamp>,
    },
}

impl Machine {
    /// A container that has its result, of which only the storing is left.
    pub fn to_store(status: Status, submitted: Option<Arc<Spec>>, now: Now) -> Self {
        let mut machine = Self::new(status, now);
        machine.submitted = submitted;
        machine.intent.step = Step::Store;
        machine
    }

    /// The first actions of a machine that has nothing to recover. One that is `held` stops in
    /// [`Step::Created`]. The caller of one that is `attached` takes the output at its own pace.
    pub fn launch(&mut self, held: bool, attached: bool, now: Now) -> Actions {
        (self.intent.held, self.attached) = (held, attached);
        self.enter(Step::Queue, now);
        self.take_actions()
    }

    /// A spawn that was recorded is never repeated, whatever was found.
    pub fn resume(&mut self, found: Fate, now: Now) -> Actions {
        let step = self.step();
        match found {
            _ if step > Step::Kill => self.enter(step, now),
            Fate::Nothing if step < Step::Spawn => self.enter(Step::Undo, now),
            Fate::Nothing => {
                let failure = Failure::new(Stage::Recovering, "its process was not found");
                self.give_up(Cause::Lost, failure, now);
            }
            Fate::Alive { pid } if step == Step::Spawn => self.started(pid, Duration::ZERO, now),
            // Its deadlines run on from when they were set.
            Fate::Alive { .. } => self.act(Action::Begin(step)),
            Fate::Ended { end, at } => {
                let times = &self.status.times;
                let started = times.get(&State::Running).or(times.get(&State::Starting));
                let started = started.copied();
                if let (End::Exit(_), Some(started)) = (&end, started) {
                    self.status.times.insert(State::Running, started);
                }
                self.ended(
                    end,
                    at.zip(started).map(|(at, from)| at.since(from)),
                    at,
                    now,
                );
            }
        }
        self.take_actions()
    }
}
