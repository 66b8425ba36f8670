//! The entries of a journal. Every name here is stored on disk, so none may change.
//! Only the spec and the status, whose forms are those of the API, and the small records that a
//! resource defines for itself are used as they are.

use std::{collections::BTreeMap, path::PathBuf, sync::Arc, time::Duration};

use serde::{Deserialize, Serialize};

use crate::{
    cgroup::{Handle, Lease, Parent},
    journal::Record,
    launch::{Inventory, bundle::Extras},
    lifecycle::{self, Machine},
    network::{Attachment, Bridged},
    spawn::Identity,
    spec::{self, Id, Limit, Signal, Spec, Status, blueprint},
};

/// A later entry replaces an earlier one of its kind and id.
#[derive(Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Entry {
    Engine {
        boot: String,
        cgroups: Parent,
    },
    Spec {
        id: Id,
        spec: Arc<Spec>,
        submitted: Option<Arc<Spec>>,
    },
    State(Box<State>),
    /// What `exec` has to repeat. A filter is large and shared, so it stands apart.
    Process {
        id: Id,
        process: Box<Process>,
        filter: Option<u64>,
    },
    Filter {
        key: u64,
        filter: Filter,
    },
    Finished(Box<Record>),
    /// The launch was refused after all, or left no result.
    Dropped {
        id: Id,
    },
}

#[derive(Serialize, Deserialize)]
pub struct State {
    /// Its spec is not stored here.
    #[serde(with = "BriefStatus")]
    pub status: Status,
    pub intent: Intent,
    #[serde(rename = "holdings")]
    pub resources: Resources,
}

fn empty_spec() -> Arc<Spec> {
    thread_local!(static EMPTY: Arc<Spec> = Arc::default());
    EMPTY.with(Arc::clone)
}

/// A status without the fields that say nothing. A launch writes four of these.
#[derive(Serialize, Deserialize)]
#[serde(remote = "Status")]
struct BriefStatus {
    id: Id,
    state: spec::State,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    outcome: Option<spec::Outcome>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    exit_code: Option<i32>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    signal: Option<i32>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pid: Option<i32>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    error: Option<spec::Failure>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    blocked_on: Option<spec::BlockedOn>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    oom: Option<spec::Oom>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    stdout_path: Option<PathBuf>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    stderr_path: Option<PathBuf>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    sandbox_path: Option<PathBuf>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    usage: Option<spec::Usage>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    stopped_by: Option<String>,
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    limits_hit: Vec<Limit>,
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    addresses: Vec<String>,
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    published: Vec<spec::Publish>,
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    port_violations: Vec<spec::PortViolation>,
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    recycled: Vec<spec::Recycled>,
    #[serde(default, skip_serializing_if = "BTreeMap::is_empty")]
    collected: BTreeMap<String, spec::Content>,
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    paused: bool,
    #[serde(skip, default = "empty_spec")]
    spec: Arc<Spec>,
    #[serde(skip)]
    name: Option<Id>,
    #[serde(skip)]
    restarts: Option<u32>,
    #[serde(skip)]
    health: Option<Box<spec::Health>>,
    output_complete: bool,
    times: BTreeMap<spec::State, spec::Timestamp>,
}

impl Entry {
    pub fn state(machine: &Machine, inventory: Inventory, ephemeral: bool) -> Self {
        Self::State(Box::new(State {
            status: machine.status().clone(),
            intent: machine.intent().clone().into(),
            resources: Resources {
                ephemeral,
                ..inventory.into()
            },
        }))
    }
}

/// A value that is converted to or from its stored form, also inside an `Option` or a `Vec`.
trait Convert<To> {
    fn convert(self) -> To;
}

macro_rules! stored_as_it_is {
    ($($kind:ty),*) => {$(
        impl Convert<$kind> for $kind {
            fn convert(self) -> Self {
                self
            }
        }
    )*};
}
stored_as_it_is!(
    bool, i32, u16, u32, u64, String, PathBuf, Duration, Limit, Signal
);
stored_as_it_is!(
    Lease,
    Handle,
    Identity,
    Box<Attachment>,
    Box<Bridged>,
    Arc<Extras>
);

impl<T: Convert<U>, U> Convert<Option<U>> for Option<T> {
    fn convert(self) -> Option<U> {
        self.map(T::convert)
    }
}

impl<T: Convert<U>, U> Convert<Vec<U>> for Vec<T> {
    fn convert(self) -> Vec<U> {
        self.into_iter().map(T::convert).collect()
    }
}

macro_rules! conversion {
    ($from:ty => $to:ty, |$value:ident| $body:expr) => {
        impl From<$from> for $to {
            fn from($value: $from) -> Self {
                $body
            }
        }

        impl Convert<$to> for $from {
            fn convert(self) -> $to {
                self.into()
            }
        }
    };
}

