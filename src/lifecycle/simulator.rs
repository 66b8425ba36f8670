//! Drives the real machine through seeded orders of completions, failures, stops and crashes,
//! against a model of the engine and the kernel.

use std::{
    collections::BTreeSet,
    sync::Arc,
    time::{Duration, SystemTime},
};

use super::*;
use crate::spec::{Exit, Failure, Id, Limit, Outcome, Span, Spec, Stage, State, Status, Timestamp};

const SEEDS: u64 = 20_000;
/// After this many moves the world stops making trouble, and the container must end.
const TROUBLE: usize = 60;
const MOVES: usize = 400;

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
enum Resource {
    Files,
    Cgroup,
    Network,
}

#[derive(Clone, Copy, Debug, PartialEq)]
enum Process {
    Unborn,
    Alive { killed: bool },
    Dead(Exit),
}

struct World {
    random: fastrand::Rng,
    clock: Duration,
    machine: Machine,
    journal: (Status, Intent),
    /// The step whose work is under way.
    work: Option<Step>,
    acquired: BTreeSet<Resource>,
    process: Process,
    spawns: u32,
    /// It was launched to be created only, and has not been told to start.
    held: bool,
    /// The first that was published.
    outcome: Option<Outcome>,
}

pub fn at(clock: Duration) -> Now {
    let wall = Timestamp(SystemTime::UNIX_EPOCH + clock);
    Now { wall, clock }
}

fn trouble() -> Failure {
    Failure::new(Stage::Running, "trouble")
}

impl World {
    fn new(seed: u64) -> Self {
        let mut random = fastrand::Rng::with_seed(seed);
        let mut seconds = |most| {
            random
                .bool()
                .then(|| Duration::from_secs(random.u64(..most)))
        };
        let mut spec = Spec::default();
        spec.limits.time = seconds(30).map(Span);
        spec.stop_grace = seconds(3).map(Span);
        spec.start_by = seconds(100).map(|by| at(by).wall);
        let now = at(Duration::ZERO);
        let mut machine = Machine::new(
            Status::queued(Id::generate(), Arc::new(spec), now.wall),
            now,
        );
        let held = random.bool();
        let actions = machine.launch(held, false, now);
        let mut world = Self {
            random,
            clock: now.clock,
            journal: (machine.status.clone(), machine.intent().clone()),
            machine,
            work: None,
            acquired: BTreeSet::new(),
            process: Process::Unborn,
            spawns: 0,
            held,
            outcome: None,
        };
        world.carry_out(actions);
        world
    }

    fn send(&mut self, event: Event) {
        let actions = self.machine.handle(event, at(self.clock));
        self.carry_out(actions);
    }

    fn carry_out(&mut self, actions: Actions) {
        for action in actions {
            match action {
                Action::Record => {
                    self.journal = (self.machine.status.clone(), self.machine.intent().clone());
                }
                Action::Begin(step) => self.begin(step),
                Action::WithdrawSpawn => assert_eq!(self.work, Some(Step::Spawn)),
                Action::AbortSpawn => self.kill(),
                Action::Publish => {
                    let outcome = self.machine.status.outcome;
                    assert!(self.outcome.is_none_or(|first| Some(first) == outcome));
                    assert!(outcome.is_some() || !self.machine.is_settled());
                    self.outcome = outcome;
                }
            }
        }
    }

    fn kill(&mut self) {
        if let Process::Alive { killed } = &mut self.process {
            *killed = true;
        }
    }

    fn begin(&mut self, step: Step) {
        assert_eq!(step, self.machine.step());
        self.work = Some(step);
        match step {
            Step::Provision => self.acquired.extend([Resource::Files]),
            Step::Isolate => self.acquired.extend([Resource::Cgroup, Resource::Network]),
            Step::Spawn => {
                assert_eq!(
                    self.journal.1.step,
                    Step::Spawn,
                    "recorded before the clone"
                );
                assert!(!self.held, "it is started only when it is told to");
                assert_eq!(
                    self.acquired.len(),
                    3,
                    "all is ready before the process exists"
                );
                self.spawns += 1;
                if self.random.u8(..10) > 0 {
                    self.process = Process::Alive { killed: false };
                }
            }
            Step::Kill => self.kill(),
            _ if step > Step::Kill => {
                let alive = matches!(self.process, Process::Alive { .. });
                assert!(!alive, "nothing is released under a live process");
            }
            _ => {}
        }
    }

    fn complete(&mut self, fail: bool) {
        let Some(step) = self.work.take() else { return };
        let event = match step {
            Step::Spawn if self.process == Process::Unborn => Event::Failed(trouble()),
            Step::Spawn => Event::Started {
                pid: 7,
                ago: Duration::ZERO,
            },
            Step::Created | Step::Run => return,
            _ if fail => Event::Failed(trouble()),
            Step::Measure => Event::Measured(Box::default()),
            _ => {
                self.acquired.retain(|resource| match resource {
                    _ if step == Step::Undo => false,
                    Resource::Network => step != Step::Network,
                    Resource::Cgroup => step != Step::Cgroup,
                    Resource::Files => step != Step::Files,
                });
                Event::Done
            }
        };
        self.send(event);
    }

