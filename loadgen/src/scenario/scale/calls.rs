//! The calls about one object. Each checks its answer, and leaves the server as it found it.

use anyhow::{Result, ensure};
use clap::ValueEnum;
use hyper::Method;
use serde_json::{Value, json};

use super::population::Population;
use crate::{
    roots::image_name,
    task::{Ending, Task},
    work::Work,
};

const TAIL_LINES: u64 = 10;
const SHORT_ID_LENGTH: usize = 12;

#[derive(Clone, Copy, ValueEnum)]
pub enum Call {
    Inspect,
    InspectResult,
    LogsTail,
    Stats,
    Exec,
    PauseAndResume,
    LaunchAndRemove,
    Run,
    DockerInspect,
    DockerInspectShortId,
    DockerLogsTail,
    DockerStats,
    DockerTop,
    DockerExec,
    DockerStopAndStart,
    DockerCreateAndRemove,
    DockerRun,
    DockerImageInspect,
    DockerImageTagAndRemove,
    DockerNetworkInspect,
    DockerNetworkCreateAndRemove,
    DockerVolumeInspect,
    DockerVolumeCreateAndRemove,
}

/// Fails unless `answer` has `expected` at the JSON pointer `at`.
fn expect(answer: &Value, at: &str, expected: impl Into<Value>) -> Result<()> {
    let expected = expected.into();
    ensure!(
        answer.pointer(at) == Some(&expected),
        "{at} is not {expected} in {:.500}",
        answer.to_string()
    );
    Ok(())
}

impl Call {
    pub async fn make(self, on: &Population<'_>) -> Result<()> {
        let Population {
            bench,
            server,
            talker,
            docker_talker,
            ..
        } = on;
        let docker = &server.docker;
        let job = || Task::working(bench.new_id(), bench.job(), Work::Creates, 0);
        let check_tail = |tail: String| {
            let numbers = on.log_lines - TAIL_LINES + 1..=on.log_lines;
            let expected: String = numbers.map(|number| format!("{number}\n")).collect();
            ensure!(tail == expected, "the last lines are {tail:.200?}");
            Ok(())
        };
        let container = async |id: &str, route: &str| {
            server
                .get::<Value>(&format!("/v1/containers/{id}{route}"))
                .await
        };
        let docker_container = async |name: &str, route: &str| {
            docker.get(&format!("/containers/{name}/{route}")).await
        };
        match self {
            Self::Inspect => expect(&container(talker, "").await?, "/state", "running"),
            Self::InspectResult => expect(&container(&on.results[0], "").await?, "/exit_code", 0),
            Self::LogsTail => check_tail(server.last_lines(talker, TAIL_LINES).await?),
            Self::Stats => expect(&container(talker, "/stats").await?, "/pids", 1),
            Self::Exec => {
                let command = json!({"command": ["/bin/sh", "-c", "exit 7"]});
                expect(
                    &server.ask(Method::POST, talker, "/exec", command).await?,
                    "/exit_code",
                    7,
                )
            }
            Self::PauseAndResume => {
                server.act(talker, "pause").await?;
                server.act(talker, "resume").await
            }
            Self::LaunchAndRemove => {
                let task = job();
                task.check(
                    &server
                        .run(&task.id, bench.roots.spec(&task)?.into())
                        .await?,
                )?;
                server.forget(&task.id).await
            }
            Self::Run => {
                let task = job();
                task.check(&server.call(bench.roots.spec(&task)?.into()).await?)
            }
            Self::DockerInspect => expect(
                &docker_container(docker_talker, "json").await?,
                "/State/Running",
                true,
            ),
            Self::DockerInspectShortId => {
                let id = on.docker_talker_id.as_str();
                expect(
                    &docker_container(&id[..SHORT_ID_LENGTH], "json").await?,
                    "/Id",
                    id,
                )
            }
            Self::DockerLogsTail => {
                let query = format!("stdout=true&stderr=true&tail={TAIL_LINES}");
                check_tail(docker.logs(docker_talker, &query).await?.stdout)
            }
            Self::DockerStats => {
                let stats =
                    docker_container(docker_talker, "stats?stream=false&one-shot=true").await?;
                expect(&stats, "/pids_stats/current", 1)
            }
            Self::DockerTop => expect(
                &docker_container(docker_talker, "top").await?,
                "/Processes/0/7",
                "sleep 3600",
            ),
            Self::DockerExec => {
                let task = Task::shell(bench.new_id(), bench.job(), "exit 7", Ending::Code(7));
                task.check_ending(&docker.exec(docker_talker, &task).await?.0)
            }
            Self::DockerStopAndStart => {
                let name = &on.docker_sleepers[0];
                docker.post(&format!("/containers/{name}/stop?t=0")).await?;
                docker
                    .post(&format!("/containers/{name}/start"))
                    .await
                    .map(drop)
            }
            Self::DockerCreateAndRemove => docker.remove(&docker.create(&job()).await?).await,
            Self::DockerRun => {
                let task = job();
                task.check(&docker.run(&task).await?)
            }
            Self::DockerImageInspect => expect(
                &docker
                    .get(&format!("/images/{}/json", image_name(0)))
                    .await?,
                "/Os",
                "linux",
            ),
            Self::DockerImageTagAndRemove => {
                docker
                    .post(&format!(
                        "/images/{}/tag?repo=loadgen-tagged&tag=1",
                        image_name(0)
                    ))
                    .await?;
                docker.delete("/images/loadgen-tagged:1").await
            }
            Self::DockerNetworkInspect => {
                let name = on.networks[0].as_str();
                expect(
                    &docker.get(&format!("/networks/{name}")).await?,
                    "/Name",
                    name,
                )
            }
            Self::DockerNetworkCreateAndRemove => {
                on.create_network("passing", 0).await?;
                docker.delete("/networks/passing").await
            }
            Self::DockerVolumeInspect => {
                let name = on.networks[0].as_str();
                expect(
                    &docker.get(&format!("/volumes/{name}")).await?,
                    "/Name",
                    name,
                )
            }
            Self::DockerVolumeCreateAndRemove => {
                on.create_volume("passing").await?;
                docker.delete("/volumes/passing").await
            }
        }
    }
}
