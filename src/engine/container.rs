//! One live container: its machine, its resources, and the carrying out of the machine's actions.

use std::{
    cell::{Cell, Ref, RefCell},
    fs::File,
    io,
    rc::Rc,
    sync::Arc,
    time::Duration,
};

use rustix::time::{ClockId, clock_gettime};
use tokio::sync::{Mutex, MutexGuard, Notify};

use super::{Engine, format::Entry, pods::Family};
use crate::{
    journal::Record,
    launch::{Acquired, EXIT_FILE, Observer, Resources, Route},
    lifecycle::{Action, Actions, Event, Fact, Fate, Machine, Now, Step},
    spawn::Abort,
    spec::{Failure, Id, Spec, Stage},
};

pub struct Container {
    id: Id,
    machine: RefCell<Machine>,
    resources: Rc<Resources>,
    family: Family,
    keeps: Keeps,
    /// From when the journal has it.
    result: RefCell<Option<Box<Record>>>,
    abort: Abort,
    task: Task,
}

/// What is written down of a container.
#[derive(Clone, Copy, PartialEq)]
pub enum Keeps {
    Result,
    /// It is in the journal only for as long as it lives.
    Ephemeral,
    /// A run that has nothing which the next engine would not remove as a stray. Its folder is in
    /// its engine's directory.
    Nothing,
}

/// How the container's task and those who wait for it hear from the machine.
#[derive(Default)]
struct Task {
    /// The step whose work it is to begin.
    begun: Cell<Option<Step>>,
    wake: Notify,
    /// What the present step waits for, if it knows better than the machine.
    detail: RefCell<Option<String>>,
    /// Wakes all who wait for a step, or for it to settle.
    moved: Notify,
    /// Held by a command that changes it.
    changing: Mutex<()>,
}

pub fn now() -> Now {
    let clock = clock_gettime(ClockId::Monotonic);
    Now {
        wall: crate::spec::Timestamp::now(),
        clock: Duration::new(clock.tv_sec as u64, clock.tv_nsec as u32),
    }
}

pub fn unrecorded(stage: Stage, error: io::Error) -> Failure {
    Failure::io(stage, "cannot write to the journal", error)
}

impl Container {
    pub fn new(engine: &Engine, machine: Machine, route: Route, is_ephemeral: bool) -> Rc<Self> {
        let folder = engine.home.directory().container(&machine.status().id);
        let keeps = if is_ephemeral {
            Keeps::Ephemeral
        } else {
            Keeps::Result
        };
        Self::in_folder(folder, machine, route, keeps)
    }

    pub fn in_folder(
        folder: std::path::PathBuf,
        machine: Machine,
        route: Route,
        keeps: Keeps,
    ) -> Rc<Self> {
        let id = machine.status().id.clone();
        let spec = machine.status().spec.clone();
        Rc::new(Self {
            resources: Resources::new(id.clone(), folder, spec, route).into(),
            id,
            machine: machine.into(),
            family: Family::default(),
            keeps,
            result: RefCell::default(),
            abort: Abort::default(),
            task: Task::default(),
        })
    }

    pub fn id(&self) -> &Id {
        &self.id
    }

