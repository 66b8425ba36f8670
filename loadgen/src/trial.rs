//! One trial: start a launcher, run a scenario on it, stop it, and look for what it left.

use std::{
    cell::{Cell, RefCell},
    collections::BTreeMap,
    path::Path,
    time::{Duration, Instant, SystemTime},
};

use anyhow::{Context, Result, anyhow, ensure};
use rustix::process::Signal;
use tempfile::TempDir;
use tokio::time::{sleep, timeout};

use crate::{
    case::{Case, Job, Via},
    host::{
        self, Spent, cgroups,
        leaks::{self, Inventory},
        processes::{self, Process},
    },
    launcher::{self, CpuTimes, Launcher, Sortie},
    pace::{Pace, Ticket},
    recorder::Recorder,
    report::{Sample, Trial},
    roots::Roots,
    scenario::{self, Fixtures, Scenario},
    settings::Settings,
    status::Status,
    task::Task,
    work::Work,
};

/// After so many, the rest of the load would only repeat them.
const MAX_PROBLEMS: usize = 20;
/// How long something may linger before it is a leak.
pub const LINGER: Duration = Duration::from_secs(10);
const LOG_LINES: usize = 20;

/// What a scenario works with.
pub struct Bench<'a> {
    pub settings: &'a Settings,
    pub roots: &'a Roots,
    pub case: &'a Case,
    pub launcher: Launcher,
    pub fixtures: Fixtures,
    pub dir: &'a Path,
    pub recorder: RefCell<Recorder>,
    /// Keeps ids apart from those of other runs on the same server.
    id_prefix: String,
    ids_made: Cell<u64>,
    trial: RefCell<Trial>,
}

/// Returns nothing if `interrupted` came first.
pub async fn run(
    settings: &Settings,
    roots: &Roots,
    case: &Case,
    round: u32,
    interrupted: impl Future<Output = ()>,
) -> Result<Option<Trial>> {
    let dir = TempDir::with_prefix_in("t", roots.scratch())?;
    let mut sortie = Sortie::new(settings, case, dir.path())?;
    let (sortie_dir, fixtures) = (
        sortie.dir.clone(),
        Fixtures::new(settings, dir.path(), &mut sortie)?,
    );
    let mut before = Inventory::take();
    before.allow_interface(scenario::BRIDGE);
    // The bridges of sortie's default network stay until the host restarts.
    (0..64).for_each(|block| before.allow_interface(&format!("sortie0a57{:02x}00", 4 * block)));
    let launcher = Launcher::start(settings, roots, case, sortie, dir.path()).await;
    let bench = Bench {
        settings,
        roots,
        case,
        launcher: launcher.inspect_err(|_| kill_leftovers())?,
        fixtures,
        dir: dir.path(),
        recorder: RefCell::new(Recorder::start()),
        id_prefix: format!("lg{:x}", SystemTime::UNIX_EPOCH.elapsed()?.as_millis()),
        ids_made: Cell::new(0),
        trial: RefCell::new(Trial::new(settings.scenario, case, round)),
    };
    let start = tokio::select! {
        start = bench.load() => Some(start),
        () = interrupted => None,
    };
    let loaded = bench.recorder.borrow().elapsed();
    let idle = start.is_some() && bench.trial.borrow().problems.is_empty();
    bench.clean_up(&before, &sortie_dir, idle).await;
    start
        .map(|start| bench.conclude(&start, loaded, &sortie_dir))
        .transpose()
}

/// Each with its message, which is on the next line.
fn panics_in(log: &str) -> impl Iterator<Item = String> {
    let messages = log.lines().skip(1).chain([""]);
    let pairs = log.lines().zip(messages);
    (pairs.filter(|(line, _)| line.contains(" panicked at ")))
        .map(|(line, message)| format!("{line} {message}"))
}

fn kill_leftovers() {
    Process::signal_all(&processes::descendants(), Signal::KILL);
}

