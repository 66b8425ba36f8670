//! The engines as the front knows them, and the choice of one for a launch.

use std::{
    collections::BTreeMap,
    sync::{
        Arc,
        atomic::{AtomicBool, AtomicUsize, Ordering::Relaxed},
    },
    time::Duration,
};

use tokio::{sync::Notify, time::timeout};

use super::{ApiError, Code, Permit, RECOVERY_TIMEOUT, Shared, heartbeat::Pulse};
use crate::{
    engine::{Client, Expiry, protocol::Command},
    journal::EngineName,
    spec::Span,
};

/// Attempts after which an engine that was found, and cannot be reached, is made up for.
pub const GIVE_UP_AFTER: u32 = 3;
/// When every engine has this percentage of its capacity, another one starts.
const NEARLY_FULL: usize = 90;
/// How often a launch or a run is sent. Each attempt follows a refusal that another engine may not
/// repeat, or an engine's death or silence.
const ATTEMPTS: u32 = 8;
const FIRST_EXPIRY: Duration = Duration::from_secs(2);

/// For each attempt to send a launch or a run, how long an engine has to begin it. The time grows,
/// so that a host on which every engine is late still gets its work done.
pub fn attempts() -> impl Iterator<Item = Duration> {
    (1..=ATTEMPTS).map(|attempt| FIRST_EXPIRY * attempt)
}

/// An engine directory, whichever process holds it at the moment.
pub struct Engine {
    pub name: EngineName,
    /// Left by an earlier front, so what it holds is unknown until it answers.
    inherited: bool,
    pub link: Shared<Link>,
    /// Live containers, and launches on their way.
    load: AtomicUsize,
    /// Launches and runs that hold a slot of the admission.
    starting: AtomicUsize,
    /// It has sent a change since the heartbeat last looked, which spares it a ping.
    pub has_reported: AtomicBool,
    /// For the next runs.
    pub idle_connections: Shared<Vec<super::run::Connection>>,
}

#[derive(Default)]
pub struct Link {
    /// Set while the index agrees with a live process.
    pub client: Option<Client>,
    /// Of the last process that answered.
    pub process: Option<Process>,
    pub pulse: Pulse,
    pub retiring: bool,
    /// It refused a launch for lack of room, and no container of it has finished since.
    pub full: bool,
    /// Attempts to reach or start it that failed in a row, and the reason of the last.
    pub failures: u32,
    pub error: Option<String>,
    /// Its directory is gone, or a shutdown has ended it.
    pub ended: bool,
}

pub struct Process {
    pub pid: i32,
    pub version: String,
    pub capacity: usize,
    pub warnings: Vec<String>,
}

impl Engine {
    pub fn load(&self) -> usize {
        self.load.load(Relaxed)
    }

    /// Whether some process has served as this engine.
    pub fn has_run(&self) -> bool {
        self.inherited || self.link.lock().process.is_some()
    }

    pub fn client(&self) -> Option<Client> {
        self.link.lock().client.clone()
    }

    pub fn pulse(&self) -> Pulse {
        self.link.lock().pulse
    }

    /// Whether its load has reached `percent` of its capacity.
    fn is_filled(&self, percent: usize) -> bool {
        let link = self.link.lock();
        let filled =
            |process: &Process| self.load() * 100 >= process.capacity.saturating_mul(percent);
        link.full || link.process.as_ref().is_some_and(filled)
    }

    fn is_accepting(&self) -> bool {
        let link = self.link.lock();
        link.client.is_some() && !link.retiring && link.pulse == Pulse::Answering
    }

    /// It takes launches, or is expected to soon.
    fn counts(&self) -> bool {
        let link = self.link.lock();
        let hopeless = self.inherited && link.failures >= GIVE_UP_AFTER;
        !link.retiring && !hopeless
    }

    /// It may have containers, and cannot be asked about them.
    fn is_recovering(&self) -> bool {
        let link = self.link.lock();
        let unheard = self.inherited && link.process.is_none();
        link.client.is_none() && (unheard || self.load() > 0)
    }

    pub fn retire(&self) {
        let mut link = self.link.lock();
        link.retiring = true;
        if let Some(client) = &link.client {
            drop(client.call(Command::Retire));
        }
    }

    /// For a request that the engine has not answered.
    pub fn silent(&self) -> ApiError {
        let pid = self.link.lock().process.as_ref().map(|process| process.pid);
        Code::Recovering.because(format!(
            "engine {} does not answer, and may still act on what it was sent (continue or kill \
             process {})",
            self.name,
            pid.unwrap_or_default()
        ))
    }

