//! What a hierarchy can do, named once for both cgroup versions.

use std::fmt;

use serde::{Deserialize, Serialize};

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Controller {
    Memory,
    Cpu,
    Cpuacct,
    Pids,
    Devices,
    Freezer,
    Cpuset,
    Io,
    Hugetlb,
    Rdma,
    Misc,
    NetCls,
    NetPrio,
}

impl Controller {
    /// Every container has these where the host does: they report its usage, and keep a job with
    /// thousands of threads from starving its engine. The others are joined when first needed.
    pub(super) const BASE: [Self; 4] = [Self::Memory, Self::Cpu, Self::Cpuacct, Self::Pids];
    /// Controllers on v1, but part of every v2 cgroup.
    pub(super) const BUILT_IN: [Self; 3] = [Self::Cpuacct, Self::Devices, Self::Freezer];

    pub(super) fn named(name: &str) -> Option<Self> {
        Some(match name {
            "memory" => Self::Memory,
            "cpu" => Self::Cpu,
            "cpuacct" => Self::Cpuacct,
            "pids" => Self::Pids,
            "devices" => Self::Devices,
            "freezer" => Self::Freezer,
            "cpuset" => Self::Cpuset,
            "io" | "blkio" => Self::Io,
            "hugetlb" => Self::Hugetlb,
            "rdma" => Self::Rdma,
            "misc" => Self::Misc,
            "net_cls" => Self::NetCls,
            "net_prio" => Self::NetPrio,
            _ => return None,
        })
    }
}

impl fmt::Display for Controller {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        self.serialize(f)
    }
}
