//! A **workload** is a container that lasts across starts. It has a name, a definition, leases on
//! what that uses, and perhaps a restart policy and a health check. Each of its starts is an
//! **attempt**: an ordinary container of the engines.
//!
//! A container that is launched once, with no policy, is no workload and has no second record. When
//! a request treats it as one, it is wrapped in a workload that is not stored.

mod announce;
mod attempts;
mod change;
mod definition;
mod health;
mod machine;
mod neighbours;
mod progress;
mod registry;
mod removal;
#[cfg(test)]
mod simulator;
mod status;

use std::{
    collections::HashMap,
    future::pending,
    sync::{
        Arc,
        atomic::{AtomicBool, Ordering::Relaxed},
    },
    time::Duration,
};

use tokio::{
    sync::{Mutex, oneshot, watch},
    task::AbortHandle,
    time::timeout,
};

use self::machine::{Action, Event, Machine, Reply, Step, Ticket};
pub use self::{
    definition::{Definition, NewVolume},
    health::Probes,
    machine::{Done, Request, Trouble},
    progress::{Phase, Progress, Stop},
    registry::{Use, Workloads, attempt_prefix, recover},
    status::Snapshot,
};
use super::{
    ApiError, Code, Service, Shared, find::Ordered, retention::Key, store::Entry, view::View,
};
use crate::{
    engine::protocol::{Answer, Command},
    spec::{Id, Signal, Span, Spec, Timestamp},
};

/// The attempts before the last so many are removed, with their logs.
const ATTEMPTS_KEPT: u32 = 64;
/// A request that would cancel a start first gives it this long, since most starts are brief.
const BRIEF_START: Duration = Duration::from_secs(2);

/// What those who wait for a workload can see.
#[derive(Clone, Default)]
pub struct State {
    pub progress: Progress,
    /// How many attempts have ended since this front began, those that failed to start included.
    pub ends: u64,
    pub probes: Option<Arc<Probes>>,
    pub is_gone: bool,
    /// Its engine has said how the latest attempt stands.
    is_attended: bool,
}

impl State {
    pub fn is_running(&self) -> bool {
        self.progress.is_running()
    }

    /// Whether the attempt of that number may still write.
    pub fn is_in(&self, attempt: u32) -> bool {
        self.progress.attempt == attempt && self.progress.is_live()
    }
}

pub struct Workload {
    pub id: Id,
    service: Arc<Service>,
    definition: Shared<Arc<Definition>>,
    state: watch::Sender<State>,
    driver: Shared<Driver>,
    /// The last status of an attempt that it has seen.
    latest: Shared<Option<Arc<View>>>,
    is_stored: AtomicBool,
    retention_key: Shared<Option<Key>>,
    /// Held while its definition changes.
    changing: Mutex<()>,
    /// Held while its files are open between two attempts.
    pub(super) files: Arc<Mutex<()>>,
}

struct Driver {
    machine: Machine,
    /// The task of the present step.
    work: Option<AbortHandle>,
    tickets: Ticket,
    waiting: HashMap<Ticket, oneshot::Sender<Reply>>,
}

/// Whether a reply says something that the next front could not find out from the engines.
fn must_flush(request: Request, reply: &Reply) -> bool {
    reply.is_err() || matches!(request, Request::Stop(_) | Request::HoldBack)
}

impl Workload {
    fn new(service: &Arc<Service>, definition: Arc<Definition>, progress: Progress) -> Arc<Self> {
        let restart = definition.spec.restart;
        Arc::new(Self {
            id: definition.id.clone(),
            service: service.clone(),
            driver: Shared::new(Driver {
                machine: Machine::new(restart, definition.auto_remove, progress.clone()),
                work: None,
                tickets: 0,
                waiting: HashMap::new(),
            }),
            definition: Shared::new(definition),
            state: watch::Sender::new(State {
                progress,
                ..State::default()
            }),
            latest: Shared::default(),
            is_stored: AtomicBool::new(false),
            retention_key: Shared::default(),
            changing: Mutex::default(),
            files: Arc::default(),
        })
    }

    pub fn definition(&self) -> Arc<Definition> {
        self.definition.lock().clone()
    }

