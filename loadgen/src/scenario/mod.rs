//! The loads.

mod calls;
mod commit;
mod density;
mod docker_episodes;
mod episodes;
mod exec;
mod faults;
mod fixtures;
mod images;
mod kill;
mod mix;
mod output;
mod run_log;
mod scale;

use std::{cell::RefCell, time::Duration};

use anyhow::{Context, Result};
use clap::ValueEnum;
pub use faults::Fault;
pub use fixtures::{BRIDGE, Fixtures};

use crate::{
    pace::{Pace, Ticket},
    recorder::Recorder,
    report::Latency,
    task::Task,
    trial::Bench,
};

/// For how long an idle server is measured, unless `--time` says otherwise.
const IDLE: Duration = Duration::from_secs(5);

#[derive(Clone, Copy, Debug, PartialEq, ValueEnum)]
pub enum Scenario {
    Churn,
    Compare,
    Burst,
    Call,
    Blob,
    Commit,
    Build,
    Pull,
    Exec,
    Density,
    Scale,
    Kill,
    Output,
    Oom,
    Crash,
    Storm,
    Soak,
}

impl Scenario {
    /// Whether all that it needs of a launcher is to run a container to its end.
    pub fn is_churn(self) -> bool {
        matches!(self, Self::Churn | Self::Compare | Self::Burst)
    }

    pub fn injects_faults(self) -> bool {
        matches!(self, Self::Crash | Self::Storm | Self::Soak)
    }

    pub fn uses_both_apis(self) -> bool {
        matches!(self, Self::Scale | Self::Storm | Self::Soak)
    }

    pub fn kills_the_server(self) -> bool {
        self.injects_faults() || self == Self::Density
    }

    /// Whether it is one unbroken stream of launches, so that a rate means something.
    pub fn is_sustained(self) -> bool {
        !matches!(
            self,
            Self::Density
                | Self::Scale
                | Self::Kill
                | Self::Output
                | Self::Blob
                | Self::Commit
                | Self::Build
                | Self::Pull
                | Self::Exec
        )
    }

    /// Some scenarios measure an idle server, which must not be kept busy with questions.
    pub fn sampling_interval(self) -> Duration {
        Duration::from_millis(if matches!(self, Self::Density | Self::Scale) {
            2000
        } else {
            250
        })
    }

    pub async fn run(self, bench: &Bench<'_>) -> Result<()> {
        let mut pace = bench.pace();
        let working = |number| Task::working(bench.new_id(), bench.job(), bench.case.work, number);
        match self {
            Self::Churn | Self::Compare => stream(bench, &pace, working, &bench.recorder).await,
            Self::Burst => {
                pace.rate = Some(f64::INFINITY);
                stream(bench, &pace, working, &bench.recorder).await
            }
            Self::Oom => {
                let hungry = |_| Task::hungry(bench.new_id(), bench.job());
                stream(bench, &pace, hungry, &bench.recorder).await
            }
            Self::Call => calls::inline(bench).await,
            Self::Blob => calls::blobs(bench).await,
            Self::Commit => commit::run(bench).await,
            Self::Build => images::build(bench).await,
            Self::Pull => images::pull(bench).await,
            Self::Exec => exec::run(bench).await,
            Self::Density => density::run(bench).await,
            Self::Scale => scale::run(bench).await,
            Self::Kill => kill::run(bench).await,
            Self::Output => output::run(bench).await,
            Self::Crash | Self::Storm | Self::Soak => mix::run(bench, &pace).await,
        }
    }
}

async fn stream(
    bench: &Bench<'_>,
    pace: &Pace,
    task: impl Fn(u64) -> Task,
    recorder: &RefCell<Recorder>,
) -> Result<()> {
    let launch = async |it: Ticket| bench.launch(&task(it.number), it.due, recorder).await;
    pace.drive(launch).await
}

/// Launches containers that do nothing, and returns how long they took to reach `running`.
async fn probe(bench: &Bench<'_>, pace: &Pace) -> Result<Latency> {
    let recorder = RefCell::new(Recorder::start());
    stream(
        bench,
        pace,
        |_| Task::nothing(bench.new_id(), bench.job()),
        &recorder,
    )
    .await?;
    let latencies = recorder.into_inner().latencies().into_iter();
    let mut starts = latencies.filter(|latency| latency.stage == "to_running");
    starts.next().context("no container started")
}
