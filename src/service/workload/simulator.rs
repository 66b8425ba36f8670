//! Drives the real machine through seeded requests and faults, against a model of the engines and
//! the journal. The front or an engine can be killed between any two effects.

use std::{collections::BTreeMap, time::Duration};

use fastrand::Rng;

use super::{
    Phase, Progress, Stop,
    machine::{Action, Ending, Event, Machine, Request, Setback, Step, Ticket, Trouble},
};
use crate::spec::{Restart, Timestamp};

/// An attempt as its engine has it.
#[derive(Clone, Copy, Debug, PartialEq)]
enum Attempt {
    Starting,
    Running,
    Ended(i32),
    NeverRan(Setback),
}

struct World {
    random: Rng,
    restart: Restart,
    auto_remove: bool,
    machine: Machine,
    /// What the next front would read. A record gets there late, unless a flush waits for it.
    journal: Progress,
    attempts: BTreeMap<u32, Attempt>,
    unanswered: BTreeMap<Ticket, Request>,
    tickets: Ticket,
    /// How often the command has run, and how often a client has asked for that.
    runs: u32,
    starts: u32,
    /// A stop was answered, and no start was asked for since the stop was.
    must_rest: bool,
    latest_start: Ticket,
}

impl World {
    fn new(seed: u64) -> Self {
        let mut random = Rng::with_seed(seed);
        let restart = [Restart::No, Restart::Always, Restart::OnFailure(2)][random.usize(..3)];
        let auto_remove = restart == Restart::No && random.bool();
        let journal = Progress {
            is_preparing: random.bool(),
            ..Progress::default()
        };
        let mut world = Self {
            machine: Machine::new(restart, auto_remove, journal.clone()),
            random,
            restart,
            auto_remove,
            journal,
            attempts: BTreeMap::new(),
            unanswered: BTreeMap::new(),
            tickets: 0,
            runs: 0,
            starts: 0,
            must_rest: false,
            latest_start: 0,
        };
        world.kill_front();
        world
    }

    fn flush(&mut self) {
        self.journal = self.machine.progress().clone();
    }

    fn kill_front(&mut self) {
        self.machine = Machine::new(self.restart, self.auto_remove, self.journal.clone());
        self.unanswered.clear();
        let actions = self.machine.resume();
        self.carry_out(actions);
    }

    fn send(&mut self, event: Event) {
        let actions = self.machine.handle(event, Timestamp::now());
        self.carry_out(actions);
    }

    fn carry_out(&mut self, actions: Vec<Action>) {
        for action in actions {
            let Action::Answer(ticket, reply) = action else {
                continue;
            };
            let request = self.unanswered.remove(&ticket).expect("answered twice");
            if super::must_flush(request, &reply) {
                self.flush();
            }
            match request {
                Request::Stop(_) if reply.is_ok() && ticket > self.latest_start => {
                    self.must_rest = true;
                }
                Request::Remove { .. } if reply.is_ok() => assert!(self.attempts.is_empty()),
                _ => {}
            }
        }
    }

    fn request(&mut self) {
        let stop = Stop {
            signal: None,
            grace: Duration::from_secs(self.random.u64(..3) * 300),
        };
        let request = match self.random.u8(..20) {
            0..7 => Request::Start,
            7..12 => Request::Stop(stop),
            12..16 => Request::Restart(stop),
            16 => Request::HoldBack,
            17..19 => Request::Prepare,
            _ => Request::Remove {
                force: self.random.bool(),
                with_volumes: false,
            },
        };
        self.tickets += 1;
        if matches!(request, Request::Start | Request::Restart(_)) {
            self.starts += 1;
            self.latest_start = self.tickets;
            self.must_rest = false;
        }
        self.unanswered.insert(self.tickets, request);
        self.send(Event::Request(self.tickets, request));
    }

    /// The latest attempt that an engine has, if it is live.
    fn live(&mut self) -> Option<&mut Attempt> {
        let mut attempts = self.attempts.values_mut();
        attempts.find(|attempt| matches!(attempt, Attempt::Starting | Attempt::Running))
    }

    fn advance_engine(&mut self, has_faults: bool) {
        let code = self.random.i32(0..3);
        let fault = self.random.u8(..6);
        let is_seen_running = !self.journal.is_starting && !self.machine.progress().is_starting;
        let Some(attempt) = self.live() else { return };
        *attempt = match (*attempt, fault) {
            (Attempt::Starting, 0) if has_faults => Attempt::NeverRan(Setback::EngineDied),
            (Attempt::Starting, _) => Attempt::Running,
            // Damage takes all that its engine knew of it.
            (_, 0) if has_faults && is_seen_running => Attempt::NeverRan(Setback::Lasting),
            _ if has_faults => Attempt::Ended(code),
            (running, _) => return assert_eq!(running, Attempt::Running),
        };
        if *attempt == Attempt::Running {
            self.runs += 1;
            assert!(!self.must_rest, "it ran after a stop");
        }
    }

