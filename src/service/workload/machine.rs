//! The life of a workload, with no I/O and no clock.
//!
//! A workload is always in one [`Step`], which follows from its [`Progress`]. So a front that reads
//! the progress from the journal goes on where the last one was killed. Beginning a step cancels the
//! work of the one before.

use std::time::Duration;

use super::{Phase, Progress, Stop};
use crate::{
    service::ApiError,
    spec::{Failure, Restart, Stage, Timestamp},
};

/// The pause before a restart doubles from the first to the longest, until an attempt is steady.
const FIRST_PAUSE: Duration = Duration::from_millis(100);
const LONGEST_PAUSE: Duration = Duration::from_secs(60);
const STEADY: Duration = Duration::from_secs(10);
/// A client's start is launched at most so often, if engines die before the command runs.
const LAUNCHES: u32 = 8;
/// The exit code of a workload that could not be started, unless the command itself is the cause.
const NOT_STARTED: i32 = 128;
/// The exit code of an attempt whose exit status is not known.
pub const UNKNOWN_EXIT: i32 = 255;

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Step {
    /// Make its new volumes.
    Prepare,
    Rest,
    /// Launch the latest attempt, unless an engine has it already, and wait until it runs.
    Start,
    /// Wait for the end of the latest attempt, and check its health.
    Run,
    /// End the latest attempt, whether or not it has started.
    Stop(Stop),
    /// Wait this long, and start again.
    Backoff(Duration),
    /// Remove its attempts and its layer, and give up its leases.
    Remove,
    /// Wait a moment, and remove again.
    RetryRemoval,
    Gone,
}

impl Step {
    /// The machine gets [`Event::Deadline`] this long after the step has begun. The steps without
    /// one wait for nothing that sortie does.
    pub fn deadline(self) -> Option<Duration> {
        match self {
            Self::Prepare => Some(Duration::from_hours(6)),
            // Past the sum of an engine's own deadlines, which say more about the cause.
            Self::Start => Some(Duration::from_hours(32)),
            Self::Stop(stop) => Some(stop.grace + Duration::from_mins(2)),
            Self::Backoff(pause) => Some(pause),
            Self::Remove => Some(Duration::from_mins(10)),
            Self::RetryRemoval => Some(Duration::from_secs(5)),
            Self::Rest | Self::Run | Self::Gone => None,
        }
    }
}

/// Ties a reply to its request.
pub type Ticket = u64;

#[derive(Clone, Copy, Debug)]
pub enum Request {
    /// Answered once its new volumes are made.
    Prepare,
    /// Answered once its command runs.
    Start,
    /// Answered once it has ended.
    Stop(Stop),
    /// A stop if one is needed, and then a start.
    Restart(Stop),
    /// Only puts its restart policy to rest.
    HoldBack,
    Remove {
        force: bool,
        with_volumes: bool,
    },
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Done {
    Changed,
    /// It was already as the request asks.
    Unchanged,
}

#[derive(Clone, Debug, thiserror::Error)]
pub enum Trouble {
    #[error(transparent)]
    Refused(#[from] ApiError),
    #[error("{}", .0.message)]
    Failed(#[from] Failure),
    #[error("the container was stopped before it had started")]
    Cancelled,
    #[error("the container is running")]
    IsRunning,
    #[error("the container is being removed")]
    IsRemoving,
    #[error("the container's {0} has passed its deadline")]
    Overdue(&'static str),
}

impl From<Trouble> for Failure {
    fn from(trouble: Trouble) -> Self {
        match trouble {
            Trouble::Failed(failure) => failure,
            other => Self::new(Stage::Queued, other.to_string()),
        }
    }
}

pub type Reply = Result<Done, Trouble>;

/// The end of an attempt whose command has run.
#[derive(Clone, Debug)]
pub struct Ending {
    pub started: Timestamp,
    pub finished: Timestamp,
    pub exit_code: i32,
    pub oom_killed: bool,
    pub error: Option<Failure>,
}

/// Whether another attempt might fare better than one whose command never ran.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Setback {
    EngineDied,
    /// The host has no room for now, or a container that it needs is not running.
    Passing,
    Lasting,
}

#[derive(Clone, Debug)]
pub enum Event {
    Request(Ticket, Request),
    Policy(Restart),
    Prepared(Result<(), Trouble>),
    Started(Timestamp),
    Ended(Ending),
    NeverRan {
        trouble: Trouble,
        setback: Setback,
        /// An engine has taken the attempt's id.
        is_recorded: bool,
    },
    Removed(Result<(), Trouble>),
    Deadline,
}

/// What those who follow the events are told.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Change {
    Started,
    Signalled(Stop),
    Ended,
    FailedToStart,
    /// It was about to be restarted, and no longer is.
    Rested,
    Removed,
}

#[derive(Debug)]
pub enum Action {
    /// Put the progress into the journal. It comes before the other actions.
    Record,
    Announce(Change),
    Answer(Ticket, Reply),
    Begin(Step),
}

#[derive(Clone, Copy, PartialEq)]
enum Awaited {
    Preparation,
    Start,
    End,
    Removal,
}

pub struct Machine {
    restart: Restart,
    auto_remove: bool,
    progress: Progress,
    step: Step,
    waiters: Vec<(Ticket, Awaited)>,
    /// How many attempts in a row have failed, or ended before they were steady.
    streak: u32,
    /// How many attempts have ended under this machine, those that failed to start included.
    ends: u64,
    actions: Vec<Action>,
}

impl Machine {
    /// It does nothing until it is [resumed](Self::resume).
    pub fn new(restart: Restart, auto_remove: bool, progress: Progress) -> Self {
        Self {
            restart,
            auto_remove,
            progress,
            step: Step::Rest,
            waiters: Vec::new(),
            streak: 0,
            ends: 0,
            actions: Vec::new(),
        }
    }

