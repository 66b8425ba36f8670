//! The task of one container: works on its step, watches its process, and keeps its deadline.

use std::{future::pending, rc::Rc, time::Duration};

use futures_util::future::{FutureExt, LocalBoxFuture};

use super::{
    Engine,
    container::{Container, now},
    format::Entry,
    steps::{self, Progress},
    watch,
};
use crate::lifecycle::{Event, Step};

type Work<'a> = Option<LocalBoxFuture<'a, Event>>;

pub fn set_going(engine: &Engine, container: &Rc<Container>) {
    if !engine.is_guarded.replace(true) {
        tokio::task::spawn_local(super::disk_guard::guard(engine.clone()));
    }
    let engine = engine.clone();
    let container = container.clone();
    tokio::task::spawn_local(async move {
        drive(&engine, &container).await;
        engine.containers.borrow_mut().remove(container.id());
        engine.launcher.recycle(container.resources());
        engine.settling.notify_waiters();
        compact_if_due(&engine);
    });
}

pub fn compact_if_due(engine: &Engine) {
    if engine.journal.take_compaction() {
        let engine = engine.clone();
        tokio::task::spawn_local(async move { engine.journal.compact(|| snapshot(&engine)).await });
    }
}

fn snapshot(engine: &Engine) -> Vec<Entry> {
    let mut entries = vec![engine.journal.header(engine.launcher.cgroups())];
    for container in engine
        .all()
        .iter()
        .filter(|container| container.step() != Step::Finished)
    {
        entries.extend(container.entries(engine));
    }
    entries
}

async fn drive(engine: &Engine, container: &Container) {
    let progress = Progress::default();
    let (mut work, mut watch): (Work, Work) = (None, None);
    let mut _writer = None;
    loop {
        match container.take_step() {
            Some(Step::Finished) => return,
            Some(step) => {
                // Dropping a future cancels what it waits for.
                drop((work.take(), watch.take()));
                work = steps::work_on(step, engine, container, &progress);
                _writer = work.is_some().then(|| engine.journal.writer());
            }
            None => {}
        }
        if watch.is_none() && container.step().has_process() {
            watch = Some(watch::next_event(engine, container).boxed_local());
        }
        let deadline = container.machine().deadline();
        let event = tokio::select! {
            biased;
            () = container.woken() => continue,
            event = finish(&mut watch) => event,
            event = finish(&mut work) => event,
            // An engine that was held up may find both, and an end that came in time goes first.
            () = sleep_until(deadline) => watch::end_so_far(engine, container).await.unwrap_or(Event::Timer),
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
