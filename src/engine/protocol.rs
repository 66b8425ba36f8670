//! What the front or `batch` says to an engine, and what it answers, as JSON Lines on a socket.
//!
//! An engine outlives the front that started it, so a front must speak every released version.
//! Every name here is on the wire, beside those of the API's own types.
//! Add fields with defaults; an engine refuses a command that it does not know.

use std::sync::Arc;

use serde::{Deserialize, Serialize};

use crate::{
    image::Listing,
    journal::{EngineName, Record},
    spec::{
        Base64, ExecSpec, Id, Signal, Span, Spec, State, Stats, Update, blueprint::TerminalSize,
    },
};

/// Version 2 sends a change as a [`Report`](super::Report), and has [`Request::awaits`] and
/// [`Request::expires`].
pub const VERSION: u32 = 2;
/// In a server engine's folder.
pub const SOCKET: &str = "engine.sock";

/// The first line on a connection to [`SOCKET`].
#[derive(Debug, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Greeting {
    /// [`Request`]s follow. It replaces the earlier connection of this kind.
    Control,
    /// The rest of the connection belongs to this command.
    Exec {
        id: Id,
        spec: Box<ExecSpec>,
        /// With a name the command outlasts the connection, and its ending is kept. An engine of
        /// protocol 1 ignores it.
        #[serde(default, skip_serializing_if = "Option::is_none")]
        name: Option<Id>,
        /// The command is killed all the same if the connection ends before its input has.
        #[serde(default, skip_serializing_if = "std::ops::Not::not")]
        needs_all_input: bool,
    },
    /// [Runs](super::run) follow, one at a time.
    Run,
    /// From another engine, whose container is to join a namespace of this one. The answer is one
    /// [`NamespaceOwner`](crate::launch::NamespaceOwner) or [`Refusal`].
    Namespaces { id: Id },
}

#[derive(Debug, Serialize, Deserialize)]
pub struct Request<C = Command> {
    pub number: u64,
    pub command: C,
    /// For a launch whose client only waits for this state. The engine may then delay the reply
    /// and the earlier changes by a moment, to send them together.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub awaits: Option<State>,
    /// For a launch. An engine that has not claimed the id by then refuses it.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub expires: Option<super::Expiry>,
}

/// Commands take effect in the order in which they were sent; their replies come in any order.
#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Command {
    /// The spec is valid, and its parent was sent to the same engine. [`Answer::Done`] comes once
    /// it is recorded: after the container's first change, and possibly after its last.
    Launch {
        id: Id,
        spec: Arc<Spec>,
    },
    /// As a launch, but the container stops in the state `created`.
    Create {
        id: Id,
        spec: Arc<Spec>,
    },
    /// Lets a created container go on. It is harmless for one that is started already.
    Start {
        id: Id,
    },
    /// Signal, grace, then kill; what is unset comes from the spec. No grace kills at once.
    Stop {
        id: Id,
        signal: Option<Signal>,
        grace: Option<Span>,
    },
    /// Only sends the signal. Before the start, it stops the container.
    Kill {
        id: Id,
        signal: Signal,
    },
    /// Answered once it is in force and recorded.
    Update {
        id: Id,
        update: Box<Update>,
    },
    Pause {
        id: Id,
    },
    Resume {
        id: Id,
    },
    Inspect {
        id: Id,
    },
    /// The only one that is answered with [`Answer::Stats`].
    Stats {
        id: Id,
    },
    /// Answered with [`Answer::Counters`].
    Counters {
        id: Id,
    },
    /// As an inspection of a running container, for a front that is about to open its root.
    Enter {
        id: Id,
    },
    /// Answered with [`Answer::Image`].
    Commit {
        id: Id,
        name: String,
    },
    /// Answered once the container's stdin has taken them. None end it.
    Input {
        id: Id,
        bytes: Base64,
    },
    Resize {
        id: Id,
        size: TerminalSize,
    },
    /// Answered with [`Answer::Path`]: its writable layer, if the host can reach that.
    Layer {
        id: Id,
    },
    /// Answered with [`Answer::Count`] once its logs have grown more often than `seen`, or with
    /// [`Answer::Done`] once it has finished.
    AwaitOutput {
        id: Id,
        seen: Option<u64>,
    },
    /// Answered once no exec of this name runs. [`read_ending`](super::exec::read_ending) says more.
    AwaitExec {
        name: Id,
    },
    /// Answered with [`Answer::Count`]: the pid of the exec of this name, or 0 unless it runs.
    ExecPid {
        name: Id,
    },
    /// Kills the exec of this name with all that it has started, if it runs.
    KillExec {
        name: Id,
    },
    /// Take no more launches, and exit after the last container.
    Retire,
    /// Retire and stop every container, with its own grace unless one is given. The engine exits
    /// when all are settled; it leaves its directory behind if a cleanup is overdue.
    Shutdown {
        grace: Option<Span>,
    },
}

#[derive(Debug, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Message {
    /// Always the first, and sent only when recovery is complete.
    Hello(Hello),
    /// Sent when a container is accepted, running, changed by a command, slow in a step, settled
    /// and finished. `times` has the states that were passed in between. Since version 2 a
    /// [`Report`](super::Report) is sent in its place.
    Changed(Box<Record>),
    Reply {
        number: u64,
        reply: Reply,
    },
}

#[derive(Debug, Serialize, Deserialize)]
pub struct Hello {
    pub protocol: u32,
    pub name: EngineName,
    pub pid: i32,
    /// The release of sortie.
    pub version: String,
    /// Differs between two binaries: see [`this_binary`].
    pub binary: String,
    /// How many live containers its descriptors allow.
    pub capacity: usize,
    pub retiring: bool,
    /// What its recovery found damaged, for the operator.
    pub warnings: Vec<String>,
    /// All that are not finished. The results of the others are in the directory.
    pub containers: Vec<Record>,
}

pub type Reply = Result<Answer, Refusal>;

#[derive(Debug, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Answer {
    Done,
    /// The container as the command left it.
    Record(Box<Record>),
    Stats(Stats),
    /// All that its cgroup counts, as `runc events` prints it.
    Counters(serde_json::Value),
    Image(Box<Listing>),
    Path(Option<std::path::PathBuf>),
    Count(u64),
}

/// A refused command changed nothing, except with [`Reason::Disconnected`].
#[derive(Clone, Debug, Serialize, Deserialize, thiserror::Error)]
#[error("{message}")]
pub struct Refusal {
    pub reason: Reason,
    pub message: String,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Reason {
    /// Not among this engine's live containers: it may have just finished.
    NotFound,
    /// The id is on record.
    IdTaken,
    ParentNotRunning,
    /// The container's state does not allow it.
    WrongState,
    /// The command cannot be carried out as it is written.
    Invalid,
    /// This engine is full or retiring; another may take the launch.
    EngineFull,
    /// The launch or run was past its [expiry](super::Expiry), and may be sent again.
    Expired,
    /// The host is at a ceiling, which the message names.
    Ceiling,
    StorageFull,
    /// The engine died first, so the command may or may not have had its effect.
    Disconnected,
    #[serde(other)]
    Failed,
}

impl Reason {
    pub fn because(self, message: impl Into<String>) -> Refusal {
        Refusal {
            reason: self,
            message: message.into(),
        }
    }
}

/// Names the file that this process runs, so that a front can tell the engines of an old binary.
pub fn this_binary() -> String {
    match rustix::fs::stat("/proc/self/exe") {
        Ok(file) => format!("{}:{}:{}", file.st_dev, file.st_ino, file.st_mtime),
        Err(_) => String::new(),
    }
}
