//! One live container: its machine, what it holds, and the carrying out of the machine's actions.

use std::{
    cell::{Cell, OnceCell, RefCell},
    fs::File,
    io,
    os::fd::OwnedFd,
    path::PathBuf,
    rc::{Rc, Weak},
    sync::Arc,
    time::Duration,
};

use rustix::time::{ClockId, clock_gettime};
use tokio::sync::{Mutex, Notify, oneshot};

use super::{
    Engine,
    ledger::{Entry, Holdings, State},
    provision::Draft,
};
use crate::{
    cgroup::Cgroup,
    journal::Record,
    lifecycle::{Action, Actions, Event, Machine, Now, Step},
    network::{Netns, Watch},
    output::Capture,
    spawn::{Abort, Child},
    spec::{
        Failure, Id, Spec, Stage, Timestamp,
        blueprint::{Process, TerminalSize},
    },
};

/// In a container's folder: the init's note.
pub const NOTE: &str = "exit";

/// The caller of a foreground container.
pub struct Attached {
    /// Used unless the spec has its own.
    pub stdin: Option<OwnedFd>,
    pub stdout: OwnedFd,
    pub stderr: OwnedFd,
    /// For a spec with `tty`.
    pub terminal: Option<AttachedTerminal>,
}

pub struct AttachedTerminal {
    pub size: TerminalSize,
    /// Gets a copy of the master, to change its size. The engine does the reading and typing.
    pub master: oneshot::Sender<OwnedFd>,
}

/// A resource that async steps borrow.
pub struct Held<T>(RefCell<Option<Rc<T>>>);

impl<T> Default for Held<T> {
    fn default() -> Self {
        Self(RefCell::new(None))
    }
}

impl<T> Held<T> {
    pub fn get(&self) -> Option<Rc<T>> {
        self.0.borrow().clone()
    }

    pub fn set(&self, value: T) -> Rc<T> {
        self.0.borrow_mut().insert(Rc::new(value)).clone()
    }

    pub fn take(&self) -> Option<Rc<T>> {
        self.0.take()
    }
}

pub struct Container {
    pub id: Id,
    pub folder: PathBuf,
    pub machine: RefCell<Machine>,
    pub submitted: RefCell<Option<Arc<Spec>>>,
    pub holdings: RefCell<Holdings>,
    /// What the present step waits for, if it knows better than the machine.
    detail: RefCell<Option<String>>,

    /// The step whose work the container's task is to begin.
    pub begun: Cell<Option<Step>>,
    /// Wakes that task.
    pub wake: Notify,
    /// Wakes all who wait for a step, or for it to settle.
    moved: Notify,
    /// Held by a command that changes it.
    pub changing: Mutex<()>,

    /// Shared with each `exec` until its command runs.
    pub execs_starting: Rc<()>,

    pub parent: OnceCell<Rc<Container>>,
    pub children: RefCell<Vec<Weak<Container>>>,

    pub attached: RefCell<Option<Box<Attached>>>,
    pub draft: RefCell<Option<Box<Draft>>>,
    pub abort: Abort,
    pub capture: Held<Capture>,
    pub cgroup: Held<Cgroup>,
    pub plugin_cgroup: Held<Cgroup>,
    pub netns: RefCell<Option<Netns>>,
    /// Nothing has happened that would keep the namespace from the next container.
    pub netns_reusable: Cell<bool>,
    pub ports: Held<Watch>,
    pub child: Held<Child>,
    pub process: Held<Process>,
    /// From when the journal has it.
    pub result: RefCell<Option<Box<Record>>>,
    /// The end of its first process is known to be the end of all.
    pub contained: Cell<bool>,
}

pub fn now() -> Now {
    let clock = clock_gettime(ClockId::Monotonic);
    Now {
        wall: Timestamp::now(),
        clock: Duration::new(clock.tv_sec as u64, clock.tv_nsec as u32),
    }
}

pub fn unrecorded(stage: Stage, error: io::Error) -> Failure {
    Failure::io(stage, "cannot write to the journal", error)
}

