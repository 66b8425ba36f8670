//! `linux.resources`, which is also what `update` reads.

use std::collections::BTreeMap;

use super::{config::sections, invalid, look_up, unsupported};
use crate::spec::{
    SpecError,
    resources::{BlockDevice, Bound, DeviceKind, DeviceRule, Resources, Throttle, ThrottleKind},
};

sections! {
    ResourcesConfig {
        devices: Vec<DeviceAccess>,
        memory: Memory,
        cpu: Cpu,
        pids: Pids,
        #[serde(rename = "blockIO")]
        block_io: BlockIo,
        hugepage_limits: Vec<HugePages>,
        network: Network,
        rdma: BTreeMap<String, Rdma>,
        unified: BTreeMap<String, String>,
    }

    DeviceAccess {
        allow: bool,
        r#type: String,
        major: Option<i64>,
        minor: Option<i64>,
        access: String,
    }

    Memory {
        limit: i64,
        reservation: i64,
        swap: i64,
        kernel: i64,
        #[serde(rename = "kernelTCP")]
        kernel_tcp: i64,
        swappiness: Option<u64>,
        #[serde(rename = "disableOOMKiller")]
        disable_oom_killer: bool,
        check_before_update: bool,
    }

    Cpu {
        shares: u64,
        quota: i64,
        burst: Option<u64>,
        period: u64,
        realtime_runtime: i64,
        realtime_period: u64,
        cpus: String,
        mems: String,
        idle: Option<i64>,
    }

    Pids {
        limit: Option<i64>,
    }

    BlockIo {
        weight: u16,
        leaf_weight: u16,
        weight_device: Vec<DeviceSetting>,
        throttle_read_bps_device: Vec<DeviceSetting>,
        throttle_write_bps_device: Vec<DeviceSetting>,
        #[serde(rename = "throttleReadIOPSDevice")]
        throttle_read_iops_device: Vec<DeviceSetting>,
        #[serde(rename = "throttleWriteIOPSDevice")]
        throttle_write_iops_device: Vec<DeviceSetting>,
    }

    DeviceSetting {
        major: u32,
        minor: u32,
        weight: u16,
        leaf_weight: u16,
        rate: u64,
    }

    HugePages {
        page_size: String,
        limit: u64,
    }

    Network {
        #[serde(rename = "classID")]
        class_id: u32,
        priorities: Vec<Priority>,
    }

    Priority {
        name: String,
        priority: u32,
    }

    Rdma {
        hca_handles: Option<u32>,
        hca_objects: Option<u32>,
    }
}

/// Callers write 0 for "not set" and -1 for "no limit".
pub fn bound(value: i64) -> Option<Bound> {
    given(value).map(|value| u64::try_from(value).map_or(Bound::Unlimited, Bound::At))
}

fn given<T: Default + PartialEq>(value: T) -> Option<T> {
    Some(value).filter(|value| *value != T::default())
}

impl ResourcesConfig {
    /// All but the device rules. Before version 1.3 a pids limit of 0 meant none.
    pub fn convert(
        &self,
        zero_pids_is_a_limit: bool,
        warnings: &mut Vec<String>,
    ) -> Result<Resources, SpecError> {
        let Self {
            memory,
            cpu,
            block_io: io,
            ..
        } = self;
        self.check()?;
        if memory.kernel > 0 {
            warnings.push(
                "ignoring linux.resources.memory.kernel, which Linux no longer enforces".into(),
            );
        }
        let weighted = io.weight_device.iter().filter(|device| device.weight != 0);
        let huge_pages = self.hugepage_limits.iter();
        Ok(Resources {
            is_best_effort: false,
            is_delegated: false,
            memory: bound(memory.limit),
            memory_and_swap: bound(memory.swap),
            memory_reservation: bound(memory.reservation),
            memory_kernel_tcp: bound(memory.kernel_tcp),
            // Some callers write -1 as an unsigned number.
            swappiness: memory.swappiness.filter(|value| *value != u64::MAX),
            disable_oom_killer: given(memory.disable_oom_killer),
            check_memory_before_update: memory.check_before_update,
            cpu_shares: given(cpu.shares),
            cpu_quota_us: bound(cpu.quota),
            cpu_period_us: given(cpu.period),
            cpu_burst_us: cpu.burst,
            cpu_idle: cpu.idle,
            realtime_runtime_us: given(cpu.realtime_runtime),
            realtime_period_us: given(cpu.realtime_period),
            cpuset_cpus: given(cpu.cpus.clone()),
            cpuset_mems: given(cpu.mems.clone()),
            pids: match self.pids.limit {
                // The process itself needs one.
                Some(0) if zero_pids_is_a_limit => Some(Bound::At(1)),
                limit => limit.and_then(bound),
            },
            blkio_weight: given(io.weight),
            blkio_device_weights: weighted
                .map(|setting| (setting.device(), setting.weight))
                .collect(),
            throttles: io.throttles(),
            hugetlb: huge_pages
                .map(|pages| (pages.page_size.clone(), pages.limit))
                .collect(),
            net_class_id: given(self.network.class_id),
            net_priorities: (self.network.priorities.iter())
                .map(|it| (it.name.clone(), it.priority))
                .collect(),
            rdma: (self.rdma.iter())
                .map(|(name, it)| (name.clone(), (it.hca_handles, it.hca_objects)))
                .collect(),
            unified: self.unified.clone(),
            devices: None,
        })
    }

