//! How far a workload has come, and what it has been asked for. Every name here is on disk.

use std::time::Duration;

use serde::{Deserialize, Serialize};

use crate::spec::{Failure, Signal, Timestamp};

#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Phase {
    /// Its command has never run.
    #[default]
    Created,
    Running,
    /// Its restart policy is about to start it again.
    Restarting,
    Exited,
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct Stop {
    /// Without one, the container's own is sent.
    pub signal: Option<Signal>,
    pub grace: Duration,
}

impl Stop {
    pub const KILL: Self = Self {
        signal: Some(Signal::KILL),
        grace: Duration::ZERO,
    };
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Progress {
    pub phase: Phase,
    /// The number of its latest attempt, or 0.
    pub attempt: u32,
    /// That attempt may or may not have been launched, and has not been seen to run.
    pub is_starting: bool,
    /// That attempt is being ended in this way.
    pub stop: Option<Stop>,
    pub started: Option<Timestamp>,
    pub finished: Option<Timestamp>,
    /// As a shell would give it.
    pub exit_code: i32,
    pub oom_killed: bool,
    /// Why the latest start has failed, or what went wrong around it.
    pub error: Option<Failure>,
    /// How often its restart policy has started it since a client last did.
    pub restarts: u32,
    /// Its new volumes are being made.
    pub is_preparing: bool,
    /// A client waits for a further attempt.
    pub wants_start: bool,
    /// A client has stopped it, so its restart policy rests.
    pub is_stopped: bool,
    pub is_removing: bool,
    /// Its anonymous volumes go with it.
    pub removes_volumes: bool,
}

impl Progress {
    /// Whether its latest attempt may have a process, now or soon.
    pub fn is_live(&self) -> bool {
        self.is_starting || self.phase == Phase::Running
    }

    /// As Docker means it.
    pub fn is_running(&self) -> bool {
        matches!(self.phase, Phase::Running | Phase::Restarting)
    }

    /// Whether it has ended or failed to start, and no further start is due.
    pub fn is_over(&self) -> bool {
        let has_result = self.phase == Phase::Exited || self.error.is_some();
        has_result && !self.is_running() && !self.is_starting && !self.wants_start
    }
}