impl Container {
    pub fn new(engine: &Engine, machine: Machine, holdings: Holdings) -> Self {
        let id = machine.status.id.clone();
        Self {
            folder: engine.seat.directory().container(&id),
            id,
            machine: machine.into(),
            submitted: RefCell::default(),
            holdings: holdings.into(),
            detail: RefCell::default(),
            begun: Cell::default(),
            wake: Notify::new(),
            moved: Notify::new(),
            changing: Mutex::new(()),
            execs_starting: Rc::default(),
            parent: OnceCell::new(),
            children: RefCell::default(),
            attached: RefCell::default(),
            draft: RefCell::default(),
            abort: Abort::default(),
            capture: Held::default(),
            cgroup: Held::default(),
            plugin_cgroup: Held::default(),
            netns: RefCell::default(),
            netns_reusable: Cell::new(false),
            ports: Held::default(),
            child: Held::default(),
            process: Held::default(),
            result: RefCell::default(),
            contained: Cell::new(false),
        }
    }

    pub fn spec(&self) -> Arc<Spec> {
        self.machine.borrow().status.spec.clone()
    }

    pub fn step(&self) -> Step {
        self.machine.borrow().step()
    }

    pub fn is_settled(&self) -> bool {
        self.machine.borrow().is_settled()
    }

    pub async fn until(&self, holds: impl Fn(&Self) -> bool) {
        while !holds(self) {
            self.moved.notified().await;
        }
    }

    pub fn record(&self, engine: &Engine) -> Record {
        Record {
            status: (self.machine.borrow()).snapshot(now(), self.detail.borrow().as_deref()),
            submitted: self.submitted.borrow().clone(),
            served: engine.serves(),
        }
    }

    pub fn publish(&self, engine: &Engine) {
        (engine.on_change)(self.record(engine));
    }

    /// Says what the present step waits for.
    pub fn explain(&self, engine: &Engine, detail: &str) {
        self.detail.replace(Some(detail.into()));
        if self.machine.borrow().is_slow() {
            self.publish(engine);
        }
    }

    pub fn spec_entry(&self) -> Entry {
        Entry::Spec {
            id: self.id.clone(),
            spec: self.spec(),
            submitted: self.submitted.borrow().clone(),
        }
    }

    pub fn state_entry(&self) -> Entry {
        thread_local!(static EMPTY: Arc<Spec> = Arc::default());
        let machine = self.machine.borrow();
        let mut status = machine.status.clone();
        status.spec = EMPTY.with(Arc::clone);
        Entry::State(Box::new(State {
            status,
            intent: machine.intent().clone(),
            holdings: self.holdings.borrow().clone(),
        }))
    }

    pub fn process_entries(&self, engine: &Engine) -> impl Iterator<Item = Entry> + use<> {
        let entries = |process: Rc<Process>| engine.ledger.process(&self.id, &process);
        self.process.get().map(entries).into_iter().flatten()
    }

    pub fn save(&self, engine: &Engine) -> io::Result<()> {
        let process = (self.step() == Step::Spawn).then(|| self.process_entries(engine));
        let entries = process.into_iter().flatten().chain([self.state_entry()]);
        engine.ledger.append(entries)
    }

    /// For a change that is made in any case. The error still says that the disk is full.
    pub fn save_anyhow(&self, engine: &Engine) -> io::Result<()> {
        self.save(engine).inspect_err(|_| {
            if (engine.ledger.append_from_reserve(self.state_entry())).is_err() {
                self.bar_a_start();
            }
        })
    }

    /// For an end that the journal has no room for. A recovery starts no container that has a note,
    /// and an empty file needs no block.
    fn bar_a_start(&self) {
        if self.step() > Step::Kill {
            let _ = File::options()
                .append(true)
                .create(true)
                .open(self.folder.join(NOTE));
        }
    }

    pub fn send(&self, engine: &Engine, event: Event) {
        let actions = self.machine.borrow_mut().handle(event, now());
        self.carry_out(engine, actions);
    }

    pub fn carry_out(&self, engine: &Engine, actions: Actions) {
        let mut saved = Ok(());
        for action in actions {
            match action {
                Action::Record => saved = self.save_anyhow(engine),
                Action::Begin(step) => {
                    // Any other step may go unrecorded: a recovery repeats it, and no harm is done.
                    if let (Step::Spawn, Err(error)) = (step, std::mem::replace(&mut saved, Ok(())))
                    {
                        return self
                            .send(engine, Event::Failed(unrecorded(Stage::Starting, error)));
                    }
                    self.detail.take();
                    self.begun.set(Some(step));
                }
                Action::WithdrawSpawn => self.abort.withdraw(),
                Action::AbortSpawn => self.abort.abort(),
                Action::Publish => self.publish(engine),
            }
        }
        self.wake.notify_one();
        self.moved.notify_waiters();
        if self.is_settled() {
            engine.settling.notify_waiters();
        }
    }
}