    fn check(&self) -> Result<(), SpecError> {
        let io = &self.block_io;
        if io.leaf_weight != 0
            || io
                .weight_device
                .iter()
                .any(|device| device.leaf_weight != 0)
        {
            return Err(unsupported("linux.resources.blockIO.leafWeight"));
        }
        // Both become the names of files.
        let sizes = self.hugepage_limits.iter().map(|pages| &pages.page_size);
        let odd = |name: &&String| name.is_empty() || name.starts_with('.') || name.contains('/');
        match sizes.chain(self.unified.keys()).find(odd) {
            Some(name) => Err(invalid(
                "linux.resources",
                format!("{name:?} names no cgroup file"),
            )),
            None => Ok(()),
        }
    }

    /// The bundle's rules, then those that every container gets.
    pub(super) fn device_rules(&self) -> Result<Vec<DeviceRule>, SpecError> {
        let make_any = [DeviceKind::Char, DeviceKind::Block].map(|kind| DeviceRule {
            allow: true,
            kind: Some(kind),
            major: None,
            minor: None,
            read: false,
            write: false,
            mknod: true,
        });
        let usual = make_any.into_iter().chain(DeviceRule::standard());
        self.devices
            .iter()
            .map(DeviceAccess::convert)
            .chain(usual.map(Ok))
            .collect()
    }
}

impl DeviceAccess {
    fn convert(&self) -> Result<DeviceRule, SpecError> {
        const FIELD: &str = "linux.resources.devices";
        let kinds = [
            ("a", None),
            ("c", Some(DeviceKind::Char)),
            ("b", Some(DeviceKind::Block)),
        ];
        let number = |number: Option<i64>| match number {
            None | Some(-1) => Ok(None),
            Some(number) => (number.try_into().map(Some))
                .map_err(|_| invalid(FIELD, format!("{number} is not a device number"))),
        };
        if !self.access.chars().all(|letter| "rwm".contains(letter)) {
            return Err(invalid(
                FIELD,
                format!("access {:?} must be made of r, w and m", self.access),
            ));
        }
        let has = |letter| self.access.is_empty() || self.access.contains(letter);
        Ok(DeviceRule {
            allow: self.allow,
            kind: if self.r#type.is_empty() {
                None
            } else {
                look_up(FIELD, &kinds, &self.r#type)?
            },
            major: number(self.major)?,
            minor: number(self.minor)?,
            read: has('r'),
            write: has('w'),
            mknod: has('m'),
        })
    }
}

impl BlockIo {
    fn throttles(&self) -> Vec<Throttle> {
        let lists = [
            (ThrottleKind::ReadBytes, &self.throttle_read_bps_device),
            (ThrottleKind::WriteBytes, &self.throttle_write_bps_device),
            (
                ThrottleKind::ReadOperations,
                &self.throttle_read_iops_device,
            ),
            (
                ThrottleKind::WriteOperations,
                &self.throttle_write_iops_device,
            ),
        ];
        let throttles = lists.into_iter().flat_map(|(kind, list)| {
            list.iter().map(move |setting| Throttle {
                device: setting.device(),
                kind,
                rate: setting.rate,
            })
        });
        throttles.collect()
    }
}

impl DeviceSetting {
    fn device(&self) -> BlockDevice {
        BlockDevice {
            major: self.major,
            minor: self.minor,
        }
    }
}
