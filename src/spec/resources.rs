//! What a cgroup enforces, in the terms of the OCI runtime specification. Both a spec's limits and
//! a bundle's `linux.resources` become this. What is `None` or empty is left as it is.

use std::{
    collections::BTreeMap,
    fmt,
    os::unix::fs::{FileTypeExt, MetadataExt},
    path::Path,
};

use serde::{Deserialize, Serialize};

use super::{Cpus, Failure, Limits, Size, Stage};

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
    /// See [`Limits::best_effort`].
    pub is_best_effort: bool,
    /// The job manages cgroups below its own, so that one has every controller.
    pub is_delegated: bool,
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
    pub net_class_id: Option<u32>,
    /// By interface.
    pub net_priorities: Vec<(String, u32)>,
    /// Handles and objects, by device.
    pub rdma: BTreeMap<String, (Option<u32>, Option<u32>)>,
    /// Applied in order, starting from all denied. `None` leaves device access alone.
    pub devices: Option<Vec<DeviceRule>>,
    /// cgroup v2 files by name.
    pub unified: BTreeMap<String, String>,
}

impl Resources {
    /// What a cgroup enforces of `limits`, with no defaults. Looks up the devices that they name.
    pub fn from_limits(limits: &Limits) -> Result<Self, Failure> {
        Self::default().overlaid(limits)
    }

    /// These resources, with every one that `limits` sets replaced.
    pub fn overlaid(mut self, limits: &Limits) -> Result<Self, Failure> {
        let bytes = |size: Option<Size>| size.map(|size| Bound::At(size.0));
        self.memory = bytes(limits.memory).or(self.memory);
        let with_swap = |Size(memory)| Size(memory + limits.swap.map_or(0, |swap| swap.0));
        self.memory_and_swap = bytes(limits.memory.map(with_swap)).or(self.memory_and_swap);
        self.swappiness = limits.swappiness.or(self.swappiness);
        self.memory_reservation = bytes(limits.memory_reservation).or(self.memory_reservation);
        self.memory_kernel_tcp = bytes(limits.tcp_memory).or(self.memory_kernel_tcp);
        self.disable_oom_killer = limits.oom_kill_disable.or(self.disable_oom_killer);
        self.is_best_effort = limits.best_effort.unwrap_or(self.is_best_effort);
        if let Some(cpus) = limits.cpus {
            self.cpu_quota_us = Some(Bound::At(cpus.quota_us));
            self.cpu_period_us = Some(Cpus::PERIOD_US);
        }
        self.realtime_runtime_us = limits
            .cpu_rt_runtime_us
            .map(Into::into)
            .or(self.realtime_runtime_us);
        self.realtime_period_us = limits
            .cpu_rt_period_us
            .map(Into::into)
            .or(self.realtime_period_us);
        self.cpu_shares = limits.cpu_shares.or(self.cpu_shares);
        self.cpuset_cpus = limits.cpuset_cpus.clone().or(self.cpuset_cpus);
        self.cpuset_mems = limits.cpuset_mems.clone().or(self.cpuset_mems);
        let pids = limits.pids.map(|pids| match pids {
            super::Pids::UNLIMITED => Bound::Unlimited,
            super::Pids(count) => Bound::At(count),
        });
        self.pids = pids.or(self.pids);
        self.blkio_weight = limits.blkio_weight.or(self.blkio_weight);
        for (path, &weight) in limits.device_weights.iter().flatten() {
            let device = BlockDevice::at(path)?;
            self.blkio_device_weights.push((device, weight));
        }
        for (path, rate) in limits.device_read_bps.iter().flatten() {
            self.throttle(path, ThrottleKind::ReadBytes, rate.0)?;
        }
        for (path, rate) in limits.device_write_bps.iter().flatten() {
            self.throttle(path, ThrottleKind::WriteBytes, rate.0)?;
        }
        for (path, &rate) in limits.device_read_iops.iter().flatten() {
            self.throttle(path, ThrottleKind::ReadOperations, rate)?;
        }
        for (path, &rate) in limits.device_write_iops.iter().flatten() {
            self.throttle(path, ThrottleKind::WriteOperations, rate)?;
        }
        for (page, bytes) in limits.hugetlb.iter().flatten() {
            self.hugetlb.insert(page_size(page)?, bytes.0);
        }
        Ok(self)
    }

    fn throttle(&mut self, path: &Path, kind: ThrottleKind, rate: u64) -> Result<(), Failure> {
        let device = BlockDevice::at(path)?;
        self.throttles
            .retain(|old| (old.device, old.kind) != (device, kind));
        self.throttles.push(Throttle { device, kind, rate });
        Ok(())
    }

    /// Makes room for the init, which does not count against the limit on processes.
    pub fn allow_for_init(&mut self) {
        if let Some(Bound::At(pids)) = &mut self.pids {
            *pids = pids.saturating_add(1);
        }
    }
}

/// Any spelling of a page size, as the kernel has it in the names of its files.
fn page_size(text: &str) -> Result<String, Failure> {
    match text.parse() {
        Ok(Size(bytes)) if bytes.is_power_of_two() && bytes >= 1 << 10 => {
            let step = (bytes.ilog2() / 10).min(3);
            let unit = ["B", "KB", "MB", "GB"][step as usize];
            Ok(format!("{}{unit}", bytes >> (10 * step)))
        }
        _ => {
            let message = format!("limits.hugetlb: {text:?} is not a page size such as 2MB");
            Err(Failure::new(Stage::Validating, message))
        }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct BlockDevice {
    pub major: u32,
    pub minor: u32,
}

impl BlockDevice {
    fn at(path: &Path) -> Result<Self, Failure> {
        let what = format!("cannot limit I/O on {path:?}");
        let node = path.metadata();
        let node = node.map_err(|error| Failure::io(Stage::Validating, &what, error))?;
        if !node.file_type().is_block_device() {
            let message = format!("{what}: name a block device, such as /dev/sda");
            return Err(Failure::new(Stage::Validating, message));
        }
        Ok(Self {
            major: libc::major(node.rdev()),
            minor: libc::minor(node.rdev()),
        })
    }
}

impl fmt::Display for BlockDevice {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        write!(f, "{}:{}", self.major, self.minor)
    }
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
    pub const EVERYTHING: Self = Self {
        allow: true,
        kind: None,
        major: None,
        minor: None,
        read: true,
        write: true,
        mknod: true,
    };
    /// Any node may be made. Whether it can be opened is for other rules to say.
    pub const ANY_MKNOD: Self = Self {
        read: false,
        write: false,
        ..Self::EVERYTHING
    };

    /// What every container may use: the [standard nodes](super::blueprint::Node::standard),
    /// `ptmx` and its own terminals.
    pub fn standard() -> impl Iterator<Item = Self> {
        // As in runc, the last is `/dev/net/tun`, of use only with its node and `CAP_NET_ADMIN`.
        let nodes = [
            (1, 3),
            (1, 5),
            (1, 7),
            (1, 8),
            (1, 9),
            (5, 0),
            (5, 2),
            (10, 200),
        ];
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
