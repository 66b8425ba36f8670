//! The live containers by id: the latest status of each, and those who wait for the next.

use std::{
    collections::{BTreeMap, HashMap, HashSet},
    sync::Arc,
    time::{Duration, Instant},
};

use tokio::sync::watch;

use super::{
    fleet::{Engine, LoadShare},
    view::View,
};
use crate::spec::{Id, State, Timestamp};

/// A result is answered from memory for this long, since its client usually asks at once. After
/// that the directory is asked, which other processes may change.
const RECENT: Duration = Duration::from_secs(1);
const RECENT_BYTES: usize = 256 << 10;

/// Empty while the id is only held. It closes after the last status, or when a hold ends with none.
pub type Watch = watch::Receiver<Option<Arc<View>>>;

struct Entry {
    /// None while the id is held for a removal.
    share: Option<LoadShare>,
    since: Timestamp,
    view: watch::Sender<Option<Arc<View>>>,
}

impl Entry {
    fn new(engine: Option<&Arc<Engine>>) -> Self {
        Self {
            share: engine.map(LoadShare::new),
            since: Timestamp::now(),
            view: watch::Sender::new(None),
        }
    }

    fn is_in(&self, engine: &Arc<Engine>) -> bool {
        (self.share.as_ref()).is_some_and(|share| Arc::ptr_eq(share.engine(), engine))
    }
}

pub enum Known {
    /// A launch or a removal of the id is under way.
    Held(Watch),
    Live(Arc<View>, Arc<Engine>, Watch),
    Finished(Arc<View>),
}

#[derive(Default)]
pub struct Index {
    live: BTreeMap<Id, Entry>,
    /// The newer and the older generation of results.
    recent: [HashMap<Id, (Instant, Arc<View>)>; 2],
    recent_bytes: usize,
    /// During a reconciliation: the ids that had an event since it began.
    pub touched: Option<HashSet<Id>>,
}

impl Index {
    pub fn contains(&self, id: &Id) -> bool {
        self.live.contains_key(id)
    }

    pub fn get(&self, id: &Id) -> Option<Known> {
        let Some(entry) = self.live.get(id) else {
            let (at, view) = self.recent.iter().find_map(|results| results.get(id))?;
            return (at.elapsed() < RECENT).then(|| Known::Finished(view.clone()));
        };
        let watch = entry.view.subscribe();
        Some(match (entry.view.borrow().clone(), &entry.share) {
            (Some(view), Some(share)) => Known::Live(view, share.engine().clone(), watch),
            _ => Known::Held(watch),
        })
    }

    /// Up to two of the ids that start with `start`.
    pub fn starting_with(&self, start: &Id) -> Vec<Id> {
        let later = self.live.range(start.clone()..).map(|(id, _)| id).take(2);
        (later
            .filter(|id| id.as_str().starts_with(start.as_str()))
            .cloned())
        .collect()
    }

    /// In the order of their ids.
    pub fn views(&self) -> impl Iterator<Item = Arc<View>> {
        (self.live.values()).filter_map(|entry| entry.view.borrow().clone())
    }

    /// What is live in `engine` or on its way there, with its status if it has one.
    pub fn of_engine(&self, engine: &Arc<Engine>) -> Vec<(Id, Option<Arc<View>>)> {
        let entries = self.live.iter().filter(|(_, entry)| entry.is_in(engine));
        (entries.map(|(id, entry)| (id.clone(), entry.view.borrow().clone()))).collect()
    }

    /// Whether an engine's report of this end is still awaited. An id may also be held for the
    /// repeat of a launch that finished long ago.
    pub fn awaits(&self, id: &Id, queued: Option<Timestamp>) -> bool {
        self.live.get(id).is_some_and(|entry| {
            let launched = entry.share.is_some() && queued >= Some(entry.since);
            launched || entry.view.borrow().is_some()
        })
    }

    /// Holds a free id for a launch in `engine`, or for a removal.
    pub fn hold(&mut self, id: &Id, engine: Option<&Arc<Engine>>) -> Option<Watch> {
        if self.contains(id) {
            return None;
        }
        for results in &mut self.recent {
            results.remove(id);
        }
        let entry = self.live.entry(id.clone()).or_insert(Entry::new(engine));
        Some(entry.view.subscribe())
    }

    /// Ends a hold, unless a container has turned up under the id.
    pub fn release(&mut self, id: &Id, hold: &Watch) {
        let held = |entry: &Entry| entry.view.subscribe().same_channel(hold);
        if hold.borrow().is_none() && self.live.get(id).is_some_and(held) {
            self.live.remove(id);
        }
    }

    /// Forgets an id that `engine` turned out not to have.
    pub fn disown(&mut self, id: &Id, engine: &Arc<Engine>) {
        if self.live.get(id).is_some_and(|entry| entry.is_in(engine)) {
            self.live.remove(id);
        }
    }

    pub fn touch(&mut self, id: &Id) {
        if let Some(touched) = &mut self.touched {
            touched.insert(id.clone());
        }
    }

    /// Takes a container's latest status, wakes its watchers, and returns the one before.
    pub fn update(&mut self, engine: &Arc<Engine>, view: &Arc<View>) -> Option<Arc<View>> {
        let id = &view.outline().id;
        self.touch(id);
        let entry = (self.live.entry(id.clone())).or_insert_with(|| Entry::new(Some(engine)));
        if !entry.is_in(engine) {
            entry.share = Some(LoadShare::new(engine));
        }
        let before = entry.view.send_replace(Some(view.clone()));
        if view.outline().state == State::Finished {
            self.live.remove(id);
            self.remember(view);
        }
        before
    }

    fn remember(&mut self, view: &Arc<View>) {
        if self.recent_bytes > RECENT_BYTES {
            self.recent.swap(0, 1);
            self.recent[0].clear();
            self.recent_bytes = 0;
        }
        self.recent_bytes += view.line().len();
        self.recent[0].insert(view.outline().id.clone(), (Instant::now(), view.clone()));
    }
}