    pub fn progress(&self) -> &Progress {
        &self.progress
    }

    pub fn step(&self) -> Step {
        self.step
    }

    pub fn ends(&self) -> u64 {
        self.ends
    }

    /// Begins whatever its progress asks for, unless that is under way.
    pub fn resume(&mut self) -> Vec<Action> {
        self.conclude(self.progress.clone(), None)
    }

    pub fn handle(&mut self, event: Event, now: Timestamp) -> Vec<Action> {
        let before = self.progress.clone();
        let mut forced = None;
        match event {
            Event::Request(ticket, request) => {
                if let Some(reply) = self.request(ticket, request) {
                    self.actions.push(Action::Answer(ticket, reply));
                } else if self.step == Step::RetryRemoval {
                    forced = Some(Step::Remove);
                }
            }
            Event::Policy(restart) => {
                self.restart = restart;
                if restart == Restart::No {
                    self.end_backoff();
                }
            }
            Event::Prepared(result) => self.prepared(result),
            Event::Started(time) => self.started(time),
            Event::Ended(ending) => self.ended(ending),
            // It was seen to run, so its result has been damaged or removed.
            Event::NeverRan { .. } if !self.progress.is_starting => self.ended(Ending {
                started: self.progress.started.unwrap_or(now),
                finished: now,
                exit_code: UNKNOWN_EXIT,
                oom_killed: false,
                error: Some(Failure::new(Stage::Recovering, "its result is lost")),
            }),
            Event::NeverRan {
                trouble,
                setback,
                is_recorded,
            } => {
                self.progress.attempt -= u32::from(!is_recorded);
                self.never_ran(trouble, setback);
                forced = Some(self.next_step());
            }
            Event::Removed(result) => forced = Some(self.removed(result)),
            Event::Deadline => forced = Some(self.overdue()),
        }
        self.conclude(before, forced)
    }

    /// A step that is `forced` begins also if it is the present one.
    fn conclude(&mut self, before: Progress, forced: Option<Step>) -> Vec<Action> {
        let step = forced.unwrap_or_else(|| self.next_step());
        if step != self.step || forced.is_some() {
            self.step = step;
            self.actions.push(Action::Begin(step));
        }
        if self.progress != before {
            self.actions.insert(0, Action::Record);
        }
        std::mem::take(&mut self.actions)
    }

