//! The task of one container: works on its step, watches its process, and keeps its deadline.

use std::{future::pending, rc::Rc, time::Duration};

use futures_util::future::{FutureExt, LocalBoxFuture};

use super::{
    Engine,
    container::{Container, now},
    ending, isolate,
    ledger::Entry,
    pods, provision, release, start, watch,
};
use crate::{
    lifecycle::{Event, Step},
    spec::Failure,
};

type Work<'a> = Option<LocalBoxFuture<'a, Event>>;

pub fn set_going(engine: &Engine, container: &Rc<Container>) {
    let (engine, container) = (engine.clone(), container.clone());
    tokio::task::spawn_local(async move {
        drive(&engine, &container).await;
        engine.containers.borrow_mut().remove(&container.id);
        // Only now that no record names it may the cgroup go to another container.
        container.cgroup.take();
        engine.settling.notify_waiters();
        compact_if_due(&engine);
    });
}

pub fn compact_if_due(engine: &Engine) {
    if engine.ledger.take_compaction() {
        let engine = engine.clone();
        tokio::task::spawn_local(async move { engine.ledger.compact(|| snapshot(&engine)).await });
    }
}

fn snapshot(engine: &Engine) -> Vec<Entry> {
    let mut entries = vec![engine.ledger.header(engine.cgroups.parent())];
    for container in engine.all().iter().filter(|it| it.step() != Step::Finished) {
        if let Some(result) = container.result.borrow().clone() {
            entries.push(Entry::Finished(result));
            continue;
        }
        entries.extend([container.spec_entry(), container.state_entry()]);
        entries.extend(container.process_entries(engine));
    }
    entries
}

async fn drive(engine: &Engine, container: &Container) {
    let (mut work, mut watch): (Work, Work) = (None, None);
    loop {
        match container.begun.take() {
            Some(Step::Finished) => return,
            Some(step) => {
                // Dropping a future cancels what it waits for.
                drop((work.take(), watch.take()));
                work = work_on(step, engine, container);
            }
            None => {}
        }
        if watch.is_none() && container.step().has_process() {
            watch = Some(watch::next_event(engine, container).boxed_local());
        }
        let deadline = container.machine.borrow().deadline();
        let event = tokio::select! {
            biased;
            () = container.wake.notified() => continue,
            event = finish(&mut watch) => event,
            event = finish(&mut work) => event,
            () = sleep_until(deadline) => Event::Timer,
        };
        container.send(engine, event);
    }
}

async fn finish(work: &mut Work<'_>) -> Event {
    let Some(future) = work else {
        return pending().await;
    };
    let event = future.await;
    *work = None;
    event
}

async fn sleep_until(deadline: Option<Duration>) {
    match deadline {
        Some(deadline) => tokio::time::sleep(deadline.saturating_sub(now().clock)).await,
        None => pending().await,
    }
}

fn work_on<'a>(step: Step, engine: &'a Engine, it: &'a Container) -> Work<'a> {
    fn to_event<'a>(work: impl Future<Output = Result<Event, Failure>> + 'a) -> Work<'a> {
        Some(
            work.map(|result| result.unwrap_or_else(Event::Failed))
                .boxed_local(),
        )
    }
    fn to_done<'a>(work: impl Future<Output = Result<(), Failure>> + 'a) -> Work<'a> {
        to_event(work.map(|result| result.map(|()| Event::Done)))
    }
    match step {
        Step::Undo => to_done(release::undo(engine, it)),
        Step::Queue => to_done(pods::await_parent(it)),
        Step::Provision => to_done(provision::provision(engine, it)),
        Step::Isolate => to_done(isolate::isolate(engine, it)),
        Step::Spawn => to_event(start::spawn(engine, it)),
        Step::Run | Step::Finished => None,
        Step::Dismiss | Step::Children => to_done(pods::dismiss_children(engine, it)),
        Step::Terminate => to_done(ending::terminate(it)),
        Step::Kill => to_done(ending::kill(engine, it)),
        Step::Drain => to_done(ending::drain(it)),
        Step::Measure => to_event(ending::measure(it)),
        Step::Collect => to_done(release::collect(engine, it)),
        Step::Network => to_done(release::network(engine, it)),
        Step::Cgroup => to_done(release::cgroup(it)),
        Step::Files => to_done(release::files(engine, it)),
        Step::Store => to_done(release::store(engine, it)),
    }
}
