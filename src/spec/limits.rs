//! The limits of a spec.

use std::{collections::BTreeMap, path::PathBuf};

use serde::{Deserialize, Serialize};

use super::{Cpus, Pids, Size, Span};

/// Declares each limit once: as an optional field, and as a part of [`Limits::merged`].
macro_rules! limits {
    ($($(#[$doc:meta])* $name:ident: $type:ty,)*) => {
        #[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
        #[serde(default, deny_unknown_fields)]
        pub struct Limits {
            $($(#[$doc])* #[serde(skip_serializing_if = "Option::is_none")] pub $name: Option<$type>,)*
        }

        impl Limits {
            /// These limits, with every one that `change` sets replaced.
            pub fn merged(&self, change: &Self) -> Self {
                Self { $($name: change.$name.as_ref().or(self.$name.as_ref()).cloned(),)* }
            }
        }
    };
}

limits! {
    /// Memory and swap together.
    memory: Size,
    /// Swap that it may use beyond that.
    swap: Size,
    /// From 0 to 100, on cgroup v1.
    swappiness: u64,
    /// What the container keeps when the host is short of memory.
    memory_reservation: Size,
    /// The buffers of its TCP sockets, on cgroup v1.
    tcp_memory: Size,
    /// At its memory limit the job waits, and is not killed. On cgroup v1.
    oom_kill_disable: bool,
    /// The last three are left out where the kernel cannot enforce them, as Docker does.
    best_effort: bool,
    /// Both streams together.
    output: Size,
    /// The sandbox, `/tmp` and the writable layer together.
    disk: Size,
    cpus: Cpus,
    /// Relative weight from 2 to 262144, where 1024 is the usual.
    cpu_shares: u64,
    /// Microseconds of real-time scheduling in each period, on cgroup v1.
    cpu_rt_runtime_us: u32,
    cpu_rt_period_us: u32,
    /// The CPUs to run on, such as `0-3,7`.
    cpuset_cpus: String,
    /// The memory nodes to allocate from.
    cpuset_mems: String,
    pids: Pids,
    time: Span,
    cpu_time: Span,
    /// Relative weight of block I/O, from 10 to 1000.
    blkio_weight: u16,
    /// The same, by the host path of a block device.
    device_weights: BTreeMap<PathBuf, u16>,
    /// Bytes a second, by the host path of a block device.
    device_read_bps: BTreeMap<PathBuf, Size>,
    device_write_bps: BTreeMap<PathBuf, Size>,
    /// Operations a second, by the host path of a block device.
    device_read_iops: BTreeMap<PathBuf, u64>,
    device_write_iops: BTreeMap<PathBuf, u64>,
    /// Bytes of huge pages, by page size such as `2MB`.
    hugetlb: BTreeMap<String, Size>,
}
