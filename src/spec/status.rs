//! The status: where a container is in its life, and what came of it.

use std::{collections::BTreeMap, fmt, io, path::PathBuf, sync::Arc};

use serde::{Deserialize, Serialize};

use super::{Content, Health, Id, Protocol, Publish, Spec, Timestamp};

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Status {
    pub id: Id,
    pub state: State,
    pub outcome: Option<Outcome>,
    pub exit_code: Option<i32>,
    pub signal: Option<i32>,
    /// The container's first process, as the engine sees it.
    pub pid: Option<i32>,
    pub error: Option<Failure>,
    pub blocked_on: Option<BlockedOn>,
    pub oom: Option<Oom>,
    pub limits_hit: Vec<Limit>,
    pub spec: Arc<Spec>,
    pub stdout_path: Option<PathBuf>,
    pub stderr_path: Option<PathBuf>,
    pub sandbox_path: Option<PathBuf>,
    pub output_complete: bool,
    pub times: BTreeMap<State, Timestamp>,
    pub usage: Option<Usage>,
    /// `client`, `parent:ID` or `child:ID`.
    pub stopped_by: Option<String>,
    #[serde(default)]
    pub paused: bool,
    /// Its addresses on bridge or CNI networks, with their prefix lengths.
    #[serde(default)]
    pub addresses: Vec<String>,
    /// The spec's `publish`, with the ports of the host that were chosen.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub published: Vec<Publish>,
    /// Ports that were listened on outside `ports`.
    #[serde(default)]
    pub port_violations: Vec<PortViolation>,
    /// Kernel objects that an earlier container had used.
    #[serde(default)]
    pub recycled: Vec<Recycled>,
    /// Set for a container that lasts across starts. Docker's clients choose it apart from the id.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub name: Option<super::Name>,
    /// How often its restart policy has started it. It is set together with `name`.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub restarts: Option<u32>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub health: Option<Box<Health>>,
    /// The files that were collected `as` something, by their paths. It stays the last field, which
    /// the answer to a run writes by itself.
    #[serde(default)]
    pub collected: BTreeMap<String, Content>,
}

impl Status {
    pub fn queued(id: Id, spec: Arc<Spec>, now: Timestamp) -> Self {
        Self {
            id,
            state: State::Queued,
            outcome: None,
            exit_code: None,
            signal: None,
            pid: None,
            error: None,
            blocked_on: None,
            oom: None,
            limits_hit: Vec::new(),
            spec,
            stdout_path: None,
            stderr_path: None,
            sandbox_path: None,
            output_complete: true,
            times: BTreeMap::from([(State::Queued, now)]),
            usage: None,
            stopped_by: None,
            paused: false,
            addresses: Vec::new(),
            published: Vec::new(),
            port_violations: Vec::new(),
            recycled: Vec::new(),
            name: None,
            restarts: None,
            health: None,
            collected: BTreeMap::new(),
        }
    }

    /// Of a launch that no engine took, and that is on no record.
    pub fn refused(id: Id, spec: Arc<Spec>, failure: Failure) -> Self {
        let now = Timestamp::now();
        let mut status = Self::queued(id, spec, now);
        status.times.insert(State::Finished, now);
        Self {
            state: State::Finished,
            outcome: Some(Outcome::StartFailed),
            error: Some(failure),
            ..status
        }
    }

    /// Tells a caller's own launches from older ones of the same id.
    pub fn is_queued_since(&self, began: Timestamp) -> bool {
        let queued = self.times.get(&State::Queued);
        queued.is_some_and(|time| (began..=Timestamp::now()).contains(time))
    }

    /// `stopped_by` in its parts, if that is why it ended.
    pub fn stopper(&self) -> Option<Stopper> {
        let by = self.stopped_by.as_deref();
        let by = by.filter(|_| self.outcome == Some(Outcome::Stopped))?;
        match by.split_once(':') {
            Some(("parent", id)) => id.parse().ok().map(Stopper::Parent),
            Some(("child", id)) => id.parse().ok().map(Stopper::Child),
            _ => Some(Stopper::Client),
        }
    }

    /// Whether those who wait are answered: it is finished, or its cleanup is past its deadline.
    pub fn is_settled(&self) -> bool {
        let overdue = self.blocked_on.as_ref().is_some_and(|on| on.overdue);
        self.state == State::Finished || (self.outcome.is_some() && overdue)
    }
}

/// Who stopped a container.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Stopper {
    Client,
    Parent(Id),
    /// An essential one, by ending.
    Child(Id),
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum State {
    Queued,
    Provisioning,
    Isolating,
    /// It has all but its process, and waits to be started.
    Created,
    Starting,
    Running,
    Destroying,
    Finished,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Outcome {
    Exited,
    Signaled,
    Stopped,
    OutOfMemory,
    TimedOut,
    CpuTimeExceeded,
    OutputExceeded,
    DiskExceeded,
    PortViolation,
    StartFailed,
    Lost,
}

/// A limit that was reached, named as its field in the spec.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Limit {
    Memory,
    Pids,
    Time,
    CpuTime,
    Output,
    Disk,
    Ports,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Recycled {
    Cgroup,
    NetworkNamespace,
    /// The mounts of its root and of `/dev`.
    Root,
}

/// How a process ended, as the kernel reported it.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Exit {
    Code(i32),
    Signal(i32),
}

