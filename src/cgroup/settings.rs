//! Translates resources into the control files of either cgroup version. No I/O.

use std::fmt::Display;

use super::{Controller, Parent, devices, parent::refusal};
use crate::spec::{
    Failure,
    resources::{BlockDevice, Bound, Resources, Throttle, ThrottleKind},
};

/// The kernel's ceiling on `pid_max`, above which `pids.max` takes no number.
const MOST_PIDS: u64 = 4 << 20;

/// One write to a control file.
#[derive(Debug, PartialEq)]
pub struct Setting {
    pub controller: Controller,
    /// What the user asked for, for messages.
    pub limit: &'static str,
    pub file: String,
    pub value: String,
    /// The file and value to use on a kernel that lacks `file`.
    pub otherwise: Option<(&'static str, String)>,
    /// It is no error if the kernel takes the value and ignores it.
    pub is_best_effort: bool,
}

impl Setting {
    /// Whether a new cgroup has this value anyway. Writing the CPU ones visits every cgroup.
    pub fn is_initial(&self) -> bool {
        matches!(
            (self.file.as_str(), self.value.as_str()),
            ("cpu.cfs_period_us", "100000")
                | ("cpu.cfs_quota_us", "-1")
                | ("cpu.max", "max" | "max 100000")
                | ("cpu.shares", "1024")
                | ("cpu.weight", "100")
                | ("pids.max", "max")
        )
    }
}

/// All but the device rules, which are only checked. In an order that suits a new cgroup.
pub fn of(parent: &Parent, resources: &Resources) -> Result<Vec<Setting>, Failure> {
    let mut list = List {
        parent,
        settings: Vec::new(),
        is_best_effort: resources.is_best_effort,
    };
    list.memory(resources)?;
    list.cpu(resources)?;
    list.io(resources)?;
    list.others(resources)?;
    list.network(resources)?;
    list.by_file_name(resources)?;
    if let Some(rules) = &resources.devices
        && !parent
            .enforcer(Controller::Devices, devices::LIMIT)?
            .unified
    {
        devices::v1_list(rules)?;
    }
    Ok(list.settings)
}

struct List<'a> {
    parent: &'a Parent,
    settings: Vec<Setting>,
    is_best_effort: bool,
}