    /// It changes only through [`send`](Self::send).
    pub fn machine(&self) -> Ref<'_, Machine> {
        self.machine.borrow()
    }

    pub fn resources(&self) -> &Rc<Resources> {
        &self.resources
    }

    pub fn family(&self) -> &Family {
        &self.family
    }

    pub fn abort(&self) -> &Abort {
        &self.abort
    }

    pub fn is_ephemeral(&self) -> bool {
        self.keeps != Keeps::Result
    }

    pub fn keeps(&self) -> Keeps {
        self.keeps
    }

    /// Whether it belongs to a run, of which no front knows but the one that has asked for it.
    pub fn is_run(&self, engine: &Engine) -> bool {
        self.is_ephemeral() && engine.serves()
    }

    pub fn spec(&self) -> Arc<Spec> {
        self.machine().status().spec.clone()
    }

    pub fn step(&self) -> Step {
        self.machine().step()
    }

    pub fn is_settled(&self) -> bool {
        self.machine().is_settled()
    }

    pub async fn until(&self, holds: impl Fn(&Self) -> bool) {
        while !holds(self) {
            self.task.moved.notified().await;
        }
    }

    /// For its task: the step that it has yet to begin.
    pub fn take_step(&self) -> Option<Step> {
        self.task.begun.take()
    }

    /// For its task: the machine has handled an event.
    pub async fn woken(&self) {
        self.task.wake.notified().await
    }

    /// Keeps other commands from changing it meanwhile.
    pub async fn alone(&self) -> MutexGuard<'_, ()> {
        self.task.changing.lock().await
    }

    pub fn record(&self, engine: &Engine) -> Record {
        let machine = self.machine();
        Record {
            status: machine.snapshot(now(), self.task.detail.borrow().as_deref()),
            submitted: machine.submitted().cloned(),
            served: engine.serves(),
        }
    }

    pub fn publish(&self, engine: &Engine) {
        if !self.is_run(engine) {
            (engine.on_change)(self.record(engine));
        }
    }

    /// Writes its result to the journal, and returns that.
    pub fn save_result(&self, engine: &Engine) -> io::Result<Record> {
        let status = self.machine.borrow_mut().result(now());
        let submitted = self.machine().submitted().cloned();
        let record = Record {
            status,
            submitted,
            served: engine.serves(),
        };
        let entry = || Entry::Finished(record.clone().into());
        (engine.journal.append([entry()]))
            .or_else(|_| engine.journal.append_from_reserve(entry()))?;
        self.result.replace(Some(record.clone().into()));
        Ok(record)
    }

    /// All that a new journal has to say about it.
    pub fn entries(&self, engine: &Engine) -> Vec<Entry> {
        match self.result.borrow().clone() {
            _ if self.keeps == Keeps::Nothing => Vec::new(),
            Some(result) => vec![Entry::Finished(result)],
            None => self
                .first_entries()
                .into_iter()
                .chain(self.process_entries(engine))
                .collect(),
        }
    }

    pub fn first_entries(&self) -> [Entry; 2] {
        let id = self.id.clone();
        let submitted = self.machine().submitted().cloned();
        [
            Entry::Spec {
                id,
                spec: self.spec(),
                submitted,
            },
            self.state_entry(),
        ]
    }

    fn state_entry(&self) -> Entry {
        Entry::state(
            &self.machine(),
            self.resources.inventory(),
            self.is_ephemeral(),
        )
    }

    fn process_entries(&self, engine: &Engine) -> impl Iterator<Item = Entry> + use<> {
        let process = self.resources.process();
        process
            .map(|process| engine.journal.process(&self.id, &process))
            .into_iter()
            .flatten()
    }

    fn save(&self, engine: &Engine) -> io::Result<()> {
        if self.keeps == Keeps::Nothing {
            return Ok(());
        }
        let process = (self.step() == Step::Spawn).then(|| self.process_entries(engine));
        engine
            .journal
            .append(process.into_iter().flatten().chain([self.state_entry()]))
    }

    /// For a change that is made in any case. The error still says that the disk is full.
    pub fn save_anyhow(&self, engine: &Engine) -> io::Result<()> {
        self.save(engine).inspect_err(|_| {
            if engine
                .journal
                .append_from_reserve(self.state_entry())
                .is_err()
            {
                self.bar_a_start();
            }
        })
    }

    /// For an end that the journal has no room for. A recovery starts no container that has an exit
    /// status file, and an empty file needs no block.
    fn bar_a_start(&self) {
        if self.step() > Step::Kill {
            let _ = File::options()
                .append(true)
                .create(true)
                .open(self.resources.folder().join(EXIT_FILE));
        }
    }

    pub fn send(&self, engine: &Engine, event: Event) {
        let _ = self.try_send(engine, event);
    }

    /// The event has its effect in any case. The error says that the disk had no room for its record.
    pub fn try_send(&self, engine: &Engine, event: Event) -> io::Result<()> {
        let actions = self.machine.borrow_mut().handle(event, now());
        self.carry_out(engine, actions)
    }

    pub fn observe(&self, engine: &Engine, fact: Fact) {
        self.send(engine, Event::Observed(fact));
    }

    /// For a recovery that has found the command of an interrupted spawn to have begun.
    pub fn note_start(&self, pid: i32, began: crate::spec::Timestamp) {
        let now = now();
        self.machine
            .borrow_mut()
            .note_start(pid, now.wall.since(began), now);
    }

    /// Has its machine go on from what a recovery has `found`.
    pub fn resume(&self, engine: &Engine, found: Fate) {
        let actions = self.machine.borrow_mut().resume(found, now());
        let _ = self.carry_out(engine, actions);
    }

    pub fn carry_out(&self, engine: &Engine, actions: Actions) -> io::Result<()> {
        let mut saved = Ok(());
        let is_quiet = actions.is_empty();
        for action in actions {
            match action {
                Action::Record => saved = self.save_anyhow(engine),
                Action::Begin(step) => {
                    // Any other step may go unrecorded: a recovery repeats it, and no harm is done.
                    if step == Step::Spawn
                        && let Err(error) = saved
                    {
                        return self
                            .try_send(engine, Event::Failed(unrecorded(Stage::Starting, error)));
                    }
                    self.task.detail.take();
                    self.task.begun.set(Some(step));
                }
                Action::WithdrawSpawn => self.abort.withdraw(),
                Action::AbortSpawn => self.abort.abort(),
                Action::Publish => self.publish(engine),
            }
        }
        self.task.wake.notify_one();
        if !is_quiet {
            self.task.moved.notify_waiters();
        }
        if self.is_settled() {
            engine.settling.notify_waiters();
        }
        saved
    }
}

/// A container, to the steps of its launch.
pub struct Owner<'a>(pub &'a Engine, pub &'a Container);

impl Observer for Owner<'_> {
    fn blocked_on(&self, what: &str) {
        let Self(engine, container) = self;
        container.task.detail.replace(Some(what.into()));
        if container.machine().is_slow() {
            container.publish(engine);
        }
    }

    fn acquired(&self, what: Acquired) {
        let fact = match what {
            Acquired::Sandbox(path) => Fact::Sandbox(Some(path)),
            Acquired::Recycled(what) => Fact::Recycled(what),
            Acquired::Addresses(addresses) => Fact::Addresses(addresses),
            Acquired::Published(ports) => Fact::Published(ports),
        };
        self.1.observe(self.0, fact);
    }

    fn pace(&self) -> Duration {
        self.0.journal.pace()
    }

    async fn record(&self) -> Result<(), Failure> {
        let Self(engine, container) = self;
        let failure = |error| unrecorded(container.step().stage(), error);
        container.save(engine).map_err(failure)?;
        engine.journal.sync().await.map_err(failure)
    }
}