    pub fn unavailable(&self) -> ApiError {
        if self.pulse() != Pulse::Answering {
            return self.silent();
        }
        let error = self.link.lock().error.clone();
        let reason = error.map_or_else(|| "try again".into(), |error| format!("so far: {error}"));
        Code::Recovering.because(format!("engine {} is recovering; {reason}", self.name))
    }
}

/// One container's share of an engine's load.
pub struct LoadShare(Arc<Engine>);

impl LoadShare {
    pub fn new(engine: &Arc<Engine>) -> Self {
        engine.load.fetch_add(1, Relaxed);
        Self(engine.clone())
    }

    pub fn engine(&self) -> &Arc<Engine> {
        &self.0
    }
}

impl Drop for LoadShare {
    fn drop(&mut self) {
        self.0.load.fetch_sub(1, Relaxed);
    }
}

/// A slot of the admission, for as long as a launch or a run keeps an engine busy with its start.
pub struct Starting {
    engine: Arc<Engine>,
    _slot: Permit,
}

impl Starting {
    pub fn new(engine: &Arc<Engine>, slot: Permit) -> Self {
        engine.starting.fetch_add(1, Relaxed);
        Self {
            engine: engine.clone(),
            _slot: slot,
        }
    }
}

impl Drop for Starting {
    fn drop(&mut self) {
        self.engine.starting.fetch_sub(1, Relaxed);
    }
}

pub struct Fleet {
    wanted: usize,
    engines: Shared<BTreeMap<EngineName, Arc<Engine>>>,
    /// Set for good by a shutdown.
    shutdown: Shared<Option<Command>>,
    /// Why the shutdown left an engine behind.
    pub abandoned: Shared<Option<String>>,
    changed: Notify,
}

/// What the fleet needs to have the right size.
pub enum Resize {
    Grow,
    Retire(Arc<Engine>),
}

impl Fleet {
    pub fn new(wanted: usize) -> Self {
        Self {
            wanted,
            engines: Shared::default(),
            shutdown: Shared::default(),
            abandoned: Shared::default(),
            changed: Notify::new(),
        }
    }

    pub fn engines(&self) -> Vec<Arc<Engine>> {
        self.engines.lock().values().cloned().collect()
    }

    pub fn len(&self) -> usize {
        self.engines.lock().len()
    }

    pub fn add(&self, name: EngineName, inherited: bool) -> Arc<Engine> {
        let engine = Arc::new(Engine {
            name: name.clone(),
            inherited,
            link: Shared::default(),
            load: AtomicUsize::new(0),
            starting: AtomicUsize::new(0),
            has_reported: AtomicBool::new(false),
            idle_connections: Shared::default(),
        });
        self.engines.lock().insert(name, engine.clone());
        engine
    }

    pub fn remove(&self, engine: &Engine) {
        self.engines.lock().remove(&engine.name);
        self.change(engine, |link| link.ended = true);
    }

    /// Changes an engine's link, and wakes those who wait for the fleet.
    pub fn change(&self, engine: &Engine, change: impl FnOnce(&mut Link)) {
        change(&mut engine.link.lock());
        self.changed.notify_waiters();
    }

    /// Waits until `check`, which looks at the fleet, gives something.
    pub async fn until<T>(&self, mut check: impl FnMut() -> Option<T>) -> T {
        loop {
            let changed = self.changed.notified();
            if let Some(found) = check() {
                return found;
            }
            changed.await;
        }
    }

    /// Waits until what `engine` was sent with `expiry` is better off with another engine.
    pub async fn until_overdue(&self, engine: &Engine, expiry: Expiry) {
        let can_move = || engine.pulse() >= Pulse::Silent && self.is_serving();
        self.until(|| can_move().then_some(())).await;
        expiry.passed().await;
    }

    pub async fn until_hung(&self, engine: &Engine) {
        self.until(|| (engine.pulse() == Pulse::Hung).then_some(()))
            .await;
    }

    pub fn container_sent(&self, engine: &Engine) {
        if engine.is_filled(NEARLY_FULL) {
            self.changed.notify_waiters();
        }
    }

    pub fn container_finished(&self, engine: &Engine) {
        let surplus = engine.load() == 0 && self.len() > self.wanted;
        if surplus || engine.link.lock().full {
            self.change(engine, |link| link.full = false);
        }
    }

    pub fn recovering(&self) -> Option<Arc<Engine>> {
        let engines = self.engines.lock();
        engines
            .values()
            .find(|engine| engine.is_recovering())
            .cloned()
    }

    pub fn silent(&self) -> Vec<Arc<Engine>> {
        let mut engines = self.engines();
        engines.retain(|engine| engine.pulse() >= Pulse::Silent);
        engines
    }