    fn next_step(&mut self) -> Step {
        if self.auto_remove && self.progress.is_over() {
            self.progress.is_removing = true;
            self.progress.removes_volumes = true;
        }
        let progress = &self.progress;
        match progress.stop {
            _ if matches!(self.step, Step::RetryRemoval | Step::Gone) => self.step,
            Some(stop) => Step::Stop(stop),
            None if progress.is_starting => Step::Start,
            None if progress.phase == Phase::Running => Step::Run,
            None if progress.is_removing => Step::Remove,
            None if progress.is_preparing => Step::Prepare,
            None if progress.wants_start => self.begin_attempt(),
            None if progress.phase == Phase::Restarting => {
                let doublings = self.streak.saturating_sub(1).min(10);
                Step::Backoff((FIRST_PAUSE * (1 << doublings)).min(LONGEST_PAUSE))
            }
            None => Step::Rest,
        }
    }

    fn begin_attempt(&mut self) -> Step {
        self.progress.attempt += 1;
        self.progress.is_starting = true;
        self.progress.wants_start = false;
        Step::Start
    }

    /// Gives the reply if it need not wait.
    fn request(&mut self, ticket: Ticket, request: Request) -> Option<Reply> {
        let progress = &self.progress;
        let is_on_its_way = progress.is_starting && progress.stop.is_none();
        let awaited = match request {
            Request::Remove { .. } if self.step == Step::Gone => return Some(Ok(Done::Unchanged)),
            Request::Prepare | Request::Start | Request::Restart(_) if progress.is_removing => {
                return Some(Err(Trouble::IsRemoving));
            }
            Request::Prepare if progress.is_preparing => Awaited::Preparation,
            Request::Prepare => return Some(Ok(Done::Unchanged)),
            Request::Start if progress.is_running() => return Some(Ok(Done::Unchanged)),
            Request::Start if is_on_its_way => Awaited::Start,
            Request::Start => self.want_start(),
            Request::Restart(stop) => {
                self.stop(stop);
                self.want_start()
            }
            Request::Stop(stop) => {
                let was_active = progress.is_running() || progress.wants_start;
                self.hold_back();
                self.stop(stop);
                match (self.progress.is_live(), was_active) {
                    (true, _) => Awaited::End,
                    (false, true) => return Some(Ok(Done::Changed)),
                    (false, false) => return Some(Ok(Done::Unchanged)),
                }
            }
            Request::HoldBack => {
                self.hold_back();
                return Some(Ok(Done::Changed));
            }
            Request::Remove { force: false, .. }
                if progress.is_running() && !progress.is_removing =>
            {
                return Some(Err(Trouble::IsRunning));
            }
            Request::Remove { with_volumes, .. } => {
                self.hold_back();
                self.stop(Stop::KILL);
                self.answer(Awaited::Preparation, Err(Trouble::IsRemoving));
                self.progress.is_removing = true;
                self.progress.removes_volumes |= with_volumes || self.auto_remove;
                Awaited::Removal
            }
        };
        self.waiters.push((ticket, awaited));
        None
    }

    fn want_start(&mut self) -> Awaited {
        let progress = &mut self.progress;
        progress.wants_start = true;
        progress.is_stopped = false;
        progress.restarts = 0;
        if progress.phase == Phase::Restarting {
            progress.phase = Phase::Exited;
        }
        self.streak = 0;
        Awaited::Start
    }

    /// No start follows the present attempt.
    fn hold_back(&mut self) {
        self.progress.is_stopped = true;
        if std::mem::take(&mut self.progress.wants_start) {
            self.answer(Awaited::Start, Err(Trouble::Cancelled));
        }
        self.end_backoff();
    }

    fn end_backoff(&mut self) {
        if self.progress.phase == Phase::Restarting {
            self.progress.phase = Phase::Exited;
            self.actions.push(Action::Announce(Change::Rested));
        }
    }

    /// Has the latest attempt ended, if it is live. A second stop can only shorten the grace.
    fn stop(&mut self, stop: Stop) {
        let is_sooner = (self.progress.stop).is_none_or(|earlier| stop.grace < earlier.grace);
        if self.progress.is_live() && is_sooner {
            self.progress.stop = Some(stop);
            self.actions.push(Action::Announce(Change::Signalled(stop)));
        }
    }

    fn answer(&mut self, awaited: Awaited, reply: Reply) {
        let answered = self.waiters.extract_if(.., |waiter| waiter.1 == awaited);
        let answers = answered.map(|(ticket, _)| Action::Answer(ticket, reply.clone()));
        self.actions.extend(answers);
    }