impl List<'_> {
    fn is_v2(&self, controller: Controller) -> bool {
        self.parent.hierarchy(controller).is_some_and(|h| h.unified)
    }

    fn add(
        &mut self,
        controller: Controller,
        limit: &'static str,
        file: &str,
        value: Option<impl Display>,
    ) -> Result<(), Failure> {
        if let Some(value) = value {
            self.parent.require(controller, limit)?;
            self.settings.push(Setting {
                controller,
                limit,
                file: file.to_owned(),
                value: value.to_string(),
                otherwise: None,
                is_best_effort: self.is_best_effort,
            });
        }
        Ok(())
    }

    /// No limit is what a missing controller gives anyway.
    fn bound(
        &mut self,
        controller: Controller,
        limit: &'static str,
        file: &str,
        bound: Option<Bound>,
    ) -> Result<(), Failure> {
        let text = bound.and_then(|bound| match bound {
            Bound::At(value) => Some(value.to_string()),
            Bound::Unlimited if !self.parent.has(controller) => None,
            Bound::Unlimited if self.is_v2(controller) || controller == Controller::Pids => {
                Some("max".to_owned())
            }
            Bound::Unlimited => Some("-1".to_owned()),
        });
        self.add(controller, limit, file, text)
    }

    fn memory(&mut self, resources: &Resources) -> Result<(), Failure> {
        use Controller::Memory;
        let limit = "limits.memory";
        let reservation = "limits.memory_reservation";
        let (memory, total) = match (resources.memory, resources.memory_and_swap) {
            (Some(Bound::Unlimited), None) => (resources.memory, resources.memory),
            (Some(Bound::At(memory)), Some(Bound::At(total))) if total < memory => {
                return Err(refusal(
                    limit,
                    "memory+swap limit should be >= memory limit",
                ));
            }
            both => both,
        };
        let keep_alive = resources.disable_oom_killer.filter(|&disabled| disabled);
        if !self.is_v2(Memory) {
            self.bound(Memory, limit, "memory.limit_in_bytes", memory)?;
            self.bound(Memory, limit, "memory.memsw.limit_in_bytes", total)?;
            let soft = resources.memory_reservation;
            self.bound(Memory, reservation, "memory.soft_limit_in_bytes", soft)?;
            let tcp = resources.memory_kernel_tcp;
            self.bound(Memory, "kernelTCP", "memory.kmem.tcp.limit_in_bytes", tcp)?;
            self.add(
                Memory,
                "swappiness",
                "memory.swappiness",
                resources.swappiness,
            )?;
            let flag = keep_alive.map(u8::from);
            return self.add(Memory, "disableOOMKiller", "memory.oom_control", flag);
        }
        // `swappiness` is a hint that v2 has no file for. runc passes over it, and callers send it.
        if !self.is_best_effort {
            only_v1("disableOOMKiller", keep_alive.is_some())?;
            let tcp = resources.memory_kernel_tcp;
            only_v1("kernelTCP", matches!(tcp, Some(Bound::At(_))))?;
        }
        let swap = match (memory, total) {
            (Some(Bound::At(memory)), Some(Bound::At(total))) => Some(Bound::At(total - memory)),
            (_, Some(Bound::At(_))) => {
                return Err(refusal("a swap limit", "give a memory limit with it"));
            }
            (_, unlimited) => unlimited,
        };
        self.bound(Memory, limit, "memory.max", memory)?;
        self.bound(Memory, limit, "memory.swap.max", swap)?;
        self.bound(
            Memory,
            reservation,
            "memory.low",
            resources.memory_reservation,
        )
    }

    fn cpu(&mut self, resources: &Resources) -> Result<(), Failure> {
        use Controller::Cpu;
        let cpus = "limits.cpus";
        let weight = "limits.cpu_shares";
        let quota = resources.cpu_quota_us;
        let period = resources.cpu_period_us;
        let runtime = resources.realtime_runtime_us;
        let interval = resources.realtime_period_us;
        if self.is_v2(Cpu) {
            only_v1(
                "realtimeRuntime",
                runtime.is_some_and(|runtime| runtime != 0),
            )?;
            self.add(
                Cpu,
                weight,
                "cpu.weight",
                resources.cpu_shares.map(cpu_weight),
            )?;
            let most = match (quota, period) {
                (Some(Bound::At(quota)), Some(period)) => Some(format!("{quota} {period}")),
                (Some(Bound::At(quota)), None) => Some(quota.to_string()),
                (_, Some(period)) => Some(format!("max {period}")),
                (unlimited, None) => unlimited.map(|_| "max".to_owned()),
            };
            self.add(Cpu, cpus, "cpu.max", most)?;
            self.add(Cpu, "burst", "cpu.max.burst", resources.cpu_burst_us)?;
        } else {
            self.add(Cpu, weight, "cpu.shares", resources.cpu_shares)?;
            self.add(Cpu, cpus, "cpu.cfs_period_us", period)?;
            self.bound(Cpu, cpus, "cpu.cfs_quota_us", quota)?;
            self.add(Cpu, "burst", "cpu.cfs_burst_us", resources.cpu_burst_us)?;
            self.add(Cpu, "realtimePeriod", "cpu.rt_period_us", interval)?;
            self.add(Cpu, "realtimeRuntime", "cpu.rt_runtime_us", runtime)?;
        }
        self.add(Cpu, "idle", "cpu.idle", resources.cpu_idle)
    }

    fn io(&mut self, resources: &Resources) -> Result<(), Failure> {
        if let Some(weight) = resources.blkio_weight {
            self.io_weight(None, weight)?;
        }
        for &(device, weight) in &resources.blkio_device_weights {
            self.io_weight(Some(device), weight)?;
        }
        resources
            .throttles
            .iter()
            .try_for_each(|throttle| self.throttle(throttle))
    }

    /// The BFQ scheduler has files of its own, with the v1 range on both versions.
    fn io_weight(&mut self, device: Option<BlockDevice>, weight: u16) -> Result<(), Failure> {
        let limit = "limits.blkio_weight";
        if !(10..=1000).contains(&weight) {
            return Err(refusal(limit, format!("{weight} is not from 10 to 1000")));
        }
        let scaled = 1 + (u32::from(weight) - 10) * 9999 / 990;
        let (bfq, plain, plain_weight) = match (self.is_v2(Controller::Io), device) {
            (true, _) => ("io.bfq.weight", "io.weight", scaled),
            (false, None) => ("blkio.bfq.weight", "blkio.weight", weight.into()),
            (false, Some(_)) => (
                "blkio.bfq.weight_device",
                "blkio.weight_device",
                weight.into(),
            ),
        };
        let device = device
            .map(|device| format!("{device} "))
            .unwrap_or_default();
        self.add(
            Controller::Io,
            limit,
            bfq,
            Some(format!("{device}{weight}")),
        )?;
        if let Some(added) = self.settings.last_mut() {
            added.otherwise = Some((plain, format!("{device}{plain_weight}")));
        }
        Ok(())
    }

    fn throttle(&mut self, &Throttle { device, kind, rate }: &Throttle) -> Result<(), Failure> {
        let (limit, v1, v2) = match kind {
            ThrottleKind::ReadBytes => ("limits.device_read_bps", "read_bps", "rbps"),
            ThrottleKind::WriteBytes => ("limits.device_write_bps", "write_bps", "wbps"),
            ThrottleKind::ReadOperations => ("limits.device_read_iops", "read_iops", "riops"),
            ThrottleKind::WriteOperations => ("limits.device_write_iops", "write_iops", "wiops"),
        };
        let (file, value) = match (self.is_v2(Controller::Io), rate) {
            (true, 0) => ("io.max".to_owned(), format!("{device} {v2}=max")),
            (true, _) => ("io.max".to_owned(), format!("{device} {v2}={rate}")),
            (false, _) => (
                format!("blkio.throttle.{v1}_device"),
                format!("{device} {rate}"),
            ),
        };
        self.add(Controller::Io, limit, &file, Some(value))
    }

    fn others(&mut self, resources: &Resources) -> Result<(), Failure> {
        use Controller::{Cpuset, Hugetlb, Pids};
        let pids = resources.pids.map(|pids| match pids {
            Bound::At(count) => Bound::At(count.min(MOST_PIDS)),
            unlimited => unlimited,
        });
        self.bound(Pids, "limits.pids", "pids.max", pids)?;
        for (limit, file, set) in [
            ("limits.cpuset_cpus", "cpuset.cpus", &resources.cpuset_cpus),
            ("limits.cpuset_mems", "cpuset.mems", &resources.cpuset_mems),
        ] {
            self.add(
                Cpuset,
                limit,
                file,
                set.as_ref().filter(|set| !set.is_empty()),
            )?;
        }
        let limit = "limits.hugetlb";
        let most = if self.is_v2(Hugetlb) {
            "max"
        } else {
            "limit_in_bytes"
        };
        for (size, bytes) in &resources.hugetlb {
            if !size.bytes().all(|byte| byte.is_ascii_alphanumeric()) {
                return Err(refusal(
                    limit,
                    format!("{size:?} is not a page size such as 2MB"),
                ));
            }
            self.add(
                Hugetlb,
                limit,
                &format!("hugetlb.{size}.{most}"),
                Some(bytes),
            )?;
            // With reservations limited too, a job gets an error from mmap and not a SIGBUS later.
            self.add(
                Hugetlb,
                limit,
                &format!("hugetlb.{size}.rsvd.{most}"),
                Some(bytes),
            )?;
        }
        Ok(())
    }

    fn network(&mut self, resources: &Resources) -> Result<(), Failure> {
        use Controller::{NetCls, NetPrio, Rdma};
        self.add(NetCls, "classID", "net_cls.classid", resources.net_class_id)?;
        for (interface, priority) in &resources.net_priorities {
            let value = format!("{interface} {priority}");
            self.add(NetPrio, "priorities", "net_prio.ifpriomap", Some(value))?;
        }
        for (device, &(handles, objects)) in &resources.rdma {
            let counts = [("hca_handle", handles), ("hca_object", objects)].into_iter();
            let counts = counts.filter_map(|(key, count)| Some(format!(" {key}={}", count?)));
            let value = format!("{device}{}", counts.collect::<String>());
            self.add(Rdma, "rdma", "rdma.max", Some(value))?;
        }
        Ok(())
    }

    fn by_file_name(&mut self, resources: &Resources) -> Result<(), Failure> {
        for (file, value) in &resources.unified {
            let refuse = |reason| Err(refusal(&format!("unified resource {file:?}"), reason));
            let controller = match file.split_once('.') {
                Some(("cgroup", "procs" | "threads")) => None,
                // Stands for the core files, being built into every v2 cgroup.
                Some(("cgroup", _)) => Some(Controller::Freezer),
                Some((prefix, _)) => Controller::named(prefix),
                None => None,
            };
            let Some(controller) = controller.filter(|_| !file.contains('/')) else {
                return refuse("it is not a setting in the form CONTROLLER.PARAMETER");
            };
            if self.parent.has(controller) && !self.is_v2(controller) {
                return refuse("this host uses cgroup v1");
            }
            for line in value.lines() {
                self.add(controller, "a unified resource", file, Some(line))?;
            }
        }
        Ok(())
    }
}

fn only_v1(limit: &str, is_set: bool) -> Result<(), Failure> {
    if is_set {
        return Err(refusal(
            limit,
            "cgroup v2 has no such setting; leave it out",
        ));
    }
    Ok(())
}

/// The curve that runc and crun use: 2, 1024 and 262144 shares become 1, 100 and 10000.
pub fn cpu_weight(shares: u64) -> u64 {
    let log = (shares.clamp(2, 262_144) as f64).log2();
    let exponent = (log * log + 125.0 * log) / 612.0 - 7.0 / 34.0;
    (10f64.powf(exponent) - 1e-9).ceil() as u64
}
