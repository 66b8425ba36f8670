//! What a cgroup enforces, in the terms of the OCI runtime specification. Both a spec's limits and
//! a bundle's `linux.resources` become this. What is `None` or empty is left as it is.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Bound {
    Unlimited,
    At(u64),
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Resources {
    pub memory: Option<Bound>,
    /// Memory and swap together.
    pub memory_and_swap: Option<Bound>,
    pub memory_reservation: Option<Bound>,
    pub memory_kernel_tcp: Option<Bound>,
    pub swappiness: Option<u64>,
    pub disable_oom_killer: Option<bool>,
    /// Refuse a memory limit below the present use.
    pub check_memory_before_update: bool,
    pub cpu_shares: Option<u64>,
    pub cpu_quota_us: Option<Bound>,
    pub cpu_period_us: Option<u64>,
    pub cpu_burst_us: Option<u64>,
    pub cpu_idle: Option<i64>,
    pub realtime_runtime_us: Option<i64>,
    pub realtime_period_us: Option<u64>,
    pub cpuset_cpus: Option<String>,
    pub cpuset_mems: Option<String>,
    pub pids: Option<Bound>,
    pub blkio_weight: Option<u16>,
    pub blkio_device_weights: Vec<(BlockDevice, u16)>,
    pub throttles: Vec<Throttle>,
    /// Bytes by page size, spelled as the kernel does: `2MB`, `1GB`.
    pub hugetlb: BTreeMap<String, u64>,
    /// Applied in order, starting from all denied. `None` leaves device access alone.
    pub devices: Option<Vec<DeviceRule>>,
    /// cgroup v2 files by name.
    pub unified: BTreeMap<String, String>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct BlockDevice {
    pub major: u32,
    pub minor: u32,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Throttle {
    pub device: BlockDevice,
    pub kind: ThrottleKind,
    /// Each second; 0 lifts the limit.
    pub rate: u64,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum ThrottleKind {
    ReadBytes,
    WriteBytes,
    ReadOperations,
    WriteOperations,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub enum DeviceKind {
    Char,
    Block,
}

/// `None` matches every kind or number.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct DeviceRule {
    pub allow: bool,
    pub kind: Option<DeviceKind>,
    pub major: Option<u32>,
    pub minor: Option<u32>,
    pub read: bool,
    pub write: bool,
    pub mknod: bool,
}

impl DeviceRule {
    /// What every container may use: the [standard nodes](super::blueprint::Node::standard),
    /// `ptmx` and its own terminals.
    pub fn standard() -> impl Iterator<Item = Self> {
        let nodes = [(1, 3), (1, 5), (1, 7), (1, 8), (1, 9), (5, 0), (5, 2)];
        let nodes = nodes.into_iter().map(|(major, minor)| (major, Some(minor)));
        nodes.chain([(136, None)]).map(|(major, minor)| Self {
            allow: true,
            kind: Some(DeviceKind::Char),
            major: Some(major),
            minor,
            read: true,
            write: true,
            mknod: true,
        })
    }
}