    fn prepared(&mut self, result: Result<(), Trouble>) {
        self.progress.is_preparing = false;
        if result.is_err() {
            self.hold_back();
            self.progress.is_removing = true;
            self.progress.removes_volumes = true;
        }
        self.answer(Awaited::Preparation, result.map(|()| Done::Changed));
    }

    fn started(&mut self, time: Timestamp) {
        let progress = &mut self.progress;
        progress.restarts += u32::from(progress.phase == Phase::Restarting);
        progress.phase = Phase::Running;
        progress.is_starting = false;
        progress.started = Some(time);
        progress.exit_code = 0;
        progress.oom_killed = false;
        progress.error = None;
        self.actions.push(Action::Announce(Change::Started));
        if !self.progress.wants_start {
            self.answer(Awaited::Start, Ok(Done::Changed));
        }
    }

    fn ended(&mut self, ending: Ending) {
        if self.progress.is_starting {
            self.started(ending.started);
        }
        let is_steady = ending.finished.since(ending.started) >= STEADY;
        self.streak = if is_steady { 1 } else { self.streak + 1 };
        self.ends += 1;
        let progress = &mut self.progress;
        let is_left_to_policy = progress.stop.take().is_none() && !progress.is_stopped;
        let restarts = self.restart.applies(ending.exit_code, progress.restarts);
        progress.phase = match is_left_to_policy && restarts {
            true => Phase::Restarting,
            false => Phase::Exited,
        };
        progress.finished = Some(ending.finished);
        progress.exit_code = ending.exit_code;
        progress.oom_killed = ending.oom_killed;
        progress.error = ending.error;
        self.actions.push(Action::Announce(Change::Ended));
        self.answer(Awaited::End, Ok(Done::Changed));
    }

    fn never_ran(&mut self, mut trouble: Trouble, setback: Setback) {
        self.progress.is_starting = false;
        self.streak += 1;
        self.answer(Awaited::End, Ok(Done::Changed));
        if self.progress.stop.take().is_some() {
            trouble = Trouble::Cancelled;
        } else if self.progress.phase == Phase::Restarting && setback != Setback::Lasting {
            self.progress.error = Some(trouble.into());
            return;
        } else if setback == Setback::EngineDied && self.streak < LAUNCHES {
            self.progress.wants_start = !self.progress.is_stopped;
        }
        let progress = &mut self.progress;
        if progress.wants_start {
            return;
        }
        let failure = Failure::from(trouble.clone());
        progress.exit_code = match (failure.stage, failure.errno) {
            (Stage::Exec, Some(libc::ENOENT)) => 127,
            (Stage::Exec, _) => 126,
            _ => NOT_STARTED,
        };
        progress.error = Some(failure);
        if progress.phase == Phase::Restarting {
            progress.phase = Phase::Exited;
        }
        self.ends += 1;
        self.actions.push(Action::Announce(Change::FailedToStart));
        self.answer(Awaited::Start, Err(trouble));
    }

    fn removed(&mut self, result: Result<(), Trouble>) -> Step {
        let is_gone = result.is_ok();
        if is_gone {
            self.actions.push(Action::Announce(Change::Removed));
        }
        self.answer(Awaited::Removal, result.map(|()| Done::Changed));
        if is_gone {
            Step::Gone
        } else {
            Step::RetryRemoval
        }
    }

    fn overdue(&mut self) -> Step {
        match self.step {
            Step::Backoff(_) => return self.begin_attempt(),
            Step::RetryRemoval => return Step::Remove,
            Step::Remove => return self.removed(Err(Trouble::Overdue("removal"))),
            Step::Prepare => self.prepared(Err(Trouble::Overdue("preparation"))),
            Step::Start => {
                self.answer(Awaited::Start, Err(Trouble::Overdue("start")));
                self.stop(Stop::KILL);
            }
            Step::Stop(_) => {
                for awaited in [Awaited::Start, Awaited::End, Awaited::Removal] {
                    self.answer(awaited, Err(Trouble::Overdue("stop")));
                }
                self.stop(Stop::KILL);
            }
            Step::Rest | Step::Run | Step::Gone => {}
        }
        self.next_step()
    }
}
