//! Changes of a workload's definition.

use std::sync::{Arc, atomic::Ordering::Relaxed};

use tokio::time::timeout;

use super::{Definition, Trouble, Workload, machine::Event};
use crate::{
    engine::protocol::Command,
    service::{ApiError, Code, RECOVERY_TIMEOUT, events::Kind, store::Entry},
    spec::Update,
};

impl Workload {
    /// Applies `edit` to the definition, and the update that it gives to the attempt that runs. If
    /// either is refused, nothing changes.
    pub async fn change<E: From<ApiError>>(
        self: &Arc<Self>,
        edit: impl FnOnce(&mut Definition) -> Result<Update, E>,
    ) -> Result<(), E> {
        let _alone = self.changing.lock().await;
        // An attempt that is starting has the old definition, and takes no update yet.
        let started = self.until(|state| !state.progress.is_starting);
        let state = timeout(RECOVERY_TIMEOUT, started).await.map_err(|_| {
            Code::WrongState.because(format!("container {} is still starting", self.id))
        })?;
        if state.progress.is_removing {
            return Err(ApiError::from(Trouble::IsRemoving).into());
        }
        let before = self.definition();
        let mut after = Definition::clone(&before);
        let mut update = edit(&mut after)?;
        if after.api_data.is_none() && after.submitted.is_none() {
            after.submitted = Some(before.spec.clone().into());
        }
        update.endpoints = Some(after.endpoints())
            .filter(|endpoints| after.spec.endpoints.is_some() && *endpoints != before.endpoints());
        after.attempt_spec().validate().map_err(ApiError::from)?;
        let needs_record = after.name != before.name || after.spec.has_policy();
        if needs_record {
            self.make_lasting()?;
        }
        self.redefine(after)?;
        if let Err(error) = self.put_in_force(update).await {
            self.redefine(Definition::clone(&before))?;
            return Err(error.into());
        }
        self.log_event(Kind::Changed);
        Ok(())
    }

    async fn put_in_force(&self, update: Update) -> Result<(), ApiError> {
        self.flush().await?;
        if let Ok(id) = self.running()
            && update != Update::default()
        {
            let command = Command::Update {
                id: id.clone(),
                update: update.into(),
            };
            self.service.order(&id, command).await?;
        }
        Ok(())
    }

    pub(super) fn redefine(self: &Arc<Self>, definition: Definition) -> Result<(), ApiError> {
        let definition = Arc::new(definition);
        if self.is_stored() {
            self.service.workloads.replace(self, &definition)?;
            self.service.store.note(Entry::Defined(definition.clone()));
        }
        *self.definition.lock() = definition.clone();
        self.send(Event::Policy(definition.spec.restart));
        Ok(())
    }

    /// Registers the workload and puts it into the journal, unless it is there.
    pub(super) fn make_lasting(self: &Arc<Self>) -> Result<(), ApiError> {
        if self.is_stored() || self.state.borrow().progress.is_removing {
            return Ok(());
        }
        self.service.workloads.insert(self)?;
        self.is_stored.store(true, Relaxed);
        let store = &self.service.store;
        store.note(Entry::Defined(self.definition()));
        store.note(Entry::Progressed(self.id.clone(), self.state().progress));
        Ok(())
    }
}

impl From<Trouble> for ApiError {
    fn from(trouble: Trouble) -> Self {
        let code = match trouble {
            Trouble::Refused(error) => return error,
            Trouble::Cancelled | Trouble::IsRunning | Trouble::IsRemoving => Code::WrongState,
            Trouble::Failed(_) | Trouble::Overdue(_) => Code::Internal,
        };
        code.because(trouble.to_string())
    }
}
