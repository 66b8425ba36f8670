use std::{sync::Arc, time::Duration};

use super::{simulator::at, *};
use crate::spec::{Exit, Id, Oom, OomScope, Outcome, Span, Spec, Status};

const SECOND: Duration = Duration::from_secs(1);
const STARTED: Event = Event::Started {
    pid: 7,
    ago: Duration::ZERO,
};

fn machine_in(step: Step, spec: Spec) -> Machine {
    let now = at(Duration::ZERO);
    let mut machine = Machine::new(
        Status::queued(Id::generate(), Arc::new(spec), now.wall),
        now,
    );
    machine.launch(false, false, now);
    while machine.step() < step {
        machine.handle(Event::Done, now);
        if machine.step() == Step::Spawn && step > Step::Spawn {
            machine.handle(STARTED, now);
        }
    }
    machine
}

fn stop(grace: Option<Duration>) -> Event {
    let (by, signal) = ("client".into(), None);
    Event::Stop(Stop { by, signal, grace })
}

/// Fires timers until `wanted` holds, and returns when that was.
fn wait_until(machine: &mut Machine, wanted: impl Fn(&Machine) -> bool) -> Duration {
    loop {
        let deadline = machine.deadline().unwrap();
        machine.handle(Event::Timer, at(deadline));
        if wanted(machine) {
            return deadline;
        }
    }
}

#[test]
fn the_outcome_follows_from_the_exit_and_the_counters() {
    let oom = Some(Oom {
        scope: OomScope::Container,
        limit_bytes: None,
        peak_bytes: None,
        kills: 1,
        memory_stat: Default::default(),
    });
    for (exit, oom, cpu, outcome) in [
        (Exit::Code(137), None, SECOND, Outcome::Exited),
        (Exit::Signal(9), None, SECOND, Outcome::Signaled),
        (Exit::Signal(9), oom.clone(), SECOND, Outcome::OutOfMemory),
        (Exit::Code(137), oom, SECOND, Outcome::Exited),
        (Exit::Code(0), None, 2 * SECOND, Outcome::CpuTimeExceeded),
    ] {
        let mut spec = Spec::default();
        spec.limits.cpu_time = Some(Span(SECOND));
        let mut machine = machine_in(Step::Run, spec);
        let measured = Measured {
            oom,
            cpu: Some(cpu),
            ..Measured::default()
        };
        let ended = Event::Ended {
            end: End::Exit(exit),
            ago: Duration::ZERO,
        };
        for event in [
            ended,
            Event::Done,
            Event::Done,
            Event::Measured(measured.into()),
        ] {
            machine.handle(event, at(SECOND));
        }
        assert_eq!(machine.status.outcome, Some(outcome), "{exit:?}");
    }
}

#[test]
fn a_time_limit_counts_neither_a_suspension_nor_the_time_until_an_end_is_seen() {
    let ended = |ago| Event::Ended {
        end: End::Exit(Exit::Code(0)),
        ago,
    };
    for (events, outcome, seconds) in [
        (vec![ended(4 * SECOND)], Outcome::Exited, 1.0),
        (
            vec![Event::Suspended(4 * SECOND), ended(Duration::ZERO)],
            Outcome::Exited,
            1.0,
        ),
        (vec![ended(2 * SECOND)], Outcome::TimedOut, 3.0),
    ] {
        let mut spec = Spec::default();
        spec.limits.time = Some(Span(2 * SECOND));
        let mut machine = machine_in(Step::Run, spec);
        for event in events
            .into_iter()
            .chain([Event::Done, Event::Done, Event::Done])
        {
            machine.handle(event, at(5 * SECOND));
        }
        assert_eq!(machine.status.outcome, Some(outcome));
        assert_eq!(machine.status.usage.unwrap().wall_seconds, seconds);
    }
}

