//! `sortie serve`, through its HTTP API, with the retries that a scheduler would make.

use std::{
    cell::{Cell, RefCell},
    time::{Duration, Instant},
};

use anyhow::{Context, Result, anyhow, bail, ensure};
use bytes::Bytes;
use hyper::{Method, StatusCode, body::Incoming};
use rustix::process::Signal;
use serde::{Deserialize, de::DeserializeOwned};
use serde_json::Value;
use tokio::time::sleep;

use super::{
    DockerApi, Sortie,
    http::{Client, Reply},
    last_words,
};
use crate::{
    host::processes::{Child, Process, output_of},
    settings::Settings,
    status::Status,
};

const FIRST_PAUSE: Duration = Duration::from_millis(2);
const LONGEST_PAUSE: Duration = Duration::from_millis(100);

pub struct Server {
    pub sortie: Sortie,
    client: Client,
    pub docker: DockerApi,
    /// None where the server is somebody else's.
    front: RefCell<Option<Child>>,
    /// Faults are being injected, so a broken connection or a 5xx is retried.
    expects_faults: bool,
    deadline: Duration,
    retries: Cell<u64>,
}

/// The answer to a launch.
pub enum Launched {
    New(Status),
    /// The id was on record already.
    Known(Status),
    ParentGone,
}

/// The CPU time that the server's own processes have used so far.
pub struct CpuTimes {
    pub front: Duration,
    pub engines: Duration,
}

impl Server {
    pub async fn start(settings: &Settings, sortie: Sortie) -> Result<Self> {
        let expects_faults = settings.scenario.injects_faults();
        let patience = if expects_faults {
            settings.common.deadline / 2
        } else {
            Duration::ZERO
        };
        let server = Self {
            docker: DockerApi::new(sortie.dir.join("docker.sock"), patience),
            client: Client::new(sortie.dir.join("sortie.sock")),
            sortie,
            front: RefCell::new(None),
            expects_faults,
            deadline: settings.common.deadline,
            retries: Cell::new(0),
        };
        match settings.common.server {
            Some(_) => drop(server.client.connect().await?),
            None => server.start_front().await?,
        }
        Ok(server)
    }

    /// Returns once the new front says that it has recovered.
    pub async fn start_front(&self) -> Result<()> {
        self.client.close_idle();
        self.docker.client.close_idle();
        let front = Child::spawn(self.sortie.daemon("serve")?)?;
        self.front.replace(Some(front));
        let healthy = async {
            loop {
                self.check_front()?;
                let reply = self
                    .client
                    .send(&Method::GET, "/healthz", Bytes::new())
                    .await;
                if reply.is_ok_and(|reply| reply.code == StatusCode::OK) {
                    return Ok(());
                }
                sleep(FIRST_PAUSE).await;
            }
        };
        let healthy = tokio::time::timeout(self.deadline, healthy).await;
        healthy.map_err(|_| anyhow!("the server did not become healthy: {}", self.last_words()))?
    }

    fn last_words(&self) -> String {
        last_words(&self.sortie.log)
    }

    fn check_front(&self) -> Result<()> {
        match self.front.borrow().as_ref().and_then(Child::exit) {
            Some(exit) => bail!("the server ended by itself ({exit}): {}", self.last_words()),
            None => Ok(()),
        }
    }

    /// Kills the front, and `others` with it, and waits for the front's end.
    pub async fn kill_front(&self, others: &[Process]) -> Result<()> {
        self.check_front()?;
        let front = self
            .front
            .take()
            .context("the server is not loadgen's own")?;
        Process::signal_all(&[&[front.process], others].concat(), Signal::KILL);
        front.wait().await.map(drop)
    }

    pub async fn stop(&self) -> Result<()> {
        let Some(front) = self.front.borrow().clone() else {
            return Ok(());
        };
        self.check_front()?;
        self.client.close_idle();
        self.docker.client.close_idle();
        output_of(self.sortie.command("shutdown")).await?;
        let exit = front.wait().await?;
        ensure!(
            exit.success(),
            "the server ended with {exit}: {}",
            self.last_words()
        );
        Ok(())
    }

