//! Removes a container that was launched once, or an attempt: on request, or for retention.

use std::{sync::Arc, time::Duration};

use tokio::time::Instant;

use super::{
    ApiError, Code, Phase, RECOVERY_TIMEOUT, Service,
    events::Kind,
    find::{Ordered, Place},
    index::Watch,
    logs::LogLease,
    retention::Key,
    view::View,
};
use crate::{
    engine::{self, protocol::Command},
    journal::{Directory, Lookup},
    spec::{Failure, Id, Span, Stage, State},
};

/// A removal for which the id is held.
pub struct Removal {
    pub id: Id,
    hold: Watch,
    /// Somebody is reading its logs.
    lease: Option<LogLease>,
    /// For retention: the container is removed only if it is still this one.
    only: Option<Key>,
}

pub type Removed = Result<Option<Arc<View>>, Failure>;

impl Removal {
    /// Gives the container's result, if that was readable. It blocks.
    pub fn carry_out(&mut self, directory: &Directory) -> Removed {
        let id = &self.id;
        let view = match directory.read(id)? {
            Lookup::Finished(record) => Some(View::new(*record)),
            Lookup::Absent => return Ok(None),
            Lookup::Live(Some(owner))
                if self.only.is_none() && directory.engine(&owner).exists() =>
            {
                let message = format!("{id} is live, in engine {owner}");
                return Err(Failure::new(Stage::Destroying, message));
            }
            Lookup::Live(_) | Lookup::Damaged(_) => None,
        };
        if self.only.is_some()
            && self.only != view.as_ref().and_then(|view| Key::of(view.outline()))
        {
            return Ok(None);
        }
        match self.lease.take() {
            Some(lease) => lease.remove_container(directory)?,
            None => engine::forget(directory, id)?,
        }
        Ok(view)
    }
}

impl Service {
    /// `None` if the id is busy or live.
    pub(super) fn begin_removal(&self, id: &Id, only: Option<Key>) -> Option<Removal> {
        let hold = self.index.lock().hold(id, None)?;
        Some(Removal {
            id: id.clone(),
            hold,
            lease: self.logs.leases.before_removal(id),
            only,
        })
    }

    pub(super) fn conclude_removal(
        &self,
        removal: &Removal,
        removed: Removed,
    ) -> Result<(), Failure> {
        let id = &removal.id;
        self.index.lock().release(id, &removal.hold);
        let Some(view) = removed.inspect_err(|_| self.retention.note_litter())? else {
            return Ok(());
        };
        self.retention.forget(Key::of(view.outline()));
        if self.workloads.owner_of(id).is_none() {
            self.index.lock().touch(id);
            self.events.append(Kind::Removed, &view);
            self.execs.forget(id);
        }
        Ok(())
    }

    /// With `force`, a live container is killed first.
    pub async fn remove_launched(self: &Arc<Self>, id: &Id, force: bool) -> Result<(), ApiError> {
        let deadline = Instant::now() + RECOVERY_TIMEOUT;
        loop {
            match self.find(id).await {
                Ok(found) if matches!(found.place, Place::Finished) => {}
                Ok(_) if force => self.destroy(id).await?,
                Ok(found) => {
                    let state = found.view.outline().state;
                    let message = format!("{id} is {state}; stop it first, or force the removal");
                    return Err(Code::WrongState.because(message));
                }
                // A result that cannot be read can still be removed.
                Err(error) if error.code == Code::Internal => {}
                // So can an id that is taken and that no engine is going to account for.
                Err(error) if error.code == Code::Recovering && force => {
                    self.fleet.recovered().await?;
                }
                Err(error) => return Err(error),
            }
            if self.remove_finished(id).await? {
                return Ok(());
            }
            if Instant::now() > deadline {
                return Err(self.unsettled(id, None));
            }
        }
    }

    /// Kills a container, and waits until it has finished.
    async fn destroy(&self, id: &Id) -> Result<(), ApiError> {
        let command = Command::Stop {
            id: id.clone(),
            signal: None,
            grace: Some(Span(Duration::ZERO)),
        };
        let Ordered::Answered(_, mut found) = self.order(id, command).await? else {
            return Ok(());
        };
        self.follow(&mut found, |_| false).await?;
        let status = found.view.status();
        match &status.blocked_on {
            Some(blocked) if status.state != State::Finished => {
                Err(Code::WrongState.because(format!(
                    "{id} has ended, but its cleanup is blocked on {} ({})",
                    blocked.step,
                    blocked.error.as_deref().unwrap_or("no error")
                )))
            }
            _ => Ok(()),
        }
    }

    /// False if the id is busy or live again.
    async fn remove_finished(self: &Arc<Self>, id: &Id) -> Result<bool, ApiError> {
        // Otherwise its end might never reach the event log.
        self.reached(Phase::Reconciled).await;
        let Some(mut removal) = self.begin_removal(id, None) else {
            return Ok(false);
        };
        let service = self.clone();
        // The end and the removal of a workload's attempt are no events.
        let has_events = self.workloads.owner_of(id).is_none();
        // A task of its own, because the hold must end even if the client goes away.
        let removing = tokio::spawn(async move {
            if has_events {
                service.events.flush().await;
            }
            let (removed, removal) = service
                .in_bulk(move |directory| (removal.carry_out(directory), removal))
                .await;
            let concluded = service.conclude_removal(&removal, removed);
            if has_events {
                service.events.flush().await;
            }
            concluded
        });
        let removed = removing.await.expect("a removal does not panic");
        removed
            .map(|()| true)
            .map_err(|failure| Code::Internal.because(failure.message))
    }
}