    pub fn state(&self) -> State {
        self.state.borrow().clone()
    }

    fn is_stored(&self) -> bool {
        self.is_stored.load(Relaxed)
    }

    /// Gives the first state in which `holds`, or else the one in which the workload is gone.
    pub async fn until(&self, holds: impl Fn(&State) -> bool) -> State {
        let mut states = self.state.subscribe();
        let found = states.wait_for(|state| state.is_gone || holds(state)).await;
        found.map(|state| state.clone()).unwrap_or_default()
    }

    /// Waits out a start that is under way, unless it takes long.
    pub async fn await_brief_start(&self) {
        let _ = timeout(BRIEF_START, self.until(|state| !state.progress.is_starting)).await;
    }

    /// The id of its latest attempt, which may have ended, or never have been launched.
    pub fn latest_attempt(&self) -> Id {
        let attempt = self.state.borrow().progress.attempt;
        self.definition().attempt_id(attempt)
    }

    /// The id of the attempt whose command runs.
    pub fn running(&self) -> Result<Id, ApiError> {
        let phase = self.state.borrow().progress.phase;
        match phase {
            Phase::Running => Ok(self.latest_attempt()),
            Phase::Restarting => Err(Code::WrongState.because(format!(
                "Container {} is restarting, wait until the container is running",
                self.id
            ))),
            Phase::Created | Phase::Exited => Err(self.not_running()),
        }
    }

    pub fn not_running(&self) -> ApiError {
        Code::WrongState.because(format!("container {} is not running", self.id))
    }

    /// Gives a command to the attempt that runs.
    pub async fn order(&self, command: impl FnOnce(Id) -> Command) -> Result<Answer, ApiError> {
        let attempt = self.running()?;
        match self
            .service
            .order(&attempt, command(attempt.clone()))
            .await?
        {
            Ordered::Answered(answer, _) => Ok(answer),
            Ordered::TooLate(_) => Err(self.not_running()),
        }
    }

    /// A stop with the workload's own grace, unless another is given.
    pub fn stop_with(&self, signal: Option<Signal>, grace: Option<Span>) -> Stop {
        let grace = grace.or(self.definition().spec.stop_grace);
        let grace = grace.map_or(Spec::DEFAULT_STOP_GRACE, |span| span.0);
        Stop { signal, grace }
    }

    /// The request takes effect at once, whether or not the reply is awaited.
    pub fn request(self: &Arc<Self>, request: Request) -> impl Future<Output = Reply> + use<> {
        let (sender, reply) = oneshot::channel();
        let starts_again = match request {
            Request::Start => !self.state.borrow().progress.is_live(),
            other => matches!(other, Request::Restart(_)),
        };
        match starts_again.then(|| self.make_lasting()) {
            Some(Err(refusal)) => drop(sender.send(Err(refusal.into()))),
            _ => {
                let mut driver = self.driver.lock();
                driver.tickets += 1;
                let ticket = driver.tickets;
                driver.waiting.insert(ticket, sender);
                drop(driver);
                self.send(Event::Request(ticket, request));
            }
        }
        if matches!(request, Request::Start) && !self.is_stored() {
            // A container that was launched with `start=false` waits in its engine.
            let service = self.service.clone();
            let id = self.id.clone();
            tokio::spawn(async move {
                service
                    .order(&id, Command::Start { id: id.clone() })
                    .await
                    .map(drop)
            });
        }
        let workload = self.clone();
        async move {
            let reply = reply.await.unwrap_or(Err(Trouble::IsRemoving));
            if must_flush(request, &reply) {
                // A stop works on a full disk too.
                let _ = workload.flush().await;
            }
            match (request, &reply) {
                (Request::Stop(_), Ok(Done::Changed)) => workload.notice("stop"),
                (Request::Restart(_), Ok(_)) => workload.notice("restart"),
                _ => {}
            }
            reply
        }
    }

