//! Docker's containers as the front knows them, by id and by name.

use std::{
    collections::{BTreeMap, HashMap},
    sync::Arc,
};

use tokio::sync::{Mutex, MutexGuard, watch};

use super::{
    Docker, Error, Result,
    containers::Health,
    records::{Definition, Entry, Phase, Progress, Stored},
};
use crate::{
    service::Shared,
    spec::{Id, Status},
};

pub const SHORT_ID: usize = 12;

#[derive(Clone, Default)]
pub struct State {
    pub progress: Progress,
    /// How many runs have ended since this front began, those that failed to start included.
    pub ends: u64,
    pub health: Option<Arc<Health>>,
    pub is_removed: bool,
}

impl State {
    /// As Docker means it.
    pub fn is_running(&self) -> bool {
        matches!(self.progress.phase, Phase::Running | Phase::Restarting)
    }

    /// Whether the run `run` may still write.
    pub fn is_in(&self, run: u32) -> bool {
        let progress = &self.progress;
        progress.run == run
            && (progress.phase == Phase::Running || progress.is_starting)
            && !self.is_removed
    }
}

pub struct Container {
    pub id: Id,
    definition: Shared<Arc<Definition>>,
    pub state: watch::Sender<State>,
    /// Has a receiver for each client that is reading its output.
    pub readers: watch::Sender<()>,
    turn: Mutex<()>,
}

pub type Held = Arc<Container>;

pub fn no_container(name: &str) -> Error {
    Error::not_found(format_args!("No such container: {name}"))
}

impl Container {
    pub fn new(definition: Arc<Definition>, progress: Progress) -> Held {
        let state = watch::Sender::new(State {
            progress,
            ..State::default()
        });
        Arc::new(Self {
            readers: watch::Sender::new(()),
            id: definition.id.clone(),
            definition: Shared::new(definition),
            state,
            turn: Mutex::default(),
        })
    }

    pub fn definition(&self) -> Arc<Definition> {
        self.definition.lock().clone()
    }

    pub fn progress(&self) -> Progress {
        self.state.borrow().progress.clone()
    }

    /// Keeps others from starting, changing or removing it.
    pub async fn turn(&self) -> Result<MutexGuard<'_, ()>> {
        let turn = self.turn.lock().await;
        (!self.state.borrow().is_removed)
            .then_some(turn)
            .ok_or_else(|| no_container(self.id.as_str()))
    }

    /// Gives the first state in which `holds`, or else the one in which it is removed.
    pub async fn until(&self, holds: impl Fn(&State) -> bool) -> State {
        let mut states = self.state.subscribe();
        let found = states
            .wait_for(|state| state.is_removed || holds(state))
            .await;
        found.map(|state| state.clone()).unwrap_or_default()
    }

    pub fn id_with(&self, suffix: impl std::fmt::Display) -> Id {
        format!("{}-{suffix}", self.id)
            .parse()
            .expect("an id has room for a suffix")
    }

    /// The id under which the engines know a run.
    pub fn run_id(&self, run: u32) -> Id {
        if run <= 1 {
            self.id.clone()
        } else {
            self.id_with(run)
        }
    }

    /// That of the run that is under way.
    pub fn running(&self) -> Result<Id> {
        let progress = self.progress();
        match progress.phase {
            Phase::Running => Ok(self.run_id(progress.run)),
            Phase::Restarting => Err(Error::conflict(format_args!(
                "Container {} is restarting, wait until the container is running",
                self.id
            ))),
            _ => Err(self.not_running()),
        }
    }

    pub fn not_running(&self) -> Error {
        Error::conflict(format_args!("container {} is not running", self.id))
    }
}

impl Docker {
    /// The latest status of the run that is under way.
    pub fn status(&self, it: &Container) -> Option<Status> {
        self.core.live_status(&it.running().ok()?)
    }

    pub fn redefine(&self, it: &Container, definition: Definition) -> Result<()> {
        let definition = Arc::new(definition);
        self.records.append(Entry::Defined(definition.clone()))?;
        *it.definition.lock() = definition;
        Ok(())
    }

    /// Changes nothing if the change cannot be stored.
    pub fn advance(&self, it: &Container, change: impl FnOnce(&mut Progress)) -> Result<()> {
        let mut progress = it.progress();
        change(&mut progress);
        self.records
            .append(Entry::Progressed(it.id.clone(), progress.clone()))?;
        it.state.send_modify(|state| state.progress = progress);
        Ok(())
    }

    /// For what has happened in any case. If it cannot be stored, the next front learns it again
    /// from the run's own record.
    pub fn note(&self, it: &Container, change: impl FnOnce(&mut State)) {
        it.state.send_modify(change);
        if let Err(error) = self
            .records
            .append(Entry::Progressed(it.id.clone(), it.progress()))
        {
            tracing::warn!("{error}");
        }
    }
}

#[derive(Default)]
pub struct Registry {
    by_id: BTreeMap<String, Held>,
    by_name: HashMap<String, Held>,
}

impl Registry {
    pub fn of(stored: Stored) -> Self {
        let mut registry = Self::default();
        stored.into_values().for_each(|(definition, progress)| {
            registry.insert(Container::new(definition, progress))
        });
        registry
    }

    pub fn insert(&mut self, it: Held) {
        self.by_name
            .insert(it.definition().name.clone(), it.clone());
        self.by_id.insert(it.id.to_string(), it);
    }

    /// `name` is the one that it was inserted under.
    pub fn remove(&mut self, id: &Id, name: &str) {
        self.by_name.remove(name);
        self.by_id.remove(id.as_str());
    }

    pub fn check_free(&self, name: &str) -> Result<()> {
        match self.by_name.get(name) {
            Some(holder) => Err(Error::conflict(format_args!(
                "Conflict. The container name \"/{name}\" is already in use by container \"{}\". You have to remove (or rename) that container to be able to reuse that name.",
                holder.id
            ))),
            None => Ok(()),
        }
    }

    /// By its id, its name, or the start of its id.
    pub fn find(&self, text: &str) -> Result<Held> {
        if let Some(it) = self
            .by_id
            .get(text)
            .or_else(|| self.by_name.get(text.trim_start_matches('/')))
        {
            return Ok(it.clone());
        }
        let mut starting = self
            .by_id
            .range(text.to_owned()..)
            .take_while(|(id, _)| !text.is_empty() && id.starts_with(text));
        match (starting.next(), starting.next()) {
            (Some((_, only)), None) => Ok(only.clone()),
            (None, _) => Err(no_container(text)),
            _ => Err(Error::invalid(format_args!(
                "multiple IDs found with provided prefix: {text}"
            ))),
        }
    }

    pub fn all(&self) -> Vec<Held> {
        self.by_id.values().cloned().collect()
    }

    /// The ids of those whose definition `fits`.
    pub fn users(&self, fits: impl Fn(&Definition) -> bool) -> Vec<Id> {
        self.by_id
            .values()
            .filter(|it| fits(&it.definition()))
            .map(|it| it.id.clone())
            .collect()
    }
}