impl Bench<'_> {
    pub fn new_id(&self) -> String {
        self.id_of(self.ids_made.replace(self.ids_made.get() + 1) as usize)
    }

    /// The number in an id that [`new_id`](Self::new_id) has made.
    pub fn number_of(&self, id: &str) -> Option<usize> {
        let digits = id.strip_prefix(&self.id_prefix)?.strip_prefix('-')?;
        let number = digits
            .parse::<u64>()
            .ok()
            .filter(|number| *number < self.ids_made.get())?;
        Some(number as usize)
    }

    pub fn id_of(&self, number: usize) -> String {
        format!("{}-{number}", self.id_prefix)
    }

    pub fn job(&self) -> Job {
        self.case.jobs[0]
    }

    /// The load that the command line asks for.
    pub fn pace(&self) -> Pace {
        let mut pace = Pace::new(self.settings.count, self.case.concurrency);
        (pace.time, pace.rate) = (self.settings.time, self.case.rate);
        pace
    }

    pub fn figure(&self, name: &str, value: f64) {
        if value.is_finite() {
            self.trial.borrow_mut().figures.insert(name.into(), value);
        }
    }

    pub fn count(&self, name: impl Into<String>) {
        *self
            .trial
            .borrow_mut()
            .counts
            .entry(name.into())
            .or_default() += 1;
    }

    fn problem(&self, problem: String) {
        self.trial.borrow_mut().problems.push(problem);
    }

    /// Records what went wrong with a container, and fails only once there is no point in going on.
    pub fn tolerate<T>(&self, id: &str, result: Result<T>) -> Result<()> {
        if let Err(error) = result {
            self.problem(format!("{id}: {error:#}"));
        }
        let problems = self.trial.borrow().problems.len();
        ensure!(problems < MAX_PROBLEMS, "gave up after {problems} problems");
        Ok(())
    }

    /// Gives `step` its deadline, and past it asks the server what the container is waiting for.
    pub async fn in_time<T>(
        &self,
        task: &Task,
        step: impl Future<Output = Result<T>>,
    ) -> Result<T> {
        let deadline = self.settings.common.deadline + task.takes;
        if let Ok(result) = timeout(deadline, step).await {
            return result;
        }
        let ask = async { self.launcher.server()?.status(&task.id).await };
        let known = timeout(Duration::from_secs(5), ask)
            .await
            .ok()
            .and_then(Result::ok);
        let known = known
            .map(|status| format!(": it is {status}"))
            .unwrap_or_default();
        Err(anyhow!("stuck for {deadline:?}{known}"))
    }

    /// Runs a task to its end, checks the result and records its times in `recorder`.
    pub async fn launch(
        &self,
        task: &Task,
        due: Instant,
        recorder: &RefCell<Recorder>,
    ) -> Result<()> {
        let result = self
            .in_time(task, self.launcher.run(self.roots, task))
            .await;
        let check = |status: Status| {
            recorder.borrow_mut().record(due, &status);
            task.check(&status)
        };
        self.tolerate(&task.id, result.and_then(check))
    }

    /// Warms up, starts the clock and runs the scenario. Returns what had been spent at the start.
    async fn load(&self) -> Spent {
        let warm_up = Pace::new(self.settings.common.warmup, self.case.concurrency);
        let work = match self.case.work {
            Work::Echo(_) => Work::True,
            work => work,
        };
        let launch = async |ticket: Ticket| {
            let task = Task::working(self.new_id(), self.job(), work, ticket.number);
            self.launch(&task, ticket.due, &self.recorder).await
        };
        let warm = warm_up.drive(launch).await;
        let server_start = self.server_cpu_times().await;
        let start = Spent::now();
        let began = host::monotonic_seconds();
        self.recorder.replace(Recorder::start());
        let scenario = async {
            warm?;
            self.settings.scenario.run(self).await
        };
        tokio::select! {
            result = scenario => result.unwrap_or_else(|error| self.problem(format!("{error:#}"))),
            () = self.sample() => (),
        }
        self.trial.borrow_mut().load_window = [began, host::monotonic_seconds()];
        if let Some(server_start) = server_start {
            self.record_server_cpu(&server_start).await;
        }
        start
    }

    /// Nothing unless the same server takes one stream of launches from start to end.
    async fn server_cpu_times(&self) -> Option<CpuTimes> {
        let scenario = self.settings.scenario;
        if !scenario.is_sustained() || scenario.kills_the_server() {
            return None;
        }
        let times = self.launcher.sortie_server()?.cpu_times();
        timeout(self.settings.common.deadline, times)
            .await
            .ok()?
            .ok()
    }

    async fn record_server_cpu(&self, start: &CpuTimes) {
        let Some(end) = self.server_cpu_times().await else {
            return;
        };
        let launches = self.recorder.borrow().count() as f64;
        let ms_each = |spent: Duration| spent.as_secs_f64() * 1e3 / launches;
        let front = end.front.saturating_sub(start.front);
        let engines = end.engines.saturating_sub(start.engines);
        self.figure("cpu_ms_per_launch_of_front", ms_each(front));
        self.figure("cpu_ms_per_launch_of_engines", ms_each(engines));
    }

    /// Never ends. Samples ever more seldom, so that a long run keeps few and costs little.
    async fn sample(&self) {
        let cgroups_before = cgroups::held();
        let mut launcher: Vec<Process> = Vec::new();
        loop {
            let changes = self.settings.scenario.kills_the_server();
            if launcher.is_empty() || changes {
                launcher = self.launcher.processes().await;
            }
            let elapsed = self.recorder.borrow().elapsed();
            let sum = |measure: fn(Process) -> u64| launcher.iter().copied().map(measure).sum();
            let sample = Sample {
                seconds: elapsed.as_secs_f64(),
                launches: self.recorder.borrow().count(),
                memory_kib: sum(Process::memory_kib),
                descriptors: sum(Process::descriptor_count),
                memory_cgroups: cgroups::held() as i64 - cgroups_before as i64,
            };
            self.trial.borrow_mut().timeline.push(sample);
            sleep((elapsed / 50).max(self.settings.scenario.sampling_interval())).await;
        }
    }

    /// `idle` says that all containers are known to have finished.
    async fn clean_up(&self, before: &Inventory, sortie_dir: &Path, idle: bool) {
        // Somebody else's server keeps its pools, and may have other work.
        let own = self.settings.common.server.is_none()
            || !matches!(self.case.via, Via::Server | Via::Docker);
        let deadline = self.settings.common.deadline;
        let linger = LINGER.min(deadline);
        let mut left = Vec::new();
        if own && idle {
            let launcher = timeout(deadline, self.launcher.processes())
                .await
                .unwrap_or_default();
            let held = async || {
                [
                    leaks::container_descriptors(&launcher, sortie_dir),
                    leaks::leases(sortie_dir),
                ]
                .concat()
            };
            left = host::until_none(linger, held).await;
        }
        let stopped = timeout(deadline, self.launcher.stop()).await;
        if let Err(error) = stopped.context("it did not end").flatten() {
            self.problem(format!("stopping the launcher: {error:#}"));
        }
        if self.case.via == Via::Podman {
            // It keeps a bridge and cgroups, and is not what is being tested.
            kill_leftovers();
        } else if own {
            let remains = async || [before.added_since(), leaks::undeleted(sortie_dir)].concat();
            left.extend(host::until_none(linger, remains).await);
            left.extend(self.fixtures.leaks().await);
            kill_leftovers();
        }
        let more = left.len().saturating_sub(MAX_PROBLEMS);
        left.truncate(MAX_PROBLEMS);
        left.extend((more > 0).then(|| format!("{more} more")));
        left.iter()
            .for_each(|leak| self.problem(format!("leaked: {leak}")));
        if let Err(error) = host::await_network_teardown().await {
            eprintln!("loadgen: the clock does not wait for network namespaces to go: {error:#}");
        }
    }

    /// Stops the clock.
    fn conclude(self, start: &Spent, loaded: Duration, sortie_dir: &Path) -> Result<Trial> {
        let (end, recorder) = (Spent::now(), self.recorder.borrow());
        let (seconds, launches) = (recorder.elapsed().as_secs_f64(), recorder.count());
        let mut trial = self.trial.borrow_mut();
        let measured = self
            .ids_made
            .get()
            .saturating_sub(self.settings.common.warmup);
        (trial.launches, trial.seconds) = (measured, seconds);
        trial.latencies = recorder.latencies();
        trial.interval_log = recorder.interval_log()?;
        if self.settings.scenario == Scenario::Kill {
            (trial.figures).insert("seconds_to_kill_and_clean_up".into(), seconds);
        }
        if self.settings.scenario.is_sustained() && launches > 0 {
            let each = |total: f64| total / launches as f64;
            let switches = (end.context_switches - start.context_switches) as f64;
            let mut figures = BTreeMap::from([
                (Trial::RATE, launches as f64 / seconds),
                ("cleanup_seconds", seconds - loaded.as_secs_f64()),
                ("context_switches_per_launch", each(switches)),
                (
                    "cpu_ms_per_launch",
                    each(end.machine_seconds - start.machine_seconds) * 1e3,
                ),
                (
                    "cpu_ms_per_launch_of_loadgen",
                    each(end.loadgen_seconds - start.loadgen_seconds) * 1e3,
                ),
            ]);
            if let [first, .., last] = recorder.tenths()[..] {
                figures.insert("launches_per_second_first_tenth", first);
                figures.insert("launches_per_second_last_tenth", last);
            }
            trial.figures.extend(
                figures
                    .into_iter()
                    .map(|(name, value)| (name.into(), value)),
            );
        }
        let logs = [launcher::log_path(self.dir), sortie_dir.join("engines.log")].map(host::read);
        // A recovery would hide it. The log of somebody else's server may tell of other runs.
        if self.settings.common.server.is_none() {
            let panics = logs.iter().flat_map(|log| panics_in(log));
            trial.problems.extend(panics.take(MAX_PROBLEMS));
        }
        if !trial.problems.is_empty() {
            for log in logs {
                let skipped = log.lines().count().saturating_sub(LOG_LINES);
                trial
                    .log
                    .extend(log.lines().skip(skipped).map(String::from));
            }
        }
        Ok(std::mem::take(&mut trial))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_panic_in_a_log_is_found_with_its_message() {
        let log =
            "WARN disk full\n\nthread 'main' (7) panicked at a.rs:1:2:\nno thread\nnote: more\n";
        let found = Vec::from_iter(panics_in(log));
        assert_eq!(found, ["thread 'main' (7) panicked at a.rs:1:2: no thread"]);
    }
}
