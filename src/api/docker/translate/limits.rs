//! The resources of `HostConfig`, which an update has too.

use std::{collections::BTreeMap, path::PathBuf};

use serde::de::DeserializeOwned;

use super::Defaults;
use crate::{
    api::docker::{Error, Result, http::Fields},
    spec::{Cpus, Limits, Pids, Size},
};

/// More than any host has, and still a number that the kernel takes beside a memory limit.
const UNLIMITED_SWAP: Size = Size(1 << 60);

/// The limits that `host` sets, for a container that has `before`.
pub fn limits(host: &mut Fields, before: &Limits, defaults: Defaults) -> Result<Limits> {
    let memory = host.given("Memory")?.map(Size);
    let in_force = memory.or(before.memory);
    let swap = match (host.given::<i64>("MemorySwap")?, in_force) {
        // Docker allows as much swap as memory.
        (None, _) => memory.filter(|_| defaults == Defaults::Dockers && before.memory.is_none()),
        (Some(..0), None) => None,
        (Some(..0), Some(_)) => Some(UNLIMITED_SWAP),
        (Some(both), Some(Size(memory))) => {
            Some(Size((both as u64).checked_sub(memory).ok_or_else(
                || Error::invalid("Minimum memoryswap limit should be larger than memory limit"),
            )?))
        }
        (Some(_), None) => {
            return Err(Error::invalid(
                "You should always set the Memory limit when using Memoryswap limit",
            ));
        }
    };
    let period = host.given::<u64>("CpuPeriod")?.unwrap_or(Cpus::PERIOD_US);
    let cores = match (
        host.given::<u64>("NanoCpus")?,
        host.given::<i64>("CpuQuota")?.filter(|quota| *quota > 0),
    ) {
        (Some(_), Some(_)) => {
            return Err(Error::invalid(
                "Conflicting options: Nano CPUs and CPU Quota cannot both be set",
            ));
        }
        (nano, quota) => nano
            .map(|nano| nano as f64 / 1e9)
            .or(quota.map(|quota| quota as f64 / period as f64)),
    };
    let memory_reservation = host.given("MemoryReservation")?.map(Size);
    let tcp_memory = host.given("KernelMemoryTCP")?.map(Size);
    let oom_kill_disable = host.given("OomKillDisable")?;
    let needs_kernels_help =
        memory_reservation.or(tcp_memory).is_some() || oom_kill_disable.is_some();
    Ok(Limits {
        memory,
        swap,
        swappiness: host
            .take::<Option<i64>>("MemorySwappiness")?
            .and_then(|it| it.try_into().ok()),
        memory_reservation,
        tcp_memory,
        oom_kill_disable,
        best_effort: needs_kernels_help.then_some(true),
        cpus: cores.map(|cores| cores.to_string().parse()).transpose()?,
        cpu_shares: host.given("CpuShares")?,
        cpu_rt_runtime_us: host.given("CpuRealtimeRuntime")?,
        cpu_rt_period_us: host.given("CpuRealtimePeriod")?,
        cpuset_cpus: host.given("CpusetCpus")?,
        cpuset_mems: host.given("CpusetMems")?,
        pids: host
            .given::<i64>("PidsLimit")?
            .map(|count| count.try_into().map_or(Pids::UNLIMITED, Pids)),
        blkio_weight: host.given("BlkioWeight")?,
        device_weights: by_device(host, "BlkioWeightDevice", "Weight")?,
        device_read_bps: by_device(host, "BlkioDeviceReadBps", "Rate")?,
        device_write_bps: by_device(host, "BlkioDeviceWriteBps", "Rate")?,
        device_read_iops: by_device(host, "BlkioDeviceReadIOps", "Rate")?,
        device_write_iops: by_device(host, "BlkioDeviceWriteIOps", "Rate")?,
        disk: host.nested("StorageOpt")?.given("size")?,
        ..Limits::default()
    })
}

/// The `value` of each entry of a list, by its path.
fn by_device<T: DeserializeOwned>(
    host: &mut Fields,
    field: &str,
    value: &str,
) -> Result<Option<BTreeMap<PathBuf, T>>> {
    let mut values = BTreeMap::new();
    for mut device in host.list(field)? {
        let path = device.take("Path")?;
        values.extend(device.given(value)?.map(|value| (path, value)));
    }
    Ok((!values.is_empty()).then_some(values))
}
