//! The results of a run, as they are stored and as they are shown.

mod html;
mod plot;
mod series;
mod text;

use std::{
    collections::BTreeMap,
    fs,
    path::{Path, PathBuf},
    process::Command,
    time::SystemTime,
};

use anyhow::{Context, Result, ensure};
use serde::{Deserialize, Serialize};
pub use text::{diff, progress_line, summary};

use crate::{
    case::{Case, Via, name_of},
    host::{self, processes::output_of},
    scenario::Scenario,
    settings::Settings,
};

/// Raised when a field changes its meaning or goes. New fields leave it alone.
const FORMAT: u32 = 1;
const RESULTS_FILE: &str = "results.json";
const MAX_RESULTS_BYTES: u64 = 256 << 20;

#[derive(Serialize, Deserialize)]
pub struct Results {
    pub format: u32,
    pub started: String,
    /// One for each run that is merged into these results.
    pub commands: Vec<String>,
    pub host: Host,
    /// What each launcher says to `--version`.
    pub versions: BTreeMap<String, String>,
    pub trials: Vec<Trial>,
}

#[derive(PartialEq, Serialize, Deserialize)]
pub struct Host {
    pub kernel: String,
    pub cpu: String,
    pub cpus: usize,
    pub memory_mib: u64,
    pub cgroup_mode: String,
    pub scratch_file_system: String,
}

#[derive(Default, Serialize, Deserialize)]
#[serde(default)]
pub struct Trial {
    pub scenario: String,
    /// The fields below up to `round`, in a few words.
    pub case: String,
    pub via: String,
    pub job: String,
    pub work: String,
    pub concurrency: u32,
    pub rate: Option<f64>,
    pub no_recycle: bool,
    pub round: u32,
    pub launches: u64,
    /// Until the last deferred cleanup was done.
    pub seconds: f64,
    /// When the load began and ended, in seconds of `CLOCK_MONOTONIC`.
    pub load_window: [f64; 2],
    pub figures: BTreeMap<String, f64>,
    /// Of outcomes and injected faults.
    pub counts: BTreeMap<String, u64>,
    pub latencies: Vec<Latency>,
    pub timeline: Vec<Sample>,
    pub problems: Vec<String>,
    /// The end of what the launcher wrote to stderr, if there were problems.
    pub log: Vec<String>,
    #[serde(skip)]
    pub interval_log: Vec<u8>,
}

#[derive(Serialize, Deserialize)]
pub struct Latency {
    pub stage: String,
    pub count: u64,
    pub mean_ms: f64,
    /// Pairs of a percentile and its value.
    pub percentiles_ms: Vec<(f64, f64)>,
}

#[derive(Serialize, Deserialize)]
pub struct Sample {
    pub seconds: f64,
    /// Completed so far.
    pub launches: u64,
    /// Of the launcher's own processes.
    pub memory_kib: u64,
    pub descriptors: u64,
    /// Live and dying, beyond those at the start.
    pub memory_cgroups: i64,
}

impl Latency {
    pub fn at(&self, percentile: f64) -> f64 {
        let found = self.percentiles_ms.iter().find(|(at, _)| *at == percentile);
        found.map_or(f64::NAN, |(_, value)| *value)
    }
}

impl Trial {
    pub const RATE: &str = "launches_per_second";

    pub fn new(scenario: Scenario, case: &Case, round: u32) -> Self {
        Self {
            scenario: name_of(&scenario),
            case: case.to_string(),
            via: case.via.to_string(),
            job: case.job_names(),
            work: case.work.to_string(),
            concurrency: case.concurrency,
            rate: case.rate,
            no_recycle: case.no_recycle,
            round,
            ..Self::default()
        }
    }
}

impl Results {
    pub async fn new(settings: &Settings, scratch: &Path) -> Self {
        let mut versions = BTreeMap::new();
        for case in &settings.cases {
            let (name, program) = match &case.via {
                Via::Floor => continue,
                Via::Podman => (
                    case.via.to_string(),
                    settings.find_runtime("podman".as_ref()).ok(),
                ),
                Via::Runtime(name) => (case.via.to_string(), settings.find_runtime(name).ok()),
                _ => ("sortie".into(), Some(settings.sortie.clone())),
            };
            let mut command = Command::new(program.unwrap_or_default());
            command.arg("--version");
            let said = output_of(command).await.unwrap_or_default();
            versions.insert(name, said.lines().next().unwrap_or("unknown").to_owned());
        }
        let words = std::env::args_os()
            .skip(1)
            .map(|word| word.display().to_string());
        Self {
            format: FORMAT,
            started: humantime::format_rfc3339_seconds(SystemTime::now()).to_string(),
            commands: vec![format!("loadgen {}", words.collect::<Vec<_>>().join(" "))],
            host: host::describe(scratch),
            versions,
            trials: Vec::new(),
        }
    }

    pub fn load(run: &Path) -> Result<Self> {
        #[derive(Deserialize)]
        struct Versioned {
            format: u32,
        }
        let path = if run.is_dir() {
            run.join(RESULTS_FILE)
        } else {
            run.into()
        };
        let read = || {
            let mut text = String::new();
            let mut file = std::io::Read::take(fs::File::open(&path)?, MAX_RESULTS_BYTES + 1);
            let size = std::io::Read::read_to_string(&mut file, &mut text)? as u64;
            ensure!(size <= MAX_RESULTS_BYTES, "it is larger than 256 MiB");
            let text = text.trim_start_matches('\u{feff}');
            let Versioned { format } = serde_json::from_str(text)?;
            ensure!(
                format == FORMAT,
                "it has format {format}, and this loadgen reads {FORMAT}"
            );
            Ok(serde_json::from_str(text)?)
        };
        read().with_context(|| format!("cannot read results from {}", path.display()))
    }

    pub fn merged(runs: &[PathBuf]) -> Result<Self> {
        let (first, others) = runs.split_first().context("give a run")?;
        let mut all = Self::load(first)?;
        for path in others {
            let run = Self::load(path)?;
            ensure!(
                run.host == all.host,
                "{} is from another host: use loadgen diff",
                path.display()
            );
            all.commands.extend(run.commands);
            all.versions.extend(run.versions);
            all.trials.extend(run.trials);
        }
        Ok(all)
    }

    pub fn to_json(&self) -> Result<String> {
        Ok(serde_json::to_string(self)? + "\n")
    }

    pub fn save(&self, dir: &Path) -> Result<()> {
        create_directory(dir)?;
        let write = |name: &str, bytes: &[u8]| {
            let path = dir.join(name);
            fs::write(&path, bytes).with_context(|| format!("cannot write {}", path.display()))
        };
        write(RESULTS_FILE, self.to_json()?.as_bytes())?;
        for trial in self.trials.iter().filter(|it| !it.interval_log.is_empty()) {
            let name = format!("{} {} round {}", trial.scenario, trial.case, trial.round);
            let name = name.replace(|c: char| !c.is_ascii_alphanumeric(), "-");
            write(&format!("{name}.hlog"), &trial.interval_log)?;
        }
        write("plot.svg", plot::headline(&series::of(self))?.as_bytes())?;
        write("report.html", html::page(self)?.as_bytes())
    }
}

pub fn create_directory(dir: &Path) -> Result<()> {
    fs::create_dir_all(dir).with_context(|| format!("cannot create {}", dir.display()))
}
