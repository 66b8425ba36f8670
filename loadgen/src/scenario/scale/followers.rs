//! What clients cost that follow logs to which nothing is written.

use anyhow::{Context, Result, ensure};
use futures_util::FutureExt;
use http_body_util::BodyExt;
use hyper::body::Incoming;
use tokio::time::timeout;

use super::population::Population;
use crate::{scenario::IDLE, trial::Bench};

pub async fn measure(bench: &Bench<'_>, on: &Population<'_>) -> Result<()> {
    let server = on.server;
    let time = bench.settings.time.unwrap_or(IDLE);
    // The first measurement sees the server empty its pools after the launches.
    server.percent_of_a_core(time).await?;
    bench.figure(
        "idle_percent_of_a_core",
        server.percent_of_a_core(time).await?,
    );

    let follow = async |id: &str| server.follow_logs(id).await;
    let percent = cost_of_followers(on, &on.sleepers, follow).await?;
    bench.figure("percent_of_a_core_with_followers", percent);

    let follow = async |name: &str| server.docker.follow_logs(name).await;
    let percent = cost_of_followers(on, &on.docker_sleepers, follow).await?;
    bench.figure("percent_of_a_core_with_docker_followers", percent);
    Ok(())
}

/// Spreads the followers over `containers`, and gives the server's share of a core in percent.
async fn cost_of_followers(
    on: &Population<'_>,
    containers: &[String],
    follow: impl AsyncFn(&str) -> Result<Incoming>,
) -> Result<f64> {
    let settings = on.bench.settings;
    let mut followers = Vec::new();
    for container in containers.iter().cycle().take(settings.followers) {
        let follower = timeout(settings.common.deadline, follow(container)).await;
        followers.push(follower.context("a follower got no answer")??);
    }
    let percent = on
        .server
        .percent_of_a_core(settings.time.unwrap_or(IDLE))
        .await?;
    // Outside the runtime's budget, which would make a follower that has ended look as if it waits.
    let has_ended = |follower: &mut Incoming| {
        tokio::task::unconstrained(follower.frame())
            .now_or_never()
            .is_some()
    };
    let ended = followers
        .iter_mut()
        .map(has_ended)
        .filter(|has_ended| *has_ended)
        .count();
    ensure!(
        ended == 0,
        "{ended} followers of a silent log got bytes or an end"
    );
    Ok(percent)
}
