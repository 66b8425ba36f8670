//! Drives sortie under load, checks every result and reports the speed.
//!
//! Of sortie's code, loadgen shares only the assembly for a clone. It knows the command line and the
//! HTTP API, as a user does.

mod case;
mod host;
mod launcher;
mod options;
mod pace;
#[allow(unsafe_code)]
mod raw;
mod recorder;
mod report;
mod roots;
mod scenario;
mod settings;
mod status;
mod task;
mod trial;
mod work;

use std::{io::Write, process::ExitCode};

use anyhow::{Context, Result, bail};
use clap::Parser;
use tokio::signal::unix::{SignalKind, signal};

use crate::{
    options::{Cli, Command, Destination},
    report::Results,
    roots::Roots,
    settings::Settings,
};

const FOUND_PROBLEMS: u8 = 1;
const COULD_NOT_RUN: u8 = 2;

fn main() -> ExitCode {
    match dispatch(Cli::parse().command) {
        Ok(true) => ExitCode::SUCCESS,
        Ok(false) => ExitCode::from(FOUND_PROBLEMS),
        Err(error) => {
            eprintln!("loadgen: {error:#}");
            ExitCode::from(COULD_NOT_RUN)
        }
    }
}

/// Returns whether all was well.
fn dispatch(command: Command) -> Result<bool> {
    match command {
        Command::Scenario(scenario) => {
            let settings = Settings::new(*scenario)?;
            publish(&measure(&settings)?, &settings.common.destination)
        }
        Command::Report { runs, destination } => publish(&Results::merged(&runs)?, &destination),
        Command::Diff { before, after } => {
            let (before, after) = (Results::load(&before)?, Results::load(&after)?);
            print(&report::diff(&before, &after)?)?;
            Ok(true)
        }
    }
}

fn measure(settings: &Settings) -> Result<Results> {
    if let Some(out) = &settings.common.destination.out {
        report::create_directory(out)?;
    }
    host::prepare(settings.common.server.is_none())?;
    let roots = Roots::build(settings)?;
    let runtime = tokio::runtime::Builder::new_current_thread()
        .enable_all()
        .max_blocking_threads(options::MAX_CONCURRENCY as usize + 8)
        .build()?;
    let results = runtime.block_on(async {
        tokio::spawn(host::processes::reap_orphans());
        rounds(settings, &roots).await
    });
    // A launch that got stuck holds its thread for good.
    runtime.shutdown_background();
    results
}

/// Runs every case once in each round, so that a drift of the host reaches all cases alike.
async fn rounds(settings: &Settings, roots: &Roots) -> Result<Results> {
    let mut results = Results::new(settings, roots.scratch()).await;
    let mut interrupt = signal(SignalKind::interrupt())?;
    let mut terminate = signal(SignalKind::terminate())?;
    for round in 1..=settings.rounds {
        for case in &settings.cases {
            let interrupted = async {
                tokio::select! { _ = interrupt.recv() => (), _ = terminate.recv() => () }
            };
            let trial = trial::run(settings, roots, case, round, interrupted).await;
            let Some(trial) = trial.with_context(|| case.to_string())? else {
                bail!("interrupted");
            };
            eprintln!("{}", report::progress_line(&trial, settings.rounds));
            results.trials.push(trial);
        }
    }
    Ok(results)
}

fn publish(results: &Results, destination: &Destination) -> Result<bool> {
    if let Some(out) = &destination.out {
        results.save(out)?;
    }
    if destination.json {
        print(&results.to_json()?)?;
    } else {
        print(&report::summary(results))?;
    }
    Ok(results.trials.iter().all(|trial| trial.problems.is_empty()))
}

fn print(text: &str) -> Result<()> {
    match std::io::stdout().write_all(text.as_bytes()) {
        Err(error) if error.kind() == std::io::ErrorKind::BrokenPipe => Ok(()),
        other => other.context("cannot write to stdout"),
    }
}
