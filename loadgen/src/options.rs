//! The command line.

use std::{ffi::OsString, path::PathBuf, time::Duration};

use clap::{Args, Parser, Subcommand, value_parser};

use crate::{
    case::{Job, Pair, Via},
    scenario::Fault,
    work::Work,
};

pub const MAX_CONCURRENCY: u32 = 10_000;
/// Each launch costs loadgen about 80 bytes until the trial ends.
pub const MAX_COUNT: u64 = 10_000_000;
const MAX_SPAN: Duration = Duration::from_secs(7 * 24 * 3600);

const EXAMPLES: &str = "\
Examples:
  loadgen compare --out results      sortie against crun, runc and the bare system calls
  loadgen churn -c 1,4,16 -t 10s     a sweep over concurrency
  loadgen churn --rate 100           latency at a fixed arrival rate
  loadgen soak -n 100000 --seed 7    every kind of job, with faults

Exits 0 if every result was right and nothing leaked, 1 if not, and 2 if it could not run.";

/// Drives sortie under load, checks every result and reports the speed
#[derive(Parser)]
#[command(version, after_help = EXAMPLES)]
pub struct Cli {
    #[command(subcommand)]
    pub command: Command,
}

#[derive(Subcommand)]
pub enum Command {
    #[command(flatten)]
    Scenario(Box<Invocation>),
    /// Report on saved runs, several as one
    Report {
        /// A results.json, or the directory that holds it
        #[arg(required = true, value_name = "RUN")]
        runs: Vec<PathBuf>,
        #[command(flatten)]
        destination: Destination,
    },
    /// Show what changed between two saved runs
    Diff {
        /// A results.json, or the directory that holds it
        before: PathBuf,
        /// The run to hold against it
        after: PathBuf,
    },
}

#[derive(Subcommand)]
pub enum Invocation {
    /// Short containers, one after another: the sustained rate
    Churn(Launches),
    /// Churn under sortie, crun, runc and the bare system calls in turn
    Compare(Launches),
    /// Many containers that are all due at the same moment
    Burst(Launches),
    /// Jobs that copy an inline file to /tmp and print it, each in one POST /v1/run
    Call(Common),
    /// The time to start a job with blobs of several sizes
    Blob(Common),
    /// From a commit of 100 MiB to the first start from it, against cp -a
    Commit(Common),
    /// A build of 20 small steps, and the same again from the cache, against Buildah
    Build(Common),
    /// A pull of one layer with -n files from a registry on loopback, against Podman
    Pull(Common),
    /// Commands in running containers through Docker's API: create, start and inspect
    Exec(Common),
    /// What thousands of live containers cost, and how fast they are recovered and killed
    Density(Common),
    /// Whether a call about one object gets slower on a server that holds ten times as much, and
    /// what idle followers of logs cost
    Scale {
        /// How often each call is timed on each of the two servers
        #[arg(long, default_value_t = 100, value_name = "N", value_parser = value_parser!(u64).range(1..=100_000))]
        calls: u64,
        /// How many clients follow logs at once
        #[arg(long, default_value_t = 1000, value_name = "N", value_parser = value_parser!(u16).range(1..=10_000))]
        followers: u16,
        #[command(flatten)]
        common: Common,
    },
    /// How long it takes to kill many live containers and to clean up after them
    Kill(Common),
    /// Log throughput against cat, and what a flood does to other launches
    Output {
        /// How many MiB the writer prints
        #[arg(long, default_value_t = 1024, value_parser = value_parser!(u64).range(1..=1 << 20))]
        mib: u64,
        #[command(flatten)]
        common: Common,
    },
    /// Containers that run out of memory, each of which must be reported so
    Oom(Common),
    /// Retried launches while the server is killed: each must run exactly once
    Crash(Faulty),
    /// CNI launches, OOM kills, pods, stops and Docker's API, while the server is killed or stopped
    Storm(Faulty),
    /// Every kind of job under every kind of fault
    Soak(Faulty),
}

#[derive(Args)]
pub struct Launches {
    /// What each container does: prints (a line), creates (two files), changes (a file of the
    /// image), true, echo (print its id and exit with a code of its own), or a duration (echo, and
    /// sleep that long) [default: creates, and true in a bundle]
    #[arg(long, value_delimiter = ',', value_name = "LIST")]
    pub work: Vec<Work>,
    #[command(flatten)]
    pub common: Common,
}

#[derive(Args)]
pub struct Faulty {
    /// The kinds of fault to inject
    #[arg(long, value_delimiter = ',', value_name = "LIST")]
    pub faults: Vec<Fault>,
    /// How many faults to inject [default: one for every 50 launches in crash, else for every 200]
    #[arg(long, value_name = "N", value_parser = value_parser!(u64).range(..=1_000_000))]
    pub fault_count: Option<u64>,
    /// Play only short jobs that end by themselves, through both APIs
    #[arg(long)]
    pub only_work: bool,
    /// Decides the jobs, the faults and their moments
    #[arg(long, default_value_t = 1)]
    pub seed: u64,
    #[command(flatten)]
    pub common: Common,
}