    pub fn retries(&self) -> u64 {
        self.retries.get()
    }

    /// Every request of the API that loadgen makes is safe to repeat.
    async fn send(&self, method: Method, path: &str, body: Bytes) -> Result<Reply> {
        let (start, mut pause) = (Instant::now(), FIRST_PAUSE);
        loop {
            let failure = match self.client.send(&method, path, body.clone()).await {
                Ok(reply) if !self.is_transient(reply.code) => return Ok(reply),
                Ok(reply) => reply.refusal(),
                Err(error) if self.expects_faults => error,
                Err(error) => return Err(self.check_front().err().unwrap_or(error)),
            };
            self.check_front()?;
            if start.elapsed() > self.deadline / 2 {
                return Err(failure.context(format!("{method} {path} kept failing")));
            }
            self.retries.set(self.retries.get() + 1);
            sleep(pause).await;
            pause = LONGEST_PAUSE.min(pause * 2);
        }
    }

    fn is_transient(&self, code: StatusCode) -> bool {
        matches!(code.as_u16(), 429 | 503) || (self.expects_faults && code.is_server_error())
    }

    pub async fn get<T: DeserializeOwned>(&self, path: &str) -> Result<T> {
        let reply = self.send(Method::GET, path, Bytes::new()).await?;
        parse(&reply).with_context(|| format!("GET {path}"))
    }

    /// `query` is empty, `?wait=running` or `?wait=finished`.
    pub async fn launch(&self, id: &str, spec: Bytes, query: &str) -> Result<Launched> {
        let path = format!("/v1/containers/{id}{query}");
        let reply = self.send(Method::PUT, &path, spec).await?;
        let body = || serde_json::from_slice::<Value>(&reply.body).unwrap_or_default();
        Ok(match reply.code {
            StatusCode::CREATED => Launched::New(parse(&reply)?),
            StatusCode::CONFLICT if body()["error"]["code"] == "parent_not_running" => {
                Launched::ParentGone
            }
            _ => Launched::Known(parse(&reply).context("its launch")?),
        })
    }

    pub async fn run(&self, id: &str, spec: Bytes) -> Result<Status> {
        self.launch(id, spec, "?wait=finished").await?.status()
    }

    /// Runs a container that leaves no record.
    pub async fn call(&self, spec: Bytes) -> Result<Status> {
        parse(&self.send(Method::POST, "/v1/run", spec).await?)
    }

    /// Gives the blob's digest.
    pub async fn upload(&self, content: Bytes) -> Result<Value> {
        let answer: Value = parse(&self.send(Method::POST, "/v1/blobs", content).await?)?;
        Ok(answer["blob"].clone())
    }

    /// Goes on waiting past an overdue cleanup.
    pub async fn finished(&self, id: &str) -> Result<Status> {
        loop {
            let status: Status = self.get(&format!("/v1/containers/{id}/wait")).await?;
            if status.is_finished() {
                return Ok(status);
            }
            sleep(LONGEST_PAUSE).await;
        }
    }

    pub async fn status(&self, id: &str) -> Result<Status> {
        self.get(&format!("/v1/containers/{id}")).await
    }

    pub async fn last_lines(&self, id: &str, lines: u64) -> Result<String> {
        let path = format!("/v1/containers/{id}/logs?tail={lines}");
        let reply = self.send(Method::GET, &path, Bytes::new()).await?;
        ensure!(reply.code.is_success(), reply.refusal());
        Ok(String::from_utf8_lossy(&reply.body).into())
    }

    pub async fn follow_logs(&self, id: &str) -> Result<Incoming> {
        self.client
            .stream(&format!("/v1/containers/{id}/logs?follow=true"))
            .await
    }