    /// Sends a signal. One that is meant to end the container also puts its restart policy to rest.
    pub async fn kill(self: &Arc<Self>, signal: Signal) -> Result<(), Trouble> {
        self.await_brief_start().await;
        let progress = self.state().progress;
        if progress.is_starting {
            return self.request(Request::Stop(Stop::KILL)).await.map(drop);
        }
        if !progress.is_running() {
            return Err(self.not_running().into());
        }
        let stop_signal = self.definition().spec.stop_signal;
        if signal == Signal::KILL || stop_signal.is_none_or(|own| own == signal) {
            self.request(Request::HoldBack).await?;
            if !self.state().is_running() {
                return Ok(());
            }
        }
        self.notice_with("kill", vec![("signal", signal.number().to_string())]);
        self.order(|id| Command::Kill { id, signal }).await?;
        Ok(())
    }

    pub async fn remove(self: &Arc<Self>, force: bool, with_volumes: bool) -> Result<(), Trouble> {
        if !force {
            self.await_brief_start().await;
        }
        let request = Request::Remove {
            force,
            with_volumes,
        };
        self.request(request).await.map(drop)
    }

    /// Returns when its progress so far survives the death of the front.
    pub async fn flush(&self) -> Result<(), ApiError> {
        match self.is_stored() {
            true => self.service.store.flush().await,
            false => Ok(()),
        }
    }

    fn send(self: &Arc<Self>, event: Event) {
        let actions = self.driver.lock().machine.handle(event, Timestamp::now());
        self.carry_out(actions);
    }

    fn resume(self: &Arc<Self>) {
        let actions = self.driver.lock().machine.resume();
        self.carry_out(actions);
    }

    fn carry_out(self: &Arc<Self>, actions: Vec<Action>) {
        let driver = self.driver.lock();
        let progress = driver.machine.progress().clone();
        self.state.send_modify(|state| {
            state.progress = progress.clone();
            state.ends = driver.machine.ends();
            state.is_gone = driver.machine.step() == Step::Gone;
        });
        drop(driver);
        for action in actions {
            match action {
                Action::Record if self.is_stored() => {
                    let entry = Entry::Progressed(self.id.clone(), progress.clone());
                    self.service.store.note(entry);
                }
                Action::Record => {}
                Action::Announce(change) => self.announce(change),
                Action::Answer(ticket, reply) => {
                    if let Some(waiter) = self.driver.lock().waiting.remove(&ticket) {
                        let _ = waiter.send(reply);
                    }
                }
                Action::Begin(step) => self.begin(step),
            }
        }
    }

    fn begin(self: &Arc<Self>, step: Step) {
        let has_work = !matches!(step, Step::Rest | Step::Gone);
        let work = has_work.then(|| Box::pin(self.clone().work(step)));
        let task = work.map(|work| tokio::spawn(work).abort_handle());
        if let Some(earlier) = std::mem::replace(&mut self.driver.lock().work, task) {
            earlier.abort();
        }
        self.update_retention();
    }

    async fn work(self: Arc<Self>, step: Step) {
        let working = async {
            match step {
                Step::Prepare => Event::Prepared(self.prepare().await),
                Step::Start => self.start_attempt().await,
                Step::Run => self.attend_attempt().await,
                Step::Stop(stop) => self.stop_attempt(stop).await,
                Step::Remove => Event::Removed(self.remove_all().await),
                Step::Backoff(_) | Step::RetryRemoval | Step::Rest | Step::Gone => pending().await,
            }
        };
        let event = match step.deadline() {
            Some(deadline) => timeout(deadline, working).await.unwrap_or(Event::Deadline),
            None => working.await,
        };
        self.send(event);
    }

    /// Retention applies to a workload only while it is over.
    fn update_retention(&self) {
        let definition = self.definition();
        let progress = self.state().progress;
        let is_over = progress.is_over() && !progress.is_removing;
        let finished = progress.finished.unwrap_or(definition.created);
        let key = (is_over && self.is_stored() && !definition.spec.keep)
            .then(|| Key::new(finished, self.id.clone()));
        let earlier = std::mem::replace(&mut *self.retention_key.lock(), key.clone());
        self.service.retention.forget(earlier);
        self.service.retention.add_all(key);
    }

    pub(super) fn is_retained_as(&self, key: &Key) -> bool {
        self.retention_key.lock().as_ref() == Some(key)
    }
}