    fn end_process(&mut self) {
        if let Process::Alive { killed } = self.process {
            let exit = if killed {
                Exit::Signal(9)
            } else {
                Exit::Code(self.random.i32(0..3))
            };
            self.process = Process::Dead(exit);
        }
        if let (Process::Dead(exit), true) = (self.process, self.machine.step().has_process()) {
            let end = End::Exit(exit);
            let ago = Duration::from_millis(self.random.u64(..100));
            self.send(Event::Ended { end, ago });
        }
    }

    fn wait(&mut self) {
        if let Some(deadline) = self.machine.deadline() {
            self.clock = self.clock.max(deadline);
            self.send(Event::Timer);
        }
    }

    fn crash(&mut self) {
        self.clock += Duration::from_millis(self.random.u64(..5000));
        let (status, intent) = self.journal.clone();
        let ended = |end| Fate::Ended { end, at: None };
        let found = match self.process {
            _ if intent.step < Step::Spawn => Fate::Nothing,
            Process::Unborn => ended(End::NeverRan(trouble())),
            Process::Alive { .. } => Fate::Alive { pid: 7 },
            Process::Dead(_) if self.random.bool() => ended(End::Unknown(trouble())),
            Process::Dead(exit) => ended(End::Exit(exit)),
        };
        self.machine = Machine::restore(status, None, intent, at(self.clock));
        let actions = self.machine.resume(found, at(self.clock));
        self.carry_out(actions);
    }

    fn start(&mut self) {
        self.held = false;
        self.send(Event::Start);
    }

    fn update(&mut self) {
        let mut spec = Spec::clone(&self.machine.status.spec);
        spec.limits.time = Some(Span(Duration::from_secs(self.random.u64(..30))));
        let before = self.machine.status.spec.clone();
        let running = self.machine.step() == Step::Run;
        let first = self.machine.submitted().cloned().unwrap_or(before.clone());
        self.send(Event::Updated(spec.clone().into()));
        if running {
            assert_eq!(
                (&*self.machine.status.spec, self.machine.submitted()),
                (&spec, Some(&first))
            );
        } else {
            assert_eq!(
                self.machine.status.spec, before,
                "only a running container changes"
            );
        }
    }

    fn make_trouble(&mut self) {
        match self.random.u8(..46) {
            40..42 => self.start(),
            42 => self.send(Event::Pause(super::Pause::ByClient)),
            43 => self.send(Event::Resume),
            44 => self.update(),
            45 => self.send(Event::Suspended(Duration::from_secs(1))),
            0..2 => self.complete(true),
            2..4 => self.crash(),
            4..6 => {
                let grace = self
                    .random
                    .bool()
                    .then(|| Duration::from_secs(self.random.u64(..3)));
                let by = "client".into();
                let signal = None;
                self.send(Event::Stop(Stop { by, signal, grace }));
            }
            6 => self.send(Event::Exceeded(Limit::Output)),
            7..10 => self.end_process(),
            10..18 => self.wait(),
            _ => self.complete(false),
        }
    }

    /// Lets only the machine's own deadlines end a process that it wants dead.
    fn calm_down(&mut self) {
        let doomed = self.process != Process::Alive { killed: false };
        match self.machine.step() {
            Step::Created => self.start(),
            Step::Run => self.end_process(),
            _ if self.work.is_some() => self.complete(false),
            step if step.has_process() && doomed => self.end_process(),
            _ => self.wait(),
        }
    }

    fn play(mut self) -> Outcome {
        for turn in 0..MOVES {
            match self.machine.step() {
                Step::Finished => break,
                _ if turn < TROUBLE => self.make_trouble(),
                _ => self.calm_down(),
            }
            let step = self.machine.step();
            let paused = self.machine.status.paused;
            assert!(!paused || step.has_process(), "only a process is paused");
            assert_eq!(
                paused,
                self.journal.0.paused && step.has_process(),
                "whoever has to kill it knows to thaw it"
            );
            let bounded_by_others = [
                Step::Created,
                Step::Run,
                Step::Dismiss,
                Step::Children,
                Step::Finished,
            ];
            let given_up = self.machine.is_settled();
            assert!(
                self.machine.deadline().is_some() || bounded_by_others.contains(&step) || given_up
            );
        }
        let status = &self.machine.status;
        assert_eq!(status.state, State::Finished, "it always ends");
        assert!(self.spawns <= 1, "started at most once");
        assert_eq!(self.acquired, BTreeSet::new(), "all is released");
        let reported = (status.exit_code.map(Exit::Code)).or(status.signal.map(Exit::Signal));
        assert!(reported.is_none_or(|exit| self.process == Process::Dead(exit)));
        let natural = matches!(self.outcome, Some(Outcome::Exited | Outcome::Signaled));
        assert!(reported.is_some() || !natural, "no status is made up");
        self.outcome.expect("it has an outcome")
    }
}

#[test]
fn any_order_of_events_starts_at_most_once_releases_all_and_ends_with_one_outcome() {
    let play = |seed| {
        let played = std::panic::catch_unwind(|| World::new(seed).play());
        played
            .unwrap_or_else(|_| panic!("seed {seed} fails"))
            .to_string()
    };
    let seen: BTreeSet<_> = (0..SEEDS).map(play).collect();
    for outcome in [
        "exited",
        "stopped",
        "timed_out",
        "output_exceeded",
        "start_failed",
        "lost",
    ] {
        assert!(seen.contains(outcome), "no seed ends as {outcome}");
    }
}
