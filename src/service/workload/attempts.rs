//! The steps that launch, follow and stop an attempt. Each can be dropped at any point, and repeated
//! by a later front.

use std::{sync::Arc, time::Duration};

use tokio::time::sleep;

use super::{
    ATTEMPTS_KEPT, Definition, Stop, Trouble, Workload,
    machine::{Ending, Event, Setback, UNKNOWN_EXIT},
};
use crate::{
    engine::{Outline, protocol::Command},
    service::{ApiError, Code, Phase, find::Found, launch::Mode},
    spec::{Exit, HostNamespace, Id, Network, Outcome, Span, Spec, Stage, State, Timestamp},
};

/// Between two questions to an engine that is recovering.
const RETRY: Duration = Duration::from_millis(250);

/// The kernel's limit.
const HOSTNAME_BYTES: usize = 64;

impl Workload {
    pub(super) async fn start_attempt(self: &Arc<Self>) -> Event {
        let id = self.latest_attempt();
        let launched = match self.launch(&id).await {
            Ok(found) => Some(found),
            // After some errors an engine has the launch all the same. So it has if an earlier
            // front has launched it.
            Err(trouble) => match self.find(&id).await {
                None => return refused(trouble),
                found => found,
            },
        };
        self.follow(launched, Outline::has_run).await
    }

    pub(super) async fn attend_attempt(self: &Arc<Self>) -> Event {
        let id = self.latest_attempt();
        let ended = async { self.follow(self.find(&id).await, |_| false).await };
        tokio::select! {
            biased;
            never = self.check_health(&id) => match never {},
            event = ended => event,
        }
    }

    pub(super) async fn stop_attempt(&self, stop: Stop) -> Event {
        // A stop works on a full disk too.
        let _ = self.flush().await;
        let id = self.latest_attempt();
        let command = Command::Stop {
            id: id.clone(),
            signal: stop.signal,
            grace: Some(Span(stop.grace)),
        };
        while is_recovering(&self.service.order(&id, command.clone()).await) {
            sleep(RETRY).await;
        }
        self.follow(self.find(&id).await, |_| false).await
    }

    async fn launch(self: &Arc<Self>, id: &Id) -> Result<Found, Trouble> {
        self.service.reached(Phase::Serving).await;
        let known = self.service.index.lock().contains(id);
        if known || !self.is_stored() {
            return Ok(self.service.find(id).await?);
        }
        self.attend();
        self.pin_image().await?;
        self.flush().await?;
        let definition = self.definition();
        let attempt = self.state().progress.attempt;
        self.make_way(&definition, attempt).await?;
        let mut spec = definition.attempt_spec();
        spec.id = Some(id.clone());
        if attempt > 1 {
            self.keep_identity(&definition, &mut spec).await;
        }
        self.add_neighbours(&definition, &mut spec).await?;
        // The notices about its networks need their ids, which the front learns by reading them.
        self.service.created_networks_of(&spec).await;
        let mode = Mode::start(Some(State::Running));
        Ok(self.service.launch(spec, mode).await?.found)
    }

    /// Every attempt has the image of the first, which stays for as long as the workload does.
    async fn pin_image(self: &Arc<Self>) -> Result<(), Trouble> {
        let definition = self.definition();
        let (None, Some(name)) = (definition.image, &definition.spec.image) else {
            return Ok(());
        };
        let leases = self.service.store.leases()?;
        let images = &self.service.images;
        let image = images.pull_and_lease(name, &self.id, &leases).await?;
        let pinned = Definition {
            image: Some(image.id),
            ..Definition::clone(&self.definition())
        };
        Ok(self.redefine(pinned)?)
    }

    /// Waits until the writable layer is free, and removes the attempt that is no longer kept.
    async fn make_way(&self, definition: &Definition, attempt: u32) -> Result<(), ApiError> {
        drop(self.files.lock().await);
        if attempt > 1 {
            self.require_cleaned_up(&definition.attempt_id(attempt - 1))?;
        }
        if attempt > ATTEMPTS_KEPT {
            let oldest = definition.attempt_id(attempt - ATTEMPTS_KEPT);
            self.remove_attempt(&oldest).await?;
        }
        Ok(())
    }

