//! What goes into the machine, and what comes out.

use std::{collections::BTreeMap, path::PathBuf, sync::Arc, time::Duration};

use smallvec::SmallVec;

use super::Step;
use crate::spec::{
    Content, Exit, Failure, Limit, Oom, PortViolation, Publish, Recycled, Signal, Spec, Timestamp,
};

#[derive(Clone, Copy, Debug)]
pub struct Now {
    /// For the status.
    pub wall: Timestamp,
    /// For deadlines: since the host started, so it means the same to every engine.
    pub clock: Duration,
}

#[derive(Clone, Debug)]
pub enum Event {
    /// The work of the present step has succeeded.
    Done,
    Failed(Failure),
    /// In place of `Done` for [`Step::Spawn`]. The command began so long `ago`.
    Started {
        pid: i32,
        ago: Duration,
    },
    /// In place of `Done` for [`Step::Measure`].
    Measured(Box<Measured>),
    /// The container's first process is gone, since so long `ago`.
    Ended {
        end: End,
        ago: Duration,
    },
    Exceeded(Limit),
    /// A created container is to go on.
    Start,
    Stop(Stop),
    /// Its processes are about to be frozen.
    Pause(Pause),
    /// They are thawed, or could not be frozen.
    Resume,
    /// It was suspended with its launcher for so long, which does not count towards its time.
    Suspended(Duration),
    /// Its limits or ports are now those of this spec.
    Updated(Arc<Spec>),
    /// It changes no step.
    Observed(Fact),
    /// The machine's deadline has come.
    Timer,
}

/// Who ends a pause.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Pause {
    /// A client, with a resume.
    ByClient,
    /// The engine itself, or the one that recovers it.
    ByEngine,
}

#[derive(Clone, Debug)]
pub enum Fact {
    Sandbox(Option<PathBuf>),
    Recycled(Recycled),
    Addresses(Vec<String>),
    Published(Vec<Publish>),
    OomKill(Oom),
    Listened(PortViolation),
    /// Fate out after its end.
    Passed(Limit),
    /// Something went wrong that does not decide the outcome. The first stands.
    Error(Failure),
    OutputLost,
    Collected(BTreeMap<String, Content>),
}

#[derive(Clone, Debug, PartialEq)]
pub enum End {
    Exit(Exit),
    NeverRan(Failure),
    Unknown(Failure),
}

/// What is unset comes from the spec.
#[derive(Clone, Debug)]
pub struct Stop {
    /// As in the status.
    pub by: String,
    pub signal: Option<Signal>,
    pub grace: Option<Duration>,
}

impl Stop {
    pub const CLIENT: &str = "client";
}

#[derive(Clone, Debug, Default)]
pub struct Measured {
    pub cpu: Option<Duration>,
    /// The part of `cpu` that was spent in the kernel.
    pub cpu_system: Option<Duration>,
    pub peak_memory_bytes: Option<u64>,
    pub peak_rss_bytes: Option<u64>,
    pub oom: Option<Oom>,
    /// Those that the counters show to have been reached.
    pub limits_hit: Vec<Limit>,
}

/// To be carried out in order.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Action {
    /// Write the machine's state to the journal.
    Record,
    /// Cancel the work under way, and start on this step's.
    Begin(Step),
    /// Let the spawn under way fail at its next wait, unless its command begins first.
    WithdrawSpawn,
    /// Kill the child of the spawn under way, which then ends by itself.
    AbortSpawn,
    /// Tell the front.
    Publish,
}

pub type Actions = SmallVec<[Action; 4]>;