impl Exit {
    pub fn from_wait_status(status: i32) -> Self {
        match status & 0x7f {
            0 => Self::Code((status >> 8) & 0xff),
            signal => Self::Signal(signal),
        }
    }

    /// As a shell would give it in `$?`.
    pub fn shell_code(self) -> i32 {
        match self {
            Self::Code(code) => code,
            Self::Signal(signal) => 128 + signal,
        }
    }
}

/// Why a container could not start, or what went wrong around one that did.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize, thiserror::Error)]
#[error("{stage}: {message}")]
pub struct Failure {
    pub stage: Stage,
    pub message: String,
    /// Only what the kernel has answered, never a number chosen by sortie.
    pub errno: Option<i32>,
    /// It is neither stored nor sent.
    #[serde(skip)]
    pub kind: FailureKind,
}

/// What a caller may want to tell apart among failures that have no errno.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum FailureKind {
    /// What was asked for is not in a store.
    Missing,
    TooLarge,
    /// The peer of a transfer has sent or taken nothing for too long.
    Stalled,
    /// A disk has only its reserve left.
    StorageFull,
    #[default]
    Other,
}

impl Failure {
    pub fn new(stage: Stage, message: impl Into<String>) -> Self {
        let message = message.into();
        Self {
            stage,
            message,
            errno: None,
            kind: FailureKind::Other,
        }
    }

    /// `what` reads like `cannot create cgroup /a/b`; the cause follows it.
    pub fn io(stage: Stage, what: impl fmt::Display, error: impl Into<io::Error>) -> Self {
        let error = error.into();
        Self {
            stage,
            message: format!("{what}: {}", cause(&error)),
            errno: error.raw_os_error(),
            kind: match error.kind() {
                io::ErrorKind::TimedOut => FailureKind::Stalled,
                io::ErrorKind::StorageFull if error.raw_os_error().is_none() => {
                    FailureKind::StorageFull
                }
                _ => FailureKind::Other,
            },
        }
    }

    pub fn of_kind(self, kind: FailureKind) -> Self {
        Self { kind, ..self }
    }

    /// The same failure, as a part of `what`: `WHAT: MESSAGE`.
    pub fn within(self, what: impl fmt::Display) -> Self {
        let message = format!("{what}: {}", self.message);
        Self { message, ..self }
    }

    /// The same failure, with what to do about it: `MESSAGE (REMEDY)`.
    pub fn with_remedy(self, remedy: impl fmt::Display) -> Self {
        let message = format!("{} ({remedy})", self.message);
        Self { message, ..self }
    }

    pub fn is_storage_full(&self) -> bool {
        self.kind == FailureKind::StorageFull
            || matches!(self.errno, Some(libc::ENOSPC | libc::EDQUOT))
    }
}

/// An I/O error in lower case and without its number: `no such file or directory`.
pub fn cause(error: &io::Error) -> String {
    let text = error.to_string();
    match error.raw_os_error() {
        Some(number) => (text.trim_end_matches(&format!(" (os error {number})"))).to_lowercase(),
        None => text,
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Stage {
    /// The spec was refused.
    Validating,
    Queued,
    Provisioning,
    Isolating,
    Starting,
    /// The command itself could not be executed: not found if `errno` is `ENOENT`.
    Exec,
    Running,
    /// Writing the logs.
    Output,
    /// Copying results out of the sandbox.
    Collecting,
    Destroying,
    Recovering,
}

impl Stage {
    /// For `map_err`. `what` completes "cannot ...".
    pub fn cannot<E: Into<io::Error>>(self, what: &str) -> impl Fn(E) -> Failure + Copy {
        move |error| Failure::io(self, format_args!("cannot {what}"), error)
    }
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct BlockedOn {
    /// What is waited for, such as `CNI plugin bridge (ADD)`.
    pub step: String,
    pub since: Timestamp,
    /// How long it had been when this status was made.
    pub seconds: f64,
    /// The last error, if the step is being retried.
    pub error: Option<String>,
    /// The cleanup is past its deadline, and nobody waits for it any more.
    pub overdue: bool,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Oom {
    pub scope: OomScope,
    /// Of the cgroup that `scope` names; none for the host.
    pub limit_bytes: Option<u64>,
    pub peak_bytes: Option<u64>,
    /// Processes of this container that were killed.
    pub kills: u64,
    pub memory_stat: BTreeMap<String, u64>,
}

/// Whose limit caused an OOM kill.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum OomScope {
    Container,
    /// A pod, or a cgroup above sortie's own.
    Parent,
    Host,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Usage {
    pub wall_seconds: f64,
    pub cpu_seconds: Option<f64>,
    pub cpu_user_seconds: Option<f64>,
    pub cpu_system_seconds: Option<f64>,
    /// Of its cgroup, with the page cache that it was the first to read.
    pub peak_memory_bytes: Option<u64>,
    /// Of its largest process.
    pub peak_rss_bytes: Option<u64>,
}

/// What a live container uses now.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Stats {
    #[serde(flatten)]
    pub usage: Usage,
    pub memory_bytes: Option<u64>,
    pub pids: Option<u64>,
    pub output_bytes: u64,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct PortViolation {
    pub port: u16,
    pub protocol: Protocol,
}

/// Prints a variant as it is spelled in JSON.
macro_rules! display_as_in_json {
    ($($type:ty),*) => {$(
        impl fmt::Display for $type {
            fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
                self.serialize(f)
            }
        }
    )*};
}

display_as_in_json!(State, Outcome, Limit, Stage);
