//! From an id to its container, wherever that is, and on to its engine.

use std::{sync::Arc, time::Duration};

use tokio::time::{Instant, sleep, timeout, timeout_at};

use super::{
    ANSWER_DEADLINE, ApiError, Code, Phase, RECOVERY_TIMEOUT, Service,
    fleet::Engine,
    index::{Known, Watch},
    view::View,
};
use crate::{
    engine::{
        self, Outline,
        protocol::{Answer, Command, Reason},
    },
    journal::{Directory, EngineDirectory, EngineName, Lookup, Role},
    ring::shortage,
    spec::{Base64, Failure, Id, Signal, Stage},
};

/// Between two looks at the directory, where nothing announces a change.
const POLL: Duration = Duration::from_millis(20);
/// The same for a container of `run` or `batch`, where a look reads a whole journal.
const FOREGROUND_POLL: Duration = Duration::from_millis(250);

pub struct Found {
    pub view: Arc<View>,
    pub place: Place,
}

pub enum Place {
    Live(Arc<Engine>, Watch),
    /// Live in a `run` or `batch`, which takes no commands.
    Foreground,
    Finished,
}

/// What came of a command.
pub enum Ordered {
    Answered(Answer, Found),
    TooLate(Arc<View>),
}

enum Stored {
    Absent,
    Found(Found),
    Damaged(String),
    /// Its engine has yet to tell.
    Unsettled(Option<EngineName>),
    /// Its `run` or `batch` has died.
    Abandoned(EngineName),
}

fn read(directory: &Directory, id: &Id) -> Result<Stored, Failure> {
    let found = |record, place| {
        let view = View::new(record);
        Stored::Found(Found { view, place })
    };
    Ok(match directory.read(id)? {
        Lookup::Absent => Stored::Absent,
        Lookup::Finished(record) => found(*record, Place::Finished),
        Lookup::Damaged(reason) => Stored::Damaged(reason),
        Lookup::Live(Some(owner)) if owner.role() == Role::Foreground => {
            let home = shortage::apart(EngineDirectory::take_existing(directory, &owner))
                .map_err(Stage::Recovering.cannot("find its engine"))?;
            if !matches!(home, Ok(None)) {
                return Ok(Stored::Abandoned(owner));
            }
            let records = engine::recorded(directory, &owner).unwrap_or_default();
            match records.into_iter().find(|record| record.status.id == *id) {
                Some(record) => found(record, Place::Foreground),
                None => Stored::Unsettled(Some(owner)),
            }
        }
        Lookup::Live(owner) => Stored::Unsettled(owner),
    })
}

impl Service {
    /// `None` only if the id is certainly free.
    pub async fn look(&self, id: &Id) -> Result<Option<Found>, ApiError> {
        self.reached(Phase::Serving).await;
        let deadline = Instant::now() + RECOVERY_TIMEOUT;
        loop {
            let known = self.index.lock().get(id);
            let (view, place) = match known {
                Some(Known::Live(view, engine, watch)) => (view, Place::Live(engine, watch)),
                Some(Known::Finished(view)) => (view, Place::Finished),
                Some(Known::Held(mut hold)) => match timeout_at(deadline, hold.changed()).await {
                    Ok(_) => continue,
                    Err(_) => return Err(self.unsettled(id, None)),
                },
                None => {
                    let wanted = id.clone();
                    let stored = self.on_disk(move |it| read(it, &wanted)).await;
                    let owner = match stored.map_err(unreadable)? {
                        Stored::Absent => return Ok(None),
                        Stored::Found(found) => return Ok(Some(found)),
                        Stored::Damaged(reason) => return Err(damaged(id, &reason)),
                        Stored::Unsettled(owner) => owner,
                        Stored::Abandoned(owner) => {
                            self.sweeper.request();
                            Some(owner)
                        }
                    };
                    if Instant::now() > deadline {
                        return Err(self.unsettled(id, owner));
                    }
                    sleep(POLL).await;
                    continue;
                }
            };
            return Ok(Some(Found { view, place }));
        }
    }

    pub fn unsettled(&self, id: &Id, owner: Option<EngineName>) -> ApiError {
        const REMEDY: &str = "try again, and if this lasts, force its removal";
        let reason = match (self.fleet.unavailable(), owner) {
            (Some(engine), _) => engine.unavailable().message,
            (None, Some(owner)) => format!("engine {owner} has not accounted for it; {REMEDY}"),
            (None, None) => format!("its launch or removal is still under way; {REMEDY}"),
        };
        Code::Recovering.because(format!("{id}: {reason}"))
    }

