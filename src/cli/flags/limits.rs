//! The flags for `limits` and `ports`: all that can also be changed in a live container.

use std::{collections::BTreeMap, path::PathBuf};

use clap::Args;

use super::{here, values};
use crate::{
    cli::Result,
    spec::{Cpus, Limits, Pids, PortRange, Size, Span, Update},
};

#[derive(Args)]
#[command(next_help_heading = "Limits")]
pub struct LimitFlags {
    /// Memory and swap together, such as 64m or 1.5g
    #[arg(short, long, value_name = "SIZE")]
    memory: Option<Size>,
    /// Swap that it may use beyond --memory
    #[arg(long, value_name = "SIZE")]
    swap: Option<Size>,
    /// How readily its memory is swapped, from 0 to 100; only on cgroup v1
    #[arg(long, value_name = "N")]
    memory_swappiness: Option<u64>,
    /// Memory that it keeps when the host is short
    #[arg(long, value_name = "SIZE")]
    memory_reservation: Option<Size>,
    /// The buffers of its TCP sockets; only on cgroup v1
    #[arg(long, value_name = "SIZE")]
    tcp_memory: Option<Size>,
    /// At its memory limit let it wait, and kill nothing; only on cgroup v1
    #[arg(long)]
    oom_kill_disable: bool,
    /// Stdout and stderr together
    #[arg(long, value_name = "SIZE")]
    max_output: Option<Size>,
    /// The sandbox, /tmp and the writable layer together
    #[arg(long, value_name = "SIZE")]
    max_disk: Option<Size>,
    /// Time from the start of the command: seconds, or 250ms, 1m30s
    #[arg(long, value_name = "TIME")]
    timeout: Option<Span>,
    /// Processor time of all its processes
    #[arg(long, value_name = "TIME")]
    cpu_time: Option<Span>,
    /// How many processors' worth of time it may use, such as 0.5
    #[arg(long, value_name = "N")]
    cpus: Option<Cpus>,
    /// Its weight when processors are busy, from 2 to 262144; 1024 is usual
    #[arg(short, long, value_name = "N")]
    cpu_shares: Option<u64>,
    /// Its time for real-time scheduling in each period; only on cgroup v1
    #[arg(long, value_name = "MICROSECONDS")]
    cpu_rt_runtime: Option<u32>,
    /// The length of that period
    #[arg(long, value_name = "MICROSECONDS")]
    cpu_rt_period: Option<u32>,
    /// The processors to run on, such as 0-3,7
    #[arg(long, value_name = "LIST")]
    cpuset_cpus: Option<String>,
    /// The memory nodes to allocate from
    #[arg(long, value_name = "LIST")]
    cpuset_mems: Option<String>,
    /// Processes and threads, or -1 for no limit [default: 4096]
    #[arg(long, value_name = "N", allow_negative_numbers = true)]
    pids_limit: Option<Pids>,
    /// Its weight when disks are busy, from 10 to 1000
    #[arg(long, value_name = "N")]
    blkio_weight: Option<u16>,
    /// The same for one block device; repeatable
    #[arg(long, value_name = "DEVICE:N", value_parser = values::pair::<PathBuf, u16>)]
    blkio_weight_device: Vec<(PathBuf, u16)>,
    /// Bytes a second read from a block device; repeatable
    #[arg(long, value_name = "DEVICE:SIZE", value_parser = values::pair::<PathBuf, Size>)]
    device_read_bps: Vec<(PathBuf, Size)>,
    /// Bytes a second written to a block device; repeatable
    #[arg(long, value_name = "DEVICE:SIZE", value_parser = values::pair::<PathBuf, Size>)]
    device_write_bps: Vec<(PathBuf, Size)>,
    /// Reads a second from a block device; repeatable
    #[arg(long, value_name = "DEVICE:N", value_parser = values::pair::<PathBuf, u64>)]
    device_read_iops: Vec<(PathBuf, u64)>,
    /// Writes a second to a block device; repeatable
    #[arg(long, value_name = "DEVICE:N", value_parser = values::pair::<PathBuf, u64>)]
    device_write_iops: Vec<(PathBuf, u64)>,
    /// Huge pages of one size, such as 2MB:1g; repeatable
    #[arg(long, value_name = "PAGE:SIZE", value_parser = values::pair::<String, Size>)]
    hugetlb: Vec<(String, Size)>,
    /// All that it may listen on in the host network, such as 80,31000-31005; '' allows none
    #[arg(long, value_name = "RANGES", value_parser = values::port_ranges)]
    ports: Vec<Box<[PortRange]>>,
}

fn given<K: Ord, V>(pairs: Vec<(K, V)>) -> Option<BTreeMap<K, V>> {
    (!pairs.is_empty()).then(|| pairs.into_iter().collect())
}

impl LimitFlags {
    pub fn into_update(self) -> Result<Update> {
        let mut limits = Limits {
            memory: self.memory,
            swap: self.swap,
            swappiness: self.memory_swappiness,
            memory_reservation: self.memory_reservation,
            tcp_memory: self.tcp_memory,
            oom_kill_disable: self.oom_kill_disable.then_some(true),
            best_effort: None,
            device_weights: given(self.blkio_weight_device),
            output: self.max_output,
            disk: self.max_disk,
            cpus: self.cpus,
            cpu_shares: self.cpu_shares,
            cpu_rt_runtime_us: self.cpu_rt_runtime,
            cpu_rt_period_us: self.cpu_rt_period,
            cpuset_cpus: self.cpuset_cpus,
            cpuset_mems: self.cpuset_mems,
            pids: self.pids_limit,
            time: self.timeout,
            cpu_time: self.cpu_time,
            blkio_weight: self.blkio_weight,
            device_read_bps: given(self.device_read_bps),
            device_write_bps: given(self.device_write_bps),
            device_read_iops: given(self.device_read_iops),
            device_write_iops: given(self.device_write_iops),
            hugetlb: given(self.hugetlb),
        };
        limits.make_absolute(&here());
        let ports = (!self.ports.is_empty()).then(|| self.ports.concat());
        let update = Update {
            limits,
            ports,
            endpoints: None,
        };
        update.validate()?;
        Ok(update)
    }
}
