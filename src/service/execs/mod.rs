//! Further commands in running containers. An engine runs each under its id, so it outlasts the
//! front, and the journal has it from its start, so that the next front can tell how it has ended.

mod session;

use std::{
    collections::{HashMap, VecDeque},
    sync::{Arc, Weak},
    time::Duration,
};

use serde::{Deserialize, Serialize};
use serde_json::value::RawValue;
use tokio::{sync::watch, time::sleep};

pub use self::session::{ExecInput, ExecOutput, Session};
use super::{
    ApiError, Code, Service, Shared,
    find::Ordered,
    store::{Entry, Store, Stored},
};
use crate::{
    engine::{
        exec::{Ending, read_ending},
        protocol::{Answer, Command, Greeting, Reason},
    },
    spec::{ExecSpec, Failure, Id, Stage, blueprint::TerminalSize},
};

/// For each container, and for all. Beyond either, the oldest that does not run is forgotten.
const KEPT_EACH: usize = 1024;
const KEPT_IN_ALL: usize = 1 << 16;
/// Of an exec's command line, for its record.
const SHOWN_BYTES: usize = 4096;
const RETRY: Duration = Duration::from_millis(250);

/// What is remembered of an exec. Every name here is on disk.
#[derive(Serialize, Deserialize)]
pub struct ExecRecord {
    pub id: Id,
    /// As users know it, which for a workload is not the attempt.
    pub container: Id,
    /// A long one is cut short.
    pub command: Vec<String>,
    pub user: Option<String>,
    pub tty: bool,
    /// What the API that has created it wants to know again. The service never reads it.
    pub api_data: Option<Box<RawValue>>,
}

#[derive(Clone)]
pub enum ExecState {
    Created(Box<ExecSpec>),
    /// In this attempt.
    Running(Id),
    Ended(Ending),
}

pub struct Exec {
    pub record: Arc<ExecRecord>,
    state: watch::Sender<ExecState>,
    /// The size that a client has last asked its terminal to have.
    pub size: watch::Sender<Option<TerminalSize>>,
}

impl Exec {
    fn new(record: Arc<ExecRecord>, state: ExecState) -> Arc<Self> {
        Arc::new(Self {
            record,
            state: watch::Sender::new(state),
            size: watch::Sender::new(None),
        })
    }

    pub fn state(&self) -> ExecState {
        self.state.borrow().clone()
    }

    pub fn is_running(&self) -> bool {
        matches!(*self.state.borrow(), ExecState::Running(_))
    }

    pub fn has_ended(&self) -> bool {
        matches!(*self.state.borrow(), ExecState::Ended(_))
    }

    pub async fn until_ended(&self) {
        let mut states = self.state.subscribe();
        let _ = states
            .wait_for(|state| matches!(state, ExecState::Ended(_)))
            .await;
    }
}

pub struct Execs {
    store: Arc<Store>,
    by_id: Shared<HashMap<Id, Arc<Exec>>>,
    /// The oldest first.
    by_container: Shared<HashMap<Id, VecDeque<Arc<Exec>>>>,
    /// The oldest first. Some may have been forgotten already.
    all: Shared<VecDeque<Weak<Exec>>>,
}

impl Execs {
    pub fn new(store: Arc<Store>) -> Self {
        Self {
            store,
            by_id: Shared::default(),
            by_container: Shared::default(),
            all: Shared::default(),
        }
    }

    /// Nothing runs, and nothing is stored, until it is started.
    pub fn create(
        &self,
        container: Id,
        spec: ExecSpec,
        api_data: Option<Box<RawValue>>,
    ) -> Arc<Exec> {
        let mut room = SHOWN_BYTES;
        let shown = spec.command.iter().map_while(|word| {
            let kept = &word[..word.floor_char_boundary(room.checked_sub(1)?)];
            room -= kept.len() + 1;
            Some(kept.to_owned())
        });
        let record = ExecRecord {
            id: Id::generate_long(),
            container,
            command: shown.collect(),
            user: spec.user.clone(),
            tty: spec.tty,
            api_data,
        };
        let exec = Exec::new(record.into(), ExecState::Created(spec.into()));
        self.add(exec.clone());
        exec
    }