/// What every scenario takes. The defaults depend on the scenario.
#[derive(Args)]
pub struct Common {
    /// Who launches: server, docker, podman, batch, run, floor, or the name or path of an OCI runtime
    #[arg(long, value_delimiter = ',', value_name = "LIST")]
    pub via: Vec<Via>,
    /// What is launched: bundle, host, rootfs, image, bridged or images, each optionally :seccomp or :unconfined
    #[arg(long, value_delimiter = ',', value_name = "LIST")]
    pub job: Vec<Job>,
    /// Only these combinations, each as VIA=JOB or VIA=JOB+WORK
    #[arg(long, value_delimiter = ',', value_name = "LIST", conflicts_with_all = ["via", "job"])]
    pub pair: Vec<Pair>,
    /// Launches under way at once
    #[arg(short, long, value_delimiter = ',', value_name = "LIST")]
    #[arg(value_parser = value_parser!(u32).range(1..=i64::from(MAX_CONCURRENCY)))]
    pub concurrency: Vec<u32>,
    /// Launches a second, with latency counted from when each was due [default: a closed loop]
    #[arg(short, long, value_delimiter = ',', value_name = "LIST", value_parser = rate)]
    pub rate: Vec<f64>,
    /// Stop after this many launches
    #[arg(short = 'n', long, value_name = "N", value_parser = value_parser!(u64).range(1..=MAX_COUNT))]
    pub count: Option<u64>,
    /// Stop launching after this long
    #[arg(short, long, value_name = "DURATION", value_parser = span)]
    pub time: Option<Duration>,
    /// Launches before the clock starts
    #[arg(long, default_value_t = 50, value_name = "N", value_parser = value_parser!(u64).range(..=MAX_COUNT))]
    pub warmup: u64,
    /// How often each case is measured
    #[arg(long, value_name = "N", value_parser = value_parser!(u32).range(1..=1000))]
    pub rounds: Option<u32>,
    /// Have sortie and the floor make every cgroup and network namespace afresh
    #[arg(long)]
    pub no_recycle: bool,
    /// How long a container may take beyond its work before it counts as stuck
    #[arg(long, default_value = "1m", value_name = "DURATION", value_parser = span)]
    pub deadline: Duration,
    /// The sortie binary [default: the one beside loadgen]
    #[arg(long, value_name = "PATH")]
    pub sortie: Option<PathBuf>,
    /// Use the server that already runs on this sortie directory
    #[arg(long, value_name = "DIR", conflicts_with_all = ["no_recycle", "sortie_args"])]
    pub server: Option<PathBuf>,
    /// A bundle to run in place of the built-in one. It must exit 0
    #[arg(long, value_name = "DIR")]
    pub bundle: Option<PathBuf>,
    /// Where roots, records and logs are kept during the run
    #[arg(long, default_value = "/var/tmp", value_name = "DIR")]
    pub scratch: PathBuf,
    #[command(flatten)]
    pub destination: Destination,
    /// More flags for `sortie serve`, `batch` and `run`
    #[arg(last = true, value_name = "SORTIE_FLAGS")]
    pub sortie_args: Vec<OsString>,
}

#[derive(Args)]
pub struct Destination {
    /// Write results.json, report.html, plot.svg and HdrHistogram logs to this directory
    #[arg(short, long, value_name = "DIR")]
    pub out: Option<PathBuf>,
    /// Print the results as JSON
    #[arg(long)]
    pub json: bool,
}

fn rate(text: &str) -> Result<f64, &'static str> {
    let rate = text.trim().parse().ok();
    rate.filter(|rate| (0.001..=1e6).contains(rate))
        .ok_or("give launches a second, from 0.001 to 1000000")
}

/// Seconds, or a duration with units.
pub fn span(text: &str) -> Result<Duration, &'static str> {
    let span = match text.trim().parse() {
        Ok(seconds) => Duration::try_from_secs_f64(seconds).ok(),
        Err(_) => humantime::parse_duration(text).ok(),
    };
    span.filter(|span| !span.is_zero() && *span <= MAX_SPAN)
        .ok_or("give a duration of up to 7 days, such as 30, 250ms or 1m30s")
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_command_line_is_consistent() {
        <Cli as clap::CommandFactory>::command().debug_assert();
    }

    #[test]
    fn a_duration_is_seconds_or_has_units() {
        assert_eq!(span("1.5"), Ok(Duration::from_millis(1500)));
        assert_eq!(span("1m30s"), Ok(Duration::from_secs(90)));
        for bad in ["", "0", "-1", "nan", "inf", "8d", "soon"] {
            assert!(span(bad).is_err(), "{bad}");
        }
    }
}
