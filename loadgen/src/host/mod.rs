//! The machine under the load: what it is, what it spends, and what was left on it.

pub mod cgroups;
pub mod leaks;
pub mod processes;

use std::{
    fs,
    path::Path,
    process::Command,
    time::{Duration, Instant},
};

use anyhow::{Context, Result, ensure};
use rustix::{
    mount::{MountPropagationFlags, mount_change},
    process::{self, Resource},
    time::{ClockId, clock_gettime},
};

use crate::{raw, report::Host};

/// Must be called before any thread starts. With `isolate`, the bridges, firewall rules and mounts
/// of the run live in namespaces that end with it.
pub fn prepare(isolate: bool) -> Result<()> {
    let mut descriptors = process::getrlimit(Resource::Nofile);
    descriptors.current = descriptors.maximum;
    process::setrlimit(Resource::Nofile, descriptors)?;
    // Whatever a launcher leaves running stays a descendant, and so can be found.
    process::set_child_subreaper(Some(process::getpid()))?;
    if isolate {
        ensure!(
            process::geteuid().is_root(),
            "launching needs root: use sudo"
        );
        raw::unshare_network()
            .and_then(|()| Ok(raw::unshare_mounts()?))
            .context("cannot make namespaces")?;
        mount_change(
            "/",
            MountPropagationFlags::DOWNSTREAM | MountPropagationFlags::REC,
        )?;
    }
    Ok(())
}

pub fn describe(scratch: &Path) -> Host {
    let processors = read("/proc/cpuinfo");
    let model = processors
        .lines()
        .find_map(|line| line.strip_prefix("model name"));
    let mounts = mounts().into_iter();
    let under_scratch = mounts
        .filter(|(point, _)| scratch.starts_with(point))
        .max_by_key(|(point, _)| point.len());
    Host {
        kernel: rustix::system::uname().release().to_string_lossy().into(),
        cpu: model
            .unwrap_or("unknown")
            .trim_start_matches([':', ' ', '\t'])
            .into(),
        cpus: std::thread::available_parallelism().map_or(1, usize::from),
        memory_mib: field(&read("/proc/meminfo"), "MemTotal:") >> 10,
        cgroup_mode: cgroups::mode().into(),
        scratch_file_system: under_scratch.map(|(_, kind)| kind).unwrap_or_default(),
    }
}

/// The mount point and file system type of each mount.
fn mounts() -> Vec<(String, String)> {
    let parse = |line: &str| {
        let mut words = line.split(' ').skip(1);
        Some((words.next()?.into(), words.next()?.into()))
    };
    read("/proc/self/mounts")
        .lines()
        .filter_map(parse)
        .collect()
}

/// A kernel file, or nothing if what it describes is gone.
pub fn read(path: impl AsRef<Path>) -> String {
    String::from_utf8_lossy(&fs::read(path).unwrap_or_default()).into()
}

/// The numbers that follow `name` at the start of a line.
fn numbers<'a>(text: &'a str, name: &str) -> impl Iterator<Item = u64> + use<'a> {
    let mut lines = text.lines().map(str::split_whitespace);
    let words = lines.find_map(|mut words| (words.next() == Some(name)).then_some(words));
    words
        .into_iter()
        .flatten()
        .map_while(|word| word.parse().ok())
}

pub fn field(text: &str, name: &str) -> u64 {
    numbers(text, name).next().unwrap_or(0)
}

pub fn available_kib() -> u64 {
    field(&read("/proc/meminfo"), "MemAvailable:")
}

/// The reading of `CLOCK_MONOTONIC`, by which a profiler can stamp its events too.
pub fn monotonic_seconds() -> f64 {
    let now = Duration::try_from(clock_gettime(ClockId::Monotonic));
    now.unwrap_or_default().as_secs_f64()
}

/// What has been spent so far.
pub struct Spent {
    /// On all processors, kernel threads and interrupts included.
    pub machine_seconds: f64,
    /// By the thread that sends the load and checks the results.
    pub loadgen_seconds: f64,
    pub context_switches: u64,
}

impl Spent {
    pub fn now() -> Self {
        const BUSY_COLUMNS: [usize; 5] = [0, 1, 2, 5, 6];
        let stat = read("/proc/stat");
        let columns = numbers(&stat, "cpu").enumerate();
        let busy = columns.filter_map(|(at, ticks)| BUSY_COLUMNS.contains(&at).then_some(ticks));
        let own = Duration::try_from(clock_gettime(ClockId::ThreadCPUTime));
        Self {
            machine_seconds: busy.sum::<u64>() as f64
                / rustix::param::clock_ticks_per_second() as f64,
            loadgen_seconds: own.unwrap_or_default().as_secs_f64(),
            context_switches: field(&stat, "ctxt"),
        }
    }
}

/// Waits until the kernel has torn down every network namespace that has ended so far.
///
/// It does that in the background, in order, and shows no queue. So a new user namespace that may
/// have one network namespace ends one, and can make the next only once the first is really gone.
pub async fn await_network_teardown() -> Result<()> {
    const SCRIPT: &str = "echo 1 >/proc/sys/user/max_net_namespaces && unshare -n true || exit
        for _ in $(seq 10000); do unshare -n true 2>/dev/null && exit; sleep 0.005; done; exit 1";
    let mut barrier = Command::new("unshare");
    barrier.args(["--map-root-user", "sh", "-c", SCRIPT]);
    processes::output_of(barrier).await.map(drop)
}

/// Looks again until `find` finds nothing or `timeout` has passed, and returns its last answer.
pub async fn until_none(timeout: Duration, find: impl AsyncFn() -> Vec<String>) -> Vec<String> {
    let start = Instant::now();
    loop {
        let found = find().await;
        if found.is_empty() || start.elapsed() > timeout {
            return found;
        }
        tokio::time::sleep((start.elapsed() / 4).min(Duration::from_millis(200))).await;
    }
}
