//! What a server is filled with.

use std::time::Duration;

use anyhow::{Result, ensure};
use hyper::Method;
use serde_json::json;
use tokio::time::sleep;

use crate::{
    launcher::Server,
    pace::{Pace, Ticket},
    task::{Ending, Task},
    trial::Bench,
    work::Work,
};

/// For each unit of size.
const RESULTS_EACH: u64 = 10;
const LOG_LINES_EACH: u64 = 5000;
/// So many units of size bring one more image, network and volume.
const UNITS_PER_IMAGE: u64 = 10;

/// The objects of one server, each by its name. The calls are about the first of each kind.
pub struct Population<'a> {
    pub bench: &'a Bench<'a>,
    pub server: &'a Server,
    /// Running containers of each API that print nothing.
    pub sleepers: Vec<String>,
    pub docker_sleepers: Vec<String>,
    /// Docker's containers that have exited.
    exited: Vec<String>,
    pub results: Vec<String>,
    /// The names of the networks, which the volumes have too.
    pub networks: Vec<String>,
    /// A running container of each API that has printed the numbers up to `log_lines`.
    pub talker: String,
    pub docker_talker: String,
    pub docker_talker_id: String,
    pub log_lines: u64,
    /// Keeps the subnets of two servers apart.
    server_number: u64,
}

/// Makes `count` things at the case's concurrency, and gives their names.
async fn many(
    bench: &Bench<'_>,
    count: u64,
    make: impl AsyncFn(String, u64) -> Result<()>,
) -> Result<Vec<String>> {
    let names = Vec::from_iter((0..count).map(|_| bench.new_id()));
    each(bench, &names, async |name, number| {
        make(name.into(), number).await
    })
    .await?;
    Ok(names)
}

async fn each(
    bench: &Bench<'_>,
    names: &[String],
    act: impl AsyncFn(&str, u64) -> Result<()>,
) -> Result<()> {
    let act = async |ticket: Ticket| {
        let name = &names[ticket.number as usize];
        let task = Task::nothing(name.clone(), bench.job());
        bench.in_time(&task, act(name, ticket.number)).await
    };
    Pace::new(names.len() as u64, bench.case.concurrency)
        .drive(act)
        .await
}

impl<'a> Population<'a> {
    /// `size` is the number of running containers, of which each API has half.
    pub async fn fill(
        bench: &'a Bench<'a>,
        server: &'a Server,
        size: u64,
        server_number: u64,
    ) -> Result<Self> {
        let docker = &server.docker;
        let images = size.div_ceil(UNITS_PER_IMAGE);
        for number in 1..images {
            bench
                .roots
                .import_image(number, &bench.settings.sortie, &server.sortie.dir)
                .await?;
        }
        let sleeper = |id| Task::sleeping(id, bench.job(), Ending::Killed);
        let worker = |id, number| Task::working(id, bench.job(), Work::Creates, number);
        let log_lines = size * LOG_LINES_EACH;
        let talker = || {
            let script = format!("/bin/busybox seq {log_lines}; exec sleep 3600");
            Task::shell(bench.new_id(), bench.job(), script, Ending::Killed)
        };
        let start = async |task: &Task| {
            let spec = bench.roots.spec(task)?.into();
            let status = server
                .launch(&task.id, spec, "?wait=running")
                .await?
                .status()?;
            ensure!(
                status.state == "running",
                "it should run, but it is {status}"
            );
            Ok(())
        };
        let finish = async |id, number| {
            let task = worker(id, number);
            task.check(
                &server
                    .run(&task.id, bench.roots.spec(&task)?.into())
                    .await?,
            )
        };
        let finish_in_docker = async |id, number| {
            let task = worker(id, number);
            docker.start(&task).await?;
            task.check_ending(&docker.wait(&task.id).await?)
        };
        let own_talker = talker();
        let docker_talker = talker();
        start(&own_talker).await?;
        let mut population = Self {
            bench,
            server,
            docker_talker_id: docker.start(&docker_talker).await?,
            sleepers: many(bench, size.div_ceil(2), async |id, _| {
                start(&sleeper(id)).await
            })
            .await?,
            docker_sleepers: many(bench, size.div_ceil(2), async |id, _| {
                docker.start(&sleeper(id)).await.map(drop)
            })
            .await?,
            exited: many(bench, size, finish_in_docker).await?,
            results: many(bench, size * RESULTS_EACH, finish).await?,
            networks: Vec::new(),
            talker: own_talker.id.clone(),
            docker_talker: docker_talker.id.clone(),
            log_lines,
            server_number,
        };
        let add = async |name: String, number| {
            population.create_network(&name, number + 1).await?;
            population.create_volume(&name).await
        };
        population.networks = many(bench, images, add).await?;
        bench
            .in_time(&own_talker, population.until_all_is_printed())
            .await?;
        Ok(population)
    }

    async fn until_all_is_printed(&self) -> Result<()> {
        let last = format!("{}\n", self.log_lines);
        let docker = &self.server.docker;
        while self.server.last_lines(&self.talker, 1).await? != last
            || docker
                .logs(&self.docker_talker, "stdout=true&tail=1")
                .await?
                .stdout
                != last
        {
            sleep(Duration::from_millis(50)).await;
        }
        Ok(())
    }

    /// The subnet with the number 0 is free for a call.
    pub async fn create_network(&self, name: &str, subnet: u64) -> Result<()> {
        let high = subnet / 16;
        let low = subnet % 16 * 16;
        let subnet = format!("10.{}.{high}.{low}/28", 214 + self.server_number);
        let body = json!({"Name": name, "IPAM": {"Config": [{"Subnet": subnet}]}});
        self.server
            .docker
            .ask(Method::POST, "/networks/create", body)
            .await
            .map(drop)
    }

    pub async fn create_volume(&self, name: &str) -> Result<()> {
        self.server
            .docker
            .ask(Method::POST, "/volumes/create", json!({"Name": name}))
            .await
            .map(drop)
    }

    /// Ends what runs, and removes all that would pass for a leak.
    pub async fn clear(&self) -> Result<()> {
        let docker = &self.server.docker;
        let own = [&self.sleepers[..], std::slice::from_ref(&self.talker)].concat();
        each(self.bench, &own, async |id, _| {
            self.server.act(id, "kill?wait=finished").await
        })
        .await?;
        let dockers = [
            &self.docker_sleepers[..],
            &self.exited,
            std::slice::from_ref(&self.docker_talker),
        ]
        .concat();
        each(self.bench, &dockers, async |name, _| {
            docker.remove(name).await
        })
        .await?;
        let remove = async |name: &str, _| {
            docker.delete(&format!("/networks/{name}")).await?;
            docker.delete(&format!("/volumes/{name}")).await
        };
        each(self.bench, &self.networks, remove).await
    }
}
