//! The transitions.

use std::{sync::Arc, time::Duration};

use super::{
    Action, Actions, End, Event, Measured, Now, Step, Stop,
    verdict::{self, Cause},
};
use crate::spec::{BlockedOn, Exit, Failure, Limit, Signal, Spec, State, Status, Timestamp, Usage};

/// A step that takes longer shows in `blocked_on`.
const SLOW: Duration = Duration::from_millis(250);
/// After this long in one step of a cleanup, those who wait get the outcome without it.
const OVERDUE: Duration = Duration::from_secs(10);
/// The same for a container that was stopped before its start, likely because it was stuck.
const SHORT_OVERDUE: Duration = Duration::from_millis(1500);
const FIRST_BACK_OFF: Duration = Duration::from_millis(5);
const LONGEST_BACK_OFF: Duration = Duration::from_secs(5);

/// What a new engine needs besides the status, to go on where this one was.
#[derive(Clone, Debug, PartialEq)]
pub struct Intent {
    pub step: Step,
    /// When the step was entered.
    pub entered: Duration,
    pub started: Option<Duration>,
    pub cause: Option<Cause>,
    /// It is not to be started until it is told to.
    pub held: bool,
    /// No client will end its pause.
    pub paused_by_engine: bool,
    /// Those of the stop, if it gave its own.
    pub signal: Option<Signal>,
    pub grace: Option<Duration>,
}

#[derive(Debug)]
pub struct Machine {
    pub(super) status: Status,
    /// The spec before its first update.
    pub(super) submitted: Option<Arc<Spec>>,
    pub(super) intent: Intent,
    /// Draining has no deadline.
    pub(super) attached: bool,
    /// As in the stored result.
    finished_at: Option<Timestamp>,
    wait: Wait,
    actions: Actions,
}

/// How the present step is going.
#[derive(Debug, Default)]
struct Wait {
    /// When the attempt under way began, or a spawn was withdrawn or aborted.
    attempt: Duration,
    failures: u32,
    error: Option<String>,
    retry_at: Option<Duration>,
    /// A client has asked for a stop, and gets the outcome by then.
    answer_by: Option<Duration>,
    slow: bool,
    overdue: bool,
}

impl Machine {
    /// A container that was just accepted.
    pub fn new(status: Status, now: Now) -> Self {
        let intent = Intent {
            step: Step::Queue,
            entered: now.clock,
            started: None,
            cause: None,
            held: false,
            paused_by_engine: false,
            signal: None,
            grace: None,
        };
        Self::restore(status, None, intent, now)
    }

    /// A container from a journal, to [`resume`](Self::resume).
    pub fn restore(status: Status, submitted: Option<Arc<Spec>>, intent: Intent, now: Now) -> Self {
        Self {
            status,
            submitted,
            intent,
            attached: false,
            finished_at: None,
            wait: Wait {
                attempt: now.clock,
                ..Wait::default()
            },
            actions: Actions::new(),
        }
    }

    pub fn status(&self) -> &Status {
        &self.status
    }

    pub fn submitted(&self) -> Option<&Arc<Spec>> {
        self.submitted.as_ref()
    }

    pub fn intent(&self) -> &Intent {
        &self.intent
    }

    pub fn step(&self) -> Step {
        self.intent.step
    }

    pub fn is_settled(&self) -> bool {
        self.wait.overdue || self.step() == Step::Finished
    }

    pub fn stop_signal(&self) -> Option<Signal> {
        self.intent.signal.or(self.status.spec.stop_signal)
    }

    /// Whether the status has a `blocked_on`.
    pub fn is_slow(&self) -> bool {
        self.wait.slow || self.wait.overdue
    }

    /// The status that it will have once [`Step::Store`] is done.
    pub fn result(&mut self, now: Now) -> Status {
        self.finished_at = Some(now.wall);
        let mut status = self.status.clone();
        status.state = State::Finished;
        status.times.insert(State::Finished, now.wall);
        status
    }

    fn grace(&self) -> Duration {
        let of_spec = self.status.spec.stop_grace.map(|span| span.0);
        (self.intent.grace.or(of_spec)).unwrap_or(Spec::DEFAULT_STOP_GRACE)
    }

    /// How long a stopped spawn has to report a command that had already begun.
    fn leeway(&self) -> Duration {
        (self.grace() / 10).min(OVERDUE)
    }

    fn is_aborted(&self) -> bool {
        self.intent.cause.is_some() && self.grace().is_zero()
    }

    pub fn wall_time(&self, now: Now) -> Duration {
        (self.intent.started).map_or(Duration::ZERO, |at| now.clock.saturating_sub(at))
    }

