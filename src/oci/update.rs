//! `update`: new limits, from flags or from the JSON of `linux.resources`.

use std::path::{Path, PathBuf};

use clap::Args;

use super::{
    Result, cannot,
    container::{Container, Status},
    log, refuse,
};
use crate::spec::{
    Size,
    bundle::{self, ResourcesConfig},
    from_json,
    resources::Resources,
    text,
};

// What is left out, or 0, stays as it is; -1 lifts a limit.
#[derive(Args)]
#[command(allow_negative_numbers = true)]
pub struct Update {
    /// A JSON file like linux.resources, or - for stdin, in place of the other flags
    #[arg(short, long, value_name = "PATH")]
    resources: Option<PathBuf>,
    /// The limit on memory
    #[arg(long, value_name = "SIZE", value_parser = size)]
    memory: Option<i64>,
    /// The memory that is reclaimed last
    #[arg(long, value_name = "SIZE", value_parser = size)]
    memory_reservation: Option<i64>,
    /// The limit on memory and swap together
    #[arg(long, value_name = "SIZE", value_parser = size)]
    memory_swap: Option<i64>,
    /// The weight against other containers
    #[arg(long, value_name = "N")]
    cpu_share: Option<u64>,
    /// The CPU time in each period
    #[arg(long, value_name = "MICROSECONDS")]
    cpu_quota: Option<i64>,
    /// The length of a period
    #[arg(long, value_name = "MICROSECONDS")]
    cpu_period: Option<u64>,
    /// How much unused quota may be saved up
    #[arg(long, value_name = "MICROSECONDS")]
    cpu_burst: Option<u64>,
    /// The real-time CPU time in each real-time period
    #[arg(long, value_name = "MICROSECONDS")]
    cpu_rt_runtime: Option<i64>,
    /// The length of a real-time period
    #[arg(long, value_name = "MICROSECONDS")]
    cpu_rt_period: Option<u64>,
    /// 1 to run only when nothing else would
    #[arg(long, value_name = "0|1")]
    cpu_idle: Option<i64>,
    /// The CPUs to run on, such as 0-3,7
    #[arg(long, value_name = "LIST")]
    cpuset_cpus: Option<String>,
    /// The memory nodes to use
    #[arg(long, value_name = "LIST")]
    cpuset_mems: Option<String>,
    /// The limit on processes and threads; 0 allows no new one
    #[arg(long, value_name = "N")]
    pids_limit: Option<i64>,
    /// The weight for block I/O, from 10 to 1000
    #[arg(long, value_name = "N")]
    blkio_weight: Option<u16>,
    #[arg(long, hide = true, alias = "kernel-memory-tcp", value_parser = size)]
    kernel_memory: Option<i64>,
    #[arg(long, hide = true, alias = "mem-bw-schema")]
    l3_cache_schema: Option<String>,
    pub id: String,
}

fn size(text: &str) -> std::result::Result<i64, crate::spec::ValueError> {
    if text == "-1" {
        return Ok(-1);
    }
    text.parse().map(|Size(bytes)| bytes as i64)
}

pub async fn run(container: &Container, update: Update) -> Result {
    if update.l3_cache_schema.is_some() {
        return refuse("Intel RDT (--l3-cache-schema, --mem-bw-schema) is not supported");
    }
    let mut warnings = Vec::new();
    let resources: Resources = match &update.resources {
        Some(path) => {
            from_json::<ResourcesConfig>(read(path)?.as_bytes())?.convert(false, &mut warnings)?
        }
        None => update.config().convert(true, &mut warnings)?,
    };
    warnings.iter().for_each(log::warn);
    if container.status().await? == Status::Stopped {
        return refuse("container not running");
    }
    Ok(container.cgroup()?.apply(&resources).await?)
}

fn read(path: &Path) -> Result<String> {
    use std::io::Read;
    if path != "-" {
        return Ok(text::read_file(path, bundle::MAX_BYTES)?);
    }
    let mut bytes = Vec::new();
    let mut input = std::io::stdin().take(bundle::MAX_BYTES as u64);
    input
        .read_to_end(&mut bytes)
        .map_err(cannot("read stdin"))?;
    Ok(text::decode(&bytes)?)
}

impl Update {
    fn config(self) -> ResourcesConfig {
        let mut config = ResourcesConfig::default();
        let (memory, cpu) = (&mut config.memory, &mut config.cpu);
        memory.limit = self.memory.unwrap_or(0);
        memory.reservation = self.memory_reservation.unwrap_or(0);
        memory.swap = self.memory_swap.unwrap_or(0);
        memory.kernel = self.kernel_memory.unwrap_or(0);
        cpu.shares = self.cpu_share.unwrap_or(0);
        cpu.quota = self.cpu_quota.unwrap_or(0);
        cpu.period = self.cpu_period.unwrap_or(0);
        cpu.burst = self.cpu_burst;
        cpu.realtime_runtime = self.cpu_rt_runtime.unwrap_or(0);
        cpu.realtime_period = self.cpu_rt_period.unwrap_or(0);
        cpu.idle = self.cpu_idle;
        cpu.cpus = self.cpuset_cpus.unwrap_or_default();
        cpu.mems = self.cpuset_mems.unwrap_or_default();
        config.pids.limit = self.pids_limit;
        config.block_io.weight = self.blkio_weight.unwrap_or(0);
        config
    }
}