    fn add(&self, exec: Arc<Exec>) {
        let container = exec.record.container.clone();
        self.by_id
            .lock()
            .insert(exec.record.id.clone(), exec.clone());
        let mut all = self.all.lock();
        all.push_back(Arc::downgrade(&exec));
        let oldest_of_all = (all.len() > KEPT_IN_ALL)
            .then(|| all.pop_front()?.upgrade())
            .flatten();
        match oldest_of_all {
            Some(oldest) if oldest.is_running() => all.push_back(Arc::downgrade(&oldest)),
            Some(oldest) => self.forget_one(&oldest),
            None => {}
        }
        let mut by_container = self.by_container.lock();
        let own = by_container.entry(container).or_default();
        let is_full = own.len() >= KEPT_EACH;
        let oldest = is_full
            .then(|| own.iter().find(|old| !old.is_running()).cloned())
            .flatten();
        own.push_back(exec);
        drop(by_container);
        if let Some(oldest) = oldest {
            self.forget_one(&oldest);
        }
    }

    fn forget_one(&self, exec: &Arc<Exec>) {
        let record = &exec.record;
        self.by_id.lock().remove(&record.id);
        self.store.note(Entry::ExecForgotten(record.id.clone()));
        let mut by_container = self.by_container.lock();
        if let Some(own) = by_container.get_mut(&record.container) {
            own.retain(|other| !Arc::ptr_eq(other, exec));
            if own.is_empty() {
                by_container.remove(&record.container);
            }
        }
    }

    pub fn get(&self, id: &str) -> Option<Arc<Exec>> {
        self.by_id.lock().get(id).cloned()
    }

    /// The ids of a container's execs that have not ended.
    pub fn unfinished(&self, container: &Id) -> Vec<Id> {
        let by_container = self.by_container.lock();
        let own = by_container.get(container).into_iter().flatten();
        own.filter(|exec| !exec.has_ended())
            .map(|exec| exec.record.id.clone())
            .collect()
    }

    /// The container has been removed.
    pub fn forget(&self, container: &Id) {
        let own = self.by_container.lock().remove(container);
        own.into_iter()
            .flatten()
            .for_each(|exec| self.forget_one(&exec));
    }
}

impl Service {
    /// Takes up the execs of earlier fronts.
    pub(super) fn recover_execs(self: &Arc<Self>, stored: &Stored) {
        for (record, attempt, ending) in stored.execs.values() {
            let state = ending
                .clone()
                .map_or(ExecState::Running(attempt.clone()), ExecState::Ended);
            let exec = Exec::new(record.clone(), state);
            self.execs.add(exec.clone());
            self.await_exec(exec);
        }
    }

    /// Runs `exec` in the container `attempt`. If it `needs_all_input`, a front that is killed before
    /// it has passed all of that takes the command with it.
    pub async fn start_exec(
        self: &Arc<Self>,
        exec: &Arc<Exec>,
        attempt: &Id,
        needs_all_input: bool,
    ) -> Result<Session, ApiError> {
        let id = &exec.record.id;
        let mut spec = match exec.state() {
            ExecState::Created(spec) => spec,
            ExecState::Running(_) => {
                return Err(
                    Code::WrongState.because(format!("exec command {id} is already running"))
                );
            }
            ExecState::Ended(_) => {
                return Err(Code::WrongState.because(format!("exec command {id} has already run")));
            }
        };
        spec.terminal_size = exec
            .size
            .borrow()
            .filter(|_| spec.tty)
            .or(spec.terminal_size);
        exec.state.send_replace(ExecState::Running(attempt.clone()));
        self.store
            .note(Entry::ExecStarted(exec.record.clone(), attempt.clone()));
        let owner = session::Owner {
            service: self.clone(),
            exec: exec.clone(),
            is_detached: spec.detach,
        };
        // On a full disk it still runs, and only the next front would not know of it.
        let _ = self.store.flush().await;
        let greeting = Greeting::Exec {
            id: attempt.clone(),
            spec,
            name: Some(id.clone()),
            needs_all_input,
        };
        match self.connect_exec(attempt, &greeting).await {
            Ok(socket) => {
                self.notice_exec(
                    exec,
                    format!("exec_start: {}", exec.record.command.join(" ")),
                    None,
                );
                Ok(Session::new(socket, Some(owner)))
            }
            Err(error) => {
                self.end_exec(
                    exec,
                    Ending::failed(Failure::new(Stage::Starting, &error.message)),
                );
                Err(error)
            }
        }
    }