    /// The status as others see it. `detail` says more exactly what the step waits for.
    pub fn snapshot(&self, now: Now, detail: Option<&str>) -> Status {
        let waited = now.clock.saturating_sub(self.intent.entered);
        let mut status = self.status.clone();
        status.blocked_on = self.is_slow().then(|| BlockedOn {
            step: detail.unwrap_or(self.step().describe()).into(),
            since: now.wall.earlier_by(waited),
            seconds: waited.as_secs_f64(),
            error: self.wait.error.clone(),
            overdue: self.wait.overdue,
        });
        status
    }

    /// When to send [`Event::Timer`].
    pub fn deadline(&self) -> Option<Duration> {
        let timers = [
            self.time_limit(),
            self.slow_at(),
            self.overdue_at(),
            self.wait.retry_at.or(self.expiry()),
        ];
        timers.into_iter().flatten().min()
    }

    fn time_limit(&self) -> Option<Duration> {
        // The time of such a pause is given back at its end.
        let limit = (self.status.spec.limits.time)
            .filter(|_| !self.intent.paused_by_engine)?
            .0;
        (Step::Run..Step::Kill)
            .contains(&self.step())
            .then_some(self.intent.started? + limit)
    }

    fn slow_at(&self) -> Option<Duration> {
        let waits = !matches!(self.step(), Step::Created | Step::Run | Step::Finished);
        (waits && !self.wait.slow).then(|| self.intent.entered + SLOW)
    }

    fn overdue_at(&self) -> Option<Duration> {
        let stopped_early = self.intent.started.is_none() && self.status.stopped_by.is_some();
        match self.step() {
            _ if self.wait.overdue => None,
            Step::Spawn => self.is_aborted().then(|| self.wait.attempt + OVERDUE),
            Step::Network if stopped_early => Some(self.intent.entered + SHORT_OVERDUE),
            Step::Undo => None,
            Step::Collect => self.wait.answer_by,
            step => step.is_retried().then(|| self.intent.entered + OVERDUE),
        }
    }

    /// The end of the attempt under way.
    fn expiry(&self) -> Option<Duration> {
        match self.step() {
            Step::Terminate => Some(self.intent.entered + self.grace()),
            Step::Drain if self.attached => None,
            Step::Spawn if self.is_aborted() => None,
            Step::Spawn if self.intent.cause.is_some() => Some(self.wait.attempt + self.leeway()),
            step => Some(self.wait.attempt + step.timeout()?),
        }
    }

    pub fn handle(&mut self, event: Event, now: Now) -> Actions {
        match event {
            _ if self.step() == Step::Finished => {}
            Event::Done => self.done(now),
            Event::Failed(failure) => self.failed(failure, now),
            Event::Started { pid, ago } => self.started(pid, ago, now),
            Event::Measured(measured) => self.measured(*measured, now),
            Event::Ended { end, ago } if self.step().has_process() => {
                let wall = self.wall_time(now).saturating_sub(ago);
                self.ended(end, Some(wall), Some(now.wall.earlier_by(ago)), now)
            }
            Event::Ended { .. } => {}
            Event::Start => self.start(now),
            Event::Pause(pause) => self.set_paused(Some(pause)),
            Event::Resume => self.set_paused(None),
            Event::Suspended(time) => self.intent.started = self.intent.started.map(|at| at + time),
            Event::Updated(spec) => self.updated(spec),
            Event::Observed(fact) => self.observe(fact),
            Event::Exceeded(limit) => self.exceeded(limit, now),
            Event::Stop(stop) => self.stop(stop, now),
            Event::Timer => self.timer(now),
        }
        self.take_actions()
    }

    pub(super) fn take_actions(&mut self) -> Actions {
        std::mem::take(&mut self.actions)
    }

    pub(super) fn act(&mut self, action: Action) {
        if !self.actions.contains(&action) {
            self.actions.push(action);
        }
    }

    pub(super) fn enter(&mut self, step: Step, now: Now) {
        let too_late = self.status.spec.start_by.filter(|&by| now.wall > by);
        if let Some(by) = too_late.filter(|_| step <= Step::Spawn) {
            let message = format!("its start_by, {by}, has passed");
            return self.give_up(Cause::StartFailed, Failure::new(step.stage(), message), now);
        }
        let was_shown = self.wait.slow;
        let overdue = self.wait.overdue;
        self.wait = Wait {
            attempt: now.clock,
            // Those who were told not to wait are not made to wait again.
            overdue: overdue && step != Step::Finished,
            ..Wait::default()
        };
        (self.intent.step, self.intent.entered) = (step, now.clock);
        self.status.state = step.state();
        let moment = self.finished_at.unwrap_or(now.wall);
        self.status.times.entry(step.state()).or_insert(moment);
        // The other steps can be repeated from the last of these.
        if (Step::Created..=Step::Kill).contains(&step) || step == Step::Collect {
            self.act(Action::Record);
        }
        self.act(Action::Begin(step));
        if was_shown || matches!(step, Step::Created | Step::Run | Step::Finished) {
            self.act(Action::Publish);
        }
    }