    /// An attempt has the writable layer until its cleanup is complete.
    pub(in crate::service) fn require_cleaned_up(&self, attempt: &Id) -> Result<(), ApiError> {
        let view = self.service.live_view(attempt);
        match view.and_then(|view| view.status().blocked_on.clone()) {
            Some(blocked) => Err(Code::WrongState.because(format!(
                "the cleanup of container {} is blocked on {}",
                self.id, blocked.step
            ))),
            None => Ok(()),
        }
    }

    /// A container's host name and its name on a network are its id unless the spec says otherwise,
    /// and a later attempt has another id.
    async fn keep_identity(&self, definition: &Definition, spec: &mut Spec) {
        spec.start_by = None;
        let has_others_name = spec.engine_mate().is_some()
            || spec.bundle.is_some()
            || spec.host_namespaces.contains(&HostNamespace::Uts);
        if spec.hostname.is_none() && !has_others_name {
            spec.hostname = Some(format!("{:.HOSTNAME_BYTES$}", self.id));
        }
        if let (Network::Named(name), None) = (&spec.network, &spec.endpoints)
            && self.service.created_network(name).await.is_ok()
        {
            spec.endpoints = Some(definition.endpoints());
        }
    }

    /// The attempt, however long its engine takes to recover. `None` if no engine has it.
    async fn find(&self, id: &Id) -> Option<Found> {
        loop {
            let found = self.service.look(id).await;
            if !is_recovering(&found) {
                return found.ok().flatten();
            }
            sleep(RETRY).await;
        }
    }

    /// Notes that the workload's state is as true as it can be for now.
    fn attend(&self) {
        let mark = |state: &mut super::State| !std::mem::replace(&mut state.is_attended, true);
        self.state.send_if_modified(mark);
    }

    /// Follows the attempt until `is_done` holds or it has ended, and says what has become of it.
    async fn follow(&self, found: Option<Found>, is_done: fn(&Outline) -> bool) -> Event {
        let Some(mut found) = found else {
            return refused(Trouble::Cancelled);
        };
        if !found.view.outline().is_settled && !is_done(found.view.outline()) {
            self.attend();
        }
        while is_recovering(&self.service.follow(&mut found, is_done).await) {
            sleep(RETRY).await;
        }
        *self.latest.lock() = Some(found.view.clone());
        let outline = found.view.outline();
        // The result of an attempt whose record was damaged does not say that it has run.
        let may_have_run = (outline.outcome == Some(Outcome::Lost)).then(Timestamp::now);
        match outline.times.get(&State::Running).copied().or(may_have_run) {
            Some(started) if !outline.is_settled && is_done(outline) => Event::Started(started),
            Some(started) => {
                let status = found.view.status();
                let exit = (status.exit_code.map(Exit::Code)).or(status.signal.map(Exit::Signal));
                let finished = status.times.get(&State::Destroying).copied();
                Event::Ended(Ending {
                    started,
                    finished: finished.unwrap_or_else(Timestamp::now),
                    exit_code: exit.map_or(UNKNOWN_EXIT, Exit::shell_code),
                    oom_killed: status.oom.is_some()
                        || status.outcome == Some(Outcome::OutOfMemory),
                    error: status.error.clone(),
                })
            }
            None => {
                let error = found.view.status().error.clone();
                let has_failed = outline.outcome == Some(Outcome::StartFailed);
                let setback = match error.as_ref().map(|failure| failure.stage) {
                    Some(Stage::Recovering) if has_failed => Setback::EngineDied,
                    Some(Stage::Exec) => Setback::Lasting,
                    // A shortage, a port in use and a missing path may all pass.
                    _ => Setback::Passing,
                };
                Event::NeverRan {
                    trouble: error.map_or(Trouble::Cancelled, Trouble::Failed),
                    setback,
                    is_recorded: true,
                }
            }
        }
    }
}

fn is_recovering<T>(result: &Result<T, ApiError>) -> bool {
    (result.as_ref()).is_err_and(|error| error.code == Code::Recovering)
}

fn refused(trouble: Trouble) -> Event {
    Event::NeverRan {
        trouble,
        setback: Setback::Passing,
        is_recorded: false,
    }
}
