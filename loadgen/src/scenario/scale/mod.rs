//! Whether a call's cost follows the request, and not how much the host holds.
//!
//! Two servers are filled, one with ten times as much as the other. Each call goes to them in turn, so
//! that the noise of the machine reaches both alike.

mod calls;
mod followers;
mod population;

use std::time::Instant;

use anyhow::{Context, Result};
use clap::ValueEnum;

use self::{calls::Call, population::Population};
use crate::{case::name_of, launcher::Server, trial::Bench};

const FACTOR: u64 = 10;
/// The most that a call may be slower on the larger server.
const TARGET: f64 = 1.5;

pub async fn run(bench: &Bench<'_>) -> Result<()> {
    let server = bench.launcher.server()?;
    let base = Population::fill(bench, server, bench.settings.count, 0).await?;
    followers::measure(bench, &base).await?;

    let sortie = server.sortie.in_directory(bench.dir.join("tenfold"));
    bench
        .roots
        .import_image(0, &bench.settings.sortie, &sortie.dir)
        .await?;
    let larger_server = Server::start(bench.settings, sortie).await?;
    let compared = async {
        let larger =
            Population::fill(bench, &larger_server, bench.settings.count * FACTOR, 1).await?;
        compare(bench, &base, &larger).await?;
        larger.clear().await
    };
    let compared = compared.await;
    compared.and(larger_server.stop().await)?;
    base.clear().await
}

async fn compare(bench: &Bench<'_>, base: &Population<'_>, larger: &Population<'_>) -> Result<()> {
    let mut ratios = Vec::new();
    for call in Call::value_variants() {
        let name = name_of(call).replace('-', "_");
        let mut times = [Vec::new(), Vec::new()];
        for turn in 0..2 * bench.settings.calls {
            // In the order base, larger, larger, base, so that neither always follows the other.
            let side = (turn.div_ceil(2) % 2) as usize;
            let start = Instant::now();
            let made = tokio::time::timeout(
                bench.settings.common.deadline,
                call.make([base, larger][side]),
            );
            made.await
                .context("it got stuck")
                .flatten()
                .context(name.clone())?;
            times[side].push(start.elapsed());
        }
        let [base_time, larger_time] = times.map(|mut times| {
            times.sort_unstable();
            times[times.len() / 2]
        });
        let ratio = larger_time.div_duration_f64(base_time);
        bench.figure(&format!("ms_of_{name}"), base_time.as_secs_f64() * 1e3);
        bench.figure(&format!("tenfold_to_base_{name}"), ratio);
        ratios.push(ratio);
    }
    bench.figure(
        "worst_tenfold_to_base",
        ratios.iter().copied().fold(0.0, f64::max),
    );
    let misses = ratios.iter().filter(|ratio| **ratio > TARGET).count();
    bench.figure(&format!("calls_past_the_target_of_{TARGET}"), misses as f64);
    Ok(())
}
