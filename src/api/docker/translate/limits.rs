//! The resources of `HostConfig`, which an update has too.

use std::{collections::BTreeMap, path::PathBuf};

use serde::de::DeserializeOwned;

use crate::{
    api::docker::{Error, Result, http::Fields},
    spec::{Cpus, Limits, Pids, Size},
};

/// More than any host has, and still a number that the kernel takes beside a memory limit.
const UNLIMITED_SWAP: Size = Size(1 << 60);

/// The limits that `host` sets, for a container that has `before`.
pub fn limits(host: &mut Fields, before: &Limits) -> Result<Limits> {
    let memory = host.given("Memory")?.map(Size);
    let in_force = memory.or(before.memory);
    let swap = match (host.given::<i64>("MemorySwap")?, in_force) {
        (None, _) | (Some(..0), None) => None,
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
    Ok(Limits {
        memory,
        swap,
        swappiness: host
            .take::<Option<i64>>("MemorySwappiness")?
            .and_then(|it| it.try_into().ok()),
        memory_reservation: host.given("MemoryReservation")?.map(Size),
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
        device_read_bps: rates(host, "BlkioDeviceReadBps")?,
        device_write_bps: rates(host, "BlkioDeviceWriteBps")?,
        device_read_iops: rates(host, "BlkioDeviceReadIOps")?,
        device_write_iops: rates(host, "BlkioDeviceWriteIOps")?,
        disk: disk(host.nested("StorageOpt")?)?,
        ..Limits::default()
    })
}

fn disk(mut options: Fields) -> Result<Option<Size>> {
    let size = options.given("size")?;
    options.finish().map(|()| size)
}

fn rates<T: DeserializeOwned>(
    host: &mut Fields,
    field: &str,
) -> Result<Option<BTreeMap<PathBuf, T>>> {
    let mut rates = BTreeMap::new();
    for mut device in host.list(field)? {
        let path = device.take("Path")?;
        rates.extend(device.given("Rate")?.map(|rate| (path, rate)));
        device.finish()?;
    }
    Ok((!rates.is_empty()).then_some(rates))
}