/// Declares the stored twin of a struct, with conversions both ways. A field that is added to the
/// struct, or renamed there, does not compile until it is dealt with here. The fields after `-`
/// are not stored, and those after `+` are only stored.
macro_rules! stored {
    ($($name:ident for $inner:ty { $($(#[$meta:meta])* $field:ident: $kind:ty,)* }
        $(- { $($lost:ident),* })? $(+ { $($(#[$more:meta])* $own:ident: $own_kind:ty,)* })?)*) => {$(
        #[derive(Default, Serialize, Deserialize)]
        #[serde(default)]
        pub struct $name {
            $($(#[$meta])* pub $field: $kind,)*
            $($($(#[$more])* pub $own: $own_kind,)*)?
        }
        conversion!($inner => $name, |value| Self { $($field: value.$field.convert(),)* $($($own: Default::default(),)*)? });
        conversion!($name => $inner, |value| Self { $($field: value.$field.convert(),)* $($($lost: Default::default(),)*)? });
    )*};
}

stored! {
    Resources for Inventory {
        #[serde(skip_serializing_if = "Option::is_none")]
        cgroup: Option<Lease>,
        #[serde(skip_serializing_if = "Option::is_none")]
        attachment: Option<Box<Attachment>>,
        #[serde(skip_serializing_if = "Option::is_none")]
        process: Option<Identity>,
        #[serde(skip_serializing_if = "Option::is_none")]
        stop_signal: Option<Signal>,
        #[serde(skip_serializing_if = "Option::is_none")]
        cgroup_at: Option<Handle>,
        #[serde(skip_serializing_if = "Option::is_none")]
        bridged: Option<Box<Bridged>>,
        #[serde(skip_serializing_if = "Option::is_none")]
        scratch: Option<u64>,
        #[serde(skip_serializing_if = "std::ops::Not::not")]
        is_shifted: bool,
        #[serde(skip_serializing_if = "Option::is_none")]
        extras: Option<Arc<Extras>>,
        #[serde(skip_serializing_if = "std::ops::Not::not")]
        writes_start_note: bool,
    } + {
        #[serde(rename = "fleeting")]
        ephemeral: bool,
    }
    Intent for lifecycle::Intent {
        step: Step,
        entered: Duration,
        #[serde(skip_serializing_if = "Option::is_none")]
        started: Option<Duration>,
        #[serde(skip_serializing_if = "Option::is_none")]
        cause: Option<Cause>,
        #[serde(skip_serializing_if = "Option::is_none")]
        signal: Option<Signal>,
        #[serde(skip_serializing_if = "Option::is_none")]
        grace: Option<Duration>,
        #[serde(skip_serializing_if = "std::ops::Not::not")]
        held: bool,
        #[serde(skip_serializing_if = "std::ops::Not::not")]
        paused_by_engine: bool,
    }
    Process for blueprint::Process {
        args: Vec<String>,
        env: Vec<String>,
        cwd: PathBuf,
        uid: u32,
        gid: u32,
        groups: Vec<u32>,
        #[serde(skip_serializing_if = "Option::is_none")]
        umask: Option<u32>,
        capabilities: Capabilities,
        rlimits: Vec<Rlimit>,
        no_new_privileges: bool,
        #[serde(skip_serializing_if = "Option::is_none")]
        terminal: Option<TerminalSize>,
        #[serde(skip_serializing_if = "Option::is_none")]
        oom_score_adj: Option<i32>,
        #[serde(skip_serializing_if = "Option::is_none")]
        apparmor_profile: Option<String>,
        #[serde(skip_serializing_if = "Option::is_none")]
        selinux_label: Option<String>,
        #[serde(skip_serializing_if = "Option::is_none")]
        scheduler: Option<Scheduler>,
        #[serde(skip_serializing_if = "Option::is_none")]
        io_priority: Option<u32>,
        #[serde(skip_serializing_if = "Option::is_none")]
        personality: Option<u32>,
        #[serde(skip_serializing_if = "Option::is_none")]
        cpu_affinity: Option<Vec<u32>>,
        #[serde(skip_serializing_if = "Option::is_none")]
        memory_policy: Option<MemoryPolicy>,
    } - { seccomp }
    Capabilities for blueprint::Capabilities { bounding: u64, effective: u64, permitted: u64, inheritable: u64, ambient: u64, }
    Rlimit for blueprint::Rlimit { resource: u32, soft: u64, hard: u64, }
    TerminalSize for blueprint::TerminalSize { rows: u16, columns: u16, }
    Filter for blueprint::Filter { instructions: Vec<u64>, flags: u32, }
    Scheduler for blueprint::Scheduler { policy: u32, flags: u64, nice: i32, priority: u32, runtime: u64, deadline: u64, period: u64, }
    MemoryPolicy for blueprint::MemoryPolicy { mode: u32, nodes: Vec<u32>, }
}

/// The same for an enum.
macro_rules! stored_enum {
    ($($name:ident for $inner:ty { $($(#[$meta:meta])* $variant:ident $(($value:ident: $kind:ty))?,)* })*) => {$(
        #[derive(Clone, Copy, Default, Serialize, Deserialize)]
        #[serde(rename_all = "snake_case")]
        pub enum $name {
            $($(#[$meta])* $variant $(($kind))?,)*
        }
        conversion!($inner => $name, |value| {
            type Inner = $inner;
            match value { $(Inner::$variant $(($value))? => Self::$variant $(($value))?,)* }
        });
        conversion!($name => $inner, |value| match value { $($name::$variant $(($value))? => Self::$variant $(($value))?,)* });
    )*};
}

stored_enum! {
    Step for lifecycle::Step {
        #[default]
        Undo, Queue, Provision, Isolate, Created, Spawn, Run, Dismiss, Terminate, Kill, Children,
        Drain, Measure, Collect, Network, Cgroup, Files, Store, Finished,
    }
    Cause for lifecycle::Cause { Stopped, Exceeded(limit: Limit), StartFailed, #[default] Lost, }
}