    /// `action` is `stop`, `kill`, `pause` or `resume`.
    pub async fn act(&self, id: &str, action: &str) -> Result<()> {
        let path = format!("/v1/containers/{id}/{action}");
        let reply = self.send(Method::POST, &path, Bytes::new()).await?;
        ensure!(
            reply.code.is_success(),
            reply.refusal().context(action.to_owned())
        );
        Ok(())
    }

    /// What a route below a container answers, be it an error.
    pub async fn ask(&self, method: Method, id: &str, route: &str, body: Value) -> Result<Value> {
        let path = format!("/v1/containers/{id}{route}");
        let reply = self.send(method, &path, body.to_string().into()).await?;
        serde_json::from_slice(&reply.body).with_context(|| reply.refusal())
    }

    pub async fn forget(&self, id: &str) -> Result<()> {
        let path = format!("/v1/containers/{id}");
        let reply = self.send(Method::DELETE, &path, Bytes::new()).await?;
        // A repeated request finds the work of the first one done.
        let gone = reply.code.is_success() || reply.code == StatusCode::NOT_FOUND;
        ensure!(gone, reply.refusal().context("its removal"));
        Ok(())
    }

    pub async fn running(&self) -> Result<Vec<Status>> {
        #[derive(Deserialize)]
        struct Page {
            containers: Vec<Status>,
            next: Option<String>,
        }
        let (mut all, mut after) = (Vec::new(), String::new());
        loop {
            let path = format!("/v1/containers?state=running&limit=1000{after}");
            let page: Page = self.get(&path).await?;
            all.extend(page.containers);
            match page.next {
                Some(next) => after = format!("&after={next}"),
                None => return Ok(all),
            }
        }
    }

    pub async fn engines(&self) -> Result<Vec<Process>> {
        self.engines_where(|_| true).await
    }

    /// Those that have a process, and whose state is `wanted`.
    pub async fn engines_where(&self, wanted: impl Fn(&str) -> bool) -> Result<Vec<Process>> {
        #[derive(Deserialize)]
        struct Info {
            engines: Vec<Engine>,
        }
        #[derive(Deserialize)]
        struct Engine {
            state: String,
            pid: Option<i32>,
        }
        let engines = self.get::<Info>("/v1/info").await?.engines.into_iter();
        let engines = engines.filter(|engine| wanted(&engine.state));
        Ok(engines
            .filter_map(|engine| engine.pid.map(Process))
            .collect())
    }

    /// The share of one core that the front and the engines use in the next `time`, in percent.
    pub async fn percent_of_a_core(&self, time: Duration) -> Result<f64> {
        let processes = self.processes().await?;
        let spent = || {
            processes
                .iter()
                .map(|process| process.cpu_time())
                .sum::<Duration>()
        };
        let before = spent();
        let start = Instant::now();
        sleep(time).await;
        Ok(spent()
            .saturating_sub(before)
            .div_duration_f64(start.elapsed())
            * 100.0)
    }

    /// The front and the engines.
    pub async fn processes(&self) -> Result<Vec<Process>> {
        let mut all = self.engines().await?;
        all.extend(self.front_process().await?);
        Ok(all)
    }

    async fn front_process(&self) -> Result<Option<Process>> {
        Ok(self.client.connect().await?.peer_cred()?.pid().map(Process))
    }

    pub async fn cpu_times(&self) -> Result<CpuTimes> {
        let engines = self.engines().await?;
        let front = self
            .front_process()
            .await?
            .context("the front has no pid")?;
        Ok(CpuTimes {
            front: front.cpu_time(),
            engines: engines.into_iter().map(Process::cpu_time).sum(),
        })
    }
}

impl Launched {
    pub fn status(self) -> Result<Status> {
        match self {
            Self::New(status) | Self::Known(status) => Ok(status),
            Self::ParentGone => bail!("it was refused, as its parent is not running"),
        }
    }
}

fn parse<T: DeserializeOwned>(reply: &Reply) -> Result<T> {
    ensure!(reply.code.is_success(), reply.refusal());
    serde_json::from_slice(&reply.body).context("cannot understand the server's answer")
}