    /// One effect of the step under way, or the event that it ends with.
    fn work(&mut self, has_faults: bool) {
        let number = self.machine.progress().attempt;
        let fails = has_faults && self.random.u8(..5) == 0;
        let outcome = |fails| {
            if fails {
                Err(Trouble::Cancelled)
            } else {
                Ok(())
            }
        };
        let never_ran = |setback, is_recorded| Event::NeverRan {
            trouble: Trouble::Cancelled,
            setback,
            is_recorded,
        };
        let step = self.machine.step();
        if matches!(step, Step::Start | Step::Stop(_) | Step::Remove) {
            self.flush();
        }
        let event = match (step, self.attempts.get(&number).copied()) {
            (Step::Rest | Step::Gone, _) => return,
            (Step::Backoff(_) | Step::RetryRemoval, _) => Event::Deadline,
            (Step::Prepare, _) => Event::Prepared(outcome(fails)),
            (Step::Remove, _) => {
                assert!(self.live().is_none(), "a live attempt was removed");
                if !fails && self.attempts.pop_first().is_some() {
                    return;
                }
                Event::Removed(outcome(fails))
            }
            (Step::Start, None) if fails => never_ran(Setback::Passing, false),
            (Step::Start, None) => {
                assert!(self.live().is_none(), "two attempts are live");
                self.attempts.insert(number, Attempt::Starting);
                return;
            }
            (Step::Stop(_), None) => never_ran(Setback::Lasting, false),
            (Step::Stop(_), Some(Attempt::Starting)) => {
                (self.attempts).insert(number, Attempt::NeverRan(Setback::Lasting));
                return;
            }
            (Step::Stop(_), Some(Attempt::Running)) => {
                self.attempts.insert(number, Attempt::Ended(137));
                return;
            }
            (Step::Start, Some(Attempt::Running)) => Event::Started(Timestamp::now()),
            (Step::Start, Some(Attempt::Starting)) | (Step::Run, Some(Attempt::Running)) => return,
            (_, Some(Attempt::NeverRan(setback))) => never_ran(setback, true),
            (_, Some(Attempt::Ended(exit_code))) => Event::Ended(Ending {
                started: Timestamp::now(),
                finished: Timestamp::now(),
                exit_code,
                oom_killed: false,
                error: None,
            }),
            (Step::Run, attempt) => panic!("it counts as running, and is {attempt:?}"),
        };
        self.send(event);
    }

    fn turn(&mut self) {
        match self.random.u8(..20) {
            0..3 => self.request(),
            3 => self.kill_front(),
            4 => self.flush(),
            5 if self.machine.step().deadline().is_some() => self.send(Event::Deadline),
            5..10 => self.advance_engine(true),
            _ => self.work(true),
        }
    }

    /// With no further fault or request, everything comes to rest and agrees.
    fn settle(&mut self) {
        for _ in 0..200 {
            self.work(false);
            self.advance_engine(false);
        }
        let progress = self.machine.progress().clone();
        let step = self.machine.step();
        assert!(
            matches!(step, Step::Rest | Step::Run | Step::Gone),
            "stuck in {step:?}"
        );
        assert!(
            self.unanswered.is_empty(),
            "unanswered: {:?}",
            self.unanswered
        );
        assert_eq!(self.live().is_some(), step == Step::Run);
        assert_eq!(progress.is_removing, step == Step::Gone);
        if self.restart == Restart::No {
            assert!(
                self.runs <= self.starts,
                "it ran more often than it was started"
            );
        }
        if step != Step::Rest || progress.error.is_some() || progress.phase != Phase::Exited {
            return;
        }
        let latest = self.attempts.get(&progress.attempt);
        if let Some(Attempt::Ended(code)) = latest {
            assert_eq!(*code, progress.exit_code);
        }
        assert!(!self.auto_remove, "it was not removed");
    }
}

#[test]
fn no_order_of_requests_and_deaths_leaves_a_workload_stuck_or_runs_it_twice() {
    for seed in 0..5000 {
        let simulated = std::panic::catch_unwind(|| {
            let mut world = World::new(seed);
            for _ in 0..world.random.usize(..150) {
                world.turn();
            }
            world.settle();
        });
        assert!(simulated.is_ok(), "seed {seed}");
    }
}

#[test]
fn a_policy_outlasts_refusals_and_deaths_until_a_client_stops_it() {
    for seed in 0..1000 {
        let mut world = World::new(seed);
        world.restart = Restart::Always;
        world.auto_remove = false;
        world.attempts.insert(1, Attempt::Running);
        world.journal = Progress {
            phase: Phase::Running,
            attempt: 1,
            ..Progress::default()
        };
        world.kill_front();
        for _ in 0..100 {
            match world.random.u8(..8) {
                0 => world.kill_front(),
                1..4 => world.advance_engine(true),
                _ => world.work(true),
            }
        }
        world.settle();
        assert_eq!(world.machine.step(), Step::Run, "seed {seed}");
    }
}
