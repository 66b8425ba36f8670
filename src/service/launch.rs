//! A launch, which may be repeated under its id any number of times and starts at most once.

use std::{
    sync::{Arc, atomic::Ordering::Relaxed},
    time::Duration,
};

use tokio::{sync::oneshot, time::timeout};

use super::{
    ANSWER_DEADLINE, ApiError, Code, Phase, RECOVERY_TIMEOUT, Service,
    admission::Permit,
    find::{Found, Place},
    fleet::Engine,
    index::Watch,
    view::View,
};
use crate::{
    engine::{
        Client,
        protocol::{Command, Reason, Reply},
    },
    spec::{Id, Network, Spec, State},
};

/// Each follows a refusal that another engine may not repeat, or a death of one.
const ATTEMPTS: usize = 8;
/// How long a recorded launch keeps its slot if it has not started by then.
const HOLD: Duration = Duration::from_secs(1);
/// The same for one that depends on something outside sortie, and may hang there.
const SHORT_HOLD: Duration = Duration::from_millis(20);

pub struct Launched {
    /// False if the id was on record with the same spec.
    pub created: bool,
    pub found: Found,
}

enum Sent {
    Recorded(Found),
    /// Nothing was recorded by this attempt, and another is worth making.
    Again,
}

/// How far a launch goes, and what its client waits for.
#[derive(Clone, Copy)]
pub struct Mode {
    /// Otherwise the container stops in the state `created`.
    pub starts: bool,
    /// The client is not answered before this state, so earlier news need not hurry.
    pub awaits: Option<State>,
}

impl Mode {
    pub fn start(awaits: Option<State>) -> Self {
        Self {
            starts: true,
            awaits,
        }
    }
}

impl Service {
    pub async fn launch(
        self: &Arc<Self>,
        mut spec: Spec,
        mode: Mode,
    ) -> Result<Launched, ApiError> {
        spec.validate()?;
        spec.require_no_policy()?;
        let id = spec.id.get_or_insert_with(Id::generate).clone();
        let spec = Arc::new(spec);
        self.reached(Phase::Serving).await;
        for _ in 0..ATTEMPTS {
            // A new id is the common case, so the directory is asked only after a refusal.
            let is_known = self.index.lock().contains(&id);
            let sent = match is_known {
                true => Ok(Sent::Again),
                false => self.send(&id, &spec, mode).await,
            };
            let refusal = match sent {
                Ok(Sent::Recorded(found)) => {
                    let created = true;
                    return Ok(Launched { created, found });
                }
                Ok(Sent::Again) => None,
                Err(refusal) => Some(refusal),
            };
            match (self.look(&id).await?, refusal) {
                (Some(found), _) => {
                    check_same(&id, found.view.record().first_spec(), &spec)?;
                    let created = false;
                    return Ok(Launched { created, found });
                }
                (None, Some(refusal)) => return Err(refusal),
                (None, None) => {}
            }
        }
        Err(self.fleet.none_serving())
    }

    async fn send(
        self: &Arc<Self>,
        id: &Id,
        spec: &Arc<Spec>,
        mode: Mode,
    ) -> Result<Sent, ApiError> {
        self.fleet.check_open()?;
        self.check_blobs(spec.blobs())?;
        let slot = self.admission.enter().await?;
        let (engine, client) = match spec.engine_mate() {
            Some(parent) => self.engine_of_parent(parent).await?,
            None => self.fleet.choose().await?,
        };
        self.check_room(1)?;
        let Some(mut watch) = self.index.lock().hold(id, Some(&engine)) else {
            return Ok(Sent::Again);
        };
        let (answer, answered) = oneshot::channel();
        let flight = Flight {
            service: self.clone(),
            engine: engine.clone(),
            id: id.clone(),
            watch: watch.clone(),
            _slot: slot,
        };
        // A task of its own, because the client may go away and the engine still has the launch.
        tokio::spawn(flight.begin(&client, spec, mode, answer));
        let answered = timeout(ANSWER_DEADLINE, answered).await;
        let reply = answered.map_err(|_| engine.silent())?;
        let refusal = reply.ok().and_then(Result::err);
        let reason = refusal.as_ref().map(|refusal| refusal.reason);
        match (refusal, reason) {
            (_, Some(Reason::IdTaken)) => return Ok(Sent::Again),
            (_, Some(Reason::EngineFull)) if spec.engine_mate().is_none() => {
                self.fleet.change(&engine, |link| link.full = true);
                return Ok(Sent::Again);
            }
            (_, Some(Reason::Disconnected)) | (None, _) => {}
            (Some(refusal), _) => return Err(refusal.into()),
        }
        // After a death, the successor's hello either brings the container or ends the hold.
        let view = match timeout(RECOVERY_TIMEOUT, watch.wait_for(Option::is_some)).await {
            Ok(view) => view.ok().and_then(|view| view.clone()),
            Err(_) => return Err(engine.unavailable()),
        };
        let Some(view) = view else {
            return Ok(Sent::Again);
        };
        if reason.is_some() {
            check_same(id, view.record().first_spec(), spec)?;
        }
        let place = Place::Live(engine, watch);
        Ok(Sent::Recorded(Found { view, place }))
    }