    /// Runs a command that is on no record, and is killed if the session is dropped.
    pub async fn exec_unnamed(&self, attempt: &Id, spec: ExecSpec) -> Result<Session, ApiError> {
        let greeting = Greeting::Exec {
            id: attempt.clone(),
            spec: spec.into(),
            name: None,
            needs_all_input: false,
        };
        Ok(Session::new(
            self.connect_exec(attempt, &greeting).await?,
            None,
        ))
    }

    /// Kills the command with all that it has started, if it runs.
    pub fn kill_exec(self: &Arc<Self>, exec: &Exec) {
        let ExecState::Running(attempt) = exec.state() else {
            return;
        };
        let name = exec.record.id.clone();
        let service = self.clone();
        tokio::spawn(async move {
            service
                .order(&attempt, Command::KillExec { name })
                .await
                .map(drop)
        });
    }

    /// On the host. `None` unless it runs.
    pub async fn exec_pid(&self, exec: &Exec) -> Option<u64> {
        let ExecState::Running(attempt) = exec.state() else {
            return None;
        };
        let name = exec.record.id.clone();
        match self.order(&attempt, Command::ExecPid { name }).await {
            Ok(Ordered::Answered(Answer::Count(pid @ 1..), _)) => Some(pid),
            _ => None,
        }
    }

    /// Learns from its engine how a running exec ends, when no session is left to tell.
    fn await_exec(self: &Arc<Self>, exec: Arc<Exec>) {
        let ExecState::Running(attempt) = exec.state() else {
            return;
        };
        let service = self.clone();
        tokio::spawn(async move {
            let name = exec.record.id.clone();
            while service.must_ask_again(&attempt, &name).await {
                sleep(RETRY).await;
            }
            let reading = service.on_disk_retrying(move |directory| {
                read_ending(&directory.container(&attempt), &name)
            });
            let lost = || Failure::new(Stage::Recovering, "its engine has lost the command");
            let ending = reading.await.ok().flatten();
            service.end_exec(&exec, ending.unwrap_or_else(|| Ending::failed(lost())));
        });
    }

    /// Waits until the exec `name` does not run. True if its engine could not be asked.
    async fn must_ask_again(&self, attempt: &Id, name: &Id) -> bool {
        match self.client_of(attempt).await {
            Ok(client) => {
                let reply = client.call(Command::AwaitExec { name: name.clone() }).await;
                reply.is_err_and(|refusal| refusal.reason == Reason::Disconnected)
            }
            Err(error) => error.code == Code::Recovering,
        }
    }

    fn end_exec(&self, exec: &Exec, ending: Ending) {
        self.store
            .note(Entry::ExecEnded(exec.record.id.clone(), ending.clone()));
        self.notice_exec(exec, "exec_die".into(), Some(ending.shell_code()));
        exec.state.send_replace(ExecState::Ended(ending));
    }

    pub fn notice_exec(&self, exec: &Exec, action: String, exit_code: Option<i32>) {
        if let Some(workload) = self.workloads.get(&exec.record.container) {
            let mut attributes = vec![("execID", exec.record.id.to_string())];
            attributes.extend(exit_code.map(|code| ("exitCode", code.to_string())));
            workload.notice_with(action, attributes);
        }
    }
}
