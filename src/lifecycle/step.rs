//! The steps of a container's way, each with its deadline.

use std::time::Duration;

use crate::spec::{Stage, State};

/// In the order of the way, on which a step may be skipped.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Step {
    /// Release what a dead engine had acquired, in order to begin again.
    Undo,
    /// Wait for the parent to run.
    Queue,
    Provision,
    Isolate,
    /// Wait to be started.
    Created,
    Spawn,
    Run,
    /// Stop the children of a container that is being stopped.
    Dismiss,
    /// Send the stop signal, and wait out the grace.
    Terminate,
    Kill,
    /// Stop the children of a container that has ended.
    Children,
    /// Kill what is left, and deliver the output.
    Drain,
    /// Read the usage, on which the outcome depends.
    Measure,
    Collect,
    Network,
    Cgroup,
    Files,
    Store,
    Finished,
}

const MINUTE: Duration = Duration::from_secs(60);

impl Step {
    pub fn state(self) -> State {
        match self {
            Self::Undo | Self::Queue => State::Queued,
            Self::Provision => State::Provisioning,
            Self::Isolate => State::Isolating,
            Self::Created => State::Created,
            Self::Spawn => State::Starting,
            Self::Run => State::Running,
            Self::Finished => State::Finished,
            _ => State::Destroying,
        }
    }

    pub fn stage(self) -> Stage {
        match self {
            Self::Undo | Self::Queue => Stage::Queued,
            Self::Provision => Stage::Provisioning,
            Self::Isolate => Stage::Isolating,
            Self::Created | Self::Spawn => Stage::Starting,
            Self::Run => Stage::Running,
            Self::Drain => Stage::Output,
            Self::Collect => Stage::Collecting,
            _ => Stage::Destroying,
        }
    }

    /// Whether the container's first process exists.
    pub fn has_process(self) -> bool {
        (Self::Run..=Self::Kill).contains(&self)
    }

    /// Whether it is tried again until it succeeds.
    pub fn is_retried(self) -> bool {
        matches!(self, Self::Undo | Self::Kill) || (Self::Network..=Self::Store).contains(&self)
    }

    pub(super) fn next(self) -> Self {
        match self {
            Self::Undo => Self::Queue,
            Self::Queue => Self::Provision,
            Self::Provision => Self::Isolate,
            Self::Isolate | Self::Created => Self::Spawn,
            Self::Spawn => Self::Run,
            Self::Run => Self::Dismiss,
            Self::Dismiss => Self::Terminate,
            Self::Terminate => Self::Kill,
            Self::Kill => Self::Children,
            Self::Children => Self::Drain,
            Self::Drain => Self::Measure,
            Self::Measure => Self::Collect,
            Self::Collect => Self::Network,
            Self::Network => Self::Cgroup,
            Self::Cgroup => Self::Files,
            Self::Files => Self::Store,
            Self::Store | Self::Finished => Self::Finished,
        }
    }

    /// How long one attempt may take. Pulls, fetches and plugins have shorter deadlines of their
    /// own; these bound the sum. The spec bounds the steps that have none here, and a pod's wait
    /// for its children is bounded by theirs.
    pub(super) fn timeout(self) -> Option<Duration> {
        match self {
            Self::Created
            | Self::Run
            | Self::Terminate
            | Self::Dismiss
            | Self::Children
            | Self::Finished => None,
            Self::Queue => Some(24 * 60 * MINUTE),
            Self::Provision => Some(6 * 60 * MINUTE),
            Self::Isolate | Self::Undo | Self::Collect | Self::Network | Self::Files => {
                Some(60 * MINUTE)
            }
            Self::Spawn | Self::Store => Some(5 * MINUTE),
            Self::Drain | Self::Measure | Self::Cgroup => Some(MINUTE),
            Self::Kill => Some(Duration::from_secs(2)),
        }
    }

    /// For `blocked_on`.
    pub(super) fn describe(self) -> &'static str {
        match self {
            Self::Undo => "releasing what an earlier engine had acquired",
            Self::Queue => "waiting for the parent to start",
            Self::Provision => "preparing the root and files",
            Self::Isolate => "preparing the cgroup and network",
            Self::Created => "waiting to be started",
            Self::Spawn => "starting the process",
            Self::Run => "running",
            Self::Dismiss | Self::Children => "waiting for the children to end",
            Self::Terminate => "waiting for the command to obey the stop signal",
            Self::Kill => "waiting for the killed processes to die",
            Self::Drain => "delivering the output",
            Self::Measure => "reading the usage",
            Self::Collect => "collecting files",
            Self::Network => "releasing the network",
            Self::Cgroup => "removing the cgroup",
            Self::Files => "removing temporary files",
            Self::Store => "recording the result",
            Self::Finished => "finished",
        }
    }
}