    /// An engine that may have containers, and is recovering or does not answer.
    pub fn unavailable(&self) -> Option<Arc<Engine>> {
        self.recovering().or_else(|| self.silent().pop())
    }

    /// Lets new engines make up for those that were found and have not answered yet.
    pub fn give_up_on_the_silent(&self) {
        for engine in self
            .engines()
            .iter()
            .filter(|engine| engine.is_recovering())
        {
            self.change(engine, |link| {
                link.failures = link.failures.max(GIVE_UP_AFTER);
                link.error.get_or_insert("it does not answer".into());
            });
        }
    }

    pub fn is_serving(&self) -> bool {
        self.engines
            .lock()
            .values()
            .any(|engine| engine.is_accepting())
    }

    /// Waits until every live container is known.
    pub async fn recovered(&self) -> Result<(), ApiError> {
        let recovered = self.until(|| self.recovering().is_none().then_some(()));
        let _ = timeout(RECOVERY_TIMEOUT, recovered).await;
        self.recovering()
            .map_or(Ok(()), |engine| Err(engine.unavailable()))
    }

    /// Waits until `engine` can be asked. `None` if it has ended for good.
    pub async fn reach(&self, engine: &Engine) -> Result<Option<Client>, ApiError> {
        let reached = self.until(|| {
            let link = engine.link.lock();
            let answers = link.client.is_some() && link.pulse == Pulse::Answering;
            (link.ended || answers).then(|| link.client.clone())
        });
        (timeout(RECOVERY_TIMEOUT, reached).await).map_err(|_| engine.unavailable())
    }

    /// Waits for an engine with room, and takes the one with the least to do.
    pub async fn choose(&self) -> Result<(Arc<Engine>, Client), ApiError> {
        let chosen = self.until(|| match self.check_open() {
            Ok(()) => self.least_busy().map(Ok),
            Err(error) => Some(Err(error)),
        });
        let chosen = timeout(RECOVERY_TIMEOUT, chosen).await;
        chosen.unwrap_or_else(|_| Err(self.none_serving()))
    }

    fn least_busy(&self) -> Option<(Arc<Engine>, Client)> {
        let engines = self.engines.lock();
        let open =
            (engines.values()).filter(|engine| engine.is_accepting() && !engine.is_filled(100));
        let engine = open.min_by_key(|engine| (engine.starting.load(Relaxed), engine.load()));
        engine.and_then(|engine| Some((engine.clone(), engine.client()?)))
    }

    pub fn none_serving(&self) -> ApiError {
        let failed = |engine: &Arc<Engine>| engine.link.lock().error.clone();
        let reason = self.engines.lock().values().find_map(failed);
        let reason = reason.or_else(|| Some(self.silent().first()?.silent().message));
        let reason = reason.unwrap_or_else(|| "try again".into());
        Code::Recovering.because(format!("no engine can take a launch: {reason}"))
    }

    pub fn resize(&self) -> Option<Resize> {
        let engines = self.engines.lock();
        let counted = || engines.values().filter(|engine| engine.counts());
        let with_pulse = |pulse| counted().filter(move |engine| engine.pulse() == pulse);
        // Whatever hangs every engine would hang the new ones too, so the fleet doubles at most.
        let usable = counted().count() - with_pulse(Pulse::Hung).count().min(self.wanted);
        // An empty engine without room would be followed by another like it.
        let is_crowded = |engine: &Arc<Engine>| engine.is_filled(NEARLY_FULL) && engine.load() > 0;
        let answering = || with_pulse(Pulse::Answering);
        if usable < self.wanted || (answering().next().is_some() && answering().all(is_crowded)) {
            return Some(Resize::Grow);
        }
        let roomy = || counted().filter(|engine| engine.is_accepting() && !engine.is_filled(50));
        let surplus = usable > self.wanted && roomy().count() > 1;
        let idle = roomy().find(|engine| surplus && engine.load() == 0);
        idle.cloned().map(Resize::Retire)
    }

    pub fn check_open(&self) -> Result<(), ApiError> {
        match self.shutdown() {
            Some(_) => Err(Code::ShuttingDown.because("the server is shutting down")),
            None => Ok(()),
        }
    }

    /// What every engine is told once a shutdown has begun.
    pub fn shutdown(&self) -> Option<Command> {
        self.shutdown.lock().clone()
    }

    pub fn shut_down(&self, grace: Option<Span>) {
        let command = Command::Shutdown { grace };
        for client in self.engines().iter().filter_map(|engine| engine.client()) {
            drop(client.call(command.clone()));
        }
        *self.shutdown.lock() = Some(command);
        self.changed.notify_waiters();
    }

    pub fn has_ended(&self) -> bool {
        self.shutdown().is_some() && self.engines.lock().is_empty()
    }
}