    fn done(&mut self, now: Now) {
        match self.step() {
            // These end with the process.
            Step::Spawn | Step::Run | Step::Terminate | Step::Kill => {}
            Step::Created => {}
            Step::Isolate if self.intent.held => self.enter(Step::Created, now),
            Step::Measure => self.measured(Measured::default(), now),
            step => self.enter(step.next(), now),
        }
    }

    fn start(&mut self, now: Now) {
        if std::mem::take(&mut self.intent.held) {
            self.act(Action::Record);
            if self.step() == Step::Created {
                self.enter(Step::Spawn, now);
            }
        }
    }

    fn failed(&mut self, failure: Failure, now: Now) {
        match self.step() {
            step if step.is_retried() => {
                let back_off = FIRST_BACK_OFF.saturating_mul(1 << self.wait.failures.min(16));
                self.wait.retry_at = Some(now.clock + back_off.min(LONGEST_BACK_OFF));
                self.wait.failures = self.wait.failures.saturating_add(1);
                if self.wait.error.as_ref() != Some(&failure.message) && self.wait.slow {
                    self.act(Action::Publish);
                }
                self.wait.error = Some(failure.message);
            }
            step if step <= Step::Spawn => self.give_up(Cause::StartFailed, failure, now),
            Step::Terminate => self.enter(Step::Kill, now),
            step => {
                self.status.output_complete &= step != Step::Drain;
                self.status.error.get_or_insert(failure);
                self.done(now);
            }
        }
    }

    /// Ends a container that has no process.
    pub(super) fn give_up(&mut self, cause: Cause, failure: Failure, now: Now) {
        if self.intent.cause.is_none() {
            self.intent.cause = Some(cause);
            self.status.error = Some(failure);
        }
        self.abandon(now);
    }

    fn abandon(&mut self, now: Now) {
        self.conclude();
        self.act(Action::Record);
        self.enter(Step::Children, now);
    }

    /// Gives out the outcome ahead of the measurements, which cannot change it.
    fn conclude(&mut self) {
        self.status.outcome = self
            .status
            .outcome
            .or(self.intent.cause.map(Cause::outcome));
    }

    /// For a state that began before the machine heard of it. The times stay in order.
    fn date(&mut self, state: State, at: Timestamp) {
        let last = self.status.times.values().max();
        let began = last.map_or(at, |&last| last.max(at));
        self.status.times.entry(state).or_insert(began);
    }

    /// Notes that the command began so long `ago`. A recovery calls it before [`resume`](Self::resume)
    /// if it has found that out about a spawn which never reported back.
    pub fn note_start(&mut self, pid: i32, ago: Duration, now: Now) {
        self.status.pid = Some(pid);
        self.intent
            .started
            .get_or_insert(now.clock.saturating_sub(ago));
        self.date(State::Running, now.wall.earlier_by(ago));
    }

    pub(super) fn started(&mut self, pid: i32, ago: Duration, now: Now) {
        if self.step() == Step::Spawn {
            self.note_start(pid, ago, now);
            let next = match self.intent.cause {
                None => Step::Run,
                Some(Cause::Stopped) if !self.is_aborted() => Step::Dismiss,
                Some(_) => Step::Kill,
            };
            self.enter(next, now);
        }
    }

    /// `wall` is how long it ran and `at` when it ended, if those are known.
    pub(super) fn ended(
        &mut self,
        end: End,
        wall: Option<Duration>,
        at: Option<Timestamp>,
        now: Now,
    ) {
        let limit = self.status.spec.limits.time;
        if wall.zip(limit).is_some_and(|(wall, limit)| wall > limit.0)
            && self.intent.cause.is_none()
        {
            self.note_limit(Limit::Time);
        }
        if let Some(at) = at {
            self.date(State::Destroying, at);
        }
        self.status.paused = false;
        self.status.usage = matches!(end, End::Exit(_)).then(|| Usage {
            wall_seconds: wall.unwrap_or(self.wall_time(now)).as_secs_f64(),
            ..Usage::default()
        });
        match end {
            End::Exit(Exit::Code(code)) => self.status.exit_code = Some(code),
            End::Exit(Exit::Signal(signal)) => self.status.signal = Some(signal),
            End::NeverRan(failure) => return self.give_up(Cause::StartFailed, failure, now),
            End::Unknown(failure) => return self.give_up(Cause::Lost, failure, now),
        }
        self.enter(Step::Children, now);
    }