    pub async fn find(&self, id: &Id) -> Result<Found, ApiError> {
        (self.look(id).await?).ok_or_else(|| ApiError::no_container(id))
    }

    /// The name of a live container's engine, once that can be reached.
    pub async fn engine_of(&self, id: &Id) -> Result<EngineName, ApiError> {
        match self.find(id).await?.place {
            Place::Live(engine, _) => self.fleet.reach(&engine).await.map(|_| engine.name.clone()),
            Place::Foreground => Err(in_foreground(id)),
            Place::Finished => Err(finished(id)),
        }
    }

    /// For a command that has no deadline and is never repeated.
    pub async fn client_of(&self, id: &Id) -> Result<engine::Client, ApiError> {
        match self.find(id).await?.place {
            Place::Live(engine, _) => self.fleet.reach(&engine).await?.ok_or_else(|| finished(id)),
            Place::Foreground => Err(in_foreground(id)),
            Place::Finished => Err(finished(id)),
        }
    }

    /// Gives a command to the container's engine, and again to its successor if that is safe.
    pub async fn order(&self, id: &Id, command: Command) -> Result<Ordered, ApiError> {
        let repeatable = !matches!(command, Command::Kill { signal, .. } if signal != Signal::KILL);
        let deadline = Instant::now() + RECOVERY_TIMEOUT;
        loop {
            let found = self.find(id).await?;
            let engine = match &found.place {
                Place::Live(engine, _) => engine,
                Place::Foreground => return Err(in_foreground(id)),
                Place::Finished => return Ok(Ordered::TooLate(found.view)),
            };
            if let Some(client) = self.fleet.reach(engine).await? {
                let reply = timeout(ANSWER_DEADLINE, client.call(command.clone())).await;
                match reply.map_err(|_| engine.silent())? {
                    Ok(answer) => return Ok(Ordered::Answered(answer, found)),
                    Err(refusal) if refusal.reason == Reason::NotFound => {}
                    Err(refusal) if refusal.reason == Reason::Disconnected && repeatable => {}
                    Err(refusal) => return Err(refusal.into()),
                }
            }
            if Instant::now() > deadline {
                return Err(engine.unavailable());
            }
            if self.index.lock().contains(id) {
                sleep(POLL).await;
            }
        }
    }

    /// It has no deadline, since it lasts until the container reads. No bytes end the input.
    pub async fn write_input(&self, id: &Id, bytes: &[u8]) -> Result<(), ApiError> {
        let command = Command::Input {
            id: id.clone(),
            bytes: Base64(bytes.into()),
        };
        Ok(self.client_of(id).await?.call(command).await.map(drop)?)
    }

    /// Follows a container until `is_done` holds or it is settled. `found` always has the latest
    /// status, also when the wait is given up.
    pub async fn follow(
        &self,
        found: &mut Found,
        is_done: impl Fn(&Outline) -> bool,
    ) -> Result<(), ApiError> {
        loop {
            if let Place::Live(_, watch) = &mut found.place
                && let Some(view) = &*watch.borrow_and_update()
            {
                found.view = view.clone();
            }
            if found.view.outline().is_settled || is_done(found.view.outline()) {
                return Ok(());
            }
            match &mut found.place {
                Place::Finished => return Ok(()),
                Place::Foreground => sleep(FOREGROUND_POLL).await,
                Place::Live(_, watch) => match watch.changed().await {
                    Ok(()) => continue,
                    Err(_) => sleep(POLL).await,
                },
            }
            *found = self.find(&found.view.outline().id).await?;
        }
    }
}

pub fn finished(id: &Id) -> ApiError {
    Code::WrongState.because(format!("{id} has finished"))
}

pub fn in_foreground(id: &Id) -> ApiError {
    Code::WrongState.because(format!(
        "{id} belongs to a `sortie run` or `sortie batch`; signal that process instead"
    ))
}

fn unreadable(failure: Failure) -> ApiError {
    Code::Recovering.because(format!("{}; try again", failure.message))
}

fn damaged(id: &Id, reason: &str) -> ApiError {
    Code::Internal.because(format!("{id}: {reason}; `sortie rm {id}` frees the id"))
}