    /// A pod lives in one engine.
    async fn engine_of_parent(&self, parent: &Id) -> Result<(Arc<Engine>, Client), ApiError> {
        let reason = match self.look(parent).await?.map(|found| found.place) {
            Some(Place::Live(engine, _)) => match self.fleet.reach(&engine).await? {
                Some(client) => return Ok((engine, client)),
                None => "has finished",
            },
            Some(Place::Finished) => "has finished",
            Some(Place::Foreground) => "belongs to a `sortie run` or `sortie batch`",
            None => "does not exist",
        };
        Err(Code::ParentNotRunning.because(format!("parent {parent} {reason}")))
    }

    /// For so many more containers.
    pub fn check_room(&self, more: usize) -> Result<(), ApiError> {
        let live = || {
            self.fleet
                .engines()
                .iter()
                .map(|it| it.load())
                .sum::<usize>()
        };
        match self.config.max_containers {
            Some(most) if most.get() < live() + more => Err(Code::HostFull.because(format!(
                "{most} containers are live; wait for one to finish, or raise --max-containers"
            ))),
            _ => Ok(()),
        }
    }
}

/// A launch from when it is sent until it no longer keeps its engine busy.
struct Flight {
    service: Arc<Service>,
    engine: Arc<Engine>,
    id: Id,
    watch: Watch,
    _slot: Permit,
}

impl Flight {
    /// Sends the launch now, and returns what sees it through.
    fn begin(
        mut self,
        client: &Client,
        spec: &Arc<Spec>,
        mode: Mode,
        answer: oneshot::Sender<Reply>,
    ) -> impl Future<Output = ()> + use<> {
        let hold = if may_hang(spec) { SHORT_HOLD } else { HOLD };
        self.engine.starting.fetch_add(1, Relaxed);
        self.service.fleet.container_sent(&self.engine);
        let (id, spec) = (self.id.clone(), spec.clone());
        let command = if mode.starts {
            Command::Launch { id, spec }
        } else {
            Command::Create { id, spec }
        };
        let reply = client.call_awaiting(command, mode.awaits);
        async move {
            let reply = reply.await;
            let refused = reply.as_ref().err().map(|refusal| refusal.reason);
            if refused.is_some_and(|reason| reason != Reason::Disconnected) {
                self.service.index.lock().release(&self.id, &self.watch);
            }
            let _ = answer.send(reply);
            if refused.is_none() {
                let _ = timeout(hold, self.watch.wait_for(is_off_the_engine)).await;
            }
            self.engine.starting.fetch_sub(1, Relaxed);
            drop(self);
        }
    }
}

fn may_hang(spec: &Spec) -> bool {
    let is_cni = matches!(spec.network, Network::Cni(_));
    is_cni || spec.image.is_some() || spec.engine_mate().is_some() || !spec.fetch.is_empty()
}

fn is_off_the_engine(view: &Option<Arc<View>>) -> bool {
    let outline = view.as_ref().map(|view| view.outline());
    outline.is_some_and(|outline| outline.state >= State::Created || outline.is_blocked)
}

/// For a launch of `spec` under an id that is on record with the spec `known`.
pub fn check_same(id: &Id, known: &Spec, spec: &Spec) -> Result<(), ApiError> {
    match known.first_difference(spec) {
        None => Ok(()),
        Some(name) => Err(Code::SpecConflict.because(format!(
            "{id} exists with another spec (`{name}` differs); remove it or choose another id"
        ))),
    }
}
