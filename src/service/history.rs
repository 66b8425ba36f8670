//! Catches up with what happened while no front ran: the event log gets the changes that it lacks,
//! and retention learns of every result.

use std::{collections::HashMap, io, sync::Arc};

use super::{
    Service,
    events::{Kind, Logged, Past},
    retention::Key,
    view::{View, to_json},
};
use crate::{
    engine::Outline,
    journal::{Directory, Lookup},
    spec::{Id, State, cause},
};

#[derive(Default)]
struct Survey {
    logged: HashMap<Id, Logged>,
    /// Results whose end the log should have and has not.
    unlogged: Vec<Arc<View>>,
    retained: Vec<Key>,
}

/// Runs beside the requests. Whatever changes meanwhile gets its event in the usual way.
pub async fn reconcile(service: &Service) {
    service.index.lock().touched = Some(Default::default());
    let past = Arc::new(service.events.past().await);
    let since = past.since;
    service.workloads.until_recovered().await;
    let survey = service.on_disk_retrying(move |it| survey(it, &past)).await;
    let survey = survey.unwrap_or_else(|error| {
        tracing::warn!("cannot read the results of earlier runs: {}", cause(&error));
        Survey::default()
    });
    let touched = service.index.lock().touched.take().unwrap_or_default();
    let is_attempt = |view: &View| service.workloads.owner_of(&view.outline().id).is_some();
    for view in survey.unlogged.iter().filter(|view| !is_attempt(view)) {
        let outline = view.outline();
        let queued = outline.times.get(&State::Queued).copied();
        if !touched.contains(&outline.id) && !service.index.lock().awaits(&outline.id, queued) {
            service.events.append(Kind::Finished, view);
        }
    }
    let mut views = Vec::from_iter(
        service
            .index
            .lock()
            .views()
            .filter(|view| !is_attempt(view)),
    );
    views.extend(
        service
            .workloads
            .all()
            .iter()
            .map(|workload| workload.view()),
    );
    for view in views
        .iter()
        .filter(|view| !touched.contains(&view.outline().id))
    {
        let before = match survey.logged.get(&view.outline().id) {
            Some(logged) if logged.has_status(view.redacted_json()) => continue,
            None if view
                .outline()
                .times
                .get(&State::Finished)
                .is_some_and(|end| *end < since) =>
            {
                continue;
            }
            Some(logged) if logged.kind == Kind::Created => Some(State::Queued),
            Some(logged) if matches!(logged.kind, Kind::Started | Kind::Changed) => {
                Some(State::Running)
            }
            _ => None,
        };
        (service.events).append(Kind::of(before, view.outline().state), view);
    }
    service.events.trim();
    let untouched = |key: &Key| !touched.contains(&key.id);
    (service.retention).add_all(survey.retained.into_iter().filter(untouched));
}

fn survey(directory: &Directory, past: &Past) -> io::Result<Survey> {
    let mut survey = Survey {
        logged: past.last_events(),
        ..Survey::default()
    };
    for (id, found) in directory.scan()? {
        let record = match found? {
            Lookup::Finished(record) if record.served => record,
            Lookup::Damaged(reason) => {
                tracing::warn!("{id}: {reason}");
                continue;
            }
            _ => continue,
        };
        let status = &record.status;
        survey.retained.extend(Key::of(&Outline::of(&record)));
        let is_logged = match survey.logged.get(&id) {
            Some(last) => {
                last.kind == Kind::Finished && last.has_status(&to_json(&status.redacted()))
            }
            None => status.times.get(&State::Finished) < Some(&past.since),
        };
        if !is_logged {
            survey.unlogged.push(View::new(*record));
        }
    }
    let finished = |view: &Arc<View>| view.outline().times.get(&State::Finished).copied();
    survey.unlogged.sort_by_key(finished);
    Ok(survey)
}