    fn measured(&mut self, measured: Measured, now: Now) {
        if self.step() == Step::Measure {
            verdict::judge(&mut self.status, self.intent.cause, measured);
            self.enter(Step::Collect, now);
        }
    }

    fn exceeded(&mut self, limit: Limit, now: Now) {
        if self.step().has_process() {
            self.note_limit(limit);
            self.intent.cause.get_or_insert(Cause::Exceeded(limit));
            self.kill(now);
        }
    }

    fn kill(&mut self, now: Now) {
        if self.step() != Step::Kill {
            self.intent.grace = Some(Duration::ZERO);
            self.enter(Step::Kill, now);
        }
    }

    fn stop(&mut self, stop: Stop, now: Now) {
        let step = self.step();
        let first = self.intent.cause.is_none();
        let by_client = stop.by == Stop::CLIENT;
        if first && step <= Step::Run {
            self.intent.cause = Some(Cause::Stopped);
            self.status.stopped_by = Some(stop.by);
            (self.intent.signal, self.intent.grace) = (stop.signal, stop.grace);
        }
        let at_once = stop.grace.unwrap_or(self.grace()).is_zero();
        match step {
            _ if step < Step::Spawn => self.abandon(now),
            Step::Spawn if at_once && (first || !self.is_aborted()) => self.abort_spawn(now),
            Step::Spawn if first => self.withdraw_spawn(now),
            _ if step.has_process() && at_once => self.kill(now),
            Step::Run => self.enter(Step::Dismiss, now),
            // A later stop can only shorten the grace.
            Step::Spawn | Step::Dismiss | Step::Terminate => {
                let spent = match step {
                    Step::Spawn => Duration::ZERO,
                    _ => now.clock.saturating_sub(self.intent.entered),
                };
                let shorter = stop.grace.map(|grace| self.grace().min(spent + grace));
                if shorter.is_some_and(|shorter| shorter < self.grace()) {
                    self.intent.grace = shorter;
                    self.act(Action::Record);
                    if step == Step::Dismiss {
                        self.act(Action::Begin(step));
                    }
                }
            }
            Step::Children if at_once && self.intent.grace != Some(Duration::ZERO) => {
                self.intent.grace = Some(Duration::ZERO);
                self.act(Action::Begin(step));
            }
            // Its target may never answer. Only a kill gives up the files.
            Step::Collect if by_client && at_once && self.wait.slow => self.failed(
                Failure::new(step.stage(), "it was killed while collecting"),
                now,
            ),
            Step::Collect if by_client => {
                let due = now.clock + stop.grace.unwrap_or(self.grace()).max(SLOW);
                self.wait.answer_by =
                    Some(self.wait.answer_by.map_or(due, |earlier| earlier.min(due)));
            }
            Step::Drain if at_once && self.attached && self.wait.slow => {
                self.status.output_complete = false;
                self.done(now);
            }
            _ => {}
        }
    }

    /// The command may run, and be seen to, before its spawn has reported back.
    fn withdraw_spawn(&mut self, now: Now) {
        self.wait.attempt = now.clock;
        self.act(Action::Record);
        self.act(Action::WithdrawSpawn);
    }

    fn abort_spawn(&mut self, now: Now) {
        (self.wait.attempt, self.intent.grace) = (now.clock, Some(Duration::ZERO));
        self.act(Action::Record);
        self.act(Action::AbortSpawn);
    }

    fn timer(&mut self, now: Now) {
        let is_due = |at: Option<Duration>| at.is_some_and(|at| at <= now.clock);
        if is_due(self.time_limit()) {
            return self.exceeded(Limit::Time, now);
        }
        if is_due(self.slow_at()) {
            self.wait.slow = true;
            self.act(Action::Publish);
        }
        if is_due(self.overdue_at()) {
            self.wait.overdue = true;
            self.conclude();
            self.act(Action::Record);
            self.act(Action::Publish);
        }
        if is_due(self.wait.retry_at) {
            (self.wait.retry_at, self.wait.attempt) = (None, now.clock);
            self.act(Action::Begin(self.step()));
        } else if self.wait.retry_at.is_none() && is_due(self.expiry()) {
            self.expired(now);
        }
    }

    fn expired(&mut self, now: Now) {
        let step = self.step();
        let spent = humantime::format_duration(step.timeout().unwrap_or_default());
        let message = format!("still {} after {spent}", step.describe());
        let failure = Failure::new(step.stage(), message);
        match step {
            Step::Spawn if self.intent.cause.is_some() => self.abort_spawn(now),
            Step::Spawn => {
                (self.intent.cause, self.status.error) = (Some(Cause::StartFailed), Some(failure));
                self.abort_spawn(now);
            }
            Step::Undo => self.give_up(Cause::StartFailed, failure, now),
            _ => self.failed(failure, now),
        }
    }
}