#[test]
fn a_start_that_is_heard_of_late_is_dated_when_it_happened() {
    let mut spec = Spec::default();
    spec.limits.time = Some(Span(10 * SECOND));
    let mut machine = machine_in(Step::Spawn, spec);
    machine.handle(
        Event::Started {
            pid: 7,
            ago: 2 * SECOND,
        },
        at(3 * SECOND),
    );
    assert_eq!(machine.wall_time(at(4 * SECOND)), 3 * SECOND);
    assert_eq!(
        machine.status.times[&crate::spec::State::Running],
        at(SECOND).wall
    );
    assert_eq!(machine.deadline(), Some(11 * SECOND));
}

#[test]
fn the_time_limit_waits_out_a_pause_of_the_engines_own() {
    let mut spec = Spec::default();
    spec.limits.time = Some(Span(2 * SECOND));
    let mut machine = machine_in(Step::Run, spec);
    machine.handle(Event::Pause(Pause::ByEngine), at(SECOND));
    for event in [Event::Timer, Event::Suspended(4 * SECOND), Event::Resume] {
        machine.handle(event, at(5 * SECOND));
    }
    assert_eq!(
        (machine.step(), machine.deadline()),
        (Step::Run, Some(6 * SECOND))
    );
}

#[test]
fn a_second_stop_shortens_the_grace_and_never_lengthens_it() {
    let mut machine = machine_in(Step::Run, Spec::default());
    for event in [
        stop(None),
        Event::Done,
        stop(Some(3 * SECOND)),
        stop(Some(60 * SECOND)),
    ] {
        machine.handle(event, at(SECOND));
    }
    assert_eq!(
        wait_until(&mut machine, |it| it.step() == Step::Kill),
        4 * SECOND
    );
}

#[test]
fn a_stop_settles_a_launch_within_two_seconds_though_its_network_hangs_both_ways() {
    let mut machine = machine_in(Step::Isolate, Spec::default());
    machine.handle(stop(None), at(Duration::ZERO));
    assert_eq!(machine.status.outcome, Some(Outcome::Stopped));
    while machine.step() < Step::Network {
        machine.handle(Event::Done, at(Duration::ZERO));
    }
    let settled = wait_until(&mut machine, Machine::is_settled);
    assert!(settled < 2 * SECOND);
    assert!(machine.snapshot(at(settled), None).is_settled());
}

#[test]
fn a_command_that_began_while_it_was_being_stopped_has_its_grace() {
    let mut machine = machine_in(Step::Spawn, Spec::default());
    let actions = machine.handle(stop(None), at(Duration::ZERO));
    assert_eq!(actions[..], [Action::Record, Action::WithdrawSpawn]);
    for event in [STARTED, Event::Done] {
        machine.handle(event, at(SECOND / 2));
    }
    assert_eq!(machine.step(), Step::Terminate);
    let killed = wait_until(&mut machine, |it| it.step() == Step::Kill);
    assert_eq!(killed, SECOND / 2 + Spec::DEFAULT_STOP_GRACE);
}

#[test]
fn a_stopped_spawn_that_hangs_is_aborted_after_a_tenth_of_the_shortest_grace() {
    for (graces, expected) in [
        (&[10][..], 1),
        (&[3600], 10),
        (&[50, 20, 90], 2),
        (&[50, 0], 0),
        (&[0], 0),
    ] {
        let mut machine = machine_in(Step::Spawn, Spec::default());
        let (mut clock, mut stops) = (Duration::ZERO, graces.iter());
        loop {
            let event = stops.next().map(|&grace| stop(Some(grace * SECOND)));
            if event.is_none() {
                clock = machine.deadline().unwrap();
            }
            let actions = machine.handle(event.unwrap_or(Event::Timer), at(clock));
            if actions.contains(&Action::AbortSpawn) {
                break;
            }
        }
        assert_eq!(clock, expected * SECOND, "{graces:?}");
        machine.handle(STARTED, at(clock));
        assert_eq!(machine.step(), Step::Kill, "{graces:?}");
    }
}
