//! Detailed statistics, in the JSON form that `runc events` prints.

use std::collections::BTreeMap;

use serde_json::{Value, json};

use super::{
    Cgroup,
    Controller::{self, Cpu, Cpuacct, Hugetlb, Io, Memory, Pids},
    file,
};

impl Cgroup {
    /// The `data` of a `stats` event. What the host cannot tell is zero, as its readers expect.
    pub async fn details(&self) -> Value {
        json!({
            "cpu": self.cpu_details().await,
            "memory": self.memory_details().await,
            "pids": {
                "current": self.count(Pids, "pids.current").await,
                "limit": self.count(Pids, "pids.max").await,
            },
            "blkio": self.io_details().await,
            "hugetlb": self.hugetlb_details().await,
        })
    }

    async fn count(&self, controller: Controller, file: &str) -> u64 {
        self.number(controller, file).await.unwrap_or(0)
    }

    async fn table(&self, controller: Controller, file: &str) -> BTreeMap<String, u64> {
        let text = self.read(controller, file).await.unwrap_or_default();
        file::fields(&text)
            .map(|(key, value)| (key.to_owned(), value))
            .collect()
    }

    async fn cpu_details(&self) -> Value {
        let mut stat = self.table(Cpu, "cpu.stat").await;
        let account = if self.is_v2(Cpuacct) {
            "cpu.stat"
        } else {
            "cpuacct.stat"
        };
        stat.extend(self.table(Cpuacct, account).await);
        let get = |key: &str| stat.get(key).copied().unwrap_or(0);
        // Only one of each pair exists: v1 counts in ticks or nanoseconds, v2 in microseconds.
        let tick_ns = 1_000_000_000 / rustix::param::clock_ticks_per_second();
        let each = self
            .read(Cpuacct, "cpuacct.usage_percpu")
            .await
            .unwrap_or_default();
        json!({
            "usage": {
                "total": self.cpu_time().await.unwrap_or_default().as_nanos() as u64,
                "percpu": each.split_whitespace().filter_map(file::number).collect::<Vec<_>>(),
                "kernel": get("system") * tick_ns + get("system_usec") * 1000,
                "user": get("user") * tick_ns + get("user_usec") * 1000,
            },
            "throttling": {
                "periods": get("nr_periods"),
                "throttledPeriods": get("nr_throttled"),
                "throttledTime": get("throttled_time") + get("throttled_usec") * 1000,
            },
        })
    }

    async fn memory_details(&self) -> Value {
        let raw = self.table(Memory, "memory.stat").await;
        let mut details = json!({"cache": raw.get("cache").or(raw.get("file")), "raw": raw});
        if !self.is_v2(Memory) {
            for (key, prefix) in [
                ("usage", "memory"),
                ("swap", "memory.memsw"),
                ("kernel", "memory.kmem"),
                ("kernelTCP", "memory.kmem.tcp"),
            ] {
                details[key] = self.counter(Memory, prefix).await.into();
            }
            return details;
        }
        let memory = self.counter(Memory, "memory").await;
        let swap = self.counter(Memory, "memory.swap").await;
        // As on v1, `swap` stands for memory and swap together.
        let both = Counter {
            usage: memory.usage + swap.usage,
            limit: memory.limit.saturating_add(swap.limit),
            peak: 0,
            ..swap
        };
        (details["usage"], details["swap"]) = (memory.into(), both.into());
        details
    }

    async fn counter(&self, controller: Controller, prefix: &str) -> Counter {
        let number = async |name| self.number(controller, &format!("{prefix}.{name}")).await;
        let ([usage, peak, limit], failures) = if self.is_v2(controller) {
            let failures = self
                .field(controller, &format!("{prefix}.events"), "max")
                .await;
            (["current", "peak", "max"], failures)
        } else {
            let names = ["usage_in_bytes", "max_usage_in_bytes", "limit_in_bytes"];
            (names, number("failcnt").await)
        };
        Counter {
            usage: number(usage).await.unwrap_or(0),
            peak: number(peak).await.unwrap_or(0),
            limit: number(limit).await.unwrap_or(u64::MAX),
            failures: failures.unwrap_or(0),
        }
    }

    async fn io_details(&self) -> Value {
        let read = async |name| self.read(Io, name).await.unwrap_or_default();
        let (bytes, operations) = if self.is_v2(Io) {
            let stat = read("io.stat").await;
            (v2_io_entries(&stat, "bytes"), v2_io_entries(&stat, "ios"))
        } else {
            let bytes = read("blkio.throttle.io_service_bytes_recursive").await;
            let operations = read("blkio.throttle.io_serviced_recursive").await;
            (v1_io_entries(&bytes), v1_io_entries(&operations))
        };
        json!({"ioServiceBytesRecursive": bytes, "ioServicedRecursive": operations})
    }

    async fn hugetlb_details(&self) -> Value {
        let mut details = json!({});
        let files = self
            .path(Hugetlb, "")
            .and_then(|directory| directory.read_dir().ok());
        let names = files.into_iter().flatten().flatten();
        for name in names.filter_map(|entry| entry.file_name().into_string().ok()) {
            if let ["hugetlb", size, "max" | "limit_in_bytes"] =
                name.split('.').collect::<Vec<_>>()[..]
            {
                details[size] = self
                    .counter(Hugetlb, &format!("hugetlb.{size}"))
                    .await
                    .into();
            }
        }
        details
    }
}

struct Counter {
    usage: u64,
    peak: u64,
    limit: u64,
    failures: u64,
}

impl From<Counter> for Value {
    fn from(it: Counter) -> Self {
        json!({"usage": it.usage, "max": it.peak, "limit": it.limit, "failcnt": it.failures})
    }
}

fn io_entry(device: &str, operation: &str, value: u64) -> Option<Value> {
    let (major, minor) = device.split_once(':')?;
    let major = file::number(major)?;
    let minor = file::number(minor)?;
    Some(json!({"major": major, "minor": minor, "op": operation, "value": value}))
}

/// From lines such as `8:0 Read 4096`.
pub fn v1_io_entries(text: &str) -> Vec<Value> {
    let entry = |line: &str| {
        let (device, rest) = line.split_once(' ')?;
        let (operation, value) = file::fields(rest).next()?;
        io_entry(device, operation, value)
    };
    text.lines().filter_map(entry).collect()
}

/// From lines such as `8:0 rbytes=4096 wbytes=0 rios=1 wios=0`.
pub fn v2_io_entries(text: &str, unit: &str) -> Vec<Value> {
    let entry = |device, pair: &str| {
        let (key, value) = pair.split_once('=')?;
        let operation = match key.strip_suffix(unit)? {
            "r" => "Read",
            "w" => "Write",
            _ => return None,
        };
        io_entry(device, operation, file::number(value)?)
    };
    let lines = text.lines().filter_map(|line| line.split_once(' '));
    lines
        .flat_map(|(device, pairs)| pairs.split(' ').filter_map(move |pair| entry(device, pair)))
        .collect()
}
