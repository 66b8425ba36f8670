//! One page of the containers, in the order of their ids.

use std::{
    collections::{BTreeMap, HashSet},
    io,
    sync::Arc,
};

use super::{ApiError, Code, Phase, Service, events::Cursor, view::View, workload::attempt_prefix};
use crate::{
    engine,
    journal::{Directory, Lookup, Role},
    ring::shortage,
    spec::{Id, State, Status, cause},
};

/// A page ends with the status that passes this size, whatever its limit.
const PAGE_BYTES: usize = 4 << 20;

#[derive(Default)]
pub struct Filter {
    /// Any of them; none means all.
    pub states: Vec<State>,
    /// All of them. One without a value only has to be there.
    pub labels: Vec<(String, Option<String>)>,
    pub after: Option<Id>,
    pub limit: usize,
}

impl Filter {
    fn takes(&self, state: State) -> bool {
        self.states.is_empty() || self.states.contains(&state)
    }

    fn matches(&self, status: &Status) -> bool {
        let has = |(key, wanted): &(String, Option<String>)| {
            let value = status.spec.labels.get(key);
            value.is_some() && (wanted.is_none() || value == wanted.as_ref())
        };
        self.takes(status.state) && self.labels.iter().all(has)
    }

    /// Reads the whole status only for its labels.
    fn matches_view(&self, view: &View) -> bool {
        self.takes(view.outline().state) && (self.labels.is_empty() || self.matches(view.status()))
    }
}

impl Service {
    /// The page as JSON.
    pub async fn list(&self, filter: Filter) -> Result<Vec<u8>, ApiError> {
        self.reached(Phase::Serving).await;
        self.workloads.until_recovered().await;
        self.fleet.recovered().await?;
        // Together, so that whatever the page lacks is among the events after the cursor.
        let cursor = self.events.end();
        let mut live: Vec<_> = self.index.lock().views().collect();
        live.retain(|view| self.workloads.owner_of(&view.outline().id).is_none());
        let workloads = self.workloads.all();
        let prefixes = HashSet::from_iter(
            workloads
                .iter()
                .map(|workload| workload.definition().prefix.clone()),
        );
        live.extend(workloads.iter().map(|workload| workload.view()));
        let page = self.in_bulk(move |directory| page(directory, &filter, live, &prefixes, cursor));
        page.await.map_err(|error| {
            Code::Internal.because(format!("cannot list the containers: {}", cause(&error)))
        })
    }
}

/// The attempts whose ids have one of `prefixes` are left out.
fn page(
    directory: &Directory,
    filter: &Filter,
    mut live: Vec<Arc<View>>,
    prefixes: &HashSet<Id>,
    cursor: Cursor,
) -> io::Result<Vec<u8>> {
    let engines = directory.engines()?.into_iter();
    for name in engines.filter(|name| name.role() == Role::Foreground) {
        let records = shortage::apart(engine::recorded(directory, &name))?.unwrap_or_default();
        live.extend(records.into_iter().map(View::new));
    }
    let is_on_page = |id: &Id| Some(id) > filter.after.as_ref();
    let by_id = |view: Arc<View>| (view.outline().id.clone(), view);
    let live: BTreeMap<_, _> = live.into_iter().map(by_id).collect();
    let is_attempt = |id: &Id| attempt_prefix(id).is_some_and(|prefix| prefixes.contains(prefix));
    let stored = match filter.takes(State::Finished) {
        true => Some(
            directory
                .scan_where(|id| is_on_page(id) && !live.contains_key(id) && !is_attempt(id))?,
        ),
        false => None,
    };
    let finished = stored
        .into_iter()
        .flatten()
        .filter_map(|(id, found)| match found {
            Ok(Lookup::Finished(record)) if filter.matches(&record.status) => {
                Some((id, Ok(View::new(*record))))
            }
            found => found.err().map(|error| (id, Err(error))),
        });
    let live = live.into_iter();
    let live = live.filter(|(id, view)| is_on_page(id) && filter.matches_view(view));
    let mut views = merge_by_id(live.map(|(id, view)| (id, Ok(view))), finished).peekable();
    let (mut json, mut next) = (br#"{"containers":["#.to_vec(), "null".to_owned());
    for count in 1.. {
        let Some(view) = views.next().transpose()? else {
            break;
        };
        if count > 1 {
            json.push(b',');
        }
        json.extend_from_slice(view.line_now().trim_ascii_end());
        if (count >= filter.limit || json.len() > PAGE_BYTES) && views.peek().is_some() {
            next = format!("\"{}\"", view.outline().id);
            break;
        }
    }
    json.extend_from_slice(format!("],\"next\":{next},\"cursor\":\"{cursor}\"}}\n").as_bytes());
    Ok(json)
}

/// Joins two sequences that are each in the order of their ids.
fn merge_by_id<T>(
    first: impl Iterator<Item = (Id, T)>,
    second: impl Iterator<Item = (Id, T)>,
) -> impl Iterator<Item = T> {
    let mut first = first.peekable();
    let mut second = second.peekable();
    std::iter::from_fn(move || {
        let comes_first = |(id, _): &(Id, T)| second.peek().is_none_or(|(other, _)| id < other);
        let (_, next) = first.next_if(comes_first).or_else(|| second.next())?;
        Some(next)
    })
}
